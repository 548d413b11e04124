"""Interval arithmetic for the elementwise steps of a formula.

Each public function returns the interval of the step that it is named for. A condition is an interval within [0, 1].
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgate.references._arrays.array import asarray
from kernelgate.references._evaluate import float64
from kernelgate.references._formats import F32, Array, Format
from kernelgate.references._intervals.error_bounds import (
    JUDGED_MAGNITUDE,
    SMALLEST_EXP,
    SMALLEST_NORMAL,
    SUBNORMAL_ERROR,
    ErrorBounds,
    U,
)
from kernelgate.references._intervals.interval import (
    NOWHERE,
    Interval,
    all_of,
    any_of,
    anything,
    flushed,
    point,
    replaced,
    unjudged,
    widened,
)

# exp's argument is clipped to this. The result is far outside fp32's range, and its products still fit float64.
_LARGEST_EXP_ARGUMENT = 200.0


def load(values: Array) -> Interval:
    """Load an operand's values, of which the subnormal ones may flush to zero."""
    nan = np.isnan(values)
    return flushed(values, values, nan if nan.any() else NOWHERE)


def constant(values: Array) -> Interval:
    """Load a real number, with one rounding error unless fp32 holds it."""
    low, high = widened(values, values, np.where(_fits_fp32(values), 0.0, U))
    return flushed(low, high, np.isnan(values))


def rearrange(value: Interval, move: Callable[[Array], Array]) -> Interval:
    """Move the elements of an interval, as `move` does those of an array."""
    low = move(value.low)
    high = low if value.is_point else move(value.high)
    nan = move(np.broadcast_to(value.nan, value.low.shape)) if value.nan.any() else NOWHERE
    return Interval(low, high, nan)


def concatenate(*arguments: Any) -> Interval:
    """Join some intervals along an axis, which is the last argument."""
    *parts, axis = arguments
    low = np.concatenate([part.low for part in parts], axis)
    high = low if all(part.is_point for part in parts) else np.concatenate([part.high for part in parts], axis)
    if not any(part.nan.any() for part in parts):
        return Interval(low, high)
    return Interval(low, high, np.concatenate([np.broadcast_to(part.nan, part.low.shape) for part in parts], axis))


def integers(value: Interval) -> Array:
    """Convert an interval of exact integers to an array of indexes."""
    return np.rint(value.finite_part.middle).astype(np.intp)


def negate(x: Interval) -> Interval:
    low = -x.high
    return Interval(low, low if x.is_point else -x.low, x.nan)


def absolute(x: Interval) -> Interval:
    return Interval(x.min_abs, x.max_abs, x.nan)


def add(a: Interval, b: Interval, may_overflow: bool) -> Interval:
    """Add two intervals. A huge sum is not judged, unless the formula means it to overflow (`may_overflow`)."""
    low, high, nan = a.low + b.low, a.high + b.high, any_of(a.nan, b.nan)
    exact = all_of(a.single, b.single)
    if exact.any():
        # The two subtractions show that float64 has not rounded the sum itself.
        exact = all_of(exact, _fits_fp32(low), low - a.low == b.low, low - b.low == a.low)
    if not (a.is_finite or b.is_finite):
        # Inf - Inf is NaN. If that happens at only one end, the other end stands for both.
        nan = nan | ((a.high == np.inf) & (b.low == -np.inf)) | ((a.low == -np.inf) & (b.high == np.inf))
        low, high = np.fmin(low, high), np.fmax(low, high)
    total = flushed(*widened(low, high, ~exact * U), nan)
    if may_overflow or total.peak <= JUDGED_MAGNITUDE:
        return total
    return unjudged((total.max_abs > JUDGED_MAGNITUDE) & ~total.infinite, total)


def product(*factors: Interval) -> Interval:
    """Multiply the factors in any association. Each has as many roundings, and any part may overflow or underflow."""
    # Points and small arrays come first, since they are the cheapest to multiply.
    first, *rest = sorted(factors, key=lambda factor: (not factor.is_point, factor.low.size))
    low, high = first.low, first.high
    exact = all_of(*(factor.single for factor in factors))
    for factor in rest:
        low, high = _multiply_range(low, high, factor)
        exact = all_of(exact, _fits_fp32(low)) if exact.any() else NOWHERE
    nan = any_of(*(factor.nan for factor in factors))
    if not exact.all():
        low, high = widened(low, high, ~exact * (len(rest) * U))
    return _with_overflow_and_underflow(Interval(low, high, nan), factors)


def reciprocal(x: Interval, *, bounds: ErrorBounds) -> Interval:
    """Return 1 / x, which is exact for a power of two."""
    is_power_of_two = x.single & (np.abs(np.frexp(x.low)[0]) == 0.5)
    inverse = flushed(*widened(1 / x.high, 1 / x.low, np.where(is_power_of_two, 0.0, bounds.divide)), x.nan)
    # The sign of a zero is not tracked, so neither is the sign of its infinity.
    return unjudged(x.min_abs == 0, inverse)


def floor_divide(a: Interval, b: Interval) -> Interval:
    """Divide integers, which is exact. Dividing by zero, or dividing an infinity, is not judged."""
    quotients = [np.floor(top / bottom) for top in (a.low, a.high) for bottom in (b.low, b.high)]
    low, high = functools.reduce(np.minimum, quotients), functools.reduce(np.maximum, quotients)
    result = Interval(low, low if np.array_equal(low, high) else high, a.nan | b.nan)
    return anything((b.min_abs == 0) | (a.max_abs == np.inf), result)


def exp(x: Interval, *, bounds: ErrorBounds) -> Interval:
    argument_error = bounds.exp_argument * x.finite_part.max_abs
    low = np.exp(np.clip(x.low - argument_error, -_LARGEST_EXP_ARGUMENT, _LARGEST_EXP_ARGUMENT))
    high = np.exp(np.clip(x.high + argument_error, -_LARGEST_EXP_ARGUMENT, _LARGEST_EXP_ARGUMENT))
    # exp(0) is 1 in every library.
    is_zero = (x.max_abs == 0) & (argument_error == 0)
    low, high = widened(low, high, np.where(is_zero, 0.0, bounds.exp))
    high = np.where(high > F32.largest, np.inf, high + SUBNORMAL_ERROR)
    if not x.is_finite:
        low, high = np.where(x.low == np.inf, np.inf, low), np.where(x.high == -np.inf, 0.0, high)
    return Interval(np.where(low < SMALLEST_EXP, 0.0, low), high, x.nan)


def two_to(x: Interval) -> Interval:
    """Return 2 to an integer power, exactly. A result past fp32's range is not judged."""
    result = flushed(np.exp2(x.low), np.exp2(x.high), x.nan)
    return unjudged(result.high > F32.largest, result)


def power(through_exp: Interval, base: float, *, bounds: ErrorBounds) -> Interval:
    """Widen a power that was computed through exp, so that it also covers pow."""
    is_one = through_exp.single & (through_exp.low == 1)
    log_base = abs(math.log(base))
    # What fp32's base, and a fast logarithm of it, cost for each unit of the exponent.
    of_base = U * (not _fits_fp32(np.array(base))) + bounds.power_argument * log_base
    of_base += bounds.log_absolute * math.log(2) * (0.5 <= base <= 2)
    ends = []
    for end, side in ((through_exp.low, 0), (through_exp.high, 1)):
        exponent = np.nan_to_num(np.abs(np.log(end)) / log_base, posinf=0.0)
        error = np.minimum(bounds.power + np.expm1(of_base * exponent), 1.0)
        ends.append(widened(end, end, np.where(is_one, 0.0, error))[side])
    return flushed(ends[0], ends[1], through_exp.nan)


def log(x: Interval, *, bounds: ErrorBounds) -> Interval:
    x = _not_negative(x)
    low, high = widened(np.log(x.low), np.log(x.high), bounds.log)
    absolute_error = bounds.log_absolute * ((x.high >= 0.5) & (x.low <= 2))
    return Interval(low - absolute_error, high + absolute_error, x.nan)


def sqrt(x: Interval, *, bounds: ErrorBounds) -> Interval:
    x = _not_negative(x)
    return Interval(*widened(np.sqrt(x.low), np.sqrt(x.high), bounds.sqrt), x.nan)


def rsqrt(x: Interval, *, bounds: ErrorBounds) -> Interval:
    size = _not_negative(x)
    inverse = Interval(*widened(1 / np.sqrt(size.high), 1 / np.sqrt(size.low), bounds.rsqrt), size.nan)
    # IEEE 754 gives -Inf for -0, and so for what flushes to it. A kernel may also hold that zero as +0.
    return unjudged(_may_be_negative_zero(x), inverse)


def sin(x: Interval, *, bounds: ErrorBounds) -> Interval:
    return _sinusoid(np.sin, x, bounds)


def cos(x: Interval, *, bounds: ErrorBounds) -> Interval:
    return _sinusoid(np.cos, x, bounds)


def tanh(x: Interval, *, bounds: ErrorBounds) -> Interval:
    return _saturating(np.tanh, x, bounds.tanh_absolute, bounds.tanh)


def erf(x: Interval, *, bounds: ErrorBounds) -> Interval:
    return _saturating(float64.erf, x, bounds.erf_absolute)


def maximum(a: Interval, b: Interval) -> Interval:
    low, high = np.maximum(a.low, b.low), np.maximum(a.high, b.high)
    if not high.all():
        # Of two zeros either may win, and `rsqrt` tells them apart.
        low = np.where((high == 0) & (low == 0) & (_may_be_negative_zero(a) | _may_be_negative_zero(b)), -0.0, low)
    return Interval(low, high, a.nan | b.nan)


def less(a: Interval, b: Interval, or_equal: bool) -> Interval:
    compare = np.less_equal if or_equal else np.less
    return _condition(surely=compare(a.high, b.low) & ~(a.nan | b.nan), perhaps=compare(a.low, b.high))


def isnan(x: Interval) -> Interval:
    return _condition(surely=np.isnan(x.low), perhaps=np.broadcast_to(x.nan, x.low.shape))


def where(condition: Interval, a: Interval, b: Interval) -> Interval:
    """Choose `a` where the condition is true and `b` where it is false. Allow both where it may be either."""
    surely = condition.min_abs != 0
    perhaps = (condition.max_abs != 0) | condition.nan
    unsure = perhaps & ~surely
    nan = (a.nan & perhaps) | (b.nan & ~surely)
    low = np.where(surely, a.low, b.low)
    high = low if a.is_point and b.is_point else np.where(surely, a.high, b.high)
    if unsure.any():
        both = either(a, b)
        low, high = np.where(unsure, both.low, low), np.where(unsure, both.high, high)
    return Interval(low, high, nan)


def either(a: Interval, b: Interval) -> Interval:
    """Return the smallest interval that holds both."""
    return Interval(np.fmin(a.low, b.low), np.fmax(a.high, b.high), any_of(a.nan, b.nan))


def round_to(x: Interval, format: Format) -> Interval:
    """Round both ends to a format."""
    low, high, may_be_nan = format.round_range(x.low, x.high)
    return flushed(low, high, any_of(x.nan, may_be_nan))


def _fits_fp32(values: Array) -> Array:
    return asarray(values.astype(np.float32) == values)


def _multiply_range(low: Array, high: Array, factor: Interval) -> tuple[Array, Array]:
    """Return the least and the largest product of two ranges' ends. One that is 0 x Inf drops out, unless all are."""
    own_ends = (low,) if low is high else (low, high)
    factor_ends = (factor.low,) if factor.is_point else (factor.low, factor.high)
    corners = [own * other for own in own_ends for other in factor_ends]
    return functools.reduce(np.fmin, corners), functools.reduce(np.fmax, corners)


def _with_overflow_and_underflow(result: Interval, factors: tuple[Interval, ...]) -> Interval:
    """Widen a product where some association of its factors may overflow or underflow on the way."""
    all_finite = all(factor.is_finite for factor in factors)
    if (
        all_finite
        and math.prod(max(1.0, factor.peak) for factor in factors) <= JUDGED_MAGNITUDE
        and math.prod(min(1.0, factor.min_abs.min()) for factor in factors) >= SMALLEST_NORMAL
    ):
        return result
    # The largest partial product takes the factors above 1, and the smallest takes those below it.
    sizes = [factor.max_abs if all_finite else np.where(factor.infinite, 1.0, factor.max_abs) for factor in factors]
    largest = asarray(math.prod(np.maximum(size, 1.0) for size in sizes))
    smallest = asarray(math.prod(np.minimum(factor.min_abs, 1.0) for factor in factors))
    may_vanish = smallest < SMALLEST_NORMAL
    low, high, nan = result.low, result.high, result.nan
    if not all_finite:
        may_be_infinite = functools.reduce(np.logical_or, (factor.max_abs == np.inf for factor in factors))
        nan = nan | (may_vanish & may_be_infinite)
        may_vanish = may_vanish & ~may_be_infinite
    underflows = may_vanish & (result.max_abs > 0)
    if underflows.any():
        error = SUBNORMAL_ERROR * largest
        low = np.where(underflows, np.where(low >= 0, 0.0, low - error), low)
        high = np.where(underflows, np.where(high <= 0, 0.0, high + error), high)
    # Zero times an unbounded range has NaN at both ends, which here does not mean that only NaN is right.
    return anything(largest > JUDGED_MAGNITUDE, Interval(low, high, nan))


def _may_be_negative_zero(x: Interval) -> Array:
    """Return where the range ends at zero and has a negative sign at its low end, so that it may be -0."""
    return asarray((x.high == 0) & np.signbit(x.low))


def _not_negative(x: Interval) -> Interval:
    """Turn the negative part of a range into NaN, as log and sqrt do."""
    is_negative = x.high < 0
    low, high = (np.where(is_negative, np.nan, np.abs(np.maximum(end, 0.0))) for end in (x.low, x.high))
    return Interval(low, high, x.nan | (x.low < 0))


def _sinusoid(function: Callable[[Array], Array], x: Interval, bounds: ErrorBounds) -> Interval:
    """Apply sin or cos. Their slope is 1 at most, so the result moves no further than the argument does."""
    finite, may_be_infinite = x.finite_part, x.max_abs == np.inf
    middle = function(finite.middle)
    moved = np.where(may_be_infinite, 2.0, finite.radius)
    low = np.clip(middle - moved, -1, 1) - bounds.sine_absolute
    high = np.clip(middle + moved, -1, 1) + bounds.sine_absolute
    return replaced(np.isnan(x.low) | x.infinite, np.nan, Interval(low, high, x.nan | may_be_infinite))


def _saturating(
    function: Callable[[Array], Array], x: Interval, absolute_error: float, relative_error: float = 0.0
) -> Interval:
    """Apply a function that rises from -1 to 1."""
    low, high = widened(function(x.low), function(x.high), relative_error)
    low, high = low - absolute_error, high + absolute_error
    if not x.is_finite:
        # At an infinity, PoCL's tanh stops an ulp short of 1, but no library passes it.
        low, high = (np.where(x.infinite, np.clip(end, -1.0, 1.0), end) for end in (low, high))
    return Interval(low, high, x.nan)


def _condition(surely: Array, perhaps: Array) -> Interval:
    """Return the interval of a condition, given where it must be true and where it may be."""
    if np.array_equal(surely, perhaps):
        return point(surely.astype(np.float64))
    return Interval(surely.astype(np.float64), perhaps.astype(np.float64))
