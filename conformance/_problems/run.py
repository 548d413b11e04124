"""Have a worker check a solution, and decide from its answers alone."""

import gc
import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelgate._check.controls import Controls, ControlWorkers
from kernelgate._check.declaration import BACKEND_OF_DEVICE
from kernelgate._check.report import Report, title_of
from kernelgate._collector import collector_paused
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.request import Request
from kernelgate._problems import files
from kernelgate._problems.job import Job, SolutionSettings
from kernelgate._problems.problem import Problem
from kernelgate._project.settings import InputError
from kernelgate._run.outcomes import resolve_outcome
from kernelgate._run.results import CheckResult
from kernelgate._run.worker import SHARED_BACKENDS, Worker
from kernelgate.receipts._format.outcomes import ACCEPTED, ControlOutcome, Outcome, Verdict
from kernelgate.receipts._progress import Progress
from kernelgate.runners._registry import TORCH

# After one of these, each later gate would only spend its time failing in the same way.
_FINAL_REASONS = {"crash", "timeout", "launcher-error"}


def check_solution(
    worker: Worker, others: Sequence[Worker], job: Job, solution: Path, timeout: float, progress: Progress
) -> Report:
    """Run the gates in `worker`, and add the controls if they pass. The `others` may run most of those meanwhile."""
    worker.settings = SolutionSettings(job.seed, timeout=timeout, job=job, solution=solution)
    backend = BACKEND_OF_DEVICE[job.device]
    worker.begin("probe", TORCH.name, backend)
    # The problem is read before the solution runs. After that, both processes can trace it at once.
    with progress.step("making the problem's model"), files.running_problem(job.problem), collector_paused():
        problem = Problem(job)
        importlib.import_module("torch._dynamo")
        # Otherwise the collector would spend a second on PyTorch's objects as this process ends.
        gc.freeze()
    with progress.step(f"opening {backend}"):
        probe = worker.probe(TORCH.name, backend)
    if probe.unavailable:
        raise InputError(f"cannot use {job.device}: {probe.unavailable}")
    worker.begin("declare")
    for each in others if backend in SHARED_BACKENDS else ():
        each.begin("probe", TORCH.name, backend)
    # It stands in for the solution's declaration, which only the worker makes.
    with progress.step("tracing the reference"):
        kernel = problem.declare_against_itself()
    del problem
    report, controls = Report(kernel, probe=probe), Controls(worker.check)
    requests = [Request(gate, backend) for gate in GATE_RECORDS]
    with ControlWorkers(others, controls).beside(report, requests, progress) as in_order:
        for request in in_order:
            reasons = {finding.reason for result in report.checks.values() for finding in result.findings}
            with progress.step(title_of(request), watch=worker.status):
                if reasons & _FINAL_REASONS:
                    report.checks[request] = CheckResult.not_run("another gate broke off")
                else:
                    report.checks[request] = _check(worker, kernel, request)
    if all(result.outcome in ACCEPTED for result in report.checks.values()):
        controls.add_to(report, progress)
    return report


def verdict_of(report: Report) -> Verdict:
    """Return a report's verdict, in a receipt's words."""
    if any(control.outcome is ControlOutcome.MISSED for control in report.controls.values()):
        return Verdict.VOID
    if any(result.outcome is Outcome.FAIL for result in report.checks.values()):
        return Verdict.FAIL
    return Verdict.PASS if report.has_passed else Verdict.INCOMPLETE


def _check(worker: Worker, kernel: Kernel, request: Request) -> CheckResult:
    reply = worker.check(kernel, replace(request, digest=kernel.op.digest))
    for finding in reply.result.findings:
        finding.summary = finding.summary.replace("--kg-timeout", "--timeout")
    result = resolve_outcome(kernel, request.gate, request.backend, reply.result)
    result.facts = reply.facts
    return result
