"""Sort the wrong elements of launches into distinct ways of being wrong, and keep the best example of each."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kernelgate._failures.error_map import error_map
from kernelgate._failures.error_sizes import ErrorSizes
from kernelgate._failures.input_kinds import InputKinds, kind_of
from kernelgate._failures.scale import scale_line
from kernelgate._inputs.cases import Case
from kernelgate._inputs.input_sets import InputSet
from kernelgate._judge.check import CheckContext
from kernelgate._judge.compare import Mismatch, wrong_elements
from kernelgate._judge.samples import Counterexample, InputKind, Trait, take_sample
from kernelgate._launch.harness import Conditions, LaunchResult
from kernelgate.receipts._format.rows import ErrorMap
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Expected, Operand

# Beyond so many examples, only those of everyday values, of a single trait or of a new reason are kept.
_MOST_WITNESSES = 48
# The outputs of a larger launch are not kept for saving.
_MOST_KEPT_ELEMENTS = 1 << 20
# It is odd and above any traits, so that a code made with it tells any number of inputs apart.
_CODE_BASE = 67
# `wrong_elements` yields these before the wrong values of the same rows.
_OVERFLOW_REASONS = ("nan-invented", "wrong-infinity")


class Way(NamedTuple):
    """One way in which an output is wrong."""

    output: str
    reason: str
    kind: InputKind
    is_gross: bool
    #: Whether the element's own inputs are everyday ones, and `kind` is that of other rows in its launch.
    is_beside: bool


class WrongElement(NamedTuple):
    """The element of a launch that best shows one way of being wrong."""

    way: Way
    mismatch: Mismatch
    #: The size of its largest input, if that is a large one, and otherwise 0.
    peak: float
    #: Its error over the least that is gross.
    grossness: float


@dataclass(frozen=True, eq=False)
class Witness:
    """An example of one way of being wrong, with all that its finding needs from the launch."""

    way: Way
    mismatch: Mismatch
    case: Case
    conditions: Conditions
    #: The least of these is the best example: the mildest of large values, and then the smallest shape.
    rank: tuple[float, int]
    map: ErrorMap
    counterexample: Counterexample
    #: A copy of the launch's outputs, unless they are large.
    outputs: Mapping[str, Array]
    #: A line on the factor by which the launch's output is off, if there is one.
    scale: str

    @property
    def is_everyday(self) -> bool:
        return not self.way.kind


class _OverflowedRows:
    """The input rows that gave a wrong NaN or infinity, told apart by their peaks.

    When a softmax's sum overflows, the row's other outputs become 0. Those errors are small, but have the same cause.
    """

    def __init__(self) -> None:
        self._peaks: dict[str, Array] = {}

    def add(self, peaks: Mapping[str, Array]) -> None:
        self._peaks = {name: np.union1d(self._peaks.get(name, []), each) for name, each in peaks.items()}

    def holds(self, peaks: Mapping[str, Array]) -> Array | bool:
        """Return which elements come from such rows."""
        found: Array | bool = bool(self._peaks)
        for name, known in self._peaks.items():
            found = found & np.isin(peaks[name], known)
        return found


class WayFinder:
    """Finds the ways in which launches of one input set are wrong in one output."""

    def __init__(self, context: CheckContext, input_set: InputSet, output: Operand, expected: Expected) -> None:
        self.input_set, self.expected, self._output = input_set, expected, output
        self.kinds = InputKinds(context.kernel, input_set, output)
        self._sizes = ErrorSizes(input_set, output, expected)

    def of(self, case: Case, result: LaunchResult) -> Iterator[WrongElement]:
        """Yield an element for each way in which a part of a launch's output is wrong."""
        output, name = self._output, self._output.name
        around = functools.cache(lambda: self.kinds.kind_of_launch(case))
        overflowed = _OverflowedRows()
        for wrong in wrong_elements(case, output, self.expected, result.stored[name], result.poison_words.get(name)):
            index = {dim: case.indices[dim][at] if dim in case.indices else at for dim, at in wrong.position.items()}
            grossness = self._sizes.grossness(wrong, index)
            is_gross = grossness > 1
            peaks = self.kinds.peaks(index)
            if wrong.reason in _OVERFLOW_REASONS:
                overflowed.add(peaks)
            traits = self.kinds.traits(index, is_gross | overflowed.holds(peaks))
            codes, large = is_gross.astype(np.int64), np.zeros(is_gross.shape)
            for operand, flags in traits.items():
                traits[operand] = np.broadcast_to(flags, codes.shape)
                codes = codes * _CODE_BASE + flags
                large = np.maximum(large, np.where(flags & int(Trait.LARGE), peaks[operand], 0))
            left = np.arange(codes.size)
            while left.size:
                is_alike = codes[left] == codes[left[0]]
                alike, left = left[is_alike], left[~is_alike]
                at = int(alike[np.argmin(large[alike]) if large[alike[0]] else np.argmax(grossness[alike])])
                own = kind_of({operand: flags[at] for operand, flags in traits.items()})
                way = Way(name, wrong.reason, own or around(), bool(is_gross[at]), not own and bool(around()))
                yield WrongElement(way, wrong.mismatch(name, at), float(large[at]), float(grossness[at]))


class Witnesses:
    """The best example of each way in which some launches were wrong."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self.by_way: dict[Way, Witness] = {}
        #: For each way of being slightly wrong, the largest error, which says how loose a declaration must be.
        self._worst: dict[Way, tuple[float, Counterexample]] = {}
        self._latest: dict[str, WayFinder] = {}

    @property
    def counterexamples(self) -> list[Counterexample]:
        examples = [each for _, each in self._worst.values()] + [each.counterexample for each in self.by_way.values()]
        return list(dict.fromkeys(examples))

    def of_output(self, name: str) -> list[Witness]:
        """List an output's witnesses, best first."""
        return sorted((each for way, each in self.by_way.items() if way.output == name), key=lambda each: each.rank)

    def include(
        self, case: Case, conditions: Conditions, result: LaunchResult, name: str, expected: Expected
    ) -> set[Way]:
        """Keep what a launch shows better than earlier ones of an output, and return the ways in which it is wrong."""
        op, input_set = self._context.kernel.op, case.input_set
        output, finder = op.outputs[name], self._latest.get(name)
        if finder is None or finder.input_set is not input_set or finder.expected is not expected:
            finder = self._latest[name] = WayFinder(self._context, input_set, output, expected)
        draw: Callable[[], ErrorMap] = functools.cache(
            lambda: error_map(case, output, expected, result.stored[name].array, result.poison_words.get(name))
        )
        ways, elements = set(), op.elements(case.shape)
        for way, mismatch, peak, grossness in finder.of(case, result):
            ways.add(way)
            is_wanted = self._wants(way, (peak, elements))
            is_worst = not way.is_gross and len(way.kind) <= 1 and grossness > self._worst.get(way, (0,))[0]
            if not (is_wanted or is_worst):
                continue
            position = dict(zip(output.dims, mismatch.index, strict=True))
            in_set = {dim: int(case.indices[dim][at]) if dim in case.indices else at for dim, at in position.items()}
            ranges = finder.kinds.ranges({} if way.is_beside else in_set, {operand for operand, _ in way.kind})
            sample = take_sample(case, output, result.stored[name].array, position)
            example = Counterexample(op, name, way.reason, sample, position, way.kind, way.is_gross, ranges)
            if is_worst:
                self._worst[way] = grossness, example
            if not is_wanted:
                continue
            outputs = result.kept().outputs if elements <= _MOST_KEPT_ELEMENTS else {}
            # A copy of the case holds neither its set's intervals nor its gathered inputs.
            light = replace(case, input_set=InputSet(op, input_set.shape, input_set.values, input_set.labels))
            may_be_scaled = way.reason == "wrong-value" and not way.kind and not self._context.is_control
            scale = scale_line(case, output, expected, result.stored[name].array) if may_be_scaled else ""
            rank = (peak, elements)
            self.by_way[way] = Witness(way, mismatch, light, conditions, rank, draw(), example, outputs, scale)
        return ways

    def _wants(self, way: Way, rank: tuple[float, int]) -> bool:
        if way in self.by_way:
            return rank < self.by_way[way].rank
        if len(self.by_way) < _MOST_WITNESSES or len(way.kind) <= 1:
            return True
        return not any((other.output, other.reason) == (way.output, way.reason) for other in self.by_way)
