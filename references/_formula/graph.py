"""The graph that a formula is traced into. Values carry named dimensions and broadcast by name."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, NoReturn

from kernelgate.references._errors import DeclarationError
from kernelgate.references._formats import Array, Format

# The kinds of node that add along a dimension, and those that combine its elements in any way.
SUMS = frozenset({"sum", "mean", "dot", "softmax", "weights", "logsumexp", "running_mean", "variance", "cumsum"})
REDUCTIONS = SUMS | {"max", "argmax", "merge", "top_values", "top_places", "block_max", "block_sum"}


class MatrixSides(NamedTuple):
    """What the error of a matrix product depends on, besides its values. An op's digest hashes this class's repr."""

    #: Whether the left side is attention's weights, whose zeros a kernel may skip.
    skips_zeros: bool
    #: The smallest normal number of each side's type, or 0 for integers.
    floors: tuple[float, float]


class Cut(NamedTuple):
    """What a kernel may do to an operand of a matrix product."""

    format: Format
    #: Whether it may round or truncate it to `format`, and whether it may flush that format's subnormals.
    rounds: bool
    flushes: bool
    #: Whether it may first scale it by a factor that the formula does not have.
    is_scaled: bool


class Literal:
    """An array of numbers that a reference brings along. Two are equal if their numbers are."""

    def __init__(self, array: Array) -> None:
        self.array = array

    @cached_property
    def _digest(self) -> str:
        return hashlib.sha256(repr(self.array.shape).encode() + self.array.astype("<f8").tobytes()).hexdigest()

    def __repr__(self) -> str:
        return self._digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)


@dataclass(frozen=True, repr=False)
class Move:
    """A function that only moves an array's elements, with its other arguments and the shape of its result."""

    function: Callable[..., Array]
    arguments: tuple[Any, ...]
    shape: tuple[int, ...]
    #: Whether it may use an element more than once.
    repeats: bool

    def __call__(self, array: Array) -> Array:
        return self.function(array, *self.arguments)

    def __repr__(self) -> str:
        return f"{self.function.__name__}{self.arguments}"


@dataclass(frozen=True, eq=False)
class Node:
    """One value of a formula. Python's operators on a node build further nodes."""

    #: The name of the method that computes it in an arithmetic. An op's digest hashes it.
    kind: str
    args: tuple[Node, ...] = ()
    dims: frozenset[str] = frozenset()
    #: The dimension that it reduces, looks up or counts along.
    along: str | None = None

    # Each of the rest is for the kinds that its comment names, and is None in any other node.
    _: KW_ONLY
    #: input: the name of the operand.
    operand: str | None = None
    #: constant: its value. An int is loaded exactly, and a float may be rounded.
    #: position, take, top_values, top_places: the size, where no dimension of the op gives it.
    #: block_max, block_sum: the size of a block, whose every element gets its result.
    number: int | float | None = None
    #: constant: the integer that was written, where `number` has rounded it.
    integer: int | None = None
    #: round, weights: the format that it rounds to.
    format: Format | None = None
    #: merge, repeat, top_values, top_places: the dimension that its result lies along.
    into: str | None = None
    #: add: whether it may overflow by design, so that a huge result is still judged.
    may_overflow: bool | None = None
    #: less: whether it is <= and not <.
    or_equal: bool | None = None
    #: dot: what is known of its two sides.
    sides: MatrixSides | None = None
    #: power: its base. `detail` leaves it out, since its logarithm is already a node that the digest covers.
    base: float | None = None
    #: cut_factor, cut_normaliser: what may be done to the operand.
    cut: Cut | None = None
    #: move: what it does to its argument's array.
    move: Move | None = None
    #: literal: its numbers.
    literal: Literal | None = None
    #: bitwise: the name of its function in `operator`, such as "xor".
    function: str | None = None
    #: all_reduce, reduce_scatter: "sum", "max" or "min".
    reduction: str | None = None

    @property
    def detail(self) -> Any:
        """Whichever of the fields for particular kinds is set, or None. It is for code that treats all kinds alike."""
        fields = (
            self.operand,
            self.integer,
            self.number,
            self.format,
            self.into,
            self.may_overflow,
            self.or_equal,
            self.sides,
            self.cut,
            self.move,
            self.literal,
            self.function,
            self.reduction,
        )
        return next((value for value in fields if value is not None), None)

    def __add__(self, other: Term) -> Node:
        term = _as_fp32_term(other)
        return combine("add", self, term, may_overflow=_is_sigmoid_denominator(self, term))

    __radd__ = __add__

    def __neg__(self) -> Node:
        return combine("negate", self)

    def __sub__(self, other: Term) -> Node:
        return self + -_as_fp32_term(other)

    def __rsub__(self, other: Term) -> Node:
        return -self + other

    def __mul__(self, other: Term) -> Node:
        return product((self, _as_fp32_term(other)))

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
        return combine("less", self, other, or_equal=False)

    def __le__(self, other: Term) -> Node:
        return combine("less", self, other, or_equal=True)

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


def as_node(term: object) -> Node:
    """Return a node as it is, and a number as a constant node. Refuse anything else."""
    if isinstance(term, Node):
        return term
    if isinstance(term, bool):
        raise DeclarationError("a formula holds no True or False; compare values with f.equal, not == or !=")
    if isinstance(term, Real):
        return Node("constant", number=term if isinstance(term, int) else float(term))
    raise DeclarationError(f"a formula holds operands and numbers, not {type(term).__name__}")


def _as_fp32_term(term: object) -> Node:
    """Return the node for a term of a sum or a product, where an integer that fp32 cannot hold is rounded.

    Elsewhere, as in a choice of `where`, such an integer stays exact.
    """
    if not isinstance(term, int):
        return as_node(term)
    lowest_set_bit = term & -term
    if abs(term) <= lowest_set_bit * 2**24:
        return as_node(term)
    if float(term) == term:
        return as_node(float(term))
    # float64 rounds it too. Step off the rounded value, which fp32 might hold and which would then count as exact.
    return Node("constant", number=math.nextafter(term, math.inf), integer=term)


def _is_sigmoid_denominator(a: Node, b: Node) -> bool:
    """Return whether a + b is a constant plus an exp. That sum overflows by design, and alike in every kernel."""
    return {a.kind, b.kind} == {"exp", "constant"}


def combine(kind: str, *terms: Term, **fields: Any) -> Node:
    """Return an elementwise node, which has the dimensions of all its terms."""
    args = tuple(map(as_node, terms))
    return Node(kind, args, frozenset().union(*(arg.dims for arg in args)), **fields)


def product(nodes: Iterable[Node]) -> Node:
    """Return one flat product of the nodes' factors, since a kernel may multiply them in any association."""
    factors: list[Node] = []
    for node in nodes:
        factors += node.args if node.kind == "product" else [node]
    return factors[0] if len(factors) == 1 else combine("product", *factors)


def smallest_normal(side: Node, formats: Mapping[str, Format]) -> float:
    """Return the smallest normal number of the type in which a side of a product would reach a matrix unit."""
    return max((format.smallest_normal for format in float_sources(side, formats)), default=0.0)


def float_sources(root: Node, formats: Mapping[str, Format]) -> set[Format]:
    """Return the floating-point types of the nearest operands and rounding points behind a node."""
    found, seen, left = set(), {root}, [root]
    while left:
        node = left.pop()
        if format := formats[node.operand] if node.operand else node.format:
            found.add(format)
        else:
            left += set(node.args) - seen
            seen.update(node.args)
    return {format for format in found if format.is_float}


def walk(roots: Iterable[Node]) -> list[Node]:
    """List the roots and every node that they depend on, each after its arguments."""
    order: dict[Node, None] = {}
    # A scan is deeper than Python recurses.
    pending = list(roots)[::-1]
    while pending:
        if missing := [arg for arg in pending[-1].args if arg not in order]:
            pending += reversed(missing)
        else:
            order[pending.pop()] = None
    return list(order)
