"""Ask the dynamic loader which libraries a library needs, and tell the project's from the platform's."""

import functools
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._sources.files import file_stamp, in_real_folder

_LDD_SECONDS = 60
_RESOLVED = re.compile(r"^\s*(\S.*?)(?: => (.*?))?(?: \(0x[0-9a-f]+\))?$", re.MULTILINE)
# The GPU vendor's libraries that launch kernels of their own.
_ROCM_KERNELS = r"(roc|hip)(blas|fft|rand|solver|sparse)|MIOpen|rccl"
_VENDOR_KERNELS = rf"cublas|cudnn|cufft|curand|cusolver|cusparse|cutensor|npp|nccl|{_ROCM_KERNELS}"
_RUNTIMES = (
    r"(ld-linux|linux-vdso|libnvidia-|libnss_|libclang_rt).*"
    r"|lib(c|m|mvec|dl|rt|util|resolv|pthread|atomic|gcc_s|stdc\+\+|c\+\+|c\+\+abi|unwind|gomp|omp|iomp5"
    r"|gfortran|quadmath|cuda|cudart|cudadebugger|cupti|nvrtc.*|nvJitLink|nvToolsExt|amdhip64|hiprtc|amd_comgr)"
)
_VENDOR = re.compile(rf"lib({_VENDOR_KERNELS})\w*\.so.*")
_ROCM = re.compile(rf"lib(amdhip64|hiprtc|{_ROCM_KERNELS})\w*\.so.*")
_PLATFORM = re.compile(rf"({_RUNTIMES})\.so.*|{_VENDOR.pattern}")


@dataclass(frozen=True)
class Dependencies:
    """What loading a library would load with it, in the loader's order."""

    #: By the name that each is asked for. The file may be a link, as libfoo.so.1 is.
    found: dict[str, Path]
    missing: tuple[str, ...]

    @property
    def of_project(self) -> list[Path]:
        return [path.resolve() for path in self.found.values() if not is_platform(path)]

    def without(self, libraries: Iterable[Path]) -> "Dependencies":
        """Leave out some libraries, and all that they need."""
        names: set[str] = set()
        for library in libraries:
            needed = dependencies_of(library)
            names.update((library.name, *needed.found, *needed.missing))
        found = {name: path for name, path in self.found.items() if name not in names}
        return Dependencies(found, tuple(name for name in self.missing if name not in names))


def dependencies_of(library: Path) -> Dependencies:
    """List a library's dependencies, direct or not. None of their code runs."""
    needed = _ask_loader(library, file_stamp(library), os.environ.get("LD_LIBRARY_PATH"))
    # ROCm brings libraries of all kinds with it, which are not the project's.
    rocm = {name: path for name, path in needed.found.items() if _ROCM.fullmatch(name)}
    others = needed.without(rocm.values())
    return Dependencies(others.found | rocm, others.missing)


def project_files(library: Path) -> Iterator[Path]:
    """Yield a library and the project's libraries that it links, and the links that lead to them.

    A build may turn such a link to a new version and leave the old file as it was.
    """
    yield from (library, library.resolve())
    for path in dependencies_of(library).found.values():
        if not is_platform(path):
            yield from (path, path.resolve())


def is_platform(path: Path) -> bool:
    """Tell whether a library is a C, C++ or OpenMP runtime, or the GPU vendor's. Receipts pin all the others."""
    return bool(_PLATFORM.fullmatch(path.name))


def has_vendor_kernels(path: Path) -> bool:
    """Tell whether a library is one like cuBLAS or PyTorch's, which chooses its own kernels for each chip."""
    return bool(_VENDOR.fullmatch(path.name)) or path.name in ("libtorch_cuda.so", "libtorch_hip.so")


@functools.lru_cache(maxsize=64)
def _ask_loader(library: Path, stamp: object, search_path: str | None) -> Dependencies:
    # A preloaded library would be listed by its path, and would hide which name it stands for.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"} | {"LC_ALL": "C"}
    try:
        done = subprocess.run(["ldd", library], capture_output=True, env=environment, timeout=_LDD_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"ldd cannot list what {library.name} needs: {error}") from None
    found, missing = {}, []
    for name, target in _RESOLVED.findall(os.fsdecode(done.stdout)):
        if target == "not found":
            missing.append(name)
        elif os.path.isfile(target or name) and "/" in (target or name):
            found[name] = in_real_folder(Path(target or name))
    return Dependencies(found, tuple(dict.fromkeys(missing)))
