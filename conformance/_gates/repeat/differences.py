"""The part of gate 2 that launches a case again, and finds the cause when its bytes differ."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from kernelgate._failures import shared_memory
from kernelgate._failures.reproducer import add_reproducer, run_with_reproducer
from kernelgate._failures.shrink import Failure, Probe
from kernelgate._gates.repeat.schedules import EXPLANATIONS, explain
from kernelgate._inputs.cases import Case
from kernelgate._judge.bitwise import Difference, first_unequal
from kernelgate._judge.check import CheckContext, Finding
from kernelgate._judge.compare import holds_poison
from kernelgate._judge.queue import Queued, run_each
from kernelgate._launch.launches import Conditions, LaunchResult, Started
from kernelgate._launch.thread_order import Order
from kernelgate.runners._api.device import Placement
from kernelgate.runners._memory.guarded import NAN
from kernelgate.runners._ptx.schedules import Schedule

# How often a difference must come and go with its suspected cause before the cause is believed.
_CONFIRMATIONS = 4
# The others need a history, or a size at which a race is lost.
_SHRUNK_REASONS = ("unwritten", "reads-poison", "order-dependent")
_ORDER_ADVICE = "look for a missing barrier, two threads that write one place, or an atomic floating-point sum"
_REPEAT_ADVICE = "look for a missing barrier, shared memory that is read unwritten, or an atomic floating-point sum"


@dataclass(frozen=True)
class _Pair:
    """Two launches of one case whose outputs differ."""

    case: Case
    #: Under the default conditions, in the same build as `changed`.
    baseline: LaunchResult
    #: Under `conditions`.
    changed: LaunchResult
    conditions: Conditions
    #: Whether a launch of other inputs came between them.
    after_other_inputs: bool


class Comparer:
    """Launches cases, counts the launches, and adds a finding where a case's bytes change."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self.launches = 0
        #: The latest case that has run in the usual order of a second build, and its result.
        self._usual: tuple[Case, LaunchResult] | None = None
        #: A case to launch before each launch that has a schedule.
        self.decoy: Case | None = None

    def run(self, case: Case, conditions: Conditions, started: Started | None = None) -> LaunchResult | None:
        """Launch a case. Return None if the check is finished, or the launch was refused or faulted."""
        if self._context.finished:
            return None
        if self.decoy is not None and isinstance(conditions.order, Schedule):
            self.run(self.decoy, Conditions())
            if self._context.finished:
                return None
        self.launches += 1
        return run_with_reproducer(self._context, case, conditions, started)

    def compare_each(self, case: Case, baseline: LaunchResult, each: Iterable[Conditions]) -> None:
        """Do as `compare` does for several conditions, whose launches may be queued together."""
        launches = (Queued(case, conditions) for conditions in each)
        run_each(
            self._context, launches, lambda queued: self.compare(case, baseline, queued.conditions, queued.started)
        )

    def compare(
        self,
        case: Case,
        baseline: LaunchResult,
        conditions: Conditions,
        started: Started | None = None,
        *,
        after_other_inputs: bool = False,
    ) -> None:
        """Launch a case under `conditions`, and add a finding for each output that differs from `baseline`."""
        context, result = self._context, self.run(case, conditions, started)
        if result is None:
            return
        differences = _differences(baseline, result)
        if not differences:
            return
        result = result.kept()
        if conditions.order:
            if (usual := self._in_second_build(case, conditions)) is None:
                return
            baseline, differences = usual, _differences(usual, result)
        pair = _Pair(case, baseline, result, conditions, after_other_inputs)
        for difference in differences:
            name = difference.output
            if name in context.failed_outputs or self._follows_alignment(pair, name):
                continue
            finding = self._diagnose(pair, difference)
            probe = _difference_probe(context, name, conditions) if finding.reason in _SHRUNK_REASONS else None
            if context.add(finding):
                add_reproducer(context, finding, _failure(case, difference, baseline, pair.changed), probe)

    def _in_second_build(self, case: Case, conditions: Conditions) -> LaunchResult | None:
        """Launch a case in the usual order of the second build, whose bits may rightly differ from the first's."""
        if self._usual is None or self._usual[0] is not case:
            result = self.run(case, _baseline_for(conditions))
            self._usual = (case, replace(result.kept(), buffers={}, scratch=[])) if result else None
        return self._usual[1] if self._usual else None

    def _race(self, pair: _Pair, name: str, line: str, schedule: Schedule) -> Finding:
        """Return the finding for an output that a schedule changes."""
        scheduling = self._context.harness.scheduling
        assert scheduling is not None

        def differs(narrowed: Schedule) -> bool:
            return not self._reproduces(pair.case, name, [(Conditions(order=narrowed), pair.baseline)])

        is_read = not self._context.is_control and "order-dependent" not in self._context.known_reasons
        explanation, site = explain(scheduling, schedule, differs) if is_read else (EXPLANATIONS[schedule.late], "")
        lines = [f"{line} {explanation.circumstance}", *filter(None, [site]), explanation.advice]
        return Finding("order-dependent", f"{name} {explanation.summary}", name, lines)

    def _diagnose(self, pair: _Pair, difference: Difference) -> Finding:
        """Return the finding for a difference, with the reason that more launches bear out."""
        context, conditions, name = self._context, pair.conditions, difference.output
        where = f"at {context.kernel.describe(pair.case.shape)}"
        line = f"{where}, {_symptom(difference)}"
        if not conditions.order and shared_memory.affects(context, pair.case, name, conditions.poison):
            return Finding("reads-poison", shared_memory.SUMMARY.format(name), name, [line, shared_memory.ADVICE])
        if symptom := _unwritten(difference, pair.baseline, pair.changed):
            return Finding("unwritten", f"{name} is not written everywhere", name, [f"{where}, {symptom}"])
        # One known finding covers a kernel whose bits vary, whether or not this device happens to vary them.
        is_known = conditions.order is not None and "unrepeatable" in context.known_reasons
        if is_known or not self._follows_conditions(pair, name):
            return Finding("unrepeatable", f"{name} changes from one launch to the next", name, [line, _REPEAT_ADVICE])
        if isinstance(conditions.order, Schedule):
            return self._race(pair, name, line, conditions.order)
        if conditions.order and context.harness.reordering:
            lines = [f"{line} with {context.harness.reordering.description}", _ORDER_ADVICE]
            return Finding("order-dependent", f"{name} depends on which work-item runs first", name, lines)
        if conditions.stale_scratch or pair.after_other_inputs:
            summary = f"{name} depends on what an earlier launch left behind"
            return Finding("stale-state", summary, name, [f"{line} after other inputs"])
        summary = f"{name} depends on {self._memory_read(pair, name)}"
        line += f", when the poison changes from {NAN.name} to {conditions.poison.name}"
        return Finding("reads-poison", summary, name, [line])

    def _follows_alignment(self, pair: _Pair, name: str) -> bool:
        """Return whether the placement alone explains the difference, which is no fault.

        A kernel may pick its order of summation by its buffers' alignment, and a placement changes that.
        """
        conditions = pair.conditions
        if conditions.placement is not Placement.AT_END:
            return False
        only_poison = (Conditions(conditions.poison), pair.baseline)
        only_placement = (Conditions(placement=conditions.placement), pair.changed)
        return self._reproduces(pair.case, name, [only_poison, only_placement] * _CONFIRMATIONS)

    def _follows_conditions(self, pair: _Pair, name: str) -> bool:
        """Return whether the same conditions keep giving the same bits, so that the difference lies in them."""
        baseline, changed = (_baseline_for(pair.conditions), pair.baseline), (pair.conditions, pair.changed)
        if pair.conditions.order:
            # A lost race reads whatever was there, so only the usual order can repeat.
            return self._reproduces(pair.case, name, [baseline] * _CONFIRMATIONS)
        if pair.conditions.stale_scratch or pair.conditions != Conditions():
            return self._reproduces(pair.case, name, [changed, baseline, baseline, changed] * (_CONFIRMATIONS // 2))
        if pair.after_other_inputs:
            # State outside scratch cannot be put back, so only the changed bits can repeat.
            return self._reproduces(pair.case, name, [changed] * _CONFIRMATIONS)
        return False

    def _memory_read(self, pair: _Pair, name: str) -> str:
        """Name the memory that an output depends on, by changing the poison of one buffer at a time."""
        for buffer, placed in pair.changed.buffers.items():
            only_there = Conditions(exceptions={buffer: pair.conditions.poison})
            if self._reproduces(pair.case, name, [(only_there, pair.baseline)]):
                continue
            if placed.given is None:
                return f"what {buffer} held before the launch, or on the memory beside it"
            return f"the memory beside {buffer}"
        return "memory that the kernel does not own, or on where its buffers lie"

    def _reproduces(self, case: Case, name: str, launches: Iterable[tuple[Conditions, LaunchResult]]) -> bool:
        """Launch under each of the conditions in turn, and return whether an output always has the bits beside them.

        A launch that does not run counts as the same.
        """
        for conditions, earlier in launches:
            result = self.run(case, conditions)
            if result is not None and not earlier.stored[name].has_bytes_of(result.stored[name]):
                return False
        return True


def _differences(first: LaunchResult, second: LaunchResult) -> list[Difference]:
    found = (first_unequal(name, first.stored[name], stored) for name, stored in second.stored.items())
    return [difference for difference in found if difference is not None]


def _baseline_for(conditions: Conditions) -> Conditions:
    """Return the conditions to compare with. Another order has a build of its own, whose bits may rightly differ."""
    if isinstance(conditions.order, Schedule):
        return Conditions(order=Schedule())
    return Conditions(order=Order.USUAL if conditions.order else None)


def _symptom(difference: Difference) -> str:
    return f"{difference.element} is {difference.first}, and then {difference.second}"


def _unwritten(difference: Difference, first: LaunchResult, second: LaunchResult) -> str:
    """Return the symptom of an element that kept its poison in both launches, or "" if it did not."""
    is_unwritten = _is_poison(first, difference) and _is_poison(second, difference)
    return f"{difference.element} holds what it held before the launch" if is_unwritten else ""


def _failure(case: Case, difference: Difference, first: LaunchResult, second: LaunchResult) -> Failure:
    position = dict(zip(case.input_set.op.outputs[difference.output].dims, difference.index, strict=True))
    arrays = first.outputs | {f"{name}.then": stored for name, stored in second.outputs.items()}
    return Failure(case, _unwritten(difference, first, second) or _symptom(difference), position, arrays)


def _difference_probe(context: CheckContext, name: str, conditions: Conditions) -> Probe:
    # Between guard zones, since an unmapped page would end the search along with the worker.
    guarded = replace(conditions, placement=Placement.GUARDED)

    def probe(case: Case) -> Failure | None:
        if isinstance(conditions.order, Schedule):
            # Only the kernels of the call before get second builds.
            context.harness.run(case.stored, case.shape, Conditions())
        first = context.harness.run(case.stored, case.shape, _baseline_for(conditions)).kept()
        second = context.harness.run(case.stored, case.shape, guarded).kept()
        difference = first_unequal(name, first.stored[name], second.stored[name])
        return _failure(case, difference, first, second) if difference else None

    return probe


def _is_poison(result: LaunchResult, difference: Difference) -> bool:
    """Return whether the element that differs still holds its buffer's poison in one launch."""
    element = np.reshape(result.outputs[difference.output][difference.index], 1)
    word = result.poison_words.get(difference.output)
    if element.itemsize == 1:
        return word is not None and element.view(np.uint8)[0] in word.to_bytes(2)
    return bool(holds_poison(element, word)[0])
