"""The formula language: the `f` that a formula receives."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formats import FORMATS, Format
from kernelgate.references._formula.graph import (
    MatrixSides,
    Node,
    Term,
    as_node,
    combine,
    product,
    smallest_normal,
    walk,
)
from kernelgate.references._formula.rules import Integers, SizeRule

# From here on every fp32 number is whole.
_ALL_WHOLE = 2**24


class Language:
    """The functions of the formula language. Arithmetic and comparisons are Python's operators.

    Every name without an underscore is part of the language.
    """

    inf = math.inf
    nan = math.nan

    def __init__(
        self,
        dims: Collection[str],
        dtype: Format,
        formats: Mapping[str, Format],
        rounds: Collection[str],
        may_round: Collection[str],
    ) -> None:
        self._dims = dims
        self._dtype = dtype
        self._formats = formats
        self._rounds = rounds
        self._may_round = may_round
        # What the formula states while it is traced. `OpTemplate` reads these afterwards.
        self._rounding_points: list[str] = []
        self._integers: dict[str, Integers] = {}
        self._size_rules: list[SizeRule] = []

    def __getattr__(self, name: str) -> NoReturn:
        """Refuse an unknown function, and list those that there are."""
        if not name.startswith("_"):
            require_known("function of f", [name], (each for each in dir(Language) if not each.startswith("_")))
        raise AttributeError(name)

    def exp(self, x: Term) -> Node:
        """Return e^x, which a kernel may compute in base 2."""
        return combine("exp", x)

    def log(self, x: Term) -> Node:
        return combine("log", x)

    def log1p(self, x: Term) -> Node:
        """Return log(1 + x), which a kernel may compute by adding 1 first."""
        return self.log(as_node(x) + 1)

    def floor(self, x: Term) -> Node:
        return self.where(abs(as_node(x)) < _ALL_WHOLE, as_node(x) // 1, x)

    def ceil(self, x: Term) -> Node:
        return -self.floor(-as_node(x))

    def sqrt(self, x: Term) -> Node:
        return combine("sqrt", x)

    def rsqrt(self, x: Term) -> Node:
        """Return x^-1/2, which a kernel may compute as 1 / sqrt(x)."""
        return combine("rsqrt", x)

    def tanh(self, x: Term) -> Node:
        """Return tanh(x), which a kernel may compute through exp."""
        return combine("tanh", x)

    def erf(self, x: Term) -> Node:
        return combine("erf", x)

    def sin(self, x: Term) -> Node:
        return combine("sin", x)

    def cos(self, x: Term) -> Node:
        return combine("cos", x)

    def power(self, base: float, exponent: Term) -> Node:
        """Raise a positive number to a power, which a kernel may compute through exp, pow or a reciprocal."""
        return combine("power", self.exp(math.log(base) * as_node(exponent)), base=float(base))

    def two_to(self, exponent: Term) -> Node:
        """Raise 2 to an integer power, exactly, as a kernel builds it from bits."""
        return combine("two_to", exponent)

    def sigmoid(self, x: Term) -> Node:
        return 1 / (1 + self.exp(-as_node(x)))

    def silu(self, x: Term) -> Node:
        return x * self.sigmoid(x)

    def maximum(self, a: Term, b: Term) -> Node:
        """Return the larger value. NaN propagates."""
        return combine("maximum", a, b)

    def minimum(self, a: Term, b: Term) -> Node:
        """Return the smaller value. NaN propagates."""
        return -self.maximum(-as_node(a), -as_node(b))

    def equal(self, a: Term, b: Term) -> Node:
        return (as_node(a) <= b) & (as_node(a) >= b)

    def isnan(self, x: Term) -> Node:
        return combine("isnan", x)

    def where(self, condition: Node, a: Term, b: Term) -> Node:
        return combine("where", condition, a, b)

    def either(self, a: Term, b: Term) -> Node:
        """Let a kernel give `a`, `b` or a value between them."""
        return combine("either", a, b)

    def round(self, x: Term, to: str | None = None, *, name: str | None = None, optional: bool = False) -> Node:
        """Round to nearest even. `to` is a type or an operand's name, and is by default the op's `dtype`.

        With `optional`, a kernel may round here or not. With a `name`, this is a rounding point, and the kernel must
        round only if the declaration lists that name in `rounds`. If it is in `may_round`, the kernel may choose.
        """
        format = self._dtype
        if to:
            formats = {**FORMATS, **self._formats}
            require_known("type to round to", [to], formats)
            format = formats[to]
        rounded = combine("round", x, format=format)
        taken = self.either(x, rounded) if optional else rounded
        return taken if name is None else self.switch(name, taken, x)

    def switch(self, name: str, on: Term, off: Term) -> Node:
        """Choose between two forms by a rounding point's name.

        The result is `on` if the declaration lists `name` in `rounds`, and `off` if it does not list it. If the name is
        in `may_round`, a kernel may give either.
        """
        if name not in self._rounding_points:
            self._rounding_points.append(name)
        if name in self._may_round:
            return self.either(off, on)
        return as_node(on if name in self._rounds else off)

    def sum(self, x: Node, dim: str, *more: str, start: Term | None = None) -> Node:
        """Sum over one or more dimensions, in any order.

        A matrix product may also run on a matrix unit that truncates, and may have `start` as one more term.
        """
        for each in (dim, *more):
            self._require_dim(x, each)
        sides = _matrix_sides(x, {dim, *more})
        if sides is None:
            if start is not None:
                raise DeclarationError("only a matrix product takes start=")
            return self._reduce("sum", _merged(x, dim, more), dim)
        left, right = sides
        first = as_node(0 if start is None else start)
        floors = (smallest_normal(left, self._formats), smallest_normal(right, self._formats))
        return Node(
            "dot",
            args=(_merged(left, dim, more), _merged(right, dim, more), first),
            dims=(x.dims - {dim, *more}) | first.dims,
            along=dim,
            sides=MatrixSides(skips_zeros=left.kind == "weights", floors=floors),
        )

    def mean(self, x: Node, dim: str) -> Node:
        """Return the mean, whose terms a kernel may scale before or after it adds them."""
        return self._reduce("mean", x, dim)

    def moments(self, x: Node, dim: str) -> tuple[Node, Node]:
        """Return the mean and the population variance, computed in two passes or by Welford's updates."""
        return self._reduce("running_mean", x, dim), self._reduce("variance", x, dim)

    def max(self, x: Node, dim: str) -> Node:
        """Return the largest value. NaN propagates."""
        return self._reduce("max", x, dim)

    def min(self, x: Node, dim: str) -> Node:
        """Return the smallest value. NaN propagates."""
        return -self.max(-x, dim)

    def argmax(self, x: Node, dim: str) -> Node:
        """Return the lowest index of the largest value, or of the first NaN. -0 ties with +0.

        Under the op's ties="last", it is the highest index, or the last NaN.
        """
        return self._reduce("argmax", x, dim)

    def softmax(self, x: Node, dim: str) -> Node:
        """Return the softmax, in three passes, online or in base 2. A row with NaN, +Inf or only -Inf is NaN."""
        self._require_dim(x, dim)
        return Node("softmax", (x,), x.dims, dim)

    def logsumexp(self, x: Node, dim: str) -> Node:
        """Return max + log(sum(exp(x - max))). Where the maximum is infinite, this is that infinity or NaN."""
        return self._reduce("logsumexp", x, dim)

    def weights(self, scores: Node, dim: str, visible: Node | None = None) -> Node:
        """Return attention's softmax, to be summed against values. `visible` is a condition that masks the scores.

        A kernel may round the weights to the op's `dtype`, before or after it normalises them. A row with nothing
        visible gives 0, and one with only -Inf gives 0 or NaN. A kernel may skip a masked value or multiply it by zero,
        so one that is not finite may give NaN.
        """
        self._require_dim(scores, dim)
        mask = as_node(1 if visible is None else visible)
        return Node("weights", (scores, mask), scores.dims | mask.dims, dim, format=self._dtype)

    def cumsum(self, x: Node, dim: str) -> Node:
        """Return the sum of each prefix, each in any order."""
        self._require_dim(x, dim)
        return Node("cumsum", (x,), x.dims, dim)

    def top(self, x: Node, dim: str, into: str) -> tuple[Node, Node]:
        """Return the largest values along `dim`, descending along `into`, and their indexes.

        NaN is the largest of all, and of equal values the lowest index comes first, unless the op has
        ties="last".
        """
        self._require_dim(x, dim)
        self._require_new_dim(x, into)
        self._size_rules.append(SizeRule(dim, into, is_multiple=False))
        dims = (x.dims - {dim}) | {into}
        return Node("top_values", (x,), dims, dim, into=into), Node("top_places", (x,), dims, dim, into=into)

    def take(self, table: Node, dim: str, index: Node) -> Node:
        """Look up `table` along `dim`. The index is an integer operand, or arithmetic on such and on positions."""
        self._require_dim(table, dim)
        index = as_node(index)
        if any(self._formats[node.operand].is_float for node in walk([index]) if node.operand):
            raise DeclarationError("the index of f.take cannot depend on a floating-point operand")
        if index.operand and index.operand not in self._integers:
            self.index(index, dim)
        return Node("take", (table, index), (table.dims - {dim}) | index.dims, dim)

    def repeat(self, x: Node, dim: str, into: str) -> Node:
        """Stretch `dim` over the dimension `into`, so that consecutive indexes share an entry."""
        self._require_dim(x, dim)
        self._require_new_dim(x, into)
        self._size_rules.append(SizeRule(into, dim, is_multiple=True))
        return Node("repeat", (x,), (x.dims - {dim}) | {into}, dim, into=into)

    def index(self, operand: Node, dim: str, *, padding: int | None = None, distinct: bool = False) -> Node:
        """Say that an integer operand points into `dim`, or else holds a negative `padding`."""
        require_known("dimension", [dim], self._dims)
        is_negative_integer = isinstance(padding, int) and padding < 0
        if (distinct or padding is not None) and not is_negative_integer:
            raise DeclarationError(
                f"padding must be a negative integer, and distinct indexes need one, not {padding!r}"
            )
        return self._restrict(operand, Integers(0, -1, dim, padding, distinct))

    def length(self, operand: Node, dim: str) -> Node:
        """Say that an integer operand counts elements along `dim`, from none to all."""
        require_known("dimension", [dim], self._dims)
        return self._restrict(operand, Integers(0, 0, dim))

    def within(self, operand: Node, low: int, high: int) -> Node:
        """Say that an integer operand lies from `low` to `high`, both included."""
        return self._restrict(operand, Integers(low, high))

    def multiple(self, dim: str, of: int) -> None:
        """Say that the formula has a meaning only where a dimension's size is a multiple of a number."""
        require_known("dimension", [dim], self._dims)
        self._size_rules.append(SizeRule(dim, of, is_multiple=True))

    def largest(self, operand: str) -> float:
        """Return the largest finite value of an operand's type."""
        require_known("operand", [operand], self._formats)
        return self._formats[operand].largest

    def position(self, dim: str) -> Node:
        """Count 0, 1, 2, ... along a dimension."""
        require_known("dimension", [dim], self._dims)
        return Node("position", dims=frozenset({dim}), along=dim)

    def size(self, dim: str) -> Node:
        """Return the size of a dimension."""
        require_known("dimension", [dim], self._dims)
        return Node("size", along=dim)

    def _reduce(self, kind: str, x: Node, dim: str) -> Node:
        self._require_dim(x, dim)
        return Node(kind, (x,), x.dims - {dim}, dim)

    def _restrict(self, operand: Node, rule: Integers) -> Node:
        """Record the values that an integer operand takes, and return the operand."""
        name = as_node(operand).operand
        if name is None or self._formats[name].is_float or rule.dim in operand.dims:
            raise DeclarationError("a range is for an integer operand that does not have the dimension itself")
        self._integers[name] = rule
        return operand

    def _require_new_dim(self, x: Node, dim: str) -> None:
        require_known(
            "new dimension, from an operand or from sizes=:", [dim], (name for name in self._dims if name not in x.dims)
        )

    def _require_dim(self, x: Node, dim: str) -> None:
        require_known("dimension for this value:", [dim], (name for name in self._dims if name in as_node(x).dims))


def _merged(x: Node, dim: str, more: Sequence[str]) -> Node:
    """Flatten more dimensions of `x` into `dim`, so that a sum can run over them all at once."""
    for inner in more:
        x = Node("merge", (x,), x.dims - {inner}, inner, into=dim)
    return x


def _matrix_sides(x: Node, summed: set[str]) -> tuple[Node, Node] | None:
    """Split the terms of a sum into the two sides of a matrix product, or return None if it is not one.

    Each side has all the summed dimensions, and a dimension that the other lacks.
    """
    if x.kind != "product":
        return None
    # Attention's weights go on the left.
    factors = sorted(x.args, key=lambda factor: factor.kind != "weights")
    dim_sets = list(dict.fromkeys(factor.dims for factor in factors))
    widest = [dims for dims in dim_sets if not any(dims < other for other in dim_sets)]
    if len(widest) != 2 or not all(summed <= dims for dims in widest):
        return None
    left = product(factor for factor in factors if factor.dims.issubset(widest[0]))
    right = product(factor for factor in factors if not factor.dims.issubset(widest[0]))
    return left, right
