"""Import a problem or a solution, with other values for some of its module-level sizes."""

import ast
import contextlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

from kernelgate._problems.job import Scaled
from kernelgate._project.settings import InputError

_RESIZE = "__kernelgate_resize__"


def parse(path: Path) -> ast.Module:
    """Read a file without running any of it. Raise `InputError` unless it is Python."""
    try:
        return ast.parse(path.read_bytes(), str(path.absolute()))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path} is not Python: {error}") from None


def may_define(path: Path, name: str) -> bool:
    """Tell, without running a file, whether it could define a name: it mentions the name, or has `import *`."""
    nodes = ast.walk(parse(path))
    return any(getattr(node, key, None) in (name, "*") for node in nodes for key in ("name", "asname", "id"))


def literal_names(path: Path) -> list[str]:
    """Return the module-level names that are assigned a literal, and so depend on no other name."""
    return [
        name
        for statement in parse(path).body
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
        if not any(isinstance(node, ast.Name) for node in ast.walk(statement.value))
        for name in _assigned(statement)
    ]


def load(path: Path, module_name: str, scaled: Mapping[str, Scaled]) -> ModuleType:
    """Run a file as a module. A size is replaced as soon as it is assigned, so that those made from it follow."""

    def resize(name: str, value: object) -> object:
        # If the solution gives this name another value, it means something else there, such as the N of a tile.
        written, checked = scaled[name]
        return checked if type(value) is type(written) and value == written else value

    tree = parse(path)
    statements, tree.body = tree.body, []
    for statement in statements:
        tree.body.append(statement)
        for name in _assigned(statement):
            if name in scaled:
                tree.body += ast.parse(f"{name} = {_RESIZE}({name!r}, {name})").body
    module = sys.modules[module_name] = ModuleType(module_name)
    vars(module).update({"__file__": str(path.absolute()), _RESIZE: resize})
    exec(compile(tree, path.absolute(), "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def running_problem(path: Path) -> Iterator[None]:
    """Turn whatever a problem's code raises into an `InputError`, and keep what it prints from our output."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (InputError, KeyboardInterrupt, OSError):
        raise
    except BaseException as error:
        raise InputError(explain(error, path).partition("\n")[0]) from None


def explain(error: BaseException, path: Path) -> str:
    """Describe an exception, with the last line of a file that it passed through."""
    lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path.absolute())]
    where = f"{path.name}:{lines[-1]}" if lines else path.name
    return f"{where}: {type(error).__name__}: {error}".strip()


def _assigned(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    names = (node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]
