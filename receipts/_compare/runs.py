"""What changed between two intact receipts of one checker."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from kernelgate.receipts._compare.changes import Change, from_to, improvement, note, regression
from kernelgate.receipts._compare.contracts import contract_changes, new_contract, unknown_field_changes
from kernelgate.receipts._compare.figures import figure_changes
from kernelgate.receipts._compare.moves import following, moves
from kernelgate.receipts._format.contracts import Contract
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome, Verdict, outcome_rank
from kernelgate.receipts._format.predicate import CommandPredicate, GatesPredicate, Predicate, Subject
from kernelgate.receipts._format.rows import OWN_CONTROL, CheckRow, ControlRow
from kernelgate.receipts._format.statement import Statement
from kernelgate.receipts._format.verdict import blockers, verdict


def compare(base: Statement, head: Statement) -> list[Change]:
    """Return every change: verdicts first, then contracts, then what is no longer checked, then figures."""
    pair = _RunPair(base, head)
    changes = (
        *pair.verdicts(),
        *pair.contracts(),
        *pair.coverage(),
        *pair.controls(),
        *pair.figures(),
        *_subjects(base.subjects, head.subjects),
        *_options(base.predicate, head.predicate),
        *_environment(base.predicate, head.predicate),
    )
    return list(dict.fromkeys(changes))


class _RunPair:
    """Two runs, with the base's kernels, checks and controls held under the ids that they have in the head."""

    def __init__(self, base_statement: Statement, head_statement: Statement) -> None:
        self._base = base = base_statement.predicate
        self._head = head = head_statement.predicate
        self._moves = moves(base.kernels, head.kernels)
        self._titles = {self._moved(key): title for key, title in base.kernel_titles().items()} | head.kernel_titles()
        self._old_kernels = {self._moved(key): raw for key, raw in _raw_kernels(base_statement).items()}
        self._new_kernels = _raw_kernels(head_statement)
        self._old_contracts = {
            self._moved(key): following(contract, self._moves) for key, contract in base.contracts().items()
        }
        self._new_contracts = head.contracts()
        self._old_checks = {
            self._moved_row(check.id): replace(check, kernel=self._moved(check.kernel)) for check in base.checks
        }
        self._new_checks = {check.id: check for check in head.checks}
        self._gone_backends = {check.backend for check in base.checks} - {check.backend for check in head.checks}
        self._gone_gates = {check.gate for check in base.checks} - {check.gate for check in head.checks}

    def verdicts(self) -> Iterator[Change]:
        was, now = verdict(self._base), verdict(self._head)
        if now == Verdict.PASS and was != now:
            yield improvement("verdict changed", f"{was} -> {now}")
        elif was != now:
            why = next(blocker.message for blocker in blockers(self._head) if blocker.verdict == now)
            step = f"{was} -> {now}: {why}"
            yield (
                regression("verdict changed", step)
                if outcome_rank(now) < outcome_rank(was)
                else note("verdict changed", step)
            )
        for problem in self._head.problems:
            if problem not in self._base.problems:
                yield regression("new problem", problem.message)
        for key, check in self._new_checks.items():
            yield from (change.of(self._title(check)) for change in _outcomes(self._old_checks.get(key), check))

    def contracts(self) -> Iterator[Change]:
        yield from (note("kernel moved", f"{old} -> {new}") for old, new in self._moves.items())
        for key in self._new_kernels:
            yield from (change.of(self._titles[key]) for change in self._kernel_changes(key))

    def coverage(self) -> Iterator[Change]:
        """Yield what is no longer checked. A dropped kernel, gate or backend is reported in place of its checks."""
        yield from (regression("dropped backend", f"{name}, for every kernel") for name in sorted(self._gone_backends))
        yield from (regression("dropped gate", f"{name}, for every kernel") for name in sorted(self._gone_gates))
        kept = {*self._new_kernels, *(check.kernel for check in self._new_checks.values())}
        declared = self._head.declared_kernels()
        for key, title in self._titles.items():
            if key not in kept:
                why = "it is still declared, but was not selected" if key in declared else ""
                yield regression("dropped kernel", why).of(title)
        for key, check in self._old_checks.items():
            if key not in self._new_checks and check.kernel in kept and not self._is_lost_check_reported(check):
                yield regression("dropped check", f"it was {check.outcome}").of(self._title(check))
        for key, check in self._new_checks.items():
            if key not in self._old_checks and check.kernel in self._old_kernels and check.outcome == Outcome.PASS:
                yield improvement("new check").of(self._title(check))

    def controls(self) -> Iterator[Change]:
        old = {self._moved_row(control.id): control for control in self._base.controls}
        new = {control.id: control for control in self._head.controls}
        for key, control in new.items():
            was, now = old[key].outcome if key in old else "new", control.outcome
            if was != now and now != ControlOutcome.RED:
                yield regression("control is not red", f"{was} -> {now}: {control.detail}").of(key)
            elif was != now:
                yield improvement("control is red", f"{was} -> {now}").of(key)
            elif old[key].planted != control.planted:
                yield regression("control plants another fault", from_to(old[key].planted, control.planted)).of(key)
        for key, control in old.items():
            if key not in new and not self._is_lost_control_reported(key, control):
                yield regression("dropped control").of(key)

    def figures(self) -> Iterator[Change]:
        has_same_seed = _seed(self._base) == _seed(self._head)
        for key, check in self._new_checks.items():
            if key in self._old_checks:
                old, new = self._contracts_of(check.kernel)
                changes = figure_changes(
                    self._old_checks[key],
                    check,
                    has_same_inputs=has_same_seed and _decides_inputs(old) == _decides_inputs(new),
                    undeclared_chips=_lost(old.chips or (), new.chips or ()),
                )
                yield from (change.of(self._title(check)) for change in changes)

    def _kernel_changes(self, key: str) -> Iterator[Change]:
        old, new = self._contracts_of(key)
        if key not in self._old_kernels:
            yield from new_contract(new)
        else:
            yield from contract_changes(old, new)
            yield from unknown_field_changes(self._old_kernels[key], self._new_kernels[key])

    def _contracts_of(self, kernel_id: str) -> tuple[Contract, Contract]:
        """Return a kernel's old and new contracts. Where a run has none, it is one that promises nothing."""

        def find(contracts: dict[str, Contract], kernels: dict[str, Json]) -> Contract:
            files = kernels[kernel_id]["files"] if kernel_id in kernels else []
            return contracts.get(kernel_id) or Contract(id=kernel_id, name="", files=files)

        return find(self._old_contracts, self._old_kernels), find(self._new_contracts, self._new_kernels)

    def _moved(self, kernel_id: str) -> str:
        return self._moves.get(kernel_id, kernel_id)

    def _moved_row(self, row_id: str) -> str:
        owner, separator, name = row_id.rpartition("::")
        return self._moved(owner) + separator + name

    def _title(self, check: CheckRow) -> str:
        named = " ".join(filter(None, (self._titles[check.kernel], check.variant, check.gate)))
        return f"{named} on {check.backend}" if check.backend else named

    def _is_lost_check_reported(self, check: CheckRow) -> bool:
        """Return whether the loss of its gate, backend or variant is reported already."""
        old, new = self._contracts_of(check.kernel)
        return (
            check.gate in self._gone_gates
            or check.backend in self._gone_backends
            or check.backend in _lost(old.options, new.options)
            or check.variant in _lost(old.variants or (), new.variants or ())
        )

    def _is_lost_control_reported(self, key: str, control: ControlRow) -> bool:
        """Return whether the loss of its gate, its backend or its declaration is reported already."""
        if control.gate in self._gone_gates or control.backend in self._gone_backends:
            return True
        owner = key.rpartition("::")[0]
        old, new = self._contracts_of(owner)
        prefix = f"{owner}{OWN_CONTROL}{control.gate}-{control.backend}-"
        return any(key == prefix + declared.name for declared in old.controls if declared not in new.controls)


def _raw_kernels(statement: Statement) -> dict[str, Json]:
    return {kernel["id"]: kernel for kernel in statement.json["predicate"]["kernels"]}


def _lost(old: Iterable[str], new: Iterable[str]) -> set[str]:
    return set(old) - set(new)


def _seed(predicate: Predicate) -> int | None:
    return predicate.seed if isinstance(predicate, GatesPredicate) else None


def _decides_inputs(contract: Contract) -> tuple[object, ...]:
    """Return the fields that, with the seed, decide the values that each shape is tried on."""
    return contract.served, contract.dims, contract.domain, contract.op


def _outcomes(old: CheckRow | None, new: CheckRow) -> Iterator[Change]:
    """Compare the outcomes of a check and of its outputs."""
    if old is None:
        if new.outcome not in (Outcome.PASS, Outcome.NOT_APPLICABLE):
            yield regression("new check does not pass", f"{new.outcome}: {new.detail}")
        return
    yield from (regression("dropped output", name) for name in old.outputs if name not in new.outputs)
    if old.outcome != new.outcome:
        yield _changed_outcome("verdict changed", old.outcome, new.outcome, "", new.detail)
    elif new.outcome == Outcome.FAIL:
        added = ", ".join(sorted(_failure_reasons(new) - _failure_reasons(old)))
        yield regression("fails for a new reason", f"{added}: {new.detail}") if added else note("still fails")
    for name, now in new.outputs.items():
        was = old.outputs.get(name, now)
        # Where the check's own outcome changed, that says it all, unless a new pass hides another output's change.
        is_hidden = new.outcome == Outcome.PASS and now != Outcome.PASS and was != old.outcome
        if was != now and (old.outcome == new.outcome or is_hidden):
            yield _changed_outcome("output's verdict changed", was, now, f"{name}: ", new.detail)


def _failure_reasons(check: CheckRow) -> set[str]:
    return {finding.reason for finding in check.findings if not finding.known}


def _changed_outcome(what: str, was: Outcome, now: Outcome, prefix: str, why: str) -> Change:
    """Judge a changed outcome. Only a pass is an improvement: a failure that became n/a or known was only excused."""
    step = f"{prefix}{was} -> {now}"
    if now == Outcome.PASS:
        return improvement(what, step)
    if (was, now) == (Outcome.NOT_RUN, Outcome.NOT_APPLICABLE):
        return note(what, f"{step}: {why}")
    return regression(what, f"{step}: {why}")


def _subjects(base: list[Subject], head: list[Subject]) -> Iterator[Change]:
    old = {subject.name: subject.digest for subject in base}
    for subject in head:
        if subject.kind == "external" and subject.name not in old:
            yield regression("new file outside the project, which verify cannot compare").of(subject.name)
        elif subject.kind != "image" and subject.name in old and old[subject.name] != subject.digest:
            yield note("file changed").of(subject.name)


def _options(base: Predicate, head: Predicate) -> Iterator[Change]:
    if isinstance(base, CommandPredicate) and isinstance(head, CommandPredicate):
        # A command has no contracts, so its options are what it can weaken: thresholds, orders and waivers.
        old, new = base.selection, head.selection
        for key in old | new:
            if old.get(key) != new.get(key):
                yield regression("option changed", f"{key}: {from_to(old.get(key), new.get(key))}")
    elif isinstance(base, GatesPredicate) and isinstance(head, GatesPredicate):
        if base.selection.deep and not head.selection.deep:
            yield regression("the run is no longer deep")
        if base.seed != head.seed:
            yield note("seed changed, which moves errors and margins", from_to(base.seed, head.seed))


def _environment(base: Predicate, head: Predicate) -> Iterator[Change]:
    if base.tool.version != head.tool.version:
        yield note("kernelgate's version changed", from_to(base.tool.version, head.tool.version))
    old_devices = {(device.backend, device.runner): device for device in base.devices}
    by_name = {(device.backend, device.runner, device.name): device for device in base.devices}
    for new in head.devices:
        old = by_name.get((new.backend, new.runner, new.name)) or old_devices.get((new.backend, new.runner), new)
        for what, was, now in (
            ("device changed", old.name, new.name),
            ("driver changed", old.driver, new.driver),
            ("compiler changed", old.compiler, new.compiler),
        ):
            if was != now:
                yield note(what, from_to(was, now)).of(new.backend)
