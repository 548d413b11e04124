"""Start the ranks of a world: on this host, or on the processes of a torchrun job."""

import atexit
import functools
import os
import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from kernelgate._collectives.host import ForkServer, LocalRank
from kernelgate._collectives.job import RemoteRank
from kernelgate._collectives.messages import RankConfig, RankLink, Reply
from kernelgate._collectives.rank_group import RankGroup
from kernelgate._declare.builtin_controls import controls_in
from kernelgate._declare.collective import Collective
from kernelgate._judge.request import Pins, Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._provenance.contracts import pinned_digests
from kernelgate.receipts._text import counted
from kernelgate.runners._drivers.torch.distributed import job_store
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._registry import DISTRIBUTED, alike_devices

# The hang that our own control injects need not be waited for.
_CONTROL_TIMEOUT = 1.0
_OTHER_SOURCES = "other sources than those that the receipt pins"


class CheckTarget(NamedTuple):
    """What one check runs. `fault` names a control's injected fault."""

    declared: Collective
    variant: str
    backend: str
    fault: str | None
    job_files: Pins

    @property
    def world(self) -> int:
        return int(self.declared.variant_values[self.variant]["world"])

    @property
    def is_our_control(self) -> bool:
        return bool(controls_in(self.declared.file))


class RankStarter:
    """Starts the ranks of every check, through one fork server."""

    def __init__(self, settings: Settings, heartbeat: Heartbeat) -> None:
        self._settings = settings
        self._heartbeat = heartbeat

    def start(self, target: CheckTarget, refusing: int | None) -> tuple[RankGroup, list[Reply]]:
        """Start new ranks, and return them with their replies to the set-up. Rank `refusing` is told to refuse.

        Raises `UnavailableError` or `RankGroupError`.
        """
        group = RankGroup(self._links(target, refusing), self._heartbeat.beat)
        # They import the declaration first, which may build an extension.
        (joined,) = group.gather(["while starting"], self._settings.compile_timeout)
        pinned = pinned_digests(target.declared)
        for rank, reply in enumerate(joined):
            if reply.differences or reply.sources != pinned:
                group.close()
                raise UnavailableError(f"rank {rank} has {next(iter(reply.differences), _OTHER_SOURCES)}")
        reasons = [fault.reason for fault in target.declared.controls if fault.name == target.fault]
        is_our_hang = refusing is not None and reasons == ["hang"] and target.is_our_control
        (replies,) = group.gather(["in set-up"], _CONTROL_TIMEOUT if is_our_hang else self._settings.timeout)
        return group, replies

    def placement(self, target: CheckTarget) -> str:
        """Say where the ranks run, for a check's detail."""
        if self._is_in_job(target):
            return "in a torchrun job"
        if gpus := self._shared_gpus(target):
            return f"sharing {counted(gpus, 'GPU')}, over loopback"
        return "on one host"

    def _is_in_job(self, target: CheckTarget) -> bool:
        return self._settings.job_size is not None and not target.is_our_control

    def _devices(self, target: CheckTarget) -> list[int]:
        return alike_devices(DISTRIBUTED.name, target.backend, self._settings.devices)

    def _shared_gpus(self, target: CheckTarget) -> int:
        """Return the number of GPUs if there are fewer than ranks, and otherwise 0."""
        count = len(self._devices(target))
        return count if target.backend != "cpu" and count < target.world else 0

    def _links(self, target: CheckTarget, refusing: int | None) -> list[RankLink]:
        declared, folder = target.declared, self._settings.invocation.folder
        file = str(declared.file) if target.is_our_control else os.path.relpath(declared.file, folder)
        configs = [
            RankConfig(file, declared.name, target.variant, target.fault, target.backend, rank, rank == refusing)
            for rank in range(target.world)
        ]
        if self._is_in_job(target):
            ours, theirs = self._in_job(configs, target.job_files)
        else:
            ours, theirs = self._on_this_host(target, configs), []
        group = secrets.token_hex(8)
        local = [LocalRank(self._host, each, group) for each in ours]
        return [*local, *(RemoteRank(self._store, each) for each in theirs)]

    def _in_job(self, configs: list[RankConfig], files: Pins) -> tuple[list[RankConfig], list[RankConfig]]:
        """Split the configs into this process's and those for the job's other processes."""
        if (size := self._settings.job_size or 0) < len(configs):
            raise UnavailableError(f"it needs {len(configs)} ranks, and the job has {size}")
        prefix = secrets.token_hex(8)
        placed = [replace(each, prefix=prefix, files=files) for each in configs]
        return placed[:1], placed[1:]

    def _on_this_host(self, target: CheckTarget, configs: list[RankConfig]) -> list[RankConfig]:
        """Give each rank one of this host's devices."""
        devices, gpus = self._devices(target), self._shared_gpus(target)
        if gpus and not (self._settings.shares_gpus or target.is_our_control):
            raise UnavailableError(
                f"it needs {len(configs)} GPUs, and has {gpus}; --kg-share-gpus lets ranks share them"
            )
        return [replace(each, device=devices[each.rank % len(devices)], shares_a_gpu=gpus > 0) for each in configs]

    @functools.cached_property
    def _host(self) -> ForkServer:
        host = ForkServer(self._settings.invocation)
        atexit.register(host.close)
        return host

    @functools.cached_property
    def _store(self) -> Any:
        return job_store("links")
