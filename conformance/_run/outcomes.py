"""Turn a gate's result into the outcome that a receipt records."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import UNSET

from kernelgate._catalog import GATES, LIMIT_REASONS
from kernelgate._declare.declared import Declared
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.options import Known
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import CheckReply, Request
from kernelgate._provenance.records import Pin
from kernelgate._run.results import CheckResult, ControlResult
from kernelgate.receipts._format.outcomes import INCONCLUSIVE, ControlOutcome, Outcome, decide_control, worst
from kernelgate.receipts._format.rows import FindingRecord
from kernelgate.receipts._format.severities import Severity, severity_rank
from kernelgate.receipts._render.escaping import shortened

STALE_KNOWN = "stale-known"
# In characters.
_MOST_SUMMARY = 2000
_MOST_LOG = 32_000
# The sweep measures the severity of a wrong output. The reason says that of any other finding.
_REASONS = {
    Severity.UNSAFE: "guard-written input-changed out-of-bounds reads-poison uninitialised stale-state output-reused "
    "race order-dependent stream graph crash timeout hang split-decision",
    Severity.EVERYDAY: "unwritten layout wrong-slot",
    Severity.UNRUNNABLE: "no-code invalid-code refused no-launch bad-launch bad-output launcher-error compile-error "
    + " ".join(LIMIT_REASONS),
    Severity.BITS: "unrepeatable batch-variant differs ranks-differ",
    Severity.INEXACT: "narrow-sum narrow-operand",
    Severity.EXTREME: "nan-dropped payload-changed zero-sign",
    Severity.UPKEEP: "eager-fallback fallback unlaunched card-mismatch image-mismatch",
}
_SEVERITIES = {reason: severity for severity, reasons in _REASONS.items() for reason in reasons.split()}


def resolve_outcome(kernel: Declared, gate: str, backend: str, result: GateResult) -> CheckResult:
    """Decide a check's outcome, taking its known findings into account."""
    known = kernel.known_at(gate, backend)
    reasons = {entry.reason for entry in known}
    findings = [_abridged(_with_severity(finding)) for finding in result.findings]
    findings.sort(key=lambda finding: (finding.reason in reasons, severity_rank(finding.severity)))
    # What was not run may be where the known finding lies, and may hold others.
    if result.outcome is not Outcome.NOT_RUN and all(finding.reason in reasons for finding in findings):
        findings = _stale_entries([each for each in known if each.reason not in result.undecided], findings) + findings
    outputs = {name: _output_outcome(name, result, findings, reasons) for name in kernel.outputs}
    outcome = worst(outputs.values())
    detail = findings[0].summary if outcome in (Outcome.FAIL, Outcome.KNOWN) else result.detail
    notes = "; ".join(entry.note for entry in known if entry.note)
    if outcome is Outcome.KNOWN and notes:
        detail += f" ({notes})"
    return CheckResult(
        outcome=outcome,
        detail=detail,
        gate_ran=True,
        outputs=outputs,
        findings=[_recorded(finding, known=finding.reason in reasons) for finding in findings],
        figures=result.figures,
    )


def resolve_reply(kernel: Declared, request: Request, reply: CheckReply) -> CheckResult:
    """Decide a check's outcome, and add the code that it was about."""
    result = resolve_outcome(kernel, request.gate, request.backend, reply.result)
    result.pins = [Pin(path, "source", digest) for path, digest in reply.files.items()]
    result.dependencies = reply.dependencies
    result.images, result.libraries, result.facts = reply.images, reply.libraries, reply.facts
    return result


def resolve_control(fault: InjectedFault, baseline: CheckResult, faulty: GateResult) -> ControlResult:
    """Decide a control's outcome, from the resolved check of its baseline and the result with the fault planted."""
    is_caught = any(finding.reason == fault.reason for finding in faulty.findings)
    # A chip's compiler may be missing. A device that was there for the check has no such excuse.
    if GATES[fault.gate].checks_chips:
        for run in (baseline,) if is_caught else (baseline, faulty):
            if run.outcome is Outcome.NOT_RUN:
                return ControlResult(outcome=ControlOutcome.NOT_RUN, detail=run.detail, log="", is_inconclusive=True)
    baseline_failure, log = None, ""
    if baseline.outcome not in (Outcome.PASS, Outcome.KNOWN):
        baseline_failure = f"{baseline.outcome}: {baseline.detail}"
        log = "\n".join(text for each in baseline.findings for text in (*each.lines, each.log) if text)
    elif faulty.findings and not is_caught:
        log = faulty.findings[0].log
    outcome, detail = decide_control(fault.reason, baseline_failure, faulty.findings)
    is_inconclusive = baseline.is_inconclusive or (faulty.outcome in INCONCLUSIVE and not faulty.findings)
    return ControlResult(outcome=outcome, detail=detail, log=log, is_inconclusive=is_inconclusive)


def _with_severity(finding: Finding) -> Finding:
    """Give a finding its reason's severity, unless it has its own."""
    return replace(finding, severity=finding.severity or _SEVERITIES.get(finding.reason))


def _abridged(finding: Finding) -> Finding:
    """Cut the foreign text in a finding, since an exception's or a compiler's may be of any length."""
    return replace(finding, summary=shortened(finding.summary, _MOST_SUMMARY), log=shortened(finding.log, _MOST_LOG))


def _recorded(finding: Finding, *, known: bool) -> FindingRecord:
    severity = finding.severity.value if finding.severity else UNSET
    fields = {**vars(finding), "severity": severity, "declaration": finding.declaration or UNSET}
    return FindingRecord(**fields, known=known)


def _stale_entries(known: Sequence[Known], findings: Sequence[Finding]) -> list[Finding]:
    seen = {finding.reason for finding in findings}
    return [
        Finding(
            STALE_KNOWN,
            f"the known finding {entry.reason} no longer occurs; remove its entry",
            severity=Severity.UPKEEP,
        )
        for entry in known
        if entry.reason not in seen
    ]


def _output_outcome(name: str, result: GateResult, findings: Sequence[Finding], known_reasons: set[str]) -> Outcome:
    reasons = {finding.reason for finding in findings if finding.output in (name, None)}
    if not reasons:
        return result.outputs.get(name, result.outcome)
    if reasons - known_reasons:
        return Outcome.FAIL
    return Outcome.NOT_RUN if result.outcome is Outcome.NOT_RUN else Outcome.KNOWN
