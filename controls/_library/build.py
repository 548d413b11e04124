"""The controls' libraries: those that we ship for x86-64 Linux with CUDA 13, and their builds for any other host.

After a change to subjects.cu, run this module on such a host, with g++ 12 and nvcc 13, to build the shipped ones again.
"""

import functools
import platform
import tempfile
from pathlib import Path

from kernelgate.runners._compilers import cuda, toolchain
from kernelgate.runners._compilers.cache import Compiled, cached_by, default_folder, library_file
from kernelgate.runners._compilers.tools import run_tool
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._libraries.exports import why_not_for_this_machine
from kernelgate.runners._sources.files import file_sha256

SOURCE = Path(__file__).resolve().with_name("subjects.cu")
_SHIPPED_FOR = "NVRTC 13."
_HOST_OPTIONS = ("-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-math-errno", "-fno-threadsafe-statics")
_OPTIONS = {
    "cpu": ("-x", "c++", *_HOST_OPTIONS, "-static-libgcc", "-s", "-Wl,--as-needed"),
    # PTX serves every GPU that CUDA 13 does. The machine code is for the control of a target chip.
    "cuda": (
        *("--no-device-link", "-gencode=arch=compute_75,code=[compute_75,sm_90]"),
        *(f"-Xcompiler={','.join(_HOST_OPTIONS)}", "-Xlinker=-s,--as-needed"),
    ),
}


def library_for(backend: str) -> Path:
    """Locate the library that we ship for a backend."""
    return SOURCE.with_name(f"subjects_{backend}.so")


@functools.cache
def library_here(backend: str) -> Path:
    """Return a backend's library for this host: the shipped one, or else a build of it. Raises `UnavailableError`."""
    shipped, cache = library_for(backend), default_folder()
    if not why_not_for_this_machine(shipped) and (backend == "cpu" or cuda.nvrtc_version().startswith(_SHIPPED_FOR)):
        return shipped
    try:
        compiler = _compiler(backend)
    except UnavailableError as error:
        raise UnavailableError(f"its controls must be compiled for this host, and {error}") from None
    key = ("controls", compiler, platform.machine(), _OPTIONS[backend], file_sha256(SOURCE))
    # Under the shipped one's name, a receipt would take it for that file with other contents.
    return library_file(cached_by(cache, key, functools.partial(_build, backend))[0], f"local_{shipped.name}", cache)


def _compiler(backend: str) -> toolchain.Compiler:
    return toolchain.nvcc() if backend == "cuda" else toolchain.host_compiler(is_c=False)


def _build(backend: str, *more: str) -> Compiled:
    compiler = _compiler(backend)
    # pip's nvcc does not look in its own `lib`.
    libraries = toolchain.toolkit_folders(compiler, "lib") if backend == "cuda" else []
    options = [*_OPTIONS[backend], *more, *(f"-L{each}" for each in libraries), "-O2", "-shared"]
    with tempfile.TemporaryDirectory(prefix="kernelgate-") as folder:
        output = [f'-DSOURCE_SHA256="{file_sha256(SOURCE)}"', "-o", f"{folder}/out"]
        status, log = run_tool([compiler.program, *options, *output, SOURCE.name], SOURCE.parent)
        if status:
            raise UnavailableError(f"{compiler.version} does not build its controls: {log}")
        return Path(folder, "out").read_bytes(), None


def main() -> None:
    library_for("cpu").write_bytes(_build("cpu")[0])
    # The static runtime would take most of the wheel.
    library_for("cuda").write_bytes(_build("cuda", "--cudart=shared")[0])


if __name__ == "__main__":
    main()
