"""`kernelgate mutate`: plant faults in kernels' own sources, and list those that the gates miss.

Paths and all other options, such as -k, -m, -n, --backend and --kg-seed, are pytest's. The workers of -n share one
device, and by default there is one for each core, up to 8.

It exits 0 when the gates catch at least --min-killed of each selected kernel's mutants. It exits 1 if they do not or
nothing was mutated, and 2 for bad usage.

--json prints one object of `version` 1, with the `verdict`, the `score` in percent, the `receipt`'s path, the `kernels`
and the `mutants`. Each mutant has a `kernel`, `backend`, `kind`, `file`, `line`, `column`, `before`, `after`,
`outcome`, `gate`, `reason` and `advice`.

The receipt goes to .kernelgate/mutants.json by default. `show`, `diff` and `verify --no-policy` read it, but it does
not count as a run of the gates.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kernelgate._cli.output import print_lines
from kernelgate._cli.receipt_io import check_receipt_path, read_receipt
from kernelgate._mutation import report
from kernelgate._mutation.campaign import Campaign, Effort
from kernelgate._plugin.children.mutating import Selection
from kernelgate._project.settings import InputError
from kernelgate._run.receipt_builder import state_folder
from kernelgate.receipts._format.outcomes import Verdict
from kernelgate.receipts._format.statement import Statement, write
from kernelgate.receipts._format.verdict import blockers, why_nothing
from kernelgate.receipts._format.withdrawal import withdraw

TAKES_PYTEST_ARGUMENTS = True
_PYTEST_INTERRUPTED, _PYTEST_USAGE = 2, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=int, default=100, metavar="N", help="mutants for each kernel (default: 100)")
    parser.add_argument(
        "--min-killed",
        type=float,
        default=100.0,
        metavar="PERCENT",
        help="the share of a kernel's mutants that the gates must catch (default: 100)",
    )
    parser.add_argument("--no-advice", action="store_true", help="do not try what would kill each survivor")
    parser.add_argument("--json", action="store_true", help="print one object, with every mutant and its outcome")
    parser.add_argument("--receipt", "--kg-receipt", type=Path, metavar="PATH", help="write the receipt to this file")


def run(arguments: argparse.Namespace) -> int:
    started = time.time()
    _check(arguments)
    with tempfile.TemporaryDirectory() as folder, _output_to_stderr():
        plain = Path(folder, "gates.json")
        selection = Selection(plain)
        status = selection.run(["-q", *arguments.for_pytest])
        if status == _PYTEST_USAGE or not plain.is_file():
            raise InputError(f"pytest ended with status {status}, and checked no kernel")
        gates = read_receipt(plain)[0]
        path = arguments.receipt or state_folder(selection.root) / "mutants.json"
        withdraw(path)
        effort = Effort(arguments.limit, advises=not arguments.no_advice)
        campaigns = [] if status == _PYTEST_INTERRUPTED else list(selection.campaigns(gates.predicate, effort))
    options = {"limit": arguments.limit, "min_killed": arguments.min_killed}
    statement = report.receipt(campaigns, gates, selection.root, started, options)
    write(statement, path)
    if arguments.json:
        print(json.dumps(report.as_json(campaigns, statement, selection.root) | {"receipt": str(path)}, indent=1))
    else:
        print_lines([*report.lines(campaigns, arguments.min_killed), *_ending(campaigns, statement, path)])
    return 0 if statement.predicate.verdict is Verdict.PASS else 1


def _check(arguments: argparse.Namespace) -> None:
    if arguments.limit < 1:
        raise InputError(f"--limit={arguments.limit} must be 1 or more")
    if not 0 <= arguments.min_killed <= 100:
        raise InputError(f"--min-killed={arguments.min_killed:g} must be from 0 to 100")
    check_receipt_path(arguments.receipt)


def _ending(campaigns: list[Campaign], statement: Statement, path: Path) -> Iterator[str]:
    predicate = statement.predicate
    said = tuple(f"{check.id}:" for check in predicate.checks)
    for each in blockers(predicate):
        if not each.message.startswith(said):
            yield "no kernel was mutated" if campaigns and each.message == why_nothing(predicate) else each.message
    if (score := report.score(campaigns)) is not None:
        yield f"killed: {score:.1f}% of the mutants that compile and give other machine code"
    yield f"receipt: {os.path.relpath(path)} ({predicate.verdict})"


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep standard output for the results, whatever pytest and the project's files print."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
