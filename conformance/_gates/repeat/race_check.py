"""What either race check, CUDA's schedules or Oclgrind, adds to gate 2's result beyond its findings."""

from dataclasses import dataclass

from kernelgate.receipts._format.metrics import RaceState


@dataclass(frozen=True)
class RaceCheck:
    #: None where there is nothing to check.
    state: RaceState | None = None
    #: What was done, and what was not and why.
    note: str = ""
    gap: str = ""
    #: The reason codes that it could not rule out.
    undecided: frozenset[str] = frozenset()
    #: Whether it left out a kernel that it should have managed, so that the gate may not pass.
    is_unproven: bool = False

    @property
    def figures(self) -> dict[str, str]:
        return {key: str(value) for key, value in (("race_check", self.state), ("race_gap", self.gap)) if value}


def unavailable_on(backend: str) -> RaceCheck | None:
    """Return the result for a backend that has neither check, or None if it has one."""
    if backend not in ("hip", "metal", "xpu"):
        return None
    return RaceCheck(
        RaceState.NOT_RUN, gap=f"no race schedules on {backend}, so a race shows only if it is lost by itself"
    )
