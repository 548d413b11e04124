"""The rules of ATen's ops that only move or make data. Views need none."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelgate.references._formats import Array
from kernelgate.references._torch.rules.context import RULES, Call, rule
from kernelgate.references._torch.values import Sizes, Value, concatenate, padded, unknown

#: The ops that put each element of their result there from an argument, or make it zero.
COPYING = frozenset(
    {
        *("constant_pad_nd", "flip", "rev", "roll", "repeat", "tril", "triu", "diag_embed", "im2col"),
        *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
        *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
        *(f"{kind}_{form}" for kind in ("slice", "select", "diagonal") for form in ("scatter", "backward")),
        *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    }
)
#: The ops of `RULES` that round nothing.
MOVING = frozenset({"cat", "stack", "clone", "_unsafe_view", "reshape", "lift_fresh_copy"})


class _Source(NamedTuple):
    """Stands for a tensor among an op's arguments."""

    shape: Sizes


def copied(op: Any, call: Call, *arguments: Any) -> Value:
    """Apply one of `COPYING`. Running it on tensors of indexes shows where each element comes from."""
    fill = 0
    if op is torch.ops.aten.constant_pad_nd.default:
        arguments, fill = arguments[:2], arguments[2]
    sources = [each.reshape(-1) for each in arguments if isinstance(each, Value)]
    described = tuple(_Source(each.shape) if isinstance(each, Value) else _frozen(each) for each in arguments)
    joined = concatenate([Value.of(fill, (1,)), *sources], 0)
    return joined.moved(_picked, call.shape, str(op), described, repeats=math.prod(call.shape) > joined.size)


def _frozen(argument: Any) -> Any:
    return tuple(argument) if isinstance(argument, list) else argument


def _picked(joined: Array, name: str, arguments: tuple[Any, ...]) -> Array:
    origins = _origins(name, arguments)
    return joined.reshape(-1).take(origins, 0).reshape(padded(origins.shape))


@functools.lru_cache(maxsize=8)
def _origins(name: str, arguments: tuple[Any, ...]) -> Array:
    """Run an op on tensors that count their elements from 1."""
    given, start = [], 1
    for each in arguments:
        if isinstance(each, _Source):
            count = math.prod(each.shape)
            each = torch.arange(start, start + count, dtype=torch.float64, device="cpu").reshape(each.shape)
            start += count
        given.append(each)
    op = functools.reduce(getattr, name.split("."), torch.ops)
    return np.asarray(op(*given).numpy(), np.intp)


@rule("cat")
def _cat(call: Call, values: Sequence[Value], dim: int = 0) -> Value:
    return concatenate([value for value in values if value.size], dim)


@rule("stack")
def _stack(call: Call, values: Sequence[Value], dim: int = 0) -> Value:
    shape = [1 if at == dim % len(call.shape) else size for at, size in enumerate(call.shape)]
    return concatenate([value.reshape(*shape) for value in values], dim)


@rule("clone", "_unsafe_view", "reshape", "lift_fresh_copy")
def _same(call: Call, x: Value, *others: object) -> Value:
    return x


@rule("arange")
def _arange(call: Call, *limits: float) -> Value:
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else 1
    counted = Value.counting(call.shape)
    scaled = counted.node if step == 1 else counted.node * step
    return Value.of(scaled + start if start else scaled, call.shape)


@rule("iota")
def _iota(call: Call, length: int, start: int, step: int) -> Value:
    return _arange(call, start, 0, step)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(call: Call, *arguments: Any) -> Value:
    value = arguments[-1]
    return Value.of(value.node if isinstance(value, Value) else value, call.shape)


def _filled(fill: int | None, call: Call, *others: object) -> Value:
    return Value.of(unknown() if fill is None else fill, call.shape)


_FILLS = {
    0: ("zeros", "zeros_like", "new_zeros", "zero"),
    1: ("ones", "ones_like", "new_ones"),
    None: ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"),
}
RULES |= {name: functools.partial(_filled, fill) for fill, names in _FILLS.items() for name in names}
