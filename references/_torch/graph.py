"""A reference's graph at one shape, as the arithmetics evaluate it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from kernelgate.references._formats import Format
from kernelgate.references._formula.graph import Node
from kernelgate.references._formula.op import Op, Operand, Shape
from kernelgate.references._formula.options import Options
from kernelgate.references._torch.rules.casts import format_of
from kernelgate.references._torch.rules.context import Notes
from kernelgate.references._torch.rules.cuts import with_plain_cuts
from kernelgate.references._torch.tracing import Tracer
from kernelgate.references._torch.values import AXES, RANK, Sizes, is_zero, padded, with_size

#: Takes each input's tensor by name, and returns each output's.
Function = Callable[[Mapping[str, torch.Tensor]], Mapping[str, torch.Tensor]]

_KEEPING_THEIR_AXIS = ("softmax", "weights", "cumsum")
_KEEPING_ZEROS = ("move", "concatenate", "take", "where", "either", "round", "negate", "product", "add", "sum")


@dataclass(frozen=True)
class SizedOperand(Operand):
    """An operand whose dimensions are the last axes of its array. Their sizes are its own."""

    sizes: Sizes = ()

    @classmethod
    def of(cls, name: str, sizes: Sequence[int], format: Format) -> "SizedOperand":
        return cls(name, AXES[RANK - len(sizes) :], format, tuple(sizes))

    def extents(self, shape: Shape) -> Sizes:
        return self.sizes


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Op):
    """The op of one trace. Its operands know their own sizes, so its methods ignore their `shape`, which may be {}."""

    #: Each index, with the length of what it points into.
    indexes: Sequence[tuple[Node, int]] = field(default_factory=list)
    #: Whether some tensor had no elements.
    has_empty_tensor: bool = False

    separable_dims = ()
    batch_dims = ()

    @cached_property
    def scanned_inputs(self) -> dict[Node, list[tuple[Node, frozenset[str]]]]:
        """Empty, since finding these takes named dimensions. `scans.py` deals with a trace's scans."""
        return {}

    @cached_property
    def masked_nodes(self) -> set[Node]:
        """The nodes that may be zero by a condition, as the gradient of an ignored row is."""
        found: set[Node] = set()
        for node in self.nodes:
            is_mask = node.kind == "less" or (node.kind == "where" and any(map(is_zero, node.args[1:])))
            is_mask |= node.operand is not None and self.inputs[node.operand].format.name == "bool"
            if is_mask or (node.kind in _KEEPING_ZEROS and not found.isdisjoint(node.args)):
                found.add(node)
        return found

    def multiply_adds(self, shape: Shape) -> int:
        dots = (node for node in self.nodes if node.kind == "dot")
        return sum(math.prod(self.shapes[node]) * self.shapes[node.args[0]][-1] for node in dots)

    @cached_property
    def shapes(self) -> dict[Node, Sizes]:
        """The shape of each node's array."""
        shapes: dict[Node, Sizes] = {}
        for node in self.nodes:
            shapes[node] = self._shape_of(node, [shapes[arg] for arg in node.args])
        return shapes

    def _shape_of(self, node: Node, of_args: list[Sizes]) -> Sizes:
        if node.move is not None:
            return node.move.shape
        if node.literal is not None:
            return node.literal.array.shape
        if node.operand is not None:
            return padded(self.inputs[node.operand].extents({}))
        if node.along is None:
            return np.broadcast_shapes(padded(()), *of_args)
        axis = AXES.index(node.along)
        if node.kind == "concatenate":
            return with_size(of_args[0], axis, sum(shape[axis] for shape in of_args))
        if node.kind == "take":
            return np.broadcast_shapes(with_size(of_args[0], axis, 1), of_args[1])
        joined = np.broadcast_shapes(padded(()), *of_args)
        return joined if node.kind in _KEEPING_THEIR_AXIS else with_size(joined, axis, int(node.number or 1))


def trace(
    function: Function, inputs: Mapping[str, SizedOperand], dtype: Format, accum: Format, options: Options
) -> Graph:
    """Trace a function. Its outputs have the types and the shapes that PyTorch gives them."""
    tracer = Tracer(Notes(dtype, options))
    with tracer.tracing():
        tensors = function({name: tracer.input(name, each.sizes, each.format) for name, each in inputs.items()})
        values = {name: tracer.result(tensor) for name, tensor in tensors.items()}
    outputs = {name: SizedOperand.of(name, tensor.shape, format_of(tensor.dtype)) for name, tensor in tensors.items()}
    results, indexes = {name: value.node for name, value in values.items()}, tracer.notes.indexes
    if options.matmul:
        new = with_plain_cuts(results.values())
        results = {name: new[root] for name, root in results.items()}
        indexes = [(new.get(index, index), length) for index, length in indexes]
    return Graph(
        name="",
        file=Path(),
        inputs=inputs,
        outputs=outputs,
        results=results,
        dims=AXES,
        accum=accum,
        options=options,
        indexes=indexes,
        has_empty_tensor=tracer.has_seen_empty,
    )
