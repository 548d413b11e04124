"""The pytest nodes: a collector for each kernel, and a test for each check and each control."""

import contextlib
import hashlib
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import pytest

from kernelgate._catalog import GATES
from kernelgate._declare.declared import Declared
from kernelgate._declare.faults import CheckFeature, InjectedFault
from kernelgate._gates.gate import Baseline
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.request import CheckReply, Request, Settings
from kernelgate._plugin.collected import cause_of
from kernelgate._plugin.placement import CheckPlacement
from kernelgate._run.controls import BUILTIN_CONTROL, control_name
from kernelgate._run.full_disk import FullDiskError, refuse_if_disk_is_full
from kernelgate._run.outcomes import resolve_control, resolve_outcome, resolve_reply
from kernelgate._run.plan import check_name, planned_check, planned_control
from kernelgate._run.receipt_builder import state_folder
from kernelgate._run.results import CheckResult, ControlResult
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._format.rows import OWN_CONTROL, CheckRow, ControlRow
from kernelgate.receipts._progress import Status
from kernelgate.receipts._render.summary import failure_lines

_Result = TypeVar("_Result", CheckResult, ControlResult)


class Executor(Protocol):
    """What the nodes need to run their checks."""

    settings: Settings
    placement: CheckPlacement
    #: The resolved check of each baseline, which all the controls planted in it share.
    baselines: dict[Baseline, CheckResult]

    @property
    def has_worker(self) -> bool: ...

    def showing(
        self, title: str, watch: Callable[[], Status] | None = None
    ) -> contextlib.AbstractContextManager[None]: ...

    def why_not_run(self, kernel: Declared, request: Request) -> str | None: ...

    def check(self, kernel: Declared, request: Request) -> CheckReply: ...


class Ahead(Protocol):
    """What the nodes need of a `Lookahead`, which may start a test's work before pytest comes to it."""

    def result_of(self, item: "GateItem[Any]") -> Any: ...

    def status(self, item: "GateItem[Any]") -> Status: ...


class KernelNode(pytest.Collector):
    """A declaration, whose children are its checks."""

    def __init__(self, *, kernel: Declared, executor: Executor, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel = kernel
        self._executor = executor
        #: Whether pytest asked for its checks, and no backend here has any.
        self.has_no_checks = False
        # Marks below the decorator land on the launcher. Those above it land on the kernel.
        marks = [*getattr(getattr(kernel, "launcher", None), "pytestmark", ()), *getattr(kernel, "pytestmark", ())]
        self.own_markers.extend(marks)
        self.keywords.update({mark.name: mark for mark in marks})

    def collect(self) -> Iterator["CheckItem"]:
        placement = self._executor.placement
        self.has_no_checks = not placement.backends(self.kernel)
        for backend in placement.backends(self.kernel):
            for variant in self.kernel.variant_values:
                for request in placement.requests(self.kernel, backend, variant):
                    yield CheckItem.from_parent(
                        self, name=check_name(request), kernel=self.kernel, request=request, executor=self._executor
                    )


class GateItem(pytest.Item, Generic[_Result]):
    """What checks and controls have in common."""

    _result_type: type[_Result]
    ahead: Ahead | None = None

    def __init__(self, *, kernel: Declared, request: Request, executor: Executor, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel = kernel
        self.request = request
        self.gate, self.backend, self.variant = request.gate, request.backend, request.label
        self.runner = kernel.runner_name(request.backend)
        self._executor = executor
        self._result: _Result | None = None
        self.add_marker(request.gate)

    @property
    def is_builtin(self) -> bool:
        """Whether it is one of kernelgate's own controls, which belong to no kernel of the project."""
        return self.parent is self.session

    def result_for(self, report: pytest.TestReport) -> _Result:
        """Return its result, or say from pytest's report why it has none."""
        if self._result is not None:
            return self._result
        return self._result_type.not_run(cause_of(report) or "pytest did not run it")

    def runtest(self) -> None:
        # A failure is kept, so that a rerun cannot turn a flaky kernel green.
        if self._result is None or not self._result.is_failure:
            ahead = self.ahead
            with self._executor.showing(self.title, partial(ahead.status, self) if ahead else None):
                self._result = (ahead and ahead.result_of(self)) or self.run_on(self._executor)
        self._conclude(self._result)

    def run_on(self, executor: Executor) -> _Result:
        """Do the test's work with some executor's worker, and return its result."""
        started = time.monotonic()
        try:
            result = self._run(executor)
        except FullDiskError as error:
            result = self._result_type.not_run(str(error))
            result.is_disk_full = True
        result.seconds = round(time.monotonic() - started, 3)
        return result

    @property
    def title(self) -> str:
        return f"{self.kernel.name} {self.name}"

    def _run(self, executor: Executor) -> _Result:
        raise NotImplementedError

    def _conclude(self, result: _Result) -> None:
        """Tell pytest the outcome, by raising unless it is a pass."""
        raise NotImplementedError

    def _skip(self, result: _Result) -> None:
        raise pytest.skip.Exception(printable(f"{result.outcome}: {result.detail}"), _use_item_location=True)

    def _ask(self, executor: Executor, request: Request) -> CheckReply:
        reply = executor.check(self.kernel, request)
        self.add_report_section("call", "worker", printable(reply.output))
        refuse_if_disk_is_full(reply, GATE_RECORDS[self.gate])
        return reply


class CheckItem(GateItem[CheckResult]):
    """One gate, on one variant of a kernel and one backend."""

    _result_type = CheckResult
    #: The exception in its launcher, for `--pdb` to stop at.
    _cause: BaseException | None = None

    @property
    def kernel_id(self) -> str:
        assert self.parent is not None
        return self.parent.nodeid

    def planned_row(self) -> CheckRow:
        """Return the row that the receipt has for it until it has a result."""
        return planned_check(self.nodeid, self.kernel_id, self.kernel, self.request)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.kernel.line - 1, f"{self.kernel.name}::{self.name}"

    @property
    def _saved_failure(self) -> Path:
        readable = re.sub(r"[^\w.-]", "_", f"{self.kernel.name}-{self.name}", flags=re.ASCII)[:100]
        unique = hashlib.sha256(self.nodeid.encode()).hexdigest()[:6]
        return state_folder(self.config.rootpath) / "failures" / f"{readable}-{unique}.npz"

    def _run(self, executor: Executor) -> CheckResult:
        if why := executor.why_not_run(self.kernel, self.request):
            return CheckResult.not_run(why)
        saved = None if self.request.sanitized else str(self._saved_failure)
        reply = self._ask(executor, replace(self.request, saved_failure=saved))
        if self.config.getoption("usepdb"):
            self._cause = reply.cause
        return resolve_reply(self.kernel, self.request, reply)

    def _conclude(self, result: CheckResult) -> None:
        if result.outcome == Outcome.FAIL:
            if self._cause is not None:
                raise self._cause
            pytest.fail(printable("\n".join(self._failure_lines(result))), pytrace=False)
        if result.outcome == Outcome.KNOWN:
            pytest.xfail(printable(f"known: {result.detail}"))
        if result.outcome != Outcome.PASS:
            self._skip(result)

    def _failure_lines(self, result: CheckResult) -> Iterator[str]:
        subject = f"{self.kernel.name} {self.variant}".strip()
        yield from failure_lines(f"{GATES[self.gate].name} {subject} on {self.backend}", result.findings)
        if self._saved_failure.is_file():
            yield f"  saved: {os.path.relpath(self._saved_failure, self.config.invocation_params.dir)}"
        yield f"  again: {self._command()}"

    def _command(self) -> str:
        """Write the command that runs this check alone."""
        settings = self._executor.settings
        target = f"{os.path.relpath(self.path, self.config.invocation_params.dir)}::{self.kernel.name}::{self.name}"
        flags = [f"--kg-seed={settings.seed}", *(f"--kg-device={choice}" for choice in settings.devices)]
        index = self._executor.placement.index(self.runner, self.backend)
        if settings.worker_index and index and self.request.spare is None:
            flags.append(f"--kg-device={self.backend}={index}")
        if settings.deep_seconds is not None:
            flags.append("--kg-deep")
        return shlex.join(["pytest", target, *flags])


class ControlItem(GateItem[ControlResult]):
    """One fault, planted in a baseline. It passes when the gate detects the fault and passes the baseline."""

    _result_type = ControlResult
    _fault: InjectedFault

    @classmethod
    def planted(
        cls, parent: pytest.Collector, executor: Executor, baseline: Baseline, fault: InjectedFault, runner: str
    ) -> "ControlItem":
        """Make the test. A user's control stands under its kernel, and so shares its marks.

        `runner` is that of the checks that it vouches for.
        """
        kernel, request = baseline.kernel, replace(baseline.request, is_control=True)
        name = control_name(baseline, fault, runner)
        is_own = isinstance(parent, KernelNode)
        if request.spare is not None and not is_own:
            name += f"-device{request.spare}"
        nodeid = f"{parent.nodeid}{OWN_CONTROL}{name}" if is_own else BUILTIN_CONTROL + name
        item = cls.from_parent(parent, name=name, nodeid=nodeid, kernel=kernel, request=request, executor=executor)
        item._fault, item.runner = fault, runner
        return item

    @property
    def kills_worker(self) -> bool:
        return CheckFeature.WORKER in self._fault.needs

    def planned_row(self) -> ControlRow:
        """Return the row that the receipt has for it until it has a result."""
        return planned_control(self.nodeid, self.request, self.runner, self._fault)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.config.rootpath / self.nodeid.partition("::")[0], 0, self.name

    @property
    def title(self) -> str:
        return f"control {self.name}"

    def _run(self, executor: Executor) -> ControlResult:
        for request, note in GATE_RECORDS[self.gate].attempts(self.request, self._fault, self.is_builtin):
            baseline = self._baseline(executor, request)
            faulty = self._ask(executor, replace(request, fault=self._fault.name))
            result = resolve_control(self._fault, baseline, faulty.result)
            result.detail += note
            if result.outcome != ControlOutcome.NOT_RUN:
                break
        return result

    def _baseline(self, executor: Executor, request: Request) -> CheckResult:
        """Check the kernel without its fault, unless another control has."""
        baselines, key = executor.baselines, Baseline(self.kernel, request)
        if key not in baselines:
            result = self._ask(executor, request).result
            baselines[key] = resolve_outcome(self.kernel.baseline, self.gate, self.backend, result)
        return baselines[key]

    def _conclude(self, result: ControlResult) -> None:
        if result.outcome == ControlOutcome.NOT_RUN:
            self._skip(result)
        if result.outcome != ControlOutcome.RED:
            heading = f"MISSED control {self._fault.name} of {GATES[self.gate].name} on {self.backend}: {result.detail}"
            log = (result.log or "").splitlines()
            lines = (heading, *log, "this run is void: it has not shown that the gate can fail")
            pytest.fail(printable("\n  ".join(lines)), pytrace=False)
