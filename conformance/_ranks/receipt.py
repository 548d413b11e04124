"""The receipt of a check of several ranks."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernelgate._project.settings import InputError
from kernelgate._provenance.stamp import relative_name, stamped_receipt
from kernelgate._ranks.results import Check, Control
from kernelgate.receipts._format.contracts import KernelRecord
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.predicate import DeviceRecord, Subject
from kernelgate.receipts._format.rows import CheckRow, ControlRow, FindingRecord
from kernelgate.receipts._format.statement import write

# These checks read files, and use no device.
_BACKEND = "host"


def name_in_receipt(path: Path) -> str:
    return relative_name(Path(os.path.abspath(path)), Path.cwd())


def write_receipt(
    path: Path,
    checker: str,
    name: str,
    started: float,
    subjects: list[Subject],
    selection: Json,
    checks: Sequence[Check],
    controls: Sequence[Control],
) -> None:
    """Write the receipt of `checker`. `name` stands where a receipt of the gates has the kernel."""
    statement = stamped_receipt(
        checker,
        Path.cwd(),
        started,
        subjects,
        selection=selection,
        devices=[DeviceRecord(backend=_BACKEND, runner=checker, name=f"kernelgate {checker}")],
        gates={check.gate: check.gate for check in checks},
        kernels=[KernelRecord(id=name, name=name, files=[subject.name for subject in subjects])],
        checks=[_check_row(check, checker, name) for check in checks],
        controls=[_control_row(control, checker) for control in controls],
    )
    try:
        write(statement, path)
    except OSError as error:
        raise InputError(f"{path}: the receipt cannot be written: {error.strerror}") from None


def _check_row(check: Check, checker: str, name: str) -> CheckRow:
    detail, figures = check.detail, check.figures
    if warnings := sorted({warning.reason for warning in check.warnings}):
        detail += f" (warnings: {', '.join(warnings)})"
        figures = figures | {"warnings": warnings}
    findings = [
        FindingRecord(reason=finding.reason, summary=finding.summary, lines=list(finding.lines), log="", known=False)
        for finding in check.findings
    ]
    return CheckRow(
        id=f"{name}::{check.gate}",
        gate=check.gate,
        backend=_BACKEND,
        runner=checker,
        kernel=name,
        variant="",
        outputs={"ranks": check.outcome},
        outcome=check.outcome,
        detail=findings[0].summary if findings else detail,
        findings=findings,
        figures=figures,
    )


def _control_row(control: Control, checker: str) -> ControlRow:
    return ControlRow(
        id=f"{control.gate}::{control.name}",
        gate=control.gate,
        backend=_BACKEND,
        runner=checker,
        name=control.name,
        reason=control.reason,
        outcome=control.outcome,
        detail=control.detail,
    )
