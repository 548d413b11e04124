"""The rules of ATen's ops that look up or scatter by an index."""

import math
from collections.abc import Sequence

import numpy as np

from kernelgate.references._formula.graph import Node, as_node
from kernelgate.references._torch.rules.context import Call, rule
from kernelgate.references._torch.rules.products import dot
from kernelgate.references._torch.values import (
    UntraceableError,
    Value,
    concatenate,
    f,
    if_certain,
    multiply,
    unknown,
    with_size,
)

PUTS = ("index_put", "_index_put_impl", "_unsafe_index_put")


def _noted(call: Call, index: Value, length: int) -> Value:
    """Note what an index points into, so that an operand behind it gets valid values."""
    call.notes.indexes.append((index.node, length))
    return index


def _taken(table: Value, dim: int, index: Value) -> Value:
    """Look up along a dimension, with an index that broadcasts against the others. One out of range is not judged."""
    length = table.shape[dim]
    shape = np.broadcast_shapes(with_size(table.shape, dim, 1), index.shape)
    taken = Value(table.node, shape).along("take", dim, None, index.node, number=length).node
    is_valid = (index.node >= 0) & (index.node < length)
    return Value(if_certain(index.node, f.where(is_valid, taken, unknown())), shape)


def _cropped(x: Value, shape: Sequence[int], but: int | None = None) -> Value:
    for dim, size in enumerate(shape):
        x = x if dim == but else x.narrow(dim, 0, size)
    return x


def _at_least_1d(x: Value) -> Value:
    return x if x.shape else x.reshape(1)


@rule("gather")
def _gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, index = _at_least_1d(x), _at_least_1d(index)
    dim %= len(x.shape)
    return _taken(_cropped(x, index.shape, but=dim), dim, _noted(call, index, x.shape[dim]))


@rule("index_select")
def _index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    x = _at_least_1d(x)
    along = index.reshape(*with_size((1,) * len(x.shape), dim, index.size))
    return _taken(x, dim, _noted(call, along, x.shape[dim]))


@rule("embedding")
def _embedding(call: Call, table: Value, index: Value, *options: object) -> Value:
    return _index_select(call, table, 0, index)


def _flat_index(call: Call, x: Value, indexes: Sequence[Value | None]) -> tuple[list[int], Value]:
    """Return the dimensions that some tensors index, and the one index into all of them together."""
    given = {dim: index for dim, index in enumerate(indexes) if index is not None}
    flat: Node | None = None
    for dim, index in given.items():
        node = _noted(call, index, x.shape[dim]).node
        from_start = f.where(node < 0, node + x.shape[dim], node)
        flat = from_start if flat is None else flat * x.shape[dim] + from_start
    assert flat is not None
    return list(given), Value.of(flat, np.broadcast_shapes(*(index.shape for index in given.values())))


def _start_of(dims: Sequence[int]) -> int:
    """Return where the index's own dimensions come in the result: in place if the indexed ones are adjacent."""
    return dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0


def _as_rows(x: Value, dims: Sequence[int]) -> Value:
    """Arrange a tensor as (before, indexed, after), in the order that its indexed result has."""
    others, start = [dim for dim in range(len(x.shape)) if dim not in dims], _start_of(dims)
    parts = others[:start], dims, others[start:]
    in_order = x.permute([dim for part in parts for dim in part])
    return in_order.reshape(*(math.prod(x.shape[dim] for dim in part) for part in parts))


@rule("index", "_unsafe_index")
def _index(call: Call, x: Value, indexes: Sequence[Value | None]) -> Value:
    dims, index = _flat_index(call, x, indexes)
    return _taken(_as_rows(x, dims), 1, index.reshape(1, -1, 1))


def _scattered(call: Call, x: Value, index: Value, source: Value, how: str | None) -> Value:
    """Scatter along the last dimension. `how` is None to overwrite, or "add", "amax" or "amin"."""
    hits = f.equal(index.reshape(*index.shape[:-1], 1, index.shape[-1]).node, Value.counting((x.shape[-1], 1)).node)
    terms = source.reshape(*source.shape[:-1], 1, source.shape[-1])
    shape = (*x.shape, source.shape[-1])

    def over_hits(kind: str, node: Node, otherwise: float) -> Node:
        return Value.of(f.where(hits, node, otherwise), shape).along(kind, -1).reshape(*x.shape).node

    if how == "add" and index.size < source.size and len(x.shape) == 3 and x.shape[0] == 1:
        # One index for whole rows, as in an embedding's gradient. A matrix product needs no array of all the terms.
        chosen = Value.of(hits, (1, 1, *shape[-2:]))
        return Value(x.node + dot(call, chosen, terms, skips_zeros=True).node, x.shape)
    if how == "add":
        return Value(x.node + over_hits("sum", terms.node, 0), x.shape)
    largest, least = over_hits("max", terms.node, -math.inf), -over_hits("max", -terms.node, -math.inf)
    if how is not None:
        return Value(f.maximum(x.node, largest) if how == "amax" else f.minimum(x.node, least), x.shape)
    # Where an index repeats, any of its values may win. If one is NaN, so are both of these.
    any_of = f.where(f.isnan(largest) & (over_hits("sum", as_node(1), 0) > 1), unknown(), f.either(least, largest))
    return Value(f.where(over_hits("max", as_node(1), 0), any_of, x.node), x.shape)


def _put_rows(call: Call, x: Value, dims: Sequence[int], index: Value, source: Value, how: str | None) -> Value:
    """Scatter whole rows, where `source` has the shape that indexing would give."""
    rows = _as_rows(x, dims)
    values = source.reshape(rows.shape[0], index.size, rows.shape[2]).permute([0, 2, 1])
    result = _scattered(call, rows.permute([0, 2, 1]), index.reshape(1, 1, -1), values, how).permute([0, 2, 1])
    others, start = [dim for dim in range(len(x.shape)) if dim not in dims], _start_of(dims)
    order = [*others[:start], *dims, *others[start:]]
    return result.reshape(*(x.shape[dim] for dim in order)).permute(np.argsort(order).tolist())


@rule(*PUTS)
def _index_put(
    call: Call, x: Value, indexes: Sequence[Value | None], source: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    dims, index = _flat_index(call, x, indexes)
    others, start = [size for dim, size in enumerate(x.shape) if dim not in dims], _start_of(dims)
    shape = (*others[:start], *index.shape, *others[start:])
    return _put_rows(call, x, dims, index, Value.of(source.node, shape), "add" if accumulate else None)


@rule("index_add")
def _index_add(call: Call, x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    x, scaled = _at_least_1d(x), source if alpha == 1 else Value(multiply(source.node, alpha), source.shape)
    return _put_rows(call, x, [dim % len(x.shape)], _noted(call, index, x.shape[dim]), scaled, "add")


@rule("scatter")
def _scatter(call: Call, x: Value, dim: int, index: Value, source: Value | float, reduce: str | None = None) -> Value:
    if reduce not in (None, "add", "amax", "amin"):
        raise UntraceableError(f"scatters with reduce={reduce!r}")
    x, index = _at_least_1d(x), _at_least_1d(index)
    dim %= len(x.shape)
    for other, size in enumerate(index.shape):
        if other != dim and size < x.shape[other]:
            changed = _scatter(call, x.narrow(other, 0, size), dim, index, source, reduce)
            return concatenate([changed, x.narrow(other, size, x.shape[other])], other)
    values = _cropped(_at_least_1d(source), index.shape) if isinstance(source, Value) else Value.of(source, index.shape)
    order = [*(other for other in range(len(x.shape)) if other != dim), dim]
    moved = (each.permute(order) for each in (x, _noted(call, index, x.shape[dim]), values))
    return _scattered(call, next(moved), next(moved), next(moved), reduce).permute(np.argsort(order).tolist())


@rule("scatter_add")
def _scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(call, x, dim, index, source, "add")


@rule("scatter_reduce")
def _scatter_reduce(
    call: Call, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    if not include_self:
        raise UntraceableError("scatters with include_self=False")
    return _scatter(call, x, dim, index, source, "add" if reduce == "sum" else reduce)
