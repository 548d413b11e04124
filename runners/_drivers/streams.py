"""Pause a CUDA or HIP stream from the host. No kernel spins meanwhile, so other streams have the whole GPU."""

import contextlib
import ctypes
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kernelgate.runners._api.device import Block, Device, Placement

_libc = ctypes.CDLL(None)
# More than `sem_t` takes on any processor.
_SEMAPHORE_BYTES = 64
_ALIGNMENT = 128
# Longer than a launcher takes to reach its next launch.
_HOLD_MICROSECONDS = 2_000
# A pause ends after this long, in case host code itself waits for the paused stream.
_MOST_PAUSE_SECONDS = 2.0
# Time for work on non-blocking streams, which we cannot wait for, to run.
_GRACE_SECONDS = 0.05
_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class Stream(ABC):
    """A stream by its handle. 0 is the default stream."""

    handle: int

    def hold(self) -> None:
        """Make what is queued from now on start a moment later."""
        self._queue_call(_address_of("usleep"), _HOLD_MICROSECONDS)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let what is queued meanwhile start only after the work on other streams has run.

        A fixed delay would be a race, against a slow launcher and against the other processes that share the GPU.
        """
        semaphore = ctypes.create_string_buffer(_SEMAPHORE_BYTES)
        _libc.sem_init(semaphore, 0, 0)
        self._queue_call(_address_of("sem_wait"), ctypes.addressof(semaphore))
        timer = threading.Timer(_MOST_PAUSE_SECONDS, _libc.sem_post, [semaphore])
        timer.start()
        deadline = time.monotonic() + _MOST_PAUSE_SECONDS
        try:
            yield
            # The default stream waits for every stream that is not non-blocking.
            with self._event_on_default_stream() as is_pending:
                while time.monotonic() < deadline and is_pending():
                    time.sleep(_POLL_SECONDS)
            time.sleep(_GRACE_SECONDS)
        finally:
            timer.cancel()
            _libc.sem_post(semaphore)
            # The semaphore must outlive the call that waits on it.
            self._wait()

    @contextlib.contextmanager
    def alone_with(self, blocks: Sequence[Block], device: Device) -> Iterator[None]:
        """Let only the work that is queued on this stream meanwhile see the blocks' data, and change it.

        The blocks hold zeros while the stream is paused. Then the stream restores them, runs that work, and saves them.
        """
        filled = [block for block in blocks if block.nbytes]
        copies = [device.allocate(block.nbytes, Placement.GUARDED, _ALIGNMENT, None) for block in filled]
        self._copy_all(copies, filled)
        for block in filled:
            self._zero(block)
        device.synchronize()
        with self.paused():
            self._copy_all(filled, copies)
            yield
            self._copy_all(copies, filled)
        device.synchronize()
        self._copy_all(filled, copies)
        device.synchronize()

    def _copy_all(self, targets: Sequence[Block], sources: Sequence[Block]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self._copy(target, source)

    @abstractmethod
    def _queue_call(self, function: int, argument: int) -> None:
        """Queue a call of a C function, which must be made without the GIL."""

    @abstractmethod
    def _copy(self, target: Block, source: Block) -> None: ...

    @abstractmethod
    def _zero(self, block: Block) -> None: ...

    @abstractmethod
    def _wait(self) -> None: ...

    @abstractmethod
    def _event_on_default_stream(self) -> contextlib.AbstractContextManager[Callable[[], bool]]:
        """Record an event, and give a function that tells whether it is still to come."""


def _address_of(function: str) -> int:
    return ctypes.cast(_libc[function], ctypes.c_void_p).value or 0
