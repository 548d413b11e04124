"""An op's traced formula with its operands' types, and what can be read off the graph without evaluating it."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelgate.references._formats import F32, FAST_MATH_BITS, MATRIX_TYPES, Format
from kernelgate.references._formula import scans, sharing
from kernelgate.references._formula.graph import REDUCTIONS, SUMS, Node, walk
from kernelgate.references._formula.options import Options
from kernelgate.references._formula.rules import Integers, SizeRule, TiedSize
from kernelgate.references._formula.rules import Shape as Shape

#: A multiply-add in a matrix product costs the reference about this share of an elementwise step.
DOT_COST = 1 / 256
_TOP_K_KINDS = ("top_values", "top_places")
_DECIDING_KINDS = ("less", "isnan", "argmax", "top_places")
# The kinds of node that give integers when their arguments are integers.
_INTEGER_KINDS = {
    *("add", "negate", "absolute", "product", "floor_divide", "maximum", "less", "where", "two_to"),
    *("sum", "dot", "cumsum", "max", "argmax", *_TOP_K_KINDS),
    *("merge", "take", "repeat", "position", "size"),
    *("move", "concatenate", "bitwise"),
}


@dataclass(frozen=True)
class Operand:
    """An input or output: its name, the names of its axes, and its storage type."""

    name: str
    dims: tuple[str, ...]
    format: Format
    #: For the integers of a block format, the value around which the others lie.
    centre: int | None = field(default=None, kw_only=True)
    #: If the kernel quantises it, the size of a block and the largest code.
    quantised: tuple[int, float] | None = field(default=None, kw_only=True, compare=False)

    def extents(self, shape: Shape) -> tuple[int, ...]:
        """Return the size of each of its axes at a shape."""
        return tuple(shape[dim] for dim in self.dims)

    def nbytes(self, shape: Shape) -> int:
        """Return its size in memory at a shape, if it is dense."""
        return math.prod(self.extents(shape)) * self.format.dtype.itemsize


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """A traced formula, as the arithmetics read it. `FormulaOp` adds the methods that evaluate it.

    `Reference` documents the members that the gates use.
    """

    name: str
    file: Path
    inputs: Mapping[str, Operand]
    outputs: Mapping[str, Operand]
    #: The node that computes each output.
    results: Mapping[str, Node]
    dims: tuple[str, ...]
    accum: Format
    options: Options = field(default_factory=Options)
    fixed_sizes: Shape = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    #: The parameters that the declaration left at their defaults.
    defaulted: frozenset[str] = frozenset()
    rounds: tuple[str, ...] = ()
    may_round: tuple[str, ...] = ()
    rounding_points: tuple[str, ...] = ()
    integers: Mapping[str, Integers] = field(default_factory=dict)
    size_rules: tuple[SizeRule | TiedSize, ...] = ()

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @cached_property
    def operands(self) -> dict[str, Operand]:
        return {**self.inputs, **self.outputs}

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, each after its arguments."""
        return walk(self.results.values())

    @cached_property
    def uses(self) -> Counter[Node]:
        """How many times each node is an argument. One that is stored counts once more."""
        stored = (self.store(name)[0] for name in self.results)
        return Counter([*(arg for node in self.nodes for arg in node.args), *stored])

    @cached_property
    def shared_nodes(self) -> set[Node]:
        return sharing.shared_nodes(self.nodes)

    @property
    def steps(self) -> int:
        return len(self.nodes)

    @cached_property
    def separable_dims(self) -> tuple[str, ...]:
        """The dimensions along which a part of the outputs can be computed without the rest."""
        mixed = self._source_dims(*REDUCTIONS, "take", "repeat") | self._target_dims(*_TOP_K_KINDS)
        outputs = list(self.outputs.values())
        return tuple(dim for dim in outputs[0].dims if dim not in mixed and all(dim in out.dims for out in outputs))

    @cached_property
    def batch_dims(self) -> tuple[str, ...]:
        """The separable dimensions whose entries do not depend on their own index or on the dimension's size."""
        positional = self._positional_dims | self._target_dims("repeat")
        return tuple(dim for dim in self.separable_dims if dim not in positional)

    @cached_property
    def grouped_dims(self) -> dict[str, str]:
        """Each dimension that is only ever repeated, with the one dimension that it is repeated into."""
        pairs = {(str(node.along), node.detail) for node in self.nodes if node.kind == "repeat"}
        uses = Counter(dim for pair in pairs for dim in pair)
        others = {node.along for node in self.nodes if node.kind != "repeat"}
        others |= {node.into for node in self.nodes if node.kind != "repeat"}
        others |= self._positional_dims
        return {
            source: target
            for source, target in sorted(pairs)
            if uses[source] == uses[target] == 1
            and others.isdisjoint((source, target))
            and target in self.separable_dims
            and not any(source in output.dims for output in self.outputs.values())
            and all({rule.dim, rule.other} == {source, target} for rule in self._size_rules_of(source, target))
        }

    def _size_rules_of(self, *dims: str) -> list[SizeRule]:
        rules = (rule for rule in self.size_rules if isinstance(rule, SizeRule))
        return [rule for rule in rules if rule.dim in dims or rule.other in dims]

    @cached_property
    def _positional_dims(self) -> set[str]:
        """The dimensions whose size is fixed or enters the formula, or whose indexes do."""
        positional = self._source_dims("position", "size") | self.fixed_sizes.keys()
        positional.update(
            dim for rule in self.size_rules if isinstance(rule, TiedSize) for dim in (rule.dim, *rule.others)
        )
        for name, rule in self.integers.items():
            positional.add(str(rule.dim))
            if rule.distinct:
                positional.update(self.inputs[name].dims)
        return positional

    @cached_property
    def table_dims(self) -> tuple[str, ...]:
        """The dimensions that are only ever looked up, with an input as the index."""
        used = self._source_dims(*REDUCTIONS, "position", "size", "repeat") | self._target_dims("repeat")
        used |= {str(node.along) for node in self.nodes if node.kind == "take" and node.args[1].kind != "input"}
        used.update(self.fixed_sizes, *(output.dims for output in self.outputs.values()))
        return tuple(dim for dim in self.dims if dim in self._source_dims("take") - used)

    @cached_property
    def scanned_inputs(self) -> dict[Node, list[tuple[Node, frozenset[str]]]]:
        return scans.scanned_inputs(self.nodes)

    @cached_property
    def variance_dims(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(str(node.along) for node in self.nodes if node.kind == "variance"))

    def row_dims(self, name: str) -> tuple[str, ...]:
        """Return an input's first reduced dimension, with any that the formula merges into it."""
        first = self.reduced_dims[name][:1]
        merged = {node.along for node in self.nodes if node.kind == "merge" and node.detail in first}
        return tuple(dim for dim in self.reduced_dims[name] if dim in first or dim in merged)

    @cached_property
    def reduced_dims(self) -> dict[str, tuple[str, ...]]:
        """For each input, those of its dimensions along which a reduction combines its values."""
        behind: dict[Node, frozenset[str | None]] = {}
        for node in self.nodes:
            behind[node] = frozenset([node.operand]).union(*(behind[arg] for arg in node.args))
        reduced = {(name, node.along) for node in self.nodes if node.kind in REDUCTIONS for name in behind[node]}
        # An input that is spread over a reduced dimension, like the scales of blocks, counts as reduced along its own.
        reduced |= {
            (name, node.along)
            for node in self.nodes
            if node.kind in ("repeat", "take") and node.along in self.derived_dims
            for name in behind[node.args[0]]
            if any((name, dim) in reduced for dim in node.dims - node.args[0].dims)
        }
        return {
            name: tuple(dim for dim in operand.dims if (name, dim) in reduced) for name, operand in self.inputs.items()
        }

    @cached_property
    def summed_outputs(self) -> tuple[str, ...]:
        """The outputs that depend on a floating-point sum."""
        summed = (name for name, root in self.results.items() if any(node.kind in SUMS for node in walk([root])))
        return tuple(name for name in summed if name not in self.integer_outputs)

    @cached_property
    def integer_nodes(self) -> set[Node]:
        """The nodes that come from integers alone."""
        return self._integers_from(set())

    @cached_property
    def decisions(self) -> set[Node]:
        """The nodes that turn floats into integers: comparisons, and the indexes of the largest values."""
        return {node for node in self.nodes if node.kind in _DECIDING_KINDS} - self.integer_nodes

    @cached_property
    def whole_nodes(self) -> set[Node]:
        """The nodes that come from integers and `decisions` alone."""
        return self._integers_from(self.decisions)

    @cached_property
    def integer_outputs(self) -> tuple[str, ...]:
        """The integer outputs that come from integers alone."""
        integers = (name for name, output in self.outputs.items() if not output.format.is_float)
        return tuple(name for name in integers if self.results[name] in self.integer_nodes)

    @cached_property
    def exact_outputs(self) -> tuple[str, ...]:
        """The outputs that must be exact: `integer_outputs`, and those where floats only choose among integers."""
        chosen = (
            name
            for name, root in self.results.items()
            if not self.outputs[name].format.is_float
            and root in self.whole_nodes
            and self._inputs_before_decisions(root)
        )
        return tuple(dict.fromkeys((*self.integer_outputs, *chosen)))

    @cached_property
    def exact_inputs(self) -> set[str]:
        indexes = [node.args[1] for node in self.nodes if node.kind == "take" and node.args[1] in self.integer_nodes]
        indexes += [node for node in self.nodes if node.kind == "bitwise" and node in self.integer_nodes]
        roots = [*indexes, *(self.results[name] for name in self.exact_outputs)]
        return set().union(*map(self._inputs_before_decisions, roots))

    def declared_bits(self, output: str) -> int:
        """Return the fewest bits that the declaration lets any step behind an output keep."""
        formats = [self.outputs[output].format, *(node.format for node in walk([self.results[output]]))]
        formats += [self.accum if output in self.summed_outputs else None, MATRIX_TYPES.get(self.options.matmul or "")]
        bits = [format.precision for format in formats if format] + [self.options.output_bits, F32.precision]
        return min(filter(None, [*bits, FAST_MATH_BITS if self.options.fast_math else None]))

    def sums_behind(self, output: str) -> int:
        """Return how many sums an output depends on. A variance counts twice, since it takes a mean of its own."""
        return sum(1 + (node.kind == "variance") for node in walk([self.results[output]]) if node.kind in SUMS)

    def inputs_of(self, output: str) -> set[str]:
        """Return the inputs that an output depends on."""
        return {node.operand for node in walk([self.results[output]]) if node.operand}

    @cached_property
    def digest(self) -> str:
        """A hash of the formula as traced, which does not change with its spelling or its file."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        steps = [
            (node.kind, [numbers[arg] for arg in node.args], node.along, getattr(node.detail, "name", node.detail))
            for node in self.nodes
        ]
        roots = [(name, numbers[root]) for name, root in self.results.items()]
        return hashlib.sha256(repr((steps, roots, self.integers)).encode()).hexdigest()

    def store(self, output: str) -> tuple[Node, tuple[Format, ...]]:
        """Return an output's last value that is not rounded, and the roundings between it and memory."""
        node, roundings = self.results[output], [self.outputs[output].format]
        while node.kind == "round":
            node, roundings = node.args[0], [node.detail, *roundings]
        return node, tuple(roundings)

    def shape_error(self, shape: Shape) -> str | None:
        """Return why the formula has no meaning at a shape, or None if it has one."""
        return next(filter(None, (rule.broken(shape) for rule in self.size_rules)), None)

    @property
    def derived_dims(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rule.dim for rule in self.size_rules if isinstance(rule, TiedSize)))

    def nearest_fit(self, shape: Shape) -> Shape:
        """Return the shape with its sizes rounded up to where the formula has a meaning."""
        for rule in self.size_rules:
            shape = {**shape, rule.dim: rule.fitted(shape)}
        return shape

    def elements(self, shape: Shape) -> int:
        """Return how many elements all the operands hold."""
        return sum(math.prod(operand.extents(shape)) for operand in self.operands.values())

    def largest_value(self, shape: Shape, *, products: bool = False, in_window: bool = False) -> int:
        """Return how many elements the largest intermediate has.

        With `products`, the terms of a matrix product count as one. With `in_window`, an intermediate is left out if
        it has no separable dimension, since every window of the evaluation then shares it.
        """
        spans = self._spans | self._dot_spans if products else self._spans
        own = [span for span in spans if not (in_window and span.isdisjoint(self.separable_dims))]
        return max(math.prod(shape[dim] for dim in span) for span in own or spans)

    def multiply_adds(self, shape: Shape) -> int:
        """Return how many terms the matrix products add."""
        return sum(math.prod(shape[dim] for dim in span) for span in self._dot_spans)

    def work(self, shape: Shape) -> float:
        """Return roughly what one step of evaluating the formula costs, in elements."""
        return self.largest_value(shape) + self.multiply_adds(shape) * DOT_COST

    @cached_property
    def _spans(self) -> set[frozenset[str]]:
        """The dimensions of each intermediate."""
        return {node.dims for node in self.nodes}

    @cached_property
    def _dot_spans(self) -> set[frozenset[str]]:
        """The dimensions of each matrix product's terms."""
        return {
            frozenset().union(*(side.args[0].dims if side.kind == "merge" else side.dims for side in node.args))
            for node in self.nodes
            if node.kind == "dot"
        }

    def _integers_from(self, known: set[Node]) -> set[Node]:
        """Return the nodes that are made of integer inputs, integer constants and the `known` nodes."""
        found = set(known)
        for node in self.nodes:
            if node.kind == "input":
                is_integer = not self.inputs[node.detail].format.is_float
            elif node.literal is not None:
                is_integer = node.literal.array.dtype.kind == "i"
            elif node.kind == "constant":
                is_integer = node.detail % 1 == 0
            else:
                is_integer = node.kind in _INTEGER_KINDS and found.issuperset(node.args)
            if is_integer:
                found.add(node)
        return found

    def _inputs_before_decisions(self, root: Node) -> set[str]:
        """Return the inputs that reach a node other than through one of `decisions`."""
        reached = {root}
        for node in reversed(self.nodes):
            if node in reached and node not in self.decisions:
                reached.update(node.args)
        return {node.operand for node in reached if node.operand}

    def _source_dims(self, *kinds: str) -> set[str]:
        """Return the dimensions that nodes of these kinds act along."""
        return {str(node.along) for node in self.nodes if node.kind in kinds}

    def _target_dims(self, *kinds: str) -> set[str]:
        """Return the dimensions that nodes of these kinds put their results along."""
        return {node.detail for node in self.nodes if node.kind in kinds}
