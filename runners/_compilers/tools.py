"""Find and run the compilers and verifiers that are programs of their own."""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelgate.runners._errors import UnavailableError

#: How much of a compiler's log goes into a message.
LOG_CHARACTERS = 6000
# These edit a command line behind our back.
_IGNORED = ("CCC_OVERRIDE_OPTIONS",)
# The variable that names a vendor's toolkit, its usual place, and its programs' folder.
_CUDA = ("CUDA_HOME", "/usr/local/cuda", "bin")
_ROCM = ("ROCM_PATH", "/opt/rocm", "llvm/bin")
_TOOLKITS = {"nvcc": _CUDA, "ptxas": _CUDA, "amdclang++": _ROCM}
_INSTALL_HINTS = {
    "ptxas": "it comes with the CUDA toolkit, and with PyPI's nvidia-cuda-nvcc",
    "ocloc": "it comes with Intel's compute runtime, as intel-ocloc or Debian's intel-opencl-icd",
    "spirv-val": "it comes with spirv-tools",
    "spirv-as": "it comes with spirv-tools",
    "mlir-opt": "it comes with LLVM, as Debian's mlir-19-tools",
    "clang++": "install ROCm, or clang and lld",
}


class ToolRun(NamedTuple):
    """A program's exit status, and its stdout and stderr together."""

    status: int
    output: str


def find_tool(name: str) -> str:
    """Return a program's full path, or raise an `UnavailableError` that says where to get it.

    Look on the PATH, then in its vendor's toolkit, and then for its newest numbered release, such as `clang++-19`.
    """
    toolkit_path = os.pathsep.join(_toolkit_folders(name))
    found = shutil.which(name) or shutil.which(name, path=toolkit_path) or _newest_release(name)
    if found is None:
        hint = f"; {_INSTALL_HINTS[name]}" if name in _INSTALL_HINTS else ""
        raise UnavailableError(f"{Path(name).name} is not {'a program' if '/' in name else 'on the PATH'}{hint}")
    return os.path.abspath(found)


def run_tool(command: Sequence[str | Path], folder: Path | None = None, *, in_full: bool = False) -> ToolRun:
    """Run a program in `folder`. That folder is removed from its output, which is cut short unless `in_full`."""
    try:
        process = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={name: value for name, value in os.environ.items() if name not in _IGNORED} | {"LC_ALL": "C"},
            check=False,
        )
    except OSError as error:
        raise UnavailableError(f"{Path(command[0]).name} does not start: {error.strerror}") from None
    output = process.stdout.decode(errors="replace").replace("\0", "")
    if folder is not None:
        output = output.replace(f"{folder}/", "")
    return ToolRun(process.returncode, output.strip()[: None if in_full else LOG_CHARACTERS])


def _toolkit_folders(name: str) -> list[str]:
    if name not in _TOOLKITS:
        return []
    variable, usual, programs = _TOOLKITS[name]
    wheels = [str(path) for root in sys.path for path in Path(root, "nvidia").glob("cu*/bin")]
    return [f"{os.environ.get(variable) or usual}/{programs}", *wheels]


def _newest_release(name: str) -> str | None:
    """Return the program `name-N` on the PATH that has the highest N."""
    if "/" in name:
        return None
    releases: dict[int, str] = {}
    for folder in filter(os.path.isdir, os.get_exec_path()):
        for path in Path(folder).glob(f"{glob.escape(name)}-*"):
            number = path.name.removeprefix(f"{name}-")
            if number.isdecimal() and os.access(path, os.X_OK):
                releases.setdefault(int(number), str(path))
    return releases[max(releases)] if releases else None
