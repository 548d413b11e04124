"""Hear of the launches and device queries that host code makes, through CUPTI's callbacks.

The layouts here are those of cupti_callbacks.h, generated_cuda_meta.h and generated_cuda_runtime_api_meta.h.
"""

import ctypes
import functools
import re
import threading
from collections.abc import Callable
from ctypes import POINTER, Structure, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Protocol

from kernelgate.runners._api.arguments import cluster_or_none
from kernelgate.runners._api.device import Geometry, Triple
from kernelgate.runners._api.tensor_maps import TensorMap
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._extras import missing_package

_DRIVER, _RUNTIME = 1, 2
_ENTER = 0
# More than either API has calls.
_MOST_CALLBACK_ID = 2000
_COOPERATIVE, _CLUSTER_DIMENSION, _DEPENDENT = 2, 4, 6
# The attributes that tell chips' limits apart: of threads, grids, shared memory, registers and clusters, and the
# compute capability. The number of multiprocessors is not one, since it bounds only cooperative grids.
_TELLING_ATTRIBUTES = {*range(1, 9), 12, 39, 75, 76, 81, 82, 97, 120}
# The version and the per-thread stream, which follow a call's name.
_SUFFIXES = re.compile(r"(_ptsz|_v\d+)+$")
_Dim3 = c_uint * 3


def _struct(**fields: Any) -> Any:
    return type("Struct", (Structure,), {"_fields_": list(fields.items())})


_CallbackData = _struct(site=c_int, function=c_char_p, parameters=c_void_p, status=POINTER(c_int), symbol=c_char_p)
_Attribute = _struct(id=c_int, padding=c_int, value=c_uint * 16)
_DriverLaunch = _struct(handle=c_void_p, groups=_Dim3, threads=_Dim3, shared_bytes=c_uint)
_RuntimeLaunch = _struct(handle=c_void_p, groups=_Dim3, threads=_Dim3, arguments=c_void_p, shared_bytes=c_size_t)
_Query = _struct(result=c_void_p, attribute=c_int)
_Handles = _struct(handle=c_void_p, graph=c_void_p)
_Encode = _struct(
    result=c_void_p,
    data_type=c_int,
    rank=c_uint,
    address=c_uint64,
    sizes=POINTER(c_uint64),
    strides=POINTER(c_uint64),
    box=POINTER(c_uint),
    steps=POINTER(c_uint),
    modes=c_int * 4,
)
_Callback = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint, POINTER(_CallbackData))


def _configured_launch(size_type: Any) -> Any:
    sizes = {"groups": _Dim3, "threads": _Dim3, "shared_bytes": size_type}
    config = _struct(**sizes, stream=c_void_p, attributes=POINTER(_Attribute), attribute_count=c_uint)
    return _struct(config=POINTER(config), handle=c_void_p)


_LAUNCHES = {
    "cuLaunchKernel": _DriverLaunch,
    "cuLaunchCooperativeKernel": _DriverLaunch,
    "cuLaunchKernelEx": _configured_launch(c_uint),
    "cudaLaunchKernel": _RuntimeLaunch,
    "__cudaLaunchKernel": _RuntimeLaunch,
    "cudaLaunchCooperativeKernel": _RuntimeLaunch,
    "cudaLaunchKernelExC": _configured_launch(c_size_t),
}
_CAPTURES = {"cuStreamBeginCapture": 1, "cuStreamBeginCaptureToGraph": 1, "cuStreamEndCapture": -1}
# Each takes an executable graph, or where to put one, and then a graph.
_INSTANTIATE, _UPDATE = "cuGraphInstantiate", "cuGraphExecUpdate"
# Each takes an executable graph first.
_CHANGES_GRAPH = re.compile(r"cuGraphExec(Destroy|\w*SetParams|\w*SetEvent)|cuGraphNodeSetEnabled")
_OTHER_CALLS = (
    *_CAPTURES,
    _UPDATE,
    "cudaDeviceGetAttribute",
    "cudaGetDeviceProperties",
    "cudaGetLastError",
    "cuGraphLaunch",
    "cuTensorMapEncodeTiled",
)


@dataclass(frozen=True)
class LaunchCall:
    """One call that asked for a launch, as it returned."""

    symbol: str
    #: None if the call's parameters were not shown.
    geometry: Geometry | None
    #: The driver's function or kernel. It is None if the runtime refused the launch without asking the driver.
    handle: int | None
    #: The number of the error, or 0. The runtime and the driver number their errors alike.
    status: int
    #: Whether the runtime keeps that error for `cudaGetLastError`.
    is_through_runtime: bool


class Listener(Protocol):
    """Is called within the host code's own call, where it must not wait for the device or use a stream."""

    def in_place_of(self, kernel: int) -> int | None:
        """Return the function that the driver is to launch in place of the one that a launch names, if any."""

    def launched(self, call: LaunchCall) -> None: ...

    def asked_about_device(self) -> None: ...

    def cleared_error(self) -> None: ...

    def changed_captures(self, by: int) -> None: ...

    def changed_graph(self, executable: int, graph: int | None) -> None:
        """Hear that an executable graph now does what a graph does, or with None what no graph is known to."""

    def replays(self, executable: int) -> int | None:
        """Hear that a graph is about to be launched, and return the one to launch in its place, if any."""

    def made_tensor_map(self, refusal: KernelFaultError | None) -> None: ...


class _RuntimeCall(threading.local):
    """The runtime's launch that a thread is in. It makes a launch of the driver's, unless it refuses first."""

    depth = 0
    has_reached_driver = False
    #: The handle that the driver's launch was given, while another stands in its place.
    swapped: int | None = None
    #: Whether a listener is running, whose own calls are not the host code's.
    is_in_callback = False


class Callbacks:
    """This process's subscription. It stays, and its callbacks are on only while someone listens."""

    def __init__(self) -> None:
        self._listener: Listener | None = None
        self._runtime_call = _RuntimeCall()
        #: What went wrong in a callback, from which no exception can leave.
        self._failure: Exception | None = None
        self._names = dict(_wanted_callbacks())
        self._callback, self._subscriber = _Callback(self._on_call), c_void_p()
        _call("cuptiSubscribe", ctypes.byref(self._subscriber), self._callback, None)

    def send_to(self, listener: Listener | None) -> Listener | None:
        """Set who listens, and return who did."""
        former, self._listener = self._listener, listener
        if (former is None) != (listener is None):
            for domain, number in self._names:
                _call("cuptiEnableCallback", int(listener is not None), self._subscriber, domain, number)
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure
        return former

    def unsubscribe(self) -> None:
        """Make room for another tool, such as a profiler."""
        callbacks.cache_clear()
        _call("cuptiUnsubscribe", self._subscriber)

    def _on_call(self, unused: int, domain: int, number: int, data: Any) -> None:
        call, name = self._runtime_call, self._names.get((domain, number))
        if self._listener is None or name is None or call.is_in_callback:
            return
        call.is_in_callback = True
        try:
            self._tell(self._listener, domain, name, data[0])
        except Exception as error:
            self._failure = error
        finally:
            call.is_in_callback = False

    def _tell(self, listener: Listener, domain: int, name: str, data: Any) -> None:
        if name in _LAUNCHES:
            (self._on_runtime_launch if domain == _RUNTIME else self._on_driver_launch)(listener, name, data)
        elif name == "cuGraphLaunch" and not data.parameters:
            listener.replays(0)
        elif name == "cuGraphLaunch":
            self._swap(_Handles.from_address(data.parameters), data, listener.replays)
        elif data.site == _ENTER:
            return
        elif name in _CAPTURES:
            # A capture that has failed ends all the same.
            listener.changed_captures(_CAPTURES[name] if _CAPTURES[name] < 0 or not data.status[0] else 0)
        elif name.startswith("cuGraph"):
            _on_graph_change(listener, name, data)
        elif name == "cudaGetLastError":
            listener.cleared_error()
        elif name == "cuTensorMapEncodeTiled":
            listener.made_tensor_map(_tensor_map_refusal(data) if data.status[0] else None)
        elif name == "cudaGetDeviceProperties" or _Query.from_address(data.parameters).attribute in _TELLING_ATTRIBUTES:
            listener.asked_about_device()

    def _on_driver_launch(self, listener: Listener, name: str, data: Any) -> None:
        call = self._runtime_call
        if data.parameters:
            self._swap(_LAUNCHES[name].from_address(data.parameters), data, listener.in_place_of)
        if data.site != _ENTER:
            call.has_reached_driver = True
            listener.launched(_read_launch(name, data, is_driver=True, is_through_runtime=call.depth > 0))

    def _swap(self, parameters: Any, data: Any, in_place_of: Callable[[int], int | None]) -> None:
        """Let a call take another handle. The driver reads its parameters from here once we return."""
        call = self._runtime_call
        if data.site == _ENTER:
            if other := in_place_of(parameters.handle):
                call.swapped, parameters.handle = parameters.handle, other
        elif call.swapped is not None:
            parameters.handle, call.swapped = call.swapped, None

    def _on_runtime_launch(self, listener: Listener, name: str, data: Any) -> None:
        call = self._runtime_call
        if data.site == _ENTER:
            call.depth, call.has_reached_driver = call.depth + 1, False
            return
        call.depth -= 1
        if not call.has_reached_driver:
            call.has_reached_driver = True  # So that an enclosing call does not report it again.
            listener.launched(_read_launch(name, data, is_driver=False, is_through_runtime=True))


@functools.cache
def library() -> ctypes.CDLL:
    """Load CUPTI, from pip's package or from a toolkit."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path)
    except (RuntimeError, ValueError, OSError):
        raise missing_package("CUPTI", "cuda") from None


@functools.cache
def callbacks() -> Callbacks:
    """Subscribe, once for the process. Raises `UnavailableError` if another tool has, such as a profiler."""
    return Callbacks()


def _call(name: str, *arguments: object) -> None:
    function: Callable[..., int] = library()[name]
    if status := function(*arguments):
        text = c_char_p()
        library().cuptiGetResultString(status, ctypes.byref(text))
        error = (text.value or b"").decode() or status
        raise UnavailableError(f"host code cannot be watched, as under a profiler: {name} answers {error}")


@functools.cache
def _wanted_callbacks() -> list[tuple[tuple[int, int], str]]:
    """Find the calls that we listen to by their names, since each has a number for each of its versions."""
    found, text = [], c_char_p()
    for domain in (_DRIVER, _RUNTIME):
        for number in range(1, _MOST_CALLBACK_ID):
            if not library().cuptiGetCallbackName(domain, number, ctypes.byref(text)):
                name = _SUFFIXES.sub("", (text.value or b"").decode())
                if (
                    name in (*_LAUNCHES, *_OTHER_CALLS)
                    or name.startswith(_INSTANTIATE)
                    or _CHANGES_GRAPH.fullmatch(name)
                ):
                    found.append(((domain, number), name))
    return found


def _on_graph_change(listener: Listener, name: str, data: Any) -> None:
    if data.status[0] or not data.parameters:
        return
    given = _Handles.from_address(data.parameters)
    if name.startswith(_INSTANTIATE):
        listener.changed_graph(c_uint64.from_address(given.handle).value, given.graph)
    else:
        listener.changed_graph(given.handle, given.graph if name == _UPDATE else None)


def _read_launch(name: str, data: Any, *, is_driver: bool, is_through_runtime: bool) -> LaunchCall:
    symbol = (data.symbol or b"").decode(errors="replace") or "a kernel"
    geometry, handle = None, None
    if data.parameters:
        sizes = parameters = _LAUNCHES[name].from_address(data.parameters)
        handle = parameters.handle if is_driver else None
        values = {_COOPERATIVE: [1]} if "Cooperative" in name else {}
        if hasattr(parameters, "config"):
            sizes = parameters.config[0] if parameters.config else None
            attributes = sizes.attributes[: sizes.attribute_count] if sizes and sizes.attributes else ()
            values = {each.id: each.value[:3] for each in attributes}
        if sizes is not None:
            geometry = Geometry(
                _triple(sizes.groups),
                _triple(sizes.threads),
                sizes.shared_bytes,
                cluster=cluster_or_none(values.get(_CLUSTER_DIMENSION, [1])),
                is_cooperative=bool(values.get(_COOPERATIVE, [0])[0]),
                is_dependent=bool(values.get(_DEPENDENT, [0])[0]),
                # The driver takes a large cluster only after the opt-in.
                allows_large_cluster=not data.status[0],
            )
    return LaunchCall(symbol, geometry, handle, data.status[0], is_through_runtime)


def _tensor_map_refusal(data: Any) -> KernelFaultError:
    """Explain a refused tensor map by the rule that it breaks, if one does."""
    try:
        if data.parameters:
            given = _Encode.from_address(data.parameters)
            arrays = (given.sizes, given.strides, given.box, given.steps)
            TensorMap.of_call(given.data_type, given.rank, given.address, arrays, given.modes).check()
    except KernelFaultError as fault:
        return fault
    return KernelFaultError("tensor-map", f"CUDA refused a tensor map with error {data.status[0]}")


def _triple(values: Any) -> Triple:
    return values[0], values[1], values[2]
