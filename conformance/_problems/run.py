"""Have a worker check a solution, and decide from its answers alone."""

import importlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kernelgate._check.declaration import BACKEND_OF_DEVICE
from kernelgate._check.report import Report, title_of
from kernelgate._collector import collector_paused
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.gate import Baseline
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.request import Request
from kernelgate._problems import files
from kernelgate._problems.job import Job, SolutionSettings
from kernelgate._problems.problem import Problem
from kernelgate._project.settings import InputError
from kernelgate._run.controls import controls_for
from kernelgate._run.outcomes import resolve_control, resolve_outcome
from kernelgate._run.results import CheckResult, ControlResult
from kernelgate._run.worker import Worker
from kernelgate.receipts._format.outcomes import ACCEPTED, ControlOutcome, Outcome, Verdict
from kernelgate.receipts._progress import Progress
from kernelgate.runners._api.device import Capability
from kernelgate.runners._registry import TORCH

# After one of these, each later gate would only spend its time failing in the same way.
_FINAL_REASONS = {"crash", "timeout", "launcher-error"}


def check_solution(worker: Worker, job: Job, solution: Path, timeout: float, progress: Progress) -> Report:
    """Run the gates. If they pass, run the controls, which show that a gate can still fail with the solution loaded."""
    worker.settings = SolutionSettings(job.seed, timeout=timeout, job=job, solution=solution)
    backend = BACKEND_OF_DEVICE[job.device]
    # The problem is read before the solution runs. After that, both processes can trace it at once.
    with progress.step("making the problem's model"), files.running_problem(job.problem), collector_paused():
        problem = Problem(job)
        importlib.import_module("torch._dynamo")
    with progress.step(f"opening {backend}"):
        probe = worker.probe(TORCH.name, backend)
    if probe.unavailable:
        raise InputError(f"cannot use {job.device}: {probe.unavailable}")
    worker.begin("declare")
    # It stands in for the solution's declaration, which only the worker makes.
    with progress.step("tracing the reference"):
        kernel = problem.declare_against_itself()
    del problem
    report = Report(kernel)
    for request in (Request(gate, backend) for gate in GATE_RECORDS):
        reasons = {finding.reason for result in report.checks.values() for finding in result.findings}
        is_over = reasons & _FINAL_REASONS
        with progress.step(title_of(request), watch=worker.status):
            result = CheckResult.not_run("an earlier gate broke off") if is_over else _check(worker, kernel, request)
        report.checks[request] = result
    if all(result.outcome in ACCEPTED for result in report.checks.values()):
        for request in report.checks:
            report.controls.update(_controls(worker, kernel, request, probe.capabilities, progress))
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


def _controls(
    worker: Worker, kernel: Kernel, request: Request, capabilities: frozenset[Capability], progress: Progress
) -> Iterator[tuple[Request, ControlResult]]:
    without_fault: dict[Baseline, CheckResult] = {}
    controls = list(controls_for(kernel, request, capabilities))
    with progress.step(f"controls of {title_of(request)}", len(controls)):
        for baseline, fault in controls:
            subject, plain = baseline.kernel, replace(baseline.request, is_control=True)
            if baseline not in without_fault:
                reply = worker.check(subject, plain)
                without_fault[baseline] = resolve_outcome(subject.baseline, request.gate, request.backend, reply.result)
            planted = replace(plain, fault=fault.name)
            yield planted, resolve_control(fault, without_fault[baseline], worker.check(subject, planted).result)
            progress.advance()
