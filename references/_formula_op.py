"""The reference that a formula gives: its graph, joined to the arithmetics that evaluate it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from kernelgate.references._blocks.format import BlockFormat
from kernelgate.references._blocks.operands import BlockOperand
from kernelgate.references._errors import DeclarationError
from kernelgate.references._evaluate.evaluate import Window, region, windows
from kernelgate.references._evaluate.float64 import compute
from kernelgate.references._evaluate.narrowed import Miscounted, Narrowed
from kernelgate.references._formats import F32, Array, Format
from kernelgate.references._formula.cuts import bits_after_cuts, with_cuts
from kernelgate.references._formula.graph import Node, walk
from kernelgate.references._formula.op import Op
from kernelgate.references._intervals.expected import Index
from kernelgate.references._intervals.layers import layers, widths
from kernelgate.references._intervals.offload import Part, is_offloaded, offloaded
from kernelgate.references._intervals.outputs import expect
from kernelgate.references._protocol import (
    AttentionInputs,
    ErrorBounds,
    Expected,
    MiscountedSum,
    NarrowSum,
    OutputPart,
    RoundingVariant,
    Shape,
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FormulaOp(Op):
    """What calling a `kg.op` gives. It implements `Reference`, and its attributes are not public."""

    #: Traces the formula again with some options changed. None where the formula is not at hand.
    retrace: Callable[..., "FormulaOp"] | None = None
    blocks: Mapping[str, BlockOperand] = field(default_factory=dict)
    quantised: Mapping[str, BlockFormat] = field(default_factory=dict)

    @cached_property
    def free_dims(self) -> tuple[str, ...]:
        return tuple(dim for dim in self.dims if dim not in self.fixed_sizes and dim not in self.derived_dims)

    def at(self, served: Sequence[Shape]) -> "FormulaOp":
        return self

    def expect(
        self, values: Mapping[str, Array], shape: Shape, error_bounds: ErrorBounds, accumulator: Format | None = None
    ) -> Mapping[str, Expected]:
        if self.options.fast_math:
            error_bounds = error_bounds.with_fast_math()
        op = self.with_cuts
        evaluate = partial(expect, op, values, shape, error_bounds, accumulator)
        around = partial(self._around, values, shape, error_bounds, accumulator)
        # The host must be able to check a small part of what a GPU computes. In the first two cases it cannot.
        if self.options.output_bits or not op.separable_dims or not is_offloaded(op.work(shape)):
            return evaluate()
        return offloaded(lambda site: evaluate(site=site), around)

    def _around(
        self,
        values: Mapping[str, Array],
        shape: Shape,
        error_bounds: ErrorBounds,
        accumulator: Format | None,
        name: str,
        index: Index,
    ) -> Part:
        """Compute only the window of an output that holds one element, so that the host can check a GPU's result."""
        op, output = self.with_cuts, self.outputs[name]
        at = dict(zip(output.dims, index, strict=True))
        group: dict[str, range] = {}
        for source, target in self.grouped_dims.items():
            size = shape[target] // shape[source]
            entry, at[target] = divmod(at[target], size)
            group |= {source: range(entry, entry + 1), target: range(entry * size, (entry + 1) * size)}
        values = {each.name: values[each.name][region(each, group)] for each in self.inputs.values()}
        shape = {**shape, **{dim: len(span) for dim, span in group.items()}}
        window = next(each for each in windows(op, shape) if all(at[dim] in each[dim] for dim in each))
        found = expect(op, values, shape, error_bounds, accumulator, blocks=lambda _: [(name, window)])[name]
        in_whole = {dim: group[dim][span.start : span.stop] if dim in group else span for dim, span in window.items()}
        return Part(region(output, in_whole), found[region(output, window)])

    def sets_at_once(self, shape: Shape) -> int:
        return 1

    def expect_each(
        self, sets: Sequence[Mapping[str, Array]], shape: Shape, error_bounds: ErrorBounds
    ) -> list[Mapping[str, Expected]]:
        return [self.expect(values, shape, error_bounds) for values in sets]

    @cached_property
    def with_cuts(self) -> Op:
        """The op with its matrix products' operands cut, as far as its options allow. Only intervals use it."""
        results = with_cuts(self)
        return self if results == self.results else replace(self, results=results)

    def declared_bits(self, output: str) -> int:
        return min(super().declared_bits(output), self.operand_bits(output) or F32.precision)

    def operand_bits(self, output: str) -> int | None:
        return bits_after_cuts(self.with_cuts.results[output])

    @property
    def decay_inputs(self) -> set[str]:
        return set()

    def attentions(self, output: str) -> list[AttentionInputs]:
        def inputs_along(side: Node, dim: str) -> list[str]:
            names = (node.operand for node in walk([side]) if node.operand and dim in node.dims)
            return [name for name in names if self.inputs[name].format.is_float]

        return [
            AttentionInputs(keys, node.along, set(inputs_along(node.args[1], node.along)))
            for node in walk([self.results[output]])
            if node.kind == "dot" and node.detail.skips_zeros and node.along
            for keys in inputs_along(node.args[0], node.along)
        ]

    def layers(self, output: str) -> list[str]:
        return list(layers(self, output))

    def layer_widths(self, values: Mapping[str, Array], shape: Shape, output: str) -> list[float]:
        return widths(self.with_cuts, output, values, shape)

    def output_parts(self, values: Mapping[str, Array], shape: Shape, output: str) -> Iterator[OutputPart]:
        def simulate(window: Window, fault: NarrowSum | MiscountedSum) -> Array:
            arithmetic = Narrowed(fault) if isinstance(fault, NarrowSum) else Miscounted(fault)
            return compute(self, values, shape, window, arithmetic, output)

        # By itself, an output may be separable where the whole op is not.
        alone = replace(self, outputs={output: self.outputs[output]}, results={output: self.results[output]})
        sums = self.sums_behind(output)
        # Under a causal mask, the last rows have the longest sums.
        for window in reversed(list(windows(alone, shape, products=True))):
            sizes = {**shape, **{dim: len(span) for dim, span in window.items()}}
            terms = alone.largest_value(sizes, products=True, in_window=True)
            yield OutputPart(region(self.outputs[output], window), terms, partial(simulate, window), sums)

    def redeclared(self, **options: Any) -> "FormulaOp | None":
        if self.retrace is None or not options.keys().isdisjoint(self.parameters):
            return None
        try:
            return self.retrace(**options)
        except DeclarationError:
            return None

    def parameter_variants(self) -> Iterator[tuple[str, Any, "FormulaOp"]]:
        for name, value in self.parameters.items():
            for other in self._other_values(name, value):
                # A user's formula may raise anything for a value that it was not written for.
                try:
                    op = self.retrace(**{name: other}) if self.retrace else None
                except Exception:
                    continue
                if op is not None:
                    yield name, other, op

    def _other_values(self, name: str, value: object) -> list[Any]:
        """List a parameter's other values. Those of a string come from the formula's error for an invalid one."""
        if isinstance(value, bool):
            return [not value]
        if isinstance(value, str) and self.retrace is not None:
            try:
                self.retrace(**{name: ""})
            except Exception as error:
                return [choice for choice in getattr(error, "choices", ()) if choice != value]
        return []

    def rounding_variants(self) -> Iterator[RoundingVariant]:
        if self.retrace is None:
            return
        for point in self.rounding_points:
            rounds = sorted(set(self.rounds) ^ {point})
            yield RoundingVariant(point, rounds, self.retrace(rounds=rounds))

    @property
    def all_rounded_digest(self) -> str | None:
        if self.retrace is None or not self.rounding_points:
            return None
        return self.retrace(rounds=self.rounding_points, may_round=()).digest

    def without_user_code(self) -> "FormulaOp":
        return replace(
            self, retrace=None, parameters={}, size_rules=tuple(rule.without_user_code() for rule in self.size_rules)
        )
