"""Classify the inputs that an output element depends on: everyday values, or *traits* such as NaN or large values."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from kernelgate._declare.kernel import Kernel
from kernelgate._inputs import pattern_sets, patterns
from kernelgate._inputs.cases import Case, gather
from kernelgate._inputs.input_sets import InputSet, InputSpec
from kernelgate._judge.samples import EXCLUDABLE, InputKind, Trait
from kernelgate.references._formats import Array, Format
from kernelgate.references._protocol import Operand

# The largest value of an everyday row lies between these, unless it is zero. Above, exp is near its overflow.
_LEAST_PEAK, _MOST_PEAK = 2.0**-5, 2.0**6
# Gate 4's rows reach up to here, to show a sum's lost bits. A small error among such values is an everyday one.
_MOST_PROBING_PEAK = 2.0**11
# They reach down to here, which is still a normal number in f16.
_LEAST_PROBING_SIZE = 2.0**-14
# A row of so many values or more is nearly constant if they differ, but by less than this share of their size.
_LEAST_FLAT_ROW, _LEAST_SPREAD = 4, 2.0**-6
_MOST_INTEGER = 2.0**24
_ORDINARY_LABELS = {pattern.label for pattern in patterns.ORDINARY}
_WORDS = {
    Trait.NAN: "NaN",
    Trait.PLUS_INF: "+Inf",
    Trait.MINUS_INF: "-Inf",
    Trait.LARGE: "large values",
    Trait.TINY: "tiny values",
    Trait.NEARLY_EQUAL: "nearly equal values",
}


def describe_kind(kind: InputKind) -> str:
    """Put a kind of input into words, as in "NaN and -Inf in x, and large values in w"."""
    by_input: dict[str, list[str]] = {}
    for name, trait in sorted(kind):
        by_input.setdefault(name, []).append(_WORDS[trait])
    return ", and ".join(f"{' and '.join(words)} in {name}" for name, words in by_input.items())


def kind_of(traits: Mapping[str, int]) -> InputKind:
    """Return the kind of input in which each input has these traits."""
    return frozenset((name, trait) for name, flags in traits.items() for trait in Trait(int(flags)))


class InputKinds:
    """The traits of one input set's values, as they bear on one output."""

    def __init__(self, kernel: Kernel, input_set: InputSet, output: Operand) -> None:
        self._kernel, self._input_set, self._output = kernel, input_set, output
        op = self._op = input_set.op
        self._inputs = [operand for name, operand in op.inputs.items() if name in op.inputs_of(output.name)]

    def peaks(self, index: Mapping[str, Array]) -> dict[str, Array]:
        """Return each input's largest finite size behind the output's elements at an index into the input set."""
        return {each.name: self._at(each, self._summaries[each.name][1], index) for each in self._inputs}

    def traits(self, index: Mapping[str, Array], is_gross: Array | bool) -> dict[str, Array]:
        """Return each input's traits behind those elements. For a gross error, fewer values count as everyday."""
        peaks = self.peaks(index)
        return {
            each.name: _with_sizes(
                each, self._at(each, self._summaries[each.name][0], index), peaks[each.name], is_gross
            )
            for each in self._inputs
        }

    def ranges(self, index: Mapping[str, int], names: Iterable[str]) -> dict[str, tuple[float, float]]:
        """Return the least and the largest finite value of some inputs, behind one element or else in the whole set."""
        found = {}
        for name in names:
            operand = self._op.inputs[name]
            own = (
                index.get(dim, slice(None)) if dim in self._own_dims(operand) else slice(None) for dim in operand.dims
            )
            values = np.asarray(self._input_set.values[name][tuple(own)], np.float64)
            finite = values[np.isfinite(values)]
            found[name] = (float(finite.min(initial=0)), float(finite.max(initial=0)))
        return found

    def kind_of_launch(self, case: Case) -> InputKind:
        """Return what any row of a launch has that could spoil the outputs of everyday rows beside it."""
        launched = {dim: np.unique(case.indices[dim]) for dim in self._op.batch_dims}
        traits = {}
        for each in (each for each in self._inputs if each.format.is_float):
            flags, peaks = self._summaries[each.name]
            flags = gather(each, _with_sizes(each, flags, peaks, False) & int(EXCLUDABLE), launched)
            traits[each.name] = int(np.bitwise_or.reduce(flags, axis=None))
        return kind_of(traits)

    @cached_property
    def _summaries(self) -> dict[str, tuple[Array, Array]]:
        return {each.name: _summary(self._kernel, self._input_set, each, self._own_dims(each)) for each in self._inputs}

    def _own_dims(self, operand: Operand) -> list[str]:
        """Return the dimensions along which each of the output's elements reads just one index of an input."""
        reduced = self._op.reduced_dims[operand.name]
        return [dim for dim in operand.dims if dim in self._output.dims and dim not in reduced]

    def _at(self, operand: Operand, summary: Array, index: Mapping[str, Array]) -> Array:
        own = self._own_dims(operand)
        return np.asarray(summary[tuple(index[dim] if dim in own else 0 for dim in operand.dims)])


def with_everyday_values(kernel: Kernel, case: Case, seed: int, kept: tuple[str, Trait] | None = None) -> Case:
    """Return a case with ordinary values in each floating-point row that has a trait, but for those `kept`."""
    input_set = case.input_set
    ordinary = InputSpec(pattern_sets.ordinary(kernel), input_set.shape, 0).generate(kernel, seed)
    values, labels = dict(input_set.values), {}
    for name in pattern_sets.float_inputs(kernel):
        operand, reduced = kernel.op.inputs[name], kernel.op.reduced_dims[name]
        flags, peaks = _summary(kernel, input_set, operand, [dim for dim in operand.dims if dim not in reduced])
        allowed = int(kept[1]) if kept and kept[0] == name else 0
        is_replaced = _with_sizes(operand, flags, peaks, True) & ~allowed != 0
        values[name] = np.where(is_replaced, ordinary.values[name], values[name])
        labels[name] = np.where(is_replaced, ordinary.labels[name], input_set.labels.get(name, "other values"))
    return replace(case, input_set=InputSet(kernel.op, input_set.shape, values, labels))


def _summary(kernel: Kernel, input_set: InputSet, operand: Operand, kept_dims: list[str]) -> tuple[Array, Array]:
    """Reduce an input to its traits and its largest finite size, along every dimension but `kept_dims`."""
    values = np.asarray(input_set.values[operand.name], np.float64)
    axes = tuple(axis for axis, dim in enumerate(operand.dims) if dim not in kept_dims)
    if not operand.format.is_float:
        low, high = kernel.integer_bounds(operand.name, input_set.shape)
        peaks = np.abs(values).max(axes, keepdims=True)
        # If it takes no smaller values, these are its everyday ones.
        return np.zeros(peaks.shape, int), peaks * (low <= _MOST_INTEGER and high >= -_MOST_INTEGER)
    is_hard = np.ones(values.shape, bool)
    if (labels := input_set.labels.get(operand.name)) is not None:
        is_hard &= _has_label(labels, _hard_labels(operand.format))
        # Ordinary rows are everyday ones, also where chance or a domain makes them large or small.
        is_ordinary = _has_label(labels, _ORDINARY_LABELS)
        values = np.where(is_ordinary, np.clip(np.abs(values), _LEAST_PEAK, _MOST_PEAK), values)
    peaks = np.where(np.isfinite(values), np.abs(values), 0).max(axes, keepdims=True)
    with np.errstate(invalid="ignore"):
        spreads = np.ptp(values, axes, keepdims=True)
    is_flat = (spreads > 0) & (spreads < _LEAST_SPREAD * peaks) & (values.size >= _LEAST_FLAT_ROW * peaks.size)
    masks = {
        Trait.NAN: np.isnan(values),
        Trait.PLUS_INF: values == np.inf,
        Trait.MINUS_INF: values == -np.inf,
        Trait.LARGE: is_hard & np.isfinite(values) & (np.abs(values) > _MOST_PEAK),
        Trait.TINY: is_hard & (peaks > 0) & (peaks < _LEAST_PEAK),
        Trait.NEARLY_EQUAL: is_hard & is_flat,
    }
    return np.asarray(sum(int(trait) * mask.any(axes, keepdims=True) for trait, mask in masks.items())), peaks


def _has_label(labels: Array, among: Set[str]) -> Array:
    return np.reshape([label in among for label in labels.flat], labels.shape)


@cache
def _hard_labels(format: Format) -> set[str]:
    """Return the labels of the patterns that test extreme sizes, without those that gate 4 uses to expose a sum."""
    return {pattern.label for pattern in patterns.hard(format)} - {pattern.label for pattern in patterns.SUMS}


def _with_sizes(operand: Operand, traits: Array, peaks: Array, is_gross: Array | bool) -> Array:
    """Add to the traits of a summary those that follow from its sizes."""
    if not operand.format.is_float:
        return np.asarray(int(Trait.LARGE) * (peaks > _MOST_INTEGER))
    is_large = peaks > np.where(is_gross, _MOST_PEAK, _MOST_PROBING_PEAK)
    is_tiny = (peaks > 0) & (peaks < np.where(is_gross, _LEAST_PEAK, _LEAST_PROBING_SIZE))
    return np.asarray(traits | int(Trait.LARGE) * is_large | int(Trait.TINY) * is_tiny)
