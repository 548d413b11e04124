"""Move an earlier receipt aside before a run starts, so that a run that dies cannot leave it there to be verified.

As soon as pytest loads the plugin, it renames `run.json` to `.run.json.earlier`. It deletes that file once the new
receipt is written. After SIGKILL, a crash, a broken `conftest.py` or a typo in an option, there is therefore no
receipt, and you can move the earlier one back. `identity`, `dumps`, `fabric` and `replay` do the same. `--help`,
`--collect-only` and other listings leave the receipt alone.

If the folder cannot be written, the file is emptied instead, and later written over.

An earlier receipt stays in place in two cases: if neither it nor its folder can be written, and if pytest stops before
it loads plugins, as it does for a broken `pytest.ini`. Neither run exits 0.
"""

import argparse
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

# A bare receipt has the first near its start. A signed one has the second at its start or its end.
_SIGNS = (b"urn:kernelgate:receipt", b"application/vnd.in-toto+json")
_SEARCHED_BYTES = 4096


def named_in(words: Sequence[str], *options: str) -> tuple[str | None, list[str]]:
    """Return the last value given for any of `options`, and the other words. The command line may be invalid."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*options, dest="path", nargs="?")
    found, others = parser.parse_known_args(words)
    return found.path, others


def earlier_path(path: Path) -> Path:
    """Return where the receipt that was withdrawn from a path lies, until a new one is written."""
    path = Path(os.path.realpath(path))
    return path.with_name(f".{path.name[:200]}.earlier")


def withdraw(path: Path) -> Callable[[], object]:
    """Move a receipt aside, and return a function that puts it back. Any other kind of file stays."""
    path = Path(os.path.realpath(path))
    with contextlib.suppress(OSError):
        if _holds_receipt(path):
            try:
                aside = path.replace(earlier_path(path))
            except OSError:
                # The folder cannot be written, and the file may be.
                contents = path.read_bytes()
                os.truncate(path, 0)
                return lambda: path.write_bytes(contents)
            return lambda: aside.replace(path)
    return lambda: None


def _holds_receipt(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        ends = file.read(_SEARCHED_BYTES)
        file.seek(max(0, file.seek(0, os.SEEK_END) - _SEARCHED_BYTES))
        ends += file.read()
    return ends.lstrip().startswith(b"{") and any(sign in ends for sign in _SIGNS)
