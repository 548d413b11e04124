"""The graph that a formula is traced into. Values carry named dimensions and broadcast by name."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, NoReturn

from kernelgate.references._errors import DeclarationError

SUMS = frozenset({"sum", "mean", "dot", "softmax", "weights", "logsumexp", "running_mean", "variance", "cumsum"})
REDUCTIONS = SUMS | {"max", "argmax", "merge", "top_values", "top_places"}


@dataclass(frozen=True, eq=False)
class Node:
    """One value of a formula. `kind` names the method of an arithmetic that computes it."""

    kind: str
    args: tuple[Node, ...] = ()
    dims: frozenset[str] = frozenset()
    along: str | None = None
    detail: Any = None

    def __add__(self, other: Term) -> Node:
        pair = (self, _in_arithmetic(other))
        # The denominator of a sigmoid overflows by design, and every kernel's does so alike.
        saturates = {node.kind for node in pair} == {"exp", "constant"}
        return combine("add", *pair, detail=saturates)

    __radd__ = __add__

    def __neg__(self) -> Node:
        return combine("negate", self)

    def __sub__(self, other: Term) -> Node:
        return self + -_in_arithmetic(other)

    def __rsub__(self, other: Term) -> Node:
        return -self + other

    def __mul__(self, other: Term) -> Node:
        return product((self, _in_arithmetic(other)))

    __rmul__ = __mul__

    def __truediv__(self, other: Term) -> Node:
        return self * combine("reciprocal", other)

    def __rtruediv__(self, other: Term) -> Node:
        return combine("reciprocal", self) * other

    def __pow__(self, exponent: int) -> Node:
        if not isinstance(exponent, int) or not 1 <= exponent <= 8:
            raise DeclarationError("a power must be an integer from 1 to 8; use f.sqrt, f.rsqrt or f.exp")
        return product((self,) * exponent)

    def __floordiv__(self, other: Term) -> Node:
        return combine("floor_divide", self, other)

    def __mod__(self, other: Term) -> Node:
        return self - self // other * other

    def __abs__(self) -> Node:
        return combine("absolute", self)

    def __lt__(self, other: Term) -> Node:
        return combine("less", self, other, detail=False)

    def __le__(self, other: Term) -> Node:
        return combine("less", self, other, detail=True)

    def __gt__(self, other: Term) -> Node:
        return as_node(other) < self

    def __ge__(self, other: Term) -> Node:
        return as_node(other) <= self

    def __and__(self, other: Node) -> Node:
        return combine("where", self, other, 0)

    def __or__(self, other: Node) -> Node:
        return combine("where", self, 1, other)

    def __invert__(self) -> Node:
        return combine("where", self, 0, 1)

    def __bool__(self) -> NoReturn:
        raise DeclarationError("a formula cannot branch on a value with if, and, or, min or max; use f.where")


Term = Node | float


class MatrixSides(NamedTuple):
    """The detail of a matrix product. Each floor is the smallest normal number of a side's type."""

    skips_zeros: bool
    floors: tuple[float, float]


def as_node(term: object) -> Node:
    if isinstance(term, Node):
        return term
    if isinstance(term, bool):
        raise DeclarationError("a formula holds no True or False; compare values with f.equal, not == or !=")
    if isinstance(term, Real):
        return Node("constant", detail=term if isinstance(term, int) else float(term))
    raise DeclarationError(f"a formula holds operands and numbers, not {type(term).__name__}")


def _in_arithmetic(term: object) -> Node:
    """An integer that fp32 cannot hold is rounded like any other constant. As a choice of `where`, it stays whole."""
    if not isinstance(term, int) or abs(term) <= (term & -term) << 24:
        return as_node(term)
    # Where float64 has rounded it too, it must not land on a number that passes for exact.
    return as_node(float(term) if float(term) == term else math.nextafter(term, math.inf))


def combine(kind: str, *terms: Term, detail: Any = None) -> Node:
    """An elementwise node."""
    args = tuple(map(as_node, terms))
    return Node(kind, args, frozenset().union(*(arg.dims for arg in args)), detail=detail)


def product(nodes: Iterable[Node]) -> Node:
    """One flat product, since a kernel may multiply the factors in any association."""
    factors = [factor for node in nodes for factor in (node.args if node.kind == "product" else (node,))]
    return factors[0] if len(factors) == 1 else combine("product", *factors)


def walk(roots: Iterable[Node]) -> list[Node]:
    """Every node that the roots depend on, arguments first."""
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in order:
            for arg in node.args:
                visit(arg)
            order[node] = None

    for root in roots:
        visit(root)
    return list(order)
