"""Find in a module's text the calls that use files, since Python's audit hooks do not report them all."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

# The names of functions that may read a file, load code or start a program.
_READING = re.compile(
    r"(?i:.*(load|open|(?<!th)read|file|glob(?!al)|import).*)|run_path|run_module|exec|CDLL|PyDLL|memmap|listdir"
    r"|scandir|iterdir|walk|run|call|check_call|check_output|system|connect|get_data|genfromtxt|parse|exists"
)
_NATIVE_OPEN = re.compile(r"(jit\.load|from_file|load_file|load_package|safe_open|h5py\.File)$")
_EXISTS = re.compile(r"\b(exists|isfile|is_file)$")
# How many assignments are followed to find a path.
_MOST_STEPS = 4


def reading_calls(tree: ast.AST | None) -> Iterator[ast.Call]:
    """Yield each call whose name suggests that it reads a file, loads code or starts a program."""
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Call):
            names = [getattr(each, "attr", None) or getattr(each, "id", "") for each in (node.func, *node.args[:1])]
            if _READING.fullmatch(names[-1] if names[0] == "partial" else names[0]):
                yield node


def opened_natively(file: Path, tree: ast.AST | None) -> set[Path]:
    """Return the paths that a module may open in native code."""
    return _paths_in_calls(file, tree, _NATIVE_OPEN)


def tested_for_existence(file: Path, tree: ast.AST | None) -> set[Path]:
    """Return the paths whose existence a module may test."""
    return _paths_in_calls(file, tree, _EXISTS)


def _paths_in_calls(file: Path, tree: ast.AST | None, function: re.Pattern[str]) -> set[Path]:
    """Take the strings in each call of a function as a path, beside the module and in the current folder."""
    calls = [call for call in reading_calls(tree) if function.search(ast.unparse(call.func))]
    if tree is None or not calls:
        return set()
    assignments = (node for node in ast.walk(tree) if isinstance(node, ast.Assign))
    values = {node.targets[0].id: node.value for node in assignments if isinstance(node.targets[0], ast.Name)}

    def strings(node: ast.AST, inside: frozenset[str] = frozenset()) -> list[str]:
        if isinstance(node, ast.Constant):
            return [node.value] if isinstance(node.value, str) and node.value.isprintable() else []
        if isinstance(node, ast.Name) and node.id in values and node.id not in inside and len(inside) < _MOST_STEPS:
            return strings(values[node.id], inside | {node.id})
        return [text for child in ast.iter_child_nodes(node) for text in strings(child, inside)]

    names = {name for parts in map(strings, calls) if parts for name in (*parts, "/".join(parts))}
    return {Path(os.path.realpath(folder / name)) for name in names for folder in (file.parent, Path.cwd())}
