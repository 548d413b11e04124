"""OpenCL devices through pyopencl."""

import hashlib
import operator
import os
import re
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

from kernelgate.references._formats import Array
from kernelgate.runners._api.device import (
    MOST_GUARD_BYTES,
    Argument,
    Block,
    Capability,
    Device,
    DeviceInfo,
    Function,
    Geometry,
    Image,
    ImageDevice,
    Limits,
    Local,
    Parameter,
    Placement,
    Pointer,
    Resources,
    SharedPoison,
    SubGroups,
    Triple,
    guard_bytes,
)
from kernelgate.runners._api.rows import Rows
from kernelgate.runners._compilers import opencl_c
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._drivers.opencl import features, intel_cpu, pocl
from kernelgate.runners._errors import DeviceLostError, KernelFaultError, UnavailableError
from kernelgate.runners._extras import how_to_get
from kernelgate.runners._images import spirv
from kernelgate.runners._memory import shared_poison
from kernelgate.runners._memory.host import HostBlock
from kernelgate.runners._memory.kernel_rows import KernelRows, RowKernels
from kernelgate.runners._memory.own_kernels import own_kernels
from kernelgate.runners._platform import processor_name
from kernelgate.runners._sources.reversed_items import WithReversedItems
from kernelgate.runners._sources.sources import Source

_SUB_GROUP_EXTENSION = re.compile(r"cl_\w+_subgroups|cl_intel_required_subgroup_size|cl_khr_subgroup_shuffle\w*")
_NVIDIA = 0x10DE
_MOST_GROUPS = 2**31 - 1


def device_names(backend: str) -> list[str]:
    return [_name(device) for device in _all_devices()]


def is_gpu(index: int) -> bool:
    device = _all_devices()[index]
    return device is not None and not device.type & cl.device_type.CPU


def spare_devices() -> list[int]:
    """List the devices that may take a source which the usual one cannot build. Oclgrind is too slow for that."""
    return [index for index, device in enumerate(_all_devices()) if not _is_oclgrind(device)]


def open_device(backend: str, index: int, deep: bool) -> Device:
    try:
        return OpenClDevice(_all_devices()[index] or intel_cpu.device())
    except cl.Error as error:
        raise UnavailableError(f"the device does not open: {error}") from None


def _all_devices() -> list[Any]:
    """List the loader's devices, with None for that of Intel's runtime from pip if it is installed and not loaded."""
    if intel_cpu.library() is None:
        return devices()
    try:
        found = devices()
    except UnavailableError:
        found = []
    return found if any(map(intel_cpu.is_intel_cpu, found)) else sorted([*found, None], key=_is_oclgrind)


def _name(device: Any) -> str:
    if device is None:
        return f"{processor_name()} ({intel_cpu.PLATFORM})"
    return f"{device.name.strip()} ({device.platform.name})"


def _is_oclgrind(device: Any) -> bool:
    return device is not None and "Oclgrind" in device.name


def devices() -> list[Any]:
    """List the OpenCL loader's devices: GPUs first, and last Oclgrind, which claims to be every kind of device."""
    pocl.configure()
    # We keep a cache of our own, and pyopencl's would be a second one to go stale.
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise UnavailableError(f"no OpenCL driver is installed; for the CPU, {how_to_get('pocl')}") from None
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:
            continue  # A driver without its hardware.
    return sorted(found, key=_rank)


def _rank(device: Any) -> tuple[bool, bool, bool]:
    # PoCL shows more faults than Intel's runtime does.
    return _is_oclgrind(device), not device.type & cl.device_type.GPU, intel_cpu.is_intel_cpu(device)


class OpenClDevice(ImageDevice):
    def __init__(self, device: Any) -> None:
        if pocl.is_pocl(device):
            pocl.prepare(device)
        # Only these two are known to use host memory in place, at any alignment.
        self._is_pocl_cpu = pocl.is_pocl(device) and bool(device.type & cl.device_type.CPU)
        self._is_intel_cpu = intel_cpu.is_intel_cpu(device)
        in_place = self._is_pocl_cpu or self._is_intel_cpu
        self.takes_any_offset = in_place
        self.uses_host_memory = bool(device.type & cl.device_type.CPU)
        if self._is_intel_cpu:
            self.capabilities = frozenset({Capability.FIXED_ORDER, Capability.VECTOR_SUB_GROUPS})
        if self._is_pocl_cpu:
            self.capabilities = frozenset({Capability.FIXED_ORDER})
            self.why_no_poison = "this PoCL does not keep it for each thread: use the one in kernelgate's pocl extra"
        # Intel's runtime ends a context that only its queue refers to.
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)
        #: Why each source that needs a missing feature does not build, by its digest.
        self._unbuilt: dict[str, Exception] = {}
        x, y, z = device.max_work_item_sizes[:3]
        # OpenCL has no query for the grid. NVIDIA's driver takes what CUDA does.
        most_yz = 65535 if device.vendor_id == _NVIDIA else _MOST_GROUPS
        self.limits = Limits(
            device.max_work_group_size, (x, y, z), (_MOST_GROUPS, most_yz, most_yz), device.local_mem_size
        )
        self.info = DeviceInfo(
            backend="opencl",
            runner="pyopencl",
            name=device.name.strip(),
            driver=f"{device.platform.name} {device.driver_version}",
            compiler=device.version.strip(),
            max_threads=self.limits.threads,
            max_shared_bytes=self.limits.shared_bytes,
            has_unmapped_pages=in_place,
        )

    def allocate(self, nbytes: int, placement: Placement, alignment: int, recycled: Block | None) -> Block:
        if self._is_intel_cpu:
            return _SharedBlock(nbytes, placement, alignment, recycled)
        if self._is_pocl_cpu:
            return _MappedBlock(self._queue, nbytes, placement, alignment, recycled)
        if "Oclgrind" in self.info.name:
            return _SimulatedBlock(self._queue, nbytes)
        return _DeviceBlock(self._queue, nbytes, recycled)

    def load(self, source: Source, cache: Path) -> Image:
        return OpenClImage(self._queue, source, self._build(source, cache))

    def lacks_feature_for(self, source: Source, cache: Path) -> bool:
        try:
            if not source.is_text:
                return not opencl_c.takes_spirv(self._queue.device)
            if features.lacking(self._queue.device, source):
                self._build(source, cache)
        except (features.MissingFeatureError, features.FeatureCompileError):
            return True
        except KernelFaultError:
            pass  # Its checks will say so.
        return False

    def _build(self, source: Source, cache: Path) -> opencl_c.Built:
        """Compile a source. Raises `UnavailableError` if all that stops it is a feature that this device lacks."""
        device = self._queue.device
        if not source.is_text and not opencl_c.takes_spirv(device):
            spirv.signatures(source.data, source.path.name)  # A damaged module fails on any device.
            raise features.MissingFeatureError(
                f"its source needs SPIR-V, which {features.lacks(device, is_offered=True)}"
            )
        if self._unbuilt and source.digest in self._unbuilt:
            raise self._unbuilt[source.digest]
        try:
            built = opencl_c.build(self._queue, source, cache)
        except CompileError as error:
            if again := intel_cpu.without_relaxed_functions(source, error.log):
                return self._build(again, cache)
            if not source.is_text or isinstance(source, WithReversedItems):
                raise
            explained = features.explain(
                device, source, error, partial(opencl_c.compile_with_prelude, self._queue, source)
            )
            if explained is not error:
                self._unbuilt[source.digest] = explained
            raise explained from None
        # All of its kernels may stand inside an #ifdef.
        if source.is_text and not built.signatures and (absent := features.lacking(device, source)):
            raise features.missing(device, absent)
        return built

    def synchronize(self) -> None:
        self._queue.finish()

    def rows(self, block: Block, count: int) -> Rows | None:
        if isinstance(block, HostBlock):
            return block.rows(count)
        return KernelRows(self._row_kernels, block, count) if isinstance(block, _DeviceBlock) else None

    @cached_property
    def poison_shared(self) -> SharedPoison | None:
        """The function that poisons local memory, on PoCL and on Intel's CPU runtime only.

        With NVIDIA's driver, on a GPU that other processes used too, the poison seldom reached the next kernel.
        """
        if self._is_intel_cpu:
            return intel_cpu.poison_stacks(self._queue, *own_kernels(self, "shared.cl", "fill_shared"))
        if self._is_pocl_cpu and (queues := pocl.queue_for_each_thread(self._context)):
            return shared_poison.proven(self, "shared.cl", partial(pocl.poison_each_thread, queues))
        return None

    def all_capabilities(self) -> frozenset[Capability]:
        # On Intel's runtime a launch may miss the poison, and a control that relied on it would void the run.
        return super().all_capabilities() - ({Capability.SHARED_POISON} if self._is_intel_cpu else set())

    @cached_property
    def _row_kernels(self) -> RowKernels:
        return RowKernels(self, "rows.cl")


def _require_allocatable(queue: Any, nbytes: int) -> None:
    if nbytes > queue.device.max_mem_alloc_size:
        raise MemoryError(f"the device allocates {queue.device.max_mem_alloc_size} bytes at most")


class _MappedBlock(HostBlock):
    def __init__(self, queue: Any, nbytes: int, placement: Placement, alignment: int, recycled: Block | None) -> None:
        _require_allocatable(queue, nbytes)
        super().__init__(nbytes, placement, alignment, recycled)
        self._context = queue.context
        self._buffers: dict[int, Any] = {}

    def buffer(self, offset: int) -> Any:
        if offset not in self._buffers:
            # OpenCL has no empty buffer, and PoCL never touches the byte that stands in for one.
            memory = self.read(offset, max(self.nbytes - offset, 1))
            self._buffers[offset] = cl.Buffer(self._context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        return self._buffers[offset]


class _SharedBlock(HostBlock):
    """A block for a device whose kernels take any address of the host's."""

    def buffer(self, offset: int) -> Any:
        return cl.SVM(self.read(offset, max(self.nbytes - offset, 1)))


class _Allocation:
    """A buffer and its sub-buffers. Data always starts at `MOST_GUARD_BYTES`, so one sub-buffer is usually enough."""

    def __init__(self, queue: Any, capacity: int) -> None:
        self._parts: dict[int, Any] = {}
        _require_allocatable(queue, capacity)
        self.capacity = capacity
        try:
            self.whole = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, capacity)
            # A driver may put off allocating until a buffer is first used.
            cl.enqueue_fill_buffer(queue, self.whole, np.uint16(0), 0, 2).wait()
        except cl.MemoryError:
            raise MemoryError("the device is out of memory") from None

    def __del__(self) -> None:
        # NVIDIA's driver crashes when overlapping parts are released in the order of their creation.
        while self._parts:
            self._parts.popitem()

    def starting_at(self, origin: int) -> Any:
        if origin not in self._parts:
            self._parts[origin] = self.whole.get_sub_region(origin, self.capacity - origin)
        return self._parts[origin]


class _DeviceBlock(Block):
    def __init__(self, queue: Any, nbytes: int, recycled: Block | None) -> None:
        self.nbytes = nbytes
        self.before = self.after = guard_bytes(nbytes)
        self._queue = queue
        needed = MOST_GUARD_BYTES + nbytes + self.after
        kept = recycled._allocation if isinstance(recycled, _DeviceBlock) else None
        self._allocation: _Allocation = kept if kept and kept.capacity >= needed else _Allocation(queue, needed)

    def buffer(self, offset: int) -> Any:
        alignment = self._queue.device.mem_base_addr_align // 8
        if offset % alignment:
            message = f"this device takes offset pointers only at multiples of {alignment} bytes, not {offset}"
            raise KernelFaultError("bad-launch", message)
        return self._allocation.starting_at(MOST_GUARD_BYTES + offset)

    def write(self, offset: int, data: Array) -> None:
        cl.enqueue_copy(self._queue, self._allocation.whole, data, dst_offset=MOST_GUARD_BYTES + offset)

    def fill_words(self, offset: int, count: int, word: int) -> None:
        whole = self._allocation.whole
        cl.enqueue_fill_buffer(self._queue, whole, np.uint16(word), MOST_GUARD_BYTES + offset, 2 * count)

    def read(self, offset: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            cl.enqueue_copy(self._queue, data, self._allocation.whole, src_offset=MOST_GUARD_BYTES + offset)
        return data


class _SimulatedBlock(Block):
    """A block for Oclgrind, which checks bounds itself and so gets a buffer of the exact size.

    Oclgrind treats what the host writes to an existing buffer as uninitialised, so a write makes a new buffer.
    """

    def __init__(self, queue: Any, nbytes: int) -> None:
        self.nbytes = nbytes
        self.before = self.after = 0
        self._queue = queue
        self._data = np.zeros(max(nbytes, 1), np.uint8)
        self._buffer: Any = None

    def buffer(self, offset: int) -> Any:
        if self._buffer is None:
            self._buffer = cl.Buffer(self._queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=self._data)
        return self._buffer.get_sub_region(offset, self._data.size - offset) if offset else self._buffer

    def write(self, offset: int, data: Array) -> None:
        self._data[offset : offset + data.size] = data
        self._buffer = None

    def fill_words(self, offset: int, count: int, word: int) -> None:
        self.write(offset, np.full(count, word, np.uint16).view(np.uint8))

    def read(self, offset: int, nbytes: int) -> Array:
        if self._buffer is not None:
            cl.enqueue_copy(self._queue, self._data, self._buffer)
        return self._data[offset : offset + nbytes]


class OpenClFunction(Function):
    def __init__(self, queue: Any, program: Any, name: str, parameters: list[Parameter]) -> None:
        self.name = name
        self.parameters = parameters
        self._queue = queue
        self.kernel = cl.Kernel(program, name)
        self._wait = intel_cpu.wait_deeper if intel_cpu.is_intel_cpu(queue.device) else cl.Event.wait

        def query(what: str) -> Any:
            return self.kernel.get_work_group_info(getattr(cl.kernel_work_group_info, what), queue.device)

        x, y, z = query("COMPILE_WORK_GROUP_SIZE")
        # NVIDIA's driver answers 256 for every kernel, and launches more.
        trusts_limit = queue.device.vendor_id != _NVIDIA
        self.resources = Resources(
            max_threads=query("WORK_GROUP_SIZE") if trusts_limit else queue.device.max_work_group_size,
            shared_bytes=query("LOCAL_MEM_SIZE"),
            spill_bytes=0 if pocl.is_pocl(queue.device) else query("PRIVATE_MEM_SIZE"),
            required_threads=(x, y, z) if x else None,
        )

    def sub_groups(self, threads: Triple) -> SubGroups | None:
        device, query = self._queue.device, cl.kernel_sub_group_info.MAX_SUB_GROUP_SIZE_FOR_NDRANGE
        extensions = tuple(each for each in device.extensions.split() if _SUB_GROUP_EXTENSION.fullmatch(each))
        try:
            size = int(self.kernel.get_sub_group_info(device, query, threads)) if extensions else 0
        except cl.Error:
            return None
        # Devices differ in how they split a group whose rows are not whole sub-groups.
        is_plain = size and (threads[0] % size == 0 or threads[1:] == (1, 1))
        return SubGroups(size, extensions) if is_plain else None

    def launch(self, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        items = tuple(map(operator.mul, geometry.groups, geometry.threads))
        axes = 3 if items[2] > 1 else 2 if items[1] > 1 else 1
        try:
            for index, argument in enumerate(arguments):
                self.kernel.set_arg(index, _kernel_argument(argument))
            event = cl.enqueue_nd_range_kernel(self._queue, self.kernel, items[:axes], geometry.threads[:axes])
        except cl.Error as error:
            raise KernelFaultError("bad-launch", f"the driver refused to launch {self.name}: {error}") from None
        try:
            # Only the kernel's own event tells that it did not run.
            self._wait(event)
        except cl.Error as error:
            raise DeviceLostError("crash", f"the device stopped in {self.name}: {error}") from None


class OpenClImage(Image):
    def __init__(self, queue: Any, source: Source, built: opencl_c.Built) -> None:
        self._queue = queue
        self._program, binary, self._signatures = built
        self.digests = {"": hashlib.sha256(binary).hexdigest()}
        self.binaries = [binary]
        if source.is_text:
            self.alignment = opencl_c.assumed_alignment(source)

    def names(self) -> list[str]:
        return sorted(self._signatures)

    def function(self, name: str) -> Function | None:
        if name not in self._signatures:
            return None
        return OpenClFunction(self._queue, self._program, name, self._signatures[name])


def _kernel_argument(argument: Argument) -> Any:
    if isinstance(argument, Local):
        return cl.LocalMemory(argument.nbytes)
    blocks = (_MappedBlock, _SharedBlock, _DeviceBlock, _SimulatedBlock)
    if isinstance(argument, Pointer) and isinstance(argument.block, blocks):
        return argument.block.buffer(argument.offset)
    return argument
