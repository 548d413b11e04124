"""Explain the use of a symbol that none of a kernel's sources defines, and guess which file does."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgate.runners._images.symbols import name_of, unqualified_name
from kernelgate.runners._sources.compile_commands import DatabaseError, listed_files
from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.functions import functions_in
from kernelgate.runners._sources.sources import HOST_SUFFIXES, Source


def why_missing(symbol: str, sources: Sequence[Source]) -> str:
    """Say what to add. Only a function's file is looked for."""
    name = name_of(symbol)
    home = next(_defining(unqualified_name(name), sources), None)
    file = f"the file that does, perhaps {os.path.relpath(home, sources[0].base)}," if home else "the file that does"
    advice = f"add {file} to source=, or its library to options="
    return f"the host code uses {name}, which none of its sources defines; {advice}"


def _defining(function: str, sources: Sequence[Source]) -> Iterator[Path]:
    """Yield the files that seem to define a function: those beside a source, and then those of its project."""
    files = [path for source in sources for path in sorted(source.path.parent.iterdir())]
    with contextlib.suppress(DatabaseError):
        files += [path for source in sources if source.project for path in listed_files(source.project.database)]
    own = {source.path for source in sources}
    for path in (path for path in dict.fromkeys(files) if path.suffix in (".cu", *HOST_SUFFIXES) and path not in own):
        with contextlib.suppress(OSError):
            text = decode(path.read_bytes())
            if function in text and any(each.name == function and each.has_body for each in functions_in(text)):
                yield path
