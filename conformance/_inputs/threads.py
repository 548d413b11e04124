"""Threads for the parts of a large array. NumPy lets them run side by side, and a part stays in its core's cache."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from kernelgate.references._formats import Array
from kernelgate.runners._platform import own_cores

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

#: An array of so many elements is worth the threads, in parts of so many.
LARGE, PART = 1 << 21, 1 << 17
_MOST_THREADS = 16


def in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Apply a function to each item, and return the results in order. Only a few items are held at a time."""
    threads, results = min(own_cores(), _MOST_THREADS), list[_Result]()
    if threads <= 1:
        return list(map(function, items))
    pending: deque[Future[_Result]] = deque()
    pool = _pool(threads, os.getpid())
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > 2 * threads:
            results.append(pending.popleft().result())
    return results + [each.result() for each in pending]


@functools.cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Return threads that stay, since starting them takes longer than most work. A forked process needs its own."""
    return ThreadPoolExecutor(threads, "kernelgate")


def elementwise(function: Callable[[Array], Array], array: Array) -> Array:
    """Apply a function that converts each element by itself."""
    if array.size < LARGE:
        return function(array)
    flat = array.reshape(-1)
    result = np.empty(flat.shape, function(flat[:1]).dtype)

    def convert(start: int) -> None:
        result[start : start + PART] = function(flat[start : start + PART])

    in_threads(convert, range(0, flat.size, PART))
    return result.reshape(array.shape)
