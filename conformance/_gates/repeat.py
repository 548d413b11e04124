"""Gate 2: the bytes repeat, whatever memory held and whatever ran before. No reference is needed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernelgate._gates import saved, shared_memory
from kernelgate._gates.bits import Difference, first_unequal
from kernelgate._gates.invariance import check_batch_invariance
from kernelgate._gates.judge import holds_poison
from kernelgate._gates.schedule import launch_cost, one_case
from kernelgate._gates.shrink import Failure, Probe
from kernelgate._gates.smallest import keep_smallest, run_keeping_faults
from kernelgate._gates.streams import check_streams
from kernelgate._gates.trial import Finding, Report, Trial
from kernelgate._inputs import families
from kernelgate._inputs.cases import Case
from kernelgate._inputs.shapes import all_shapes
from kernelgate._session.harness import Conditions, Result
from kernelgate._session.reordering import Order
from kernelgate.references._formats import Array
from kernelgate.references._formula.op import Shape
from kernelgate.runners._device import Placement
from kernelgate.runners._guarded import HUGE, NAN, NEGATIVE, ZERO

# In units of `launch_cost`: a shape above the first gets only what no smaller shape can show,
# and a served shape is repeated until the second is spent.
_LARGE = 1 << 22
_REPEAT_BUDGET = 1 << 24
_MOST_REPEATS = 128
# About half of all sums round alike in both orders, and a small shape has few sums.
_MOST_CANCELLING_CASES = 16
_CANCELLING_BUDGET = 1 << 18
# How often a difference must come and go with its suspected cause before the cause is believed.
_CONFIRMATIONS = 4
# The others need a history, or a size at which a race is lost.
_SHRUNK_REASONS = ("unwritten", "reads-poison", "order-dependent")
_LATE = (Order.EVEN_WARPS_LATE, Order.ODD_WARPS_LATE)
_ORDER_ADVICE = "look for a missing barrier, two threads that write one place, or an atomic floating-point sum"
_SHARED_NOTES = {True: "also in shared memory", False: "none in shared memory on this device", None: ""}
_REPEAT_ADVICE = "look for a missing barrier, shared memory that is read unwritten, or an atomic floating-point sum"


def run(trial: Trial) -> Report:
    kernel, repeats = trial.kernel, _Repeats(trial)
    shapes = [shape for shape in all_shapes(kernel) if shape in kernel.served or launch_cost(kernel, shape) <= _LARGE]
    if case := saved.load(trial):
        # It is not counted, so that the figures do not depend on what is on disk.
        _Repeats(trial).check(case)
    # The smallest comes again, to meet what the largest left behind.
    for shape in [*shapes, *shapes[:1]] if len(shapes) > 1 else shapes:
        if not trial.finished:
            repeats.check(one_case(kernel, shape, families.ordinary(kernel), trial.seed))
    if kernel.op.summed_outputs and not trial.finished:
        # A large shape has so many outputs that some lie on a rounding's edge anyway.
        for shape in (shape for shape in kernel.served if launch_cost(kernel, shape) <= _LARGE):
            repeats.check_order(shape)
    invariance = check_batch_invariance(trial) if kernel.batch_invariant and not trial.finished else ""
    pages = (
        "unmapped pages on both sides" if trial.harness.device.info.has_unmapped_pages else "guard zones on both sides"
    )
    streams = check_streams(trial) if trial.harness.has_streams and not trial.finished else ""
    counts = f"{len(repeats.shapes)} shapes, {repeats.launches} launches"
    poisons = ", ".join(filter(None, ("4 poisons", _SHARED_NOTES[trial.harness.poisons_shared])))
    parts = (counts, poisons, pages, _other_order(trial), invariance, streams)
    return trial.report("pass", parts, shapes=len(repeats.shapes), launches=repeats.launches)


class _Repeats:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._leftovers: Sequence[Array] = ()
        self.shapes: set[str] = set()
        self.launches = 0

    def check(self, case: Case) -> None:
        trial, kernel, shape = self._trial, self._trial.kernel, case.shape
        first = self._run(case, Conditions())
        if first is None:
            return
        self.shapes.add(kernel.describe(shape))
        earlier, self._leftovers = self._leftovers, first.leftovers()
        baseline = replace(first.kept(), buffers={}, scratch=[])
        del first
        cost = launch_cost(kernel, shape)
        for conditions in self._conditions(cost, served=shape in kernel.served):
            self._compare(case, baseline, conditions)
        if earlier:
            self._compare(case, baseline, Conditions(leftovers=earlier))
        if (shape in kernel.served and cost <= _LARGE) or self._leftovers:
            other = self._run(one_case(kernel, shape, families.ordinary(kernel), trial.seed + 1), Conditions())
            if other is not None:
                self._compare(case, baseline, Conditions(leftovers=other.leftovers()), after_another=True)

    def check_order(self, shape: Shape) -> None:
        """Where we cannot change the order, we can only give the device the chance to."""
        kernel = self._trial.kernel
        others = [Conditions(order=Order.REVERSED)] if Order.REVERSED in self._orders else [Conditions()] * 2
        for turn in range(math.ceil(min(_MOST_CANCELLING_CASES, _CANCELLING_BUDGET / launch_cost(kernel, shape)))):
            case = one_case(kernel, shape, families.cancelling(kernel), self._trial.seed + turn)
            if first := self._run(case, Conditions()):
                baseline = first.kept()
                for conditions in others:
                    self._compare(case, baseline, conditions)

    @property
    def _orders(self) -> tuple[Order, ...]:
        reordering = self._trial.harness.reordering
        return reordering.orders if reordering else ()

    def _conditions(self, cost: float, *, served: bool) -> list[Conditions]:
        paged = self._trial.harness.device.info.has_unmapped_pages
        at_end, at_start = (Placement.AT_END, Placement.AT_START) if paged else (Placement.GUARDED,) * 2
        reordered = [Conditions(order=order) for order in self._orders]
        if cost > _LARGE:
            return [Conditions(HUGE, placement=at_end), Conditions(ZERO, placement=at_start)][: 1 + paged] + reordered
        repeats = min(_MOST_REPEATS, int(_REPEAT_BUDGET / cost)) if served else 0
        poisoned = [Conditions(HUGE), Conditions(NEGATIVE, placement=at_end), Conditions(ZERO, placement=at_start)]
        return [Conditions()] * repeats + poisoned + reordered

    def _run(self, case: Case, conditions: Conditions) -> Result | None:
        if self._trial.finished:
            return None
        self.launches += 1
        return run_keeping_faults(self._trial, case, conditions)

    def _differences(self, result: Result | None, baseline: Result) -> dict[str, Difference]:
        found = (
            (first_unequal(name, baseline.stored[name], stored) for name, stored in result.stored.items())
            if result
            else ()
        )
        return {difference.output: difference for difference in found if difference}

    def _compare(self, case: Case, baseline: Result, conditions: Conditions, *, after_another: bool = False) -> None:
        result = self._run(case, conditions)
        differences = self._differences(result, baseline)
        if result is None or not differences:
            return
        changed = result.kept()
        trial = self._trial
        for name, difference in differences.items():
            if name in trial.failed_outputs or self._follows_alignment(case, name, baseline, changed, conditions):
                continue
            if conditions.order in _LATE and name not in self._differences(
                self._run(case, _usual(conditions)), changed
            ):
                continue
            finding = self._finding(case, difference, baseline, changed, conditions, after_another)
            probe = _difference_probe(trial, name, conditions) if finding.reason in _SHRUNK_REASONS else None
            if trial.add(finding):
                keep_smallest(trial, finding, _failure(case, difference, baseline.outputs, changed.outputs), probe)

    def _finding(
        self,
        case: Case,
        difference: Difference,
        baseline: Result,
        changed: Result,
        conditions: Conditions,
        after_another: bool,
    ) -> Finding:
        name, where = difference.output, f"at {self._trial.kernel.describe(case.shape)}"
        line = f"{where}, {_how_it_changes(difference)}"
        if not conditions.order and shared_memory.decides(self._trial, case, name, conditions.poison):
            return Finding("reads-poison", shared_memory.SUMMARY.format(name), name, [line, shared_memory.ADVICE])
        if all(_is_poison(each, difference) for each in (baseline, changed)):
            line = f"{where}, {difference.element} holds what it held before the launch"
            return Finding("unwritten", f"{name} is not written everywhere", name, [line])
        # One known finding covers a kernel whose bits vary, whether or not this device happens to vary them.
        is_known = conditions.order and "unrepeatable" in self._trial.known_reasons
        if is_known or not self._is_repeatable(case, name, {False: baseline, True: changed}, conditions, after_another):
            return Finding("unrepeatable", f"{name} changes from one launch to the next", name, [line, _REPEAT_ADVICE])
        if conditions.order:
            lines = [f"{line} with {_other_order(self._trial)}", _ORDER_ADVICE]
            return Finding("order-dependent", f"{name} depends on which work-item runs first", name, lines)
        if conditions.leftovers or after_another:
            summary = f"{name} depends on what an earlier launch left behind"
            return Finding("stale-state", summary, name, [f"{line} after other inputs"])
        summary = f"{name} depends on {self._culprit(case, baseline, changed, conditions, name)}"
        line += f", when the poison changes from {NAN.name} to {conditions.poison.name}"
        return Finding("reads-poison", summary, name, [line])

    def _follows_alignment(
        self, case: Case, name: str, baseline: Result, changed: Result, conditions: Conditions
    ) -> bool:
        """A kernel may pick its order of summation by its buffers' alignment, which a placement changes."""
        if conditions.placement is not Placement.AT_END:
            return False
        turns = [(Conditions(conditions.poison), baseline), (Conditions(placement=conditions.placement), changed)]
        return not any(
            name in self._differences(self._run(case, turn), result) for turn, result in turns * _CONFIRMATIONS
        )

    def _is_repeatable(
        self, case: Case, name: str, results: Mapping[bool, Result], conditions: Conditions, after_another: bool
    ) -> bool:
        """Whether the same conditions keep giving the same bits, so that the difference lies in the conditions."""
        if conditions.order:
            # A lost race reads whatever was there, so only the usual order can hold still.
            turns: list[bool] | None = [False] * _CONFIRMATIONS
        elif not conditions.leftovers and conditions == Conditions():
            # State outside scratch cannot be put back, so it only has to hold still.
            turns = [True] * _CONFIRMATIONS if after_another else None
        else:
            turns = [True, False, False, True] * (_CONFIRMATIONS // 2)
        return turns is not None and not any(
            name in self._differences(self._run(case, conditions if turn else Conditions()), results[turn])
            for turn in turns
        )

    def _culprit(self, case: Case, baseline: Result, changed: Result, conditions: Conditions, name: str) -> str:
        """Change the poison of one buffer at a time."""
        for buffer in changed.buffers:
            if name in self._differences(self._run(case, Conditions(exceptions={buffer: conditions.poison})), baseline):
                if changed.buffers[buffer].given is None:
                    return f"what {buffer} held before the launch, or on the memory beside it"
                return f"the memory beside {buffer}"
        return "memory that the kernel does not own, or on where its buffers lie"


def _other_order(trial: Trial) -> str:
    return trial.harness.reordering.description if trial.harness.reordering else ""


def _usual(conditions: Conditions) -> Conditions:
    """What a launch must agree with. Late warps have a build of their own, whose bits may rightly be other ones."""
    return Conditions(order=Order.NO_WARP_LATE if conditions.order in _LATE else None)


def _how_it_changes(difference: Difference) -> str:
    return f"{difference.element} is {difference.ours}, and then {difference.theirs}"


def _failure(case: Case, difference: Difference, first: Mapping[str, Array], then: Mapping[str, Array]) -> Failure:
    place = dict(zip(case.fill.op.outputs[difference.output].dims, difference.index, strict=True))
    arrays = {**first, **{f"{name}.then": stored for name, stored in then.items()}}
    return Failure(case, _how_it_changes(difference), place, arrays)


def _difference_probe(trial: Trial, name: str, conditions: Conditions) -> Probe:
    """Between guard zones, since an unmapped page would end the search with the worker."""
    turns = (_usual(conditions), replace(conditions, placement=Placement.GUARDED))

    def probe(case: Case) -> Failure | None:
        first, then = (trial.harness.run(case.stored, case.shape, turn).kept() for turn in turns)
        difference = first_unequal(name, first.stored[name], then.stored[name])
        return _failure(case, difference, first.outputs, then.outputs) if difference else None

    return probe


def _is_poison(result: Result, difference: Difference) -> bool:
    element = np.reshape(result.outputs[difference.output][difference.index], 1)
    word = result.poison_words.get(difference.output)
    return (
        bool(holds_poison(element, word)[0])
        if element.itemsize > 1
        else word is not None and element.view(np.uint8)[0] in word.to_bytes(2)
    )
