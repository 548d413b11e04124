"""What can go wrong between a launcher and a device."""

from collections.abc import Sequence
from pathlib import Path

_PLAIN_ALLOCATION_FAILURES = ("DefaultCPUAllocator: ", "MPS backend out of memory", "Invalid buffer size: ")


class KernelFaultError(Exception):
    """The kernel or its launcher did something wrong. `reason` is the code that its check fails with."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class DeviceLostError(KernelFaultError):
    """The fault left the device unusable for the rest of this process."""


class UnavailableError(Exception):
    """A check cannot run here: its backend has no device, or a package or a compiler is missing."""


class StaleProcessError(UnavailableError):
    """Code that this process has loaded stands in the way of a check. A new process may not have it."""

    def __init__(self, message: str, preload: Sequence[Path] = ()) -> None:
        super().__init__(message)
        #: Libraries that the new process must load before Python loads others of their names.
        self.preload = tuple(preload)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether PyTorch failed to allocate. On the CPU and on MPS, that has no class of its own."""
    is_plain = any(start in str(error) for start in _PLAIN_ALLOCATION_FAILURES)
    return isinstance(error, RuntimeError) and (type(error).__name__ == "OutOfMemoryError" or is_plain)
