"""Gate 5 on a device: every launch that the launcher makes fits that device and the loaded kernel."""

import math
from typing import Any

from kernelgate._declare.options import Refused
from kernelgate._inputs.shapes import traced_shapes
from kernelgate._judge.check import CheckContext, Finding, GateResult
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._text import counted
from kernelgate.runners._api.device import Traced
from kernelgate.runners._api.limits import limit_faults
from kernelgate.runners._errors import KernelFaultError


def run(context: CheckContext) -> GateResult:
    """Trace the launcher at every shape, and check each launch against the device's limits."""
    kernel, harness = context.kernel, context.harness
    usage: dict[str, dict[str, Any]] = {}
    problems: dict[tuple[str, str], Finding] = {}
    launches = 0
    shapes = traced_shapes(kernel)
    if harness.why_no_launches is not None:
        # Such a trace runs the kernel. Served shapes go first, since a JIT compiler may specialise on the first shape.
        shapes.sort(key=lambda shape: shape not in kernel.served)
    for shape in shapes:
        if context.finished:
            break
        try:
            traced = harness.trace(shape)
        except (Refused, KernelFaultError) as error:
            context.note(error, shape)
            continue
        except MemoryError as error:
            context.unheld[kernel.describe(shape)] = str(error)
            continue
        where = kernel.describe(shape)
        if not traced and shape in kernel.served and harness.why_no_launches is None:
            context.add(no_launch(where))
        launches += len(traced)
        for launch in traced:
            usage[launch.name] = _with_launch(usage.get(launch.name, {}), launch)
            for fault in limit_faults(launch, harness.device.limits):
                problems.setdefault((launch.name, fault.reason), Finding.of(fault, where))
    if not launches and harness.why_no_launches:
        return context.report(Outcome.NOT_APPLICABLE, [harness.why_no_launches])
    parts = [launches_fit(launches), *map(describe_usage, usage, usage.values())]
    result = context.report(Outcome.PASS, parts, functions=usage)
    result.findings += problems.values()
    return result


def no_launch(where: str) -> Finding:
    return Finding("no-launch", "the launcher launches nothing", lines=[f"at {where}"])


def _with_launch(usage: dict[str, Any], launch: Traced) -> dict[str, Any]:
    """Update a function's resources with one more launch, keeping the most that any asks for."""
    resources = launch.resources
    registers = None if resources.registers is None else max(usage.get("registers") or 0, resources.registers)
    return {
        "threads": max(usage.get("threads", 0), math.prod(launch.geometry.threads)),
        "shared_bytes": max(usage.get("shared_bytes", 0), resources.shared_bytes + launch.geometry.shared_bytes),
        "registers": registers,
        "spill_bytes": max(usage.get("spill_bytes", 0), resources.spill_bytes),
    }


def launches_fit(count: int) -> str:
    return "1 launch fits" if count == 1 else f"{count} launches fit"


def describe_usage(name: str, usage: dict[str, Any]) -> str:
    """Put a function's resources in words."""
    registers = "" if usage["registers"] is None else f", {usage['registers']} registers"
    spills = f", {usage['spill_bytes']} bytes of spills and stack" if usage["spill_bytes"] else ""
    return f"{name}: {counted(usage['threads'], 'thread')}, {usage['shared_bytes']} shared bytes{registers}{spills}"
