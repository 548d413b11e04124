"""In xdist's controller: configure each worker, record its plan, and take over scheduling once there are checks."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from kernelgate._plugin.state import CALLS_ATTRIBUTE, STATE, WorkerConfig

if TYPE_CHECKING:
    from kernelgate._plugin.xdist.messages import Work
    from kernelgate._plugin.xdist.scheduler import KernelScheduler
    from kernelgate._run.plan import Plan


class Controller:
    """The hooks of xdist's controller. A `node` is xdist's object for one worker."""

    def __init__(self, config: pytest.Config, specs: Sequence[Any]) -> None:
        self._config = config
        self._state = config.stash[STATE]
        self._workers_on = Counter(map(_machine, specs))
        #: Each live worker's machine, and its index there.
        self._indices: dict[Any, tuple[str, int]] = {}
        #: What each worker has sent, until it is read.
        self._messages: dict[Any, str] = {}
        #: Each worker's ids and work, until there is a scheduler of ours to take them.
        self._collected: dict[Any, tuple[Sequence[str], Work | None]] = {}
        self._scheduler: KernelScheduler | None = None
        #: The workers that have shown progress. Each one's messages arrive in a thread of its own.
        self._showing: set[str] = set()
        self._lock = threading.Lock()
        self._is_over = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        config, machine = self._config, _machine(node.gateway.spec)
        taken = set(self._indices.values())
        # A replacement takes the index, and so the device, of the worker that died.
        index = next(index for index in range(len(taken) + 1) if (machine, index) not in taken)
        self._indices[node] = (machine, index)
        channel = node.gateway.newchannel()
        # This is called in execnet's thread, and before xdist hears that the worker has collected.
        channel.setcallback(functools.partial(self._receive, node))
        has_own_scheduler = len(config.hook.pytest_xdist_make_scheduler.get_hookimpls()) > 1
        is_default = config.getoption("dist") == "load" and not has_own_scheduler
        is_auto = getattr(config.known_args_namespace, "numprocesses", None) in ("auto", "logical")
        WorkerConfig(
            channel=channel,
            seed=self._state.seed,
            changes=self._state.changes,
            worker_index=index,
            workers_on_host=self._workers_on[machine],
            keeps_kernels_together=is_default,
            one_worker_per_gpu=is_default and is_auto,
        ).send_to(node)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Sequence[str]) -> None:
        work = self._read_message(node)
        if self._scheduler is None and work is not None and (work.kernels or work.controls):
            self._take_over()
        if self._scheduler is None:
            self._collected[node] = (ids, work)
        elif work is not None:
            self._scheduler.add_work(node, work)

    def pytest_runtest_logreport(self, report: Any) -> None:
        for fields in getattr(report, CALLS_ATTRIBUTE, ()):
            from kernelgate._run.plan import Call
            from kernelgate.receipts._format.records import from_json

            call = from_json(fields, Call)
            _locate(call.plan, report.node.gateway.spec)
            self._state.add_call(call)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._indices.pop(node, None)
        self._receive(node, None)
        self._read_message(node)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        state, worker = self._state, report.node.gateway.id
        state.interruptions.append(f"an xdist worker died in {crashitem}")
        plan = state.plans.get(worker)
        if plan is None or any((name, item.id) == (worker, crashitem) for name, item in state.results):
            return
        from kernelgate._run.results import CheckResult, ControlResult, ItemResult

        why = "its xdist worker died"
        if any(row.id == crashitem for row in plan.checks):
            state.results.append((worker, ItemResult(crashitem, CheckResult.not_run(why))))
        elif any(row.id == crashitem for row in plan.controls):
            state.results.append((worker, ItemResult(crashitem, ControlResult.not_run(why))))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None, None, None]:
        with self._lock:
            self._is_over = True
            for worker in self._showing:
                self._show(worker, None)
        return (yield)

    def _receive(self, node: Any, message: str | tuple[Any, ...] | None) -> None:
        """Keep a worker's plan, or show its row of progress. None ends the row."""
        if isinstance(message, str):
            self._messages[node] = message
            return
        worker = node.gateway.id
        with self._lock:
            if not self._is_over and (message or worker in self._showing):
                self._showing.add(worker)
                self._show(worker, message)

    def _show(self, worker: str, fields: tuple[Any, ...] | None) -> None:
        from kernelgate._plugin.progress import display_of
        from kernelgate.receipts._render.status_lines import Row

        display_of(self._config).show(Row(*fields) if fields else None, worker)

    def _read_message(self, node: Any) -> "Work | None":
        """Record a worker's plan, and return its work. A worker that found no kernel sends neither."""
        if node not in self._messages:
            return None
        from kernelgate._plugin.xdist.messages import WorkerMessage

        try:
            message = WorkerMessage.decode(self._messages.pop(node))
        except ValueError as error:
            why = f"an xdist worker's plan cannot be read ({error}); each host needs the same release of kernelgate"
            pytest.exit(why, pytest.ExitCode.USAGE_ERROR)
        work, plan = message.work, message.plan
        if work.is_idle and not self._state.notes:
            self._state.notes.append("-n auto gave kernels to one worker for each GPU; -n N lets N share them")
        if plan is not None:
            _locate(plan, node.gateway.spec)
            work.host = plan.host
            self._state.add_plan(node.gateway.id, plan)
        return work

    def _take_over(self) -> None:
        """Put our scheduler in the place of xdist's. xdist chooses its own before any worker has collected."""
        from kernelgate._plugin.xdist.scheduler import KernelScheduler

        xdist: Any = self._config.pluginmanager.get_plugin("dsession")
        fallback = self._config.hook.pytest_xdist_make_scheduler(config=self._config, log=xdist.log)
        scheduler = self._scheduler = KernelScheduler(self._session, fallback, self._workers_on.total())
        for node in xdist.sched.nodes:
            scheduler.add_node(node)
            if node in self._collected:
                ids, work = self._collected[node]
                if work is not None:
                    scheduler.add_work(node, work)
                scheduler.add_node_collection(node, ids)
        xdist.sched = scheduler
        if hasattr(xdist, "_clone_node"):
            xdist._clone_node = functools.partial(self._replace, xdist._clone_node, scheduler)

    def _replace(self, clone: Callable[[Any], Any], scheduler: "KernelScheduler", node: Any) -> Any:
        """Replace a dead worker, if its host still answers. xdist alone would end the run with a traceback."""
        try:
            replacement = clone(node)
        except Exception as error:
            # The error's own words name the host.
            self._state.interruptions.append(f"an xdist worker could not be replaced: {type(error).__name__}")
            replacement = None
        scheduler.expect(replacement)
        return replacement


def _locate(plan: "Plan", spec: Any) -> None:
    """Add to a plan where its worker is. Only workers that were started alike are known to see the same devices."""
    started = {key: value for key, value in vars(spec).items() if key not in ("id", "_spec", "execmodel")}
    plan.host = f"{plan.host} {started}"
    plan.is_remote = bool(not spec.popen or spec.via or spec.chdir)


def _machine(spec: Any) -> str:
    """Name a worker's machine. Workers on the same one share its devices and cores."""
    address = spec.socket.rpartition(":")[0] if isinstance(spec.socket, str) else spec.ssh or spec.vagrant_ssh
    return f"{spec.via or spec.installvia or ''} {address or ''}"
