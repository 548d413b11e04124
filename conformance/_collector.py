"""Pause Python's garbage collector while much is built."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the cycle collector off while the block runs.

    A large library, receipt or traced loop is millions of objects, which it would visit again and again.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
