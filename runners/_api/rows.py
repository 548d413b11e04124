"""Large operands as rows of bytes, which a device copies and compares without sending them to the host."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from kernelgate.references._formats import Array

#: Below these sizes, of a whole operand and of one row, plain copies to and from the host are as quick.
LEAST_BYTES = 1 << 21
LEAST_ROW_BYTES = 1 << 10
_SELF_TEST_ROW_BYTES = 20_001
# To copy so few takes less time than a call through ctypes.
_COPIED_BYTES = 1 << 15

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


def have_same_bytes(a: Array, b: Array) -> bool:
    """Tell whether two contiguous arrays hold the same bytes."""
    if a.nbytes <= _COPIED_BYTES:
        return a.tobytes() == b.tobytes()
    return a.nbytes == b.nbytes and not _memcmp(a.ctypes.data, b.ctypes.data, a.nbytes)


def take_along(array: Array, indices: Mapping[int, Array]) -> Array:
    """Take some indices along each of several axes."""
    # Shrinking axes first, and then inner ones, keeps the intermediates small and the last copy contiguous.
    for axis in sorted(indices, key=lambda axis: (len(indices[axis]) > array.shape[axis], -axis)):
        array = array.take(indices[axis], axis)
    return array


class Rows(ABC):
    """A matrix of bytes in a device's memory.

    An `index` argument has one entry for each of these rows, which is a row number in the other matrix.
    """

    count: int
    row_bytes: int

    @abstractmethod
    def read(self) -> Array:
        """Return the bytes as a matrix on the host. It may be a view."""

    @abstractmethod
    def holding(self, matrix: Array) -> Self:
        """Return new rows on the same device, holding `matrix`, which must not change while they are in use."""

    @abstractmethod
    def taken(self, index: Array) -> Self:
        """Return a copy of the rows that `index` lists."""

    @abstractmethod
    def fill(self, source: Self, index: Array) -> None:
        """Overwrite each row `i` with row `index[i]` of `source`."""

    @abstractmethod
    def unlike(self, other: Self, index: Array) -> Array:
        """Return, for each row `i`, whether it differs in any byte from row `index[i]` of `other`."""

    def gathering(self, entries: Array, inner: Mapping[int, Array]) -> Self:
        """Return new rows of this length, holding `entries` with the `inner` indices taken along each of their axes."""
        whole = np.ascontiguousarray(take_along(entries, inner))
        return self.holding(whole.reshape(-1).view(np.uint8).reshape(-1, self.row_bytes))

    def with_axis_first(self, shape: tuple[int, ...], axis: int) -> Self | None:
        """View these bytes as an array of `shape`, and return a copy with one row for each index of `axis`.

        Return None if the host would do that as quickly.
        """
        return None

    def as_tensor(self, shape: Sequence[int], order: Sequence[int]) -> object:
        """View these bytes as a PyTorch tensor of signed integers, of `shape` and then permuted, if they are one."""
        return None

    def prove_comparison(self) -> None:
        """Raise unless copying and comparing detect one flipped bit. Verdicts on large operands depend on that."""
        matrix = np.resize(np.arange(251, dtype=np.uint8), (3, _SELF_TEST_ROW_BYTES))
        index = np.array([2, 0, 2, 1])
        corrupted = matrix[index]
        corrupted[2, -1] ^= 1
        unlike = self.holding(corrupted).unlike(self.holding(matrix).taken(index), np.arange(4))
        if unlike.tolist() != [False, False, True, False]:
            raise RuntimeError(f"{type(self).__name__} does not copy or compare rows rightly on this device")


class HostRows(Rows):
    """Rows in host memory."""

    def __init__(self, matrix: Array) -> None:
        self._matrix = matrix
        self.count, self.row_bytes = matrix.shape

    def read(self) -> Array:
        return self._matrix

    def holding(self, matrix: Array) -> "HostRows":
        return HostRows(np.ascontiguousarray(matrix))

    def taken(self, index: Array) -> "HostRows":
        return HostRows(self._matrix.take(index, axis=0))

    def fill(self, source: "HostRows", index: Array) -> None:
        # In its default mode, NumPy would go through a second buffer.
        source._matrix.take(index, axis=0, out=self._matrix, mode="clip")

    def unlike(self, other: "HostRows", index: Array) -> Array:
        pairs = zip(self._addresses(np.arange(self.count)), other._addresses(index), strict=True)
        return np.array([_memcmp(ours, theirs, self.row_bytes) for ours, theirs in pairs], bool)

    def _addresses(self, index: Array) -> list[int]:
        addresses: list[int] = (self._matrix.ctypes.data + index.astype(np.int64) * self.row_bytes).tolist()
        return addresses
