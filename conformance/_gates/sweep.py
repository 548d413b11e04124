"""The loop that gates 1, 3 and 4 share: launch each case, judge it, and report what is wrong."""

import decimal
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from kernelgate._failures import saved
from kernelgate._failures.report import Reporter
from kernelgate._failures.reproducer import run_with_reproducer
from kernelgate._inputs.cases import Case
from kernelgate._inputs.input_sets import InputSet
from kernelgate._inputs.pattern_sets import PatternSet
from kernelgate._inputs.shapes import all_shapes
from kernelgate._judge.check import CheckContext, GateResult
from kernelgate._judge.compare import Score
from kernelgate._judge.outputs import Judge
from kernelgate._judge.prefetch import EvaluatedInputSet
from kernelgate._judge.queue import Queued, run_each
from kernelgate._judge.schedule import Effort, schedule
from kernelgate._launch.launches import Conditions, LaunchResult, Started
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._text import counted
from kernelgate.references._protocol import FAST_MATH_BITS, ErrorBounds, Expected, Shape
from kernelgate.runners._api.device import Placement
from kernelgate.runners._memory.guarded import HUGE, NAN

# Guard zones come first at each shape, since they can say where a stray write went.
_PLACEMENTS = (Placement.GUARDED, Placement.GUARDED, Placement.AT_START, Placement.AT_END, Placement.AT_START)
# A wrong output's recorded error must not round to 1, which looks right, and JSON has no infinity.
_LEAST_WRONG_RATIO = 1.01
_MOST_RATIO = 1e6
# Once so many values of an output have been judged, its resolution is measured only while it is too coarse.
_MOST_MEASURED = 1 << 19
_UNJUDGED_ADVICE = "declare a domain= in which the formula is defined and does not overflow"


def in_any_grouping(run: Callable[[CheckContext], GateResult]) -> Callable[[CheckContext], GateResult]:
    """Make a gate run again, against the wider intervals, once a kernel turns out to regroup its formula."""

    @functools.wraps(run)
    def run_until_done(context: CheckContext) -> GateResult:
        result = run(context)
        if not context.must_start_again:
            return result
        context.must_start_again = False
        return run(context)

    return run_until_done


class Sweep:
    """The launches of one check, and their running totals. Creating it launches the saved failure, if there is one."""

    def __init__(self, context: CheckContext, *, nonfinite: bool = False, names_reasons: bool = False) -> None:
        self.context = context
        self._is_nonfinite = nonfinite
        self._reporter = Reporter(context, names_reasons=names_reasons)
        # Whether a finding is a known narrow sum shows only at the end, so a control that may have one goes on too.
        context.finds_all = not context.is_control or (names_reasons and bool(context.known_reasons))
        self._scores = {name: Score() for name in context.kernel.op.outputs}
        self._launches_by_shape: Counter[str] = Counter()
        self._poisons = itertools.cycle((NAN, HUGE))
        #: For each output, the shapes at which some of it was judged.
        self._judged_shapes: dict[str, set[str]] = {name: set() for name in self._scores}
        #: For each output and shape, the worst error over its error bound.
        self._errors: dict[str, dict[str, float]] = {name: {} for name in self._scores}
        #: The intervals of one input set, for as long as that lives.
        self._latest: WeakKeyDictionary[InputSet, tuple[ErrorBounds, Judge]] = WeakKeyDictionary()
        self._confirmed_reasons: set[tuple[str, str]] = set()
        self.saved_case = saved.load(context)
        if self.saved_case is not None:
            # It is not counted, so that the metrics do not depend on what is on disk.
            self.check(self.saved_case, Conditions(), counted=False)

    def cases(self, shapes: Sequence[Shape], pattern_sets: Sequence[PatternSet], effort: Effort) -> Iterator[Case]:
        """Schedule cases for this check, with their intervals computed ahead."""
        context = self.context
        held = list(filter(context.can_hold, shapes))
        while held:
            # If the inputs cannot be made, the largest shape is given up, and the others start again.
            largest = max(held, key=context.kernel.op.elements)
            with context.holding(largest), context.harness.stage() as report:
                bounds = context.error_bounds
                yield from schedule(context.kernel, held, pattern_sets, effort, context.seed, bounds, report)
                return
            held.remove(largest)

    def run(self, cases: Iterable[Case], then: Callable[[Case, LaunchResult], None] | None = None) -> None:
        """Check each case until the check is finished. `then` is called with each one that was launched."""
        run_each(self.context, map(self._with_conditions, cases), functools.partial(self._run_one, then=then))

    def _run_one(self, queued: Queued, then: Callable[[Case, LaunchResult], None] | None) -> None:
        case = queued.case
        if self.context.kernel.describe(case.shape) not in self.context.unheld:
            with self.context.holding(case.shape):
                result = self.check(*queued, counted=True)
                if result is not None and then is not None:
                    then(case, result)

    def run_all_shapes(
        self,
        pattern_sets: Sequence[PatternSet],
        effort: Effort,
        then: Callable[[Case, LaunchResult], None] | None = None,
    ) -> None:
        """Check the served and the edge shapes.

        Served shapes come first. What is wrong there ends a control only after the smaller shapes have had their turn.
        """

        def run_in_turn(queued: Queued) -> None:
            self._reporter.release(up_to=queued.case.shape)
            if not self.context.finished:
                self._run_one(queued, then)

        kernel, shapes = self.context.kernel, all_shapes(self.context.kernel)
        cases = self.cases(shapes, pattern_sets, effort)
        if len(shapes) == len(kernel.served):
            self.run(cases, then)
        else:
            self._reporter.is_holding = True
            self.run(itertools.islice(cases, len(kernel.served)), then)
            self._reporter.is_holding = False
            run_each(self.context, map(self._with_conditions, cases), run_in_turn)
            if self.context.finished:
                return
            self._reporter.release()
        # Every shape has had its chance to show another fault, such as a stray write.
        self.context.finds_all &= not self._reporter.is_settled

    def check(
        self, case: Case, conditions: Conditions, started: Started | None = None, *, counted: bool
    ) -> LaunchResult | None:
        """Launch and judge one case, and note each way in which it is wrong.

        Return None if it was refused or faulted. The result's arrays are good until the next launch.
        """
        context = self.context
        result = run_with_reproducer(context, case, conditions, started)
        if result is None:
            return None
        scores = self.score(case, result)
        if counted:
            self._count(context.kernel.describe(case.shape), scores)
        if any(score.mismatches for score in scores.values()):
            self._reporter.note(case, conditions, result, self.expected(case.input_set), scores)
        return result

    def score(self, case: Case, result: LaunchResult) -> dict[str, Score]:
        """Compare each output of a launch with its intervals: as written, which are quicker, until one is missed."""
        context, scores = self.context, self._judge(case, result)
        if not any(score.mismatches for score in scores.values()):
            return scores
        was_regrouped = context.is_regrouped
        if not was_regrouped:
            context.first_miss = case.shape
            scores = self._judge(case, result)
        scores = self._confirmed(case, result, scores)
        context.must_start_again |= not was_regrouped and not any(score.mismatches for score in scores.values())
        return scores

    def expected(self, input_set: InputSet) -> Mapping[str, Expected]:
        """Return an input set's intervals. Those that were not computed ahead are kept until the next set."""
        return self._judge_of(input_set).expected

    def _judge_of(self, input_set: InputSet) -> Judge:
        bounds = self.context.error_bounds
        if input_set not in self._latest or self._latest[input_set][0] != bounds:
            self._latest.clear()  # Frees the last set's intervals first.
            if isinstance(input_set, EvaluatedInputSet) and input_set.error_bounds == bounds:
                expected = input_set.expected
            else:
                with self.context.harness.stage("computing the reference"):
                    expected = input_set.op.expect(input_set.values, input_set.shape, bounds)
            self._latest[input_set] = (bounds, Judge(expected))
        return self._latest[input_set][1]

    def has_shown(self, name: str) -> bool:
        """Tell whether enough of an output has been judged so far, and finely enough."""
        return self._why_unproven(name) is None and self._has_resolved(name)

    def declared_bits(self, name: str) -> int:
        """Return the bits that an output keeps, by its declaration and the kernel's flags."""
        bits = self.context.kernel.op.declared_bits(name)
        return min(bits, FAST_MATH_BITS) if self.context.harness.uses_fast_math else bits

    def _has_resolved(self, name: str) -> bool:
        """Tell whether an output could so far have been told from one with clearly fewer bits than it declares."""
        score = self._scores[name]
        # An output of nothing but zeros has no relative error.
        return score.resolution.shows(self.declared_bits(name)) or 0 < score.single_valued == score.outputs

    def result(self, *notes: str, **metrics: Any) -> GateResult:
        """Return the gate's result, with its own notes and metrics. An output left mostly unjudged is unproven."""
        with self.context.harness.stage("explaining what is wrong"):
            self._reporter.finish()
        total = Score()
        for score in self._scores.values():
            total.include(score)
        shapes, launches = len(self._launches_by_shape), self._launches_by_shape.total()
        single_valued = total.single_valued / max(total.outputs, 1)
        outputs = f"{counted(total.outputs, 'output')}, {single_valued:.0%} with one right value"
        if total.unjudged:
            outputs += f", {total.unjudged} not judged"
        least_errors = {name: score.resolution.value for name, score in self._scores.items()}
        resolution = {name: _rounded_up(value) for name, value in least_errors.items() if math.isfinite(value)}
        summary = (
            f"{counted(shapes, 'shape')}, {counted(launches, 'launch')}",
            outputs,
            f"worst error {total.worst_ratio:.2f} of its error bound",
            "resolution " + ", ".join(f"{name} {value:g}" for name, value in resolution.items()) if resolution else "",
            "right as a regrouping of the formula" if self.context.is_regrouped else "",
        )
        result = self.context.report(
            Outcome.PASS,
            (*notes, *summary),
            shapes=shapes,
            launches=launches,
            outputs=total.outputs,
            single_valued=total.single_valued,
            unjudged=total.unjudged,
            worst_ratio=round(total.worst_ratio, 3),
            errors=self._errors,
            resolution=resolution,
            regrouped=self.context.is_regrouped,
            **metrics,
        )
        gaps = {name: gap for name in self._scores if (gap := self._why_unproven(name))}
        # Gate 1 is about what is not finite, and leaves precision to the others.
        too_wide = [
            name for name in self._scores if not (self._is_nonfinite or name in gaps or self._has_resolved(name))
        ]
        reasons = [*gaps.values(), _UNJUDGED_ADVICE] if gaps else []
        reasons += [f"the intervals of {name} are too wide to show that it keeps half of its bits" for name in too_wide]
        detail = "; ".join([*reasons, result.detail])
        return replace(result, detail=detail, outputs=dict.fromkeys([*gaps, *too_wide], Outcome.UNPROVEN))

    def _judge(self, case: Case, result: LaunchResult) -> dict[str, Score]:
        resolving = [
            name
            for name, score in self._scores.items()
            if score.outputs < _MOST_MEASURED or not self._has_resolved(name)
        ]
        return self._judge_of(case.input_set).scores(case, result, resolving)

    def _confirmed(self, case: Case, result: LaunchResult, scores: dict[str, Score]) -> dict[str, Score]:
        """Judge a launch again until the first failure of each output and reason rests on the host's own intervals."""
        expected, redone = self.expected(case.input_set), set[tuple[str, tuple[int, ...]]]()
        while True:
            wrong = [each for score in scores.values() for each in score.mismatches.values()]
            doubted = [
                (each, redo)
                for each in wrong
                if (redo := expected[each.output].redo)
                and (each.output, each.reason) not in self._confirmed_reasons
                and (each.output, each.index) not in redone
            ]
            if not doubted:
                self._confirmed_reasons.update((each.output, each.reason) for each in wrong)
                return scores
            for each, redo in doubted:
                position = dict(zip(case.input_set.op.outputs[each.output].dims, each.index, strict=True))
                redo(tuple(map(int, case.in_input_set(position).values())))
                redone.add((each.output, each.index))
            scores = self._judge(case, result)

    def _why_unproven(self, name: str) -> str | None:
        """Say how too little of an output was judged, or return None if enough was."""
        kernel, score = self.context.kernel, self._scores[name]
        if score.unjudged == score.outputs:
            return f"no value of {name} could be judged"
        if self._is_nonfinite:
            # Here NaN is a fair answer, and an integer has no right one. Gate 3 asks more of both.
            unjudged = score.unjudged if kernel.op.outputs[name].format.is_float else 0
        else:
            unjudged = score.unjudged + score.excused_nans
        # Two of gate 1's three kinds of value are infinities, and after Inf - Inf a regrouped kernel may hold anything.
        least_judged = 1 / 4 if self._is_nonfinite and self.context.is_regrouped else 1 / 2
        if score.outputs - unjudged < least_judged * score.outputs:
            return f"{unjudged / score.outputs:.0%} of {name} could not be judged"
        for where in map(kernel.describe, () if self._is_nonfinite else kernel.served):
            if where in self._launches_by_shape and where not in self._judged_shapes[name]:
                return f"no value of {name} could be judged at {where}"
        return None

    def _with_conditions(self, case: Case) -> Queued:
        """Alternate the poisons. Unmapped pages take turns too, for a stray read that only some values cause."""
        context, poison = self.context, next(self._poisons)
        if not context.harness.device.info.has_unmapped_pages or context.replaced is not None:
            return Queued(case, Conditions(poison))
        turn = self._launches_by_shape[context.kernel.describe(case.shape)]
        return Queued(case, Conditions(poison, placement=_PLACEMENTS[turn % len(_PLACEMENTS)]))

    def _count(self, where: str, scores: Mapping[str, Score]) -> None:
        self._launches_by_shape[where] += 1
        for name, score in scores.items():
            self._scores[name].include(score)
            if score.unjudged + score.excused_nans < score.outputs:
                self._judged_shapes[name].add(where)
            wrong = [min(max(each.ratio, _LEAST_WRONG_RATIO), _MOST_RATIO) for each in score.mismatches.values()]
            self._errors[name][where] = round(max(score.worst_ratio, self._errors[name].get(where, 0.0), *wrong), 2)


def _rounded_up(value: float) -> float:
    """Round up to two digits, so that a resolution never claims too much."""
    return float(decimal.Context(prec=2, rounding=decimal.ROUND_CEILING).create_decimal(value))
