"""Host memory between unmapped pages, for devices that run on the CPU."""

import contextlib
import ctypes
import mmap
import os

import numpy as np

from kernelgate.references._formats import Array
from kernelgate.runners._api.device import Block, Placement
from kernelgate.runners._api.limits import round_up
from kernelgate.runners._api.rows import HostRows

# Address space is free, and a wide unmapped region also stops a store that is many rows astray.
_UNMAPPED_BYTES = 16 << 20
_PROT_NONE = 0

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Pages:
    """A mapping of which only the first bytes after an unmapped region can be touched."""

    def __init__(self, capacity: int) -> None:
        try:
            mapping = mmap.mmap(-1, capacity + 2 * _UNMAPPED_BYTES, flags=mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError(f"{capacity} bytes cannot be mapped") from None
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.capacity = capacity
        self.memory = np.frombuffer(mapping, np.uint8)
        self._open = 0
        self._protect(0, self.memory.size, _PROT_NONE)

    def open(self, nbytes: int) -> None:
        if nbytes != self._open:
            access = mmap.PROT_READ | mmap.PROT_WRITE if nbytes > self._open else _PROT_NONE
            self._protect(_UNMAPPED_BYTES + min(nbytes, self._open), abs(nbytes - self._open), access)
            self._open = nbytes

    def _protect(self, start: int, nbytes: int, access: int) -> None:
        if _libc.mprotect(self.memory.ctypes.data + start, nbytes, access):
            raise MemoryError(os.strerror(ctypes.get_errno()))


class HostBlock(Block):
    """A block of host memory, for any device that runs on the CPU."""

    def __init__(self, nbytes: int, placement: Placement, alignment: int, recycled: Block | None) -> None:
        guard = mmap.PAGESIZE if placement is Placement.GUARDED else 0
        mapped = round_up(max(nbytes, 1), mmap.PAGESIZE) + 2 * guard
        self.before = (mapped - nbytes) // alignment * alignment if placement is Placement.AT_END else guard
        self.nbytes = nbytes
        self.after = mapped - self.before - nbytes
        # Faulting in fresh pages would cost more than most launches.
        pages = recycled._pages if isinstance(recycled, HostBlock) else None
        self._pages: _Pages = pages if pages and pages.capacity >= mapped else _Pages(mapped + _UNMAPPED_BYTES)
        self._pages.open(mapped)
        self._start = _UNMAPPED_BYTES + self.before
        self.address = self._pages.memory.ctypes.data + self._start

    def write(self, offset: int, data: Array) -> None:
        self.read(offset, data.size)[:] = data

    def fill_words(self, offset: int, count: int, word: int) -> None:
        self.read(offset, 2 * count).view(np.uint16).fill(word)

    def read(self, offset: int, nbytes: int) -> Array:
        return self._pages.memory[self._start + offset : self._start + offset + nbytes]

    def rows(self, count: int) -> HostRows:
        return HostRows(self.read(0, self.nbytes).reshape(count, -1))
