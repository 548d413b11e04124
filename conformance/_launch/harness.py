"""Run one kernel's launcher on one device, and check the memory around it."""

import contextlib
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from kernelgate._declare.arguments import EVERY_OPERAND
from kernelgate._declare.kernel import Kernel, NamedCall
from kernelgate._declare.options import Refused
from kernelgate._declare.packing import output_forms, packed_inputs
from kernelgate._launch.buffers import FLUSH, Buffers, Layout, Placed
from kernelgate._launch.edge_shapes import OVERSIZED, OVERSIZED_ADVICE, edge_advice
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launches import Conditions, LaunchResult, Started, StreamMode
from kernelgate._launch.outputs import Stored
from kernelgate._launch.schedules import Scheduling
from kernelgate._launch.thread_order import Reordering
from kernelgate.receipts._progress import Status
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import Block, Device, DeviceArray, Placement, Traced
from kernelgate.runners._compilers.cache import default_folder
from kernelgate.runners._errors import KernelFaultError, UnavailableError, is_out_of_memory
from kernelgate.runners._memory.gathered import GatheredInput, Input
from kernelgate.runners._ptx.schedules import Schedule
from kernelgate.runners._sources.sources import Source

_BYTE = np.dtype(np.uint8)
# The last of a poison's words, so that it is seldom taken for a buffer's.
_SHARED_SLOT = 13
_MOST_SCRATCH_ALIGNMENT = 8
# Frames of these modules are not shown as the place of a launcher's exception.
_CALLING_MODULES = ("kernelgate._", "kernelgate.runners", "contextlib", "torch.nn.modules.module")

#: Kernels, each by its file and its name there.
KernelNames = set[tuple[Path, str]]


class Harness(ABC):
    """Calls a launcher on guarded buffers. Each runner names a subclass, which decides what the launcher is given."""

    uses_fast_math = False
    #: The ways of calling the launcher that `Conditions.stream` may ask for.
    stream_modes: tuple[StreamMode, ...] = ()
    #: Why `trace` may rightly see no launch. None where it sees them all.
    why_no_launches: str | None = None
    #: Whether a launcher may return an output in place of naming it.
    takes_returned_outputs = False
    #: Whether the kernel's host code may allocate device memory of its own.
    may_allocate = True

    def __init__(self, kernel: Kernel, variant: Mapping[str, Any], device: Device, heartbeat: Heartbeat) -> None:
        self.kernel = kernel
        self.device = device
        self._variant = variant
        self._heartbeat = heartbeat
        self._launcher = NamedCall(kernel.launcher, kernel.op)
        self._buffers = Buffers(device)
        #: Whether poison reaches shared memory, or None while no launch has had any.
        self.poisons_shared: bool | None = None
        #: Each kernel that has been traced or launched, as `available_kernels` lists it.
        self.launched: KernelNames = set()
        #: Whether its code has left something in this process that could fail another kernel's check.
        self.has_tainted_process = False
        #: Whether it may try a launch that a right kernel need not survive. See `Heartbeat.trying`.
        self.allows_trials = False
        #: Whether `StaleProcessError` gets it a new process.
        self.is_in_worker = False
        #: The launches that are queued, and not yet waited for.
        self._queued: list[Started] = []
        self._last_packed: tuple[Mapping[str, Input], dict[str, Any]] | None = None

    def run(self, inputs: Mapping[str, Input], shape: Shape, conditions: Conditions) -> LaunchResult:
        """Call the launcher once, and check the guards. Raises `KernelFaultError`, or `Refused` from the launcher."""
        return self._start(inputs, shape, conditions, may_queue=False).result()

    def can_queue(self, shape: Shape, conditions: Conditions) -> bool:
        """Tell whether a launch can be left running while the next is made."""
        return False

    def queue(self, inputs: Mapping[str, Input], shape: Shape, conditions: Conditions) -> Started:
        """Call the launcher, and leave its work queued. If `pack` or scratch has made a buffer large, wait for it."""
        return self._start(inputs, shape, conditions, may_queue=True)

    def wait_for_queue(self) -> None:
        """Wait for each queued launch under its own name and time limit. Do so before anything else that may wait."""
        while self._queued:
            self._queued[0].wait()

    def _start(self, inputs: Mapping[str, Input], shape: Shape, conditions: Conditions, *, may_queue: bool) -> Started:
        common = self._common_arguments(shape)
        packed = self._pack(inputs, shape)
        # To allocate may wait for the device, and so for a queued launch that hangs.
        with self._launching(shape, conditions) if self._queued else contextlib.nullcontext():
            placed, layouts = self._place_operands(packed, shape, conditions)
        buffers = {each.name: each for each in placed.values()}
        scratch: list[Placed] = []

        def new_scratch(nbytes: int) -> Any:
            new = self._place_scratch(len(scratch), nbytes, conditions)
            scratch.append(new)
            buffers[new.name] = new
            self._buffers.send([new])
            if self.may_allocate:
                # Such code may also use any stream, while an image's launches wait for ours.
                self.device.synchronize()
            return self._operand(new.buffer.block, new.layout)

        operands = {name: self._operand(placed[name].buffer.block, layout) for name, layout in layouts.items()}
        schedule = conditions.order if isinstance(conditions.order, Schedule) else None
        # Unmapped pages show a stray load by themselves, and their control must not pass by other means.
        checked = {} if self.device.info.has_unmapped_pages else placed
        scheduled = self.scheduling.calling(schedule, checked) if self.scheduling else contextlib.nullcontext()
        with scheduled, self._launching(shape, conditions):
            self._buffers.send(buffers.values())
            returned = self._call({**packed, **common, **operands, "scratch": new_scratch}, shape, conditions)
            wait = self._buffers.fetch(buffers.values())
            finish = partial(self._result, placed, layouts, buffers, scratch, returned)
            if not may_queue or any(each.buffer.mirror is None for each in buffers.values()):
                wait()
                if not may_queue:
                    return Started(finish)
                # Diagnosing an earlier launch of the queue would use these buffers again, so copy the outputs now.
                kept = finish().kept()
                return Started(lambda: kept)

        def wait_in_turn() -> None:
            self._queued.remove(started)
            with self._launching(shape, conditions, is_next=True):
                wait()

        started = Started(finish, wait_in_turn)
        self._queued.append(started)
        return started

    def _result(
        self,
        placed: Mapping[str, Placed],
        layouts: Mapping[str, Layout],
        buffers: dict[str, Placed],
        scratch: list[Placed],
        returned: dict[str, Stored],
    ) -> LaunchResult:
        """Check the memory around a launch that has ended, and take its outputs."""
        outputs, inplace = [name for name in self.kernel.output_buffers if name in placed], self.kernel.inplace
        writable = {*outputs, *inplace.values(), *self.kernel.overwritten, *(each.name for each in scratch)}
        for name, each in buffers.items():
            each.check(writable=name in writable)
        stored = {name: placed[name].stored(layouts[name]) for name in outputs}
        for block in self.kernel.block_outputs:
            outputs = [name for name in outputs if name not in block.buffer_names]
            unpacked = block.unpacked({name: stored.pop(name).array for name in block.buffer_names})
            stored |= {name: Stored(values) for name, values in unpacked.items()}
        return LaunchResult(
            stored=stored | returned,
            poison_words={name: placed[name].buffer.poison_word for name in outputs if name not in inplace},
            buffers=buffers,
            scratch=scratch,
        )

    def set_up(self) -> Any:
        """Return what the declaration's `setup` returns. That runs once, here or before the first launch."""
        return self._setup

    def working(self, where: str) -> contextlib.AbstractContextManager[None]:
        """Mark a gate's own work, which may rightly take much longer than a launch."""
        return self._heartbeat.working(where)

    def stage(
        self, text: str = "", share: float | None = None
    ) -> contextlib.AbstractContextManager[Callable[[Status], None]]:
        """Name a part of a check for its line of progress. See `Heartbeat.stage`."""
        return self._heartbeat.stage(text, share)

    @property
    def has_used_shared(self) -> bool:
        """Whether some launch so far may have had shared memory."""
        return self.poisons_shared is not None

    @property
    def reordering(self) -> Reordering | None:
        """The builds for `Conditions.order`, or None where this device cannot reorder this kind of kernel."""
        return None

    @cached_property
    def scheduling(self) -> Scheduling | None:
        """The same for an order that is a `Schedule`."""
        scheduler = self.device.scheduler(default_folder())
        return Scheduling(scheduler, self._heartbeat) if scheduler else None

    @property
    def returned_outputs(self) -> list[str]:
        """The outputs that the launcher allocates and returns."""
        return [
            name
            for name in self.kernel.output_buffers
            if not self._has_buffer(name) and name not in self.kernel.inplace
        ]

    @property
    def generalises(self) -> bool:
        """Whether `Conditions.is_generalised` may run other code."""
        return False

    def take_overwritten(self) -> list[str]:
        """Let go of the outputs held for `Conditions.holds_returned`, and name those that have changed since."""
        return []

    def list_kernels(self, launch: Callable[[], object]) -> None:  # noqa: B027
        """Note for `facts` what a launch runs, where the launcher does not say. `launch` is called at most once."""

    def release(self) -> None:
        """Give the buffers back, and keep what is compiled."""
        self._buffers, self._last_packed = Buffers(self.device), None

    @abstractmethod
    def trace(self, shape: Shape) -> list[Traced]:
        """List the launches that the launcher makes at a shape."""

    def used_functions(self) -> KernelNames:
        """List the kernels that were launched so far, and the host functions that were called."""
        return set(self.launched)

    def available_kernels(self) -> KernelNames:
        """List the kernels that the launcher could launch, where that is known."""
        return set()

    @abstractmethod
    def files(self) -> dict[str, str]:
        """Return the SHA-256 of each file as it was compiled or loaded, by path."""

    def loaded_sources(self) -> list[Source]:
        """Return the sources that were built, with what their compilers told of them."""
        return []

    def images(self) -> dict[str, str]:
        """Return the SHA-256 of each binary that a compiler gave, by name."""
        return {}

    def binaries(self) -> list[bytes]:
        """Return those binaries themselves, where they are kept."""
        return []

    def libraries(self) -> dict[str, str]:
        """Return the same for code that is loaded into the process, and that any kernel may have called."""
        return {}

    def facts(self) -> dict[str, Any]:
        """Return what else a receipt should say of how the kernel ran."""
        return {}

    @abstractmethod
    def _prepare(self) -> dict[str, Any]:
        """Get ready to launch, and return `device` and the runner's own arguments for the launcher."""

    def _operand(self, block: Block | None, layout: Layout) -> Any:
        """Make what the launcher gets for a buffer."""
        offset = layout.offset * layout.dtype.itemsize
        return DeviceArray(block, offset, shape=layout.shape, dtype=layout.dtype, strides=layout.strides)

    @abstractmethod
    def _call(self, arguments: Mapping[str, Any], shape: Shape, conditions: Conditions) -> dict[str, Stored]:
        """Run the launcher, and return the outputs that have no buffer of ours.

        Only work on the device's own queue may still be running afterwards.
        """

    @abstractmethod
    def _alignment(self) -> int:
        """Return the alignment that the kernel may assume of a dense operand, in bytes."""

    def _has_buffer(self, output: str) -> bool:
        return not self.takes_returned_outputs or self._launcher.wants(output)

    def _common_arguments(self, shape: Shape) -> dict[str, Any]:
        return {**self._settings, **shape, "setup": self._setup}

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return {**self.kernel.op.parameters, **self._variant, **self._prepare()}

    @cached_property
    def _setup(self) -> Any:
        if self.kernel.setup is None:
            return None
        settings = self._settings
        with self._heartbeat.working("in setup"), self._own_state(), user_code():
            return NamedCall(self.kernel.setup, self.kernel.op)(settings)

    def _forget_setup(self) -> None:
        """Have `_prepare` and `setup` run again, as they must for a library that has been built again."""
        for name in ("_settings", "_setup"):
            vars(self).pop(name, None)

    def _own_state(self) -> contextlib.AbstractContextManager[None]:
        """Keep what this kernel's code does to the process from reaching other kernels."""
        return contextlib.nullcontext()

    def _packing(self) -> contextlib.AbstractContextManager[None]:
        """Do the same for `pack`."""
        return contextlib.nullcontext()

    def _launching(
        self, shape: Shape, conditions: Conditions, *, is_next: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Tell the heartbeat where we are. Beside an unmapped page, a death is an access out of bounds.

        `is_next` says that no queued launch is in front of this one.
        """
        where, reason = f"at {self.kernel.describe(shape)}", "crash"
        if declared := [layout for layout in conditions.layouts if layout != FLUSH]:
            where += f", with {' and '.join(declared)} operands"
        if isinstance(conditions.order, Schedule) and conditions.order.late:
            where += f", with late {conditions.order.late.name.lower()}"
        elif isinstance(conditions.order, Schedule) and conditions.order.is_unoptimised:
            where += ", in an unoptimised build"
        if conditions.is_oversized:
            where += f", {OVERSIZED}"
        if conditions.placement is not Placement.GUARDED:
            where, reason = f"{where}, with each buffer {conditions.placement.value}", "out-of-bounds"
        if self._queued and not is_next:
            where += ", or in a launch that is queued before it"
        advice = OVERSIZED_ADVICE if conditions.is_oversized else edge_advice(self.kernel, shape)
        return self._heartbeat.launching(where, reason, advice, is_timed=not conditions.is_oversized)

    def _poison_shared(self, conditions: Conditions, nbytes: int) -> None:
        """Poison shared memory, right before a launch that may use so much of it."""
        self.poisons_shared = self.device.poison_shared is not None
        if self.device.poison_shared is not None:
            self.device.poison_shared((conditions.shared or conditions.poison).word_for(_SHARED_SLOT), nbytes)

    def _pack(self, inputs: Mapping[str, Input], shape: Shape) -> dict[str, Any]:
        """Apply `pack`, once for a case that is launched many times, since it can cost more than all the rest."""
        if self._last_packed is not None and self._last_packed[0] is inputs:
            return self._last_packed[1]
        self._last_packed = None  # Frees the last case's arrays first.
        with self._packing(), user_code():
            packed = packed_inputs(self.kernel, inputs, shape, self._variant)
        # Anything else reaches the launcher itself, which may change it.
        is_reusable = all(isinstance(value, np.ndarray | GatheredInput | int | float) for value in packed.values())
        if self.kernel.packs and is_reusable:
            self._last_packed = (inputs, packed)
        return packed

    def _zeros(self, shape: Shape) -> dict[str, Array]:
        """Make inputs for a trace: zeros, or the nearest value that an operand's domain has."""
        kernel, inputs = self.kernel, {}
        for name, each in kernel.op.inputs.items():
            low, high = kernel.domain.get(name, (0, 0)) if each.format.is_float else kernel.integer_bounds(name, shape)
            inputs[name] = np.zeros(each.extents(shape), each.format.dtype)
            if nearest := min(max(0, low), high):
                inputs[name][...] = nearest
        return inputs

    def _wanted_arrays(self, packed: Mapping[str, Any]) -> dict[str, Input]:
        return {
            name: value
            for name, value in packed.items()
            if isinstance(value, np.ndarray | GatheredInput)
            and (self._launcher.wants(name) or name in self.kernel.inplace.values())
        }

    def _place_operands(
        self, packed: Mapping[str, Any], shape: Shape, conditions: Conditions
    ) -> tuple[dict[str, Placed], dict[str, Layout]]:
        arrays = self._wanted_arrays(packed)
        placed = {name: self._place(name, each.shape, each.dtype, each, conditions) for name, each in arrays.items()}
        layouts = {name: each.layout for name, each in placed.items()}
        for name, (extents, dtype) in output_forms(self.kernel, shape).items():
            if target := self.kernel.inplace.get(name):
                placed[name], layouts[name] = placed[target], _overlay(name, extents, dtype, placed[target])
            elif self._has_buffer(name):
                placed[name] = self._place(name, extents, dtype, None, conditions)
                layouts[name] = placed[name].layout
        return placed, layouts

    def _place(
        self, name: str, extents: tuple[int, ...], dtype: np.dtype[Any], data: Input | None, conditions: Conditions
    ) -> Placed:
        taken = (FLUSH, *self.kernel.takes.get(name, self.kernel.takes.get(EVERY_OPERAND, ())))
        kinds = tuple(kind for kind in conditions.layouts if kind in taken)
        layout = Layout.of(extents, dtype, kinds, self._buffers.slot(name))
        poison = conditions.exceptions.get(name, conditions.poison)
        return self._buffers.place(name, layout, data, poison, conditions.placement, self._alignment())

    def _place_scratch(self, index: int, nbytes: object, conditions: Conditions) -> Placed:
        if not isinstance(nbytes, int | np.integer) or nbytes < 0:
            raise ValueError(f"scratch takes a number of bytes, not {nbytes!r}")
        name, size = f"scratch #{index + 1}", int(nbytes)
        start = conditions.stale_scratch[index] if index < len(conditions.stale_scratch) else None
        # Scratch has no type, so it is as aligned as its size lets its contents be.
        lowest_set_bit = size & -size
        alignment = max(self._alignment(), min(lowest_set_bit, _MOST_SCRATCH_ALIGNMENT))
        poison = conditions.exceptions.get(name, conditions.poison)
        return self._buffers.place(name, Layout.of((size,), _BYTE), start, poison, conditions.placement, alignment)


def _overlay(name: str, extents: tuple[int, ...], dtype: np.dtype[Any], under: Placed) -> Layout:
    """Lay out an output that is written over an input."""
    layout = under.layout
    if (layout.shape, layout.dtype.itemsize) == (extents, dtype.itemsize):
        return Layout(extents, dtype, layout.strides, layout.offset)
    dense = Layout.of(extents, dtype)
    if dense.nbytes != layout.nbytes or layout.has_gaps:
        sizes = f"{name} has {dense.nbytes} bytes, and {under.name} under it {layout.nbytes}"
        raise KernelFaultError("bad-launch", sizes)
    return dense


def by_output(returned: object, wanted: Sequence[str]) -> dict[str, Any]:
    """Return what a launcher gave back for each output that it does not name. Raises `KernelFaultError`."""
    # A subclass of dict could compute an entry when it is read.
    named = dict(dict.items(returned)) if isinstance(returned, dict) else dict.fromkeys(wanted[:1], returned)
    if missing := [name for name in wanted if named.get(name) is None]:
        how = "return it" if len(wanted) == 1 else f"return a dict of {', '.join(wanted)}"
        raise KernelFaultError("bad-output", f"the launcher must name {missing[0]} and fill it, or {how}")
    return {name: named[name] for name in wanted}


@contextlib.contextmanager
def user_code() -> Iterator[None]:
    """Turn an exception in a launcher, `pack` or `setup` into a fault that says where it arose."""
    try:
        yield
    except (KernelFaultError, UnavailableError, Refused, MemoryError, KeyboardInterrupt):
        raise
    except BaseException as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error).partition("\n")[0]) from error
        frames = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith(_CALLING_MODULES)
        ]
        outermost = traceback.StackSummary.extract(iter(frames[:1]))
        where = "".join(f"\nat {Path(frame.filename).name}:{frame.lineno}: {frame.line}" for frame in outermost)
        first, _, rest = f"{type(error).__name__}: {error}".strip().partition("\n")
        raise KernelFaultError("launcher-error", f"{first}{where}\n{rest}".strip()) from error
