"""Record what the project's code used while checks ran: files, the sources of what it built, and packages.

A contract lists these files as `observed`. A process may read a file once and keep it, so all that it has read counts
for each kernel that it checks afterwards.

- Importing, running, opening or loading a file pins it, even if git ignores it. So does trying to open one.
- Loading a PyTorch extension, or running ninja, pins the sources and headers in ninja's log, even for a cached build.
- Running a C, C++, CUDA or HIP compiler pins what that command lists with `-M`.
- Running `make`, `cmake` or a shell script pins nothing that can be trusted, and nor does loading a library that the
  run built in some other way. The receipt is then stale until `covers=` names the sources.
- Running another program pins the files among its arguments.
- Importing the project's own package after `pip install .` pins the modules in the tree that it was copied from. Its
  compiled modules need `covers=`.

An untracked file that the run itself wrote is not pinned. Its inputs are, and the cache remembers them for a later run
that finds the file ready. That run is stale if the file is a library whose sources have changed since. Any other
ignored file must be there for `verify`: commit it, make it in that job too, or delete it and let the run make it. For
an ignored library, the files in `covers=` are pinned in its place.

Python does not report `exists()`, a failed import, or what native code opens. The first two are found in the code's
text, as are the files of `torch.jit.load`, `torch.from_file`, safetensors and h5py. Name the rest in `covers=`: other
files that native code opens, those with computed names, and a prebuilt library's headers that only its own `-I` finds.
"""

import ast
import contextlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from kernelgate._declare.declared import Declared
from kernelgate._declare.kernel import Kernel
from kernelgate._judge.request import Dependencies
from kernelgate._project.git import belongs, files_under, ignored, tracked
from kernelgate._project.globs import ANY_DEPTH, matching, split
from kernelgate._provenance.child_builds import Command, compiler_inputs, is_ninjas_latest, ninja_inputs
from kernelgate._provenance.file_calls import opened_natively, tested_for_existence
from kernelgate._provenance.imports import Imports, named_imports, parse
from kernelgate._provenance.installed import called_versions, distribution_of, installed_from, loaded_modules
from kernelgate._provenance.reads import STANDARD_LIBRARY, Reads
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.runners._compilers.cache import default_folder, load_entry, store_entry
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._libraries.dependencies import project_files
from kernelgate.runners._sources.files import file_sha256

# xdist copies pytest itself into the folder that it works in on another host.
_NOT_THE_PROJECTS = ("kernelgate", "pytest", "_pytest", "py", "__main__", "__mp_main__")
# Tools keep their own state in these. A build writes the commit into _version.py.
_TOOLS_OWN = re.compile(r"/(\.git|\.kernelgate|\.hypothesis|\.pytest_cache|__pycache__|[^/]*\.(egg|dist)-info)(/|$)")
_VERSION_FILE = "_version.py"
_SYSTEM = ("/proc", "/sys", "/dev", "/run", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/usr", "/opt")
_TOOL_FOLDER_VARIABLE = re.compile(r"\w*CACHE\w*|TORCH_EXTENSIONS_DIR|(CUDA|ROCM)_(HOME|PATH)|CONDA_PREFIX")
_CODE_SUFFIXES = ("", ".o", ".out", ".cubin", ".ptx", ".fatbin", ".hsaco", ".spv")
_LIBRARY = re.compile(r".*\.so(\.\d+)*")


class _Inputs(NamedTuple):
    """What had been read when a run wrote a file, and the hashes of the project's files that went into a compiler."""

    files: list[Path]
    compiled: dict[str, str]


class Observer:
    """Turns what `reads` has recorded into dependencies. The run began at the time `started`."""

    def __init__(self, reads: Reads, started: float) -> None:
        self._reads = reads
        self._top = reads.top
        self._started = started
        self._found = Dependencies()
        self._seen: set[Path] = set()
        self._written: set[Path] = set()
        self._module_count = 0
        self._imported: set[str] = set()
        self._installed_files: set[str] = set()
        #: The modules that were installed from the project's own folder, and those looked at for that.
        self._copies: set[str] = set()
        self._seen_modules: set[str] = set()
        self._imports = Imports(self._top, {})
        self._own_files: set[Path] = set()
        self._tool_folders: set[Path] = set()
        #: What compilers have read during the latest check.
        self._compiled: set[Path] = set()
        self._unpinned: dict[Declared, set[str]] = {}

    def dependencies(self, declared: Declared) -> Dependencies:
        """Return all that a kernel's checks may have depended on so far."""
        accesses, commands = self._reads.take()
        is_covered = isinstance(declared, Kernel) and bool(declared.covers or declared.library)
        is_new = len(sys.modules) != self._module_count or self._reads.written != self._written
        if is_new or accesses or commands:
            with self._reads.paused():
                unknown = self._record(accesses, commands, declared, is_covered)
            if not is_covered:
                advice = "so its sources are not known; name them in covers="
                self._unpinned.setdefault(declared, set()).update(f"{what}, {advice}" for what in unknown)
        found = Dependencies(unpinned=set(self._unpinned.get(declared, ())))
        found.add(self._found)
        return found

    def _record(
        self, accesses: dict[Path, bool], commands: dict[Command, bool], declared: Declared, is_covered: bool
    ) -> list[str]:
        """Record what is new, and describe each build whose sources could not be told.

        Each access and command comes with whether the project's code made it directly.
        """
        modules = loaded_modules()
        self._module_count = len(sys.modules)
        self._tool_folders = self._find_tool_folders()
        self._compiled = set()
        accesses = self._project_modules(modules) | accesses
        unknown = [what for command, is_direct in commands.items() for what in self._run(command, is_direct, accesses)]
        unknown += self._pin_installed_copies(modules)
        unknown += self._follow(accesses, is_covered)
        # A later run may read what this one only wrote.
        written, self._written = self._reads.written - self._written, set(self._reads.written)
        own = {path for path in written if self._is_wanted(path, False) and os.path.isfile(path)}
        for path in own - tracked(self._top, own):
            self._remember(path)
        framework = {declared.framework} if isinstance(declared, Kernel) and declared.framework else set()
        # Only a source that is built against PyTorch loads this module.
        self._imported |= framework | ({"torch"} if "kernelgate.runners._drivers.torch.extension" in modules else set())
        others = {name: file for name, file in modules.items() if file not in self._copies}
        self._found.packages = called_versions(others, self._imported, self._installed_files - self._copies)
        return unknown

    def _follow(self, accesses: dict[Path, bool], is_covered: bool) -> list[str]:
        """Pin the files that were read, and those that they lead to. For a file that a run made, pin its inputs.

        Return a description of each library whose inputs are not known.
        """
        products, unknown = [], []
        while new := {path: is_direct for path, is_direct in accesses.items() if path not in self._seen}:
            # What is absent now may be there the next time.
            self._seen.update(filter(os.path.isfile, new))
            self._installed_files.update(str(path) for path, is_direct in new.items() if is_direct)
            accesses = {}
            for path in filter(_is_library, list(new)):
                if is_ninjas_latest(path) and (sources := self._ninja_inputs(path.parent)):
                    accesses |= dict.fromkeys(sources, new.pop(path))
            wanted = [path for path, is_direct in new.items() if self._is_wanted(path, is_direct)]
            files = {path for path in wanted if os.path.isfile(path)}
            built = files - tracked(self._top, files)
            if is_covered:
                # As `covers=` promises, its files stand for a library that is in no commit.
                files -= ignored(self._top, [path for path in built if _is_library(path) and belongs(path, self._top)])
            for path in files:
                earlier = self._inputs_of_product(path) if path in built else None
                if earlier is None:
                    accesses |= dict.fromkeys(self._pin(path), True)
                    continue
                products.append(path)
                accesses |= dict.fromkeys(earlier.files, True)
                if self._is_just_compiled(path) or not new[path]:
                    continue
                if _is_library(path) and not earlier.compiled:
                    unknown.append(f"{path.name} was built by a run, and not by a compiler's own command or by ninja")
                elif older := [name for name, digest in earlier.compiled.items() if _digest(Path(name)) != digest]:
                    self._found.unpinned.add(f"{path.name} was built from an older {Path(older[0]).name}; delete it")
            self._note_searches([path for path in wanted if belongs(path, self._top) and not os.path.isfile(path)])
        for path in products:
            self._remember(path)
        return unknown

    def _project_modules(self, modules: dict[str, str]) -> dict[Path, bool]:
        """Return the files of the project's loaded modules, and note those that are kernelgate's own."""
        files = {}
        for name, file in modules.items():
            if "-packages/" in file or file.startswith(STANDARD_LIBRARY):
                continue
            path = Path(file).resolve()
            if name.partition(".")[0] in _NOT_THE_PROJECTS and path not in self._reads.collected:
                self._own_files.add(path)
            elif belongs(path, self._top):
                files[path] = True
        return files

    def _pin_installed_copies(self, modules: dict[str, str]) -> list[str]:
        """Pin the sources of what `pip install .` copied, as they were then, and describe what it compiled."""
        new = {file for name, file in modules.items() if name.partition(".")[0] != "kernelgate"} - self._seen_modules
        self._seen_modules |= new
        origins = {file: found for file in new if (found := installed_from(file)) and belongs(found[0], self._top)}
        self._copies.update(origins)
        listings = {folder: files_under(folder) for folder in {folder for folder, _ in origins.values()}}
        unknown = []
        for file, (folder, name) in origins.items():
            sources = [each for each in listings[folder] if f"/{each}".endswith(f"/{name}")]
            if sources:
                with contextlib.suppress(KernelFaultError):
                    self._found.files[str(folder / min(sources, key=len))] = file_sha256(Path(file))
                self._note_imports(parse(Path(file)))
            elif os.path.basename(name) != _VERSION_FILE:
                unknown.append(f"{name} was built when the project was installed")
        return unknown

    def _note_imports(self, tree: ast.Module | None) -> None:
        self._imported.update(name.partition(".")[0] for level, name in named_imports(tree) if not level)

    def _run(self, command: Command, is_direct: bool, accesses: dict[Path, bool]) -> Iterable[str]:
        """Add a command's inputs to `accesses`, and describe it if they cannot be told."""
        for part in command.parts():
            files = part.named_files()
            if not is_direct and not any(self._is_wanted(path, False) for path in files):
                continue
            if part.program == "ninja":
                folder = part.folder / (part.words[part.words.index("-C") + 1] if "-C" in part.words[:-1] else ".")
                listed = self._ninja_inputs(folder.resolve())
                files |= listed
                self._compiled |= listed
            elif part.compiles and (inputs := compiler_inputs(part)) is not None:
                files |= inputs
                self._compiled |= inputs
            elif part.compiles or part.hides_its_inputs:
                yield f"{part.program} was run, and does not list what it reads"
            # The program itself is a tool, unless it is the project's.
            program = (part.folder / part.words[0]).resolve()
            accesses |= {path: is_direct and path != program for path in files}
            if part.program.startswith("python"):
                accesses |= dict.fromkeys(self._imports.transitive(p for p in files if p.suffix == ".py"), False)

    def _ninja_inputs(self, folder: Path) -> set[Path]:
        # What lies in a build folder outside the project is generated, from text that is in the project's code.
        return {path for path in ninja_inputs(folder) or () if path.parent != folder or belongs(path, self._top)}

    def _is_wanted(self, path: Path, is_direct: bool) -> bool:
        """Tell whether a path is the project's, or one outside it that its code named."""
        if path in self._own_files or _TOOLS_OWN.search(str(path)) or not self._tool_folders.isdisjoint(path.parents):
            return False
        if belongs(path, self._top):
            return not (path.name == _VERSION_FILE and ignored(self._top, [path]))
        is_installed = "-packages/" in str(path) or str(path).startswith(tuple(f"{each}/" for each in _SYSTEM))
        return is_direct and not is_installed and distribution_of(str(path)) is None

    def _find_tool_folders(self) -> set[Path]:
        named = (value for name, value in os.environ.items() if value and _TOOL_FOLDER_VARIABLE.fullmatch(name))
        compilers = filter(None, map(shutil.which, ("cc", "nvcc", "hipcc")))
        toolkits = (Path(program).resolve().parent.parent for program in compilers)
        folders = {Path(each).resolve() for each in (sys.prefix, sys.base_prefix, *named)}
        folders |= {default_folder().resolve(), *toolkits}
        return {folder for folder in folders if not self._top.is_relative_to(folder)}

    def _pin(self, path: Path) -> Iterable[Path]:
        """Record a file, and return those that it leads to."""
        with contextlib.suppress(KernelFaultError, UnavailableError):
            if path not in self._reads.collected:
                self._found.files[str(path)] = file_sha256(path)
            if _is_library(path):
                return [each.resolve() for each in project_files(path) if belongs(each, self._top)]
        if path.suffix != ".py":
            return []
        tree = parse(path)
        self._note_imports(tree)
        sought = tested_for_existence(path, tree) | self._imports.optional(path, tree)
        named = [*filter(os.path.isfile, opened_natively(path, tree)), *filterfalse(os.path.lexists, sought)]
        return [each for each in named if belongs(each, self._top)]

    def _note_searches(self, paths: list[Path]) -> None:
        """Record the files that were not there, and what patterns and listed folders hold."""
        used = [Path(name) for name in self._found.files]
        for path in set(paths) - ignored(self._top, paths) - self._reads.written:
            wildcards = split(path)[1]
            if wildcards and wildcards != (ANY_DEPTH,):
                patterns = {path}
            elif wildcards or path.is_dir():
                inside = (each for each in used if each.parent == path or (wildcards and path.parent in each.parents))
                patterns = {path / f"*{each.suffix}" for each in inside if each.suffix not in ("", ".py")}
            else:
                if path.name not in sys.path:  # Import hooks have entries there that are no folders.
                    self._found.absent.add(str(path))
                continue
            self._found.listed |= {str(pattern): list(map(str, matching(pattern))) for pattern in patterns}

    def _inputs_of_product(self, path: Path) -> _Inputs | None:
        """Return what a file was made from if this run or an earlier one wrote it, and otherwise None."""
        with contextlib.suppress(OSError, ValueError, KernelFaultError):
            if (body := load_entry(_cache_entry(path))) is not None:
                names, compiled = json.loads(body)
                return _Inputs([Path(name) for name in names if os.path.isfile(name)], compiled)
            # A module may be new to git, and have been saved in an editor meanwhile.
            may_be_ours = path.suffix != ".py" or path in self._reads.written or not belongs(path, self._top)
            if self._is_from_this_run(path) and (may_be_ours or ignored(self._top, [path])):
                return _Inputs([], {})
        return None

    def _remember(self, product: Path) -> None:
        """Note that a run wrote a file, for a later run that finds it ready and so reads none of its inputs."""
        with contextlib.suppress(KernelFaultError):
            entry, is_compiled = _cache_entry(product), self._is_just_compiled(product)
            if is_compiled or not entry.exists():
                # The product itself stands in for sources that were generated, so that this is never empty.
                sources = [product, *(path for path in self._compiled if str(path) in self._found.files)]
                compiled = {str(path): _digest(path) for path in sources} if is_compiled else {}
                store_entry(entry, json.dumps([sorted(self._found.files), compiled]).encode())

    def _is_just_compiled(self, path: Path) -> bool:
        is_code = _is_library(path) or path.suffix in _CODE_SUFFIXES
        return is_code and bool(self._compiled) and self._is_from_this_run(path)

    def _is_from_this_run(self, path: Path) -> bool:
        return os.path.isfile(path) and self._started <= path.stat().st_mtime <= time.time()


def _digest(path: Path) -> str:
    try:
        return file_sha256(path)
    except KernelFaultError:
        return ""


def _is_library(path: Path) -> bool:
    return bool(_LIBRARY.fullmatch(path.name))


def _cache_entry(path: Path) -> Path:
    return default_folder() / "written" / sha256_of(os.fsencode(path) + file_sha256(path).encode())
