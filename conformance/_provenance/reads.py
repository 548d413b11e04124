"""The files that a project's modules read or load, and the folders that they list, and the programs that they start.

A loop over a folder or a table of shapes decides which kernels there are, as much as the code around it does.
"""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from kernelgate._project.git import belongs
from kernelgate._project.globs import ANY_DEPTH, split
from kernelgate._provenance.child_builds import Command
from kernelgate._provenance.installed import distribution_of

STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

_WALKS = ("os.walk", "os.fwalk", "pathlib.Path.walk", "pathlib.Path.rglob", "pathlib.Path.glob", "glob.glob/2")
_STATIC_EVENTS = frozenset(("open", "os.listdir", "os.scandir", "exec", *_WALKS))
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn")
_EVENTS = _STATIC_EVENTS | {"import", "ctypes.dlopen", "sqlite3.connect", *_STARTS}
_CHANGES = frozenset(("open", "os.remove", "os.rename", "os.rmdir", "os.symlink", "socket.bind", "sqlite3.connect"))
# These read just what their caller names.
_LOADERS = ("numpy", "torch._ops", "torch.serialization", "torch.utils.cpp_extension", "cffi")
# It calls launchers, `pack` and `setup`, which may be a package's own functions.
_CALLER = "kernelgate._declare.kernel"
# What these packages open is not recorded, whoever called them.
_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "_pytest")


class Reads:
    """Records file accesses through an audit hook.

    It keeps two records. That of declarations is by module: `paths` has what each opened or listed, and `loaded` has
    the Python files that it ran. That of running checks is one queue of all accesses, which `take` empties.
    A glob pattern counts as a path, and so does `FOLDER/**` for a folder that was walked.
    """

    def __init__(self, top: Path) -> None:
        self.top = top
        #: The modules that pytest collected. Their declarations pin them, if they have kernels in the run.
        self.collected: set[Path] = set()
        self.written: set[Path] = set()
        self._accesses: dict[Path, bool] = {}
        self._commands: dict[Command, bool] = {}
        self._is_listening = False
        self._is_foreign = False
        self.paths: dict[Path, set[Path]] = {}
        self.loaded: dict[Path, set[Path]] = {}
        sys.addaudithook(self._on_audit_event)

    @contextlib.contextmanager
    def listening(self, *, is_foreign: bool) -> Iterator[None]:
        """Record accesses while the block imports a file. `is_foreign` says that the file declares no kernels.

        Such a file may be the first to import a module that a declaration needs, so each module's top-level code is
        still recorded. What it reads by calling a shared function does not count against that function's module.
        """
        outer = self._is_listening, self._is_foreign
        self._is_listening, self._is_foreign = True, is_foreign
        try:
            yield
        finally:
            self._is_listening, self._is_foreign = outer

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Record nothing during the block."""
        outer, self._is_listening = self._is_listening, False
        try:
            yield
        finally:
            self._is_listening = outer

    def take(self) -> tuple[dict[Path, bool], dict[Command, bool]]:
        """Return the paths and commands that are new, each with whether the project's code named it itself."""
        taken = self._accesses, self._commands
        self._accesses, self._commands = {}, {}
        return taken

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not self._is_listening or isinstance(arguments[0], int):
            return
        # An exception here would become that of the call being made.
        with contextlib.suppress(OSError, TypeError, ValueError, RuntimeError):
            caller = sys._getframe(1)
            self._queue(event, arguments, caller)
            if event not in _STATIC_EVENTS or (event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY):
                return
            if event == "exec":
                name = getattr(arguments[0], "co_filename", "")
                if name.endswith(".py") and belongs(path := Path(name).resolve(), self.top):
                    self._note(self.loaded, path, self._reader(caller, ()))
            elif event in _WALKS:
                folder, parts = split(Path(os.path.abspath(_pattern(event, *arguments))))
                if parts:
                    self._note(self.paths, folder.resolve().joinpath(*parts), self._reader(caller, _MACHINERY))
            else:
                # The sources that we open are pinned anyway, but a folder that we list is for the user's pattern.
                ignored = (*_MACHINERY, "kernelgate") if event == "open" else _MACHINERY
                is_installed = "-packages/" in str(arguments[0])
                if not is_installed and (reader := self._reader(caller, ignored)):
                    self._note(self.paths, Path(os.fsdecode(arguments[0] or ".")).resolve(), reader)

    def _queue(self, event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
        """Record an access for `take`, unless kernelgate, pytest or Python's search for a module made it."""
        if event in _STARTS:
            if (is_direct := _is_direct(caller, _LOADERS)) is not None:
                self._commands[_command(event, *arguments)] = is_direct
            return
        name = _accessed(event, arguments)
        if not name or (name.startswith(STANDARD_LIBRARY) and "-packages/" not in name):
            return
        is_code = event in ("exec", "import", "ctypes.dlopen")
        is_search = name.endswith((".py", ".pyc")) or event in ("os.listdir", "os.scandir")
        if not is_code and is_search and str(caller.f_globals.get("__name__")).startswith(_MACHINERY):
            return
        # What a loader imports for its own use is not named by its caller.
        is_direct = _is_direct(caller, () if event == "exec" else _LOADERS)
        if is_direct is None or ("-packages/" in name and not is_direct):
            return
        if self._is_foreign and self._reader(caller, ()) in self.collected:
            return
        folder, parts = split(Path(os.path.abspath(name))) if event in _WALKS else (Path(name), ())
        path = folder.resolve().joinpath(*parts)
        flags = arguments[2] if event == "open" else 0
        if flags & os.O_CREAT and not flags & os.O_APPEND:
            self.written.add(path)
        if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
            self._accesses[path] = is_direct or self._accesses.get(path, False)

    def _note(self, table: dict[Path, set[Path]], path: Path, reader: Path | None) -> None:
        if reader and belongs(path, self.top):
            table.setdefault(reader, set()).add(path)

    def _reader(self, frame: FrameType | None, ignored: tuple[str, ...]) -> Path | None:
        """Return the project's innermost file on the stack, or None if an `ignored` package comes first."""
        while frame is not None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package in ignored:
                return None
            name = frame.f_code.co_filename
            counts = package != "kernelgate" and (not self._is_foreign or frame.f_code.co_name == "<module>")
            if counts and (file := _own_file(name, self.top)):
                return file
            frame = frame.f_back
        return None


@functools.cache
def _own_file(name: str, top: Path) -> Path | None:
    """Return the real path of a frame's file, if it is the project's. An import of PyTorch asks thousands of times."""
    return file if os.path.isabs(name) and belongs(file := Path(name).resolve(), top) else None


def before_side_effects(stop: Callable[[], object]) -> None:
    """Call `stop` whenever the project's code is about to start a program, change a file or take a port."""

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _STARTS:
            if _is_direct(sys._getframe(1), ()) is not None:
                stop()
        elif event in _CHANGES and (event != "open" or arguments[2] & os.O_ACCMODE != os.O_RDONLY):
            caller = sys._getframe(1)
            # Python and the packages keep their caches in order by themselves.
            if not str(caller.f_globals.get("__name__")).startswith(_MACHINERY) and _is_direct(caller, _LOADERS):
                stop()

    sys.addaudithook(on_audit_event)


def _accessed(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Return the name of the file, folder or pattern of an event, if it has one."""
    if event == "exec":
        name = getattr(arguments[0], "co_filename", "")
        return name if name.endswith(".py") and os.path.isfile(name) else None
    if event == "import":
        return os.fsdecode(arguments[1] or "")  # Only an extension module comes with its file.
    if event in _WALKS:
        return str(_pattern(event, *arguments))
    name = os.fsdecode(arguments[0] or ("" if event == "ctypes.dlopen" else "."))
    if event == "ctypes.dlopen" and name and os.sep not in name:
        found = (os.path.join(folder, name) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        return next(filter(os.path.isfile, found), None)
    return name


def _command(event: str, *arguments: Any) -> Command:
    if event == "os.system":
        return Command(("sh", "-c", os.fsdecode(arguments[0])), Path.cwd())
    folder = arguments[2] if event == "subprocess.Popen" else None
    variables = arguments[-1] and tuple(
        (os.fsdecode(name), os.fsdecode(value)) for name, value in arguments[-1].items()
    )
    words = tuple(map(os.fsdecode, arguments[1])) or (os.fsdecode(arguments[0]),)
    return Command(words, Path(os.fsdecode(folder or ".")).absolute(), variables or None)


def _is_direct(frame: FrameType | None, loaders: tuple[str, ...]) -> bool | None:
    """Tell whether the project's code made a call itself, or through a package. Return None if it is not its call."""
    is_direct = True
    while frame is not None:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if module == _CALLER:
            break
        if module.partition(".")[0] in ("kernelgate", "_pytest", "pluggy", "execnet", "__main__"):
            return None
        if "-packages/" in file:
            is_direct = is_direct and module.startswith(loaders)
        elif not file.startswith((STANDARD_LIBRARY, "<")):
            # A package that is installed elsewhere, or generated code, looks like the project's at first.
            if distribution_of(file) is None and not module.startswith("torch."):
                break
            is_direct = False
        frame = frame.f_back
    return is_direct


def _pattern(event: str, *arguments: Any) -> Path:
    """Return the glob pattern that an event of `_WALKS` searches for."""
    first = os.fsdecode(arguments[0])
    if event.endswith("walk"):
        return Path(first, ANY_DEPTH)
    if event == "glob.glob/2":
        is_recursive, folder = arguments[1:3]
        return Path(os.fsdecode(folder or "."), first if is_recursive else first.replace(ANY_DEPTH, "*"))
    if event.endswith("rglob"):
        return Path(first, ANY_DEPTH, arguments[1])
    return Path(first, arguments[1])
