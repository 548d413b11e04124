"""A PyTorch function with its operands, traced at each shape, and what can be read off its graphs."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from kernelgate.references._errors import DeclarationError
from kernelgate.references._formats import Format
from kernelgate.references._formula.graph import walk
from kernelgate.references._formula.op import Operand
from kernelgate.references._formula.options import Options
from kernelgate.references._protocol import (
    AttentionInputs,
    Integers,
    Shape,
)
from kernelgate.references._torch import scans, structure
from kernelgate.references._torch.dependence import Mixing, inputs_beneath
from kernelgate.references._torch.gradients import gradient_name, with_gradients
from kernelgate.references._torch.graph import Function, Graph, SizedOperand, trace
from kernelgate.references._torch.rules import windows
from kernelgate.references._torch.values import UntraceableError

_MOST_GRAPHS = 64
_MOST_MESSAGE = 300


@dataclass(frozen=True, eq=False, repr=False)
class TracedOp:
    """The signature and the structure of a function. `TorchOp` adds the methods that evaluate it."""

    name: str
    file: Path | None
    function: Function
    inputs: Mapping[str, Operand]
    fixed_sizes: Shape
    dtype: Format
    accum: Format
    options: Options
    parameters: Mapping[str, Any] = field(default_factory=dict)
    defaulted: Set[str] = frozenset()
    #: The dimensions and the types of those outputs for which the declaration gives them.
    named_dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    output_formats: Mapping[str, Format] = field(default_factory=dict)
    #: The inputs whose gradients it gives, and whether it also gives the function's own results then.
    gradients: tuple[str, ...] = ()
    keeps_results: bool = False
    #: In an op that gives gradients, the op of the function itself.
    forward: "Self | None" = None
    #: The first served shape, at which it is analysed and hashed.
    base: Shape = field(default_factory=dict)

    #: The latest traces, which it shares with the ops that are made from it.
    traces: dict[Hashable, Graph | str] = field(default_factory=dict)

    rounds: ClassVar[tuple[str, ...]] = ()
    may_round: ClassVar[tuple[str, ...]] = ()
    table_dims: ClassVar[tuple[str, ...]] = ()
    blocks: ClassVar[Mapping[str, Any]] = {}
    quantised: ClassVar[Mapping[str, Any]] = {}
    all_rounded_digest: ClassVar[None] = None

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @cached_property
    def free_dims(self) -> tuple[str, ...]:
        return tuple(dim for dim in self._input_dims if dim not in self.fixed_sizes)

    def at(self, served: Sequence[Shape]) -> Self:
        if self.options.ties == "last":
            raise DeclarationError("ties= is for a formula; in a reference, flip the dimension")
        if "_structure" in vars(self) and all(served[0][dim] == self.base[dim] for dim in self.free_dims):
            return self
        base = {**served[0], **self.fixed_sizes}
        op = replace(self, base={dim: base[dim] for dim in self._input_dims})
        if self.gradients and self.forward is None:
            op = op._differentiated()
        op.outputs  # noqa: B018 (A reference that cannot be traced is refused where it is declared.)
        return op

    # The signature.

    @cached_property
    def outputs(self) -> dict[str, Operand]:
        """Each output, whose dimensions are the inputs' where they always have the same size."""
        outputs = {}
        _require_unused(self._structure.graph.outputs, self.inputs)
        for name, traced in self._structure.graph.outputs.items():
            found = [self._structure.dim_of(partial(_size_of, name, at)) for at in range(len(traced.dims))]
            dims = self.named_dims.get(name) or tuple(
                dim if dim and found.count(dim) == 1 else f"{name}_{at}" for at, dim in enumerate(found)
            )
            sizes = traced.extents({})
            if len(dims) != len(sizes) or any(
                self.base.get(dim, size) != size for dim, size in zip(dims, sizes, strict=True)
            ):
                raise DeclarationError(
                    f"{name} is declared as [{' '.join(dims)}], but {self.name} gives the shape {sizes}"
                )
            outputs[name] = Operand(name, dims, self.output_formats.get(name, traced.format))
        return outputs

    @cached_property
    def operands(self) -> dict[str, Operand]:
        return {**self.inputs, **self.outputs}

    @cached_property
    def dims(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(dim for operand in self.operands.values() for dim in operand.dims))

    @cached_property
    def derived_dims(self) -> tuple[str, ...]:
        return tuple(dim for dim in self.dims if dim not in self._input_dims)

    @property
    def integers(self) -> Mapping[str, Integers]:
        return self._structure.integers

    @property
    def exact_inputs(self) -> Set[str]:
        return self._structure.graph.exact_inputs

    def can_trace(self, shape: Shape) -> bool:
        return not isinstance(self._traced(tuple(shape[dim] for dim in self._input_dims)), str)

    def nearest_fit(self, shape: Shape) -> Shape:
        try:
            return {**shape, **self._derived_sizes(shape)}
        except DeclarationError:
            return {**dict.fromkeys(self.derived_dims, 1), **shape}

    def shape_error(self, shape: Shape) -> str | None:
        try:
            sizes = self._derived_sizes(shape)
        except DeclarationError as error:
            return str(error)
        return next(
            (f"{dim} is {size}, and not {shape[dim]}" for dim, size in sizes.items() if shape[dim] != size), None
        )

    # The structure.

    @cached_property
    def batch_dims(self) -> tuple[str, ...]:
        found = self._structure.batch_dims(self.outputs)
        return tuple(dim for dim in found if self.forward is None or dim in self.forward.batch_dims)

    @property
    def grouped_dims(self) -> dict[str, str]:
        return {}

    @cached_property
    def reduced_dims(self) -> dict[str, tuple[str, ...]]:
        return {name: tuple(mixings) for name, mixings in self._mixings.items()}

    def row_dims(self, name: str) -> tuple[str, ...]:
        return self._structure.row_dims(self._mixings[name])

    @property
    def summed_outputs(self) -> tuple[str, ...]:
        return self._structure.graph.summed_outputs

    @cached_property
    def variance_dims(self) -> tuple[str, ...]:
        """The one dimension along which each variance is taken, if all are of an input's own rows."""
        variances = [node for node in self._structure.graph.nodes if node.kind == "variance"]
        rows = {self.row_dims(name) for node in variances for name in inputs_beneath(node.args[0])}
        are_of_inputs = all(inputs_beneath(node.args[0]) for node in variances)
        return next(iter(rows)) if are_of_inputs and [len(each) for each in rows] == [1] else ()

    def inputs_of(self, output: str) -> set[str]:
        return self._structure.graph.inputs_of(output)

    @cached_property
    def decay_inputs(self) -> set[str]:
        runs = scans.recurrences(self._structure.graph) if self._structure.is_scan else []
        decays = [factor for run in runs for step in run for factor in step.decay]
        return {node.operand for node in walk(decays) if node.operand}

    def attentions(self, output: str) -> list[AttentionInputs]:
        steps = [
            (name, dim, mixing.node)
            for name in sorted(self.inputs_of(output))
            if self.inputs[name].format.is_float
            for dim, mixing in self._mixings[name].items()
        ]
        values = {name for name, _, node in steps if node.kind == "dot" and node.detail.skips_zeros}
        return [AttentionInputs(name, dim, values) for name, dim, node in steps if node.kind == "weights" and values]

    # Costs.

    def elements(self, shape: Shape) -> int:
        return sum(math.prod(operand.extents(shape)) for operand in self.operands.values())

    def multiply_adds(self, shape: Shape) -> int:
        return int(self._costs[1](shape)) if any(node.kind == "dot" for node in self._structure.graph.nodes) else 0

    def work(self, shape: Shape) -> float:
        return self._costs[0](shape)

    @property
    def steps(self) -> int:
        return self._structure.graph.steps

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((self._structure.graph.digest, self.integers)).encode()).hexdigest()

    def _differentiated(self) -> Self:
        """Return the op that takes a gradient for each floating-point result, and gives those of `gradients`."""
        forward = replace(self, gradients=())
        results = {name: each for name, each in forward.outputs.items() if each.format.is_float}
        incoming = {gradient_name(name): replace(each, name=gradient_name(name)) for name, each in results.items()}
        _require_unused(incoming, self.inputs)
        dims = {gradient_name(name): self.inputs[name].dims for name in self.gradients}
        return replace(
            self,
            function=with_gradients(self.function, self.gradients, list(results), keeps_results=self.keeps_results),
            inputs={**self.inputs, **incoming},
            named_dims={**{name: each.dims for name, each in forward.outputs.items()}, **dims},
            forward=forward,
        )

    @cached_property
    def _input_dims(self) -> tuple[str, ...]:
        """The dimensions of the function's own inputs."""
        inputs = (self.forward or self).inputs
        return tuple(dict.fromkeys(dim for operand in inputs.values() for dim in operand.dims))

    def _with_incoming(self, shape: Shape) -> Shape:
        """Add the sizes of the incoming gradients."""
        return shape if self.forward is None else {**shape, **self.forward._derived_sizes(shape)}

    @cached_property
    def _structure(self) -> structure.Structure:
        return structure.Structure(self._graph, self.inputs, self._with_incoming(self.base), self.free_dims)

    @cached_property
    def _mixings(self) -> dict[str, dict[str, Mixing]]:
        return self._structure.mixings(self.batch_dims)

    @cached_property
    def _costs(self) -> tuple[Callable[[Shape], float], Callable[[Shape], float]]:
        return self._structure.scaled(structure.work), self._structure.scaled(lambda graph: graph.multiply_adds({}))

    def _derived_sizes(self, shape: Shape) -> dict[str, int]:
        """Return the sizes of the outputs' own dimensions, on which the batch has no effect."""
        # A batch of one is traced by itself, since some functions refuse it.
        graph = self._graph({**shape, **{dim: max(self.base[dim], 2) for dim in self.batch_dims if shape[dim] != 1}})
        sizes = {} if self.forward is None else self.forward._derived_sizes(shape)
        for name, output in self.outputs.items():
            traced = graph.outputs[name].extents({})
            if len(traced) != len(output.dims) or 0 in traced:
                raise DeclarationError(f"{self.name} gives {name} the shape {traced}")
            sizes |= {dim: size for dim, size in zip(output.dims, traced, strict=True) if dim not in self.batch_dims}
        if wrong := [dim for dim in sizes if dim in self._input_dims and sizes[dim] != shape[dim]]:
            raise DeclarationError(f"{self.name} gives an output another size along {wrong[0]}")
        return {dim: sizes[dim] for dim in self.derived_dims}

    def _graph(self, shape: Shape, *, for_gpu: bool = False) -> Graph:
        for_gpu = for_gpu and windows.has_windows(self._structure.graph.nodes)
        graph = self._traced(tuple(shape[dim] for dim in self._input_dims), for_gpu=for_gpu)
        if isinstance(graph, str):
            raise DeclarationError(graph)
        return graph

    def _traced(self, sizes: tuple[int, ...], *, for_gpu: bool = False) -> Graph | str:
        """Return the graph at the sizes of the inputs' dimensions, or say why there is none."""
        try:
            whole = self._with_incoming(dict(zip(self._input_dims, sizes, strict=True)))
        except DeclarationError as error:
            return str(error)
        operands = tuple((name, each.extents(whole), each.format.name) for name, each in self.inputs.items())
        # No other option changes the graph, so a search for a declaration can reuse most traces.
        key = (self.function, operands, self.name, self.dtype.name, self.options.matmul, self.options.flush_subnormals)
        with windows.for_gpu() if for_gpu else contextlib.nullcontext():
            self.traces[key, for_gpu] = traced = self.traces.pop((key, for_gpu), None) or self._trace(whole)
        if len(self.traces) > _MOST_GRAPHS:
            del self.traces[next(iter(self.traces))]
        return traced if isinstance(traced, str) else self._as_declared(traced)

    @cached_property
    def _as_declared(self) -> Callable[[Graph], Graph]:
        """A cached function that gives a trace this op's options, and the types of its outputs."""

        @functools.lru_cache(_MOST_GRAPHS)
        def as_declared(graph: Graph) -> Graph:
            outputs = {
                name: replace(each, format=self.output_formats.get(name, each.format))
                for name, each in graph.outputs.items()
            }
            return replace(graph, outputs=outputs, accum=self.accum, options=self.options)

        return as_declared

    def _trace(self, shape: Shape) -> Graph | str:
        inputs = {name: SizedOperand.of(name, each.extents(shape), each.format) for name, each in self.inputs.items()}
        try:
            with np.errstate(all="ignore"):
                return trace(self.function, inputs, self.dtype, self.accum, self.options)
        except UntraceableError as error:
            return " ".join([f"the reference {self.name}", *getattr(error, "__notes__", ()), str(error)])
        except DeclarationError as error:
            return str(error)
        except Exception as error:
            cause = str(error).partition("\n")[0][:_MOST_MESSAGE]
            return f"the reference {self.name} raises {type(error).__name__}: {cause}"


def _require_unused(names: Iterable[str], inputs: Mapping[str, Operand]) -> None:
    if taken := [name for name in names if name in inputs]:
        raise DeclarationError(f"{taken[0]} would name both an input and a result or its gradient; rename either")


def _size_of(output: str, at: int, graph: Graph) -> int:
    return graph.outputs[output].extents({})[at]
