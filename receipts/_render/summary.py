"""The plain lines of a receipt: one for each backend, and a few for each failure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome, worst
from kernelgate.receipts._format.predicate import GatesPredicate, Predicate
from kernelgate.receipts._format.rows import LIMITS_GATE, CheckRow, FindingRecord
from kernelgate.receipts._format.severities import severity_words
from kernelgate.receipts._format.verdict import Blocker, blockers, check_blocker
from kernelgate.receipts._text import abridged, abridged_lines, counted

# A SUMMARY line counts these only where there are some.
_RARE_OUTCOMES = {
    Outcome.KNOWN: "with known findings",
    Outcome.UNPROVEN: "unproven",
    Outcome.NOT_RUN: "not fully run",
    Outcome.NOT_APPLICABLE: "n/a",
}
# These stop gate 5 before it has checked any limit, so they are not counted as limit problems.
_NOT_LIMITS = ("compile-error", "launcher-error", "crash", "timeout")
_MOST_RACE_LINES, _MOST_NAMES = 5, 3


def summary_lines(predicate: Predicate) -> Iterator[str]:
    """Yield a SUMMARY line for each backend that has checks, or one that says there were none, after any caveats."""
    if isinstance(predicate, GatesPredicate) and predicate.shard:
        yield f"SHARD {predicate.shard} of a run; it counts only with the others, in kernelgate verify"
    yield from race_lines(predicate)
    for backend in dict.fromkeys(check.backend for check in predicate.checks):
        yield _summary(predicate, backend)
    if not predicate.checks:
        yield _summary(predicate, None)


def kernel_outcomes(checks: Iterable[CheckRow]) -> Counter[Outcome]:
    """Count kernels by the worst outcome of their checks."""
    by_kernel: dict[str, set[Outcome]] = {}
    for check in checks:
        by_kernel.setdefault(check.kernel, set()).add(check.outcome)
    return Counter(worst(outcomes) for outcomes in by_kernel.values())


def failure_lines(heading: str, findings: Sequence[FindingRecord]) -> Iterator[str]:
    """Yield the lines of each finding. `heading` names the gate, kernel and backend."""
    for finding in findings:
        yield f"{'KNOWN' if finding.known else 'FAIL'} {heading}: {finding.summary} [{finding.reason}]"
        if words := severity_words(finding.severity):
            yield f"  severity: {words}"
        for line in (*finding.lines, *finding.log.splitlines()):
            yield f"  {line}"


def blocker_lines(predicate: Predicate) -> dict[Blocker, str]:
    """Return a line for each blocker other than a failed check. Checks that were not run for one cause share one."""
    failed = {check_blocker(check) for check in predicate.checks if check.outcome == Outcome.FAIL}
    lines = {blocker: blocker.message for blocker in blockers(predicate) if blocker not in failed}
    by_detail: dict[str, list[Blocker]] = {}
    for check in predicate.checks:
        if check.outcome == Outcome.NOT_RUN and (blocker := check_blocker(check)) in lines:
            by_detail.setdefault(check.detail, []).append(blocker)
    for first, *others in by_detail.values():
        if others:
            lines[first] += f" (and {counted(len(others), 'more check')}, for the same cause)"
        for other in set(others) - {first}:
            del lines[other]
    return lines


def backends_not_run(predicate: Predicate) -> list[tuple[str, str]]:
    """Return each backend that some kernel is declared for and that launched nothing, with why."""
    declared = {backend for contract in predicate.contracts().values() for backend in contract.options}
    return [(entry.backend, entry.why) for entry in predicate.not_run if entry.backend in declared]


def by_cause(entries: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Join the names that have one cause."""
    names: dict[str, list[str]] = {}
    for name, why in entries:
        names.setdefault(why, []).append(name)
    return [(", ".join(alike), why) for why, alike in names.items()]


def race_lines(predicate: Predicate) -> list[str]:
    """Name the kernels that gate 2 accepted without its whole check for races, in a line for each cause."""
    titles = predicate.kernel_titles()
    kernels: dict[tuple[str, str], dict[str, None]] = {}
    for check in (check for check in predicate.checks if check.race_gap):
        kernels.setdefault((check.backend, check.race_gap), {})[titles.get(check.kernel, check.kernel)] = None
    lines = [
        f"RACES not fully checked in {abridged(names, _MOST_NAMES)} on {backend}: {gap}"
        for (backend, gap), names in kernels.items()
    ]
    return list(abridged_lines(lines, _MOST_RACE_LINES, " in the receipt"))


def _summary(predicate: Predicate, backend: str | None) -> str:
    """Count a backend's kernels and controls. Each is counted once, so the parts add up."""
    checks = [check for check in predicate.checks if check.backend == backend]
    kernels = kernel_outcomes(checks)
    controls = Counter(control.outcome for control in predicate.controls if control.backend == backend)
    limit_checks = [check for check in checks if check.gate == LIMITS_GATE]
    findings = (finding for check in limit_checks for finding in check.findings)
    limit_problems = sum(not finding.known and finding.reason not in _NOT_LIMITS for finding in findings)
    names = dict.fromkeys(device.name for device in predicate.devices if device.backend == backend)
    device = f"{', '.join(names) or 'no device'}, {backend}" if backend else "no device"
    ran = {check.gate for check in checks if check.outcome != Outcome.NOT_RUN}
    only = [gate.removeprefix("gate") for gate in predicate.gates if gate in ran]
    scope = f"; only gate{'s' * (len(only) > 1)} {', '.join(only)}" if 0 < len(only) < len(predicate.gates) else ""
    if scope and any(check.gate not in ran for check in checks):
        scope += " could run"
    rare = "".join(f", {kernels[outcome]} {words}" for outcome, words in _RARE_OUTCOMES.items() if kernels[outcome])
    idle = f", {controls[ControlOutcome.NOT_RUN]} not run" if controls[ControlOutcome.NOT_RUN] else ""
    with_own_line = {check.backend for check in predicate.checks}
    others = [name for name, _ in backends_not_run(predicate) if name not in with_own_line]
    return (
        f"SUMMARY [{device}{scope}] {counted(kernels.total(), 'kernel')}: "
        f"{kernels[Outcome.PASS]} pass, {kernels[Outcome.FAIL]} fail{rare}; "
        f"{counted(controls.total(), 'control')}: {controls[ControlOutcome.RED]} red as planted, "
        f"{controls[ControlOutcome.MISSED]} missed{idle}; {counted(limit_problems, 'limit problem')}"
        f"{'; other backends not run: ' * bool(others)}{', '.join(others)}"
    )
