"""See the launches that host code makes, by intercepting each loaded library's calls of HIP's runtime.

ROCm's own tracer will not do: it must be attached before the runtime starts, and PyTorch or a declaration may have
started it already.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kernelgate.runners._api.device import Geometry
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._libraries import process
from kernelgate.runners._libraries.dependencies import has_vendor_kernels
from kernelgate.runners._libraries.redirecting import redirect


class _Dim3(ctypes.Structure):
    _fields_ = tuple((axis, ctypes.c_uint32) for axis in "xyz")


class _Config(ctypes.Structure):
    """The start of `hipLaunchConfig_t`."""

    _fields_ = (("groups", _Dim3), ("threads", _Dim3), ("shared_bytes", ctypes.c_size_t))


class LaunchCall(NamedTuple):
    """A launch, of a kernel that is named by its stub in the host code, or else by a module's handle."""

    kernel: int
    is_stub: bool
    geometry: Geometry


class Listener(Protocol):
    def launching(self, launch: LaunchCall, is_vendors: bool, forward: Callable[[], int]) -> int:
        """Make a launch by calling `forward`, and return its status."""

    def asked_about_device(self) -> None: ...

    def replayed_graph(self) -> None: ...


def _of_stub(stub: int, groups: _Dim3, threads: _Dim3, _: int, shared_bytes: int, *rest: object) -> LaunchCall:
    return LaunchCall(
        stub, True, Geometry((groups.x, groups.y, groups.z), (threads.x, threads.y, threads.z), shared_bytes)
    )


def _of_config(config: int, stub: int, _: int) -> LaunchCall:
    fields = _Config.from_address(config)
    return _of_stub(stub, fields.groups, fields.threads, 0, fields.shared_bytes)


def _of_module(handle: int, *sizes: int) -> LaunchCall:
    return LaunchCall(handle, False, Geometry((sizes[0], sizes[1], sizes[2]), (sizes[3], sizes[4], sizes[5]), sizes[6]))


def _of_module_in_threads(handle: int, *sizes: int) -> LaunchCall:
    groups = (-(-sizes[axis] // max(sizes[axis + 3], 1)) for axis in range(3))
    return _of_module(handle, *groups, *sizes[3:])


_WORD, _INT = ctypes.c_size_t, ctypes.c_uint32
_STUB, _MODULE = (_WORD, _Dim3, _Dim3, _WORD), (_WORD, *[_INT] * 6)
_IN_THREADS = ((*_MODULE, *[_WORD] * 6, _INT), _of_module_in_threads)
#: Each call's parameters, and what reads a launch from them. `_spt` marks the form for per-thread default streams.
_LAUNCHES: dict[str, tuple[tuple[Any, ...], Callable[..., LaunchCall]]] = {
    **dict.fromkeys(("hipLaunchKernel", "hipLaunchKernel_spt"), ((*_STUB, _WORD, _WORD), _of_stub)),
    **dict.fromkeys(
        ("hipLaunchCooperativeKernel", "hipLaunchCooperativeKernel_spt"), ((*_STUB, _INT, _WORD), _of_stub)
    ),
    "hipExtLaunchKernel": ((*_STUB, *[_WORD] * 4, _INT), _of_stub),
    "hipLaunchKernelExC": ((_WORD,) * 3, _of_config),
    "hipModuleLaunchKernel": ((*_MODULE, _INT, *[_WORD] * 3), _of_module),
    "hipModuleLaunchCooperativeKernel": ((*_MODULE, _INT, _WORD, _WORD), _of_module),
    "hipExtModuleLaunchKernel": _IN_THREADS,
    "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j": _IN_THREADS,
}
_REPLAYS = ("hipGraphLaunch", "hipGraphLaunch_spt")
_QUESTIONS = (
    *("hipGetDeviceProperties", "hipGetDevicePropertiesR0600", "hipDeviceGetAttribute", "hipDeviceGetName"),
    *("hipDeviceComputeCapability", "hipFuncGetAttributes", "hipOccupancyMaxPotentialBlockSize"),
    *("hipOccupancyMaxActiveBlocksPerMultiprocessor", "hipOccupancyMaxActiveBlocksPerMultiprocessorWithFlags"),
)
# None of those takes more, or anything but integers and pointers, so all arrive in registers.
_REGISTERS = (_WORD,) * 6
_UNKNOWN_ERROR = 999


class Interceptor:
    """Passes each call on to the runtime, and tells `listener` of it while there is one."""

    def __init__(self) -> None:
        self.runtime = ctypes.CDLL(str(runtime_file()))
        self.listener: Listener | None = None
        #: What went wrong in a listener, from which no exception can leave.
        self.failures: list[BaseException] = []
        self._redirected = {runtime_file()}
        self._load_count = -1
        names = [name for name in (*_LAUNCHES, *_REPLAYS, *_QUESTIONS) if hasattr(self.runtime, name)]
        self._callbacks = {
            is_vendors: {name: self._callback(name, is_vendors) for name in names} for is_vendors in (False, True)
        }

    def attach(self) -> None:
        """Intercept the calls of each library that has been loaded since the last call."""
        if (count := process.load_count()) == self._load_count:
            return
        runtime_file()  # Raises if a second runtime has been loaded.
        for path in process.loaded_files() - self._redirected:
            # hip-python looks its functions up by itself, so our own launches are never seen.
            redirect(path, self._callbacks[has_vendor_kernels(path)])
            self._redirected.add(path)
        self._load_count = count

    def _callback(self, name: str, is_vendors: bool) -> Any:
        types, read = _LAUNCHES.get(name, (_REGISTERS, None))
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *types)
        real = prototype((name, self.runtime))

        def intercept(*arguments: Any) -> int:
            forward, listener = functools.partial(real, *arguments), self.listener
            try:
                if listener is not None and read is not None:
                    return listener.launching(read(*arguments), is_vendors, forward)
                if listener is not None and not is_vendors:
                    (listener.replayed_graph if name in _REPLAYS else listener.asked_about_device)()
                return int(forward())
            except BaseException as error:
                self.failures.append(error)
                return _UNKNOWN_ERROR

        return prototype(intercept)


@functools.cache
def interceptor() -> Interceptor:
    """Return the process's one interceptor, which must live as long as the libraries that call it."""
    return Interceptor()


def runtime_file() -> Path:
    """Return the runtime that hip-python has loaded. Raises `UnavailableError` if the process has two."""
    first, *others = sorted(path for path in process.loaded_files() if path.name.startswith("libamdhip64.so"))
    if others:
        advice = "set $ROCM_PATH to the ROCm that the library was built with"
        raise UnavailableError(f"two HIP runtimes are loaded, {first} and {others[0]}, which share no stream; {advice}")
    return first
