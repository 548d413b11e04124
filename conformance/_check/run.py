"""Run all the gates on one kernel in this process, with their controls."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace

from kernelgate._catalog import DEFAULT_SEED
from kernelgate._check.report import Report, title_of
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.gate import Baseline
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.request import Request, Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._run.checker import Checker
from kernelgate._run.controls import controls_for
from kernelgate._run.outcomes import resolve_control, resolve_outcome, resolve_reply
from kernelgate._run.results import CheckResult, ControlResult
from kernelgate.receipts._progress import Progress
from kernelgate.receipts._render.status_lines import Display


def declare_and_run(declare: Callable[[], Kernel], seed: int = DEFAULT_SEED, display: Display | None = None) -> Report:
    """Do all of one `kg.check`. Its progress goes to standard error, unless there is a `display`."""
    __tracebackhide__ = True
    progress = Progress(display)
    with progress.step("tracing the reference"):
        kernel = declare()
    return run(kernel, seed, progress)


def run(kernel: Kernel, seed: int = DEFAULT_SEED, progress: Progress | None = None) -> Report:
    """Check a kernel on its one backend. A control runs once in a process, however many kernels it vouches for."""
    (backend,) = kernel.backends
    checker, progress = _checker(seed), progress or Progress()
    with progress.step(f"opening {backend}"):
        report = Report(kernel, probe=checker.probe(kernel.runner_name(backend), backend))
    for gate in GATE_RECORDS:
        for variant in kernel.variant_values:
            request, started = Request(gate, backend, variant), time.monotonic()
            with progress.step(f"{kernel.name} {title_of(request)}", watch=checker.status):
                result = report.checks[request] = resolve_reply(kernel, request, checker.check(kernel, request))
            result.seconds = round(time.monotonic() - started, 3)
        controls = list(controls_for(kernel, request, report.probe.capabilities))
        with progress.step(f"controls of {title_of(Request(gate, backend))}", len(controls)):
            for baseline, fault in controls:
                planted = replace(baseline.request, fault=fault.name)
                report.planted[planted] = (baseline, fault)
                report.controls[planted] = _control(seed, baseline, fault.name)
                progress.advance()
    checker.forget(kernel)
    return report


@functools.cache
def _checker(seed: int) -> Checker:
    return Checker(Settings(seed), Heartbeat())


@functools.cache
def _control(seed: int, baseline: Baseline, name: str) -> ControlResult:
    kernel, request = baseline.kernel, replace(baseline.request, is_control=True, fault=name)
    assert isinstance(kernel, Kernel)
    return resolve_control(
        kernel.fault_named(name), _without_fault(seed, baseline), _checker(seed).check(kernel, request).result
    )


@functools.cache
def _without_fault(seed: int, baseline: Baseline) -> CheckResult:
    kernel, request = baseline.kernel, replace(baseline.request, is_control=True)
    return resolve_outcome(kernel.baseline, request.gate, request.backend, _checker(seed).check(kernel, request).result)
