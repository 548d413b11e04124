"""The part of a check's `figures` that `show`, `diff` and `verify` read. A gate may record more."""

from enum import StrEnum

from msgspec import Struct

from kernelgate.receipts._format.outcomes import Outcome


class NearestLimit(Struct, kw_only=True):
    """The limit that a launch comes nearest to."""

    rule: str
    used: int
    limit: int

    @property
    def share(self) -> float | None:
        """The part of the limit that is used."""
        return self.used / self.limit if self.limit else None


class FunctionUsage(Struct, kw_only=True):
    """The most that any launch of one function asks for. A figure is null where the compiler does not give it."""

    threads: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    spill_bytes: int | None = None
    occupancy: float | None = None
    nearest: NearestLimit | None = None


class ChipResult(Struct, kw_only=True):
    """Whether a kernel's launches fit one target chip."""

    outcome: Outcome
    detail: str
    functions: dict[str, FunctionUsage] = {}


class RaceState(StrEnum):
    """How far gate 2's check for races got."""

    COMPLETE = "complete"
    PARTIAL = "partial"
    NOT_RUN = "not run"


class Metrics(Struct, kw_only=True):
    """What a gate measured. Each gate records only some of these.

    `errors` has the worst error over its bound, by output and shape, and `worst_ratio` the worst of any right output.
    `margins` has how many bounds a narrower sum would err by, by output and accumulator.
    `resolution` has the smallest relative error that would have shown, by output.
    `regrouped` tells whether the error bounds were the wider ones, for a kernel that is not the formula as written.
    `functions` has the launches on the device, and `chips` those on each target chip.
    `unlaunched` has the kernels that no declaration launches, by file.
    `race_check` is a `RaceState`, or null where there was nothing to check. `race_gap` says what it left out, and why.
    """

    outputs: int = 0
    unjudged: int = 0
    refused: int = 0
    refused_shapes: list[str] = []
    worst_ratio: float | None = None
    errors: dict[str, dict[str, float]] = {}
    margins: dict[str, dict[str, float]] = {}
    bits: dict[str, int] = {}
    resolution: dict[str, float] = {}
    regrouped: bool = False
    functions: dict[str, FunctionUsage] = {}
    chips: dict[str, ChipResult] = {}
    modules: dict[str, Outcome] | None = None
    unlaunched: dict[str, list[str]] = {}
    race_check: str | None = None
    race_gap: str = ""

    @property
    def lacks_race_check(self) -> bool:
        return self.race_check not in (None, RaceState.COMPLETE)
