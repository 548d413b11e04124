"""What passes between a check and the process that runs Oclgrind."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelgate.runners._api.device import Local, SubGroups, Triple
from kernelgate.runners._sources.sources import Source

#: The widest load that a kernel can make, less one.
MOST_PADDING = 127


class BufferOffset(NamedTuple):
    """A pointer argument: one of a job's buffers, and a byte offset into it."""

    buffer: int
    offset: int


@dataclass(frozen=True)
class Job:
    """One launch, with what its buffers held when it began on the real device."""

    source: Source
    cache: Path
    name: str
    groups: Triple
    threads: Triple
    buffers: tuple[bytes, ...]
    arguments: tuple[BufferOffset | Local | bytes | None, ...]
    #: Whether all groups run, or only the first and the last.
    runs_every_group: bool
    #: The CPU time after which the launch is stopped.
    seconds: float
    #: The reason codes that are not looked for.
    ignored: frozenset[str] = frozenset()
    #: Those of the real device, if the source may use them.
    sub_groups: SubGroups | None = None
    #: The bytes after each buffer. A vector that starts within a buffer may be read whole, as on the device.
    padding: int = MOST_PADDING
    #: Whether the buffers are whole, and hold what the kernel would find, so that a read outside them is its fault.
    checks_reads: bool = False


class Fault(NamedTuple):
    reason: str
    summary: str
    lines: tuple[str, ...]


@dataclass
class Verdict:
    """What came of a job."""

    fault: Fault | None = None
    #: Why the launch did not run to its end, if it has no fault.
    stopped: str = ""
    #: Whether it ran for a while before that, so that a fault in its first part would have shown.
    ran_in_part: bool = False
    #: The padding with which a read that it stopped at may be right.
    wants_padding: int = 0
    instructions: int = 0
    #: A hash of the buffers after the launch.
    digest: str = ""
    #: Whether Oclgrind reported a race that may be a right hand-over, and so is no fault here.
    has_undecided_race: bool = False

    @property
    def cannot_run(self) -> bool:
        """Whether Oclgrind cannot build or execute the kernel, so that another shape would fare no better."""
        return bool(self.stopped) and not self.ran_in_part
