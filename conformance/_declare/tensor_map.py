"""`kg.tensor_map`, which describes an operand to the Tensor Memory Accelerator."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgate.runners._api.device import DeviceArray, Pointer
from kernelgate.runners._api.tensor_maps import SWIZZLE_BYTES, TYPE_BITS, TensorMap

_USAGE = "write kg.tensor_map(x, box=(64, 64), swizzle=128), with a size in the box for each axis of x"


def tensor_map(
    x: Pointer,
    box: Sequence[int],
    *,
    swizzle: int = 0,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dtype: Any = None,
) -> TensorMap:
    """Make the argument for a `CUtensorMap` parameter, with which a kernel copies boxes of an operand.

    Give `box` in the operand's own order of axes, with the innermost last. The kernel's coordinates run the other way,
    with the innermost first. `swizzle` is 0, 32, 64 or 128 bytes. Elements past an edge are loaded as zeros.

    To view the memory in another way, give `shape`, `strides` in elements, or a NumPy `dtype`. Scratch and `x.at(...)`
    always need `shape` and `dtype`.

    The check fails with `tensor-map` on a chip before `sm_90`, and if the map breaks a rule of `cuda.h`. These rules
    are the ones that are usually broken:

    - A map has 1 to 5 axes, each of 1 to 2^32 elements.
    - Its address and each stride in bytes are multiples of 16.
    - The box has 1 to 256 elements along each axis. Its innermost axis is a multiple of 16 bytes, and is no wider than
      the swizzle.

    For anything else, such as an interleave or a packed type, call cuda-python's `cuTensorMapEncodeTiled` with `x.ptr`,
    and pass the `CUtensorMap` that it returns. Gate 5 answers that call itself, so it still needs no driver. For that
    to work outside the launcher's module, write `driver.cuTensorMapEncodeTiled(...)` and do not import the name. Maps
    for im2col do need a driver.
    """
    if not isinstance(x, Pointer):
        raise TypeError(f"kg.tensor_map takes an operand or scratch, not a {type(x).__name__}")
    if isinstance(x, DeviceArray):
        dtype = x.dtype if dtype is None else dtype
        if shape is None and np.dtype(dtype).itemsize == x.dtype.itemsize:
            shape, strides = x.shape, x.strides if strides is None else strides
    if shape is None or dtype is None:
        raise ValueError("kg.tensor_map needs shape= and dtype= for scratch, x.at(...), or a type of another size")
    if swizzle not in SWIZZLE_BYTES:
        raise ValueError(f"kg.tensor_map takes a swizzle of 0, 32, 64 or 128 bytes, not {swizzle!r}")
    sizes, dtype = _innermost_first("shape", shape), np.dtype(dtype)
    dense = tuple(math.prod(sizes[:axis]) for axis in range(len(sizes)))
    pitches = dense if strides is None else _innermost_first("strides", strides)
    if pitches and pitches[0] != 1:
        raise ValueError(f"a tensor map's innermost stride must be 1, not {pitches[0]}")
    # TMA only copies, so a type that it does not know, such as FP8, goes as an integer of its size.
    kind = dtype.name if dtype.name in TYPE_BITS else f"uint{8 * dtype.itemsize}"
    if kind not in TYPE_BITS:
        raise ValueError(f"a tensor map takes elements of 1, 2, 4 or 8 bytes, not {dtype}")
    made = TensorMap(
        data_type=list(TYPE_BITS).index(kind),
        address=int(x.ptr),
        sizes=sizes,
        strides=tuple(pitch * dtype.itemsize for pitch in pitches[1:]),
        box=_innermost_first("box", box),
        steps=(1,) * len(sizes),
        swizzle=SWIZZLE_BYTES.index(swizzle),
    )
    made.check()
    return made


def _innermost_first(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, reversed(sizes)))
    except TypeError:
        raise TypeError(f"{name}={sizes!r} is not a tuple of integers; {_USAGE}") from None
