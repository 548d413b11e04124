"""An interval: the values that a correct kernel may hold at one step. It is a range, and may also include NaN."""

import functools
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kernelgate.references._arrays.array import asarray
from kernelgate.references._formats import Array
from kernelgate.references._intervals.error_bounds import SMALLEST_NORMAL

# Masks that broadcast to any shape.
NOWHERE: Array = np.zeros((), bool)
EVERYWHERE: Array = np.ones((), bool)


@dataclass(frozen=True, eq=False)
class Interval:
    """An array of intervals, each from `low` to `high`.

    `nan` is true where NaN is also right, and broadcasts against the ends. Where only NaN is right, both ends are NaN.
    """

    low: Array
    high: Array
    nan: Array = field(default_factory=lambda: NOWHERE)

    @property
    def is_point(self) -> bool:
        """Whether both ends are one array, so that every range is a single value. Steps use this to save work."""
        return self.low is self.high

    @cached_property
    def max_abs(self) -> Array:
        """The largest magnitude in each range."""
        return asarray(np.abs(self.low) if self.is_point else np.maximum(-self.low, self.high))

    @cached_property
    def min_abs(self) -> Array:
        """The smallest magnitude in each range."""
        return self.max_abs if self.is_point else np.maximum(np.maximum(self.low, -self.high), 0.0)

    @cached_property
    def peak(self) -> float:
        """The largest magnitude in the whole array. It is NaN or infinite if any element is."""
        return float(self.max_abs.max())

    @cached_property
    def is_finite(self) -> bool:
        """Whether every end is finite."""
        return bool(np.isfinite(self.peak))

    @cached_property
    def single(self) -> Array:
        """Where the range is one value."""
        return EVERYWHERE if self.is_point else asarray(self.low == self.high)

    @cached_property
    def infinite(self) -> Array:
        """Where the range is one infinity."""
        return asarray(self.min_abs == np.inf)

    @property
    def unbounded(self) -> Array:
        """Where the range holds an infinity and something else."""
        return asarray((self.max_abs == np.inf) & (self.low != self.high))

    @property
    def finite_part(self) -> "Interval":
        """The same intervals, with zero in place of each that is not finite."""
        # To cache `self` would make a cycle, and its arrays would wait for the garbage collector.
        return self if self.is_finite else self._with_zeros

    @cached_property
    def _with_zeros(self) -> "Interval":
        finite = np.isfinite(self.max_abs)
        low = np.where(finite, self.low, 0.0)
        return point(low) if self.is_point else Interval(low, np.where(finite, self.high, 0.0))

    @cached_property
    def middle(self) -> Array:
        return self.low if self.is_point else (self.low + self.high) / 2

    @cached_property
    def radius(self) -> Array:
        return asarray((self.high - self.low) / 2)

    @cached_property
    def quantum(self) -> Array:
        """The largest power of two that divides each single value. It is infinite for zero, and 0 for a wider range."""
        bits = self.max_abs.reshape(self.max_abs.shape or 1).view(np.int64)
        without_lowest_bit = (bits & (bits - 1)).view(np.float64)
        # A power of two has no bit set after float64's 12 bits of sign and exponent.
        is_power_of_two = (bits << 12) == 0
        quantum = np.where(is_power_of_two, self.max_abs, self.max_abs - without_lowest_bit)
        quantum[bits == 0] = np.inf
        quantum = quantum.reshape(self.max_abs.shape)
        return quantum if self.is_point else np.where(self.single, quantum, 0.0)

    def any_nan(self, axis: int) -> Array:
        """Return where some element along an axis may be NaN."""
        if not self.nan.any():
            return NOWHERE
        return any_along(np.broadcast_to(self.nan, self.low.shape), axis)


def point(values: Array) -> Interval:
    """Return the intervals that hold exactly these values."""
    return Interval(values, values)


def widened(low: Array, high: Array, relative: Array | float) -> tuple[Array, Array]:
    """Move both ends outwards by a relative error. Zero and the infinities stay where they are."""
    grow, shrink = 1 + relative, 1 - relative
    return np.minimum(low * shrink, low * grow), np.maximum(high * grow, high * shrink)


def flushed(low: Array, high: Array, nan: Array) -> Interval:
    """Return the interval with these ends, extended to zero where it reaches into fp32's subnormals."""
    just_above, just_below = (low > 0) & (low < SMALLEST_NORMAL), (high < 0) & (high > -SMALLEST_NORMAL)
    if just_above.any() or just_below.any():
        low, high = np.where(just_above, 0.0, low), np.where(just_below, 0.0, high)
    return Interval(low, high, nan)


def unjudged(where: Array, value: Interval) -> Interval:
    """Allow any value where the mask is true, except where only NaN is right."""
    if not where.any():
        return value
    where = where & ~np.isnan(value.low)
    return Interval(np.where(where, -np.inf, value.low), np.where(where, np.inf, value.high), any_of(value.nan, where))


def anything(where: Array, value: Interval) -> Interval:
    """Allow any value where the mask is true, even where the ends have come out as NaN."""
    return unjudged(where, replaced(where, 0.0, value))


def replaced(where: Array, number: float, value: Interval) -> Interval:
    """Set both ends to `number` where the mask is true."""
    if not where.any():
        return value
    nan = any_of(value.nan, where) if np.isnan(number) else value.nan
    return Interval(np.where(where, number, value.low), np.where(where, number, value.high), nan)


def any_of(*masks: Array) -> Array:
    """Return where some mask is true. A single False is left out, since it makes NumPy twenty times slower."""
    arrays = [mask for mask in masks if mask.ndim or mask]
    return functools.reduce(np.logical_or, arrays) if arrays else NOWHERE


def all_of(*masks: Array) -> Array:
    """Return where every mask is true, in the same way."""
    arrays = [mask for mask in masks if mask.ndim or not mask]
    return functools.reduce(np.logical_and, arrays) if arrays else EVERYWHERE


def any_along(mask: Array, axis: int) -> Array:
    """Return whether a mask is true anywhere along an axis, and keep that axis."""
    return asarray(mask.any(axis, keepdims=True))
