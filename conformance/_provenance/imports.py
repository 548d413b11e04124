"""The modules of a project that a file imports, at any depth, and whether or not the import has happened yet."""

import ast
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, ModuleType

from kernelgate._project.git import belongs


class Imports:
    """Follows imports through a project.

    `loaded` has the files that each file was seen to run, which include those imported by a computed name.
    """

    def __init__(self, top: Path, loaded: Mapping[Path, set[Path]]) -> None:
        self._top = top
        self._loaded = loaded
        ours = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "kernelgate"]
        self._kernelgate_files = {
            Path(file).resolve() for module in ours if (file := getattr(module, "__file__", None))
        }
        # xdist copies pytest itself into the folder that it works in on another host.
        copied = (getattr(sys.modules.get(name), "__file__", None) for name in ("pytest", "_pytest"))
        self._pytest_folders = {Path(file).resolve().parent for file in copied if file}
        #: For each file that was visited, the top-level names by which it imports from the project.
        self.names: dict[Path, set[str]] = {}
        #: Files that were loaded, though no import of their loader names them.
        self.computed: set[Path] = set()
        self._direct: dict[Path, set[Path]] = {}
        self._locations: dict[str, list[Path]] = {}

    def transitive(self, files: Iterable[Path]) -> set[Path]:
        """Return these files and all that they import, at any depth."""
        found: set[Path] = set()
        pending = list(files)
        while pending:
            if (file := pending.pop()) not in found:
                found.add(file)
                if file not in self._direct:
                    named = self._in_project(self._imported(file))
                    computed = self._in_project(self._loaded.get(file, ())) - self._kernelgate_files - named
                    self._direct[file] = named | computed
                    self.computed |= computed
                pending += self._direct[file]
        return found

    def optional(self, file: Path, tree: ast.AST | None) -> set[Path]:
        """Return where Python would look in the project for what a file imports within a `try`."""
        tried = [node for node in ast.walk(tree) if isinstance(node, ast.Try)] if tree else []
        searched = (Path(entry).resolve() for entry in sys.path if tried and os.path.isdir(entry or "."))
        folders = [folder for folder in searched if belongs(folder, self._top)]
        modules = set()
        for level, name in (each for node in tried for part in node.body for each in named_imports(part)):
            parts = name.split(".")
            roots = [file.parents[min(level, len(file.parents)) - 1]] if level else folders
            modules |= {root.joinpath(*parts[: end + 1]) for root in roots for end in range(len(parts)) if name}
        return {path for module in modules for path in (module / "__init__.py", module.with_name(f"{module.name}.py"))}

    def files_of_globals(self, module: ModuleType) -> set[Path]:
        """Return the files that define the modules and functions among a module's globals, however they got there."""
        names = [
            vars(value).get("__file__") if isinstance(value, ModuleType) else value.__code__.co_filename
            for value in list(vars(module).values())
            if type(value) in (ModuleType, FunctionType) and not _is_from_kernelgate(value)
        ]
        return self._in_project(Path(name) for name in set(names) if name)

    def _in_project(self, files: Iterable[Path]) -> set[Path]:
        resolved = (file.resolve() for file in files if file.suffix == ".py" and file.is_file())
        return {file for file in resolved if belongs(file, self._top) and self._pytest_folders.isdisjoint(file.parents)}

    def _imported(self, file: Path) -> Iterator[Path]:
        for level, name in named_imports(parse(file)):
            first, *rest = name.split(".")
            if level:
                places = [file.parents[min(level, len(file.parents)) - 1] / first]
            elif first != "kernelgate" and first.isidentifier():
                places = self._locate(first) or [file.parent / first]
                if any(belongs(place.resolve(), self._top) for place in self._locate(first)):
                    self.names.setdefault(file, set()).add(first)
            else:
                continue
            for place in places:
                for depth in range(len(rest) + 1):
                    module = place.joinpath(*rest[:depth])
                    yield from (module / "__init__.py", module.with_name(f"{module.name}.py"))

    def _locate(self, name: str) -> list[Path]:
        """Find the paths of a top-level module or package, without the suffix. This imports nothing."""
        if name not in self._locations:
            try:
                spec = getattr(sys.modules.get(name), "__spec__", None) or importlib.util.find_spec(name)
            except (ImportError, ValueError):
                spec = None
            if spec is None:
                return []
            folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
            self._locations[name] = folders or [Path(spec.origin or name).with_suffix("")]
        return self._locations[name]


def parse(file: Path) -> ast.Module | None:
    """Parse a Python file, or return None if it cannot be read or parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def named_imports(tree: ast.AST | None) -> Iterator[tuple[int, str]]:
    """Yield each imported name that may be a module, after its number of leading dots."""
    if tree is None:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, ".".join(filter(None, (node.module, alias.name)))) for alias in node.names)
            if not node.module:
                yield node.level, ""
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "pytest_plugins":
            texts = (each.value for each in ast.walk(node.value) if isinstance(each, ast.Constant))
            yield from ((0, text) for text in texts if isinstance(text, str))
        elif isinstance(node, ast.Call) and node.args and isinstance(named := node.args[0], ast.Constant):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__", "importorskip") and isinstance(named.value, str):
                name = named.value.lstrip(".")
                yield len(named.value) - len(name), name


def _is_from_kernelgate(value: ModuleType | FunctionType) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(name).partition(".")[0] == "kernelgate"
