"""A finding's reproducer: its case is shrunk, shown in the finding, and saved to run first next time."""

import contextlib
import math

from kernelgate._failures import saved
from kernelgate._failures.shrink import Failure, Probe, Shrinker
from kernelgate._inputs.cases import Case
from kernelgate._judge.bitwise import shown
from kernelgate._judge.check import CheckContext, Finding
from kernelgate._launch.launches import Conditions, LaunchResult, Started
from kernelgate.references._formats import Format, decode
from kernelgate.runners._errors import KernelFaultError

_MOST_SHOWN_VALUES = 8
_MOST_UNSHRUNK_ELEMENTS = 1 << 20
# The share of the shrinker's budget that each of a check's first findings gets. Later ones are not shrunk.
_SHRINKING_SHARES = (1.0, 0.25, 0.25)
STRAY_WRITES = ("guard-written", "input-changed")


def add_reproducer(context: CheckContext, finding: Finding, failure: Failure, probe: Probe | None) -> None:
    """Shrink a failure, add the smallest case to its finding, and save that case if it is the check's first.

    Without a probe, the failure is saved as it is: a small case would hide a race.
    """
    # Nobody reads a control's finding, or a known one.
    if context.is_control or finding.reason in context.known_reasons or context.shrunk >= len(_SHRINKING_SHARES):
        return
    share = _SHRINKING_SHARES[context.shrunk]
    context.shrunk += 1
    with context.harness.stage("shrinking"):
        smallest = Shrinker(context, probe, share).shrink(failure.case, failure.position) if probe else None
    if smallest is not None:
        failure = smallest
        parts = [f"at {context.kernel.describe(failure.case.shape)}", *_small_inputs(failure.case), failure.symptom]
        # A saved failure that is tried again is the smallest already.
        if (line := ", ".join(parts)) not in finding.lines:
            finding.lines.append(f"smallest: {line}")
    elif context.kernel.op.elements(failure.case.shape) > _MOST_UNSHRUNK_ELEMENTS:
        return
    if context.has_saved:
        return
    context.has_saved = True
    # If the folder cannot be written, the finding still stands.
    with contextlib.suppress(OSError):
        saved.save(context, failure.case, {name: decode(array) for name, array in failure.arrays.items()})


def run_with_reproducer(
    context: CheckContext, case: Case, conditions: Conditions, started: Started | None = None
) -> LaunchResult | None:
    """Launch a case as `CheckContext.run` does, and add a reproducer if the kernel writes where it must not."""
    earlier = len(context.findings)
    result = context.run(case, conditions, started)
    for finding in list(context.findings.values())[earlier:]:
        if finding.reason in STRAY_WRITES:
            probe = _fault_probe(context, finding.reason, Conditions(conditions.poison, layouts=conditions.layouts))
            add_reproducer(context, finding, Failure(case, finding.summary), probe)
        if finding.reason == "input-changed":
            finding.lines.append("if that is intended, name the input in overwritten=")
    return result


def _fault_probe(context: CheckContext, reason: str, conditions: Conditions) -> Probe:
    def probe(case: Case) -> Failure | None:
        try:
            context.harness.run(case.stored, case.shape, conditions)
        except KernelFaultError as fault:
            if fault.reason != reason:
                raise
            return Failure(case, str(fault))
        return None

    return probe


def _small_inputs(case: Case) -> list[str]:
    """Format each input that is small enough to read, as in "x=[1, -0]"."""
    inputs = case.input_set.op.inputs
    return [
        f"{name}=[{', '.join(_shown_with_sign(value, inputs[name].format) for value in array.ravel().tolist())}]"
        for name, array in case.input_set.values.items()
        if array.size <= _MOST_SHOWN_VALUES
    ]


def _shown_with_sign(value: float, format: Format) -> str:
    return "-0" if value == 0 and math.copysign(1, value) < 0 else shown(value, format)
