"""Sort the wrong elements of launches into failure modes, and keep the best example of each, its *witness*."""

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
from kernelgate._launch.launches import Conditions, LaunchResult
from kernelgate.receipts._format.rows import ErrorMap
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Expected, Operand

# Beyond so many examples, only those of everyday values, of a single trait or of a new reason are kept.
_MOST_WITNESSES = 48
# The outputs of a larger launch are not kept for saving.
_MOST_KEPT_ELEMENTS = 1 << 20
# The base in which an element's traits, one digit for each input, make one number. It is odd, so that overflow loses
# no digit altogether.
_CODE_BASE = 67
# `wrong_elements` yields these before the wrong values of the same rows.
_OVERFLOW_REASONS = ("nan-invented", "wrong-infinity")


class FailureMode(NamedTuple):
    """One way in which an output is wrong: for what reason, on what kind of input, and whether grossly."""

    output: str
    reason: str
    kind: InputKind
    is_gross: bool
    #: Whether the element's own inputs are everyday ones, and `kind` is that of other rows in its launch.
    is_beside: bool

    def is_narrower_than(self, other: "FailureMode") -> bool:
        """Tell whether this is at least as wrong as another mode, with only some of that one's traits."""
        return self.reason == other.reason and self.is_gross >= other.is_gross and self.kind < other.kind


class WrongElement(NamedTuple):
    """The element of a launch that best shows a failure mode."""

    mode: FailureMode
    mismatch: Mismatch
    #: The size of its largest input, if that is a large one, and otherwise 0.
    peak: float
    #: Its error, divided by the smallest error that counts as gross.
    grossness: float


@dataclass(frozen=True, eq=False)
class Witness:
    """An example of a failure mode, with all that its finding needs from the launch."""

    mode: FailureMode
    mismatch: Mismatch
    case: Case
    conditions: Conditions
    #: The best example has the lowest rank: the least extreme values, and then the smallest shape.
    rank: tuple[float, int]
    map: ErrorMap
    counterexample: Counterexample
    #: A copy of the launch's outputs, unless they are large.
    outputs: Mapping[str, Array]
    #: A line on the factor by which the launch's output is off, if there is one.
    scale: str

    @property
    def is_everyday(self) -> bool:
        return not self.mode.kind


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


class ModeFinder:
    """Finds one output's failure modes in the launches of one input set."""

    def __init__(self, context: CheckContext, input_set: InputSet, output: Operand, expected: Expected) -> None:
        self.input_set, self.expected, self._output = input_set, expected, output
        self.kinds = InputKinds(context.kernel, input_set, output)
        self._sizes = ErrorSizes(input_set, output, expected)

    def of(self, case: Case, result: LaunchResult) -> Iterator[WrongElement]:
        """Yield an element for each failure mode of a launch. A large output may yield a mode several times."""
        output, name = self._output, self._output.name
        kind_of_launch = functools.cache(lambda: self.kinds.kind_of_launch(case))
        overflowed = _OverflowedRows()
        for wrong in wrong_elements(case, output, self.expected, result.stored[name], result.poison_words.get(name)):
            index = case.in_input_set(wrong.position)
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
                kind = own or kind_of_launch()
                mode = FailureMode(name, wrong.reason, kind, bool(is_gross[at]), is_beside=bool(kind) and not own)
                yield WrongElement(mode, wrong.mismatch(name, at), float(large[at]), float(grossness[at]))


class Witnesses:
    """The best example of each failure mode that some launches showed."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self.by_mode: dict[FailureMode, Witness] = {}
        #: For each mode that is not gross, the largest error, which says how loose a declaration must be.
        self._worst: dict[FailureMode, tuple[float, Counterexample]] = {}
        self._latest: dict[str, ModeFinder] = {}

    @property
    def counterexamples(self) -> list[Counterexample]:
        examples = [each for _, each in self._worst.values()] + [each.counterexample for each in self.by_mode.values()]
        return list(dict.fromkeys(examples))

    def of_output(self, name: str) -> list[Witness]:
        """List an output's witnesses, best first."""
        return sorted((each for mode, each in self.by_mode.items() if mode.output == name), key=lambda each: each.rank)

    def include(
        self, case: Case, conditions: Conditions, result: LaunchResult, name: str, expected: Expected
    ) -> set[FailureMode]:
        """Return an output's failure modes in a launch, and keep each example that is the best so far."""
        op, input_set = self._context.kernel.op, case.input_set
        output, finder = op.outputs[name], self._latest.get(name)
        if finder is None or finder.input_set is not input_set or finder.expected is not expected:
            finder = self._latest[name] = ModeFinder(self._context, input_set, output, expected)
        draw: Callable[[], ErrorMap] = functools.cache(
            lambda: error_map(case, output, expected, result.stored[name].array, result.poison_words.get(name))
        )
        modes, elements = set(), op.elements(case.shape)
        for mode, mismatch, peak, grossness in finder.of(case, result):
            modes.add(mode)
            is_wanted = self._wants(mode, (peak, elements))
            is_worst = not mode.is_gross and len(mode.kind) <= 1 and grossness > self._worst.get(mode, (0,))[0]
            if not (is_wanted or is_worst):
                continue
            position = dict(zip(output.dims, mismatch.index, strict=True))
            index = {} if mode.is_beside else case.in_input_set(position)
            ranges = finder.kinds.ranges(index, {operand for operand, _ in mode.kind})
            sample = take_sample(case, output, result.stored[name].array, position)
            example = Counterexample(op, name, mode.reason, sample, position, mode.kind, mode.is_gross, ranges)
            if is_worst:
                self._worst[mode] = grossness, example
            if not is_wanted:
                continue
            outputs = result.kept().outputs if elements <= _MOST_KEPT_ELEMENTS else {}
            # This copy lets the input set's intervals and the gathered inputs be freed.
            light = replace(case, input_set=InputSet(op, input_set.shape, input_set.values, input_set.labels))
            may_be_scaled = mode.reason == "wrong-value" and not mode.kind and not self._context.is_control
            scale = scale_line(case, output, expected, result.stored[name].array) if may_be_scaled else ""
            rank = (peak, elements)
            self.by_mode[mode] = Witness(mode, mismatch, light, conditions, rank, draw(), example, outputs, scale)
        return modes

    def _wants(self, mode: FailureMode, rank: tuple[float, int]) -> bool:
        if mode in self.by_mode:
            return rank < self.by_mode[mode].rank
        if len(self.by_mode) < _MOST_WITNESSES or len(mode.kind) <= 1:
            return True
        return not any((other.output, other.reason) == (mode.output, mode.reason) for other in self.by_mode)
