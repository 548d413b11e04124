"""An xdist scheduler that sends the controls to every device, and all of a kernel's checks to one worker.

All the other tests go to the fallback: the scheduler that xdist would have used, which sees no more than those.

`--dist loadgroup` cannot replace this, since it keeps a group together and does no more:

- It runs each test once, and cannot aim one at a worker. A control must run on every device, before its checks.
- It stops if workers collect different tests. Their controls differ when their devices do, and under `-n auto` a
  worker with no GPU of its own must get no checks.
- It is one mode for the whole run, so it would override the user's `--dist` for the other tests.

The controller installs this through xdist's private `DSession.sched` and `_clone_node`, and the methods below follow a
protocol that xdist extends in minor releases. So pyproject.toml bounds xdist from above. Run the plugin's tests with a
new release before raising that bound.
"""

import contextlib
import difflib
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import pytest

from kernelgate._plugin.xdist.messages import ControlGroup, Work

# A worker starts a test only once it knows the next one, or that there is none.
_AHEAD = 2
_SHOWN_DIFFERENCES = 20


class _HostControls(NamedTuple):
    """Controls that must run once on a device of this host."""

    host: str
    group: ControlGroup


class _Worker:
    """One worker's tests. It is also the fallback's node, and translates that scheduler's indices to the worker's."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.work = Work()
        self.ids: Sequence[str] = ()
        self.index_of: dict[str, int] = {}
        self.controls: list[_HostControls] = []
        #: The worker's index of each of the fallback's tests, and the reverse.
        self.others: list[int] = []
        self.fallback_index: dict[int, int] = {}
        #: The tests that it was sent and has not finished, in order.
        self.pending: list[int] = []
        #: The fallback's indices of the tests that it gave this worker. They wait until no kernel is left.
        self.held: list[int] = []
        #: Whether it collected the same tests as the others.
        self.is_ready = False
        #: Whether the fallback has shut it down.
        self.is_dismissed = False

    def collect(self, ids: Sequence[str]) -> None:
        self.ids = ids
        self.index_of = {name: index for index, name in enumerate(ids)}
        self.controls = [_HostControls(self.work.host, group) for group in self.work.controls]
        ours = set(itertools.chain(*self.work.kernels, *(group.ids for group in self.work.controls)))
        self.others = [index for index, name in enumerate(ids) if name not in ours]
        self.fallback_index = {own: theirs for theirs, own in enumerate(self.others)}

    @property
    def other_ids(self) -> list[str]:
        return [self.ids[index] for index in self.others]

    def send(self, indices: Iterable[int]) -> None:
        if indices := list(indices):
            self.pending += indices
            # xdist is about to hear of this worker's death.
            with contextlib.suppress(OSError):
                self.node.send_runtest_some(indices)

    # The rest is what the fallback asks of a node.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.node, name)

    @property
    def shutting_down(self) -> bool:
        return self.is_dismissed or bool(self.node.shutting_down)

    def shutdown(self) -> None:
        self.is_dismissed = True

    def send_runtest_some(self, indices: Iterable[int]) -> None:
        self.held += indices

    def send_runtest_all(self) -> None:
        self.held += range(len(self.others))

    def send_steal(self, indices: Iterable[int]) -> None:
        self.node.send_steal([self.others[index] for index in indices])


class KernelScheduler:
    """Implements xdist's `Scheduling` protocol, and adds `add_work` and `expect` for our controller."""

    def __init__(self, session: pytest.Session, fallback: Any, worker_count: int) -> None:
        self._session = session
        self._fallback = fallback
        self._uncollected = worker_count
        self._workers: dict[Any, _Worker] = {}
        self._awaited: set[Any] = set()
        #: What the first worker collected, by kind.
        self._agreed: dict[str, list[str]] = {}
        self._kernels: deque[list[str]] = deque()
        #: The controls that some worker has been sent.
        self._given: set[_HostControls] = set()
        self._has_started = False
        self._has_ended = False
        self._test_count = 0

    def __getattr__(self, name: str) -> Any:
        """Pass on to the fallback what other plugins read, such as `config`."""
        return getattr(self._fallback, name)

    @property
    def nodes(self) -> list[Any]:
        return list(self._workers)

    @property
    def collection_is_completed(self) -> bool:
        return self._uncollected <= 0

    @property
    def has_pending(self) -> bool:
        return self._has_started and any(worker.pending for worker in self._workers.values())

    @property
    def tests_finished(self) -> bool:
        if self._has_ended or not self._has_started or self._awaited:
            return self._has_ended
        workers = self._workers.values()
        if all(worker.node.shutting_down for worker in workers):
            return True
        is_given_out = not self._kernels and (not self._has_others or self._fallback.tests_finished)
        return is_given_out and all(len(worker.pending) < _AHEAD for worker in workers)

    @property
    def _has_others(self) -> bool:
        return bool(self._agreed.get("others"))

    def add_node(self, node: Any) -> None:
        self._workers[node] = _Worker(node)
        self._fallback.add_node(self._workers[node])

    def add_work(self, node: Any, work: Work) -> None:
        """Note which of a worker's tests are ours. It comes before the worker's collection."""
        self._workers[node].work = work

    def expect(self, replacement: Any | None) -> None:
        """Wait for a dead worker's replacement. None says that it will have none."""
        if replacement is not None:
            self._awaited.add(replacement)
        elif not self._has_started:
            self._has_ended = True

    def add_node_collection(
        self, node: Any, collection: Sequence[str], group_names: Sequence[str | None] | None = None
    ) -> None:
        worker = self._workers[node]
        worker.collect(collection)
        self._uncollected -= 1
        self._awaited.discard(node)
        # xdist counts the tests of whichever worker collected last, and an idle one has no checks.
        self._session.testscollected = self._test_count = max(self._test_count, len(collection))
        if "kernels" not in self._agreed and not worker.work.is_idle:
            self._kernels += worker.work.kernels
        # Controls may differ, since devices do.
        worker.is_ready = self._agrees("others", worker.other_ids) and (
            worker.work.is_idle or self._agrees("kernels", list(itertools.chain(*worker.work.kernels)))
        )
        if worker.is_ready and self._has_others:
            groups = [] if group_names is None else [[group_names[index] for index in worker.others]]
            self._fallback.add_node_collection(worker, worker.other_ids, *groups)

    def _agrees(self, kind: str, ids: list[str]) -> bool:
        """Tell whether a worker collected what the first did. If not, report that and end the run."""
        agreed = self._agreed.setdefault(kind, ids)
        if agreed != ids and not self._has_ended:
            self._has_ended = True
            lines = difflib.unified_diff(agreed, ids, "one worker", "another", lineterm="", n=0)
            text = "\n".join([*itertools.islice(lines, _SHOWN_DIFFERENCES), "the workers collected different tests"])
            self._session.config.hook.pytest_collectreport(report=pytest.CollectReport("xdist", "failed", text, []))
        return agreed == ids

    def schedule(self) -> None:
        if self._has_ended:
            return
        self._has_started = True
        # All of them at once and at the front, where -x cannot stop them. Those on one device share them.
        workers = self._available_workers()
        while workers:
            workers = [worker for worker in workers if self._give_controls(worker)]
        if self._has_others:
            self._fallback.schedule()
        self._feed()

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        worker = self._workers[node]
        worker.pending.remove(item_index)
        if item_index in worker.fallback_index:
            self._fallback.mark_test_complete(worker, worker.fallback_index[item_index], duration)
        self._feed()

    def mark_test_pending(self, item: str) -> None:
        """Queue a crashed test again. A check or a control is not, since the crash has failed the run already."""
        if item in self._agreed["others"]:
            self._fallback.mark_test_pending(item)
            self._feed()

    def remove_pending_tests_from_node(self, node: Any, indices: Sequence[int]) -> None:
        worker, stolen = self._workers[node], set(indices)
        worker.pending = [index for index in worker.pending if index not in stolen]
        self._fallback.remove_pending_tests_from_node(worker, [worker.fallback_index[index] for index in indices])
        self._feed()

    def remove_node(self, node: Any) -> str | None:
        """Give a worker's remaining tests to the others, and return the id of the one that it died in, if any."""
        self._awaited.discard(node)
        worker = self._workers.pop(node)
        crashed = worker.ids[worker.pending[0]] if worker.pending else None
        left = {worker.ids[index] for index in worker.pending[1:]}
        # A control that kills its worker would kill each replacement too.
        for controls in worker.controls:
            if left.intersection(controls.group.ids) and crashed not in controls.group.ids:
                self._given.discard(controls)
        for kernel in reversed(worker.work.kernels):
            if rest := [name for name in kernel if name in left]:
                self._kernels.appendleft(rest)
        blamed = self._fallback.remove_node(worker) if worker in self._fallback.nodes else None
        if blamed and not (worker.pending and worker.pending[0] in worker.fallback_index):
            # It had not begun. The schedulers that cannot be told so give it out again by themselves.
            with contextlib.suppress(NotImplementedError):
                self._fallback.mark_test_pending(blamed)
        self._feed()
        return crashed

    def _available_workers(self) -> list[_Worker]:
        return [worker for worker in self._workers.values() if worker.is_ready and not worker.node.shutting_down]

    def _give_controls(self, worker: _Worker) -> bool:
        """Send a worker the next group of controls that its devices lack, and return whether there was one."""
        owed = next((each for each in worker.controls if each not in self._given), None)
        if owed is not None:
            self._given.add(owed)
            worker.send(worker.index_of[name] for name in owed.group.ids)
        return owed is not None

    def _feed(self) -> None:
        """Send kernels to the workers that are running short, and the fallback's tests once no kernel is left."""
        if not self._has_started or self._has_ended:
            return
        workers = self._available_workers()
        with_device = [worker for worker in workers if not worker.work.is_idle]
        # One at a time, so that a few short kernels do not all go to the first worker.
        while self._kernels and (short := [worker for worker in with_device if len(worker.pending) < _AHEAD]):
            worker = min(short, key=lambda worker: len(worker.pending))
            if not self._give_controls(worker):
                worker.send(worker.index_of[name] for name in self._kernels.popleft())
        for worker in workers:
            if worker.work.is_idle or not self._kernels:
                while self._give_controls(worker):
                    pass
                worker.send(worker.others[index] for index in worker.held)
                worker.held = []
                if worker.is_dismissed or not self._has_others:
                    worker.node.shutdown()
