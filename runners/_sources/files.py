"""Read, hash and decode the files of a user's kernel."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path

from kernelgate.runners._errors import KernelFaultError

MAX_SOURCE_BYTES = 1 << 30
_SMALL_BYTES = 1 << 24


def read_file(path: Path) -> bytes:
    """Read a file. Raises `KernelFaultError` if that fails, or if it is too large."""
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise KernelFaultError("compile-error", f"{path.name} is larger than {MAX_SOURCE_BYTES >> 30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise _unreadable(path, error) from None


def read_binary(path: Path) -> bytes:
    """Do the same through a cache, since many kernels may name one large library."""
    return _read_once(path, _cache_key(path))


def file_sha256(path: Path) -> str:
    """Hash a file of any size. Raises `KernelFaultError` if it cannot be read."""
    return _hash_once(path, _cache_key(path))


def file_stamp(path: Path) -> tuple[int, int, int] | None:
    """Return a file's size, inode and time of change, or None if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_ino, status.st_ctime_ns


def in_real_folder(path: Path) -> Path:
    """Resolve a path's folder, and keep its name even if that is a link."""
    return path.parent.resolve() / path.name


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Invalid bytes become U+FFFD."""
    return data.decode(json.detect_encoding(data), errors="replace")


def decode(data: bytes) -> str:
    """Do the same, and turn each kind of line ending into a newline."""
    return decode_text(data).replace("\r\n", "\n").replace("\r", "\n")


@lru_cache(maxsize=4)
def _read_once(path: Path, key: object) -> bytes:
    return read_file(path)


@lru_cache(maxsize=256)
def _hash_once(path: Path, key: object) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise _unreadable(path, error) from None


def _cache_key(path: Path) -> object:
    """Return a value that changes whenever the file does. A fresh `object()` equals no other, so it skips the cache."""
    stamp = file_stamp(path)
    # A small file is read again, since it could be rewritten within one tick of the clock.
    return stamp if stamp and stamp[0] > _SMALL_BYTES else object()


def _unreadable(path: Path, error: OSError) -> KernelFaultError:
    return KernelFaultError("compile-error", f"cannot read {path.name}: {error.strerror}")
