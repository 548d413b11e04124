"""Check one launch against one chip, by the rules that all backends share and by each backend's own.

Every rule is evaluated, even after one is broken. Several rules may share one reason code.

| Reason code | Rule | Broken by |
|---|---|---|
| `grid` | `grid` | no groups, or too many, along an axis |
| | `grid-threads` | on HIP, too many threads in all along an axis |
| `threads` | `threads`, `threads-by-axis` | a group that is empty or too large |
| | `launch-bound` | a group above the kernel's launch bound, or above its recorded pipeline limit |
| | `no-pipeline-limit` | on Metal, more threads than `pipeline_threads` where no limit is recorded |
| `group-size` | `group-size` | a group of another shape than the kernel requires |
| `registers` | `registers` | on CUDA and HIP, a group that needs more registers than a core has |
| | `thread-registers` | on CUDA and HIP, a thread that needs more registers than the chip allows |
| | `grf-mode` | on Intel, a register mode that the chip does not have |
| | `residency` | on Intel, a group that one core cannot hold in its register mode |
| `shared-memory` | `shared-memory` | too much static and dynamic shared memory together |
| | `static-shared` | on CUDA, too much static shared memory |
| `cluster` | `cluster-size` | a cluster that is too large for the chip, or for the kernel's launch bounds |
| | `cluster-grid` | a grid that is not a multiple of the cluster |
| | `cluster-shape` | a cluster that the kernel was not compiled for |
| `cooperative` | `cooperative` | more groups than the cores hold at once |
| `sub-group` | `sub-group` | a size of sub-group that the chip does not have |
| | `sub-group-multiple` | on Intel, a group that is not a multiple of the sub-group that its kernel requires |
| | `large-grf-sub-group` | on Intel, a sub-group that is too wide for a mode above 128 GRF |

A core has four register files, which a group fills evenly, so its warps are rounded up to a multiple of four. In RDNA's
CU mode a group has half a core, and they are rounded up to a multiple of two.

The tests compare CUDA's verdicts and occupancy with `cuda_occupancy.h` on every chip, and with launches on both sides
of each limit on an H100. They compare AMD's register limits with the occupancy that clang 19 reports. The Intel and
Apple rows rest on their cited sources alone.
"""

import bisect
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelgate.runners._api.device import Geometry, Limits, Resources, Room
from kernelgate.runners._api.limits import Demand, RegisterFiles, attribute_demands, demands
from kernelgate.runners._chips import cores
from kernelgate.runners._chips.table import Chip, CudaChip, HipChip, MetalChip, WarpChip, XpuChip
from kernelgate.runners._images.records import Usage

# A launch that is exactly at one of these limits is there by design, so they say nothing about its headroom.
_REACHED_ON_PURPOSE = ("launch-bound", "cluster-size", "cooperative", "large-grf-sub-group")


@dataclass(frozen=True)
class Fit:
    """How a launch fits a chip.

    `occupancy` is the share of a core's warps that such groups can fill: 0 if a rule is broken, and None if unknown.
    `nearest` is the demand that uses the largest share of its limit.
    """

    broken: list[Demand]
    occupancy: float | None
    nearest: Demand


def fit(geometry: Geometry, usage: Usage, chip: Chip) -> Fit:
    """Check a launch of a kernel against every rule of a chip."""
    all_demands = list(_demands(geometry, usage, chip))
    broken = [demand for demand in all_demands if demand.is_broken]
    informative = [demand for demand in all_demands if demand.headroom or demand.rule not in _REACHED_ON_PURPOSE]
    nearest = max(broken or informative, key=lambda demand: demand.used / max(demand.limit, 1))
    return Fit(broken, 0.0 if broken else cores.occupancy(geometry, usage, chip), nearest)


def why_undecided(geometry: Geometry, usage: Usage) -> str | None:
    """Say why a launch that breaks none of a chip's rules may still not fit it, if it may not."""
    cluster = usage.cluster or geometry.cluster
    # A cluster lies within one group of multiprocessors, and those differ in size even on one card.
    if geometry.is_cooperative and cluster and 1 < math.prod(cluster) < math.prod(geometry.groups):
        return "only a device can tell how many clusters of a cooperative launch are resident at once"
    return None


def most_threads(usage: Usage, chip: Chip) -> Geometry:
    """Return the launch with the largest group that the kernel takes on a chip.

    If no group fits, return the smallest, so that the rules it breaks are the kernel's own fault.
    """
    groups = usage.cluster or (1, 1, 1)
    if usage.required_threads:
        return Geometry(groups, usage.required_threads, 0)
    step = (usage.sub_group or 1) if usage.requires_sub_group else 1

    def launch(steps: int) -> Geometry:
        return Geometry(groups, (steps * step, 1, 1), 0)

    def is_too_large(steps: int) -> bool:
        return any(demand.is_broken for demand in _demands(launch(steps), usage, chip))

    steps = min(chip.threads, usage.max_threads or chip.threads) // step
    # Most kernels take the largest size, and need no search.
    if is_too_large(steps):
        steps = bisect.bisect_left(range(1, steps), True, key=is_too_large)
    return launch(max(steps, 1))


def card_problems(
    chip: Chip, *, pci_id: int | None, cores: int | None, eus_per_core: int | None, threads_per_eu: int | None
) -> list[str]:
    """Return each way in which an Intel card differs from a chip's row. None stands for a value that is unknown.

    A card may have fewer cores than its chip, since some can be switched off.
    """
    if not isinstance(chip, XpuChip):
        return [f"{chip.name} is not an Intel chip"]
    problems = []
    if pci_id is not None and pci_id not in chip.pci_ids:
        problems.append(f"the card's PCI id {pci_id:#06x} is not one of {chip.name}'s")
    if cores is not None and not 1 <= cores <= chip.cores:
        problems.append(f"the card has {cores} Xe-cores; {chip.name} has 1 to {chip.cores}")
    if eus_per_core not in (None, chip.eus_per_core):
        problems.append(f"the card has {eus_per_core} EUs in an Xe-core; {chip.name} has {chip.eus_per_core}")
    if threads_per_eu not in (None, chip.threads_per_eu):
        problems.append(f"the card has {threads_per_eu} threads in an EU; {chip.name} has {chip.threads_per_eu}")
    return problems


def _demands(geometry: Geometry, usage: Usage, chip: Chip) -> Iterator[Demand]:
    """Yield the launch's demand on every rule of the chip, broken or not."""
    files, registers = RegisterFiles(), None
    if isinstance(chip, WarpChip) and usage.registers is not None:
        core = cores.warp_core(usage, chip)
        files, registers = core.files, core.registers
    limits = Limits(chip.threads, chip.threads_by_axis, chip.groups_by_axis, chip.shared_bytes, registers)
    if isinstance(chip, HipChip):
        limits = replace(limits, grid_threads=chip.grid_threads)
    # A bound that is no tighter than the chip's own would only repeat that rule.
    bound = usage.max_threads if usage.max_threads is not None and usage.max_threads < chip.threads else sys.maxsize
    resources = Resources(bound, usage.shared_bytes, usage.spill_bytes, usage.registers, usage.required_threads)
    shared_rules = list(demands(geometry, resources, limits, files, chip.name))
    yield from shared_rules
    if isinstance(chip, WarpChip) and usage.registers is not None:
        message = f"{usage.registers} registers in a thread; {chip.name} has {chip.thread_registers}"
        yield Demand.at_most("thread-registers", usage.registers, chip.thread_registers, message)
    # Intel's explicit SIMD code has sub-groups of 1 on every chip.
    is_explicit_simd = isinstance(chip, XpuChip) and usage.sub_group == 1
    if isinstance(chip, HipChip | XpuChip) and usage.sub_group not in (None, *chip.sub_groups) and not is_explicit_simd:
        yield _not_among("sub-group", usage.sub_group or 0, chip.sub_groups, f"sub-groups of {usage.sub_group}", chip)
    if isinstance(chip, CudaChip):
        yield from _cuda(geometry, usage, chip, can_run=not any(demand.is_broken for demand in shared_rules))
    elif isinstance(chip, XpuChip):
        yield from _xpu(math.prod(geometry.threads), usage, chip)
    elif isinstance(chip, MetalChip):
        yield from _metal(math.prod(geometry.threads), usage, chip)


def _cuda(geometry: Geometry, usage: Usage, chip: CudaChip, *, can_run: bool) -> Iterator[Demand]:
    most = chip.static_shared_bytes
    message = f"{usage.shared_bytes} bytes of static shared memory; {chip.name} takes {most}, and more only as dynamic"
    yield Demand.at_most("static-shared", usage.shared_bytes, most, message)
    if not (geometry.has_attributes or usage.cluster):
        return
    largest = max(chip.cluster_groups, chip.large_cluster_groups if geometry.allows_large_cluster else 1)
    room = Room(
        cluster_groups=min(largest, usage.max_cluster_groups or largest),
        compiled_cluster=usage.cluster,
        resident_groups=cores.resident_groups(geometry, usage, chip) * chip.cores if can_run else None,
        cores=chip.cores,
    )
    yield from attribute_demands(geometry, room, chip.name)


def _xpu(threads: int, usage: Usage, chip: XpuChip) -> Iterator[Demand]:
    grf, width = usage.registers, usage.sub_group
    if grf is not None and grf not in chip.grf_modes:
        yield _not_among("grf-mode", grf, chip.grf_modes, f"{grf} GRF", chip)
    if width and usage.requires_sub_group and threads % width:
        message = f"{threads} threads in a group, which leaves a part of its last sub-group of {width} empty"
        yield Demand("sub-group-multiple", threads, width, message, is_broken=True)
    if not (grf and width):
        return
    if grf > cores.SMALL_GRF:
        message = f"sub-groups of {width} at {grf} GRF; there {chip.name} takes {chip.large_grf_sub_group}"
        yield Demand.at_most("large-grf-sub-group", width, chip.large_grf_sub_group, message)
    most = cores.xe_group_threads(grf, width, chip)
    message = f"{threads} threads in a group; at {grf} GRF and sub-groups of {width}, {chip.name} holds {most}"
    yield Demand.at_most("residency", threads, most, message)


def _metal(threads: int, usage: Usage, chip: MetalChip) -> Iterator[Demand]:
    if usage.max_threads is None and chip.pipeline_threads < chip.threads:
        unknown = f"{threads} threads in a group and no recorded pipeline limit"
        message = f"{unknown}; on {chip.name} a pipeline's registers may allow only {chip.pipeline_threads}"
        yield Demand.at_most("no-pipeline-limit", threads, chip.pipeline_threads, message)


def _not_among(rule: str, used: int, allowed: tuple[int, ...], what: str, chip: Chip) -> Demand:
    """Return the broken demand for a value that is not one of those that the chip allows."""
    message = f"{what}; {chip.name} has {' and '.join(map(str, allowed))}"
    return Demand(rule, used, max(allowed), message, is_broken=True)
