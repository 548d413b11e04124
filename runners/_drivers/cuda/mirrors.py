"""Copy small blocks to and from an NVIDIA GPU with a kernel, so that many launches can be queued and waited for once.

While a copy engine works, the GPU turns to another process, and each turn takes a third of a millisecond. A queue of
nothing but kernels runs in one turn. It also keeps its order: when a launch faults, the copies of those before it have
arrived, and a counter in host memory tells which launch it was.
"""

import ctypes
import itertools
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from cuda.bindings import driver

from kernelgate.references._formats import Array
from kernelgate.runners._api.device import Block, Mirror, Mirrors
from kernelgate.runners._api.limits import round_up
from kernelgate.runners._api.scheduler import Original
from kernelgate.runners._drivers.cuda.memory import call, pinned
from kernelgate.runners._errors import DeviceLostError

# As in mirrors.cu.
_MOST_COPIES = 16
_COPY = struct.Struct("3Q")
_THREADS = 256
_BYTES_PER_GROUP = 1 << 14
_CHUNK_BYTES = 1 << 23
_ALIGNMENT = 256


class _PinnedMemory:
    """Hands out the parts of a chunk one after another. A chunk is used again once no array views it."""

    def __init__(self) -> None:
        self._unused: list[int] = []
        self._rest = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Array:
        if nbytes > self._rest.size:
            address = self._unused.pop() if self._unused else pinned(_CHUNK_BYTES)
            chunk = (ctypes.c_uint8 * _CHUNK_BYTES).from_address(address)
            weakref.finalize(chunk, self._unused.append, address)
            self._rest = np.ctypeslib.as_array(chunk)
        part, self._rest = self._rest[:nbytes], self._rest[round_up(nbytes, _ALIGNMENT) :]
        return part


class CudaMirrors(Mirrors):
    """Each launch has mirrors of its own. The device's blocks need not be, since the queue keeps its order."""

    def __init__(self, kernel: Original) -> None:
        self._kernel, self._function = kernel, driver.CUfunction(kernel.handle)
        self._copies = ctypes.create_string_buffer(_MOST_COPIES * _COPY.size)
        self._arguments = ctypes.c_void_p(ctypes.addressof(self._copies))
        self._memory = _PinnedMemory()
        #: How many fetches were queued, and how many the device says have ended.
        self._queued, self._ended = 0, ctypes.c_uint32.from_address(pinned(4))
        self._ended.value = 0
        #: What the device may still read or write, each with the number of the fetch after which it no longer does.
        self._in_use: deque[tuple[int, Sequence[Mirror]]] = deque()

    def memory_for(self, block: Block) -> Array:
        return self._memory.take(block.before + block.nbytes + block.after)

    def send(self, mirrors: Sequence[Mirror]) -> None:
        self._in_use.append((self._queued + 1, mirrors))
        self._copy([(_start_of(block), memory.ctypes.data, memory.size) for block, memory in mirrors])

    def fetch(self, mirrors: Sequence[Mirror]) -> Callable[[], None]:
        self._queued += 1
        self._in_use.append((self._queued, mirrors))
        self._copy([(memory.ctypes.data, _start_of(block), memory.size) for block, memory in mirrors])
        call(driver.cuStreamWriteValue32, 0, ctypes.addressof(self._ended), self._queued, 0)
        return partial(self._wait, self._queued)

    def copies_rightly(self, block: Block) -> bool:
        """Tell whether bytes get to a block and back."""
        sent, fetched = self.memory_for(block), self.memory_for(block)
        sent[:], fetched[:] = np.arange(sent.size) % 251, 0
        self.send([(block, sent)])
        self.fetch([(block, fetched)])()
        return np.array_equal(fetched, sent) and np.array_equal(block.read(-block.before, sent.size), sent)

    def _copy(self, copies: Sequence[tuple[int, int, int]]) -> None:
        for start in range(0, len(copies), _MOST_COPIES):
            some = copies[start : start + _MOST_COPIES]
            struct.pack_into(f"{3 * len(some)}Q", self._copies, 0, *itertools.chain(*some))
            groups = (max(nbytes for *_, nbytes in some) // _BYTES_PER_GROUP + 1, len(some), 1)
            sizes = (*groups, _THREADS, 1, 1, 0)
            call(driver.cuLaunchKernel, self._function, *sizes, 0, ctypes.addressof(self._arguments), 0)

    def _wait(self, number: int) -> None:
        while self._ended.value < number:
            (status,) = driver.cuStreamQuery(0)
            # An error may be a later launch's, so the counter is read again.
            if status != driver.CUresult.CUDA_ERROR_NOT_READY and self._ended.value < number:
                call(driver.cuCtxSynchronize)
                raise DeviceLostError("crash", "the device dropped its queued work")
        while self._in_use and self._in_use[0][0] <= number:
            self._in_use.popleft()


def _start_of(block: Block) -> int:
    assert block.address is not None
    return block.address - block.before
