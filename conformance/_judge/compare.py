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


class _Chunk(NamedTuple):
    """A part of an output, with the intervals of its elements."""

    #: Its indices in the launch, along the dimensions of which it holds only some.
    indices: dict[str, Array]
    stored: Array
    expected: Expected


def judge(
    case: Case,
    output: Operand,
    expected: Expected,
    stored: Stored,
    poison_word: int | None,
    *,
    with_resolution: bool = False,
) -> Score:
    """Compare every element of `stored` with its interval. `expected` has the shape of the case's input set.

    `poison_word` is what the output held before the launch, if that is known.
    """
    kept, distinct = _distinct_rows(case, output, stored)

    def score_of(chunk: _Chunk) -> Score:
        values = decode(chunk.stored)
        right = _is_right(chunk, values, poison_word)
        is_range = chunk.expected.low < chunk.expected.high
        ranges = int(np.count_nonzero(is_range))
        score = Score(outputs=values.size, single_valued=values.size - ranges)
        if with_resolution:
            score.resolution = resolution_of(chunk.expected)
        if ranges:
            score.unjudged = int(np.count_nonzero(chunk.expected.vague))
        if chunk.expected.nan.any():
            had_choice = chunk.expected.nan & ~np.isnan(chunk.expected.low) & ~chunk.expected.vague
            score.excused_nans = int(np.count_nonzero(had_choice & np.isnan(values)))
        if not right.all():
            wrong = _wrong_by_reason(output, chunk, values, ~right, poison_word)
            score.mismatches = {each.reason: each.mismatch(output.name, 0) for each in wrong}
        elif ranges:
            score.worst_ratio = chunk.expected.worst_admitted_ratio(values, is_range)
        return score

    chunks, total = _chunks(case, output, expected, kept, distinct), Score()
    for score in in_threads(score_of, chunks) if distinct.size >= LARGE else map(score_of, chunks):
        total.include(score)
        for reason, mismatch in score.mismatches.items():
            total.mismatches.setdefault(reason, mismatch)
    return total


def wrong_elements(
    case: Case, output: Operand, expected: Expected, stored: Stored, poison_word: int | None
) -> Iterator[WrongElements]:
    """Yield all the elements that `judge` finds wrong, some at a time."""
    for chunk in _chunks(case, output, expected, *_distinct_rows(case, output, stored)):
        values = decode(chunk.stored)
        wrong = ~_is_right(chunk, values, poison_word)
        if wrong.any():
            yield from _wrong_by_reason(output, chunk, values, wrong, poison_word)


def right_elements(case: Case, output: Operand, expected: Expected, stored: Array, poison_word: int | None) -> Array:
    """Return a mask of the elements of `stored` that are right."""
    right = np.empty(stored.shape, bool)
    for chunk in _chunks(case, output, expected, {}, stored):
        spans = {dim: slice(at[0], at[-1] + 1) for dim, at in chunk.indices.items()}
        index: list[Any] = [*(spans.get(dim, slice(None)) for dim in output.dims), ...]
        right[*index] = _is_right(chunk, decode(chunk.stored), poison_word)
    return right


def holds_poison(stored: Array, word: int | None) -> Array:
    """Return a mask of the elements that are made of a 16-bit poison word. One byte is too little to tell."""
    if word is None or stored.itemsize < 2:
        return np.zeros(stored.shape, bool)
    return np.asarray(bits_of(stored) == int.from_bytes(word.to_bytes(2) * (stored.itemsize // 2)))


def _is_right(chunk: _Chunk, values: Array, poison_word: int | None) -> Array:
    right = chunk.expected.admits(values)
    if poison_word is not None and poison_word >> _POISON_SLOT_BITS == NAN.word >> _POISON_SLOT_BITS:
        # Where NaN is right, a NaN that was there before the launch is not.
        right &= ~holds_poison(chunk.stored, poison_word)
    return right


def _distinct_rows(case: Case, output: Operand, stored: Stored) -> tuple[dict[str, Array], Array]:
    """Drop each row that has the inputs and the bits of an earlier one, since it shares that one's verdict.

    Return the indices that are kept along each batch dimension that repeats, and what they hold.
    """
    kept = {}
    for dim in case.input_set.op.batch_dims:
        if len(case.indices[dim]) > case.input_set.shape[dim]:
            kept[dim], left = stored.distinct(output.dims.index(dim), case.indices[dim])
            stored = Stored(left)
    return kept, stored.array


def _chunks(
    case: Case, output: Operand, expected: Expected, kept: Mapping[str, Array], stored: Array
) -> Iterator[_Chunk]:
    """Cut `stored`, which holds the `kept` indices of an output, along the first batch dimension and then others."""
    batch_dims = case.input_set.op.batch_dims
    if not batch_dims:
        yield from _pieces(output, _Chunk({}, stored, expected))
        return
    leading, axis = batch_dims[0], output.dims.index(batch_dims[0])
    rows = kept.get(leading, np.arange(stored.shape[axis]))
    in_set = {dim: case.indices[dim][kept.get(dim, slice(None))] for dim in batch_dims}
    step = max(1, _CHUNK_ELEMENTS * rows.size // max(stored.size, 1))
    for start in range(0, rows.size, step):
        span = slice(start, start + step)
        intervals = _gather_intervals(expected, output, {**in_set, leading: in_set[leading][span]})
        chunk = _Chunk({**kept, leading: rows[span]}, stored[(slice(None),) * axis + (span,)], intervals)
        yield from _pieces(output, chunk)


def _pieces(output: Operand, chunk: _Chunk) -> Iterator[_Chunk]:
    """Cut a chunk that is still large, such as one image, along its outermost axes."""
    if chunk.stored.size <= 2 * _CHUNK_ELEMENTS:
        yield chunk
        return
    axis, length = next((axis, length) for axis, length in enumerate(chunk.stored.shape) if length > 1)
    dim, step = output.dims[axis], max(1, _CHUNK_ELEMENTS * length // chunk.stored.size)
    indices = chunk.indices.get(dim)
    for start in range(0, length, step):
        index = (*[slice(None)] * axis, span := slice(start, min(start + step, length)))
        own = np.arange(span.start, span.stop) if indices is None else indices[span]
        yield from _pieces(output, _Chunk({**chunk.indices, dim: own}, chunk.stored[index], chunk.expected[index]))


def _gather_intervals(expected: Expected, output: Operand, indices: Mapping[str, Array]) -> Expected:
    """Take some entries of an input set's intervals. Most indices are consecutive, and those need no copy."""
    runs = {dim: slice(at[0], at[-1] + 1) for dim, at in indices.items() if (at[1:] == at[:-1] + 1).all()}
    expected = expected[tuple(runs.get(dim, slice(None)) for dim in output.dims)]
    rest = {dim: at for dim, at in indices.items() if dim not in runs}
    return expected.select(partial(gather, output, indices=rest)) if rest else expected


def _wrong_by_reason(
    output: Operand, chunk: _Chunk, values: Array, wrong: Array, poison_word: int | None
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
