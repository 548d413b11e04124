"""The intervals of an op's outputs: its formula evaluated window by window, and rounded for the store."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kernelgate.references._evaluate.evaluate import (
    HOST,
    Evaluation,
    ExactEvaluation,
    Site,
    Window,
    as_operand,
    region,
    windows,
)
from kernelgate.references._evaluate.exact import Whole
from kernelgate.references._formats import Array, Format
from kernelgate.references._formula.graph import Node
from kernelgate.references._formula.op import Op, Operand, Shape
from kernelgate.references._intervals.accumulator import Accumulator
from kernelgate.references._intervals.arithmetic import Intervals
from kernelgate.references._intervals.elementwise import where
from kernelgate.references._intervals.error_bounds import STRICT, ErrorBounds
from kernelgate.references._intervals.expected import ExactIntegers, Expected
from kernelgate.references._intervals.interval import Interval, any_of, anything, point
from kernelgate.references._intervals.regrouped import RegroupedEvaluation

Blocks = Callable[[Evaluation[Any]], Iterable[tuple[str, Window]]]


def expect(
    op: Op,
    inputs: Mapping[str, Array],
    shape: Shape,
    error_bounds: ErrorBounds = STRICT,
    accumulator: Format | None = None,
    regrouping: Callable[..., RegroupedEvaluation] = RegroupedEvaluation,
    *,
    site: Site = HOST,
    blocks: Blocks | None = None,
    out: Mapping[str, Expected] | None = None,
) -> dict[str, Expected]:
    """Return the intervals of each output, for some `inputs`. Sums run in the op's accumulator, or the one given.

    `blocks` gives each output's windows, in place of a formula's. `out` has arrays to fill, from `empty`.
    """
    evaluation: Evaluation[Any]
    accumulator, regrouped = accumulator or op.accum, None
    if error_bounds.regrouped or op.options.output_bits:
        evaluation = regrouped = regrouping(op, error_bounds, accumulator, inputs, shape)
        interval_of = regrouped.interval
    else:
        evaluation = Evaluation(op, Intervals(error_bounds, Accumulator(accumulator)), inputs, shape)
        interval_of = evaluation.value
    evaluation.site = site

    def decide(node: Node, window: Window) -> Whole:
        value = interval_of(node, window)
        is_known = np.broadcast_to(np.asarray(value.single & ~value.nan), value.low.shape)
        return Whole(np.where(is_known, np.asarray(value.low), 0).astype(np.int64), ~is_known)

    exactly = ExactEvaluation(op, inputs, shape, decide)
    roots = {name: op.store(name)[0] for name in op.outputs}
    expected = dict(
        out or {name: empty(op, name, each.extents(shape), error_bounds, site) for name, each in op.outputs.items()}
    )
    coarse = [output for output in op.outputs.values() if output.format.is_float and op.options.output_bits]
    sizes = {output.name: np.empty(output.extents(shape)) for output in coarse}
    every = ((name, at) for at in windows(op, shape, site) for name in roots)
    for name, window in blocks(evaluation) if blocks else every:
        output, into, root = op.outputs[name], expected[name], roots[name]
        parts: list[tuple[Array, Array]] = []
        if into.integers is None:
            value = interval_of(root, window)
        else:
            exact = _stored_integers(exactly.value(root, window), output.format)
            parts += zip(into.integers, exact, strict=True)
            value = point(exact.wrapped.astype(np.float64))
            if not exact.known.all():
                value = where(point(exact.known.astype(np.float64)), value, interval_of(root, window))
        if regrouped is not None and into.infinite is not None:
            parts.append((into.infinite, regrouped.may_be_infinite(root, window)))
            if name in sizes:
                parts.append((sizes[name], regrouped.value(root, window).size))
        with np.errstate(all="ignore"):
            stored = _stored_range(value, into.roundings)
            parts += [(into.low, stored.low), (into.high, stored.high), (into.nan, stored.nan)]
            parts += [(into.middle, value.middle), (into.radius, value.radius)]
        place = region(output, window)
        for array, part in parts:
            whole = part if part.shape == value.low.shape else np.broadcast_to(part, value.low.shape)
            array[place] = as_operand(op, output, whole)
    return expected | {each.name: _with_fewer_bits(op, each, expected[each.name], sizes[each.name]) for each in coarse}


def empty(op: Op, name: str, extents: tuple[int, ...], error_bounds: ErrorBounds, site: Site) -> Expected:
    """Return an output's intervals, with arrays that are yet to be filled. Only plain floats stay at the `site`."""
    output = op.outputs[name]
    new = site.empty if output.format.is_float and not op.options.output_bits else HOST.empty
    integers = infinite = None
    if name in op.exact_outputs:
        integers = ExactIntegers(*(np.empty(extents, type) for type in (bool, *[output.format.dtype] * 2)))
    elif (error_bounds.regrouped or op.options.output_bits) and output.format.is_float:
        infinite = new(extents, bool)
    low, high, middle, radius = (new(extents, float) for _ in range(4))
    return Expected(low, high, new(extents, bool), middle, radius, op.store(name)[1], integers, infinite)


def _with_fewer_bits(op: Op, output: Operand, expected: Expected, sizes: Array) -> Expected:
    """Widen an output's finite intervals as `output_bits` declares. A row lies along all but the batch dimensions."""
    assert op.options.output_bits is not None
    is_finite = np.isfinite(expected.radius)
    row_axes = tuple(axis for axis, dim in enumerate(output.dims) if dim not in op.batch_dims)
    largest = np.where(is_finite, sizes, 0.0).max(row_axes, keepdims=True)
    radius = expected.radius + np.maximum(largest, op.options.output_floor or 0.0) * 2.0**-op.options.output_bits
    with np.errstate(all="ignore"):
        value = Interval(np.asarray(expected.middle - radius), np.asarray(expected.middle + radius), expected.nan)
        stored = _stored_range(value, expected.roundings)
    low, high = np.where(is_finite, stored.low, expected.low), np.where(is_finite, stored.high, expected.high)
    nan = np.where(is_finite, stored.nan, expected.nan)
    return replace(expected, low=low, high=high, nan=nan, radius=np.asarray(radius))


def _stored_integers(value: Whole, format: Format) -> ExactIntegers:
    """Bring exact integers into the range of an output's type."""
    values, lowest, largest = value.rounded(), int(format.lowest), int(format.largest)
    wrapped = saturated = values
    if int(values.min()) < lowest or int(values.max()) > largest:
        values = values.astype(object)
        wrapped, saturated = (values - lowest) % (largest - lowest + 1) + lowest, np.clip(values, lowest, largest)
    return ExactIntegers(~value.unknown, wrapped.astype(format.dtype), saturated.astype(format.dtype))


def _stored_range(value: Interval, roundings: tuple[Format, ...]) -> Interval:
    """Round an interval as its values are rounded on their way to memory."""
    # Noted first, since a type without infinities would make "any value" look like a range.
    is_unjudged = (value.low == -np.inf) & (value.high == np.inf)
    for format in roundings:
        low, high, may_be_nan = format.round_range(value.low, value.high)
        value = Interval(low, high, any_of(value.nan, may_be_nan))
    store = roundings[-1]
    if not store.is_float:
        # No standard says what NaN or a number out of range becomes as an integer.
        is_unjudged = is_unjudged | value.nan | (value.low < store.lowest) | (value.high > store.largest)
    return anything(is_unjudged, value)
