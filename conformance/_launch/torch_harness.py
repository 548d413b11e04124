"""The harness for `framework="torch"`, whose launcher gets tensors and may return its outputs."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from kernelgate._declare.kernel import Kernel
from kernelgate._launch.buffers import Layout, row_count
from kernelgate._launch.harness import Harness, by_output, user_code
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launches import Conditions
from kernelgate._launch.native_watch import NativeWatch
from kernelgate._launch.outputs import Stored, StoredRows
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import Block, Traced
from kernelgate.runners._api.limits import require_fit
from kernelgate.runners._drivers.torch import loaded_code, profiler, streams, tensors
from kernelgate.runners._drivers.torch.compiled import Compilations
from kernelgate.runners._drivers.torch.device import TorchDevice
from kernelgate.runners._drivers.torch.switches import Switches
from kernelgate.runners._errors import StaleProcessError
from kernelgate.runners._memory.gathered import GatheredInput, Input

# What PyTorch's own allocators promise on the CPU.
_ALIGNMENT = 64
# The scope of `torch.compile` for all shapes that are not served.
_EDGE_SHAPES = "edge"


class TorchHarness(Harness):
    """Gives a launcher tensors over guarded storage, and watches what Triton launches."""

    device: TorchDevice
    why_no_launches = "it launches no Triton kernel, and PyTorch does not show other launches"
    takes_returned_outputs = True
    #: The switches that kernels have changed in this process's earlier checks.
    _changed_here: ClassVar[set[str]] = set()

    def __init__(self, kernel: Kernel, variant: Mapping[str, Any], device: TorchDevice, heartbeat: Heartbeat) -> None:
        super().__init__(kernel, variant, device, heartbeat)
        if device.info.backend == "cuda":
            self.stream_modes = ("stream", "graph")
        self._switches = Switches()
        self._compilations = Compilations(self._on_compile)
        self._is_new_check = True
        self._untimed = contextlib.ExitStack()
        self._is_timed = False
        self._operands: weakref.WeakKeyDictionary[Block, dict[Layout, tensors.Operand]] = weakref.WeakKeyDictionary()
        self._held: dict[str, tensors.Held] = {}
        self._is_profiling = False
        self._kernels_run: list[str] | None = None
        self._binaries: dict[str, bytes] = {}
        self._recording: list[Traced] | None = None
        self._has_launched = False

    @cached_property
    def _native(self) -> NativeWatch:
        return NativeWatch(self.device, self.scheduling, is_in_worker=self.is_in_worker)

    def trace(self, shape: Shape) -> list[Traced]:
        """Run the launcher on zeros, and list its Triton launches. No others can be seen."""
        launches: list[Traced] = []
        self._recording = launches
        try:
            if self.device.info.backend != "cpu":
                self.run({name: _repeated(each) for name, each in self._zeros(shape).items()}, shape, Conditions())
        finally:
            self._recording = None
        return launches

    @property
    def generalises(self) -> bool:
        return self._compilations.is_used

    def take_overwritten(self) -> list[str]:
        held, self._held = self._held, {}
        return [name for name, each in held.items() if each.has_changed()]

    def list_kernels(self, launch: Callable[[], object]) -> None:
        if self._kernels_run is None:
            self._kernels_run = []
            # The profiler would keep CUPTI, which takes only one subscriber, from the schedules.
            if self.scheduling is not None:
                self._kernels_run = profiler.listed(self._native.names_launched_by(launch))
                return
            self._is_profiling = True
            try:
                launch()
            finally:
                self._is_profiling = False

    def release(self) -> None:
        super().release()
        self._held, self._is_new_check = {}, True
        if self._has_launched:
            self._native.release()
        self._compilations.release()
        self._switches.release()
        self._changed_here.update(self._switches.changed())
        self.has_tainted_process |= self._switches.cannot_be_undone

    def files(self) -> dict[str, str]:
        return {str(path): sha256_of(path.read_bytes()) for path in self.kernel.covers if path.is_file()}

    def images(self) -> dict[str, str]:
        return {name: sha256_of(binary) for name, binary in self._binaries.items()}

    def binaries(self) -> list[bytes]:
        return list(self._binaries.values())

    def facts(self) -> dict[str, Any]:
        return {"switches": self._switches.describe(), "pinned": bool(self.kernel.covers or self._binaries)} | (
            {"kernels": self._kernels_run} if self._kernels_run else {}
        )

    def libraries(self) -> dict[str, str]:
        return loaded_code.loaded_extensions()

    def _prepare(self) -> dict[str, Any]:
        if self.device.info.backend != "cpu":
            loaded_code.load_triton()
        return {"device": self.device.handle}

    def _operand(self, block: Block | None, layout: Layout) -> Any:
        """Return the same tensor for as long as a buffer stays, as an engine does with its static buffers."""
        assert block is not None
        operands = self._operands.setdefault(block, {})
        if layout not in operands or not operands[layout].is_as_made():
            tensor = self.device.tensor(block, layout.dtype, layout.shape, layout.strides, layout.offset)
            operands[layout] = tensors.Operand(tensor)
        return operands[layout].tensor

    def _alignment(self) -> int:
        return _ALIGNMENT

    @contextlib.contextmanager
    def _own_state(self, scope: Hashable = None, shape: Hashable = None) -> Iterator[None]:
        with self._compilations.running(scope, shape), self._switches.applied():
            yield

    def _packing(self) -> contextlib.AbstractContextManager[None]:
        return self._own_state(_EDGE_SHAPES, object()) if self.kernel.pack else contextlib.nullcontext()

    def _call(self, arguments: Mapping[str, Any], shape: Shape, conditions: Conditions) -> dict[str, Stored]:
        outputs, wanted = self.kernel.op.outputs, self.returned_outputs
        sizes = [outputs[name].nbytes(shape) for name in wanted]
        self.device.poison_free_memory(sizes, conditions.poison.word)
        where = tuple(sorted(shape.items()))
        scope = where if shape in self.kernel.served and not conditions.is_generalised else _EDGE_SHAPES
        try:
            watching = loaded_code.watching_triton(self._on_triton_launch, self._native.see_in_triton)
            with (
                self._time_limit(),
                self._own_state(scope, where),
                watching,
                contextlib.nullcontext() if conditions.stream else self._native.watching(where),
                user_code(),
            ):
                returned = self.device.call(lambda: self._launch(arguments, conditions))
        finally:
            self._require_clean_process()
        named = by_output(returned, wanted)
        stored = {name: self._returned(name, named[name], shape) for name in wanted}
        if conditions.holds_returned:
            # We write to our own buffers ourselves. PyTorch too returns an input where an op has nothing to do.
            given = [operand for operands in self._operands.values() for operand in operands.values()]
            own = [name for name in wanted if not any(operand.shares_storage(named[name]) for operand in given)]
            self._held = {name: tensors.Held(named[name]) for name in own}
        return stored

    @contextlib.contextmanager
    def _time_limit(self) -> Iterator[None]:
        """Lift a launch's time limit in the first, which may build an extension, and in any that compiles."""
        with self._untimed:
            if not self._has_launched:
                self._untimed.enter_context(self._heartbeat.working("in its first launch"))
            self._is_timed, self._has_launched = self._has_launched, True
            try:
                yield
            finally:
                self._is_timed = False

    def _on_compile(self) -> None:
        if self._is_timed:
            # For the rest of the launch, since a graph's first run may tune it or compile its backward.
            self._is_timed = False
            self._untimed.enter_context(self._heartbeat.working("in torch.compile"))
        self._heartbeat.beat()

    def _require_clean_process(self) -> None:
        """Ask for a new process if an earlier kernel changed a switch that this one has not.

        Code that runs once, such as an import that both share, would have changed it for this one too.
        """
        is_new_check, self._is_new_check = self._is_new_check, False
        if is_new_check and self.is_in_worker and (missing := self._changed_here - self._switches.changed()):
            raise StaleProcessError(f"an earlier kernel changed {min(missing)} in this process")

    def _returned(self, name: str, tensor: object, shape: Shape) -> Stored:
        output = self.kernel.op.outputs[name]
        extents, dtype = output.extents(shape), output.format.dtype
        count = row_count(extents, dtype.itemsize)
        stored = StoredRows(self.device.returned(name, tensor, dtype, extents, count or 1), extents, dtype)
        return stored if count else Stored(stored.array)

    def _launch(self, arguments: Mapping[str, Any], conditions: Conditions) -> Any:
        if self.device.info.backend != "cpu":
            with self._native.unwatched():
                self._poison_shared(conditions, self.device.limits.shared_bytes)
        if self._is_profiling:
            returned: list[Any] = []
            self._kernels_run = profiler.kernels_run_by(
                lambda: returned.append(self._call_launcher(arguments)), self.device.handle
            )
            return returned[0]
        if conditions.stream is None:
            return self._call_launcher({**arguments, "scratch": self._native.unwatched()(arguments["scratch"])})
        run = streams.on_side_stream if conditions.stream == "stream" else streams.through_graph
        return run(self._call_launcher, arguments)

    def _call_launcher(self, arguments: Mapping[str, Any]) -> Any:
        return tensors.awaited(self._launcher(arguments))

    def _on_triton_launch(self, traced: Traced, binary: bytes) -> None:
        if (name := f"triton {traced.name} {sha256_of(binary)[:8]}") not in self._binaries:
            self._binaries[name] = binary
            self._heartbeat.beat()
        if self._recording is not None:
            self._recording.append(traced)
        require_fit(traced, self.device.limits)


def _repeated(constant: Array) -> Input:
    """Describe an array that has one value throughout, so that only that value goes to the device."""
    # An index takes more room than an element, so that saves nothing on a vector.
    if constant.ndim < 2 or not constant.size:
        return constant
    first, *others = (np.zeros(size, np.intp) for size in constant.shape)
    return GatheredInput(constant[(slice(1),) * constant.ndim].copy(), first, dict(enumerate(others, 1)))
