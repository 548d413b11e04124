"""Candidate causes of a wrong output, each tested by computing the op in the way that it supposes."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from kernelgate._failures.simulated_sums import Agreement, SimulatedSums, miscounted_sums, narrow_sums
from kernelgate._judge.samples import Sample
from kernelgate.references._formats import BF16, F16, F32, MATRIX_TYPES, TF32, Array, Format, with_precision
from kernelgate.references._protocol import (
    ROUNDED_TERMS,
    UNIT_BITS,
    UNIT_STRUCTURES,
    ErrorBounds,
    Expected,
    MiscountedSum,
    NarrowSum,
    Reference,
)

#: The strictest comes first.
MATMUL_OPTIONS = tuple({"matmul": name} for name in MATRIX_TYPES)
_TF32 = replace(TF32, name="TF32")
#: In units of `Reference.work`. No hypothesis is tested on a larger sample.
MOST_WORK = 1 << 21
# Below bf16's 8 bits, an accumulator's worst case would explain nearly any fault.
_FEWEST_BITS = 7
# The bits of wrong outputs that a hypothesis must match. One fp32 output is convincing, and one in bf16 may be luck.
_CONVINCING_BITS = 24
# Hundreds of faults in sums are tried, so one of them must match at least so many wrong outputs.
_CONVINCING_OUTPUTS = 8
# The intervals of accumulators that are fewer bits apart overlap.
_DISTINGUISHABLE_BITS = 4


@dataclass(frozen=True)
class Hypothesis:
    """A cause that explains a failure, in the words of that failure."""

    #: The failure's first line.
    cause: str
    #: What was compared, as in "all 64 outputs compared match a truncating store".
    evidence: str
    #: Returns a mask of the outputs in a sample that this cause could give.
    covers: Callable[[Sample], Array]
    #: The reason code for this cause, if it has one.
    reason: str | None = None
    #: Whether the kernel computes the right formula in too few bits, as opposed to a wrong formula.
    is_imprecision: bool = True
    #: The options that may be advised for it, since any other would only hide it. None means that any may be.
    declarations: Sequence[Mapping[str, Any]] | None = ()


def narrower_accumulators(op: Reference) -> list[Format]:
    """Return the accumulators that gate 4 must tell from the declared one."""
    declared = op.accum.precision
    if declared <= BF16.precision:
        return []
    return [format for format in (BF16, F16) if format.precision + _DISTINGUISHABLE_BITS <= declared] or [BF16]


class Hypotheses:
    """Tests candidate causes against samples of one output."""

    def __init__(self, op: Reference, output: str, samples: Sequence[Sample], error_bounds: ErrorBounds) -> None:
        self._op = op
        self._output = output
        self._samples = [sample for sample in samples if op.work(sample.shape) <= MOST_WORK]
        self._error_bounds = error_bounds

    @property
    def wrong(self) -> int:
        """How many of the samples' outputs lie outside their intervals."""
        return sum(self._wrong_counts.values())

    def matches(self, *, with_sums: bool) -> list[Hypothesis]:
        """List the hypotheses that explain the samples, if enough are wrong for that to mean something.

        `with_sums` also tries the faults in sums. There are so many that it takes several launches to tell them apart.
        """
        if self.wrong * self._op.outputs[self._output].format.precision < _CONVINCING_BITS:
            return []
        # Most candidates fail on the first sample, if that is the one with the most wrong outputs.
        samples = sorted(self._samples, key=lambda sample: -self._wrong_counts[sample])
        found = [each for each in self._candidates() if all(each.covers(sample).all() for sample in samples)]
        if found or not with_sums or self._output not in self._op.summed_outputs:
            return found
        return [hypothesis] if (hypothesis := self._faulty_sum()) else []

    def widest_accumulator(self) -> Format | None:
        """Return the widest accumulator whose intervals hold every sample, or None if even a narrow one's do not."""
        low, high = _FEWEST_BITS - 1, F32.precision
        while self._samples and low < high:
            middle = (low + high + 1) // 2
            if self._fits(with_precision(middle)):
                low = middle
            else:
                high = middle - 1
        return with_precision(low) if low >= _FEWEST_BITS else None

    @cached_property
    def _intervals(self) -> dict[Sample, Expected]:
        return {sample: self._expected(sample) for sample in self._samples}

    @cached_property
    def _wrong_counts(self) -> dict[Sample, int]:
        return {each: int(np.count_nonzero(~self._intervals[each].admits(each.stored))) for each in self._samples}

    def _fits(self, accumulator: Format) -> bool:
        wrong = (sample for sample in self._samples if self._wrong_counts[sample])
        return all(self._inside(sample, accumulator=accumulator).all() for sample in wrong)

    def _candidates(self) -> Iterator[Hypothesis]:
        compared = sum(sample.stored.size for sample in self._samples)
        all_match = Agreement(compared, compared).describe
        for variant in self._op.rounding_variants():
            verb = "takes" if variant.point in variant.rounds else "leaves out"
            cause = f"the kernel {verb} the rounding point {variant.point!r}"
            inside = partial(self._inside, op=variant.op)
            yield Hypothesis(cause, all_match(f"rounds={json.dumps(variant.rounds)}"), inside, declarations=None)
        roundings = self._intervals[self._samples[0]].roundings
        if any(each.is_float and each.precision < F32.precision for each in roundings):
            cause = "the store truncates; it must round to nearest even"
            yield Hypothesis(cause, all_match("a truncating store"), partial(self._stored_by, rounding=_truncate))
            cause = "the store rounds ties away from zero; it must round to nearest even"
            yield Hypothesis(cause, all_match("such a store"), partial(self._stored_by, rounding=_round_half_away))
        widest = max(operand.format.precision for operand in self._op.inputs.values())
        # An elementwise function that cuts its operand may be a table, which `output_bits` is for.
        matmuls = MATMUL_OPTIONS if self._output in self._op.summed_outputs else None
        for format in (each for each in (_TF32, F16, BF16) if each.precision < widest):
            cause = f"operands are cut to {format.name}'s {format.precision} bits; they are declared with {widest}"
            for cut in (format.round, partial(_truncate, format=format)):
                inside = partial(self._inside_with_operands, cut=cut)
                yield Hypothesis(
                    cause, all_match(f"{format.name} operands"), inside, "narrow-operand", declarations=matmuls
                )
        for in_loads in (False, True):
            flushed = partial(self._flushed, in_loads=in_loads)
            cause = "16-bit subnormals are flushed to zero"
            yield Hypothesis(cause, all_match("flushed subnormals"), flushed, declarations=[{"flush_subnormals": True}])

    def _faulty_sum(self) -> Hypothesis | None:
        """Return the simulated fault in a sum that gives the samples' outputs."""
        sums = SimulatedSums(self._op, self._output, self._intervals)
        if sums.wrong < _CONVINCING_OUTPUTS:
            return None

        def gives(fault: MiscountedSum, sample: Sample) -> Array:
            return sums.gives(fault, sample, self._expected(sample))

        # Outputs that are all zero would match any fault that leaves out every term.
        has_values = any(sample.stored.any() for sample in self._samples)
        for fault, cause, simulated in miscounted_sums(sums.count) if has_values else ():
            if agreement := sums.agreement(fault):
                return Hypothesis(cause, agreement.describe(simulated), partial(gives, fault), is_imprecision=False)
        # Structures that share much give many of the same outputs, so the nearest is the one to name.
        best: tuple[NarrowSum, Agreement] | None = None
        for narrow in itertools.chain(self._matrix_units(), narrow_sums(sums.count, self._plausible_accumulators())):
            if best and (narrow.accumulator, narrow.only) != (best[0].accumulator, best[0].only):
                break
            if (agreement := sums.agreement(narrow)) and (not best or agreement.matched > best[1].matched):
                best = narrow, agreement
                if agreement.matched == agreement.compared:
                    break
        return self._narrow_sum(*best, sums.count) if best else None

    def _matrix_units(self) -> Iterator[NarrowSum]:
        """Yield the ways in which an FP8 matrix unit may have added, if the op has such operands."""
        takes_fp8 = any(0 < operand.format.precision < BF16.precision for operand in self._op.inputs.values())
        if takes_fp8 and self._op.multiply_adds(self._samples[0].shape) and self._op.accum.precision > UNIT_BITS:
            for structure in UNIT_STRUCTURES:
                yield NarrowSum(with_precision(UNIT_BITS), structure, rescaled=False, truncates=True)

    def _plausible_accumulators(self) -> Iterator[Format]:
        """Yield the narrow accumulators whose intervals hold the samples: the 16-bit types, and then other widths."""
        declared = self._op.accum.precision
        yield from (format for format in (F16, BF16) if format.precision < declared and self._fits(format))
        if widest := self.widest_accumulator():
            # Intervals are for the worst case, so a real sum fits those of a few more bits than it has.
            widths = range(widest.precision, widest.precision - _DISTINGUISHABLE_BITS, -1)
            yield from (with_precision(bits) for bits in widths if _FEWEST_BITS <= bits < declared)

    def _narrow_sum(self, narrow: NarrowSum, agreement: Agreement, count: int) -> Hypothesis:
        format, declared = narrow.accumulator, self._op.accum
        which = "the sum" if narrow.only is None or count == 1 else "a sum"
        kept = f"keeps {format.precision} bits; {declared.name} keeps {declared.precision}"
        inside = partial(self._inside, accumulator=format)
        if narrow.structure == ROUNDED_TERMS:
            return Hypothesis(f"each term of {which} {kept}", agreement.describe(f"{format.name} terms"), inside)
        article = "an" if format is F16 or format.name.startswith(("8", "11", "18")) else "a"
        words = f"{article} {format.name} accumulator{' that truncates' * narrow.truncates}, as {narrow.structure}"
        if narrow.only is not None:
            words += f", in {len(narrow.only)} of the formula's {count} sums"
        # Truncation errs twice as far as rounding, which costs a bit. A matrix product's bounds allow for it.
        lost_bits = narrow.truncates and narrow.structure not in UNIT_STRUCTURES
        accum = format.name if format in (F16, BF16) else format.precision - lost_bits
        return Hypothesis(
            f"{which} {kept}", agreement.describe(words), inside, "narrow-sum", declarations=[{"accum": accum}]
        )

    def _inside(self, sample: Sample, op: Reference | None = None, accumulator: Format | None = None) -> Array:
        """Return which outputs are in their intervals, under another op or accumulator if one is given."""
        return self._expected(sample, op, accumulator).admits(sample.stored)

    def _inside_with_operands(self, sample: Sample, cut: Callable[[Array], Array]) -> Array:
        return self._inside(self._with_inputs_changed(sample, lambda values, _: cut(values)))

    def _stored_by(self, sample: Sample, rounding: Callable[[Array, Format], Array]) -> Array:
        """Return which outputs are right ones that were rounded in another way."""
        expected = self._expected(sample)
        format = min(expected.roundings, key=lambda format: format.precision)
        with np.errstate(invalid="ignore"):
            low, high = (rounding(expected.middle + side * expected.radius, format) for side in (-1, 1))
            right_and_not_finite = ~np.isfinite(low + high) & expected.admits(sample.stored)
        return np.asarray((sample.stored >= low) & (sample.stored <= high) | right_and_not_finite)

    def _flushed(self, sample: Sample, in_loads: bool) -> Array:
        """Return which outputs are right once subnormals become zero in the store, and perhaps in the loads too."""
        expected = self._expected(self._with_inputs_changed(sample, _flush) if in_loads else sample)
        flushed = (sample.stored == 0) & (_flush(expected.middle, self._op.outputs[self._output].format) == 0)
        return np.asarray(expected.admits(sample.stored) | flushed)

    def _expected(self, sample: Sample, op: Reference | None = None, accumulator: Format | None = None) -> Expected:
        return (op or self._op).expect(sample.values, sample.shape, self._error_bounds, accumulator)[self._output]

    def _with_inputs_changed(self, sample: Sample, change: Callable[[Array, Format], Array]) -> Sample:
        """Apply `change` to each floating-point input."""
        values = dict(sample.values)
        for name, operand in self._op.inputs.items():
            if operand.format.is_float:
                values[name] = change(values[name], operand.format)
        return replace(sample, values=values)


def _truncate(values: Array, format: Format) -> Array:
    spacing = format.spacing(values)
    return np.asarray(np.trunc(values / spacing) * spacing)


def _round_half_away(values: Array, format: Format) -> Array:
    return _truncate(values + np.copysign(format.spacing(values) / 2, values), format)


def _flush(values: Array, format: Format) -> Array:
    return np.where(np.abs(values) < format.smallest_normal, 0.0, values)
