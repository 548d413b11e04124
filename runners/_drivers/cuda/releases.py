"""Tell a driver that is too old for some code from code that is at fault."""

import contextlib
import functools
import re
from pathlib import Path

from cuda.bindings import driver

from kernelgate.runners._drivers.cuda.memory import call
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._extras import install_command
from kernelgate.runners._images.reading import codes
from kernelgate.runners._images.records import ImageError

Release = tuple[int, int]
# The first driver that can list a module's functions and their parameters.
_OLDEST_DRIVER = (12, 4)
# What is too new for the driver, by status. The runtime and the driver share these numbers.
_TOO_OLD = {35: "runtime", 36: "runtime", 222: "PTX"}
_CUBIN_RELEASE = re.compile(rb"Cuda compilation tools, release (\d+)\.")
_PTX_VERSION = re.compile(rb"^\s*\.version\s+(\d+)\.", re.MULTILINE)
# PTX 8 came with CUDA 12, and PTX 9 with CUDA 13.
_PTX_TO_CUDA = 4


@functools.cache
def of_driver() -> Release:
    """Return the latest release of CUDA that the driver supports. Asked once, so that callbacks need not call it."""
    return divmod(int(call(driver.cuDriverGetVersion)) // 10, 100)


def require_driver(compiler: Release) -> None:
    """Raise `UnavailableError` unless the driver has our calls, and loads what a release of NVRTC compiles."""
    if of_driver() < _OLDEST_DRIVER:
        raise _too_old("kernelgate, which needs CUDA {}.{}".format(*_OLDEST_DRIVER), "")
    if of_driver()[0] < compiler[0]:
        remedy = f", or in an environment without CUDA 13's packages, run: {install_command('cuda12')}"
        raise _too_old("NVRTC {}.{}".format(*compiler), remedy)


def require_driver_for(file: Path | bytes, name: str) -> None:
    """Raise `UnavailableError` if a file's GPU code comes from a later major release than the driver's."""
    with contextlib.suppress(ImageError):
        first = next(codes(file, name), None)
        if first is not None and (major := _major_release(first.read(), is_ptx=first.kind == "ptx")) > of_driver()[0]:
            raise _too_old(f"{name}, which was built with CUDA {major}", f", or build with CUDA {of_driver()[0]}")


def error_for(status: int, name: str) -> UnavailableError | None:
    """Return the error for a status of the driver's or the runtime's, if it says that the driver is too old."""
    if status not in _TOO_OLD:
        return None
    return _too_old(f"the {_TOO_OLD[status]} of {name}", ", or build with CUDA {}.{} or earlier".format(*of_driver()))


def _major_release(image: bytes, *, is_ptx: bool) -> int:
    found = (_PTX_VERSION if is_ptx else _CUBIN_RELEASE).search(image)
    return int(found[1]) + (_PTX_TO_CUDA if is_ptx else 0) if found else 0


def _too_old(what: str, remedy: str) -> UnavailableError:
    major, minor = of_driver()
    return UnavailableError(f"the NVIDIA driver supports CUDA {major}.{minor}, too old for {what}; update it{remedy}")
