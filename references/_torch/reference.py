"""The reference that a PyTorch function gives: its graphs, joined to the arithmetics that evaluate them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, NoReturn

import numpy as np

from kernelgate.references._define import accumulator
from kernelgate.references._errors import DeclarationError
from kernelgate.references._evaluate.evaluate import HOST, Site, region
from kernelgate.references._evaluate.float64 import compute
from kernelgate.references._evaluate.narrowed import Miscounted, Narrowed
from kernelgate.references._formats import F32, MATRIX_TYPES, Array, Format
from kernelgate.references._formula.cuts import bits_after_cuts
from kernelgate.references._formula.graph import walk
from kernelgate.references._formula.op import Operand
from kernelgate.references._formula.options import OPTION_NAMES
from kernelgate.references._intervals.expected import Index
from kernelgate.references._intervals.layers import layers, widths
from kernelgate.references._intervals.offload import Part, is_offloaded, offloaded
from kernelgate.references._intervals.outputs import Blocks, empty, expect
from kernelgate.references._protocol import (
    STEP_WORK,
    ErrorBounds,
    Expected,
    MiscountedSum,
    NarrowSum,
    OutputPart,
    RoundingVariant,
    Shape,
)
from kernelgate.references._torch import scans, stacking, structure
from kernelgate.references._torch.blocks import in_blocks, one_block, plan_for
from kernelgate.references._torch.gradients import gradient_name, scaled_late
from kernelgate.references._torch.graph import Graph
from kernelgate.references._torch.op import TracedOp
from kernelgate.references._torch.regrouped import TracedEvaluation

# How many terms of the matrix products one simulation narrows. The rest would take too long, and stay exact.
_MOST_NARROWED_TERMS = 1 << 21
# A step holds dozens of arrays of its size, so a larger batch is evaluated in parts.
_MOST_WORK = 1 << 20


@dataclass(frozen=True, eq=False, repr=False)
class TorchOp(TracedOp):
    """What `ref.from_torch` gives. Once it is `at` its served shapes, it implements `DeclaredReference`."""

    def expect(
        self, values: Mapping[str, Array], shape: Shape, error_bounds: ErrorBounds, accumulator: Format | None = None
    ) -> Mapping[str, Expected]:
        bounds = error_bounds.with_fast_math() if self.options.fast_math else error_bounds
        if self._structure.is_scan or not self._is_offloaded(shape):
            # A scan has too many small steps for a GPU.
            return self._expect_on(HOST, values, shape, bounds, accumulator)
        smallest = dict.fromkeys(self._splittable_dims(shape), 1)

        def around(name: str, index: Index) -> Part:
            at = dict(zip(self.outputs[name].dims, index, strict=True))
            inside = self._regions({dim: slice(at[dim], at[dim] + 1) for dim in smallest})
            entry = {each: array[inside[each]] for each, array in values.items()}
            graph = self._graph({**shape, **smallest})
            # The first two need all of an entry.
            if self.options.output_bits or self._gradient_of_loss or not (plan := plan_for(graph)):
                return Part(inside[name], self._expect(graph, entry, bounds, accumulator, HOST)[name])
            window, blocks = one_block(plan, name, tuple(0 if dim in smallest else at[dim] for dim in at))
            within = region(graph.outputs[name], window)
            both = (own if own != slice(None) else inner for own, inner in zip(inside[name], within, strict=True))
            return Part(tuple(both), self._expect(graph, entry, bounds, accumulator, HOST, blocks=blocks)[name][within])

        compute = partial(self._expect_on, values=values, shape=shape, bounds=bounds, accumulator=accumulator)
        return offloaded(compute, around)

    def sets_at_once(self, shape: Shape) -> int:
        if self.steps < stacking.LEAST_STEPS or self._gradient_of_loss or self.work(shape) > _MOST_WORK:
            return 1
        if self._is_offloaded(shape) and not self._structure.is_scan:
            return 1
        return stacking.most_sets(self._graph(shape))

    def expect_each(
        self, sets: Sequence[Mapping[str, Array]], shape: Shape, error_bounds: ErrorBounds
    ) -> list[Mapping[str, Expected]]:
        bounds = error_bounds.with_fast_math() if self.options.fast_math else error_bounds
        graph = self._graph(shape)
        stack = self._stacked(graph, len(sets))
        values = {
            name: np.stack([each[name] for each in sets]).reshape(operand.extents({}))
            for name, operand in stack.inputs.items()
        }
        together = expect(stack, values, {}, bounds, None, partial(TracedEvaluation, is_scan=self._structure.is_scan))
        by_set = {
            name: each.select(methodcaller("reshape", len(sets), *graph.outputs[name].extents({})))
            for name, each in together.items()
        }
        return [
            self._with_leaks(graph, own, bounds, {name: each[at, ...] for name, each in by_set.items()})
            for at, own in enumerate(sets)
        ]

    def declared_bits(self, output: str) -> int:
        graph = self._structure.graph
        cut = self._bits_of_cut_scan or (self.options.matmul and bits_after_cuts(graph.results[output]))
        return min(graph.declared_bits(output), cut or F32.precision)

    def operand_bits(self, output: str) -> int | None:
        steps = walk([self._structure.graph.results[output]])
        formats = [node.cut.format for node in steps if node.cut and node.cut.is_scaled]
        formats += [node.args[1].format for node in steps if node.kind == "either" and node.args[1].format]
        return self._bits_of_cut_scan or min((format.precision for format in formats), default=None)

    def layers(self, output: str) -> list[str]:
        return list(layers(self._structure.graph, output))

    def layer_widths(self, values: Mapping[str, Array], shape: Shape, output: str) -> list[float]:
        return widths(self._graph(shape), output, values, {})

    def output_parts(self, values: Mapping[str, Array], shape: Shape, output: str) -> Iterator[OutputPart]:
        def simulate(graph: Graph, part: Mapping[str, Array], fault: NarrowSum | MiscountedSum) -> Array:
            arithmetic = Narrowed(fault) if isinstance(fault, NarrowSum) else Miscounted(fault)
            arithmetic.most_terms = _MOST_NARROWED_TERMS / max(1, sum(node.kind == "dot" for node in graph.nodes))
            return compute(graph, part, {}, {}, arithmetic, output)

        share = _MOST_NARROWED_TERMS / 16 / (self.work(shape) + self.multiply_adds(shape))
        for graph, index, part in self._parts(values, shape, share):
            terms = int(structure.work(graph)) + min(graph.multiply_adds({}), _MOST_NARROWED_TERMS)
            terms += graph.steps * STEP_WORK // 4
            yield OutputPart(index[output], terms, partial(simulate, graph, part), graph.sums_behind(output))

    def redeclared(self, **options: Any) -> "TorchOp | None":
        if not options.keys() <= {"accum", *OPTION_NAMES} - {"ties", *self.parameters}:
            return None
        try:
            accum = accumulator(options.pop("accum")) if "accum" in options else self.accum
            return replace(self, accum=accum, options=replace(self.options, **options))
        except DeclarationError:
            return None

    def parameter_variants(self) -> Iterator[tuple[str, Any, "TorchOp"]]:
        return iter(())

    def rounding_variants(self) -> Iterator[RoundingVariant]:
        return iter(())

    def without_user_code(self) -> "TorchOp":
        return self

    def _is_offloaded(self, shape: Shape) -> bool:
        # With few rows, `work` leaves out most of what a large weight costs.
        return is_offloaded(max(self.work(shape), *(math.prod(each.extents(shape)) for each in self.inputs.values())))

    def _expect_on(
        self, site: Site, values: Mapping[str, Array], shape: Shape, bounds: ErrorBounds, accumulator: Format | None
    ) -> dict[str, Expected]:
        whole: dict[str, Expected] = {}
        extents = {name: each.extents(shape) for name, each in self.outputs.items()}
        most_work = _MOST_WORK if site is HOST else site.window_elements
        for graph, index, part in self._parts(values, shape, most_work / self.work(shape), for_gpu=site is not HOST):
            if all(graph.outputs[name].extents({}) == extents[name] for name in extents):
                return self._expect(graph, part, bounds, accumulator, site)
            whole = whole or {name: empty(graph, name, extents[name], bounds, site) for name in extents}
            out = {name: each[index[name]] for name, each in whole.items()}
            for name, each in self._expect(graph, part, bounds, accumulator, site, out).items():
                out[name].fill(..., each)
        return whole

    def _splittable_dims(self, shape: Shape) -> list[str]:
        """Return the leading batch dimensions, up to the first along which the reference refuses a size of 1."""
        dims: list[str] = []
        for dim in self.batch_dims:
            if shape[dim] > 1 and not self.can_trace({**shape, **dict.fromkeys((*dims, dim), 1)}):
                break
            dims.append(dim)
        return dims

    def _regions(self, spans: Mapping[str, slice]) -> dict[str, tuple[Any, ...]]:
        """Return the index that selects some spans from each operand."""
        return {
            name: (*(spans.get(dim, slice(None)) for dim in each.dims), ...) for name, each in self.operands.items()
        }

    def _parts(
        self, values: Mapping[str, Array], shape: Shape, share: float, *, for_gpu: bool = False
    ) -> Iterator[tuple[Graph, dict[str, tuple[Any, ...]], dict[str, Array]]]:
        """Yield a share of the batch at a time: its graph, its place in each operand, and its values."""
        slices: dict[str, list[slice]] = {}
        for dim in self._splittable_dims(shape) if share < 1 else ():
            step = min(shape[dim], max(1, int(shape[dim] * share)))
            slices[dim] = [slice(start, min(start + step, shape[dim])) for start in range(0, shape[dim], step)]
            share *= shape[dim] / step
        for chosen in itertools.product(*slices.values()):
            spans = dict(zip(slices, chosen, strict=True))
            index = self._regions(spans)
            sizes = {dim: span.stop - span.start for dim, span in spans.items()}
            graph = self._graph({**shape, **sizes}, for_gpu=for_gpu)
            yield graph, index, {name: array[index[name]] for name, array in values.items()}

    def _expect(
        self,
        graph: Graph,
        values: Mapping[str, Array],
        bounds: ErrorBounds,
        accumulator: Format | None,
        site: Site,
        out: Mapping[str, Expected] | None = None,
        blocks: Blocks | None = None,
    ) -> dict[str, Expected]:
        regrouping = partial(TracedEvaluation, is_scan=self._structure.is_scan)
        # The drifts of a scan's states are whole arrays.
        if blocks is None and not self._structure.is_scan and (plan := plan_for(graph, site)):
            blocks = partial(in_blocks, plan)
        intervals = partial(
            expect,
            graph,
            shape={},
            error_bounds=bounds,
            accumulator=accumulator,
            regrouping=regrouping,
            site=site,
            blocks=blocks,
        )
        expected = intervals(values, out=out)
        if bounds.regrouped and (incoming := self._gradient_of_loss):
            scale = values[incoming.name]
            for_one = intervals({**values, incoming.name: np.ones_like(scale)})
            for name in map(gradient_name, self.gradients):
                if self.outputs[name].dims[: scale.ndim] == incoming.dims != self.outputs[name].dims:
                    by_row = scale.reshape(scale.shape + (1,) * (expected[name].low.ndim - scale.ndim))
                    expected[name] = scaled_late(expected[name], for_one[name], by_row)
        return self._with_leaks(graph, values, bounds, expected)

    def _with_leaks(
        self, graph: Graph, values: Mapping[str, Array], bounds: ErrorBounds, expected: dict[str, Expected]
    ) -> dict[str, Expected]:
        """Also allow NaN wherever a chunked scan could spread a value that is not finite."""
        if not bounds.regrouped or not scans.not_finite(graph, values):
            return expected
        return {
            name: replace(each, nan=each.nan | scans.leaks(graph, self._causality[name], values, name))
            for name, each in expected.items()
        }

    @property
    def _bits_of_cut_scan(self) -> int | None:
        """The bits that a term of a scan keeps after all its cuts, if `matmul` declares them."""
        format = MATRIX_TYPES.get(self.options.matmul or "")
        return format.precision - int(math.log2(scans.CUTS)) if format and self._structure.is_scan else None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a PyTorch reference is traced by running it, so it stays in this process")

    @cached_property
    def _gradient_of_loss(self) -> Operand | None:
        """The incoming gradient, if the function gives one number, or one for each entry of its batch."""
        if self.forward is None:
            return None
        incoming, *others = (each for name, each in self.inputs.items() if name not in self.forward.inputs)
        is_loss = len(incoming.dims) <= 1 and set(incoming.dims) <= set(self.forward.batch_dims)
        return incoming if is_loss and not others else None

    @cached_property
    def _causality(self) -> dict[str, scans.Causality]:
        axes = {
            name: [at for at, dim in enumerate(each.dims) if dim in self._mixings[name]]
            for name, each in self.inputs.items()
            if each.format.is_float
        }
        graph = self._graph({**self.base, **dict.fromkeys(self.batch_dims, 2)})
        has_terms = self.outputs if self._structure.is_scan else self.summed_outputs
        return {name: scans.causality(graph, axes if name in has_terms else {}, name) for name in self.outputs}

    @cached_property
    def _stacked(self) -> Callable[[Graph, int], Graph]:
        return functools.lru_cache(2)(stacking.stacked)
