"""`kg.todo`: a blank in a declaration, which is refused until it is filled in."""

import ast
import linecache
import sys
from pathlib import Path
from types import CodeType
from typing import NoReturn

from kernelgate.receipts._text import abridged_lines
from kernelgate.references._errors import DeclarationError

_SHOWN_BLANKS = 40


def todo(what: str) -> NoReturn:
    """Mark a part of a declaration as still to be written. It raises an error that lists all such parts of the file."""
    caller = sys._getframe(1)
    file = caller.f_code.co_filename
    raise _refusal(file, _blanks(file) or [(caller.f_lineno, what)])


def require_filled(launcher: object) -> None:
    """Refuse a launcher that has a blank now, since the launcher might never run, or never reach that line."""
    code = getattr(launcher, "__code__", None)
    if isinstance(code, CodeType) and "todo" in code.co_names:
        lines, blanks = {line for _, _, line in code.co_lines()}, _blanks(code.co_filename)
        if any(line in lines for line, _ in blanks):
            raise _refusal(code.co_filename, blanks)


def _blanks(file: str) -> list[tuple[int, str]]:
    """List the line and the text of each call of `kg.todo` in a file."""
    linecache.checkcache(file)
    return sorted(
        (node.lineno, str(getattr(node.args[0], "value", "")))
        for node in ast.walk(ast.parse("".join(linecache.getlines(file))))
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) in ("kg.todo", "kernelgate.todo")
    )


def _refusal(file: str, blanks: list[tuple[int, str]]) -> DeclarationError:
    lines = abridged_lines([f"line {line}: {what}" for line, what in blanks], _SHOWN_BLANKS, "")
    # The receipt keeps the last line.
    last = f"{Path(file).name} is not filled in: replace each kg.todo, or delete its declaration"
    return DeclarationError("\n  ".join(["these are still to be filled in:", *lines]) + f"\n{last}")
