"""A side that is a git revision: the jobs that a change affects, their builds, and the check that they repeat."""

from collections.abc import Iterator
from pathlib import Path

from kernelgate._identity.build.building import Builder, BuildResult, InputHashes
from kernelgate._identity.build.jobs import BuildJob, CommandJob
from kernelgate._identity.build.trees import RevisionTree
from kernelgate._identity.code.keys import ImageFault, ImageKey
from kernelgate._identity.comparison import Side, compare_rows
from kernelgate.runners._chips.loadable import bare_target
from kernelgate.runners._errors import KernelFaultError


class Revision:
    """A revision's tree and what has been built from it. `name` is as the user typed it."""

    def __init__(self, name: str, tree: RevisionTree, builder: Builder) -> None:
        self.name, self.tree, self._builder = name, tree, builder
        self.problems: list[tuple[str, str]] = []
        self.inputs: dict[BuildJob, InputHashes | ImageFault] = {}
        self.built: dict[BuildJob, BuildResult] = {}
        self._unstable: dict[BuildJob, dict[str, set[str]]] = {}

    def prepare(self) -> None:
        """Generate the tree's files, plan its jobs, and hash what each reads."""
        with self.tree.mounted():
            try:
                self.tree.generate()
            except KernelFaultError as error:
                self.problems.append(("build-failed", f"in {self.tree.label}, {error}"))
                return
            self.tree.plan()
            self.inputs = self._builder.inputs(self.tree, list(self.tree.jobs.values()))
        self.problems += [(kind, f"in {self.tree.label}, {text}") for kind, text in self.tree.declared.problems]

    def files(self, job: BuildJob) -> dict[Path, str]:
        """Return the hashes of the files that a job is known to read."""
        inputs = self.inputs[job]
        return inputs if isinstance(inputs, dict) else {}

    def build(self, keys: set[ImageKey]) -> None:
        """Build those of the jobs that are not built yet."""
        wanted = {job: self.inputs[job] for key, job in self.tree.jobs.items() if key in keys and job not in self.built}
        with self.tree.mounted():
            self.built |= self._builder.build_all(self.tree, wanted, f"building {self.tree.label}")

    def build_again(self, differing: set[ImageKey]) -> None:
        """Build the differing images a second time, in a fresh copy, to tell a change from an unstable build."""
        jobs = list(dict.fromkeys(job for key, job, _ in self._built_code() if key in differing))
        stale = [job for job in self._repeat(jobs) if self.built[job].was_cached]
        # What an earlier run stored may come from another compiler, and shows nothing about this tree.
        for job in stale:
            self.built[job].was_cached = False
        self._repeat(stale)

    def _repeat(self, jobs: list[BuildJob]) -> list[BuildJob]:
        """Build jobs again without the cache, and return those that came out differently."""
        if not jobs:
            return []
        try:
            with self.tree.copied():
                again = self._builder.build_afresh(jobs, f"building {self.tree.label} again")
        except KernelFaultError as error:
            self.problems.append(("build-failed", f"in {self.tree.label}, the second time, {error}"))
            return []
        for job, second in again.items():
            self._unstable[job] = {} if second.fault else _disagreements(self.built[job], second)
            if self._unstable[job]:
                self._builder.forget(self.tree, job, self.files(job) if self.inputs[job] else None)
            if second.fault or (self._unstable[job] and self.built[job].was_cached):
                second.was_cached = self.built[job].was_cached
                self.built[job] = second
        return [job for job in jobs if self._unstable[job]]

    def side(self, keys: set[ImageKey]) -> Side:
        """Return what these jobs built, as a side to compare."""
        side = Side("revision", self.name, self.tree.commit)
        for key, job, chip in self._built_code():
            if (job.image, job.chip) in keys:
                side.code[key] = self.built[job].chips[chip]
                # A chip that only the second build has counts against all the others.
                unstable = self._unstable.get(job, {})
                side.unstable[key] = set(unstable.get(chip, ()))
                for extra in unstable.keys() - self.built[job].chips:
                    side.unstable[key] |= unstable[extra]
        for job, built in self.built.items():
            if (job.image, job.chip) in keys:
                side.faults |= dict(_faults(job, built))
                for name, digest in built.images.items():
                    side.images[" ".join(filter(None, (job.image, name, job.chip)))] = digest
        return side

    def _built_code(self) -> Iterator[tuple[ImageKey, BuildJob, str]]:
        """Yield the key, the job and the chip of all code that was built."""
        for job in self.built:
            yield from ((_key(job, chip), job, chip) for chip in self.built[job].chips)


def affected_jobs(base: Revision, head: Revision, mount: Path) -> set[ImageKey]:
    """Return the jobs whose settings or files differ, and those that cannot be shown to be the same."""
    old_files, new_files = base.tree.files, head.tree.files
    changed = {mount / name for name in old_files.keys() | new_files if old_files.get(name) != new_files.get(name)}
    listed = {path for each in (base, head) for job in each.inputs for path in each.files(job)}
    keys = set()
    for key in base.tree.jobs.keys() | head.tree.jobs:
        old, new = base.tree.jobs.get(key), head.tree.jobs.get(key)
        if old is None or new is None or old != new:
            keys.add(key)
        elif None in (base.inputs[old], head.inputs[new]):
            # What it reads is not known, so any change may affect it.
            if changed:
                keys.add(key)
        elif (
            base.inputs[old] != head.inputs[new]
            or isinstance(head.inputs[new], ImageFault)
            # No compiler lists the Makefile or the script that holds a command's flags.
            or (isinstance(new, CommandJob) and changed - listed)
        ):
            keys.add(key)
    return keys


def _key(job: BuildJob, chip: str) -> ImageKey:
    """Return the key for the code that a job gave for `chip`.

    A command that runs once for each chip may also give other chips' code, such as PTX, each time.
    """
    if not job.chip or chip in (job.chip, job.target):
        return job.image, job.chip or chip
    # As compute_90 is the PTX of sm_90.
    number = chip.partition("_")[2]
    if number and number == job.target.partition("_")[2]:
        return job.image, chip
    return job.image, f"{job.chip} ({chip})"


def _faults(job: BuildJob, built: BuildResult) -> Iterator[tuple[ImageKey, ImageFault]]:
    """Yield a job's faults: it failed, it gave no functions, or it gave no code for a target chip."""
    if built.fault:
        yield (job.image, job.chip), built.fault
    elif not any(code.has_functions for code in built.chips.values()):
        for key in [_key(job, chip) for chip in built.chips] or [(job.image, job.chip)]:
            yield key, ImageFault("no-functions", "it has no functions", job.backend)
    elif isinstance(job, CommandJob):
        built_for = {*built.chips, *map(bare_target, built.chips)}
        backends = {code.backend for code in built.chips.values()}
        for target, backend in job.required_targets:
            if (job.chip or backend in backends) and target not in built_for:
                summary = f"its command gives no code for {target}, only for {', '.join(built.chips)}"
                yield (job.image, job.chip or target), ImageFault("no-functions", summary, backend)


def _disagreements(first: BuildResult, second: BuildResult) -> dict[str, set[str]]:
    """Return the names of the rows that differ between two builds of one job, by chip."""
    found = {}
    for chip in first.chips.keys() | second.chips:
        old, new = (each.chips[chip].rows if chip in each.chips else {} for each in (first, second))
        if names := {row.name for row in compare_rows(old, new) if row.status != "equal"}:
            found[chip] = names
    return found
