"""`kernelgate doctor`: list the devices and compilers. It exits 0 when a device opens, or the self-test passes."""

import argparse
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import kernelgate
from kernelgate._cli import self_test
from kernelgate._project.settings import InputError
from kernelgate._run.sanitizers import sanitizer_for, why_missing
from kernelgate.runners._api.runner import Runner
from kernelgate.runners._compilers import cuda, hip_clang, ocloc, ptxas, toolchain
from kernelgate.runners._compilers.cache import default_folder
from kernelgate.runners._compilers.verifiers import Verifier
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._registry import BACKENDS, device_names, installed, is_built_in, open_device

_PACKAGES = ("pytest", "numpy", "ml_dtypes")
_RECEIPT = Path("kernelgate-self-test.json")
_PURPOSES = {
    "source": "sources",
    "framework": "PyTorch code",
    "library": "libraries and host code",
    None: "collectives",
}
TAKES_PYTEST_ARGUMENTS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="also run kernelgate's own kernels and controls on each device; other arguments then go to pytest",
    )
    parser.add_argument("--receipt", type=Path, metavar="PATH", help=f"the self-test's receipt (default: {_RECEIPT})")


def run(arguments: argparse.Namespace) -> int:
    extra = arguments.for_pytest or (["--receipt"] if arguments.receipt else [])
    if extra and not arguments.self_test:
        raise InputError(f"doctor takes {extra[0]} only with --self-test")
    is_usable = _list_all()
    if arguments.self_test:
        return self_test.run(arguments.receipt or _RECEIPT, arguments.for_pytest)
    return 0 if is_usable else 1


def _list_all() -> bool:
    """Print what is here and what is missing, and tell whether any device opens."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    print(f"kernelgate {kernelgate.__version__} on Python {platform.python_version()}, {versions}")
    print(f"compile cache: {default_folder()}")
    for problem in installed().problems:
        print(problem)
    missing: dict[tuple[str, str], list[str]] = {}
    is_usable = False
    print("\ndevices:", flush=True)
    for runner in installed().runners.values():
        for backend in (each for each in BACKENDS if each in runner.drivers):
            try:
                names = device_names(runner.name, backend)
            except UnavailableError as error:
                missing.setdefault((_purpose(runner), str(error)), []).append(backend)
                continue
            for index, name in enumerate(names):
                opens, description = _described(runner.name, backend, index)
                is_usable |= opens
                print(f"  {backend}={index}, for {_purpose(runner)}: {name}; {description}", flush=True)
    if not is_usable:
        print("  none that opens")
    print("\nno device:")
    for (purpose, why), backends in missing.items():
        print(f"  {', '.join(backends)}, for {purpose}: {why}")
    print("\ncompilers and tools:", flush=True)
    for line in _tools():
        print(f"  {line}", flush=True)
    for sanitizer in filter(None, map(sanitizer_for, BACKENDS)):
        purpose = "races on OpenCL's local memory" if sanitizer is sanitizer_for("opencl") else "--kg-deep on CUDA"
        lack = why_missing(sanitizer)
        print(f"  {purpose}: {f'missing: {lack}' if lack else sanitizer.name}")
    return is_usable


def _purpose(runner: Runner) -> str:
    """Say what a runner is for, in a user's words."""
    return _PURPOSES[runner.keyword] if is_built_in(runner.name) else f"the runner {runner.name}"


def _tools() -> Iterator[str]:
    """Yield a line for each offline compiler and verifier: its version, or why it is missing."""
    versions = {
        ".cu": cuda.nvrtc_version,
        ".cu with host code": lambda: toolchain.nvcc().version,
        ".c and .cpp": lambda: toolchain.host_compiler(is_c=False).version,
        ".ptx": ptxas.version,
        ".hip": hip_clang.version,
        ".cl and .spv, for Intel chips": ocloc.version,
        "kg.valid of SPIR-V": Verifier("spirv-val").version,
        "kg.valid of MLIR": Verifier("mlir-opt").version,
    }
    for purpose, version in versions.items():
        try:
            yield f"{purpose}: {version()}"
        except UnavailableError as error:
            yield f"{purpose}: missing: {error}"


def _described(runner: str, backend: str, index: int) -> tuple[bool, str]:
    """Try to open a device, and return whether it opens, with its driver or else why not."""
    try:
        info = open_device(runner, backend, [str(index)]).info
    # The driver may be another package's, and raise anything.
    except Exception as error:
        return False, f"unusable: {error}"
    return True, f"driver: {info.driver}; compiler: {info.compiler}"
