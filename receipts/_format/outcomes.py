"""How a check, a control and a run can end. Receipts store these values, and each enum lists its worst first."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Protocol, TypeVar


class Outcome(StrEnum):
    """How a check ends."""

    FAIL = "fail"
    NOT_RUN = "not run"
    UNPROVEN = "unproven"
    KNOWN = "known"
    PASS = "pass"
    NOT_APPLICABLE = "n/a"


class ControlOutcome(StrEnum):
    """How a control ends. It is red when its gate detects the injected fault."""

    MISSED = "missed"
    NOT_RUN = "not run"
    RED = "red"


class Verdict(StrEnum):
    """How a run ends. It is void when a control was missed, and incomplete when something planned is not shown."""

    VOID = "void"
    FAIL = "fail"
    INCOMPLETE = "incomplete"
    PASS = "pass"


#: The outcomes of a check that let a run pass, and those that show nothing either way. Only FAIL is in neither.
ACCEPTED = (Outcome.PASS, Outcome.KNOWN, Outcome.NOT_APPLICABLE)
INCONCLUSIVE = (Outcome.UNPROVEN, Outcome.NOT_RUN)

Ranked = TypeVar("Ranked", Outcome, ControlOutcome, Verdict)


def outcome_rank(outcome: Ranked) -> int:
    """Return a sort key that puts the worst first."""
    return list(type(outcome)).index(outcome)


def worst(outcomes: Iterable[Ranked]) -> Ranked:
    """Return the worst of one or more outcomes."""
    return min(outcomes, key=outcome_rank)


class Detected(Protocol):
    """A finding, as far as a control's outcome depends on it."""

    @property
    def reason(self) -> str: ...

    @property
    def summary(self) -> str: ...


def decide_control(
    reason: str, baseline_failure: str | None, findings: Sequence[Detected]
) -> tuple[ControlOutcome, str]:
    """Return a control's outcome and detail. It is red only if its baseline passes and it fails for `reason`.

    `baseline_failure` says why the same check without the fault did not pass. `findings` are those with the fault.
    """
    if baseline_failure is not None:
        return ControlOutcome.MISSED, f"its baseline, without the fault, does not pass: {baseline_failure}"
    for finding in findings:
        if finding.reason == reason:
            return ControlOutcome.RED, finding.summary
    if findings:
        return ControlOutcome.MISSED, f"it fails for {findings[0].reason}, not for {reason}: {findings[0].summary}"
    return ControlOutcome.MISSED, f"it stays green, though {reason} is planted"
