"""Run a kernel under Oclgrind or compute-sanitizer, and turn their reports into findings.

`--kg-deep` adds a test `gate2-BACKEND-sanitized` for kernels with a `source` and for CUDA libraries, at up to three
small shapes. A missing tool leaves it not run, and one that crashes leaves it unproven.

compute-sanitizer looks for races on shared memory, misused barriers and accesses out of bounds. Its check of
uninitialised values is left out, since gate 2's poisons reach more than it does.

Oclgrind looks for races and accesses out of bounds in all memory, and for uninitialised values, although that last
check crashes on much vector code. It also reports as a race any hand-over between groups within a launch, such as a
ticket after a fence, which OpenCL 1.2 does not promise. Declare that as a known finding.
"""

import itertools
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from kernelgate._declare.faults import CheckFeature, InjectedFault
from kernelgate._declare.kernel import Kernel
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import CheckReply, Request
from kernelgate._run.worker import Worker
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.runners._api.device import Capability
from kernelgate.runners._oclgrind import simulator

_OWN_REASONS = ("race", "uninitialised")
_SUMMARIES = {
    "race": "threads race on memory, or do not all reach a barrier",
    "uninitialised": "a value that was never written reaches an output or a branch",
    "out-of-bounds": "the kernel touched memory outside its buffers",
}
_SHOWN_LINES = 14
_SLOWDOWN = 10


@dataclass(frozen=True)
class SanitizerPass:
    """One run of a tool: what it looks for, and the command or the settings that make it look."""

    subject: str
    command: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sanitizer:
    name: str
    #: The pattern that opens each kind of report.
    reports: Mapping[str, str]
    passes: tuple[SanitizerPass, ...]
    device: str | None = None


# Its own limits are not the point here; gate 5 checks launches against the real device's.
_OCLGRIND_SETTINGS = {
    "OCLGRIND_MAX_ERRORS": "4",
    "OCLGRIND_LOCAL_MEM_SIZE": str(1 << 22),
    "OCLGRIND_MAX_WGSIZE": "4096",
}
_OCLGRIND = Sanitizer(
    "Oclgrind",
    {
        "race": r"data race at|Work-group divergence detected|finished without waiting for events",
        "uninitialised": r"[Uu]ninitialized (value|address)|depends on uninitialized",
        "out-of-bounds": r"Invalid (read|write) of size",
    },
    (
        SanitizerPass("races and bounds", environment={**_OCLGRIND_SETTINGS, "OCLGRIND_DATA_RACES": "1"}),
        SanitizerPass("uninitialised values", environment={**_OCLGRIND_SETTINGS, "OCLGRIND_UNINITIALIZED": "1"}),
    ),
    device="Oclgrind",
)
_COMPUTE_SANITIZER_COMMAND = (
    "compute-sanitizer",
    "--print-limit=2",
    "--show-backtrace=no",
    "--report-api-errors=no",
    # When it follows the worker's children, such as the `ldd` that a library's loading starts, it sometimes crashes.
    "--target-processes=application-only",
)
_COMPUTE_SANITIZER = Sanitizer(
    "compute-sanitizer",
    {
        "race": r"(Error|Warning): (Race reported|Potential \w+ hazard)|Barrier error detected",
        "out-of-bounds": r"Invalid __\w+__ (read|write|atomic)",
    },
    (
        SanitizerPass("races", (*_COMPUTE_SANITIZER_COMMAND, "--tool=racecheck")),
        SanitizerPass("barriers", (*_COMPUTE_SANITIZER_COMMAND, "--tool=synccheck")),
        SanitizerPass("bounds", (*_COMPUTE_SANITIZER_COMMAND, "--tool=memcheck")),
    ),
)


def sanitizer_for(backend: str) -> Sanitizer | None:
    """Return the tool that watches a backend's kernels, if there is one."""
    return {"opencl": _OCLGRIND, "cuda": _COMPUTE_SANITIZER}.get(backend)


def needs_sanitizer(fault: InjectedFault) -> bool:
    """Tell whether a control goes with the sanitized check of `--kg-deep`, and not with the usual one."""
    return fault.reason in _OWN_REASONS and fault.needs.isdisjoint({CheckFeature.RACE_CHECK, Capability.SCHEDULES})


def why_missing(sanitizer: Sanitizer) -> str | None:
    """Say how to install a tool that is not here."""
    if sanitizer is _OCLGRIND:
        return simulator.why_missing()
    return None if shutil.which(sanitizer.name) else f"{sanitizer.name} is not on the PATH; the CUDA toolkit has it"


def sanitize(sanitizer: Sanitizer, new_worker: Callable[[], Worker], kernel: Kernel, request: Request) -> CheckReply:
    """Run each of a tool's passes on a kernel, until one reports something.

    A tool that cannot build or survive a kernel proves nothing. The plain gate 2 reports the kernel's own faults.
    """
    clean, stopped, files = [], [], {}
    for each in sanitizer.passes:
        reply, log = _run(sanitizer, each, new_worker(), kernel, request)
        result, files = reply.result, reply.files
        if findings := _findings(sanitizer, log):
            return CheckReply(GateResult.failure(*findings), files)
        if result.findings or result.outcome is not Outcome.PASS:
            stopped.append(f"not {each.subject}: {result.findings[0].summary if result.findings else result.detail}")
        else:
            clean.append(f"{each.subject} {result.detail}")
    return CheckReply(
        GateResult(
            Outcome.UNPROVEN if stopped else Outcome.PASS, f"{sanitizer.name} checked {'; '.join(clean + stopped)}"
        ),
        files,
    )


def _run(
    sanitizer: Sanitizer, tool: SanitizerPass, worker: Worker, kernel: Kernel, request: Request
) -> tuple[CheckReply, str]:
    """Run one pass, and return its log too. It takes a worker of its own, whose end completes the tool's log."""
    worker.command, worker.environment = tool.command, tool.environment
    devices = (f"{request.backend}={sanitizer.device}",) if sanitizer.device else worker.settings.devices
    worker.settings = replace(worker.settings, devices=devices, timeout=worker.settings.timeout * _SLOWDOWN)
    try:
        reply = worker.check(kernel, request)
        return reply, "\n".join([reply.output, *(finding.log for finding in reply.result.findings), worker.finish()])
    finally:
        worker.close()


def _findings(sanitizer: Sanitizer, log: str) -> list[Finding]:
    findings = []
    for reason, pattern in sanitizer.reports.items():
        if match := re.search(rf"^.*(?:{pattern})", log, re.MULTILINE):
            # An empty line ends a report, and Oclgrind never has the source, which we give it as text.
            lines = itertools.takewhile(lambda line: line.strip("= "), log[match.start() :].splitlines())
            shown = [
                line.removeprefix("========= ") for line in lines if line.strip() not in ("", "(source not available)")
            ]
            findings.append(Finding(reason, _SUMMARIES[reason], log="\n".join(shown[:_SHOWN_LINES])))
    return findings
