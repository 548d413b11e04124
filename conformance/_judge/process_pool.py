"""A process pool that is safe to start beside a GPU driver and a user's program, in a process that may be killed."""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import resource_tracker
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType

from kernelgate.runners._platform import keep_freed_memory


def start_pool(size: int) -> ProcessPoolExecutor:
    """Return a pool of up to `size` processes of low priority, which end when this process does."""
    _start_resource_tracker()
    return ProcessPoolExecutor(size, _Context(), initializer=_prepare_child)


class _Process(SpawnProcess):
    """A new interpreter, since a started driver does not survive a fork."""

    def start(self) -> None:
        # Spawning imports the main module again in the child, which would run a user's script twice.
        main = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        # It also fixes the default start method, after which a user's `set_start_method` would raise.
        method = multiprocessing.get_start_method(allow_none=True)
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main
            multiprocessing.set_start_method(method, force=True)


class _Context(SpawnContext):
    Process = _Process


def _prepare_child() -> None:
    # A CPU device's threads, which a launch waits for, come first.
    os.nice(10)
    keep_freed_memory()
    # Ctrl-C is for the parent, whose exit would wait for ever for the rest of a result that was half sent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The parent's output is shown as a kernel's own.
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this child once its parent has ended. A parent that crashes or is killed does not shut its pool down."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)


@functools.cache
def _start_resource_tracker() -> subprocess.Popen[bytes] | None:
    """Start multiprocessing's resource tracker outside our process group, unless it runs already.

    When this process ends, the tracker removes the pool's semaphores from /dev/shm, and ends too. Started in the usual
    way, it would be killed with the worker's group, and every run would leave five behind. There is no public API.
    """
    tracker = resource_tracker._resource_tracker
    if tracker._fd is not None:  # type: ignore[attr-defined]
        return None
    reader, writer = os.pipe()
    with open(reader, "rb"):
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", f"from multiprocessing.resource_tracker import main; main({reader})"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[reader],
            start_new_session=True,
        )
    tracker._fd = writer  # type: ignore[attr-defined]
    return process
