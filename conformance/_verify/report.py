"""What `verify` prints: the answer with its cause first, then each receipt, then what the receipts lack together."""

from collections.abc import Iterator, Sequence

from kernelgate._verify.acceptance import Weakenings
from kernelgate._verify.coverage import Coverage, State
from kernelgate._verify.problems import Problem, Question
from kernelgate._verify.receipt import Receipt
from kernelgate._verify.remedies import run_again
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._render.summary import summary_lines
from kernelgate.receipts._text import abridged, counted

# For each receipt and question. Past the lines, problems are only named, and past those names, only counted.
_MOST_LINES = 20
_MOST_SUBJECTS = 200
_MOST_NAMES = 12


class VerifyReport:
    """The lines for receipts that have been checked. `coverage` and `weakenings` are None where not asked."""

    def __init__(
        self, receipts: Sequence[Receipt], coverage: Coverage | None, weakenings: Weakenings | None, *, in_full: bool
    ) -> None:
        self._receipts = receipts
        self._coverage = coverage
        self._weakenings = weakenings
        self._in_full = in_full
        self._is_cut = False
        self.problems = [problem for receipt in receipts for problem in receipt.problems]
        for part in (weakenings, coverage):
            self.problems += part.problems if part else []

    def lines(self, required: str, *, needs_signatures: bool, unreadable: int) -> Iterator[str]:
        """Yield the report. `required` says what coverage was checked against, and is unused without coverage."""
        fails = bool(self.problems or unreadable)
        yield f"FAIL: {self._cause(unreadable)}" if fails else f"OK: {counted(len(self._receipts), 'receipt')}"
        unasked = {Question.SIGNED: not needs_signatures, Question.KEPT: self._weakenings is None}
        for question in Question:
            if not unasked.get(question):
                yield f"  {question + '?':8}{'; '.join(self._answer(question))}"
        if self._coverage:
            yield f"  {'':8}{required}"
        if self._weakenings and (remarks := self._weakenings.remarks):
            yield f"to review, against {self._weakenings.revision}:"
            shown = remarks if self._in_full else remarks[:_MOST_LINES]
            self._is_cut |= len(shown) < len(remarks)
            yield from (f"  {remark}" for remark in shown)
        for receipt in self._receipts:
            yield from self._receipt(receipt, fails=fails)
        if self._weakenings and (self._weakenings.problems or self._weakenings.notes):
            yield from self._weakened(self._weakenings)
        if self._coverage and (self._coverage.problems or self._coverage.notes):
            yield "FAIL coverage" if self._coverage.problems else "coverage:" if fails else "OK coverage"
            yield from self._problems(self._coverage.problems)
            yield from (f"  {note}" for note in self._coverage.notes)
        if self._is_cut:
            yield "--all lists everything"

    def _cause(self, unreadable: int) -> str:
        """Name the problem that matters most, and count the others."""
        if unreadable:
            return f"{counted(unreadable, 'receipt')} unreadable"
        first = min(self.problems, key=lambda problem: (list(Question).index(problem.question), problem.rank))
        has_failed = any(check.outcome == Outcome.FAIL for each in self._receipts for check in each.predicate.checks)
        if first.question == Question.PASSED and not has_failed and self._weakenings:
            # A check that did not run blocks because its waiver does not count yet.
            first = next(iter(self._weakenings.new_waivers), first)
        others = f" (1 of {len(self.problems)} problems)" if len(self.problems) > 1 else ""
        return f"{first.before}{abridged(first.names, _MOST_NAMES)}{first.after}{others}"

    def _weakened(self, weakenings: Weakenings) -> Iterator[str]:
        yield f"{'FAIL ' if weakenings.problems else ''}weaker than {weakenings.revision}"
        yield from self._problems(weakenings.problems)
        yield from (f"  {note}" for note in weakenings.notes)
        if weakenings.unaccepted:
            yield f"  undo that, or have a maintainer run this with --accept={','.join(weakenings.unaccepted)}"

    def _answer(self, question: Question) -> Iterator[str]:
        """Yield the answer to a question, and then any remarks on it."""
        count = sum(problem.question == question for problem in self.problems)
        answer = f"NO, {counted(count, 'problem')}" if count else "yes"
        if question == Question.ENOUGH:
            yield from self._enough(answer, has_problems=count > 0)
            return
        if question == Question.KEPT and self._weakenings:
            yield answer if count or self._weakenings.is_complete else "not known, until the other problems are gone"
            if accepted := self._weakenings.accepted_count:
                yield f"{counted(accepted, 'weakening')} accepted"
            return
        yield answer
        if question == Question.PASSED:
            checks = [check for receipt in self._receipts for check in receipt.predicate.checks]
            if known := sum(check.outcome == Outcome.KNOWN for check in checks):
                yield f"{known} with known findings"
            if unchecked := sum(bool(check.race_gap) for check in checks):
                yield f"{unchecked} without a complete check for races"
        elif question == Question.FRESH:
            outside = {name for receipt in self._receipts for name, _ in receipt.subjects("external")}
            if outside:
                yield f"{counted(len(outside), 'file')} outside the project not compared"

    def _enough(self, answer: str, *, has_problems: bool) -> Iterator[str]:
        if self._coverage is None:
            yield "NO, a sharded run is incomplete" if has_problems else self._not_asked()
            return
        counts, kernels = self._coverage.counts, self._coverage.kernel_count
        yield "NO, until the other problems are gone" if counts[State.BLOCKED] and not has_problems else answer
        if kernels:
            yield f"{counts[State.COVERED]} of {counted(counts.total(), 'check')}, for {counted(kernels, 'kernel')}"
        if counts[State.WAIVED]:
            yield f"{counts[State.WAIVED]} waived"

    def _not_asked(self) -> str:
        declarations = [declaration for receipt in self._receipts for declaration in receipt.declarations]
        declared = {kernel.id for declaration in declarations for kernel in declaration.kernels}
        answer = "not asked"
        if unchecked := declared.difference(*(receipt.checks_by_kernel for receipt in self._receipts)):
            answer += f"; {len(unchecked)} of the {len(declared)} kernels that were collected have no check"
        return answer

    def _receipt(self, receipt: Receipt, *, fails: bool) -> Iterator[str]:
        if receipt.problems:
            yield f"FAIL {receipt.name}"
            yield from self._problems(receipt.problems)
            if any(each.question != Question.SIGNED for each in receipt.problems) and (command := run_again(receipt)):
                yield f"  run: {command}"
        else:
            yield (
                f"{receipt.name}: nothing is wrong within it"
                if fails
                else f"OK {receipt.name}: intact, passed and fresh"
            )
        if not any(problem.question == Question.INTACT for problem in receipt.problems):
            yield from (f"  {line}" for line in summary_lines(receipt.predicate))
        yield from (f"  {note}" for note in receipt.notes)
        if outside := [name for name, _ in receipt.subjects("external")]:
            yield f"  not compared, since they lay outside the project: {self._listing(outside, _MOST_NAMES)}"

    def _problems(self, problems: Sequence[Problem]) -> Iterator[str]:
        for question in Question:
            own = [problem for problem in problems if problem.question == question]
            shown = len(own) if self._in_full else _MOST_LINES
            for problem in own[:shown]:
                yield f"  not {question}: {problem.before}{self._listing(problem.names, _MOST_NAMES)}{problem.after}"
                if problem.remedy:
                    yield f"    run: {problem.remedy}"
            if rest := [problem.subject for problem in own[shown:]]:
                self._is_cut = True
                yield f"  not {question}: {len(rest)} more: {self._listing(rest, _MOST_SUBJECTS)}"

    def _listing(self, names: Sequence[str], most: int) -> str:
        if self._in_full or len(names) <= most:
            return ", ".join(names)
        self._is_cut = True
        return abridged(names, most)
