"""Input sets: a few unique rows of every operand, from which launches of any batch size are gathered."""

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kernelgate._declare.kernel import Kernel
from kernelgate._inputs.integers import draw_integers, may_be_all_zero
from kernelgate._inputs.pattern_sets import PatternSet
from kernelgate._inputs.rows import DEFAULT_TILE, ReductionRows
from kernelgate._inputs.threads import LARGE, PART, elementwise, in_threads
from kernelgate.references._formats import Array
from kernelgate.references._protocol import STEP_WORK, Operand, Reference, Shape

_LEAST_BATCH = 4
# Outputs are judged an entry of the first batch dimension at a time, so an input set grows no further along it.
_MOST_LEADING_ENTRIES = 32
_TABLE_ROWS = 32

# These are in units of `Reference.work`. An input set grows to the first at no real cost.
_FREE_WORK = 1 << 14
# A larger one is split.
_MOST_WORK = 1 << 20
# Beyond the first, the heads of an attention repeat as a batch does. Beyond the second, there may be just two.
_MOST_GROUPED_WORK = (1 << 28, 1 << 32)
# What any input set costs, however small.
_OVERHEAD = 1 << 14


def generator(seed: int, *purpose: object) -> np.random.Generator:
    """Return a random generator that depends on nothing but the seed and the `repr` of what it is for."""
    digest = hashlib.sha256(repr((seed, purpose)).encode()).digest()
    return np.random.default_rng(np.frombuffer(digest[::-1], "<u4"))


@dataclass(frozen=True, eq=False)
class InputSet:
    """Values for every input, at a shape whose batch and table dimensions are small."""

    op: Reference
    shape: Shape
    #: In float64, except for 64-bit integers that it would round.
    values: Mapping[str, Array]
    #: For each floating-point input, the label of each row's pattern. Its reduced axes have size 1.
    labels: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def stored(self) -> dict[str, Array]:
        """The values in their operands' own types."""
        return {name: elementwise(self.op.inputs[name].format.encode, values) for name, values in self.values.items()}


@dataclass(frozen=True)
class InputSpec:
    """An input set that is not generated yet. Its rows take the patterns of `pattern_set` from number `start` on."""

    pattern_set: PatternSet
    shape: Shape
    start: int

    @property
    def key(self) -> tuple[object, ...]:
        """What tells it from the other specs of a declaration."""
        return self.pattern_set.name, self.pattern_set.along, tuple(self.shape.items()), self.start

    def generate(self, kernel: Kernel, seed: int) -> InputSet:
        """Generate the values. They depend on nothing but this spec, the declaration and the seed."""
        rng = generator(seed, self.pattern_set.name, self.shape, self.start)
        values, labels = {}, {}
        for name, operand in kernel.op.inputs.items():
            if operand.format.is_float:
                values[name], labels[name] = self._floats(kernel, operand, seed, rng)
            elif name in self.pattern_set.zeroed and may_be_all_zero(kernel, name, self.shape):
                values[name] = np.zeros(operand.extents(self.shape))
            else:
                shared_rng = generator(seed, self.pattern_set.name, self.shape, self.start, "integers")
                values[name] = draw_integers(kernel, operand, self.shape, rng, shared_rng)
        return InputSet(kernel.op, self.shape, values, labels)

    def _floats(self, kernel: Kernel, operand: Operand, seed: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return the values and the labels of one floating-point input."""
        patterns, reduced = self.pattern_set.patterns[operand.name], kernel.op.reduced_dims[operand.name]
        along = kernel.op.row_dims(operand.name)
        if self.pattern_set.along in reduced and self.pattern_set.along not in along:
            along = (self.pattern_set.along,)
        # Rows that are combined along the other reduced dimensions form a group, which shares one pattern.
        across = [dim for dim in reduced if dim not in along]
        length = math.prod(self.shape[dim] for dim in along)
        group_size = math.prod(self.shape[dim] for dim in across)
        tile, domain = _tile(kernel, along), kernel.domain.get(operand.name)

        choices = self._choose_patterns(kernel, operand, seed)
        by_pattern = np.argsort(choices, kind="stable")
        starts = np.flatnonzero(np.diff(choices[by_pattern])) + 1
        alike = [by_pattern[start:stop] for start, stop in itertools.pairwise([0, *starts.tolist(), choices.size])]
        outer = [dim for dim in operand.dims if dim not in reduced]
        values = np.empty(operand.extents(self.shape))
        by_group = values.transpose([operand.dims.index(dim) for dim in (*outer, *across, *along)])

        def rows(groups: int, rng: np.random.Generator) -> ReductionRows:
            return ReductionRows(rng, groups * group_size, length, operand.format, tile, domain)

        def fill(groups: Array, rng: np.random.Generator) -> None:
            own = rows(groups.size, rng)
            place = np.unravel_index(groups, by_group.shape[: len(outer)]) if outer else np.newaxis
            drawn = own.confined(patterns[choices[groups[0]]].draw(own).astype(np.float64, copy=False))
            by_group[place] = drawn.reshape(-1, *by_group.shape[len(outer) :])

        if values.size >= LARGE:
            # Each part has a generator of its own, so the values do not depend on how many threads there are.
            step = max(1, PART // (group_size * length))
            parts = [groups[start : start + step] for groups in alike for start in range(0, groups.size, step)]
            in_threads(lambda job: fill(*job), zip(parts, rng.spawn(len(parts)), strict=True))
        else:
            drawn = np.empty((choices.size, group_size, length))
            for groups in alike:
                drawn[groups] = (
                    patterns[choices[groups[0]]].draw(rows(groups.size, rng)).reshape(-1, group_size, length)
                )
            by_group[...] = rows(choices.size, rng).confined(drawn.reshape(-1, length)).reshape(by_group.shape)

        labels = np.array([pattern.label for pattern in patterns], object)[choices]
        return values, labels.reshape([1 if dim in reduced else self.shape[dim] for dim in operand.dims])

    def _choose_patterns(self, kernel: Kernel, operand: Operand, seed: int) -> Array:
        """Return the number of each row's pattern.

        The order does not depend on `start`, so the specs of one pattern set together cover it.
        """
        pattern_set, count = self.pattern_set, len(self.pattern_set.patterns[operand.name])
        rng = generator(seed, pattern_set.name, self.shape, count, operand.name if pattern_set.shuffled else "")
        fixed = min(pattern_set.essential, count) if operand.name in pattern_set.focus else 0
        order = np.concatenate([np.arange(fixed), fixed + rng.permutation(count - fixed)])
        turns = self.start + np.arange(_row_count(kernel.op, operand.name, self.shape))
        if pattern_set.shuffled:
            # Later rounds through the list pair each pattern with new partners.
            turns += rng.integers(count, size=turns[-1] // count + 1)[turns // count]
        return np.asarray(order[turns % count])


def plan_specs(kernel: Kernel, shape: Shape, pattern_sets: Sequence[PatternSet], budget: float) -> list[InputSpec]:
    """Plan the input sets for all shapes that differ from `shape` only in their batch. Pattern sets take turns.

    They hold every pattern if `budget`, in units of `Reference.work`, allows.
    """
    planned = [_specs_for(kernel, shape, pattern_set, pattern_set.size) for pattern_set in pattern_sets]
    overhead = max(_OVERHEAD, kernel.op.steps * STEP_WORK)
    share = budget / sum(kernel.op.work(spec.shape) + overhead for specs in planned for spec in specs)
    if share < 1:
        for index, pattern_set in enumerate(pattern_sets):
            own_share = min(1.0, 2 * share) if pattern_set.essential else share
            kept = max(1, math.ceil(own_share * pattern_set.size))
            # Where an input set holds only a row or two, essential patterns would be most of the cost,
            # so only the first pattern set keeps them.
            if index == 0 or len(planned[index]) <= pattern_set.size / _LEAST_BATCH:
                kept = max(kept, min(pattern_set.essential, pattern_set.size))
            planned[index] = _specs_for(kernel, shape, pattern_set, kept)
    return [spec for turn in itertools.zip_longest(*planned) for spec in turn if spec]


def _specs_for(kernel: Kernel, shape: Shape, pattern_set: PatternSet, pattern_count: int) -> list[InputSpec]:
    """Return specs that together hold the first `pattern_count` patterns of a set."""
    per_spec = pattern_count
    unique_shape = _unique_shape(kernel, shape, pattern_set, per_spec)
    while kernel.op.work(unique_shape) > _MOST_WORK and per_spec > _LEAST_BATCH:
        per_spec = (per_spec + 1) // 2
        unique_shape = _unique_shape(kernel, shape, pattern_set, per_spec)
    rows = min((_row_count(kernel.op, name, unique_shape) for name in pattern_set.focus), default=pattern_count)
    return [InputSpec(pattern_set, unique_shape, start) for start in range(0, pattern_count, rows)]


def _unique_shape(kernel: Kernel, shape: Shape, pattern_set: PatternSet, pattern_count: int) -> Shape:
    """Return the shape of an input set that has a row for each of so many patterns, as far as its batch allows."""
    op = kernel.op
    sizes = {**shape, **dict.fromkeys(op.batch_dims, _LEAST_BATCH)}
    sizes |= {dim: min(shape[dim], _TABLE_ROWS) for dim in op.table_dims}
    for source, target in op.grouped_dims.items():
        members = shape[target] // shape[source]
        while sizes[source] > 2 and op.work(sizes) > _MOST_GROUPED_WORK[0 if sizes[target] > _LEAST_BATCH else 1]:
            sizes[source] = (sizes[source] + 1) // 2
            sizes[target] = sizes[source] * members
    if op.elements({**sizes, **dict.fromkeys(op.batch_dims, 1)}) > _MOST_WORK and len(op.batch_dims) == 1:
        # Entries that no launch could hold are not worth their memory.
        return sizes | {dim: min(_LEAST_BATCH, kernel.largest[dim]) for dim in op.batch_dims}
    for name in pattern_set.focus:
        if batch_dims := [dim for dim in op.batch_dims if dim in op.inputs[name].dims]:
            widest = max(batch_dims, key=lambda dim: kernel.largest[dim])
            needed = math.ceil(pattern_count * sizes[widest] / _row_count(op, name, sizes))
            sizes[widest] = max(sizes[widest], needed)
    return _grown_while_cheap(kernel, sizes)


def _grown_while_cheap(kernel: Kernel, sizes: dict[str, int]) -> Shape:
    """Double the smallest batch dimension again and again, while that costs next to nothing."""
    op = kernel.op
    # An elementwise op uses one input set for all shapes, so it may as well be rich.
    free_work = _FREE_WORK if any(op.reduced_dims.values()) else 4 * _FREE_WORK
    limits = {dim: kernel.largest[dim] for dim in op.batch_dims}
    if op.batch_dims:
        limits[op.batch_dims[0]] = min(limits[op.batch_dims[0]], _MOST_LEADING_ENTRIES)
    while growing := [dim for dim in limits if sizes[dim] < limits[dim]]:
        smallest = min(growing, key=lambda dim: sizes[dim])
        doubled = sizes | {smallest: 2 * sizes[smallest]}
        if op.work(doubled) > free_work:
            break
        sizes = doubled
    return sizes


def _tile(kernel: Kernel, row_dims: Sequence[str]) -> int:
    """Return the declared tile of a row's innermost dimension, or a common one."""
    rule = kernel.dims.get(row_dims[-1]) if row_dims else None
    return rule.tile if rule is not None and rule.tile else DEFAULT_TILE


def _row_count(op: Reference, name: str, shape: Shape) -> int:
    """Return how many patterns an input can hold at a shape."""
    return math.prod(shape[dim] for dim in op.inputs[name].dims if dim not in op.reduced_dims[name])
