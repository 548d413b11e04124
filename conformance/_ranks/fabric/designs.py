"""Check a user's functions against the M (maps), L (layout) and P (pairing) invariants."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kernelgate._ranks.fabric.handshake import handshake_test
from kernelgate._ranks.fabric.maps import peer_map_test, slot_map_test
from kernelgate._ranks.fabric.plans import pairing_test
from kernelgate._ranks.fabric.regions import layout_test
from kernelgate._ranks.fabric.search import WORLDS, Design, Function, InvariantTest, search
from kernelgate._ranks.results import Check, Control, RankFinding, controls_line, run_controls, why_void
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._text import counted

INVARIANTS = {
    "M1": "a rank's peers are all other ranks, each once",
    "M2": "the peer at the index where a sender lands is that sender",
    "M3": "senders land at different indices",
    "M4": "at each step, all senders address different receivers",
    "L1": "all ranks have one layout, or all refuse",
    "L2": "parts, slots and flags are disjoint and inside the region",
    "L3": "no gap is unexplained, and two ranks have the original offsets",
    "L4": "all ranks use the smallest cap on offer",
    "P1": "both ends of a pair share a /24",
    "P2": "no port appears twice among one peer's pairs",
    "P3": "both ends make the same pairs",
    "P4": "every peer has a pair",
    "P5": "every peer has as many pairs",
    "P6": "every port serves a peer",
    "P7": "records that disagree are refused",
    "P8": "all records are validated before any queue pair is connected",
    "P9": "subnet matches come before any fallback, in any order of peers",
}
_TESTS: dict[str, Callable[[Design], InvariantTest]] = {
    "peer_map": peer_map_test,
    "slot_map": slot_map_test,
    "layout": layout_test,
    "pairing": pairing_test,
    "handshake": handshake_test,
}
_EXAMPLES, _CONTROL_EXAMPLES = 300, 5


def check(
    *,
    peer_map: Function | None = None,
    slot_map: Function | None = None,
    layout: Function | None = None,
    pairing: Function | None = None,
    handshake: Function | None = None,
    worlds: Sequence[int] = WORLDS,
    staggered: bool = False,
    waive: Mapping[str, str] | None = None,
) -> None:
    """Raise AssertionError, with a small counterexample for each invariant that the given functions break.

    `staggered` asks for M4. `waive` maps invariants that a design does not promise to the reason.

    - `peer_map(rank, p, world)` returns the p-th of a rank's world - 1 peers.
    - `slot_map(receiver, sender, world)` returns the index at which the sender's shard lands.
    - `layout(rank, caps)` returns a `Region`, given the largest shard that each rank offers, in bytes. A slot is `cap`
      rounded up to 4,096 bytes, and a flag takes 128. There are two slots for each peer or for each rank, and one or
      two flags for each slot.
    - `pairing(rank, table)` returns {peer: [(our port, its port), ...]}, given each rank's one or two IPv4 addresses.
    - `handshake(rank, records, connect)` validates every rank's record, and then calls `connect(peer)` for each peer. A
      record has `magic`, `rank`, `world`, `slot_bytes`, `region_bytes`, `address`, `ports` and `queue_pairs`, in which
      `queue_pairs[peer]` has a number for each port. The magic is arbitrary, so compare it with your own record's.

    `layout`, `pairing` and `handshake` refuse by raising `kg.Refused`. Any other exception is a failure, and so is
    refusing a sound case. There is no time limit. The invariants are these:

    INVARIANTS

    For L3, alignment to a power of two up to 4,096 explains a gap, and the original offsets are those of
    `examples/fabric/gather.py`. Waive M2 for a table that is indexed by the sender's rank, and P1 for a design with any
    fallback. `worlds` lists the numbers of ranks that the design serves.

    Maps are tried on every input. The other functions get the cases that are known to go wrong, then 300 from
    Hypothesis, which shrinks what fails. Each invariant that is checked brings a control: a design with that fault,
    such as a gap before the flags, pairing by index, or an early peer's fallback that takes a later peer's port. If
    one is missed, the run fails.
    """
    __tracebackhide__ = True
    design = Design(peer_map, slot_map, layout, pairing, handshake, worlds, staggered, waive or {})
    checks, controls = judge(design)
    if why_failed(checks, controls):
        raise AssertionError("\n".join(report(design, checks, controls)))


_LISTED = "\n".join(f"- {name}: {meaning}." for name, meaning in INVARIANTS.items())
check.__doc__ = inspect.cleandoc(check.__doc__ or "").replace("INVARIANTS", _LISTED)


def judge(design: Design) -> tuple[list[Check], list[Control]]:
    """Return a check for each invariant of a design, and their controls. Raises ValueError for a malformed design."""
    checks = _checks(_validated(design), list(INVARIANTS), _EXAMPLES)
    checked = [each.gate for each in checks if each.outcome != Outcome.NOT_APPLICABLE]
    return checks, [control for invariant in checked for control in _controls_of(invariant)]


def why_failed(checks: Sequence[Check], controls: Sequence[Control]) -> str | None:
    """Return why the run fails, or None if it passes."""
    if broken := [each.gate for each in checks if each.findings]:
        return why_void(controls) or f"{', '.join(broken)} {'does' if len(broken) == 1 else 'do'} not hold"
    if not any(each.outcome == Outcome.PASS for each in checks):
        return "nothing was checked"
    return why_void(controls)


def report(design: Design, checks: Sequence[Check], controls: Sequence[Control]) -> Iterator[str]:
    """Yield a line for each invariant, its counterexample if it has one, and the verdict."""
    first_shown_for: dict[RankFinding, str] = {}
    for each in checks:
        yield f"{each.gate} {each.outcome}: {each.detail}"
        for found in each.findings:
            first = first_shown_for.setdefault(found, each.gate)
            yield f"  {found.summary}" if first == each.gate else f"  as for {first}"
    if absent := [name for name in _TESTS if not getattr(design, name)]:
        yield f"not given: {', '.join(absent)}"
    yield controls_line(controls)
    if failure := why_failed(checks, controls):
        yield f"FAIL: {failure}"
    else:
        passed = sum(each.outcome == Outcome.PASS for each in checks)
        yield f"PASS: no case breaks the {counted(passed, 'invariant')} checked"


def _validated(design: Design) -> Design:
    given = {name: function for name in _TESTS if (function := getattr(design, name)) is not None}
    if not given:
        raise ValueError(f"there is nothing to check; give any of {', '.join(_TESTS)}")
    for name, function in given.items():
        if not callable(function):
            raise ValueError(f"{name} must be a function, not a {type(function).__name__}")
    if design.staggered and "peer_map" not in given:
        raise ValueError("staggered asks for M4, which needs a peer_map")
    worlds = list(design.worlds) if isinstance(design.worlds, list | tuple | range | set) else []
    if not worlds or not all(isinstance(world, int) and world in WORLDS for world in worlds):
        raise ValueError(f"worlds must list numbers from {WORLDS[0]} to {WORLDS[-1]}, not {design.worlds!r}")
    if not isinstance(design.waive, Mapping) or not all(isinstance(why, str) and why for why in design.waive.values()):
        raise ValueError("waive must map each invariant to a reason, as in {'M2': 'slots are indexed by rank'}")
    if unknown := [name for name in design.waive if name not in INVARIANTS]:
        raise ValueError(f"waive names {unknown[0]!r}; the invariants are {', '.join(INVARIANTS)}")
    return dataclasses.replace(design, worlds=sorted(set(worlds)))


def _why_not_applicable(design: Design, invariant: str) -> str | None:
    if invariant in design.waive:
        return f"waived: {design.waive[invariant]}"
    if invariant == "M4" and not design.staggered:
        return "asked only of a staggered peer map"
    return "it needs a peer map too" if invariant == "M2" and not design.peer_map else None


def _checks(design: Design, invariants: Sequence[str], examples: int) -> list[Check]:
    """Return a check for each of `invariants` that is about a function which the design has."""
    checks = {}
    for function, make_test in _TESTS.items():
        if not getattr(design, function):
            continue
        test = make_test(design)
        skipped = {name: _why_not_applicable(design, name) for name in test.invariants if name in invariants}
        found, tried = search(test, [name for name, why in skipped.items() if not why], examples)
        for name, why in skipped.items():
            if why:
                checks[name] = Check(name, why, unless_failed=Outcome.NOT_APPLICABLE)
            else:
                findings = [found[name]] if name in found else []
                checks[name] = Check(name, INVARIANTS[name], findings, {"cases": tried})
    return [checks[name] for name in invariants if name in checks]


@functools.cache
def _controls_of(invariant: str) -> list[Control]:
    def findings(invariant: str, arguments: dict[str, Any]) -> list[RankFinding]:
        return _checks(Design(**arguments), [invariant], _CONTROL_EXAMPLES)[0].findings

    return run_controls("fabric_designs", [invariant], findings)
