"""How the schedules come to know the kernels that PyTorch launches from C++. A stand-in reports the launches."""

import contextlib
from pathlib import Path
from unittest.mock import Mock

import pytest

from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launches import Conditions
from kernelgate._launch.schedules import Scheduling
from kernelgate._launch.torch_harness import TorchHarness
from kernelgate.runners._api.device import Geometry, Resources, Traced
from kernelgate.runners._api.host_code import HostActivity, HostLaunch
from kernelgate.runners._drivers.torch import native_launches
from kernelgate.runners._drivers.torch.device import TorchDevice
from kernelgate.runners._errors import StaleProcessError, UnavailableError
from kernelgate.runners._images.reading import has_cuda_code, ptx_modules
from kernelgate.runners._ptx.schedules import Late, Schedule

from support.libraries import build

EXTENSION, PYTORCH = Path("/extension.so"), Path("/libtorch_python.so")
SHAPE = {"rows": 1, "n": 1}


def launch(name, handle, caller, *, is_vendors=False):
    traced = Traced(name, Geometry((2, 1, 1), (64, 1, 1), 0), Resources(1024, 0, 0))
    return HostLaunch(traced, None, is_vendors, handle, frozenset({caller}))


def load(original, number):
    if original.name == "unknown":
        raise UnavailableError(f"it comes with {len(original.ptx())} PTX")
    return Mock(original=original, handle=10 + original.handle)


@pytest.fixture
def harness(project, monkeypatch):
    monkeypatch.setattr(native_launches, "_holds_kernels", EXTENSION.__eq__)
    kernel = project.declare(f"""
        @kg.kernel(ref.row_max(dtype="f32"), framework="torch", served=[{SHAPE}])
        def row_max(x):
            return x.amax(-1)
        """)
    made = TorchHarness(kernel, {}, TorchDevice("cpu", 0), Heartbeat())
    launches = [launch("own", 1, EXTENSION), launch("aten", 2, EXTENSION, is_vendors=True)]
    made.activity = activity = HostActivity([*launches, launch("generated", 3, PYTORCH), launch("unknown", 4, PYTORCH)])
    made.device.watcher = Mock(
        watching=Mock(return_value=contextlib.nullcontext(activity)), unwatched=contextlib.nullcontext
    )
    scheduler = Mock(load=load)
    scheduler.finish.return_value = None
    made.scheduling = Scheduling(scheduler, Heartbeat())
    return made


def run(harness, order=None):
    harness.run(harness._zeros(SHAPE), SHAPE, Conditions(order=order))


def test_an_extensions_kernels_and_inductors_are_swapped_and_any_but_pytorchs_own_are_a_gap(harness):
    inductors = type("Kernel", (), {"__module__": "torch._inductor.runtime.static_triton_launcher", "function": 3})()
    run(harness)
    assert not harness.device.watcher.watching.called
    harness.scheduling.start_check()
    run(harness)
    run(harness, Schedule(Late.WARPS))
    assert harness.device.watcher.watching.call_args.args[1] == {1: 11, 3: 13}
    assert [each.original.owner for each in harness.scheduling.kernels()] == [None, inductors]
    assert harness.scheduling.gaps == ["unknown in one schedule only, since it comes with 0 PTX"]
    harness.release()
    assert harness.device.watcher.stop_watching.called


def test_a_launcher_that_runs_only_pytorchs_kernels_is_watched_once_at_a_shape(harness):
    harness.activity.launches = harness.activity.launches[1:2]
    harness.scheduling.start_check()
    for _ in range(3):
        run(harness)
    assert (harness.device.watcher.watching.call_count, harness.scheduling.gaps) == (1, [])


def test_a_graphs_kernels_are_swapped_and_a_graph_that_is_unknown_is_a_gap(harness):
    activity = harness.activity
    activity.launches, activity.replayed, activity.has_unknown_graph = [], activity.launches[:1], True
    harness.scheduling.start_check()
    run(harness)
    run(harness, Schedule(Late.WARPS))
    assert harness.device.watcher.watching.call_args.args[1] == {1: 11}
    assert [gap.partition(",")[0] for gap in harness.scheduling.gaps] == ["a CUDA graph in one schedule only"]


def test_a_graph_that_an_earlier_check_may_have_captured_asks_for_a_new_worker(harness, monkeypatch):
    monkeypatch.setattr(type(harness), "_changed_here", set())
    harness.is_in_worker = harness.activity.has_unknown_graph = True
    run(harness)
    harness.release()
    harness.scheduling.start_check()
    with pytest.raises(StaleProcessError):
        run(harness)


def test_a_kernel_that_is_not_launched_again_in_its_schedule_is_a_gap(harness):
    harness.activity.launches = [launch("own", 1, EXTENSION), launch("other", 5, EXTENSION)]
    harness.scheduling.start_check()
    run(harness)
    del harness.activity.launches[0]
    run(harness, Schedule(Late.WARPS))
    assert [gap.partition(",")[0] for gap in harness.scheduling.gaps] == ["own in one schedule only"]


def test_a_kernel_that_is_launched_only_once_is_a_gap_if_nothing_else_ran_in_a_schedule(harness):
    harness.activity.launches = harness.activity.launches[:1]
    harness.scheduling.start_check()
    run(harness)
    assert [gap.partition(",")[0] for gap in harness.scheduling.gaps] == ["own in one schedule only"]


def test_launches_that_cannot_be_watched_are_a_gap(harness):
    harness.device.watcher.watching.side_effect = UnavailableError("a profiler runs")
    harness.scheduling.start_check()
    run(harness)
    assert harness.scheduling.gaps == ["any kernels that C++ launches in one schedule only, since a profiler runs"]


def test_the_kernels_are_listed_from_the_same_watch(harness):
    harness.list_kernels(lambda: run(harness))
    assert harness.facts()["kernels"] == ["aten", "generated", "own", "unknown"]


@pytest.mark.nightly
def test_a_linked_library_still_has_the_ptx_that_it_was_made_from(project):
    library = build(project, "liblinked.so", "__global__ void k() {}", "-arch=sm_90", "-rdc=true", suffix=".cu")
    assert has_cuda_code(library)
    assert any(".entry _Z1kv" in ptx for ptx in ptx_modules(library))
