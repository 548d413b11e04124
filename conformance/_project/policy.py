"""A project's policy: the table `[tool.kernelgate.policy]`, from the tree, from a revision or from a receipt."""

import contextlib
import datetime
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from kernelgate._catalog import GATES
from kernelgate._project.git import commit_of, git_top, read_at
from kernelgate._project.requirements import Requirement, backend_name, gate_marker, on_named_targets, requirements_in
from kernelgate._project.settings import FILE, InputError, checked_table, find_project, parse_settings, read_input
from kernelgate.receipts._format.digest import Json, sha256_of
from kernelgate.receipts._format.outcomes import INCONCLUSIVE
from kernelgate.receipts._format.predicate import PolicyRecord
from kernelgate.receipts._text import decode_text

VERSION = 1

_KEYS = (
    *("version", "paths", "exclude", "backends", "gates", "chips"),
    *("require", "require_race_check", "external", "signers", "waivers"),
)
_WAIVER_KEYS = ("kernel", "reason", "gate", "backend", "chip", "variant", "outcome", "until")
# Enough of a hash to tell one allowed signer from another, without putting a name in a receipt.
_SIGNER_DIGITS = 12


@dataclass(frozen=True)
class Waiver:
    """Permission for some checks to be unproven or not run.

    A part that is None stands for any. Two waivers are equal when they match the same checks.
    """

    kernel: str
    reason: str = field(compare=False)
    gate: str | None = None
    backend: str | None = None
    chip: str | None = None
    variant: str | None = None
    outcome: str | None = None
    until: datetime.date | None = field(default=None, compare=False)

    def __str__(self) -> str:
        parts = (self.kernel, self.variant, self.gate, self.backend, self.chip, self.outcome)
        return " ".join(part for part in parts if part)


@dataclass(frozen=True)
class Policy:
    """What a project requires of its receipts.

    `name` is its file in messages, and is empty for the policy that `verify` makes up from its options.
    `paths`, `exclude` and `signers` are relative to `root`. `settings` is all of `[tool.kernelgate]`.
    """

    name: str
    root: Path
    settings: Json = field(default_factory=dict)
    #: What every kernel needs: from the keys `gates`, `backends` and `chips`. Only `--no-policy` has none.
    main: Requirement | None = field(default_factory=Requirement)
    #: What `require` adds.
    more: tuple[Requirement, ...] = ()
    #: Whether gate 2 counts as unproven where its check for races is not complete.
    requires_race_check: bool = False
    paths: tuple[str, ...] = (".",)
    exclude: tuple[str, ...] = ()
    external: tuple[str, ...] = ()
    waivers: tuple[Waiver, ...] = ()
    signers: str | None = None
    allowed_signers: str = ""
    signer_digests: tuple[str, ...] = ()

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return (self.main, *self.more) if self.main else self.more

    def covers(self, file: str) -> bool:
        return lies_in(file, self.paths) and not lies_in(file, self.exclude)


def lies_in(file: str, patterns: Iterable[str]) -> bool:
    """Return whether a pattern names this file, or a folder above it."""
    return any(
        each == "." or f"{file}/".startswith(f"{each}/") or fnmatchcase(file, each) or fnmatchcase(file, f"{each}/*")
        for each in patterns
    )


def policy_in_tree(start: Path) -> Policy | None:
    """Read the policy that applies to a folder of the working tree, if there is one."""
    project = find_project(start)
    if "policy" not in project.settings:
        return None
    policy = _parse(project.settings, os.path.relpath(project.name), project.root)
    return _with_signers(policy, _read_if_there)


def policy_at(revision: str, start: Path) -> Policy | None:
    """Read the policy that applies to a folder in a git revision. The working tree's files are not read."""
    start = start.resolve()
    commit, top = commit_of(revision, start), git_top(start) or start
    for folder in (each for each in (start, *start.parents) if each.is_relative_to(top)):
        name = f"{revision}:{(folder / FILE).relative_to(top)}"
        if settings := parse_settings(read_at(commit, folder / FILE, top) or b"", name):
            if "policy" not in settings:
                break
            return _with_signers(_parse(settings, name, folder), lambda path: read_at(commit, path, top))
    return None


def policy_record(policy: Policy | None) -> PolicyRecord | None:
    """Return a policy as a receipt records it, for `diff`. `verify` never takes a policy from a receipt."""
    if policy is None:
        return None
    table = json.loads(json.dumps(policy.settings["policy"], default=str))  # TOML's dates become strings.
    return PolicyRecord(table=table, signers=list(policy.signer_digests))


def policy_of_record(record: PolicyRecord, name: str) -> Policy:
    """Read the policy that the receipt called `name` recorded."""
    return replace(_parse({"policy": record.table}, name, Path()), signer_digests=tuple(record.signers))


def _signers_text(data: bytes | None, name: str) -> str:
    if data is None:
        raise InputError(f"{name}: there is no such allowed-signers file")
    try:
        return "\n".join(decode_text(data).splitlines())
    except UnicodeError:
        raise InputError(f"{name}: it is not text") from None


def read_signers(path: Path) -> str:
    """Return the text of an allowed-signers file, or raise `InputError`."""
    return _signers_text(_read_if_there(path), str(path))


def _read_if_there(path: Path) -> bytes | None:
    return read_input(path) if os.path.exists(path) else None


def _with_signers(policy: Policy, read: Callable[[Path], bytes | None]) -> Policy:
    """Add the text of a policy's allowed-signers file, and a hash of each signer."""
    if policy.signers is None:
        return policy
    text = _signers_text(read(policy.root / policy.signers), f"{policy.name}: {policy.signers}")
    lines = {" ".join(line.split()) for line in text.splitlines() if line.strip() and line.lstrip()[0] != "#"}
    digests = sorted(sha256_of(line.encode(errors="replace"))[:_SIGNER_DIGITS] for line in lines)
    return replace(policy, allowed_signers=text, signer_digests=tuple(digests))


def _parse(settings: Json, name: str, root: Path) -> Policy:
    table, origin = settings["policy"], f"{name}: tool.kernelgate.policy"
    version = table.get("version", VERSION) if isinstance(table, dict) else VERSION
    if type(version) is not int or version != VERSION:
        raise InputError(f"{origin} has version {version!r}, and this release reads {VERSION}")
    checked_table(table, _KEYS, origin)
    for key in ("paths", "backends", "gates"):
        if table.get(key) == []:
            raise InputError(f"{origin}.{key} is empty; name some, or leave it out")
    more = requirements_in(_texts(table, "require", origin), f"{origin}.require")
    main = Requirement(
        gates=tuple(sorted({gate_marker(gate, origin) for gate in _list(table, "gates", origin) or GATES})),
        backends=tuple(backend_name(backend, origin) for backend in _texts(table, "backends", origin)),
        chips=_texts(table, "chips", origin),
    )
    signers = table.get("signers")
    if not isinstance(requires_race_check := table.get("require_race_check", False), bool):
        raise InputError(f"{origin}.require_race_check must be true or false")
    return Policy(
        name=name,
        root=root,
        settings=settings,
        main=on_named_targets(main, more),
        more=tuple(more),
        requires_race_check=requires_race_check,
        paths=tuple(_inner_path(path, f"{origin}.paths") for path in _texts(table, "paths", origin)) or (".",),
        exclude=tuple(_inner_path(path, f"{origin}.exclude") for path in _texts(table, "exclude", origin)),
        external=_texts(table, "external", origin),
        waivers=tuple(
            _waiver(entry, f"{origin}.waivers[{index}]") for index, entry in enumerate(_list(table, "waivers", origin))
        ),
        signers=None if signers is None else _inner_path(signers, f"{origin}.signers"),
    )


def _waiver(table: Any, origin: str) -> Waiver:
    checked_table(table, _WAIVER_KEYS, origin)
    optional_texts = [key for key in ("chip", "variant") if key in table]
    for key in ("kernel", "reason", *optional_texts):
        if not isinstance(table.get(key), str) or not table[key].strip():
            raise InputError(f"{origin} needs a {key}, as text")
    if "outcome" in table and table["outcome"] not in INCONCLUSIVE:
        raise InputError(f'{origin}: outcome is "unproven" or "not run". A failure cannot be waived; see known=')
    return Waiver(
        **{key: table[key] for key in ("kernel", "reason", "chip", "variant", "outcome") if key in table},
        gate=gate_marker(table["gate"], origin) if "gate" in table else None,
        backend=backend_name(table["backend"], origin) if "backend" in table else None,
        until=_date(table["until"], origin) if "until" in table else None,
    )


def _date(value: object, origin: str) -> datetime.date:
    with contextlib.suppress(ValueError):
        if isinstance(value, str | datetime.date):
            return datetime.date.fromisoformat(str(value))
    raise InputError(f"{origin}: until must be a date, such as 2030-01-31, not {value}")


def _list(table: Json, key: str, origin: str) -> list[Any]:
    if not isinstance(members := table.get(key, []), list):
        raise InputError(f"{origin}.{key} must be a list")
    return members


def _texts(table: Json, key: str, origin: str) -> tuple[str, ...]:
    if not all(isinstance(member, str) and member for member in _list(table, key, origin)):
        raise InputError(f"{origin}.{key} must be a list of strings")
    return tuple(table.get(key, ()))


def _inner_path(text: object, origin: str) -> str:
    """Return a path inside the project in its normal form, or raise `InputError`."""
    if not isinstance(text, str) or not text.isprintable() or text.startswith("/") or ".." in text.split("/"):
        raise InputError(f"{origin}: {text!r} is not a relative path inside the project")
    return PurePosixPath(text).as_posix()
