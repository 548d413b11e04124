"""Tensors as nodes of a formula's graph.

A formula's axes have names that hold for the whole op. A tensor's have only positions, and it may be reshaped. So every
array here has `RANK` axes, named for their positions, of which a tensor takes the last few.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgate.references._formats import F32, Array
from kernelgate.references._formula.graph import Literal, Move, Node, Term, as_node, combine, product
from kernelgate.references._formula.language import Language

RANK = 8
AXES = tuple(f"axis{position}" for position in range(RANK))
# A longer chain of products is not made one, since its factors would be multiplied again at each link.
_MOST_FACTORS = 6

Sizes = tuple[int, ...]

#: For the elementwise functions, which need no operands.
f = Language(AXES, F32, {}, (), ())


class UntraceableError(Exception):
    """The reference does something that has no intervals. The text completes "the reference ..."."""


def padded(shape: Sequence[int]) -> Sizes:
    """Return the shape of a tensor's array."""
    if len(shape) > RANK:
        raise UntraceableError(f"has a tensor of more than {RANK} dimensions")
    return (1,) * (RANK - len(shape)) + tuple(shape)


def dims_of(shape: Sequence[int]) -> frozenset[str]:
    return _dims_of(tuple(shape))


@functools.lru_cache(1024)
def _dims_of(shape: Sizes) -> frozenset[str]:
    return frozenset(name for name, size in zip(AXES, padded(shape), strict=True) if size != 1)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor: its node, whose array has this shape after some axes of size 1."""

    node: Node
    shape: Sizes

    @classmethod
    def of(cls, term: Term, shape: Sequence[int]) -> "Value":
        """Return a number or a node as a tensor, broadcast to a shape if it has fewer dimensions."""
        value = cls(as_node(term), tuple(shape))
        return (
            value
            if value.node.dims == dims_of(shape)
            else value.moved(np.broadcast_to, shape, padded(shape), repeats=True)
        )

    @classmethod
    def literal(cls, array: Array) -> "Value":
        """Return a tensor that holds these very numbers."""
        node = Node("literal", dims=dims_of(array.shape), literal=Literal(array.reshape(padded(array.shape))))
        return cls(node, array.shape)

    @classmethod
    def counting(cls, shape: Sequence[int]) -> "Value":
        """Return a tensor that holds the flat index of each of its elements."""
        line = (math.prod(shape),)
        return cls(Node("position", dims=dims_of(line), along=AXES[-1], number=line[0]), line).reshape(*shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axis(self, dim: int) -> int:
        """Return the axis of the array that holds a dimension of the tensor."""
        return RANK - 1 if not self.shape else RANK - len(self.shape) + dim % len(self.shape)

    def moved(self, function: Any, shape: Sequence[int], *arguments: Any, repeats: bool = False) -> "Value":
        """Return the tensor of this shape that `function` makes of the array, by moving its elements."""
        move = Move(function, arguments, padded(shape), repeats)
        return Value(Node("move", (self.node,), dims_of(shape), move=move), tuple(shape))

    def reshape(self, *shape: int) -> "Value":
        """Reshape the tensor. One size may be -1."""
        rest = self.size // max(1, math.prod(size for size in shape if size != -1))
        shape = tuple(rest if size == -1 else size for size in shape)
        if padded(shape) == padded(self.shape):
            return Value(self.node, shape)
        return self.moved(np.reshape, shape, padded(shape))

    def permute(self, order: Sequence[int]) -> "Value":
        shape = [self.shape[dim] for dim in order]
        long_dims = [dim % len(order) for dim in order if self.shape[dim] != 1]
        if long_dims == sorted(long_dims):
            return self.reshape(*shape)
        return self.moved(np.transpose, shape, (*range(RANK - len(order)), *map(self.axis, order)))

    def last(self, dims: Sequence[int]) -> "Value":
        """Move some dimensions to the end, as one."""
        dims = [dim % len(self.shape) for dim in dims] if self.shape else []
        others = [dim for dim in range(len(self.shape)) if dim not in dims]
        merged = math.prod(self.shape[dim] for dim in dims)
        return self.permute([*others, *dims]).reshape(*(self.shape[dim] for dim in others), merged)

    def narrow(self, dim: int, start: int, stop: int) -> "Value":
        """Take a range of indexes along a dimension."""
        if (start, stop) == (0, self.shape[dim]):
            return self
        return self.moved(_sliced, with_size(self.shape, dim, stop - start), self.axis(dim), start, stop)

    def along(self, kind: str, dim: int, size: int | None = 1, *others: Node, **fields: Any) -> "Value":
        """Apply a step along a dimension, whose size becomes `size`, or stays if that is None."""
        shape = self.shape if size is None or not self.shape else with_size(self.shape, dim, size)
        return Value(Node(kind, (self.node, *others), dims_of(shape), AXES[self.axis(dim)], **fields), shape)


def with_size(shape: Sizes, dim: int, size: int) -> Sizes:
    """Return a shape with one size changed."""
    return tuple(size if at == dim % len(shape) else old for at, old in enumerate(shape))


def concatenate(values: Sequence[Value], dim: int) -> Value:
    first, *others = values
    if not others:
        return first
    return first.along("concatenate", dim, sum(value.shape[dim] for value in values), *(each.node for each in others))


def multiply(a: Term, b: Term) -> Node:
    """Multiply two values, as one product of all their factors unless there are many."""
    sides = as_node(a), as_node(b)
    if any(map(is_zero, sides)):
        # A kernel may leave out a product with zeros, such as a scan's first state, and so not meet a NaN.
        return f.either(0, product(sides))
    factors = sum(len(side.args) if side.kind == "product" else 1 for side in sides)
    return product(sides) if factors <= _MOST_FACTORS else combine("product", *sides)


def is_zero(node: Node) -> bool:
    """Tell whether a value is zeros that the function itself made."""
    while node.kind in ("move", "either") and (node.move or node.args[1].kind == "round"):
        node = node.args[0]
    return node.kind == "constant" and node.number == 0


def unknown() -> Node:
    """Return a value that is not judged."""
    return as_node(0) // 0


def if_certain(index: Node, value: Node) -> Node:
    """Return `value` where an index has one right value, and one that is not judged where it has several."""
    # An interval is surely no larger than itself only if it holds a single value.
    return f.where(index <= index, value, unknown())


def _sliced(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, stop),)]
