"""The end of a run: its receipt, its exit status, and the lines that say both."""

import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from kernelgate._plugin import options
from kernelgate._plugin.recorder import RESULT
from kernelgate._session.ledger import Ledger, state_folder
from kernelgate.receipts import _statement
from kernelgate.receipts._files import can_write
from kernelgate.receipts._render.table import render_table
from kernelgate.receipts._summary import summary_lines
from kernelgate.receipts._verdict import SKIPPED_WHOLE, objections
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.runners._backends import BACKENDS

_SHOWN_OBJECTIONS = 20


def check_options(config: pytest.Config) -> None:
    """Refuse now what would otherwise cost a whole run."""
    try:
        require_known("backend", options.named_backends(config), BACKENDS)
    except DeclarationError as error:
        raise pytest.UsageError(str(error)) from None
    if (named := config.getoption("kg_receipt")) is not None and not can_write(config.invocation_params.dir / named):
        raise pytest.UsageError(f"--receipt={named} is not a file that can be written")


def close_run(
    session: pytest.Session,
    plans: Sequence[dict[str, Any]],
    tree: dict[str, Any],
    reports: Sequence[pytest.TestReport],
    collection_reports: Sequence[pytest.CollectReport],
    interruption: str | None,
    started: float,
) -> list[str]:
    config = session.config
    ledger = Ledger(config.rootpath, plans, tree)
    for report in reports:
        ledger.record(getattr(report, RESULT))
    for collected in collection_reports:
        if collected.failed:
            last_line = collected.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()
            ledger.add_problem("collection-error", f"{collected.nodeid} could not be collected: {last_line}")
        else:
            why = collected.longrepr[2] if isinstance(collected.longrepr, tuple | list) else ""
            ledger.add_problem("module-skipped", f"{collected.nodeid} {SKIPPED_WHOLE}: {why}")
    if interruption:
        ledger.add_problem("interrupted", interruption)
    selection = {
        "paths": [str(argument) for argument in config.args],
        "markers": config.getoption("markexpr"),
        "keywords": config.getoption("keyword"),
        "backends": options.named_backends(config),
        "deep": config.getoption("kg_deep"),
        "devices": config.getoption("kg_device") or [],
        "timeout": config.getoption("kg_timeout"),
        "deep_seconds": config.getoption("kg_deep_seconds"),
    }
    statement = ledger.statement(options.seed(config), selection, started)
    predicate = statement["predicate"]
    lines = _lines(config, predicate)
    failed = predicate["verdict"] in ("fail", "void")
    path = _receipt_path(config, started)
    try:
        _statement.write(statement, path)
        lines.append(f"receipt: {os.path.relpath(path, config.invocation_params.dir)} ({predicate['verdict']})")
    except OSError as error:
        failed = True
        lines.append(f"the receipt could not be written to {path}: {error.strerror}")
    if failed and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    return lines


def _lines(config: pytest.Config, predicate: dict[str, Any]) -> list[str]:
    lines = []
    if predicate["checks"]:
        writer = config.get_terminal_writer() if config.pluginmanager.has_plugin("terminalreporter") else None
        width, colour = (writer.fullwidth, writer.hasmarkup) if writer else (100, False)
        lines += [*render_table(predicate, width, colour=colour).splitlines(), ""]
    if config.get_verbosity() > 0:
        lines += [f"{check['id']}: {check['outcome']}: {check['detail']}" for check in predicate["checks"]]
    unpinned = dict.fromkeys(check["kernel"] for check in predicate["checks"] if check["facts"].get("pinned") is False)
    if unpinned:
        names = [kernel.rpartition("::")[2] for kernel in unpinned]
        shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        lines.append(f"no source or Triton binary is pinned for {shown}; covers= names a kernel's sources")
    lines += [f"not run: {kernel['id']}: {kernel['not_run']}" for kernel in predicate["kernels"] if kernel["not_run"]]
    found = [f"{level.upper()} {message}" for level, message in objections(predicate)]
    lines += found[:_SHOWN_OBJECTIONS]
    if len(found) > _SHOWN_OBJECTIONS:
        lines.append(f"and {len(found) - _SHOWN_OBJECTIONS} more in the receipt")
    return [*lines, *summary_lines(predicate)]


def _receipt_path(config: pytest.Config, started: float) -> Path:
    if (named := config.getoption("kg_receipt")) is not None:
        return config.invocation_params.dir / str(named)
    folder: Path = config.rootpath / config.getini("kg_receipts")
    if folder.parent.name == ".kernelgate":
        state_folder(config.rootpath)
    return folder / f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(started))}-{secrets.token_hex(3)}.json"
