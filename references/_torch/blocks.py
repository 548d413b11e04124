"""Evaluate a large graph block by block, since one step of intervals holds dozens of arrays of its value's size.

This works like loop fusion. Each chain of steps that can be split along one axis becomes a group, whose values exist
one block at a time. Only the values between groups are ever whole.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, Generic, TypeVar, cast

import numpy as np

from kernelgate.references._evaluate.evaluate import HOST, Evaluation, Site, Window
from kernelgate.references._formula.graph import Node, walk
from kernelgate.references._torch.graph import Graph
from kernelgate.references._torch.values import AXES, with_size

Held = TypeVar("Held")
#: Yields each node whose whole value it needs, and is sent that value.
_Task = Generator[Node, Held, Held]
_Windows = Iterator[tuple[str, Window]]

# On the host, where a block should stay in the cache.
_BLOCK_ELEMENTS = 1 << 16
# A value of up to so many blocks is not worth splitting.
_FEW_BLOCKS = 4
# While a step runs, it holds about so many values.
_TEMPORARIES = 6


@dataclass
class _Group:
    """The steps behind a value that are computed with it, a block at a time."""

    root: Node
    axis: int
    #: Every split axis is divided into this many equal shares. A block is a range of them.
    shares: int
    #: About how many elements the largest step should have in one block.
    block_elements: int
    #: For each step, its own split axis and its arguments'. The root is first, unless it is computed whole.
    steps: dict[Node, tuple[int, int]] = field(default_factory=dict)
    largest: int = 0

    @property
    def blocks(self) -> list[range]:
        count = min(self.shares, math.ceil(self.largest / self.block_elements))
        return [range(*ends) for ends in itertools.pairwise(self.shares * at // count for at in range(count + 1))]

    @property
    def leaves(self) -> list[Node]:
        """The whole values that every block takes a part of. A concatenation's are each needed only for a while."""
        args = (arg for node in self.steps if node.kind != "concatenate" for arg in node.args)
        return list(dict.fromkeys(arg for arg in (self.root, *args) if arg not in self.steps))

    @property
    def parts(self) -> list[Node]:
        return [arg for node in self.steps if node.kind == "concatenate" for arg in node.args]


class Plan:
    """How one graph is split."""

    def __init__(self, graph: Graph, block_elements: int) -> None:
        self.graph, self._block_elements = graph, block_elements
        self.groups: dict[Node, _Group] = {}
        self.outputs: dict[str, _Group] = {}
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        roots = {name: graph.store(name)[0] for name in graph.outputs}
        self._uses = Counter([*(arg for node in walk(roots.values()) for arg in node.args), *roots.values()])
        for name, root in roots.items():
            axis, longest = int(np.argmax(graph.shapes[root])), max(graph.shapes[root])
            alone = _Group(root, axis, longest, block_elements, largest=self._size(root))
            self.outputs[name] = (self._uses[root] == 1 and self._best_group(root)) or alone
        fused = {node for group in self.outputs.values() for node in group.steps}
        #: How many times each whole value is asked for.
        self.requests = Counter(node for group in self.outputs.values() for node in (*group.leaves, *group.parts))
        for node in reversed(graph.nodes):
            if node in fused or node not in self.requests:
                continue
            group = self._best_group(node) if any(map(self._is_large, (node, *node.args))) else None
            # Splitting steps that only move data would copy it for nothing.
            if group and any(not step.move and step.kind != "concatenate" for step in group.steps):
                self.groups[node] = group
                fused.update(group.steps)
                self.requests.update([*group.leaves, *group.parts])
            else:
                self.requests.update(self.needs(node))

    def needs(self, node: Node) -> list[Node]:
        """Return the arguments of a step, but for the indexes and bits that an evaluation computes exactly."""
        exact = {"take": node.args[1:], "bitwise": node.args}.get(node.kind, ())
        as_values = [arg for arg in exact if arg not in self.graph.integer_nodes]
        return list(dict.fromkeys([*node.args[: len(node.args) - len(exact)], *as_values]))

    def _size(self, node: Node) -> int:
        return math.prod(self.graph.shapes[node])

    def _is_large(self, node: Node) -> bool:
        return self._size(node) > _FEW_BLOCKS * self._block_elements

    def _best_group(self, root: Node) -> _Group | None:
        """Return the group along the axis that takes the least memory."""
        groups = (self._grown(root, axis) for axis, size in enumerate(self.graph.shapes[root]) if size > 1)
        return min((group for group in groups if group.steps), key=self._memory, default=None)

    def _memory(self, group: _Group) -> float:
        whole = sum(map(self._size, group.leaves)) + max(map(self._size, group.parts), default=0)
        return whole + _TEMPORARIES * max(group.largest / group.shares, self._block_elements)

    def _grown(self, root: Node, axis: int) -> _Group:
        """Take in each step that nothing else uses, and that all its users split along the same axis."""
        shapes = self.graph.shapes
        group = _Group(root, axis, shapes[root][axis], self._block_elements)
        asked: dict[Node, list[int]] = {root: [axis] * self._uses[root]}
        # The latest comes first, so a step is looked at after all its users.
        pending = [-self._places[root]]
        while pending:
            node = self.graph.nodes[-heapq.heappop(pending)]
            axis, *others = set(asked[node])
            if others or len(asked[node]) < self._uses[node] or (beneath := self._axis_beneath(node, axis)) is None:
                continue
            split = [] if node.kind == "concatenate" else [arg for arg in node.args if shapes[arg][beneath] > 1]
            if (shares := math.gcd(group.shares, *(shapes[arg][beneath] for arg in split))) == 1:
                continue
            group.steps[node], group.shares = (axis, beneath), shares
            group.largest = max(group.largest, *map(self._size, (node, *split)))
            for arg in split:
                if arg not in asked:
                    heapq.heappush(pending, -self._places[arg])
                asked.setdefault(arg, []).append(beneath)
        return group

    def _axis_beneath(self, node: Node, axis: int) -> int | None:
        """Return the axis of a step's arguments whose blocks give those of its own `axis`, if there is one."""
        shapes = self.graph.shapes
        if not node.args or node.kind in ("take", "bitwise") or node in self.graph.integer_nodes:
            return None
        if node.move is None:
            unsplit = [arg for arg in node.args if shapes[arg][axis] == 1]
            # Each block of a matrix product would prepare the other side again.
            is_costly = node.kind == "dot" and any(map(self._is_large, unsplit))
            return axis if (node.along == AXES[axis]) == (node.kind == "concatenate") and not is_costly else None
        if node.move.function is np.transpose:
            return int(node.move.arguments[0][axis])
        before, outer = shapes[node.args[0]], math.prod(shapes[node][:axis])
        alike = (at for at, size in enumerate(before) if size > 1 and math.prod(before[:at]) == outer)
        return next(alike, None) if node.move.function is np.reshape else None


def plan_for(graph: Graph, site: Site = HOST) -> Plan | None:
    """Return how to split a graph, or None if it is evaluated as it is."""
    block_elements = _BLOCK_ELEMENTS if site is HOST else site.window_elements // _FEW_BLOCKS
    largest = max(map(math.prod, graph.shapes.values()))
    if graph.has_empty_tensor or graph.exact_outputs or largest <= _FEW_BLOCKS * block_elements:
        return None
    return Plan(graph, block_elements)


def in_blocks(plan: Plan, evaluation: Evaluation[Any]) -> _Windows:
    """Yield the windows of each output. Meanwhile the evaluation has the output's value there."""
    values = _Values(plan, evaluation)
    for name, group in plan.outputs.items():
        yield from _windows(values, name, group.blocks)


def one_block(plan: Plan, name: str, index: tuple[int, ...]) -> tuple[Window, Callable[[Evaluation[Any]], _Windows]]:
    """Return the window of an output that holds an element, and a stand-in for `in_blocks` that gives only that."""
    graph, group = plan.graph, plan.outputs[name]
    at = dict(zip(graph.outputs[name].dims, index, strict=True)).get(AXES[group.axis], 0)
    span = partial(_span, graph, group, node=group.root, axis=group.axis)
    block = next(each for each in group.blocks if at in span(each))
    return {AXES[group.axis]: span(block)}, lambda evaluation: _windows(_Values(plan, evaluation), name, [block])


def _windows(values: "_Values[Any]", name: str, blocks: list[range]) -> _Windows:
    plan = values.plan
    group = plan.outputs[name]
    leaves = {node: values.run(values.taken(node)) for node in group.leaves}
    begun: dict[tuple[Node, int], Any] = {}
    for block in blocks:
        window = {AXES[group.axis]: _span(plan.graph, group, block, group.root, group.axis)}
        values.evaluation.keep(group.root, window, values.run(values.block(group, block, leaves, begun)))
        yield name, window


def _span(graph: Graph, group: _Group, block: range, node: Node, axis: int) -> range:
    each = graph.shapes[node][axis] // group.shares
    return range(block.start * each, block.stop * each)


class _Values(Generic[Held]):
    """The whole values of one evaluation. Each is freed once it has been asked for as often as is planned."""

    def __init__(self, plan: Plan, evaluation: Evaluation[Held]) -> None:
        self.plan, self._graph, self.evaluation = plan, plan.graph, evaluation
        self._arithmetic: Any = evaluation.arithmetic
        self._requests = plan.requests.copy()
        self._whole: dict[Node, Held] = {}

    def run(self, task: _Task[Held]) -> Held:
        """Run a task, and first those that it waits for. A graph is deeper than Python recurses."""
        waiting: list[tuple[Node, _Task[Held]]] = []
        value: Any = None
        while True:
            try:
                node = task.send(value)
            except StopIteration as end:
                if not waiting:
                    return cast(Held, end.value)
                node, task = waiting.pop()
                self._whole[node] = end.value
            if node in self._whole:
                self._requests[node] -= 1
                value = self._whole[node] if self._requests[node] else self._whole.pop(node)
            else:
                waiting.append((node, task))
                task, value = self._computed(node), None

    def taken(self, node: Node) -> _Task[Held]:
        return (yield node)

    def _computed(self, node: Node) -> _Task[Held]:
        group, args, blocks = self.plan.groups.get(node), {}, []
        for arg in group.leaves if group else self.plan.needs(node):
            args[arg] = yield arg
        if group is None:
            return self.evaluation.step(node, args)
        begun: dict[tuple[Node, int], Held] = {}
        for block in group.blocks:
            blocks.append((yield from self.block(group, block, args, begun)))
        args.clear()
        joined: Held = self._arithmetic.concatenate(*blocks, group.axis)
        return joined

    def block(
        self, group: _Group, block: range, leaves: dict[Node, Held], begun: dict[tuple[Node, int], Held]
    ) -> _Task[Held]:
        """Compute a block of a group. `begun` holds the parts of concatenations that the last block ended within."""
        span = partial(_span, self._graph, group, block)
        values: dict[Node, Held] = {}
        uses = Counter(arg for node in group.steps for arg in set(node.args))

        def part_of(node: Node, axis: int) -> Held:
            if node in group.steps:
                uses[node] -= 1
                return values[node] if uses[node] > 0 else values.pop(node)
            is_split = self._graph.shapes[node][axis] > 1
            return self._slice(leaves[node], axis, span(node, axis)) if is_split else leaves[node]

        for node, (axis, beneath) in reversed(group.steps.items()):
            if node.kind == "concatenate":
                values[node] = yield from self._joined(node, axis, span(node, axis), begun)
                continue
            move = node.move
            if move is not None and move.function is np.reshape:
                shape = with_size(move.shape, axis, len(span(node, axis)))
                move = replace(move, arguments=(shape,), shape=shape)
            values[node] = self.evaluation.step(node, {arg: part_of(arg, beneath) for arg in set(node.args)}, move)
        return part_of(group.root, group.axis)

    def _joined(self, node: Node, axis: int, span: range, begun: dict[tuple[Node, int], Held]) -> _Task[Held]:
        """Join what lies within a span of a concatenation. A convolution's parts are only now computed."""
        pieces, stop = [], 0
        for at, part in enumerate(node.args):
            start, stop = stop, stop + self._graph.shapes[part][axis]
            if start < span.stop and stop > span.start:
                value = begun.pop((node, at)) if (node, at) in begun else (yield part)
                if stop > span.stop:
                    begun[node, at] = value
                pieces.append(self._slice(value, axis, range(max(span.start - start, 0), span.stop - start)))
        joined: Held = self._arithmetic.concatenate(*pieces, axis)
        return joined

    def _slice(self, value: Held, axis: int, span: range) -> Held:
        index = (*[slice(None)] * axis, slice(span.start, span.stop))
        return cast(Held, self._arithmetic.rearrange(value, itemgetter(index)))
