"""An NVIDIA GPU for a library's host code: its stream, and a record of what it launches."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from kernelgate.runners._api.device import (
    Address,
    Device,
    Resources,
    Traced,
)
from kernelgate.runners._api.host_code import HostActivity, HostLaunch, OnRefusal
from kernelgate.runners._api.limits import limit_faults, not_opted_in
from kernelgate.runners._drivers.cuda import cupti, releases
from kernelgate.runners._drivers.cuda.device import REFUSALS, CudaDevice, device_names
from kernelgate.runners._drivers.cuda.memory import call
from kernelgate.runners._drivers.cuda.modules import function_attribute, function_resources
from kernelgate.runners._drivers.cuda.streams import CudaStream
from kernelgate.runners._drivers.gpu import GpuLibraryDevice
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._images.symbols import name_of
from kernelgate.runners._libraries.dependencies import has_vendor_kernels
from kernelgate.runners._libraries.process import calling_files

__all__ = ["device_names", "open_device"]

_REASONS = {
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "no-code",
    **REFUSALS,
    # An earlier kernel's fault shows at the next launch.
    "CUDA_ERROR_ILLEGAL_ADDRESS": "out-of-bounds",
}


def open_device(backend: str, index: int, deep: bool) -> Device:
    cupti.library()
    return CudaLibraryDevice(index, fenced=deep)


class CudaLibraryDevice(CudaDevice, GpuLibraryDevice):
    """Shares the primary context with the CUDA runtime of any library."""

    _stream_type = CudaStream

    def __init__(self, index: int, *, fenced: bool) -> None:
        super().__init__(index, fenced=fenced)
        self.info = replace(self.info, runner="library", compiler=f"a prebuilt library for {self.info.chip}")
        self.ordinal = index
        self._context = call(driver.cuCtxGetCurrent)
        self.stream = Address(int(call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self._is_under_sanitizer = False
        #: For each launched CUfunction, the handle that the host code passed, which may be a CUkernel.
        self.named_by: dict[int, int] = {}

    def leave_to_sanitizer(self) -> None:
        super().leave_to_sanitizer()
        # A process has one subscriber to the driver's callbacks.
        self._is_under_sanitizer = True

    def require_support(self, library: Path) -> None:
        releases.require_driver_for(library, library.name)

    @contextlib.contextmanager
    def watching(self, on_refusal: OnRefusal, swaps: Mapping[int, int] | None = None) -> Iterator[HostActivity]:
        recorder = _Recorder(self, on_refusal, swaps or {})
        try:
            with self._sending_to(recorder):
                yield recorder.activity
        finally:
            # Host code may have chosen another device.
            call(driver.cuCtxSetCurrent, self._context)
            self.synchronize()
            recorder.finish()

    def stop_watching(self) -> None:
        if cupti.callbacks.cache_info().currsize:
            cupti.callbacks().unsubscribe()

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        return self._sending_to(None)

    @contextlib.contextmanager
    def _sending_to(self, listener: cupti.Listener | None) -> Iterator[None]:
        if self._is_under_sanitizer:
            yield
            return
        former = cupti.callbacks().send_to(listener)
        try:
            yield
        finally:
            cupti.callbacks().send_to(former)


class _Recorder:
    """Listens during one watch. A kernel's resources are asked for afterwards, when CUDA may be called again."""

    def __init__(self, device: CudaLibraryDevice, on_refusal: OnRefusal, swaps: Mapping[int, int]) -> None:
        self.swaps: Mapping[int, int] = {
            device.named_by[function]: other for function, other in swaps.items() if function in device.named_by
        }
        self._device = device
        self._on_refusal = on_refusal
        self._calls: list[tuple[cupti.LaunchCall, bool, frozenset[Path]]] = []
        self.activity = HostActivity()

    def launched(self, launch: cupti.LaunchCall) -> None:
        callers = frozenset(calling_files())
        is_vendors = any(map(has_vendor_kernels, callers))
        self._calls.append((launch, is_vendors, callers))
        # A vendor's library reports its own errors, or tries another kernel.
        if launch.status and not is_vendors:
            self.activity.left_error |= launch.is_through_runtime
            too_old = releases.error_for(launch.status, name_of(launch.symbol))
            self._on_refusal(too_old or self._refusal(launch, self._unknown_resources))

    def asked_about_device(self) -> None:
        self.activity.asked_about_device |= not _is_vendors_call()

    def cleared_error(self) -> None:
        self.activity.left_error = False

    def replayed_graph(self) -> None:
        self.activity.replayed_graph = True

    def made_tensor_map(self, refusal: KernelFaultError | None) -> None:
        if _is_vendors_call():
            return
        self.activity.made_tensor_map = True
        if refusal is not None:
            self.activity.refused_tensor_map = self.activity.refused_tensor_map or refusal
            self._on_refusal(refusal)

    def finish(self) -> None:
        for launch, is_vendors, callers in self._calls:
            if launch.status and is_vendors:
                continue
            if too_old := releases.error_for(launch.status, name_of(launch.symbol)):
                raise too_old
            function = _function(launch.handle)
            resources = function_resources(function) if function else self._unknown_resources
            refusal = self._refusal(launch, resources, function) if launch.status else None
            if launch.geometry is None:
                raise refusal or RuntimeError(f"CUPTI does not show the sizes of a launch of {launch.symbol}")
            traced = Traced(launch.symbol, launch.geometry, resources)
            if function and launch.handle:
                self._device.named_by[int(function)] = launch.handle
            self.activity.launches.append(HostLaunch(traced, refusal, is_vendors, function and int(function), callers))

    @property
    def _unknown_resources(self) -> Resources:
        return Resources(self._device.limits.threads, 0, 0)

    def _refusal(self, launch: cupti.LaunchCall, resources: Resources, function: Any = None) -> KernelFaultError:
        """Explain a refused launch by the limit that it breaks, if one does."""
        name, status = name_of(launch.symbol), _error_name(launch.status)
        if launch.geometry is not None:
            if faults := limit_faults(Traced(name, launch.geometry, resources), self._device.limits):
                return faults[0]
            most = function_attribute(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES") if function else None
            if most is not None and launch.geometry.shared_bytes > most:
                return not_opted_in(name, launch.geometry.shared_bytes, most)
        return KernelFaultError(_REASONS.get(status, "bad-launch"), f"CUDA refused to launch {name}: {status}")


def _function(handle: int | None) -> Any:
    """Return the function that a launch named by itself or by its kernel, or None if it is not loaded."""
    if handle is None:
        return None
    status, function = driver.cuKernelGetFunction(driver.CUkernel(handle))
    function = driver.CUfunction(handle) if status else function
    status, _ = driver.cuFuncGetAttribute(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
    return None if status else function


def _error_name(status: int) -> str:
    try:
        return str(driver.CUresult(status).name)
    except ValueError:
        return f"error {status} of the runtime"


def _is_vendors_call() -> bool:
    return any(map(has_vendor_kernels, calling_files()))
