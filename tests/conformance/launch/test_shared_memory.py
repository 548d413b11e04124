"""Shared memory that a kernel reads and never wrote."""

import itertools

import numpy as np
import pytest

from kernelgate._declare.builtin_controls import builtin_controls
from kernelgate._gates.sweep import Sweep
from kernelgate._inputs import pattern_sets
from kernelgate._judge.check import CheckContext
from kernelgate._judge.request import Request
from kernelgate._judge.schedule import one_case
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.image_harness import ImageHarness
from kernelgate._launch.launches import Conditions
from kernelgate.runners._memory import shared_poison

from support.projects import checker
from support.sources import lines

DIALECTS = {
    "opencl": ("cl", "__kernel", "__global", "__local", "get_group_id(0)", "get_local_id(0)", "barrier(1)"),
    "cuda": ("cu", 'extern "C" __global__', "", "__shared__", "blockIdx.x", "threadIdx.x", "__syncthreads()"),
}
REDUCE = """
KERNEL void reduce(GLOBAL const float* x, GLOBAL float* y, int n) {
    SHARED float parts[64], weights[64];
    float part = START;
    for (int i = THREAD; i < n; i += 32) part = JOIN(part, x[GROUP * n + i]);
    if (WRITES) parts[THREAD] = part;
    weights[THREAD] = WRITES, weights[THREAD + 32] = 1;
    BARRIER;
    if (THREAD) return;
    for (int i = 1; i < SLOTS; i++) part = JOIN(part, weights[i] * parts[i]);
    y[GROUP] = part;
}
"""
JOINS = {"row_sum": ("0", "((a) + (b))"), "row_max": ("(-1.0f / 0.0f)", "fmax(a, b)")}


@pytest.fixture(params=DIALECTS)
def backend(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


def declare(project, backend, op="row_sum", slots="32", writes="1"):
    suffix, *words = DIALECTS[backend]
    names = ("KERNEL", "GLOBAL", "SHARED", "GROUP", "THREAD", "BARRIER", "START", "JOIN(a, b)", "SLOTS", "WRITES")
    macros = zip(names, (*words, *JOINS[op], slots, writes), strict=True)
    project.write(f"reduce.{suffix}", "".join(f"#define {name} {text}\n" for name, text in macros) + REDUCE)
    return project.declare(f"""
        @kg.kernel(ref.{op}(dtype="f32"), source="reduce.{suffix}", served=[{{"rows": 3, "n": 200}}],
                   dims={{"n": kg.dim(tile=32)}})
        def reduce(image, x, y, rows, n):
            image.reduce[rows, 32](x, y, n)
        """)


@pytest.mark.parametrize(
    "fault",
    [{"slots": "64"}, {"slots": "33", "op": "row_max"}, {"writes": "THREAD < n"}],
    ids=["more slots than threads", "a maximum that skips NaN", "idle threads write nothing"],
)
def test_a_slot_that_nothing_wrote_is_named(project, backend, fault):
    result = project.check(declare(project, backend, **fault), 2, backend, save=True)
    assert result["reasons"] == ["reads-poison"]
    assert "what shared memory held before the launch" in lines(result)
    assert "smallest: at rows=1 n=1" in lines(result)


def test_a_right_kernel_passes_and_is_told_what_was_poisoned(project, backend):
    result = project.check(declare(project, backend), 2, backend)
    assert (result["outcome"], "also in shared memory" in result["detail"]) == ("pass", True)


def test_a_slot_that_only_some_values_leave_unwritten_is_named(project, backend):
    """It gets a weight of zero, so any finite leftover hides it."""
    kernel = declare(project, backend, writes="part != 0 || THREAD >= n")
    result = project.check(kernel, 3, backend)
    assert result["reasons"] == ["nan-invented"]
    assert "what shared memory held before the launch" in lines(result)


def test_a_fault_of_another_kind_is_not_put_down_to_shared_memory(project, backend):
    result = project.check(declare(project, backend, slots="31"), 3, backend)
    assert (result["reasons"], "shared memory" in lines(result)) == (["wrong-value"], False)


@pytest.mark.parametrize("size", [1000, 12_000])
def test_the_poison_reaches_the_end_of_a_large_array(project, backend, size):
    kernel = declare(project, backend, slots="33")
    source = kernel.builds[backend].paths[0]
    text = (
        source.read_text().replace("parts[64]", f"parts[{size}]").replace("parts[i]", f"parts[i < 32 ? i : {size - 1}]")
    )
    source.write_text(text)
    assert project.check(kernel, 2, backend)["reasons"] == ["reads-poison"]


def test_the_reason_holds_when_another_process_clears_some_poison(project, monkeypatch):
    device = checker(7)._device("pyopencl", "opencl")
    poison, arrives = device.poison_shared, iter(np.random.default_rng(0).random(100_000) < 0.7)
    monkeypatch.setattr(device, "poison_shared", lambda word, nbytes: poison(word if next(arrives) else 0, nbytes))
    kernel = declare(project, "opencl", slots="64")
    assert [project.check(kernel, 2)["reasons"] for _ in range(7)] == [["reads-poison"]] * 7


def test_a_device_that_keeps_no_poison_leaves_the_check_unproven(project):
    declare(project, "opencl")
    project.write(
        "conftest.py",
        """
        from kernelgate.runners._drivers.opencl import pocl
        from kernelgate.runners._memory import shared_poison
        pocl.poison_each_thread = lambda *given: lambda word, nbytes: None
        shared_poison.proven.__defaults__ = ((0,),)
        """,
    )
    run = project.pytest("--backend=opencl", "-m", "gate2")
    assert list(run.outcomes.values()) == ["unproven"], run.text
    assert "shared memory was not poisoned, since this PoCL" in run.predicate["checks"][0]["detail"]


def test_a_busy_device_gets_more_tries_to_keep_the_poison(monkeypatch):
    found = itertools.chain([False] * 20, itertools.repeat(True))
    monkeypatch.setattr(shared_poison, "_is_found", lambda *given: next(found))
    assert shared_poison.proven(checker(7)._device("pyopencl", "opencl"), "shared.cl", lambda *given: print) is print


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("fault", "reasons"), [("", []), ("shared_slot_trusted", ["reads-poison"])])
def test_a_pytorch_kernel_meets_the_poison_too(fault, reasons):
    (baseline,) = (each for each in builtin_controls() if each.name == "baseline_of_shared_slot_trusted")
    report = (
        checker()
        .check(baseline, Request("gate2", "cuda", is_control=True, fault=f"torch_{fault}" if fault else None))
        .result
    )
    assert [finding.reason for finding in report.findings] == reasons
    assert all("shared memory" in text for text in [finding.summary for finding in report.findings] or [report.detail])


@pytest.mark.parametrize("is_oversized", [False, True])
def test_an_oversized_launch_is_not_repeated_to_find_the_cause(project, is_oversized):
    kernel = declare(project, "opencl", slots="64")
    device = checker(7)._device("pyopencl", "opencl")
    sweep = Sweep(context := CheckContext(ImageHarness(kernel, {}, device, Heartbeat()), seed=7))
    case = one_case(kernel, kernel.served[0], pattern_sets.ordinary(kernel), context.seed)
    sweep.check(case, Conditions(is_oversized=is_oversized), counted=False)
    assert ["shared memory" in finding.summary for finding in sweep.result().findings] == [not is_oversized]


def test_a_poison_that_breaks_is_no_reason_to_go_on_without_it(project):
    declare(project, "opencl")
    project.write(
        "conftest.py",
        """
        from kernelgate.runners._memory import shared_poison
        from kernelgate.runners._errors import KernelFaultError
        def broken(*given):
            raise KernelFaultError("compile-error", "shared.cl does not compile")
        shared_poison.own_kernels = broken
        """,
    )
    run = project.pytest("--backend=opencl", "-m", "gate2")
    assert (run.status, set(run.outcomes.values()) & {"pass"}) == (1, set())
    assert "shared.cl does not compile" in run.text
