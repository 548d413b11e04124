"""The steps across which a kernel may regroup: sums, products, and the choices that a factor passes through.

Each public function returns the `Terms` of the step that it is named for.
"""

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kernelgate.references._arrays.array import asarray
from kernelgate.references._evaluate.contraction import contract
from kernelgate.references._formats import Array
from kernelgate.references._intervals import elementwise, terms
from kernelgate.references._intervals.accumulator import Accumulator
from kernelgate.references._intervals.error_bounds import JUDGED_MAGNITUDE, ErrorBounds, U
from kernelgate.references._intervals.interval import Interval, any_along, unjudged
from kernelgate.references._intervals.matrices import count_both
from kernelgate.references._intervals.terms import NEGATIVE, POSITIVE, ZERO, Atom, Expression, Form, Terms, in_full

_NOT_EXACT = np.zeros(())
# Far past what is judged. Sizes grow no further, so that float64 holds their products.
_MOST_SIZE = 2.0**200


def negate(x: Terms) -> Terms:
    interval = elementwise.negate(x.interval)
    return Atom(interval) if isinstance(x, Atom) else replace(x, interval=interval, signs=_negated(x.signs))


def add(a: Terms, b: Terms, may_overflow: bool) -> Expression:
    """Add two values, whose terms may then be added in any order."""
    return Expression(
        interval=elementwise.add(a.interval, b.interval, may_overflow),
        size=a.size + b.size,
        pending=a.pending + b.pending + U,
        reach=np.maximum(a.reach, b.reach),
        quantum=np.minimum(a.quantum, b.quantum),
        signs=a.signs | b.signs,
        from_nan=a.from_nan | b.from_nan,
        form=a.form | b.form | Form.SUM,
    )


def product(*factors: Terms, bounds: ErrorBounds) -> Expression:
    """Multiply the factors, of which any one may be a sum that the others are distributed over.

    Expanding two sums at once is not backward stable: that is how a one-pass variance loses its digits.
    """
    parts = _with_squares(factors, bounds)
    size = magnitude = reach = np.ones(())
    for part in parts:
        own = _magnitude(part)
        size = np.minimum(size * own + magnitude * (part.size - own), _MOST_SIZE)
        magnitude, reach = np.minimum(magnitude * own, _MOST_SIZE), np.minimum(reach * part.reach, _MOST_SIZE)
    result = Expression(
        interval=elementwise.product(*(part.interval for part in parts)),
        size=size,
        pending=asarray(sum(part.pending for part in parts)),
        reach=reach,
        quantum=np.where(size == 0, np.inf, np.nan_to_num(functools.reduce(np.multiply, (p.quantum for p in parts)))),
        signs=functools.reduce(_product_signs, (part.signs for part in parts)),
        from_nan=functools.reduce(np.logical_or, (part.from_nan for part in parts)),
        form=_product_form(parts),
    )
    if Form.SUM not in result.form:
        return result
    # Each term is rounded by itself, so the part that cancels is rounded too.
    cancelled = np.where(terms.is_exact(result), 0.0, size - magnitude)
    interval = terms.with_error(result, 0.0, (len(parts) - 1) * U * cancelled)
    return replace(result, interval=unjudged(result.reach > JUDGED_MAGNITUDE, interval))


def total(x: Terms, interval: Interval, axis: int, accumulator: Accumulator, divisor: int = 1) -> Expression:
    """Sum along an axis. `interval` is the result if no addition rounds."""
    size = x.size.sum(axis, keepdims=True)
    # An addition errs by no more than its smaller side. A term that is itself a sum brings its additions along.
    shares = np.nan_to_num(x.size / size)
    additions = np.minimum(x.pending + accumulator.roundoff, shares).sum(axis, keepdims=True)
    if accumulator.is_fp32:
        # There is one addition fewer than there are terms.
        additions = np.maximum(additions - accumulator.roundoff, 0.0)
    # Tiny terms that count for little above still make the errors compound.
    compounding = 1 + terms.compounded(np.count_nonzero(x.size, axis, keepdims=True) * accumulator.roundoff)
    return Expression(
        interval=unjudged(size > accumulator.ceiling, interval),
        size=size / divisor,
        pending=additions * compounding,
        reach=in_full(x, x.reach).sum(axis, keepdims=True),
        quantum=_NOT_EXACT,
        signs=np.bitwise_or.reduce(in_full(x, x.signs), axis, keepdims=True),
        from_nan=any_along(in_full(x, x.from_nan), axis),
        form=x.form | Form.SUM | Form.REDUCTION,
    )


def cumsum(x: Terms, interval: Interval, axis: int, accumulator: Accumulator) -> Expression:
    """Sum each prefix. `interval` is the result if no addition rounds."""
    size = np.cumsum(x.size, axis)
    additions = np.cumsum((x.pending + accumulator.roundoff) * (x.size != 0), axis)
    return Expression(
        interval=unjudged(size > accumulator.ceiling, interval),
        size=size,
        pending=np.maximum(additions - accumulator.roundoff, 0.0) if accumulator.is_fp32 else additions,
        reach=np.cumsum(in_full(x, x.reach), axis),
        quantum=_NOT_EXACT,
        signs=np.bitwise_or.accumulate(in_full(x, x.signs), axis),
        from_nan=np.logical_or.accumulate(in_full(x, x.from_nan), axis),
        form=x.form | Form.SUM | Form.REDUCTION,
    )


def dot(
    left: Terms, right: Terms, interval: Interval, aligned: Array, axis: int, accumulator: Accumulator
) -> Expression:
    """Multiply matrices whose own additions are finished.

    `interval` is the result if no addition rounds, and `aligned` is its `matrices.aligned_magnitude`.
    """
    size = aligned
    for side, other in ((left, right), (right, left)):
        if Form.SUM in side.form:
            size = size + contract(side.size - _magnitude(side), _magnitude(other), axis)
    reach = contract(in_full(left, left.reach), in_full(right, right.reach), axis)
    may_overflow = size > accumulator.ceiling
    if not (isinstance(left, Atom) and isinstance(right, Atom)):
        may_overflow = may_overflow | (reach > JUDGED_MAGNITUDE)
    signs = (np.bitwise_or.reduce(in_full(side, side.signs), axis, keepdims=True) for side in (left, right))
    return Expression(
        interval=unjudged(may_overflow, interval),
        size=np.minimum(size, _MOST_SIZE),
        # A matrix unit truncates, so each term costs two roundoffs, however small it is.
        pending=2 * accumulator.roundoff * count_both(left.size != 0, right.size != 0, axis).astype(np.float64),
        reach=np.minimum(reach, _MOST_SIZE),
        quantum=_NOT_EXACT,
        signs=_product_signs(*signs),
        from_nan=any_along(in_full(left, left.from_nan), axis) | any_along(in_full(right, right.from_nan), axis),
        form=_product_form([left, right]) | Form.SUM | Form.REDUCTION,
    )


def chosen(interval: Interval, choices: Sequence[tuple[Array, Terms]]) -> Terms:
    """Choose among values, each of which may be taken where its mask is true. `interval` holds the result."""
    if all(isinstance(value, Atom) for _, value in choices):
        return Atom(interval)

    def largest(arrays: Iterable[Array]) -> Array:
        taken = (mask * array for (mask, _), array in zip(choices, arrays, strict=True))
        return asarray(functools.reduce(np.maximum, taken))

    values = [value for _, value in choices]
    return Expression(
        interval=interval,
        size=np.broadcast_to(largest(value.size for value in values), interval.low.shape),
        pending=largest(value.pending for value in values),
        reach=np.maximum(largest(value.reach for value in values), 1.0),
        quantum=functools.reduce(np.minimum, (np.where(mask, value.quantum, np.inf) for mask, value in choices)),
        signs=functools.reduce(np.bitwise_or, (mask * value.signs for mask, value in choices)),
        from_nan=largest(value.from_nan for value in values),
        form=functools.reduce(operator.or_, (value.form for value in values)),
    )


def _with_squares(factors: Sequence[Terms], bounds: ErrorBounds) -> list[Terms]:
    """Make each repeated factor an atom, and each pair of them not negative."""
    parts: list[Terms] = []
    for factor, count in Counter(factors).items():
        if count == 1:
            parts.append(factor)
            continue
        interval = terms.as_argument(factor, bounds, always_scaled=True)
        parts += [Atom(elementwise.absolute(interval))] * (count - count % 2) + [Atom(interval)] * (count % 2)
    return parts


def _magnitude(value: Terms) -> Array:
    """Return the largest magnitude that a kernel may hold for a value."""
    if Form.SUM not in value.form:
        return value.size
    largest = terms.finite_size(value.interval) + terms.compounded(value.pending) * value.size
    return asarray(np.minimum(value.size, largest))


def _negated(signs: Array) -> Array:
    """Swap the flags of the two signs."""
    return asarray(signs & ZERO | (signs & POSITIVE) * 2 | (signs & NEGATIVE) >> 1)


def _product_signs(a: Array, b: Array) -> Array:
    """Return the flags of the products of two sets of terms."""
    same, opposite = (a & POSITIVE != 0) * b, (a & NEGATIVE != 0) * _negated(b)
    return asarray(same | opposite | a & ZERO)


def _product_form(factors: Sequence[Terms]) -> Form:
    form = functools.reduce(operator.or_, (factor.form for factor in factors), Form.PRODUCT)
    return form | Form.NESTED if Form.SUM in form else form
