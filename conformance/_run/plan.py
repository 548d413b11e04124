"""What a pytest process means to run. Under xdist, each worker sends one to the controller."""

from msgspec import Struct

from kernelgate._declare.declared import Declared
from kernelgate._declare.faults import InjectedFault
from kernelgate._judge.request import Request
from kernelgate._provenance.records import PinnedContract, Tree
from kernelgate._run.results import ItemResult
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome
from kernelgate.receipts._format.predicate import DeviceRecord, RunProblem, Shard, UnusedBackend
from kernelgate.receipts._format.rows import UNREACHED, CheckRow, ControlRow

#: Why a backend is not run, in a run of nothing but calls of `kg.check`.
NO_CALL = "no test gave kg.check its tensors"


class Plan(Struct, kw_only=True):
    """A process's checks and controls, with all that a receipt says of them before they run."""

    #: The release of kernelgate that made it.
    version: str = ""
    #: Equal in two plans only if their processes see the same devices.
    host: str = ""
    #: Whether its process may have another checkout than the one that writes the receipt.
    is_remote: bool = False
    #: Whether `--kg-shard` or `--kg-changed` left out any selected check.
    is_narrowed: bool = False
    #: Each row says that the run ended before it.
    checks: list[CheckRow] = []
    controls: list[ControlRow] = []
    kernels: list[PinnedContract] = []
    devices: list[DeviceRecord] = []
    #: The index of the device of each check and control that does not run on its runner's usual one.
    spares: dict[str, int] = {}
    not_run: list[UnusedBackend] = []
    problems: list[RunProblem] = []
    shard: Shard | None = None
    tree: Tree | None = None

    @property
    def has_broken_source(self) -> bool:
        return any(problem.kind == "compile-error" for problem in self.problems)


class Call(Struct):
    """A test's call of `kg.check`. Nothing knows of it beforehand, so its plan comes with its results."""

    plan: Plan
    results: list[ItemResult]


def idle_backend(backend: str, why: str) -> RunProblem:
    """Return the problem of a backend that `--backend` names, and that has no check."""
    return RunProblem(kind="nothing-selected", message=f"--backend={backend}: {why}")


def check_name(request: Request) -> str:
    """Return what follows the kernel's id in a check's."""
    return "-".join(filter(None, (request.gate, request.backend, request.label)))


def planned_check(check_id: str, kernel_id: str, kernel: Declared, request: Request) -> CheckRow:
    """Return the row that the receipt has for a check until it has a result."""
    return CheckRow(
        id=check_id,
        gate=request.gate,
        backend=request.backend,
        runner=kernel.runner_name(request.backend),
        kernel=kernel_id,
        variant=request.label,
        outputs=dict.fromkeys(kernel.outputs, Outcome.NOT_RUN),
        outcome=Outcome.NOT_RUN,
        detail=UNREACHED,
        seconds=0.0,
        findings=[],
        figures={},
        facts={},
    )


def planned_control(control_id: str, request: Request, runner: str, fault: InjectedFault) -> ControlRow:
    """Return the row that the receipt has for a control until it has a result."""
    return ControlRow(
        id=control_id,
        gate=request.gate,
        backend=request.backend,
        runner=runner,
        planted=fault.reason,
        outcome=ControlOutcome.NOT_RUN,
        detail=UNREACHED,
        seconds=0.0,
    )
