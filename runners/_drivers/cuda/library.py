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
from kernelgate.runners._drivers.cuda import cupti, graphs, releases
from kernelgate.runners._drivers.cuda.device import REFUSALS, CudaDevice, device_names
from kernelgate.runners._drivers.cuda.memory import call
from kernelgate.runners._drivers.cuda.modules import function_attribute, function_named, function_resources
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
        #: For each launched CUfunction, the handle that the host code passed, which may be a CUkernel.
        self.named_by: dict[int, int] = {}
        #: Each function's latest launch in a capture, which tells whose it is.
        self.captured: dict[int, HostLaunch] = {}
        #: What each executable graph runs, by its handle.
        self.graphs: dict[int, graphs.Graph] = {}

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
        # They may change unheard.
        self.graphs.clear()
        if cupti.callbacks.cache_info().currsize:
            cupti.callbacks().unsubscribe()

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        return self._sending_to(None)

    @contextlib.contextmanager
    def _sending_to(self, listener: cupti.Listener | None) -> Iterator[None]:
        # A process has one subscriber to the driver's callbacks.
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
        self._swaps = swaps
        self._swaps_by_name = {
            device.named_by[function]: other for function, other in swaps.items() if function in device.named_by
        }
        #: How many captures are under way.
        self._captures = 0
        self._replayed: list[graphs.KernelNode] = []
        #: What runs in place of the host code's graphs, which must outlive its launch.
        self._stand_ins: dict[graphs.Graph, graphs.Executable | None] = {}
        self._device = device
        self._on_refusal = on_refusal
        self._calls: list[tuple[cupti.LaunchCall, bool, frozenset[Path], bool]] = []
        self.activity = HostActivity()

    def in_place_of(self, kernel: int) -> int | None:
        # A graph would keep it for later calls.
        return None if self._captures > 0 else self._swaps_by_name.get(kernel)

    def launched(self, launch: cupti.LaunchCall) -> None:
        callers = frozenset(calling_files())
        is_vendors = any(map(has_vendor_kernels, callers))
        self._calls.append((launch, is_vendors, callers, self._captures > 0))
        # A vendor's library reports its own errors, or tries another kernel.
        if launch.status and not is_vendors:
            self.activity.left_error |= launch.is_through_runtime
            too_old = releases.error_for(launch.status, name_of(launch.symbol))
            self._on_refusal(too_old or self._refusal(launch, self._unknown_resources))

    def asked_about_device(self) -> None:
        self.activity.asked_about_device |= not _is_vendors_call()

    def cleared_error(self) -> None:
        self.activity.left_error = False

    def changed_captures(self, by: int) -> None:
        self._captures += by

    def changed_graph(self, executable: int, graph: int | None) -> None:
        self._device.graphs.pop(executable, None)
        if graph and (copy := graphs.copy_of(graph)):
            self._device.graphs[executable] = copy

    def replays(self, executable: int) -> int | None:
        self.activity.replayed_graph = True
        graph, stand_in = self._device.graphs.get(executable), None
        kernels = graph.kernels if graph else None
        if graph and kernels and any(each.function in self._swaps for each in kernels):
            if graph not in self._stand_ins:
                self._stand_ins[graph] = graph.with_kernels(self._swaps)
            stand_in = self._stand_ins[graph]
            kernels = kernels if stand_in else None
        self._replayed += kernels or ()
        self.activity.has_unknown_graph |= kernels is None
        return stand_in.handle if stand_in else None

    def made_tensor_map(self, refusal: KernelFaultError | None) -> None:
        if _is_vendors_call():
            return
        self.activity.made_tensor_map = True
        if refusal is not None:
            self.activity.refused_tensor_map = self.activity.refused_tensor_map or refusal
            self._on_refusal(refusal)

    def finish(self) -> None:
        for launch, is_vendors, callers, is_captured in self._calls:
            if launch.status and is_vendors:
                continue
            if too_old := releases.error_for(launch.status, name_of(launch.symbol)):
                raise too_old
            function = function_named(launch.handle)
            resources = function_resources(function) if function else self._unknown_resources
            refusal = self._refusal(launch, resources, function) if launch.status else None
            if launch.geometry is None:
                raise refusal or RuntimeError(f"CUPTI does not show the sizes of a launch of {launch.symbol}")
            traced = Traced(launch.symbol, launch.geometry, resources)
            if function and launch.handle:
                self._device.named_by[int(function)] = launch.handle
            self.activity.launches.append(HostLaunch(traced, refusal, is_vendors, function and int(function), callers))
            if function and is_captured:
                self._device.captured[int(function)] = self.activity.launches[-1]
        self.activity.replayed = [self._launch_of(node) for node in self._replayed]

    def _launch_of(self, node: graphs.KernelNode) -> HostLaunch:
        if (launch := self._device.captured.get(node.function)) is None:
            name = call(driver.cuFuncGetName, driver.CUfunction(node.function)).decode()
            return HostLaunch(Traced(name, node.geometry, self._unknown_resources), handle=node.function)
        geometry = replace(node.geometry, is_dependent=launch.traced.geometry.is_dependent)
        return replace(launch, traced=replace(launch.traced, geometry=geometry))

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


def _error_name(status: int) -> str:
    try:
        return str(driver.CUresult(status).name)
    except ValueError:
        return f"error {status} of the runtime"


def _is_vendors_call() -> bool:
    return any(map(has_vendor_kernels, calling_files()))
