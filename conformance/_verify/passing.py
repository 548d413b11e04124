"""Whether each receipt passed, worked out again from its checks and controls."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelgate._project.waivers import Gap, Waivers
from kernelgate._verify.evidence import Evidence, Result
from kernelgate._verify.problems import Problem, Question
from kernelgate._verify.receipt import Receipt
from kernelgate.receipts._format.outcomes import ACCEPTED, ControlOutcome, Outcome
from kernelgate.receipts._format.predicate import MODULE_SKIPPED
from kernelgate.receipts._format.rows import OWN_CONTROL, CheckRow, ControlRow
from kernelgate.receipts._format.severities import severity_words
from kernelgate.receipts._format.verdict import missing_proof, shows_nothing, why_nothing

# More rows than this that ended alike share a line.
_MOST_ALIKE = 3


class _Ending(NamedTuple):
    """A check, a part of one, or a control that did not end well."""

    id: str
    outcome: str
    detail: str
    #: As in `Problem`.
    rank: tuple[int, ...] = ()

    @classmethod
    def of(cls, row: CheckRow | ControlRow) -> "_Ending":
        if isinstance(row, ControlRow):
            return cls(row.id, row.outcome, row.detail)
        words = severity_words(row.worst_finding.severity) if row.worst_finding else ""
        return cls(row.id, row.outcome, f"{row.detail} ({words})" if words else row.detail, row.rank)


def check_passed(
    receipt: Receipt, evidence: Evidence, waivers: Waivers | None, *, needs_race_check: bool = False
) -> None:
    """Add a problem for everything that keeps a receipt from passing.

    `waivers` is given when coverage is checked too. What this receipt did not run may then be in another, or waived.
    """
    predicate = receipt.predicate
    run_problems = predicate.problems
    controls = [control for control in predicate.controls if control.outcome != ControlOutcome.RED]
    if waivers is None or receipt.gates_run is None:
        checks = [_Ending.of(check) for check in predicate.checks if check.outcome not in ACCEPTED]
    else:
        # Coverage requires the kernels of a skipped module like any others.
        run_problems = [each for each in run_problems if each.kind != MODULE_SKIPPED]
        controls = [each for each in controls if each.outcome == ControlOutcome.MISSED or _is_needed(each, receipt)]
        results = evidence.by_receipt[receipt]
        checks = [each for result in results for each in _unexcused(result, evidence, waivers)]
        if needs_race_check:
            checks += [each for result in results for each in _without_race_check(result, waivers)]
    receipt.problems += [Problem(Question.PASSED, each.kind, each.message) for each in run_problems]
    receipt.problems += _problems(map(_Ending.of, controls), "control", prefix="control ")
    if shows_nothing(predicate):
        # An empty run is harmless where other shards, or coverage, answer for the kernels.
        is_of_change = receipt.gates_run is not None and bool(receipt.gates_run.selection.changed)
        if receipt.is_in_complete_run or (is_of_change and waivers is not None):
            receipt.notes.append(why_nothing(predicate))
        else:
            receipt.problems.append(Problem(Question.PASSED, "controls", why_nothing(predicate)))
    receipt.problems += [Problem(Question.PASSED, "controls", message) for message in missing_proof(predicate)]
    receipt.problems += _problems(sorted(checks, key=lambda check: check.rank), "check")


def _is_needed(control: ControlRow, receipt: Receipt) -> bool:
    """Return whether a check that passed depends on this control."""
    kernel, is_own, _ = control.id.partition(OWN_CONTROL)
    checks = receipt.checks_by_kernel.get(kernel, []) if is_own else receipt.predicate.checks
    return any(
        (check.gate, check.backend) == (control.gate, control.backend)
        and check.outcome in (Outcome.PASS, Outcome.KNOWN)
        for check in checks
    )


def _unexcused(result: Result, evidence: Evidence, waivers: Waivers) -> list[_Ending]:
    """Return the parts of a check that no waiver or other receipt makes up for, and update `result` to match."""
    check = result.check
    if check.outcome == Outcome.FAIL:
        return [_Ending.of(check)]
    if check.id in result.receipt.outdated_checks:
        return []
    unfilled = [gap for gap in result.gaps() if not _ran_elsewhere(gap, result, evidence)]
    remaining = [gap for gap in unfilled if not waivers.excuse(gap)]
    # A check that never began shows nothing, so coverage must find one that did.
    shows_something = result.is_accepted or any(chip.outcome in ACCEPTED for chip in result.chips.values())
    result.is_accepted = shows_something and not remaining
    result.is_waived = len(remaining) < len(unfilled)
    endings = []
    for gap in remaining:
        on_chip = result.on_chip(gap.chip)
        detail = f"{gap.chip}: {on_chip.detail}" if on_chip else check.detail
        endings.append(_Ending(check.id, gap.outcome, detail, check.rank))
    return endings


def _without_race_check(result: Result, waivers: Waivers) -> Iterator[_Ending]:
    """Count a check as unproven if it left out some of its check for races, and update `result` to match."""
    check = result.check
    if not check.race_gap or check.id in result.receipt.outdated_checks:
        return
    target = result.receipt.predicate.target_of(check)
    if waivers.excuse(Gap(result.cell.kernel, Outcome.UNPROVEN, check.gate, check.backend, target, check.variant)):
        result.is_waived = True
    else:
        result.is_accepted = False
        detail = f"the policy requires a complete check for races: {check.race_gap}"
        yield _Ending(check.id, Outcome.UNPROVEN, detail, check.rank)


def _ran_elsewhere(gap: Gap, result: Result, evidence: Evidence) -> bool:
    """Return whether another receipt has what this one did not run."""
    if gap.outcome != Outcome.NOT_RUN:
        return False
    others = [other for other in evidence.by_cell[result.cell] if other.is_valid]
    if result.on_chip(gap.chip):
        return any(chip.outcome == Outcome.PASS for other in others if (chip := other.on_chip(gap.chip)))
    return any(other.check.outcome in ACCEPTED for other in others)


def _problems(endings: Iterable[_Ending], noun: str, prefix: str = "") -> Iterator[Problem]:
    alike: dict[str, list[_Ending]] = {}
    for ending in endings:
        alike.setdefault(f"{ending.outcome}: {ending.detail}", []).append(ending)
    for how, group in alike.items():
        ids, rank = [ending.id for ending in group], group[0].rank
        names = [key.partition("::")[2] or key for key in ids]
        if len(ids) > _MOST_ALIKE:
            subject = f"{names[0]} (and {len(ids) - 1} alike)"
            yield Problem(Question.PASSED, subject, f"{len(ids)} {noun}s: {how}: ", names, rank=rank)
        else:
            for key, name in zip(ids, names, strict=True):
                yield Problem(Question.PASSED, name, f"{prefix}{key}: {how}", rank=rank)
