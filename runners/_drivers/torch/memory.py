"""Guarded blocks, and rows of bytes, in the memory of PyTorch's GPUs."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import cast

import numpy as np
import torch

from kernelgate.references._formats import Array
from kernelgate.runners._api.device import Block, Mirror, Mirrors, guard_bytes
from kernelgate.runners._api.rows import Rows
from kernelgate.runners._errors import is_out_of_memory

# What a comparison may take for its temporaries.
_CHUNK_BYTES = 1 << 28
#: An integer type of each size in bytes.
INTEGER_TYPES = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


@contextlib.contextmanager
def allocating() -> Iterator[None]:
    """Turn PyTorch's out-of-memory error into `MemoryError`."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError("the device is out of memory") from None
        raise


def signed(word: int) -> int:
    """Return the int16 that has the bits of an unsigned 16-bit word."""
    return word - (word >> 15 << 16)


class TensorBlock(Block):
    """A block that lies, with its guards, in one tensor of bytes."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes
        self.before = guard_bytes(nbytes)
        self.after = self.before + -nbytes % 16
        with allocating():
            self.storage = torch.empty(self.before + nbytes + self.after, dtype=torch.uint8, device=device)
        if device.type == "cuda":
            self.address = self.storage.data_ptr() + self.before

    def part(self, offset: int, nbytes: int) -> torch.Tensor:
        """Return a view of some bytes. A negative offset is in the guard before the data."""
        return self.storage[self.before + offset : self.before + offset + nbytes]

    def write(self, offset: int, data: Array) -> None:
        self.part(offset, data.size).copy_(_on_host(data))

    def fill_words(self, offset: int, count: int, word: int) -> None:
        self.part(offset, 2 * count).view(torch.int16).fill_(signed(word))

    def read(self, offset: int, nbytes: int) -> Array:
        return np.asarray(self.part(offset, nbytes).cpu().numpy())

    @cached_property
    def pinned(self) -> torch.Tensor:
        """Host memory for a copy of `storage`."""
        # Scratch is made within a launcher, and read outside its mode.
        with allocating(), torch.inference_mode(False):
            return torch.empty(self.storage.shape, dtype=torch.uint8, device="cpu", pin_memory=True)


class TensorMirrors(Mirrors):
    """A block has the same mirror in every launch, since a PyTorch launcher is always waited for."""

    def __init__(self, wait: Callable[[], None]) -> None:
        self._wait = wait

    def memory_for(self, block: Block) -> Array:
        assert isinstance(block, TensorBlock)
        return np.asarray(block.pinned.numpy())

    def send(self, mirrors: Sequence[Mirror]) -> None:
        for block in _blocks(mirrors):
            block.storage.copy_(block.pinned, non_blocking=True)

    def fetch(self, mirrors: Sequence[Mirror]) -> Callable[[], None]:
        for block in _blocks(mirrors):
            block.pinned.copy_(block.storage, non_blocking=True)
        return self._wait


def _blocks(mirrors: Sequence[Mirror]) -> list[TensorBlock]:
    return [cast(TensorBlock, block) for block, _ in mirrors]


class TensorRows(Rows):
    """The rows of a contiguous 2-D tensor of any type."""

    def __init__(self, matrix: torch.Tensor) -> None:
        self._bytes = matrix.view(torch.uint8)
        self.count, self.row_bytes = self._bytes.shape

    def read(self) -> Array:
        return np.asarray(self._bytes.cpu().numpy())

    def holding(self, matrix: Array) -> "TensorRows":
        with allocating():
            return TensorRows(_on_host(matrix).to(self._bytes.device))

    def gathering(self, entries: Array, inner: Mapping[int, Array]) -> "TensorRows":
        with allocating():
            tensor = _on_host(entries.view(f"i{entries.itemsize}")).to(self._bytes.device)
            for axis in sorted(inner, reverse=True):
                tensor = tensor.index_select(axis, self._index(inner[axis]))
        return TensorRows(tensor.reshape(-1).view(torch.uint8).view(-1, self.row_bytes))

    def with_axis_first(self, shape: tuple[int, ...], axis: int) -> "TensorRows":
        with allocating():
            return TensorRows(self._elements(shape).movedim(axis, 0).contiguous().view(shape[axis], -1))

    def as_tensor(self, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
        elements = self._elements(shape).permute(*order)
        return elements.view(torch.int8) if elements.dtype == torch.uint8 else elements

    def taken(self, index: Array) -> "TensorRows":
        with allocating():
            return TensorRows(self._bytes.index_select(0, self._index(index)))

    def fill(self, source: "TensorRows", index: Array) -> None:
        ours, theirs = self._as_words(source)
        torch.index_select(theirs, 0, self._index(index), out=ours)

    def unlike(self, other: "TensorRows", index: Array) -> Array:
        ours, theirs = self._as_words(other)
        step = max(1, _CHUNK_BYTES // self.row_bytes)
        with allocating():
            chunks = zip(ours.split(step), self._index(index).split(step), strict=True)
            unlike = [(rows != theirs.index_select(0, chosen)).any(dim=1) for rows, chosen in chunks]
        return np.asarray(torch.cat(unlike).cpu().numpy())

    def _elements(self, shape: Sequence[int]) -> torch.Tensor:
        return self._bytes.view(-1).view(INTEGER_TYPES[self._bytes.numel() // math.prod(shape)]).view(*shape)

    def _index(self, index: Array) -> torch.Tensor:
        return _on_host(index.astype(np.int64)).to(self._bytes.device)

    def _as_words(self, other: "TensorRows") -> tuple[torch.Tensor, torch.Tensor]:
        """Return both matrices as the widest integers that their row size and offsets allow."""
        sizes = self.row_bytes | self._bytes.storage_offset() | other._bytes.storage_offset()
        # The lowest set bit is the largest power of two that divides all three.
        word = INTEGER_TYPES[min(8, sizes & -sizes)]
        return self._bytes.view(word), other._bytes.view(word)


def _on_host(array: Array) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["W", "C"]))
