"""Search for the cause of a wrong output, by launching everyday values again and testing hypotheses on them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelgate._failures.evidence import Evidence
from kernelgate._failures.hypotheses import MOST_WORK, Hypotheses, Hypothesis
from kernelgate._failures.witnesses import Witness
from kernelgate._judge.check import CheckContext
from kernelgate.references._protocol import Shape

# For one output, the most cases that are launched again: with everyday values, and with one trait kept.
_MOST_RETRIES = 3
_MOST_SINGLE_TRAITS = 6
# Gate 4 samples until it has so many wrong outputs to explain, or for so many more rounds.
_WANTED_WRONG = 24
_MOST_FURTHER_ROUNDS = 8


def explains(hypothesis: Hypothesis, witness: Witness) -> bool:
    """Tell whether a cause could give a witness's wrong element."""
    example = witness.counterexample
    if witness.mode.reason == "unwritten" or example.op.work(example.entry.shape) > MOST_WORK:
        return False
    return bool(hypothesis.covers(example.entry)[example.index])


class CauseSearch:
    """The search for one output. With `names_reasons`, as in gate 4, a cause may change a finding's reason code."""

    def __init__(
        self, context: CheckContext, evidence: Evidence, witnesses: Sequence[Witness], *, names_reasons: bool
    ) -> None:
        self._context, self._evidence, self._names_reasons = context, evidence, names_reasons
        self._witnesses = witnesses
        self._output = witnesses[0].mode.output
        self._has_small_everyday_error = any(each.is_everyday and not each.mode.is_gross for each in witnesses)

    def run(self, shapes: Sequence[Shape], *, is_first: bool) -> Hypothesis | None:
        """Return the cause of the errors at `shapes`, if one is found. `is_first` means no earlier output is wrong."""
        if not self._is_needed():
            return None
        context, witnesses = self._context, [each for each in self._witnesses if not each.conditions.is_oversized]
        self._retry([each for each in witnesses if not each.is_everyday])
        # Sums take longest to simulate, and a known finding would pay for that in every run.
        with_sums = self._names_reasons or any(
            each.mode.reason not in context.known_reasons for each in self._witnesses
        )
        for shape in self._shapes_to_sample(shapes):
            hypotheses = self._hypotheses_at(shape)
            # One cause usually spoils every output, and each search evaluates them all, so one search is enough.
            if found := (is_first or self._names_reasons) and hypotheses.matches(with_sums=with_sums):
                # Everyday values cannot tell f16 from TF32, for example, but the other witnesses may.
                best = max(found, key=lambda each: sum(explains(each, witness) for witness in witnesses))
                return replace(best, evidence=f"at {context.kernel.describe(shape)}, {best.evidence}")
        return None

    def _is_needed(self) -> bool:
        """Tell whether knowing the cause is worth more launches."""
        context = self._context
        if context.redeclared is None:
            # Only the reason code of a control's finding is read.
            return self._names_reasons or not context.is_control
        if self._names_reasons and context.known_reasons:
            return True
        # This run tries a proposed declaration. A cause rules out looser ones, and none is looser than `output_bits`.
        return self._has_small_everyday_error and "output_bits" not in context.kernel.op.options.declared

    def _retry(self, unusual: list[Witness]) -> None:
        """Launch cases again with everyday values in place of their unusual ones, to find which are to blame."""
        # Errors beside an extreme row come first, since only a retry tells whether that row caused them.
        unusual.sort(key=lambda each: (not each.mode.is_beside, not each.mode.is_gross))
        firsts: dict[tuple[str, bool], Witness] = {}
        for witness in unusual:
            firsts.setdefault((witness.mode.reason, witness.mode.is_gross), witness)
        for witness in list(firsts.values())[:_MOST_RETRIES]:
            self._evidence.retry(witness)
        # A case that has failed only with several traits is tried with one at a time.
        retries = [
            (witness, kept)
            for witness in unusual
            if len(witness.mode.kind) > 1
            and not any(each.mode.is_narrower_than(witness.mode) for each in self._witnesses)
            for kept in sorted(witness.mode.kind)
        ]
        by_trait = {(witness.mode.reason, kept): witness for witness, kept in reversed(retries)}
        for (_, kept), witness in list(reversed(by_trait.items()))[:_MOST_SINGLE_TRAITS]:
            self._evidence.retry(witness, kept)

    def _shapes_to_sample(self, failed: Sequence[Shape]) -> list[Shape]:
        """Choose a served shape that failed, and one whose sums are so short that most orders of adding agree."""
        kernel, op = self._context.kernel, self._context.kernel.op
        shapes = sorted(failed, key=op.elements)
        reduced = {dim for dims in op.reduced_dims.values() for dim in dims}
        served = [shape for shape in shapes if shape in kernel.served][:1]
        summing = [shape for shape in shapes if all(shape[dim] > 1 for dim in reduced)] or shapes
        short = sorted(summing, key=lambda shape: math.prod(shape[dim] for dim in reduced))[:1]
        if served and short and op.work({**served[0], **dict.fromkeys(op.batch_dims, 1)}) > MOST_WORK:
            return short
        return served + [shape for shape in short if not served or any(shape[dim] != served[0][dim] for dim in reduced)]

    def _hypotheses_at(self, shape: Shape) -> Hypotheses:
        """Sample a shape. If a cause would change the reason code, go on until enough is wrong to name one."""
        context, output = self._context, self._output
        hypotheses = Hypotheses(context.kernel.op, output, self._evidence.samples(shape, output), context.error_bounds)
        if not (self._names_reasons and self._has_small_everyday_error) or hypotheses.wrong >= _WANTED_WRONG:
            return hypotheses
        # If a long sum is stored in 16 bits, most outputs have several right values, so a narrow sum spoils few.
        rounds = min(_WANTED_WRONG // max(hypotheses.wrong, 1), _MOST_FURTHER_ROUNDS)
        samples = self._evidence.more_samples(shape, output, rounds)
        return Hypotheses(context.kernel.op, output, samples, context.error_bounds)
