"""NVIDIA GPUs through cuda-python's driver bindings."""

import contextlib
import copy
import ctypes
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from kernelgate.runners._api.device import (
    Argument,
    Block,
    Capability,
    Device,
    DeviceInfo,
    Function,
    Geometry,
    Image,
    Limits,
    Mirrors,
    Parameter,
    Placement,
    Pointer,
    Room,
    Triple,
)
from kernelgate.runners._api.scheduler import Original, Scheduler
from kernelgate.runners._api.tensor_maps import TensorMap
from kernelgate.runners._compilers import cuda, nvrtc
from kernelgate.runners._compilers.templates import instantiate
from kernelgate.runners._drivers.cuda import attributes, releases
from kernelgate.runners._drivers.cuda.memory import CudaBlock, call
from kernelgate.runners._drivers.cuda.mirrors import CudaMirrors
from kernelgate.runners._drivers.cuda.modules import function_resources, load_module
from kernelgate.runners._drivers.cuda.scheduler import CudaScheduler
from kernelgate.runners._drivers.cuda.streams import CudaStream
from kernelgate.runners._drivers.gpu import GpuDevice, GpuFunction
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._images import symbols as cuda_symbols
from kernelgate.runners._images.reading import ptx_modules
from kernelgate.runners._memory.own_kernels import own_kernels
from kernelgate.runners._sources.sources import CUDA_SUFFIXES, Source

_SHARED_BYTES_WITHOUT_OPT_IN = 48 * 1024
_AMPERE = 8
_TRIAL_BYTES = 40_001
#: The reasons for which the driver refuses a launch, where its error tells one.
REFUSALS = {"CUDA_ERROR_INVALID_CLUSTER_SIZE": "cluster", "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "cooperative"}


def device_names(backend: str) -> list[str]:
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise UnavailableError("no NVIDIA driver is installed") from None
    if status:
        raise UnavailableError(f"the NVIDIA driver answers {status.name}")
    return [_device_name(index) for index in range(call(driver.cuDeviceGetCount))]


def open_device(backend: str, index: int, deep: bool) -> Device:
    return CudaDevice(index, fenced=deep)


class CudaDevice(GpuDevice):
    """An NVIDIA GPU. Only a `fenced` one has unmapped pages, since each fault shows in the host's logs and alarms."""

    def __init__(self, index: int, *, fenced: bool) -> None:
        releases.require_driver(nvrtc.release())
        self._index = index
        self._is_under_sanitizer = False
        self._handle = call(driver.cuDeviceGet, index)
        call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, self._handle))
        attribute = self._attribute
        self._architecture = f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}"
        self.is_hopper_or_later = attribute("COMPUTE_CAPABILITY_MAJOR") >= attributes.HOPPER
        found = {
            Capability.SCHEDULES: True,
            Capability.ASYNC_COPIES: attribute("COMPUTE_CAPABILITY_MAJOR") >= _AMPERE,
            Capability.HOPPER: self.is_hopper_or_later,
        }
        self.capabilities = frozenset(capability for capability, is_there in found.items() if is_there)
        self.limits = Limits(
            threads=attribute("MAX_THREADS_PER_BLOCK"),
            threads_by_axis=(attribute("MAX_BLOCK_DIM_X"), attribute("MAX_BLOCK_DIM_Y"), attribute("MAX_BLOCK_DIM_Z")),
            groups_by_axis=(attribute("MAX_GRID_DIM_X"), attribute("MAX_GRID_DIM_Y"), attribute("MAX_GRID_DIM_Z")),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            registers=attribute("MAX_REGISTERS_PER_BLOCK"),
            has_tensor_maps=self.is_hopper_or_later,
        )
        major, minor = releases.of_driver()
        self.info = DeviceInfo(
            backend="cuda",
            runner="cuda-python",
            name=_device_name(index),
            driver=f"CUDA {major}.{minor}",
            compiler=f"{nvrtc.version()} for {self._architecture}",
            max_threads=self.limits.threads,
            max_shared_bytes=self.limits.shared_bytes,
            has_unmapped_pages=fenced,
            chip=self._architecture,
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        )

    def allocate(self, nbytes: int, placement: Placement, alignment: int, recycled: Block | None) -> Block:
        return CudaBlock(nbytes, placement, alignment, recycled, self._index, is_exact=self._is_under_sanitizer)

    def load(self, source: Source, cache: Path) -> Image:
        is_source = source.path.suffix in CUDA_SUFFIXES
        return _CompiledImage(source, self._architecture, cache) if is_source else _ReadyImage(source)

    def synchronize(self) -> None:
        call(driver.cuCtxSynchronize)

    @cached_property
    def mirrors(self) -> Mirrors | None:
        # Where the driver refuses a part of this, each block is copied by itself, and each launch is waited for.
        with contextlib.suppress(KernelFaultError):
            (copy_blocks,) = own_kernels(self, "mirrors.cu", "copy_blocks")
            assert copy_blocks.original is not None
            mirrors = CudaMirrors(copy_blocks.original)
            if mirrors.copies_rightly(self.allocate(_TRIAL_BYTES, Placement.GUARDED, 1, None)):
                return mirrors
        return None

    def hold_launches(self) -> None:
        CudaStream(CudaFunction.stream).hold()

    def scheduler(self, cache: Path) -> Scheduler | None:
        if Capability.SCHEDULES not in self.capabilities:
            return None
        return CudaScheduler(self._index, self._architecture, self.limits.shared_bytes, cache)

    def leave_to_sanitizer(self) -> None:
        super().leave_to_sanitizer()
        self.capabilities -= {Capability.SCHEDULES}
        self._is_under_sanitizer = True

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, attribute, self._handle))


class CudaFunction(GpuFunction):
    def __init__(self, original: Original, parameters: list[Parameter]) -> None:
        self.original = original
        self.name = original.name
        self.parameters = parameters
        self._handle = driver.CUfunction(original.handle)
        self.resources = function_resources(self._handle)
        self._rooms: dict[Geometry, Room] = {}

    def launch(self, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        self._opt_in(geometry)
        values = [ctypes.create_string_buffer(_argument_bytes(argument)) for argument in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        if geometry.has_attributes:
            config = attributes.launch_config(geometry, self.stream)
            (status,) = driver.cuLaunchKernelEx(config, self._handle, ctypes.addressof(addresses), 0)
        else:
            sizes = (*geometry.groups, *geometry.threads, geometry.shared_bytes)
            (status,) = driver.cuLaunchKernel(self._handle, *sizes, self.stream, ctypes.addressof(addresses), 0)
        if status:
            # An earlier launch's fault surfaces here too, and then again at the next call.
            call(driver.cuCtxSynchronize)
            reason = REFUSALS.get(status.name, "bad-launch")
            raise KernelFaultError(reason, f"the driver refused to launch {self.name}: {status.name}")

    def room_for(self, geometry: Geometry) -> Room | None:
        if not (geometry.has_attributes or self._compiled_cluster):
            return None
        if geometry not in self._rooms:
            self._opt_in(geometry)
            self._rooms[geometry] = attributes.room_for(self._handle, geometry, self._compiled_cluster)
        return self._rooms[geometry]

    def with_code(self, handle: int) -> Function:
        other = copy.copy(self)
        other._handle = driver.CUfunction(handle)
        return other

    @cached_property
    def _compiled_cluster(self) -> Triple | None:
        return attributes.compiled_cluster(self._handle)

    def _opt_in(self, geometry: Geometry) -> None:
        if self.resources.shared_bytes + geometry.shared_bytes > _SHARED_BYTES_WITHOUT_OPT_IN:
            opt_in = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, self._handle, opt_in, geometry.shared_bytes)
        if geometry.allows_large_cluster:
            attributes.allow_large_clusters(self._handle)


class _ReadyImage(Image):
    """An image that the driver loads as it is: PTX, a cubin or a fatbin."""

    def __init__(self, source: Source) -> None:
        self._ptx = source.text
        binary = source.text.encode() if source.path.suffix == ".ptx" else source.data
        self._binary = binary
        self._functions = load_module(self, binary, source.path.name)
        self.digests = {"": hashlib.sha256(binary).hexdigest()}

    def names(self) -> list[str]:
        return sorted(cuda_symbols.name_of(symbol) for symbol in self._functions)

    def function(self, name: str) -> Function | None:
        if (symbol := cuda_symbols.only_match(name, self._functions)) is None:
            return None
        handle = self._functions[symbol]
        parameters = cuda_symbols.parameters(symbol, _parameter_sizes(handle), self._ptx)
        ptx = partial(ptx_modules, self._binary)
        return CudaFunction(Original(name, symbol, int(handle), ptx, owner=self), parameters)


class _CompiledImage(Image):
    """CUDA C++. A template is compiled again for each instantiation that a launcher names."""

    def __init__(self, source: Source, architecture: str, cache: Path) -> None:
        self._source = source
        self._architecture = architecture
        self._cache = cache
        self.digests = {}
        #: The functions of each binary. One that nvcc has built holds many instances, which share its variables.
        self._modules: dict[bytes, dict[str, Any]] = {}
        self._plain = cuda.compile_source(source, architecture, cache)
        self._functions = self._load("", self._plain.data)

    def names(self) -> list[str]:
        return sorted(cuda_symbols.name_of(symbol) for symbol in self._functions)

    def function(self, name: str) -> Function | None:
        symbols = [symbol for symbol in self._functions if name in (symbol, cuda_symbols.name_of(symbol))]
        compile_by_name = partial(cuda.compile_source, self._source, self._architecture, self._cache)
        if len(symbols) == 1:
            handle, ptx, expression = self._functions[symbols[0]], self._plain.ptx, None
        elif instance := instantiate(self._source, name, compile_by_name):
            symbols, ptx, expression = [instance.symbol or name], instance.ptx, name
            handle = self._load(name, instance.data)[symbols[0]]
        else:
            return None
        parameters = cuda.parameters(self._source, self._architecture, self._cache, name, self.names())
        if parameters is None:
            parameters = cuda_symbols.parameters(symbols[0], _parameter_sizes(handle), "")
        with_lines = partial(self._ptx_with_lines, expression)
        unoptimised = partial(cuda.unoptimised_ptx, self._source, self._architecture, self._cache, expression)
        return CudaFunction(
            Original(name, symbols[0], int(handle), ptx, with_lines, unoptimised, owner=self), parameters
        )

    def _ptx_with_lines(self, expression: str | None) -> Sequence[str]:
        source = replace(self._source, options=(*self._source.options, "--generate-line-info"))
        return cuda.compile_source(source, self._architecture, self._cache, expression).ptx()

    def _load(self, name: str, binary: bytes) -> dict[str, Any]:
        self.digests[name] = hashlib.sha256(binary).hexdigest()
        if binary not in self._modules:
            self._modules[binary] = load_module(self, binary, self._source.path.name)
            self.binaries = list(self._modules)
        return self._modules[binary]


def _parameter_sizes(handle: Any) -> list[int]:
    sizes: list[int] = []
    while not (info := driver.cuFuncGetParamInfo(handle, len(sizes)))[0]:
        sizes.append(int(info[2]))
    return sizes


def _argument_bytes(argument: Argument) -> bytes:
    if isinstance(argument, bytes):
        return argument
    if isinstance(argument, TensorMap):
        return attributes.encoded(argument)
    if isinstance(argument, Pointer) and isinstance(argument.block, CudaBlock):
        return (argument.block.address + argument.offset).to_bytes(8, "little")
    return bytes(8)


def _device_name(index: int) -> str:
    name: bytes = call(driver.cuDeviceGetName, 256, call(driver.cuDeviceGet, index))
    return name.partition(b"\0")[0].decode()
