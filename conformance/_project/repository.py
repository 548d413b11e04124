"""Copy revisions out of a git repository. Its working tree, index and refs are only ever read."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelgate._project.git import environment_outside_hooks, run_git
from kernelgate._project.settings import InputError

# A copy must have every file, and making it must not run the user's hooks or write into their repository.
_CONFIG = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false", "core.sparseCheckout=false")
_SUBMODULE_MODE = "160000"


def revision_environment(*folders: Path) -> dict[str, str]:
    """Return the environment in which to run the code of a revision that was copied to `folders`.

    Python finds its packages before an editable install of the working tree's, and pytest gets none of our options.
    """
    variables = {name: value for name, value in environment_outside_hooks().items() if not name.startswith("PYTEST_")}
    search = [str(path) for folder in folders for path in (folder, folder / "src")]
    if variables.get("PYTHONPATH"):
        search.append(variables["PYTHONPATH"])
    return variables | {"PYTHONPATH": os.pathsep.join(search), "PYTHONDONTWRITEBYTECODE": "1"}


@dataclass(frozen=True)
class Repository:
    """A git repository, by the top of its working tree."""

    top: Path

    @staticmethod
    def around(folder: Path) -> "Repository | None":
        """Return the repository that `folder` lies in, if any."""
        try:
            return Repository(Path(Repository(folder)._git("rev-parse", "--show-toplevel").rstrip("\n")).resolve())
        except InputError:
            return None

    def commit(self, revision: str) -> str | None:
        """Return the commit that a revision names, if any."""
        try:
            # In two steps, since a suffix would become part of a pattern such as ":/fix".
            found = self._git("rev-parse", "--verify", "--quiet", "--end-of-options", revision).strip()
            if found.startswith("^"):
                return None
            return self._git("rev-parse", "--verify", f"{found}^{{commit}}").strip()
        except InputError:
            return None

    def files(self, commit: str) -> dict[str, str]:
        """Return the mode, type and object of each of a commit's files, by path."""
        entries = (entry.split("\t", 1) for entry in self._git("ls-tree", "-rz", commit).split("\0") if entry)
        return {path: record for record, path in entries}

    def checkouts(self) -> set[Path]:
        """Return the top of each of the repository's working trees."""
        entries = self._git("worktree", "list", "--porcelain").split("\n\n")
        firsts = [entry.partition("\n")[0] for entry in entries if "\nHEAD " in entry]
        return {self.top, *(Path(first.removeprefix("worktree ")).resolve() for first in firsts)}

    def edited(self) -> list[str]:
        """List the tracked files that differ from the commit that is checked out."""
        try:
            status = self._git("status", "--porcelain", "-z", "--no-renames", "--untracked-files=no")
        except InputError:
            # This is only for a note, and the revisions can be sound where the index is not.
            return []
        return [entry[3:] for entry in status.split("\0") if entry]

    def export(self, commit: str, folder: Path) -> list[str]:
        """Write a commit's files to `folder`, and return the submodules that are not fetched.

        The files are as a checkout would have them, which `git archive` does not give.
        """
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            git_dir = self._git("rev-parse", "--absolute-git-dir").rstrip("\n")
            locations = {"GIT_DIR": git_dir, "GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": str(folder)}
            Repository(folder)._git("read-tree", "--no-recurse-submodules", commit, **locations)
            Repository(folder)._git("checkout-index", "--all", "--force", **locations)
        missing = []
        for path, record in self.files(commit).items():
            if record.startswith(_SUBMODULE_MODE):
                inner, inner_commit = Repository(self.top / path), record.split()[2]
                if (inner.top / ".git").exists() and inner.commit(inner_commit):
                    missing += [f"{path}/{each}" for each in inner.export(inner_commit, folder / path)]
                else:
                    missing.append(path)
        return missing

    def _git(self, *arguments: str, **variables: str) -> str:
        """Return git's output, or raise `InputError`. There is no time limit, since a checkout may download files."""
        config = [word for setting in _CONFIG for word in ("-c", setting)]
        done = run_git(self.top, *config, *arguments, variables=variables, timeout=None)
        if done.returncode:
            raise InputError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
        return os.fsdecode(done.stdout)
