"""Interval arithmetic for the reductions that compare and do not add: max, argmax and top-k."""

import numpy as np

from kernelgate.references._evaluate.float64 import descending
from kernelgate.references._formats import Array
from kernelgate.references._intervals.interval import Interval, any_along, point, unjudged


def row_max(x: Interval, axis: int) -> Interval:
    """Return the interval of the largest value along an axis."""
    return Interval(x.low.max(axis, keepdims=True), x.high.max(axis, keepdims=True), x.any_nan(axis))


def argmax(x: Interval, axis: int) -> Interval:
    """Return the range from the first index that may win to the last that may."""
    leader = x.low.argmax(axis, keepdims=True)
    if x.is_point and bool(x.nan.any()) == bool(np.isnan(x.peak)):
        return point(leader.astype(np.float64))
    to_beat = np.take_along_axis(x.low, leader, axis)
    indexes = np.arange(x.low.shape[axis]).reshape([-1 if other == axis else 1 for other in range(x.low.ndim)])
    # The lower index wins a tie, and the first NaN wins over everything.
    may_win_before = (x.high >= to_beat) | x.nan
    may_win_after = (x.high > to_beat) | (x.nan & ~np.isnan(to_beat))
    may_win = np.where(indexes <= leader, may_win_before, may_win_after)
    first = may_win.argmax(axis, keepdims=True)
    last = np.where(may_win, indexes, 0).max(axis, keepdims=True)
    return Interval(first.astype(np.float64), last.astype(np.float64))


def top_values(x: Interval, axis: int, count: int) -> Interval:
    """Return the `count` largest values. The k-th lies between the k-th largest low end and the k-th largest high."""
    low, high = _largest(x.low, axis, count), _largest(x.high, axis, count)
    return unjudged(_has_uncertain_nan(x, axis), Interval(low, high, np.isnan(low)))


def top_places(x: Interval, axis: int, count: int) -> Interval:
    """Return the indexes of the `count` largest values. One is not judged if an overlap lets another take its rank."""
    order = descending(x.low, axis)
    low, high, is_wide = (np.take_along_axis(each, order, axis) for each in (x.low, x.high, x.low < x.high))
    # Equal single values are ordered by index. Two ranges that touch have no order if either of them is wide.
    wide_one_may_pass = (_largest_after(np.where(is_wide, high, -np.inf), axis) >= low) & (low > -np.inf)
    may_pass_wide_one = (_least_before(np.where(is_wide, low, np.inf), axis) <= high) & (high < np.inf)
    touches_another = (_largest_after(high, axis) >= low) | (_least_before(low, axis) <= high)
    may_move = wide_one_may_pass | may_pass_wide_one | (is_wide & touches_another)
    has_no_order = _has_uncertain_nan(x, axis) | any_along(is_wide & (np.abs(high - low) == np.inf), axis)
    indexes = order.take(range(count), axis).astype(np.float64)
    return unjudged(may_move.take(range(count), axis) | has_no_order, point(indexes))


def _largest(values: Array, axis: int, count: int) -> Array:
    """Return the `count` largest values along an axis, in descending order."""
    return np.take_along_axis(values, descending(values, axis).take(range(count), axis), axis)


def _largest_after(values: Array, axis: int) -> Array:
    """Return, for each index, the largest of the values that follow it."""
    padded = np.concatenate([values, np.full_like(values.take([0], axis), -np.inf)], axis)
    return np.delete(np.flip(np.fmax.accumulate(np.flip(padded, axis), axis), axis), 0, axis)


def _least_before(values: Array, axis: int) -> Array:
    """Return, for each index, the least of the values that come before it."""
    return -np.flip(_largest_after(np.flip(-values, axis), axis), axis)


def _has_uncertain_nan(x: Interval, axis: int) -> Array:
    """Return which rows have an element that may be NaN and may also be a number."""
    return any_along(x.nan & ~np.isnan(x.low), axis)
