"""Which controls go with a check of gate 5, and how each is run."""

from collections.abc import Iterator
from dataclasses import replace

from kernelgate._declare.builtin_controls import chip_controls, host_code_controls
from kernelgate._declare.faults import CheckFeature, InjectedFault
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.gate import Attempt, Baseline, device_baselines
from kernelgate._judge.request import Request, Targets
from kernelgate.runners._api.runner import ChipTracing
from kernelgate.runners._chips.table import Chip, built_in
from kernelgate.runners._registry import HOST_CODE


def why_chips_are_untraced(kernel: Kernel, request: Request) -> str | None:
    """Say why the kernel's launches cannot be checked against its target chips here, if they cannot."""
    tracing = kernel.builds[request.backend].runner.chip_tracing
    if tracing is ChipTracing.NONE:
        return "a PyTorch or Triton kernel shows its launches only on a device; chips=[] checks that device alone"
    if tracing is ChipTracing.ON_DEVICE and not request.targets.has_device:
        return "host code shows its launches only on a device, and there is none here"
    return None


def baselines(kernel: Kernel, request: Request) -> Iterator[Baseline]:
    """Yield the runner's own baselines, and then those of the chips' rules, which serve every runner of a backend."""
    for baseline, own in device_baselines(kernel, request):
        assert isinstance(baseline, Kernel)
        yield Baseline(baseline, replace(own, targets=Targets(chips=_chips_of(baseline))))
    if request.targets.chips and not why_chips_are_untraced(kernel, request):
        is_recorded = kernel.builds[request.backend].runner is HOST_CODE
        for baseline in (*chip_controls(request.backend), *(host_code_controls() if is_recorded else ())):
            targets = Targets(has_device=False, chips=_chips_of(baseline))
            yield Baseline(baseline, replace(request, variant="", targets=targets))


def features(kernel: Kernel, request: Request) -> Iterator[CheckFeature]:
    """Yield what the project's settings add to a check."""
    if request.targets.chips:
        yield CheckFeature.TARGET_CHIPS
    if request.targets.unlaunched == "error":
        yield CheckFeature.UNLAUNCHED_IS_ERROR


def attempts(request: Request, fault: InjectedFault, is_builtin: bool) -> Iterator[Attempt]:
    """Yield a control's request, and for a chip's control, another that needs no compiler."""
    # Only the control for kernels that nothing launches may fail for those.
    unlaunched = None
    if fault.reason == "unlaunched":
        unlaunched = "error" if is_builtin else request.targets.unlaunched
    targets = replace(request.targets, unlaunched=unlaunched, prebuilt=fault.chip.needs_prebuilt_image)
    yield Attempt(replace(request, targets=targets))
    if is_builtin and not targets.has_device and not targets.prebuilt and fault.chip.has_prebuilt_image:
        note = " (in a prebuilt image, since no compiler here builds it)"
        yield Attempt(replace(request, targets=replace(targets, prebuilt=True)), note)


def _chips_of(baseline: Kernel) -> tuple[Chip, ...]:
    return tuple(built_in()[name] for name in baseline.chips or ())
