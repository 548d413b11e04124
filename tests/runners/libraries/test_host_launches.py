"""What becomes of the launches that a driver reports. A stand-in reports them, so no GPU is needed."""

import contextlib
import shutil
from dataclasses import replace

import pytest

from kernelgate._judge.request import Request, Settings, Targets
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._run.checker import Checker
from kernelgate.runners._api.device import Geometry, Limits, Resources, Traced
from kernelgate.runners._api.host_code import HostActivity, HostLaunch
from kernelgate.runners._chips.table import built_in
from kernelgate.runners._drivers.cpu import CpuDevice
from kernelgate.runners._errors import KernelFaultError

from support.libraries import build, declaration, row_sum_source
from support.projects import Project

KERNELS = "__global__ void sum() {}\n__global__ void spare() {}\n"
CHIPS = ("sm_80", "sm_86", "sm_90")


class ScriptedGpu(CpuDevice):
    """An sm_90 whose every watch sees the same activity. The values come from host code on the CPU."""

    has_launches = True

    def __init__(self, activity):
        super().__init__()
        self.info = replace(self.info, backend="cuda", chip="sm_90", multiprocessors=132)
        self.limits = Limits(1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), 227 << 10)
        self._activity = activity

    @contextlib.contextmanager
    def watching(self, on_refusal, swaps=None):
        yield self._activity


def launch(symbol="_Z3sumv", threads=32, shared_bytes=0, **more):
    return HostLaunch(Traced(symbol, Geometry((1, 1, 1), (threads, 1, 1), shared_bytes), Resources(1024, 0, 0)), **more)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("libraries"))
    build(project, "libampere.so", KERNELS + row_sum_source(), "-arch=sm_80", suffix=".cu")
    build(project, "libhopper.so", KERNELS + row_sum_source(), "-arch=sm_90", suffix=".cu")
    build(project, "libbroken.so", "void gone();\nvoid row_sum() { gone(); }")
    return project


@pytest.fixture
def check(libraries, project):
    def run(*launches, gate=5, library="libampere.so", has_device=True, **activity):
        # A copy, since a process remembers of each library whether it has asked about the device.
        if not (project.path / library).exists():
            shutil.copy(libraries.path / library, project.path)
        kernel = project.declare(declaration("k", library, more='backends=["cuda"]'))
        checker = Checker(Settings(7), Heartbeat())
        checker._devices["library", "cuda"] = ScriptedGpu(HostActivity(list(launches), **activity))
        targets = Targets(has_device, tuple(built_in()[name] for name in CHIPS))
        return checker.check(kernel, Request(f"gate{gate}", "cuda", targets=targets))

    return run


def by_chip(reply):
    return [row["outcome"] for row in reply.result.figures["chips"].values()]


def reasons(reply):
    return {finding.reason for finding in reply.result.findings}


def test_a_launch_that_fits_the_device_fails_a_smaller_chip(check):
    reply = check(launch(shared_bytes=120 << 10))
    assert (by_chip(reply), reasons(reply)) == (["pass", "fail", "pass"], {"shared-memory"})


def test_host_code_that_asks_about_the_device_is_not_convicted_for_another_chip(check):
    reply = check(launch(shared_bytes=120 << 10), asked_about_device=True)
    assert (by_chip(reply), reasons(reply), reply.result.outcome) == (["pass", "not run", "pass"], set(), "not run")
    assert "the host code asks about the device, and was traced on sm_90" in reply.result.detail


@pytest.mark.parametrize("asks", [False, True])
def test_a_chip_with_no_code_at_all_fails(check, asks):
    reply = check(launch(), library="libhopper.so", asked_about_device=asks)
    assert (by_chip(reply), reasons(reply)) == (["fail", "fail", "pass"], {"no-code"})


def test_what_nothing_launches_is_listed(check):
    reply = check(launch())
    assert (by_chip(reply), reply.result.figures["unlaunched"]) == (["pass"] * 3, {"libampere.so": ["spare"]})


def test_a_kernel_from_elsewhere_is_never_passed_unseen(check):
    assert by_chip(check(launch("compiled_later"))) == ["not run"] * 3
    reply = check(launch(), launch("gemm", is_vendors=True))
    assert (by_chip(reply), "a vendor's library" in reply.result.detail) == (["pass"] * 3, True)
    assert reasons(check()) == {"no-launch"}
    assert check(replayed_graph=True).needs_new_process


@pytest.mark.parametrize("gate", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(("threads", "reason"), [(2048, "threads"), (32, "bad-launch")])
def test_a_refused_launch_fails_though_the_outputs_are_right(check, gate, threads, reason):
    refused = launch(threads=threads, refusal=KernelFaultError(reason, "refused"))
    reply = check(launch(), refused, gate=gate, left_error=True)
    assert (reasons(reply), reply.must_restart) == ({reason}, True)


def test_a_cooperative_grid_for_the_card_at_hand_proves_nothing_of_another(check):
    def cooperative(groups):
        geometry = Geometry((groups, 1, 1), (1024, 1, 1), 0, is_cooperative=True)
        return by_chip(check(HostLaunch(Traced("_Z3sumv", geometry, Resources(1024, 0, 0)))))

    assert [cooperative(groups) for groups in (6, 112, 264)] == [
        ["pass"] * 3,
        ["pass", "not run", "pass"],
        ["not run"] * 3,
    ]


def test_a_tensor_map_fails_older_chips_and_a_refused_one_any_gate(check):
    reply = check(launch(), made_tensor_map=True)
    assert (by_chip(reply), reasons(reply)) == (["fail", "fail", "pass"], {"tensor-map"})
    assert reasons(check(launch(), gate=3, refused_tensor_map=KernelFaultError("tensor-map", "no"))) == {"tensor-map"}


def test_a_library_that_does_not_load_fails_for_that_alone(check):
    assert reasons(check(library="libbroken.so")) == {"compile-error"}


def test_chips_need_a_device(check):
    result = check(has_device=False).result
    assert (result.outcome, "only on a device" in result.detail) == ("not run", True)
