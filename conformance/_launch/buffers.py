"""Operands in guarded buffers: laying them out before a launch, and reading them back after it."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgate._launch.outputs import Stored, StoredRows
from kernelgate.references._formats import Array
from kernelgate.runners._api.device import Block, Device, Mirror, Placement
from kernelgate.runners._api.rows import LEAST_BYTES, LEAST_ROW_BYTES, Rows
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._memory.gathered import GatheredInput, Input, as_array
from kernelgate.runners._memory.guarded import GuardedBuffer, Poison, as_bytes, first_difference

# Padding in multiples of this leaves every row as aligned as it is in a dense operand.
_PITCH_BYTES = 128
#: A layout that no declaration names: dense, with its end on an alignment boundary, so that its start may be off one.
FLUSH = "flush"
_NO_BYTES = np.empty(0, np.uint8)


@dataclass(frozen=True)
class Layout:
    """Where an array's elements lie in its buffer. `offset` and `strides` count elements."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    @functools.lru_cache(maxsize=256)
    def of(cls, shape: tuple[int, ...], dtype: np.dtype[Any], kinds: tuple[str, ...] = (), slot: int = 0) -> "Layout":
        """Lay an array out: dense, unless `kinds` holds "offset", "strided" or `FLUSH`. Padding varies by slot."""
        offset = 1 if "offset" in kinds else 0
        if FLUSH in kinds:
            offset = -math.prod(shape) % (_PITCH_BYTES // math.gcd(_PITCH_BYTES, dtype.itemsize))
        padding = 0
        if "strided" in kinds:
            padding = (slot + 1) * max(1, _PITCH_BYTES // dtype.itemsize) + offset
        strides = [1] * len(shape)
        for axis in reversed(range(len(shape) - 1)):
            strides[axis] = strides[axis + 1] * shape[axis + 1] + padding
        return cls(shape, dtype, tuple(strides), offset)

    @functools.cached_property
    def nbytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize if all(self.shape) else 0

    @functools.cached_property
    def has_gaps(self) -> bool:
        return self.nbytes > math.prod(self.shape) * self.dtype.itemsize

    def view(self, data: Array) -> Array:
        """View the array within a buffer's bytes."""
        if not self.has_gaps:
            return data.view(self.dtype).reshape(self.shape)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * self.dtype.itemsize, strides)


def row_count(shape: tuple[int, ...], itemsize: int) -> int | None:
    """Decide how many rows a device splits an array into. None means that the array is small enough for the host."""
    nbytes = math.prod(shape) * itemsize
    if nbytes < LEAST_BYTES:
        return None
    return shape[0] if nbytes // shape[0] >= LEAST_ROW_BYTES else 1


@dataclass(frozen=True)
class Placed:
    """A buffer ready for one launch, and what it was given, if anything: bytes, or unique rows and their indices."""

    name: str
    buffer: GuardedBuffer
    layout: Layout
    rows: Rows | None
    given: Array | tuple[Rows, Array] | None

    def stored(self, layout: Layout) -> Stored:
        """Return what it holds after the launch. `layout` differs from its own for an output written over an input."""
        if self.rows is not None and self.rows.count in (1, layout.shape[0]):
            return StoredRows(self.rows, layout.shape, layout.dtype)
        return Stored(layout.view(self.buffer.contents()))

    def check(self, *, writable: bool) -> None:
        """Raise `KernelFaultError` if the launch wrote to a guard, between rows, or to an input."""
        if where := self.buffer.guard_overwrite():
            raise KernelFaultError("guard-written", f"the kernel wrote outside {self.name}, {where}")
        given = self.given
        if given is None or (writable and not self.layout.has_gaps):
            return
        if isinstance(given, tuple):
            assert self.rows is not None
            if not self.rows.unlike(*given).any():
                return
            given = as_bytes(given[0].read()[given[1]])
        contents = self.buffer.contents()
        if writable:
            contents = contents.copy()
            self.layout.view(contents)[...] = self.layout.view(given)
        changed = first_difference(contents, given)
        if changed is not None and writable:
            raise KernelFaultError(
                "guard-written", f"the kernel wrote between the rows of {self.name}, at byte {changed}"
            )
        if changed is not None:
            element = changed // self.layout.dtype.itemsize
            raise KernelFaultError("input-changed", f"the kernel changed its input {self.name}, at element {element}")


class Buffers:
    """Keeps each name's buffer for as long as launches ask for the same size and place."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._kept: dict[str, tuple[Placement, Block]] = {}
        self._is_proven = False

    def slot(self, name: str) -> int:
        """Return a buffer's index, which gives it a poison and a padding of its own."""
        return list(self._kept).index(name) if name in self._kept else len(self._kept)

    def place(
        self, name: str, layout: Layout, data: Input | None, poison: Poison, placement: Placement, alignment: int
    ) -> Placed:
        """Poison a buffer and write its data, which has the layout's shape or, for scratch, is any bytes.

        If it has a mirror, the device gets them only from `send`.
        """
        buffer, poison = self._buffer(name, layout, placement, alignment), poison.for_type(layout.dtype)
        count = None if layout.has_gaps else row_count(layout.shape, layout.dtype.itemsize)
        rows = self._device.rows(buffer.block, count) if count else None
        if rows is not None and not self._is_proven:
            rows.prove_comparison()
            self._is_proven = True
        if rows is not None and data is not None and data.shape == layout.shape:
            if not isinstance(data, GatheredInput):
                data = GatheredInput(data, np.arange(rows.count))
            elif rows.count != len(data.indices):
                data = GatheredInput(data.entries[None], np.zeros(1, np.intp), data.one_axis_later())
            source = rows.gathering(data.entries, data.inner)
            buffer.prepare(poison, layout.nbytes)
            rows.fill(source, data.indices)
            return Placed(name, buffer, layout, rows, (source, data.indices))
        given = None if data is None else as_bytes(as_array(data))[: layout.nbytes]
        if layout.has_gaps:
            given = poison.pattern(self.slot(name), layout.nbytes)
            if data is not None:
                layout.view(given)[...] = as_array(data)
        elif given is not None and buffer.mirror is not None:
            # Before this launch is checked, `pack` may fill the same array for the next.
            given = given.copy()
        buffer.load(poison, _NO_BYTES if given is None else given)
        return Placed(name, buffer, layout, rows, given)

    def send(self, placed: Iterable[Placed]) -> None:
        if self._device.mirrors and (mirrors := _mirrors_of(placed)):
            self._device.mirrors.send(mirrors)

    def fetch(self, placed: Iterable[Placed]) -> Callable[[], None]:
        """Start to copy the mirrored buffers back, and return a function that waits for the launch and for them."""
        mirrors = self._device.mirrors
        return mirrors.fetch(_mirrors_of(placed)) if mirrors else self._device.synchronize

    def _buffer(self, name: str, layout: Layout, placement: Placement, alignment: int) -> GuardedBuffer:
        kept_placement, block = self._kept.get(name, (None, None))
        if block is None or (block.nbytes, kept_placement) != (layout.nbytes, placement):
            block = self._device.allocate(layout.nbytes, placement, max(alignment, layout.dtype.alignment), block)
            self._kept[name] = (placement, block)
        mirrors = self._device.mirrors if layout.nbytes < LEAST_BYTES else None
        return GuardedBuffer(block, self.slot(name), mirrors.memory_for(block) if mirrors else None)


def _mirrors_of(placed: Iterable[Placed]) -> list[Mirror]:
    return [(each.buffer.block, each.buffer.mirror) for each in placed if each.buffer.mirror is not None]
