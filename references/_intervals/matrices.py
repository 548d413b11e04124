"""Interval arithmetic for matrix products, which may run on a matrix unit that truncates."""

import numpy as np

from kernelgate.references._arrays.array import beside
from kernelgate.references._evaluate.contraction import contract
from kernelgate.references._formats import Array
from kernelgate.references._intervals import elementwise
from kernelgate.references._intervals.accumulator import Accumulator
from kernelgate.references._intervals.interval import NOWHERE, Interval, any_along, flushed, point, unjudged
from kernelgate.references._intervals.sums import with_nonfinite_terms


def dot(
    left: Interval,
    right: Interval,
    start: Interval,
    axis: int,
    floors: tuple[float, float],
    accumulator: Accumulator,
    *,
    skippable: Array = NOWHERE,
    partial_magnitude: Array | float = 0.0,
) -> Interval:
    """Return the interval of `start + sum(left * right)` along an axis.

    `floors` are the smallest normal numbers of the two sides' types. A kernel may leave out the terms of those
    elements of `left` that are `skippable`. `partial_magnitude` is how large the sum may grow on the way, if that is
    more than its terms make it.
    """
    total, magnitude, error = _finite_dot(left, right, start, axis, floors, accumulator)
    if not (left.is_finite and right.is_finite):
        total = _with_nonfinite_products(total, left, right, axis, skippable)
    if not start.is_finite:
        start_is_finite = point((start.max_abs < np.inf).astype(np.float64))
        total = elementwise.where(start_is_finite, total, elementwise.add(total, start, may_overflow=False))
    return unjudged(np.maximum(magnitude, partial_magnitude) + error > accumulator.ceiling, total)


def aligned_magnitude(left: Interval, right: Interval, axis: int, floors: tuple[float, float]) -> Array:
    """Return the sum of the finite terms' magnitudes, as a matrix unit sees them.

    It aligns terms by their stored exponents, so a subnormal counts as the smallest normal number.
    """
    return contract(
        _raised_to(floors[0], left.finite_part.max_abs), _raised_to(floors[1], right.finite_part.max_abs), axis
    )


def _finite_dot(
    left: Interval, right: Interval, start: Interval, axis: int, floors: tuple[float, float], accumulator: Accumulator
) -> tuple[Interval, Array, Array]:
    """Return the interval of the finite terms' sum, the sum of their magnitudes, and the bound on its error."""
    a, b, first = left.finite_part, right.finite_part, start.finite_part
    magnitude = aligned_magnitude(a, b, axis, floors) + first.max_abs
    terms = count_both(a.max_abs != 0, b.max_abs != 0, axis) + np.sign(first.max_abs)
    # It truncates, so each nonzero term costs two roundoffs.
    rounding = np.expm1(2 * accumulator.roundoff * terms) * magnitude + 2 * accumulator.floor * terms
    width_of_sides = sum(
        contract(side.radius, other.max_abs, axis) for side, other in ((a, b), (b, a)) if not side.is_point
    )
    quantum = np.nan_to_num(a.quantum.min(axis, keepdims=True) * b.quantum.min(axis, keepdims=True))
    exact = accumulator.adds_exactly(magnitude, np.minimum(quantum, first.quantum))
    error = np.where(exact, 0.0, rounding + width_of_sides + first.radius)
    middle = contract(a.middle, b.middle, axis) + first.middle
    nan = left.any_nan(axis) | right.any_nan(axis) | start.nan
    return flushed(middle - error, middle + error, nan), magnitude, error


def _with_nonfinite_products(total: Interval, left: Interval, right: Interval, axis: int, skippable: Array) -> Interval:
    """Complete the sum of the finite terms with the products that have an infinity or a NaN."""
    multiplied = np.broadcast_to(beside(left.low, ~skippable), left.low.shape)
    must_be_nan = (
        any_along(np.isnan(left.low), axis)
        | _any_both(multiplied, np.isnan(right.low), axis)
        | _any_both(left.infinite, right.max_abs == 0, axis)
        | _any_both(multiplied & (left.max_abs == 0), right.infinite, axis)
    )
    unknown = any_along(left.unbounded, axis) | any_along(right.unbounded, axis)
    plus_inf = minus_inf = may_be_nan = NOWHERE
    for side, other in ((left, right), (right, left)):
        is_plus_inf, is_minus_inf = side.low == np.inf, side.high == -np.inf
        positive, negative = other.high > 0, other.low < 0
        plus_inf = plus_inf | _any_both(is_plus_inf, positive, axis) | _any_both(is_minus_inf, negative, axis)
        minus_inf = minus_inf | _any_both(is_plus_inf, negative, axis) | _any_both(is_minus_inf, positive, axis)
        unknown = unknown | _any_both(side.infinite, positive & negative, axis)
        may_be_nan = may_be_nan | _any_both(side.infinite, other.min_abs == 0, axis)
    total = Interval(total.low, total.high, total.nan | may_be_nan)
    return with_nonfinite_terms(total, plus_inf=plus_inf, minus_inf=minus_inf, nan=must_be_nan, unknown=unknown)


def _raised_to(floor: float, sizes: Array) -> Array:
    """Raise each nonzero size to `floor`, if it is below that."""
    below = (sizes < floor) & (sizes != 0)
    return np.where(below, floor, sizes) if below.any() else sizes


def count_both(left: Array, right: Array, axis: int) -> Array:
    """Count the indexes along an axis at which both masks are true."""
    return contract(left.astype(np.float32), right.astype(np.float32), axis)


def _any_both(left: Array, right: Array, axis: int) -> Array:
    """Return whether both masks are true at some index along an axis."""
    if not (left.any() and right.any()):
        return NOWHERE
    return count_both(left, right, axis) > 0
