"""The view of a receipt that the terminal, Markdown and HTML all render.

Its verdict is worked out again, and not read from the file. A damaged receipt shows nothing but the damage.
"""

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from kernelgate.receipts._format.integrity import damage
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome, Verdict, outcome_rank
from kernelgate.receipts._format.predicate import GatesPredicate, Predicate
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._format.rows import CheckRow, ControlRow, FindingRecord
from kernelgate.receipts._format.statement import Statement
from kernelgate.receipts._format.verdict import Blocker, blockers
from kernelgate.receipts._render.chips import ChipHeadroom, chips_of
from kernelgate.receipts._render.facts import facts_of
from kernelgate.receipts._render.matrix import MatrixRow, column_titles, gate_titles, rows_of
from kernelgate.receipts._render.promises import promise_lines
from kernelgate.receipts._render.ranking import failure_line, ranking_lines
from kernelgate.receipts._render.summary import (
    backends_not_run,
    blocker_lines,
    by_cause,
    failure_lines,
    kernel_outcomes,
    summary_lines,
)
from kernelgate.receipts._text import counted_with_commas

#: What is shown in place of the verdict of a receipt that is not intact.
DAMAGED = "damaged"
_WORST_FIRST = (DAMAGED, *Verdict)
_UNSELECTED = "no check was selected"
# How an outcome or a verdict reads after a count.
_AFTER_A_COUNT = {"fail": "failed", "pass": "passed", "known": "with known findings", "not run": "not fully run"}


@dataclass(frozen=True)
class FailedCheck:
    """A check that has findings, or that failed without one."""

    row: MatrixRow
    gate: str
    check: CheckRow
    #: The command that shows it again, if there is one.
    again: str

    @property
    def findings(self) -> list[FindingRecord]:
        """Its findings, or else one that is made of its outcome and detail."""
        check = self.check
        is_known = check.outcome == Outcome.KNOWN
        stand_in = FindingRecord(reason=check.outcome.value, summary=check.detail, lines=[], log="", known=is_known)
        return check.findings or [stand_in]

    @property
    def lines(self) -> list[str]:
        lines = list(failure_lines(f"{self.gate} {self.row.label}", self.findings))
        if self.again:
            lines.append(f"  again: {self.again}")
        return lines


@dataclass
class ReceiptView:
    """Everything that `show` says about one receipt. `name` is the path that it was given by."""

    name: str
    statement: Statement = field(repr=False)

    @property
    def predicate(self) -> Predicate:
        return self.statement.predicate

    @cached_property
    def damage(self) -> list[str]:
        return list(damage(self.statement))

    @cached_property
    def blockers(self) -> list[Blocker]:
        """What keeps the run from passing, worst first."""
        return sorted(blockers(self.predicate), key=lambda blocker: outcome_rank(blocker.verdict))

    @property
    def verdict(self) -> str:
        """A `Verdict`, or DAMAGED."""
        if self.damage:
            return DAMAGED
        return self.blockers[0].verdict if self.blockers else Verdict.PASS

    @property
    def digest(self) -> str:
        return self.predicate.digests.receipt

    @property
    def is_of_gates(self) -> bool:
        return isinstance(self.predicate, GatesPredicate)

    @property
    def noun(self) -> str:
        """What a row of the matrix is. Other checkers compare images, dumps and ports."""
        return "kernel" if self.is_of_gates else "subject"

    @cached_property
    def gates(self) -> dict[str, str]:
        return gate_titles(self.predicate)

    @cached_property
    def columns(self) -> dict[str, str]:
        return column_titles(self.predicate)

    @cached_property
    def rows(self) -> list[MatrixRow]:
        """The rows of the matrix, worst first."""
        return sorted(rows_of(self.predicate), key=lambda row: row.rank)

    @property
    def absences(self) -> list[str]:
        """The words of the cells that have no check, other than an outcome's."""
        words = {row.absent for row in self.rows if len(row.checks) < len(self.gates)}
        return sorted(words.difference(Outcome))

    @cached_property
    def chips(self) -> list[ChipHeadroom]:
        return chips_of(self.predicate, self.rows)

    @cached_property
    def outcomes(self) -> Counter[Outcome]:
        return Counter(check.outcome for check in self.predicate.checks)

    @cached_property
    def controls(self) -> Counter[ControlOutcome]:
        return Counter(control.outcome for control in self.predicate.controls)

    @cached_property
    def summaries(self) -> list[str]:
        """The SUMMARY lines. Another checker has no kernels on devices to count, so it gets a line for each check."""
        if self.is_of_gates:
            return list(summary_lines(self.predicate))
        return [
            f"{check.outcome} {self.gates[check.gate]} {row.title}: {check.detail}"
            for row in self.rows
            for check in row.all_checks
        ]

    @cached_property
    def headline(self) -> str:
        """A sentence or two on the run, with none of the receipt's own words in them."""
        if self.damage:
            return "This receipt was changed after it was written, so nothing in it is shown."
        checked = self._kernels_sentence()
        if unchecked := {check.kernel for check in self.predicate.checks if check.race_gap}:
            checked += f" Races were not fully checked in {counted_with_commas(len(unchecked), self.noun)}."
        faults = counted_with_commas(self.controls.total(), "planted fault")
        if missed := self.controls[ControlOutcome.MISSED]:
            return f"The checks missed {missed:,} of {faults}, so the run shows nothing. {checked}"
        if not self.controls:
            return f"{checked} No control ran."
        return f"{checked} The checks caught {self.controls[ControlOutcome.RED]:,} of {faults}."

    def _kernels_sentence(self) -> str:
        kernels = kernel_outcomes(self.predicate.checks)
        parts = [_count_of(kernels[outcome], outcome) for outcome in Outcome if kernels[outcome]]
        if idle := len(self.idle_kernels):
            parts.append(f"{idle:,} with no check in this run")
        if not parts:
            return "Nothing was checked."
        return f"{counted_with_commas(kernels.total() + idle, self.noun)}: {', '.join(parts)}."

    @property
    def narrowing(self) -> list[str]:
        """The options of pytest that left checks out."""
        if not isinstance(self.predicate, GatesPredicate):
            return []
        flags = {"-k": self.predicate.selection.keywords, "-m": self.predicate.selection.markers}
        return [f"{flag} {value}" for flag, value in flags.items() if value]

    @cached_property
    def scope(self) -> str:
        """What a verdict does not say by itself: where the kernels ran, and what was left out."""
        devices = dict.fromkeys(f"{device.name} ({device.backend})" for device in self.predicate.devices)
        fitted = [chip.name for chip in self.chips if not chip.has_run and Outcome.NOT_RUN not in chip.outcomes]
        parts = {
            "Ran on": devices if self.is_of_gates else [],
            "Compared": [value for name, value in self.facts if name == "compared"],
            "Narrowed by": self.narrowing,
            "Checked against the limits of": fitted,
            "Not run:": [
                *(chip.name for chip in self.chips if chip.why_not_run and chip.name not in fitted),
                *(names for kind in ("gates", "backends") for names, _ in self.not_run.get(kind, [])),
            ],
        }
        return " ".join(f"{words} {', '.join(names)}." for words, names in parts.items() if names)

    def failures(self, outcome: Outcome) -> list[FailedCheck]:
        """Return the checks that ended with `outcome`, which is FAIL or KNOWN, worst first."""
        return [
            FailedCheck(row, self.gates[check.gate], check, self._again(check) if outcome == Outcome.FAIL else "")
            for row in self.rows
            for check in sorted(row.all_checks, key=lambda check: check.rank)
            if check.outcome == outcome
        ]

    def failures_by_row(self, outcome: Outcome) -> list[list[FailedCheck]]:
        return [list(alike) for _, alike in groupby(self.failures(outcome), key=lambda failure: failure.row.number)]

    @cached_property
    def _tests(self) -> dict[str, str]:
        return {key: contract.test for key, contract in self.predicate.contracts().items() if contract.test}

    def _again(self, check: CheckRow) -> str:
        if not isinstance(self.predicate, GatesPredicate):
            return ""
        # The checks of a `kg.check` are not items of pytest's, so only its whole test can be run.
        test = self._tests.get(check.kernel) or check.id
        # A reader may paste this, so an id must not pass for an option or a file of them.
        if test.startswith(("-", "@")):
            return ""
        command = ["pytest", printable(test), f"--kg-seed={self.predicate.seed}"]
        if self.predicate.selection.deep:
            command.append("--kg-deep")
        return shlex.join(command)

    @cached_property
    def other_blockers(self) -> list[str]:
        """The messages of the blockers that are not failed checks, whose findings are shown in full."""
        lines = blocker_lines(self.predicate)
        return [lines[blocker] for blocker in self.blockers if blocker in lines]

    @cached_property
    def promises(self) -> list[str]:
        """A line for each kernel, on what it is held to."""
        return list(promise_lines(self.predicate))

    @cached_property
    def ranking(self) -> list[str]:
        """A line for each failing kernel, worst first."""
        return list(ranking_lines(self.predicate))

    @property
    def reasons(self) -> list[str]:
        """A line for each failing kernel and each other blocker. A missed control comes before all that it voids."""
        failed = [failure_line(row, self.gates) for row in self.rows if row.outcome == Outcome.FAIL]
        return self.other_blockers + failed if self.verdict == Verdict.VOID else failed + self.other_blockers

    @property
    def ranked_controls(self) -> list[ControlRow]:
        """The controls, worst first."""
        return sorted(self.predicate.controls, key=lambda control: outcome_rank(control.outcome))

    @cached_property
    def idle_kernels(self) -> list[tuple[str, str]]:
        """The name of each kernel that has no check, with why."""
        checked, titles = {row.kernel for row in self.rows}, self.predicate.kernel_titles()
        why_not_run = {key: contract.not_run for key, contract in self.predicate.contracts().items()}
        idle = [kernel.id for kernel in self.predicate.kernels if kernel.id not in checked]
        unselected = [name for key, name in self.predicate.declared_kernels().items() if key not in titles]
        return [
            *((titles[key], why_not_run.get(key) or _UNSELECTED) for key in idle),
            *((name, _UNSELECTED) for name in unselected),
        ]

    @cached_property
    def not_run(self) -> dict[str, list[tuple[str, str]]]:
        """The chips, backends, gates and kernels that were not run: for each cause, their names and the cause."""
        found = {
            "chips": [(chip.name, chip.why_not_run) for chip in self.chips if chip.why_not_run],
            "backends": backends_not_run(self.predicate),
            "gates": [(gate, _UNSELECTED) for gate in self.predicate.gates if gate not in self.gates],
            f"{self.noun}s": self.idle_kernels,
        }
        return {kind: by_cause(entries) for kind, entries in found.items() if entries}

    @cached_property
    def facts(self) -> list[tuple[str, str]]:
        return facts_of(self.statement)


def control_word(outcome: ControlOutcome) -> str:
    """Word a control's outcome for a reader, to whom "red" would sound like a failure."""
    return "caught" if outcome == ControlOutcome.RED else outcome.value


def worst_first(views: Iterable[ReceiptView]) -> list[ReceiptView]:
    return sorted(views, key=lambda view: _WORST_FIRST.index(view.verdict))


def overall(views: Sequence[ReceiptView]) -> str:
    """Return the worst verdict of several receipts."""
    return worst_first(views)[0].verdict


def tally(views: Sequence[ReceiptView]) -> str:
    """Count receipts by verdict, in a sentence."""
    verdicts = Counter(view.verdict for view in views)
    parts = (_count_of(verdicts[verdict], verdict) for verdict in _WORST_FIRST if verdicts[verdict])
    return f"{counted_with_commas(len(views), 'receipt')}: {', '.join(parts)}."


def _count_of(count: int, outcome: str) -> str:
    return f"{count:,} {_AFTER_A_COUNT.get(outcome, outcome)}"
