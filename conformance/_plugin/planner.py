"""Turn kernels into tests, narrow them, put their controls in front, and hand in the plan."""

from collections.abc import Generator, Iterable, Sequence

import pytest

from kernelgate._declare.declared import Declared
from kernelgate._declare.faults import CheckFeature, Need
from kernelgate._declare.kernel import Kernel
from kernelgate._plugin import options
from kernelgate._plugin.executor import CheckExecutor
from kernelgate._plugin.items import CheckItem, ControlItem, GateItem, KernelNode
from kernelgate._plugin.lookahead import Lookahead, consecutive_from, is_timed
from kernelgate._plugin.plan_builder import PlanBuilder
from kernelgate._plugin.selection import affected_by, checks_among, describe_shard, keep_only, shard_of
from kernelgate._plugin.state import NO_WORKER, RESULT_ATTRIBUTE, STATE
from kernelgate._plugin.unchecked import compile_problems
from kernelgate._plugin.xdist.messages import Work, WorkerMessage
from kernelgate._plugin.xdist.work import describe_work
from kernelgate._project.settings import InputError
from kernelgate._provenance.redact import Redactor
from kernelgate._run.controls import BUILTIN_CONTROL, controls_for
from kernelgate._run.results import ItemResult
from kernelgate.receipts._format.predicate import RunProblem, Shard
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._format.records import to_json
from kernelgate.receipts._render.escaping import for_log
from kernelgate.references._errors import DeclarationError

_PLANNER = pytest.StashKey["Planner"]()


class Planner:
    """The hooks of a process that has collected a kernel."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._state = config.stash[STATE]
        self._redactor = Redactor(config.rootpath)
        self._executor = CheckExecutor.of(config)
        self._placement = self._executor.placement
        self._builder = PlanBuilder(self._executor, self._redactor)
        self._nodes: list[KernelNode] = []
        self._ahead: Lookahead | None = None

    @classmethod
    def of(cls, config: pytest.Config) -> "Planner":
        """Return the run's planner, registering it when first asked."""
        if _PLANNER not in config.stash:
            config.stash[_PLANNER] = cls(config)
            config.pluginmanager.register(config.stash[_PLANNER])
        return config.stash[_PLANNER]

    def kernel_nodes(self, module: pytest.Collector, kernels: Iterable[Declared]) -> list[pytest.Collector]:
        """Make a collector for each of a module's declarations. A mistake in one fails the whole module."""
        nodes = [
            KernelNode.from_parent(module, name=kernel.name, kernel=kernel, executor=self._executor)
            for kernel in kernels
        ]
        for node in nodes:
            kernel = node.kernel
            try:
                self._placement.add(kernel)
            except InputError as error:
                raise module.CollectError(str(error)) from None
            except DeclarationError as error:
                raise module.CollectError(f"{kernel.file.name}:{kernel.line}: kernel {kernel.name}: {error}") from None
        for node in nodes:
            self._builder.add(node.nodeid, node.kernel)
            if isinstance(node.kernel, Kernel):
                self._executor.add(node.kernel)
        self._nodes += nodes
        return list(nodes)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Add the controls. Added this late, and at the front, no option can deselect them or stop before them."""
        executor, worker = self._executor, self._state.worker
        selected = checks_among(session.items)
        self._keep_affected(session.items)
        shard = self._keep_shard(session.items)
        if worker is not None and executor.is_idle:
            session.items[:] = [item for item in session.items if not isinstance(item, CheckItem)]
            worker.channel.send(WorkerMessage(Work(is_idle=True)).encode())
            return (yield)
        checks = checks_among(session.items)
        runnable = [check for check in checks if not executor.why_not_run(check.kernel, check.request)]
        for check in () if options.runs_nothing(self._config.option) else runnable:
            check.request = executor.with_device(check.kernel, check.request)
        try:
            controls = _plan_controls(session, executor, runnable)
        except DeclarationError as error:
            raise pytest.UsageError(for_log(printable(str(error)))) from None
        session.items[:0] = controls
        if not self._config.getoption("kg_workers") and any(map(is_timed, runnable)):
            executor.do_without_extras()
        # After an error in the collection, pytest runs no test.
        if not options.runs_nothing(self._config.option) and not session.testsfailed:
            if any(control.kills_worker for control in controls):
                executor.expect_death()
            executor.prebuild((check.kernel, check.request) for check in runnable)
        plan = self._builder.plan(selected, checks, controls, shard, self._state.collection.tree)
        plan.problems += self._compile_problems(checks)
        if worker is None:
            self._state.add_plan(NO_WORKER, plan)
        else:
            work = describe_work(self._placement, checks, controls, by_kernel=worker.keeps_kernels_together)
            worker.channel.send(WorkerMessage(work, plan).encode())
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Let only the built-in controls run beside the compilers. Any other test may need or disturb them."""
        if not item.nodeid.startswith(BUILTIN_CONTROL):
            self._executor.finish_prebuilding()
        if self._executor.most_extras:
            self._look_ahead(item)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, GateItem) and (report.when == "call" or (report.when == "setup" and not report.passed)):
            result = item.result_for(report).redacted(self._redactor)
            setattr(report, RESULT_ATTRIBUTE, to_json(ItemResult(item.nodeid, result)))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        # A GPU's context takes long to end, so that is waited for only after the receipt is written.
        self._executor.interrupt()

    def _look_ahead(self, item: pytest.Item) -> None:
        """At the first of some consecutive checks and controls, start them all. End them before any other test."""
        if isinstance(item, GateItem) and item.ahead is not None:
            return
        if self._ahead is not None:
            self._ahead.finish()
        items = consecutive_from(item) if isinstance(item, GateItem) else []
        self._ahead = Lookahead(self._executor, items) if items else None
        for each in items:
            each.ahead = self._ahead

    def _compile_problems(self, checks: list[CheckItem]) -> list[RunProblem]:
        """Compile what no check will. One xdist worker on each host does so, and a replay has its checks alone."""
        config = self._config
        if self._executor.settings.worker_index or options.runs_nothing(config.option) or config.option.kg_replay_plan:
            return []
        problems = compile_problems(config, self._executor, self._nodes, checks)
        return [self._redactor.scrub(problem) for problem in problems]

    def _keep_affected(self, items: list[pytest.Item]) -> None:
        """Apply `--kg-changed`."""
        if self._state.changes is not None:
            from kernelgate._provenance.changes import Changes

            changes = Changes(self._config.rootpath.resolve(), self._state.changes, self._state.collection.tree)
            keep_only(self._config, items, affected_by(changes, items, self._builder.contract, self._placement))

    def _keep_shard(self, items: list[pytest.Item]) -> Shard | None:
        """Apply `--kg-shard`, and return the shard's record. A replay has its checks named already."""
        config = self._config
        if not config.getoption("kg_shard") or config.getoption("kg_replay_plan"):
            return None
        index, count = config.getoption("kg_shard")
        tree, contracts = self._state.collection.tree, self._builder.redacted_contract
        shard = describe_shard(index, count, checks_among(items), tree, contracts, deep=config.getoption("kg_deep"))
        keep_only(config, items, shard_of(items, index, count))
        return shard


def _plan_controls(session: pytest.Session, executor: CheckExecutor, checks: Sequence[CheckItem]) -> list[ControlItem]:
    """Make a test of each built-in control of the gates, backends and runners in use, and of each declared one."""
    items: dict[object, ControlItem] = {}
    for check in checks:
        for baseline, fault in controls_for(check.kernel, check.request, _features_of(check, executor)):
            if (key := (baseline.kernel, fault.name, check.backend, check.runner, check.request.spare)) not in items:
                parent = check.parent if baseline.kernel is check.kernel else session
                assert isinstance(parent, pytest.Collector)
                items[key] = ControlItem.planted(parent, executor, baseline, fault, check.runner)
    return sorted(items.values(), key=lambda item: (not item.is_builtin, item.backend, item.gate))


def _features_of(check: CheckItem, executor: CheckExecutor) -> set[Need]:
    """Collect what the check's device and process have, of all that a control may need."""
    if not isinstance(check.kernel, Kernel):
        return set()
    placement = executor.placement
    spare = placement.spares.get((check.runner, check.backend, check.request.spare))
    features: set[Need] = {*(spare or placement.probe(check.kernel, check.backend)).capabilities}
    if executor.has_worker:
        features.add(CheckFeature.WORKER)
    return features
