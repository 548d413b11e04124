"""A receipt's checks as rows of kernels and columns of gates."""

from dataclasses import dataclass, field
from functools import cached_property

from kernelgate.receipts._format.outcomes import Outcome, outcome_rank, worst
from kernelgate.receipts._format.predicate import GatesPredicate, Predicate
from kernelgate.receipts._format.rows import CheckRow


@dataclass
class MatrixRow:
    """One kernel and variant on one backend. Checkers other than the gates may have several checks in a cell."""

    number: int
    kernel: str
    title: str
    backend: str
    #: What a cell says where the run planned no check.
    absent: str
    #: By gate.
    checks: dict[str, list[CheckRow]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.title} on {self.backend}" if self.backend else self.title

    @property
    def all_checks(self) -> list[CheckRow]:
        return [check for checks in self.checks.values() for check in checks]

    @cached_property
    def outcome(self) -> Outcome:
        return worst(check.outcome for check in self.all_checks)

    @cached_property
    def rank(self) -> tuple[int, int]:
        """That of its worst check."""
        return min(check.rank for check in self.all_checks)

    def cell(self, gate: str) -> CheckRow | None:
        """Return the worst check of a gate."""
        return min(self.checks.get(gate, []), key=lambda check: outcome_rank(check.outcome), default=None)

    def anchor(self, check: CheckRow) -> str:
        """Return an HTML id for one of its checks, with none of the receipt's words in it."""
        index = next(index for index, each in enumerate(self.all_checks) if each is check)
        return f"c{self.number}-{index}"

    @cached_property
    def errors(self) -> dict[str, dict[str, float]]:
        """The worst error over its bound in any gate, by output and shape."""
        merged: dict[str, dict[str, float]] = {}
        for check in self.all_checks:
            for output, by_shape in check.metrics.errors.items():
                for shape, ratio in by_shape.items():
                    ratios = merged.setdefault(output, {})
                    ratios[shape] = max(ratio, ratios.get(shape, 0))
        return merged

    @cached_property
    def worst_error(self) -> float | None:
        """The worst error over its bound, if that is known."""
        if self.errors:
            return max(max(ratios.values()) for ratios in self.errors.values())
        ratios = []
        for check in self.all_checks:
            if check.metrics.worst_ratio is not None:
                if check.findings:
                    return None  # `worst_ratio` counts only right outputs, so it would understate the error.
                ratios.append(check.metrics.worst_ratio)
        return max(ratios, default=None)


def rows_of(predicate: Predicate) -> list[MatrixRow]:
    """Group a run's checks into rows, in the order of the receipt."""
    titles = predicate.kernel_titles()
    rows: dict[tuple[str, str, str], MatrixRow] = {}
    for check in predicate.checks:
        key = check.kernel, check.variant, check.backend
        if key not in rows:
            title = f"{titles[check.kernel]} {check.variant}".strip()
            rows[key] = MatrixRow(len(rows), check.kernel, title, check.backend, _absent(predicate, check.backend))
        rows[key].checks.setdefault(check.gate, []).append(check)
    return list(rows.values())


def _absent(predicate: Predicate, backend: str) -> str:
    if not isinstance(predicate, GatesPredicate):
        return Outcome.NOT_APPLICABLE
    return "left out" if any(device.backend == backend for device in predicate.devices) else "no device"


def column_titles(predicate: Predicate) -> dict[str, str]:
    """Return the heading of each gate that has a check, with the number by which options and advice name it."""
    titles = gate_titles(predicate)
    if not isinstance(predicate, GatesPredicate):
        return titles
    return {marker: f"{marker.removeprefix('gate')} {title}" for marker, title in titles.items()}


def gate_titles(predicate: Predicate) -> dict[str, str]:
    """Return the name of each gate that has a check, by its marker."""
    used = dict.fromkeys(check.gate for check in predicate.checks)
    return {marker: predicate.gates.get(marker) or marker for marker in (*predicate.gates, *used) if marker in used}
