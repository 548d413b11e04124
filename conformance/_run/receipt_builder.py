"""Make a receipt of a run's plans and results. Whatever has no result was not run."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from kernelgate._catalog import GATES
from kernelgate._judge.request import Dependencies
from kernelgate._project.git import top_of
from kernelgate._provenance.records import Pin, Tree
from kernelgate._provenance.stamp import stamped_receipt, subject
from kernelgate._run.full_disk import FULL_DISK
from kernelgate._run.plan import NO_CALL, Call, Plan, idle_backend
from kernelgate._run.results import CheckResult, ControlResult, Result
from kernelgate.receipts._format.contracts import Contract, Declaration, DeclaredKernel
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome, outcome_rank
from kernelgate.receipts._format.predicate import DeviceRecord, RunProblem, Selection, Subject
from kernelgate.receipts._format.rows import OWN_CONTROL, CheckRow, ControlRow, Scope
from kernelgate.receipts._format.statement import Statement

_Row = TypeVar("_Row", CheckRow, ControlRow)


def state_folder(root: Path) -> Path:
    """Make and return the folder for runs' own files. It hides itself from git, so a run does not dirty the tree."""
    folder = root / ".kernelgate"
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        with (folder / ".gitignore").open("x") as file:
            file.write("*\n")
    return folder


class ReceiptBuilder:
    """Gathers one run. `plans` are by worker. `tree` has the fields about the project, for when there is no plan.

    `calls` are those of `kg.check`, which bring their own results.
    """

    def __init__(self, root: Path, plans: Mapping[str, Plan], tree: Tree | None, calls: Sequence[Call] = ()) -> None:
        self._root = root.resolve()
        # In the workers' own order, in which gw10 follows gw9.
        self._plans = {worker: plans[worker] for worker in sorted(plans, key=lambda name: (len(name), name))}
        # The others must agree with this one, which is from this host if any is.
        self._main_plan = min(self._plans.values(), key=lambda plan: plan.is_remote, default=Plan())
        # xdist's workers report in any order.
        calls = sorted(calls, key=lambda call: [kernel.contract.id for kernel in call.plan.kernels])
        self._call_plans = [call.plan for call in calls]
        self._tree = _joined([self._main_plan.tree or tree, *(plan.tree for plan in self._call_plans)])
        self._kernels = {kernel.contract.id: kernel.contract for kernel in self._main_plan.kernels}
        self._hosts = list(dict.fromkeys(plan.host for plan in (*self._plans.values(), *self._call_plans)))
        self._problems: list[RunProblem] = []
        #: The planned rows, by id.
        self._checks: dict[str, CheckRow] = {}
        self._controls: dict[str, ControlRow] = {}
        #: The rows with their results, by id and by device.
        self._check_results: dict[str, dict[str, CheckRow]] = {}
        self._control_results: dict[str, dict[str, ControlRow]] = {}
        #: The devices that each control is planned for.
        self._planned_on: dict[str, set[str]] = {}
        #: The devices on which a gate ran, by scope and kernel. The empty kernel stands for any.
        self._ran_on: dict[tuple[Scope, str], set[str]] = {}
        #: Each file's kind, by its name and its hash.
        self._pins: dict[str, dict[str, str]] = {}
        self._images: set[tuple[str, str]] = set()
        #: What each kernel's checks were seen to depend on, with the files of their pins.
        self._found: dict[str, Dependencies] = {}
        self._add_plan(self._main_plan, is_main=True)
        for plan in self._plans.values():
            if plan is not self._main_plan:
                self._add_plan(plan, is_main=False)
                self._compare_with_main_plan(plan)
        for plan in self._call_plans:
            self._add_call_plan(plan)
        self._planned_files = {name for name, kinds in self._pins.items() if "source" not in kinds.values()}
        for call in calls:
            for item in call.results:
                self._record(call.plan, item.id, item.result)

    def add_problem(self, kind: str, message: str) -> None:
        problem = RunProblem(kind=kind, message=message)
        if problem not in self._problems:
            self._problems.append(problem)

    def _add_call_plan(self, plan: Plan) -> None:
        self._add_plan(plan, is_main=True)
        for contract in (kernel.contract for kernel in plan.kernels):
            if self._kernels.setdefault(contract.id, contract) != contract:
                self.add_problem("collection-error", f"{contract.id} names two different kernels")

    def _add_plan(self, plan: Plan, *, is_main: bool) -> None:
        for problem in plan.problems:
            self.add_problem(problem.kind, problem.message)
        self._checks |= {check.id: check for check in plan.checks}
        for control in plan.controls:
            self._controls[control.id] = control
            self._planned_on.setdefault(control.id, set()).add(self._device_id(control, plan))
        for pin in _planned_pins(plan):
            if pin.kind == "external" and is_main:
                self._pins.setdefault(pin.name, {})[pin.digest] = pin.kind  # Two of these may have one name.
            elif not self._add_pin(pin):
                how = "changed during the run" if is_main else "is not the same for all the xdist workers"
                self.add_problem("changed", f"{pin.name} {how}")

    def _compare_with_main_plan(self, plan: Plan) -> None:
        main = self._main_plan
        if plan.version != main.version:
            self.add_problem("collection-error", "the xdist workers have different releases of kernelgate")
        elif (plan.kernels, plan.checks, plan.shard) != (main.kernels, main.checks, main.shard):
            self.add_problem("collection-error", "the xdist workers did not all collect the same kernels")

    def _device_id(self, record: CheckRow | ControlRow | DeviceRecord, plan: Plan) -> str:
        """Name a worker's device: "cuda:0@1" for device 0 of the first host, and "cuda@1" if that host has none."""
        host = self._hosts.index(plan.host) + 1
        index = record.index if isinstance(record, DeviceRecord) else plan.spares.get(record.id, UNSET)
        if index is not UNSET:
            return f"{record.backend}:{index}@{host}"
        for device in plan.devices:
            if (device.backend, device.runner) == (record.backend, record.runner):
                return f"{record.backend}:{device.index}@{host}"
        return f"{record.backend}@{host}"

    def _add_pin(self, pin: Pin) -> bool:
        """Record a file's hash, and return whether it agrees with any that is recorded already."""
        return pin.digest in self._pins.setdefault(pin.name, {pin.digest: pin.kind})

    def record(self, worker: str, test_id: str, result: Result) -> None:
        """Take in the result of a check or a control. A failure stays, whatever a later attempt gives."""
        self._record(self._plans.get(worker), test_id, result)

    def _record(self, plan: Plan | None, test_id: str, result: Result) -> None:
        if plan is not None and isinstance(result, CheckResult) and test_id in self._checks:
            self._record_check(self._checks[test_id], plan, result)
        elif plan is not None and isinstance(result, ControlResult) and test_id in self._controls:
            self._record_control(self._controls[test_id], plan, result)
        else:
            self.add_problem("collection-error", f"{test_id} ran, but is not in the plan")
        if result.is_disk_full:
            self.add_problem("interrupted", FULL_DISK)

    def _record_check(self, planned: CheckRow, plan: Plan, result: CheckResult) -> None:
        results, device = self._check_results.setdefault(planned.id, {}), self._device_id(planned, plan)
        if results.get(device, planned).outcome == Outcome.FAIL:
            return
        results[device] = result.row(planned, device)
        if result.gate_ran:
            for kernel in ("", planned.kernel):
                self._ran_on.setdefault((planned.scope, kernel), set()).add(device)
        self._images.update(result.libraries.items())
        self._images.update((planned.image_prefix + name, digest) for name, digest in result.images.items())
        found = self._found.setdefault(planned.kernel, Dependencies())
        found.add(result.dependencies)
        for pin in result.pins:
            # A process reports all that it has read, and the plan says better whose its own files are.
            if pin.kind != "declaration" or pin.name not in self._planned_files:
                found.files[pin.name] = pin.digest
            if pin.kind == "external" and pin.name not in self._planned_files:
                self._pins.setdefault(pin.name, {})[pin.digest] = pin.kind
            elif not self._add_pin(pin):
                self.add_problem("changed", f"{pin.name} changed during the run")

    def _record_control(self, planned: ControlRow, plan: Plan, result: ControlResult) -> None:
        results, device = self._control_results.setdefault(planned.id, {}), self._device_id(planned, plan)
        if results.get(device, planned).outcome != ControlOutcome.MISSED:
            results[device] = result.row(planned)

    def statement(self, seed: int, selection: Selection, started: float) -> Statement:
        """Return the receipt of all that has been recorded."""
        plan, tree = self._main_plan, self._tree
        # A shard or a change may be left with nothing, but only if there was something to choose from.
        is_partial = plan.shard or selection.changed
        if not self._checks and not plan.is_narrowed and (is_partial or not self._problems):
            self.add_problem("nothing-selected", self._why_nothing())
        self._check_named_backends(selection.backends)
        called = {check.backend for each in self._call_plans for check in each.checks}
        unused = plan.not_run if self._plans else next((each.not_run for each in self._call_plans if each.not_run), [])
        fields = {
            "seed": seed,
            "selection": selection,
            "shard": plan.shard or UNSET,
            "devices": self._devices(),
            "not_run": [each for each in unused if each.backend not in called],
            "problems": self._problems,
            "gates": {gate.marker: gate.name for gate in GATES.values()},
            "kernels": [self._contract(contract) for contract in self._kernels.values()],
            "checks": [self._check_row(check) for check in self._checks.values()],
            "controls": [self._control_row(control) for control in self._controls.values()],
        }
        if tree is not None:
            # Another host's checkout may lie elsewhere in its repository, so the folder is this one's.
            folder = self._root.relative_to(top_of(self._root)).as_posix()
            declarations = [self._declaration(each, tree) for each in tree.declarations]
            fields |= {"folder": folder, "declarations": declarations, "policy": tree.policy}
        present = {name: value for name, value in fields.items() if value is not UNSET}
        return stamped_receipt("gates", self._root, started, self._subjects(), **present)

    def _check_named_backends(self, named: Sequence[str]) -> None:
        """Fail the run for a named backend that has no check. A plan says so too, but knows of no calls."""
        used = {check.backend for check in self._checks.values()}
        for backend in named if self._call_plans else ():
            if backend in used:
                start = idle_backend(backend, "").message
                self._problems = [each for each in self._problems if not each.message.startswith(start)]
            elif not self._plans:
                problem = idle_backend(backend, NO_CALL)
                self.add_problem(problem.kind, problem.message)

    def _contract(self, planned: Contract) -> Contract:
        """Add to a contract what its checks were seen to depend on."""
        found = self._found.get(planned.id, Dependencies())
        observed = sorted(found.files.keys() - planned.files)
        return replace(
            planned,
            files=sorted([*planned.files, *observed]),
            observed=observed or UNSET,
            compiled=[
                replace(source, macro_names=sorted(found.macro_names.get(source.file, ())))
                if source.macro_names is not UNSET or source.file in found.macro_names
                else source
                for source in planned.compiled
            ],
            unpinned=sorted(found.unpinned) or UNSET,
            packages=dict(sorted(found.packages.items())) or UNSET,
        )

    def _declaration(self, planned: Declaration, tree: Tree) -> Declaration:
        """Add to a declaring file what its kernels looked for while they ran."""
        found = Dependencies()
        for kernel in planned.kernels:
            found.add(self._found.get(kernel.id, Dependencies()))
        # The run itself may have written one since.
        found.absent = {name for name in found.absent if not (self._root / name).exists()}
        for other in tree.declarations:
            found.absent.difference_update(other.absent)
            found.listed = {pattern: names for pattern, names in found.listed.items() if pattern not in other.listed}
        return replace(planned, absent=sorted({*planned.absent, *found.absent}), listed=planned.listed | found.listed)

    def _subjects(self) -> list[Subject]:
        files = [
            subject(name, digest, kind)
            for name, kinds in sorted(self._pins.items())
            for digest, kind in sorted(kinds.items())
        ]
        return files + [subject(name, digest, "image") for name, digest in sorted(self._images)]

    def _devices(self) -> list[DeviceRecord]:
        devices = {}
        for plan in (*self._plans.values(), *self._call_plans):
            for device in plan.devices:
                device_id = self._device_id(device, plan)
                devices[device_id, device.runner] = replace(device, id=device_id)
        return list(devices.values())

    def _check_row(self, planned: CheckRow) -> CheckRow:
        """Return a check's worst result. It has several under `--dist each`, which runs it on every device."""
        results = self._check_results.get(planned.id)
        return results[_worst_device(results)] if results else planned

    def _control_row(self, planned: ControlRow) -> ControlRow:
        """Return a control's worst result. It is red only if it was so on every device whose checks depend on it."""
        kernel, is_own, _ = planned.id.partition(OWN_CONTROL)
        needed_on = self._ran_on.get((planned.scope, kernel if is_own else ""), set()) & self._planned_on[planned.id]
        recorded = self._control_results.get(planned.id, {})
        results = dict.fromkeys(needed_on, planned) | recorded
        if not results:
            return replace(planned, devices={})
        device = _worst_device(results)
        row = replace(results[device], devices={name: results[name].outcome for name in sorted(results)})
        if len(results) > 1 and recorded and row.outcome != ControlOutcome.RED:
            row.detail = f"on {device}, {row.detail}"
        return row

    def _why_nothing(self) -> str:
        if self._main_plan.kernels:
            return "no kernel has a backend with a device; `kernelgate doctor` says what is missing"
        return "no kernel was selected" if self._plans else "no kernel was found"


def _joined(trees: Sequence[Tree | None]) -> Tree | None:
    """Join what several plans say of the project. A file has the kernels that any of them gives it."""
    present = [tree for tree in trees if tree is not None]
    files: dict[str, Declaration] = {}
    kernels: dict[str, dict[str, DeclaredKernel]] = {}
    for declaration in (each for tree in present for each in tree.declarations):
        files.setdefault(declaration.file, declaration)
        kernels.setdefault(declaration.file, {}).update({kernel.id: kernel for kernel in declaration.kernels})
    joined = [replace(each, kernels=list(kernels[file].values())) for file, each in files.items()]
    return replace(present[0], declarations=joined) if present else None


def _planned_pins(plan: Plan) -> list[Pin]:
    """List the files that a plan's kernels, or their declaring files, depend on."""
    pins = [pin for kernel in plan.kernels for pin in kernel.pins]
    if plan.tree is not None:
        for declaration in plan.tree.declaring({kernel.contract.id for kernel in plan.kernels}):
            pins += [Pin(name, "declaration", digest) for name, digest in declaration.files.items()]
    return pins


def _worst_device(results: Mapping[str, _Row]) -> str:
    return min(sorted(results), key=lambda device: outcome_rank(results[device].outcome))
