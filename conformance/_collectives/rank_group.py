"""Send calls to all the ranks of a world, gather their replies, and explain a crash or a hang."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernelgate._collectives.messages import Call, RankLink, Reply
from kernelgate._collectives.stacks import where_waiting
from kernelgate._judge.check import Finding
from kernelgate.receipts._text import name_ranks

_IDLE_SECONDS = 0.001
# Once one rank has failed, its peers soon fail for want of it. This is time for the cause to show among them.
_GRACE_SECONDS = 0.5
# gloo and NCCL have no exception type for it. These words decide only which rank is blamed, and never the verdict.
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


class RankGroupError(Exception):
    """The ranks are out of step, and have been ended."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class _Fault(NamedTuple):
    """A failure that a rank reported. The least one is the likeliest cause of the others."""

    lost_its_peer: bool
    step: int
    rank: int
    reason: str
    message: str


class RankGroup:
    """The running ranks of one world. `beat` is called while it waits, to show that the worker is alive."""

    def __init__(self, links: Sequence[RankLink], beat: Callable[[], None]) -> None:
        self._links = list(links)
        self._beat = beat
        self.world = len(links)

    def run(self, calls: Sequence[list[Call]], steps: Sequence[str], timeout: float) -> list[list[Reply]]:
        """Send each rank its list of calls, which it makes without waiting for us, and gather the replies."""
        for link, own in zip(self._links, calls, strict=True):
            link.send(own)
        return self.gather(steps, timeout)

    def gather(self, steps: Sequence[str], timeout: float) -> list[list[Reply]]:
        """Return the replies, by step and then by rank. Each step is described in words such as "in set-up".

        If a rank fails, or none replies for `timeout` seconds, end the ranks and raise `RankGroupError`.
        """
        replies: list[list[Reply]] = [[] for _ in self._links]
        ended: set[int] = set()
        limit, is_failing = time.monotonic() + timeout, False
        while waiting := [rank for rank, own in enumerate(replies) if len(own) < len(steps) and rank not in ended]:
            heard = [rank for rank in waiting if self._listen(rank, replies[rank], ended)]
            if heard and not is_failing:
                is_failing = any(rank in ended or replies[rank][-1].fault for rank in heard)
                limit = time.monotonic() + (_GRACE_SECONDS if is_failing else timeout)
            elif not heard:
                if time.monotonic() > limit:
                    break
                time.sleep(_IDLE_SECONDS)
            self._beat()
        if waiting or is_failing:
            try:
                raise RankGroupError(self._explain(replies, ended, steps, timeout))
            finally:
                self.close()
        return [list(step) for step in zip(*replies, strict=True)]

    def close(self) -> None:
        while self._links:
            self._links.pop().close()

    def _listen(self, rank: int, replies: list[Reply], ended: set[int]) -> bool:
        """Poll a rank, and return whether it has replied or ended."""
        try:
            reply = self._links[rank].receive()
        except EOFError:
            ended.add(rank)
            return True
        if reply is not None:
            replies.append(reply)
        return reply is not None

    def _explain(self, replies: list[list[Reply]], ended: set[int], steps: Sequence[str], timeout: float) -> Finding:
        """Return the finding for the first cause. A rank that only lost its peer is blamed last."""
        faults = [
            _Fault(_lost_its_peer(reply.fault[1]), step, rank, *reply.fault)
            for rank, own in enumerate(replies)
            for step, reply in enumerate(own)
            if reply.fault
        ]
        fault = min(faults, default=None)
        if fault and not (ended and fault.lost_its_peer):
            summary, _, log = fault.message.partition("\n")
            return Finding(fault.reason, f"on rank {fault.rank}, {summary}", lines=[steps[fault.step]], log=log)
        if ended:
            found = {rank: self._links[rank].status() for rank in sorted(ended)}
            rank = min(found, key=lambda rank: _lost_its_peer(found[rank].printed))
            summary = f"rank {rank} {found[rank].ending or 'closed its pipe'}"
            return Finding("crash", summary, lines=[steps[len(replies[rank])]], log=found[rank].printed)
        first = min(map(len, replies))
        states = [self._state(rank, own, first, steps) for rank, own in enumerate(replies)]
        stuck = name_ranks(rank for rank, own in enumerate(replies) if len(own) == first)
        summary = f"{stuck} did not return within {timeout:g} s, {steps[first]}"
        return Finding("hang", summary, lines=[*ranks_by_state(states), "--kg-timeout sets the limit"])

    def _state(self, rank: int, own: list[Reply], first: int, steps: Sequence[str]) -> str:
        """Say what a rank is doing, while some rank hangs in step `first`."""
        if len(own) > first and own[first].refusal is not None:
            return "refused, and returned"
        if len(own) == len(steps):
            return "returned"
        found = self._links[rank].status()
        later = f"went on, and {steps[len(own)]} " if len(own) > first else ""
        return found.ending or f"{later}waited {where_waiting(found.stack)}"


def _lost_its_peer(text: str) -> bool:
    return any(words in text for words in _LOST_PEER)


def ranks_by_state(states: Sequence[str]) -> list[str]:
    """Return a line for each state, with the ranks that are in it."""
    return [
        f"{name_ranks(rank for rank, own in enumerate(states) if own == state)} {state}"
        for state in dict.fromkeys(states)
    ]
