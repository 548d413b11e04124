"""What came of one check or one control. It travels on pytest's report, and so from xdist's workers too."""

from typing import TypeAlias

from msgspec import UNSET, Struct, field
from msgspec.structs import replace

from kernelgate._judge.request import Dependencies
from kernelgate._provenance.records import Pin
from kernelgate._provenance.redact import Redactor
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.outcomes import INCONCLUSIVE, ControlOutcome, Outcome
from kernelgate.receipts._format.records import Maybe
from kernelgate.receipts._format.rows import CheckRow, ControlRow, FindingRecord


class _Result(Struct, kw_only=True, tag=True):
    detail: str
    seconds: float = 0.0
    #: Whether a full disk stopped it, which fails the run.
    is_disk_full: bool = False


class CheckResult(_Result, kw_only=True):
    """A check's outcome, and the code that it was about."""

    outcome: Outcome
    #: Whether its gate was run. A check that was skipped needs no control.
    gate_ran: bool = False
    outputs: dict[str, Outcome] = {}
    findings: list[FindingRecord] = []
    #: Each gate and runner has its own keys in these two, as in a receipt.
    figures: Json = {}
    facts: Json = {}
    #: The files that were compiled or loaded.
    pins: list[Pin] = []
    #: As in `CheckReply`.
    images: dict[str, str] = {}
    libraries: dict[str, str] = {}
    dependencies: Dependencies = field(default_factory=Dependencies)

    @classmethod
    def not_run(cls, why: str) -> "CheckResult":
        return cls(outcome=Outcome.NOT_RUN, detail=why)

    @property
    def is_failure(self) -> bool:
        return self.outcome == Outcome.FAIL

    @property
    def is_inconclusive(self) -> bool:
        return self.outcome in INCONCLUSIVE

    def redacted(self, redactor: Redactor) -> "CheckResult":
        """Return a copy that names nothing of this host."""
        opened = (Pin(path, "declaration", digest) for path, digest in self.dependencies.files.items())
        pins, dependencies = redactor.pins([*self.pins, *opened]), redactor.dependencies(self.dependencies)
        return replace(redactor.scrub(self), pins=pins, dependencies=dependencies)

    def row(self, planned: CheckRow, device: str) -> CheckRow:
        """Return the check's row in the receipt."""
        return replace(
            planned,
            outputs=planned.outputs | self.outputs,
            outcome=self.outcome,
            detail=self.detail,
            seconds=self.seconds,
            findings=self.findings,
            figures=self.figures,
            facts=self.facts,
            device=device,
        )


class ControlResult(_Result, kw_only=True):
    """A control's outcome."""

    outcome: ControlOutcome
    #: What explains a miss. Unset if the control never started.
    log: Maybe[str] = UNSET
    #: Whether it is not red because its baseline, or its run with the fault, was not run or was unproven.
    is_inconclusive: bool = False

    @classmethod
    def not_run(cls, why: str) -> "ControlResult":
        return cls(outcome=ControlOutcome.NOT_RUN, detail=why, is_inconclusive=True)

    @property
    def is_failure(self) -> bool:
        return self.outcome == ControlOutcome.MISSED

    def redacted(self, redactor: Redactor) -> "ControlResult":
        """Return a copy that names nothing of this host."""
        return redactor.scrub(self)

    def row(self, planned: ControlRow) -> ControlRow:
        """Return the control's row in the receipt."""
        return replace(planned, outcome=self.outcome, detail=self.detail, seconds=self.seconds, log=self.log)


Result: TypeAlias = CheckResult | ControlResult


class ItemResult(Struct):
    """A result, with the id of its test."""

    id: str
    result: Result
