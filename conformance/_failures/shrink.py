"""The search for the smallest shape and the simplest values that still fail in the same way."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from kernelgate._declare.options import Refused
from kernelgate._inputs.cases import Case
from kernelgate._inputs.pattern_sets import float_inputs
from kernelgate._inputs.shapes import size_sweep
from kernelgate._judge.check import CheckContext
from kernelgate._judge.schedule import launch_cost
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Shape
from kernelgate.runners._errors import DeviceLostError, KernelFaultError

_MOST_LAUNCHES = 150
# A larger case is neither shrunk nor saved.
_MOST_ELEMENTS = 1 << 24
# In units of `launch_cost`.
_MOST_COST = 1 << 24
# How many parts of one input are tried with zeros or ones in them.
_MOST_PARTS = 16


@dataclass(frozen=True)
class Failure:
    """A case that fails."""

    case: Case
    #: What went wrong, as in "y[0] is 8; a correct kernel stores 9".
    symptom: str
    #: The index of the wrong element along each of its dimensions.
    position: Mapping[str, int] = field(default_factory=dict)
    #: What is saved beside the inputs.
    arrays: Mapping[str, Array] = field(default_factory=dict)


#: Launches a case from `Case.from_values`, and returns None unless it fails in the way that is looked for.
Probe = Callable[[Case], Failure | None]


class Shrinker:
    """One search, which stops when its `share` of the budget is spent."""

    def __init__(self, context: CheckContext, probe: Probe, share: float) -> None:
        self._share = share
        self._context = context
        self._kernel = context.kernel
        self._probe = probe
        self._launches = 0
        self._cost = 0.0

    def shrink(self, case: Case, position: Mapping[str, int]) -> Failure | None:
        """Return the smallest failure found, or None if no case that is small enough to save fails again."""
        best = self._reproduce(case, position)
        if best is None:
            return None
        for dim in self._kernel.varied:
            best = self._shorten(best, dim)
        for name in float_inputs(self._kernel):
            best = self._simplify(best, name)
        return best

    def _reproduce(self, case: Case, position: Mapping[str, int]) -> Failure | None:
        """Try the least batch that holds the wrong element, and then the entire case."""
        kept = {}
        for dim in self._kernel.op.batch_dims:
            size = self._kernel.op.nearest_fit({**case.shape, dim: size_sweep(self._kernel, dim)[0]})[dim]
            length = case.shape[dim]
            start = _start_around(position.get(dim, 0), size, length)
            kept[dim] = np.arange(start, min(start + size, length))
        for candidate in (case.restricted(kept), case):
            if self._kernel.op.elements(candidate.shape) > _MOST_ELEMENTS:
                continue
            if failure := self._attempt(candidate.shape, candidate.values()):
                return failure
        return None

    def _shorten(self, best: Failure, dim: str) -> Failure:
        """Return the failure with the shortest slice along a dimension, or `best` if no slice fails."""
        for start, size in self._slices(best, dim):
            if not self._has_budget:
                break
            shape = self._kernel.op.nearest_fit({**best.case.shape, dim: size})
            if shorter := self._attempt(shape, self._sliced(best.case, dim, start, shape)):
                return shorter
        return best

    def _slices(self, failure: Failure, dim: str) -> Iterator[tuple[int, int]]:
        """Yield starts and sizes, smallest first: at the beginning, at the end, and around the wrong element."""
        length = failure.case.shape[dim]
        fitted = (
            self._kernel.op.nearest_fit({**failure.case.shape, dim: size}) for size in size_sweep(self._kernel, dim)
        )
        for size in dict.fromkeys(shape[dim] for shape in fitted):
            if size < length:
                for start in sorted({0, length - size, _start_around(failure.position.get(dim, 0), size, length)}):
                    yield start, size

    def _sliced(self, case: Case, dim: str, start: int, shape: Shape) -> dict[str, Array]:
        """Cut a slice out of each input. Indexes and lengths that refer to the dimension move with it."""
        op, values, size = self._kernel.op, dict(case.input_set.values), shape[dim]
        for name, operand in op.inputs.items():
            for axis, each in enumerate(operand.dims):
                # A dimension that follows from this one, as a count of its blocks does, is cut at the same place.
                if shape[each] < case.shape[each]:
                    first = min(start * case.shape[each] // case.shape[dim], case.shape[each] - shape[each])
                    values[name] = values[name].take(range(first, first + shape[each]), axis)
            rule = op.integers.get(name)
            if rule is not None and rule.dim == dim:
                moved = np.clip(values[name] - start, *rule.bounds({dim: size}))
                values[name] = np.where(values[name] == rule.padding, values[name], moved)
        return values

    def _simplify(self, best: Failure, name: str) -> Failure:
        """Try ones in an input, then integers, and then zeros or ones over ever smaller parts of it."""
        array = best.case.input_set.values[name]
        if ones := self._attempt_input(best, name, np.ones_like(array)):
            return ones
        # Adding zero turns -0 into 0. NumPy gives a scalar for an operand with no dimensions.
        best = self._attempt_input(best, name, np.asarray(np.rint(array) + 0.0)) or best
        parts = deque([range(array.size)])
        for _ in range(_MOST_PARTS):
            if not parts:
                break
            part = parts.popleft()
            simpler = self._attempt_constant(best, name, part, 0.0) or self._attempt_constant(best, name, part, 1.0)
            if simpler is not None:
                best = simpler
            elif len(part) > 1:
                parts += [part[: len(part) // 2], part[len(part) // 2 :]]
        return best

    def _attempt_constant(self, failure: Failure, name: str, part: range, constant: float) -> Failure | None:
        array = np.array(failure.case.input_set.values[name])
        array.flat[part.start : part.stop] = constant
        return self._attempt_input(failure, name, array)

    def _attempt_input(self, failure: Failure, name: str, array: Array) -> Failure | None:
        """Try a failure's case with one input replaced, if that changes it and the budget allows."""
        values = failure.case.input_set.values
        if not self._has_budget or np.array_equal(array, values[name], equal_nan=True):
            return None
        return self._attempt(failure.case.shape, {**values, name: array})

    def _attempt(self, shape: Shape, values: Mapping[str, Array]) -> Failure | None:
        """Probe a case, if the declaration promises it. A launch that fails in another way does not count."""
        kernel = self._kernel
        if self._context.device_lost or not (kernel.admits(shape) and kernel.promises(shape, values)):
            return None
        self._launches += 1
        self._cost += launch_cost(kernel, shape)
        try:
            return self._probe(Case.from_values(kernel.op, shape, values))
        except (Refused, KernelFaultError) as error:
            self._context.device_lost |= isinstance(error, DeviceLostError)
            return None

    @property
    def _has_budget(self) -> bool:
        return self._launches < self._share * _MOST_LAUNCHES and self._cost < self._share * _MOST_COST


def _start_around(index: int, size: int, length: int) -> int:
    """Return the start of `size` indices that hold `index`. It is a multiple of `size` where that fits."""
    return max(0, min(index // size * size, length - size))
