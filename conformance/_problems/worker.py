"""The worker of `kernelgate check`, and the only process that imports the solution."""

import functools
import gc
import importlib
import sys
from collections.abc import Sequence
from dataclasses import replace

from kernelgate._collector import collector_paused
from kernelgate._declare.builtin_controls import runner_controls
from kernelgate._declare.kernel import Kernel
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import CheckReply, Request
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._problems import files
from kernelgate._problems.job import SolutionSettings
from kernelgate._problems.problem import SOLUTION_NAME, Problem, reason_of
from kernelgate._run.checker import Checker
from kernelgate._run.worker import attach, serve
from kernelgate.references._errors import DeclarationError
from kernelgate.references._torch.reference import TorchOp
from kernelgate.runners._drivers.torch import process

_CHANGED = "importing or running the solution changes what Model computes; it must not patch PyTorch"


class _Server:
    """Answers a `Worker`, which names each kernel by its file and its name."""

    def __init__(self, settings: SolutionSettings, heartbeat: Heartbeat) -> None:
        self._settings = settings
        self._checker = Checker(settings, heartbeat, is_worker=True)
        self.probe = self._checker.probe

    def check(self, file: str, name: str, request: Request, siblings: Sequence[object]) -> CheckReply:
        kernel = self._kernel
        if isinstance(kernel, Kernel) and not request.is_control and kernel.op.digest != request.digest:
            kernel = Finding("launcher-error", _CHANGED)
        if isinstance(kernel, Finding):
            return CheckReply(GateResult.failure(kernel), must_restart=True)
        if request.is_control:
            baselines = runner_controls(kernel.builds[request.backend].runner, request.backend)
            reply = self._checker.check(next(each for each in baselines if each.name == name), request)
        else:
            reply = self._checker.check(kernel, request)
            if not reply.result.findings and self._has_other_reference(kernel):
                reply.result = GateResult.failure(Finding("launcher-error", _CHANGED))
        reply.cause = None  # To read the solution's exception, the command would have to import it.
        return reply

    def declare(self) -> None:
        self._kernel  # noqa: B018

    @functools.cached_property
    def _kernel(self) -> Kernel | Finding:
        """The solution's declaration, or why there is none."""
        job, path = self._settings.job, self._settings.solution
        sys.path.append(str(path.absolute().parent))
        try:
            with self._checker.heartbeat.working(f"while importing {path.name} and making its {SOLUTION_NAME}"):
                problem = Problem(job)
                solution = files.load(path, "kernelgate_solution", job.scaled)
                kernel = problem.declare(problem.instance(getattr(solution, SOLUTION_NAME)))
        except DeclarationError as error:
            return Finding("launcher-error", reason_of(error))
        except BaseException as error:
            summary, _, log = files.explain(error, path).partition("\n")
            return Finding("launcher-error", summary, log=log)
        return kernel

    def _has_other_reference(self, kernel: Kernel) -> bool:
        """Trace the reference again, since each new shape is traced with whatever the solution has done to PyTorch."""
        assert isinstance(kernel.op, TorchOp)
        try:
            return replace(kernel.op, traces={}).digest != kernel.op.digest
        except DeclarationError:
            return True


def main() -> None:
    connection, heartbeat = attach()
    process.watch_from_import()
    # Tracing needs this slow import, which the command is making too.
    with collector_paused():
        importlib.import_module("torch._dynamo")
    gc.freeze()
    server = _Server(connection.recv(), heartbeat)
    serve(connection, functools.partial(getattr, server))


if __name__ == "__main__":
    main()
