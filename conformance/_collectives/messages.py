"""What passes between a check and its ranks."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from kernelgate._judge.request import Dependencies, Pins
from kernelgate.references._formats import Array
from kernelgate.runners._memory.guarded import NAN, Poison

#: Stands for the reason of a fault, where a rank cannot hold a call. Its check is then not run.
OUT_OF_MEMORY = "out-of-memory"


@dataclass(frozen=True)
class RankConfig:
    """What one rank is started with."""

    #: The declaring file, relative to the folder that pytest started in, unless it is one of ours.
    file: str
    name: str
    variant: str
    #: The name of a control's injected fault.
    fault: str | None
    backend: str
    rank: int
    #: Whether this rank's set-up is told to fail.
    refuse: bool
    #: The ranks' prefix in a torchrun job's store. Ranks that are all on this host use a file as their store.
    prefix: str | None = None
    #: None in a job, where each rank takes the device of its LOCAL_RANK.
    device: int | None = None
    shares_a_gpu: bool = False
    #: The files that it must find on its host, with their hashes.
    files: Pins = ()


@dataclass(frozen=True)
class Call:
    """One rank's part in one call. Its x is `bits`, with each row repeated up to `n` elements."""

    n: int
    bits: Array
    peer: int
    poison: Poison = NAN
    #: Before how many lines of the launcher it pauses.
    pauses: int = 0


@dataclass(frozen=True)
class Reply:
    """A rank answers once when it has joined, once after its set-up, and once after each call."""

    #: The bits of y.
    output: Array | None = None
    poison_word: int | None = None
    transports: tuple[str, ...] = ()
    refusal: str | None = None
    #: A reason code and its message.
    fault: tuple[str, str] | None = None
    #: On joining: the hashes of the kernel's files, and each file that is not as on the first host.
    sources: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    #: After the last call of a batch, for the receipt.
    facts: dict[str, Any] = field(default_factory=dict)
    images: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    dependencies: Dependencies | None = None


@dataclass(frozen=True)
class RankStatus:
    """The state of a rank that does not answer: how it ended, or else faulthandler's dump of its stack."""

    ending: str | None
    stack: str
    printed: str


class RankLink(Protocol):
    """A connection to a rank, on this host or on another."""

    def send(self, calls: list[Call]) -> None: ...

    def receive(self) -> Reply | None:
        """Return the next reply, or None without waiting. Raises `EOFError` once the rank has ended."""

    def status(self) -> RankStatus: ...

    def close(self) -> None:
        """End the rank, and whatever it started."""
