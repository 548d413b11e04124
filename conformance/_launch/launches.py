"""One call of a launcher: the conditions that it runs under, the call while it is queued, and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from kernelgate._launch.buffers import Placed
from kernelgate._launch.outputs import Stored
from kernelgate._launch.thread_order import Order
from kernelgate.references._formats import Array
from kernelgate.runners._api.device import Placement
from kernelgate.runners._errors import DeviceLostError
from kernelgate.runners._memory.guarded import NAN, Poison
from kernelgate.runners._ptx.schedules import Schedule

#: How an engine may call a launcher: on a side stream, or captured into a CUDA graph.
StreamMode = Literal["stream", "graph"]


@dataclass(frozen=True)
class Conditions:
    """The circumstances of a launch, apart from its inputs. A correct kernel's outputs depend on none of them."""

    poison: Poison = NAN
    #: Buffers that get another poison than the rest.
    exceptions: Mapping[str, Poison] = field(default_factory=dict)
    #: Another poison for shared memory than for the rest.
    shared: Poison | None = None
    placement: Placement = Placement.GUARDED
    #: What each scratch buffer starts with, in place of poison.
    stale_scratch: Sequence[Array] = ()
    #: The layouts to use, for the operands that take them.
    layouts: tuple[str, ...] = ()
    stream: StreamMode | None = None
    #: Another order for the threads than the device's own.
    order: Order | Schedule | None = None
    #: Whether the launch is so much larger than a served one that its time limit does not apply.
    is_oversized: bool = False
    #: Whether to hold on to the outputs that the launcher returns, for `Harness.take_overwritten`.
    holds_returned: bool = False
    #: Whether a served shape runs the code that a compiler has generalised over many shapes, and not its own.
    is_generalised: bool = False


@dataclass(frozen=True)
class LaunchResult:
    """A launch's outputs and buffers. The next launch may overwrite or unmap them, unless this came from `kept`."""

    stored: dict[str, Stored]
    #: The 16-bit word that each output held before the launch, where it had a buffer to itself.
    poison_words: dict[str, int]
    buffers: dict[str, Placed]
    scratch: list[Placed]

    @property
    def outputs(self) -> dict[str, Array]:
        return {name: each.array for name, each in self.stored.items()}

    def kept(self) -> "LaunchResult":
        """Copy the outputs, so that they outlast the next launch."""
        return replace(self, stored={name: each.kept() for name, each in self.stored.items()})

    def stale_scratch(self) -> list[Array]:
        """Copy what the launch left in each scratch buffer."""
        return [placed.buffer.contents().copy() for placed in self.scratch]


class Started:
    """A launch that the device may not have run yet."""

    def __init__(self, finish: Callable[[], LaunchResult], wait: Callable[[], None] | None = None) -> None:
        self._finish, self._wait = finish, wait
        #: Whether its result outlasts later launches, so that they may be queued behind it.
        self.is_queued = wait is not None
        self.lost: DeviceLostError | None = None

    @classmethod
    def failing(cls, error: Exception) -> "Started":
        """Return one that was stopped before it reached the device, and whose result raises that error."""

        def fail() -> LaunchResult:
            raise error

        started = cls(fail)
        started.lost = error if isinstance(error, DeviceLostError) else None
        return started

    def wait(self) -> None:
        """Wait until the device has run it, or is `lost`."""
        wait, self._wait = self._wait, None
        try:
            if wait is not None:
                wait()
        except DeviceLostError as error:
            self.lost = error

    def result(self) -> LaunchResult:
        """Wait for it, and check the guards. Raises as `Harness.run` does."""
        self.wait()
        if self.lost is not None:
            raise self.lost
        return self._finish()
