"""The pytest plugin. It loads in every run of an environment, so it imports little until it finds a kernel.

It does nothing in a run that selects no kernel and is given none of its options.

## Outcomes

Each output has an outcome of its own, and the check takes the worst. If the device or the host cannot hold one shape,
the others still run, and a fault at one of those still fails.

An incomplete run exits 0 only if an unexpired waiver in the working tree's policy covers each check that is unproven or
not run, and each kernel of a skipped file. The summary prints a waiver to start from. Nothing waives a control that a
passing check needs. A failure is kept, so `--reruns` cannot turn a flaky kernel green.

A backend that `--backend` names must have a selected kernel, and a device unless only gate 5 is selected and it has
target chips. By default, the first device is used, and GPUs come before CPUs.

## Backends with no device

With no GPU, a CUDA kernel gets one of these:

- With no target chips, it gets no check on `cuda`, but its source is compiled. The run fails if no other check ran.
- With target chips and a source for a device at hand, it gets gate 5 on `cuda`, and the run can pass.
- With target chips and no such source, it gets gate 5, and gates 1 to 4 are not run. The run is incomplete, unless it
  selects `-m gate5`.

A kernel never passes with a source that could be compiled here and does not compile. Where no selected check builds
one, even with `--backend`, pytest gives it to NVRTC, nvcc, ptxas, clang or ocloc, or reads it if it is a ready image.
It fails the run if it compiles for none of the known chips, `sm_90a` and its like included. A source whose compiler or
headers are not on this machine is left to one that has them. So is a kernel with no check here, under `-k` or
`--backend`.

## The worker and the cache

Checks run in a second pytest process, which collects your files as the first did. A crash, a hang or an illegal address
fails that check alone, with the last 8,000 bytes that the process printed, and a new worker takes the rest. With
`--pdb`, an exception in a launcher stops there. A worker keeps the images and `setup=` results of its latest 16 to 32
kernels and variants, and makes an earlier one's again if it returns to it. With `--kg-in-process`, a launcher that
calls `os._exit` chooses pytest's exit status.

The cache's key covers the source, its headers, the options, the compiler's environment variables, the compiler and the
device. A source whose headers are not all known is never cached, by a driver either. Nor do we keep one with an option
such as `-isystem`, or a `-I` that follows another option in its string.

## Endings and output

After SIGINT, SIGTERM, SIGHUP or SIGQUIT, further signals are ignored for ten seconds while the run writes its receipt.
If its output is closed, as by `| head`, a run goes on in silence to its true verdict. A full disk blames no kernel.
Disk space for the receipt is reserved from the start of a run. If it still cannot be written, pytest fails. The process
that runs checks is killed with all its children as soon as its pytest ends, even by SIGKILL.

Text from a compiler, an exception or a file's name cannot steer a terminal or a CI runner: in pytest's report, a
leading `::` and each `##[`, `##vso[` or `##teamcity[` is broken up by a space.
"""

import contextlib
import sys
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from kernelgate._catalog import GATES, REGISTRY
from kernelgate._plugin import options
from kernelgate._plugin.calls import watcher
from kernelgate._plugin.collected import STARTED, is_contract_file, mentions_kernelgate, reads_of, uses_kernelgate
from kernelgate._plugin.recorder import Recorder
from kernelgate._plugin.state import STATE, RunState

_HAS_STARTED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add(parser)
    # From a wheel, pytest would parse all our modules again for their assertions, which takes seconds without a cache.
    with contextlib.suppress(AttributeError):
        hook: Any = pluginmanager.rewrite_hook
        hook._must_rewrite.discard("kernelgate")
    # No hook comes earlier, and a mistake in an option or a conftest.py may end the run before the next.
    if isinstance(config := pluginmanager.get_plugin("pytestconfig"), pytest.Config):
        options.withdraw_receipt(config)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    early_config.stash[STARTED] = time.time()
    # With no worker, only this process can see what a conftest.py reads.
    is_in_process = getattr(early_config.known_args_namespace, "kg_in_process", False)
    try:
        with reads_of(early_config).listening(is_foreign=False) if is_in_process else contextlib.nullcontext():
            yield
    except KeyboardInterrupt:
        if options.WITHDRAWN not in early_config.stash:
            raise
        raise SystemExit(pytest.ExitCode.INTERRUPTED) from None
    options.add_short_forms(parser, args)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not config.getoption("kg_torchrun"):
        return None
    from kernelgate._plugin.torchrun import join_job

    return join_job(config)


def pytest_configure(config: pytest.Config) -> None:
    for gate in GATES.values():
        config.addinivalue_line("markers", f"{gate.marker}: kernelgate's {gate.name} gate: {gate.question}")
    state = config.stash[STATE] = RunState(config)
    config.pluginmanager.register(state.collection)
    config.pluginmanager.register(state.variables)
    config.pluginmanager.register(watcher)
    options.settle_receipt(config, is_ours=not state.is_xdist_worker)
    if options.any_given(config) and not state.is_xdist_worker:
        from kernelgate._plugin.startup import check_options, find_changes

        check_options(config)
        state.changes = find_changes(config)
    config.pluginmanager.register(Recorder(config))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: Sequence[Any]) -> None:
    from kernelgate._plugin.xdist.controller import Controller

    config.pluginmanager.register(Controller(config, specs))


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    if not is_contract_file(file_path) or parent.session.isinitpath(file_path):
        return None
    patterns = parent.config.getini("python_files")
    if any(file_path.match(pattern) for pattern in patterns) or not uses_kernelgate(file_path, parent.config):
        return None
    return pytest.Module.from_parent(parent, path=file_path)


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Start the worker before the first file of declarations is imported. It would import PyTorch only after us."""
    config, path = collector.config, collector.path
    if not isinstance(collector, pytest.Module) or not is_contract_file(path) or _HAS_STARTED in config.stash:
        return
    is_alone = not (config.stash[STATE].is_xdist_worker or getattr(config.option, "kg_is_child", False))
    if is_alone and not options.runs_nothing(config.option) and mentions_kernelgate(path):
        from kernelgate._plugin.children import starting

        config.stash[_HAS_STARTED] = True
        if starting.uses_worker(config):
            processes = starting.start_processes(config, path)
            from kernelgate._plugin.executor import CheckExecutor

            CheckExecutor.of(config).take_over(processes)


def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> list[pytest.Collector] | None:
    if name != REGISTRY:
        return None
    from kernelgate._plugin.planner import Planner

    return Planner.of(collector.config).kernel_nodes(collector, obj.values())


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Report a mistake in a declaration as one line, without a traceback."""
    report = yield
    errors = sys.modules.get("kernelgate.references._errors")
    caught = getattr(getattr(report, "call", None), "excinfo", None)
    if errors is not None and caught is not None and isinstance(caught.value, errors.DeclarationError):
        entries = [entry for entry in caught.traceback if entry.name == "<module>"] or caught.traceback
        report.longrepr = f"{Path(entries[-1].path).name}:{entries[-1].lineno + 1}: {caught.value}"
    return report


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (path := config.getoption("kg_replay_plan")) is not None:
        from kernelgate._plugin.selection import keep_only, replayed

        keep_only(config, items, replayed(items, Path(path)))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> Generator[None, None, None]:
    yield
    if _needs_receipt(session):
        from kernelgate._plugin.finish import finish_run

        finish_run(session)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(config: pytest.Config, terminalreporter: pytest.TerminalReporter) -> None:
    if lines := config.stash[STATE].summary:
        terminalreporter.section("kernelgate")
        for line in lines:
            terminalreporter.write_line(line)


def _needs_receipt(session: pytest.Session) -> bool:
    """Tell whether the run was meant to check kernels, whether or not it did."""
    config, state = session.config, session.config.stash[STATE]
    if state.is_xdist_worker or options.runs_nothing(config.option):
        return False
    if state.calls:
        return True
    if options.any_given(config) or any(plan.checks or plan.has_broken_source for plan in state.plans.values()):
        return True
    contract_files = [
        report
        for report in state.collection.uncollected
        if is_contract_file(Path(report.fspath)) and state.collection.is_ours(report)
    ]
    if any(report.failed for report in contract_files):
        return True
    if session.testscollected == 0:
        return bool(state.plans or contract_files)
    # No kernel was selected, and other tests were. That is no mistake, unless a skip made it so.
    skipped = any(report.skipped and state.collection.is_ours(report) for report in state.collection.uncollected)
    if not skipped or config.getoption("keyword") or config.getoption("markexpr"):
        return False
    from kernelgate._plugin.waiving import Waiving

    return any(Waiving(config.rootpath, state.collection).unwaived_files())
