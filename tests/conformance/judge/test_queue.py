"""Launches that are queued together get the verdicts that they would get alone."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.check import CheckContext
from kernelgate._judge.queue import Queued, run_each
from kernelgate._judge.request import CheckReply, Request, Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.image_harness import ImageHarness
from kernelgate._launch.launches import Conditions
from kernelgate._run.checker import Checker
from kernelgate.references._evaluate.evaluate import HOST
from kernelgate.references._intervals import offload
from kernelgate.runners._api.device import DeviceInfo, Function, ImageDevice, Limits, Mirrors, Parameter, Resources
from kernelgate.runners._errors import DeviceLostError
from kernelgate.runners._memory.host import HostBlock
from kernelgate.runners._registry import open_device

DECLARATION = """
@kg.op(x="rows n", out={{"y": "rows n"}}, sizes={{"n": 8}})
def negated(f, x):
    return -x

{before}

@kg.kernel(negated(dtype="f32"), source="negate.cu", served=[{{"rows": 40}}], {options})
def negate(image, x, y, rows):
    {first}
    image.negate[rows, 8](x, y, rows)
"""
ON_A_GPU = """
extern "C" __global__ void negate(const float* x, float* y, int rows) {
    const int at = blockIdx.x * 8 + threadIdx.x;
    y[at] = rows == 3 && at == 9 ? 5 : -x[at];
    if (rows == 17) FAULT;
}
"""


class Gpu(ImageDevice, Mirrors):
    """It runs nothing until it is waited for. `faults` says what its kernel does wrong at some batch sizes."""

    info = DeviceInfo("cuda", "model", "a model", "", "", 1024, 1 << 16)
    limits = Limits(1024, (1024, 1024, 64), (1 << 20,) * 3, 1 << 16)

    def __init__(self, faults=None, *, queues=True):
        self.mirrors = self if queues else None
        self.faults, self.queue, self.is_lost = faults or {}, [], False
        self.launches = self.waits = self.longest_queue = 0

    def allocate(self, nbytes, placement, alignment, recycled):
        return HostBlock(nbytes, placement, alignment, None)

    def load(self, source, cache):
        made = Mock(Function, resources=Resources(1024, 0, 0, 32), launch=self.launch, original=None)
        made.name, made.parameters = "negate", [Parameter(name, "pointer", 8) for name in "xy"]
        made.parameters.append(Parameter("rows", "signed", 4))
        return Mock(function=lambda name: made, listed_name=lambda function: "negate", alignment=128)

    def launch(self, geometry, arguments):
        def run():
            rows = geometry.groups[0]
            x, y = (each.block.read(0, 32 * rows + 4).view(np.float32) for each in arguments[:2])
            y[:-1], fault = -x[:-1], self.faults.get(rows)
            if fault == "wrong":
                y[9] = 5
            elif fault == "varies":
                y[9] = self.launches = self.launches + 1
            elif fault == "overruns":
                y[-1] = 0
            self.is_lost = fault == "crashes"

        self.launches += 1
        self.queue.append(run)
        if self.mirrors is None:
            self.synchronize()

    def synchronize(self):
        self.waits += bool(self.queue)
        while self.queue and not self.is_lost:
            self.queue.pop(0)()
        if self.is_lost:
            raise DeviceLostError("crash", "the device stopped")

    def memory_for(self, block):
        return np.zeros(block.before + block.nbytes + block.after, np.uint8)

    def send(self, mirrors):
        self.queue += [lambda block=block, data=data: block.write(-block.before, data) for block, data in mirrors]

    def fetch(self, mirrors):
        ended = []

        def copy():
            for block, data in mirrors:
                data[:] = block.read(-block.before, data.size)
            ended.append(True)

        def wait():
            try:
                self.synchronize()
            except DeviceLostError:
                if not ended:
                    raise

        self.queue.append(copy)
        self.longest_queue = max(self.longest_queue, sum(each.__name__ == "copy" for each in self.queue))
        return wait


def declared(project, options="", first="", before="", source=""):
    project.write("negate.cu", source)
    return project.declare(DECLARATION.format(options=options, first=first, before=before))


def checked(kernel, gate, gpu, **options):
    context = CheckContext(ImageHarness(kernel, {}, gpu, Heartbeat()), 7, **options)
    return context, GATE_RECORDS[gate].run(context)


def found(result):
    return {each.reason: " ".join([each.summary, *each.lines]) for each in result.findings}


@pytest.mark.parametrize("gate", ["gate1", "gate2", "gate3"])
def test_a_right_kernel_gets_the_same_result_with_far_fewer_waits(project, gate):
    kernel = declared(project, "batch_invariant=True", first="if rows == 7: raise kg.Refused('not seven')")
    queued, alone = Gpu(), Gpu(queues=False)
    result = checked(kernel, gate, queued)[1]
    assert (result, result.outcome, result.figures["refused"]) == (checked(kernel, gate, alone)[1], "pass", 1)
    assert queued.launches == alone.launches > 4 * queued.waits


@pytest.mark.parametrize(
    ("gate", "fault", "reason"),
    [("gate3", "wrong", "wrong-value"), ("gate3", "overruns", "guard-written"), ("gate2", "varies", "unrepeatable")],
)
def test_a_fault_within_a_queue_is_found_at_its_own_shape(project, gate, fault, reason):
    findings = found(checked(declared(project), gate, Gpu({17: fault}))[1])
    assert list(findings) == [reason]
    assert "at rows=17" in findings[reason]


def test_a_crash_names_its_own_shape_and_keeps_the_finding_before_it(project):
    context, result = checked(declared(project), "gate3", Gpu({3: "wrong", 17: "crashes"}))
    assert ("at rows=3" in found(result)["wrong-value"], "at rows=17" in found(result)["crash"]) == (True, True)
    assert context.device_lost


def test_a_crash_behind_the_launch_that_ends_a_check_is_not_left_for_the_next_check(project):
    context = CheckContext(ImageHarness(declared(project), {}, Gpu({3: "overruns", 7: "crashes"}), Heartbeat()), 7)
    launches = [Queued(context.ordinary_case({"rows": rows, "n": 8}), Conditions()) for rows in (2, 3, 4, 7, 8)]
    run_each(context, launches, lambda queued: context.run(*queued))
    findings = [(each.reason, each.lines[0]) for each in context.findings.values()]
    assert (findings, context.device_lost) == ([("guard-written", "at rows=3"), ("crash", "at rows=7")], True)


def test_a_crash_is_not_blamed_on_the_kernel_that_is_replaced(project):
    kernel, gpu = declared(project), Gpu({7: "crashes"})
    result = checked(kernel, "gate3", gpu, replaced=ImageHarness(kernel, {}, gpu, Heartbeat()))[1]
    assert found(result)["crash"].startswith("the device stopped at rows=7")


def test_launches_that_have_run_count_though_the_next_case_cannot_be_made(project):
    context = CheckContext(ImageHarness(declared(project), {}, Gpu({3: "overruns"}), Heartbeat()), 7)

    def launches():
        yield Queued(context.ordinary_case({"rows": 3, "n": 8}), Conditions())
        raise MemoryError

    with pytest.raises(MemoryError):
        run_each(context, launches(), lambda queued: context.run(*queued))
    assert [each.reason for each in context.findings.values()] == ["guard-written"]


def test_whatever_may_wait_behind_a_queued_launch_has_its_time_limit(project, monkeypatch, offloads_all):
    kernel, gpu, unlimited = declared(project), Gpu(), []
    checker = Checker(Settings(7), Heartbeat())

    def watched(function):
        def call(*arguments):
            unlimited.append(bool(gpu.queue) and not checker.heartbeat.read().is_launch)
            return function(*arguments)

        return call

    gpu.memory_for, on_gpu = watched(gpu.memory_for), Mock(side_effect=lambda library, compute, around: compute(HOST))
    monkeypatch.setattr(offload, "_LEAST_WORK_TO_IMPORT", 0)
    monkeypatch.setattr(offload.Offload, "_on_device", staticmethod(watched(on_gpu)))
    monkeypatch.setattr(checker, "harness", lambda *_: ImageHarness(kernel, {}, gpu, checker.heartbeat))
    monkeypatch.setattr("kernelgate._run.checker.offloading", lambda find: offload.offloading(Mock))
    monkeypatch.setattr("kernelgate._run.checker._reply", lambda result, *_, **__: CheckReply(result))
    assert checker.check(kernel, Request("gate3", "cuda")).result.outcome == "pass"
    assert (on_gpu.called, gpu.longest_queue > 1, any(unlimited)) == (True, True, False)


@pytest.mark.parametrize("options", [{"known_reasons": frozenset({"timeout"})}, {"is_control": True}])
def test_nothing_runs_ahead_where_a_later_hang_would_hide_a_finding(project, options):
    gpu = Gpu()
    checked(declared(project), "gate1", gpu, **options)
    assert gpu.longest_queue == 1 < gpu.launches


def test_a_pack_may_fill_one_array_again_and_again(project):
    before = "room = np.empty(320, np.float32)\ndef pack(x):\n    room[: x.size] = x.ravel()\n    return {'x': room[: x.size]}"
    assert checked(declared(project, "pack=pack", before=before), "gate1", Gpu())[1].findings == []


def test_a_hang_while_a_launch_is_made_is_not_blamed_on_that_one_alone(project):
    kernel, heartbeat, seen = declared(project), Heartbeat(), set()

    def launcher(image, x, y, rows):
        seen.add(heartbeat.read().where.partition(",")[2])
        kernel.launcher(image, x, y, rows)

    GATE_RECORDS["gate1"].run(CheckContext(ImageHarness(replace(kernel, launcher=launcher), {}, Gpu(), heartbeat), 7))
    assert seen == {"", " or in a launch that is queued before it"}


def test_on_cuda_launches_are_queued_unless_the_driver_refuses(project, cuda, monkeypatch):
    from cuda.bindings import driver

    kernel = declared(project, source=ON_A_GPU.replace("FAULT", "").replace("rows == 3", "false"))
    assert open_device("cuda-python", "cuda").mirrors is not None
    monkeypatch.setattr(driver, "cuStreamWriteValue32", lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,))
    device = open_device("cuda-python", "cuda")
    result = checked(kernel, "gate1", device)[1]
    assert (device.mirrors, result.outcome, result.findings) == (None, "pass", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reasons"),
    [
        ("__trap()", ["crash", "wrong-value"]),
        ("y[1ll << 40] = 0", ["out-of-bounds", "wrong-value"]),
        ("for (long long start = clock64(); clock64() - start < 1ll << 33;) {}", ["timeout"]),
    ],
)
def test_on_cuda_a_death_within_a_queue_names_its_shape(project, cuda, fault, reasons):
    declared(project, source=ON_A_GPU.replace("FAULT", fault))
    # Beside another test's hanging kernel, the driver takes seconds to report a trap.
    seconds = 1.5 if "timeout" in reasons else 20
    run = project.pytest("--backend=cuda", "-m", "gate3", f"--kg-timeout={seconds}", "--kg-workers=1")
    (check,) = run.predicate["checks"]
    lines = {each["reason"]: each["lines"] for each in check["findings"]}
    assert sorted(lines) == reasons, check["findings"]
    assert lines[reasons[0]][0] == "at rows=17"
