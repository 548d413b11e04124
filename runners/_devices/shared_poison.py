"""Poison shared memory with one launch, for the next launch to find.

Nothing promises that it stays, so each device must first show that it does. It is zero in a new context, which is
what hides a slot that a sum reads and nothing wrote.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from kernelgate.runners._arguments import bind
from kernelgate.runners._device import Argument, Function, Geometry, ImageDevice, Placement, Pointer
from kernelgate.runners._devices.own_kernels import own_kernels
from kernelgate.runners._errors import KernelFaultError, UnavailableError

Launch = Callable[[Function, Geometry, Sequence[Argument]], None]

# More than any GPU gives a group. A CPU device may offer megabytes.
_MOST_BYTES = 1 << 18
_ALIGNMENT = 16
# A GPU clears shared memory when it turns to another process, which now and then falls between two launches.
_TRIES = 16
_PROOF_WORD = 0x5EED


def shared_poisoner(
    device: ImageDevice, file_name: str, groups: int, threads: int, launch: Launch | None = None
) -> Callable[[int], None] | None:
    """A function that fills shared memory with a 16-bit word, or None where the next launch does not find it.

    `groups` of `threads` must reach every compute unit, when they are given to `launch`.
    """
    try:
        fill, peek = own_kernels(device, file_name, "fill_shared", "peek_shared")
        nbytes = (min(device.limits.shared_bytes, _MOST_BYTES) - fill.resources.shared_bytes) & -_ALIGNMENT

        @functools.cache
        def bound(word: int) -> tuple[Geometry, list[Argument]]:
            return bind(fill, Geometry((groups, 1, 1), (threads, 1, 1), nbytes), [word * 0x10001, nbytes // 4])

        def poison(word: int) -> None:
            (launch or type(fill).launch)(fill, *bound(word))

        return poison if any(_is_found(device, poison, peek) for _ in range(_TRIES)) else None
    except (KernelFaultError, UnavailableError, MemoryError):
        return None


def _is_found(device: ImageDevice, poison: Callable[[int], None], peek: Function, groups: int = 64) -> bool:
    seen = device.allocate(4 * groups, Placement.GUARDED, _ALIGNMENT, None)
    seen.fill_words(0, 2 * groups, 0)
    poison(_PROOF_WORD)
    peek.launch(*bind(peek, Geometry((groups, 1, 1), (1, 1, 1), 4), [Pointer(seen)]))
    device.synchronize()
    return bool((seen.read(0, seen.nbytes).view(np.uint16) == _PROOF_WORD).all())
