"""Intel GPUs: the OpenCL runner, with native zebins and what Intel's extensions tell of the card and its kernels."""

import ctypes
import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyopencl as cl

from kernelgate.runners._api.device import Capability, Device, Function, Image, Parameter
from kernelgate.runners._chips import table
from kernelgate.runners._chips.loadable import loadable_code, why_no_code
from kernelgate.runners._chips.table import XpuChip
from kernelgate.runners._compilers import opencl_c
from kernelgate.runners._drivers.opencl import device as opencl
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._images import spirv
from kernelgate.runners._images.records import Code, ImageError, Usage
from kernelgate.runners._sources.sources import Source

_INTEL = 0x8086
# From cl_intel_device_attribute_query and cl_intel_required_subgroup_size.
_PCI_ID, _SLICES, _CORES_PER_SLICE, _EUS_PER_CORE, _THREADS_PER_EU = range(0x4251, 0x4256)
_SPILL_BYTES = 0x4109


@dataclass(frozen=True)
class Card:
    """What the driver reports of a card. A field is None where it reports nothing."""

    pci_id: int | None
    cores: int | None
    eus_per_core: int | None
    threads_per_eu: int | None


@dataclass(frozen=True)
class Loaded:
    """What the driver says of a kernel."""

    sub_group: int | None
    shared_bytes: int
    spill_bytes: int | None
    arguments: int


def device_names(backend: str) -> list[str]:
    if not (found := _cards()):
        raise UnavailableError("no Intel GPU has an OpenCL driver here")
    return [f"{device.name.strip()} ({device.platform.name})" for device in found]


def open_device(backend: str, index: int, deep: bool) -> Device:
    try:
        return XpuDevice(_cards()[index])
    except cl.Error as error:
        raise UnavailableError(f"the device does not open: {error}") from None


def is_card(device: Any) -> bool:
    return bool(device.vendor_id == _INTEL and device.type & cl.device_type.GPU)


def _cards() -> list[Any]:
    return [device for device in opencl.devices() if is_card(device)]


class XpuDevice(opencl.OpenClDevice):
    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self.capabilities = frozenset({Capability.INTEL_CARD})
        self.card = read_card(device)
        rows = (chip for chip in table.built_in().values() if isinstance(chip, XpuChip))
        self._chip = next((chip for chip in rows if self.card.pci_id in chip.pci_ids), None)
        self.info = replace(self.info, backend="xpu")
        if self._chip is not None:
            target = self._chip.target
            self.info = replace(self.info, compiler=f"{self.info.compiler} for {target}", chip=target)

    def load(self, source: Source, cache: Path) -> Image:
        if source.path.suffix in (".cl", ".spv"):
            built = self._build(source, cache)
            try:
                code = _images(built.binary, source.path.name)[0]
            except (ImageError, IndexError):
                return _XpuImage(self._queue, source, built, None)  # Older drivers keep to a format of their own.
            return _XpuImage(self._queue, source, built, code)
        try:
            return self._load_native(source)
        except ImageError as error:
            raise KernelFaultError("compile-error", str(error)) from None

    def _load_native(self, source: Source) -> Image:
        name = source.path.name
        images = _images(source.data, name)
        # Given code for another chip, the driver would quietly compile the SPIR-V in it.
        loadable = loadable_code(images, self._chip) if self._chip else images
        if self._chip and not loadable:
            raise KernelFaultError("no-code", f"{name} {why_no_code(images, self._chip)}")
        binary = loadable[0].read() if self._chip else source.data
        program = opencl_c.load_binary(self._queue, binary, name)
        code = loadable[0] if self._chip or len(images) == 1 else _images(bytes(program.binaries[0]), name)[0]
        return _XpuImage(self._queue, source, opencl_c.Built(program, binary, _signatures(code)), code)


class XpuFunction(opencl.OpenClFunction):
    loaded: Loaded
    #: What its image says, and the chip that it was built for, if that is a zebin.
    usage: Usage | None
    target: str | None


class _XpuImage(opencl.OpenClImage):
    def __init__(self, queue: Any, source: Source, built: opencl_c.Built, code: Code | None) -> None:
        from kernelgate.runners._images.reading import usages

        super().__init__(queue, source, built)
        self._target = code.chip if code else None
        self._usages = {usage.name: usage for usage in usages(code)} if code else {}

    def function(self, name: str) -> Function | None:
        if name not in self._signatures:
            return None
        function = XpuFunction(self._queue, self._program, name, self._signatures[name])
        function.loaded = read_loaded(function.kernel, self._queue.device)
        function.usage, function.target = self._usages.get(name), self._target
        return function


def read_card(device: Any) -> Card:
    def ask(what: int) -> int | None:
        return _query("clGetDeviceInfo", [device], what, ctypes.c_uint32()) or None

    slices, per_slice = ask(_SLICES), ask(_CORES_PER_SLICE)
    return Card(ask(_PCI_ID), slices and per_slice and slices * per_slice, ask(_EUS_PER_CORE), ask(_THREADS_PER_EU))


def read_loaded(kernel: Any, device: Any) -> Loaded:
    """Query a loaded kernel. Call this before setting arguments: the driver counts `__local` ones as shared memory."""
    sizes = tuple(kernel.get_work_group_info(cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, device))
    try:
        query = cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
        sub_group = kernel.get_sub_group_info(device, query, sizes if sizes[0] else (64, 1, 1))
    except cl.Error:
        sub_group = None
    return Loaded(
        sub_group=sub_group or None,
        shared_bytes=kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device),
        spill_bytes=_query("clGetKernelWorkGroupInfo", [kernel, device], _SPILL_BYTES, ctypes.c_uint64()),
        arguments=kernel.num_args,
    )


def _query(function: str, objects: list[Any], what: int, answer: Any) -> int | None:
    """Call an OpenCL query directly, since pyopencl passes on only those that it was built with."""
    handles = [ctypes.c_void_p(each.int_ptr) for each in objects]
    size = ctypes.c_size_t(ctypes.sizeof(answer))
    status = _loader()[function](*handles, ctypes.c_uint32(what), size, ctypes.byref(answer), None)
    return None if status else int(answer.value)


@functools.cache
def _loader() -> ctypes.CDLL:
    """Open pyopencl's own module, so that symbols resolve to the OpenCL loader that it uses."""
    return ctypes.CDLL(cl._cl.__file__)


def _images(data: bytes, name: str) -> list[Code]:
    from kernelgate.runners._images.reading import codes

    return [code for code in codes(data, name) if code.kind == "zebin"]


def _signatures(code: Code) -> dict[str, list[Parameter]]:
    """Read each kernel's parameters from a zebin's SPIR-V, or else from the zebin's own list.

    Most zebins hold their SPIR-V. They have the list only if they were built with -cl-kernel-arg-info.
    """
    from kernelgate.runners._images.elf import Elf
    from kernelgate.runners._images.reading import usages
    from kernelgate.runners._images.spans import Span

    image = Elf(Span.of(code.read(), code.origin))
    modules = [image.contents(section).read() for section in image.sections if section.name == ".spv"]
    found = spirv.signatures(modules[0], code.unit) if modules else {}
    listed = {}
    for usage in usages(code):
        if usage.name not in found and usage.parameters is None:
            message = f"{code.unit} does not list the parameters of {usage.name}; build it with -cl-kernel-arg-info"
            raise KernelFaultError("compile-error", message)
        listed[usage.name] = found.get(usage.name, list(usage.parameters or ()))
    return listed
