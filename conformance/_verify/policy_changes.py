"""The ways in which a project's policy and settings ask for less than they did."""

import datetime
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from kernelgate._project.git import read_at, top_of
from kernelgate._project.policy import Policy, Waiver, lies_in
from kernelgate._project.requirements import list_gates
from kernelgate._project.settings import FILE, Project, find_project, parse_settings
from kernelgate._verify.declared import source_groups
from kernelgate.receipts._compare.changes import Change, regression
from kernelgate.receipts._format.contracts import Contract
from kernelgate.receipts._text import counted
from kernelgate.runners._registry import BACKENDS

_ANY_BACKEND = "one backend of each kernel"
# The fields of a chip's row that ask more of a kernel when they fall.
_UPPER_LIMITS = (
    *("threads", "threads_by_axis", "groups_by_axis", "shared_bytes", "static_shared_bytes"),
    *("thread_registers", "core_registers", "cluster_groups", "grid_threads", "pipeline_threads"),
    *("large_cluster_groups", "tensor_maps", "fewest_cores"),
)


def relaxations(base: Policy | None, head: Policy | None) -> list[str]:
    """Describe each way in which `head` requires less than `base`. No policy asks what an empty one does."""
    if head is None:
        return ["the policy was removed"] if base else []
    base = base or Policy("", head.root)
    return [
        *_waivers(base, head),
        *_requirements(base, head),
        *_new_targets(base, head),
        *_paths(base, head),
        *_signatures(base, head),
    ]


class NewWaiver(str):
    """The sentence for a new waiver. The report knows it by its type."""


def new_waiver(waiver: Waiver) -> NewWaiver:
    return NewWaiver(f"new waiver for {waiver}: {waiver.reason}")


def _waivers(base: Policy, head: Policy) -> Iterator[str]:
    for waiver in head.waivers:
        ends = [old.until or datetime.date.max for old in base.waivers if old == waiver]
        if not ends:
            yield new_waiver(waiver)
        elif (waiver.until or datetime.date.max) > max(ends):
            how_long = f"until {waiver.until}" if waiver.until else "for ever"
            yield f"the waiver for {waiver} now lasts {how_long}"


def _requirements(base: Policy, head: Policy) -> Iterator[str]:
    kept = _gates_by_target(head)
    for target, gates in _gates_by_target(base).items():
        still = kept.get(target, set())
        if target == _ANY_BACKEND:
            still = still | _main_gates(head)
        if dropped := gates - still:
            yield f"the policy no longer requires {list_gates(dropped)} on {target}"
    if base.requires_race_check and not head.requires_race_check:
        yield "the policy no longer requires a complete check for races"


def _new_targets(base: Policy, head: Policy) -> Iterator[str]:
    """Find what naming a new target relaxes. A kernel for no named target needs every gate required anywhere."""
    before, after = _gates_by_target(base), _gates_by_target(head)
    named = {_backend_of(target) for target in before}
    required_in_both = set().union(*before.values()) & set().union(*after.values())
    for target, gates in after.items():
        if target != _ANY_BACKEND and (backend := _backend_of(target)) not in named:
            still = gates | after.get(backend, set()) | after.get(_ANY_BACKEND, set()) | _main_gates(head)
            if dropped := required_in_both - still:
                yield f"a kernel that is declared for {target} alone no longer needs {list_gates(dropped)}"


def unrun_sources(base: Policy, head: Policy, contracts: Iterable[Contract]) -> list[str]:
    """Describe each backend on which a kernel's source needed a run, and needs none now that others are named."""
    before, after = (
        {_backend_of(each) for each in policy.main.targets} if policy.main else set() for policy in (base, head)
    )
    lost = {
        " or ".join(group)
        for contract in contracts
        if before.isdisjoint(contract.options) and not after.isdisjoint(contract.options)
        for group in source_groups(contract)
        if after.isdisjoint(group)
    }
    return [f"the sources for {backends} no longer need a run" for backends in sorted(lost)]


def _main_gates(policy: Policy) -> set[str]:
    return set(policy.main.gates if policy.main else ())


def _backend_of(target: str) -> str:
    """Return a target's backend. A project's own chip stands for itself, since no receipt records its backend."""
    if target in (*BACKENDS, _ANY_BACKEND):
        return target
    from kernelgate.runners._chips import table

    return chip.backend if (chip := table.built_in().get(target.lower())) else target


def _gates_by_target(policy: Policy) -> dict[str, set[str]]:
    gates: dict[str, set[str]] = {}
    for requirement in policy.requirements:
        for target in (*requirement.backends, *requirement.chips) or (_ANY_BACKEND,):
            gates.setdefault(target, set()).update(requirement.gates)
    return gates


def _paths(base: Policy, head: Policy) -> Iterator[str]:
    for path in base.paths:
        if not lies_in(path, head.paths):
            yield f"the policy no longer covers {'the whole project' if path == '.' else path}"
    yield from (f"the policy now excludes {path}" for path in head.exclude if not lies_in(path, base.exclude))
    for pattern in head.external:
        if pattern not in base.external:
            yield f"the policy now lets kernels depend on {pattern}, outside the project"


def _signatures(base: Policy, head: Policy) -> Iterator[str]:
    if base.signers and not head.signers:
        yield "the policy no longer asks for signatures"
    elif base.signers and (new := set(head.signer_digests) - set(base.signer_digests)):
        yield f"{head.signers} has {counted(len(new), 'new or changed signer')}"


def relaxed_settings(policy: Policy, commit: str) -> Iterator[Change]:
    """Yield what the project's own settings no longer ask of gate 5."""
    from kernelgate._project.chips import known_chips, served_chips

    after = find_project(policy.root)
    data = read_at(commit, after.root / FILE, top_of(policy.root)) or b""
    before = Project(after.root, f"{commit[:12]}:{FILE}", parse_settings(data, f"{commit[:12]}:{FILE}"))
    if before.settings.get("unlaunched") == "error" != after.settings.get("unlaunched"):
        yield regression("unlaunched kernels no longer fail").of(FILE)
    if before.settings.get("chip") == after.settings.get("chip"):
        return
    rows = known_chips(after)
    for chip in served_chips(before):
        was, now = asdict(chip), asdict(rows.get(chip.name, chip))
        changed = [key for key in was if was[key] != now.get(key)]
        looser = [key for key in changed if not (key in _UPPER_LIMITS and _is_as_tight(was[key], now.get(key)))]
        if looser:
            steps = ", ".join(f"{key} {was[key]} -> {now.get(key)}" for key in looser)
            yield regression("chip's limits changed", f"{chip.name}: {steps}").of(FILE)


def _is_as_tight(was: object, now: object) -> bool:
    if isinstance(was, tuple) and isinstance(now, tuple) and len(was) == len(now):
        return all(map(_is_as_tight, was, now))
    return now <= was if isinstance(was, int) and isinstance(now, int) else now == was
