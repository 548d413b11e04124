"""How much headroom each kernel's launches leave on each target chip, and on the devices that ran them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgate.receipts._format.metrics import FunctionUsage, NearestLimit
from kernelgate.receipts._format.outcomes import Outcome, worst
from kernelgate.receipts._format.predicate import DeviceRecord, Predicate
from kernelgate.receipts._format.rows import LIMITS_GATE, CheckRow
from kernelgate.receipts._render.matrix import MatrixRow
from kernelgate.receipts._text import counted

# sm_90a and sm_100f run on sm_90 and sm_100.
_FEATURE_SUFFIX = re.compile(r"(?<=^sm_\d\d)[af]$|(?<=^sm_\d\d\d)[af]$")
_NO_LIMIT = NearestLimit(rule="", used=0, limit=0)


@dataclass(frozen=True)
class LargestLaunch:
    """One function's largest launch, with the limit that it comes nearest to."""

    kernel: str
    function: str
    usage: FunctionUsage
    nearest: NearestLimit

    @property
    def share(self) -> float | None:
        return self.nearest.share


class Trouble(NamedTuple):
    """A kernel whose outcome on a chip is not a pass."""

    kernel: str
    outcome: Outcome
    why: str


@dataclass
class ChipHeadroom:
    """All the kernels of a run on one target chip, or on one device."""

    name: str
    #: Whether kernels ran on it. Gate 5 alone only works out whether they would fit.
    has_run: bool
    outcomes: list[Outcome] = field(default_factory=list)
    troubles: list[Trouble] = field(default_factory=list)
    #: Tightest first.
    launches: list[LargestLaunch] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        return worst(self.outcomes or [Outcome.NOT_RUN])

    @property
    def tightest(self) -> LargestLaunch | None:
        """The launch that comes nearest to a limit, if any limit is known."""
        return self.launches[0] if self.launches and self.launches[0].share is not None else None

    @property
    def spilling(self) -> int:
        """The number of functions that spill registers."""
        return sum(bool(launch.usage.spill_bytes) for launch in self.launches)

    @property
    def why_not_run(self) -> str:
        """What was left undone on it, or the empty string."""
        if missed := [trouble.why for trouble in self.troubles if trouble.outcome == Outcome.NOT_RUN]:
            some = f" for {len(missed)} of {len(self.outcomes)}" if len(missed) < len(self.outcomes) else ""
            return f"limits not checked{some}: {missed[0]}"
        return "" if self.has_run else "only limits were checked"

    def add_outcome(self, kernel: str, outcome: Outcome, why: str) -> None:
        self.outcomes.append(outcome)
        if outcome != Outcome.PASS:
            self.troubles.append(Trouble(kernel, outcome, why))


def chips_of(predicate: Predicate, rows: Iterable[MatrixRow]) -> list[ChipHeadroom]:
    """Return the headroom on each device and target chip: failures first, then devices, then by name."""
    checks = [(row, check) for row in rows for check in row.all_checks]
    devices, targets = _on_devices(predicate, checks), _on_target_chips(predicate, checks)
    chips = [*sorted(devices, key=_natural_order), *sorted(targets, key=_natural_order)]
    for chip in chips:
        chip.launches.sort(key=lambda launch: -(launch.share or 0))
    return sorted(chips, key=lambda chip: chip.outcome != Outcome.FAIL)


def headroom_line(chip: ChipHeadroom) -> str:
    """Describe a chip's outcome and its tightest launch."""
    line = f"{chip.name}: {chip.outcome}"
    if tightest := chip.tightest:
        line += f"; {tightest.kernel} uses {percent(tightest.share)} of {tightest.nearest.rule}"
        line += f" ({tightest.nearest.used:,} of {tightest.nearest.limit:,})"
    if chip.spilling:
        line += f"; spills in {chip.spilling} of {counted(len(chip.launches), 'function')}"
    return line


def percent(share: float | None) -> str:
    """Format a share of a limit, so that rounding never makes a launch seem to fit."""
    if share is None:
        return "\N{EN DASH}"
    return f"{max(share, 1.01) if share > 1 else share:.0%}"


def _on_target_chips(predicate: Predicate, checks: list[tuple[MatrixRow, CheckRow]]) -> Iterable[ChipHeadroom]:
    launched = {
        (check.backend, check.runner)
        for check in predicate.checks
        if check.gate != LIMITS_GATE and check.outcome != Outcome.NOT_RUN
    }
    ran_on = {device.target for device in predicate.devices if (device.backend, device.runner) in launched}
    chips: dict[str, ChipHeadroom] = {}

    def chip(name: str) -> ChipHeadroom:
        return chips.setdefault(name, ChipHeadroom(name, has_run=_FEATURE_SUFFIX.sub("", name) in ran_on))

    answered = set()
    for row, check in checks:
        for name, result in check.metrics.chips.items():
            answered.add((row.kernel, name))
            chip(name).add_outcome(row.title, result.outcome, result.detail)
            for function, usage in result.functions.items():
                chip(name).launches.append(LargestLaunch(row.title, function, usage, usage.nearest or _NO_LIMIT))
    for contract in predicate.contracts().values():
        for name in contract.chips or ():
            if (contract.id, name) not in answered:
                chip(name).add_outcome(contract.name, Outcome.NOT_RUN, "no check of gate 5 covered it")
    return chips.values()


def _on_devices(predicate: Predicate, checks: list[tuple[MatrixRow, CheckRow]]) -> Iterable[ChipHeadroom]:
    chips: dict[str, ChipHeadroom] = {}
    for row, check in checks:
        device = predicate.device_of(check)
        if device is None or not check.metrics.functions:
            continue
        launches = [
            LargestLaunch(row.title, function, usage, _nearest_on_device(usage, device))
            for function, usage in check.metrics.functions.items()
        ]
        # A check that failed or was not run for a target chip's sake says nothing against this device.
        is_excused = any(result.outcome != Outcome.PASS for result in check.metrics.chips.values())
        fits = is_excused and all((launch.share or 0) <= 1 for launch in launches)
        chip = chips.setdefault(device.name, ChipHeadroom(device.name, has_run=True))
        chip.add_outcome(row.title, Outcome.PASS if fits else check.outcome, check.detail)
        chip.launches += launches
    return chips.values()


def _nearest_on_device(usage: FunctionUsage, device: DeviceRecord) -> NearestLimit:
    """Return the nearer of the two limits that a receipt records for a device."""
    limits = (
        NearestLimit(rule="threads", used=usage.threads or 0, limit=device.max_threads or 0),
        NearestLimit(rule="shared-memory", used=usage.shared_bytes or 0, limit=device.max_shared_bytes or 0),
    )
    return max(limits, key=lambda limit: limit.share or 0)


def _natural_order(chip: ChipHeadroom) -> str:
    """Return a sort key that puts sm_90 before sm_100."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), chip.name)
