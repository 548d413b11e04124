"""Learn which headers a compiler reads beyond those that a source names directly."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelgate.runners._compilers.cache import Compiled, cached_by, default_folder
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.includes import include_operands, plain_name
from kernelgate.runners._sources.macro_probe import names_in, printing_names, probe_of, probe_options
from kernelgate.runners._sources.mirror import mirrored
from kernelgate.runners._sources.sources import Source

#: A pattern for the environment variables that Intel's compiler and driver read.
INTEL_VARIABLES = r"IGC_\w+|(NEO_)?Inject\w+BuildOptions"
# Each round finds at least one more header. Only `__COUNTER__` and its like could go on for ever.
_MOST_ROUNDS = 200


def follow_macros(source: Source, cache: Path, key: object, compile: Callable[[Source], object]) -> None:
    """Have a compiler say what each `#include MACRO` names, and add those headers to the source.

    `compile` raises `CompileError` with its log. It sees only the headers that are known, so it stops at the first
    new one, and is asked again. If it never reaches the end, the source keeps `has_unknown_code`.
    """

    def probe() -> Compiled:
        with mirrored(source, probe_of(source.text), probe_options(source.plain_options), printing_names) as mirror:
            try:
                compile(mirror)
            except CompileError as error:
                names, is_complete = names_in(error.log)
                return b"", (sorted(names), is_complete)
        return b"", ([], False)

    for _ in range(_MOST_ROUNDS if source.macro_includers else 0):
        probe_key = ("macro names", source.known_digest, key)
        _, (names, is_complete) = probe() if source.reads_unkeyed_files else cached_by(cache, probe_key, probe)
        before = source.header_spellings
        source.learn(macro_names=tuple(sorted({*source.learned.macro_names, *names})))
        if source.header_spellings == before:
            source.learn(has_all_names=is_complete and not _escapes_the_mirror(source))
            return


def add_shadowing_headers(source: Source, toolkit: Sequence[str], release: str) -> None:
    """Add the project's files that a header of the toolkit would include in place of the toolkit's own."""
    if source.includes_other_headers:
        names = _included_by(tuple(toolkit), release)
        folders = [folder for folder in source.search_folders if str(folder) not in toolkit and folder.is_dir()]
        candidates = (folder / name for folder in folders for top in _listed(folder) for name in names.get(top, ()))
        source.learn(more_headers=tuple(sorted(path for path in candidates if os.path.isfile(path))))


def _escapes_the_mirror(source: Source) -> bool:
    """Tell whether an absolute name leads to a header with an `#include MACRO`, which then prints nothing."""
    options = tuple(f"-I{folder}" for folder in source.search_folders)
    headers = (Source(path, options, source.base, text_suffixes=(path.suffix,)) for path in source.absolute_headers)
    return any(header.macro_includers for header in headers)


@functools.cache
def _included_by(toolkit: tuple[str, ...], release: str) -> dict[str, list[str]]:
    """Return every name that a toolkit's headers include, by its first part."""

    def search() -> Compiled:
        files = (path for folder in toolkit for path in Path(folder).rglob("*") if path.is_file())
        lines = (line for path in files for line in re.findall(rb"#\s*include.*", path.read_bytes()))
        by_first: dict[str, list[str]] = {}
        for name in set(filter(None, map(plain_name, include_operands(decode(b"\n".join(set(lines))))))):
            by_first.setdefault(name.partition("/")[0], []).append(name)
        return b"", by_first

    return dict(cached_by(default_folder(), ("toolkit includes", toolkit, release), search)[1])


def _listed(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
