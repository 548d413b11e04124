"""A declared kernel, as the gates read it."""

import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.options import Dim, Known
from kernelgate.references._blocks.operands import BlockOperand
from kernelgate.references._formats import Array
from kernelgate.references._protocol import DeclaredReference, Shape
from kernelgate.runners._api.runner import Runner
from kernelgate.runners._sources.options import ProjectFlags
from kernelgate.runners._sources.sources import Source

Domain = tuple[float, float]


@dataclass(frozen=True)
class Build:
    """How a kernel gets onto one backend."""

    runner: Runner
    paths: tuple[Path, ...] = ()
    options: tuple[str, ...] = ()
    edits: tuple[tuple[str, str], ...] = ()
    #: Each file's flags in the project's compile_commands.json, if it has any. `options` come after those.
    project: Mapping[Path, ProjectFlags] = field(default_factory=dict)
    #: The functions that launchers are known to name. The kernels of one file that are built alike share this set.
    wanted: set[str] = field(default_factory=set, compare=False)
    #: A mutant's texts, in place of those of some files or headers.
    replaced: tuple[tuple[Path, str], ...] = ()
    #: For a library that we ship, a function that returns its build for this host, or raises `UnavailableError`.
    for_this_host: Callable[[], Path] | None = None

    def options_of(self, path: Path) -> tuple[str, ...]:
        """Return all the options that one of its files is compiled with."""
        return (*self.project[path].options, *self.options) if path in self.project else self.options

    @property
    def all_options(self) -> tuple[str, ...]:
        """The options of all its files. Those of the first, which is the kernel's own, come last and so win."""
        own = self.options_of(self.paths[0]) if self.paths else self.options
        others = (option for flags in self.project.values() for option in flags.options if option not in own)
        return (*dict.fromkeys(others), *own)


@dataclass(eq=False, repr=False, kw_only=True)
class Kernel:
    """What `kg.kernel` returns, for `replaces=` and for pytest marks. Its attributes are not public."""

    name: str
    op: DeclaredReference
    launcher: Callable[..., Any]
    file: Path
    line: int
    builds: Mapping[str, Build]
    framework: str | None
    covers: Sequence[Path]
    #: None stands for all that the project serves.
    chips: tuple[str, ...] | None
    served: Sequence[Shape]
    dims: Mapping[str, Dim]
    inplace: Mapping[str, str]
    variants: Mapping[str, Sequence[Any]]
    setup: Callable[..., Any] | None
    known: Sequence[Known]
    controls: Sequence[InjectedFault]
    pipelines: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    pack: Callable[..., Any] | None = None
    domain: Mapping[str, Domain] = field(default_factory=dict)
    takes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    batch_invariant: bool = False
    replaces: "Kernel | None" = None
    overwritten: tuple[str, ...] = ()
    #: The op's operands that are in a block format.
    blocks: Mapping[str, BlockOperand] = field(default_factory=dict)
    #: The compiler flag from which a part of `domain` was inferred.
    finite_by: str | None = None
    #: Says which options the device's chip has added to `op`.
    chip_note: str = ""
    #: The user's own inputs at the first served shape, which gate 3 tries too.
    example: Mapping[str, Array] | None = None

    def __post_init__(self) -> None:
        # pytest applies a mark only to something that has a name and can be called.
        self.__name__ = self.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.launcher(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<kernel {self.name}>"

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.op.outputs)

    @property
    def backends(self) -> list[str]:
        return list(self.builds)

    @property
    def block_outputs(self) -> list[BlockOperand]:
        return [block for block in self.blocks.values() if block.is_output]

    @cached_property
    def output_buffers(self) -> list[str]:
        """The names under which the launcher gets its outputs."""
        unpacked = {name for block in self.block_outputs for name in block.outputs}
        plain = [name for name in self.op.outputs if name not in unpacked]
        return [*plain, *(name for block in self.block_outputs for name in block.buffer_names)]

    @property
    def packs(self) -> bool:
        """Whether the op's inputs are converted before the launcher gets them."""
        return bool(self.pack or self.blocks)

    @property
    def baseline(self) -> Self:
        """What its controls are compared with: the kernel itself."""
        return self

    @property
    def has_source(self) -> bool:
        """Whether we compile or load it from `source=`, and so know all its code."""
        return all(build.runner.keyword == "source" for build in self.builds.values())

    @property
    def calls_host_code(self) -> bool:
        """Whether its launcher gets `lib`, of a library or of its sources."""
        return "lib" in self.runner_arguments

    @property
    def library(self) -> Path | None:
        """The file in `library=`."""
        return next((build.paths[0] for build in self.builds.values() if build.runner.keyword == "library"), None)

    @property
    def runner_arguments(self) -> list[str]:
        """What all its runners give a launcher and a `setup`, such as `image`."""
        first, *others = (build.runner.arguments for build in self.builds.values())
        return [name for name in first if all(name in other for other in others)]

    @property
    def names_for_setup(self) -> tuple[str, ...]:
        """The further arguments that `setup` may take in this kind of declaration."""
        return ()

    @property
    def names_for_launcher(self) -> tuple[str, ...]:
        """The further arguments that the launcher may take."""
        return ()

    def runner_name(self, backend: str) -> str:
        return self.builds[backend].runner.name

    def sources(self, backend: str) -> list[Source]:
        """Return the files in `source=` for a backend."""
        if not self.has_source:
            return []
        build, base = self.builds[backend], self.file.parent
        return [
            Source(
                path,
                build.options_of(path),
                base,
                build.edits,
                text_suffixes=build.runner.text_suffixes,
                project=build.project.get(path),
                wanted=tuple(sorted(build.wanted)),
                replaced=build.replaced,
            )
            for path in build.paths
        ]

    @cached_property
    def varied(self) -> dict[str, Dim]:
        """The dimensions that take more than their served sizes."""
        names = [dim for dim in self.op.dims if dim in self.dims or dim in self.op.batch_dims]
        return {dim: self.dims.get(dim, Dim()) for dim in names}

    @cached_property
    def largest(self) -> dict[str, int]:
        return {dim: max(shape[dim] for shape in self.served) for dim in self.op.dims}

    @cached_property
    def variant_values(self) -> dict[str, dict[str, Any]]:
        """Each combination of `variants`, by its part of a test's name."""
        labels = itertools.product(*(_labels(name, values) for name, values in self.variants.items()))
        combinations = (
            dict(zip(self.variants, each, strict=True)) for each in itertools.product(*self.variants.values())
        )
        return dict(zip(map("-".join, labels), combinations, strict=True))

    def admits(self, shape: Shape) -> bool:
        """Tell whether the declaration promises this shape."""
        fixed = [dim for dim in self.op.dims if dim not in self.varied and dim not in self.op.derived_dims]
        return shape in self.served or (
            any(all(shape[dim] == served[dim] for dim in fixed) for served in self.served)
            and all(
                rule.min <= shape[dim] <= self.largest[dim] and shape[dim] % rule.step == 0
                for dim, rule in self.varied.items()
            )
            and self.op.shape_error(shape) is None
        )

    def promises(self, shape: Shape, values: Mapping[str, Array]) -> bool:
        """Tell whether these inputs fit the shape, their types and their domains."""
        for name, operand in self.op.inputs.items():
            format, array = operand.format, values[name]
            if array.shape != operand.extents(shape) or not np.array_equal(format.round(array), array, equal_nan=True):
                return False
        return self.is_within_domains(shape, values)

    def is_within_domains(self, shape: Shape, values: Mapping[str, Array]) -> bool:
        """Tell whether inputs that have the right shapes and types also lie in their domains."""
        for name, operand in self.op.inputs.items():
            format, array = operand.format, values[name]
            if format.lowest >= 0 and (array < format.lowest).any():
                return False
            domain = self.domain.get(name) if format.is_float else self.integer_bounds(name, shape)
            rule = self.op.integers.get(name)
            used = array[array != rule.padding] if rule else array
            if domain is not None and not ((used >= domain[0]) & (used <= domain[1])).all():
                return False
            if rule and rule.distinct and np.unique(used).size < used.size:
                return False
        return True

    def integer_bounds(self, name: str, shape: Shape) -> tuple[int, int]:
        """Return the range that the operand's type, the formula and the domain all allow."""
        format, rule = self.op.inputs[name].format, self.op.integers.get(name)
        ranges = [(format.lowest, format.largest), self.domain.get(name), rule.bounds(shape) if rule else None]
        lows, highs = zip(*filter(None, ranges), strict=True)
        return int(min(max(lows), min(highs))), int(min(highs))

    def known_at(self, gate: str, backend: str) -> list[Known]:
        """List the known findings of one gate on one backend."""
        return [entry for entry in self.known if entry.gate == gate and entry.backend in (None, backend)]

    def known_reasons(self, gate: str, backend: str) -> frozenset[str]:
        return frozenset(entry.reason for entry in self.known_at(gate, backend))

    def fault_named(self, name: str) -> InjectedFault:
        return next(fault for fault in self.controls if fault.name == name)

    def describe(self, shape: Shape) -> str:
        """Write a shape as messages do, such as "rows=4 n=64"."""
        return " ".join(f"{dim}={shape[dim]}" for dim in self.op.free_dims) or "the one shape"

    def describe_fixed(self) -> str:
        """Name the dimensions that have one size in every case. It is empty if there are none."""
        sizes = {dim: {shape[dim] for shape in self.served} for dim in self.op.free_dims if dim not in self.varied}
        return " ".join(f"{dim}={min(each)}" for dim, each in sizes.items() if len(each) == 1)

    def planted(self, fault: InjectedFault) -> Self:
        """Return this kernel with a control's fault in it."""
        edits = (fault.edit,) if fault.edit else ()
        builds = {
            backend: replace(build, options=build.options + fault.options, edits=edits)
            for backend, build in self.builds.items()
        }
        launcher, setup = fault.launcher or self.launcher, fault.setup or self.setup
        return replace(self, builds=builds, launcher=launcher, setup=setup, controls=())


class NamedCall:
    """A user's function that names what it needs, as a test names fixtures.

    If an argument has a default, and the declaration leaves the op's parameter of that name unset, the function's own
    default wins. A built-in op can therefore gain a parameter without changing what a launcher gets.
    """

    def __init__(self, function: Callable[..., Any], op: DeclaredReference) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.function = function
        self.required = [each.name for each in named if each.default is each.empty]
        self._named = {each.name for each in named}
        self._keeps_default = (self._named - set(self.required)) & op.defaulted
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def wants(self, name: str) -> bool:
        """Tell whether the function is given this argument."""
        return self.names(name) and name not in self._keeps_default

    def names(self, name: str) -> bool:
        """Tell whether the function would be given this argument, if it were declared."""
        return self._takes_all or name in self._named

    def has_parameter(self, name: str) -> bool:
        """Tell whether the function spells out this name, as `**arguments` does not."""
        return name in self._named

    def __call__(self, available: Mapping[str, Any]) -> Any:
        return self.function(**{name: value for name, value in available.items() if self.wants(name)})


def _labels(name: str, values: Sequence[Any]) -> list[str]:
    """Name each value of a variant for a test's id: by its text if that is plain and unique, or else by its index."""
    texts = [str(value) if isinstance(value, int | float | str) else "" for value in values]
    if len(set(texts)) < len(texts) or not all(re.fullmatch(r"[\w.+]{1,40}", text) for text in texts):
        texts = [str(index) for index in range(len(values))]
    return [f"{name}_{text}" for text in texts]
