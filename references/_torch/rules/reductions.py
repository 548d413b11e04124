"""The rules of ATen's reductions, scans, sorts, softmaxes and norms.

Softmax and the norms are not decomposed, since their own intervals allow the online and Welford algorithms.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kernelgate.references._formats import F32
from kernelgate.references._formula.graph import Node, Term, as_node
from kernelgate.references._torch.rules.context import Call, rule
from kernelgate.references._torch.rules.elementwise import is_true
from kernelgate.references._torch.values import Sizes, Value, concatenate, f, multiply, unknown, with_size

Dims = int | Sequence[int] | None


def reduced(kind: str, x: Value, dims: Dims) -> Value:
    """Reduce along some dimensions, or along all if none is given. Each keeps a size of 1."""
    listed = _listed(x, dims)
    if len(listed) == 1:
        return x.along(kind, listed[0])
    return x.last(listed).along(kind, -1).reshape(*(1 if dim in listed else size for dim, size in enumerate(x.shape)))


def _listed(x: Value, dims: Dims) -> list[int]:
    given = [dims] if isinstance(dims, int) else list(dims or range(len(x.shape)))
    return sorted({dim % len(x.shape) for dim in given}) if x.shape else []


def _negated(x: Value) -> Value:
    return Value(-x.node, x.shape)


def _plain(kind: str, *, negated: bool = False) -> Callable[..., Value]:
    """Return the rule of a reduction that is one step, perhaps of the negated values."""

    def apply(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
        if x.size == 0:
            return Value.of(0 if kind == "sum" else unknown(), call.shape)
        result = reduced(kind, _negated(x) if negated else x, dims).reshape(*call.shape)
        return _negated(result) if negated and kind == "max" else result

    return apply


for _kind in ("sum", "mean", "logsumexp", "argmax"):
    rule(_kind)(_plain(_kind))
rule("amax")(_plain("max"))
rule("amin")(_plain("max", negated=True))
rule("argmin")(_plain("argmax", negated=True))


def _extreme(call: Call, x: Value, dim: Dims | Value, *, negated: bool) -> Value | tuple[Value, Value]:
    if isinstance(dim, Value):
        return Value.of((f.minimum if negated else f.maximum)(x.node, dim.node), call.shape)
    values = _plain("max", negated=negated)(call, x, dim)
    return values if dim is None else (values, _plain("argmax", negated=negated)(call, x, dim))


@rule("max")
def _max(call: Call, x: Value, dim: Dims | Value = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    return _extreme(call, x, dim, negated=False)


@rule("min")
def _min(call: Call, x: Value, dim: Dims | Value = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    return _extreme(call, x, dim, negated=True)


@rule("any")
def _any(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _plain("max")(call, Value(is_true(x.node), x.shape), dims)


@rule("all")
def _all(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _plain("max", negated=True)(call, Value(is_true(x.node), x.shape), dims)


@rule("cumsum")
def _cumsum(call: Call, x: Value, dim: int) -> Value:
    return x.along("cumsum", dim, None)


def _scan(x: Value, dim: int, join: Callable[[Node, Node], Node]) -> Value:
    """Join each prefix, by doubling. Each of its elements is used once, so it has the roundings of a chain."""
    length, stride = x.shape[dim] if x.shape else 1, 1
    while stride < length:
        earlier, later = x.narrow(dim, 0, length - stride), x.narrow(dim, stride, length)
        x = concatenate([x.narrow(dim, 0, stride), Value(join(earlier.node, later.node), later.shape)], dim)
        stride *= 2
    return x


@rule("cumprod")
def _cumprod(call: Call, x: Value, dim: int) -> Value:
    products = _scan(x, dim, multiply)
    # A kernel may take any run of the factors first. If that can underflow, an infinity before it gives NaN.
    least = _scan(Value(f.minimum(abs(x.node), 1), x.shape), dim, multiply)
    may_be_nan = (least.node < F32.smallest_normal) & (abs(products.node) > F32.largest)
    return Value(f.either(products.node, f.where(may_be_nan, math.nan, products.node)), x.shape)


@rule("prod")
def _prod(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    rows = x.last(_listed(x, dims))
    return _cumprod(call, rows, -1).narrow(-1, rows.shape[-1] - 1, rows.shape[-1]).reshape(*call.shape)


@rule("cummax")
def _cummax(call: Call, x: Value, dim: int) -> tuple[Value, Value]:
    return _scan(x, dim, f.maximum), Value.of(unknown(), x.shape)


@rule("cummin")
def _cummin(call: Call, x: Value, dim: int) -> tuple[Value, Value]:
    return _scan(x, dim, f.minimum), Value.of(unknown(), x.shape)


@rule("topk")
def _topk(
    call: Call, x: Value, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Value, Value]:
    """Return the values in order even where they need not be, since a formula has one right answer."""
    return _ranked(x, k, dim, largest=largest, is_stable=False)


@rule("sort")
def _sort(
    call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    return _ranked(x, x.shape[dim] if x.shape else 1, dim, largest=descending, is_stable=bool(stable))


def _ranked(x: Value, count: int, dim: int, *, largest: bool, is_stable: bool) -> tuple[Value, Value]:
    """Return the first values in order, and their indexes. NaN is the largest, and ties have no order unless stable."""
    if not x.shape:
        return x, Value.of(0, ())
    length = x.shape[dim]
    keys = x if largest else Value(f.where(f.isnan(x.node), -math.inf, -x.node), x.shape)
    # The value after the last shows whether that one is tied.
    seen = min(count + 1, length)
    values, places = (
        keys.along(kind, dim, size, number=size) for kind, size in (("top_values", seen), ("top_places", count))
    )
    if not is_stable and seen > 1:
        before, after = values.narrow(dim, 0, seen - 1), values.narrow(dim, 1, seen)
        is_apart = Value((before.node > after.node) | (f.isnan(before.node) & ~f.isnan(after.node)), before.shape)
        end = Value.of(1, with_size(x.shape, dim, 1))
        sides = (concatenate(parts, dim).narrow(dim, 0, count).node for parts in ([end, is_apart], [is_apart, end]))
        places = Value(f.where(next(sides) & next(sides), places.node, unknown()), places.shape)
    values = values.narrow(dim, 0, count)
    if largest:
        return values, places
    # +Inf and NaN had the same key, and NaN comes last.
    nans = Value(f.isnan(x.node), x.shape).along("top_values", dim, length, number=length)
    is_nan = nans.moved(np.flip, nans.shape, nans.axis(dim)).narrow(dim, 0, count).node
    is_unordered = (values.node <= -math.inf) & nans.along("max", dim).node
    return Value(f.where(is_nan, math.nan, -values.node), values.shape), Value(
        f.where(is_unordered, unknown(), places.node), places.shape
    )


@rule("_softmax")
def _softmax(call: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return x.along("softmax", dim, None)


@rule("_safe_softmax")
def _safe_softmax(call: Call, x: Value, dim: int, dtype: object = None) -> Value:
    """Return a softmax that is 0 for a row of nothing but -Inf."""
    return x.along("weights", dim, None, as_node(1), format=F32)


@rule("_log_softmax")
def _log_softmax(call: Call, x: Value, dim: int, half_to_float: bool = False) -> Value:
    return Value(x.node - x.along("logsumexp", dim).node, x.shape)


def _moments(x: Value, dims: Dims) -> tuple[Value, Value]:
    return reduced("running_mean", x, dims), reduced("variance", x, dims)


@rule("var_mean")
def _var_mean(
    call: Call, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    mean, variance = _moments(x, dims)
    count, lost = x.size // mean.size, 1 if correction is None else correction
    if lost:
        variance = Value(variance.node * (count / (count - lost) if count > lost else math.inf), variance.shape)
    return variance.reshape(*call.shape), mean.reshape(*call.shape)


@rule("var")
def _var(call: Call, x: Value, dims: Dims = None, correction: float | None = None, keepdim: bool = False) -> Value:
    return _var_mean(call, x, dims, correction)[0]


def _normalised(x: Value, mean: Value, variance: Value, eps: float) -> tuple[Value, Value, Value]:
    """Return x less its mean and over its deviation, with that mean and the deviation's inverse."""
    inverse = f.rsqrt(variance.node + eps)
    return Value((x.node - mean.node) * inverse, x.shape), mean, Value(inverse, variance.shape)


def _affine(x: Value, weight: Value | None, bias: Value | None, shape: Sizes) -> Value:
    node: Term = x.node if weight is None else multiply(x.node, weight.reshape(*shape).node)
    return Value.of(node if bias is None else node + bias.reshape(*shape).node, x.shape)


def _by_channel(x: Value) -> Sizes:
    return (x.shape[1], *[1] * (len(x.shape) - 2))


@rule("native_layer_norm")
def _layer_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    normed, mean, inverse = _normalised(x, *_moments(x, range(-len(shape), 0)), eps)
    return _affine(normed, weight, bias, tuple(shape)), mean, inverse


@rule("native_group_norm")
def _group_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Value, Value, Value]:
    rows = x.reshape(batch, groups, -1)
    normed, mean, inverse = _normalised(rows, *_moments(rows, -1), eps)
    return _affine(normed.reshape(*x.shape), weight, bias, _by_channel(x)), mean, inverse


@rule("native_batch_norm")
def _batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Value, Value, Value]:
    """Return a batch norm. The running statistics that it updates are no outputs, and keep their values."""
    if training:
        moments = _moments(x, [0, *range(2, len(x.shape))])
    else:
        moments = running_mean.reshape(*_by_channel(x)), running_variance.reshape(*_by_channel(x))
    normed, mean, inverse = _normalised(x, *moments, eps)
    return _affine(normed, weight, bias, _by_channel(x)), mean, inverse
