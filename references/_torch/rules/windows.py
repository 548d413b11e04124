"""The rules of convolutions and pools, forward and backward. Each gathers windows, and then reduces them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from kernelgate.references._arrays.array import beside, taken
from kernelgate.references._formats import Array
from kernelgate.references._formula.graph import Literal, Node, combine
from kernelgate.references._torch.rules.context import RULES, Call, rule
from kernelgate.references._torch.rules.products import dot
from kernelgate.references._torch.rules.reductions import reduced
from kernelgate.references._torch.values import RANK, Sizes, Value, concatenate, f, multiply, with_size

# How much of one sample's windows is gathered at a time. All at once would take many times the input's memory.
_CHUNK_ELEMENTS = 1 << 17
# A GPU has room for more, and each part costs it some hundred launches.
_GPU_FACTOR = 64
_FACTOR = ContextVar("factor", default=1)

#: For each spatial dimension, the input's index by the output's and by the place in the window. -1 is padding.
Tables = list[Array]


@contextlib.contextmanager
def for_gpu() -> Iterator[None]:
    """Trace windows in larger parts. The graph has other steps, and gives the same intervals."""
    token = _FACTOR.set(_GPU_FACTOR)
    try:
        yield
    finally:
        _FACTOR.reset(token)


def has_windows(nodes: Iterable[Node]) -> bool:
    return any(node.move and node.move.function is _gathered for node in nodes)


def _sliding(
    inputs: Sizes, outputs: Sizes, window: Sequence[int], *geometry: Sequence[int], transposed: bool = False
) -> Tables:
    """Return the tables of a window that slides. `geometry` is its strides, paddings and dilations."""
    tables = []
    for dim, (length, count) in enumerate(zip(inputs, outputs, strict=True)):
        size, stride, padding, dilation = (each[dim % len(each)] for each in (window, *geometry))
        at, offsets = np.arange(count)[:, None], np.arange(size) * dilation - padding
        if transposed:
            index = np.where((at - offsets) % stride == 0, (at - offsets) // stride, -1)
        else:
            index = at * stride + offsets
        tables.append(np.where((index >= 0) & (index < length), index, -1))
    return tables


def _adaptive(inputs: Sizes, outputs: Sizes) -> Tables:
    tables = []
    for length, count in zip(inputs, outputs, strict=True):
        at = np.arange(count)[:, None]
        starts, stops = at * length // count, -(-(at + 1) * length // count)
        index = starts + np.arange((stops - starts).max())
        tables.append(np.where(index < stops, index, -1))
    return tables


def _inverted(tables: Tables, inputs: Sizes) -> Tables:
    """Return tables that list, for each index of the input, the outputs whose windows hold it."""
    inverses = []
    for table, length in zip(tables, inputs, strict=True):
        outputs, places = np.nonzero(table >= 0)
        order = np.argsort(table[outputs, places], kind="stable")
        held = table[outputs, places][order]
        ranks = np.arange(held.size) - np.searchsorted(held, held)
        inverse = np.full((length, ranks.max(initial=0) + 1), -1)
        inverse[held, ranks] = outputs[order]
        inverses.append(inverse)
    return inverses


def _flat_index(tables: Sequence[Array], inputs: Sizes, start: int, stop: int, array: Array) -> Array:
    """Return the flat index of each place of some windows, where `array` is. Padding points just past its end."""
    positions = np.unravel_index(np.arange(start, stop), [len(table) for table in tables])
    index, is_padding = np.zeros((stop - start, 1), np.intp), np.zeros((stop - start, 1), bool)
    for table, at, length in zip(tables, positions, inputs, strict=True):
        rows = beside(array, table[at][:, None, :])
        index = (index[:, :, None] * length + rows).reshape(stop - start, -1)
        is_padding = (is_padding[:, :, None] | (rows < 0)).reshape(stop - start, -1)
    return np.where(is_padding, math.prod(inputs), index)


def _gathered(array: Array, tables: tuple[Literal, ...], inputs: Sizes, start: int, stop: int) -> Array:
    index = _flat_index([table.array for table in tables], inputs, start, stop, array).ravel()
    return taken(array, index, RANK - 2).reshape(*array.shape[:-2], stop - start, -1)


def _windows(x: Value, tables: Tables, groups: int, padding: float, like: int | None = None) -> Iterator[Value]:
    """Yield the windows of some output positions at a time, as (batch, group, position, place and channel).

    The parts are those of a tensor with `like` channels, if that is given.
    """
    batch, channels, *inputs = x.shape
    by_place = x.reshape(batch, groups, channels // groups, math.prod(inputs)).permute([0, 1, 3, 2])
    if _has_padding(tables):
        by_place = concatenate([by_place, Value.of(padding, with_size(by_place.shape, 2, 1))], 2)
    count, places = (math.prod(table.shape[axis] for table in tables) for axis in (0, 1))
    step, literals = (
        max(1, _FACTOR.get() * _CHUNK_ELEMENTS // (places * (like or channels))),
        tuple(map(Literal, tables)),
    )
    for start in range(0, count, step):
        stop = min(start + step, count)
        shape = (batch, groups, stop - start, places * channels // groups)
        yield by_place.moved(_gathered, shape, literals, tuple(inputs), start, stop, repeats=True)


def _has_padding(tables: Tables) -> bool:
    return any((table < 0).any() for table in tables)


def _convolved(call: Call, x: Value, weight: Value, tables: Tables, groups: int, *, transposed: bool) -> Value:
    grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    by_output = grouped.permute([0, 2, 3, 1] if transposed else [0, 1, 3, 2])
    right = by_output.reshape(1, groups, by_output.shape[1], 1, -1)
    parts = [
        # A kernel may multiply by the padding or skip it.
        dot(call, part.reshape(x.shape[0], groups, 1, *part.shape[2:]), right, skips_zeros=_has_padding(tables))
        for part in _windows(x, tables, groups, 0)
    ]
    return concatenate(parts, -1).reshape(x.shape[0], groups * by_output.shape[1], *map(len, tables))


@rule("convolution")
def _convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    tables = _sliding(x.shape[2:], call.shape[2:], weight.shape[2:], stride, padding, dilation, transposed=transposed)
    result = _convolved(call, x, weight, tables, groups, transposed=transposed)
    if bias is None:
        return result
    return Value(result.node + bias.reshape(-1, *[1] * len(tables)).node, result.shape)


@rule("convolution_backward")
def _convolution_backward(
    call: Call,
    gradient: Value,
    x: Value,
    weight: Value,
    bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Value, Value, Value]:
    geometry = (weight.shape[2:], stride, padding, dilation)
    back = _sliding(gradient.shape[2:], x.shape[2:], *geometry, transposed=not transposed)
    of_x = _convolved(call, gradient, weight, back, groups, transposed=not transposed)
    # The weight's gradient sums, over the batch and all positions, one side times the other's windows.
    plain, windowed = (x, gradient) if transposed else (gradient, x)
    tables = _sliding(windowed.shape[2:], plain.shape[2:], *geometry)
    windows = concatenate(list(_windows(windowed, tables, groups, 0)), 2)
    left = windows.last([0, 2]).reshape(groups, 1, windows.shape[-1], -1)
    right = plain.last([0, *range(2, len(plain.shape))]).reshape(groups, weight.shape[0] // groups, 1, -1)
    by_place = dot(call, left, right, skips_zeros=_has_padding(tables)).reshape(weight.shape[0], -1, weight.shape[1])
    of_bias = reduced("sum", gradient, [0, *range(2, len(gradient.shape))])
    return of_x, by_place.permute([0, 2, 1]).reshape(*weight.shape), of_bias


def _planes(x: Value, rank: int) -> Value:
    """Give a pool's tensor a batch dimension, if it has none."""
    return x.reshape(-1, *x.shape[-rank - 1 :])


def _pooled(x: Value, tables: Tables, kind: str, padding: float) -> Value:
    x = _planes(x, len(tables))
    parts = [part.along(kind, -1) for part in _windows(x, tables, x.shape[1], padding)]
    return concatenate(parts, 2).reshape(*x.shape[:2], *map(len, tables))


def _max_pooled(x: Value, tables: Tables) -> tuple[Value, Value]:
    """Return each window's maximum, and its flat index: that of the first, or of the last NaN."""
    planes = _planes(x, len(tables))
    inputs, largest, indexes = planes.shape[2:], [], []
    positions = _windows(Value.counting((1, 1, *inputs)), tables, 1, math.inf, planes.shape[1])
    for values, at in zip(_windows(planes, tables, planes.shape[1], -math.inf), positions, strict=True):
        largest.append(values.along("max", -1))
        ties = Value(f.where(values.node >= largest[-1].node, -at.node, -math.inf), values.shape)
        nans = Value(f.where(f.isnan(values.node), at.node, -1), values.shape)
        index = f.where(f.isnan(largest[-1].node), nans.along("max", -1).node, -ties.along("max", -1).node)
        indexes.append(Value(index, largest[-1].shape))
    return concatenate(largest, 2), concatenate(indexes, 2)


def _max_pooled_backward(gradient: Value, x: Value, indexes: Value, tables: Tables) -> Value:
    rank = len(tables)
    inverse, channels = _inverted(tables, x.shape[-rank:]), x.shape[-rank - 1]
    sides = (
        _windows(_planes(side, rank), inverse, channels, padding) for side, padding in ((gradient, 0), (indexes, -1))
    )
    parts, start = [], 0
    for incoming, chosen in zip(*sides, strict=True):
        own = Value.counting((incoming.shape[2], 1)).node + start
        terms = f.where(f.equal(chosen.node, own), incoming.node, 0)
        parts.append(Value(terms, incoming.shape).along("sum", -1))
        start += incoming.shape[2]
    return concatenate(parts, 2)


def _pool_tables(
    rank: int, x: Sizes, y: Sizes, window: Sequence[int], stride: Sequence[int], *rest: Sequence[int]
) -> Tables:
    return _sliding(x[-rank:], y[-rank:], window, stride or window, *rest)


def _max_pool(
    rank: int,
    call: Call,
    x: Value,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[Value, Value]:
    return _max_pooled(x, _pool_tables(rank, x.shape, call.shape, window, stride, padding, dilation))


def _max_pool_backward(rank: int, call: Call, gradient: Value, x: Value, *arguments: Any) -> Value:
    *geometry, _, indexes = arguments
    return _max_pooled_backward(gradient, x, indexes, _pool_tables(rank, x.shape, gradient.shape, *geometry))


def _average_geometry(rank: int, x: Sizes, y: Sizes, *arguments: Any) -> tuple[Tables, Node]:
    """Return an average pool's tables, and the inverse of each window's divisor."""
    window, stride, padding, _, counts_padding, divisor = arguments
    tables = counted = _pool_tables(rank, x, y, window, stride, padding, [1])
    if divisor:
        return tables, combine("reciprocal", divisor)
    if counts_padding:
        with_padding = tuple(size + 2 * padding[dim % len(padding)] for dim, size in enumerate(x[-rank:]))
        counted = _pool_tables(rank, with_padding, y, window, stride, [0], [1])
    return tables, _inverse_counts(counted)


def _inverse_counts(tables: Tables) -> Node:
    counts = [(table >= 0).sum(1) for table in tables]
    if all((each == each[0]).all() for each in counts):
        return combine("reciprocal", math.prod(int(each[0]) for each in counts))
    return combine("reciprocal", Value.literal(functools.reduce(np.multiply.outer, counts)).node)


def _averaged(x: Value, tables: Tables, scale: Node) -> Value:
    sums = _pooled(x, tables, "sum", 0)
    return Value(multiply(sums.node, scale), sums.shape)


def _averaged_backward(gradient: Value, x: Value, tables: Tables, scale: Node) -> Value:
    shares = Value(multiply(gradient.node, scale), gradient.shape)
    return _pooled(shares, _inverted(tables, x.shape[-len(tables) :]), "sum", 0)


def _average_pool(rank: int, call: Call, x: Value, *arguments: Any) -> Value:
    return _averaged(x, *_average_geometry(rank, x.shape, call.shape, *arguments))


def _average_pool_backward(rank: int, call: Call, gradient: Value, x: Value, *arguments: Any) -> Value:
    return _averaged_backward(gradient, x, *_average_geometry(rank, x.shape, gradient.shape, *arguments))


def _adaptive_average_pool(rank: int, call: Call, x: Value, size: object) -> Value:
    tables = _adaptive(x.shape[-rank:], call.shape[-rank:])
    return _averaged(x, tables, _inverse_counts(tables))


def _adaptive_average_pool_backward(rank: int, call: Call, gradient: Value, x: Value) -> Value:
    tables = _adaptive(x.shape[-rank:], gradient.shape[-rank:])
    return _averaged_backward(gradient, x, tables, _inverse_counts(tables))


def _adaptive_max_pool(rank: int, call: Call, x: Value, size: object) -> tuple[Value, Value]:
    return _max_pooled(x, _adaptive(x.shape[-rank:], call.shape[-rank:]))


def _adaptive_max_pool_backward(rank: int, call: Call, gradient: Value, x: Value, indexes: Value) -> Value:
    return _max_pooled_backward(gradient, x, indexes, _adaptive(x.shape[-rank:], gradient.shape[-rank:]))


_POOLS: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_average_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_average_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
}
RULES |= {name.format(rank): partial(pool, rank) for name, pool in _POOLS.items() for rank in (2, 3)}
