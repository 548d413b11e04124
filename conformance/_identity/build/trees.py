"""A revision on disk: its settings, its jobs, and the files that each job reads."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate._identity.build.jobs import BuildJob, CommandJob, NvccJob, SourceJob, run
from kernelgate._identity.build.planning import TreeDeclarations, listed_jobs, read_declarations
from kernelgate._identity.build.settings import IdentitySettings, SourceEdit, read_settings
from kernelgate._identity.build.working_tree import WorkingTree
from kernelgate._identity.code.keys import ImageKey
from kernelgate._project.repository import Repository
from kernelgate._project.settings import FILE, InputError, Project, find_project
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.runners._errors import KernelFaultError

_SYMLINK_MODE = "120000"
_HAS_INCLUDE = re.compile(rb"__has_(include|embed)")


@dataclass(frozen=True)
class Workspace:
    """Where one run builds. Every tree is built at one path, `mount`, since compilers put paths into code."""

    repository: Repository
    #: The current folder, relative to the repository's top.
    prefix: Path
    scratch: Path
    chips: Sequence[str]

    @property
    def mount(self) -> Path:
        return self.scratch / "tree"


class RevisionTree:
    """A copy of a revision's files in the workspace. `label` is "BASE" or "HEAD"."""

    def __init__(self, label: str, commit: str, workspace: Workspace) -> None:
        self.label, self.commit, self._workspace = label, commit, workspace
        self._home = workspace.scratch / f"{label}-{len(os.listdir(workspace.scratch))}"
        self.missing_submodules = workspace.repository.export(commit, self._home)
        # The search for a project's file stops here.
        (self._home / ".git").mkdir()
        self.files = workspace.repository.files(commit)
        self._working = WorkingTree(workspace.repository.checkouts(), workspace.mount, self.files)
        self._redirect_links()
        #: Identifies its content in cache keys: the commit, and a control's edit if it has one.
        self.state = commit
        self.jobs: dict[ImageKey, BuildJob] = {}
        self.declared = TreeDeclarations(workspace.mount)
        #: The settings that it takes from a later tree.
        self.borrowed: list[str] = []
        self._hashes: dict[Path, str] = {}
        self._files_with_has_include: set[Path] = set()
        with self.mounted():
            start = workspace.mount / workspace.prefix
            try:
                project = find_project(start if start.is_dir() else workspace.mount)
            except InputError as error:
                raise InputError(str(error).replace(f"{workspace.mount}/", f"{label}:")) from None
        self.project = replace(project, name=f"{label}:{(project.root / FILE).relative_to(workspace.mount)}")

    @property
    def settings(self) -> IdentitySettings:
        return read_settings(self.project)

    @contextlib.contextmanager
    def mounted(self) -> Iterator[None]:
        """Move the tree to the workspace's `mount` while the block runs."""
        self._home.rename(self._workspace.mount)
        try:
            with self._working.bypassed():
                yield
        finally:
            self._workspace.mount.rename(self._home)

    def borrow(self, later: Project) -> None:
        """Take the settings that this tree lacks from a later one, as a revision from before they existed needs."""
        own = self.project.settings
        borrowed = [key for key in ("identity", "chips", "chip") if key in later.settings and key not in own]
        if borrowed:
            root, name = (self.project.root, self.project.name) if own else (later.root, later.name)
            self.project = Project(root, name, own | {key: later.settings[key] for key in borrowed})
            self.borrowed += borrowed

    def generate(self) -> None:
        """Run the project's `generate` command on the mounted tree. Raises `KernelFaultError`."""
        if self.settings.generate:
            self._working.check_command(self.settings.generate, "`generate`")
            run(["sh", "-c", self.settings.generate], self.project.root, "`generate` fails")

    def plan(self) -> None:
        """Fill in `declared` and `jobs` from the mounted tree."""
        chips = self._workspace.chips
        if not chips and "chips" in self.borrowed:
            chips = self.project.settings["chips"]
        listed = listed_jobs(self.settings.images, self.project, self._workspace.chips)
        self.declared = read_declarations(self.project.root, self._workspace.mount, self.settings.declarations, chips)
        self.jobs = {(job.image, job.chip): job for job in self.declared.jobs}
        declared_images = {image for image, _ in self.jobs}
        for job in listed:
            image = f"{job.image} (listed)" if job.image in declared_images else job.image
            self.jobs[image, job.chip] = replace(job, image=image)

    @contextlib.contextmanager
    def copied(self, edit: SourceEdit | None = None) -> Iterator["RevisionTree"]:
        """Mount a fresh copy, with `edit` applied and its files generated. Raises `KernelFaultError`.

        In a fresh copy, `make` finds nothing up to date.
        """
        copy = RevisionTree(self.label, self.commit, self._workspace)
        copy.project, copy.jobs, copy.state = self.project, self.jobs, f"{self.state} {edit}"
        try:
            with copy.mounted():
                if edit:
                    copy._generate_with(edit)
                else:
                    copy.generate()
                yield copy
        finally:
            shutil.rmtree(copy._home, ignore_errors=True)

    def hashes(self, paths: Sequence[Path]) -> dict[Path, str]:
        """Hash files while the tree is mounted. Raises `KernelFaultError` for one in the user's working tree."""
        found = {}
        for path in paths:
            if path not in self._hashes:
                self._require_own(path)
                content = _content(path)
                self._hashes[path] = "" if content is None else sha256_of(content)
                if path.is_relative_to(self._workspace.mount) and _HAS_INCLUDE.search(content or b""):
                    self._files_with_has_include.add(path)
            found[Path(os.path.normpath(path))] = self._hashes[path]
        # No compiler lists a file whose presence alone decides, so such code depends on the names in the tree.
        if self._files_with_has_include.intersection(paths):
            names = self.state if self.settings.generate else ascii(list(self.files))
            found[self._workspace.mount] = sha256_of(names.encode())
        return found

    def require_own_inputs(self, job: BuildJob) -> None:
        """Raise `KernelFaultError` if a job of the mounted tree would use the working tree. Nothing is run."""
        what = f"the build of {job.image}"
        if isinstance(job, CommandJob):
            self._working.check_command(" ".join((job.command, job.depends, job.source, *job.options)), what)
        elif isinstance(job, NvccJob):
            self._working.check_options(job.options, what)
        elif isinstance(job, SourceJob):
            self._working.check_options((str(job.path), *job.options), what)

    def _require_own(self, path: Path) -> None:
        if name := self._working.tracked_name(path):
            raise KernelFaultError("compile-error", f"it reads {name} from the working tree, not from the revision")

    def _redirect_links(self) -> None:
        """Point symlinks that lead into the working tree at the mount, or both revisions would read one file."""
        top = self._workspace.repository.top
        for link in (self._home / name for name, record in self.files.items() if record.startswith(_SYMLINK_MODE)):
            target = Path(os.path.realpath(link))
            if target.is_relative_to(top) and os.path.lexists(self._home / target.relative_to(top)):
                link.unlink()
                link.symlink_to(self._workspace.mount / target.relative_to(top))

    def _generate_with(self, edit: SourceEdit) -> None:
        """Apply an edit to a generator's input before it runs, or to its output afterwards."""
        path = self.project.root / edit.file
        edited = self._apply(edit)
        self.generate()
        if edited != _content(path) and not self._apply(edit):
            raise KernelFaultError("compile-error", f"{edit.file} does not contain {edit.old!r}")
        if _content(path) is None:
            raise KernelFaultError("compile-error", f"there is no {edit.file}")

    def _apply(self, edit: SourceEdit) -> bytes | None:
        """Make an edit, and return the file's new content. Return None if the file or the old text is not there."""
        path = (self.project.root / edit.file).resolve()
        content = _content(path)
        # A link could lead out of the copy.
        if content is None or not path.is_relative_to(self._workspace.mount):
            return None
        for ending in ("\n", "\r\n"):
            old, new = (text.replace("\r\n", "\n").replace("\n", ending).encode() for text in (edit.old, edit.new))
            if old in content:
                path.write_bytes(content.replace(old, new, 1))
                return path.read_bytes()
        return None


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None
