"""An AMD GPU for a library's host code: its stream, and a record of what it launches."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from hip import hip

from kernelgate.runners._api.device import (
    Address,
    Device,
    Resources,
    Traced,
)
from kernelgate.runners._api.host_code import HostActivity, HostLaunch, OnRefusal
from kernelgate.runners._api.limits import limit_faults
from kernelgate.runners._drivers.gpu import GpuLibraryDevice
from kernelgate.runners._drivers.hip.device import HipDevice, device_names
from kernelgate.runners._drivers.hip.launches import LaunchCall, Listener, interceptor
from kernelgate.runners._drivers.hip.runtime import call, forget_error, function_resources
from kernelgate.runners._drivers.hip.streams import HipStream
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._images.symbols import name_of

__all__ = ["device_names", "open_device"]

_REASONS = {
    **dict.fromkeys(("hipErrorNoBinaryForGpu", "hipErrorInvalidDeviceFunction"), "no-code"),
    "hipErrorCooperativeLaunchTooLarge": "cooperative",
    # An earlier kernel's fault shows at the next launch.
    "hipErrorIllegalAddress": "out-of-bounds",
}


def open_device(backend: str, index: int, deep: bool) -> Device:
    return HipLibraryDevice(index)


class HipLibraryDevice(HipDevice, GpuLibraryDevice):
    """Shares HIP's runtime with any library that links it."""

    _stream_type = HipStream

    def __init__(self, index: int) -> None:
        super().__init__(index)
        if not hasattr(interceptor().runtime, "hipGetFuncBySymbol"):
            raise UnavailableError(f"watching host code needs HIP 6.2 or later, and this is {self.info.driver}")
        self.info = replace(self.info, runner="library", compiler=f"a prebuilt library for {self.info.chip}")
        self.ordinal = index
        self.stream = Address(int(call(hip.hipStreamCreateWithFlags, hip.hipStreamNonBlocking)))

    @contextlib.contextmanager
    def watching(self, on_refusal: OnRefusal, swaps: Mapping[int, int] | None = None) -> Iterator[HostActivity]:
        recorder, failures = _Recorder(self, on_refusal), interceptor().failures
        interceptor().attach()
        try:
            with _sending_to(recorder):
                yield recorder.activity
        finally:
            forget_error()
            # Host code may have chosen another device.
            call(hip.hipSetDevice, self.ordinal)
            self.synchronize()
            if failures:
                failure, failures[:] = failures[0], []
                raise failure


@contextlib.contextmanager
def _sending_to(listener: Listener) -> Iterator[None]:
    former, interceptor().listener = interceptor().listener, listener
    try:
        yield
    finally:
        interceptor().listener = former


class _Recorder:
    """Listens during one watch."""

    def __init__(self, device: HipLibraryDevice, on_refusal: OnRefusal) -> None:
        self._limits = device.limits
        self._on_refusal = on_refusal
        self.activity = HostActivity()

    def launching(self, launch: LaunchCall, is_vendors: bool, forward: Callable[[], int]) -> int:
        # Ask first, since any later call of ours could clear the error that the host code is about to look at.
        traced = self._traced(launch)
        status = forward()
        # A vendor's library reports its own errors, or tries another kernel.
        if not (status and is_vendors):
            refusal = self._refusal(traced, status) if status else None
            self.activity.launches.append(HostLaunch(traced, refusal, is_vendors))
            if refusal:
                self._on_refusal(refusal)
        return status

    def asked_about_device(self) -> None:
        self.activity.asked_about_device = True

    def replayed_graph(self) -> None:
        self.activity.replayed_graph = True

    def _traced(self, launch: LaunchCall) -> Traced:
        # Each release of hip-python wraps these calls' results in its own way.
        name = interceptor().runtime["hipKernelNameRefByPtr" if launch.is_stub else "hipKernelNameRef"]
        name.restype = ctypes.c_char_p
        symbol = (name(ctypes.c_void_p(launch.kernel), None) or b"an unknown kernel").decode(errors="replace")
        handle = ctypes.c_void_p(None if launch.is_stub else launch.kernel)
        if launch.is_stub:
            interceptor().runtime.hipGetFuncBySymbol(ctypes.byref(handle), ctypes.c_void_p(launch.kernel))
        resources = function_resources(handle.value) if handle else Resources(self._limits.threads, 0, 0)
        return Traced(symbol, launch.geometry, resources)

    def _refusal(self, traced: Traced, status: int) -> KernelFaultError:
        """Explain a refused launch by the limit that it breaks, if one does."""
        name = name_of(traced.name)
        if faults := limit_faults(replace(traced, name=name), self._limits):
            return faults[0]
        error = next((each.name for each in hip.hipError_t if each == status), f"error {status}")
        return KernelFaultError(_REASONS.get(error, "bad-launch"), f"HIP refused to launch {name}: {error}")
