"""The harness for `library=`, whose launcher calls the host functions of a built library."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelgate._declare.kernel import Kernel, NamedCall
from kernelgate._declare.options import Refused
from kernelgate._launch.buffers import FLUSH
from kernelgate._launch.harness import Harness, KernelNames, user_code
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launches import Conditions, LaunchResult
from kernelgate._launch.outputs import Stored
from kernelgate.receipts._format.math_flags import fast_math_flags
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import Placement, Pointer, Traced
from kernelgate.runners._api.host_code import HostActivity, HostLaunch, LibraryDevice
from kernelgate.runners._api.limits import limit_faults
from kernelgate.runners._api.scheduler import Original
from kernelgate.runners._errors import DeviceLostError, KernelFaultError, StaleProcessError
from kernelgate.runners._images.reading import ptx_modules
from kernelgate.runners._images.symbols import name_of
from kernelgate.runners._libraries import gpu_code
from kernelgate.runners._libraries.calls import Lib, lib_of
from kernelgate.runners._libraries.loading import Library, load
from kernelgate.runners._memory.gathered import Input
from kernelgate.runners._memory.guarded import NAN

# What allocators for vector code promise on a CPU, and what the other runners promise on a GPU.
_CPU_ALIGNMENT, _GPU_ALIGNMENT = 64, 128


class LibraryHarness(Harness):
    """Loads a library, gives its host code guarded buffers and a stream, and watches what that code launches."""

    device: LibraryDevice

    def __init__(self, kernel: Kernel, variant: Mapping[str, Any], device: LibraryDevice, heartbeat: Heartbeat) -> None:
        super().__init__(kernel, variant, device, heartbeat)
        build = kernel.builds[device.info.backend]
        self._path = build.for_this_host() if build.for_this_host else build.paths[0]
        self.uses_fast_math = bool(fast_math_flags(build.all_options))
        functions = filter(None, (kernel.launcher, kernel.setup))
        self._names_stream = any(NamedCall(function, kernel.op).wants("stream") for function in functions)
        if not device.has_launches:
            self.why_no_launches = "code on the CPU makes no launches"
        elif self._names_stream:
            self.stream_modes = ("stream",)
        self._library: Library | None = None
        #: The launches of the latest call, and those of `setup`.
        self._latest = HostActivity()
        self.setup_launches: list[HostLaunch] = []
        #: What each shape gave, since every target chip asks for it again.
        self._traces: dict[str, list[HostLaunch] | Refused | KernelFaultError] = {}
        self._lost: DeviceLostError | None = None
        self._is_tracing = False
        self.has_made_tensor_maps = False
        #: The symbol for each name in a trace.
        self._symbols: dict[str, str] = {}
        self._scratch_sizes: list[int] = []
        self._tried_flush: set[str] = set()
        self._embedded_ptx: list[str] | None = None

    @property
    def library(self) -> Library:
        """The library, which is loaded when first asked for."""
        if self._library is None:
            file = self._file()
            self.device.require_support(file)
            with (
                self._heartbeat.working(f"loading {self._path.name}"),
                self.device.watching(self._heartbeat.blame) as activity,
            ):
                self._library = self._load(file)
            self._library.has_asked_about_device |= activity.asked_about_device
        return self._library

    @property
    def has_asked_about_device(self) -> bool:
        return self._library is not None and self._library.has_asked_about_device

    def run(self, inputs: Mapping[str, Input], shape: Shape, conditions: Conditions) -> LaunchResult:
        if self.device.has_launches:
            return super().run(inputs, shape, conditions)
        if conditions.placement is Placement.AT_END and self.allows_trials:
            self._run_flush_with_pages(inputs, shape)
        # A copy, since a thread that the function did not wait for may still be writing.
        return super().run(inputs, shape, conditions).kept()

    def _run_flush_with_pages(self, inputs: Mapping[str, Input], shape: Shape) -> None:
        """Look for a read past an operand's end that stays within its alignment, as a vector loop's tail does.

        To end at an unmapped page, such an operand must start unaligned, which a right kernel need not survive.
        So first try that alone, between guard zones.
        """
        sizes = [each.nbytes(shape) for each in self.kernel.op.operands.values()]
        is_flush_anyway = not self.kernel.packs and all(size % _CPU_ALIGNMENT == 0 for size in sizes)
        if is_flush_anyway or (key := self.kernel.describe(shape)) in self._tried_flush:
            return
        self._tried_flush.add(key)
        self.set_up()
        try:
            with self._heartbeat.trying():
                super().run(inputs, shape, Conditions(layouts=(FLUSH,)))
        except (Refused, KernelFaultError):
            return
        with contextlib.suppress(Refused, KernelFaultError):
            super().run(inputs, shape, Conditions(layouts=(FLUSH,), placement=Placement.AT_END))

    def release(self) -> None:
        super().release()
        # So that a check's launches do not depend on the checks before it.
        self._tried_flush.clear()

    def trace(self, shape: Shape) -> list[Traced]:
        """Run the launcher on zeros, and list the launches that the host code makes."""
        return [self.named(launch) for launch in self.host_launches(shape)]

    def host_launches(self, shape: Shape) -> list[HostLaunch]:
        """Return the launches at a shape, or raise what stopped the launcher there."""
        if (key := self.kernel.describe(shape)) not in self._traces:
            try:
                self._traces[key] = self._lost or self._run_on_zeros(shape)
            except (Refused, KernelFaultError) as error:
                self._traces[key] = error
                self._lost = error if isinstance(error, DeviceLostError) else None
        found = self._traces[key]
        if isinstance(found, Exception):
            raise found
        return found

    def named(self, launch: HostLaunch) -> Traced:
        """Give a launch its kernel's C++ name. An overload after the first keeps its symbol."""
        symbol = launch.traced.name
        name = name_of(symbol)
        return replace(launch.traced, name=name if self._symbols.setdefault(name, symbol) == symbol else symbol)

    def available_kernels(self) -> KernelNames:
        names = gpu_code.kernel_names(self._file()) if self.device.has_launches else ()
        return {(self._path, name) for name in names}

    def files(self) -> dict[str, str]:
        return {str(path): digest for path, digest in self._library.digests.items()} if self._library else {}

    def _run_on_zeros(self, shape: Shape) -> list[HostLaunch]:
        if not self.device.has_launches:
            self._common_arguments(shape)
            return []
        self._is_tracing = True
        try:
            self.run(self._zeros(shape), shape, Conditions())
        finally:
            self._is_tracing = False
        if self._latest.replayed_graph and not self._latest.launches:
            raise StaleProcessError("the host code replays a graph, and its launches were not seen")
        return self._latest.launches

    def _file(self) -> Path:
        """Return the library's file."""
        return self._path

    def _load(self, file: Path) -> Library:
        return load(file)

    def _lib(self) -> Lib:
        return lib_of(self.library)

    def _prepare(self) -> dict[str, Any]:
        return {"lib": self._lib(), "stream": self.device.stream, "device": self.device.info}

    def _alignment(self) -> int:
        return _GPU_ALIGNMENT if self.device.has_launches else _CPU_ALIGNMENT

    @contextlib.contextmanager
    def _own_state(self) -> Iterator[None]:
        with self._running_host_code():
            yield
        self.setup_launches = self._latest.launches

    def _call(self, arguments: Mapping[str, Any], shape: Shape, conditions: Conditions) -> dict[str, Stored]:
        if conditions.stream is not None:
            self._call_on_late_stream(arguments, conditions)
            return {}
        self._scratch_sizes = []

        def scratch(nbytes: int) -> Pointer:
            with self.device.unwatched():
                pointer: Pointer = arguments["scratch"](nbytes)
                self._get_ready(conditions)
            self._scratch_sizes.append(nbytes)
            return pointer

        self._get_ready(conditions)
        with self._running_host_code(is_tracing=self._is_tracing), user_code():
            self._call_launcher({**arguments, "scratch": scratch}, conditions)
        return {}

    def _call_launcher(self, arguments: Mapping[str, Any], conditions: Conditions) -> None:
        self._launcher(arguments)

    def _get_ready(self, conditions: Conditions) -> None:
        """Wait until the buffers are filled, since `stream` would not, and then poison shared memory."""
        self.device.synchronize()
        if self.device.has_launches:
            # An idle GPU turns to another process and clears the poison. Prevent that where a gate looks for it.
            is_looked_for = conditions.shared is not None or conditions.poison is not NAN
            self.device.queue_next_poison(on_own_stream=self._names_stream, is_held=is_looked_for)
            self._poison_shared(conditions, self.device.limits.shared_bytes)

    def _call_on_late_stream(self, arguments: Mapping[str, Any], conditions: Conditions) -> None:
        """Call the launcher while its buffers hold zeros for all but the work on `stream`."""
        # Allocating waits for the device, which would end the pause. So allocate now what the last call asked for.
        ready: list[Pointer] = [arguments["scratch"](nbytes) for nbytes in self._scratch_sizes]
        pointers = [each for each in (*arguments.values(), *ready) if isinstance(each, Pointer)]
        blocks = list(dict.fromkeys(each.block for each in pointers if each.block))

        def scratch(nbytes: int) -> Any:
            if ready and ready[0].block and ready[0].block.nbytes == nbytes:
                return ready.pop(0)
            with self.device.unwatched():
                return arguments["scratch"](nbytes)

        self.device.synchronize()
        with self._running_host_code(), self.device.only_on_stream(blocks), user_code():
            self._call_launcher({**arguments, "scratch": scratch}, conditions)

    @contextlib.contextmanager
    def _running_host_code(self, *, is_tracing: bool = False) -> Iterator[None]:
        """Watch a launcher or a `setup`. A refused launch is the fault, whatever the host code then made of it."""
        library, failure = self.library, None
        swaps = self.scheduling.swaps if self.scheduling else {}
        try:
            with self.device.watching(self._heartbeat.blame, swaps) as self._latest, library.float_modes.applied():
                yield
        except (Refused, KernelFaultError) as error:
            failure = error
        library.has_asked_about_device |= self._latest.asked_about_device
        self.has_tainted_process |= self._latest.left_error
        self.has_made_tensor_maps |= self._latest.made_tensor_map
        self.launched |= {(self._path, name_of(launch.traced.name)) for launch in self._latest.launches}
        self._tell_scheduling()
        refused = [launch for launch in self._latest.launches if launch.refusal]
        # Gate 5 finds a broken limit in the trace by itself, and goes on to the other shapes and the chips.
        unexplained = [
            launch for launch in refused if not (is_tracing and limit_faults(launch.traced, self.device.limits))
        ]
        # Whatever followed, a kernel's fault included, may come of the map that was never filled.
        if refusal := self._latest.refused_tensor_map:
            is_lost = isinstance(failure, DeviceLostError)
            raise DeviceLostError(refusal.reason, str(refusal)) if is_lost else refusal
        if isinstance(failure, DeviceLostError) or (failure and not refused):
            raise failure
        if unexplained and unexplained[0].refusal:
            raise unexplained[0].refusal

    def _tell_scheduling(self) -> None:
        if self.scheduling and self._latest.has_unknown_graph:
            self.scheduling.miss_graph()
        for number, launch in enumerate((*self._latest.launches, *self._latest.replayed)):
            if self.scheduling and launch.handle and not launch.is_vendors:
                symbol, geometry = launch.traced.name, launch.traced.geometry
                original = Original(name_of(symbol), symbol, launch.handle, self._ptx, self._ptx_with_lines)
                # In front of a call's first launch are our own kernels.
                self.scheduling.see(original, replace(geometry, is_dependent=geometry.is_dependent and number > 0))

    def _ptx(self) -> Sequence[str]:
        """Return the PTX of the library's kernels."""
        if self._embedded_ptx is None:
            self._embedded_ptx = ptx_modules(self._file())
        return self._embedded_ptx

    def _ptx_with_lines(self) -> Sequence[str]:
        return self._ptx()
