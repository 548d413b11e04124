"""Compile a run's slow sources side by side while the controls run. The checks then find them in the cache."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import NamedTuple

from kernelgate._declare.kernel import Kernel
from kernelgate._judge.request import Settings
from kernelgate.receipts._progress import Progress, Status
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._platform import usable_cores
from kernelgate.runners._sources.sources import CUDA_SUFFIXES, Source

#: A kernel, a backend, and a target that it is checked for there. A CPU has none.
Planned = tuple[Kernel, str, str | None]


class _Job(NamedTuple):
    """A source to compile for a target, or for the CPU. `names` are its host functions, or None for an image."""

    source: Source
    target: str | None
    names: tuple[str, ...] | None

    def __str__(self) -> str:
        return f"{self.source.path.name} for {self.target or 'the CPU'}"

    def run(self) -> None:
        from kernelgate.runners._compilers import nvcc
        from kernelgate.runners._compilers.cache import default_folder
        from kernelgate.runners._host_code.building import compile_unit

        if self.names is not None:
            compile_unit(self.source, self.names, self.target, default_folder())
        elif self.target is not None:
            nvcc.compile_source(self.source, self.target, default_folder())


class Prebuilding:
    """Compiles what the checks will. Whatever goes wrong here goes wrong again in its check, which reports it."""

    def __init__(self, planned: Iterable[Planned], settings: Settings, workers_on_host: int) -> None:
        jobs = list(dict.fromkeys(_jobs(planned)))
        # The workers of a host take the jobs in different orders, and wait for one that another has begun.
        first = settings.worker_index * len(jobs) // workers_on_host % max(len(jobs), 1)
        self._limit = settings.compile_timeout
        self._pool = ThreadPoolExecutor(max(usable_cores() // workers_on_host, 1))
        self._jobs = {self._pool.submit(job.run): job for job in (*jobs[first:], *jobs[:first])}

    def wait(self, progress: Progress) -> None:
        """Wait until all jobs have ended, or none has for as long as a compiler may take."""
        left = set(self._jobs)
        try:
            with progress.step("compiling", len(left), watch=self._status) if left else contextlib.nullcontext():
                while done := wait(left, self._limit, FIRST_COMPLETED).done:
                    left -= done
                    progress.advance(len(done))
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._jobs = {}

    def _status(self) -> Status:
        return Status(", ".join(str(job) for future, job in self._jobs.items() if future.running()))


def _jobs(planned: Iterable[Planned]) -> Iterator[_Job]:
    seen: set[object] = set()
    for declared, backend, target in planned:
        for kernel in filter(None, (declared, declared.replaces)):
            # The kernels of a file share a build, and its set of names.
            if backend in ("cuda", "cpu") and (key := (id(kernel.builds[backend]), target)) not in seen:
                seen.add(key)
                with contextlib.suppress(KernelFaultError):
                    yield from _jobs_of(kernel, backend, target)


def _jobs_of(kernel: Kernel, backend: str, target: str | None) -> Iterator[_Job]:
    """Yield a kernel's jobs. Each has a `Source` of its own, since compiling changes its `learned`."""
    sources = kernel.sources(backend)
    if sources and kernel.calls_host_code:
        from kernelgate.runners._host_code.building import names_by_source

        yield from (_Job(source, target, tuple(sorted(names))) for source, names in names_by_source(sources))
    else:
        # Only a source with a <<<launch>>> needs nvcc. NVRTC compiles the others quickly.
        yield from (
            _Job(each, target, None) for each in sources if each.path.suffix in CUDA_SUFFIXES and "<<<" in each.code
        )
