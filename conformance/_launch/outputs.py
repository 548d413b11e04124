"""An output as a launch left it. A large one stays on its device until someone needs all of it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kernelgate.references._formats import Array, bits_of
from kernelgate.runners._api.rows import LEAST_BYTES, Rows
from kernelgate.runners._memory.guarded import as_bytes, first_difference

_CHUNK_ELEMENTS = 1 << 16


class Stored:
    """An output on the host. It is valid until the next launch, unless it came from `kept`."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape = array.shape

    def as_tensor(self) -> object:
        """View its bits as a tensor of signed integers, if PyTorch holds it."""
        return None

    def kept(self) -> "Stored":
        """Copy it, so that it outlasts the next launch."""
        return Stored(self.array.copy())

    def has_bytes_of(self, other: "Stored") -> bool:
        return first_difference(as_bytes(self.array), as_bytes(other.array)) is None

    def distinct(self, axis: int, indices: Array) -> tuple[Array, "Stored"]:
        """Find the positions along an axis that do not repeat an earlier one with the same input row.

        `indices` gives each position's input row. Return those positions, and what they hold.
        """
        bits = np.moveaxis(bits_of(self.array), axis, 0)
        step = max(1, _CHUNK_ELEMENTS * len(bits) // bits.size)

        def unlike(firsts: Array) -> Array:
            chunks = (bits[at : at + step] != bits[firsts[at : at + step]] for at in range(0, len(bits), step))
            return np.concatenate([chunk.reshape(len(chunk), -1).any(axis=1) for chunk in chunks])

        positions = _distinct_positions(indices, unlike)
        return positions, self if len(positions) == len(indices) else Stored(self.array.take(positions, axis))


class StoredRows(Stored):
    """An output on its device.

    `order` lists the output's axes as they lie in the device's memory. `rows` has a row for each index of the first of
    those, or else a single row for the whole output.
    """

    def __init__(self, rows: Rows, shape: tuple[int, ...], dtype: np.dtype[Any], order: Sequence[int] = ()) -> None:
        self._rows = rows
        self._dtype = dtype
        self._order = list(order or range(len(shape)))
        self.shape = shape

    @cached_property
    def array(self) -> Array:  # type: ignore[override]
        array = self._rows.read().view(self._dtype).reshape(self._device_shape)
        return array if self._order == sorted(self._order) else array.transpose(np.argsort(self._order)).copy()

    def as_tensor(self) -> object:
        return self._rows.as_tensor(self._device_shape, np.argsort(self._order).tolist())

    def kept(self) -> Stored:
        try:
            return StoredRows(self._rows.taken(np.arange(self._rows.count)), self.shape, self._dtype, self._order)
        except MemoryError:
            return super().kept()

    def has_bytes_of(self, other: Stored) -> bool:
        if isinstance(other, StoredRows) and other._arrangement == self._arrangement:
            return not self._rows.unlike(other._rows, np.arange(self._rows.count)).any()
        return super().has_bytes_of(other)

    def distinct(self, axis: int, indices: Array) -> tuple[Array, Stored]:
        rows, order = self._rows_along(axis), [axis, *(other for other in self._order if other != axis)]
        if rows is None:
            return super().distinct(axis, indices)
        positions = _distinct_positions(indices, lambda firsts: rows.unlike(rows, firsts))
        # A copy of most of them would cost more than judging some twice.
        if 2 * len(positions) > len(indices):
            return np.arange(len(indices)), self
        shape = (*self.shape[:axis], len(positions), *self.shape[axis + 1 :])
        return positions, StoredRows(rows.taken(positions), shape, self._dtype, order)

    @property
    def _arrangement(self) -> tuple[object, ...]:
        """What two outputs must share for the device to compare them row by row."""
        return type(self._rows), self._rows.count, self._order

    @property
    def _device_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self._order)

    def _rows_along(self, axis: int) -> Rows | None:
        """Return it as one row for each index of an axis, or None if the host should do the comparing."""
        rows = self._rows
        if self._order[0] == axis and rows.count == self.shape[axis]:
            return rows
        if rows.count * rows.row_bytes < LEAST_BYTES:
            return None
        try:
            return rows.with_axis_first(self._device_shape, self._order.index(axis))
        except MemoryError:
            return None


def _distinct_positions(indices: Array, unlike: Callable[[Array], Array]) -> Array:
    positions, starts = np.arange(len(indices)), np.full(indices.max(initial=0) + 1, len(indices))
    np.minimum.at(starts, indices, positions)
    firsts = starts[indices]
    is_first = firsts == positions
    return positions if is_first.all() else np.flatnonzero(is_first | unlike(firsts))
