"""Run `kernelgate identity`: read or build both sides, compare them, and run the controls."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelgate._identity import files
from kernelgate._identity.baseline import is_json, read_baseline
from kernelgate._identity.code.digests import Digester
from kernelgate._identity.comparison import Comparison, Side, compare
from kernelgate._identity.controls import BACKENDS, IdentityControlResult, built_in_controls
from kernelgate._project.repository import Repository
from kernelgate._project.settings import InputError
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._progress import Progress
from kernelgate.receipts._text import abridged

_MOST_NAMED = 3


@dataclass
class Run:
    """Everything that one run found, for its report and its receipt. A problem is a kind and a message."""

    base: Side
    head: Side
    comparisons: list[Comparison] = field(default_factory=list)
    controls: list[IdentityControlResult] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    links: list[Json] = field(default_factory=list)
    #: The SHA-256 of each of HEAD's files that was built, and their names by image.
    sources: dict[str, str] = field(default_factory=dict)
    files: dict[str, list[str]] = field(default_factory=dict)
    compilers: list[str] = field(default_factory=list)


def run_identity(arguments: Sequence[str], chips: Sequence[str], jobs: int, *, everything: bool) -> Run:
    """Compare BASE and HEAD, which `arguments` has as the user typed them. `jobs` builds run at a time."""
    digester, progress = Digester(), Progress()
    paths = [Path(argument) if argument and _exists(Path(argument)) else None for argument in arguments]
    are_files = all(path and path.is_file() for path in paths)
    repository = None if are_files else Repository.around(Path.cwd())
    commits = [_commit(argument, path, repository) for argument, path in zip(arguments, paths, strict=True)]
    stored = list(_stored_sides(paths, digester, progress))
    if repository and any(commits):
        from kernelgate._identity.build.building import Builder
        from kernelgate._identity.build.trees import Workspace
        from kernelgate._identity.history import compare_revisions

        with tempfile.TemporaryDirectory(prefix="kernelgate-", ignore_cleanup_errors=True) as scratch:
            given = [
                side or (argument, commit or "")
                for side, argument, commit in zip(stored, arguments, commits, strict=True)
            ]
            prefix = Path.cwd().resolve().relative_to(repository.top)
            workspace = Workspace(repository, prefix, Path(scratch).resolve(), chips)
            run = compare_revisions(given, workspace, Builder(workspace, digester, progress, jobs), everything)
        is_checked_out = commits[1] and commits[1] == repository.commit("HEAD")
        if is_checked_out and (edited := repository.edited()):
            run.notes.append(f"edits that are not committed are not compared: {abridged(edited, _MOST_NAMED)}")
        if any(path and path.resolve() in (repository.top, Path.cwd()) for path in paths):
            run.notes.append(
                "a folder's images are read, and its sources are not built; commit the edits to compare them"
            )
    else:
        base, head = stored
        assert base and head
        if chips:
            raise InputError("--chip says what to build a revision for; images are compared on every chip they hold")
        run = Run(base, head, compare(base, head))
    _account_for_other_files(run)
    if not run.comparisons and not run.problems:
        run.problems.append(("nothing-selected", "neither side holds an image"))
    backends = [name for name in BACKENDS if any(each.backend == name for each in run.comparisons)] or BACKENDS[:1]
    built_in = [each for name in backends for each in built_in_controls(name, digester.samples.get(name))]
    run.controls = built_in + run.controls
    if not all(control.is_red for control in run.controls):
        run.links = []
    return run


def _account_for_other_files(run: Run) -> None:
    """Report the folders' files that are no images. One that differs and may hide code is a problem."""
    old, new = run.base.other_files, run.head.other_files
    names = sorted(old.keys() | new)
    are_folders = run.base.kind == run.head.kind
    hiding = [name for name in names if are_folders and old.get(name, "") != new.get(name, "")]
    why = "and may hold GPU code in a form that is not read; unpack it, or take it out"
    run.problems += [("module-skipped", f"{name} differs, {why}") for name in hiding]
    if others := sorted({*names} - {*hiding}):
        run.notes.append(f"no GPU code is found in {abridged(others, _MOST_NAMED)}")


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):
        return False


def _commit(argument: str, path: Path | None, repository: Repository | None) -> str | None:
    """Return the commit that an argument names, or None for a path. Raises `InputError` if it is both or neither."""
    commit = repository.commit(argument) if repository and not (path and path.is_file()) else None
    if commit and path:
        raise InputError(f"{argument} is both a folder and a revision; write ./{argument} or {argument}^0")
    if not (commit or path):
        why = "a revision of this repository" if repository else "a revision, since this is no git repository"
        raise InputError(f"{argument}: it is not a file, a folder, or {why}")
    return commit


def _stored_sides(paths: Sequence[Path | None], digester: Digester, progress: Progress) -> Iterator[Side | None]:
    """Yield the side that each path holds, and None for a revision."""
    baselines = [bool(path and path.is_file() and is_json(path)) for path in paths]
    images = [path for path, is_one in zip(paths, baselines, strict=True) if path and not is_one and not path.is_dir()]
    # Two files are one image, whatever they are called.
    are_files = all(path and not path.is_dir() for path in paths)
    shared_name = None
    if are_files:
        shared_name = images[-1].name if images else "image"
    for path, is_baseline in zip(paths, baselines, strict=True):
        if path is None:
            yield None
        elif is_baseline:
            yield read_baseline(path, shared_name)
        elif path.is_dir():
            yield files.read_folder(path, digester, progress)
        else:
            yield files.read_image(path, shared_name or path.name, digester)
