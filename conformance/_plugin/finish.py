"""End a run: write its receipt, set its exit status, and word its summary."""

import os
from pathlib import Path

import pytest
from msgspec import UNSET

from kernelgate._plugin import options
from kernelgate._plugin.collected import cause_of
from kernelgate._plugin.receipt_file import receipt_path, write_receipt
from kernelgate._plugin.state import STATE, RunState
from kernelgate._plugin.waiving import Waiving
from kernelgate._run.receipt_builder import ReceiptBuilder
from kernelgate.receipts._format.outcomes import Verdict
from kernelgate.receipts._format.predicate import MODULE_SKIPPED, Predicate, Selection
from kernelgate.receipts._format.statement import Statement
from kernelgate.receipts._render.ranking import ranking_lines
from kernelgate.receipts._render.summary import blocker_lines, by_cause, summary_lines
from kernelgate.receipts._render.table import render_table
from kernelgate.receipts._text import abridged_lines

_SHOWN_BLOCKERS = 20


def finish_run(session: pytest.Session) -> None:
    """Write the receipt, and make pytest's exit status agree with its verdict."""
    config, state = session.config, session.config.stash[STATE]
    waiving = Waiving(config.rootpath, state.collection)
    builder, selection = _gather(config, state, waiving), _selection(config, state)
    statement = builder.statement(state.seed, selection, state.started)
    has_remote_plans = any(plan.is_remote for plan in (*state.plans.values(), *(call.plan for call in state.calls)))
    if has_remote_plans and (differing := _files_that_differ_here(statement, config.rootpath)):
        for name in differing:
            builder.add_problem("changed", f"{name} is not the same here as on the hosts that ran the checks")
        statement = builder.statement(state.seed, selection, state.started)
    predicate = statement.predicate
    state.reserved_space.close()
    path = receipt_path(config, state.started)
    failure = write_receipt(statement, path)
    objections = waiving.objections(predicate) if predicate.verdict == Verdict.INCOMPLETE else []
    if failure or objections or predicate.verdict in (Verdict.FAIL, Verdict.VOID):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
    elif session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
        session.exitstatus = pytest.ExitCode.OK  # A shard, or a change, that got no kernel.
    nearby = os.path.relpath(path, config.invocation_params.dir)
    is_named_in_full = os.path.isabs(config.getoption("kg_receipt") or "") and nearby.startswith("..")
    written = f"receipt: {path if is_named_in_full else nearby} ({predicate.verdict})"
    state.summary = [*state.notes, *_summary(config, predicate), *(objections or waiving.waivers.in_use())]
    state.summary.append(failure or written)


def _gather(config: pytest.Config, state: RunState, waiving: Waiving) -> ReceiptBuilder:
    """Hand the run's plans, results and problems to a receipt builder."""
    builder = ReceiptBuilder(config.rootpath, state.plans, state.collection.tree, state.calls)
    for worker, item in state.results:
        builder.record(worker, item.id, item.result)
    for report in state.collection.uncollected:
        if report.failed:
            builder.add_problem("collection-error", f"{report.nodeid} could not be collected: {cause_of(report)}")
        elif waiving.skipped_files(report):
            builder.add_problem(MODULE_SKIPPED, f"{report.nodeid} was skipped as a whole: {cause_of(report)}")
    for interruption in state.interruptions:
        builder.add_problem("interrupted", interruption)
    return builder


def _selection(config: pytest.Config, state: RunState) -> Selection:
    return Selection(
        paths=[str(argument) for argument in config.args],
        markers=config.getoption("markexpr"),
        keywords=config.getoption("keyword"),
        backends=options.named_backends(config),
        deep=config.getoption("kg_deep"),
        devices=config.getoption("kg_device") or [],
        timeout=config.getoption("kg_timeout"),
        deep_seconds=config.getoption("kg_deep_seconds"),
        changed=state.changes.base if state.changes else UNSET,
    )


def _files_that_differ_here(statement: Statement, root: Path) -> list[str]:
    """Compare a receipt's files with this checkout's. It names this commit, so other hosts must have had the same."""
    from kernelgate._verify.freshness import check_freshness
    from kernelgate._verify.receipt import Receipt

    receipt = Receipt("the receipt", statement, root=root.resolve())
    check_freshness([receipt])
    return [problem.subject for problem in receipt.problems]


def _summary(config: pytest.Config, predicate: Predicate) -> list[str]:
    """Word the table of outcomes, the failing kernels, what else keeps the run from passing, and the totals."""
    lines = []
    if predicate.checks:
        writer = config.get_terminal_writer() if config.pluginmanager.has_plugin("terminalreporter") else None
        width, colour = (writer.fullwidth, writer.hasmarkup) if writer else (100, False)
        lines += [*render_table(predicate, width, colour=colour).splitlines(), ""]
    if config.get_verbosity() > 0:
        lines += [f"{check.id}: {check.outcome}: {check.detail}" for check in predicate.checks]
    idle = by_cause((each.name, each.not_run) for each in predicate.contracts().values() if each.not_run)
    lines += [f"not run: {names}: {why}" for names, why in idle]
    lines += [f"FAIL {line}" for line in ranking_lines(predicate)]
    found = [f"{blocker.verdict.upper()} {line}" for blocker, line in blocker_lines(predicate).items()]
    lines += abridged_lines(found, _SHOWN_BLOCKERS, " in the receipt")
    return [*lines, *summary_lines(predicate)]
