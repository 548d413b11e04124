"""Run all the gates on one kernel in this process, with their controls."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

from kernelgate._catalog import DEFAULT_SEED
from kernelgate._check.controls import Controls, ControlWorkers
from kernelgate._check.report import Report, title_of
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.request import Request, Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._run.checker import Checker
from kernelgate._run.outcomes import resolve_reply
from kernelgate._run.worker import Worker, control_workers
from kernelgate.receipts._progress import Progress
from kernelgate.receipts._render.status_lines import Display


def declare_and_run(declare: Callable[[], Kernel], seed: int = DEFAULT_SEED, display: Display | None = None) -> Report:
    """Do all of one `kg.check`. Its progress goes to standard error, unless there is a `display`."""
    __tracebackhide__ = True
    progress = Progress(display)
    with contextlib.nullcontext(()) if _controls(seed).results else control_workers(Settings(seed)) as workers:
        with progress.step("tracing the reference"):
            kernel = declare()
        return run(kernel, seed, progress, workers)


def run(
    kernel: Kernel, seed: int = DEFAULT_SEED, progress: Progress | None = None, workers: Sequence[Worker] = ()
) -> Report:
    """Check a kernel on its one backend. A control runs once in a process, however many kernels it vouches for."""
    (backend,) = kernel.backends
    checker, controls, progress = _checker(seed), _controls(seed), progress or Progress()
    with progress.step(f"opening {backend}"):
        report = Report(kernel, probe=checker.probe(kernel.runner_name(backend), backend))
    requests = [Request(gate, backend, variant) for gate in GATE_RECORDS for variant in kernel.variant_values]
    with ControlWorkers(workers, controls).beside(report, requests, progress) as in_order:
        for request in in_order:
            started = time.monotonic()
            with progress.step(f"{kernel.name} {title_of(request)}", watch=checker.status):
                result = report.checks[request] = resolve_reply(kernel, request, checker.check(kernel, request))
            result.seconds = round(time.monotonic() - started, 3)
    controls.add_to(report, progress)
    checker.forget(kernel)
    return report


@functools.cache
def _checker(seed: int) -> Checker:
    return Checker(Settings(seed), Heartbeat())


@functools.cache
def _controls(seed: int) -> Controls:
    return Controls(_checker(seed).check)
