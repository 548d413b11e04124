"""Put gate 5's reply together: the device at hand, the target chips, and the kernels that nothing launches.

What reads images is imported late, since a run that names no chips reads none.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kernelgate._catalog import LIMIT_REASONS
from kernelgate._declare.builtin_controls import PREBUILT_TARGETS, with_prebuilt_image
from kernelgate._declare.declared import Declared
from kernelgate._declare.faults import ChipFault
from kernelgate._declare.kernel import Kernel
from kernelgate._declare.valid import ValidCode
from kernelgate._gates.gate import Bench
from kernelgate._gates.limits import device, metal, verifiers
from kernelgate._gates.limits.controls import why_chips_are_untraced
from kernelgate._gates.limits.unlaunched import add_unlaunched
from kernelgate._judge.check import CheckContext, GateResult
from kernelgate._judge.request import CheckReply, Request, Sibling
from kernelgate._launch.harness import KernelNames
from kernelgate.receipts._format.outcomes import Outcome, worst
from kernelgate.runners._api.device import Capability
from kernelgate.runners._chips.table import Chip
from kernelgate.runners._registry import METAL

if TYPE_CHECKING:
    from kernelgate._gates.limits.chips import ChipTrace

#: What a launcher was traced for: some chips, or the name of the backend whose device it ran on.
_TracedFor = tuple[Chip, ...] | str
#: What each kernel's variants launch. It outlasts a check, so that kernels that share a source are traced once each.
_LAUNCHED: weakref.WeakKeyDictionary[Kernel, dict[tuple[str, _TracedFor], KernelNames]] = weakref.WeakKeyDictionary()


def check(bench: Bench, kernel: Declared, request: Request, siblings: Sequence[Sibling]) -> CheckReply:
    """Check a kernel's launches on the device, if there is one, and against each target chip."""
    if isinstance(kernel, ValidCode):
        return verifiers.check(kernel, request, bench.heartbeat)
    limits = _Check(bench, kernel, request, siblings)
    if not request.targets.has_device:
        return limits.on_chips()
    reply = limits.on_device()
    if request.targets.chips and reply.result.outcome is not Outcome.NOT_APPLICABLE:
        reply = _joined(reply, limits.on_chips())
    return metal.with_record(reply, kernel)


class _Check:
    def __init__(self, bench: Bench, kernel: Kernel, request: Request, siblings: Sequence[Sibling]) -> None:
        self._bench = bench
        self._kernel = kernel
        self._request = request
        self._targets = request.targets
        self._siblings = siblings
        self._fault = kernel.fault_named(request.fault) if request.fault else None
        self._chip_fault = self._fault.chip if self._fault else ChipFault()

    def on_device(self) -> CheckReply:
        request, targets = self._request, self._targets
        reply = self._bench.on_device(self._kernel, request)
        if not _saw_all_launches(reply.result):
            return reply
        harness = self._bench.harness(self._kernel, request.variant, request.backend, request.fault)
        if targets.unlaunched and not targets.chips:
            add_unlaunched(reply.result, [harness], self._others(on_device=True), targets.unlaunched == "error")
        if Capability.INTEL_CARD in harness.device.capabilities:
            from kernelgate._gates.limits.intel import add_card

            add_card(reply.result, harness, targets.chips, self._chip_fault)
        if self._kernel.builds[request.backend].runner is METAL:
            metal.add_pipelines(reply.result, harness, self._chip_fault)
        return reply

    def on_chips(self) -> CheckReply:
        from kernelgate._gates.limits import chips

        if why := why_chips_are_untraced(self._kernel, self._request):
            return _not_run(self._targets.chips, why)
        if self._fault or self._targets.prebuilt:
            traces = self._trace_control()
        else:
            traces = self._trace(self._kernel, self._request.variant, self._targets.chips)
        harnesses = [trace.harness for trace in traces]
        result = chips.summarize(traces, self._chip_fault.rule)
        if _saw_all_launches(result) and not any(harness.cannot_load for harness in harnesses):
            add_unlaunched(result, harnesses, self._others(on_device=False), self._targets.unlaunched == "error")
        errors = [trace.context.launcher_error for trace in traces if trace.context.launcher_error]
        reply = CheckReply(result, cause=errors[0] if errors else None)
        for harness in harnesses:
            reply.add_code_of(harness)
        return reply

    def _trace(self, kernel: Kernel, variant: str, targets: tuple[Chip, ...]) -> list["ChipTrace"]:
        from kernelgate._gates.limits.chips import trace_chips

        request = replace(self._request, variant=variant, fault=None)
        traces = trace_chips(self._bench, kernel, kernel, request, targets)
        _LAUNCHED.setdefault(kernel, {})[variant, targets] = set().union(*(each.harness.launched for each in traces))
        return traces

    def _trace_control(self) -> list["ChipTrace"]:
        from kernelgate._gates.limits.chips import trace_chips

        kernel = self._kernel.planted(self._fault) if self._fault else self._kernel
        targets = self._targets.chips
        if self._targets.prebuilt:
            kernel = with_prebuilt_image(kernel, self._fault)
            targets = tuple(replace(chip, target=PREBUILT_TARGETS[chip.backend]) for chip in targets)
        targets = tuple(replace(chip, **self._chip_fault.row) for chip in targets)
        return trace_chips(self._bench, self._kernel, kernel, self._request, targets, self._chip_fault.usage)

    def _others(self, *, on_device: bool) -> Iterator[KernelNames]:
        """Yield what the other variants and the siblings launch: first what is known, then what costs a trace."""
        request = self._request
        untraced: list[tuple[Kernel, str, _TracedFor]] = []
        for other, chips in [Sibling(self._kernel, self._targets.chips), *self._siblings]:
            traced_for: _TracedFor = request.backend if on_device else chips or self._targets.chips
            for variant in other.variant_values:
                if (other, variant) == (self._kernel, request.variant):
                    continue
                if (launched := _LAUNCHED.get(other, {}).get((variant, traced_for))) is None:
                    untraced.append((other, variant, traced_for))
                else:
                    yield launched
        for other, variant, traced_for in untraced:
            if isinstance(traced_for, str):
                harness = self._bench.harness(other, variant, traced_for)
                device.run(CheckContext(harness, seed=0))
                harness.release()
                _LAUNCHED.setdefault(other, {})[variant, traced_for] = harness.launched
            else:
                self._trace(other, variant, traced_for)
            yield _LAUNCHED[other][variant, traced_for]


def _saw_all_launches(result: GateResult) -> bool:
    """Tell whether the launcher always reached its end, so that all that it launches is known."""
    return result.outcome is Outcome.PASS and all(finding.reason in LIMIT_REASONS for finding in result.findings)


def _not_run(chips: Sequence[Chip], why: str) -> CheckReply:
    rows = {chip.name: {"outcome": Outcome.NOT_RUN, "detail": why, "functions": {}} for chip in chips}
    return CheckReply(GateResult(Outcome.NOT_RUN, f"{', '.join(rows)}: {why}", figures={"chips": rows}))


def _joined(live: CheckReply, offline: CheckReply) -> CheckReply:
    """Join the device's reply and the chips'. The detail of the worse one comes first."""
    on_device, on_chips = live.result, offline.result
    seen = {(finding.reason, finding.summary) for finding in on_device.findings}
    outcome = worst([on_device.outcome, on_chips.outcome])
    details = [on_chips.detail, f"on the device, {on_device.detail}"]
    result = GateResult(
        outcome,
        "; ".join(details if on_chips.outcome is outcome else reversed(details)),
        on_device.findings + [each for each in on_chips.findings if (each.reason, each.summary) not in seen],
        figures=on_device.figures | on_chips.figures,
    )
    live.dependencies.add(offline.dependencies)
    files, images = offline.files | live.files, offline.images | live.images
    return replace(live, result=result, files=files, images=images, cause=live.cause or offline.cause)
