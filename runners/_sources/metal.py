"""A Metal source as one text, since the system's compiler reads no header of the user's and takes no command line."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._sources.comments import COMMENT_OR_LITERAL, uncommented
from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.options import command_words
from kernelgate.runners._sources.sources import Source

_INCLUDE = re.compile(r'\s*#\s*(?:include|import)\s*(["<])([^">]+)[">]\s*')
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b.*", re.MULTILINE)
_CONDITION = re.compile(r"\s*#\s*(if|endif)")
_MACRO = re.compile(r"-([DU])([^=]+)(?:=(.*))?", re.DOTALL)
_LANGUAGE = re.compile(r"-std=(?:macos-)?metal(\d\.\d)")
_WITHOUT_EFFECT = re.compile(r"-W.*|-w|-g.*|-O[23]")
_MOST_CHARACTERS = 64 << 20


class MetalText(NamedTuple):
    text: str
    language: str
    has_fast_math: bool


def without_constants(name: str) -> str:
    """Return a kernel's name without the function constants that a launcher gave it: `norm` for `norm(width=4)`."""
    return name.partition("(")[0]


def may_define(source: Source, name: str) -> bool:
    """Tell whether a source may have a kernel. It could be in a header that only the compiler finds."""
    return source.mentions(without_constants(name)) or source.has_unknown_code


def flattened(source: Source, language: str) -> MetalText:
    """Put a source's macros in front of it, and its headers into it. `language` is the default version."""
    start, has_fast_math = [], False
    for word in command_words(source.plain_options, source.base):
        if macro := _MACRO.fullmatch(word):
            value = "1" if macro[3] is None else macro[3]
            start.append(f"#define {macro[2]} {value}" if macro[1] == "D" else f"#undef {macro[2]}")
        elif version := _LANGUAGE.fullmatch(word):
            language = version[1]
        elif word in ("-ffast-math", "-fno-fast-math"):
            has_fast_math = word == "-ffast-math"
        elif word.startswith("-include="):
            start.append(f'#include "{word.partition("=")[2]}"')
        elif not _WITHOUT_EFFECT.fullmatch(word):
            taken = "-D, -U, -I, -include, -std=metal3.1, -ffast-math and -fno-fast-math"
            raise KernelFaultError(
                "compile-error", f"{source.path.name} cannot be built with {word}; Metal takes {taken}"
            )
    embedder, lines, size = _Embedder(source), [], 0
    for text in ("\n".join(start), source.text):
        for line in embedder.lines(source.path, text, (source.path,), is_certain=True):
            lines.append(line)
            if (size := size + len(line) + 1) > _MOST_CHARACTERS:
                raise KernelFaultError("compile-error", f"{source.path.name} is too large with its headers")
    return MetalText("\n".join([*lines, ""]), language, has_fast_math)


def _uncommented_in_place(text: str) -> str:
    """Replace each comment with a space, and keep the lines' numbers."""
    return COMMENT_OR_LITERAL.sub(lambda match: match["kept"] or " " + "\\\n" * match[0].count("\n"), text)


class _Embedder:
    """Replaces each #include of the user's by its file, and leaves the #if around it to the compiler."""

    def __init__(self, source: Source) -> None:
        self._source = source
        #: The headers with `#pragma once` that the compiler is sure to have read.
        self._read: set[Path] = set()

    def lines(self, path: Path, text: str, open_files: tuple[Path, ...], *, is_certain: bool) -> Iterator[str]:
        depth = 0
        yield f'#line 1 "{path.name}"'
        for number, line in enumerate(_ONCE.sub("", _uncommented_in_place(text)).split("\n"), 1):
            if condition := _CONDITION.match(line):
                depth += 1 if condition[1] == "if" else -1
            header = self._find(path, include) if (include := _INCLUDE.fullmatch(line)) else None
            if header is None:
                yield line
            else:
                yield from self._header(header, open_files, is_certain=is_certain and not depth)
            # The compiler skips the #line behind a header that it skips.
            if (header is not None or condition) and not line.endswith("\\"):
                yield f'#line {number + 1} "{path.name}"'

    def _header(self, path: Path, open_files: tuple[Path, ...], *, is_certain: bool) -> Iterator[str]:
        real = path.resolve()
        if real in self._read or real in open_files:
            return
        text = decode(self._source.headers[real])
        lines = self.lines(path, text, (*open_files, real), is_certain=is_certain)
        if not _ONCE.search(uncommented(text)):
            yield from lines
            return
        if is_certain:
            self._read.add(real)
        guard = f"KERNELGATE_{hashlib.sha256(os.fsencode(os.path.relpath(real, open_files[0]))).hexdigest()[:16]}"
        yield from (f"#ifndef {guard}", f"#define {guard}")
        yield from lines
        yield "#endif"

    def _find(self, includer: Path, include: re.Match[str]) -> Path | None:
        folders = [*([includer.parent] if include[1] == '"' else []), *self._source.include_folders]
        return next(
            (path for folder in folders if (path := folder / include[2]).resolve() in self._source.headers), None
        )
