"""An AMD GPU, with its images and their functions."""

import ctypes
import hashlib
import itertools
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hip import hip

from kernelgate.runners._api.device import (
    Argument,
    Block,
    Device,
    DeviceInfo,
    Function,
    Geometry,
    Image,
    Limits,
    Parameter,
    Placement,
    Pointer,
)
from kernelgate.runners._chips.loadable import bare_target, by_number
from kernelgate.runners._compilers import hip_clang
from kernelgate.runners._compilers.templates import instantiate
from kernelgate.runners._drivers.gpu import GpuDevice, GpuFunction
from kernelgate.runners._drivers.hip.memory import HipBlock
from kernelgate.runners._drivers.hip.runtime import call, forget_error, function_resources, properties_of, text_of
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._images import symbols
from kernelgate.runners._images.reading import codes, usages
from kernelgate.runners._images.records import Code, ImageError, Usage
from kernelgate.runners._sources.sources import Source

# A dispatch counts the threads along each axis in 32 bits.
_GRID_THREADS = 2**32 - 1


def device_names(backend: str) -> list[str]:
    try:
        status, count = hip.hipGetDeviceCount()
    except (RuntimeError, OSError):
        raise UnavailableError("HIP's runtime is not found; install ROCm, or set $ROCM_PATH") from None
    if status:
        raise UnavailableError(f"HIP's runtime answers {status.name}")
    # Some drivers have no marketing name for a card.
    described = map(properties_of, range(count))
    return [text_of(each.name) or bare_target(text_of(each.gcnArchName)) for each in described]


def open_device(backend: str, index: int, deep: bool) -> Device:
    return HipDevice(index)


class HipDevice(GpuDevice):
    # On RDNA, what HIP calls a multiprocessor is a pair of compute units, each with a group's worth of shared memory.
    _largest_groups_in_a_core = 2

    def __init__(self, index: int) -> None:
        # Our own kernels and the controls are compiled too, so no check can do without it.
        compiler = hip_clang.rocm_compiler().version
        call(hip.hipSetDevice, index)
        properties = properties_of(index)
        self._target = bare_target(text_of(properties.gcnArchName))

        def attribute(name: str) -> int:
            number = getattr(hip.hipDeviceAttribute_t, f"hipDeviceAttribute{name}")
            return int(call(hip.hipDeviceGetAttribute, number, index))

        self.limits = Limits(
            threads=attribute("MaxThreadsPerBlock"),
            threads_by_axis=(attribute("MaxBlockDimX"), attribute("MaxBlockDimY"), attribute("MaxBlockDimZ")),
            groups_by_axis=(attribute("MaxGridDimX"), attribute("MaxGridDimY"), attribute("MaxGridDimZ")),
            shared_bytes=attribute("MaxSharedMemoryPerBlock"),
            grid_threads=_GRID_THREADS,
        )
        major, minor = divmod(call(hip.hipRuntimeGetVersion) // 100_000, 100)
        self.info = DeviceInfo(
            backend="hip",
            runner="hip-python",
            name=device_names("hip")[index],
            driver=f"HIP {major}.{minor}",
            compiler=f"{compiler} for {self._target}",
            max_threads=self.limits.threads,
            max_shared_bytes=self.limits.shared_bytes,
            chip=self._target,
            multiprocessors=int(properties.multiProcessorCount),
        )

    def allocate(self, nbytes: int, placement: Placement, alignment: int, recycled: Block | None) -> Block:
        return HipBlock(nbytes, recycled)

    def load(self, source: Source, cache: Path) -> Image:
        return HipImage(source, self._target, cache)

    def synchronize(self) -> None:
        call(hip.hipDeviceSynchronize)


class _Module:
    """A loaded code object. The runtime may go on reading its bytes."""

    def __init__(self, handle: Any, data: bytes) -> None:
        self.handle, self.data = handle, data
        weakref.finalize(self, _unload, handle, data).atexit = False


def _unload(handle: Any, data: bytes) -> None:
    hip.hipModuleUnload(handle)


class _Kernel(NamedTuple):
    module: _Module
    usage: Usage


class HipFunction(GpuFunction):
    def __init__(self, name: str, kernel: _Kernel, parameters: Sequence[Parameter]) -> None:
        self.name, self.parameters = name, parameters
        self.symbol, self._module = kernel.usage.name, kernel.module
        self._handle = call(hip.hipModuleGetFunction, self._module.handle, self.symbol.encode())
        self.resources = function_resources(self._handle, kernel.usage.required_threads)

    def launch(self, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        values = [ctypes.create_string_buffer(_argument_bytes(argument)) for argument in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = (*geometry.groups, *geometry.threads, geometry.shared_bytes)
        (status,) = hip.hipModuleLaunchKernel(self._handle, *sizes, self.stream, ctypes.addressof(addresses), None)
        if status:
            forget_error()
            # An earlier launch's fault surfaces here too, and then again at the next call.
            call(hip.hipDeviceSynchronize)
            raise KernelFaultError("bad-launch", f"HIP refused to launch {self.name}: {status.name}")


class HipImage(Image):
    """A code object, a bundle of them, or a source. A template is compiled again for each instance that is named."""

    def __init__(self, source: Source, target: str, cache: Path) -> None:
        self._source, self._target, self._cache = source, target, cache
        self.digests, self.binaries = {}, []
        self._kernels = self._load("", self._compile(None)[0] if source.is_text else source.data)

    def names(self) -> list[str]:
        return sorted(map(symbols.name_of, self._kernels))

    def listed_name(self, function: Function) -> str:
        assert isinstance(function, HipFunction)
        return symbols.name_of(function.symbol)

    def function(self, name: str) -> Function | None:
        kernel = self._find(name)
        return HipFunction(name, kernel, self._parameters(kernel.usage)) if kernel else None

    def _find(self, name: str) -> _Kernel | None:
        if found := symbols.only_match(name, self._kernels):
            return self._kernels[found]
        if self._source.is_text and (instance := instantiate(self._source, name, self._compile)):
            data, symbol = instance
            return self._load(name, data).get(symbol)
        return None

    def _compile(self, expression: str | None) -> tuple[bytes, str]:
        return hip_clang.compile_source(self._source, self._target, self._cache, expression)

    def _parameters(self, usage: Usage) -> Sequence[Parameter]:
        """Return a kernel's parameters. A code object tells only which are pointers, and a plain symbol nothing."""
        parameters = symbols.with_kinds(usage.name, usage.parameters or ())
        if any(each.kind == "local" for each in parameters):
            raise KernelFaultError("bad-launch", f"{usage.name} takes OpenCL's local memory, which HIP cannot pass")
        if self._source.is_text and usage.name in self._plain_names:
            return self._declared.get(usage.name, parameters)
        return parameters

    @cached_property
    def _plain_names(self) -> list[str]:
        return sorted(symbol for symbol in self._kernels if symbols.name_and_types(symbol)[1] is None)

    @cached_property
    def _declared(self) -> dict[str, list[Parameter]]:
        return hip_clang.parameters(self._source, self._target, self._cache, self._plain_names)

    def _load(self, name: str, data: bytes) -> dict[str, _Kernel]:
        """Load one code object of each unit, and return their kernels by symbol."""
        self.digests[name] = hashlib.sha256(data).hexdigest()
        self.binaries = [*self.binaries, data]
        kernels: dict[str, _Kernel] = {}
        try:
            for _, unit in itertools.groupby(codes(data, self._source.path.name), lambda code: code.unit):
                module, code = self._load_one_of(list(unit))
                kernels |= {usage.name: _Kernel(module, usage) for usage in usages(code)}
        except ImageError as error:
            raise KernelFaultError("compile-error", str(error)) from None
        return kernels

    def _load_one_of(self, unit: list[Code]) -> tuple[_Module, Code]:
        """Load the code for this chip, or else generic code. Only the runtime knows which features and families fit."""
        own = [code for code in unit if code.kind == "hsaco" and bare_target(code.chip) == self._target]
        generic = [code for code in unit if code.kind == "hsaco" and "generic" in code.chip]
        refusal = "it is for another chip"
        for code in (*own, *generic):
            data = code.read()
            status, handle = hip.hipModuleLoadData(data)
            if not status:
                return _Module(handle, data), code
            forget_error()
            refusal = status.name
        file = self._source.path.name
        if self._source.is_text:
            raise UnavailableError(f"HIP's runtime does not load what {hip_clang.version()} made of {file}: {refusal}")
        if any(code.chip == self._target for code in own):
            raise KernelFaultError("compile-error", f"HIP's runtime cannot load {file}: {refusal}")
        held = ", ".join(sorted({code.chip for code in unit}, key=by_number))
        raise KernelFaultError("no-code", f"{file} holds no code that this {self._target} loads; it has {held}")


def _argument_bytes(argument: Argument) -> bytes:
    if isinstance(argument, bytes):
        return argument
    return (argument.ptr if isinstance(argument, Pointer) else 0).to_bytes(8, "little")
