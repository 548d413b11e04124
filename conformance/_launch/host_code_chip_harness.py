"""The harness that runs a source's host code for a target chip, against a stand-in for the CUDA runtime."""

import collections
import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kernelgate._declare.kernel import Kernel
from kernelgate._declare.options import Refused
from kernelgate._launch.chip_harness import ChipHarness, SharedByChips
from kernelgate._launch.harness import KernelNames
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.host_code_harness import HostBuild
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import Address, Geometry, Traced
from kernelgate.runners._chips.table import CudaChip
from kernelgate.runners._drivers.offline import ChipDevice, ChipFunction
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._host_code import hook
from kernelgate.runners._host_code.recording import Permissions, Recorder, Recording
from kernelgate.runners._images.records import Usage
from kernelgate.runners._images.symbols import name_of
from kernelgate.runners._libraries import gpu_code
from kernelgate.runners._libraries.loading import Library
from kernelgate.runners._sources.sources import Source

# Each operand gets an address of its own, since host code may ask whether two are one.
_OPERAND_SPACING = 1 << 36
_STREAM = Address(1 << 39)

#: How many copies of a library have been loaded, by chip and name. Each trace has its own, so that it sees what host
#: code does on its first call, and no attribute that another has set.
_COPIES: collections.Counter[object] = collections.Counter()


class HostCodeChipHarness(ChipHarness):
    """Takes each launch's sizes from the host code, and its kernel's resources from the build for the chip."""

    def __init__(
        self,
        kernel: Kernel,
        variant: Mapping[str, Any],
        device: ChipDevice,
        heartbeat: Heartbeat,
        shared: SharedByChips,
        *,
        grants_all: bool = False,
    ) -> None:
        super().__init__(kernel, variant, device, heartbeat, shared)
        assert isinstance(device.chip, CudaChip)
        self._chip = device.chip
        self._build = HostBuild(self._sources, device.chip.target, heartbeat)
        self._library: Library | None = None
        self._name = self._sources[0].path.name
        self._permissions = Permissions(grants_all=grants_all)
        #: The name in a trace of each symbol.
        self._names: dict[str, str] = {}
        self._slots: dict[str, int] = {}
        self._has_pytorchs_launches = False

    def compile(self, shape: Shape) -> None:
        self._has_prepared = True
        self._build.library((self._chip, 0))

    def trace(self, shape: Shape) -> list[Traced]:
        launches = self._build.with_all_names(functools.partial(super().trace, shape), self._start_again)
        if self._build.extension and self._build.extension.has_left_work_to_pytorch:
            self._has_pytorchs_launches = True
            self.why_no_launches = self.why_no_launches if launches else "PyTorch makes them all"
        if self._permissions.refused:
            self._require_fallback(shape, launches)
        return launches

    @property
    def cannot_load(self) -> bool:
        return self._has_prepared and self._library is None

    def notes(self) -> list[str]:
        notes = ["launches that PyTorch makes are left to it"] if self._has_pytorchs_launches else []
        if any(re.search(r"ultiProcessorCount\b", source.code) for source in self._sources):
            notes.append(f"the host code is told of {self._chip.cores} multiprocessors")
        return notes

    def compilers(self) -> str:
        units = self._build.built.units if self._build.built else ()
        return ", ".join(sorted({unit.built.compiler.version for unit in units}))

    def available_kernels(self) -> KernelNames:
        names = gpu_code.kernel_names(self._library.path) if self._library else ()
        return {(self._sources[0].path, name) for name in names}

    def files(self) -> dict[str, str]:
        return self._build.files(self._library)

    def loaded_sources(self) -> list[Source]:
        return self._sources if self._build.built else []

    def images(self) -> dict[str, str]:
        digests = self._build.built.digests if self._build.built else {}
        return {f"{name} for {self._chip.name}": digest for name, digest in digests.items()}

    def _require_fallback(self, shape: Shape, launches: list[Traced]) -> None:
        """Raise the chip's refusal of an attribute, if the host code then drops a launch and has no fall-back."""
        try:
            granted = self._granting.trace(shape)
        except (Refused, KernelFaultError):
            return
        made, wanted = self._counted(launches), self._granting._counted(granted)
        if made - wanted:
            return
        for symbol, _ in wanted - made:
            if refusal := self._permissions.refused.get(symbol):
                raise KernelFaultError(
                    refusal.reason, f"{refusal}, and it then drops that launch with nothing in its place"
                )

    def _counted(self, launches: list[Traced]) -> collections.Counter[tuple[str, Geometry]]:
        """Count the launches of each symbol and size."""
        return collections.Counter((self.usages(launch)[0].name, launch.geometry) for launch in launches)

    @functools.cached_property
    def _granting(self) -> "HostCodeChipHarness":
        """Another copy of the library, to which no request is refused."""
        return HostCodeChipHarness(
            self.kernel, self._variant, self.device, self._heartbeat, self._shared, grants_all=True
        )

    def _prepare(self) -> dict[str, Any]:
        self._has_prepared = True
        self._build.built, self._permissions = None, Permissions(grants_all=self._permissions.grants_all)
        built = self._build.library((self._chip, _COPIES[self._chip, self._name]))
        _COPIES[self._chip, self._name] += 1
        # Read now, since a module that Python loads during a call would be taken for a plug-in of the library's.
        self._image = self.device.load(Source(built.path, (), built.path.parent), self._cache)
        with (
            self._heartbeat.working(f"loading {self._sources[0].path.name}"),
            self._recording_into(self.setup_launches),
        ):
            self._library = self._build.load(0, is_recorded=True)
        for path in (*self._library.linked[1:], *built.inputs):
            if ".so" in path.suffixes and gpu_code.backend_of(path) != "cpu":
                raise UnavailableError(f"{path.name} is built already, so its launches show only on a device")
        return {"lib": self._build.lib(self._library), "stream": _STREAM, "device": self.device.info}

    def _own_state(self) -> contextlib.AbstractContextManager[None]:
        return self._recording_into(self.setup_launches)

    def _traced_offset(self, name: str) -> int:
        return self._slots.setdefault(self.kernel.inplace.get(name, name), len(self._slots)) * _OPERAND_SPACING

    @contextlib.contextmanager
    def _recording_into(self, launches: list[Traced]) -> Iterator[None]:
        recorder = Recorder(self._chip, self._sources, self._usage_of, self._blame, self._permissions)
        modes = self._library.float_modes.applied() if self._library else contextlib.nullcontext()
        if self._library is not None:
            # One that an earlier launcher has left would be blamed on this one.
            ctypes.CFUNCTYPE(None)(self._library.address("kernelgate_clear_error"))()
        failure = None
        try:
            with hook.listening(recorder), modes, self._build.running():
                yield
        except (Refused, KernelFaultError) as error:
            failure = error
        self._raise_cause(recorder.recording, failure, must_launch=launches is not self.setup_launches)
        for launch in recorder.recording.launches:
            launches.append(replace(launch, name=self._names[launch.name]))
            self.launched.add((self._sources[0].path, name_of(launch.name)))

    def _raise_cause(
        self, recording: Recording, failure: Refused | KernelFaultError | None, *, must_launch: bool
    ) -> None:
        """Raise what went wrong first, whatever the host code and the launcher then made of it."""
        if recording.unanswered is not None:
            raise recording.unanswered
        if recording.fault is not None:
            raise recording.fault
        gave_up = isinstance(failure, KernelFaultError) or (must_launch and not failure and not recording.launches)
        if recording.refusal is not None and gave_up:
            raise recording.refusal
        if failure is not None:
            raise failure

    def _usage_of(self, symbol: str) -> Usage:
        """Look a kernel up in the build for the chip. An overload after the first keeps its symbol for a name."""
        if symbol not in self._names:
            name = symbol if name_of(symbol) in self._functions else name_of(symbol)
            with self._heartbeat.working(f"reading {name} for {self._chip.name}"):
                if (function := self._image.function(symbol)) is None:
                    raise KernelFaultError("no-code", f"{name} is launched, and is not in the build for this chip")
            self._names[symbol], self._functions[name] = name, function
        function = self._functions[self._names[symbol]]
        assert isinstance(function, ChipFunction)
        return function.usages[0]

    def _blame(self, error: KernelFaultError | UnavailableError) -> None:
        is_fault = isinstance(error, KernelFaultError)
        self._heartbeat.blame(error if is_fault else UnavailableError(f"{self._chip.name}: {error}"))

    def _start_again(self) -> None:
        self._library = None
        self.setup_launches.clear()
        self._names.clear()
        self._functions.clear()
        self._forget_setup()
