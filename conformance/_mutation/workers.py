"""Workers that check mutants side by side."""

import queue
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol, TypeVar

from kernelgate._declare.kernel import Kernel
from kernelgate._judge.request import CheckReply, Request
from kernelgate._mutation.subject import Ask
from kernelgate.receipts._progress import Progress

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Executor(Protocol):
    def check(self, kernel: Kernel, request: Request) -> CheckReply: ...

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class WorkerPool:
    """A thread for each executor. A task keeps one executor, so that a mutant is built once for all its checks."""

    def __init__(self, executors: Sequence[Executor]) -> None:
        self._executors = executors
        self._idle: queue.SimpleQueue[Executor] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(len(executors))
        self._progress = Progress()
        for executor in executors:
            self._idle.put(executor)

    def map(self, title: str, task: Callable[[Ask, _Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        futures = [self._threads.submit(self._do, task, item) for item in items]
        with self._progress.step(title, len(futures)):
            for future in as_completed(futures):
                future.result()
                self._progress.advance()
        return [future.result() for future in futures]

    def close(self) -> None:
        """End the workers, even in the middle of a check."""
        for executor in self._executors:
            executor.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for executor in self._executors:
            executor.close()

    def _do(self, task: Callable[[Ask, _Item], _Result], item: _Item) -> _Result:
        executor = self._idle.get()
        try:
            return task(executor.check, item)
        finally:
            self._idle.put(executor)
