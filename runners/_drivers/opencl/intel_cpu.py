"""Intel's OpenCL runtime for CPUs, as pip installs it. Unlike PoCL 3.0, it has half arithmetic and sub-groups.

Its wheel names a folder that does not exist in its .icd file, so no OpenCL loader finds it. We open it ourselves, and
only when its device is wanted, so that a run on another device never has it in its process.
"""

import ctypes
import functools
import operator
import re
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from kernelgate.runners._api.device import SharedPoison
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._extras import install_command
from kernelgate.runners._sources.sources import Source

PLATFORM = "Intel(R) OpenCL"
EXTRA = "intel-opencl"
#: Those of its extensions and features that `features.py` asks for.
OFFERS = frozenset(
    {
        "cl_khr_fp16",
        "cl_khr_fp64",
        "cl_intel_subgroups",
        "cl_khr_subgroup_shuffle",
        "cl_khr_subgroup_ballot",
        "cl_khr_integer_dot_product",
        "__opencl_c_work_group_collective_functions",
    }
)
_IMPLIED = {
    "-cl-fast-relaxed-math": "-cl-finite-math-only -cl-unsafe-math-optimizations -D__FAST_RELAXED_MATH__=1",
    "-cl-unsafe-math-optimizations": "-cl-mad-enable -cl-no-signed-zeros",
}
# How much deeper `wait_deeper` goes. Each call takes a few hundred bytes of the C stack.
_EXTRA_CALLS = 4


@functools.cache
def library() -> Path | None:
    """Find the runtime's library among the installed packages' files."""
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()).resolve() for file in files if file.name == "libintelocl.so"), None)


def is_intel_cpu(device: Any) -> bool:
    return bool(device.platform.name == PLATFORM and device.type & cl.device_type.CPU)


def without_relaxed_functions(source: Source, log: str) -> Source | None:
    """Return what to build if a build failed by the runtime's own fault, and otherwise None.

    With fast math it calls relaxed forms of exp, log and their like, which it does not have for half. The options that
    a flag implies keep the exact forms, which the flag allows too.
    """
    if re.search(r"Symbols not found: .*(_rm|native_\w+)(Dv\d+_)?Dh", log):
        for flag, implied in _IMPLIED.items():
            if (options := tuple(option.replace(flag, implied) for option in source.options)) != source.options:
                return replace(source, options=options)
    return None


def poison_stacks(queue: Any, fill: Any) -> SharedPoison:
    """Return a function that poisons local memory, which lies on the stack of whichever thread runs a group.

    The waiting thread runs groups too. No launch is sure to reach every thread, so some groups may miss the poison.
    """
    nbytes, groups = queue.device.local_mem_size, 2 * queue.device.max_compute_units

    # A kernel's private arrays lie among its local ones, so their size does not tell how deep those are.
    def poison(word: int, _: int) -> None:
        fill.kernel.set_args(np.uint32(word), np.uint32(nbytes // 4), cl.LocalMemory(nbytes))
        cl.enqueue_nd_range_kernel(queue, fill.kernel, (groups,), (1,)).wait()

    return poison


def wait_deeper(event: Any, calls: int = _EXTRA_CALLS) -> None:
    """Wait for a kernel from further down the stack, past the frame of the kernel that left the poison."""
    if calls:
        operator.call(wait_deeper, event, calls - 1)
    else:
        event.wait()


@functools.cache
def device() -> Any:
    """Load the runtime, and return its device.

    An OpenCL object carries its driver's table of functions, so a loader serves it without having listed it.
    """
    try:
        find = ctypes.CDLL(str(library())).clGetExtensionFunctionAddress
    except OSError as error:
        raise UnavailableError(f"Intel's runtime does not load ({error}); run: {install_command(EXTRA)}") from None
    find.restype = ctypes.c_void_p
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_void_p)
    platform = ctypes.c_void_p()
    if prototype(find(b"clIcdGetPlatformIDsKHR"))(1, ctypes.byref(platform), None) or not platform.value:
        raise UnavailableError("Intel's runtime does not take this CPU")
    if not (devices := cl.Platform.from_int_ptr(platform.value).get_devices()):
        raise UnavailableError("Intel's runtime does not take this CPU")
    return devices[0]
