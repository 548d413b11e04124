"""The files that differ from a revision, and the kernels that they affect. When in doubt, a kernel is affected.

`--kg-changed=REV` compares the working tree with the merge base of REV and `HEAD`, so what REV gained since you
branched does not count. A shallow clone with no merge base compares with REV itself. Committed, staged, unstaged and
untracked files all count. Your other tests run as usual. On the branch that REV names, only uncommitted edits are
changes, so after a merge give the commit before it.

A kernel runs in these cases:

- Something that makes its receipt stale has changed, or the kernel in its `replaces=`. New and deleted files count,
  such as a header that shadows another.
- A lock file, a requirements file or settings above it changed: `pyproject.toml`, `pytest.ini`, `pytest.toml`,
  `tox.ini` or `setup.cfg`.
- With `unlaunched = "error"`, a changed module named its source.
- Anything changed, and its modules may read files when they run, as through `open`, `np.load`, `import_module`,
  `subprocess.run`, or a loaded library or extension.
- Its dependencies cannot be known. That holds for a PyTorch kernel with no `covers=`, `kg.valid` of a function, a
  header named through a macro, `#include_next` or an option such as `-isystem`, a source that git ignores or that lies
  outside the repository, and a file marked `assume-unchanged` or `skip-worktree`.

This is decided from the code's text, before anything runs. It misses a new compiler, and a file that a package reads
under a name which the project's code never spells. `verify` still finds the older receipt stale for that file.

If no kernel is affected, pytest says so and exits 0. `verify` refuses that empty receipt, unless a policy or
`--require` applies and other receipts cover every kernel. An unknown REV, or a folder outside git, is a usage error.
"""

import ast
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelgate._declare.declared import Declared
from kernelgate._declare.kernel import Kernel
from kernelgate._project.git import changed_since, files_under, read_at, top_of
from kernelgate._project.globs import matches_any
from kernelgate._project.packages import names_versions
from kernelgate._project.settings import FILE, InputError
from kernelgate._provenance.file_calls import reading_calls
from kernelgate._provenance.imports import parse
from kernelgate._provenance.records import PinnedContract, Tree
from kernelgate.receipts._format.contracts import Declaration
from kernelgate.runners._compilers.objects import link_options
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.options import SEARCH_VARIABLES
from kernelgate.runners._sources.sources import Source

_SETTINGS = (FILE, "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "tox.ini", "setup.cfg")
_DIRECTIVE = re.compile(r"^[ \t]*#.*include.*", re.MULTILINE)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# The collection does not see what these read, even at the top of a module.
_LOADS_CODE = re.compile(r"DLL|(?<!np\.)(?<!json\.)(?<!tomllib\.)\bload|subprocess|system|partial")
_QUOTED = re.compile(r'["<]([^">\n\0]+)[">]')


class ChangedFiles(NamedTuple):
    """The commit that is compared with, and the files that differ from it, relative to pytest's root folder."""

    base: str
    #: As bytes, since execnet cannot send a name that is not UTF-8 as text.
    files: list[bytes]


def changes_since(revision: str, root: Path) -> ChangedFiles:
    """Find the files that differ from a revision. Raise `InputError` if there is no such revision."""
    top = top_of(root)
    base, names = changed_since(revision, root)
    return ChangedFiles(base, [os.fsencode(os.path.relpath(top / name, root)) for name in sorted(names)])


class Changes:
    """Decides which kernels a set of changed files affects."""

    def __init__(self, root: Path, changed: ChangedFiles, tree: Tree | None) -> None:
        self._root = root
        self._top = top_of(root)
        self._base = changed.base
        self._changed = {self._path(os.fsdecode(name)) for name in changed.files}
        deleted = {_name_in_code(path) for path in self._changed if not os.path.exists(path)}
        self._deleted_names = "|".join(map(re.escape, deleted))
        self._seen_by_git = {self._top / name for name in files_under(self._top)}
        self._reads_unseen = functools.cache(_reads_unseen)
        declarations = tree.declarations if tree else []
        self._untouched = {
            kernel.id
            for declaration in declarations
            if not self.affect_declaration(declaration) and not self._may_read_a_change(declaration)
            for kernel in declaration.kernels
        }

    def affect(self, declared: Declared, record: PinnedContract, *, counts_launchers: bool) -> bool:
        """Tell whether a kernel must run again.

        `counts_launchers` is for a check that also depends on what other declarations launch from the same source.
        """
        pinned = {Path(pin.name): pin.kind for pin in record.pins}
        return (
            record.contract.id not in self._untouched
            or "source" not in pinned.values()
            or self._any_changed(pinned)
            # It is ignored, or lies outside the repository.
            or any(self._seen_by_git.isdisjoint((path, *path.parents)) for path in pinned)
            or (isinstance(declared, Kernel) and self._affect_headers(declared))
            or (counts_launchers and any(self._was_named(path) for path in pinned if path.suffix != ".py"))
        )

    def affect_declaration(self, declaration: Declaration) -> bool:
        """Tell whether a file may have declared something else before the change."""
        file = self._path(declaration.file)
        names = (*declaration.files, *declaration.absent, *declaration.symlinks)
        settings = (folder / name for folder in (self._root, *file.parents) for name in _SETTINGS)
        if self._any_changed([*map(self._path, names), *settings]):
            return True
        if any(matches_any(self._path(pattern), self._changed) for pattern in declaration.listed):
            return True
        # No pin names a module or a table that is gone, and the code may go on without it.
        code = (_read_text(self._path(name)) for name in declaration.files if name.endswith(".py"))
        mention = rf"(?<!\w)(?:{self._deleted_names})(?!\w)"
        return bool(self._deleted_names) and any(re.search(mention, text) for text in code)

    def _may_read_a_change(self, declaration: Declaration) -> bool:
        """Tell whether a change may be to a package or a file that the declaration's code uses only when it runs."""
        above = self._path(declaration.file).parents
        versions = (path for path in self._changed if names_versions(path) and path.name != FILE)
        folders = (path.parent.parent if path.parent.name == "requirements" else path.parent for path in versions)
        if any(folder in above for folder in folders):
            return True
        modules = [self._path(name) for name in declaration.files if name.endswith(".py")]
        if not self._changed or any(map(self._reads_unseen, modules)):
            return bool(self._changed)
        # It may hand a file's name to a function of any name.
        code = "\n".join(map(_read_text, modules))
        return any(path.name in code for path in self._changed if not Source(path, (), path).is_text)

    def _affect_headers(self, kernel: Kernel) -> bool:
        """Tell whether a header without a pin may have changed: one that is gone, or that a macro names."""
        if not kernel.has_source and not kernel.covers:
            return True
        sources = [Source(path, (), kernel.file.parent) for path in kernel.covers]
        sources += [source for backend in kernel.builds for source in kernel.sources(backend)]
        if any(source.project and self._any_changed([source.project.database]) for source in sources):
            return True
        # A library that it links is built from files that nothing names.
        if kernel.calls_host_code and not kernel.covers and any(map(link_options, sources)):
            return True
        for source in sources:
            source.learn_environment(SEARCH_VARIABLES)
        try:
            if any(source.hides_headers or self._any_changed(_header_candidates(source)) for source in sources):
                return True
        except KernelFaultError:
            return True
        return kernel.replaces is not None and self._affect_headers(kernel.replaces)

    def _any_changed(self, paths: Iterable[Path]) -> bool:
        """Tell whether a path or a folder above it changed. git lists a submodule or a symlink, and not its files."""
        return any(not self._changed.isdisjoint((path, *path.parents)) for path in paths)

    def _was_named(self, source: Path) -> bool:
        """Tell whether a changed module mentioned this source before the change."""
        try:
            return source.name in self._former_code
        except InputError:
            return True

    @functools.cached_property
    def _former_code(self) -> str:
        """The text of the changed modules before the change."""
        modules = (path for path in self._changed if path.suffix == ".py" and path.is_relative_to(self._top))
        return "\n".join(decode(read_at(self._base, path, self._top) or b"") for path in modules)

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self._root / name))


def _header_candidates(source: Source) -> Iterator[Path]:
    """Yield each path at which the compiler may look for one of a source's headers."""
    names = {name for line in _DIRECTIVE.findall(source.code) for name in _QUOTED.findall(line)}
    names.update(source.prefixes)
    for folder in {*source.search_folders, *(header.parent for header in source.headers)}:
        for name in names:
            yield from (Path(os.path.normpath(folder / name)), (folder / name).resolve())


def _reads_unseen(module: Path) -> bool:
    """Tell whether a module may read files that the collection does not see: in a function, or as a conftest.py."""
    tree = parse(module)
    functions = [each for each in ast.walk(tree) if isinstance(each, _FUNCTIONS)] if tree else []
    later = {call for function in functions for call in reading_calls(function)}
    return any(
        call in later or module.name == "conftest.py" or _LOADS_CODE.search(ast.unparse(call.func))
        for call in reading_calls(tree)
    )


def _name_in_code(path: Path) -> str:
    """Return the name by which Python code would import or open a file."""
    if path.name == "__init__.py":
        return path.parent.name
    return path.stem if path.suffix == ".py" else path.name


def _read_text(path: Path) -> str:
    return decode(path.read_bytes()) if path.is_file() else ""
