"""The part of gate 3 that goes past the served sizes, to those at which a grid or an offset overflows."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from kernelgate._declare.kernel import Kernel
from kernelgate._declare.options import Refused
from kernelgate._gates.sweep import Sweep
from kernelgate._judge.check import GateResult
from kernelgate._judge.host_memory import INDEX_BYTES, operand_bytes
from kernelgate._judge.schedule import launch_cost
from kernelgate._launch.edge_shapes import OVERSIZED, OVERSIZED_ADVICE
from kernelgate._launch.image_harness import ImageHarness
from kernelgate._launch.launches import Conditions
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import Triple
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._platform import available_bytes

# What a grid's second and third axes take, and how many bytes or elements an int can index.
_MOST_GROUPS = 65_535
_INT_RANGE = 2**31
# A default run goes past a limit only if a served shape is within this factor of it.
_NEAR = 4
# So many entries of the batch lie past the limit.
_BEYOND = 3
# The host holds the operands, a CPU device's copy of them, and the bytes read back.
_COPIES_IN_MEMORY = 3
# In units of `launch_cost`.
_MOST_COST = 2**36


class _Limit(NamedTuple):
    label: str
    most: int
    #: Returns how much of it a shape takes.
    measure: Callable[[Shape], int]
    #: Whether a launcher may hold the measure at the limit. Such a shape must be tried too.
    may_be_clamped: bool = False


def is_near_a_limit(kernel: Kernel) -> bool:
    """Tell from its declaration whether a default run goes past the served sizes, so that the control goes with it."""
    return any(_past(kernel, limit, is_deep=False) for limit in _declared_limits(kernel))


def takes_gigabytes(kernel: Kernel) -> bool:
    """Tell whether a default run goes past 2^31 bytes or elements, where the memory for that is free."""
    return any(_past(kernel, limit, is_deep=False) for limit in _declared_limits(kernel) if limit.most == _INT_RANGE)


class OversizedCheck:
    """Launches one shape past each limit, where memory allows."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._tried: list[str] = []

    def run(self) -> str:
        """Check the shapes, and return a note on each."""
        context, kernel = self._sweep.context, self._sweep.context.kernel
        if context.has_failed or context.must_start_again or context.unheld:
            return ""
        notes: dict[str, None] = {}
        endings: dict[str, str] = {}
        for limit in (*self._grid_limits(), *_declared_limits(kernel)):
            shape = _past(kernel, limit, is_deep=context.deep_seconds is not None)
            if shape is not None and not context.has_failed:
                if (where := kernel.describe(shape)) not in endings:
                    endings[where] = self._check(shape)
                notes[endings[where].format(limit.label)] = None
        return ", ".join(notes)

    def advise(self, result: GateResult) -> None:
        """Say what to do about each finding at one of the shapes, since the declaration does not promise them."""
        for finding in result.findings:
            if where := next((each for each in self._tried if any(each in line for line in finding.lines)), None):
                finding.lines.append(f"{where} is {OVERSIZED}: {OVERSIZED_ADVICE}")

    def _check(self, shape: Shape) -> str:
        """Launch a shape, and return a note with a place for the limit's label."""
        context, kernel = self._sweep.context, self._sweep.context.kernel
        if not _fits(kernel, shape):
            return "not past {}, which is too large here"
        self._tried.append(where := kernel.describe(shape))
        try:
            case = context.ordinary_case(shape)
            if self._sweep.check(case, Conditions(is_oversized=True), counted=False):
                return "past {}"
        except MemoryError:
            return "not past {}, which the device has no memory for"
        finally:
            context.harness.release()
        return "not past {}, which the launcher refuses" if where in context.refused else "not past {}"

    def _grid_limits(self) -> list[_Limit]:
        """Return a limit for each axis of the grid, where the launches can be seen without making them."""
        harness, kernel = self._sweep.context.harness, self._sweep.context.kernel
        if not isinstance(harness, ImageHarness):
            return []
        grids: dict[str, list[Triple]] = {}

        def groups_along(axis: int, shape: Shape) -> int:
            if (where := kernel.describe(shape)) not in grids:
                # A shape that cannot be traced counts as past the limit, so that its check says why.
                grids[where] = [(_MOST_GROUPS + 1,) * 3]
                # A trace runs `pack`, which needs the memory.
                if not kernel.packs or _fits(kernel, shape):
                    with contextlib.suppress(Refused, KernelFaultError, MemoryError):
                        grids[where] = [launch.geometry.groups for launch in harness.trace(shape)]
            most = max((grid[axis] for grid in grids[where]), default=0)
            # One group tells nothing of how an axis grows.
            return most if most > 1 else 0

        return [
            _Limit("65,535 groups", _MOST_GROUPS, partial(groups_along, axis), may_be_clamped=True) for axis in range(3)
        ]


def _declared_limits(kernel: Kernel) -> Iterator[_Limit]:
    """Yield the limits that follow from the operands' sizes alone, cheapest first."""
    operands = (*kernel.op.inputs.values(), *kernel.op.outputs.values())
    for dim in kernel.op.batch_dims:
        yield _Limit(f"65,535 along {dim}", _MOST_GROUPS, itemgetter(dim))
    yield _Limit("2^31 bytes", _INT_RANGE, lambda shape: max(each.nbytes(shape) for each in operands))
    yield _Limit("2^31 elements", _INT_RANGE, lambda shape: max(math.prod(each.extents(shape)) for each in operands))


def _past(kernel: Kernel, limit: _Limit, *, is_deep: bool) -> Shape | None:
    """Return the cheapest shape past a limit that no served shape passes, if a served one can grow to that.

    Only a batch or a table grows, since a kernel may rightly be built for the served sizes of its other dimensions.
    """
    op, taken = kernel.op, [(base, limit.measure(base)) for base in kernel.served]
    if any(amount > limit.most for _, amount in taken):
        return None
    shapes = []
    for base, amount in taken:
        if amount and (is_deep or amount * _NEAR >= limit.most):
            for dim in (each for each in (*op.batch_dims, *op.table_dims) if each in kernel.varied):
                if (shape := _grown(kernel, limit, base, dim)) is not None:
                    shapes.append(shape)
    return min(shapes, key=lambda shape: launch_cost(kernel, shape), default=None)


def _grown(kernel: Kernel, limit: _Limit, base: Shape, dim: str) -> Shape | None:
    """Return `base` with one dimension so large that it passes a limit, if that dimension leads there."""
    op, step, amount = kernel.op, kernel.varied[dim].step, limit.measure(base)
    # A last group may be nearly empty, so this takes the most entries that a group can have.
    entries_for_each = base[dim] / (amount - 1 if 1 < amount < base[dim] else amount)
    size = math.ceil((math.ceil((limit.most + 1) * entries_for_each) + _BEYOND) / step) * step
    shape = op.nearest_fit({**base, dim: size})
    if size <= kernel.largest[dim]:
        return None
    return shape if limit.measure(shape) > (amount if limit.may_be_clamped else limit.most) else None


def _fits(kernel: Kernel, shape: Shape) -> bool:
    nbytes = _COPIES_IN_MEMORY * operand_bytes(kernel.op, shape)
    nbytes += INDEX_BYTES * sum(shape[dim] for dim in kernel.op.batch_dims)
    return launch_cost(kernel, shape) <= _MOST_COST and nbytes <= available_bytes()
