"""Evaluate a graph on several sets of inputs at once, since a long loop's time goes into calling NumPy."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernelgate.references._formats import Array
from kernelgate.references._formula.graph import Move, Node
from kernelgate.references._formula.op import Operand
from kernelgate.references._torch.graph import Graph, SizedOperand
from kernelgate.references._torch.storage import Layout, layout_of
from kernelgate.references._torch.values import AXES, RANK, Sizes, padded

#: With fewer steps, the time goes elsewhere.
LEAST_STEPS = 256
# A step on so many elements costs about twice what it does on one.
_FREE_ELEMENTS = 1 << 12
_MOST_ELEMENTS = 1 << 21


def most_sets(graph: Graph) -> int:
    """Return how many sets of inputs are worth stacking."""
    # What these do to one element depends on all the others.
    if graph.options.output_bits or graph.exact_inputs or graph.exact_outputs:
        return 1
    if graph.has_empty_tensor or any(shape[0] != 1 or node.along == AXES[0] for node, shape in graph.shapes.items()):
        return 1
    sizes = [math.prod(shape) for shape in graph.shapes.values()]
    return max(1, min(_FREE_ELEMENTS * len(sizes) // sum(sizes), _MOST_ELEMENTS // max(sizes)))


def stacked(graph: Graph, count: int) -> Graph:
    """Return the graph whose operands have so many sets along their arrays' first axis.

    Nodes keep their `dims`, so that a value counts as repeated only where it does in one set.
    """
    new: dict[Node, Node] = {}

    def for_each_set(node: Node) -> Node:
        shape = (count, *graph.shapes[node][1:])
        repeated = Move(np.broadcast_to, (shape,), shape, repeats=False)
        return new[node] if node in new else Node("move", (node,), node.dims, move=repeated)

    for node in graph.nodes:
        if node.operand:
            new[node] = node
        elif node.kind == "concatenate" and any(arg in new for arg in node.args):
            new[node] = replace(node, args=tuple(map(for_each_set, node.args)))
        elif any(arg in new for arg in node.args):
            move = node.move and _stacked_move(node.move, count, graph.shapes[node.args[0]])
            new[node] = replace(node, args=tuple(new.get(arg, arg) for arg in node.args), move=move)

    def operands(given: Mapping[str, Operand]) -> dict[str, Operand]:
        return {
            name: SizedOperand.of(name, (count, *padded(each.extents({}))[1:]), each.format)
            for name, each in given.items()
        }

    results = {name: new.get(root, root) for name, root in graph.results.items()}
    return replace(graph, inputs=operands(graph.inputs), outputs=operands(graph.outputs), results=results, indexes=[])


def _stacked_move(move: Move, count: int, before: Sizes) -> Move:
    shape = (count, *move.shape[1:])
    if move.function is np.reshape:
        return replace(move, arguments=(shape,), shape=shape)
    # A loop takes a view at each step.
    if (layout := layout_of(move)) and len(layout.shape) < RANK:
        strides = (math.prod(before), *padded(layout.strides)[1:])
        return replace(move, arguments=(Layout(shape, strides, layout.offset),), shape=shape)
    return replace(move, function=_in_each_set, arguments=(move,), shape=shape)


def _in_each_set(array: Array, move: Move) -> Array:
    return np.concatenate([move(each[None]) for each in array])
