"""What came of one `kg.check`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from kernelgate._catalog import GATES
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.gate import Baseline
from kernelgate._judge.request import Probe, Request
from kernelgate._run.results import CheckResult, ControlResult
from kernelgate.receipts._format.outcomes import ACCEPTED, ControlOutcome
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._render.summary import failure_lines

# How a kernel fails at a shape that it was never meant for.
_OF_ANOTHER_SHAPE = {"launcher-error", "bad-output"}


@dataclass(repr=False)
class Report:
    """The result of each gate, and of the controls that show that it could have failed."""

    kernel: Kernel
    checks: dict[Request, CheckResult] = field(default_factory=dict)
    #: By a request that names the planted fault.
    controls: dict[Request, ControlResult] = field(default_factory=dict)
    #: What each of those controls planted, and in what.
    planted: dict[Request, tuple[Baseline, InjectedFault]] = field(default_factory=dict)
    #: The device that it ran on.
    probe: Probe = field(default_factory=Probe)

    @property
    def outcomes(self) -> dict[str, str]:
        """The outcome of each gate, by its name and then any variant's."""
        return {_name(request): str(result.outcome) for request, result in self.checks.items()}

    @property
    def has_passed(self) -> bool:
        are_red = all(result.outcome is ControlOutcome.RED for result in self.controls.values())
        return (
            bool(self.checks and self.controls)
            and are_red
            and all(each.outcome in ACCEPTED for each in self.checks.values())
        )

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))

    def _lines(self) -> Iterator[str]:
        for request, control in self.controls.items():
            if control.outcome is not ControlOutcome.RED:
                yield f"MISSED control {request.fault} of {_name(request)} on {request.backend}: {control.detail}"
                yield "  this run is void: it has not shown that the gate can fail"
        for request, result in sorted(self.checks.items(), key=lambda item: item[1].outcome in ACCEPTED):
            heading = f"{_name(request)} {self.kernel.name} on {request.backend}"
            if result.findings:
                yield from failure_lines(heading, result.findings)
            elif self.has_passed or result.outcome not in ACCEPTED:
                yield f"{result.outcome.upper()} {heading}: {result.detail}"
        reasons = {finding.reason for result in self.checks.values() for finding in result.findings}
        if reasons & _OF_ANOTHER_SHAPE and self.kernel.varied:
            operand, _, axis = next(iter(self.kernel.varied)).rpartition("_")
            served = self.kernel.describe(self.kernel.served[0])
            yield f"the example is at {served}, and these vary: {', '.join(self.kernel.varied)}"
            yield f'  to keep one at its size, declare dims={{("{operand}", {axis}): None}}'


def title_of(request: Request) -> str:
    """Name a check in a line of progress."""
    return f"gate {request.gate[-1]} of {len(GATES)} ({_name(request)})"


def _name(request: Request) -> str:
    return f"{GATES[request.gate].name} {request.variant}".strip()
