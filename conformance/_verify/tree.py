"""The working tree, compared with what receipts recorded of it."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import UNSET

from kernelgate._project.compile_commands import why_flags_differ
from kernelgate._project.git import belongs, ignored, top_of
from kernelgate._project.globs import matching
from kernelgate._project.packages import Versions
from kernelgate._project.settings_digest import settings_digests
from kernelgate._verify.receipt import Receipt
from kernelgate.receipts._format.contracts import Contract, Declaration
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.includes import include_operands, plain_name
from kernelgate.runners._sources.sources import Learned, Source

_CHANGED = "has changed since the run"
_MOST_TEXT_BYTES = 64 << 20
_DIRECTIVE = re.compile(rb"(?i)include|import|embed")


class _Scan(NamedTuple):
    """A source's headers in the project, and the files that name one through a macro that was not followed."""

    headers: list[str]
    unfollowed: list[str]


class ProjectFiles:
    """Reads each file once, however many receipts name it."""

    def __init__(self, receipts: Sequence[Receipt]) -> None:
        self._receipts = {os.path.abspath(receipt.name) for receipt in receipts}
        self._change = functools.cache(_change)
        self._include_lines = functools.cache(_read_include_lines)
        self._settings = functools.cache(settings_digests)
        self._versions = functools.cache(Versions)
        self._version_change = functools.cache(lambda root, name, version: self._versions(root).change(name, version))
        self._scanned: dict[tuple[object, ...], _Scan] = {}

    def change(self, receipt: Receipt, name: str, digest: str) -> str | None:
        """Say how a file differs from its recorded hash, or return None if it does not."""
        if (path := receipt.path(name)) is None:
            return "lies outside the project"
        return self._change(path, digest)

    def declaration_changes(self, receipt: Receipt, declaration: Declaration) -> Iterator[tuple[str, str]]:
        """Yield each file that may make a declaring file declare something else today, with how it changed."""
        assert receipt.root is not None
        for name, digest in declaration.files.items():
            if how := self.change(receipt, name, digest):
                yield name, how
        for name in declaration.absent:
            if os.path.isfile(receipt.path(name) or ""):
                yield name, "is new since the run"
        for name, target in declaration.symlinks.items():
            if os.path.realpath(receipt.path(name) or os.devnull) != receipt.path(target):
                yield name, f"no longer leads to {target}"
        for pattern, names in declaration.listed.items():
            if (absolute := receipt.path(pattern)) is None:
                continue
            expected = {Path(path) for path in (*self._receipts, *map(receipt.path, names)) if path}
            new = set(matching(Path(absolute))) - expected
            for path in sorted(new - ignored(receipt.root, new)):
                yield os.path.relpath(path, receipt.root), f"is new in a folder that {declaration.file} lists"

    def changed_settings(self, receipt: Receipt, declaration: Declaration) -> list[str]:
        """Return the keys of the settings for a declaring file that have changed since the run."""
        path = receipt.path(declaration.file)
        if path is None or receipt.root is None:
            return []
        then, now = declaration.settings, self._settings(Path(path).parent, receipt.root)
        return sorted(name for name in now.keys() | then.keys() if now.get(name) != then.get(name))

    def changed_packages(self, receipt: Receipt, kernel: Contract) -> Iterator[tuple[str, str]]:
        """Yield each package that a kernel called in another version than the project uses, with how they differ."""
        for name, version in (kernel.packages or {}).items():
            if how := self._version_change(receipt.root, name, version):
                yield name, f"was {version} in the run, and {how}"

    def changed_flags(self, receipt: Receipt, kernel: Contract) -> Iterator[tuple[str, str]]:
        """Yield each source that a compile_commands.json no longer gives the flags of the run, with how that is."""
        declaring = receipt.path(kernel.id.partition("::")[0])
        for source in kernel.compiled:
            if source.project_flags and declaring and (path := receipt.path(source.file)):
                how = why_flags_differ(Path(path), Path(declaring).parent, source.backend, source.project_flags)
                if how:
                    yield source.file, how

    def headers(self, receipt: Receipt, kernel: Contract) -> set[str]:
        """Return the project's files that a kernel's #include lines reach today."""
        return {name for scan in self._scans(receipt, kernel) for name in scan.headers}

    def unfollowed(self, receipt: Receipt, kernel: Contract) -> set[str]:
        """Return a kernel's files that have an `#include MACRO` which the run did not ask a compiler about."""
        return {name for scan in self._scans(receipt, kernel) for name in scan.unfollowed}

    def _scans(self, receipt: Receipt, kernel: Contract) -> Iterator[_Scan]:
        assert receipt.root is not None
        for source in kernel.compiled:
            path = receipt.path(source.file)
            if path is None or source.file not in kernel.files:
                continue
            folders = tuple(filter(None, map(receipt.path, source.include)))
            named = None if source.macro_names is UNSET else tuple(source.macro_names)
            options = tuple(kernel.options.get(source.backend, ()))
            # Sources in one folder with the same #include lines reach the same headers, unless a macro names one.
            lines = self._include_lines(path)
            is_plain = all(map(plain_name, include_operands(decode(lines))))
            key = (receipt.root, os.path.dirname(path) if is_plain else path, lines, folders, options, named)
            if key not in self._scanned:
                self._scanned[key] = _scan(receipt.root, Path(path), folders, options, named)
            yield self._scanned[key]


def _read_include_lines(path: str) -> bytes:
    """Return the lines of a source that may name a header. For UTF-16, whose words no pattern finds, return all."""
    try:
        data = Path(path).read_bytes() if os.path.isfile(path) else b""
    except OSError:
        return b""
    if b"\0" in data:
        return data
    return b"\n".join(line for line in data.splitlines() if _DIRECTIVE.search(line))


def _scan(
    root: Path, path: Path, folders: Sequence[str], options: tuple[str, ...], macro_names: tuple[str, ...] | None
) -> _Scan:
    """Search for a source's headers. `macro_names` is None if the run saw no `#include MACRO`, or did not follow it.

    The folders in a receipt's `options` have lost their absolute paths, so `folders` stand in for them.
    """
    source = Source(path, options, root, learned=Learned(macro_names=macro_names or ()))
    if not os.path.isfile(path):
        return _Scan([], [])
    try:
        headers, macro_includers, *_ = source.scan([path.parent, *map(Path, folders)])
    except (KernelFaultError, OSError, ValueError):
        return _Scan([], [])  # A file that cannot be read is reported as that.
    top = top_of(root) if headers or macro_includers else root

    def names(files: Iterable[Path]) -> list[str]:
        return [os.path.relpath(file, root) for file in files if belongs(file, top)]

    return _Scan(names(headers), names(macro_includers) if macro_names is None else [])


def _change(path: str, digest: str) -> str | None:
    if not os.path.isfile(path):
        return "is missing"
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > _MOST_TEXT_BYTES:
                return None if hashlib.file_digest(file, "sha256").hexdigest() == digest else _CHANGED
            data = file.read()
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if sha256_of(data) == digest:
        return None
    # A checkout may change line endings, which no compiler reads.
    unix = data.replace(b"\r\n", b"\n")
    windows = unix.replace(b"\n", b"\r\n")
    differs_in_line_endings = b"\0" not in data and digest in (sha256_of(unix), sha256_of(windows))
    return None if differs_in_line_endings else _CHANGED
