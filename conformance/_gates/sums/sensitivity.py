"""How well gate 4's inputs would expose a narrow accumulator, found by simulating one on them.

The sensitivity is a simulated sum's largest error, over its error bound. Above 1, such a kernel would fail the gate.
Receipts store it under "margins".
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from kernelgate._failures.hypotheses import narrower_accumulators
from kernelgate._gates.sweep import Sweep
from kernelgate._inputs.cases import Case, gather
from kernelgate._launch.launches import LaunchResult
from kernelgate.references._formats import Array
from kernelgate.references._protocol import SUM_STRUCTURES, Expected, NarrowSum, Offloaded

# Simulating stops here.
_DECISIVE = 100.0
# Below this, a real kernel's order of summation might just escape.
_SUFFICIENT = 2.0
_BITS_THAT_SHOW = 6
_MOST_TERMS_PER_CASE = 1 << 22
_MOST_TERMS = 1 << 24


class Sensitivity:
    """For some summed outputs and each narrow sum, the sensitivity of the rows that were really launched."""

    def __init__(self, sweep: Sweep, outputs: Sequence[str]) -> None:
        self._sweep = sweep
        self._op = op = sweep.context.kernel.op
        # Of a control, only the verdict is read.
        self._decisive = _SUFFICIENT if sweep.context.is_control else _DECISIVE
        self._simulated_terms = dict.fromkeys(outputs, 0)
        # In a block, products of MXFP4 codes have so few bits that a 16-bit sum of a short run is exact, and no fault.
        as_mxfp4 = [name for name, format in op.quantised.items() if format.is_e2m1 and format.scale_rule]
        has_exact_runs = max(1 if name in as_mxfp4 else each.format.precision for name, each in op.inputs.items()) == 1
        # The widest comes first, since it hides best.
        narrow_sums = [
            NarrowSum(format, structure, rescaled=True)
            for format in reversed(narrower_accumulators(op))
            for structure in SUM_STRUCTURES
            if not (has_exact_runs and structure.startswith("runs"))
        ]
        self._by_output: dict[str, dict[NarrowSum, float]] = {}
        for name in outputs:
            # An output or an operand that keeps few bits on purpose hides a sum that keeps nearly as many.
            most_bits = min(op.options.output_bits or math.inf, op.operand_bits(name) or math.inf) - _BITS_THAT_SHOW
            self._by_output[name] = {each: 0.0 for each in narrow_sums if each.accumulator.precision <= most_bits}

    def measure(self, case: Case, result: LaunchResult) -> None:
        """Include a case that the sweep has launched, for each output whose budget lasts."""
        for name, terms in self._simulated_terms.items():
            if terms <= _MOST_TERMS:
                self.measure_one(name, case, result)

    def measure_one(self, output: str, case: Case, result: LaunchResult) -> None:
        """Include a case that the sweep has launched, for one output."""
        if self._least(output) < self._decisive:
            intervals = self._sweep.expected(case.input_set)
            expected = intervals.without_copy(output) if isinstance(intervals, Offloaded) else intervals[output]
            self._simulate(output, case, expected)

    def include(self, case: Case, intervals: Mapping[str, Expected]) -> None:
        """Include a case that has intervals of its own."""
        for name in self._by_output:
            if self._least(name) < self._decisive:
                self._simulate(name, case, intervals[name])

    def is_sufficient(self, output: str) -> bool:
        """Return whether every narrow sum would clearly fail. If none is narrow enough, the resolution decides."""
        return self._least(output) >= _SUFFICIENT

    def _simulate(self, output: str, case: Case, of_input_set: Expected) -> None:
        """Simulate each narrow sum on a case's rows."""
        op, input_set, found = self._op, case.input_set, self._by_output[output]
        launched = {dim: np.unique(case.indices[dim]) for dim in op.batch_dims}
        # To gather all the rows would copy them for nothing.
        launched = {dim: rows for dim, rows in launched.items() if len(rows) < input_set.shape[dim]}
        shape = {**input_set.shape, **{dim: len(indices) for dim, indices in launched.items()}}
        values = {name: gather(op.inputs[name], unique, launched) for name, unique in input_set.values.items()}
        expected = of_input_set.select(partial(gather, op.outputs[output], indices=launched))
        limit = self._simulated_terms[output] + _MOST_TERMS_PER_CASE
        for part in op.output_parts(values, shape, output):
            # A costly part is simulated only for what is still in doubt.
            is_costly = part.terms * len(found) > _MOST_TERMS_PER_CASE
            enough = _SUFFICIENT if is_costly else self._decisive
            pending = [narrow for narrow in found if found[narrow] < enough]
            if not pending or self._simulated_terms[output] > limit:
                return
            of_part = expected[part.index].select(np.asarray)
            for narrow in pending:
                ratios = _errors_outside(of_part, part.simulate(narrow))
                found[narrow] = float(np.max(ratios, initial=found[narrow]))
                self._simulated_terms[output] += part.terms
                if is_costly and found[narrow] < _SUFFICIENT:
                    # These inputs will not settle it.
                    break

    def metrics(self, output: str) -> dict[str, float]:
        """Return the sensitivity to each accumulator, as a receipt stores it."""
        # JSON has no infinity, and past the decisive value the figure is only where the search stopped.
        return {name: round(min(value, _DECISIVE), 2) for name, value in self._by_accumulator(output).items()}

    def describe(self, output: str) -> str:
        """Return a note on one output for the check's detail."""
        found = self._by_accumulator(output)
        if not found:
            return f"{output}: no 16-bit sum has clearly fewer bits than it declares, so none is simulated"
        return f"{output}: " + ", ".join(f"{name} sums {_how_exposed(value)}" for name, value in found.items())

    def _by_accumulator(self, output: str) -> dict[str, float]:
        """Return each accumulator's sensitivity in the structure that hides it best."""
        least: dict[str, float] = {}
        for narrow, value in reversed(self._by_output[output].items()):
            least[narrow.accumulator.name] = min(value, least.get(narrow.accumulator.name, math.inf))
        return least

    def _least(self, output: str) -> float:
        return min(self._by_output[output].values(), default=math.inf)


def _errors_outside(expected: Expected, simulated: Array) -> Array:
    """Return the error, over its bound, of each simulated value that would fail once it is stored."""
    stored = expected.stored(simulated)
    # Only a finite value shows lost bits.
    outside = np.isfinite(stored) & np.isfinite(expected.middle) & ~expected.admits(stored)
    return expected[outside].error_ratios(stored[outside])


def _how_exposed(sensitivity: float) -> str:
    if sensitivity >= _DECISIVE:
        return f"would err by {_DECISIVE:.0f} or more times the error bound"
    if sensitivity > 1:
        return f"would err by {math.floor(sensitivity * 10) / 10:g} times the error bound"
    return "could go unseen"
