"""Judge the launches of one input set, each in the quickest way that gives the same verdict."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from kernelgate._inputs.cases import Case
from kernelgate._judge.compare import Distinct, Score, excused_nans, judge
from kernelgate._judge.on_gpu import passing_score
from kernelgate._launch.launches import LaunchResult
from kernelgate.references._formats import Array, bits_of, decode
from kernelgate.references._protocol import Expected, Offloaded

# A larger input set is seldom launched twice.
_MOST_REMEMBERED_ELEMENTS = 1 << 20


class Judge:
    """Holds an input set's intervals, and remembers the outputs that have passed them."""

    def __init__(self, expected: Mapping[str, Expected]) -> None:
        self.expected = expected
        self._passes: dict[str, _PassedBits] = {}

    def scores(self, case: Case, result: LaunchResult, resolving: Collection[str] = ()) -> dict[str, Score]:
        """Judge each output of a launch. The resolution is measured for those in `resolving`."""
        return {
            name: self._score(Distinct.of(case, output, result.stored[name]), result, name in resolving)
            for name, output in case.input_set.op.outputs.items()
        }

    def _score(self, distinct: Distinct, result: LaunchResult, with_resolution: bool) -> Score:
        name = distinct.output.name
        poison_word, passes = result.poison_words.get(name), self._passes.get(name)
        if passes and (score := passes.recall(distinct)):
            return score
        if isinstance(self.expected, Offloaded):
            score = passing_score(distinct, self.expected, poison_word, with_resolution=with_resolution)
            return score or judge(distinct, self.expected[name], poison_word, with_resolution=with_resolution)
        expected = self.expected[name]
        score = judge(distinct, expected, poison_word, with_resolution=with_resolution)
        if not score.mismatches and 0 < expected.low.size <= _MOST_REMEMBERED_ELEMENTS:
            passes = self._passes[name] = passes or _PassedBits(distinct, expected)
            passes.remember(distinct, score.worst_ratio)
        return score


class _PassedBits:
    """The bits with which each entry of the batch has been right. Most kernels give those at every batch size."""

    def __init__(self, first: Distinct, expected: Expected) -> None:
        self._expected = expected
        self._axes = [first.output.dims.index(dim) for dim in first.in_set]
        self._sizes = [expected.low.shape[axis] for axis in self._axes]
        self._dtype = first.array.dtype
        entries = math.prod(self._sizes)
        self._bits = np.zeros((entries, expected.low.size // entries), bits_of(first.array).dtype)
        #: For each entry, the worst error of a launch in which it was right, or NaN while there has been none.
        self._ratios = np.full(entries, np.nan)

    def remember(self, distinct: Distinct, worst_ratio: float) -> None:
        entries = self._entries(distinct)
        self._bits[entries], self._ratios[entries] = self._by_entry(bits_of(distinct.array)), worst_ratio

    def recall(self, distinct: Distinct) -> Score | None:
        """Return the score of an output whose entries have all been right with these very bits."""
        entries = self._entries(distinct)
        worst_ratio = float(self._ratios[entries].max())
        bits = self._by_entry(bits_of(distinct.array))
        if math.isnan(worst_ratio) or not np.array_equal(self._bits[entries], bits):
            return None
        ranges, unjudged, optional_nans = map(int, self._counts[:, entries].sum(axis=1))
        score = Score(outputs=bits.size, unjudged=unjudged, single_valued=bits.size - ranges, worst_ratio=worst_ratio)
        if optional_nans:
            is_nan = np.isnan(decode(bits.view(self._dtype)))
            score.excused_nans = int(np.count_nonzero(self._may_be_nan[entries] & is_nan))
        return score

    @cached_property
    def _may_be_nan(self) -> Array:
        return self._by_entry(excused_nans(self._expected, np.array(np.nan)))

    @cached_property
    def _counts(self) -> Array:
        """For each entry: its intervals of several values, those that are too wide, and those that may be NaN."""
        masks = (self._by_entry(self._expected.low < self._expected.high), self._by_entry(self._expected.vague))
        return np.array([np.count_nonzero(mask, axis=1) for mask in (*masks, self._may_be_nan)])

    def _entries(self, distinct: Distinct) -> Array:
        entries, *others = distinct.in_set.values() or [np.zeros(1, np.intp)]
        for size, indices in zip(self._sizes[1:], others, strict=True):
            entries = (entries[:, None] * size + indices).ravel()
        return entries

    def _by_entry(self, array: Array) -> Array:
        """Return an array of the output's axes as a matrix, with a row for each entry of the batch."""
        others = [axis for axis in range(np.ndim(array)) if axis not in self._axes]
        return np.transpose(array, self._axes + others).reshape(-1, self._bits.shape[1])
