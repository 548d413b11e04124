"""Make a gate's calls on the ranks of a collective, and gather the findings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from kernelgate._collectives.judge import Judge
from kernelgate._collectives.messages import Call, Reply
from kernelgate._collectives.payloads import Payload, Payloads
from kernelgate._collectives.rank_group import RankGroup, ranks_by_state
from kernelgate._declare.collective import Collective
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import Dependencies
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.references._formats import Array
from kernelgate.runners._memory.guarded import NAN, Poison

# How many elements of all ranks' operands are in memory at once. The ranks wait only between two batches.
_BATCH_ELEMENTS = 1 << 25
_MOST_PAUSES = 100


@dataclass(frozen=True)
class GroupCall:
    """One call on all ranks."""

    payload: Payload
    #: For an exchange, which of the world's pairings it uses.
    pairing: int = 0
    poison: Poison = NAN
    slow_rank: int | None = None
    #: Whether that rank pauses only once, at its start, which costs little time.
    is_only_late: bool = False


@dataclass
class CollectiveContext:
    """The state of one check: its ranks, its inputs, and what it has found so far."""

    declared: Collective
    group: RankGroup
    #: Where the ranks are, as in "on one host".
    placement: str
    payloads: Payloads
    timeout: float
    #: Starts new ranks, tells the given one to refuse, and returns them with their replies to the set-up.
    restart_with_refusal: Callable[[int], tuple[RankGroup, list[Reply]]]
    known_reasons: frozenset[str]
    #: What the ranks must state. After a refusal, they need only agree.
    transport: str | None
    is_deep: bool
    findings: dict[str, Finding] = field(default_factory=dict)
    sizes: set[int] = field(default_factory=set)
    refused: set[int] = field(default_factory=set)
    #: The transports that the ranks have stated.
    stated: set[str] = field(default_factory=set)
    calls: int = 0
    #: Rank 0's latest reply, which has the environment for the receipt.
    latest: Reply = field(default_factory=Reply)
    #: What each rank has depended on.
    dependencies: dict[int, Dependencies] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        """Whether there is a finding that is not known, so that further calls cannot change the outcome."""
        return not self.known_reasons.issuperset(self.findings)

    def add(self, finding: Finding) -> None:
        """Record a finding, unless there is one with its reason already."""
        self.findings.setdefault(finding.reason, finding)

    def check(self, payloads: Iterable[Payload], judge: Judge) -> None:
        """Make a call with each payload, back to back, and judge the outputs."""
        calls = (GroupCall(payload, pairing=index) for index, payload in enumerate(payloads))
        for call, replies in self.run(calls):
            peers = pairing(self.group.world, call.pairing)
            for finding in judge.findings(call.payload, peers, outputs_of(replies), replies[0].poison_word):
                finding.lines[0] = f"at n={call.payload.n}, {finding.lines[0]}"
                finding.lines.insert(1, f"in that call x holds {call.payload.label}")
                self.add(finding)

    def run(self, calls: Iterable[GroupCall]) -> Iterator[tuple[GroupCall, list[Reply]]]:
        """Make the calls, and yield each that was not refused, with the ranks' replies.

        It stops once the check is `finished`. Raises `RankGroupError` if a rank fails or hangs.
        """
        for batch in self._batches(calls):
            if self.finished:
                return
            steps = [self._describe(self.calls + number, call) for number, call in enumerate(batch, 1)]
            by_rank = [[self._part_of(call, rank) for call in batch] for rank in range(self.group.world)]
            replied = self.group.run(by_rank, steps, self.timeout)
            self.calls += len(batch)
            self.latest = replied[-1][0]
            for rank, reply in enumerate(replied[-1]):
                self.dependencies.setdefault(rank, Dependencies()).add(reply.dependencies or Dependencies())
            for call, step, replies in zip(batch, steps, replied, strict=True):
                if not self.finished and self._accept(call.payload.n, replies, step):
                    yield call, replies

    def agrees(self, replies: Sequence[Reply], step: str) -> bool:
        """Return whether all ranks refused, or all went on over one transport. If not, add a finding."""
        decisions = [_decision(reply) for reply in replies]
        if len(set(decisions)) > 1:
            self.add(
                Finding("split-decision", f"the ranks decide differently, {step}", lines=ranks_by_state(decisions))
            )
        return len(set(decisions)) == 1

    def report(self, *parts: str) -> GateResult:
        """Return the gate's result, with `parts` added to its detail."""
        counts = f"{self.group.world} ranks {self.placement}; {len(self.sizes)} sizes, {self.calls} calls"
        over = f"over {' and '.join(sorted(self.stated))}" if self.stated else ""
        refused = f"{len(self.refused)} edge sizes refused" if self.refused else ""
        metrics = {"shapes": len(self.sizes), "launches": self.calls}
        detail = "; ".join(filter(None, (counts, over, *parts, refused)))
        return GateResult(Outcome.PASS, detail, list(self.findings.values()), figures=metrics)

    def _accept(self, n: int, replies: Sequence[Reply], step: str) -> bool:
        """Record a call's size and transport, and return whether it has outputs to judge."""
        if not self.agrees(replies, step):
            return False
        first = replies[0]
        if first.refusal is not None:
            if {"n": n} in self.declared.served or n == 0:
                self.add(Finding("refused", "the launcher refuses a served size", lines=[step], log=first.refusal))
            self.refused.add(n)
            return False
        if self.transport is not None and first.transports != (self.transport,):
            if first.transports:
                stated, lines = " and ".join(first.transports), [step]
            else:
                stated, lines = "no transport", [step, f'call uses("{self.transport}") where it takes that path']
            self.add(Finding("fallback", f"the ranks state {stated}, and {self.transport} is declared", lines=lines))
        self.sizes.add(n)
        self.stated.update(first.transports)
        return True

    def _describe(self, number: int, call: GroupCall) -> str:
        slow = f", with rank {call.slow_rank} slowed" if call.slow_rank is not None else ""
        return f"in call {number} (n={call.payload.n}, {call.payload.label}{slow})"

    def _part_of(self, call: GroupCall, rank: int) -> Call:
        peer = pairing(self.group.world, call.pairing)[rank]
        pauses = 0
        if call.slow_rank == rank:
            pauses = 1 if call.is_only_late else _MOST_PAUSES
        return Call(call.payload.n, call.payload.bits[rank], peer, call.poison, pauses)

    def _batches(self, calls: Iterable[GroupCall]) -> Iterator[list[GroupCall]]:
        batch: list[GroupCall] = []
        elements, world = 0, self.group.world
        for call in calls:
            batch.append(call)
            elements += world * self.declared.op.elements({"n": call.payload.n, "world": world})
            # A batch has at least two calls, so that even the largest run back to back.
            if elements > _BATCH_ELEMENTS and len(batch) > 1:
                yield batch
                batch, elements = [], 0
        if batch:
            yield batch


def outputs_of(replies: Sequence[Reply]) -> list[Array]:
    return [np.asarray(reply.output) for reply in replies]


def pairing(world: int, index: int) -> list[int]:
    """Return each rank's peer in one round of a round robin. In an odd world, one rank is its own peer."""
    odd = world if world % 2 else world - 1
    peers = [(index - rank) % odd for rank in range(odd)]
    # In an even world, the last rank takes the one that would be alone.
    if odd < world:
        alone = next(rank for rank, peer in enumerate(peers) if rank == peer)
        peers[alone] = odd
        peers.append(alone)
    return peers


def _decision(reply: Reply) -> str:
    if reply.refusal is not None:
        return "refused"
    return f"went on over {' and '.join(reply.transports)}" if reply.transports else "went on"
