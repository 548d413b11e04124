"""One launch's inputs: the rows of an input set, gathered to a shape of any batch size."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kernelgate._inputs.input_sets import InputSet
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Operand, Reference, Shape
from kernelgate.runners._api.rows import take_along
from kernelgate.runners._memory.gathered import GatheredInput, Input, as_array


@dataclass(frozen=True, eq=False)
class Case:
    """The inputs of one launch."""

    input_set: InputSet
    shape: Shape
    #: For each batch, table or grouped dimension, the entry of the input set that stands at each index.
    indices: Mapping[str, Array]

    @classmethod
    def from_values(cls, op: Reference, shape: Shape, values: Mapping[str, Array]) -> "Case":
        """Return the case that launches exactly these values."""
        return cls(InputSet(op, shape, values), shape, {dim: np.arange(shape[dim]) for dim in op.batch_dims})

    @cached_property
    def stored(self) -> Mapping[str, Input]:
        """The inputs as the kernel gets them."""
        return {name: self._gathered(name, unique) for name, unique in self.input_set.stored.items()}

    def gathered_dims(self, operand: Operand) -> list[str]:
        """Return those of an operand's dimensions along which it is made of the input set's entries."""
        return [dim for dim in self.indices if dim in operand.dims]

    def values(self) -> dict[str, Array]:
        """Return the inputs as arrays of the launch's shape."""
        return {name: as_array(self._gathered(name, unique)) for name, unique in self.input_set.values.items()}

    def restricted(self, kept: Mapping[str, Array]) -> "Case":
        """Return this case with only the `kept` indices along some batch dimensions."""
        indices = {dim: self.indices[dim][kept[dim]] for dim in kept}
        sizes = {dim: len(kept[dim]) for dim in kept}
        return Case(self.input_set, {**self.shape, **sizes}, {**self.indices, **indices})

    def in_input_set(self, position: Mapping[str, Any]) -> dict[str, Any]:
        """Translate a position in the launch, of one element or of arrays of them, to its place in the input set."""
        return {dim: self.indices[dim][at] if dim in self.indices else at for dim, at in position.items()}

    def labels(self, position: Mapping[str, int]) -> dict[str, str]:
        """Return the label of each input's pattern at an output's position, for the inputs that have just one there."""
        in_set = self.in_input_set(position)
        found = {}
        for name, labels in self.input_set.labels.items():
            axes = zip(self.input_set.op.inputs[name].dims, labels.shape, strict=True)
            index = tuple(in_set.get(dim, slice(None)) if size > 1 else 0 for dim, size in axes)
            distinct = set(np.ravel(labels[index]))
            if len(distinct) == 1:
                found[name] = str(distinct.pop())
        return found

    def _gathered(self, name: str, unique: Array) -> Input:
        """Gather one array of the input set. Where that repeats entries, it is left to the device."""
        unique = self._pointing_into_full_table(name, unique)
        indices = _by_axis(self.input_set.op.inputs[name], self.indices)
        repeated = {axis: indices.pop(axis) for axis in list(indices) if len(indices[axis]) > unique.shape[axis]}
        entries = take_along(unique, indices)
        if not repeated:
            return entries
        return GatheredInput(entries, repeated.pop(0) if 0 in repeated else np.arange(len(entries)), repeated)

    def _pointing_into_full_table(self, name: str, values: Array) -> Array:
        """Translate an index into the input set's small table to the launch's table. Other inputs stay as they are."""
        rule = self.input_set.op.integers.get(name)
        if rule is None or rule.dim is None or not rule.is_index or rule.dim not in self.indices:
            return values
        in_table = _evenly_spaced(self.input_set.shape[rule.dim], self.shape[rule.dim])
        is_padding = values < 0
        return np.where(is_padding, values, in_table[np.maximum(values, 0).astype(np.intp)]).astype(values.dtype)


def gather(operand: Operand, array: Array, indices: Mapping[str, Array]) -> Array:
    """Take `indices` from an operand's array, along each of those dimensions that the operand has."""
    return take_along(array, _by_axis(operand, indices))


def _by_axis(operand: Operand, indices: Mapping[str, Array]) -> dict[int, Array]:
    return {axis: indices[dim] for axis, dim in enumerate(operand.dims) if dim in indices}


def cases(input_set: InputSet, shape: Shape, rng: np.random.Generator, *, from_start: bool) -> Iterator[Case]:
    """Yield cases at `shape` that together hold every entry of the input set.

    A small case begins at the set's first entry with `from_start`, and otherwise at a random one.
    """
    op = input_set.op
    starts = {dim: 0 if from_start else int(rng.integers(input_set.shape[dim])) for dim in op.batch_dims}
    grouped = {source: target for source, target in op.grouped_dims.items() if input_set.shape[source] < shape[source]}
    for launch in range(case_count(op, input_set.shape, shape)):
        indices = {}
        for dim in (*op.batch_dims, *op.table_dims, *grouped):
            unique, size = input_set.shape[dim], shape[dim]
            if size <= unique:
                indices[dim] = (starts.get(dim, 0) + launch * size + np.arange(size)) % unique
            else:
                # Each repetition has a new order, so that no stride of the kernel's can map an entry onto itself.
                repetitions = np.tile(np.arange(unique), (math.ceil(size / unique), 1))
                indices[dim] = rng.permuted(repetitions, axis=1).ravel()[:size]
            if dim in op.table_dims:
                indices[dim][_evenly_spaced(unique, size)] = np.arange(unique)
        for source, target in grouped.items():
            members = shape[target] // shape[source]
            indices[target] = (indices[source][:, None] * members + np.arange(members)).ravel()
        yield Case(input_set, shape, indices)


def case_count(op: Reference, of_input_set: Shape, shape: Shape) -> int:
    """Return how many cases at `shape` it takes to hold an input set."""
    return max((math.ceil(of_input_set[dim] / shape[dim]) for dim in op.batch_dims), default=1)


def _evenly_spaced(count: int, size: int) -> Array:
    """Return `count` indices from 0 to `size - 1`: where a small table's entries stand in a large one."""
    return np.linspace(0, size - 1, count).round().astype(np.intp)
