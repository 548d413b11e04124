"""The harness that holds a library's launches on the device at hand to a target chip."""

from pathlib import Path

from kernelgate._launch.chip_harness import ChipHarness
from kernelgate._launch.harness import KernelNames
from kernelgate._launch.host_code_harness import HostCodeHarness
from kernelgate._launch.library_harness import LibraryHarness
from kernelgate.references._protocol import Shape
from kernelgate.runners._api import tensor_maps
from kernelgate.runners._api.device import Function, Traced
from kernelgate.runners._api.host_code import HostLaunch
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._libraries import gpu_code
from kernelgate.runners._sources.sources import Source


class LibraryChipHarness(ChipHarness):
    """Takes each launch's sizes from the device, and its kernel's resources from the library's code for the chip."""

    _has_vendors_launches = False
    _has_taken_setup = False

    def trace(self, shape: Shape) -> list[Traced]:
        launches = self._on_device.host_launches(shape)
        self.launched |= self._on_device.launched
        if self._on_device.has_made_tensor_maps and not self.device.limits.has_tensor_maps:
            fault, doubt = tensor_maps.unsupported(self.device.chip.name), self._why_launches_may_differ
            raise UnavailableError(f"{fault}, but {doubt}") if doubt else fault
        if not self._has_taken_setup:
            self._has_taken_setup = True
            self.setup_launches = self._own(self._on_device.setup_launches)
        own = self._own(launches)
        if launches and not own:
            self.why_no_launches = "a vendor's library makes them all"
        return own

    def why_no_fault(self, rule: str) -> str | None:
        cores = self._on_device.device.info.multiprocessors
        if rule == "cooperative" and cores != self.device.info.multiprocessors:
            remedy = "set the chip's cores and fewest_cores to those of your card"
            return f"the host code may have sized its grid for the {cores} of the device at hand; {remedy}"
        return self._why_launches_may_differ

    @property
    def _why_launches_may_differ(self) -> str | None:
        on_device = self._on_device
        if on_device.device.info.chip == self.device.chip.target or not on_device.has_asked_about_device:
            return None
        return f"the host code asks about the device, and was traced on {on_device.device.info.chip}"

    def notes(self) -> list[str]:
        vendors = "launches that a vendor's library makes are left to it" if self._has_vendors_launches else None
        return [note for note in (vendors, self._why_launches_may_differ) if note]

    def available_kernels(self) -> KernelNames:
        return self._on_device.available_kernels()

    def files(self) -> dict[str, str]:
        return self._on_device.files()

    @property
    def _on_device(self) -> LibraryHarness:
        assert isinstance(self._shared.on_device, LibraryHarness)
        return self._shared.on_device

    def _own(self, launches: list[HostLaunch]) -> list[Traced]:
        """Keep the launches of the project's own kernels, and look each kernel up for the chip."""
        own = []
        for launch in launches:
            if launch.is_vendors:
                self._has_vendors_launches = True
                continue
            own.append(self._on_device.named(launch))
            if own[-1].name not in self._functions:
                with self._heartbeat.working(f"reading {own[-1].name} for {self.device.chip.name}"):
                    self._functions[own[-1].name] = self._function(launch.traced.name, own[-1].name)
        return own

    def _function(self, symbol: str, name: str) -> Function:
        files = list(self._on_device.library.digests)
        for path in (path for path in files if gpu_code.may_hold(path, symbol)):
            try:
                if function := self._function_in(path, symbol):
                    return function
            except KernelFaultError as fault:
                # Host code that asks about the device may well keep this chip away from code that it cannot run.
                doubt = self._why_launches_may_differ
                if fault.reason == "no-code" and doubt and gpu_code.any_has_code_for(files, self.device.chip):
                    raise UnavailableError(f"{fault}, but {doubt}") from None
                raise
        raise UnavailableError(f"{name} is in none of the library's images, as when it is compiled at run time")

    def _function_in(self, path: Path, symbol: str) -> Function | None:
        source = Source(path, (), path.parent)
        if source not in self._images:
            self._images[source] = self.device.load(source, self._cache)
        return self._images[source].function(symbol)


class RebuildingChipHarness(LibraryChipHarness):
    """The same for sources, whose library on the device holds code for that device alone."""

    def _function(self, symbol: str, name: str) -> Function:
        assert isinstance(self._on_device, HostCodeHarness)
        built = self._on_device.library_for(self.device.chip.target)
        return self._function_in(built.path, symbol) or super()._function(symbol, name)
