"""Gate 2's schedules for CUDA: on a model of a GPU, and on races that a real one never loses by itself."""

import ctypes
import re
from dataclasses import replace
from unittest.mock import Mock

import pytest

from kernelgate._judge.request import Request
from kernelgate._run.controls import controls_for
from kernelgate.runners._api.device import Capability
from kernelgate.runners._ptx.schedules import Late

from support.paths import TESTS
from support.races.model import Gpu, repeat_gate
from support.sources import lines

RACES = TESTS / "support" / "races"


@pytest.mark.parametrize(
    ("late", "line", "summary", "remedy"),
    [
        (Late.WARPS, 12, "which warp runs first", "__syncthreads()"),
        (Late.GROUPS, 11, "which block runs first", "another's work"),
        (Late.GROUPS, 14, "a launch that has not been waited for", "cudaGridDependencySynchronize()"),
        (Late.LANES, 13, "lanes moving together", "__syncwarp()"),
        (Late.RESULTS, 15, "which warp stores last", "one thread"),
    ],
)
def test_a_finding_names_the_kind_of_race_its_line_and_the_remedy(project, late, line, summary, remedy):
    (finding,) = repeat_gate(project, Gpu(late, line)).findings
    assert (finding.reason, summary in finding.summary) == ("order-dependent", True)
    assert (finding.lines[1].endswith(f"in sum at sum.cu:{line}"), remedy in finding.lines[2]) == (True, True)


def test_an_access_outside_shared_memory_is_a_finding_though_no_output_changes(project):
    (finding,) = repeat_gate(project, Gpu(line=13, overruns=256)).findings
    assert finding.reason == "out-of-bounds"
    assert "reads at byte 256 of an array of 256 bytes, in sum at sum.cu:13" in finding.log


def test_a_lane_outside_its_mask_is_a_race(project):
    (finding,) = repeat_gate(project, Gpu(line=17, overruns=6)).findings
    assert (finding.reason, "gives the mask 0x00000006, in sum at sum.cu:17" in finding.log) == ("race", True)


def test_loads_are_checked_against_the_operands_in_a_call_with_nothing_late(project):
    repeat_gate(project, gpu := Gpu())
    assert {late for late, operands in gpu.operands.items() if operands} == {Late.NOTHING}
    assert [each.end - each.start for each in gpu.operands[Late.NOTHING]] == [16, 16]
    assert gpu.operands[Late.NOTHING] == sorted(gpu.operands[Late.NOTHING])
    (finding,) = repeat_gate(project, Gpu(line=16, overruns=1)).findings
    assert (finding.reason, finding.summary[:-1]) == ("out-of-bounds", "the kernel reads outside ")
    assert "reads 256 bytes past its end, in sum at sum.cu:16" in finding.log


def test_a_late_store_shows_in_a_workspace_that_still_holds_the_right_value(project):
    gpu = Gpu(Late.STORES, 15)
    gpu.rewritten = replace(gpu.rewritten, variables=["workspace"])
    (finding,) = repeat_gate(project, gpu).findings
    assert (finding.reason, finding.lines[1].endswith("sum.cu:15")) == ("order-dependent", True)


@pytest.mark.parametrize(
    ("code", "attribute", "has_controls"),
    [
        ("", "", False),
        ("#include <cub/cub.cuh>", "", True),
        ('asm("cp.async");', "", True),
        ("", "dependent=True", True),
    ],
)
def test_the_controls_for_copies_and_launches_go_with_the_kernels_that_may_have_them(
    project, code, attribute, has_controls
):
    project.write("sum.cu", code)
    kernel = project.declare(f"""
        @kg.kernel(ref.row_max(dtype="f32"), source="sum.cu", served=[{{"rows": 4, "n": 1}}])
        def row_max(image):
            image.sum[1, 1]({attribute})
        """)
    names = {fault.name for _, fault in controls_for(kernel, Request("gate2", "cuda", ""), set(Capability))}
    assert ("fence_left_out" in names, "copy_not_awaited" in names) == (True, has_controls)


def test_a_second_build_may_round_in_another_way(project):
    result = repeat_gate(project, Gpu(rounds_otherwise=True))
    assert (result.findings, result.figures["race_check"]) == ([], "complete")
    assert "late warps, groups, lanes, stores" in result.detail
    assert repeat_gate(project, Gpu(Late.WARPS, 12, rounds_otherwise=True)).findings[0].reason == "order-dependent"


@pytest.mark.parametrize(
    ("sizes", "late"), [("1, 1", set()), ("4, 1", {Late.GROUPS, Late.STORES}), ("1, 32", {Late.LANES})]
)
def test_only_schedules_that_could_matter_are_run(project, sizes, late):
    repeat_gate(project, gpu := Gpu(), sizes)
    assert {schedule.late for schedule in gpu.schedules} == late | {Late.NOTHING}


def test_a_second_build_that_fails_leaves_the_gate_unproven(project):
    result = repeat_gate(project, Gpu(Late.WARPS, 12, builds=False))
    assert (result.outcome, result.findings, result.figures["race_check"]) == ("unproven", [], "not run")
    assert "sum in one schedule only, since its PTX cannot be rewritten" in result.detail


def test_a_kernel_with_no_ptx_passes_and_says_so(project):
    result = repeat_gate(project, Gpu(Late.WARPS, 12, has_ptx=False))
    assert (result.outcome, result.findings, result.figures["race_check"]) == ("pass", [], "not run")
    assert "sum in one schedule only, since it comes with no PTX" in result.detail
    assert "order-dependent" in result.undecided


def test_host_codes_launch_is_swapped_only_while_the_driver_reads_it():
    from kernelgate.runners._drivers.cuda import cupti

    callbacks, listener = object.__new__(cupti.Callbacks), Mock(in_place_of={1: 2}.get)
    callbacks._runtime_call = cupti._RuntimeCall()
    seen = []
    for parameters in (cupti._DriverLaunch(handle=1), cupti._DriverLaunch(handle=3)):
        for site in (0, 1):
            data = Mock(site=site, symbol=b"sum", parameters=ctypes.addressof(parameters), status=[0])
            callbacks._on_driver_launch(listener, "cuLaunchKernel", data)
            seen.append(parameters.handle)
    assert seen == [2, 1, 3, 3]
    assert [each.args[0].handle for each in listener.launched.call_args_list] == [1, 3]


def test_a_graph_is_known_from_its_instantiation_until_it_is_changed_in_place():
    from kernelgate.runners._drivers.cuda import cupti

    callbacks, listener, executable = object.__new__(cupti.Callbacks), Mock(), ctypes.c_uint64(7)
    calls = {"cuGraphInstantiateWithFlags": ctypes.addressof(executable), "cuGraphExecUpdate": 7}
    for name, first in (calls | {"cuGraphExecKernelNodeSetParams": 7}).items():
        parameters = cupti._Handles(first, 9)
        callbacks._tell(listener, 1, name, Mock(site=1, parameters=ctypes.addressof(parameters), status=[0]))
    assert [each.args for each in listener.changed_graph.call_args_list] == [(7, 9), (7, 9), (7, None)]


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("contract", ["contract_cuda.py", "contract_triton.py", "contract_native.py"])
@pytest.mark.parametrize("version", ["right", "wrong"])
def test_on_a_gpu_each_right_kernel_passes_and_each_wrong_one_fails(project, contract, version):
    if "cuda" not in contract:
        pytest.importorskip("triton")
    kernels = [kernel for kernel in project.kernels(RACES / contract) if kernel.name.startswith(version)]
    results = {kernel.name: project.check(kernel, 2, "cuda") for kernel in kernels}
    outcomes = {name: result["outcome"] for name, result in results.items()}
    assert outcomes == dict.fromkeys(results, "pass" if version == "right" else "fail")
    if version == "right":
        assert {result["figures"]["race_check"] for result in results.values()} == {"complete"}
    else:
        assert any(re.search(r" at \w+\.(cu|py):\d+", lines(result)) for result in results.values())


@pytest.mark.usefixtures("hopper")
def test_on_a_gpu_a_kernel_that_cannot_be_told_from_its_namesake_is_unproven(project):
    (kernel,) = (each for each in project.kernels(RACES / "contract_cuda.py") if each.name == "unproven_namesake")
    result = project.check(kernel, 2, "cuda")
    assert (result["outcome"], result["figures"]["race_check"]) == ("unproven", "not run")
