"""Run the controls of `kg.check` and `kernelgate check`, most of them on idle cores while the kernel is checked.

The first control of each gate that applies always runs in the kernel's own process, which shows that the kernel's code
has not stopped that gate from failing. So does any control that a worker did not get to, or did not see fail as
planted.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from kernelgate._check.report import Report, title_of
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.gate import Baseline
from kernelgate._judge.request import CheckReply, Probe, Request
from kernelgate._run.controls import controls_for
from kernelgate._run.outcomes import resolve_control, resolve_outcome
from kernelgate._run.results import CheckResult, ControlResult
from kernelgate._run.worker import SHARED_BACKENDS, Worker
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome
from kernelgate.receipts._progress import Progress
from kernelgate.runners._registry import TORCH

_Control = tuple[Baseline, InjectedFault]


class Controls:
    """Runs controls with one process's `check`, each only once."""

    def __init__(self, check: Callable[[Kernel, Request], CheckReply]) -> None:
        self._check = check
        self._without_fault: dict[Baseline, CheckResult] = {}
        #: By the baseline and the fault's name.
        self.results: dict[tuple[Baseline, str], ControlResult] = {}
        #: Likewise, those that a worker has seen fail as planted.
        self.from_workers: dict[tuple[Baseline, str], ControlResult] = {}

    def result(self, baseline: Baseline, fault: InjectedFault) -> ControlResult:
        kernel, request = baseline.kernel, replace(baseline.request, is_control=True)
        assert isinstance(kernel, Kernel)
        if (baseline, fault.name) not in self.results:
            if baseline not in self._without_fault:
                plain = self._check(kernel, request).result
                self._without_fault[baseline] = resolve_outcome(kernel, request.gate, request.backend, plain)
            faulty = self._check(kernel, replace(request, fault=fault.name)).result
            self.results[baseline, fault.name] = resolve_control(fault, self._without_fault[baseline], faulty)
        return self.results[baseline, fault.name]

    def add_to(self, report: Report, progress: Progress) -> None:
        """Give a report the controls of each of its gates, running those that have no result yet."""
        for request in _last_of_each_gate(report.checks):
            controls = list(controls_for(report.kernel, request, report.probe.capabilities))
            with progress.step(f"controls of {title_of(Request(request.gate, request.backend))}", len(controls)):
                for number, (baseline, fault) in enumerate(controls):
                    planted = replace(baseline.request, fault=fault.name)
                    may_move = number > 0 or not _applies(report, request.gate)
                    elsewhere = self.from_workers.get((baseline, fault.name)) if may_move else None
                    report.planted[planted] = (baseline, fault)
                    report.controls[planted] = elsewhere or self.result(baseline, fault)
                    progress.advance()


class ControlWorkers:
    """Has some workers add their results to `controls`. They are closed after `beside`, or else by their owner."""

    def __init__(self, workers: Sequence[Worker], controls: Controls) -> None:
        self._workers, self._controls = workers, controls
        self._waiting: deque[list[_Control]] = deque()
        self._threads: list[threading.Thread] = []
        self._has_begun = False

    @contextlib.contextmanager
    def beside(self, report: Report, requests: Sequence[Request], progress: Progress) -> Iterator[Iterator[Request]]:
        """Run controls for as long as the block does, and give it the requests to check. One may come twice."""
        backend = requests[0].backend
        workers = self._workers if backend in SHARED_BACKENDS else ()
        self._waiting += _by_baseline(report, requests) if workers else ()
        self._threads = [threading.Thread(target=self._work, args=(each, backend, report.probe)) for each in workers]
        for thread in self._threads:
            thread.start()
        # While a launcher works, the GPU turns to another process, which clears the poison in shared memory.
        alone = [each for each in requests if each.gate == "gate2" and backend == "cuda" and workers]

        def in_order() -> Iterator[Request]:
            yield from (each for each in requests if each not in alone)
            self._finish(progress)
            # The workers may have had the memory that a check lacked.
            yield from [each for each, result in report.checks.items() if workers and _has_not_run(result)]
            yield from alone

        try:
            yield in_order()
        finally:
            self._stop()
        report.checks = {request: report.checks[request] for request in requests}

    def _finish(self, progress: Progress) -> None:
        """Wait for the controls, unless this process would be through them before any worker is ready."""
        with progress.step("controls") if self._has_begun else contextlib.nullcontext():
            for thread in self._threads if self._has_begun else ():
                thread.join()
        self._stop()

    def _stop(self) -> None:
        self._waiting.clear()
        for worker in self._workers:
            worker.kill()
        for thread in self._threads:
            thread.join()
        for worker in self._workers:
            worker.close()

    def _work(self, worker: Worker, backend: str, usual: Probe) -> None:
        own = Controls(worker.check)
        # A worker that is killed raises InterruptedError, and one that cannot start another kind of OSError.
        with contextlib.closing(worker), contextlib.suppress(OSError):
            probe = worker.probe(TORCH.name, backend)
            if (probe.device, probe.capabilities) != (usual.device, usual.capabilities):
                return
            self._has_begun = True
            while group := self._next_group():
                for baseline, fault in group:
                    if (result := own.result(baseline, fault)).outcome is ControlOutcome.RED:
                        self._controls.from_workers[baseline, fault.name] = result

    def _next_group(self) -> list[_Control]:
        try:
            return self._waiting.popleft()
        except IndexError:
            return []


def _last_of_each_gate(requests: Iterable[Request]) -> Iterable[Request]:
    """Return one request of each gate, since a kernel's variants share their controls."""
    return {request.gate: request for request in requests}.values()


def _has_not_run(result: CheckResult) -> bool:
    return result.outcome == Outcome.NOT_RUN and not result.findings


def _applies(report: Report, gate: str) -> bool:
    return any(each.gate == gate and result.outcome != Outcome.NOT_APPLICABLE for each, result in report.checks.items())


def _by_baseline(report: Report, requests: Sequence[Request]) -> list[list[_Control]]:
    """List the controls by their baseline. Those with the most faults come first."""
    by_baseline: dict[Baseline, list[_Control]] = {}
    for request in _last_of_each_gate(requests):
        for baseline, fault in controls_for(report.kernel, request, report.probe.capabilities):
            by_baseline.setdefault(baseline, []).append((baseline, fault))
    return sorted(by_baseline.values(), key=len, reverse=True)
