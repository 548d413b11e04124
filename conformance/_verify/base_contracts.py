"""Find the contracts that a base revision declares, from its committed receipts or by importing a copy of it.

If the base has committed receipts under the given names, and they are fresh there, its contracts are read from those.
Otherwise `verify` imports the base's declarations, from a copy of that revision and in another process. That runs the
base's Python, never the change's, and needs the packages that the base imports. Files that git ignores, such as a built
library, are borrowed from the working tree. Calls of `kg.check` are known only from committed receipts.

Every kernel is compared, whatever the change touched, since a variable or an option can cut a run down too. For the
same reason the base is imported twice: with this job's environment variables, and with only the system's, such as
`PATH`. A receipt must keep both contracts. So let a variable only add to a contract, and either declare the same on
every machine or commit the receipt of the one that differs. If a declaration cannot be imported without its variable,
only this job's value counts.

A contract that cannot be read counts as a weakening. If none of its files has changed, and none mentions the
environment or the command line, it is only listed under `to review`.

A launcher that refuses more shapes is a weakening too. If the base's receipts do not say which it refused, `verify`
calls the base's launcher, with no device, at the shapes that are refused now. A launcher that consults its device or
library, or is PyTorch's, may give no answer. It then counts as a weakening if the Python that leads up to a
`kg.Refused` has changed, reads the environment, or calls native code that has changed. Commit a receipt to avoid that.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec import UNSET, Struct
from msgspec.structs import replace

from kernelgate._project.git import ignored, run_git, top_of
from kernelgate._project.repository import Repository, revision_environment
from kernelgate._verify.discovery import DeclaringFile, declaring_files
from kernelgate._verify.receipt import Receipt, file_of
from kernelgate._verify.tree import ProjectFiles
from kernelgate.receipts._format.contracts import Contract
from kernelgate.receipts._format.integrity import damage
from kernelgate.receipts._format.records import from_json, to_json
from kernelgate.receipts._format.rows import CheckRow
from kernelgate.receipts._format.statement import UnreadableError, read_signed

_COLLECTION_SECONDS = 600
_CHILD = "kernelgate._plugin.children.contracts_only"
# A statement and its envelope both name their format.
_RECEIPT_WORD = b"in-toto"
# What Python and its packages need to start. Any other variable may be a switch of the project's.
_SYSTEM_VARIABLE = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TMPDIR|VIRTUAL_ENV|PYTHON\w*|(LC|LD|DYLD|XDG|CONDA|CUDA|ROCM|OCL)_\w+"
)

#: Shapes such as "rows=4 n=64", by variant.
Refusals = dict[str, list[str]]


class Request(Struct, kw_only=True):
    """What the process that imports the base is asked. Paths are absolute, except those of `files`."""

    answer: str
    working: str
    copy: str
    files: list[str]
    #: The files of the working tree's kernels that git ignores.
    built: list[str]
    #: The shapes to try on each FILE::NAME.
    refusals: dict[str, Refusals]


class Answer(Struct):
    """Each file's contracts or why it has none, and for each FILE::NAME whether it takes a shape, if that is known."""

    files: dict[str, list[Contract] | str]
    taken: dict[str, dict[str, bool]]


@dataclass
class BaseContracts:
    """What a base revision promised. Ids and files are relative to the policy's folder."""

    #: Two machines may have declared a kernel differently, so there may be several of one id.
    contracts: list[Contract] = field(default_factory=list)
    #: Those that are different, or are there at all, only without this process's environment variables.
    in_clean_env: list[Contract] = field(default_factory=list)
    #: For each file or kernel whose contract could not be had, the cause.
    unknown: dict[str, str] = field(default_factory=dict)
    #: Each kernel's checks, where the base has receipts.
    checks: dict[str, list[CheckRow]] = field(default_factory=dict)


@contextlib.contextmanager
def base_revision(commit: str, root: Path, receipts: Sequence[Receipt]) -> Iterator["BaseRevision"]:
    """Copy a commit to a temporary folder. `root` is the policy's folder, and `receipts` are the change's."""
    with tempfile.TemporaryDirectory(prefix="kernelgate-") as scratch:
        copy = Path(scratch).resolve() / "base"
        Repository(top_of(root)).export(commit, copy)
        # Searches for the project's settings stop here.
        (copy / ".git").mkdir()
        yield BaseRevision(copy, root, receipts)


class BaseRevision:
    """A copy of the commit that a change started from."""

    def __init__(self, copy: Path, root: Path, receipts: Sequence[Receipt]) -> None:
        self._copy, self._working_root, self._top = copy, root, top_of(root)
        self._receipts = receipts
        self.root = copy / root.relative_to(self._top)
        self.declaring = declaring_files(self.root) if self.root.is_dir() else {}
        self._committed_json = sorted(path for path in copy.rglob("*.json") if path.is_file() and not path.is_symlink())

    def contracts(self, files: Collection[str]) -> BaseContracts:
        """Read the contracts of some declaring files. The commit's receipts come first, since they run no code."""
        wanted = {file: self.declaring[file] for file in files}
        stored = list(_stored_receipts(self._receipts, self._top, self._copy))
        known = _in_receipts(stored, self.root, wanted)
        # Two releases may hash a built-in formula in different ways.
        rest: set[str] = set()
        for version in {each.predicate.tool.version for each in self._receipts if each.gates_run}:
            own = [each for each in stored if each.predicate.tool.version == version]
            rest |= wanted.keys() - _in_receipts(own, self.root, wanted).keys()
        collected, failures = self._collect(sorted(rest), clean_env=False)
        clean, _ = self._collect(sorted(rest), clean_env=True)
        found = BaseContracts()
        for file in wanted:
            if not any(file in each for each in (known, collected, clean)):
                found.unknown[file] = failures.get(file, "no receipt has it")
                continue
            imported = collected.get(file, clean.get(file, []))
            found.contracts += [*known.get(file, []), *imported]
            found.in_clean_env += [each for each in clean.get(file, []) if each not in imported]
            seen = {each.name for side in (known, collected, clean) for each in side.get(file, [])}
            unseen = sorted(set(wanted[file].names) - seen)
            found.unknown |= {f"{file}::{name}": "it is not declared on this machine" for name in unseen}
        found.checks = checks_in(stored, self.root)
        return found

    def calls(self) -> list[Contract]:
        """Read the contracts of the calls of `kg.check`, which only receipts have.

        One under a given name counts even if it is stale. So does any fresh one, or a new name would hide a change.
        """
        given = list(_stored_receipts(self._receipts, self._top, self._copy))
        for receipt in given:
            receipt.current_files.update(
                each.file for each in receipt.declarations if os.path.isfile(receipt.path(each.file) or "")
            )
        paths = (path for path in self._committed_json if _RECEIPT_WORD in path.read_bytes())
        stored = (*given, *_read_stored(paths, self._top, self._copy))
        return [contract for receipt in stored for contract in contracts_in(receipt, self.root) if contract.test]

    def as_declared_here(self, files: Collection[str]) -> list[Contract]:
        """Import some declaring files without this process's variables, whatever the commit's receipts say."""
        collected, _ = self._collect(sorted(files), clean_env=True)
        return [contract for contracts in collected.values() for contract in contracts]

    def taken(self, refusals: Mapping[str, Refusals]) -> dict[str, dict[str, bool]]:
        """Try shapes on each FILE::NAME's launcher. Return whether it takes each, leaving out what is not known."""
        found: dict[str, dict[str, bool]] = {}
        for clean_env in (True, False):
            asked = {f"{self.root}/{key}": each for key, each in refusals.items() if each and key not in found}
            files = sorted({os.path.relpath(file_of(key), self.root) for key in asked})
            answer, _ = self._run(files, asked, clean_env=clean_env)
            found |= {key.removeprefix(f"{self.root}/"): answer.taken[key] for key in asked if key in answer.taken}
        return found

    def _collect(self, files: Sequence[str], *, clean_env: bool) -> tuple[dict[str, list[Contract]], dict[str, str]]:
        """Import declaring files. Return their contracts, and why some gave none."""
        answer, cause = self._run(files, {}, clean_env=clean_env)

        def relative(path: str) -> str:
            # What is ignored leads back into the working tree.
            return os.path.relpath(path, self.root if Path(path).is_relative_to(self._copy) else self._working_root)

        collected, failures = {}, {}
        for file in files:
            found = answer.files.get(str(self.root / file), cause)
            if isinstance(found, str):
                failures[file] = re.sub(r"^kernelgate\.[\w.]+: ", "", found.replace(f"{self._copy}/", ""))
            else:
                collected[file] = [_renamed(contract, f"{file}::{contract.name}", relative) for contract in found]
        return collected, failures

    def _run(self, files: Sequence[str], refusals: dict[str, Refusals], *, clean_env: bool) -> tuple[Answer, str]:
        """Import files in a pytest of their own, and return its answer and the last line that it printed.

        With `clean_env` it gets only the system's variables, since this job may share a switch with those that ran.
        """
        if not files:
            return Answer({}, {}), ""
        answer = self._copy.with_name("answer.json")
        answer.unlink(missing_ok=True)
        request = Request(
            answer=str(answer),
            working=str(self._top),
            copy=str(self._copy),
            files=list(files),
            built=self._built,
            refusals=refusals,
        )
        variables = revision_environment(self.root)
        if clean_env:
            variables = {name: value for name, value in variables.items() if _SYSTEM_VARIABLE.fullmatch(name)}
        command, text = [sys.executable, "-P", "-m", _CHILD], json.dumps(to_json(request)).encode()
        try:
            done = subprocess.run(
                command, cwd=self.root, env=variables, input=text, capture_output=True, timeout=_COLLECTION_SECONDS
            )
            log = (done.stderr.strip() or done.stdout.strip()).decode(errors="replace")
            cause = log.rpartition("\n")[2].removeprefix("E ").strip()
        except subprocess.TimeoutExpired:
            cause = f"importing it took more than {_COLLECTION_SECONDS} s"
        return from_json(json.loads(answer.read_text()), Answer) if answer.is_file() else Answer({}, {}), cause

    @cached_property
    def _built(self) -> list[str]:
        """Link the files that git ignores into the copy, and list those that a kernel depends on."""
        _link_ignored(self._top, self._copy)
        paths = (
            each.path(name) for each in self._receipts for kernel in each.contracts.values() for name in kernel.files
        )
        return sorted(map(str, ignored(self._top, {Path(path) for path in paths if path})))


def contracts_in(receipt: Receipt, root: Path) -> Iterator[Contract]:
    """Yield a receipt's contracts, with their ids and files relative to `root`."""
    keys = _keys(receipt, root)
    for key, contract in receipt.contracts.items():
        if key in keys:
            yield _renamed(contract, keys[key], lambda name: receipt.relative_name(name, root))


def checks_in(receipts: Sequence[Receipt], root: Path) -> dict[str, list[CheckRow]]:
    """Return each kernel's checks, by FILE::NAME."""
    checks: dict[str, list[CheckRow]] = {}
    for receipt in receipts:
        for key, name in _keys(receipt, root).items():
            checks.setdefault(name, []).extend(receipt.checks_by_kernel.get(key, ()))
    return checks


def _keys(receipt: Receipt, root: Path) -> dict[str, str]:
    """Return FILE::NAME for each kernel's id in a receipt, if its file still declares the same."""
    return receipt.kernel_keys(root, [each for each in receipt.declarations if each.file in receipt.current_files])


def _renamed(contract: Contract, key: str, rename: Callable[[str], str]) -> Contract:
    compiled = [replace(source, file=rename(source.file)) for source in contract.compiled]
    library = rename(contract.library) if contract.library else UNSET
    files, observed = list(map(rename, contract.files)), list(map(rename, contract.observed or ()))
    covers = list(map(rename, contract.covers or ())) or UNSET
    return replace(contract, id=key, files=files, observed=observed, compiled=compiled, library=library, covers=covers)


def _stored_receipts(given: Sequence[Receipt], top: Path, copy: Path) -> Iterator[Receipt]:
    """Yield the copy's intact versions of the given receipts."""
    paths = (Path(os.path.abspath(receipt.name)) for receipt in given)
    return _read_stored([copy / path.relative_to(top) for path in paths if path.is_relative_to(top)], top, copy)


def _read_stored(paths: Iterable[Path], top: Path, copy: Path) -> Iterator[Receipt]:
    """Yield the intact receipts among the copy's files, with the declaring files that they still describe."""
    here = Path.cwd().resolve()
    for path in paths:
        try:
            statement, _ = read_signed(path)
        except UnreadableError:
            continue
        receipt = Receipt(str(path), statement)
        receipt.locate(copy / here.relative_to(top))
        if receipt.root and receipt.gates_run and not any(damage(statement)):
            files = ProjectFiles([receipt])
            for each in receipt.declarations:
                if not any(files.declaration_changes(receipt, each)) and not files.changed_settings(receipt, each):
                    receipt.current_files.add(each.file)
            yield receipt


def _in_receipts(
    receipts: Sequence[Receipt], root: Path, wanted: dict[str, DeclaringFile]
) -> dict[str, list[Contract]]:
    """Return the contracts of each wanted file, if the receipts have those of all its kernels."""
    declared: dict[str, set[str]] = {}
    contracts: dict[str, list[Contract]] = {}
    for receipt in receipts:
        for key in _keys(receipt, root).values():
            declared.setdefault(file_of(key), set()).add(key)
        for contract in contracts_in(receipt, root):
            contracts.setdefault(file_of(contract.id), []).append(contract)
    return {
        file: each
        for file, each in contracts.items()
        if file in wanted and {contract.id for contract in each} == declared[file]
    }


def _link_ignored(top: Path, copy: Path) -> None:
    """Link the working tree's ignored files into the copy, since a declaration may name a built library."""
    listing = run_git(top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory").stdout
    for name in (Path(os.fsdecode(name)) for name in listing.split(b"\0") if name):
        # Python would take the working tree's bytecode for the copy's.
        if "__pycache__" not in name.parts and (copy / name).parent.is_dir() and not os.path.lexists(copy / name):
            (copy / name).symlink_to(top / name)
