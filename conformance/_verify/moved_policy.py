"""A base revision's policy, with the names that a change has given to its folders, files and waived kernels."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import date

from kernelgate._project.git import changed_since, files_under, top_of
from kernelgate._project.policy import Policy, Waiver, lies_in
from kernelgate._project.repository import Repository
from kernelgate._project.waivers import names_kernel
from kernelgate._verify.discovery import declaring_files
from kernelgate._verify.policy_changes import new_waiver

# The folders of a pattern that come before its first wildcard.
_FIXED_FOLDERS = re.compile(r"^[^*?\[]+/")


@dataclass
class MovedPolicy:
    """The base's policy, `original`, and the same with the change's renames, `policy`.

    The renames are only a guess until the contracts are compared. A kernel that they leave out then counts as dropped.
    """

    original: Policy
    policy: Policy
    #: For each waiver that was taken from the change, those of the base that it may stand for.
    renamed: dict[Waiver, list[Waiver]] = field(default_factory=dict)

    def new_waivers(self, former_ids: Mapping[str, str | None]) -> Iterator[str]:
        """Describe each waiver that only looked renamed, since it names a kernel that had none.

        `former_ids` has each kernel's id in the base, or None for a new kernel.
        """
        for waiver, olds in self.renamed.items():
            formers = [former for key, former in former_ids.items() if names_kernel(waiver, key)]
            if not formers or not all(each and any(names_kernel(old, each) for old in olds) for each in formers):
                yield new_waiver(waiver)


def follow_moves(base: Policy, head: Policy | None, revision: str) -> MovedPolicy:
    """Take from the working tree's policy each path and waiver that only follows a move or a rename."""
    if head is None or head.root != base.root:
        return MovedPolicy(base, base)
    gone = [waiver for waiver in base.waivers if waiver not in head.waivers]
    renamed = {
        waiver: olds
        for waiver in head.waivers
        if waiver not in base.waivers and (olds := [old for old in gone if _may_stand_for(waiver, old)])
    }
    waivers = (*base.waivers, *(waiver for waiver in head.waivers if waiver in renamed))
    policy = replace(base, paths=_paths(base, head), exclude=_exclude(base, head, revision), waivers=waivers)
    return MovedPolicy(base, policy, renamed)


def _paths(base: Policy, head: Policy) -> tuple[str, ...]:
    """Replace the base's paths that the change has dropped and emptied of kernels with the change's own paths."""
    dropped = [path for path in base.paths if not lies_in(path, head.paths)]
    declaring = declaring_files(base.root) if dropped else {}
    if not (emptied := [path for path in dropped if not _holds(path, declaring)]):
        return base.paths
    return tuple(dict.fromkeys([*(path for path in base.paths if path not in emptied), *head.paths]))


def _exclude(base: Policy, head: Policy, revision: str) -> tuple[str, ...]:
    """Add an exclusion for files that are new, in exchange for each dropped one whose files are gone."""
    dropped = [path for path in base.exclude if path not in head.exclude]
    added = [path for path in head.exclude if path not in base.exclude]
    if not dropped or not added:
        return base.exclude
    top = top_of(base.root)
    committed = (top / name for name in Repository(top).files(changed_since(revision, base.root)[0]))
    then = [path.relative_to(base.root).as_posix() for path in committed if path.is_relative_to(base.root)]
    now = [name for name in files_under(base.root) if (base.root / name).exists()]
    emptied = [path for path in dropped if _holds(path, then) and not _holds(path, now)]
    made = [path for path in added if _holds(path, now) and not _holds(path, then)]
    moved = [path for path in made if any(_is_as_wide(path, old) for old in emptied)]
    return (*base.exclude, *moved[: len(emptied)])


def _holds(pattern: str, files: Iterable[str]) -> bool:
    return any(lies_in(file, [pattern]) for file in files)


def _may_stand_for(new: Waiver, old: Waiver) -> bool:
    is_no_longer = (new.until or date.max) <= (old.until or date.max)
    (file, _, name), (old_file, _, old_name) = new.kernel.rpartition("::"), old.kernel.rpartition("::")
    is_as_wide = bool(file) == bool(old_file) and _is_as_wide(file, old_file) and _is_as_wide(name, old_name)
    return is_no_longer and is_as_wide and replace(new, kernel=old.kernel) == old


def _is_as_wide(new: str, old: str) -> bool:
    """Tell whether two patterns have no wildcards, or differ only in the folders before those."""
    if not re.search(r"[*?\[]", new):
        return True
    return _FIXED_FOLDERS.sub("/", new) == _FIXED_FOLDERS.sub("/", old)
