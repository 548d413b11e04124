"""Queue the launches of many small cases, and wait for them once. A GPU that is shared then runs them in one turn.

The results are handled in their order, as if each had been launched alone. A fault is blamed on the launch that had it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from kernelgate._declare.options import Refused
from kernelgate._inputs.cases import Case
from kernelgate._judge.check import CheckContext
from kernelgate._launch.launches import Conditions, Started
from kernelgate.runners._errors import KernelFaultError

_MOST_LAUNCHES = 32
# What a queue may hold: its operands' elements, and its input sets' intervals in units of `Reference.work`.
_MOST_ELEMENTS = 1 << 21
_MOST_WORK = 1 << 21


class Queued(NamedTuple):
    """A case for `CheckContext.run`, which launches it only if it has not `started`."""

    case: Case
    conditions: Conditions
    started: Started | None = None


def run_each(context: CheckContext, launches: Iterable[Queued], handle: Callable[[Queued], object]) -> None:
    """Pass each launch to `handle`, until the check is finished. Later ones may have been made by then."""
    left = iter(launches)
    queue: deque[Queued] = deque()
    while not context.finished:
        try:
            _fill(context, queue, left)
        except Exception:
            # If the next case cannot be made, those that have run still count.
            _empty(context, queue, handle)
            raise
        if not queue:
            return
        _empty(context, queue, handle)


def _empty(context: CheckContext, queue: deque[Queued], handle: Callable[[Queued], object]) -> None:
    lost = _wait(context, queue)
    # No variable may hold a case while the next is made, since a large one's intervals fill the memory.
    while queue and not context.finished:
        handle(queue.popleft())
    if lost is not None and not context.device_lost:
        # This launches nothing, and only records the loss.
        context.run(*lost)


def _fill(context: CheckContext, queue: deque[Queued], left: Iterator[Queued]) -> None:
    """Start launches until the queue is full, or the next one cannot be left running."""
    harness, op = context.harness, context.kernel.op
    elements, work, latest = 0, 0.0, None
    for case, conditions, _ in left:
        if not (context.may_launch_ahead and harness.can_queue(case.shape, conditions)):
            queue.append(Queued(case, conditions))
            return
        try:
            started = harness.queue(case.stored, case.shape, conditions)
        except (Refused, KernelFaultError, MemoryError) as error:
            started = Started.failing(error)
        queue.append(Queued(case, conditions, started))
        elements += op.elements(case.shape)
        if case.input_set is not latest:
            work, latest = work + op.work(case.input_set.shape), case.input_set
        if not started.is_queued or len(queue) == _MOST_LAUNCHES or elements > _MOST_ELEMENTS or work > _MOST_WORK:
            return


def _wait(context: CheckContext, queue: Iterable[Queued]) -> Queued | None:
    """Wait for all that have started, and return the one with which the device was lost, if it was."""
    lost = None
    for each in queue:
        if each.started is not None:
            each.started.wait()
            if each.started.lost is not None and lost is None:
                lost, context.lost_at = each, each.case.shape
                context.harness.has_tainted_process = True
    return lost
