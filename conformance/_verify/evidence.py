"""The checks of all the receipts together, by the kernel of the tree that they are about."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelgate._project.waivers import Gap, gaps_in
from kernelgate._verify.receipt import Receipt
from kernelgate.receipts._format.metrics import ChipResult
from kernelgate.receipts._format.outcomes import ACCEPTED, ControlOutcome, Outcome
from kernelgate.receipts._format.rows import CheckRow

# Every kernel has outputs to compare, so n/a shows nothing at this gate.
_ALWAYS_APPLIES = "gate3"


class Cell(NamedTuple):
    """A check that may be required. `kernel` is FILE::NAME, with the file relative to the project."""

    kernel: str
    variant: str
    gate: str
    backend: str


@dataclass(slots=True)
class Result:
    """One receipt's check of a cell."""

    receipt: Receipt
    check: CheckRow
    cell: Cell
    #: Whether it is authentic and fresh, with its controls red.
    is_valid: bool
    #: Whether its outcome is accepted, or waivers and other receipts make up for what it lacks.
    is_accepted: bool
    is_waived: bool = False

    @property
    def chips(self) -> dict[str, ChipResult]:
        """Gate 5's result for each target chip."""
        return self.check.metrics.chips

    def on_chip(self, chip: str | None) -> ChipResult | None:
        return None if chip is None else self.chips.get(chip)

    def gaps(self) -> Iterator[Gap]:
        """Yield each part of the check that is unproven or was not run."""
        return gaps_in(self.check, self.cell.kernel, self.receipt.predicate.target_of(self.check))


class Evidence:
    """The results in the receipts of the gates. `base` is the project's folder."""

    def __init__(self, receipts: Sequence[Receipt], base: Path) -> None:
        self._base = base
        self.by_receipt = {receipt: list(self._results(receipt)) for receipt in receipts if receipt.gates_run}
        self.by_cell: dict[Cell, list[Result]] = {}
        for results in self.by_receipt.values():
            for result in results:
                self.by_cell.setdefault(result.cell, []).append(result)

    def _results(self, receipt: Receipt) -> Iterator[Result]:
        keys = receipt.kernel_keys(self._base, receipt.declarations)
        controls = receipt.predicate.controls
        controlled = {control.scope for control in controls if control.outcome == ControlOutcome.RED}
        is_void = any(control.outcome == ControlOutcome.MISSED for control in controls)
        is_valid_run = receipt.is_authentic and not is_void and not receipt.lacks_shards
        for check in receipt.predicate.checks:
            is_inapplicable = check.outcome == Outcome.NOT_APPLICABLE
            is_valid = (
                is_valid_run
                and check.kernel in keys
                and check.kernel not in receipt.stale_kernels
                and check.id not in receipt.outdated_checks
                and (is_inapplicable or check.scope in controlled)
            )
            is_accepted = check.outcome in ACCEPTED and not (is_inapplicable and check.gate == _ALWAYS_APPLIES)
            cell = Cell(keys.get(check.kernel, f"/{check.kernel}"), check.variant, check.gate, check.backend)
            yield Result(receipt, check, cell, is_valid, is_accepted)
