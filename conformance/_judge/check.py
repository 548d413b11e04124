"""What a gate is given, and what it gives back."""

import contextlib
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelgate._catalog import LIMIT_REASONS
from kernelgate._declare.builtin_controls import controls_in
from kernelgate._declare.faults import Need
from kernelgate._declare.kernel import Kernel
from kernelgate._declare.options import Refused
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case
from kernelgate._inputs.input_sets import InputSet, plan_specs
from kernelgate._inputs.pattern_sets import PatternSet
from kernelgate._judge.host_memory import require_room
from kernelgate._judge.samples import Counterexample
from kernelgate._judge.schedule import first_case
from kernelgate._launch.edge_shapes import STOPPING_REASONS, edge_advice
from kernelgate._launch.harness import Harness
from kernelgate._launch.launches import Conditions, LaunchResult, Started
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._format.rows import DeclarationRecord, ErrorMap
from kernelgate.receipts._format.severities import Severity
from kernelgate.receipts._text import abridged
from kernelgate.references._intervals.error_bounds import FAST_MATH, STRICT, ErrorBounds
from kernelgate.references._protocol import Shape
from kernelgate.runners._errors import DeviceLostError, KernelFaultError

_DEATHS = {"crash", "timeout", "out-of-bounds"}
# What stops the launches of one shape, and harms no other.
_SHAPE_FAULTS = {"refused", "launcher-error", "bad-launch", "bad-output", *LIMIT_REASONS}
_MOST_HASHED_ELEMENTS = 1 << 20


@dataclass
class Finding:
    """One way in which a kernel is wrong. `log` is text that is not ours, such as a compiler's."""

    reason: str
    summary: str
    output: str | None = None
    lines: list[str] = field(default_factory=list)
    log: str = ""
    #: Where the output is wrong, for the report to draw.
    map: ErrorMap | None = None
    #: How much it matters, if its reason does not say.
    severity: Severity | None = None
    #: What would make the kernel pass, if that was tried.
    declaration: DeclarationRecord | None = None

    @classmethod
    def of(cls, fault: KernelFaultError, where: str | None = None) -> "Finding":
        """Turn a fault into a finding. `where` is the shape, which says nothing of a compile error."""
        summary, _, log = str(fault).partition("\n")
        lines = [f"at {where}"] if where and fault.reason != "compile-error" else []
        return cls(fault.reason, summary, lines=lines, log=log)


@dataclass
class GateResult:
    """What a gate found. An output with no finding ends as `outputs` says, or else as `outcome`."""

    outcome: Outcome
    detail: str
    findings: list[Finding] = field(default_factory=list)
    outputs: dict[str, Outcome] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    #: The reason codes that it could not rule out this time, so that a known finding of one is not stale.
    undecided: frozenset[str] = frozenset()

    @classmethod
    def failure(cls, *findings: Finding) -> "GateResult":
        """Make the result of a check that these findings stopped."""
        return cls(Outcome.FAIL, "", list(findings))


@dataclass
class CheckContext:
    """One gate's run on one kernel. It gathers the findings, at most one for each output, reason and kind."""

    harness: Harness
    seed: int
    #: A known reason does not end the search, so that it cannot hide another fault.
    known_reasons: frozenset[str] = frozenset()
    #: The harness of the kernel in `replaces=`.
    replaced: Harness | None = None
    #: Whether the kernel is a control or its baseline. Their failures are not explained or shrunk.
    is_control: bool = False
    #: Whether it is a mutant, and so a control of which any one finding is enough.
    is_mutant: bool = False
    #: For a mutant, a checksum of the outputs of the small launches so far.
    outputs_checksum: int = 0
    #: Where a shrunk failure is kept, if anywhere.
    saved_failure: Path | None = None
    deep_seconds: float | None = None
    #: The kernel under a changed declaration, if that is being tried. It then counts as a control.
    redeclared: Kernel | None = None
    #: Whether to go on after a failure, to find the others.
    finds_all: bool = False
    findings: dict[tuple[str | None, str, str], Finding] = field(default_factory=dict)
    #: The wrong elements that a changed declaration must allow or exclude.
    counterexamples: list[Counterexample] = field(default_factory=list)
    #: Findings at extreme values that were left out, since the output seemed grossly wrong on everyday ones.
    overshadowed: list[Finding] = field(default_factory=list)
    #: For each fault that explains some of them, the only options of the op that may declare it.
    named_faults: list[Sequence[Mapping[str, Any]]] = field(default_factory=list)
    #: How many findings were shrunk, and whether one was saved.
    shrunk: int = 0
    has_saved: bool = False
    has_launched: bool = False
    #: The edge shapes that the launcher refused.
    refused: set[str] = field(default_factory=set)
    #: Why the device or the host could not hold a shape, by its description.
    unheld: dict[str, str] = field(default_factory=dict)
    device_lost: bool = False
    #: The shape of a queued launch that has lost the device. Any launch after it fails through no fault of its own.
    lost_at: Shape | None = None
    launcher_error: BaseException | None = None
    #: The shape at which an output first missed the intervals of the formula as written.
    first_miss: Shape | None = None
    #: Whether the gate is to stop and run again, so that all its figures are about the wider intervals.
    must_start_again: bool = False
    _ordinary_sets: dict[Hashable, InputSet] = field(default_factory=dict, init=False)

    @property
    def kernel(self) -> Kernel:
        return self.redeclared or self.harness.kernel

    @cached_property
    def is_builtin_control(self) -> bool:
        """Whether the kernel is one of ours, whose fault is not left to chance and so needs few tries."""
        return self.is_control and bool(controls_in(self.kernel.file))

    def is_control_without(self, need: Need) -> bool:
        """Tell whether this is a built-in control that does not need a feature, and so skips that part of a gate."""
        baselines = controls_in(self.kernel.file) if self.is_control else []
        faults = [fault for each in baselines if each.name == self.kernel.name for fault in each.controls]
        return bool(faults) and not any(need in fault.needs for fault in faults)

    @property
    def is_regrouped(self) -> bool:
        """Whether the kernel is not the formula as written, so that it must be a backward stable form of it."""
        return self.first_miss is not None

    @property
    def error_bounds(self) -> ErrorBounds:
        """The bounds that outputs are held to for now. They are never wider than `widest_bounds`."""
        return self.widest_bounds if self.is_regrouped else self._bounds_as_written

    @cached_property
    def widest_bounds(self) -> ErrorBounds:
        """The bounds outside which a kernel is wrong."""
        return replace(self._bounds_as_written, regrouped=True)

    @property
    def _bounds_as_written(self) -> ErrorBounds:
        return FAST_MATH if self.harness.uses_fast_math else STRICT

    @property
    def failed_outputs(self) -> set[str | None]:
        """The outputs with a finding that is not known. None stands for all of them."""
        return {finding.output for finding in self.findings.values() if finding.reason not in self.known_reasons}

    @property
    def has_failed(self) -> bool:
        """Whether more launches could change no verdict."""
        failed = self.failed_outputs
        if failed and self.ends_at_first_finding:
            return True
        return self.device_lost or None in failed or failed >= set(self.kernel.op.outputs)

    @property
    def ends_at_first_finding(self) -> bool:
        """Whether a finding needs no diagnosis. Only one tells whether it is among those that are known."""
        return self.is_mutant and not self.known_reasons

    @property
    def finished(self) -> bool:
        """Whether the check should launch no more."""
        if self.must_start_again:
            return True
        # A death leaves only its own finding, and a known one would then hide those before it.
        if not self.finds_all or self.known_reasons & _DEATHS:
            return self.has_failed
        # After any other fault, such as a stray write, nothing in this process can be trusted.
        harmless = _SHAPE_FAULTS if self.has_launched else {"refused"}
        faults = {finding.reason for finding in self.findings.values() if finding.output is None}
        return self.device_lost or bool(faults - harmless - self.known_reasons)

    @property
    def may_launch_ahead(self) -> bool:
        """Whether cases may run before the one in front of them is judged.

        One of them might hang, and a timeout hides the other findings. That matters if it is known, or if a planted
        fault must give a certain reason.
        """
        return not self.known_reasons & _DEATHS and (self.is_builtin_control or not self.is_control)

    def add(self, finding: Finding, kind: str = "") -> bool:
        """Record a finding, and return whether it is the first of its output, reason and `kind`."""
        return self.findings.setdefault((finding.output, finding.reason, kind), finding) is finding

    def ordinary_case(self, shape: Shape, turn: int = 0) -> Case:
        """Return a case of ordinary values, which `turn` varies. Shapes that differ in their batch share its rows."""
        spec = plan_specs(self.kernel, shape, [self._ordinary], budget=0)[0]
        if (key := (spec.key, turn)) not in self._ordinary_sets:
            # Only large ones are slow to make, and two of those are as many as a gate holds anyway.
            self._ordinary_sets = dict(list(self._ordinary_sets.items())[-1:])
            self._ordinary_sets[key] = spec.generate(self.kernel, self.seed + turn)
        return first_case(self._ordinary_sets[key], shape, self.seed + turn)

    @cached_property
    def _ordinary(self) -> PatternSet:
        return pattern_sets.ordinary(self.kernel)

    def run(self, case: Case, conditions: Conditions, started: Started | None = None) -> LaunchResult | None:
        """Launch a case, unless it has `started`. Return None if it was refused, or if a finding was added."""
        try:
            result = started.result() if started else self.harness.run(case.stored, case.shape, conditions)
        except (Refused, KernelFaultError) as error:
            self.note(error, case.shape, is_oversized=conditions.is_oversized)
            return None
        self.has_launched = True
        if self.is_mutant and self.kernel.op.elements(case.shape) <= _MOST_HASHED_ELEMENTS:
            for array in result.outputs.values():
                self.outputs_checksum = zlib.crc32(array.tobytes(), self.outputs_checksum)
        return result

    def can_hold(self, shape: Shape) -> bool:
        """Tell whether there may be memory for a shape. If there is not, the check will end as not run."""
        # Edge shapes beside a served one that does not fit may fill all the memory, for a check that cannot pass.
        only_if_small = not self._holds_served and shape not in self.kernel.served
        return self._has_room(shape, only_if_small=only_if_small)

    @cached_property
    def _holds_served(self) -> bool:
        return all(self._has_room(shape, only_if_small=False) for shape in self.kernel.served)

    def _has_room(self, shape: Shape, *, only_if_small: bool) -> bool:
        with_buffers = self.harness.device.uses_host_memory
        with self.holding(shape):
            require_room(self.kernel.op, shape, with_buffers=with_buffers, only_if_small=only_if_small)
        return self.kernel.describe(shape) not in self.unheld

    @contextlib.contextmanager
    def holding(self, shape: Shape) -> Iterator[None]:
        """Give up on a shape if memory runs out, which is no fault of the kernel's, so that the others still run."""
        try:
            yield
        except MemoryError as error:
            self.unheld.setdefault(self.kernel.describe(shape), str(error) or "out of memory")
            self.harness.release()
            self._ordinary_sets = {}

    def with_unheld(self, result: GateResult) -> GateResult:
        """Return a gate's result as not run, if a shape could not be held. Its findings stand."""
        if not self.unheld:
            return result
        why = f"there is no memory for {abridged(self.unheld, 3, '; ')}: {next(iter(self.unheld.values()))}"
        return replace(result, outcome=Outcome.NOT_RUN, detail=why, outputs={})

    def note(self, error: Refused | KernelFaultError, shape: Shape, *, is_oversized: bool = False) -> None:
        """Record what stopped a launch. A refusal is a finding only at a served shape."""
        if isinstance(error, DeviceLostError) and self.lost_at is not None:
            shape = self.lost_at
        where = self.kernel.describe(shape)
        if isinstance(error, KernelFaultError):
            self.device_lost |= isinstance(error, DeviceLostError)
            self.launcher_error = self.launcher_error or error.__cause__
            finding = Finding.of(error, where)
            if error.reason in STOPPING_REASONS and not is_oversized and (advice := edge_advice(self.kernel, shape)):
                finding.lines.append(advice)
            self.add(finding)
        elif shape in self.kernel.served:
            self.add(Finding("refused", "the launcher refuses a served shape", lines=[f"at {where}"], log=str(error)))
        else:
            self.refused.add(where)

    def report(self, outcome: Outcome, parts: Iterable[str], **figures: Any) -> GateResult:
        """Make the gate's result. `parts` are the clauses of its detail, and empty ones are left out."""
        clauses = [part for part in (*parts, self.kernel.chip_note) if part]
        if self.refused:
            clauses.append(f"{len(self.refused)} edge shapes refused")
            figures |= {"refused": len(self.refused), "refused_shapes": sorted(self.refused)}
        return GateResult(outcome, "; ".join(clauses), list(self.findings.values()), figures=figures)
