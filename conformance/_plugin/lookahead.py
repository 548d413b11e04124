"""Run the checks and controls that pytest will come to next, in several workers at once.

Pytest still reports them one by one, in its own order. The first worker takes whatever it would take alone. Extra
workers take the built-in controls, and the checks of kernels that are safe to run side by side: sources with no
host code, whose memory and launches are all kernelgate's own, and whose launch has less than about 2^28 elements or
2^30 multiply-adds. If any selected kernel has a `setup=`, they take only the controls.

Sharing the machine can leave a check without memory or a device. So these are run again, once the others have ended:

- a check that ends as not run or unproven, and a control that is missed because one of its two runs ended so;
- a check that an extra worker declines, which it does when the project's code is about to write a file or start a
  program.

Any other failure stands, a timeout included, since a second try could let a flaky kernel pass.

Two kinds of check could miss a fault beside other workers, and so wait for the extra workers to end. One is gate 2 of
host code on CUDA: while that code works, the GPU turns to another process, which clears the poison in shared memory.
The other is gate 3 of a kernel whose operands come near 2^31 bytes, which leaves out its largest launch if the memory
is taken.
"""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import pytest

from kernelgate._declare.kernel import Kernel
from kernelgate._gates.shapes.oversized import takes_gigabytes
from kernelgate._judge.schedule import launch_cost
from kernelgate._plugin.executor import OPENING_AT_ONCE, CheckExecutor
from kernelgate._plugin.items import CheckItem, ControlItem, GateItem
from kernelgate._run.results import Result
from kernelgate._run.worker import SHARED_BACKENDS, DeclinedError
from kernelgate.receipts._progress import Status

# A larger launch could take the others' memory, or on a busy CPU come near its time limit.
_MOST_MOVED_COST = 1 << 28
# Near the end, long checks go first, so that no worker is left with one when the others are done.
_LAST_JOBS_PER_WORKER = 4
_RELATIVE_SECONDS = {"gate1": 2, "gate2": 4, "gate3": 4}
_DECIDING_MARKS = ("skip", "skipif", "xfail")
_TEST_HOOKS = ("pytest_runtest_protocol", "pytest_runtest_setup", "pytest_runtest_call")

_Item = GateItem[Any]


@dataclass(eq=False)
class _Job:
    """A check, or the controls that share a baseline."""

    items: list[_Item]
    #: Whether an extra worker may take it.
    can_move: bool
    #: Whether it waits for the extra workers to end.
    must_run_alone: bool

    @property
    def is_control(self) -> bool:
        return isinstance(self.items[0], ControlItem)

    @property
    def length(self) -> int:
        """A rough measure of the time that it takes."""
        item = self.items[0]
        assert isinstance(item.kernel, Kernel)
        # Each operand has patterns of its own, and each varied dimension adds shapes.
        return _RELATIVE_SECONDS.get(item.gate, 1) * len(item.kernel.op.operands) * (1 + len(item.kernel.varied))


class Lookahead:
    """Runs consecutive checks and controls. A test of another kind may need them to be over."""

    def __init__(self, executor: CheckExecutor, items: Sequence[_Item]) -> None:
        self._executor = executor
        self._waiting = _jobs(items, executor)
        self._running: dict[_Item, CheckExecutor] = {}
        self._lock = threading.Lock()
        self._extras = executor.take_extras(min(sum(job.can_move for job in self._waiting), len(self._waiting) - 1))
        executors = [executor, *self._extras] if self._extras else []
        #: A result is None if the item must be run alone.
        self._results = {item: Future[Result | None]() for job in self._waiting for item in job.items if executors}
        self._threads = [threading.Thread(target=self._work, args=(each,)) for each in executors]
        self._opening = threading.Semaphore(OPENING_AT_ONCE)
        for thread in (*self._threads[1:], *self._threads[:1]):
            thread.start()

    def result_of(self, item: _Item) -> Result | None:
        """Wait for an item's result. Return None if it must be run alone, which it then can be."""
        if (future := self._results.get(item)) and (result := future.result()):
            return result
        self.finish()
        return None

    def status(self, item: _Item) -> Status:
        """Say how far an item is, or else what it is waiting for."""
        running = self._running.copy()
        if item in running or not running:
            return running.get(item, self._executor).status()
        other, executor = next(iter(running.items()))
        status = executor.status()
        return status._replace(text=", ".join(filter(None, (f"queued, while {other.title} runs", status.text))))

    def finish(self) -> None:
        """Wait for every job, and end the extra workers."""
        for future in self._results.values():
            future.exception()
        if self._threads:
            self.close()
            baselines = self._executor.baselines
            self._executor.baselines = {key: each for key, each in baselines.items() if not each.is_inconclusive}

    def close(self) -> None:
        """End the extra workers, and any job that has not ended."""
        with self._lock:
            self._waiting = []
            busy = [self._executor] if self._executor in self._running.values() else []
        for executor in (*busy, *self._extras):
            executor.interrupt()
        for thread in self._threads:
            thread.join()
        self._threads = []

    def _work(self, executor: CheckExecutor) -> None:
        try:
            if executor is not self._executor:
                with self._opening:
                    if (first := self._next_job(is_extra=True)) and not _warm_up(executor, first):
                        return
            while job := self._claim(executor):
                for item in job.items:
                    try:
                        self._results[item].set_result(self._run(item, executor))
                    except BaseException as error:
                        self._results[item].set_exception(error)
        finally:
            if executor is not self._executor:
                executor.close()

    def _claim(self, executor: CheckExecutor) -> _Job | None:
        """Take a job. An extra worker starts first, so that no job waits for it while another worker is free."""
        is_extra = executor is not self._executor
        while job := self._next_job(is_extra=is_extra):
            if is_extra and not _warm_up(executor, job):
                return None
            if job.must_run_alone:
                self._end_extras()
            with self._lock:
                if job in self._waiting:
                    self._waiting.remove(job)
                    self._running[job.items[0]] = executor
                    return job
        return None

    def _next_job(self, *, is_extra: bool) -> _Job | None:
        with self._lock:
            if is_extra:
                return self._first_of([job for job in self._waiting if job.can_move])
            own = [job for job in self._waiting if not job.can_move]
            if not own:
                return self._first_of([job for job in self._waiting if not job.is_control] or self._waiting)
            # It keeps to the order of the kernels. Within one, a job that must wait for the extra workers comes last.
            is_shared = any(thread.is_alive() for thread in self._threads[1:])
            of_kernel = [job for job in own if job.items[0].kernel is own[0].items[0].kernel]
            return min(of_kernel, key=lambda job: is_shared and job.must_run_alone)

    def _first_of(self, jobs: Sequence[_Job]) -> _Job | None:
        if jobs and not jobs[0].is_control and len(jobs) <= _LAST_JOBS_PER_WORKER * len(self._threads):
            return max(jobs, key=lambda job: job.length)
        return jobs[0] if jobs else None

    def _end_extras(self) -> None:
        """Wait for the extra workers, which end when they have nothing to take."""
        for thread in self._threads[1:]:
            thread.join()

    def _run(self, item: _Item, executor: CheckExecutor) -> Result | None:
        self._running[item] = executor
        try:
            result: Result = item.run_on(executor)
        except DeclinedError:
            for job in self._waiting.copy():
                job.can_move &= job.items[0].kernel.file != item.kernel.file
            return None
        finally:
            del self._running[item]
        return None if result.is_inconclusive else result


def _warm_up(executor: CheckExecutor, job: _Job) -> bool:
    return executor.warm_up(job.items[0].kernel, job.items[0].request)


def consecutive_from(item: pytest.Item) -> list[_Item]:
    """List the checks and controls from an item on, up to the first test of another kind."""
    rest: Iterator[Any] = itertools.dropwhile(lambda each: each is not item, item.session.items)
    return list(itertools.takewhile(lambda each: isinstance(each, GateItem), rest))


def is_timed(item: pytest.Item) -> bool:
    """Tell whether pytest-timeout limits a test, and so would count the time that it waits for the others."""
    config = item.config
    return config.pluginmanager.has_plugin("timeout") and bool(
        item.get_closest_marker("timeout")
        or config.getoption("timeout")
        or os.environ.get("PYTEST_TIMEOUT")
        or config.getini("timeout")
    )


def _is_sure_to_run(item: _Item, executor: CheckExecutor) -> bool:
    """Tell whether an item will run, and needs nothing that the project does just before it."""
    if not isinstance(item.kernel, Kernel):
        return False
    if item.is_builtin:
        return True
    if isinstance(item, CheckItem) and executor.why_not_run(item.kernel, item.request):
        return False
    plugins = (each.plugin_name for name in _TEST_HOOKS for each in getattr(item.ihook, name).get_hookimpls())
    has_own_hook = any(name.endswith("conftest.py") for name in plugins)
    return not has_own_hook and not any(map(item.get_closest_marker, _DECIDING_MARKS))


def _jobs(items: Sequence[_Item], executor: CheckExecutor) -> list[_Job]:
    # A `setup` may leave something that any later launcher uses, so the project's checks then keep place and order.
    keeps_order = any(map(_has_setup, items[0].session.items))
    groups: dict[object, list[_Item]] = {}
    for item in items:
        if _is_sure_to_run(item, executor):
            key = (item.kernel, item.gate, item.backend) if isinstance(item, ControlItem) else item
            groups.setdefault(key, []).append(item)
        elif keeps_order:
            break
    jobs = []
    for group in groups.values():
        # Whatever came after such a control would wait for a new worker.
        group.sort(key=lambda item: isinstance(item, ControlItem) and item.kills_worker)
        first = group[0]
        can_move = _can_move(first) and (first.is_builtin or not keeps_order)
        jobs.append(_Job(group, can_move, _must_run_alone(first)))
    return jobs


def _has_setup(item: pytest.Item) -> bool:
    if not isinstance(item, CheckItem) or not isinstance(item.kernel, Kernel):
        return False
    return any(kernel.setup for kernel in (item.kernel, item.kernel.replaces) if kernel)


def _must_run_alone(item: _Item) -> bool:
    kernel = item.kernel
    assert isinstance(kernel, Kernel)
    if item.is_builtin:
        return False
    if item.gate == "gate3":
        return takes_gigabytes(kernel)
    return item.gate == "gate2" and item.backend == "cuda" and (kernel.calls_host_code or not kernel.has_source)


def _can_move(item: _Item) -> bool:
    assert isinstance(item.kernel, Kernel)
    both = filter(None, (item.kernel, item.kernel.replaces))
    is_safe = item.is_builtin or (all(map(_is_self_contained, both)) and not _must_run_alone(item))
    return item.backend in SHARED_BACKENDS and is_safe


def _is_self_contained(kernel: Kernel) -> bool:
    is_small = all(launch_cost(kernel, shape) <= _MOST_MOVED_COST for shape in kernel.served)
    return kernel.has_source and not kernel.calls_host_code and is_small
