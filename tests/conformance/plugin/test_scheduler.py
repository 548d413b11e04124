"""The scheduler, with xdist's own behind it and make-believe workers before it; and the receipt of several devices."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from xdist import scheduler as xdist

from kernelgate._plugin.xdist.messages import ControlGroup, Work
from kernelgate._plugin.xdist.scheduler import KernelScheduler
from kernelgate._provenance.records import Pin, PinnedContract
from kernelgate._run.plan import Plan
from kernelgate._run.receipt_builder import ReceiptBuilder
from kernelgate._run.results import CheckResult, ControlResult
from kernelgate.receipts._format.contracts import Contract
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome
from kernelgate.receipts._format.predicate import DeviceRecord, Selection
from kernelgate.receipts._format.rows import UNREACHED, CheckRow, ControlRow
from kernelgate.receipts._format.verdict import blockers, missing_proof

KERNELS = [[f"contract_{number % 2}.py::k{number}::gate{gate}" for gate in (1, 2, 3)] for number in range(7)]
CHECKS = [check for kernel in KERNELS for check in kernel]
CONTROLS = [["controls::a", "controls::b"], ["controls::c"], ["controls::d"]]
PLAIN = [f"test_{number % 3}.py::test_{number}" for number in range(20)]
FALLBACKS = {
    "load": xdist.LoadScheduling,
    "loadfile": xdist.LoadFileScheduling,
    "worksteal": xdist.WorkStealingScheduling,
    "each": xdist.EachScheduling,
}


class Node:
    """As xdist's worker, it starts a test only once it has the next one, or has been shut down."""

    def __init__(self, device, plain=PLAIN, kernels=KERNELS, host="here"):
        self.device, self.host, self.plain, self.kernels = device, host, plain, kernels
        ours = [name for names in (*CONTROLS, *kernels) for name in names] if device is not None else []
        self.ids = [*ours, *plain]
        self.gateway = SimpleNamespace(id="gw", spec=(host, device))
        self.queue, self.ran, self.steals, self.shutting_down = [], [], [], False

    def work(self, by_kernel):
        if self.device is None:
            return Work(is_idle=True)
        controls = [ControlGroup(str(self.device), tuple(names)) for names in CONTROLS]
        return Work(host=self.host, controls=controls, kernels=self.kernels if by_kernel else [])

    def send_runtest_some(self, indices):
        assert not self.shutting_down
        self.queue += indices

    def send_steal(self, indices):
        self.steals.append(indices)

    def shutdown(self):
        self.shutting_down = True


class Run:
    """What xdist's session does, with the workers taking turns at random."""

    def __init__(self, nodes, dist="load", seed=0):
        values = {"tx": ["popen"] * len(nodes), "maxschedchunk": None}
        self.reports = []
        hook = SimpleNamespace(pytest_collectreport=lambda report: self.reports.append(report))
        option = SimpleNamespace(loadscopereorder=True)
        config = SimpleNamespace(getvalue=values.get, getoption=values.get, option=option, hook=hook)
        self.session = SimpleNamespace(config=config)
        self.scheduler = KernelScheduler(self.session, FALLBACKS[dist](config), len(nodes))
        self.nodes, self.live, self.dist, self.draw = [], [], dist, random.Random(seed)
        for node in nodes:
            self.join(node)

    def join(self, node):
        self.nodes.append(node)
        self.live.append(node)
        self.scheduler.add_node(node)
        self.scheduler.add_work(node, node.work(self.dist == "load"))
        self.scheduler.add_node_collection(node, node.ids)
        if self.scheduler.collection_is_completed:
            self.scheduler.schedule()

    def kill(self, node, replacement=None):
        self.live.remove(node)
        crashed = self.scheduler.remove_node(node)
        self.scheduler.expect(replacement)
        if replacement:
            assert not self.scheduler.tests_finished
            self.join(replacement)
        return crashed

    def go(self, steps=10_000):
        for _ in range(steps):
            if self.scheduler.tests_finished:
                for node in self.live:
                    node.shutdown()
            if not self.live:
                assert self.scheduler.tests_finished
                break
            able = [node for node in self.live if node.steals or node.shutting_down or len(node.queue) > 1]
            assert able, "every worker waits"
            self.step(self.draw.choice(able))
        return self

    def step(self, node):
        if node.steals:
            asked = node.steals.pop(0)
            stolen = asked if set(asked) <= set(node.queue[1:]) else []
            node.queue = [index for index in node.queue if index not in stolen]
            self.scheduler.remove_pending_tests_from_node(node, stolen)
        elif node.queue:
            node.ran.append(node.ids[node.queue[0]])
            self.scheduler.mark_test_complete(node, node.queue.pop(0))
        else:
            self.live.remove(node)
            assert self.scheduler.remove_node(node) is None

    def counts(self, names):
        return Counter(name for node in self.nodes for name in node.ran if name in names)

    def controls_by_device(self):
        found = {}
        for node in self.nodes:
            found.setdefault((node.host, node.device), []).extend(name for name in node.ran if "controls::" in name)
        return {device: "".join(sorted(name[-1] for name in names)) for device, names in found.items()}


@pytest.mark.parametrize("dist", FALLBACKS)
@pytest.mark.parametrize("plain", [PLAIN, PLAIN[:1], []], ids=["mixed", "one", "alone"])
def test_every_test_runs_once_and_every_control_once_on_each_device_before_its_checks(dist, plain):
    for seed in range(10):
        nodes = [Node(0, plain), Node(1, plain), Node(0, plain), Node(0, plain, host="there")]
        run = Run(nodes, dist, seed).go()
        assert run.counts(CHECKS + plain) == dict.fromkeys(CHECKS + plain, 4 if dist == "each" else 1)
        assert run.controls_by_device() == {("here", 0): "abcd", ("here", 1): "abcd", ("there", 0): "abcd"}
        assert all(node.ran == sorted(node.ran, key=lambda name: "controls::" not in name) for node in nodes)


def test_a_kernel_stays_on_one_worker_and_all_workers_get_kernels_and_other_tests():
    nodes = [Node(0), Node(0), Node(0)]
    Run(nodes).go()
    for kernel in KERNELS:
        assert [sum(name in kernel for name in node.ran) for node in nodes].count(3) == 1
    assert all(set(node.ran) & set(CHECKS) and set(node.ran) & set(PLAIN) for node in nodes)


def test_loadfile_keeps_its_meaning():
    nodes = [Node(0), Node(0)]
    Run(nodes, "loadfile").go()
    files = [{name.partition("::")[0] for name in node.ran} - {"controls"} for node in nodes]
    assert all(files) and not files[0] & files[1]


@pytest.mark.parametrize("plain", [PLAIN, []], ids=["mixed", "alone"])
def test_an_idle_worker_gets_only_the_other_tests(plain):
    idle, owner = Node(None, plain), Node(0, plain)
    run = Run([owner, idle]).go()
    assert run.counts(CHECKS + plain) == dict.fromkeys(CHECKS + plain, 1)
    assert (set(idle.ran) <= set(plain), bool(idle.ran)) == (True, bool(plain))
    assert run.session.testscollected == len(owner.ids)


@pytest.mark.parametrize("dist", ["load", "worksteal"])
def test_a_death_loses_only_the_test_that_it_was_in(dist):
    for steps in range(0, 40, 3):
        run = Run([Node(0), Node(1)], dist, steps).go(steps)
        crashed = run.kill(run.nodes[0], Node(0))
        counts = run.go().counts(CHECKS + PLAIN)
        assert counts == dict.fromkeys(set(CHECKS + PLAIN) - {crashed}, 1)
        assert "controls::" in crashed or run.controls_by_device()["here", 0] == "abcd"


def test_the_run_ends_when_a_dead_worker_has_no_replacement():
    run = Run([Node(0), Node(0, host="there")]).go(12)
    crashed = run.kill(run.nodes[1])
    assert run.go().counts(CHECKS + PLAIN) == dict.fromkeys(set(CHECKS + PLAIN) - {crashed}, 1)
    alone = Run([Node(0)]).go(6)
    alone.kill(alone.nodes[0])
    assert alone.scheduler.tests_finished


@pytest.mark.parametrize("other", [dict(kernels=KERNELS[1:]), dict(plain=PLAIN[1:])])
def test_workers_that_collect_other_tests_run_nothing(other):
    run = Run([Node(0), Node(1, **other)]).go()
    assert [node.ran for node in run.nodes] == [[], []]
    assert ["collected different tests" in report.longrepr for report in run.reports] == [True]


class TestReceiptBuilder:
    def plan(self, index, host="here", digest="1"):
        device = dict(backend="cuda", runner="cuda-python")
        row = dict(device, gate="gate1", detail=UNREACHED)
        check = dict(row, outcome=Outcome.NOT_RUN, variant="", outputs={}, findings=[], figures={})
        controls = ("controls::x", "c.py::a::control-own")
        return Plan(
            host=host,
            checks=[CheckRow(id=f"c.py::{name}::gate1", kernel=f"c.py::{name}", **check) for name in "ab"],
            controls=[ControlRow(id=name, outcome=ControlOutcome.NOT_RUN, **row) for name in controls],
            kernels=[PinnedContract(Contract(id="c.py::a", name="a", files=["a.cu"]), [Pin("a.cu", "source", digest)])],
            devices=[DeviceRecord(name="GPU", index=index, **device)],
        )

    def predicate(self, tmp_path, second, outcome_there):
        builder = ReceiptBuilder(tmp_path, {"gw0": self.plan(0), "gw1": second}, None)
        if outcome_there is not None:
            builder.record("gw1", "controls::x", ControlResult(outcome=ControlOutcome(outcome_there), detail="so"))
        for name in ("controls::x", "c.py::a::control-own"):
            builder.record("gw0", name, ControlResult(outcome=ControlOutcome.RED, detail="so"))
        for worker, name in (("gw0", "c.py::a::gate1"), ("gw1", "c.py::b::gate1")):
            builder.record(worker, name, CheckResult(outcome=Outcome.PASS, detail="so", gate_ran=True))
        return builder.statement(7, Selection(paths=[], markers="", keywords="", backends=[], devices=[]), 0).predicate

    @pytest.mark.parametrize(("second", "name"), [(dict(index=1), "cuda:1@1"), (dict(index=0, host="x"), "cuda:0@2")])
    @pytest.mark.parametrize(("outcome", "verdict"), [("red", "pass"), ("missed", "void"), (None, "fail")])
    def test_each_device_needs_its_own_red_controls(self, tmp_path, second, name, outcome, verdict):
        predicate = self.predicate(tmp_path, self.plan(**second), outcome)
        assert predicate.verdict == verdict
        assert [check.device for check in predicate.checks] == ["cuda:0@1", name]
        devices = [{"cuda:0@1": "red", name: outcome or "not run"}, {"cuda:0@1": "red"}]
        assert [control.devices for control in predicate.controls] == devices
        assert outcome == "red" or any(f"on {name}, " in message for _, message in blockers(predicate))

    def test_workers_on_one_device_share_its_controls(self, tmp_path):
        assert self.predicate(tmp_path, self.plan(0), None).verdict == "pass"

    def test_a_red_control_does_not_vouch_for_a_device_that_it_does_not_list(self, tmp_path):
        predicate = self.predicate(tmp_path, self.plan(1), "red")
        del predicate.controls[0].devices["cuda:1@1"]
        assert list(missing_proof(predicate)) == ["no control shows that gate1 can fail on cuda:1@1"]

    def test_workers_with_other_sources_fail_the_run(self, tmp_path):
        predicate = self.predicate(tmp_path, self.plan(1, digest="2"), "red")
        assert ("fail", "a.cu is not the same for all the xdist workers") in blockers(predicate)
