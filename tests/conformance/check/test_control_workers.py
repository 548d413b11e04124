"""Controls that run in other processes while `kg.check` checks its kernel."""

import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from kernelgate._check import run
from kernelgate._check.controls import Controls, ControlWorkers
from kernelgate._check.declaration import declare
from kernelgate._check.report import Report
from kernelgate._declare.site import Site
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import CheckReply, Probe, Request
from kernelgate._run.controls import controls_for
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome
from kernelgate.receipts._progress import Progress

from support.paths import TESTS

SITE = Site(TESTS / "call.py", 1, [TESTS], None, is_collected=False)
REQUESTS = [Request(gate, "cpu") for gate in GATE_RECORDS]


class Process:
    """It finds each planted fault but those that it is `blind` to."""

    def __init__(self, blind=(), probe=None, *, ever_starts=True):
        self.blind, self.found, self.ever_starts = blind, probe or Probe(), ever_starts
        self.planted, self.killed, self.closed = [], threading.Event(), threading.Event()
        self.kill, self.close = self.killed.set, self.closed.set

    def probe(self, runner, backend):
        if not self.ever_starts and self.killed.wait(30):
            raise InterruptedError
        return self.found

    def check(self, kernel, request):
        if request.fault:
            self.planted.append(request.fault)
            if request.fault not in self.blind:
                return CheckReply(GateResult.failure(Finding(kernel.fault_named(request.fault).reason, "found")))
        return CheckReply(GateResult(Outcome.PASS, ""))


@pytest.fixture(scope="module")
def kernel():
    return declare(SITE, torch.neg, torch.neg, [torch.ones(2)], {})


@pytest.fixture(scope="module")
def by_gate(kernel):
    return [[fault.name for _, fault in controls_for(kernel, request, ())] for request in REQUESTS]


def checked(kernel, here, worker, outcome=Outcome.PASS):
    report, controls = Report(kernel), Controls(here.check)
    with ControlWorkers([worker], controls).beside(report, REQUESTS, Progress()) as in_order:
        assert not worker.ever_starts or worker.closed.wait(30)
        report.checks = {request: Mock(outcome=outcome) for request in in_order}
    controls.add_to(report, Progress())
    assert worker.killed.is_set()
    return {request.fault: result.outcome for request, result in report.controls.items()}


def test_a_worker_takes_all_but_the_first_control_of_each_gate(kernel, by_gate):
    here, worker = Process(), Process()
    assert checked(kernel, here, worker) == {name: ControlOutcome.RED for names in by_gate for name in names}
    assert here.planted == [names[0] for names in by_gate if names]
    assert len(worker.planted) > len(here.planted)


def test_a_gate_that_does_not_apply_needs_none_here(kernel):
    here = Process()
    assert (set(checked(kernel, here, Process(), Outcome.NOT_APPLICABLE).values()), here.planted) == (
        {ControlOutcome.RED},
        [],
    )


def test_a_gate_that_cannot_fail_beside_the_kernel_is_not_excused_by_a_worker(kernel, by_gate):
    assert checked(kernel, Process(blind=by_gate[2]), Process())[by_gate[2][0]] is ControlOutcome.MISSED


def test_a_control_that_a_worker_misses_is_decided_here(kernel, by_gate):
    here, name = Process(), by_gate[2][1]
    assert (checked(kernel, here, Process(blind=[name]))[name], name in here.planted) == (ControlOutcome.RED, True)


@pytest.mark.parametrize("options", [{"ever_starts": False}, {"probe": Probe(capabilities=frozenset({"other"}))}])
def test_a_worker_that_is_late_or_has_another_device_gets_nothing(kernel, by_gate, options):
    here, worker = Process(), Process(**options)
    checked(kernel, here, worker)
    assert (here.planted, worker.planted) == ([name for names in by_gate for name in names], [])


def test_a_check_that_could_not_run_beside_the_workers_is_tried_alone(kernel):
    report, worker, tries = Report(kernel), Process(ever_starts=False), []
    with ControlWorkers([worker], Controls(None)).beside(report, REQUESTS, Progress()) as in_order:
        for request in in_order:
            tries.append((request.gate, worker.closed.is_set()))
            outcome = {"gate1": Outcome.FAIL, "gate3": Outcome.NOT_RUN}.get(request.gate, Outcome.PASS)
            report.checks[request] = Mock(outcome=outcome, findings=[])
    assert tries[len(REQUESTS) :] == [("gate3", True)]


def test_on_cuda_gate_2_waits_for_the_workers_to_end(kernel, monkeypatch):
    monkeypatch.setattr("kernelgate._check.controls._by_baseline", lambda *_: [])
    report, worker = Report(kernel), Process(ever_starts=False)
    requests = [replace(each, backend="cuda") for each in REQUESTS]
    with ControlWorkers([worker], Controls(None)).beside(report, requests, Progress()) as in_order:
        report.checks = {request: worker.closed.is_set() for request in in_order}
    assert list(report.checks.items()) == [(each, each.gate == "gate2") for each in requests]


@pytest.mark.nightly
def test_real_workers_see_the_controls_fail_as_planted(kernel, monkeypatch):
    monkeypatch.setenv("KERNELGATE_CORES", "3")
    with run.control_workers(run.Settings(11)) as workers:
        (worker,) = workers
        worker.probe("torch", "cpu")
        report = run.run(kernel, 11, workers=workers)
    own = run._controls(11)._without_fault
    assert (report.has_passed, len(own) <= len(GATE_RECORDS) < len(report.controls)) == (True, True)
