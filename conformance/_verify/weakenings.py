"""The ways in which a change promises less than its base revision did. Each blocks until a maintainer accepts it.

- Less is checked. A kernel, shape, backend, chip, variant or control is gone, or `takes`, `inplace`, `batch_invariant`
  or `replaces` is. `dims` is coarser, a `domain` is new or narrower, or `overwritten` is new. A launcher refuses a
  shape that it took before.
- More is allowed. There is a new `known=`, even on a new kernel, a new rounding point, or a fast-math or finite-math
  flag. `accum` is narrower, or an option is looser. The op, formula, block format, a parameter or a type differs.
- Code goes untested. A source is still in the tree, but no kernel runs it any more, or it has left `covers=`.
- The project is looser. The policy asks for less, as with a new or longer waiver or a new signer. A target chip has
  higher limits, or `unlaunched` no longer fails.

A stronger contract never blocks. Nor does moving or renaming a kernel, a file, an op, a variant or a control, with
`paths`, `exclude` and waivers updated to match. A moved kernel must be in a receipt, unless no run collects its file
and that file's text is the same. Other changes to `options=`, such as a new `-D`, are listed under `to review`.

Contracts are compared with the merge base, so a branch that is behind has lost nothing. If the revision has no policy,
the empty one applies, with `--require`.

`--accept=NAME` accepts one weakening, and nothing in the change's own tree can. The name depends on every detail, so it
accepts no other. Once every relaxation of the policy is accepted, the change's own policy applies, with its waivers.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from kernelgate._project.git import belongs, changed_since, ignored, top_of
from kernelgate._project.policy import Policy
from kernelgate._project.waivers import Gap, Waivers
from kernelgate._provenance.changes import ChangedFiles, Changes
from kernelgate._verify.base_contracts import BaseContracts, BaseRevision, base_revision, checks_in, contracts_in
from kernelgate._verify.discovery import declaring_files
from kernelgate._verify.moved_policy import MovedPolicy
from kernelgate._verify.policy_changes import relaxed_settings
from kernelgate._verify.receipt import Receipt, file_of, kernel_name
from kernelgate._verify.refusals import Launcher, new_refusals, reads_settings, refusal_code
from kernelgate.receipts._compare.changes import Change, Level, from_to, note, regression
from kernelgate.receipts._compare.contracts import contract_changes, new_contract
from kernelgate.receipts._compare.moves import following, moves, sources_of
from kernelgate.receipts._format.contracts import Contract

_WHY_LESS = "look for a variable or an option of the run, or a test of the machine"


def weakened_contracts(revision: str, moved_policy: MovedPolicy, receipts: Sequence[Receipt]) -> list[Change]:
    """Compare the contracts in fresh receipts with those that the change started from.

    All are compared, since a variable or an option of the run can weaken one that the change does not touch.
    """
    policy = moved_policy.policy
    top = top_of(policy.root)
    commit, names = changed_since(revision, policy.root)
    head = _Head(policy, receipts, commit, [top / name for name in names])

    def is_covered(file: str) -> bool:
        return not file.startswith(("/", "../")) and (policy.covers(file) or moved_policy.original.covers(file))

    with base_revision(commit, policy.root, receipts) as copy:
        uncollected = _uncollected(copy, head)
        base = copy.contracts([file for file in copy.declaring if is_covered(file) and file not in uncollected])
        base.contracts += [each for each in copy.calls() if is_covered(file_of(each.id))]
        old = _by_id([*base.contracts, *copy.as_declared_here(_differing_by_machine(base, head))])
        clean = old | _by_id(base.in_clean_env)
        staying = [each[0] for key, each in clean.items() if key in head.by_id or key not in head.declared]
        moved = moves(staying, [each[0] for each in head.by_id.values()])
        found = [
            *_unknown(base, head),
            *_kernels(old, head, moved),
            *_kernels(_by_id(base.in_clean_env), head, moved),
            *_new_kernels(base, head, {*clean, *moved.values()}),
            *new_refusals(list(_launchers(clean, base, head, moved)), copy, partial(head.may_refuse_more, copy)),
            *relaxed_settings(policy, commit),
        ]
        former_ids = {key: key if key in clean or file_of(key) in base.unknown else None for key in head.declared}
        former_ids |= {new: old for old, new in moved.items()}
        for was, now in uncollected.items():
            former_ids |= {f"{now}::{name}": f"{was}::{name}" for name in copy.declaring[was].names or [""]}
    found += [regression("policy relaxed", sentence) for sentence in moved_policy.new_waivers(former_ids)]
    return list(dict.fromkeys(found))


def _differing_by_machine(base: BaseContracts, head: "_Head") -> set[str]:
    """Return the unchanged files that declare by machine: one run keeps the base's contract, and another does not."""
    files = set()
    for key, befores in _by_id(base.contracts).items():
        if key in base.checks and file_of(key) in head.untouched:
            keeps = {any(not _regressions(each, after) for each in befores) for after in head.by_id.get(key, ())}
            files |= {file_of(key)} if keeps == {True, False} else set()
    return files


def _uncollected(base: BaseRevision, head: "_Head") -> dict[str, str]:
    """Return the present name of each of the base's declaring files that has the same text, and that no run collected.

    Such a file is waived, or else coverage fails for it.
    """
    rest = sorted(file for file in declaring_files(head.root).keys() - head.files if head.policy.covers(file))
    found = {
        file: file for file in rest if file in base.declaring and _text(base.root / file) == _text(head.root / file)
    }
    arrivals = {_text(head.root / file): file for file in rest if file not in base.declaring}
    for file in base.declaring:
        if not (head.root / file).exists() and (now := arrivals.pop(_text(base.root / file), None)):
            found[file] = now
    return found


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


class _Head:
    """What the receipts say of the working tree. Files are relative to the policy's folder."""

    def __init__(self, policy: Policy, given: Sequence[Receipt], commit: str, changed: Sequence[Path]) -> None:
        receipts = [each for each in given if each.root and each.gates_run and each.is_authentic]
        self.policy, self.root = policy, policy.root
        self._changed = changed
        self.contracts = [
            contract
            for receipt in receipts
            for contract in contracts_in(receipt, policy.root)
            if policy.covers(file_of(contract.id))
        ]
        self.by_id = _by_id(self.contracts)
        self.checks = checks_in(receipts, policy.root)
        self._declarations = [
            (receipt, declaration, Path(path))
            for receipt in receipts
            for declaration in receipt.declarations
            if declaration.file in receipt.current_files and (path := receipt.path(declaration.file))
        ]
        self.files = {self._name(path) for _, _, path in self._declarations}
        #: Every kernel that a run collected, selected or not.
        self.declared = {
            f"{self._name(path)}::{kernel.name}"
            for _, each, path in self._declarations
            for kernel in each.kernels
            if policy.covers(self._name(path))
        }
        self.untouched = self._untouched(commit, changed)

    def _untouched(self, commit: str, changed: Sequence[Path]) -> set[str]:
        """Return the declaring files for which nothing that they use has changed since the commit."""
        files = ChangedFiles(commit, list(map(bytes, changed)))
        roots = {receipt.root for receipt, _, _ in self._declarations if receipt.root}
        changes = {root: Changes(root, files, None) for root in roots}
        # A listing is recorded by the suffixes in use, and the last file of another suffix may be gone.
        has_deletions = not all(path.exists() for path in changed)
        touched = {
            path
            for receipt, each, path in self._declarations
            if receipt.root is None or changes[receipt.root].affect_declaration(each) or (has_deletions and each.listed)
        }
        return {self._name(path) for _, _, path in self._declarations if path not in touched}

    def code_of(self, file: str) -> set[Path]:
        """Return the Python files that a declaring file runs."""
        own = [(receipt, each) for receipt, each, path in self._declarations if self._name(path) == file]
        paths = (receipt.path(name) for receipt, each in own for name in each.files if name.endswith(".py"))
        return {Path(path) for path in paths if path}

    def may_refuse_more(self, base: BaseRevision, contract: Contract) -> bool:
        """Tell whether the code that decides a kernel's refusals is new, be it Python or native, or reads a setting."""
        file = file_of(contract.id)
        code = self.code_of(file)
        others = {kernel_name(key) for key in self.declared if file_of(key) == file and key != contract.id}
        # What has moved is among the changed files.
        former = {*code, *(path for path in self._changed if path.suffix == ".py")}
        now = refusal_code(map(_text, code), others)
        then = refusal_code((_text(base.root / os.path.relpath(path, self.root)) for path in former), others)
        asks_native_code = bool(contract.framework) or any(re.search(r"\blib\b", each) for each in now)
        if reads_settings(now) or (asks_native_code and self._has_new_native_code(contract)):
            return True
        return file not in self.untouched and not (now and now <= then)

    def _has_new_native_code(self, contract: Contract) -> bool:
        changed = {self._name(path) for path in self._changed if path.suffix != ".py"}
        # With no `covers=`, nothing says which files a library is built from.
        return bool(changed) if contract.library and not contract.covers else not changed.isdisjoint(contract.files)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)


def _unknown(base: BaseContracts, head: _Head) -> Iterator[Change]:
    """Yield what cannot be compared. That blocks, unless its files are unchanged and read no variable or option."""
    for subject, cause in base.unknown.items():
        file, text = subject.partition("::")[0], f"the base's contract cannot be read: {cause}"
        if file in head.untouched and not reads_settings(map(_text, head.code_of(file))):
            yield note("unchanged, and not compared", text).of(subject)
        else:
            remedy = "install what it imports" if re.search("import|module", cause, re.I) else "provide what it needs"
            yield regression("not compared", f"{text}; {remedy} in this job, or commit a receipt of it").of(subject)


def _kernels(old: Mapping[str, list[Contract]], head: _Head, moved: Mapping[str, str]) -> Iterator[Change]:
    waivers = Waivers(head.policy.waivers, ())
    for key, befores in old.items():
        is_untouched = file_of(key) in head.untouched
        if afters := head.by_id.get(moved.get(key, key)):
            for after in afters:
                differences = [_regressions(following(before, moved), after) for before in befores]
                changes = min(differences, key=len)
                if changes and is_untouched:
                    yield note("declares less, though unchanged", _WHY_LESS).of(file_of(key))
                changes += _other_options(befores, after)
                changes += _unpinned_covers(befores[0], after, head)
                yield from (change.of(after.id) for change in changes)
            yield from (change.of(afters[0].id) for change in _ungated_sources(befores[0], afters[0], head))
        elif key in head.declared:
            if not is_untouched:
                yield regression("not compared", "its file changed, and no receipt has a run of it").of(key)
        elif not (is_untouched and waivers.matching(Gap(key))):
            yield regression("dropped kernel", "it is no longer declared, or no receipt has it").of(key)


def _new_kernels(base: BaseContracts, head: _Head, old_ids: set[str]) -> Iterator[Change]:
    for key, contracts in head.by_id.items():
        if key not in old_ids and base.unknown.keys().isdisjoint((key, file_of(key))):
            changes = (change for contract in contracts for change in new_contract(contract))
            yield from (change.of(key) for change in changes if change.level == Level.REGRESSION)


def _launchers(
    old: Mapping[str, list[Contract]], base: BaseContracts, head: _Head, moved: Mapping[str, str]
) -> Iterator[Launcher]:
    for key, befores in old.items():
        if afters := head.by_id.get(moved.get(key, key)):
            yield Launcher(befores[0], afters[0], base.checks.get(key, []), head.checks.get(afters[0].id, []))


def _other_options(befores: Sequence[Contract], after: Contract) -> Iterator[Change]:
    """Yield a note on changed compiler options, since with another `-D` other code is checked."""

    def flags(options: list[str]) -> list[str]:
        # A receipt shortens paths.
        return [each for each in options if "/" not in each and not each.startswith("-I") and each != "."]

    for backend, options in after.options.items():
        old = [flags(before.options[backend]) for before in befores if backend in before.options]
        if old and flags(options) not in old:
            yield note("options changed", f"{backend}: {from_to(' '.join(old[0]), ' '.join(flags(options)))}")


def _unpinned_covers(before: Contract, after: Contract, head: _Head) -> Iterator[Change]:
    """Yield the files that have left `covers=` and are still in the tree, so that editing one makes nothing stale."""
    # `contract_changes` reports a library that has none left.
    if after.covers or not after.library:
        lost = [name for name in before.covers or () if name not in after.files and _is_in_git(head.root, name)]
        # What a framework's kernel is seen to load is pinned without them.
        if lost and (after.library or not after.framework):
            yield regression("dropped covers", ", ".join(lost))


def _regressions(before: Contract, after: Contract) -> list[Change]:
    # Only a run knows all of a kernel's files. `_ungated_sources` looks at those that matter.
    changes = contract_changes(replace(before, files=[]), after)
    return [change for change in changes if change.level == Level.REGRESSION]


def _ungated_sources(before: Contract, after: Contract, head: _Head) -> Iterator[Change]:
    """Yield each of a kernel's former sources that is still in the tree, and that no kernel runs any more."""
    for name in sorted(sources_of(before) - sources_of(after)):
        if not any(_runs(contract, name) for contract in head.contracts) and _is_in_git(head.root, name):
            yield regression("dropped source", f"{name} is still here, and no kernel runs it")


def _runs(contract: Contract, name: str) -> bool:
    # It may be a header of another source now.
    return name in sources_of(contract) or (bool(contract.compiled) and name in contract.files)


def _is_in_git(root: Path, name: str) -> bool:
    path = Path(os.path.normpath(root / name))
    return path.is_file() and belongs(path, top_of(root)) and not ignored(root, [path])


def _by_id(contracts: Iterable[Contract]) -> dict[str, list[Contract]]:
    found: dict[str, list[Contract]] = {}
    for contract in contracts:
        found.setdefault(contract.id, []).append(contract)
    return found
