"""What a driver implements so that a library's host code can run on its device."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelgate.runners._api.device import Address, Block, Device, Traced
from kernelgate.runners._errors import KernelFaultError, UnavailableError

#: Hears why a launch was refused. An `UnavailableError` is not the kernel's fault.
OnRefusal = Callable[[KernelFaultError | UnavailableError], None]


@dataclass(frozen=True)
class HostLaunch:
    """A launch that host code made. `traced.name` is the kernel's symbol."""

    traced: Traced
    #: Why the driver refused it, if it did.
    refusal: KernelFaultError | None = None
    #: Whether a library such as cuBLAS made it.
    is_vendors: bool = False
    #: The driver's function, if it is loaded.
    handle: int | None = None
    #: The files of the native code that made it.
    callers: frozenset[Path] = frozenset()


@dataclass
class HostActivity:
    """What host code did while it was watched. It is complete once the watch has ended."""

    launches: list[HostLaunch] = field(default_factory=list)
    #: Whether it asked what the device is or allows, and so may launch in another way on another chip.
    asked_about_device: bool = False
    #: Whether it replayed a graph, whose launches showed only when it was captured.
    replayed_graph: bool = False
    #: The launches in those graphs, and whether there was one whose launches are not known or were not swapped.
    replayed: list[HostLaunch] = field(default_factory=list)
    has_unknown_graph: bool = False
    #: Whether its runtime still holds an error, which a later and faultless call would be blamed for.
    left_error: bool = False
    made_tensor_map: bool = False
    #: Why the driver refused a tensor map, if it did.
    refused_tensor_map: KernelFaultError | None = None


class LibraryDevice(Device):
    """A device for built libraries. The defaults suit one with no launches and no streams."""

    #: What a launcher gets as `stream`.
    stream = Address(0)
    has_launches = False
    #: The GPU's number among CUDA's devices.
    ordinal: int | None = None

    def require_support(self, library: Path) -> None:
        """Raise `UnavailableError` if the driver is too old for a library."""

    @contextlib.contextmanager
    def watching(self, on_refusal: OnRefusal, swaps: Mapping[int, int] | None = None) -> Iterator[HostActivity]:
        """Record what host code does meanwhile, and wait for the device afterwards.

        `on_refusal` hears of a refused launch at once, since host code may answer one by ending the process.
        `swaps` has the function that is launched in place of a kernel, by that kernel's `HostLaunch.handle`. In a
        graph, that happens when it is replayed.
        """
        yield HostActivity()

    def stop_watching(self) -> None:
        """Give back what watching takes, so that a profiler can have it."""

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        """Leave our own work out of a watch."""
        return contextlib.nullcontext()

    def only_on_stream(self, blocks: Sequence[Block]) -> contextlib.AbstractContextManager[None]:
        """Let only work that is ordered on `stream` meanwhile see the blocks' data, and change it."""
        return contextlib.nullcontext()

    def queue_next_poison(self, *, on_own_stream: bool, is_held: bool) -> None:
        """Have `poison_shared` launch on `stream`, or else on the default stream.

        If `is_held`, it waits a moment for host code to queue its own launch, so that nothing can come between the two.
        """
