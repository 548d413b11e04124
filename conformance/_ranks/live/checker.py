"""Run one check of a collective, on ranks that stay up between its checks."""

import atexit
import functools
import os
import secrets
import tempfile
from dataclasses import replace
from typing import Any, NamedTuple

from kernelgate._declare.collective import Collective
from kernelgate._gates.trial import Finding, Report
from kernelgate._inputs.fills import generator
from kernelgate._ranks.live import gates, repeat
from kernelgate._ranks.live.crew import Crew, CrewError
from kernelgate._ranks.live.host import Host, LocalRank
from kernelgate._ranks.live.job import RemoteRank
from kernelgate._ranks.live.messages import Link, Orders, Reply
from kernelgate._ranks.live.payloads import Payloads
from kernelgate._ranks.live.sources import digests_of
from kernelgate._ranks.live.trial import LiveTrial
from kernelgate._session.controls import controls_in
from kernelgate._session.request import Answer, Request, Settings
from kernelgate._session.status import Status
from kernelgate.runners._backends import DISTRIBUTED, alike_devices
from kernelgate.runners._devices.distributed import job_store
from kernelgate.runners._errors import UnavailableError

_GATES = {"gate1": gates.nonfinite, "gate2": repeat.run, "gate3": gates.shapes, "gate4": gates.sums}
# Ranks import the declaration, which may build an extension, before they join.
_PATIENCE, _LEAST_PATIENCE_SECONDS = 20, 120.0
# Our own planted hang need not be waited for.
_CONTROL_DEADLINE = 1.0


class _Subject(NamedTuple):
    declared: Collective
    variant: str
    backend: str
    plant: str | None

    @property
    def world(self) -> int:
        return int(self.declared.variant_values[self.variant]["world"])

    @property
    def is_our_control(self) -> bool:
        return bool(controls_in(self.declared.file))


class CollectiveChecker:
    def __init__(self, settings: Settings, status: Status) -> None:
        self._settings = settings
        self._status = status
        self._kept: tuple[_Subject, Crew, list[Reply]] | None = None
        self._placement = ""

    def check(self, declared: Collective, request: Request) -> Answer:
        if why := _why_not_applicable(declared, request.gate):
            return Answer(Report("n/a", why))
        subject, trial = _Subject(declared, request.variant, request.backend, request.plant), None
        try:
            with self._status.working(f"on {subject.world} ranks"):
                crew, replies = self._crew(subject)
                trial = self._trial(subject, request, crew)
                if trial.agrees(replies, "in set-up") and (refusal := replies[0].refusal) is not None:
                    trial.add(Finding("refused", "the set-up refuses a served world", log=refusal))
                is_ready = all(reply.refusal is None for reply in replies)
                report = _GATES[request.gate](trial) if is_ready else trial.report()
        except CrewError as error:
            report = Report("fail", "", [*(trial.findings.values() if trial else ()), error.finding])
        except UnavailableError as error:
            return Answer(Report("not run", str(error)))
        if report.findings:
            self._dismiss()
        return self._answer(report, trial)

    def _answer(self, report: Report, trial: LiveTrial | None) -> Answer:
        seen: dict[str, Any] = trial.facts if trial else {}
        facts = seen.get("facts", {}) | {"ranks": self._placement, "transports": sorted(trial.stated if trial else ())}
        if "share" in self._placement and report.detail:
            report.detail += f"; {self._placement}"
        return Answer(report, images=seen.get("images", {}), libraries=seen.get("libraries", {}), facts=facts)

    def _trial(self, subject: _Subject, request: Request, crew: Crew) -> LiveTrial:
        declared = subject.declared
        return LiveTrial(
            declared=declared,
            crew=crew,
            payloads=Payloads(declared.op, crew.world, generator(self._settings.seed, request.gate, crew.world)),
            deadline=self._settings.timeout,
            with_refusal=functools.partial(self._start, subject),
            known_reasons=frozenset(entry.reason for entry in declared.known_at(request.gate, request.backend)),
            transport=declared.transport,
        )

    def _crew(self, subject: _Subject) -> tuple[Crew, list[Reply]]:
        if self._kept is None or self._kept[0] != subject or not self._kept[1].is_alive:
            self._kept = (subject, *self._start(subject, None))
        return self._kept[1:]

    def _dismiss(self) -> None:
        if self._kept is not None:
            self._kept[1].close()
            self._kept = None

    def _start(self, subject: _Subject, refusing: int | None) -> tuple[Crew, list[Reply]]:
        """New ranks, and their replies to the set-up. Those before them are ended first."""
        self._dismiss()
        crew = Crew(self._links(subject, refusing), self._status.beat)
        (joined,) = crew.gather(["while starting"], max(self._settings.timeout * _PATIENCE, _LEAST_PATIENCE_SECONDS))
        for rank, reply in enumerate(joined):
            if reply.facts["sources"] != digests_of(subject.declared):
                crew.close()
                raise UnavailableError(f"rank {rank} has other sources than those that the receipt pins")
        planted = [plant.reason for plant in subject.declared.controls if plant.name == subject.plant]
        is_our_hang = refusing is not None and planted == ["hang"] and subject.is_our_control
        (replies,) = crew.gather(["in set-up"], _CONTROL_DEADLINE if is_our_hang else self._settings.timeout)
        return crew, replies

    def _links(self, subject: _Subject, refusing: int | None) -> list[Link]:
        declared, world, job = subject.declared, subject.world, self._settings.job_size
        file = (
            declared.file
            if subject.is_our_control
            else os.path.relpath(declared.file, self._settings.invocation.folder)
        )
        first = Orders(
            str(file), declared.name, subject.variant, subject.plant, subject.backend, 0, False, None, None, False
        )
        orders = [replace(first, rank=rank, refuse=rank == refusing) for rank in range(world)]
        with tempfile.TemporaryFile() as meeting_place:
            if job is None or subject.is_our_control:
                return [LocalRank(self._host, each, meeting_place) for each in self._on_this_host(subject, orders)]
            if job < world:
                raise UnavailableError(f"it needs {world} ranks, and the job has {job}")
            self._placement, prefix = f"{world} processes of a torchrun job", secrets.token_hex(8)
            ours, *others = (replace(each, prefix=prefix) for each in orders)
            return [LocalRank(self._host, ours, meeting_place), *(RemoteRank(self._store, each) for each in others)]

    def _on_this_host(self, subject: _Subject, orders: list[Orders]) -> list[Orders]:
        devices, world = alike_devices(DISTRIBUTED, subject.backend, self._settings.devices), len(orders)
        is_short = subject.backend != "cpu" and len(devices) < world
        if is_short and not (self._settings.shares_gpus or subject.is_our_control):
            raise UnavailableError(
                f"it needs {world} GPUs, and has {len(devices)}; --kg-share-gpus lets ranks share them"
            )
        gpus = f"{len(devices)} GPU{'s' * (len(devices) > 1)}"
        self._placement = f"{world} ranks share {gpus}, over loopback" if is_short else f"{world} ranks on one host"
        return [replace(each, device=devices[each.rank % len(devices)], shares_a_gpu=is_short) for each in orders]

    @functools.cached_property
    def _host(self) -> Host:
        host = Host(self._settings.invocation)
        atexit.register(host.close)
        return host

    @functools.cached_property
    def _store(self) -> Any:
        return job_store("links")


def _why_not_applicable(declared: Collective, gate: str) -> str | None:
    op, is_float = declared.op, declared.op.inputs["x"].format.is_float
    if gate == "gate5":
        return "a collective's launches are not traced"
    if gate == "gate1" and not is_float:
        return "the op has no floating-point input"
    return "the op has no floating-point sum" if gate == "gate4" and not (is_float and op.reduction == "sum") else None
