"""Compiled images on disk, keyed by everything that went into them."""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._sources.sources import Source

# Increase this when the metadata stored beside a binary changes its meaning, or a key comes to give another binary.
_FORMAT_VERSION = 4

#: A binary, and metadata about it that JSON can hold.
Compiled = tuple[bytes, Any]


def default_folder() -> Path:
    """Return the cache's folder: $KERNELGATE_CACHE, or else `kernelgate` in the user's cache folder."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KERNELGATE_CACHE") or home / "kernelgate")


def cached(folder: Path, source: Source, key: object, compile: Callable[[], Compiled]) -> Compiled:
    """Return what `compile` gives for a source and a key, from the cache if it is there.

    A damaged entry or a read-only folder only costs a compilation. A source whose headers cannot all be found is never
    cached.
    """
    is_keyed = not source.has_unknown_code and not source.reads_unkeyed_files
    return cached_by(folder, (source.digest, key), compile) if is_keyed else compile()


def cached_by(
    folder: Path,
    key: tuple[object, ...],
    compile: Callable[[], Compiled],
    is_fresh: Callable[[Any], bool] | None = None,
) -> Compiled:
    """Return what `compile` gives, from the cache if it is there.

    `key` must cover all of the compiler's input, but for what `is_fresh` checks in an entry's metadata.
    """
    path = entry_path(folder, key)
    if (body := load_entry(path)) is not None:
        with contextlib.suppress(ValueError):
            metadata, binary = body.split(b"\n", 1)
            if is_fresh is None or is_fresh(json.loads(metadata)):
                return binary, json.loads(metadata)
    binary, fresh_metadata = compile()
    store_entry(path, json.dumps(fresh_metadata).encode() + b"\n" + binary)
    return binary, fresh_metadata


def entry_path(folder: Path, key: tuple[object, ...]) -> Path:
    """Name the cache file for a key."""
    return folder / hashlib.sha256(repr((_FORMAT_VERSION, *key)).encode()).hexdigest()


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Wait for any other process that is making an entry. Where nothing can be locked, both make it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(entry.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
        yield


def load_entry(path: Path) -> bytes | None:
    """Return the body of a cache file, or None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        checksum, _, body = path.read_bytes().partition(b"\n")
        if checksum == _checksum(body):
            return body
    return None


def store_entry(path: Path, body: bytes) -> None:
    """Write a cache file atomically, with a checksum. Do nothing if its folder cannot be written."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder, path.name)
            partial.write_bytes(_checksum(body) + b"\n" + body)
            partial.replace(path)


def library_file(data: bytes, name: str, cache: Path, copy: object = None) -> Path:
    """Write a library where it can be loaded. Each `copy` is another file, so it has variables of its own."""
    digest = hashlib.sha256(repr(copy).encode() + data).hexdigest()
    try:
        return _written(data, cache / "libraries" / digest / name)
    except OSError:
        pass
    try:
        return _written(data, _temporary_folder() / digest / name)
    except OSError as error:
        raise UnavailableError(f"{name} cannot be written: {error.strerror}") from None


def _written(data: bytes, path: Path) -> Path:
    with contextlib.suppress(OSError):
        if path.read_bytes() == data:
            return path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(data)
        # Another process may have loaded the same file a moment ago, and would take a new one for a rebuild.
        with contextlib.suppress(OSError):
            path.hardlink_to(partial)
        if not path.is_file() or path.read_bytes() != data:
            partial.replace(path)
    return path.resolve()


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="kernelgate-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
