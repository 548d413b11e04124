"""Which runner takes which backend and file: the built-in runners, and those that other packages add."""

import functools
import importlib
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from kernelgate.runners._api.runner import ChipTracing, Runner
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._extras import missing_package
from kernelgate.runners._sources.sources import CUDA_SUFFIXES, HOST_SUFFIXES

if TYPE_CHECKING:
    from kernelgate.runners._api.device import Device

_DRIVERS = "kernelgate.runners._drivers"
_SOURCE_CONTROLS = tuple(
    f"kernelgate.controls._gates.{gate}" for gate in ("nonfinite", "repeat", "schedules", "shapes", "sums", "limits")
)
#: What a message says is missing when one of these extras is.
_PACKAGES = {"cuda": "cuda-python", "hip": "hip-python", "metal": "pyobjc-framework-Metal"}
_TORCH_BACKENDS = ("cuda", "xpu", "hip", "metal", "cpu")

CUDA = Runner(
    "cuda-python",
    drivers={"cuda": f"{_DRIVERS}.cuda.device"},
    suffixes=dict.fromkeys((*CUDA_SUFFIXES, ".ptx", ".cubin", ".fatbin"), ("cuda",)),
    controls=_SOURCE_CONTROLS,
    sanitized=("cuda",),
    extras={"cuda": "cuda"},
)
HIP = Runner(
    "hip-python",
    drivers={"hip": f"{_DRIVERS}.hip.device"},
    suffixes=dict.fromkeys((".hip", ".hsaco", ".co", ".hipfb"), ("hip",)),
    controls=_SOURCE_CONTROLS,
    extras={"hip": "hip"},
)
METAL = Runner(
    "pyobjc",
    drivers={"metal": f"{_DRIVERS}.metal.device"},
    suffixes={".metal": ("metal",)},
    controls=_SOURCE_CONTROLS,
    extras={"metal": "metal"},
)
OPENCL = Runner(
    "pyopencl",
    drivers={"opencl": f"{_DRIVERS}.opencl.device", "xpu": f"{_DRIVERS}.opencl.xpu"},
    suffixes={".cl": ("opencl", "xpu"), ".spv": ("opencl", "xpu"), ".zebin": ("xpu",)},
    controls=_SOURCE_CONTROLS,
    sanitized=("opencl",),
    extras={"opencl": "pocl", "xpu": "opencl"},
)
TORCH = Runner(
    "torch",
    drivers=dict.fromkeys(_TORCH_BACKENDS, f"{_DRIVERS}.torch.device"),
    controls=("kernelgate.controls._torch.gates",),
    keyword="framework",
    arguments=(),
    harness="kernelgate._launch.torch_harness:TorchHarness",
    chip_tracing=ChipTracing.NONE,
    extras=dict.fromkeys(_TORCH_BACKENDS, "torch"),
)
LIBRARY = Runner(
    "library",
    drivers={"cuda": f"{_DRIVERS}.cuda.library", "hip": f"{_DRIVERS}.hip.library", "cpu": f"{_DRIVERS}.cpu"},
    controls=("kernelgate.controls._library.gates",),
    keyword="library",
    arguments=("lib", "stream"),
    harness="kernelgate._launch.library_harness:LibraryHarness",
    chip_tracing=ChipTracing.ON_DEVICE,
    chip_harness="kernelgate._launch.library_chip_harness:LibraryChipHarness",
    sanitized=("cuda",),
    extras={"cuda": "cuda", "hip": "hip"},
)
#: The library runner, for sources whose launcher names `lib`. It shares that one's name, devices and controls.
HOST_CODE = replace(
    LIBRARY,
    suffixes={**dict.fromkeys(CUDA_SUFFIXES, ("cuda",)), **dict.fromkeys(HOST_SUFFIXES, ("cpu",))},
    text_suffixes=HOST_SUFFIXES,
    keyword="source",
    harness="kernelgate._launch.host_code_harness:HostCodeHarness",
    chip_tracing=ChipTracing.OFFLINE,
    chip_harness="kernelgate._launch.host_code_chip_harness:HostCodeChipHarness",
)
#: The same on hip, whose host code has no stand-in runtime to be traced with.
HIP_HOST_CODE = replace(
    HOST_CODE,
    suffixes={".hip": ("hip",)},
    chip_tracing=ChipTracing.ON_DEVICE,
    chip_harness="kernelgate._launch.library_chip_harness:RebuildingChipHarness",
)
#: Runs the ranks of `kg.collective`.
DISTRIBUTED = Runner(
    "torch.distributed",
    drivers=dict.fromkeys(("cuda", "cpu"), f"{_DRIVERS}.torch.distributed"),
    controls=("kernelgate.controls._ranks.collectives",),
    keyword=None,
    arguments=(),
    harness=TORCH.harness,
    chip_tracing=ChipTracing.NONE,
    extras=TORCH.extras,
)
#: Takes the code that no driver of ours launches, so that gate 5 can still check it for its chips.
OFFLINE = Runner("offline", drivers={})
_BUILT_IN = (CUDA, OPENCL, HIP, METAL, TORCH, LIBRARY, DISTRIBUTED, OFFLINE)

# Each is named for the backend that it serves, so that `verify` knows the backends without importing anything.
_ENTRY_POINTS = sorted(metadata.entry_points(group="kernelgate.runners"), key=lambda entry: (entry.name, entry.value))
BACKENDS = tuple(
    dict.fromkeys(("cuda", "opencl", "xpu", "hip", "metal", "cpu", *(entry.name for entry in _ENTRY_POINTS)))
)


class Installed(NamedTuple):
    """The runners by name, and a message for each entry point that could not be used."""

    runners: dict[str, Runner]
    problems: list[str]


@functools.cache
def installed() -> Installed:
    """Load the runners of other packages. A broken one costs only its own kernels, which cannot be declared."""
    found = Installed({runner.name: runner for runner in _BUILT_IN}, [])
    for entry in _ENTRY_POINTS:
        try:
            runner = entry.load()
            _check_addition(entry.name, runner, found.runners)
        except Exception as error:
            found.problems.append(f"the runner {entry.value} is not loaded: {type(error).__name__}: {error}")
        else:
            found.runners[runner.name] = runner
    return found


def _check_addition(backend: str, runner: object, others: dict[str, Runner]) -> None:
    if not isinstance(runner, Runner):
        raise TypeError(f"it is a {type(runner).__name__}, and not a kernelgate.runners.api.Runner")
    if others.get(runner.name, runner) is not runner:
        raise ValueError(f"another runner is called {runner.name}")
    if backend not in runner.drivers:
        raise ValueError(f"its entry point is named {backend}, and it has no driver for that backend")
    for suffix, backends in runner.suffixes.items():
        for each in backends:
            if each not in BACKENDS or each not in runner.drivers:
                raise ValueError(f"it runs {suffix} files on {each}, which needs a driver and an entry point")
            for other in others.values():
                if other is not runner and each in other.suffixes.get(suffix, ()):
                    raise ValueError(f"{other.name} runs {suffix} files on {each} already")


def runner_named(name: str) -> Runner:
    return installed().runners[name]


def is_built_in(name: str) -> bool:
    return any(runner.name == name for runner in _BUILT_IN)


def source_runners() -> dict[str, dict[str, Runner]]:
    """Return, for each suffix of a source, the runner on each of its backends."""
    found: dict[str, dict[str, Runner]] = {}
    for runner in installed().runners.values():
        for suffix, backends in runner.suffixes.items():
            found.setdefault(suffix, {}).update(dict.fromkeys(backends, runner))
    return found


def device_names(runner: str, backend: str) -> list[str]:
    """List the devices that a runner finds, best first. Raises `UnavailableError` if there are none."""
    names: list[str] = _driver(runner, backend).device_names(backend)
    if not names:
        raise UnavailableError("no device was found")
    return names


def alike_devices(runner: str, backend: str, choices: Sequence[str] = ()) -> list[int]:
    """Return the index of the chosen device, and then those of the other devices of the same name.

    A choice is an index or a part of a name, for all backends or, as `opencl=1`, for one. The default is the first.
    """
    names = device_names(runner, backend)
    choice = _choice_for(backend, choices)
    if choice.isdecimal():
        matches = [index for index in range(len(names)) if index == int(choice)]
    else:
        matches = [index for index, name in enumerate(names) if choice.lower() in name.lower()]
    if not matches:
        listing = "; ".join(f"{index}: {name}" for index, name in enumerate(names))
        raise UnavailableError(f"no device matches {choice!r}; there are {listing}")
    return [index for index in matches if names[index] == names[matches[0]]]


def spare_devices(runner: str, backend: str, choices: Sequence[str] = ()) -> list[int]:
    """List the other kinds of device, for a source that the usual one lacks a feature for. A choice allows none."""
    driver = _driver(runner, backend)
    if _choice_for(backend, choices) or not hasattr(driver, "spare_devices"):
        return []
    usual = alike_devices(runner, backend)
    return [index for index in driver.spare_devices() if index not in usual]


def _choice_for(backend: str, choices: Sequence[str]) -> str:
    own = [choice.removeprefix(f"{backend}=") for choice in choices if choice.startswith(f"{backend}=")]
    if own:
        return own[-1]
    shared = [choice for choice in choices if choice.partition("=")[0] not in BACKENDS]
    # A choice that is meant for the GPUs does not take the one CPU away.
    return shared[-1] if shared and backend != "cpu" else ""


def count_gpus(runner: str, backend: str, choices: Sequence[str] = ()) -> int:
    """Count the GPUs among `alike_devices`, without opening one. A driver with both kinds has `is_gpu(index)`."""
    alike, driver = alike_devices(runner, backend, choices), _driver(runner, backend)
    is_gpu = driver.is_gpu(alike[0]) if hasattr(driver, "is_gpu") else backend != "cpu"
    return len(alike) if is_gpu else 0


def open_device(runner: str, backend: str, choices: Sequence[str] = (), *, deep: bool = False) -> "Device":
    """Open the first of `alike_devices`."""
    device: Device = _driver(runner, backend).open_device(backend, alike_devices(runner, backend, choices)[0], deep)
    if not is_built_in(runner) and getattr(getattr(device, "info", None), "runner", None) != runner:
        raise UnavailableError(f"its device needs an `info` that is a DeviceInfo with runner={runner!r}")
    return device


def why_no_driver(runner: Runner, backend: str) -> str | None:
    """Say why nothing can launch a runner's kernels on a backend, on any machine."""
    if backend in runner.drivers:
        return None
    if runner.drivers:
        return f"the {runner.name} runner has no driver for it"
    return "kernelgate reads this kind of file for gate 5, and has no runner that launches it"


def _driver(name: str, backend: str) -> ModuleType:
    runner = runner_named(name)
    if why := why_no_driver(runner, backend):
        raise UnavailableError(why)
    try:
        return importlib.import_module(runner.drivers[backend])
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and backend in runner.extras:
            raise missing_package(_PACKAGES.get(runner.extras[backend], name), runner.extras[backend]) from None
        raise UnavailableError(f"{name} does not load: {error}") from None
