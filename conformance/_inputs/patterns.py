"""Finite patterns: ordinary ones, those that make a sum's interval narrow, and those that kernels get wrong.

The lists' lengths and orders decide which inputs a seed gives. A pattern that is listed twice comes up twice as often.
"""

import functools
import math
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelgate._inputs.rows import ANYWHERE, POSITIONS, Pattern, ReductionRows
from kernelgate.references._formats import Array, Format

# Far enough below the rest of a row for exp to give zero, and finite in every format.
_MASKED = -512.0
# Powers of two, dense where activations turn and exp overflows, and beside each format's square root.
_SCALES: tuple[int, ...] = (-122, -100, -74, -64, -52, -40, -30, -24, -20, -17, -14, -12, -10, -9, -8, -6, -4, -2)
_SCALES += (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 24, 28, 34, 42, 48, 66, 84, 100, 125)
# Past exp's range, and past each finite number that is used to stand in for -Inf.
_OFFSETS = (3, 5, 7, 8, 10, 12, 14, 15.9, 17, 20, 26, 32, 42, 68, 102)


def _integers(rows: ReductionRows, degree: int, *, signed: bool = True) -> Array:
    """Return multiples of one power of two, with so few bits that products of `degree` of them sum exactly in fp32."""
    bits = max(1, min(rows.format.precision, int((23 - math.log2(rows.length)) / degree)))
    values = rows.rng.integers(1, 2**bits, rows.extents, endpoint=True) / 2**bits
    return np.asarray(values * rows.signs() if signed else values)


def _spread_integers(rows: ReductionRows) -> Array:
    """Return terms of many magnitudes whose sum is exact, though any two together need more bits than one has."""
    spare_bits = 22 - math.log2(rows.length)
    bits = max(1.0, spare_bits + math.log2(max(spare_bits, 2) * math.log(2)))
    return np.asarray(np.rint(np.exp2(rows.uniform(0, bits))) * rows.signs() * 2.0 ** -min(int(bits) - 2, 14))


def _mirrored(rows: ReductionRows, sign: int, scale: float = 1.0) -> Array:
    """Return exact values whose second half is `sign` times the first.

    Where the halves cancel, a few zeros leave a small total, which the partial sums dwarf.
    """
    values, half = _integers(rows, 2, signed=False), rows.length // 2
    values[:, rows.length - half :] = sign * values[:, :half]
    return np.where(rows.scattered(2) & (sign < 0), 0.0, values * scale)


def _roughly_mirrored(rows: ReductionRows, sign: int) -> Array:
    """Return values that no order sums exactly, whose second half is `sign` times the first."""
    values, half = np.exp2(rows.uniform(-6, 2)), rows.length // 2
    values[:, half:] = 0.0
    values[:, rows.length - half :] = sign * values[:, :half]
    return values


def _sparse(rows: ReductionRows, terms: int, background: float = 0.0) -> Array:
    return np.where(rows.scattered(terms), rows.uniform(1, 2) * rows.signs(), background)


def _few_of_many_sizes(rows: ReductionRows) -> Array:
    """Return two pairs of values, of which a pair often shares a lane and has a sum with more bits than either."""
    return np.where(rows.scattered(2) | rows.scattered(2), _any_magnitude(rows, -5, 1), 0.0)


def _opposite_pair(rows: ReductionRows) -> Array:
    """Return a value and its negative, whose mean is zero, so that the deviations from it are sparse too."""
    values = np.where(rows.scattered(1), 2 ** rows.uniform_per_row(0, 3), 0.0)
    return values - np.roll(values, rows.index(ANYWHERE) or 1, axis=1)


def _tiny_and_sparse(rows: ReductionRows) -> Array:
    """Return values whose variance is far below any epsilon, and whose mean is far below each of them."""
    return np.where(rows.uniform(0, 16) < 1, rows.uniform(1, 2) * rows.signs() * 2.0**-13, 0.0)


def _tied_indices(length: int) -> Array:
    """Return four or eight indices. However a sum is split into runs or lanes, the first meets another in one."""
    half = length // 2
    stride = min(1024, 1 << max(half.bit_length() - 1, 0))
    others = [half, 2, 3, half + 1] if stride < half < 1024 else []
    return np.array([place % length for place in (0, 1, stride, *others, stride + 1)])


def _tied_keys(rows: ReductionRows) -> Array:
    values = rows.full(_MASKED)
    values[:, _tied_indices(rows.length)] = 0.0
    return values


def _lost_at_tied_keys(rows: ReductionRows) -> Array:
    """Return what `_nearly_lost` does, at the tied keys' indices. The small term takes another in each row."""
    values, (first, *others, last) = rows.full(0), _tied_indices(rows.length)
    every = np.arange(rows.count)
    values[every, np.resize(others[:3], rows.count)] = rows.uniform_per_row(1, 2)[:, 0] * 2.0**-5
    values[:, first], values[:, last] = 2.0**7, -(2.0**7)
    return values


def tying_pair(rows: ReductionRows, bits: int) -> Array:
    """Return two values of so many bits whose sum lies halfway between two such values."""
    first, half_step = rows.rng.integers(2 ** (bits - 1), 2**bits - 1, (rows.count, 1)), 2.0**-bits
    at = np.arange(rows.length) - rows.rng.integers(max(rows.length - 1, 1), size=(rows.count, 1))
    scale = 2.0 ** rows.rng.integers(-3, 4, (rows.count, 1)) * rows.signs()[:, :1]
    return np.asarray(((at == 0) * first + (at == 1) * (first + 1)) * half_step * scale)


def _one_hot(rows: ReductionRows) -> Array:
    values = rows.full(0)
    values[:, :1] = 2 ** rows.uniform_per_row(0, 5)
    return values


def _spiked(rows: ReductionRows, terms: int) -> Array:
    """Return a few large terms among tiny ones, which do not blur the sum, while each gives an output that shows it."""
    return np.asarray(np.where(rows.scattered(terms), 2.0**6, 2.0**-12) * rows.uniform(1, 2) * rows.signs())


def _far_above_the_rest(rows: ReductionRows, terms: int) -> Array:
    """Return what `_spiked` does, for a sum of exponentials."""
    return np.where(rows.scattered(terms), rows.uniform(-1, 1), rows.uniform(-38, -22))


def _peak_over_floor(rows: ReductionRows) -> Array:
    """Return one peak, and terms that each look too small to matter to a softmax but together do."""
    return np.where(rows.scattered(1), 0.0, rows.uniform_per_row(-16.4, -12))


def _nearly_lost(rows: ReductionRows, bits: int) -> Array:
    """Return +big, -big and a term `bits` below them, which is the entire sum unless the accumulator loses it."""
    values, big = rows.full(0), min(2.0**8, 2.0 ** int(math.log2(rows.format.largest)))
    start = rows.index(ANYWHERE) // 4 * 4
    for offset, term in zip(rows.rng.permutation(3), (big, -big, big * 2.0**-bits), strict=True):
        values[:, (start + offset) % rows.length] = term
    return values


def _plateau(rows: ReductionRows, most: int) -> Array:
    """Return a power of two of ties among masked values, so that their softmax weights are exact in every format."""
    ties = min(most, 2 ** int(math.log2(rows.length)))
    values = rows.full(_MASKED)
    values[:, rows.rng.permutation(rows.length)[:ties]] = 0.0
    return values


def _comb(rows: ReductionRows, phase: int) -> Array:
    """Return values at every fourth index. Over the four phases, each index takes part in one such short sum."""
    return np.asarray(rows.uniform(1, 2) * (np.arange(rows.length) % 4 == phase))


def diagonal_comb(rows: ReductionRows, stride: int, phase: int) -> Array:
    """Return values a stride apart that start one later in each row, so that the columns are sparse too."""
    is_tooth = (np.arange(rows.length) - np.arange(rows.count)[:, None]) % stride == phase
    return np.where(is_tooth, rows.uniform(1, 2) * rows.signs(), 0.0)


def whole_codes(rows: ReductionRows, block: int, largest: float, terms: int | None) -> Array:
    """Return rows that quantising leaves as they are: small integers, with the largest code in each block in use.

    They are dense, or have about so many `terms`. Each row is scaled by a power of two.
    """
    most = 15 if largest > 15 else 4  # FP4 has no 5.
    values = np.rint(rows.uniform(-most, most)) * (True if terms is None else rows.scattered(terms))
    blocks = values.reshape(-1, math.gcd(block, rows.length))
    used = np.flatnonzero(blocks.any(1))
    blocks[used, rows.rng.integers(blocks.shape[1], size=used.size)] = rows.rng.choice([-largest, largest], used.size)
    return np.asarray(values * 2 ** np.rint(rows.uniform_per_row(-8, -4)))


def _dominant(rows: ReductionRows, position: str, background: float = 1.0, offset: float = 0.0) -> Array:
    """Return one value far above the rest, which lie within `background` of `offset`."""
    values = rows.uniform(-1, 1) * background + offset
    values[:, rows.index(position)] = rows.uniform_per_row(24, 48)[:, 0] + offset
    return values


def _tied(rows: ReductionRows, positions: tuple[str, ...]) -> Array:
    values = rows.uniform(-4, 2)
    values[:, [rows.index(position) for position in positions]] = 3.0
    return values


def _signed_zeros(rows: ReductionRows) -> Array:
    values = rows.uniform(-2, -1)
    first, second = sorted(rows.rng.choice(rows.length, 2, replace=rows.length < 2))
    values[:, first], values[:, second] = -0.0, 0.0
    return values


def _scaled(rows: ReductionRows, power: float) -> Array:
    return np.asarray(rows.normal() * 2.0**power)


def _offset(rows: ReductionRows, power: float, sign: int) -> Array:
    """Return values near `sign` * 2^`power`, spread widely enough for the format to tell them apart."""
    spread = max(1.0, 2.0 ** (power + 1 - rows.format.precision))
    return np.asarray(rows.normal() * spread + sign * 2.0**power)


def _nearly_constant(rows: ReductionRows, power: int, step: float) -> Array:
    """Return rows whose variance is too small for mean(x^2) - mean(x)^2 to resolve."""
    level = rows.format.round(rows.uniform_per_row(1, 2) * 2.0**power)
    return np.asarray(level + rows.scattered(1) * np.maximum(rows.format.spacing(level), level * step))


def _any_magnitude(rows: ReductionRows, low: float, high: float) -> Array:
    return np.asarray(np.exp2(rows.uniform(low, high)) * rows.signs())


def _subnormals(rows: ReductionRows) -> Array:
    smallest = rows.format.smallest
    return np.asarray(rows.uniform(smallest, max(smallest, rows.format.smallest_normal - smallest)) * rows.signs())


def _sorted(rows: ReductionRows, scale: float) -> Array:
    return np.asarray(np.sort(rows.normal(), axis=1) * scale)


def masked_run(rows: ReductionRows, leading: bool, value: float | None, offset: float = 0.0) -> Array:
    """Return rows whose start or end is masked, from half of the row to all but one element.

    The mask is `value`, or the lowest value allowed if that is None.
    """
    kept = int(rows.rng.choice([1, max(1, rows.length // 7), (rows.length + 1) // 2]))
    values = rows.normal() + offset
    masked = slice(rows.length - kept) if leading else slice(kept, None)
    values[:, masked] = rows.bounds[0] if value is None else value
    return values


NORMAL = Pattern("normal values", ReductionRows.normal)
POSITIVE = Pattern("positive values", lambda rows: rows.uniform(0.25, 1.75))
ORDINARY = (
    NORMAL,
    POSITIVE,
    Pattern("values with outliers", lambda rows: rows.normal() * np.where(rows.uniform(0, 64) < 1, 20, 1)),
)
ZEROS = Pattern("zeros", lambda rows: rows.full(0))
SOME_ZEROS = Pattern("zeros among normal values", lambda rows: rows.normal() * (rows.signs() > 0))

# For an entire input. Rounding must not carry a value out of its range.
WHOLE = (
    ZEROS,
    Pattern("only subnormals", _subnormals),
    Pattern("only values in [0, 1)", lambda rows: np.minimum(rows.uniform(0, 1), 1 - rows.format.roundoff)),
)

_EXACT = Pattern("exact values", partial(_integers, degree=2))
_EXACT_POSITIVE = Pattern("positive exact values", partial(_integers, degree=2, signed=False))
_SPREAD = Pattern("exact values of many sizes", _spread_integers)
_SPARSE = {terms: Pattern(f"{terms} values among zeros", partial(_sparse, terms=terms)) for terms in (1, 2, 3, 8)}
_SPIKED = {terms: Pattern(f"{terms} large among tiny values", partial(_spiked, terms=terms)) for terms in (1, 2, 4)}
_UNMASKED = {
    terms: Pattern(f"{terms} values among {_MASKED:g}", partial(_sparse, terms=terms, background=_MASKED))
    for terms in (2, 3, 8)
}
_FAR_ABOVE = Pattern("2 values far above the rest", partial(_far_above_the_rest, terms=2))
_CANCELLING = Pattern("exact values that cancel", partial(_mirrored, sign=-1))
_REPEATED = Pattern("exact values in two equal halves", partial(_mirrored, sign=1))
ONES = Pattern("ones", lambda rows: rows.full(1))
_SIGNS = Pattern("1 and -1", ReductionRows.signs)

# The first three are what every shape gets, however large.
CORE = (
    NORMAL,
    _EXACT,
    _SPARSE[3],
    *ORDINARY[1:],
    _EXACT_POSITIVE,
    _SPREAD,
    _SPIKED[2],
    _UNMASKED[3],
    Pattern(f"one zero among {_MASKED:g}", partial(_plateau, most=1)),
    *(Pattern("values at every fourth place", partial(_comb, phase=phase)) for phase in range(4)),
    *(Pattern(f"a dominant value {position}", partial(_dominant, position=position)) for position in POSITIONS),
    *(
        Pattern(f"one value, {position}", partial(_dominant, position=position, background=0))
        for position in ("first", "last")
    ),
)

# For gate 4. The first five are what every shape gets.
SUMS = (
    _SPIKED[1],
    _SPREAD,
    _EXACT,
    _SPARSE[2],
    _FAR_ABOVE,
    *[_SPIKED[1]] * 15,
    *[_FAR_ABOVE] * 7,
    *[_SPIKED[2], _SPIKED[4], *_SPARSE.values(), *_UNMASKED.values(), _SPREAD, _EXACT_POSITIVE, _CANCELLING] * 2,
    _REPEATED,
    Pattern("long exact values", partial(_integers, degree=1)),
    Pattern("long positive exact values", partial(_integers, degree=1, signed=False)),
    Pattern("large exact values that cancel", partial(_mirrored, sign=-1, scale=2.0**10)),
    *(Pattern(f"up to {most} ties among {_MASKED:g}", partial(_plateau, most=most)) for most in (2, 8, 64, 4096)),
    *(Pattern(f"values near {2**power}", partial(_offset, power=power, sign=1)) for power in (3, 5)),
    *(Pattern(f"a term 2^-{bits} of two that cancel", partial(_nearly_lost, bits=bits)) for bits in range(8, 23)),
    ZEROS,
    POSITIVE,
)
OPPOSITE_HALVES = Pattern("inexact values that cancel", partial(_roughly_mirrored, sign=-1))
EQUAL_HALVES = Pattern("inexact values in two equal halves", partial(_roughly_mirrored, sign=1))
# What the other inputs hold while one is a comb. None hides a term, and as scores they give even weights.
COMB_PARTNER = Pattern("small values of one size", lambda rows: rows.uniform(1, 2) * rows.signs() / 16)
# For where the usual inputs leave the intervals too wide: in one input, and beside it in the others.
NARROWING = (
    Pattern("4 values of many sizes among zeros", _few_of_many_sizes),
    Pattern("two opposite values among zeros", _opposite_pair),
    Pattern("8 values far above the rest", partial(_far_above_the_rest, terms=8)),
)
NARROWING_PARTNERS = (Pattern("a few tiny values among zeros", _tiny_and_sparse), COMB_PARTNER, NORMAL, ZEROS)
# Beside positive queries, these leave attention a plain sum of a few values.
TIED_KEYS = Pattern(f"a few ties among {_MASKED:g}", _tied_keys)
VALUES_OF_TIED_KEYS = Pattern("a term 2^-12 of two that cancel", _lost_at_tied_keys)
POSITIVE_PAIR = Pattern("2 positive values among zeros", lambda rows: np.abs(_sparse(rows, 2)))
# One of these gives a decay just under 1: as it is, through exp, through a sigmoid, or through a softplus.
WEAK_DECAYS = (
    Pattern("values just under 1", lambda rows: 1 - rows.uniform(0, 2**-7)),
    Pattern("values just under 0", lambda rows: -rows.uniform(0, 2**-7)),
    Pattern("values from 5 to 7", lambda rows: rows.uniform(5, 7)),
    Pattern("values from -7 to -5", lambda rows: rows.uniform(-7, -5)),
)
ONE_HOT = Pattern("one value among zeros", _one_hot)
# What the other side of a product holds while one side takes `SUMS`.
SUM_PARTNERS = (_EXACT_POSITIVE, _EXACT, NORMAL, ONES, _REPEATED, _SIGNS, ZEROS)


class Layer(NamedTuple):
    """The patterns for a chain of matrix products."""

    data: Pattern
    matrices: Pattern
    #: Such as biases and the scales of norms.
    others: Pattern


def _weights(rows: ReductionRows, terms: int, gain: float, signed: bool = True) -> Array:
    """Return a few values in each row, whose product with other values is about `gain` times as large as those."""
    values = rows.uniform(0.5, 1.5) * gain / math.sqrt(terms)
    return np.asarray(rows.scattered(terms) * values * (rows.signs() if signed else 1))


_MODEST = Pattern("values from 0.5 to 1", lambda rows: rows.uniform(0.5, 1))
LAYERS = (
    # Positive values keep every ReLU open.
    Layer(
        POSITIVE, Pattern("one positive value among zeros", partial(_weights, terms=1, gain=1, signed=False)), _MODEST
    ),
    *(
        Layer(NORMAL, Pattern(f"{terms} weights among zeros", partial(_weights, terms=terms, gain=1.25)), others)
        for terms, others in ((2, _MODEST), (4, NORMAL), (16, NORMAL))
    ),
    # Beside a residual, a weak branch widens little.
    Layer(NORMAL, Pattern("2 small weights among zeros", partial(_weights, terms=2, gain=2**-3)), _MODEST),
    # These stay exact through 16-bit roundings.
    Layer(
        Pattern("small integers", lambda rows: np.rint(rows.normal() * 3)),
        Pattern("one 1 among zeros", lambda rows: rows.scattered(1) * 1.0),
        ONES,
    ),
)

# The hard patterns that need a row of several elements.
_HARD_ROWS = (
    *(
        Pattern(
            f"a nearly constant row at 2^{power}", partial(_nearly_constant, power=power, step=step), needs_row=True
        )
        for power in (0, 6, 10, 13)
        for step in (2.0**-8, 2.0**-10)
    ),
    *[Pattern("a peak over a low floor", _peak_over_floor, needs_row=True)] * 2,
    Pattern(
        "a peak over a floor near fp32's resolution",
        lambda rows: np.where(rows.scattered(1), 0.0, -16.25),
        needs_row=True,
    ),
    Pattern("ascending values", partial(_sorted, scale=8), needs_row=True),
    Pattern("steeply ascending values", partial(_sorted, scale=256), needs_row=True),
    Pattern("descending values", partial(_sorted, scale=-8), needs_row=True),
    *(
        Pattern(
            f"negative values, the largest {position}",
            partial(_dominant, position=position, offset=-200),
            needs_row=True,
        )
        for position in ("first", "last", ANYWHERE)
    ),
    *[Pattern("a dominant value anywhere", partial(_dominant, position=ANYWHERE), needs_row=True)] * 3,
    *(
        Pattern(f"a tie, {first} and {second}", partial(_tied, positions=(first, second)), needs_row=True)
        for first, second in (
            ("first", "last"),
            ("last but one", "last"),
            ("second", "at the start of a tile"),
            ("at the end of a tile", "at the start of a tile"),
            ("second", "in the middle"),
        )
    ),
    *[Pattern("ties anywhere", partial(_tied, positions=(ANYWHERE,) * 4), needs_row=True)] * 3,
    Pattern("values an ulp apart", lambda rows: 1 + np.rint(rows.normal()) * 2 * rows.format.roundoff, needs_row=True),
    Pattern("-0 before +0 among negative values", _signed_zeros, needs_row=True),
    *(
        Pattern(f"a {side} run of {label}", partial(masked_run, leading=side == "leading", value=value), needs_row=True)
        for side in ("leading", "trailing")
        for label, value in (("-10000", -1e4), ("the lowest value", None))
    ),
    Pattern("large values that cancel", partial(_mirrored, sign=-1, scale=2.0**14), needs_row=True),
)


@functools.cache
def hard(format: Format) -> tuple[Pattern, ...]:
    """Return the patterns that have caught kernels out, over the range of a format."""
    bottom, top = math.log2(format.smallest), math.log2(format.largest)
    return (
        ZEROS,
        SOME_ZEROS,
        Pattern("zeros of both signs", lambda rows: rows.signs() * 0.0),
        ONES,
        Pattern("a constant", lambda rows: rows.full(rows.uniform_per_row(0.1, 4))),
        Pattern("a negative constant", lambda rows: rows.full(rows.uniform_per_row(-400, -1))),
        Pattern("a large constant", lambda rows: rows.full(rows.uniform_per_row(1e3, 3e4))),
        Pattern("negative values", lambda rows: rows.uniform(-3, -0.25)),
        # As in the exact rows, a long row's peak is a power of two, so a sum that is scaled by it stays exact.
        Pattern("small integers", lambda rows: np.rint(rows.normal() * 3).clip(-8, 8)),
        Pattern("integers that tie when rounded", lambda rows: np.rint(_any_magnitude(rows, 0, 12))),
        Pattern("subnormals", lambda rows: rows.uniform(-1, 1) * format.smallest_normal),
        Pattern("the smallest subnormals", lambda rows: np.rint(rows.normal() * 2) * format.smallest),
        Pattern("values of every size", partial(_any_magnitude, low=bottom, high=top)),
        Pattern("values of many sizes", partial(_any_magnitude, low=-12, high=12)),
        Pattern("the lowest value", lambda rows: rows.full(rows.bounds[0])),
        Pattern("values near the lowest allowed", lambda rows: rows.bounds[0] * rows.uniform(0.9, 1)),
        Pattern("values near the largest allowed", lambda rows: rows.bounds[1] * rows.uniform(0.9, 1)),
        *(
            Pattern(f"values of size 2^{power}", partial(_scaled, power=power))
            for power in _SCALES
            if bottom < power < top
        ),
        *(
            Pattern(f"values near {prefix}2^{power}", partial(_offset, power=power, sign=sign))
            for power in _OFFSETS
            if power < top
            for sign, prefix in ((1, ""), (-1, "-"))
        ),
        *_HARD_ROWS,
    )
