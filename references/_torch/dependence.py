"""How a graph's values depend on the index along an axis of its inputs. The gates choose their inputs by this."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kernelgate.references._formats import Array
from kernelgate.references._formula.graph import Node
from kernelgate.references._torch.graph import Graph
from kernelgate.references._torch.rules.windows import has_windows
from kernelgate.references._torch.values import AXES, RANK, Sizes, padded, with_size

_NONE = np.iinfo(np.int32).max


class _Span(NamedTuple):
    """For each element, the least and the largest index that it depends on. If none, the first is the larger."""

    first: Array
    last: Array


_NOTHING = _Span(np.full([1] * RANK, _NONE, np.int32), np.full([1] * RANK, -1, np.int32))


class Mixing(NamedTuple):
    """The first step that combines different indexes."""

    #: Its place among the graph's nodes.
    place: int
    node: Node
    #: The most indexes from one end to the other of what it combines.
    width: int


def carried(graph: Graph, axes: Mapping[str, int]) -> dict[str, int] | None:
    """Return the axis of each output that an axis of some inputs becomes, if every step plainly treats it as a batch.

    This reads only shapes, and so is quick at any size. None means that it cannot tell, and `follow` can.
    """
    found: dict[Node, int] = {}
    for node in graph.nodes:
        if node.operand is not None and node.operand in axes:
            found[node] = RANK - len(graph.inputs[node.operand].dims) + axes[node.operand]
        elif own := {found[arg] for arg in node.args if arg in found}:
            axis, *others = own
            is_even = all(arg in found or _is_uniform(graph, arg, axis) for arg in node.args)
            after = _axis_after(node, graph.shapes[node.args[0]], axis) if node.move else axis
            if others or not is_even or node.along == AXES[axis] or after is None:
                return None
            found[node] = after
    if not all(root in found for root in graph.results.values()):
        return None
    return {name: found[root] - RANK + len(graph.outputs[name].dims) for name, root in graph.results.items()}


def _is_uniform(graph: Graph, node: Node, axis: int) -> bool:
    """Tell whether a value is the same all along an axis, by its shape."""
    is_broadcast = node.move is not None and node.move.function is np.broadcast_to
    return graph.shapes[node.args[0] if is_broadcast else node][axis] == 1


def _axis_after(node: Node, before: Sizes, axis: int) -> int | None:
    """Return where a move puts an axis, if it moves each entry along it in the same way."""
    assert node.move is not None
    function, after = node.move.function, node.move.shape
    if function is np.transpose:
        return int(node.move.arguments[0].index(axis))
    if function is np.reshape and before[axis] > 1:
        outer = math.prod(before[:axis])
        return next((at for at in range(RANK) if (math.prod(after[:at]), after[at]) == (outer, before[axis])), None)
    keeps_place = function is np.broadcast_to or (has_windows([node]) and axis < RANK - 2)
    return axis if keeps_place and after[axis] == before[axis] else None


def follow(graph: Graph, axes: Mapping[str, int]) -> Mixing | dict[str, Array]:
    """Follow an axis of some inputs. Return where it is mixed, or else each output's indexes, with -1 for none."""
    spans: dict[Node, _Span] = {}
    uses = graph.uses.copy()
    uses.update(graph.results.values())
    for place, node in enumerate(graph.nodes):
        if node.operand is not None and node.operand in axes:
            sizes = graph.inputs[node.operand].extents({})
            at = axes[node.operand]
            index = np.arange(sizes[at], dtype=np.int32).reshape(padded(with_size((1,) * len(sizes), at, sizes[at])))
            spans[node] = _Span(index, index)
        elif any(arg in spans for arg in node.args):
            span = spans[node] = _span_of(graph, node, [spans.get(arg, _NOTHING) for arg in node.args])
            if span.first is not span.last and (span.first < span.last).any():
                return Mixing(place, node, int((span.last - np.minimum(span.first, span.last)).max()) + 1)
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    spans.pop(arg, None)
    return {
        name: np.broadcast_to(spans.get(root, _NOTHING).last, graph.shapes[root]).reshape(
            graph.outputs[name].extents({})
        )
        for name, root in graph.results.items()
    }


def _span_of(graph: Graph, node: Node, args: list[_Span]) -> _Span:
    axis = AXES.index(node.along) if node.along else None
    if node.kind in ("move", "concatenate"):

        def moved(end: int) -> Array:
            whole = [np.broadcast_to(span[end], graph.shapes[arg]) for span, arg in zip(args, node.args, strict=True)]
            return _compact(node.move(whole[0]) if node.move else np.concatenate(whole, axis))

        first = moved(0)
        return _Span(first, first if all(span.first is span.last for span in args) else moved(1))
    if axis is not None:
        # An index is not reduced with its table.
        count = 1 if node.kind == "take" else len(args)
        args[:count] = [
            _Span(each.first.min(axis, keepdims=True), each.last.max(axis, keepdims=True)) for each in args[:count]
        ]
    depending = [span for span in args if span is not _NOTHING]
    if len(depending) == 1:
        return depending[0]
    firsts, lasts = zip(*depending, strict=True)
    return _Span(functools.reduce(np.minimum, firsts), functools.reduce(np.maximum, lasts))


def _compact(array: Array) -> Array:
    """Cut each axis along which an array is only broadcast down to one element."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def inputs_beneath(node: Node) -> set[str]:
    """Return the inputs whose values a node takes, by nothing but moves and choices."""
    found, pending = set(), [node]
    while pending:
        node = pending.pop()
        if node.operand:
            found.add(node.operand)
        elif node.kind in ("move", "concatenate", "where"):
            pending += node.args[1:] if node.kind == "where" else node.args
    return found


def sentinels(graph: Graph) -> dict[str, int]:
    """Return, for each integer input that is compared for equality with a negative number, that number."""
    found: dict[str, int] = {}
    for node in graph.nodes:
        if node.or_equal and isinstance(node.args[1].number, int) and node.args[1].number < 0:
            found |= dict.fromkeys(inputs_beneath(node.args[0]), node.args[1].number)
    return found
