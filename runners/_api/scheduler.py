"""What a driver implements so that kernels can run in other schedules, from their rewritten PTX."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgate.runners._ptx.rewriting import Rewritten, Written
from kernelgate.runners._ptx.schedules import Extent, Overtaken, Schedule


@dataclass(frozen=True)
class Original:
    """A loaded kernel, as its compiler made it."""

    name: str
    symbol: str
    handle: int
    #: Returns the PTX modules that it may have been built from.
    ptx: Callable[[], Sequence[str]] = field(compare=False)
    #: Builds them again with their source lines, if they have none.
    ptx_with_lines: Callable[[], Sequence[str]] | None = field(default=None, compare=False)
    #: Builds them again with their private arrays left in memory, where that is quick.
    unoptimised_ptx: Callable[[], Sequence[str]] | None = field(default=None, compare=False)
    written: Written = Written.BY_THREAD
    #: What keeps it loaded.
    owner: object = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class SecondBuild:
    """A kernel's second build. It takes the same launches, and shares the first one's variables."""

    original: Original
    #: What `Schedule.only` and `Violation` call it.
    number: int
    handle: int
    rewritten: Rewritten


class Violation(NamedTuple):
    """A failed check: an access outside an array or an operand, or a lane outside its mask."""

    site: int
    #: From the array's start, or from the operand's nearer end. For a mask, it is the lane.
    offset: int
    #: The array's bytes, the operand's number, or the mask.
    where: int
    kernel: int


class Scheduler(ABC):
    """Builds second builds, and keeps them loaded."""

    @abstractmethod
    def load(self, original: Original, number: int) -> SecondBuild:
        """Rewrite, assemble and load a kernel. Raises `KernelFaultError` or `UnavailableError`."""

    @abstractmethod
    def start(
        self,
        kernels: Sequence[SecondBuild],
        schedule: Schedule,
        overtaken: Mapping[SecondBuild, Overtaken],
        operands: Sequence[Extent],
    ) -> None:
        """Set the schedule for one call of a launcher, and the operands whose loads it checks, lowest first."""

    @abstractmethod
    def finish(self, kernels: Sequence[SecondBuild]) -> Violation | None:
        """End that call, once the device is idle."""

    @abstractmethod
    def with_lines(self, kernel: SecondBuild) -> Rewritten:
        """Return a kernel's sites with their source lines, where those can be had."""
