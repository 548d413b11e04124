"""Input sets and their intervals, computed ahead on idle cores while this process launches and judges.

Nothing ever waits for the pool. What is not back in time is computed here, with the same result.
"""

import contextlib
import functools
import itertools
import pickle
import time
from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace

from kernelgate._declare.kernel import Kernel
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.input_sets import InputSet, InputSpec
from kernelgate._judge.process_pool import start_pool
from kernelgate.references._formats import Array
from kernelgate.references._protocol import ErrorBounds, Expected, Shape
from kernelgate.runners._platform import own_cores

_MOST_PROCESSES = 6
_TASKS_PER_PROCESS = 4
# A run that computes for less time has no pool. A single spare core is seldom idle, so it takes ten times as much.
_SECONDS_BEFORE_STARTING = 0.2
# What may be held for later, in units of `Reference.work`, which take some 50 bytes each.
_MOST_WORK_AHEAD = 1 << 22
_MOST_KEPT_BYTES = 1 << 30
_BYTES_PER_KEPT_ELEMENT = 32

#: What the pool sends back: an input set's values, labels, intervals, and values as they are stored.
_Arrays = tuple[Mapping[str, Array], Mapping[str, Array], Mapping[str, Expected], Mapping[str, Array]]


@dataclass(frozen=True, eq=False)
class EvaluatedInputSet(InputSet):
    """An input set with the intervals of its outputs."""

    expected: Mapping[str, Expected] = field(default_factory=dict)
    error_bounds: ErrorBounds | None = None


def evaluate(kernel: Kernel, spec: InputSpec, seed: int, error_bounds: ErrorBounds) -> EvaluatedInputSet:
    """Generate an input set, and compute its intervals."""
    input_set = spec.generate(kernel, seed)
    expected = kernel.op.expect(input_set.values, spec.shape, error_bounds)
    return EvaluatedInputSet(kernel.op, spec.shape, input_set.values, input_set.labels, expected, error_bounds)


class _Job:
    """One list of specs, and who computes which. The pool and this process both claim them in order."""

    def __init__(self, kernel: Kernel, specs: Sequence[InputSpec], seed: int, error_bounds: ErrorBounds) -> None:
        self._kernel, self._specs, self._seed, self._error_bounds = kernel, specs, seed, error_bounds
        self._work = [kernel.op.work(spec.shape) for spec in specs]
        self._first_unclaimed = 0
        self.pending: dict[int, Future[_Arrays]] = {}
        self.done: dict[int, EvaluatedInputSet] = {}

    def claim_after(self, wanted: int) -> int | None:
        """Claim the next free spec after the wanted one. Return None if there is none, or no room to hold it."""
        index = max(self._first_unclaimed, wanted + 1)
        if index >= len(self._specs) or sum(self._work[wanted + 1 : index + 1]) > _MOST_WORK_AHEAD:
            return None
        self._first_unclaimed = index + 1
        return index

    def compute_here(self, index: int) -> None:
        """Compute a spec's input set, and any later ones that the reference can take along."""
        if index in self.pending:
            self.pending.pop(index).cancel()
        op, shape, bounds = self._kernel.op, self._specs[index].shape, self._error_bounds
        free = (at for at in range(index + 1, len(self._specs)) if at not in self.done and at not in self.pending)
        others = list(
            itertools.islice((at for at in free if self._specs[at].shape == shape), op.sets_at_once(shape) - 1)
        )
        if not others:
            self.done[index] = evaluate(self._kernel, self._specs[index], self._seed, bounds)
            return
        sets = {at: self._specs[at].generate(self._kernel, self._seed) for at in (index, *others)}
        intervals = op.expect_each([each.values for each in sets.values()], shape, bounds)
        for (at, each), expected in zip(sets.items(), intervals, strict=True):
            self.done[at] = EvaluatedInputSet(op, shape, each.values, each.labels, expected, bounds)

    def submit(self, pool: Executor, index: int) -> None:
        spec = self._specs[index]
        assert self.pickled is not None
        self.pending[index] = pool.submit(
            _evaluate_in_pool, self.pickled, spec.pattern_set.name, spec.shape, spec.start
        )

    def collect(self) -> None:
        """Take the results that have come back. A task that failed is left for this process to do again."""
        for index in [index for index, future in self.pending.items() if future.done()]:
            future = self.pending.pop(index)
            if not future.cancelled() and future.exception() is None:
                values, labels, expected, stored = future.result()
                op, shape = self._kernel.op, self._specs[index].shape
                self.done[index] = EvaluatedInputSet(op, shape, values, labels, expected, self._error_bounds)
                vars(self.done[index])["stored"] = stored  # As `cached_property` would keep it.

    @functools.cached_property
    def pickled(self) -> bytes | None:
        """What all the tasks share, if it can be sent. The kernel goes without anything that a user wrote in Python."""
        kernel = replace(
            self._kernel,
            op=self._kernel.op.without_user_code(),
            launcher=_no_launcher,
            pack=None,
            setup=None,
            replaces=None,
            controls=(),
            variants={},
        )
        try:
            return pickle.dumps((kernel, self._seed, self._error_bounds))
        except Exception:
            return None


def _no_launcher() -> None:
    raise NotImplementedError("the pool launches nothing")


def _evaluate_in_pool(pickled: bytes, pattern_set: str, shape: Shape, start: int) -> _Arrays:
    """Run one task. Patterns cannot be pickled, so their set comes by name."""
    kernel, seed, error_bounds = pickle.loads(pickled)
    by_name = {each.name: each for each in pattern_sets.swept(kernel)}
    done = evaluate(kernel, InputSpec(by_name[pattern_set], shape, start), seed, error_bounds)
    return done.values, done.labels, done.expected, done.stored


class Prefetcher:
    """Evaluates lists of specs, with the help of a pool of up to `processes` once that is worth starting."""

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._pool: Executor | None = None
        self._seconds_here = 0.0
        #: While one declaration is checked again and again, its input sets so far.
        self._kept: dict[Hashable, EvaluatedInputSet] | None = None
        self._kept_bytes = 0

    def start_keeping(self) -> None:
        """Keep the input sets from now on, in place of any that were kept. They must all be for one op and domain."""
        self._kept, self._kept_bytes = {}, 0

    def input_sets(
        self, kernel: Kernel, specs: Sequence[InputSpec], seed: int, error_bounds: ErrorBounds
    ) -> Iterator[EvaluatedInputSet]:
        """Yield each spec's input set with its intervals, in order."""
        kept = self._kept or {}
        keys = [(spec.key, seed, error_bounds) for spec in specs]
        at_hand = [kept.get(key) for key in keys]
        missing = [spec for spec, each in zip(specs, at_hand, strict=True) if each is None]
        with contextlib.closing(self._evaluated(kernel, missing, seed, error_bounds)) as evaluated:
            for key, each in zip(keys, at_hand, strict=True):
                yield each or self._keep(key, next(evaluated))

    def _keep(self, key: Hashable, input_set: EvaluatedInputSet) -> EvaluatedInputSet:
        if self._kept is not None and self._kept_bytes < _MOST_KEPT_BYTES:
            self._kept[key] = input_set
            self._kept_bytes += input_set.op.elements(input_set.shape) * _BYTES_PER_KEPT_ELEMENT
        return input_set

    def _evaluated(
        self, kernel: Kernel, specs: Sequence[InputSpec], seed: int, error_bounds: ErrorBounds
    ) -> Generator[EvaluatedInputSet, None, None]:
        job = _Job(kernel, specs, seed, error_bounds)
        try:
            for wanted in range(len(specs)):
                self._exchange(job, wanted)
                while wanted not in job.done:
                    # While the pool has the wanted one, a later one is the better use of this core.
                    later = job.claim_after(wanted) if wanted in job.pending else None
                    started = time.monotonic()
                    job.compute_here(wanted if later is None else later)
                    self._seconds_here += time.monotonic() - started
                    self._exchange(job, wanted)
                yield job.done.pop(wanted)
        finally:
            for future in job.pending.values():
                future.cancel()

    def close(self) -> None:
        """Stop using the pool for good."""
        self._processes = 0
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None

    def _exchange(self, job: _Job, wanted: int) -> None:
        """Collect the pool's results, and give it more to do."""
        job.collect()
        if self._seconds_here <= _SECONDS_BEFORE_STARTING * (10 if self._processes == 1 else 1) or not job.pickled:
            return
        try:
            while len(job.pending) < self._processes * _TASKS_PER_PROCESS:
                index = job.claim_after(wanted)
                if index is None:
                    return
                self._pool = self._pool or start_pool(self._processes)
                job.submit(self._pool, index)
        except Exception:
            # The pool has died or cannot start. This process can do it all.
            self.close()


@functools.cache
def shared() -> Prefetcher:
    """Return this process's prefetcher, which has the cores that xdist's other workers leave."""
    return Prefetcher(max(0, min(own_cores() - 1, _MOST_PROCESSES)))
