"""Receive callbacks from a library that we have built: when it uses a missing symbol, or the stand-in runtime."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kernelgate.runners._compilers.cache import default_folder, library_file
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._host_code.support import compile_support
from kernelgate.runners._images.symbols import name_of

#: Takes the call, a name and an array of integers to read or fill. It returns 0, or one of CUDA's errors.
Listener = Callable[[str, str, Any], int]
NOT_SUPPORTED = 801

_Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_longlong))
_listeners: list[Listener] = []
#: What went wrong in a listener, from which no exception can leave.
_failures: list[BaseException] = []


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the calls that are made meanwhile to a listener."""
    _install()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()
        if _failures:
            failure, _failures[:] = _failures[0], []
            raise failure


def _on_call(call: bytes, name: bytes, values: Any) -> int:
    try:
        if call == b"missing":
            print(f"undefined symbol: {name_of(os.fsdecode(name))}", file=sys.stderr, flush=True)
        return _listeners[-1](call.decode(), os.fsdecode(name), values) if _listeners else NOT_SUPPORTED
    except BaseException as error:
        _failures.append(error)
        return NOT_SUPPORTED


_ON_CALL = _Hook(_on_call)


@functools.cache
def _install() -> None:
    cache, text = default_folder(), Path(__file__).with_suffix(".c").read_text()
    path = library_file(compile_support(text, cache, "-x", "c", "-shared"), "libkernelgate_hook.so", cache)
    try:
        library = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    except OSError as error:
        raise UnavailableError(f"no library loads from the cache; set $KERNELGATE_CACHE elsewhere: {error}") from None
    ctypes.c_void_p.in_dll(library, "kernelgate_hook").value = ctypes.cast(_ON_CALL, ctypes.c_void_p).value
