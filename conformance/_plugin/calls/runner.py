"""Run the calls of `kg.check` that tests make, and record them when pytest reports on the test."""

import sys
from collections.abc import Callable, Generator
from typing import NamedTuple

import pytest

from kernelgate._check import run
from kernelgate._check.report import Report
from kernelgate._declare.kernel import Kernel
from kernelgate._plugin.calls.negative import is_within_raises
from kernelgate._plugin.calls.records import CallRecords
from kernelgate._plugin.collected import reads_of
from kernelgate._plugin.progress import display_of
from kernelgate._plugin.state import CALLS_ATTRIBUTE, STATE
from kernelgate.receipts._format.records import to_json

_RUNNER = pytest.StashKey["CallRunner"]()


class _PendingCall(NamedTuple):
    """A call that is not yet on a test's report. Its `outcome` is the error, if it never came to a result."""

    item: pytest.Item
    function: object
    outcome: Report | str
    is_negative: bool


class CallRunner:
    """The hooks of a process in which a test has called `kg.check`."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._state = config.stash[STATE]
        self._records = CallRecords(config)
        self._pending: list[_PendingCall] = []

    @classmethod
    def of(cls, config: pytest.Config) -> "CallRunner":
        """Return the run's runner, registering it when first asked."""
        if _RUNNER not in config.stash:
            config.stash[_RUNNER] = cls(config)
            config.pluginmanager.register(config.stash[_RUNNER])
        return config.stash[_RUNNER]

    def run(self, item: pytest.Item, function: object, declare: Callable[[], Kernel]) -> Report:
        """Declare and check a test's kernel with the run's seed. `function` is the kernel as the test gave it."""
        __tracebackhide__ = True
        is_negative = is_within_raises(sys._getframe())
        try:
            with reads_of(self._config).listening(is_foreign=False):
                report = run.declare_and_run(declare, self._state.seed, display_of(self._config))
        except Exception as error:
            self._pending.append(_PendingCall(item, function, str(error) or type(error).__name__, is_negative))
            raise
        self._pending.append(_PendingCall(item, function, report, is_negative))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._record(report)
        return report

    def _record(self, report: pytest.TestReport) -> None:
        pending, self._pending, calls = self._pending, [], []
        for each in pending:
            # If the test fails, `raises` may have let the exception through.
            if not (each.is_negative and report.passed):
                calls.append(self._records.of(each.item, each.function, each.outcome))
        if not self._state.is_xdist_worker:
            for call in calls:
                self._state.add_call(call)
        elif calls:
            setattr(report, CALLS_ATTRIBUTE, [to_json(call) for call in calls])
