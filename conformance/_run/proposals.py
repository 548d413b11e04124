"""Choose the tightest change of a declaration under which no counterexample is wrong any more."""

import decimal
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelgate._declare import arguments
from kernelgate._declare.kernel import Domain, Kernel, NamedCall
from kernelgate._failures.hypotheses import MATMUL_OPTIONS
from kernelgate._judge.samples import EXCLUDABLE, Counterexample, Trait
from kernelgate.receipts._format.rows import DeclarationRecord
from kernelgate.references._errors import DeclarationError
from kernelgate.references._formats import Format
from kernelgate.references._protocol import STEP_WORK, DeclaredReference, ErrorBounds

#: Keyword arguments for an op's call.
Options = Mapping[str, Any]

# Powers of two to end a domain at: under the range of fp32 and of its squares, of a folded softmax, of exact integers
# in fp32, of f16 and of its squares, and of exp.
_DOMAIN_POWERS = (120, 100, 60, 40, 29, 24, 20, 15, 12, 10, 7, 6)
_FEWEST_OUTPUT_BITS, _MOST_OUTPUT_BITS = 6, 23
# After so many runs have failed with `output_bits`, each further one gives up an extra bit.
_PATIENCE = 3
_OUTPUT_FLOORS: Sequence[Options] = ({}, {"output_floor": 2**-14}, {"output_floor": 1})
# In units of `Reference.work`, for all the counterexamples that are evaluated again.
_MOST_WORK = 1 << 26
_LEAST_WORK = 1 << 14


@dataclass(frozen=True, eq=False)
class Proposal:
    """A changed declaration, and the text that makes the change."""

    kernel: Kernel
    options: Options
    text: DeclarationRecord

    def __str__(self) -> str:
        return " and ".join(filter(None, (self.text.op, self.text.kernel)))


class Proposer:
    """Gathers a kernel's counterexamples from all its gates. It proposes nothing more once its budget is spent."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._examples: list[tuple[Counterexample, ErrorBounds]] = []
        self._named_faults: list[Sequence[Options]] = []
        self._ops: dict[str, DeclaredReference | None] = {}
        self._allowed: dict[tuple[str, Counterexample], bool] = {}
        self._work = 0.0
        #: How many runs have failed with `output_bits`.
        self.failed_bits = 0
        calls = [NamedCall(each, kernel.op) for each in (kernel.launcher, kernel.setup, kernel.pack) if each]
        # Code that is given a parameter would change with it, and a trial would not show that.
        self._parameter_variants = [
            each for each in kernel.op.parameter_variants() if not any(call.names(each[0]) for call in calls)
        ]

    @property
    def has_named_fault(self) -> bool:
        return bool(self._named_faults)

    def learn(
        self, examples: Sequence[Counterexample], bounds: ErrorBounds, named_faults: Sequence[Sequence[Options]]
    ) -> None:
        """Add what a failed run of a gate has shown."""
        self._examples += [(each, bounds) for each in examples]
        # One with a single trait says best what a domain must exclude.
        self._examples.sort(key=lambda pair: len(pair[0].kind))
        self._named_faults += named_faults

    def proposals(self) -> Iterator[Proposal]:
        """Yield the changes that allow or exclude every counterexample, tightest first."""
        variants, looser = self._op_variants(), self._looser_options()
        if all(_can_exclude(each) for each, _ in self._examples):
            # A variant of the op that needs no domain leaves more inputs checked.
            yield from (each for each in self._sufficient(variants) if not each.text.kernel)
            yield from self._sufficient([{}])
            return
        singles = [*variants, *looser]
        yield from self._sufficient(singles)
        yield from self._sufficient([a | b for a, b in itertools.combinations(singles, 2) if a.keys().isdisjoint(b)])
        # A kernel that gives up bits by design does so on everyday values.
        if not self._named_faults and any(not each.kind for each, _ in self._examples):
            for variant in ({}, *variants):
                yield from self._with_output_bits(variant)

    def _op_variants(self) -> list[dict[str, Any]]:
        """List the other values of the op's parameters, of `ties` and of its rounding points."""
        op = self._kernel.op
        variants = [{name: value} for name, value, _ in self._parameter_variants]
        variants.append({"ties": "last" if op.options.ties == "first" else "first"})
        if not op.quantised:
            partners = dict.fromkeys(
                each for block in op.blocks.values() if block.inputs for each in block.format.partners
            )
            parts = {part.name for block in op.blocks.values() for part in block.inputs.values()}
            variants += [{"quantize": {name: each}} for name in op.inputs if name not in parts for each in partners]
        points = [each.point for each in op.rounding_variants() if each.point not in op.may_round]
        choices = [set(each) for count in (1, 2) for each in itertools.combinations(points, count)]
        variants += [{"rounds": sorted(set(op.rounds) ^ chosen)} for chosen in choices]
        return variants + [{"may_round": sorted({*op.may_round, *chosen})} for chosen in choices]

    def _looser_options(self) -> list[dict[str, Any]]:
        """List the options that allow more error. Where a fault has a name, any but its own would only hide it."""
        if self._named_faults:
            return [dict(each) for declarations in self._named_faults for each in declarations]
        return [{"flush_subnormals": True}, {"fast_math": True}, *MATMUL_OPTIONS]

    def _with_output_bits(self, variant: Options) -> Iterator[Proposal]:
        """Yield for each floor the proposal with the most `output_bits` that leaves no counterexample."""

        def with_bits(bits: int, floor: Options) -> Proposal | None:
            return next(self._sufficient([{**variant, "output_bits": bits, **floor}]), None)

        # Most failures are too large even for this one.
        loosest = with_bits(_FEWEST_OUTPUT_BITS, _OUTPUT_FLOORS[-1])
        for floor in _OUTPUT_FLOORS if loosest else ():
            best, low, high = None, _FEWEST_OUTPUT_BITS, _MOST_OUTPUT_BITS
            while low <= high:
                bits = (low + high) // 2 if best else low
                proposal = with_bits(bits, floor)
                # More bits are not worth a narrower domain.
                if proposal and loosest and proposal.text.kernel == loosest.text.kernel:
                    best, low = proposal, bits + 1
                else:
                    high = bits - 1
            # If each run finds a larger error than the last, steps of one bit would use up the budget.
            slack = max(0, self.failed_bits - _PATIENCE)
            if best and (eased := with_bits(max(_FEWEST_OUTPUT_BITS, low - 1 - slack), floor)):
                yield eased

    def _sufficient(self, candidates: Sequence[Options]) -> Iterator[Proposal]:
        """Yield the candidates that allow each counterexample, with a domain added to exclude any that they do not."""
        for options in candidates:
            spelled = ", ".join(f"{name}={_spelled(value)}" for name, value in options.items())
            if spelled not in self._ops:
                self._ops[spelled] = self._redeclared(options)
            if (op := self._ops[spelled]) is None:
                continue
            domain = dict(self._kernel.domain)
            for example, bounds in self._examples:
                # Where extreme values are grossly wrong, a domain says so better than a few bits on all values do.
                may_allow = not (example.is_gross and _can_exclude(example) and "output_bits" in options)
                if not _is_excluded(example, domain) and not (may_allow and self._allows(spelled, op, example, bounds)):
                    if not _can_exclude(example):
                        break
                    domain |= _excluding(example, domain)
            else:
                if proposal := self._proposal(op, options, spelled, domain):
                    yield proposal

    def _redeclared(self, options: Options) -> DeclaredReference | None:
        """Return the op with some options and at most one parameter changed, or None if that cannot be declared."""
        op, others = self._kernel.op, dict(options)
        for name, value, variant in self._parameter_variants:
            if name in others and others[name] == value:
                op = variant
                del others[name]
                break
        return op.redeclared(**others) if others else op

    def _allows(self, spelled: str, op: DeclaredReference, example: Counterexample, bounds: ErrorBounds) -> bool:
        if (spelled, example) not in self._allowed:
            entry = example.entry
            self._work += max(op.work(entry.shape), _LEAST_WORK, op.steps * STEP_WORK)
            if self._work > _MOST_WORK:
                return False
            expected = op.expect(entry.values, entry.shape, bounds)[example.output]
            self._allowed[spelled, example] = bool(expected.admits(entry.stored)[example.index])
        return self._allowed[spelled, example]

    def _proposal(
        self, op: DeclaredReference, options: Options, spelled: str, domain: Mapping[str, Domain]
    ) -> Proposal | None:
        kernel, domain_text = replace(self._kernel, op=op), ""
        if domain != kernel.domain:
            names = [name for name in op.inputs if name in domain]
            given = {name: _as_declared(domain[name], op.inputs[name].format) for name in names}
            try:
                kernel.domain = arguments.domain(op, given)
            except DeclarationError:
                return None
            domain_text = f"domain={_spelled(given)}"
        return (
            Proposal(kernel, options, DeclarationRecord(op=spelled, kernel=domain_text))
            if options or domain_text
            else None
        )


def _can_exclude(example: Counterexample) -> bool:
    """Tell whether a domain could leave a counterexample out and keep all everyday values."""
    return any(trait in EXCLUDABLE for _, trait in example.kind)


def _is_excluded(example: Counterexample, domain: Mapping[str, Domain]) -> bool:
    for name, trait in example.kind:
        if name in domain:
            (low, high), (least, largest) = domain[name], example.ranges[name]
            is_outside = {
                Trait.NAN: True,
                Trait.PLUS_INF: high < math.inf,
                Trait.MINUS_INF: low > -math.inf,
                Trait.LARGE: least < min(low, 0) or largest > max(high, 0),
            }
            if is_outside.get(trait):
                return True
    return False


def _excluding(example: Counterexample, domain: Mapping[str, Domain]) -> dict[str, Domain]:
    """Narrow one input's domain as little as it takes to leave a counterexample out."""

    def peak(name: str) -> float:
        return max(map(abs, example.ranges[name]))

    name, trait = min(example.kind, key=lambda each: (each[1], -peak(each[0]), each[0]))
    format = example.op.inputs[name].format
    low, high = domain.get(name, (-math.inf, math.inf) if format.is_float else (format.lowest, format.largest))
    if trait is Trait.PLUS_INF:
        high = format.largest
    elif trait is Trait.MINUS_INF:
        low = format.lowest
    elif trait is Trait.LARGE:
        limit = next(2**power for power in _DOMAIN_POWERS if 2**power < peak(name))
        least, largest = example.ranges[name]
        low, high = -limit if least < -limit else low, limit if largest > limit else high
    return {name: (low, high)}


def _as_declared(domain: Domain, format: Format) -> str | Domain:
    """Return a domain as a user would write it."""
    if domain == (format.lowest, format.largest):
        return "finite"
    if not format.is_float:
        return domain
    return _shortest(domain[0], decimal.ROUND_FLOOR, format), _shortest(domain[1], decimal.ROUND_CEILING, format)


def _shortest(end: float, outward: str, format: Format) -> float:
    """Return the fewest digits, from three, that give a domain's end when they are rounded inward."""
    if math.isinf(end) or abs(math.frexp(end)[0]) == 0.5 or (end == int(end) and abs(end) < 2**24):
        return end
    room = math.inf if abs(end) == format.largest else float(format.spacing(np.array(end)))
    shortened = (float(decimal.Context(digits, outward).create_decimal(end)) for digits in range(3, 18))
    return next((each for each in shortened if abs(each - end) < room), end)


def _spelled(value: Any) -> str:
    """Write a value as Python that needs no import."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spelled(name)}: {_spelled(each)}" for name, each in value.items()) + "}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))})"
    if isinstance(value, str | list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, bool) or value is None:
        return str(value)
    sign = "-" * (value < 0)
    if math.isinf(value):
        return f'{sign}float("inf")'
    fraction, exponent = math.frexp(abs(value))
    if fraction == 0.5 and abs(exponent) > 10 and float(value) == value:
        return f"{sign}2**{exponent - 1}"
    return str(int(value)) if isinstance(value, int) or (value.is_integer() and abs(value) < 2**32) else repr(value)
