"""`kernelgate diff`: list what got worse from one receipt to another.

It exits 0 when nothing got worse, even if both runs failed. It exits 1 for a regression, for a HEAD with no check, and
for a damaged receipt, which is not compared. It exits 2 when a receipt cannot be read, or when the two were written by
different commands.

Every regression is listed, on a line that starts with WORRY. Of other changes, three of each kind are shown. These are
the regressions:

- Outcomes: that of a run, check, output or chip changed to anything but a pass, even from a failure to known or n/a. A
  failure has a new reason, a new check does not pass, a control is no longer caught, or the run has a new problem.
- Contracts: there is a new known finding, rounding point, `overwritten`, or fast-math or finite-math flag. A domain is
  new or narrower, the accumulator is narrower, or `dims` is coarser. The op, formula, a parameter or a type differs.
  `takes`, `inplace`, `batch_invariant` or `replaces` is gone. Any other change counts unless it is known to be tighter.
- Coverage: a shape, variant, chip, backend, gate, output, check, control or kernel was dropped. More shapes are
  refused, or the share of outputs that are not judged grew by a percentage point. A PyTorch kernel pins fewer files, a
  new file lies outside the project, races are no longer fully checked, or the run no longer has --kg-deep.
- Accuracy: gate 4's margins fell, or a sum keeps fewer bits. An error grew by 0.1 of its bound, or doubled and grew by
  0.03.
- Resources: registers or spills grew, occupancy fell, or a launch grew to 90% of a limit.
- Policy: it has a new or longer waiver, or asks for less in another way.
- For dumps and fabric: a threshold, an order, a waiver or another option changed.

Errors are compared at the shapes that both runs tried: the worst one, and also the average if the seed and the contract
are the same. A kernel that was moved or renamed is paired with a new one that promises as much, or else by its name.

A receipt records the policy as it was during the run, and a waiver can be added afterwards. Use --policy-from to see
that too.
"""

import argparse
from pathlib import Path

from kernelgate._cli.receipt_io import read_receipt
from kernelgate._project.policy import Policy, policy_at, policy_in_tree, policy_of_record
from kernelgate._project.settings import InputError
from kernelgate._verify.policy_changes import relaxations
from kernelgate.receipts._compare.changes import Change, Level, regression
from kernelgate.receipts._compare.runs import compare
from kernelgate.receipts._format.integrity import damage
from kernelgate.receipts._format.predicate import GatesPredicate, Predicate
from kernelgate.receipts._format.statement import Statement
from kernelgate.receipts._render.changes import changes_as_markdown, changes_as_text
from kernelgate.receipts._text import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", type=Path, metavar="BASE", help="the receipt from before the change")
    parser.add_argument("head", type=Path, metavar="HEAD", help="the receipt from after it")
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request or a job's summary")
    parser.add_argument(
        "--policy-from", metavar="REV", help="compare the policy here with this git revision's, not the receipts' own"
    )


def run(arguments: argparse.Namespace) -> int:
    base, head = read_receipt(arguments.base)[0], read_receipt(arguments.head)[0]
    sides = {f"base {arguments.base}": base, f"head {arguments.head}": head}
    changes = [
        regression("not intact, so nothing is compared", "; ".join(problems)).of(name)
        for name, statement in sides.items()
        if (problems := list(damage(statement)))
    ]
    lines = []
    if not changes:
        changes = _changes(arguments, base, head)
        for name, statement in sides.items():
            lines.append(f"{name}: {statement.predicate.verdict}, sha256 {statement.predicate.digests.receipt:.12}")
    render = changes_as_markdown if arguments.markdown else changes_as_text
    emit(render(changes, lines))
    return 1 if any(change.level == Level.REGRESSION for change in changes) else 0


def _changes(arguments: argparse.Namespace, base: Statement, head: Statement) -> list[Change]:
    """Compare two intact receipts, and the policies that they ran under."""
    old, new = base.predicate, head.predicate
    if old.checker != new.checker:
        raise InputError(f"{arguments.base} is a receipt of {old.checker}, and {arguments.head} of {new.checker}")
    if arguments.policy_from is not None:
        policies = policy_at(arguments.policy_from, Path.cwd()), policy_in_tree(Path.cwd())
    else:
        policies = _recorded_policy(old, arguments.base), _recorded_policy(new, arguments.head)
    changes = [regression("policy relaxed", sentence) for sentence in relaxations(*policies)]
    changes += compare(base, head)
    if not new.checks:
        changes.append(regression("it holds no check").of(f"head {arguments.head}"))
    return changes


def _recorded_policy(predicate: Predicate, path: Path) -> Policy | None:
    if isinstance(predicate, GatesPredicate) and predicate.policy:
        return policy_of_record(predicate.policy, str(path))
    return None
