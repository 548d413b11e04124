"""Find the files that declare kernels, by reading them and never running them.

A receipt lists all the kernels of each file that its run collected, selected or not. To find files that no run
collected, `verify` reads the Python files that git does not ignore, and runs none. It follows imports, aliases and
helper functions to `kg.kernel`, `kg.collective` and `kg.valid`. A `contract_*.py` that mentions kernelgate always needs
a run.

Reading has limits. It does not enter submodules, or follow `exec` or a helper that is installed elsewhere. It misses a
kernel with a computed name that only some machines declare, when no receipt comes from such a machine. Where it takes a
file for a declaration wrongly, `exclude` that file.

In this module, a *declarer* is a name that may declare a kernel when it is called: one of those three functions, an
alias of a declarer, or a function that mentions one.
"""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelgate._project.git import files_under
from kernelgate._provenance.imports import named_imports, parse

_OURS = "kernelgate"
_DECORATORS = ("kernel", "collective")
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t](?:[^\n(\\]|\\\r?\n|\([^)]*\))*", re.MULTILINE)
_WORD = re.compile(rb"\w+")
# Modules that import each other would otherwise make ever longer names.
_MOST_DOTS = 5
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass
class DeclaringFile:
    """What reading a file shows of its kernels."""

    #: False for a file that only looks as if it might declare some.
    declares: bool = False
    #: The kernels whose names can be read from the source.
    names: list[str] = field(default_factory=list)
    #: Whether it has others, such as those that a loop or a helper declares.
    has_unnamed: bool = False


def declaring_files(root: Path) -> dict[str, DeclaringFile]:
    """Return the files below `root` that declare kernels or may do so, by relative name."""
    imported: dict[str, set[str]] = {}
    found: dict[str, DeclaringFile] = {}
    mentioning = set()
    for name in files_under(root):
        if name.endswith(".py") and (data := _read(root / name)) is not None:
            imported[name] = {word.decode() for word in _WORD.findall(b" ".join(_IMPORT.findall(data)))}
            if _OURS.encode() in data:
                mentioning.add(name)
                if Path(name).name.startswith("contract_"):
                    found[name] = DeclaringFile()
    # Modules go by the last part of their names, since only a run knows what is on sys.path.
    exports = {_OURS: {*_DECORATORS, "valid"}}
    trees: dict[str, ast.Module | None] = {}
    # Read the files that mention us, then those that import a module with a new declarer, until there is none.
    pending = mentioning
    while pending:
        grown = set()
        for name in sorted(pending):
            path = root / name
            if name not in trees:
                trees[name] = parse(path)
            if (tree := trees[name]) is None:
                if _OURS in imported[name]:
                    found[name] = DeclaringFile()
                continue
            module = _Module(tree, exports, path.parent.name)
            if module.found.declares:
                found[name] = module.found
            stem = path.parent.name if path.stem == "__init__" else path.stem
            if stem != _OURS and (new := module.declarers - exports.setdefault(stem, set())):
                exports[stem] |= new
                grown.add(stem)
        pending = {
            name for name, words in imported.items() if not grown.isdisjoint(words) or _package_of(name, root) in grown
        }
    return dict(sorted(found.items()))


def _package_of(name: str, root: Path) -> str:
    """Return the package that `from . import helper` in a file imports from without naming it."""
    folder = name.rpartition("/")[0]
    return folder.rpartition("/")[2] or root.name


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf") if path.is_file() else None
    except OSError:
        return _OURS.encode()  # It may hold anything.


class _Module:
    """One file's kernels and declarers. `exports` has the declarers of other modules, by module."""

    def __init__(self, tree: ast.Module, exports: Mapping[str, set[str]], package: str) -> None:
        self._exports = exports
        self._package = package
        #: The local names of our own decorators.
        self._decorators: set[str] = set()
        self.found = DeclaringFile()
        self.declarers: set[str] = set()
        self._block([each for each in tree.body if isinstance(each, ast.Import | ast.ImportFrom)], in_loop=False)
        # A function may use a declarer that is defined further down, so repeat until no new one turns up.
        while True:
            count = len(self.declarers)
            self.found = DeclaringFile()
            self._block(tree.body, in_loop=False)
            if len(self.declarers) == count:
                break

    def _block(self, statements: list[ast.stmt], in_loop: bool) -> None:
        for statement in statements:
            if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
                self._definition(statement, in_loop)
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement)
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                self._assignment(statement)
            elif not (isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"):
                self._other(statement, in_loop or isinstance(statement, ast.For | ast.While))

    def _other(self, node: ast.AST, in_loop: bool) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._block([child], in_loop)
            elif isinstance(child, ast.ExceptHandler | ast.match_case):
                self._other(child, in_loop)
            elif self._mentions(child):
                self.found.declares = self.found.has_unnamed = True

    def _definition(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, in_loop: bool) -> None:
        calls = [
            each for each in node.decorator_list if isinstance(each, ast.Call) and _dotted(each) in self._decorators
        ]
        if calls or any(map(self._mentions, node.decorator_list)):
            self.found.declares = True
            is_innermost = calls and calls[0] is node.decorator_list[-1]
            if is_innermost and not in_loop and (name := _kernel_name(node.name, calls[0])) is not None:
                self.found.names.append(name)
            else:
                self.found.has_unnamed = True
        elif not isinstance(node, ast.ClassDef):
            if self._mentions(node):
                self.declarers.add(node.name)
        elif self._mentions(node):
            methods = [each for each in node.body if isinstance(each, _FUNCTIONS)]
            self.declarers.update(f"{node.name}.{method.name}" for method in methods)
            if any(method.name.startswith("__") and self._mentions(method) for method in methods):
                self.declarers.add(node.name)
            self._block(node.body, in_loop=True)

    def _assignment(self, node: ast.Assign | ast.AnnAssign) -> None:
        if node.value is None:
            return
        assigned = node.targets if isinstance(node, ast.Assign) else [node.target]
        targets = [name for each in assigned if (name := _dotted(each))]
        if _imports_us(node.value):
            for target in targets:
                self._bind_ours(target)
        elif not isinstance(node.value, ast.Lambda) and self._calls(node.value):
            self.found.declares = self.found.has_unnamed = True
        elif self._mentions(node.value):
            self.declarers.update(targets)
        if source := _dotted(node.value):
            for target in targets:
                self._bind(target, source, set(self.declarers))

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            local = alias.asname or alias.name
            self._bind(local, "", self._exports.get(alias.name.rpartition(".")[2], set()))
            if isinstance(node, ast.Import):
                if alias.name == _OURS or (alias.name.startswith(f"{_OURS}.") and not alias.asname):
                    self._bind_ours(alias.asname or _OURS)
                continue
            names = self._exports.get(node.module.rpartition(".")[2] if node.module else self._package, set())
            if alias.name == "*":
                self.declarers |= names
            else:
                self._bind(local, alias.name, names)
            if node.module == _OURS and alias.name in _DECORATORS:
                self._decorators.add(local)

    def _bind_ours(self, local: str) -> None:
        self._bind(local, "", self._exports[_OURS])
        self._decorators.update(f"{local}.{name}" for name in _DECORATORS)

    def _bind(self, local: str, source: str, names: set[str]) -> None:
        """Record that `local` is another name for `source`, if that or an attribute of it is among the `names`."""
        prefix = f"{source}." if source else ""
        bound = {f"{local}.{name.removeprefix(prefix)}" for name in names if name.startswith(prefix)}
        self.declarers |= {name for name in bound if name.count(".") <= _MOST_DOTS}
        if source in names:
            self.declarers.add(local)

    def _mentions(self, node: ast.AST) -> bool:
        """Return whether code names a declarer, taking in any imports on the way."""
        for inner in ast.walk(node):
            if isinstance(inner, ast.Import | ast.ImportFrom):
                self._import(inner)
            elif isinstance(inner, ast.Name | ast.Attribute | ast.Call) and _dotted(inner) in self.declarers:
                return True
        return False

    def _calls(self, node: ast.AST) -> bool:
        """Return whether code calls a declarer, directly or through `map`."""
        calls = [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]
        return any(self._mentions(call if _dotted(call.func) == "map" else call.func) for call in calls)


def _imports_us(node: ast.AST) -> bool:
    """Return whether it is a call that imports us, such as `pytest.importorskip("kernelgate")`."""
    return isinstance(node, ast.Call) and (0, _OURS) in named_imports(node)


def _dotted(node: ast.AST) -> str | None:
    """Return "a.b" for `a.b`, `a().b` and `getattr(a, "b")`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := _dotted(node.value)) else None
    if not isinstance(node, ast.Call):
        return None
    called = _dotted(node.func)
    if called == "getattr" and len(node.args) > 1 and isinstance(node.args[1], ast.Constant):
        return f"{_dotted(node.args[0])}.{node.args[1].value!s}"
    return called


def _kernel_name(function: str, call: ast.Call) -> str | None:
    """Return the name that a decorator's call gives its kernel, or None if only a run can tell."""
    given = [keyword.value for keyword in call.keywords if keyword.arg in ("name", None)]
    if not given:
        return function
    if len(given) == 1 and isinstance(given[0], ast.Constant) and isinstance(given[0].value, str):
        return given[0].value.replace("[", "(").replace("]", ")")
    return None
