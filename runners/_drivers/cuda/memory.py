"""Guarded blocks on an NVIDIA GPU."""

import ctypes
import functools
import weakref
from typing import Any, ClassVar

import numpy as np
from cuda.bindings import driver

from kernelgate.references._formats import Array
from kernelgate.runners._api.device import MOST_GUARD_BYTES, Block, Placement, guard_bytes
from kernelgate.runners._api.limits import round_up
from kernelgate.runners._api.rows import LEAST_BYTES
from kernelgate.runners._errors import DeviceLostError

# Enough for any block that has a mirror, and its guards.
_SMALL_BYTES = LEAST_BYTES + 2 * MOST_GUARD_BYTES
_MOST_COPIED_WORDS = MOST_GUARD_BYTES // 2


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


def pinned(nbytes: int) -> int:
    """Return the address of host memory that the GPU can use too. Allocating it is slow, so it is never freed."""
    return int(call(driver.cuMemHostAlloc, nbytes, driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP))


@functools.cache
def _pinned_words(word: int) -> int:
    address = pinned(2 * _MOST_COPIED_WORDS)
    np.ctypeslib.as_array((ctypes.c_uint16 * _MOST_COPIED_WORDS).from_address(address)).fill(word)
    return address


class _Allocation:
    """Each free waits for the device. So all small allocations have one size, and are kept for the next.

    One that `is_exact` is not, since a sanitizer reports only what lies outside every allocation.
    """

    #: By device.
    _unused: ClassVar[dict[int, list[int]]] = {}

    def __init__(self, least: int, device_index: int, *, is_exact: bool) -> None:
        is_small = least <= _SMALL_BYTES and not is_exact
        self.capacity = _SMALL_BYTES if is_small else least
        unused = self._unused.setdefault(device_index, []) if is_small else None
        self.address = unused.pop() if unused else int(call(driver.cuMemAlloc, self.capacity))
        weakref.finalize(self, driver.cuMemFree if unused is None else unused.append, self.address).atexit = False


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
        self,
        nbytes: int,
        placement: Placement,
        alignment: int,
        recycled: Block | None,
        device_index: int,
        *,
        is_exact: bool = False,
    ) -> None:
        guard = guard_bytes(nbytes)
        self.nbytes = nbytes
        self.before = 0 if placement is Placement.AT_START else guard
        self.after = -nbytes % alignment if placement is Placement.AT_END else guard
        whole = self.before + nbytes + self.after
        kept = recycled._allocation if isinstance(recycled, CudaBlock) else None
        is_fenced = placement is not Placement.GUARDED
        if kept is None or kept.capacity < whole or (is_fenced and not isinstance(kept, _FencedAllocation)):
            kept = (
                _FencedAllocation(whole, device_index)
                if is_fenced
                else _Allocation(whole, device_index, is_exact=is_exact)
            )
        self._allocation: _Allocation | _FencedAllocation = kept
        self.address = kept.address + self.before
        if placement is Placement.AT_END:
            self.address += kept.capacity - whole

    def write(self, offset: int, data: Array) -> None:
        call(driver.cuMemcpyHtoD, self.address + offset, data.ctypes.data, data.size)

    def fill_words(self, offset: int, count: int, word: int) -> None:
        if count <= _MOST_COPIED_WORDS:
            # A fill is a kernel, and among several processes each kernel waits for a turn. A copy does not.
            call(driver.cuMemcpyHtoDAsync, self.address + offset, _pinned_words(word), 2 * count, 0)
        else:
            call(driver.cuMemsetD16Async, self.address + offset, word, count, 0)

    def read(self, offset: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            call(driver.cuMemcpyDtoH, data.ctypes.data, self.address + offset, nbytes)
        return data
