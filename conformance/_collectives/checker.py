"""Run one check of a collective, on new ranks, so that no other check's calls can hide a fault."""

import contextlib
import functools
import os

from kernelgate._collectives import gates, repeat
from kernelgate._collectives.context import CollectiveContext
from kernelgate._collectives.messages import OUT_OF_MEMORY, Reply
from kernelgate._collectives.payloads import Payloads
from kernelgate._collectives.rank_group import RankGroup, RankGroupError
from kernelgate._collectives.starting import CheckTarget, RankStarter
from kernelgate._declare.collective import Collective
from kernelgate._inputs.input_sets import generator
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import CheckReply, Request, Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.runners._errors import UnavailableError

_GATES = {"gate1": gates.nonfinite, "gate2": repeat.run, "gate3": gates.shapes, "gate4": gates.sums}


class CollectiveChecker:
    """Runs the checks of collectives, in a worker."""

    def __init__(self, settings: Settings, heartbeat: Heartbeat) -> None:
        self._settings = settings
        self._heartbeat = heartbeat
        self._starter = RankStarter(settings, heartbeat)
        self._running = contextlib.ExitStack()

    def check(self, declared: Collective, request: Request) -> CheckReply:
        """Start the ranks, run one gate on them, and end them."""
        if why := _why_not_applicable(declared, request.gate):
            return CheckReply(GateResult(Outcome.NOT_APPLICABLE, why))
        target = CheckTarget(declared, request.variant, request.backend, request.fault, request.job_files)
        context = None
        try:
            with self._heartbeat.working(f"on {target.world} ranks"), self._running:
                group, replies = self._start(target, None)
                context = self._context(target, request, group)
                if context.agrees(replies, "in set-up") and (refusal := replies[0].refusal) is not None:
                    context.add(Finding("refused", "the set-up refuses a served world", log=refusal))
                result = context.report() if context.findings else _GATES[request.gate](context)
        except RankGroupError as error:
            earlier = list(context.findings.values()) if context else []
            result = GateResult.failure(*earlier, error.finding)
            if error.finding.reason == OUT_OF_MEMORY:
                result = GateResult(Outcome.NOT_RUN, error.finding.summary, earlier)
        except MemoryError as error:
            earlier = list(context.findings.values()) if context else []
            result = GateResult(Outcome.NOT_RUN, f"out of memory: {error}", earlier)
        except UnavailableError as error:
            return CheckReply(GateResult(Outcome.NOT_RUN, str(error)))
        latest = context.latest if context else Reply()
        facts = latest.facts | {"transports": sorted(context.stated if context else ())}
        reply = CheckReply(result, images=latest.images, libraries=latest.libraries, facts=facts)
        for found in context.dependencies.values() if context else ():
            # Another host's checkout may lie elsewhere, and this host's rank names the files as we do.
            if all(map(os.path.isfile, found.files)):
                reply.dependencies.add(found)
        return reply

    def _context(self, target: CheckTarget, request: Request, group: RankGroup) -> CollectiveContext:
        declared = target.declared
        return CollectiveContext(
            declared=declared,
            group=group,
            placement=self._starter.placement(target),
            payloads=Payloads(declared.op, group.world, generator(self._settings.seed, request.gate, group.world)),
            timeout=self._settings.timeout,
            restart_with_refusal=functools.partial(self._start, target),
            known_reasons=declared.known_reasons(request.gate, request.backend),
            transport=declared.transport,
            # Controls show what a default run can see, so they get no more than it does.
            is_deep=self._settings.deep_seconds is not None and not request.is_control,
        )

    def _start(self, target: CheckTarget, refusing: int | None) -> tuple[RankGroup, list[Reply]]:
        """Start new ranks. Any earlier ones are ended first, since they may hold a port or a GPU's memory."""
        self._running.close()
        group, replies = self._starter.start(target, refusing)
        self._running.callback(group.close)
        return group, replies


def _why_not_applicable(declared: Collective, gate: str) -> str | None:
    if gate not in _GATES:
        return "a collective's launches are not traced"
    if gate == "gate1" and not declared.op.inputs["x"].format.is_float:
        return "the op has no floating-point input"
    if gate == "gate4" and not declared.op.adds_floats:
        return "the op has no floating-point sum"
    return None
