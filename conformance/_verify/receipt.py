"""A receipt that was given to `verify`, with where its files are and what was found wrong with it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from msgspec import UNSET

from kernelgate._project.git import git_top
from kernelgate._verify.problems import Problem, Question
from kernelgate.receipts._format.contracts import Contract, Declaration, DeclaredKernel, KernelRecord
from kernelgate.receipts._format.envelope import Envelope
from kernelgate.receipts._format.predicate import GatesPredicate, Predicate, Shard
from kernelgate.receipts._format.rows import CheckRow
from kernelgate.receipts._format.statement import Statement

#: Subjects of these kinds are files of the project. The others are images, and files from outside it.
PROJECT_KINDS = ("declaration", "source")
#: Dumps are large, and often deleted once checked. They are compared only if they are there.
DUMP_KIND = "dump"

# Finding one of these says nothing about which folder a run was made in.
_IN_ANY_FOLDER = ("conftest.py", "__init__.py")


@dataclass(eq=False)
class Receipt:
    """One receipt under verification. `name` is the path that it was given by."""

    name: str
    statement: Statement
    envelope: Envelope | None = None
    #: Whether the verifying job made it, so that it needs no signature.
    is_trusted: bool = False
    #: The folder that its names are relative to, if that is here.
    root: Path | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The ids of the kernels whose files have changed.
    stale_kernels: set[str] = field(default_factory=set)
    #: The ids of the checks that ran under other settings than today's, and so count for nothing.
    outdated_checks: set[str] = field(default_factory=set)
    #: The declaring files that would declare today what they did then.
    current_files: set[str] = field(default_factory=set)
    #: For a shard: whether another shard of its run is missing.
    lacks_shards: bool = False
    #: For a shard: whether all of its run is here, and some shard of it has a result.
    is_in_complete_run: bool = False

    @property
    def predicate(self) -> Predicate:
        return self.statement.predicate

    @property
    def gates_run(self) -> GatesPredicate | None:
        """Its predicate, if it is of a run of the gates."""
        return self.predicate if isinstance(self.predicate, GatesPredicate) else None

    @property
    def is_authentic(self) -> bool:
        return not any(problem.question in (Question.INTACT, Question.SIGNED) for problem in self.problems)

    @property
    def shard(self) -> Shard | None:
        if self.gates_run and self.gates_run.shard:
            return self.gates_run.shard
        return None

    def subjects(self, *kinds: str) -> list[tuple[str, str]]:
        """Return the name and hash of each subject of these kinds."""
        return [(each.name, each.digest.sha256) for each in self.statement.subjects if each.kind in kinds]

    @cached_property
    def kernels(self) -> dict[str, KernelRecord]:
        return {kernel.id: kernel for kernel in self.predicate.kernels}

    @cached_property
    def contracts(self) -> dict[str, Contract]:
        return self.predicate.contracts()

    @cached_property
    def called(self) -> set[str]:
        """The ids of the kernels that tests gave to `kg.check`."""
        return {key for key, contract in self.contracts.items() if contract.test}

    @cached_property
    def checks_by_kernel(self) -> dict[str, list[CheckRow]]:
        checks: dict[str, list[CheckRow]] = {}
        for check in self.predicate.checks:
            checks.setdefault(check.kernel, []).append(check)
        return checks

    @property
    def recorded_declarations(self) -> Sequence[Declaration]:
        if self.gates_run and self.gates_run.declarations:
            return self.gates_run.declarations
        return []

    @cached_property
    def declarations(self) -> Sequence[Declaration]:
        """The declaring files. The format lets a receipt leave them out, if it selected every kernel in them."""
        run = self.gates_run
        if run is None or run.declarations is not UNSET or run.selection.is_narrowed:
            return self.recorded_declarations
        return [
            Declaration(
                file=file, kernels=kernels, files={file: digest}, settings={}, absent=[], listed={}, symlinks={}
            )
            for file, digest in self.subjects("declaration")
            if (kernels := [_as_declared(each) for each in run.kernels if each.id.startswith(f"{file}::")])
        ]

    def path(self, name: str) -> str | None:
        """Return the absolute path of a name in the receipt, or None if it leads out of the project."""
        if self.root is None or name.startswith("/") or "\0" in name:
            return None
        path = os.path.normpath(f"{self.root!s}/{name}")
        return path if f"{path}/".startswith(self._top) else None

    def relative_name(self, name: str, folder: Path) -> str:
        """Return a file's name relative to a folder. One that is not here gets a name that no file has."""
        path = self.path(name)
        return os.path.relpath(path, folder) if path else f"/{name}"

    def kernel_keys(self, folder: Path, declarations: Iterable[Declaration]) -> dict[str, str]:
        """Return FILE::NAME, with the file relative to a folder, for the id of each kernel in these declarations."""
        files = ((each, self.relative_name(each.file, folder)) for each in declarations)
        return {kernel.id: f"{file}::{kernel.name}" for each, file in files for kernel in each.kernels}

    @cached_property
    def _top(self) -> str:
        """The top of the repository, ending in a slash. It is the root itself if the project has moved."""
        assert self.root is not None
        depth = len(self._folder)
        if depth and self.root.parts[-depth:] == self._folder:
            return os.path.join(self.root.parents[depth - 1], "")
        return os.path.join(self.root, "")

    @property
    def _folder(self) -> tuple[str, ...]:
        """The folders from the top of the repository down to pytest's root folder."""
        if self.gates_run is None:
            return ()
        folder = PurePosixPath(self.gates_run.folder or ".")
        return () if folder.is_absolute() or ".." in folder.parts else folder.parts

    def locate(self, here: Path) -> None:
        """Set `root` to the nearest folder that has any of its files.

        One file is enough, so that a complete copy further up cannot hide a deletion.
        """
        names = [name for name, _ in self.subjects(*PROJECT_KINDS, DUMP_KIND) if not os.path.isabs(name)]
        distinctive = [name for name in names if name not in _IN_ANY_FOLDER and not name.startswith("../")] or names
        for root in self._possible_roots(here):
            if any(os.path.isfile(root / name) for name in distinctive):
                self.root = root
                if root != here:
                    self.notes.append(f"compared with the files in {os.path.relpath(root, here)}")
                return

    def _possible_roots(self, here: Path) -> Iterator[Path]:
        top = git_top(here)
        for folder in (here, *here.parents):
            # The project may have moved to the top of a repository of its own.
            for skipped in range(len(self._folder) + 1):
                yield folder.joinpath(*self._folder[skipped:])
            if folder == top:
                return


def file_of(key: str) -> str:
    """Return the file in FILE::NAME."""
    return key.rpartition("::")[0]


def kernel_name(key: str) -> str:
    """Return the name in FILE::NAME."""
    return key.rpartition("::")[2]


def _as_declared(contract: Contract) -> DeclaredKernel:
    return DeclaredKernel(
        id=contract.id,
        name=contract.name,
        backends=list(contract.options),
        variants=contract.variants or [],
        gates=contract.gates,
        chips=contract.chips,
    )
