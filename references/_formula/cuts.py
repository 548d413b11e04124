"""Rewrite a formula with the errors that `matmul=` and `flush_subnormals=` allow in its matrix products.

To *cut* a value is to round or truncate it to a matrix unit's type. Each cut becomes one more factor of its operand,
close to 1, so that the operand's terms may still be regrouped.

A kernel that reassociates products, as a chunked scan does, cuts values that the formula never computes. This file
calls those *unknown* operands.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgate.references._formats import F16, F32, MATRIX_TYPES, Format
from kernelgate.references._formula.graph import (
    Cut,
    MatrixSides,
    Node,
    as_node,
    combine,
    float_sources,
    product,
    smallest_normal,
    walk,
)
from kernelgate.references._formula.op import Op
from kernelgate.references._formula.products import (
    LINEAR_ARGUMENTS,
    LOADS,
    MatrixProduct,
    dims_of,
    is_mask,
    matrix_products,
    wrapped_by,
)

_PROBABILITIES = ("weights", "softmax")
# A state may be this much larger than its exact value, because its own operands were cut.
_MARGIN = 1 + 4 * F16.roundoff

# What eight cuts cost. A check of a formula with more cuts must still show as many bits as one with eight.
_MOST_BITS_LOST = 3


def with_cuts(op: Op) -> Mapping[str, Node]:
    """Return the node of each output, with the operands of each matrix product cut as the op's options allow."""
    if op.options.matmul is None and not op.options.flush_subnormals:
        return op.results
    rewriter = _Rewriter(op)
    return {name: root if name in op.integer_outputs else rewriter.finished(root) for name, root in op.results.items()}


def can_be_exact(factor: Node) -> bool:
    """Tell whether inputs of few bits make a cut exact, as they do if its operand is itself an input."""
    assert factor.cut is not None
    is_input = len(factor.args) == 1 and factor.args[0].kind in LOADS
    return not factor.cut.rounds or (is_input and not factor.cut.is_scaled)


def bits_after_cuts(root: Node) -> int | None:
    """Return the bits that a value's terms keep once their cuts' errors add up, or None if all can be exact."""
    factors = [node for node in walk([root]) if node.kind == "cut_factor"]
    if all(map(can_be_exact, factors)):
        return None
    lost = min(math.ceil(math.log2(len(factors))), _MOST_BITS_LOST)
    return min(node.cut.format.precision for node in factors if node.cut) - lost


class _Rewriter:
    """Builds the graph again from its inputs on, with the cuts in it."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._formats = {name: operand.format for name, operand in op.inputs.items()}
        self._format = MATRIX_TYPES[op.options.matmul] if op.options.matmul else None
        found = matrix_products(op.nodes)
        self._products = {node: each for node, each in found.items() if each.scales or node not in op.integer_nodes}
        self._new: dict[Node, Node] = {}
        #: For each value, the products with unknown operands that it is linear in.
        self._unknown: dict[Node, dict[Node, None]] = {}
        self._sensitivities: dict[Node, Node] = {}
        for node in op.nodes:
            self._new[node] = self._rewritten(node)

    def finished(self, node: Node) -> Node:
        """Return a value for a store or a nonlinear step, with the errors of unknown operands leaving f16's range."""
        new, unknown = self._new[node], self._unknown[node]
        if not unknown or self._format is not F16:
            return new
        lost = F16.smallest_normal if self._op.options.flush_subnormals else F16.smallest
        error = self._sensitivity(node) * (lost * sum(2 * self._products[each].count for each in unknown))
        result = new + combine("either", -error, error)
        anything = combine("either", combine("either", -math.inf, math.inf), math.nan)
        for size in itertools.chain.from_iterable(map(self._sizes_of_states, unknown)):
            result = combine("where", size * _MARGIN > F16.largest, anything, result)
        return result

    def _sizes_of_states(self, node: Node) -> Iterator[Node]:
        """Yield a bound on each state that a kernel may make in place of a product: a sum of two inputs' products."""
        found = self._products[node]
        pairs = [(outer, pair) for outer in found.feeds for pair in itertools.product(found.inputs, outer.inputs)]
        if node.kind == "cumsum" or not found.right:
            pairs += [(found, pair) for pair in itertools.combinations(found.inputs, 2)]
        for summing, pair in pairs:
            if summed := summing.summed & pair[0].dims & pair[1].dims:
                kept = summed.union(self._op.batch_dims)
                sizes = (_reduced("max", self._finite_size(each), each.dims - kept) for each in pair)
                yield _reduced("sum", product(sizes), summed)

    def _finite_size(self, node: Node) -> Node:
        size = abs(self._new[node])
        return combine("where", size < math.inf, size, 0)

    def _rewritten(self, node: Node) -> Node:
        linear = node.args[LINEAR_ARGUMENTS.get(node.kind, slice(0))]
        self._unknown[node] = {each: None for arg in linear for each in self._unknown[arg]}
        args = tuple(self._new[arg] if arg in linear else self.finished(arg) for arg in node.args)
        if node.kind == "weights" and node.format is self._format:
            # The cut covers this rounding.
            return replace(node, args=args, format=F32)
        if node in self._products and (cut := self._cut_product(node, self._products[node], args)) is not None:
            return cut
        return node if args == node.args else replace(node, args=args)

    def _cut_product(self, node: Node, found: MatrixProduct, args: tuple[Node, ...]) -> Node | None:
        """Return a product of `args` with its operands cut, or None if the options leave them alone."""
        operands = [factors for factors in (found.left, found.right) if factors]
        is_unknown = self._has_unknown_operands(found)
        left, *others = (self._cuts(factors, found, is_unknown) for factors in operands)
        right = others[0] if others else []
        if not (self._format or left or right):
            return None
        if self._format and (is_unknown or found.feeds):
            self._unknown[node][node] = None
            # Another association cuts a partial sum of other terms, which errs by a share of these terms' sizes.
            extra = 2 * found.count - len(operands) + bool(found.feeds)
            left += [self._cut_factor([], self._format, is_scaled=True) for _ in range(extra)]
        if node.kind == "dot":
            assert node.sides is not None
            sides = (_times(args[0], left), _times(args[1], right), args[2])
            return replace(node, args=sides, sides=node.sides._replace(floors=self._floors(found)))
        if node.kind == "sum" and self._format and right and _is_only_merged(node.args[0]):
            # A matrix unit's additions truncate.
            factors = (
                [*map(self._new.__getitem__, each), *cuts] for each, cuts in zip(operands, (left, right), strict=True)
            )
            args = (*(_merged_like(node.args[0], product(each)) for each in factors), as_node(0))
            return Node("dot", args, node.dims, node.along, sides=MatrixSides(False, self._floors(found)))
        return replace(node, args=(_times(args[0], left + right),))

    def _has_unknown_operands(self, found: MatrixProduct) -> bool:
        """Tell whether a kernel may cut unknown operands, as when it splits a decay between the two."""
        if not found.right:
            return True
        inner = (each for each in self._products.values() if found in each.feeds)
        return bool(found.feeds and found.scales) or any(each.scales for each in inner)

    def _cuts(self, factors: Sequence[Node], found: MatrixProduct, is_unknown: bool) -> list[Node]:
        """Return the factors by which cutting one operand multiplies it."""
        format = self._format or (F16 if any(map(self._comes_from_f16, factors)) else None)
        if format is None:
            return []
        weights = next((each for each in factors if each.kind in _PROBABILITIES and each.along in found.summed), None)
        if format is not F16 and weights is None and any(map(self._is_plain_product, factors)):
            # The inner product's terms pay for this cut. Only f16 also has a range to leave.
            return []
        values = [factor for factor in factors if not is_mask(factor)]
        if self._format:
            movable = dict.fromkeys(
                (*_movable_factors(found.left), *_movable_factors(found.right), *(() if is_unknown else found.scales))
            )
            values += [each for each in movable if each.dims <= dims_of(factors) and each not in values]
        factor = self._cut_factor(values, format, is_scaled=is_unknown or found.is_exponent or weights is not None)
        if weights is None:
            return [factor]
        dims = weights.dims - {str(weights.along)}
        return [factor, Node("cut_normaliser", (self._new[weights],), dims, weights.along, cut=factor.cut)]

    def _is_plain_product(self, node: Node) -> bool:
        """Tell whether a node is a matrix product with no `start`."""
        return node in self._products and all(start.number == 0 for start in node.args[2:])

    def _cut_factor(self, values: Sequence[Node], format: Format, *, is_scaled: bool) -> Node:
        flushes = self._op.options.flush_subnormals and format is F16
        cut = Cut(format, rounds=self._format is not None, flushes=flushes, is_scaled=is_scaled)
        # A scale that comes later in the formula has no matrix product behind it, so it stays as it is.
        return combine("cut_factor", *([self._new.get(value, value) for value in values] or [as_node(1)]), cut=cut)

    def _comes_from_f16(self, node: Node) -> bool:
        """Tell whether a factor would reach a matrix unit as f16, or as a type with its range."""
        return any(format.min_exponent == F16.min_exponent for format in float_sources(node, self._formats))

    def _floors(self, found: MatrixProduct) -> tuple[float, float]:
        """Return the smallest normal number of the type in which each operand may reach a matrix unit."""
        least = self._format.smallest_normal if self._format else 0.0
        left, right = (
            max(least, *(smallest_normal(factor, self._formats) for factor in side))
            for side in (found.left, found.right)
        )
        return left, right

    def _sensitivity(self, node: Node) -> Node:
        """Return the most by which a value moves if one factor of each of its terms, or a part of them, moves by 1."""
        if node not in self._sensitivities:
            linear = node.args[LINEAR_ARGUMENTS.get(node.kind, slice(0))]
            if node.kind == "negate":
                found = self._sensitivity(node.args[0])
            elif linear:
                args = (self._sensitivity(arg) if arg in linear else self._new[arg] for arg in node.args)
                found = replace(node, args=tuple(args))
            else:
                size = self._finite_size(node)
                found = combine("where", size > 0, combine("maximum", size, 1), 0)
            self._sensitivities[node] = found
        return self._sensitivities[node]


def _movable_factors(factors: Sequence[Node]) -> list[Node]:
    """Return the factors of an operand that could scale the other one instead: all but the widest."""
    return sorted((each for each in factors if not is_mask(each)), key=lambda each: -len(each.dims))[1:]


def _reduced(kind: str, value: Node, dims: Iterable[str]) -> Node:
    for dim in sorted(dims):
        value = Node(kind, (value,), value.dims - {dim}, dim)
    return value


def _times(node: Node, factors: Sequence[Node]) -> Node:
    """Multiply the terms of a sum by more factors, beneath what flattens or masks them."""
    inner = wrapped_by(node)
    if inner is None:
        return product([node, *factors])
    return replace(node, args=tuple(_times(arg, factors) if arg is inner else arg for arg in node.args))


def _is_only_merged(terms: Node) -> bool:
    return _is_only_merged(terms.args[0]) if terms.kind == "merge" else terms.kind == "product"


def _merged_like(terms: Node, value: Node) -> Node:
    """Flatten a value's dimensions as those of `terms` are."""
    if terms.kind != "merge":
        return value
    inner = _merged_like(terms.args[0], value)
    return replace(terms, args=(inner,), dims=inner.dims - {terms.along})
