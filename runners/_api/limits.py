"""The launch rules that every backend shares, checked against the limits of a device or of a target chip."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelgate.runners._api.device import PORTABLE_CLUSTER_GROUPS, Function, Geometry, Limits, Resources, Room, Traced
from kernelgate.runners._errors import KernelFaultError

#: Each rule's code, and the reason code that a check fails with when it is broken.
RULES = {
    "grid": "grid",
    "grid-threads": "grid",
    "threads": "threads",
    "threads-by-axis": "threads",
    "launch-bound": "threads",
    "no-pipeline-limit": "threads",
    "registers": "registers",
    "thread-registers": "registers",
    "grf-mode": "registers",
    "residency": "registers",
    "shared-memory": "shared-memory",
    "static-shared": "shared-memory",
    "group-size": "group-size",
    "cluster-size": "cluster",
    "cluster-grid": "cluster",
    "cluster-shape": "cluster",
    "cooperative": "cooperative",
    "sub-group": "sub-group",
    "sub-group-multiple": "sub-group",
    "large-grf-sub-group": "sub-group",
}
# A driver lowers each of these limits to fit the one before it, so only the first that is broken is the real cause.
_FOLDED_BY_DRIVERS = ("threads", "registers", "launch-bound", "threads-by-axis")


@dataclass(frozen=True)
class Demand:
    """How much a launch uses of one rule's limit. `message` continues "the kernel is launched with"."""

    rule: str
    used: int
    limit: int
    message: str
    is_broken: bool

    @staticmethod
    def at_most(rule: str, used: int, limit: int, message: str, least: int | None = None) -> "Demand":
        """Return a demand that is broken above `limit`, or below `least` if that is given."""
        too_few = least is not None and used < least
        return Demand(rule, used, limit, message, is_broken=used > limit or too_few)

    @property
    def reason(self) -> str:
        return RULES[self.rule]

    @property
    def headroom(self) -> int:
        return self.limit - self.used


@dataclass(frozen=True)
class RegisterFiles:
    """How a core allocates registers. The defaults are those of every NVIDIA chip since Volta.

    `warp` is the threads in a warp, `unit` the multiple in which a warp gets registers, and `count` a core's register
    files.
    """

    warp: int = 32
    unit: int = 256
    count: int = 4

    def warps(self, threads: int) -> int:
        return -(-threads // self.warp)

    def warp_registers(self, registers: int) -> int:
        return round_up(registers * self.warp, self.unit)

    def charged(self, registers: int, threads: int) -> int:
        """Return the registers that one group takes. Its warps are rounded up to fill the files evenly."""
        return self.warp_registers(registers) * round_up(self.warps(threads), self.count)


@functools.lru_cache(maxsize=1024)
def require_fit(launch: Traced, limits: Limits) -> None:
    """Raise a `KernelFaultError` for the first rule that the launch breaks, if it breaks any."""
    if faults := limit_faults(launch, limits):
        raise faults[0]


def with_room(function: Function, geometry: Geometry, limits: Limits) -> Traced:
    """Describe a launch with what its device offers its attributes, unless it is past the other limits already."""
    traced = Traced(function.name, geometry, function.resources)
    return traced if limit_faults(traced, limits) else replace(traced, room=function.room_for(geometry))


def limit_faults(launch: Traced, limits: Limits) -> list[KernelFaultError]:
    """Return a fault for each rule that the launch breaks on a device with these limits."""
    all_demands = demands(launch.geometry, launch.resources, limits, RegisterFiles(), "the device")
    attributes = attribute_demands(launch.geometry, launch.room, "the device") if launch.room else ()
    broken = [demand for demand in (*all_demands, *attributes) if demand.is_broken]
    cause = next((demand.rule for demand in broken if demand.rule in _FOLDED_BY_DRIVERS), None)
    return [
        KernelFaultError(demand.reason, f"{launch.name} is launched with {demand.message}")
        for demand in broken
        if demand.rule == cause or demand.rule not in _FOLDED_BY_DRIVERS
    ]


def demands(
    geometry: Geometry, resources: Resources, limits: Limits, files: RegisterFiles, where: str
) -> Iterator[Demand]:
    """Yield the launch's demand on every rule, broken or not. `where` names the device or chip in messages."""
    for axis, groups, most in zip("xyz", geometry.groups, limits.groups_by_axis, strict=True):
        message = f"{groups} groups along {axis}; {where} takes 1 to {most}"
        yield Demand.at_most("grid", groups, most, message, least=1)
    if limits.grid_threads is not None:
        for axis, groups, size in zip("xyz", geometry.groups, geometry.threads, strict=True):
            message = f"{groups * size} threads in all along {axis}; {where} takes {limits.grid_threads}"
            yield Demand.at_most("grid-threads", groups * size, limits.grid_threads, message)
    threads = math.prod(geometry.threads)
    group = f"{threads} threads in a group"
    yield Demand.at_most("threads", threads, limits.threads, f"{group}; {where} takes {limits.threads}")
    if limits.registers is not None:
        charged = files.charged(resources.registers or 0, threads)
        usage = f"{threads} threads of {resources.registers} registers, which take {charged} in all"
        yield Demand.at_most("registers", charged, limits.registers, f"{usage}; {where} has {limits.registers}")
    bound = resources.max_threads
    yield Demand.at_most("launch-bound", threads, bound, f"{group}; as compiled, the kernel takes {bound}")
    for axis, size, most in zip("xyz", geometry.threads, limits.threads_by_axis, strict=True):
        message = f"{size} threads along {axis}; {where} takes 1 to {most}"
        yield Demand.at_most("threads-by-axis", size, most, message, least=1)
    required = resources.required_threads
    if required is not None and required != geometry.threads:
        message = f"groups of {geometry.threads}; the kernel requires {required}"
        yield Demand("group-size", threads, math.prod(required), message, is_broken=True)
    shared = resources.shared_bytes + geometry.shared_bytes
    usage = f"{shared} bytes of shared memory ({resources.shared_bytes} static and {geometry.shared_bytes} dynamic)"
    yield Demand.at_most("shared-memory", shared, limits.shared_bytes, f"{usage}; {where} has {limits.shared_bytes}")


def attribute_demands(geometry: Geometry, room: Room, where: str) -> Iterator[Demand]:
    """Yield the launch's demand on the rules of clusters, and of cooperative launches."""
    compiled = room.compiled_cluster
    if compiled and geometry.cluster and compiled != geometry.cluster:
        message = f"clusters of {geometry.cluster}; the kernel requires {compiled}"
        yield Demand("cluster-shape", math.prod(geometry.cluster), math.prod(compiled), message, is_broken=True)
    elif cluster := compiled or geometry.cluster:
        size = math.prod(cluster)
        message = f"clusters of {size} groups; {where} takes {room.cluster_groups} of this kernel"
        if size > room.cluster_groups == PORTABLE_CLUSTER_GROUPS and not geometry.allows_large_cluster:
            message += ", unless cluster= or cudaFuncAttributeNonPortableClusterSizeAllowed opts into more"
        yield Demand.at_most("cluster-size", size, room.cluster_groups, message, least=1)
        for axis, groups, width in zip("xyz", geometry.groups, cluster, strict=True):
            if width and groups % width:
                message = f"{groups} groups along {axis}, which is no multiple of its cluster's {width}"
                yield Demand("cluster-grid", groups, width, message, is_broken=True)
    if geometry.is_cooperative and room.resident_groups is not None:
        groups, most = math.prod(geometry.groups), room.resident_groups
        message = f"{groups} cooperative groups; {where} holds {most} at once on {room.cores} multiprocessors"
        yield Demand.at_most("cooperative", groups, most, message)


def not_opted_in(name: str, dynamic_bytes: int, allowed: int) -> KernelFaultError:
    """Make the fault for a launch with more dynamic shared memory than CUDA host code has asked for."""
    usage = f"{dynamic_bytes} bytes of dynamic shared memory, and may have {allowed}"
    advice = "host code must first raise cudaFuncAttributeMaxDynamicSharedMemorySize"
    return KernelFaultError("shared-memory", f"{name} is launched with {usage}; {advice}")


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
