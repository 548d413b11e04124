"""`kernelgate dumps`: check the dumps of a tensor-parallel run against one rule.

It exits 0 when the rule holds, 1 when it is broken or nothing was compared, and 2 for bad usage or a malformed dump.
Every run also checks dumps with planted faults, and fails if it misses one. Reports number the rules 1, 2 and 4, as the
inference engine TensorFold does.

`reference` takes every rank's dump, in rank order, and computes each collective from what the ranks sent. It does not
check that they sent the right values; `agree` does, through the logits.

- Ranks must make the same calls, and each receive buffer must match bit for bit.
- An all-reduce combines the ranks in order, from rank 0. Integers wrap, 16-bit floats are added in f32 and rounded
  once, and in max and min a NaN loses to a number.
- Processors differ on the max of +0 and -0, on which of two NaNs survives, and on the NaN of Inf - Inf. Any such answer
  is right if all ranks have it.
- With --order any, a sum may be any value in an interval that covers every order, and any NaN will do for a NaN. All
  ranks must still have the same bits. A sum of two terms, or of small integers, has one right answer, and subnormals
  may not be flushed. A 16-bit sum may be rounded at each hop, unless you add `--accum f32`.

`repeat` compares two runs of one rank: their collectives in order, and their logits rows in order. A failure names the
first difference in each, and says whether the rank had already sent something else. Dumps with only empty records fail,
and dumps of different ranks exit 2.

`agree` pairs the logits rows of a run on several ranks (mixed) with those of a run on one (solo), by prompt and
position. KL is KL(solo || mixed), in nats.

- In a teacher-forced run every row is compared. The header must show that the run was fed the solo run's tokens.
- In a greedy run, a prompt is compared up to and including the first position where the runs choose different tokens.
  A bound on logits says nothing about the rows after that split, so add --min-same.
- It fails if the mixed run lacks a row that is to be compared, if any mixed logit is not finite, or if no row was
  compared.
- A row is skipped if it is empty, if its two lengths differ, or if a solo logit is not finite. That fails, unless
  --max-skipped allows it.
- It needs a threshold that can fail: not just --max-skipped, or a minimum of 0.

These warnings go to standard error. The first two always exit 1, and --strict makes the others do so:

- `same-file`: one file is given twice. A copy cannot be told from a second run.
- `rows-unmatched`: the mixed run has rows that the solo run lacks, other than after a greedy split.
- `mixed-provenance`: the provenances differ in anything but `clock=`.
- `mixed-headers`: the modes or fed hashes differ, or the versions (reference) or worlds (repeat).
- `logits-differ`: two ranks of one run hold different logits.
- `exchange-with-self`, `exchange-one-way`: a rank names itself as its peer, or is not named back.
- `calls-left-out`: the recorder met calls that the format cannot hold.
- `rows-replaced`: the mixed run has two rows at one position, and the later was used.
- `swapped`, `wrong-worlds`: the one-rank run came first, or both runs are on one rank or both on several.

A malformed dump is refused with a byte offset and one of BadMagic, BadVersion, BadEnum, BadLength and Truncated. A dump
that is cut between two records is well formed, since the format has no end marker. Such a cut still fails if
`dumps.record` wrote the file, because that stores its count of records. For other dumps, give the counts with --calls
(`reference`, `repeat`) and --rows (`repeat`, `agree`).

Dumps are read in chunks, so memory does not grow with a record's size. Only `agree` keeps an index, of about 40 bytes a
row. A pipe is copied to a temporary file first. Of a label or a provenance, only the first and last 8 KiB are read.
"""

import argparse
import contextlib
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelgate._cli.output import print_error, print_lines
from kernelgate._cli.receipt_io import check_receipt_path
from kernelgate._project.settings import InputError
from kernelgate._provenance.stamp import subject
from kernelgate._ranks.dumps.agree import THRESHOLDS, Threshold, bounds_divergence
from kernelgate._ranks.dumps.reader import Dump, open_dump
from kernelgate._ranks.dumps.rules import RuleOptions, controls_of, judge
from kernelgate._ranks.receipt import name_in_receipt, write_receipt
from kernelgate._ranks.results import Check, Control, controls_line, why_void
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._format.predicate import Subject
from kernelgate.receipts._progress import Progress
from kernelgate.runners._platform import keep_freed_memory

# Each subcommand's rule, the names of its two files, and its help.
_RULES = {
    "reference": ("rule1", ("RANK0", "RANK1"), "each collective gives what the host computes from the sends"),
    "repeat": ("rule2", ("RUN_A", "RUN_B"), "two runs of one rank hold the same bytes"),
    "agree": ("rule4", ("MIXED", "SOLO"), "how far the logits of several ranks lie from those of one"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rules = parser.add_subparsers(dest="rule", required=True)
    parser.set_defaults(more=[], order="rank", accum=None, calls=None, rows=None)
    for name, (_, files, purpose) in _RULES.items():
        rule = rules.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        rule.epilog = "`kernelgate dumps --help` explains the rules and the warnings."
        rule.add_argument("first", type=Path, metavar=files[0])
        rule.add_argument("second", type=Path, metavar=files[1])
        if name == "reference":
            rule.add_argument("more", type=Path, nargs="*", default=[], metavar="RANK")
            rule.add_argument("--order", choices=("rank", "any"), default="rank", help="any: for rings and trees")
            rule.add_argument("--accum", choices=("f32",), help="with --order any, no hop may round a sum to 16 bits")
        else:
            rule.add_argument("--rows", type=_count, metavar="N", help="each dump must hold this many logits rows")
        if name == "agree":
            for flag, threshold in THRESHOLDS.items():
                text = f"fail if {threshold.meaning} is {'below' if threshold.is_minimum else 'above'} X"
                rule.add_argument(f"--{flag}", dest=flag, type=_parser_of(threshold), metavar="X", help=text)
        else:
            rule.add_argument("--calls", type=_count, metavar="N", help="each dump must hold this many collectives")
        rule.add_argument("--strict", action="store_true", help="fail on a warning")
        rule.add_argument("--receipt", type=Path, metavar="PATH", help="write a receipt")


def _parser_of(threshold: Threshold) -> Callable[[str], float]:
    if threshold.metric == "skipped":
        return _count

    # argparse puts this function's name in its message for text that is no number.
    def number(text: str) -> float:
        value = float(text)
        # Each minimum is a share.
        if threshold.is_minimum and not 0 <= value <= 1:
            raise argparse.ArgumentTypeError(f"{text} is not a share from 0 to 1")
        if not 0 <= value < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not finite and 0 or more")
        return value

    return number


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a count")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    started, gate = time.time(), _RULES[arguments.rule][0]
    paths = [arguments.first, arguments.second, *arguments.more]
    thresholds = {flag: limit for flag in THRESHOLDS if (limit := vars(arguments).get(flag)) is not None}
    options = RuleOptions(
        arguments.order, arguments.accum, thresholds, arguments.calls, arguments.rows, arguments.strict
    )
    if options.accum and options.order != "any":
        raise InputError("--accum goes with --order any; in rank order, 16-bit sums are always kept in f32")
    check_receipt_path(arguments.receipt, paths)
    keep_freed_memory()
    progress = Progress()
    with contextlib.ExitStack() as stack:
        dumps = [open_dump(path, stack, progress) for path in paths]
        with progress.step("comparing", sum(dump.size for dump in dumps), in_bytes=True):
            check = judge(gate, dumps, options)
        subjects = _subjects(dumps, progress) if arguments.receipt else []
    controls = controls_of(gate)
    for warning in check.warnings:
        print_error(f"warning: {warning.summary} [{warning.reason}]")
    verdict = _failure(check, controls) or [f"{check.outcome.upper()}: {check.detail}"]
    print_lines([*check.report, controls_line(controls), *verdict])
    if arguments.receipt:
        selection = _selection(arguments.rule, options)
        write_receipt(arguments.receipt, "dumps", arguments.rule, started, subjects, selection, [check], controls)
    if check.findings or why_void(controls):
        return 1
    if gate == "rule4" and not bounds_divergence(thresholds):
        # A dump does not say how its logits were computed, so no bound follows from it.
        raise InputError("agree needs a threshold, such as --max-abs or --max-kl; the figures above help to choose one")
    return 0 if check.outcome == Outcome.PASS else 1


def _failure(check: Check, controls: Sequence[Control]) -> list[str]:
    """Return the FAIL line and the findings' further lines, or nothing if the run did not fail."""
    causes = [f"{found.summary} [{found.reason}]" for found in check.findings]
    if void := why_void(controls):
        causes.insert(0, void)
    if not causes:
        return []
    return [f"FAIL: {'; '.join(causes)}", *(f"  {line}" for found in check.findings for line in found.lines)]


def _subjects(dumps: Sequence[Dump], progress: Progress) -> list[Subject]:
    distinct = {dump.name: dump for dump in dumps}.values()
    with progress.step("hashing for the receipt", sum(dump.size for dump in distinct), in_bytes=True):
        return [subject(name_in_receipt(Path(dump.name)), dump.sha256(0, dump.size), "dump") for dump in distinct]


def _selection(rule: str, options: RuleOptions) -> Json:
    """Return the options that the receipt records."""
    given = {"accum": options.accum, "calls": options.calls, "rows": options.rows, **options.thresholds}
    order = {"order": options.order} if rule == "reference" else {}
    return {"rule": rule, "strict": options.strict, **order} | {k: str(v) for k, v in given.items() if v is not None}
