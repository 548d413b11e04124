"""The part of gate 2 that chooses other schedules for CUDA kernels, and explains an output that one changes."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kernelgate._declare.builtin_controls import build_library_controls
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.repeat.race_check import RaceCheck
from kernelgate._launch.schedules import Scheduling
from kernelgate.receipts._format.metrics import RaceState
from kernelgate.runners._api.scheduler import SecondBuild
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._ptx.schedules import Late, Schedule
from kernelgate.runners._sources.sources import Source

_BOTH_WAYS = (Late.WARPS, Late.GROUPS, Late.LANES, Late.RESULTS)
_CASES_WHILE_NEW = 2
_ASYNCHRONOUS = re.compile(r"async|pipeline|griddep|GridDep|Programmatic|\b(cub|cute|cutlass)\b")
# What a schedule may find. A race that is lost by itself comes out as the second.
_REASONS = frozenset({"order-dependent", "unrepeatable", "out-of-bounds", "race"})


class Explanation(NamedTuple):
    """What a failure says. The summary follows the output's name."""

    summary: str
    circumstance: str
    #: Takes a site's description and its place.
    site: str
    advice: str


_PAUSE = "one pause is enough: {}, {}"
EXPLANATIONS = {
    Late.NOTHING: Explanation("changes from one launch to the next", "in a second build", "", "look for a race"),
    Late.WARPS: Explanation(
        "depends on which warp runs first",
        "with some warps late",
        _PAUSE,
        "look for a missing __syncthreads() or tl.debug_barrier() between a write and another warp's access, "
        "or for an atomic floating-point sum",
    ),
    Late.GROUPS: Explanation(
        "depends on which block runs first",
        "with some blocks late",
        _PAUSE,
        "look for a block that counts on another's work without waiting for it, as when one clears what another adds "
        "to, or for a floating-point sum in the order of arrival",
    ),
    Late.LANES: Explanation(
        "depends on a warp's lanes moving together",
        "with some lanes late",
        _PAUSE,
        "put __syncwarp() between a write and another lane's access, and name lanes by a mask of your own, not by "
        "__activemask()",
    ),
    Late.STORES: Explanation(
        "depends on a store that another block reads with no fence",
        "when stores reach other blocks only at a fence",
        "the late value is that {}, {}",
        "put __threadfence() before the flag or the ticket, or make that a release at the GPU's scope; the stores of "
        "other threads need a barrier first",
    ),
    Late.COPIES: Explanation(
        "depends on an asynchronous copy that is not waited for",
        "when each copy lands only at its wait",
        "the late data is that {}, {}",
        "wait for the copy before its data is used; check the count of cp.async.wait_group, and an mbarrier's phase",
    ),
    Late.RESULTS: Explanation(
        "depends on which warp stores last",
        "when the warps that read shared memory first store last",
        _PAUSE,
        "let one thread store each result, or put __syncthreads() before the read of shared memory",
    ),
}
_DEPENDENT = Explanation(
    "depends on a launch that has not been waited for",
    "when a dependent launch starts as early as it may",
    "the pause is {}, {}",
    "call cudaGridDependencySynchronize(), or gdc_wait() in Triton, before the dependent kernel touches what the one "
    "in front of it uses",
)


def may_work_asynchronously(kernel: Kernel, backend: str) -> bool:
    """Tell from its files whether a kernel may have asynchronous copies or dependent launches, for their controls."""
    if backend != "cuda" or kernel.framework:
        return False
    try:
        if any(
            not each.is_text or each.hides_headers or _mentions_asynchronous_work(each, each.data)
            for each in kernel.sources(backend)
        ):
            return True
        return b"dependent" in kernel.file.read_bytes()
    except (KernelFaultError, OSError):
        return True


def has_control_library(kernel: Kernel, backend: str) -> bool:
    """Tell whether a PyTorch kernel's controls can have the library that stands for an extension."""
    if backend != "cuda" or not kernel.framework:
        return False
    try:
        build_library_controls(backend)
    except UnavailableError:
        return False
    return True


@functools.lru_cache(maxsize=16)
def _mentions_asynchronous_work(source: Source, data: bytes) -> bool:
    return bool(_ASYNCHRONOUS.search(source.code))


class Schedules:
    """Chooses the schedules for each case of one check."""

    def __init__(self, scheduling: Scheduling) -> None:
        self._scheduling = scheduling
        self._turns: Counter[Late] = Counter()
        self._cases: Counter[SecondBuild] = Counter()
        self._has_private_arrays = False
        scheduling.start_check()

    def has_new_kernel(self) -> bool:
        """Tell whether the case that has just run has a kernel that few cases have had."""
        return any(self._cases[kernel] < _CASES_WHILE_NEW for kernel in self._scheduling.kernels())

    def has_variables(self) -> bool:
        return any(kernel.rewritten.variables for kernel in self._scheduling.kernels())

    def has_private_arrays(self) -> bool:
        """Tell whether the case that has just run has a kernel whose unoptimised build is worth a launch."""
        found = bool(self._scheduling.unoptimised_kernels())
        self._has_private_arrays |= found
        return found

    def for_latest_call(self, *, both_ways: bool) -> list[Schedule]:
        """List the schedules for the case that has just run. Unless it gets both, directions take turns."""
        self._cases.update(self._scheduling.kernels())
        chosen = []
        for late in self._scheduling.applicable():
            self._turns[late] += 1
            if late not in _BOTH_WAYS:
                chosen.append(Schedule(late))
            elif both_ways:
                chosen += [Schedule(late), Schedule(late, is_reversed=True)]
            elif late is not Late.RESULTS:
                # Not strictly in turn, since shapes come in patterns too.
                chosen.append(Schedule(late, is_reversed=self._turns[late].bit_count() % 2 == 1))
        return chosen

    def result(self) -> RaceCheck:
        scheduling = self._scheduling
        gaps, names = scheduling.gaps, [late.name.lower() for late in sorted(scheduling.late) if late]
        if not gaps and not scheduling.has_run:
            return RaceCheck()
        state = RaceState.NOT_RUN if not scheduling.has_run else RaceState.PARTIAL if gaps else RaceState.COMPLETE
        held = [f"late {', '.join(names)}"] if names else []
        held += ["private arrays in an unoptimised build"] if self._has_private_arrays else []
        undecided = _REASONS if gaps else frozenset()
        return RaceCheck(state, "; ".join(held), "; ".join(gaps), undecided, scheduling.has_failed)


def explain(scheduling: Scheduling, schedule: Schedule, differs: Callable[[Schedule], bool]) -> tuple[Explanation, str]:
    """Explain a difference, and name the one site that is enough to cause it, if there is one."""
    # Any pause in a kernel that is overtaken has the same effect as the one at its trigger, so that is tried first.
    for at_trigger in (True, False):
        explanation = _DEPENDENT if at_trigger else EXPLANATIONS[schedule.late]
        for kernel in scheduling.kernels():
            sites = kernel.rewritten.sites
            numbers = [
                number
                for number, site in enumerate(sites)
                if schedule.late in site.late and (site.late == (Late.GROUPS,)) == at_trigger
            ]
            if (number := _bisect(numbers, kernel.number, schedule, differs)) is not None:
                return explanation, explanation.site.format(sites[number].what, scheduling.place(kernel, number))
    return EXPLANATIONS[schedule.late], ""


def _bisect(sites: list[int], kernel: int, schedule: Schedule, differs: Callable[[Schedule], bool]) -> int | None:
    while sites:
        halves = filter(None, (sites[: len(sites) // 2], sites[len(sites) // 2 :]))
        tries = ((half, replace(schedule, only=(kernel, range(half[0], half[-1] + 1)))) for half in halves)
        sites = next((half for half, narrowed in tries if differs(narrowed)), [])
        if len(sites) == 1:
            return sites[0]
    return None
