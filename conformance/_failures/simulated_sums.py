"""The faults in a sum that a diagnosis simulates, and the test of whether one gives a kernel's outputs."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from kernelgate._judge.samples import Sample
from kernelgate.references._formats import BF16, F16, Array, Format
from kernelgate.references._protocol import (
    ALL_SUM_STRUCTURES,
    COMMON_SUM_STRUCTURES,
    Expected,
    MiscountedSum,
    NarrowSum,
    OutputPart,
    Reference,
)

# The most terms to add when simulating one fault, and when simulating all the faults for one output.
_MOST_TERMS = 1 << 21
_MOST_TERMS_IN_ALL = 1 << 26
# A kernel's fp32 steps move a few terms across a narrow rounding's tie, so one wrong output in so many may differ.
_ONE_MISS_IN = 10
# If a formula has more sums than this, a fault is tried only in all of them together.
_MOST_SUMS_APART = 4
# The relative error of the few fp32 steps that follow a sum.
_ROUNDING_SHARE = 2.0**-19
_TILES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class Agreement(NamedTuple):
    """How many of a kernel's outputs a hypothesis gives."""

    matched: int
    compared: int

    def describe(self, what: str) -> str:
        """Say that the outputs match something."""
        if self.compared == 1:
            return f"the one output compared matches {what}"
        share = "all" if self.matched == self.compared else f"{self.matched:,} of the"
        return f"{share} {self.compared:,} outputs compared match {what}"


@dataclass(frozen=True)
class _Part:
    part: OutputPart
    expected: Expected
    stored: Array
    is_wrong: Array

    @cached_property
    def wrong(self) -> int:
        return int(np.count_nonzero(self.is_wrong))

    def matches(self, fault: NarrowSum | MiscountedSum) -> Array:
        """Return which outputs are a simulated fault's, give or take the steps that follow the sums."""
        expected = self.expected
        with np.errstate(all="ignore"):
            simulated = self.part.simulate(fault)
            # A fault that makes an output larger makes its rounding errors larger too.
            growth = np.fmax(np.abs(simulated) - np.abs(expected.middle), 0)
            widened = replace(expected, radius=expected.radius + _ROUNDING_SHARE * np.nan_to_num(growth, posinf=0))
            is_near = widened.around(simulated + self._offset).admits(self.stored)
            # A wide interval matches much by chance, so where the kernel is wrong, the simulation must be wrong too.
            return np.asarray(is_near & ~(self.is_wrong & expected.admits(expected.stored(simulated))))

    @cached_property
    def _offset(self) -> Array:
        """How far each interval's middle is from a simulation with no fault. They differ where two forms are right."""
        offset = self.expected.middle - self.part.simulate(MiscountedSum())
        return np.where(np.isfinite(offset), offset, 0.0)


class SimulatedSums:
    """Compares simulated faults with samples of one output. It finds no more once its budget is spent."""

    def __init__(self, op: Reference, output: str, intervals: Mapping[Sample, Expected]) -> None:
        self._op, self._output = op, output
        parts = [part for sample, expected in intervals.items() for part in self._parts_of(sample, expected)]
        parts.sort(key=lambda each: -each.wrong / each.part.terms)
        spent = np.cumsum([each.part.terms for each in parts])
        self._parts = parts[: max(1, int(np.count_nonzero(spent <= _MOST_TERMS)))]
        self._simulated_terms = 0
        #: How many of the outputs that are compared lie outside their intervals.
        self.wrong = sum(each.wrong for each in self._parts)
        #: How many sums the output depends on.
        self.count = parts[0].part.sums

    def agreement(self, fault: NarrowSum | MiscountedSum) -> Agreement | None:
        """Return how many outputs a fault gives, or None if they are too few for it to be the cause."""
        misses = wrong = compared = 0
        for number, each in enumerate(self._parts):
            self._simulated_terms += each.part.terms
            if self._simulated_terms > _MOST_TERMS_IN_ALL:
                return None
            misses += int(np.count_nonzero(~each.matches(fault)))
            wrong, compared = wrong + each.wrong, compared + each.stored.size
            # One part may be a single row, and that may be the one in ten.
            if misses * _ONE_MISS_IN > self.wrong or (number and 2 * misses > wrong):
                return None
        return Agreement(compared - misses, compared)

    def gives(self, fault: MiscountedSum, sample: Sample, expected: Expected) -> Array:
        """Return which outputs of another sample are a fault's."""
        given = np.zeros(sample.stored.shape, bool)
        for each in self._parts_of(sample, expected):
            if each.wrong:
                given[each.part.index] = each.matches(fault)
        return given

    def _parts_of(self, sample: Sample, expected: Expected) -> Iterator[_Part]:
        wrong = ~expected.admits(sample.stored)
        for part in self._op.output_parts(sample.values, sample.shape, self._output):
            index = part.index
            yield _Part(part, expected[index], sample.stored[index], wrong[index])


def narrow_sums(count: int, accumulators: Iterable[Format]) -> Iterator[NarrowSum]:
    """Yield the narrow sums to try on an output that depends on `count` sums."""
    for format in accumulators:
        if format in (F16, BF16):
            for only in _choices_of_sums(count):
                for structure in ALL_SUM_STRUCTURES if only is None or count == 2 else COMMON_SUM_STRUCTURES:
                    yield NarrowSum(format, structure, rescaled=False, only=only)
        else:
            for truncates in (False, True):
                for structure in COMMON_SUM_STRUCTURES:
                    yield NarrowSum(format, structure, rescaled=False, truncates=truncates)


class Miscount(NamedTuple):
    """A way to miscount a sum's terms, with the words that report it."""

    fault: MiscountedSum
    cause: str
    #: Completes "the outputs match ...".
    simulated: str = "that fault"


def miscounted_sums(count: int) -> Iterator[Miscount]:
    """Yield the miscounts to try on an output that depends on `count` sums."""
    for only in _choices_of_sums(count):
        yield Miscount(MiscountedSum(kept=lambda n: slice(n - 1), only=only), "a sum leaves out its last term")
        yield Miscount(MiscountedSum(kept=lambda n: slice(1, n), only=only), "a sum leaves out its first term")
        yield Miscount(MiscountedSum(divisor=lambda n: n - 1, only=only), "a mean of n terms is divided by n - 1")
        yield Miscount(MiscountedSum(divisor=lambda n: n + 1, only=only), "a mean of n terms is divided by n + 1")
    for tile in _TILES:
        # Several tiles give the same sum at one length, so the cause names none.
        simulated = f"a sum that stops at its last multiple of {tile} terms"
        yield Miscount(MiscountedSum(kept=partial(_whole_tiles, tile=tile)), "a sum leaves out its tail", simulated)
        cause = f"a mean is divided by its length rounded up to a multiple of {tile}"
        yield Miscount(MiscountedSum(divisor=partial(_padded_length, tile=tile)), cause)


def _choices_of_sums(count: int) -> list[Set[int] | None]:
    """List which of a formula's sums may be faulty: all, each alone, and all but one."""
    numbers = frozenset(range(count) if 1 < count <= _MOST_SUMS_APART else ())
    return [None, *dict.fromkeys([*(frozenset({each}) for each in numbers), *(numbers - {each} for each in numbers)])]


def _whole_tiles(length: int, tile: int) -> slice:
    return slice(length // tile * tile)


def _padded_length(length: int, tile: int) -> int:
    return -(-length // tile) * tile
