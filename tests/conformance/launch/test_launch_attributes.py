"""What the harness and gate 5 make of launch attributes and tensor maps, with no GPU."""

from dataclasses import replace
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

import kernelgate as kg
from kernelgate._judge.request import Request, Targets
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.image_harness import ImageHarness
from kernelgate._launch.launches import Conditions
from kernelgate.runners._api.device import (
    DeviceArray,
    DeviceInfo,
    Function,
    ImageDevice,
    Limits,
    Resources,
    Room,
)
from kernelgate.runners._api.scheduler import Original, SecondBuild
from kernelgate.runners._api.tensor_maps import TensorMap
from kernelgate.runners._chips.table import built_in
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._memory.guarded import HUGE
from kernelgate.runners._memory.host import HostBlock
from kernelgate.runners._ptx.schedules import Late, Schedule

from support.chip_sources import ATTRIBUTE_LAUNCHES, DEPENDENT, declare_hopper
from support.projects import checker
from support.sources import SUM, row_sum

SMALL = """
extern "C" __global__ void k() {}
struct alignas(64) Map { char opaque[128]; };
extern "C" __global__ void mapped(const __grid_constant__ Map map) {}
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void __launch_bounds__(32, 1, 4) bounded() {}
extern "C" __global__ void __cluster_dims__(16, 1, 1) sixteen() {}
#endif
"""


def gate5(kernel, *chips):
    rows = tuple(built_in()[chip] if isinstance(chip, str) else chip for chip in chips)
    result = checker().check(kernel, Request("gate5", "cuda", targets=Targets(has_device=False, chips=rows))).result
    words = " ".join([result.detail, *(text for each in result.findings for text in (each.summary, *each.lines))])
    outcomes = [row["outcome"] for row in result.figures["chips"].values()]
    return " ".join(outcomes), {finding.reason for finding in result.findings}, words


def small(project, launch):
    return declare_hopper(project, launch, SMALL)


@pytest.mark.parametrize("name", ATTRIBUTE_LAUNCHES)
def test_the_launchers_of_the_gpu_tests_fit_their_chip(project, name):
    assert gate5(declare_hopper(project, ATTRIBUTE_LAUNCHES[name]), "sm_90")[:2] == ("pass", set())


@pytest.mark.parametrize(
    ("launch", "outcomes", "reason", "words"),
    [
        ("image.k[3, 32](cluster=1, cooperative=False, dependent=False)", "pass pass pass", None, ""),
        ("image.k[(4, 2), 32](cluster=(4, 2))", "fail pass pass", "cluster", "sm_80 takes 1"),
        ("image.k[16, 32](cluster=16)", "fail pass fail", "cluster", "sm_120 takes 8"),
        ("image.k[rows, 32](cluster=2)", "fail fail fail", "cluster", "no multiple"),
        ("image.k[1, 32](dependent=True)", "pass pass pass", None, ""),
        ("image.k[device.multiprocessors, 1024](cooperative=True)", "pass pass pass", None, "down to 78"),
        ("image.k[156, 1024](cooperative=True)", "fail pass fail", "cooperative", "smallest sm_80 card"),
        ("image.k[2 * device.multiprocessors, 1024](cooperative=True)", "pass pass fail", "cooperative", "on 170"),
        ("image.k[1, 2048](cooperative=True)", "fail fail fail", "threads", ""),
        ("image.k[8, 32](cooperative=True, cluster=4)", "fail not run not run", "cluster", "only a device"),
        ("image.mapped[1, 1](kg.tensor_map(x, (1, 4)))", "fail pass pass", "tensor-map", "sm_80 does not support"),
        ("image.mapped[1, 1](encoded(x.ptr, rows, n))", "fail pass pass", "tensor-map", "sm_80 does not support"),
        ("image.mapped[1, 1](encoded(x.ptr + 8, rows, n))", "fail fail fail", "tensor-map", "8 bytes past"),
        ("image.k[1, 1](clusters=2)", "fail fail fail", "bad-launch", "only cluster=, cooperative= and dependent="),
        ("image.k[1, 1](cluster=0)", "fail fail fail", "bad-launch", "a positive integer"),
        ("image.k[1, 1](dependent='no')", "fail fail fail", "bad-launch", "True or False"),
    ],
)
def test_gate_5_holds_attributes_to_each_chip(project, launch, outcomes, reason, words):
    found = gate5(small(project, launch), "sm_80", "sm_90", "sm_120")
    assert (found[:2], words in found[2]) == ((outcomes, {reason} - {None}), True), found


@pytest.mark.parametrize(
    ("launch", "outcome"),
    [
        ("image.bounded[20, 32](cluster=4)", "pass"),
        ("image.bounded[20, 32](cluster=5)", "fail"),
        ("image.sixteen[16, 32](cluster=16)", "pass"),
        ("image.sixteen[16, 32]()", "fail"),
    ],
)
def test_a_kernels_source_bounds_its_clusters(project, launch, outcome):
    assert gate5(small(project, launch), "sm_90")[0] == outcome


def test_a_project_may_serve_only_large_cards(project):
    kernel, hopper = small(project, "image.k[264, 1024](cooperative=True)"), built_in()["sm_90"]
    assert gate5(kernel, hopper, replace(hopper, name="sxm", fewest_cores=132))[0] == "fail pass"


def test_cuda_pythons_function_is_answered_under_its_imported_name_and_then_put_back(project):
    from cuda.bindings import driver

    real = driver.cuTensorMapEncodeTiled
    launch = "image.mapped[1, 1](encode(7, 1, x.ptr, [n], [], [4], [1], 0, 0, 0, oobFill=0)[1])"
    kernel = small(project, f"{launch}\nencode = cu.cuTensorMapEncodeTiled")
    assert gate5(kernel, "sm_90")[0] == "pass"
    assert kernel.launcher.__globals__["encode"] is driver.cuTensorMapEncodeTiled is real


@pytest.mark.parametrize("gate", [3, 5])
def test_another_backend_refuses_attributes(project, gate):
    project.write("sum.cl", SUM)
    result = project.check(project.declare(row_sum("k", "image.sum[rows, 1](x, y, n, cooperative=True)")), gate)
    assert (result["reasons"], "only cuda has" in result["detail"]) == (["bad-launch"], True)


def operand(shape, dtype, strides):
    return DeviceArray(None, 0, shape=shape, dtype=np.dtype(dtype), strides=strides)


def test_a_tensor_map_has_the_drivers_order_and_numbers():
    from cuda.bindings import driver

    x = operand((3, 5, 72), ml_dtypes.bfloat16, (512, 80, 1))
    kind = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
    swizzle = driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B
    wanted = TensorMap(kind, x.ptr, (72, 5, 3), (160, 1024), (64, 8, 1), (1, 1, 1), swizzle=swizzle)
    assert kg.tensor_map(x, (1, 8, 64), swizzle=128) == wanted
    viewed = kg.tensor_map(x.at(32), (2, 16), shape=(4, 48), dtype=ml_dtypes.float8_e4m3fn)
    assert viewed == TensorMap(0, x.ptr + 32, (48, 4), (48,), (16, 2), (1, 1))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (dict(x=np.zeros(4)), "takes an operand"),
        (dict(box=4), "not a tuple"),
        (dict(box=(4,)), "for another number"),
        (dict(swizzle=16), "0, 32, 64 or 128"),
        (dict(strides=(8, 2)), "innermost stride"),
        (dict(dtype="u1"), "needs shape="),
    ],
)
def test_a_wrong_call_of_the_helper_says_what_to_write(given, words):
    with pytest.raises((TypeError, ValueError, KernelFaultError), match=words):
        kg.tensor_map(**{"x": operand((2, 8), "f4", (8, 1)), "box": (1, 4)} | given)


FLAT = TensorMap(7, 1024, (128, 3, 3), (512, 2048), (8, 1, 1), (1, 1, 1))
PADDED = dict(data_type=14, box=(128, 1, 1))
RANK_5 = dict(sizes=(4,) * 5, strides=(16,) * 4, box=(4,) * 5, steps=(1,) * 5)


# A map that is just within a rule of cuda.h, and the least change that breaks it.
@pytest.mark.parametrize(
    ("inside", "change"),
    [
        (RANK_5, {key: (*value, value[0]) for key, value in RANK_5.items()}),
        (dict(interleave=1), dict(sizes=(128, 3), strides=(512,), box=(8, 1), steps=(1, 1))),
        (dict(address=16), dict(address=8)),
        (dict(interleave=2, swizzle=1, address=32), dict(address=16)),
        (dict(interleave=2, swizzle=1), dict(swizzle=2)),
        (dict(sizes=(1, 2**32, 1)), dict(sizes=(1, 2**32 + 1, 1))),
        (dict(sizes=(1, 1, 1)), dict(sizes=(1, 0, 1))),
        (dict(strides=(0, 2**40 - 16)), dict(strides=(0, 2**40))),
        (dict(strides=(16, 48)), dict(strides=(16, 40))),
        (dict(box=(4, 256, 1)), dict(box=(4, 257, 1))),
        (dict(box=(4, 1, 1)), dict(box=(4, 1, 0))),
        (dict(box=(2, 1, 1), interleave=1), dict(interleave=0)),
        (dict(steps=(1, 8, 1)), dict(steps=(1, 9, 1))),
        *((dict(swizzle=mode, box=(4 << mode, 1, 1)), dict(box=(4 + (4 << mode), 1, 1))) for mode in (1, 2, 3)),
        (dict(swizzle=6), dict(swizzle=7)),
        (dict(fill=1), dict(data_type=3)),
        (dict(data_type=13, box=(32, 1, 1), sizes=(2, 1, 1)), dict(sizes=(3, 1, 1))),
        (PADDED, dict(box=(64, 1, 1))),
        (PADDED, dict(sizes=(64, 3, 3))),
        (PADDED, dict(strides=(528, 2048))),
        (PADDED | dict(data_type=15, swizzle=6), dict(data_type=14)),
        (PADDED | dict(interleave=1), dict(data_type=15)),
    ],
)
def test_a_tensor_maps_rule_breaks_right_past_its_limit(inside, change):
    replace(FLAT, **inside).check()
    with pytest.raises(KernelFaultError, match="a tensor map has"):
        replace(FLAT, **inside | change).check()


class Gpu(ImageDevice):
    """Lists all that reaches its stream. A second build's launch ends in "!"."""

    info = DeviceInfo("cuda", "model", "a model", "", "", 1024, 1 << 16, multiprocessors=4)
    limits = Limits(1024, (1024, 1024, 64), (1 << 20,) * 3, 1 << 16)

    def __init__(self):
        self.stream = []

    def allocate(self, *request):
        return HostBlock(*request)

    def synchronize(self):
        self.stream.append("wait")

    def hold_launches(self):
        self.stream.append("hold")

    def poison_shared(self, word, nbytes):
        self.stream.append("poison")

    def scheduler(self, cache):
        return Mock(
            load=lambda original, number: SecondBuild(original, number, 1, Mock(waits_for_launch=False)),
            start=lambda kernels, schedule, overtaken, extents: self.stream.append(
                "".join(f"overtake:{each.original.name}" for each in overtaken) or "set"
            ),
            finish=lambda kernels: None,
        )

    def load(self, source, cache):
        def function(name, mark=""):
            made = Mock(Function, parameters=None, resources=Resources(1024, 4 * (name == "late"), 0, 32))
            made.name, made.original = name, Original(name, name, hash(name), tuple)
            made.room_for = lambda geometry: Room(8, None, 8, 4)
            made.with_code = lambda handle: function(name, "!")
            made.launch = lambda geometry, arguments: self.stream.append(name + "+" * geometry.is_dependent + mark)
            return made

        return Mock(function=function, listed_name=lambda function: function.name, alignment=128)


def streams(project, launch, *all_conditions):
    """Return the harness, and what reaches the stream in each call."""
    gpu, shape = Gpu(), {"rows": 8, "n": 40}
    harness, found = ImageHarness(declare_hopper(project, launch), {}, gpu, Heartbeat()), []
    for conditions in all_conditions:
        harness.run({"x": np.zeros((8, 40), np.float32)}, shape, conditions)
        found.append(" ".join(gpu.stream).removeprefix("wait ").removesuffix(" wait"))
        gpu.stream.clear()
    return harness, found


def test_nothing_of_ours_comes_before_a_dependent_launch(project):
    others = (Conditions(HUGE), *(Conditions(order=Schedule(late)) for late in (Late.WARPS, Late.GROUPS)))
    assert streams(project, DEPENDENT.format(1, 1), Conditions(), Conditions(), *others)[1] == [
        "early late+",
        "hold poison early late+",
        "early poison late",
        "set early! poison late!",
        "overtake:early hold poison early! late+!",
    ]


def test_scratch_is_allocated_before_the_predecessor_once_its_size_is_known(project):
    launch = "image.early[1, 1](); image.late[1, 1](scratch(4), dependent=True)"
    assert streams(project, launch, *[Conditions()] * 3)[1][-1] == "hold poison early late+"


def test_a_first_launch_does_not_overlap_with_our_own_kernels(project):
    assert streams(project, "image.late[1, 1](dependent=True)", Conditions())[1] == ["poison late"]


def test_a_cooperative_grid_must_fit_the_device(project):
    with pytest.raises(KernelFaultError, match="9 cooperative groups; the device holds 8"):
        streams(project, "image.in_grid[9, 1](cooperative=True)", Conditions())
