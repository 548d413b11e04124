"""A project's settings: the table `[tool.kernelgate]` of its pyproject.toml."""

import difflib
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgate.receipts._text import decode_text

FILE = "pyproject.toml"
_MOST_BYTES = 4 << 20
# The module that uses a key checks its value.
_KEYS = ("chips", "chip", "unlaunched", "compile_commands", "policy", "identity")
_TABLE_DEPTH = 4


class InputError(Exception):
    """A user's file or argument cannot be used. The message names it and the cause, and a command exits 2."""


@dataclass(frozen=True)
class Project:
    """A project's folder and settings. `name` is its file in messages. With no file, `root` is the search's start."""

    root: Path
    name: str
    settings: dict[str, Any]


def find_project(start: Path) -> Project:
    """Find the nearest pyproject.toml with our table, from a folder up to the top of its git repository."""
    start = start.resolve()
    for folder in (start, *start.parents):
        path = folder / FILE
        if path.is_file() and (settings := parse_settings(read_input(path), str(path))):
            return Project(folder, str(path), settings)
        if (folder / ".git").exists():
            break
    return Project(start, FILE, {})


def parse_settings(data: bytes, name: str) -> dict[str, Any]:
    """Return our table from the bytes of a pyproject.toml, or an empty one."""
    _check_size(data, _MOST_BYTES, name)
    try:
        document = tomllib.loads(decode_text(data))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: it is not TOML: {error}") from None
    if mistyped := next(_mistyped_tables(document, ()), None):
        raise InputError(f"{name}: [{mistyped}] is not read; write [tool.kernelgate]")
    tools = document.get("tool", {})
    settings = tools.get("kernelgate", {}) if isinstance(tools, dict) else {}
    return checked_table(settings, _KEYS, f"{name}: tool.kernelgate")


def checked_table(table: object, keys: Collection[str], where: str) -> dict[str, Any]:
    """Return a table that has only these keys, or raise `InputError`."""
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table")
    for key in table:
        if key not in keys:
            raise InputError(f"{where} has no key {key!r}; it has {', '.join(keys)}")
    return table


def read_input(path: Path, most_bytes: int = _MOST_BYTES) -> bytes:
    """Read a user's file, or raise `InputError`. The limit also ends the read of an endless one, such as a device."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    _check_size(data, most_bytes, str(path))
    return data


def _check_size(data: bytes, most_bytes: int, name: str) -> None:
    if len(data) > most_bytes:
        raise InputError(f"{name}: it is larger than {most_bytes >> 20} MiB")


def _mistyped_tables(parent: dict[str, Any], above: tuple[str, ...]) -> Iterator[str]:
    """Yield the tables with a key of ours and nearly our name. Ignoring one would silently drop a policy."""
    for key, table in parent.items():
        path = (*above, key)
        if not isinstance(table, dict) or path == ("tool", "kernelgate"):
            continue
        if table.keys() & _KEYS and _is_nearly_our_name(key):
            yield ".".join(path)
        elif len(path) < _TABLE_DEPTH:
            yield from _mistyped_tables(table, path)


def _is_nearly_our_name(key: str) -> bool:
    return key == "kg" or bool(difflib.get_close_matches(key.lower(), ["kernelgate"], cutoff=0.85))
