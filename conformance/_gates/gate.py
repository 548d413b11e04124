"""The record that describes a gate. The checker and the plugin know gates only through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from kernelgate._catalog import GateInfo
from kernelgate._declare.builtin_controls import runner_controls
from kernelgate._declare.declared import Declared
from kernelgate._declare.faults import CheckFeature, InjectedFault
from kernelgate._declare.kernel import Kernel
from kernelgate._judge.check import CheckContext, GateResult
from kernelgate._judge.request import CheckReply, Request, Sibling, Targets
from kernelgate._launch.harness import Harness
from kernelgate._launch.heartbeat import Heartbeat


class Bench(Protocol):
    """What a gate may ask of the `Checker` that runs it."""

    heartbeat: Heartbeat

    def harness(self, kernel: Kernel, variant: str, backend: str, fault: str | None = None) -> Harness:
        """Return a kernel's harness on the device at hand."""

    def on_device(self, kernel: Kernel, request: Request) -> CheckReply:
        """Call the gate's `run` on the device at hand."""


class Baseline(NamedTuple):
    """A kernel whose controls go with a check, and the request that checks it without a fault."""

    kernel: Declared
    request: Request


class Attempt(NamedTuple):
    """One way to run a control, and what its detail then adds."""

    request: Request
    note: str = ""


def _on_device(bench: Bench, kernel: Declared, request: Request, siblings: Sequence[Sibling]) -> CheckReply:
    assert isinstance(kernel, Kernel)
    return bench.on_device(kernel, request)


def device_baselines(kernel: Kernel, request: Request) -> Iterator[Baseline]:
    """Yield the baselines of the kernel's own runner, if the check has a device."""
    if request.targets.has_device:
        for baseline in runner_controls(kernel.builds[request.backend].runner, request.backend):
            variant = next(iter(baseline.variant_values))
            yield Baseline(baseline, replace(request, variant=variant, targets=Targets()))


def _no_features(kernel: Kernel, request: Request) -> Iterable[CheckFeature]:
    return ()


def _one_attempt(request: Request, fault: InjectedFault, is_builtin: bool) -> Iterable[Attempt]:
    return [Attempt(request)]


@dataclass(frozen=True)
class Gate:
    """A gate: how it checks a kernel, and which controls show that it can fail."""

    info: GateInfo
    #: Checks a kernel on a device.
    run: Callable[[CheckContext], GateResult]
    #: The same under a sanitizer, if `--kg-deep` adds such a check to this gate.
    run_sanitized: Callable[[CheckContext], GateResult] | None = None
    #: Answers a whole request. That is `run`, unless the gate checks more than the device at hand.
    check: Callable[[Bench, Declared, Request, Sequence[Sibling]], CheckReply] = _on_device
    #: Lists the built-in baselines for a check.
    baselines: Callable[[Kernel, Request], Iterable[Baseline]] = device_baselines
    #: Lists what a check has that a control may need.
    features: Callable[[Kernel, Request], Iterable[CheckFeature]] = _no_features
    #: Lists the ways to run a control, given its baseline's request. Each is tried if the one before could not run.
    attempts: Callable[[Request, InjectedFault, bool], Iterable[Attempt]] = _one_attempt
    #: Whether it may pass without a build that failed, so that a full disk could hide a fault from it.
    has_optional_builds: bool = False
