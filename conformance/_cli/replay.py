"""`kernelgate replay`: run a receipt's checks again, and compare the results.

It uses the receipt's seed, backends and options. It exits 0 when the results are equal, even for a run that failed, and
otherwise lists the checks that differ. Use the same kind of device, driver and release of kernelgate, since another may
round differently.

This runs the working tree's code, as pytest does. The receipt can only choose among the checks that the tree declares,
and cannot name a program or an option. So a receipt with calls of `kg.check` is refused, since tests would have to run.
A declaring file needs --file unless it is named `contract_*.py`, `test_*.py` or `*_test.py`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from kernelgate._cli.output import print_lines
from kernelgate._cli.receipt_io import check_receipt_path, read_receipt
from kernelgate._project.git import top_of
from kernelgate._project.settings import InputError
from kernelgate._verify.discovery import declaring_files
from kernelgate._verify.freshness import check_freshness
from kernelgate._verify.receipt import Receipt
from kernelgate.receipts._format.digest import Json, results
from kernelgate.receipts._format.integrity import damage
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._format.predicate import MODULE_SKIPPED, GatesPredicate, Predicate
from kernelgate.receipts._format.statement import Statement, write
from kernelgate.receipts._text import abridged_lines, counted
from kernelgate.runners._registry import BACKENDS

_COLLECTED = ("contract_*.py", "test_*.py", "*_test.py")
_SEED_LIMIT = 2**53
_MOST_SECONDS = 86_400
_MOST_LINES = 40
_MOST_FIGURES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("given", type=Path, metavar="RECEIPT")
    parser.add_argument(
        "--device", action="append", metavar="CHOICE", help="as in a run; the default is the receipt's own choice"
    )
    parser.add_argument(
        "--file", action="append", default=[], type=Path, help="a declaring file that pytest collects only when named"
    )
    parser.add_argument("--receipt", type=Path, metavar="PATH", help="keep the new run's receipt in this file")


def run(arguments: argparse.Namespace) -> int:
    receipt = Receipt(str(arguments.given), read_receipt(arguments.given)[0])
    if receipt.gates_run is None:
        checker = receipt.predicate.checker
        raise InputError(f"{receipt.name}: only a run of the gates can be replayed, and this is {checker}")
    receipt.locate(Path.cwd())
    kept: Path | None = arguments.receipt
    check_receipt_path(kept, [arguments.given])
    refusals = [f"not intact: {problem}" for problem in damage(receipt.statement)]
    files: list[Path] = []
    if not refusals:
        files, refusals = _files_to_collect(receipt, arguments.file)
    if refusals:
        print_lines([f"FAIL {receipt.name} was not replayed", *(f"  {refusal}" for refusal in refusals)])
        return 1
    again = _rerun(receipt, files, list(_options(receipt.gates_run, receipt.name, arguments.device)))
    if kept:
        try:
            write(again, kept)
        except OSError as error:
            raise InputError(f"{kept}: {error.strerror}") from None
    return _compare(receipt, again)


def _files_to_collect(receipt: Receipt, allowed: list[Path]) -> tuple[list[Path], list[str]]:
    """Return the tree's own declaring files that the receipt names, and any reasons why there can be no replay."""
    if not receipt.checks_by_kernel:
        return [], ["it has no check"]
    if receipt.called and (run := receipt.gates_run):
        advice = f"run pytest again with --kg-seed={run.seed}, and `kernelgate diff` the two receipts"
        return [], [f"it has {counted(len(receipt.called), 'call')} of kg.check, and a replay runs no test; {advice}"]
    if receipt.root is None:
        return [], ["none of its files is here; replay it in the root folder of its run"]
    top = top_of(receipt.root)
    paths = [top / name for name in declaring_files(top)]
    collected = [path for path in paths if any(fnmatchcase(path.name, pattern) for pattern in _COLLECTED)]
    importable = {str(path) for path in (*collected, *(path.resolve() for path in allowed))}
    file_of = {kernel.id: each.file for each in receipt.declarations for kernel in each.kernels}
    with_checks = dict.fromkeys(file_of.get(key) or key.partition("::")[0] for key in receipt.checks_by_kernel)
    refusals = [
        f"{name} is not a declaring file that pytest finds here by itself; if you want it imported, give --file"
        for name in with_checks
        if receipt.path(name) not in importable
    ]
    # Gate 5 looks at what the other declarations launch, and a shard has checks of only some.
    wanted = map(receipt.path, [*with_checks, *(each.file for each in receipt.declarations)])
    return [Path(path) for path in dict.fromkeys(wanted) if path and path in importable], refusals


def _options(predicate: GatesPredicate, name: str, devices: list[str] | None) -> Iterator[str]:
    """Yield pytest's options for the same run. Raise `InputError` for a value that no run can have had."""
    selection = predicate.selection
    if not 0 <= predicate.seed < _SEED_LIMIT or not set(selection.backends) <= set(BACKENDS):
        raise InputError(f"{name}: its seed or one of its backends is not one that a run can have")
    yield f"--kg-seed={predicate.seed}"
    yield from (f"--kg-backend={backend}" for backend in BACKENDS if backend in selection.backends)
    for choice in devices or selection.devices:
        if not choice.isprintable():
            raise InputError(f"{name}: {choice!r} is no choice of a device")
        yield f"--kg-device={choice}"
    if selection.deep:
        yield "--kg-deep"
    for option, seconds in (("--kg-timeout", selection.timeout), ("--kg-deep-seconds", selection.deep_seconds)):
        if seconds and seconds > 0:
            yield f"{option}={min(seconds, _MOST_SECONDS)}"


def _rerun(receipt: Receipt, files: list[Path], options: list[str]) -> Statement:
    """Run a receipt's checks in a new pytest, and return the receipt of that."""
    with tempfile.TemporaryDirectory() as folder:
        plan, made = Path(folder, "plan.json"), Path(folder, "receipt.json")
        plan.write_text(json.dumps([check.id for check in receipt.predicate.checks]))
        # The plan is the whole selection, whatever the project's addopts would leave out.
        selection = [f"--kg-replay-plan={plan}", "-m", "", "-k", "", "--maxfail=0"]
        command = [sys.executable, "-m", "pytest", "-q", "--rootdir=.", *options, f"--kg-receipt={made}", *selection]
        command += map(str, files)
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_ADDOPTS"}
        status = subprocess.run(command, cwd=receipt.root, env=environment, stdin=subprocess.DEVNULL, stdout=2)
        if not made.is_file():
            raise InputError(f"{receipt.name}: pytest ended with status {status.returncode}, and left no receipt")
        return read_receipt(made)[0]


def _compare(receipt: Receipt, again: Statement) -> int:
    """Print whether a replay gave the same results, and return the exit status."""
    replay = again.predicate
    then, now = receipt.predicate.digests.results, replay.digests.results
    problems = [problem.message for problem in replay.problems if problem.kind != MODULE_SKIPPED]
    if then != now:
        problems += _differences(receipt.statement, again)
    if all(check.outcome in (Outcome.NOT_RUN, Outcome.NOT_APPLICABLE) for check in replay.checks):
        problems.append("no check ran")
    agrees = then == now and not problems
    if agrees:
        checks = counted(len(replay.checks), "check")
        heading = f"OK {receipt.name}: {checks} gave the same results, {now}; the verdict is {replay.verdict}"
    else:
        heading = f"FAIL {receipt.name}: its results are {then[:16]}, and the replay's {now[:16]}"
    shown = abridged_lines(problems, _MOST_LINES)
    print_lines([heading, *(f"  {line}" for line in (*shown, *_circumstances(receipt, replay)))])
    return 0 if agrees else 1


def _differences(then: Statement, now: Statement) -> list[str]:
    """Describe each check and control that differs. Those that differ only in their figures come last."""
    before, after = _results_by_id(then), _results_by_id(now)
    endings, figures = [], []
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old is None or new is None:
            endings.append(f"{key} is only in the {'replay' if old is None else 'receipt'}")
        elif _ending(old) != _ending(new):
            endings.append(f"{key} was {_ending(old)}, and is {_ending(new)}")
        elif old != new:
            figures.append(f"{key} ends alike, but {', '.join(list(_changed_values(old, new))[:_MOST_FIGURES])}")
    return endings + figures


def _results_by_id(statement: Statement) -> dict[str, Json]:
    return {row["id"]: row for rows in results(statement.json["predicate"]).values() for row in rows}


def _ending(row: Json) -> str:
    reasons = row.get("reasons")
    return f"{row['outcome']} [{', '.join(reasons)}]" if reasons else str(row["outcome"])


def _changed_values(old: Json, new: Json, where: str = "") -> Iterator[str]:
    for key in old | new:
        if isinstance(old.get(key), dict) and isinstance(new.get(key), dict):
            yield from _changed_values(old[key], new[key], f"{where}{key}.")
        elif key not in old or key not in new or old[key] != new[key]:
            yield f"{where}{key} was {old.get(key, 'absent')!s:.40} and is {new.get(key, 'absent')!s:.40}"


def _circumstances(receipt: Receipt, replay: Predicate) -> Iterator[str]:
    """Yield what may explain a difference, or make an agreement say less."""
    check_freshness([receipt])
    if stale := [problem.subject for problem in receipt.problems]:
        yield f"not fresh, so this was not the same run: {', '.join(stale[:_MOST_LINES])}"
    original = receipt.predicate
    if _devices(original) != _devices(replay):
        yield f"its devices: {_devices(original)}; the replay's: {_devices(replay)}"
    if original.tool != replay.tool:
        yield f"its release: {original.tool.version}; the replay's: {replay.tool.version}"


def _devices(predicate: Predicate) -> str:
    names = {f"{device.name} ({device.driver or 'unknown driver'})" for device in predicate.devices}
    return ", ".join(sorted(names)) or "none"
