"""Load a user's library into this process, so that what runs is exactly what a receipt pins."""

import contextlib
import ctypes
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernelgate.runners._errors import KernelFaultError, StaleProcessError, UnavailableError
from kernelgate.runners._images.records import ImageError
from kernelgate.runners._images.symbols import name_of
from kernelgate.runners._libraries import process
from kernelgate.runners._libraries.dependencies import Dependencies, dependencies_of, is_platform
from kernelgate.runners._libraries.exports import exports_of, why_not_for_this_machine
from kernelgate.runners._sources.files import file_sha256, file_stamp

# The standard library's own statics, which any two C++ libraries share without harm.
_STANDARD_VARIABLE = re.compile(r"_Z(GV)?Z?N?K?(St|S[absiod]|9__gnu_cxx|4cuda3std)|_ZT[SIV]")
_UNDEFINED_SYMBOL = re.compile(r"(?P<user>.*): undefined symbol: (?P<symbol>[^\s,]+)")
_FAILED_FILE = re.compile(r"([^:]*): ")

#: A library cannot be unloaded for sure, so each stays for the life of the process.
_LOADED: dict[Path, "Library"] = {}


class Library:
    """A loaded library, with the project's libraries that it has loaded."""

    def __init__(self, path: Path, dependencies: Dependencies, *, calls_python: bool = False) -> None:
        self.path = path
        #: Where the libraries lie that Python may load on its behalf, and that are not its plug-ins.
        self._python_folders = _python_folders() if calls_python else []
        #: Where its functions are looked for: itself first.
        self.linked = [path.resolve(), *dependencies.of_project]
        #: The SHA-256 of those and of the libraries that its code has loaded since, by path.
        self.digests = {each: file_sha256(each) for each in self.linked}
        self.float_modes = process.FloatModes()
        #: Whether its code has ever asked what the device is or allows. It may have kept the answer.
        self.has_asked_about_device = any(exports_of(each).can_ask_driver for each in self.linked)
        self._stamps = {each: file_stamp(each) for each in (path, *self.linked)}
        try:
            with self.float_modes.applied(), self.pinning_loads():
                self._handle = ctypes.CDLL(str(path))
        except OSError as error:
            raise _load_failure(path, dependencies, str(error)) from None

    def address(self, symbol: str) -> int:
        """Return the address of an exported function."""
        return ctypes.cast(self._handle[symbol], ctypes.c_void_p).value or 0

    @contextlib.contextmanager
    def pinning_loads(self) -> Iterator[None]:
        """Pin each library that is loaded meanwhile, as a plug-in is with `dlopen`."""
        count, before = _loaded_now()
        try:
            yield
        finally:
            if process.load_count() != count:
                new = (path for path in _loaded_now()[1] - before if not is_platform(path))
                new = (path for path in new if not any(map(path.is_relative_to, self._python_folders)))
                self.digests |= {path: file_sha256(path) for path in new if path not in self.digests}

    @property
    def has_changed(self) -> bool:
        """Whether one of its files has been rebuilt since it was loaded."""
        return any(file_stamp(path) != stamp for path, stamp in self._stamps.items())


def load(path: Path, packaged: Sequence[Path] = ()) -> Library:
    """Load a library, or return it if it is loaded. `packaged` libraries are pinned by their package's version.

    Raises `KernelFaultError` if it does not load, and `StaleProcessError` if only this process is in the way.
    """
    if (library := _LOADED.get(path)) is None:
        try:
            library = _load_anew(path, packaged)
        except ImageError as error:
            raise KernelFaultError("compile-error", str(error)) from None
    if library.has_changed:
        raise StaleProcessError(f"{path.name} was rebuilt after this process had loaded it")
    # The loader goes by names, so it takes a loaded library for any other of the same name.
    if replaced := [each for each in library.linked if each not in _loaded_now()[1]]:
        raise _shadowed(path, replaced)
    return library


def _load_anew(path: Path, packaged: Sequence[Path]) -> Library:
    if why := why_not_for_this_machine(path):
        raise UnavailableError(why)
    dependencies = dependencies_of(path).without(packaged)
    # What the loader does not find may be here already, as libtorch.so is once the declaration has imported torch.
    supplied = {name: file for name in dependencies.missing if (file := process.loaded_as(name))}
    for earlier in _LOADED.values():
        if why := _why_they_clash(earlier, [path.resolve(), *dependencies.of_project], supplied.values()):
            raise StaleProcessError(f"{path.name} cannot share a process with {earlier.path.name}, {why}")
    dependencies = replace(dependencies, found=dependencies.found | supplied)
    for name in dependencies.missing:
        _load_from_cuda_toolkit(name)
    _LOADED[path] = Library(path, dependencies, calls_python=bool(packaged))
    return _LOADED[path]


def _python_folders() -> list[Path]:
    packages = [each for each in sys.path if each.endswith("-packages")]
    return [Path(each).resolve() for each in (sysconfig.get_path("stdlib"), *packages)]


def _shadowed(path: Path, replaced: list[Path]) -> StaleProcessError:
    message = f"this process has loaded another {replaced[0].name} than the one that {path.name} comes with"
    return StaleProcessError(message, preload=replaced)


def _why_they_clash(earlier: Library, files: list[Path], supplied: Iterable[Path]) -> str | None:
    """Say how these files could end up using code or state of an earlier library in place of their own."""
    if plugins := [path for path in earlier.digests if path not in earlier.linked]:
        return f"which has loaded {plugins[0].name}"
    if lent := [path for path in supplied if path in earlier.linked]:
        return f"whose {lent[0].name} it would borrow"
    # Such a library's symbols come before those of any other.
    if preloaded := [path for path in earlier.linked if str(path) in os.environ.get("LD_PRELOAD", "")]:
        return f"whose {preloaded[0].name} is preloaded"
    if earlier.has_changed:
        return "which has been rebuilt"
    theirs = [exports_of(path) for path in earlier.linked if path not in files]
    for path in (path for path in files if path not in earlier.linked):
        ours = exports_of(path)
        for other in theirs:
            # The first file is loaded by its path, and the others by their names.
            if path != files[0] and ours.soname is not None and ours.soname == other.soname:
                return f"since each has its own {ours.soname}"
            shared = sorted(ours.unique_variables & other.unique_variables)
            if variables := [name for name in shared if not _STANDARD_VARIABLE.match(name)]:
                return f"since they would share the variable {name_of(variables[0])}"
    return None


def _load_from_cuda_toolkit(name: str) -> None:
    """Load a CUDA library that the loader does not find from where pip, conda or CUDA_HOME has it, if anywhere."""
    if is_platform(Path(name)):
        with contextlib.suppress(ImportError, RuntimeError, ValueError):
            from cuda.pathfinder import load_nvidia_dynamic_lib

            load_nvidia_dynamic_lib(name.removeprefix("lib").partition(".so")[0])


def _load_failure(path: Path, dependencies: Dependencies, message: str) -> Exception:
    """Turn the loader's message into an error that says what to do."""
    failed = match[1] if (match := _FAILED_FILE.match(message)) else ""
    if failed in dependencies.missing:
        advice = "add its folder to LD_LIBRARY_PATH, or link with an rpath"
        return KernelFaultError("compile-error", f"{path.name} needs {failed}, which is not found; {advice}")
    # For example, Python has loaded the system's C++ runtime, and the library came with a newer one.
    found = {name: file.resolve() for name, file in dependencies.found.items()}
    if replaced := [file for name, file in found.items() if process.loaded_as(name) not in (None, file)]:
        return _shadowed(path, replaced)
    if match := _UNDEFINED_SYMBOL.match(message):
        summary = f"{Path(match['user']).name} uses {name_of(match['symbol'])}, which nothing that it links defines"
        return KernelFaultError("compile-error", f"{summary}\n{message}")
    return KernelFaultError("compile-error", f"{path.name} does not load: {message}")


_last_listing: tuple[int, set[Path]] = (-1, set())


def _loaded_now() -> tuple[int, set[Path]]:
    """Return the count of loads and the loaded files, which are listed again only when the count has changed."""
    global _last_listing
    if (count := process.load_count()) != _last_listing[0]:
        _last_listing = count, process.loaded_files()
    return _last_listing
