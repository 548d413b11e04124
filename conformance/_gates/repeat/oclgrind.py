"""The part of gate 2 that runs OpenCL launches again in Oclgrind, to find races, overruns and missing fences.

The launcher runs on the real device, and each launch that has local memory or atomics is copied as it starts. So
Oclgrind gets the real sizes and the real results of earlier launches, and need not run every group.

## What fails

- One work-item writes what another reads or writes, with no barrier on local memory between them. Lanes of one warp are
  no exception. The reason is `race`, as it is for the next three.
- The work-items of a group do not all reach the same barrier.
- An asynchronous copy is never awaited, or the results depend on whether it arrives at its start or at its wait.
- A group reads what another stored and announced with an atomic, and the launch runs no fence at all. A barrier that
  may fence global memory counts as one.
- An access lies outside a local or private array, or outside the bytes that the launch gives, or a read starts outside
  the buffers. The reason is `out-of-bounds`.

Several work-items may write the same value. Three idioms are also recognised by their lines in the source: the read
that starts a compare-and-swap loop, the read that guards an atomic minimum or maximum, and a hand-over by a fence and a
ticket. Other races on global memory are left to the other orders and to `--kg-deep`. A report counts only if an
unoptimised build has one too.

## What runs

Oclgrind repeats the first and last launch of each function, on ordinary values. It runs the first and the last group.
In a source with atomics it runs them all at the first shapes, up to 8,192 work-items, and always if one may wait for
another. The shapes are, until about 4 million instructions are spent:

- two tiles and a ragged third along each varied dimension; then one full tile, one step less, and the smallest shape. A
  dimension with no `tile` counts as 64, and a batch as 1;
- each dimension as long as is affordable, so that a loop with a longer step repeats too, and so does one over the
  batch;
- shapes that launch another size of group. Whatever the budget, each function gets one shape.

The receipt's figure `race_check` says how far the check got, and gate 2 can pass with any of its three values, unless
the policy has `require_race_check`:

- `complete`: every launch ran to its end.
- `partial`: some did not. A launch gets three CPU seconds, and if its buffers hold more than 12 MiB, only the start of
  each. `dims` that allow smaller sizes mend that.
- `not run`: Oclgrind is not installed, or cannot build or run the kernel. It has no half arithmetic, OpenCL 2 atomics
  or SPIR-V. Of sub-group functions it has the queries, reductions, scans and shuffles of 32-bit scalars, and no
  `sub_group_barrier` or block reads.

A `kg.known` for `race` is not stale while the check is incomplete, or sees a race that it leaves to `--kg-deep`.
"""

import functools
import math
from collections import Counter
from dataclasses import replace

from kernelgate._declare.faults import CheckFeature
from kernelgate._declare.kernel import Kernel
from kernelgate._declare.options import Refused
from kernelgate._gates.repeat import oclgrind_shapes
from kernelgate._gates.repeat.race_check import RaceCheck
from kernelgate._judge.check import CheckContext, Finding
from kernelgate._launch.image_harness import ImageHarness
from kernelgate._launch.launcher_image import Launch
from kernelgate._launch.launches import Conditions
from kernelgate.receipts._format.metrics import RaceState
from kernelgate.receipts._text import counted
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import Argument, Geometry, Local, Pointer, Traced
from kernelgate.runners._compilers.cache import default_folder
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._oclgrind.jobs import MOST_PADDING, BufferOffset, Job, Verdict
from kernelgate.runners._oclgrind.simulator import simulate, why_missing
from kernelgate.runners._sources.reversed_items import may_wait_for_a_group
from kernelgate.runners._sources.sources import Source

_REASONS = frozenset({"race", "out-of-bounds"})
# Shapes are chosen by their work. This only ends a launch that no shape makes small, or that waits for ever.
_MOST_SECONDS = 3.0
# With atomics, the last group to arrive may have work of its own, so all groups run if they have no more work-items.
_MOST_ITEMS_FOR_ALL_GROUPS = 1 << 13


def features_of(kernel: Kernel, backend: str) -> set[CheckFeature]:
    """Tell from its sources which parts of the check a kernel may get, so that their controls go with it."""
    if backend != "opencl" or why_missing():
        return set()
    try:
        return {each for source in kernel.sources(backend) if source.is_text for each in _features(source, source.data)}
    except KernelFaultError:
        return set()  # Its checks say that it cannot be read.


def check(context: CheckContext) -> RaceCheck:
    """Add the findings of Oclgrind. Where it cannot run, the result says so, and the gate may still pass."""
    harness = context.harness
    if not isinstance(harness, ImageHarness) or harness.device.info.backend != "opencl":
        return RaceCheck()
    if context.failed_outputs or context.finished or context.is_control_without(CheckFeature.RACE_CHECK):
        return RaceCheck()
    sources = [
        source
        for source in harness.loaded_sources()
        if _has_atomics(source) or (harness.has_used_shared and (not source.is_text or _may_have_local_memory(source)))
    ]
    if not sources:
        return RaceCheck()
    runs = _Runs(context, harness, sources)
    if why := why_missing():
        runs.stops[why] = None
    else:
        # The shapes follow the instructions counted, so two mutants that behave alike may not get the same ones.
        checksum = context.outputs_checksum
        oclgrind_shapes.run_all(context.kernel, runs)
        context.outputs_checksum = checksum
    return runs.result()


def _may_have_local_memory(source: Source) -> bool:
    names_it = source.mentions("__local") or source.mentions("local") or "local" in " ".join(source.options)
    return names_it or bool(source.macro_includers)


def _has_atomics(source: Source) -> bool:
    return source.is_text and _between_groups(source.code)[0]


@functools.lru_cache(maxsize=16)
def _features(source: Source, data: bytes) -> list[CheckFeature]:
    """Scan a source through a cache, since a thousand kernels may share one long file."""
    if _has_atomics(source):
        return [CheckFeature.RACE_CHECK, CheckFeature.OPENCL_ATOMICS]
    return [CheckFeature.RACE_CHECK] * _may_have_local_memory(source)


@functools.lru_cache(maxsize=16)
def _between_groups(code: str) -> tuple[bool, bool]:
    """Tell whether a source's groups may signal to each other, and whether one may wait for another."""
    return "atom" in code, may_wait_for_a_group(code)


class _Runs:
    """Launches shapes on the device and then in Oclgrind, for `oclgrind_shapes`."""

    def __init__(self, context: CheckContext, harness: ImageHarness, sources: list[Source]) -> None:
        self._context, self._harness, self._sources = context, harness, sources
        self._traces: dict[str, list[Traced]] = {}
        self._shapes: set[str] = set()
        self._found: set[str] = set()
        self._has_undecided_race = False
        #: Why some launches did not run to their end.
        self.stops: dict[str, None] = {}
        #: The functions that are not tried again.
        self._given_up: set[str] = set()

    def launches(self, shape: Shape) -> list[Traced]:
        where = self._context.kernel.describe(shape)
        if where not in self._traces:
            try:
                self._traces[where] = self._harness.trace(shape)
            except (Refused, KernelFaultError, MemoryError):
                self._traces[where] = []  # Gates 3 and 5 judge that.
        return [
            each
            for each in self._traces[where]
            if (source := self._harness.source_of(each.name)) in self._sources
            and (each.geometry.shared_bytes + each.resources.shared_bytes or _has_atomics(source))
            and each.name not in self._given_up
            and not self._context.failed_outputs
        ]

    def share(self, launch: Traced, *, is_modest: bool) -> float:
        is_whole = _runs_every_group(self._harness.source_of(launch.name), launch.geometry, is_modest=is_modest)
        return 1.0 if is_whole else 2 / math.prod(launch.geometry.groups)

    def run(self, shape: Shape, *, is_modest: bool) -> int:
        context, where, instructions = self._context, self._context.kernel.describe(shape), 0
        for job in self._copy_launches(shape, is_modest=is_modest):
            if job.name in self._given_up or context.failed_outputs:
                continue
            verdict = self._examine(job, where)
            instructions += verdict.instructions
            self._has_undecided_race |= verdict.has_undecided_race
            if not verdict.cannot_run:
                self._shapes.add(where)
            if verdict.stopped:
                self.stops[verdict.stopped] = None
                if verdict.ran_in_part:
                    instructions += oclgrind_shapes.MOST_INSTRUCTIONS  # Other shapes would be cut short too.
                else:
                    self._given_up.add(job.name)
        return instructions

    def result(self) -> RaceCheck:
        if not self._shapes and not self.stops:
            self.stops["the launcher had no launch with it when it was traced"] = None
        why, shapes = ", and ".join(self.stops), counted(len(self._shapes), "shape")
        what = "local memory" if self._harness.has_used_shared else "hand-overs between groups"
        undecided = _REASONS if why else frozenset({"race"} if self._has_undecided_race else ())
        if not self._shapes:
            return RaceCheck(RaceState.NOT_RUN, "", f"{what} not checked for races, since {why}", undecided)
        if why:
            return RaceCheck(
                RaceState.PARTIAL, "", f"{what} only partly checked for races, at {shapes}, since {why}", undecided
            )
        return RaceCheck(RaceState.COMPLETE, f"{what} checked by Oclgrind at {shapes}", "", undecided)

    def _examine(self, job: Job, where: str) -> Verdict:
        """Simulate a launch, and again after each known fault, so that it cannot hide another."""
        if not job.source.is_text:
            return Verdict(stopped=f"Oclgrind cannot read {job.source.path.name}, a ready image")
        while True:
            with self._harness.working(f"running {job.name} in Oclgrind, at {where}"):
                verdict = simulate(replace(job, ignored=frozenset(self._found)))
            if verdict.fault is None:
                return verdict
            reason, summary, lines = verdict.fault
            self._context.add(Finding(reason, summary, lines=[f"at {where}, Oclgrind saw this in {job.name}:", *lines]))
            self._found.add(reason)
            if self._context.failed_outputs:
                return verdict

    def _copy_launches(self, shape: Shape, *, is_modest: bool) -> list[Job]:
        """Launch a shape on the device, and return the first and the last launch of each function."""
        context, jobs = self._context, []
        wanted, seen = Counter(each.name for each in self.launches(shape)), Counter[str]()

        def copy(source: Source, launch: Launch) -> None:
            name = launch.function.name
            seen[name] += 1
            if name in wanted and seen[name] in (1, wanted[name]):
                is_whole = _runs_every_group(source, launch.geometry, is_modest=is_modest)
                jobs.append(_job(source, launch, runs_every_group=is_whole))

        if wanted and context.can_hold(shape):
            with context.holding(shape), self._harness.watching(copy):
                context.run(context.ordinary_case(shape), Conditions())
        return jobs


def _runs_every_group(source: Source, geometry: Geometry, *, is_modest: bool) -> bool:
    may_signal, may_wait = _between_groups(source.code)
    groups = math.prod(geometry.groups)
    is_affordable = is_modest and groups * math.prod(geometry.threads) <= _MOST_ITEMS_FOR_ALL_GROUPS
    return groups <= 2 or may_wait or (may_signal and is_affordable)


def _job(source: Source, launch: Launch, *, runs_every_group: bool) -> Job:
    """Copy a launch that is about to start."""
    pointers = [(each.block, each.offset) for each in launch.arguments if isinstance(each, Pointer) and each.block]
    spans = {block: range(block.nbytes) for block, _ in pointers}
    if sum(map(len, spans.values())) > oclgrind_shapes.MOST_BYTES:
        # Each keeps its start, which the first group uses.
        kept = oclgrind_shapes.MOST_BYTES // len(spans)
        for block in (each for each in spans if each.nbytes > kept):
            start = min(offset for each, offset in pointers if each is block)
            spans[block] = range(start, min(block.nbytes, start + kept))

    # Where groups are left out, what they would have stored is missing.
    is_faithful = runs_every_group or not _has_atomics(source)
    checks_reads = is_faithful and all(len(span) == block.nbytes for block, span in spans.items())

    def argument(value: Argument) -> BufferOffset | Local | bytes | None:
        if value is None or isinstance(value, Local | bytes):
            return value
        assert isinstance(value, Pointer) and value.block is not None
        return BufferOffset(list(spans).index(value.block), value.offset - spans[value.block].start)

    return Job(
        source=source,
        cache=default_folder(),
        name=launch.function.name,
        groups=launch.geometry.groups,
        threads=launch.geometry.threads,
        buffers=tuple(block.read(span.start, len(span)).tobytes() for block, span in spans.items()),
        arguments=tuple(map(argument, launch.arguments)),
        runs_every_group=runs_every_group,
        seconds=_MOST_SECONDS,
        sub_groups=launch.function.sub_groups(launch.geometry.threads) if "sub_group" in source.code else None,
        padding=0 if checks_reads else MOST_PADDING,
        checks_reads=checks_reads,
    )
