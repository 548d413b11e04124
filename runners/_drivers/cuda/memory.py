"""Guarded blocks on an NVIDIA GPU."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from cuda.bindings import driver

from kernelgate.references._formats import Array
from kernelgate.runners._api.device import MOST_GUARD_BYTES, Block, Placement, guard_bytes
from kernelgate.runners._api.limits import round_up
from kernelgate.runners._errors import DeviceLostError

# Enough for a small block and its guards.
_PINNED_BYTES = 3 * MOST_GUARD_BYTES
_FOR_ALL_DEVICES = driver.CU_MEMHOSTALLOC_PORTABLE


def call(function: Any, *arguments: object) -> Any:
    """Call the driver, and return the result. Any failure but a lack of memory leaves the context unusable."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the device is out of memory")
    if status:
        reason = "out-of-bounds" if status == driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS else "crash"
        raise DeviceLostError(reason, f"the device stopped with {status.name}")
    return results[0] if results else None


@functools.cache
def libcuda() -> ctypes.CDLL:
    """Return the driver's library, for the few calls that cuda-python cannot make as we need them."""
    return ctypes.CDLL("libcuda.so.1")


class _Pinned:
    """Host memory that a copy can fill while Python goes on. Allocating it is slow, so none is ever freed."""

    _free: ClassVar[list[int]] = []

    @classmethod
    def take(cls) -> tuple[int, Array]:
        """Return the address of `_PINNED_BYTES`, and those bytes. They are used again once no array views them."""
        address = cls._free.pop() if cls._free else int(call(driver.cuMemHostAlloc, _PINNED_BYTES, _FOR_ALL_DEVICES))
        memory = (ctypes.c_uint8 * _PINNED_BYTES).from_address(address)
        weakref.finalize(memory, cls._free.append, address)
        return address, np.ctypeslib.as_array(memory)


@functools.cache
def _pinned_words(word: int) -> tuple[int, Array]:
    address, data = _Pinned.take()
    data.view(np.uint16).fill(word)
    return address, data


class _Allocation:
    def __init__(self, least: int) -> None:
        # A sweep's sizes ascend, and each free waits for the device.
        self.capacity = capacity = max(least, _PINNED_BYTES)
        self.address = int(call(driver.cuMemAlloc, capacity))
        weakref.finalize(self, driver.cuMemFree, self.address).atexit = False


class _FencedAllocation:
    """Memory in the middle of a reserved range of addresses, whose ends stay unmapped."""

    def __init__(self, least: int, device_index: int) -> None:
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device_index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = int(call(driver.cuMemGetAllocationGranularity, properties, minimum))
        self.capacity = round_up(least, page)
        memory = call(driver.cuMemCreate, self.capacity, properties, 0)
        reserved = int(call(driver.cuMemAddressReserve, self.capacity + 2 * page, 0, 0, 0))
        self.address = reserved + page
        call(driver.cuMemMap, self.address, self.capacity, 0, memory, 0)
        call(driver.cuMemRelease, memory)  # The mapping keeps it.
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = properties.location.type, device_index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call(driver.cuMemSetAccess, self.address, self.capacity, [access], 1)
        weakref.finalize(self, _unmap, reserved, page, self.capacity).atexit = False


def _unmap(reserved: int, page: int, capacity: int) -> None:
    driver.cuMemUnmap(reserved + page, capacity)
    driver.cuMemAddressFree(reserved, capacity + 2 * page)


class CudaBlock(Block):
    address: int

    def __init__(
        self, nbytes: int, placement: Placement, alignment: int, recycled: Block | None, device_index: int
    ) -> None:
        guard = guard_bytes(nbytes)
        self.nbytes = nbytes
        self.before = 0 if placement is Placement.AT_START else guard
        self.after = -nbytes % alignment if placement is Placement.AT_END else guard
        whole = self.before + nbytes + self.after
        kept = recycled._allocation if isinstance(recycled, CudaBlock) else None
        is_fenced = placement is not Placement.GUARDED
        if kept is None or kept.capacity < whole or (is_fenced and not isinstance(kept, _FencedAllocation)):
            kept = _FencedAllocation(whole, device_index) if is_fenced else _Allocation(whole)
        self._allocation: _Allocation | _FencedAllocation = kept
        self._pinned: tuple[int, Array] | None = recycled._pinned if isinstance(recycled, CudaBlock) else None
        self.address = kept.address + self.before
        if placement is Placement.AT_END:
            self.address += kept.capacity - whole

    def write(self, offset: int, data: Array) -> None:
        call(driver.cuMemcpyHtoD, self.address + offset, data.ctypes.data, data.size)

    def fill_words(self, offset: int, count: int, word: int) -> None:
        if 2 * count <= _PINNED_BYTES:
            # A fill is a kernel, and among several processes each kernel waits for a turn. A copy does not.
            call(driver.cuMemcpyHtoDAsync, self.address + offset, _pinned_words(word)[0], 2 * count, 0)
        else:
            call(driver.cuMemsetD16Async, self.address + offset, word, count, 0)

    def read(self, offset: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            call(driver.cuMemcpyDtoH, data.ctypes.data, self.address + offset, nbytes)
        return data

    def staging(self) -> tuple[Array, Callable[[], object]] | None:
        if (whole := self._pinned_whole()) is None:
            return None
        address, data = whole
        return data, lambda: call(driver.cuMemcpyHtoDAsync, self.address - self.before, address, data.size, 0)

    def start_reading(self) -> Callable[[], Array]:
        if (whole := self._pinned_whole()) is None:
            return super().start_reading()
        address, data = whole
        call(driver.cuMemcpyDtoHAsync, address, self.address - self.before, data.size, 0)

        def wait() -> Array:
            call(driver.cuStreamSynchronize, 0)
            return data

        return wait

    def _pinned_whole(self) -> tuple[int, Array] | None:
        """Return pinned memory for all of a small block and its guards, with its address."""
        whole = self.before + self.nbytes + self.after
        if not 0 < whole <= _PINNED_BYTES:
            return None
        address, pinned = self._pinned = self._pinned or _Pinned.take()
        return address, pinned[:whole]
