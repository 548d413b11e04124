"""Load the built-in controls by name, since they import this package and it must not import them.

A baseline is a small right kernel. Its `controls` are the faults that are planted in it.
"""

import functools
import importlib
from collections.abc import Iterable
from dataclasses import replace
from importlib import util
from pathlib import Path

from kernelgate._catalog import REGISTRY
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.kernel import Kernel
from kernelgate.references._errors import DeclarationError
from kernelgate.runners._api.runner import Runner
from kernelgate.runners._registry import LIBRARY, installed

_CHIP_MODULES = {backend: f"kernelgate.controls._chips.{backend}" for backend in ("cuda", "hip", "xpu", "metal")}
_HOST_CODE_MODULE = "kernelgate.controls._chips.host_code"
#: What the shipped images are built for. Debian's ocloc does not know bmg-g31, so its rule is shown on code for pvc.
PREBUILT_TARGETS = {"cuda": "sm_90", "hip": "gfx1030", "xpu": "pvc"}


def runner_controls(runner: Runner, backend: str) -> list[Kernel]:
    """Return the baselines that a runner launches on a backend."""
    return [
        baseline
        for baseline in _baselines(runner.controls)
        if backend in baseline.builds and baseline.builds[backend].runner.name == runner.name
    ]


def build_library_controls(backend: str) -> None:
    """Build the library runner's controls for this host, if need be. Raises `UnavailableError` if nothing here can."""
    for baseline in runner_controls(LIBRARY, backend):
        if build := baseline.builds[backend].for_this_host:
            build()


def builtin_controls() -> list[Kernel]:
    """Return the baselines of all runners."""
    return _baselines(_runner_modules())


def chip_controls(backend: str) -> list[Kernel]:
    """Return the baselines for the rules of a backend's chips. Each names the one chip that it is checked against."""
    return _baselines([_CHIP_MODULES[backend]]) if backend in _CHIP_MODULES else []


def host_code_controls() -> list[Kernel]:
    """Return the baselines for the stand-in runtime, through which gate 5 sees a source's launches with no GPU."""
    return _baselines([_HOST_CODE_MODULE])


def controls_in(file: Path) -> list[Kernel]:
    """Return the baselines that a file declares, if it is a module of built-in controls."""
    modules = (*_runner_modules(), *_CHIP_MODULES.values(), _HOST_CODE_MODULE)
    return _baselines(name for name in modules if name.rpartition(".")[2] == file.stem and _file_of(name) == file)


def prebuilt_path(baseline: Kernel, fault: InjectedFault | None) -> Path:
    """Locate the image that we ship for a chip's control, for where no compiler builds it."""
    name = fault.name if fault and fault.options else baseline.name
    return baseline.file.parent / "images" / f"{name}.bin"


def with_prebuilt_image(kernel: Kernel, fault: InjectedFault | None) -> Kernel:
    """Return a chip's control with the image that we ship in place of its source."""
    paths = (prebuilt_path(kernel, fault),)
    return replace(kernel, builds={backend: replace(build, paths=paths) for backend, build in kernel.builds.items()})


def _runner_modules() -> list[str]:
    return list(dict.fromkeys(name for runner in installed().runners.values() for name in runner.controls))


@functools.cache
def _file_of(module: str) -> Path | None:
    spec = util.find_spec(module)
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _baselines(modules: Iterable[str]) -> list[Kernel]:
    return [kernel for name in modules for kernel in _declared_in(name)]


def _declared_in(module: str) -> Iterable[Kernel]:
    try:
        declared: dict[str, Kernel] = getattr(importlib.import_module(module), REGISTRY, {})
    # The module may be another package's.
    except Exception as error:
        raise DeclarationError(f"the controls in {module} do not load: {type(error).__name__}: {error}") from error
    return declared.values()
