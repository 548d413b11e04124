"""Tell a user how to install a package that is missing."""

import contextlib
import ctypes
import json
import platform
import shlex
from importlib import metadata, util
from urllib.parse import unquote, urlparse

from kernelgate.runners._errors import UnavailableError

_FOR_X86_LINUX = ("pocl", "oclgrind", "intel-opencl", "hip")


def missing_package(package: str, extra: str) -> UnavailableError:
    """Make the error for a missing package, with the command that installs it."""
    return UnavailableError(f"{package} is not installed; {how_to_get(extra)}")


def how_to_get(extra: str) -> str:
    """Say how to get what an extra brings. Where pip has nothing for this host, the extra is empty and cannot help."""
    is_linux = platform.system() == "Linux"
    if extra in _FOR_X86_LINUX and not (is_linux and platform.machine() == "x86_64"):
        if extra != "pocl":
            return "pip has it only for x86-64 Linux"
        if util.find_spec("pyopencl"):
            return "install Debian's pocl-opencl-icd, or conda-forge's pyopencl and pocl"
    if extra == "metal" and platform.system() != "Darwin":
        return "Metal needs a Mac"
    if extra in ("cuda", "nvcc"):
        if not is_linux:
            return "CUDA needs Linux"
        if _needs_cuda_12():
            return f"run: {install_command('cuda12')}" if extra == "cuda" else "install the CUDA 12 toolkit"
    return f"run: {install_command(extra)}"


def _needs_cuda_12() -> bool:
    """Tell whether the environment's packages or the driver rule out CUDA 13."""
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000 == 12 or any(metadata.distributions(name="nvidia-cuda-nvrtc-cu12"))


def install_command(extra: str) -> str:
    """Write the command that adds an extra. It names the clone or URL that we came from, since no index has us."""
    # In a clone, the egg-info folder is found as well, and knows no origin.
    records = (each.read_text("direct_url.json") for each in metadata.distributions(name="kernelgate"))
    origin = json.loads(next(filter(None, records), "{}"))
    url = urlparse(origin.get("url", ""))
    if "vcs_info" in origin:
        target = f"kernelgate[{extra}] @ {origin['vcs_info']['vcs']}+{origin['url']}"
    else:
        target = f"{unquote(url.path) if url.scheme == 'file' else 'path/to/kernelgate'}[{extra}]"
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return f"pip install {editable}{shlex.quote(target)}"
