"""Describe a process's tests as a plan, with its devices, and with why any kernel or backend will not run."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import kernelgate
from kernelgate._catalog import CHIP_GATES
from kernelgate._declare.declared import Declared
from kernelgate._declare.kernel import Kernel
from kernelgate._plugin.items import CheckItem, ControlItem, Executor
from kernelgate._provenance import contracts
from kernelgate._provenance.contracts import describe_valid
from kernelgate._provenance.records import PinnedContract, Tree
from kernelgate._provenance.redact import Redactor, host_fingerprint
from kernelgate._run.plan import Plan, idle_backend
from kernelgate.receipts._format.predicate import DeviceRecord, RunProblem, Shard, UnusedBackend
from kernelgate.runners._registry import BACKENDS, OFFLINE


class PlanBuilder:
    """Knows every collected declaration, selected or not."""

    def __init__(self, executor: Executor, redactor: Redactor) -> None:
        self._executor = executor
        self._placement = executor.placement
        self._named = executor.placement.named
        self._redactor = redactor
        #: Both by the kernel's id.
        self._kernels: dict[str, Declared] = {}
        self._contracts: dict[str, PinnedContract] = {}

    def add(self, kernel_id: str, kernel: Declared) -> None:
        self._kernels[kernel_id] = kernel

    def contract(self, kernel_id: str) -> PinnedContract:
        """Return a kernel's contract, with absolute paths. Its files are read only once."""
        if kernel_id not in self._contracts:
            kernel = self._kernels[kernel_id]
            if isinstance(kernel, Kernel):
                pinned = contracts.describe(kernel_id, kernel)
                pinned.contract.chips = [chip.name for chip in self._placement.chips(kernel)]
            else:
                pinned = describe_valid(kernel_id, kernel)
            if not self._placement.backends(kernel):
                pinned.contract.not_run = self._why_unrunnable(kernel)
            self._contracts[kernel_id] = pinned
        return self._contracts[kernel_id]

    def redacted_contract(self, kernel_id: str) -> PinnedContract:
        """Return a kernel's contract as a receipt has it."""
        return self._redactor.contract(self.contract(kernel_id))

    def plan(
        self,
        selected: Sequence[CheckItem],
        checks: Sequence[CheckItem],
        controls: Sequence[ControlItem],
        shard: Shard | None,
        tree: Tree | None,
    ) -> Plan:
        """Make the plan. `selected` are the checks before a shard or a change narrowed them."""
        planned = {check.kernel_id for check in checks}
        unrunnable = {key for key, kernel in self._kernels.items() if not self._placement.backends(kernel)}
        scrub = self._redactor.scrub
        items: list[CheckItem | ControlItem] = [*checks, *controls]
        return Plan(
            version=kernelgate.__version__,
            host=host_fingerprint(),
            is_narrowed=len(checks) < len(selected),
            # These are not scrubbed, since an id must stay as pytest has it for its result to find it.
            checks=[check.planned_row() for check in checks],
            controls=[control.planned_row() for control in controls],
            kernels=[self.redacted_contract(key) for key in self._kernels if key in planned or key in unrunnable],
            devices=self._devices(checks),
            spares={item.nodeid: item.request.spare for item in items if item.request.spare is not None},
            not_run=[scrub(backend) for backend in self._unused_backends(checks)],
            problems=[scrub(problem) for problem in self._problems(selected)],
            shard=shard,
            tree=tree,
        )

    def _backends_with_device(self, checks: Sequence[CheckItem]) -> set[str]:
        return {check.backend for check in checks if self._placement.has_device(check.kernel, check.backend)}

    def _devices(self, checks: Sequence[CheckItem]) -> list[DeviceRecord]:
        """List the devices in use, with the usual ones first."""
        used = self._backends_with_device([check for check in checks if check.request.spare is None])
        usual = (probe for (_, backend), probe in self._placement.probes.items() if backend in used)
        return [
            DeviceRecord(**asdict(probe.device), index=probe.index)
            for probe in (*usual, *self._placement.spares.values())
            if probe.device is not None and probe.index is not None
        ]

    def _unused_backends(self, checks: Sequence[CheckItem]) -> Iterator[UnusedBackend]:
        with_device = self._backends_with_device(checks)
        runnable = {check.backend for check in checks if not self._executor.why_not_run(check.kernel, check.request)}
        needs_device = any(check.gate not in CHIP_GATES for check in checks)
        for backend in BACKENDS:
            if backend not in with_device and backend not in runnable:
                yield UnusedBackend(backend=backend, why=self._why_unused(backend))
            elif backend not in with_device and needs_device:
                # Where other gates were asked for, gate 5 alone does not make a backend one that was run.
                yield UnusedBackend(backend=backend, why=f"{self._why_unused(backend)}; it has checks of gate 5 alone")

    def _problems(self, checks: Sequence[CheckItem]) -> Iterator[RunProblem]:
        """Yield what fails the run before it starts: a driver's crash, or a named backend that cannot be run."""
        with_device = self._backends_with_device(checks)
        missing = {
            check.backend: why
            for check in checks
            if check.gate not in CHIP_GATES
            and isinstance(check.kernel, Kernel)
            and not (check.runner == OFFLINE.name and check.backend in with_device)
            and (why := self._placement.probe(check.kernel, check.backend).unavailable)
        }
        for (_, backend), probe in self._placement.probes.items():
            # A device may well be there, so going on without it would hide its checks.
            if probe.crashed and not (backend in missing and self._named):
                yield RunProblem(kind="no-device", message=f"{backend}: {probe.unavailable}")
        for backend in self._named:
            if backend in missing:
                yield RunProblem(kind="no-device", message=f"--backend={backend} has no device: {missing[backend]}")
            elif not any(check.backend == backend for check in checks):
                yield idle_backend(backend, self._why_unused(backend))

    def _why_unused(self, backend: str) -> str:
        if self._named and backend not in self._named:
            return "it was not named"
        failures = [probe.unavailable for (_, probed), probe in self._placement.probes.items() if probed == backend]
        if failures and all(failures):
            return str(failures[0])
        has_kernel = any(isinstance(each, Kernel) and backend in each.backends for each in self._kernels.values())
        return "no check was selected for it" if has_kernel else "no kernel is declared for it"

    def _why_unrunnable(self, kernel: Declared) -> str:
        if self._named or not isinstance(kernel, Kernel):
            return f"it is declared only for {', '.join(kernel.backends)}"
        reasons = [f"{backend}: {self._placement.probe(kernel, backend).unavailable}" for backend in kernel.builds]
        advice = (self._placement.advice(kernel, backend) for backend in kernel.builds)
        return "; ".join(reasons) + next(filter(None, advice), "")
