"""Find the functions that a launcher names in `lib` or `image`, so that one build of a source can hold them all.

This reads the launcher's source, and does not call it. A name that is missed here only costs another build.
"""

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from kernelgate._declare.kernel import Kernel
from kernelgate.runners._registry import CUDA, HIP_HOST_CODE, HOST_CODE

_Definition = ast.FunctionDef | ast.Lambda


def share_names(kernel: Kernel, siblings: Iterable[object]) -> None:
    """Record the functions that a kernel names. It shares one build with any earlier kernel that is built alike."""
    functions = [
        kernel.launcher,
        kernel.setup,
        *(each for fault in kernel.controls for each in (fault.launcher, fault.setup)),
    ]
    given = [
        {**kernel.op.parameters, **variant, **shape}
        for variant in kernel.variant_values.values()
        for shape in kernel.served
    ]
    builds = dict(kernel.builds)
    for backend, build in builds.items():
        if build.runner in (CUDA, HOST_CODE, HIP_HOST_CODE):
            others = (each.builds.get(backend) for each in siblings if isinstance(each, Kernel))
            builds[backend] = next((other for other in others if other == build), build)
            builds[backend].wanted.update(_named_in(build.runner.arguments[0], filter(None, functions), given))
    kernel.builds = builds


def _named_in(holder: str, functions: Iterable[Callable[..., Any]], given: Sequence[Mapping[str, Any]]) -> set[str]:
    """Return the names in `holder.NAME` and `holder[NAME]`. `given` has the arguments of each call that may come."""
    names: set[str] = set()
    seen: set[object] = set()
    pending = list(functions)
    while pending:
        function, fixed = _unwrapped(pending.pop())
        if not isinstance(function, FunctionType) or (key := (function, id(fixed) if fixed else None)) in seen:
            continue
        seen.add(key)
        scope = _scope(function)
        for node in _nodes(function):
            if isinstance(node, ast.Attribute) and _is_name(node.value, holder):
                names.add(node.attr)
            elif key_node := _key(node, holder):
                names.update(_values(key_node, function, [{**scope, **each, **fixed} for each in given]))
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                is_passed = any(_is_name(each, holder) for each in (*node.args, *(k.value for k in node.keywords)))
                helper = scope.get(node.func.id, function.__globals__.get(node.func.id))
                pending += [helper] if is_passed and callable(helper) else []
    return {name for name in names if not name.startswith("__") or not name.endswith("__")}


def _unwrapped(function: Any) -> tuple[Any, dict[str, Any]]:
    """Look through partials and decorators. Return the function, and the arguments that the partials fix."""
    fixed: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        function, fixed = function.func, function.keywords | fixed
    return inspect.unwrap(function), fixed


def _scope(function: FunctionType) -> dict[str, Any]:
    """Return a function's closure and its defaults."""
    scope = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            scope[name] = cell.cell_contents
    parameters = inspect.signature(function).parameters.values()
    return scope | {each.name: each.default for each in parameters if each.default is not each.empty}


def _nodes(function: FunctionType) -> Iterator[ast.AST]:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    for definition in _definitions("".join(linecache.getlines(code.co_filename))).get(code.co_firstlineno, ()):
        yield from ast.walk(definition)


@functools.lru_cache(maxsize=8)
def _definitions(text: str) -> dict[int, list[_Definition]]:
    """Index a file's functions by their first lines, which are those of their decorators."""
    found: dict[int, list[_Definition]] = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, _Definition):
                first = (getattr(node, "decorator_list", None) or [node])[0]
                found.setdefault(first.lineno, []).append(node)
    return found


def _key(node: ast.AST, holder: str) -> ast.expr | None:
    """Return the NAME of `holder[NAME]` or of `getattr(holder, NAME)`."""
    if isinstance(node, ast.Subscript) and _is_name(node.value, holder):
        return node.slice
    if isinstance(node, ast.Call) and _is_name(node.func, "getattr") and node.args[1:]:
        return node.args[1] if _is_name(node.args[0], holder) else None
    return None


def _values(node: ast.expr, function: FunctionType, scopes: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Evaluate an expression that calls nothing, in each scope that has all its variables."""
    if isinstance(node, ast.IfExp):
        yield from _values(node.body, function, scopes)
        yield from _values(node.orelse, function, scopes)
    elif not any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(node)):
        code = compile(ast.Expression(node), "<name>", "eval")
        own = set(code.co_names) & set(function.__code__.co_varnames)
        for scope in (each for each in scopes if own <= each.keys()):
            with contextlib.suppress(Exception):
                if isinstance(value := eval(code, function.__globals__, dict(scope)), str):
                    yield value


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
