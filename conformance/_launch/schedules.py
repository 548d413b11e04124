"""Second builds of a launcher's CUDA kernels, which run in schedules that a GPU seldom takes by itself."""

import contextlib
import itertools
import linecache
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kernelgate._launch.buffers import Placed
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate.receipts._text import abridged
from kernelgate.runners._api.device import Geometry
from kernelgate.runners._api.scheduler import Original, Scheduler, SecondBuild, Violation
from kernelgate.runners._errors import DeviceLostError, KernelFaultError, UnavailableError
from kernelgate.runners._images.records import ImageError
from kernelgate.runners._ptx.rewriting import Written
from kernelgate.runners._ptx.schedules import Checked, Extent, Late, Overtaken, Schedule

_WARP = 32
_MOST_NAMES = 3
_TOOLKIT_FILE = re.compile(r"/triton/language/|/(nvidia|cuda[^/]*)/(.*/)?include/")


@dataclass(frozen=True)
class _Seen:
    """A launch, as far as it decides which schedules could change its results."""

    original: Original
    has_warps: bool
    has_lanes: bool
    has_groups: bool
    is_dependent: bool


class Scheduling:
    """Records a launcher's launches, and swaps their kernels for second builds in the calls that have a schedule.

    A second build is made between calls, for the launches of the call before. No receipt pins it: it only ever shows a
    fault in the code that a receipt does pin.
    """

    def __init__(self, scheduler: Scheduler, heartbeat: Heartbeat) -> None:
        self._scheduler, self._heartbeat = scheduler, heartbeat
        self._builds: dict[Original, SecondBuild | None] = {}
        self._latest: dict[_Seen, None] = {}
        #: The second builds of the call in progress, by their originals' handles.
        self._swapped: dict[int, SecondBuild] = {}
        self._schedule: Schedule | None = None
        #: What was held back in this check, and the kernels that ran in a schedule.
        self.late: set[Late] = set()
        self._checked: set[Original] = set()
        #: Why a kernel has no second build, and those that ran as they are in a call with a schedule.
        self._failures: dict[Original, str] = {}
        self._unchecked: dict[Original, None] = {}
        #: All that this check has launched.
        self._launched: dict[Original, None] = {}
        #: Those that have whole PTX, and whose second build failed all the same.
        self._broken: set[Original] = set()
        #: Whether a check is choosing schedules, so that it must be told of every launch.
        self.is_wanted = False
        #: Why some launches were not seen, by a description of them.
        self._unseen: dict[str, str] = {}

    def start_check(self) -> None:
        """Forget what ran in earlier checks, and keep what is built."""
        self.late, self._checked, self._unchecked, self._launched = set(), set(), {}, {}
        self.is_wanted, self._unseen = True, {}

    @property
    def swaps(self) -> dict[int, int]:
        """The handle of each second build of the call in progress, by that of its original."""
        return {handle: build.handle for handle, build in self._swapped.items()}

    @property
    def has_run(self) -> bool:
        return bool(self._checked)

    @property
    def has_failed(self) -> bool:
        """Whether a kernel went unchecked that should have had a second build."""
        return not self._broken.isdisjoint(self._unchecked)

    @property
    def gaps(self) -> list[str]:
        """Name the kernels that never ran in a schedule, and say why."""
        by_cause: dict[str, dict[str, None]] = {}
        # One that is launched only once is mostly a trial of an autotuner's, or part of a setup.
        for each in self._unchecked if self._checked else self._launched | self._unchecked:
            if each not in self._checked:
                cause = self._failures.get(each, "the launcher does not launch it in two calls in a row")
                by_cause.setdefault(cause, {})[each.name] = None
        for what, why in self._unseen.items():
            by_cause.setdefault(why, {})[what] = None
        return [f"{abridged(names, _MOST_NAMES)} in one schedule only, since {why}" for why, names in by_cause.items()]

    def miss(self, what: str, why: str) -> None:
        """Record that some launches cannot be seen."""
        self._unseen[what] = why

    def miss_graph(self) -> None:
        self.miss("a CUDA graph", "its capture was not seen, or it was changed in place or cannot be copied")

    def see(self, original: Original, geometry: Geometry) -> SecondBuild | None:
        """Record a launch, and return the second build that is to run in its place, if any."""
        threads, groups = math.prod(geometry.threads), math.prod(geometry.groups)
        self._latest[_Seen(original, threads > _WARP, threads > 1, groups > 1, geometry.is_dependent)] = None
        self._launched[original] = None
        if self._schedule is None:
            return None
        build = self._swapped.get(original.handle)
        if self._schedule.is_unoptimised:
            return build
        if build:
            self._checked.add(original)
            self.late.add(self._schedule.late)
        else:
            self._unchecked[original] = None
        return build

    def kernels(self) -> list[SecondBuild]:
        """Return the second builds for the latest call's launches."""
        originals = dict.fromkeys(seen.original for seen in self._latest)
        return [build for original in originals if (build := self._build(original))]

    def unoptimised_kernels(self) -> list[SecondBuild]:
        """Return an unoptimised build of each of the latest call's kernels that has private arrays, if it builds."""
        originals = (
            replace(first, ptx=first.unoptimised_ptx, ptx_with_lines=None, written=Written.UNOPTIMISED)
            for first in (each.original for each in self.kernels())
            if first.unoptimised_ptx is not None
        )
        return [build for original in originals if (build := self._build(original))]

    def applicable(self) -> list[Late]:
        """List what could be held back in the latest call's launches."""
        found: set[Late] = set()
        for seen in self._latest:
            if build := self._build(seen.original):
                is_possible = {
                    Late.WARPS: seen.has_warps,
                    Late.GROUPS: seen.has_groups or seen.is_dependent,
                    Late.RESULTS: seen.has_warps,
                    Late.LANES: seen.has_lanes,
                    Late.STORES: seen.has_groups,
                }
                found |= {late for late in build.rewritten.late if is_possible.get(late, True)}
            else:
                self._unchecked[seen.original] = None
        # Checking each load would blur the pauses, so that has a call in which nothing is late.
        return sorted({Late.NOTHING, *found}) if self.kernels() else []

    @contextlib.contextmanager
    def calling(self, schedule: Schedule | None, operands: Mapping[str, Placed]) -> Iterator[None]:
        """Surround a call of the launcher. Raises `KernelFaultError` for a failed check."""
        kernels = [] if schedule is None else self.unoptimised_kernels() if schedule.is_unoptimised else self.kernels()
        extents = _extents(operands) if schedule and schedule.late is Late.NOTHING else {}
        if schedule and kernels:
            self._scheduler.start(kernels, schedule, self._overtaken(schedule), list(extents.values()))
        self._latest, self._schedule = {}, schedule
        self._swapped = {kernel.original.handle: kernel for kernel in kernels}
        try:
            yield
        except DeviceLostError:
            kernels = []
            raise
        finally:
            self._schedule, self._swapped = None, {}
            violation = self._scheduler.finish(kernels) if kernels else None
        if violation:
            raise self._fault(violation, kernels, list(extents))
        # Unless it has run in some schedule, one that this call did not launch again is a gap.
        self._unchecked |= {kernel.original: None for kernel in kernels if schedule and not schedule.is_unoptimised}

    def place(self, kernel: SecondBuild, site: int) -> str:
        """Name a site's kernel, and its source line where that is known."""
        with self._heartbeat.working(f"finding the lines of {kernel.original.name}"):
            lines = [line for line in self._scheduler.with_lines(kernel).sites[site].lines if line.number]
        line = next((each for each in lines if not _TOOLKIT_FILE.search(each.file)), None)
        if line is None:
            return f"in {kernel.original.name}"
        text = linecache.getline(line.file, line.number).strip()
        return f"in {kernel.original.name} at {line}" + (f": {text}" if text else "")

    def _build(self, original: Original) -> SecondBuild | None:
        if original not in self._builds:
            try:
                with self._heartbeat.working(f"compiling {original.name} for other schedules"):
                    self._builds[original] = self._scheduler.load(original, len(self._builds))
            except DeviceLostError:
                raise
            except (KernelFaultError, UnavailableError, ImageError) as error:
                self._builds[original], self._failures[original] = None, ": ".join(str(error).splitlines()[:2])
                if isinstance(error, KernelFaultError):
                    self._broken.add(original)
        return self._builds[original]

    def _overtaken(self, schedule: Schedule) -> dict[SecondBuild, Overtaken]:
        """Choose the kernels that a dependent launch is to overtake.

        One that waits may count on the trigger's place before that. One that never waits is promised nothing.
        """
        found = []
        for first, second in itertools.pairwise(self._latest if schedule.late is Late.GROUPS else ()):
            if second.is_dependent and (build := self._build(first.original)):
                dependent = self._build(second.original)
                may_wait = dependent is None or dependent.rewritten.waits_for_launch
                found.append((build, Overtaken.AT_ITS_TRIGGER if may_wait else Overtaken.AT_ONCE))
        # In a chain they take turns, since one that pauses itself overtakes nothing.
        return dict(found[schedule.is_reversed :: 2] or found)

    def _fault(self, violation: Violation, kernels: list[SecondBuild], operands: list[str]) -> KernelFaultError:
        kernel = next(each for each in kernels if each.number == violation.kernel)
        site, place = kernel.rewritten.sites[violation.site], self.place(kernel, violation.site)
        offset, where = violation.offset, violation.where
        if site.checked is Checked.MASK:
            lines = [
                "a lane takes part in a warp's operation whose mask leaves it out",
                f"lane {offset} gives the mask {where:#010x}, {place}",
                "name each lane that gets there in the mask, or keep the others away; CUDA leaves this undefined",
            ]
        elif site.checked is Checked.OPERAND:
            lines = [
                f"the kernel reads outside {operands[where]}",
                f"a thread reads {abs(offset)} bytes {'before its start' if offset < 0 else 'past its end'}, {place}",
                "guard the load, even if its value is not used; memory there need not be mapped",
            ]
        else:
            is_shared = site.checked is Checked.SHARED
            lines = [
                f"the kernel {site.what} outside {'its shared memory' if is_shared else 'a private array'}",
                f"a thread {site.what} at byte {offset} of an array of {where} bytes, {place}",
                "guard the access, or enlarge the array" + (" or the launch's shared memory" if is_shared else ""),
            ]
        return KernelFaultError("race" if site.checked is Checked.MASK else "out-of-bounds", "\n".join(lines))


def _extents(operands: Mapping[str, Placed]) -> dict[str, Extent]:
    """Return where each operand lies, lowest first."""
    found = {}
    for placed in operands.values():
        if (block := placed.buffer.block) and (start := block.address) is not None:
            end = start + block.nbytes
            found[placed.name] = Extent(start - block.before, start, end, end + block.after)
    return dict(sorted(found.items(), key=lambda item: item[1]))
