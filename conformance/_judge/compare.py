"""The comparison of a launch's outputs with their intervals."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelgate._inputs.cases import Case, gather
from kernelgate._inputs.threads import LARGE, in_threads
from kernelgate._judge.resolution import Resolution, resolution_of
from kernelgate._launch.outputs import Stored
from kernelgate.references._formats import Array, bits_of, decode
from kernelgate.references._protocol import Expected, Operand
from kernelgate.runners._memory.guarded import NAN

_CHUNK_ELEMENTS = 1 << 16
# A poison's words differ from buffer to buffer in so many low bits.
_POISON_SLOT_BITS = 4


@dataclass(frozen=True)
class Mismatch:
    """An element of an output that is wrong for one reason."""

    output: str
    reason: str
    index: tuple[int, ...]
    stored: float
    #: That one element's interval.
    expected: Expected
    #: Its error over its error bound.
    ratio: float


class WrongElements(NamedTuple):
    """Some elements of an output that are wrong for one reason, as flat arrays."""

    reason: str
    #: Their indices in the launch, along each of the output's dimensions.
    position: dict[str, Array]
    stored: Array
    expected: Expected

    def mismatch(self, output: str, at: int) -> Mismatch:
        """Return one of them."""
        interval, stored = self.expected[[at]], self.stored[[at]]
        index = tuple(int(indices[at]) for indices in self.position.values())
        return Mismatch(output, self.reason, index, stored.item(), interval, float(interval.error_ratios(stored)[0]))


@dataclass
class Score:
    """Counts of judged elements. A row with the same inputs and bits as another is not counted again."""

    outputs: int = 0
    #: Those for which almost any value is right.
    unjudged: int = 0
    #: The others that hold a NaN, where a number was right too.
    excused_nans: int = 0
    #: Those for which only one value is right.
    single_valued: int = 0
    #: The largest error among the right ones, over its error bound.
    worst_ratio: float = 0.0
    resolution: Resolution = field(default_factory=Resolution)
    #: By reason.
    mismatches: dict[str, Mismatch] = field(default_factory=dict)

    def include(self, other: "Score") -> None:
        """Add another score's counts to these. Its mismatches are left out."""
        self.outputs += other.outputs
        self.unjudged += other.unjudged
        self.excused_nans += other.excused_nans
        self.single_valued += other.single_valued
        self.worst_ratio = max(self.worst_ratio, other.worst_ratio)
        self.resolution.include(other.resolution)


class Chunk(NamedTuple):
    """A part of an output, with the intervals of its elements."""

    #: Its indices in the launch, along the dimensions of which it holds only some.
    indices: dict[str, Array]
    stored: Array
    expected: Expected


class Distinct(NamedTuple):
    """An output without the rows that have the inputs and the bits of an earlier one, and so share its verdict."""

    case: Case
    output: Operand
    #: The indices that are kept, along each batch dimension that repeats.
    kept: Mapping[str, Array]
    stored: Stored

    @classmethod
    def of(cls, case: Case, output: Operand, stored: Stored) -> "Distinct":
        kept = {}
        for dim in case.gathered_dims(output):
            if len(case.indices[dim]) > case.input_set.shape[dim]:
                kept[dim], stored = stored.distinct(output.dims.index(dim), case.indices[dim])
        return cls(case, output, kept, stored)

    @property
    def array(self) -> Array:
        return self.stored.array

    @property
    def in_set(self) -> dict[str, Array]:
        """For each batch dimension, the entry of the input set that stands at each index of `array`."""
        dims = self.case.gathered_dims(self.output)
        return {dim: self.case.indices[dim][self.kept.get(dim, slice(None))] for dim in dims}


def judge(distinct: Distinct, expected: Expected, poison_word: int | None, *, with_resolution: bool = False) -> Score:
    """Compare every element of an output with its interval. `expected` has the shape of the case's input set.

    `poison_word` is what the output held before the launch, if that is known.
    """

    def score_of(chunk: Chunk) -> Score:
        values = decode(chunk.stored)
        right = _is_right(chunk, values, poison_word)
        is_right = bool(right.all())
        score = count(chunk.expected, values, is_right=is_right, with_resolution=with_resolution)
        if not is_right:
            wrong = _wrong_by_reason(distinct.output, chunk, values, ~right, poison_word)
            score.mismatches = {each.reason: each.mismatch(distinct.output.name, 0) for each in wrong}
        return score

    parts, total = chunks(distinct, expected), Score()
    for score in in_threads(score_of, parts) if distinct.array.size >= LARGE else map(score_of, parts):
        total.include(score)
        for reason, mismatch in score.mismatches.items():
            total.mismatches.setdefault(reason, mismatch)
    return total


def count(expected: Expected, values: Array, *, is_right: bool, with_resolution: bool) -> Score:
    """Return the counts for some values and their intervals, on the host or on a GPU."""
    is_range = expected.low < expected.high
    ranges = int(np.count_nonzero(is_range))
    score = Score(outputs=values.size, single_valued=values.size - ranges)
    if with_resolution:
        score.resolution = resolution_of(expected)
    if ranges:
        score.unjudged = int(np.count_nonzero(expected.vague))
    if expected.nan.any():
        score.excused_nans = int(np.count_nonzero(excused_nans(expected, values)))
    if is_right and ranges:
        score.worst_ratio = expected.worst_admitted_ratio(values, is_range)
    return score


def excused_nans(expected: Expected, values: Array) -> Array:
    """Return a mask of the NaNs in whose place a number would have been right too."""
    excused: Array = expected.nan & ~np.isnan(expected.low) & ~expected.vague & np.isnan(values)
    return excused


def wrong_elements(
    case: Case, output: Operand, expected: Expected, stored: Stored, poison_word: int | None
) -> Iterator[WrongElements]:
    """Yield all the elements that `judge` finds wrong, some at a time."""
    for chunk in chunks(Distinct.of(case, output, stored), expected):
        values = decode(chunk.stored)
        wrong = ~_is_right(chunk, values, poison_word)
        if wrong.any():
            yield from _wrong_by_reason(output, chunk, values, wrong, poison_word)


def right_elements(case: Case, output: Operand, expected: Expected, stored: Array, poison_word: int | None) -> Array:
    """Return a mask of the elements of `stored` that are right."""
    right = np.empty(stored.shape, bool)
    for chunk in chunks(Distinct(case, output, {}, Stored(stored)), expected):
        spans = {dim: slice(at[0], at[-1] + 1) for dim, at in chunk.indices.items()}
        index: list[Any] = [*(spans.get(dim, slice(None)) for dim in output.dims), ...]
        right[*index] = _is_right(chunk, decode(chunk.stored), poison_word)
    return right


def holds_poison(stored: Array, word: int | None) -> Array:
    """Return a mask of the elements that are made of a 16-bit poison word. One byte is too little to tell."""
    if word is None or stored.itemsize < 2:
        return np.zeros(stored.shape, bool)
    return np.asarray(bits_of(stored) == poison_bits(word, stored.itemsize))


def poison_bits(word: int, itemsize: int) -> int:
    return int.from_bytes(word.to_bytes(2) * (itemsize // 2))


def is_nan_poison(word: int | None) -> bool:
    """Tell whether an output held NaNs before the launch. Where NaN is right, such a one is not."""
    return word is not None and word >> _POISON_SLOT_BITS == NAN.word >> _POISON_SLOT_BITS


def _is_right(chunk: Chunk, values: Array, poison_word: int | None) -> Array:
    right = chunk.expected.admits(values)
    if is_nan_poison(poison_word):
        right &= ~holds_poison(chunk.stored, poison_word)
    return right


def chunks(distinct: Distinct, expected: Expected, elements: int = 0, bits: Array | None = None) -> Iterator[Chunk]:
    """Cut an output, or its `bits` on a GPU, into parts of about so many elements.

    The cuts go along the first batch dimension, and then along others.
    """
    output, kept, stored = distinct.output, distinct.kept, distinct.array if bits is None else bits
    in_set, elements = distinct.in_set, elements or _CHUNK_ELEMENTS
    if not in_set:
        yield from _pieces(output, Chunk({}, stored, expected), elements)
        return
    leading = next(iter(in_set))
    axis = output.dims.index(leading)
    rows = kept.get(leading, np.arange(stored.shape[axis]))
    step = max(1, elements * rows.size // max(stored.size, 1))
    for start in range(0, rows.size, step):
        span = slice(start, start + step)
        intervals = _gather_intervals(expected, output, {**in_set, leading: in_set[leading][span]})
        chunk = Chunk({**kept, leading: rows[span]}, stored[(slice(None),) * axis + (span,)], intervals)
        yield from _pieces(output, chunk, elements)


def _pieces(output: Operand, chunk: Chunk, elements: int) -> Iterator[Chunk]:
    """Cut a chunk that is still large, such as one image, along its outermost axes."""
    if chunk.stored.size <= 2 * elements:
        yield chunk
        return
    axis, length = next((axis, length) for axis, length in enumerate(chunk.stored.shape) if length > 1)
    dim, step = output.dims[axis], max(1, elements * length // chunk.stored.size)
    indices = chunk.indices.get(dim)
    for start in range(0, length, step):
        index = (*[slice(None)] * axis, span := slice(start, min(start + step, length)))
        own = np.arange(span.start, span.stop) if indices is None else indices[span]
        piece = Chunk({**chunk.indices, dim: own}, chunk.stored[index], chunk.expected[index])
        yield from _pieces(output, piece, elements)


def _gather_intervals(expected: Expected, output: Operand, indices: Mapping[str, Array]) -> Expected:
    """Take some entries of an input set's intervals. Most indices are consecutive, and those need no copy."""
    runs = {dim: slice(at[0], at[-1] + 1) for dim, at in indices.items() if (at[1:] == at[:-1] + 1).all()}
    expected = expected[tuple(runs.get(dim, slice(None)) for dim in output.dims)]
    rest = {dim: at for dim, at in indices.items() if dim not in runs}
    return expected.select(partial(gather, output, indices=rest)) if rest else expected


def _wrong_by_reason(
    output: Operand, chunk: Chunk, values: Array, wrong: Array, poison_word: int | None
) -> Iterator[WrongElements]:
    """Yield the `wrong` elements of each reason. An element has the first reason that applies to it."""
    low, high = chunk.expected.low, chunk.expected.high
    reasons = {
        "unwritten": holds_poison(chunk.stored, poison_word),
        "nan-dropped": np.isnan(low),
        "nan-invented": np.isnan(values),
        "wrong-infinity": np.isinf(values) | (np.isinf(low) & (low == high)),
        "wrong-value": wrong,
    }
    for reason, applies in reasons.items():
        hits, wrong = wrong & applies, wrong & ~applies
        if hits.any():
            in_chunk = dict(zip(output.dims, np.nonzero(hits) if output.dims else (), strict=True))
            index = {dim: chunk.indices[dim][at] if dim in chunk.indices else at for dim, at in in_chunk.items()}
            yield WrongElements(reason, index, values[hits], chunk.expected[hits])
