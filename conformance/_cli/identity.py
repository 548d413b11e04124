"""`kernelgate identity`: check whether two builds have the same machine code.

Each function is equal, changed, added, removed, or unstable, which means that two builds of one tree differ. It exits 0
when all are equal and every control is caught, and otherwise 1. It also exits 1 for a failed build, a missing compiler,
an image with no functions, an image or a chip that only one side has, and when nothing was compared.

Each side is one of these:

- An image: a cubin, fatbin, PTX, AMD code object, offload bundle, zebin or SPIR-V, or an object, library or archive of
  them. It is compared on every chip that it holds.
- A folder, whose images are paired by their paths. If a file differs and may hide code, as a zip file may, the run is
  incomplete.
- A git revision, without uncommitted edits. Building it runs its declarations and commands. Declared kernels need no
  settings. For other images, see `python -m pydoc kernelgate._identity.build.settings`.
- A baseline from --save-baseline: JSON of at most 1 GiB, with digests and no code. It is good for one release of the
  compiler. To write the first one, name one side twice.

--diff needs cuobjdump and nvdisasm for NVIDIA, and llvm-objdump for AMD, and otherwise shows bytes. --tsv writes two
lines that start with `#`, and then a row for each function, with `-` for an absent side. That is the table of the
inference engine TensorFold, but with our digests. Without --receipt, the last 20 receipts are kept in the cache.

Every run has two controls for each vendor: it flips a bit past address 0x10000 of a function, and one in an
instruction's second word. It uses the run's own code if a function is long enough, and a made-up image otherwise.

The receipt has a check for each image and chip, whose `figures.functions` has each function's digests and status. If
all are equal, it also has a link for each declared kernel, with which `kernelgate verify` accepts a run of BASE's
sources for HEAD's. A kernel gets no link if its declaration, launcher, options, parameter types or a file in `covers=`
changed, or if its headers are not known, and the report says why. Images that only the settings list get none. No link
has been tried with a receipt from an AMD or Intel GPU, or for a kernel with templates.
"""

import argparse
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kernelgate._cli.receipt_io import check_receipt_path
from kernelgate._identity.baseline import baseline_bytes, is_json
from kernelgate._identity.comparison import STATUSES, Comparison
from kernelgate._identity.files import IMAGE_SUFFIXES
from kernelgate._identity.receipt import detail, identity_receipt, outcome, row_line, tsv
from kernelgate._identity.running import Run, run_identity
from kernelgate._project.settings import InputError
from kernelgate.receipts._format.files import write_atomically
from kernelgate.receipts._format.outcomes import Outcome, Verdict
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._format.statement import Statement, write
from kernelgate.receipts._render.escaping import for_log
from kernelgate.receipts._text import counted, emit
from kernelgate.runners._compilers.cache import default_folder
from kernelgate.runners._platform import usable_cores

_HEADINGS: dict[str, str] = {Outcome.PASS: "EQUAL", Outcome.FAIL: "FAIL", Outcome.NOT_RUN: "NOT RUN"}
_KEPT_RECEIPTS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("base", metavar="BASE", help="an image, a folder of images, a git revision, or a baseline")
    parser.add_argument("head", metavar="HEAD", help="what to compare it with, of any of those kinds")
    parser.add_argument("--diff", action="store_true", help="show the disassembly of each changed function")
    parser.add_argument("--receipt", type=Path, metavar="FILE", help="write the receipt here, and not in the cache")
    parser.add_argument("--tsv", type=Path, metavar="FILE", help="write image, chip, function and both digests")
    parser.add_argument("--save-baseline", type=Path, metavar="FILE", help="store HEAD's digests; implies --all")
    parser.add_argument("--all", action="store_true", help="build every image, whether or not the change reaches it")
    parser.add_argument("--chip", action="append", default=[], help="build for this chip, instead of the target chips")
    parser.add_argument("-j", "--jobs", type=int, metavar="N", help="builds at a time; one for each core by default")


def run(arguments: argparse.Namespace) -> int:
    started = time.time()
    if arguments.jobs is not None and arguments.jobs < 1:
        raise InputError("--jobs must be 1 or more")
    _check_outputs(arguments)
    chips = [name for text in arguments.chip for name in text.replace(",", " ").split()]
    jobs = arguments.jobs or usable_cores()
    everything = arguments.all or arguments.save_baseline is not None
    result = run_identity([arguments.base, arguments.head], chips, jobs, everything=everything)
    statement = identity_receipt(result, started)
    verdict = statement.predicate.verdict
    lines = [*_lines(result, arguments.diff), *_write(result, statement, arguments)]
    emit(for_log("\n".join(printable(line).replace("\n", "\n  ") for line in (*lines, _summary(result, verdict)))))
    return 0 if verdict == Verdict.PASS else 1


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Refuse, before any build, an output that would overwrite an input. Only a baseline may replace itself."""
    sides = [os.path.realpath(word) for word in (arguments.base, arguments.head) if os.path.isfile(word)]
    outputs = [path for path in (arguments.receipt, arguments.tsv, arguments.save_baseline) if path]
    for path in outputs:
        if os.path.isdir(path):
            raise InputError(f"{path}: it is a folder")
        if os.path.realpath(path) in sides and not (path is arguments.save_baseline and is_json(path)):
            raise InputError(f"{path}: it is being compared, and would be overwritten")
        if path.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(path):
            raise InputError(f"{path}: it is an image, and would be overwritten")
        if [os.path.realpath(each) for each in outputs].count(os.path.realpath(path)) > 1:
            raise InputError(f"{path}: it is named for two outputs")
    check_receipt_path(arguments.receipt)


def _lines(result: Run, with_diff: bool) -> Iterator[str]:
    for each in sorted(result.comparisons, key=lambda each: not each.is_equal):
        where = f"{each.image} on {each.chip}" if each.chip else each.image
        yield f"{_HEADINGS[outcome(each)]} {where}: {detail(each)}"
        if each.fault:
            yield from (f"  {line}" for line in each.fault.log.splitlines())
        else:
            yield from _differences(result, each, with_diff)
    for control in result.controls:
        yield f"{control.outcome.upper()} control {control.name} on {control.backend}: {control.detail}"
        yield from (f"  {line}" for line in control.log.splitlines())
    yield from (f"PROBLEM {message}" for _, message in result.problems)
    yield from (f"note: {note}" for note in result.notes)


def _differences(result: Run, comparison: Comparison, with_diff: bool) -> Iterator[str]:
    disassemblies = []
    if with_diff and comparison.counts["changed"]:
        from kernelgate._identity.disassembly import Disassembly, unified

        sides = [side.code[comparison.image, comparison.chip] for side in (result.base, result.head)]
        if all(side.files for side in sides):
            disassemblies = [Disassembly(side) for side in sides]
        else:
            yield "  a baseline holds no code to disassemble"
    for row in comparison.differing:
        yield f"  {row_line(row)}"
        if disassemblies and row.status == "changed":
            yield from (f"    {line}" for line in unified(disassemblies[0], disassemblies[1], row.name))


def _write(result: Run, statement: Statement, arguments: argparse.Namespace) -> Iterator[str]:
    """Write the output files, and yield a line for the baseline and for the receipt."""
    if arguments.tsv:
        write_atomically(arguments.tsv, tsv(result))
    if arguments.save_baseline:
        head = result.head
        if head.faults or any(head.unstable.values()) or not head.code or result.problems:
            yield "no baseline is written, since HEAD was not read completely"
        else:
            write_atomically(arguments.save_baseline, baseline_bytes(head))
            yield f"baseline: {arguments.save_baseline}"
    if arguments.receipt:
        write(statement, arguments.receipt)
        yield f"receipt: {arguments.receipt}"
    else:
        yield _write_to_cache(statement)


def _write_to_cache(statement: Statement) -> str:
    """Write the receipt outside the user's working tree, remove the oldest there, and return a line that says where."""
    folder = default_folder() / "identity-receipts"
    when = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
    path = folder / f"{when}-{statement.predicate.digests.receipt[:8]}.json"
    try:
        write(statement, path)
        earlier = sorted(set(folder.glob("*.json")) - {path}, reverse=True)
        for old in earlier[_KEPT_RECEIPTS - 1 :]:
            old.unlink(missing_ok=True)
    except OSError as error:
        return f"no receipt is written: {folder}: {error.strerror}; name a file with --receipt"
    return f"receipt: {path}"


def _summary(result: Run, verdict: str) -> str:
    rows = [row for each in result.comparisons for row in each.rows]
    counts = Counter(row.status for row in rows if row.is_function)
    others = len(rows) - counts.total()
    failed = sum(each.fault is not None for each in result.comparisons)
    red = sum(control.is_red for control in result.controls)
    images = len({each.image for each in result.comparisons})
    return (
        f"SUMMARY {verdict}: {counted(images, 'image')}, {counted(counts.total(), 'function')}: "
        f"{', '.join(f'{counts[status]} {status}' for status in STATUSES)}; {counted(others, 'other difference')}; "
        f"{failed} not compared; {counted(len(result.controls), 'control')}: {red} red as planted, "
        f"{len(result.controls) - red} missed"
    )
