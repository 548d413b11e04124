"""PyTorch's types, and the conversions between them."""

import torch

from kernelgate.references._formats import FORMATS, Format
from kernelgate.references._formula.graph import Node, combine
from kernelgate.references._torch.rules.elementwise import LEFT_SHIFTS, is_true, truncate, wrapped
from kernelgate.references._torch.values import UntraceableError, f


def torch_type(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.dtype_name)
    return dtype


def format_of(dtype: torch.dtype) -> Format:
    """Return the format of an operand's type."""
    for format in FORMATS.values():
        if format.name != "u4" and getattr(torch, format.dtype_name, None) == dtype:
            return format
    raise UntraceableError(f"has an operand of type {dtype}, which is none of {', '.join(FORMATS)}")


def converted(x: Node, source: torch.dtype, target: torch.dtype) -> Node:
    """Convert a value. A rounding to 16 bits is left to whatever reads it, since a kernel may leave it out."""
    if source == target or source == torch.bool:
        return x
    if target == torch.bool:
        return is_true(x)
    if not target.is_floating_point:
        return truncate(x) if source.is_floating_point else within_type(x, target, "")
    if target.itemsize > 1:
        return x
    format = format_of(target)
    rounded = combine("round", x, format=format)
    if format.has_infinity:
        return rounded
    # What overflows is NaN in some of PyTorch's kernels, and the largest value in others.
    return f.where(abs(x) > format.largest, f.either(rounded, f.where(x > 0, format.largest, format.lowest)), rounded)


def within_type(x: Node, dtype: torch.dtype, op: str) -> Node:
    """Wrap an integer around if it has 8 bits or comes from a shift. Other results seldom overflow on purpose."""
    if dtype.is_floating_point or dtype == torch.bool or not (dtype.itemsize == 1 or op in LEFT_SHIFTS):
        return x
    return wrapped(x, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
