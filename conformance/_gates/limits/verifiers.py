"""Gate 5 for `kg.valid`: each module goes through its verifier, once that has shown that it can tell good from bad."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from kernelgate._declare.valid import ValidCode
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import CheckReply, Request
from kernelgate._launch.harness import user_code
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.runners._compilers.verifiers import GOOD, Verifier
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._sources.sources import Source

_SHOWN_FINDINGS = 20
# An mlir-opt would accept a file of nothing but comments.
_COMMENT = re.compile(rb"//[^\r\n]*")


def check(code: ValidCode, request: Request, heartbeat: Heartbeat) -> CheckReply:
    """Verify the declared code or, for a control, a module of ours."""
    try:
        if request.is_control:
            with heartbeat.working(f"in {code.verifier.name}"):
                return CheckReply(_verify_planted(code.verifier, request.fault or GOOD))
        with heartbeat.working("emitting its code"):
            modules = _modules(code)
        reply = CheckReply(_verify_all(code.verifier, modules, heartbeat))
    except KernelFaultError as fault:
        return CheckReply(GateResult.failure(Finding.of(fault)), cause=fault.__cause__)
    except UnavailableError as error:
        return CheckReply(GateResult(Outcome.NOT_RUN, str(error)))
    if code.emit is None:
        reply.files = {str(path): sha256_of(modules[name]) for name, path in code.files.items()}
    else:
        reply.images = {name: sha256_of(module) for name, module in modules.items()}
    return reply


def _verify_all(verifier: Verifier, modules: Mapping[str, bytes], heartbeat: Heartbeat) -> GateResult:
    with heartbeat.working(f"in {verifier.name}"):
        for name in verifier.planted():
            is_accepted, is_good = not _verify_planted(verifier, name).findings, name == GOOD
            if is_accepted != is_good:
                mistake = "rejects a good module" if name == GOOD else f"accepts a bad module ({name})"
                return GateResult(Outcome.UNPROVEN, f"{verifier.name} {mistake}, so its verdicts prove nothing")
    outcomes, findings, reasons = {}, [], []
    for name, module in modules.items():
        try:
            with heartbeat.working(f"in {verifier.name}, at {name}"):
                diagnostic = verifier.diagnostic(name, module) if _COMMENT.sub(b"", module).strip() else "it is empty"
        except UnavailableError as error:
            outcomes[name] = Outcome.NOT_RUN
            reasons.append(str(error))
            continue
        outcomes[name] = Outcome.PASS if diagnostic is None else Outcome.FAIL
        if diagnostic is not None:
            findings.append(Finding("invalid-code", f"{name} is rejected by {verifier.name}", log=diagnostic))
    figures = {"modules": outcomes, "verifier": verifier.version()}
    if len(findings) > _SHOWN_FINDINGS:
        findings[_SHOWN_FINDINGS - 1].lines.append(f"and {len(findings) - _SHOWN_FINDINGS} more modules after this one")
    if reasons:
        detail = reasons[0] if len(reasons) == 1 else f"{reasons[0]} (and {len(reasons) - 1} more modules)"
        return GateResult(Outcome.NOT_RUN, detail, findings[:_SHOWN_FINDINGS], figures=figures)
    subject = next(iter(modules)) if len(modules) == 1 else f"{len(modules)} modules"
    return GateResult(
        Outcome.PASS, f"{figures['verifier']} accepts {subject}", findings[:_SHOWN_FINDINGS], figures=figures
    )


@functools.cache
def _verify_planted(verifier: Verifier, name: str) -> GateResult:
    try:
        diagnostic = verifier.diagnostic(name, verifier.planted()[name])
    except UnavailableError as error:
        if name == GOOD:
            raise
        diagnostic = str(error)  # For a bad module, refusing an unknown dialect counts as a rejection.
    if diagnostic is None:
        return GateResult(Outcome.PASS, f"{verifier.name} accepts it")
    return GateResult(
        Outcome.FAIL,
        f"{verifier.name} rejects it",
        [Finding("invalid-code", f"{verifier.name} rejects it", log=diagnostic)],
    )


def _modules(code: ValidCode) -> dict[str, bytes]:
    if code.emit is None:
        return {name: Source(path, (), path.parent).data for name, path in code.files.items()}
    with user_code():
        emitted: Any = code.emit()
        if isinstance(emitted, list | tuple):
            emitted = {f"{code.name} #{number}": module for number, module in enumerate(emitted, 1)}
        named = emitted if isinstance(emitted, Mapping) else {code.name: emitted}
        if not named:
            raise ValueError(f"{code.name} returns no module")
        for module in named.values():
            if not isinstance(module, str | bytes):
                kind = type(module).__name__
                raise TypeError(f"{code.name} must return text or bytes, or a list or dict of them, not a {kind}")
        return {str(name): module.encode() if isinstance(module, str) else module for name, module in named.items()}
