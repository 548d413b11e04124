"""The harness for kernels with a `source`, whose launcher gets an image and pointers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kernelgate._declare.kernel import Kernel
from kernelgate._declare.packing import output_forms, packed_inputs
from kernelgate._launch.buffers import Layout
from kernelgate._launch.edge_shapes import edge_advice
from kernelgate._launch.harness import Harness, KernelNames, user_code
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launcher_image import Launch, LauncherImage
from kernelgate._launch.launches import Conditions
from kernelgate._launch.outputs import Stored
from kernelgate._launch.thread_order import Order, Reordering, reordering_for
from kernelgate._launch.traced_tensor_maps import encoding_by
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.receipts._format.math_flags import fast_math_flags
from kernelgate.receipts._text import abridged
from kernelgate.references._protocol import Shape
from kernelgate.runners._api import tensor_maps
from kernelgate.runners._api.device import Function, Image, ImageDevice, Traced
from kernelgate.runners._api.limits import require_fit, with_room
from kernelgate.runners._api.rows import LEAST_BYTES
from kernelgate.runners._compilers.cache import default_folder
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._memory.guarded import HUGE
from kernelgate.runners._ptx.schedules import Late, Schedule
from kernelgate.runners._sources.sources import Source

_SHOWN_NAMES = 50


def source_digests(sources: Sequence[Source]) -> dict[str, str]:
    """Return the SHA-256 of sources and their headers, by path."""
    contents: dict[Path, bytes] = {}
    for source in sources:
        with contextlib.suppress(KernelFaultError):
            contents |= {source.path: source.data, **source.headers}
    return {str(path): sha256_of(data) for path, data in contents.items()}


class ImageHarness(Harness):
    """Compiles a kernel's sources, and checks and runs each launch that its launcher makes."""

    device: ImageDevice
    may_allocate = False

    def __init__(self, kernel: Kernel, variant: Mapping[str, Any], device: ImageDevice, heartbeat: Heartbeat) -> None:
        super().__init__(kernel, variant, device, heartbeat)
        self._sources = kernel.sources(device.info.backend)
        self.uses_fast_math = any(fast_math_flags(source.options) for source in self._sources)
        self._cache = default_folder()
        self._images: dict[Source, Image] = {}
        self._functions: dict[str, Function] = {}
        self._recording: list[Traced] | None = None
        self._watcher: Callable[[Source, Launch], None] | None = None
        self._has_prepared = False
        #: The conditions of the launcher's call in progress, or None outside one.
        self._conditions: Conditions | None = None
        #: The source and the listed name of each function, by what the launcher calls it.
        self._origins: dict[str, tuple[Source, str]] = {}
        #: Whether the launcher has ever made a dependent launch behind another.
        self._has_dependents = False
        #: Whether it has made any launch in this call.
        self._has_launched = False
        #: The sizes of the scratch that the latest call asked for, by its shape.
        self._scratch_sizes: dict[str, list[int]] = {}

    def trace(self, shape: Shape) -> list[Traced]:
        """List the launches that the launcher makes at a shape. Nothing is allocated, and none of them runs."""
        common, outputs = self._common_arguments(shape), output_forms(self.kernel, shape)
        launches: list[Traced] = []
        where, advice = f"at {self.kernel.describe(shape)}", edge_advice(self.kernel, shape)
        with self._heartbeat.launching(where, "crash", advice), self._recording_into(launches), user_code():
            packed = self._packed_zeros(shape)
            layouts = {name: Layout.of(each.shape, each.dtype) for name, each in self._wanted_arrays(packed).items()}
            layouts |= {name: Layout.of(*form) for name, form in outputs.items()}
            operands = {
                name: replace(self._operand(None, layout), offset=self._traced_offset(name))
                for name, layout in layouts.items()
            }
            offsets = (self._traced_offset(f"scratch #{number}") for number in itertools.count(1))

            def scratch(nbytes: int) -> Any:
                return replace(self._operand(None, Layout.of((nbytes,), np.dtype(np.uint8))), offset=next(offsets))

            with self._tracing_tensor_maps():
                self._launcher({**packed, **common, **operands, "scratch": scratch})
        return launches

    def can_queue(self, shape: Shape, conditions: Conditions) -> bool:
        # A schedule is set and read back around each call.
        if self.device.mirrors is None or conditions.order is not None or self.device.info.has_unmapped_pages:
            return False
        return all(each.nbytes(shape) < LEAST_BYTES for each in self.kernel.op.operands.values())

    @contextlib.contextmanager
    def watching(self, watcher: Callable[[Source, Launch], None]) -> Iterator[None]:
        """Show a function each launch that is made meanwhile, just before it starts."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = None

    def source_of(self, name: str) -> Source:
        """Return the source of a function that the launcher has named."""
        return self._origins[name][0]

    def functions(self) -> Mapping[str, Function]:
        """Return the functions that the launcher has named."""
        return self._functions

    @property
    def cannot_load(self) -> bool:
        """Whether a source has failed to compile or load."""
        return self._has_prepared and len(self._images) < len(self._sources)

    @cached_property
    def reordering(self) -> Reordering | None:
        self.set_up()
        return reordering_for(self._sources, self.device, self._heartbeat, self._cache)

    def available_kernels(self) -> KernelNames:
        return {(source.path, name) for source, image in self._images.items() for name in image.names()}

    def files(self) -> dict[str, str]:
        return source_digests(self._sources)

    def loaded_sources(self) -> list[Source]:
        return list(self._images)

    def images(self) -> dict[str, str]:
        return {
            f"{source.path.name} {name}".strip(): digest
            for source, image in self._images.items()
            for name, digest in image.digests.items()
        }

    def binaries(self) -> list[bytes]:
        return [binary for image in self._images.values() for binary in image.binaries]

    @contextlib.contextmanager
    def _recording_into(self, launches: list[Traced]) -> Iterator[None]:
        """Add to a list the launches that are made meanwhile, and run none."""
        self._recording = launches
        try:
            yield
        finally:
            self._recording = None

    def _tracing_tensor_maps(self) -> contextlib.AbstractContextManager[None]:
        if self.device.info.backend != "cuda":
            return contextlib.nullcontext()
        return encoding_by(self._check_tensor_map, self.kernel.launcher)

    def _check_tensor_map(self, tensor_map: tensor_maps.TensorMap) -> None:
        if not self.device.limits.has_tensor_maps:
            raise tensor_maps.unsupported(self.device.info.name)
        tensor_map.check()

    def _traced_offset(self, name: str) -> int:
        """Return a buffer's offset in a trace, where no memory is allocated and all buffers share one base address."""
        return 0

    def _packed_zeros(self, shape: Shape) -> dict[str, Any]:
        return packed_inputs(self.kernel, self._zeros(shape), shape, self._variant)

    def _prepare(self) -> dict[str, Any]:
        self._has_prepared = True
        for source in self._sources:
            with self._heartbeat.working(f"compiling {source.path.name}"):
                self._images[source] = self.device.load(source, self._cache)
        return {"image": LauncherImage(self._find, self._submit), "device": self.device.info}

    def _call(self, arguments: Mapping[str, Any], shape: Shape, conditions: Conditions) -> dict[str, Stored]:
        self._conditions, self._has_launched = conditions, False
        if self._has_dependents:
            arguments = {**arguments, "scratch": self._scratch_in_advance(arguments["scratch"], shape)}
        try:
            with user_code():
                self._launcher(arguments)
        except BaseException:
            # What it has launched by now may fault, and must not run on while its buffers are used again.
            self.device.synchronize()
            raise
        finally:
            self._conditions = None
        return {}

    def _scratch_in_advance(self, allocate: Callable[[int], Any], shape: Shape) -> Callable[[int], Any]:
        """Allocate now what the last call at this shape asked for, since that would come between two launches."""
        key = self.kernel.describe(shape)
        ready = [(nbytes, allocate(nbytes)) for nbytes in self._scratch_sizes.get(key, ())]
        asked = self._scratch_sizes[key] = []

        def scratch(nbytes: int) -> Any:
            pointer = ready.pop(0)[1] if ready and ready[0][0] == nbytes else allocate(nbytes)
            asked.append(nbytes)
            return pointer

        return scratch

    def _alignment(self) -> int:
        return max(image.alignment for image in self._images.values())

    def _find(self, name: str) -> Function:
        if name not in self._functions:
            self.wait_for_queue()
            with self._heartbeat.working(f"loading {name}"):
                found = [(source, each) for source, image in self._images.items() if (each := image.function(name))]
            if len(found) != 1:
                names = [name for image in self._images.values() for name in image.names()]
                listing = abridged(names, _SHOWN_NAMES)
                problem = "is in more than one source" if found else "is not in the image"
                raise KernelFaultError("bad-launch", f"the kernel {name!r} {problem}; there are: {listing or 'none'}")
            ((source, self._functions[name]),) = found
            self._origins[name] = (source, self._images[source].listed_name(self._functions[name]))
        return self._functions[name]

    def _submit(self, launch: Launch) -> None:
        function, geometry = launch.function, launch.geometry
        traced = Traced(function.name, geometry, function.resources)
        source, listed_name = self._origins[traced.name]
        self.launched.add((source.path, listed_name))
        if geometry.has_attributes and (backend := self.device.info.backend) != "cuda":
            message = f"{traced.name} is launched with cluster=, cooperative= or dependent=, which only cuda has"
            raise KernelFaultError("bad-launch", f"{message}; on {backend}, choose another launch by device.backend")
        for argument in launch.arguments:
            if isinstance(argument, tensor_maps.TensorMap):
                self._check_tensor_map(argument)
        if geometry.has_attributes or self._recording is not None:
            traced = with_room(function, geometry, self.device.limits)
        if self._recording is not None:
            self._recording.append(traced)
        else:
            self._run_launch(source, launch, traced)

    def _run_launch(self, source: Source, launch: Launch, traced: Traced) -> None:
        require_fit(traced, self.device.limits)
        conditions = self._conditions or Conditions()
        # A dependent launch need not overlap, and as a plain one it gets a poison and late warps of its own.
        may_overlap = self._conditions is not None and _looks_for_overlap(conditions)
        # In front of a call's first launch are our own kernels, which fill its inputs.
        as_asked = launch.geometry
        if as_asked.is_dependent and not (may_overlap and self._has_launched):
            launch = replace(launch, geometry=replace(as_asked, is_dependent=False))
            as_asked = as_asked if self._has_launched else launch.geometry
        self._has_launched = True
        function = launch.function
        if self._watcher is not None:
            self._watcher(source, launch)
        if isinstance(conditions.order, Order) and self.reordering:
            function = self.reordering.function(source, launch, conditions.order)
        elif self.scheduling and function.original and (second := self.scheduling.see(function.original, as_asked)):
            function = function.with_code(second.handle)
        if launch.geometry.is_dependent:
            self._has_dependents = True
        elif self._has_dependents and may_overlap:
            # Otherwise this launch would end before Python has queued the next. Its poison serves both.
            self.device.hold_launches()
            self._poison_shared(conditions, self.device.limits.shared_bytes)
        elif nbytes := launch.geometry.shared_bytes + traced.resources.shared_bytes:
            self._poison_shared(conditions, nbytes)
        function.launch(launch.geometry, launch.arguments)


def _looks_for_overlap(conditions: Conditions) -> bool:
    """Tell whether a call lets dependent launches overlap. Those that delay warps or test the poison do not."""
    if isinstance(conditions.order, Schedule):
        return conditions.order.late is Late.GROUPS
    return conditions.shared is None and conditions.poison is not HUGE
