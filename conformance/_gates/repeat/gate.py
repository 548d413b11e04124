"""Gate 2: the bytes repeat, whatever memory held and whatever ran before. No reference is needed."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelgate._failures import saved
from kernelgate._gates.repeat import oclgrind, race_check
from kernelgate._gates.repeat.batch_invariance import check_batch_invariance
from kernelgate._gates.repeat.differences import Comparer
from kernelgate._gates.repeat.returned import check_returned_outputs
from kernelgate._gates.repeat.schedules import Schedules
from kernelgate._gates.repeat.streams import check_streams
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case
from kernelgate._inputs.shapes import all_shapes
from kernelgate._judge.check import CheckContext, GateResult
from kernelgate._judge.schedule import launch_cost, one_case
from kernelgate._launch.harness import Harness
from kernelgate._launch.launches import Conditions, LaunchResult
from kernelgate._launch.thread_order import Order
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._text import counted
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import Capability, Placement
from kernelgate.runners._memory.guarded import HUGE, NEGATIVE, ZERO
from kernelgate.runners._ptx.schedules import Schedule

# Costs and budgets are in units of `launch_cost`. A larger shape gets only what no smaller one can show.
_LARGE_COST = 1 << 22
# A served shape is repeated until one of these is reached.
_REPEAT_BUDGET = 1 << 24
_MOST_REPEATS = 128
# No built-in control is left to chance.
_CONTROL_REPEATS = 8
# About half of all sums round alike in both orders, and a small shape has few sums.
_MOST_CANCELLING_CASES = 16
_CANCELLING_BUDGET = 1 << 18
# By `Harness.poisons_shared`.
_POISON_NOTES = {
    True: "4 poisons, also in shared memory",
    False: "4 poisons, none in shared memory on this device",
    None: "4 poisons",
}


def run(context: CheckContext) -> GateResult:
    """Run gate 2: launch each case again under other conditions, and compare the bytes.

    It is unproven if a part that this device should manage did not run.
    """
    if case := saved.load(context):
        # It is not counted, so that the metrics do not depend on what is on disk.
        _Repeats(context).check(case, is_thorough=True)
    kernel, repeats = context.kernel, _Repeats(context)

    shapes = [
        shape for shape in all_shapes(kernel) if shape in kernel.served or launch_cost(kernel, shape) <= _LARGE_COST
    ]
    if len(shapes) > len(kernel.served):
        # Code that is compiled or tuned on demand must meet what it serves first.
        for shape in filter(context.can_hold, kernel.served):
            with context.holding(shape):
                repeats.launch_twice(context.ordinary_case(shape))
    if len(shapes) > 1:
        # The smallest comes again, to find what the largest left behind.
        shapes.append(shapes[0])
    for done, shape in enumerate(shapes):
        if not context.finished and context.can_hold(shape):
            with (
                context.holding(shape),
                context.harness.stage(f"shape {done + 1} of {len(shapes)}", done / len(shapes)),
            ):
                repeats.check(context.ordinary_case(shape))

    if kernel.op.summed_outputs and not context.finished:
        for shape in kernel.served:
            # A large shape has so many outputs that some lie on a rounding's edge anyway.
            if launch_cost(kernel, shape) <= _LARGE_COST and context.can_hold(shape):
                repeats.check_order(shape)

    if context.harness.returned_outputs:
        check_returned_outputs(context, all_shapes(kernel))

    invariance = check_batch_invariance(context) if kernel.batch_invariant and not context.finished else ""
    streams = check_streams(context) if _tries_streams(context) else ""
    unchecked = race_check.unavailable_on(context.harness.device.info.backend)
    races = unchecked or (repeats.schedules.result() if repeats.schedules else oclgrind.check(context))
    beside = "unmapped pages" if context.harness.device.info.has_unmapped_pages else "guard zones"
    # A kernel that never ran may not even build.
    reordering = context.harness.reordering if repeats.shapes and not context.finished else None
    gaps = [*(reordering.gaps if reordering else ()), *_poison_gaps(context.harness)]
    notes = (
        *gaps,
        f"{counted(len(repeats.shapes), 'shape')}, {counted(repeats.launches, 'launch')}",
        _POISON_NOTES[context.harness.poisons_shared],
        f"{beside} on both sides",
        *(reordering.notes if reordering else ()),
        races.note,
        races.gap,
        invariance,
        streams,
    )
    outcome = Outcome.UNPROVEN if gaps or races.is_unproven else Outcome.PASS
    result = context.report(outcome, notes, shapes=len(repeats.shapes), launches=repeats.launches, **races.figures)
    return replace(result, undecided=races.undecided)


def _tries_streams(context: CheckContext) -> bool:
    """Tell whether to go on to the streams. They take long, so the baseline of other built-in controls is spared."""
    modes, faults = context.harness.stream_modes, context.kernel.controls
    is_spared = context.is_builtin_control and faults and not any(fault.reason in modes for fault in faults)
    return bool(modes) and not is_spared and not context.finished


def _poison_gaps(harness: Harness) -> list[str]:
    """Say why a kernel's shared memory went without poison, on a device that should manage that."""
    if harness.poisons_shared is False and harness.device.why_no_poison:
        return [f"shared memory was not poisoned, since {harness.device.why_no_poison}"]
    return []


class _Repeats:
    """Chooses the conditions under which each case is launched again."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._comparer = Comparer(context)
        #: What the latest case left in its scratch buffers.
        self._stale_scratch: Sequence[Array] = ()
        self.shapes: set[str] = set()
        self._most_repeats = _CONTROL_REPEATS if context.is_builtin_control else _MOST_REPEATS
        scheduling = None if context.is_control_without(Capability.SCHEDULES) else context.harness.scheduling
        self.schedules = Schedules(scheduling) if scheduling else None

    @property
    def launches(self) -> int:
        return self._comparer.launches

    def check(self, case: Case, *, is_thorough: bool = False) -> None:
        """Launch a case, and again with other poisons, placements and thread orders, and after other inputs."""
        kernel, shape, comparer = self._context.kernel, case.shape, self._comparer
        first = comparer.run(case, Conditions())
        if first is None:
            return
        self.shapes.add(kernel.describe(shape))
        earlier_scratch, self._stale_scratch = self._stale_scratch, first.stale_scratch()
        # Holding on to the buffers would keep their memory from the next launches.
        baseline = replace(first.kept(), buffers={}, scratch=[])
        del first

        cost, is_served = launch_cost(kernel, shape), shape in kernel.served
        comparer.compare_each(case, baseline, self._conditions(cost, is_served=is_served))
        self._try_schedules(case, baseline, is_thorough=is_thorough or (is_served and cost <= _LARGE_COST))
        if earlier_scratch:
            comparer.compare(case, baseline, Conditions(stale_scratch=earlier_scratch))
        if (is_served and cost <= _LARGE_COST) or self._stale_scratch:
            other_inputs = self._context.ordinary_case(shape, 1)
            if other := comparer.run(other_inputs, Conditions()):
                conditions = Conditions(stale_scratch=other.stale_scratch())
                comparer.compare(case, baseline, conditions, after_other_inputs=True)

    def _try_schedules(self, case: Case, baseline: LaunchResult, *, is_thorough: bool) -> None:
        if self.schedules is None or self._context.finished:
            return
        comparer = self._comparer
        is_thorough |= self.schedules.has_new_kernel()
        chosen = self.schedules.for_latest_call(both_ways=is_thorough)
        # A workspace that is not ours holds the last launch's values, and to read those too early would change nothing.
        if chosen and is_thorough and (self.schedules.has_variables() or self._context.harness.may_allocate):
            comparer.decoy = self._context.ordinary_case(case.shape, 1)
        try:
            for schedule in chosen:
                comparer.compare(case, baseline, Conditions(order=schedule))
        finally:
            comparer.decoy = None
        is_affordable = is_thorough or launch_cost(self._context.kernel, case.shape) <= _LARGE_COST
        if is_affordable and not self._context.finished and self.schedules.has_private_arrays():
            comparer.run(case, Conditions(order=Schedule(is_unoptimised=True)))

    def launch_twice(self, case: Case) -> None:
        """Compare a shape's very first launch with its second."""
        if first := self._comparer.run(case, Conditions()):
            self._comparer.compare(case, first.kept(), Conditions())

    def check_order(self, shape: Shape) -> None:
        """Repeat launches on values that cancel, whose sums show the order of their terms."""
        kernel = self._context.kernel
        # Where we cannot change the order, we can only give the device two chances to.
        others = [Conditions(order=Order.REVERSED)] if Order.REVERSED in self._orders else [Conditions()] * 2
        for turn in range(min(_MOST_CANCELLING_CASES, math.ceil(_CANCELLING_BUDGET / launch_cost(kernel, shape)))):
            case = one_case(kernel, shape, pattern_sets.cancelling(kernel), self._context.seed + turn)
            if first := self._comparer.run(case, Conditions()):
                self._comparer.compare_each(case, first.kept(), others)

    @property
    def _orders(self) -> tuple[Order, ...]:
        """The other orders in which this kernel's threads can run."""
        reordering = self._context.harness.reordering
        return reordering.orders if reordering else ()

    def _conditions(self, cost: float, *, is_served: bool) -> list[Conditions]:
        """Return the conditions for the launches that follow a case's first."""
        has_unmapped_pages = self._context.harness.device.info.has_unmapped_pages
        at_end = Placement.AT_END if has_unmapped_pages else Placement.GUARDED
        at_start = Placement.AT_START if has_unmapped_pages else Placement.GUARDED
        reordered = [Conditions(order=order) for order in self._orders]
        if cost > _LARGE_COST:
            poisoned = [Conditions(HUGE, placement=at_end)]
            if has_unmapped_pages:
                poisoned.append(Conditions(ZERO, placement=at_start))
            return poisoned + reordered
        repeats = min(self._most_repeats, int(_REPEAT_BUDGET / cost)) if is_served else 0
        poisoned = [Conditions(HUGE), Conditions(NEGATIVE, placement=at_end), Conditions(ZERO, placement=at_start)]
        return [Conditions()] * repeats + poisoned + reordered
