"""What a reference's dimensions mean, found by tracing it at a shape and at others that differ in one size."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from kernelgate.references._errors import DeclarationError
from kernelgate.references._evaluate.float64 import Float64, compute
from kernelgate.references._formula.op import DOT_COST, Operand, Shape
from kernelgate.references._formula.rules import Integers
from kernelgate.references._torch import scans
from kernelgate.references._torch.dependence import Mixing, carried, follow, inputs_beneath, sentinels
from kernelgate.references._torch.graph import Graph

# A batch dimension is tested on so many rows. Some of them are then evaluated alone, and must give the same values.
_TRIAL_BATCH = 3
_SOME_ROWS = (2, 0)
# A row of patterns that is shorter than this takes in the other dimensions of its sum.
_SHORTEST_ROW = 8
# The number of steps in a typical op.
_USUAL_STEPS = 16


class Structure:
    """The analysis of one reference.

    `trace` gives its graph at a shape, or raises `DeclarationError`. `base` has a size for each input dimension.
    """

    def __init__(
        self, trace: Callable[[Shape], Graph], inputs: Mapping[str, Operand], base: Shape, free_dims: Sequence[str]
    ) -> None:
        self._trace, self._inputs, self._base, self._free_dims = trace, inputs, base, free_dims
        self.graph = trace(base)

    @cached_property
    def _probes(self) -> dict[str, tuple[int, Graph]]:
        """For each dimension that may have another size, such a size and the graph there."""
        probes = {}
        for dim in self._free_dims:
            size = self._base[dim]
            for other in ([size // 2] if size % 2 == 0 and size > 4 else []) + [2 * size]:
                try:
                    graph = self._trace({**self._base, dim: other})
                except DeclarationError:
                    continue
                if all(len(graph.outputs[name].dims) == len(each.dims) for name, each in self.graph.outputs.items()):
                    probes[dim] = (other, graph)
                    break
        return probes

    @cached_property
    def is_scan(self) -> bool:
        return any(len(run) >= scans.LEAST_STEPS for run in scans.recurrences(self.graph))

    def dim_of(self, size_in: Callable[[Graph], int]) -> str | None:
        """Return the dimension of the inputs that a size in the graph always equals, if there is one."""
        size = size_in(self.graph)
        changed_by = [dim for dim, (_, graph) in self._probes.items() if size_in(graph) != size]
        if len(changed_by) != 1:
            return None
        other, graph = self._probes[changed_by[0]]
        return changed_by[0] if (size, size_in(graph)) == (self._base[changed_by[0]], other) else None

    def batch_dims(self, outputs: Mapping[str, Operand]) -> tuple[str, ...]:
        """Return the dimensions of all outputs whose entries depend on neither each other nor their index."""
        derived = [
            (name, at) for name, each in outputs.items() for at, dim in enumerate(each.dims) if dim not in self._base
        ]
        operands = [*self._inputs.values(), *outputs.values()]
        return tuple(
            dim
            for dim, (_, graph) in self._probes.items()
            if all(dim in output.dims for output in outputs.values())
            and all(operand.dims.count(dim) <= 1 for operand in operands)
            and all(
                graph.outputs[name].extents({})[at] == self.graph.outputs[name].extents({})[at] for name, at in derived
            )
            and _steps(graph) == _steps(self.graph)
            and self._is_batch(dim, outputs)
        )

    def _is_batch(self, dim: str, outputs: Mapping[str, Operand]) -> bool:
        try:
            graph, fewer = (self._trace({**self._base, dim: size}) for size in (_TRIAL_BATCH, len(_SOME_ROWS)))
        except DeclarationError:
            return False
        # A slice that is empty here may hold rows that are treated in another way.
        if _steps(graph) != _steps(self.graph) or graph.has_empty_tensor != self.graph.has_empty_tensor:
            return False
        axes = {name: each.dims.index(dim) for name, each in self._inputs.items() if dim in each.dims}
        if carried(graph, axes) == {name: each.dims.index(dim) for name, each in outputs.items()}:
            return True
        indexes = follow(graph, axes)
        if isinstance(indexes, Mixing):
            return False
        for name, index in indexes.items():
            by_row = np.moveaxis(index, outputs[name].dims.index(dim), -1)
            if not ((by_row < 0) | (by_row == np.arange(_TRIAL_BATCH))).all():
                return False
        # No rows are mixed, but a row may still depend on its index. Evaluating it at another index shows that.
        rng = np.random.default_rng(0)
        values = {
            name: rng.uniform(0.5, 1, each.extents({}))
            if each.format.is_float
            else rng.integers(2, size=each.extents({})) * 1.0
            for name, each in graph.inputs.items()
        }
        chosen = {name: array.take(_SOME_ROWS, axes[name]) if name in axes else array for name, array in values.items()}
        return all(
            np.allclose(
                compute(graph, values, {}, {}, Float64(), name).take(_SOME_ROWS, output.dims.index(dim)),
                compute(fewer, chosen, {}, {}, Float64(), name),
                rtol=1e-9,
                equal_nan=True,
            )
            for name, output in outputs.items()
        )

    def mixings(self, batch_dims: Sequence[str]) -> dict[str, dict[str, Mixing]]:
        """Return, for each input, where its values are first combined along each dimension along which they are."""
        shape = {**self._base, **dict.fromkeys(batch_dims, len(_SOME_ROWS))}
        graph = self._trace(shape)
        found: dict[str, dict[str, Mixing]] = {name: {} for name in self._inputs}
        for name, operand in self._inputs.items():
            for at, dim in enumerate(operand.dims):
                # Along a dimension of size 1 nothing is combined, so it is followed where it is longer.
                at_size = self._probes[dim][1] if shape[dim] == 1 and dim in self._probes else graph
                if dim in batch_dims or carried(at_size, {name: at}):
                    continue
                if isinstance(mixing := follow(at_size, {name: at}), Mixing):
                    found[name][dim] = mixing
        return found

    def row_dims(self, mixings: Mapping[str, Mixing]) -> tuple[str, ...]:
        """Return the dimensions of an input's first sum. Those that a window slides along count only if it is short."""
        first = min((mixing.place for mixing in mixings.values()), default=0)
        dims = [dim for dim, mixing in mixings.items() if mixing.place == first]
        whole = [dim for dim in dims if mixings[dim].width >= self._base[dim]]
        return tuple(whole if math.prod(self._base[dim] for dim in whole) >= _SHORTEST_ROW else dims)

    @cached_property
    def integers(self) -> dict[str, Integers]:
        """The valid values of each integer input that is used as an index."""
        paddings, rules = sentinels(self.graph), {}
        for name, length in _index_lengths(self.graph).items():
            if not self._inputs[name].format.is_float:
                dim = self.dim_of(lambda graph, name=name: _index_lengths(graph).get(name, 0))  # type: ignore[misc]
                rules[name] = Integers(0, -1 if dim else length - 1, dim, paddings.get(name))
        return rules

    def scaled(self, cost: Callable[[Graph], float]) -> Callable[[Shape], float]:
        """Return a cost as a function of the shape, assuming that it grows as some power of each size."""
        at_base = max(cost(self.graph), 1.0)
        powers = {
            dim: round(math.log(max(cost(graph), 1.0) / at_base, size / self._base[dim]), 2)
            for dim, (size, graph) in self._probes.items()
        }
        return lambda shape: (
            at_base * math.prod((shape[dim] / self._base[dim]) ** max(power, 0) for dim, power in powers.items())
        )


def work(graph: Graph) -> float:
    """Return roughly what one step of evaluating a graph costs, in elements, if it has the usual number of steps."""
    sizes = [math.prod(shape) for node, shape in graph.shapes.items() if node.move is None or node.move.repeats]
    return max(max(sizes), sum(sizes) / _USUAL_STEPS) + graph.multiply_adds({}) * DOT_COST


def _steps(graph: Graph) -> list[object]:
    """List what a graph computes, without its sizes."""
    return [
        (node.kind, node.literal, node.kind == "constant" and repr(node.detail))
        for node in graph.nodes
        if not node.move
    ]


def _index_lengths(graph: Graph) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for index, length in graph.indexes:
        for name in inputs_beneath(index):
            lengths[name] = min(length, lengths.get(name, length))
    return lengths
