"""Small parts of a launch, on which a variant of the op can be tested without launching again."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property

import numpy as np

from kernelgate._inputs.cases import Case, gather
from kernelgate.references._formats import Array, decode
from kernelgate.references._protocol import Operand, Reference, Shape

# In units of `Reference.work`. A sample is cut down to this if it can be.
_SAMPLE_WORK = 1 << 17


class Trait(IntFlag):
    """What sets an input's values apart from everyday ones."""

    NAN = 1
    PLUS_INF = 2
    MINUS_INF = 4
    LARGE = 8
    TINY = 16
    NEARLY_EQUAL = 32


#: The traits that a domain can rule out, and keep all everyday values.
EXCLUDABLE = Trait.NAN | Trait.PLUS_INF | Trait.MINUS_INF | Trait.LARGE
#: Those of finite values.
FINITE = Trait.LARGE | Trait.TINY | Trait.NEARLY_EQUAL


#: The kind of input that shows a failure: each trait, with the input that has it. It is empty for everyday values.
InputKind = frozenset[tuple[str, Trait]]


@dataclass(frozen=True, eq=False)
class Sample:
    """Some distinct entries of a launch: their inputs and one of their outputs, in float64."""

    shape: Shape
    values: Mapping[str, Array]
    stored: Array


@dataclass(frozen=True, eq=False)
class Counterexample:
    """One wrong element, in a sample that begins with its entry."""

    op: Reference
    output: str
    reason: str
    sample: Sample
    #: Its index along each dimension of the launch.
    position: Mapping[str, int]
    kind: InputKind
    is_gross: bool
    #: The least and the largest finite value of each input in `kind`, among those that the element may depend on.
    ranges: Mapping[str, tuple[float, float]]

    @property
    def index(self) -> tuple[int, ...]:
        """Its index in `sample` and in `entry`."""
        shape = self.sample.shape
        return tuple(0 if dim in self.op.batch_dims else at % shape[dim] for dim, at in self.position.items())

    @cached_property
    def entry(self) -> Sample:
        """The one entry of the sample that holds the element."""
        op, output = self.op, self.op.outputs[self.output]
        first = {dim: np.arange(1) for dim in op.batch_dims}
        values = {name: gather(op.inputs[name], array, first) for name, array in self.sample.values.items()}
        shape = {**self.sample.shape, **dict.fromkeys(first, 1)}
        return Sample(shape, values, gather(output, self.sample.stored, first))


def take_sample(case: Case, output: Operand, stored: Array, first: Mapping[str, int]) -> Sample:
    """Return as many distinct entries of a launch as are cheap to evaluate, beginning with the position `first`."""
    op = case.input_set.op
    kept = {}
    for dim in op.batch_dims:
        distinct = np.sort(np.unique(case.indices[dim], return_index=True)[1])
        kept[dim] = np.array(list(dict.fromkeys([first.get(dim, 0), *distinct])))
    group: dict[str, Array] = {}
    for source, target in op.grouped_dims.items():
        if source in case.indices:
            members = case.shape[target] // case.shape[source]
            entry = first.get(target, 0) // members
            group |= {source: np.array([entry]), target: entry * members + np.arange(members)}

    def shape() -> Shape:
        return {**case.input_set.shape, **{dim: len(indices) for dim, indices in (kept | group).items()}}

    while op.work(shape()) > _SAMPLE_WORK and any(len(indices) > 1 for indices in kept.values()):
        widest = max(kept, key=lambda dim: len(kept[dim]))
        kept[widest] = kept[widest][: len(kept[widest]) // 2]
    kept |= group
    in_set = {dim: case.indices[dim][kept[dim]] for dim in kept}
    values = {name: gather(op.inputs[name], unique, in_set) for name, unique in case.input_set.values.items()}
    return Sample(shape(), values, decode(gather(output, stored, kept)))
