"""The harness for a `source=` whose launcher calls its host functions. It builds the library that it then runs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from kernelgate._declare.kernel import Kernel
from kernelgate._launch.harness import KernelNames, by_output
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.image_harness import source_digests
from kernelgate._launch.launches import Conditions, LaunchResult
from kernelgate._launch.library_harness import LibraryHarness
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.host_code import HostLaunch, LibraryDevice
from kernelgate.runners._compilers.cache import default_folder
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._host_code import building, hook
from kernelgate.runners._host_code.building import BuiltLibrary, NotBuiltError
from kernelgate.runners._host_code.missing import why_missing
from kernelgate.runners._libraries.calls import HostFunction, Lib
from kernelgate.runners._libraries.dependencies import is_platform
from kernelgate.runners._libraries.loading import Library, load
from kernelgate.runners._memory.gathered import Input
from kernelgate.runners._memory.guarded import NAN
from kernelgate.runners._sources.files import file_sha256
from kernelgate.runners._sources.sources import Source

if TYPE_CHECKING:
    from kernelgate.runners._drivers.torch.extension import Extension

_Result = TypeVar("_Result")


class HostBuild:
    """One kernel's sources as a library: for the CPU, or for a `target` such as sm_90."""

    def __init__(self, sources: list[Source], target: str | None, heartbeat: Heartbeat) -> None:
        self.sources = sources
        self._target = target
        self._heartbeat = heartbeat
        #: The functions that the launcher turned out to name.
        self._unforeseen: set[str] = set()
        #: Those that it has asked `lib` for.
        self.called: set[str] = set()
        self.built: BuiltLibrary | None = None
        #: What calls the functions that have tensors, once a library that links PyTorch is loaded.
        self.extension: Extension | None = None

    def library(self, recorded_for: object = None) -> BuiltLibrary:
        """Build the library, unless that is done."""
        if self.built is None:
            cache, units, self.extension = default_folder(), [], None
            for source, names in building.names_by_source(self.sources, self._unforeseen):
                with self._heartbeat.working(f"compiling {source.path.name} for {self._target or 'the CPU'}"):
                    units.append(building.compile_unit(source, names, self._target, cache))
            with self._heartbeat.working(f"linking {self.sources[0].path.name}"):
                self.built = building.link_units(units, self._target, cache, recorded_for)
            if self.built.pytorch:
                with self._heartbeat.working("importing PyTorch"):
                    _import_pytorch()
        return self.built

    def for_target(self, target: str) -> "HostBuild":
        other = HostBuild(self.sources, target, self._heartbeat)
        other._unforeseen = self._unforeseen
        return other

    def load(self, ordinal: int | None, *, is_recorded: bool = False) -> Library:
        """Load the library that was built, for a GPU by its number or for the CPU."""
        built = self.built
        assert built is not None
        if built.pytorch is None:
            return load(built.path)
        from kernelgate.runners._drivers.torch.extension import Extension

        library = load(built.path, built.pytorch.libraries(with_cuda=True))
        self.extension = Extension(library, ordinal, is_recorded=is_recorded)
        return library

    def running(self, poison_word: int = 0, stream: int = 0) -> contextlib.AbstractContextManager[None]:
        """Prepare PyTorch for a launcher or a `setup`, if the library links it."""
        return self.extension.running(poison_word, stream) if self.extension else contextlib.nullcontext()

    def lib(self, library: Library) -> Lib:
        """Make what the launcher gets as `lib`."""
        built = self.built
        assert built is not None

        def find(name: str) -> Callable[..., Any]:
            self.called.add(name)
            with_tensors, has_others = built.tensor_functions(library, name)
            plain = HostFunction(name, built.find(library, name)) if has_others or not with_tensors else None
            if plain is not None and not with_tensors:
                return plain
            assert self.extension is not None
            return self.extension.function(name, with_tensors, plain)

        return Lib(find)

    def with_all_names(self, action: Callable[[], _Result], start_again: Callable[[], None]) -> _Result:
        """Do something that runs the launcher or `setup`, and again with a new library for each unforeseen name."""
        while True:
            try:
                return action()
            except NotBuiltError as error:
                self._unforeseen.add(error.name)
                self.built = None
                start_again()

    def ptx(self, *, with_lines: bool) -> list[str]:
        """Return the PTX of each source. Its lines take another compilation."""
        units = self.library().units
        if with_lines:
            sources = [replace(unit.source, options=(*unit.source.options, "--generate-line-info")) for unit in units]
            pairs = zip(sources, units, strict=True)
            units = [
                building.compile_unit(source, unit.tried, self._target, default_folder()) for source, unit in pairs
            ]
        return [text for unit in units for text in unit.built.ptx()]

    def files(self, library: Library | None) -> dict[str, str]:
        """Return the SHA-256 of the sources, their headers, and the libraries that were linked or loaded."""
        others: dict[Path, str] = dict(library.digests) if library else {}
        if self.built is not None:
            others.pop(self.built.path, None)
            with contextlib.suppress(KernelFaultError):
                others |= {path: file_sha256(path) for path in self.built.inputs if not is_platform(path)}
        return source_digests(self.sources) | {str(path): digest for path, digest in others.items()}


class HostCodeHarness(LibraryHarness):
    """Runs the host code of sources on the device at hand."""

    def __init__(self, kernel: Kernel, variant: Mapping[str, Any], device: LibraryDevice, heartbeat: Heartbeat) -> None:
        super().__init__(kernel, variant, device, heartbeat)
        self._build = HostBuild(kernel.sources(device.info.backend), device.info.chip, heartbeat)

    @property
    def library(self) -> Library:
        if self._library is None:
            with hook.listening(self._on_call):
                return super().library
        return self._library

    def run(self, inputs: Mapping[str, Input], shape: Shape, conditions: Conditions) -> LaunchResult:
        run = functools.partial(super().run, inputs, shape, conditions)
        return self._build.with_all_names(run, self._start_again)

    def set_up(self) -> Any:
        return self._build.with_all_names(super().set_up, self._start_again)

    def host_launches(self, shape: Shape) -> list[HostLaunch]:
        return self._build.with_all_names(functools.partial(super().host_launches, shape), self._start_again)

    def library_for(self, target: str) -> BuiltLibrary:
        """Build the sources for another chip, with the functions that the launcher has named here."""
        return self._build.for_target(target).library()

    def files(self) -> dict[str, str]:
        return self._build.files(self._library)

    def loaded_sources(self) -> list[Source]:
        return self._build.sources if self._build.built else []

    def images(self) -> dict[str, str]:
        return self._build.built.digests if self._build.built else {}

    def used_functions(self) -> KernelNames:
        return super().used_functions() | {(self._build.sources[0].path, name) for name in self._build.called}

    def binaries(self) -> list[bytes]:
        return [unit.built.data for unit in self._build.built.units] if self._build.built else []

    def facts(self) -> dict[str, Any]:
        units = self._build.built.units if self._build.built else ()
        return {"compilers": sorted({unit.built.compiler.version for unit in units})} if units else {}

    def _file(self) -> Path:
        built = self._build.library()
        if built.pytorch and self.device.has_launches:
            from kernelgate.runners._drivers.torch.extension import require_cuda

            require_cuda(built.units[0].built.compiler.version)
        return built.path

    def _load(self, file: Path) -> Library:
        return self._build.load(self.device.ordinal)

    def _ptx(self) -> Sequence[str]:
        return self._build.ptx(with_lines=False)

    def _ptx_with_lines(self) -> Sequence[str]:
        return self._build.ptx(with_lines=True)

    def _lib(self) -> Lib:
        return self._build.lib(self.library)

    @contextlib.contextmanager
    def _own_state(self) -> Iterator[None]:
        with super()._own_state(), self._build.running(NAN.word, self.device.stream if self._names_stream else 0):
            yield

    def _call_launcher(self, arguments: Mapping[str, Any], conditions: Conditions) -> None:
        # Otherwise the default stream is current, so that work which always goes there fails in one check alone.
        is_on_ours = self._names_stream or conditions.stream is not None
        with self._build.running(conditions.poison.word, self.device.stream if is_on_ours else 0):
            returned = self._launcher(arguments)
            if (extension := self._build.extension) is None or not extension.is_used:
                return
            if self.device.has_launches:
                self.stream_modes = ("stream",)
            unnamed = [name for name in self.kernel.output_buffers if not self._launcher.wants(name)]
            wanted = [name for name in unnamed if name not in self.kernel.inplace]
            for name, tensor in by_output(returned, wanted).items():
                extension.store(name, tensor, arguments[name])

    @contextlib.contextmanager
    def _running_host_code(self, *, is_tracing: bool = False) -> Iterator[None]:
        with hook.listening(self._on_call), super()._running_host_code(is_tracing=is_tracing):
            yield

    def _on_call(self, call: str, name: str, values: Any) -> int:
        self._heartbeat.blame(KernelFaultError("compile-error", why_missing(name, self._build.sources)))
        return hook.NOT_SUPPORTED

    def _start_again(self) -> None:
        self._library = None
        self._tried_flush.clear()
        self._forget_setup()


def _import_pytorch() -> None:
    try:
        import kernelgate.runners._drivers.torch.extension  # noqa: F401
    except (ImportError, OSError) as error:
        raise UnavailableError(f"PyTorch does not load: {error}") from None
