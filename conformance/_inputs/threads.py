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
# With no threads to hand parts to, smaller ones are quicker.
_CACHED = 1 << 15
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


def elementwise(function: Callable[[Array], Array], array: Array, *, threaded: bool = True) -> Array:
    """Apply a function that converts each element by itself. Within `in_threads`, it must not be `threaded`."""
    if array.size <= 2 * _CACHED:
        return function(array)
    flat, threaded = array.reshape(-1), threaded and array.size >= LARGE
    result, step = np.empty(flat.shape, function(flat[:1]).dtype), PART if threaded else _CACHED

    def convert(start: int) -> None:
        result[start : start + step] = function(flat[start : start + step])

    starts = range(0, flat.size, step)
    if threaded:
        in_threads(convert, starts)
    else:
        for start in starts:
            convert(start)
    return result.reshape(array.shape)
