"""Pack small integers into bytes."""

import numpy as np

from kernelgate.references._formats import Array


def packed(codes: Array, width: int, *, shift: int = 0, apart: int = 1) -> Array:
    """Pack `width` bits of each code, from bit `shift` up, into bytes along the last axis.

    The codes that share a byte are `apart` places from each other. The first goes in the byte's lowest bits.
    """
    *rows, length = codes.shape
    count = 8 // width
    groups = codes.view(np.uint8).reshape(*rows, length // (count * apart), count, apart)
    result = np.zeros(groups[..., 0, :].shape, np.uint8)
    for place in range(count):
        result |= (groups[..., place, :] >> shift & 2**width - 1) << place * width
    return result.reshape(*rows, length // count)


def padded(array: Array, rows: int, columns: int) -> Array:
    """Add zeros until the last two axes are multiples of these sizes."""
    extra = [(0, -size % step) for size, step in zip(array.shape[-2:], (rows, columns), strict=True)]
    return np.pad(array, [(0, 0)] * (array.ndim - 2) + extra)


def transposed(array: Array) -> Array:
    """Return a dense copy with the last two axes swapped."""
    return np.ascontiguousarray(array.swapaxes(-1, -2))
