"""A run of `identity` as a receipt, and as a table for `--tsv`."""

import re
from pathlib import Path

from kernelgate._identity.comparison import STATUSES, Compared, Comparison, Side
from kernelgate._identity.controls import IdentityControlResult
from kernelgate._identity.running import Run
from kernelgate._provenance.stamp import stamped_receipt, subject
from kernelgate.receipts._format.contracts import KernelRecord
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._format.predicate import ComparedSide, RunProblem
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._format.rows import CheckRow, ControlRow, FindingRecord
from kernelgate.receipts._format.statement import Statement
from kernelgate.receipts._text import abridged_lines

NAME = "identity"
_MOST_LINES = 20
_DIFFERENCES = [status for status in STATUSES if status != "equal"]


def identity_receipt(run: Run, started: float) -> Statement:
    """Return a run's receipt. Each image is a kernel in it, and each chip a variant."""
    subjects = [subject(name, digest, "source") for name, digest in sorted(run.sources.items())]
    for label, side in (("base", run.base), ("head", run.head)):
        subjects += [subject(f"{label} {name}", digest, "image") for name, digest in sorted(side.images.items())]
    images = dict.fromkeys(each.image for each in run.comparisons)
    return stamped_receipt(
        NAME,
        Path.cwd(),
        started,
        subjects,
        compared={"base": _side(run.base), "head": _side(run.head)},
        compilers=run.compilers,
        notes=run.notes,
        problems=[RunProblem(kind=kind, message=message) for kind, message in run.problems],
        gates={NAME: NAME},
        kernels=[KernelRecord(id=image, name=image, files=run.files.get(image, [])) for image in images],
        checks=[_check_row(each) for each in run.comparisons],
        controls=[_control_row(each) for each in run.controls],
        links=run.links,
    )


def tsv(run: Run) -> bytes:
    """Return a line for each function: its image, chip and name, and its digest on both sides."""

    def line(*fields: str) -> str:
        return "\t".join(re.sub(r"[\t\n]", " ", printable(each)) for each in fields) + "\n"

    base, head = (side.commit or Path(side.name).name for side in (run.base, run.head))
    lines = [
        line(" ".join(["# base", base, "head", head, ", ".join(run.compilers)]).rstrip()),
        line("# image", "arch", "function", "base_sha256", "head_sha256"),
    ]
    for each in run.comparisons:
        for row in each.rows:
            digests = (side.digest if side else "-" for side in (row.base, row.head))
            lines.append(line(each.image, each.chip, row.name, *digests))
    return "".join(lines).encode()


def outcome(comparison: Comparison) -> Outcome:
    if comparison.fault and comparison.fault.is_not_run:
        return Outcome.NOT_RUN
    return Outcome.PASS if comparison.is_equal else Outcome.FAIL


def detail(comparison: Comparison) -> str:
    """Say why an image was not compared, or else count its functions by status."""
    if comparison.fault:
        return comparison.fault.summary
    counts = comparison.counts
    return ", ".join(f"{counts[status]} {status}" for status in (*_DIFFERENCES, "equal") if counts[status])


def row_line(row: Compared) -> str:
    """Describe a function or datum that differs."""
    if row.status == "unstable":
        return f"unstable {row.name}: two builds of one tree differ"
    if row.parts:
        return f"{row.status} {row.name}: in {', '.join(row.parts)}"
    return f"{row.status} {row.name}"


def _side(side: Side) -> ComparedSide:
    return ComparedSide(kind=side.kind, name=side.name, commit=side.commit)


def _check_row(comparison: Comparison) -> CheckRow:
    counts = comparison.counts
    return CheckRow(
        id=f"{comparison.image}::{comparison.chip}",
        gate=NAME,
        backend=comparison.backend,
        runner=NAME,
        kernel=comparison.image,
        variant=comparison.chip,
        outputs={"code": outcome(comparison)},
        outcome=outcome(comparison),
        detail=detail(comparison),
        findings=_findings(comparison),
        figures={
            "counts": {status: counts[status] for status in STATUSES},
            "functions": {row.name: _function_figures(row) for row in comparison.rows},
        },
    )


def _function_figures(row: Compared) -> Json:
    figures: Json = {
        "base": row.base.digest if row.base else None,
        "head": row.head.digest if row.head else None,
        "status": row.status,
    }
    if row.status == "changed":
        figures["in"] = row.parts
    return figures


def _findings(comparison: Comparison) -> list[FindingRecord]:
    if fault := comparison.fault:
        if fault.is_not_run:
            return []
        return [FindingRecord(reason=fault.reason, summary=fault.summary, lines=[], log=fault.log, known=False)]
    findings = []
    for status in _DIFFERENCES:
        if rows := [row for row in comparison.rows if row.status == status]:
            lines = abridged_lines(map(row_line, rows), _MOST_LINES)
            summary = f"{len(rows)} {status}"
            findings.append(FindingRecord(reason=status, summary=summary, lines=lines, log="", known=False))
    return findings


def _control_row(control: IdentityControlResult) -> ControlRow:
    return ControlRow(
        id=f"kernelgate-controls::{NAME}-{control.backend}-{control.name}",
        gate=NAME,
        backend=control.backend,
        runner=NAME,
        planted="changed",
        outcome=control.outcome,
        detail=control.detail,
        log=control.log,
        functions=control.functions,
        images=control.images,
    )
