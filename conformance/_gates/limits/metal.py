"""Gate 5 on a Mac: compare `pipelines=` with the compiled pipelines, since runs with no Mac trust that record."""

import json
from collections.abc import Mapping
from typing import Any

from kernelgate._declare.faults import ChipFault
from kernelgate._declare.kernel import Kernel
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import CheckReply
from kernelgate._launch.harness import Harness
from kernelgate._launch.image_harness import ImageHarness


def add_pipelines(result: GateResult, harness: Harness, planted: ChipFault) -> None:
    """Add a finding for each declared figure that promises too much, and record the measured figures."""
    assert isinstance(harness, ImageHarness)
    chip, declared = harness.device.info.chip, harness.kernel.pipelines
    measured: dict[str, Any] = {}
    for name, function in harness.functions().items():
        entry, actual = {**declared.get(name, {}), **planted.usage}, function.resources
        limits = entry.get("max_threads", {})
        limit = limits.get(chip) if isinstance(limits, Mapping) else limits
        if entry.get("shared_bytes", actual.shared_bytes) < actual.shared_bytes:
            summary = (
                f"{name} has {actual.shared_bytes} bytes of threadgroup memory; pipelines= says {entry['shared_bytes']}"
            )
            result.findings.append(Finding("image-mismatch", summary))
        if limit is not None and limit > actual.max_threads:
            summary = f"{name} takes {actual.max_threads} threads on this GPU; pipelines= says {limit}"
            result.findings.append(Finding("image-mismatch", summary))
        measured[name] = {"shared_bytes": max(actual.shared_bytes, entry.get("shared_bytes", 0))}
        if not isinstance(limits, Mapping):
            measured[name]["max_threads"] = min(limits, actual.max_threads)
        elif chip is not None:
            measured[name]["max_threads"] = {**limits, chip: actual.max_threads}
    result.figures["pipelines"] = measured


def with_record(reply: CheckReply, kernel: Kernel) -> CheckReply:
    """Print the `pipelines=` to declare in a check's detail and findings, unless it is declared already."""
    result, declared = reply.result, kernel.pipelines
    measured = result.figures.get("pipelines", {})
    if any(entry != declared.get(name) for name, entry in measured.items()):
        line = f"for runs with no Mac, declare pipelines={json.dumps({**declared, **measured})}"
        result.detail += f"; {line}"
        for finding in result.findings:
            finding.lines.append(line)
    return reply
