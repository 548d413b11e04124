"""A scan of C++ text for the functions that it declares.

It reads no macro and no #if, so what it finds is a guess that a compiler must confirm.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernelgate.runners._sources.comments import LITERAL
from kernelgate.runners._sources.includes import uncommented_lines

_TOKEN = re.compile(r"(\w+)\s*\(|[(){};]")
_NAMESPACE = re.compile(r"\bnamespace\b\s*([\w:]*)[^=]*$")
_LINKAGE = re.compile(r'\bextern\s*""\s*$')
# Before a name, these show a call in an initialiser, or a member of a class.
_NOT_A_DECLARATION = re.compile(r"(=|::|\.|->)\s*$")
_TEMPLATE = re.compile(r"\btemplate\s*<((?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*)")
_BODY = re.compile(r"[^;{]*\{")


@dataclass(frozen=True)
class DeclaredFunction:
    """A function at namespace scope. `parameters` are as written, without their default values."""

    name: str
    namespaces: tuple[str, ...]
    parameters: tuple[str, ...]
    defaults: int
    is_template: bool
    #: Whether it is a template with a parameter that has no default.
    needs_arguments: bool
    has_body: bool


@functools.lru_cache(maxsize=256)
def functions_in(text: str) -> tuple[DeclaredFunction, ...]:
    """List the functions that a file declares outside classes and other functions."""
    lines = (line for line in uncommented_lines(text) if not line.lstrip().startswith("#"))
    return tuple(_scan(LITERAL.sub('""', "\n".join(lines))))


def _scan(code: str) -> Iterator[DeclaredFunction]:
    #: For each open brace, its namespace, which may be "", or None if it opens anything else.
    scopes: list[str | None] = []
    statement = depth = 0
    opened: re.Match[str] | None = None
    for token in _TOKEN.finditer(code):
        mark = token[0][-1]
        if mark == "(":
            if depth == 0:
                opened = token if token[1] and None not in scopes else None
            depth += 1
        elif mark == ")":
            depth = max(depth - 1, 0)
            if depth == 0 and opened and not _NOT_A_DECLARATION.search(before := code[statement : opened.start()]):
                written = [each.partition("=") for each in _split(code[opened.end() : token.start()])]
                head = _TEMPLATE.search(before)
                yield DeclaredFunction(
                    name=opened[1],
                    namespaces=tuple(part for scope in scopes for part in (scope or "").split("::") if part),
                    parameters=tuple(" ".join(parameter.split()) for parameter, _, _ in written),
                    defaults=sum(bool(equals) for _, equals, _ in written),
                    is_template=head is not None,
                    needs_arguments=head is not None and not all("=" in each for each in _split(head[1])),
                    has_body=bool(_BODY.match(code, token.end())),
                )
        elif depth == 0:
            if mark == "{":
                scopes.append(_opened_namespace(code[statement : token.start()]))
            elif mark == "}" and scopes:
                scopes.pop()
            statement = token.end()


def _opened_namespace(before: str) -> str | None:
    if named := _NAMESPACE.search(before):
        return named[1]
    return "" if _LINKAGE.search(before) else None


def _split(parameters: str) -> list[str]:
    """Split a list of parameters at the commas that no bracket encloses."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"<<|->|[(<{\[\]}>),]", parameters):
        if mark[0] in ("(", "<", "{", "["):
            depth += 1
        elif mark[0] in (")", ">", "}", "]"):
            depth = max(depth - 1, 0)
        elif mark[0] == "," and depth == 0:
            parts.append(parameters[start : mark.start()])
            start = mark.end()
    return [part for part in (*parts, parameters[start:]) if part.strip()]


def is_name(text: str) -> bool:
    """Tell whether a launcher's text may be a C++ name, so that writing it into a file harms no other line."""
    is_paired = all(text.count(opening) == text.count(closing) for opening, closing in ("()", "<>", "[]"))
    return is_paired and bool(re.fullmatch(r"(::)?[A-Za-z_][\w:<>()\[\],*&+.' -]*", text))
