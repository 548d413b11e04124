"""Run jobs, in parallel and through a cache on disk, and digest what they build."""

import dataclasses
import functools
import json
import os
import re
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from kernelgate._identity.build.jobs import BuildJob, BuildOutput, CommandJob, NvccJob, SourceJob
from kernelgate._identity.build.trees import RevisionTree, Workspace
from kernelgate._identity.code.digests import ChipCode, Digester
from kernelgate._identity.code.keys import ImageFault
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._progress import Progress
from kernelgate.runners._compilers.cache import default_folder, load_entry, store_entry
from kernelgate.runners._compilers.toolchain import nvcc
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._images.records import ImageError

SomeJob = TypeVar("SomeJob", bound=BuildJob)
Result = TypeVar("Result")
#: The hash of each file that a job reads, or None where they are not known.
InputHashes = dict[Path, str] | None
# Prefixes of variables that change from one shell or CI run to the next, and affect no compiler.
_VOLATILE_VARIABLES = re.compile(r"_|PWD|OLDPWD|SHLVL|TERM|COLUMNS|LINES|TMUX|SSH_|PYTEST_|GITHUB_|CI_")
_NVCC_VARIABLES = ("NVCC", "CUDA", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "PATH", "PTXAS", "INCLUDES")


@dataclass
class BuildResult:
    """The digests of what a job built, or its fault."""

    chips: dict[str, ChipCode] = field(default_factory=dict)
    fault: ImageFault | None = None
    #: The SHA-256 of each of the built binaries.
    images: dict[str, str] = field(default_factory=dict)
    compiler: str = ""
    was_cached: bool = False


class Builder:
    """Runs build jobs. Its methods need the job's tree to be mounted."""

    def __init__(self, workspace: Workspace, digester: Digester, progress: Progress, threads: int) -> None:
        self._threads = threads
        self._mount, self._digester, self._progress = workspace.mount, digester, progress
        self._cache = default_folder().resolve() / "identity"
        self._locks: defaultdict[object, threading.Lock] = defaultdict(threading.Lock)

    def inputs(self, tree: RevisionTree, jobs: Sequence[BuildJob]) -> dict[BuildJob, InputHashes | ImageFault]:
        """Return the hashes of the files that each job reads, or the fault that keeps them from being listed."""

        def list_files(job: BuildJob) -> list[Path] | ImageFault | None:
            try:
                tree.require_own_inputs(job)
                with self._locks[job.lock_name or job]:
                    return self._reads(tree, job)
            except (KernelFaultError, UnavailableError) as error:
                return _fault(job, error)

        slow = [job for job in jobs if isinstance(job, NvccJob) or (isinstance(job, CommandJob) and job.depends)]
        listed = self.in_parallel(list_files, slow, f"listing dependencies in {tree.label}")
        found: dict[BuildJob, InputHashes | ImageFault] = {}
        for job in jobs:
            paths = listed[job] if job in listed else list_files(job)
            try:
                found[job] = tree.hashes(paths) if isinstance(paths, list) else paths
            except KernelFaultError as error:
                found[job] = _fault(job, error)
        return found

    def build_all(
        self, tree: RevisionTree, inputs: dict[BuildJob, InputHashes | ImageFault], title: str
    ) -> dict[BuildJob, BuildResult]:
        """Build the jobs in `inputs`, in parallel and through the cache."""

        def work(job: BuildJob) -> BuildResult:
            known = inputs[job]
            if isinstance(known, ImageFault):
                return BuildResult(fault=known)
            with self._locks[job.lock_name or job]:
                return self._result(job, lambda: self._cached(job, self.folder(tree, job, known)))

        # Chip by chip, so that jobs that start together seldom need the same lock.
        return self.in_parallel(work, sorted(inputs, key=lambda job: job.chip), title)

    def build_afresh(self, jobs: Sequence[BuildJob], title: str) -> dict[BuildJob, BuildResult]:
        """Build the jobs one at a time, and without the cache."""
        results = {}
        with self._progress.step(title, len(jobs)):
            for job in jobs:
                results[job] = self._result(job, functools.partial(_build_uncached, job))
                self._progress.advance()
        return results

    def in_parallel(
        self, work: Callable[[SomeJob], Result], jobs: Sequence[SomeJob], title: str
    ) -> dict[SomeJob, Result]:
        """Call `work` on each job in a pool of threads, and return the results in the order of the jobs."""
        if not jobs:
            return {}
        pool = ThreadPoolExecutor(self._threads)
        try:
            futures = {job: pool.submit(work, job) for job in jobs}
            with self._progress.step(title, len(jobs)):
                for future in as_completed(futures.values()):
                    # An error ends the run at once.
                    future.result()
                    self._progress.advance()
        finally:
            pool.shutdown(cancel_futures=True)
        return {job: future.result() for job, future in futures.items()}

    def forget(self, tree: RevisionTree, job: BuildJob, inputs: InputHashes) -> None:
        """Remove a job's result from the cache."""
        shutil.rmtree(self.folder(tree, job, inputs), ignore_errors=True)

    def folder(self, tree: RevisionTree, job: BuildJob, inputs: InputHashes) -> Path:
        """Return a job's folder in the cache."""
        # A command may read any file of its tree, whatever its list says.
        state = tree.state if inputs is None or isinstance(job, CommandJob) else ""
        return self._cache_path(
            "image", dataclasses.astuple(job), sorted((inputs or {}).items()), state, _toolchain(job)
        )

    def _cache_path(self, *key: object) -> Path:
        return self._cache / sha256_of(ascii(key).replace(str(self._mount), "").encode())

    def _reads(self, tree: RevisionTree, job: BuildJob) -> list[Path] | None:
        """List the files that a job reads. nvcc's lists are slow to make, and so are cached."""
        # What a generator writes is not known from the commit.
        if not isinstance(job, NvccJob) or tree.settings.generate:
            return job.reads()
        entry = self._cache_path("list", dataclasses.astuple(job), tree.state, _toolchain(job))
        if (stored := load_entry(entry)) is not None:
            return [self._mount / name for name in json.loads(stored)]
        paths = job.reads()
        store_entry(entry, json.dumps([str(path).removeprefix(f"{self._mount}/") for path in paths]).encode())
        return paths

    def _cached(self, job: BuildJob, folder: Path) -> tuple[BuildOutput, bool]:
        """Return what a job builds, and whether it came from the cache."""
        if isinstance(job, SourceJob):
            was_cached = folder.is_dir()
            return job.build(folder), was_cached
        if (stored := load_entry(folder / "image")) is not None:
            compiler, _, data = stored.partition(b"\n")
            return BuildOutput({"": data}, compiler.decode()), True
        output = job.build(folder)
        store_entry(folder / "image", output.compiler.encode() + b"\n" + output.binaries[""])
        return output, False

    def _result(self, job: BuildJob, build: Callable[[], tuple[BuildOutput, bool]]) -> BuildResult:
        try:
            output, was_cached = build()
            parts = {name: self._digester.digests(data, job.image) for name, data in output.binaries.items()}
        except (KernelFaultError, UnavailableError, ImageError) as error:
            return BuildResult(fault=_fault(job, error))
        chips = parts.pop("")
        for name, more in parts.items():
            for chip, code in more.items():
                _add_instantiation(chips.setdefault(chip, ChipCode(code.backend, chip, {})), name, code)
        if isinstance(job, SourceJob) and job.launched and job.backend == "cuda":
            # A launcher cannot reach a variable that no function uses, and NVRTC makes one of every constexpr.
            for code in chips.values():
                code.rows = {name: row for name, row in code.rows.items() if row.kind != "variable"}
        images = {name: sha256_of(data) for name, data in output.binaries.items()}
        return BuildResult(chips, None, images, output.compiler, was_cached)


def _build_uncached(job: BuildJob) -> tuple[BuildOutput, bool]:
    with tempfile.TemporaryDirectory() as empty:
        return job.build(Path(empty)), False


def _add_instantiation(image: ChipCode, expression: str, part: ChipCode) -> None:
    """Add the rows of a template's own build to its image. One that differs from the image's gets a new name."""
    image.files += part.files
    for name, row in part.rows.items():
        if row.kind != "variable" and image.rows.setdefault(name, row).digest != row.digest:
            image.rows[f"{name} beside {expression}"] = row


def _fault(job: BuildJob, error: Exception) -> ImageFault:
    summary, _, log = str(error).partition("\n")
    reason = Outcome.NOT_RUN if isinstance(error, UnavailableError) else "build-failed"
    return ImageFault(reason, summary, job.backend, log)


def _toolchain(job: BuildJob) -> object:
    """Return the tools and variables that a job's result depends on. The gates' compilers key on their own."""
    if isinstance(job, SourceJob):
        return None
    variables = sorted(os.environ.items())
    if isinstance(job, NvccJob):
        return nvcc().program, nvcc().version, [each for each in variables if each[0].startswith(_NVCC_VARIABLES)]
    assert isinstance(job, CommandJob)
    words = [*re.findall(r"[\w.+/-]+", job.command), "nvcc", "hipcc"]
    programs = [os.stat(found) for word in words if (found := shutil.which(word)) and os.path.isabs(found)]
    stamps = [(each.st_size, each.st_mtime_ns) for each in programs]
    return stamps, [each for each in variables if not _VOLATILE_VARIABLES.match(each[0])]
