"""Describe a call of `kg.check` as a plan of one kernel, with its results."""

import functools
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import pytest
from msgspec.structs import replace

import kernelgate
from kernelgate._check.report import Report
from kernelgate._declare.kernel import Kernel
from kernelgate._plugin.collected import observer_of, reads_of
from kernelgate._plugin.state import STATE
from kernelgate._provenance import contracts
from kernelgate._provenance.declarations import declared_kernel, describe_tree
from kernelgate._provenance.records import PinnedContract, Tree
from kernelgate._provenance.redact import Redactor, host_fingerprint
from kernelgate._run.controls import BUILTIN_CONTROL, control_name
from kernelgate._run.plan import NO_CALL, Call, Plan, check_name, planned_check, planned_control
from kernelgate._run.results import ItemResult
from kernelgate.receipts._format.predicate import DeviceRecord, RunProblem, UnusedBackend
from kernelgate.runners._registry import BACKENDS


class CallRecords:
    """Makes the records of one process's calls. They name nothing of this host."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._state = config.stash[STATE]
        self._root = config.rootpath.resolve()
        self._redactor = Redactor(self._root)
        self._host = host_fingerprint()
        self._tree_of = functools.cache(self._describe)
        self._counts: Counter[tuple[Path, str]] = Counter()

    def of(self, item: pytest.Item, function: object, outcome: Report | str) -> Call:
        """Describe a test's call. One that ended in an error fails the run, as a mistake in a declaration does."""
        name = self._next_name(item)
        key = f"{item.nodeid.partition('::')[0]}::{name}"
        plan = Plan(version=kernelgate.__version__, host=self._host)
        if isinstance(outcome, str):
            problem = RunProblem(kind="collection-error", message=f"{key} could not be checked: {outcome}")
            plan.problems.append(self._redactor.scrub(problem))
            return Call(plan, [])
        kernel, probe = outcome.kernel, outcome.probe
        plan.kernels.append(self._contract(key, name, item, kernel, function))
        if probe.device is not None and probe.index is not None:
            plan.devices.append(DeviceRecord(**asdict(probe.device), index=probe.index))
        plan.not_run = [UnusedBackend(backend=each, why=NO_CALL) for each in BACKENDS]
        tree = self._tree_of(item.getparent(pytest.Module))
        called = declared_kernel(key, name, kernel)
        plan.tree = replace(
            tree, declarations=[replace(each, kernels=[*each.kernels, called]) for each in tree.declarations]
        )
        plan.problems += self._edits(plan.tree)
        return Call(plan, self._add_rows(plan, key, outcome))

    def _next_name(self, item: pytest.Item) -> str:
        """Name a kernel after its test. Ids are FILE::NAME, and a waiver takes square brackets for a pattern."""
        names = [node.name for node in item.listchain() if node is item or isinstance(node, pytest.Class)]
        name = self._redactor.text(".".join(names)).replace("::", ".").replace("[", "(").replace("]", ")")
        self._counts[item.path, name] += 1
        return name if (count := self._counts[item.path, name]) == 1 else f"{name}#{count}"

    def _add_rows(self, plan: Plan, key: str, report: Report) -> list[ItemResult]:
        """Add a report's checks and controls to the plan, and return their results."""
        kernel, results = report.kernel, []
        observed = observer_of(self._config).dependencies(kernel)
        for request, check in report.checks.items():
            plan.checks.append(planned_check(f"{key}::{check_name(request)}", key, kernel, request))
            observed.add(check.dependencies)
            results.append(
                ItemResult(plan.checks[-1].id, replace(check, dependencies=observed).redacted(self._redactor))
            )
        for request, control in report.controls.items():
            (baseline, fault), runner = report.planted[request], kernel.runner_name(request.backend)
            control_id = BUILTIN_CONTROL + control_name(baseline, fault, runner)
            plan.controls.append(planned_control(control_id, request, runner, fault))
            results.append(ItemResult(control_id, control.redacted(self._redactor)))
        return results

    def _contract(self, key: str, name: str, item: pytest.Item, kernel: Kernel, function: object) -> PinnedContract:
        from kernelgate.references._torch.define import file_of

        pinned = contracts.describe_call(key, kernel, [item.path.resolve(), file_of(function)])
        pinned.contract = replace(pinned.contract, name=name, test=item.nodeid, chips=[])
        return self._redactor.contract(pinned)

    def _describe(self, node: pytest.Module | None) -> Tree:
        """Describe a test's file as a declaring file."""
        reads, module = reads_of(self._config), getattr(node, "_obj", None)
        # An edit to another test's file makes nothing stale, unless this one imports it.
        reads.collected.update(self._state.collection.files)
        return describe_tree(self._root, {node.nodeid: module} if node and module else {}, reads.paths, reads.loaded)

    def _edits(self, tree: Tree) -> list[RunProblem]:
        """List the modules that were saved since the run began. They may have been imported long before their hash."""
        written, started = reads_of(self._config).written, self._state.started
        return [
            RunProblem(kind="changed", message=f"{name} changed during the run")
            for declaration in tree.declarations
            for name in declaration.files
            if (path := (self._root / name).resolve()).suffix == ".py"
            and path not in written
            and started < _saved_at(path) <= time.time()
        ]


def _saved_at(path: Path) -> float:
    return path.stat().st_mtime if path.is_file() else 0.0
