"""The records of one check and of one control."""

from functools import cached_property
from typing import NamedTuple

from msgspec import UNSET, Struct

from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.metrics import Metrics
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome, outcome_rank
from kernelgate.receipts._format.records import Maybe, from_json
from kernelgate.receipts._format.severities import severity_rank

#: The gate that checks launches against the limits of chips, and so needs no device.
LIMITS_GATE = "gate5"
#: The detail of a row that the run never got to. Stored verdicts depend on these words, so they never change.
UNREACHED = "the run ended before it"
#: In the id of a declaration's own control, this follows the kernel's id.
OWN_CONTROL = "::control-"


class Scope(NamedTuple):
    """What a red control vouches for."""

    gate: str
    backend: str
    runner: str


class ErrorMap(Struct, kw_only=True):
    """Where an output is wrong. Each digit of `rows` is the share of wrong values in one cell, in ninths."""

    output: str
    shape: list[int]
    wrong: int
    rows: list[str]


class DeclarationRecord(Struct, kw_only=True):
    """The keyword arguments with which a kernel was tried and passed: for the op's call, and for `kg.kernel`."""

    op: str
    kernel: str


class FindingRecord(Struct, kw_only=True):
    """One way in which a check failed. `log` is another program's text, and `known` says that it was declared.

    `severity` is, from the worst down: unsafe, everyday, unrunnable, bits, inexact, extreme or upkeep.
    """

    reason: str
    summary: str
    output: Maybe[str | None] = UNSET
    lines: list[str]
    log: str
    map: Maybe[ErrorMap | None] = UNSET
    known: bool
    severity: Maybe[str] = UNSET
    declaration: Maybe[DeclarationRecord] = UNSET


class _Row(Struct, kw_only=True):
    id: str
    gate: str
    backend: str
    runner: str

    @property
    def scope(self) -> Scope:
        return Scope(self.gate, self.backend, self.runner)


class CheckRow(_Row, kw_only=True, dict=True):
    """One gate on one variant of a kernel, on one backend.

    `figures` is what the gate measured, and `facts` the environment that it ran in.
    `device` is the id of the device that ran it, or BACKEND@HOST without one.
    """

    kernel: str
    variant: str
    outputs: dict[str, Outcome]
    outcome: Outcome
    detail: str
    seconds: Maybe[float] = UNSET
    findings: list[FindingRecord]
    figures: Json
    facts: Maybe[Json] = UNSET
    device: Maybe[str] = UNSET

    @cached_property
    def metrics(self) -> Metrics:
        """The figures, typed. Reading a receipt of the gates checks that they fit; another checker's need not."""
        try:
            return from_json(self.figures, Metrics)
        except ValueError:
            return Metrics()

    @property
    def race_gap(self) -> str:
        """What a check that is accepted did not check for races. It is empty if that is nothing."""
        if self.outcome not in (Outcome.PASS, Outcome.KNOWN) or not self.metrics.lacks_race_check:
            return ""
        return self.metrics.race_gap or self.detail

    @property
    def worst_finding(self) -> FindingRecord | None:
        """The finding that matters most, of those that are not known."""
        unknown = (finding for finding in self.findings if not finding.known)
        return min(unknown, key=lambda finding: severity_rank(finding.severity), default=None)

    @property
    def rank(self) -> tuple[int, int]:
        """A sort key that puts the worst outcome first, and among failures the one that matters most."""
        finding = self.worst_finding
        return outcome_rank(self.outcome), severity_rank(finding.severity if finding else None)

    @property
    def is_unreached(self) -> bool:
        return self.outcome == Outcome.NOT_RUN and self.detail == UNREACHED

    @property
    def image_prefix(self) -> str:
        """How the name of each image that it ran starts, among the subjects."""
        return "".join(f"{part} " for part in (self.kernel, self.variant, self.backend) if part)

    @property
    def is_unpinned(self) -> bool:
        """Whether it ran a framework's code, of which the receipt pins no source and no binary."""
        return (self.facts or {}).get("pinned") is False


class ControlRow(_Row, kw_only=True):
    """One injected fault, which its gate must detect.

    `planted` is the reason that it must fail for; `dumps` and `fabric` record that as `reason`, with a `name`.
    `devices` has its outcome on each device, and its own is the worst of these.
    `identity` records in how many `functions` and `images` the fault was seen.
    """

    planted: Maybe[str] = UNSET
    name: Maybe[str] = UNSET
    reason: Maybe[str] = UNSET
    outcome: ControlOutcome
    detail: str
    seconds: Maybe[float] = UNSET
    log: Maybe[str] = UNSET
    devices: Maybe[dict[str, ControlOutcome]] = UNSET
    functions: Maybe[int] = UNSET
    images: Maybe[int] = UNSET

    @property
    def is_unreached(self) -> bool:
        return self.outcome == ControlOutcome.NOT_RUN and self.detail == UNREACHED
