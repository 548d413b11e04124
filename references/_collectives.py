"""The right results of an all-reduce: one value if the ranks are added in order, and an interval if in any order.

The interval is derived as follows, for n ranks:

- Every partial sum lies between the sum of the negative terms and the sum of the positive ones.
- Each of the n - 1 additions may err by half of the accumulator's spacing at the larger of those two.
- If the accumulator has the output's type, the last addition is also the store, so only n - 2 of them count.
- The sum has one right value if n is 2 or less, or if every term is a multiple of that spacing.

Unlike a formula's sum, a collective's must keep subnormals, and is judged however large it is.

The functions here take elements as their bits, so that NaN payloads and the sign of zero survive. `sends` has a row for
each rank.
"""

import dataclasses
import functools
import sys

import numpy as np

from kernelgate.references._formats import BF16, F16, F32, FORMATS, Array, Format, bits_of

_F64 = Format("f64", "float64", -sys.float_info.max, sys.float_info.max, 53, -1022)
# The types that a collective may carry.
ELEMENTS = {format.name: format for format in (FORMATS["u8"], FORMATS["i32"], FORMATS["i64"], F16, BF16, F32, _F64)}
# float64 terms past _HUGE are scaled by _SHRINK before they are added, so that the reference does not overflow.
_HUGE = 2.0**990
_SHRINK = 2.0**-32
_BF16_QUIET_BIT = 0x40


def values_of(bits: Array, format: Format) -> Array:
    """Return the values that bits stand for. 16-bit floats are widened to f32, in which they are added."""
    if format is BF16:
        return np.asarray(np.left_shift(bits, 16, dtype=np.uint32).view(np.float32))
    values = bits.view(format.dtype)
    return values.astype(np.float32) if format is F16 else values


def _stored(values: Array, format: Format) -> Array:
    """Round values to a format, and return their bits. It is the inverse of `values_of`."""
    if format is not BF16:
        return bits_of(values.astype(format.dtype, copy=False))
    # bf16 is the upper half of an f32. Rounding by hand keeps a NaN's payload.
    bits = bits_of(values)
    upper_half = bits >> 16
    rounded = (bits + (0x7FFF + (upper_half & 1))) >> 16
    nan = np.isnan(values)
    if nan.any():
        rounded = np.where(nan, upper_half | _BF16_QUIET_BIT, rounded)
    return np.asarray(rounded).astype(np.uint16)


@np.errstate(all="ignore")
def fold(sends: Array, format: Format, op: str) -> Array:
    """Reduce the ranks' elements in rank order, by "sum", "max" or "min", and return the result's bits.

    Integers wrap, 16-bit floats are rounded once, and in max and min a NaN loses to a number.
    """
    terms = (values_of(send, format) for send in sends)
    if op == "sum":
        return _stored(functools.reduce(np.add, terms), format)
    # Not fmax or fmin, which let a signalling NaN win on some hosts.
    beats = np.greater if op == "max" else np.less
    best = next(terms)
    for term in terms:
        best = np.where(beats(term, best) | np.isnan(best), term, best)
    return _stored(best, format)


@np.errstate(all="ignore")
def is_another_hosts_fold(got: Array, sends: Array, folded: Array, format: Format, op: str) -> Array:
    """Return where `got` is what `fold` could give on another host, given that it gives `folded` on this one.

    Hosts may differ in the max and min of +0 and -0, in which of two NaNs survives, and in the NaN of Inf - Inf.
    """
    terms, wanted = values_of(sends, format), values_of(folded, format)
    word = got.dtype.type
    quiet_bit, sign_bit = word(1 << (format.precision - 2)), word(1 << (8 * got.itemsize - 1))
    is_a_ranks_nan = np.isnan(wanted) & (np.isnan(terms) & ((sends | quiet_bit) == got)).any(0)
    if op != "sum":
        was_sent = (sends == got).any(0)
        return np.asarray(is_a_ranks_nan | (was_sent & (np.isnan(wanted) | (values_of(got, format) == wanted))))
    makes_a_nan = np.isnan(functools.reduce(np.add, np.where(np.isnan(terms), 0, terms)))
    cuda_nan = ~sign_bit
    arm_nan = cuda_nan & ~(quiet_bit - word(1))
    x86_nan = arm_nan | sign_bit
    return np.asarray(is_a_ranks_nan | (makes_a_nan & ((got == arm_nan) | (got == x86_nan) | (got == cuda_nan))))


@dataclasses.dataclass(frozen=True)
class SumInterval:
    """The sums that some order of the ranks may give. `low` and `high` are both NaN where the sum must be NaN."""

    low: Array
    high: Array
    may_be_nan: Array
    #: Where a sum of zero is -0, and not +0.
    zero_is_negative: Array

    @np.errstate(invalid="ignore")
    def hold(self, values: Array) -> Array:
        """Return which of the values are such a sum."""
        inside = (self.low <= values) & (values <= self.high)
        inside &= (values != 0) | (np.signbit(values) == self.zero_is_negative)
        return np.asarray(inside | (self.may_be_nan & np.isnan(values)))


@np.errstate(all="ignore")
def sums_in_any_order(sends: Array, format: Format, accumulator: Format) -> SumInterval:
    """Return the interval of the ranks' sum, if each addition is rounded to `accumulator` and the total to `format`.

    Subnormals are kept. The interval sums of the formula language flush subnormals, leave large sums unjudged and stop
    at f32, all of which would excuse a wrong collective.
    """
    given = values_of(sends, format).astype(np.float64)
    finite = np.isfinite(given)
    terms = given if finite.all() else np.where(finite, given, 0.0)
    low, high, may_overflow_up, may_overflow_down = _finite_sum(
        terms, np.count_nonzero(given, axis=0), format, accumulator
    )
    low, high = np.where(may_overflow_down, -np.inf, low), np.where(may_overflow_up, np.inf, high)
    may_be_nan = may_overflow_up & may_overflow_down
    if not finite.all():
        # An infinite or NaN term decides the sum, unless the finite terms overflow to the other infinity first.
        nonfinite_sum = np.where(finite, 0.0, given).sum(0)
        is_decided = nonfinite_sum != 0
        may_cancel = np.where(nonfinite_sum > 0, may_overflow_down, may_overflow_up)
        may_be_nan = np.where(is_decided, np.isnan(nonfinite_sum) | may_cancel, may_be_nan)
        low, high = np.where(is_decided, nonfinite_sum, low), np.where(is_decided, nonfinite_sum, high)
    return SumInterval(low, high, may_be_nan, zero_is_negative=np.asarray(np.signbit(given).all(0)))


def _finite_sum(terms: Array, nonzero: Array, format: Format, accumulator: Format) -> tuple[Array, Array, Array, Array]:
    """Return both ends of the sum of finite terms, and where a partial sum may overflow upwards and downwards."""
    scale: Array | float = 1.0
    correction: Array | float = 0.0
    if format is _F64:
        scale = np.where(np.abs(terms).max(0) > _HUGE, _SHRINK, 1.0)
        terms = terms * scale
        total, correction = _compensated_sum(terms)
    else:
        total = terms.sum(0)
    # Every partial sum lies between the sum of the negative terms and that of the positive ones.
    positive = np.maximum(terms, 0).sum(0)
    negative = positive - total
    largest_partial = np.maximum(positive, negative) * (1 + accumulator.roundoff) ** len(terms)
    spacing = accumulator.spacing(largest_partial)
    # Two terms have only one order. Of more, the last addition is the rounding of the ends, unless its type is wider.
    order_matters = nonzero > 2
    roundings = np.where(order_matters, nonzero - 2 if accumulator is format else nonzero - 1, 0)
    # Multiples of the coarsest spacing add exactly.
    exact = (np.rint(terms / spacing) * spacing == terms).all(0) & (scale == 1)
    error = np.where(exact, 0.0, roundings * spacing * (0.5 + 2.0**-20))
    low, high = (total + (correction - error)) / scale, (total + (correction + error)) / scale
    if format is not _F64:
        low, high = format.round(low), format.round(high)
    limit = accumulator.largest * scale
    return low, high, order_matters & (positive + error > limit), order_matters & (negative + error > limit)


def _compensated_sum(terms: Array) -> tuple[Array, Array]:
    """Return the rounded sum and what it lost, by Knuth's two-sum."""
    total, lost = terms[0], np.zeros_like(terms[0])
    for term in terms[1:]:
        rounded = total + term
        part = rounded - total
        lost += (total - (rounded - part)) + (term - part)
        total = rounded
    return total, lost
