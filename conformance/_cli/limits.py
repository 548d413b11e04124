"""`kernelgate limits`: list what an image's kernels use, or check one launch against chips.

With --threads, --shared or --groups it checks a launch, by default against the project's chips. Otherwise it lists the
kernels for the chips that the image was built for. It exits 0 when every selected kernel fits, and 1 when a rule is
broken, a chip has no machine code in the file, or nothing could be judged. It exits 2 for a file that is cut, corrupt,
too large or no image, and for an unknown chip or kernel.

A kernel cannot be judged if it has only PTX for the chip, is built for an unknown chip, or is relocatable. A listing
only notes such a kernel, and the check of a launch fails.

The columns are these:

- `code` is the compiler's target, where it differs from the chip.
- `registers` is one thread's. On AMD it counts vector registers, and on Intel it is the GRF mode.
- `shared` is static shared memory, without the 1,024 bytes that NVIDIA reserves from sm_90 on and cuobjdump includes.
- `spills` is spills and stack in bytes, for a thread or, from some Intel compilers, for a sub-group.
- `bound` is the launch bound, or the required group size.
- `occupancy` is the share of a core's warps that such groups can fill. On Intel it is an upper estimate, which ignores
  barriers and the rounding of shared memory.

The JSON has `version` (1), `image`, `outcome` (pass or fail), `problems`, `notes` and `kernels`. Later releases may add
keys and reword messages. Each entry of `kernels` is one kernel on one chip, with null for what is unknown:

- `name`, `symbol`, `chip`, `target` and `origin` identify it.
- `registers`, `shared_bytes`, `reserved_shared_bytes`, `spill_bytes`, `sub_group`, `launch_bound`, `required_threads`,
  `cluster` and `parameter_bytes` are what the compiler gave it.
- `threads` is the group that was judged, and `occupancy` runs from 0 to 1.
- `nearest` is the fullest limit, as `rule`, `used` and `limit`. `broken` has each broken one, with a `reason` and a
  `message` too.
"""

import argparse
import contextlib
import dataclasses
import difflib
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelgate._cli import limits_output
from kernelgate._collector import collector_paused
from kernelgate._project.chips import find_chip, known_chips, served_chips
from kernelgate._project.settings import InputError, find_project
from kernelgate.receipts._progress import Progress, Status
from kernelgate.receipts._text import abridged, counted
from kernelgate.runners._api.device import Triple
from kernelgate.runners._chips.loadable import bare_target, by_number, loadable_code, loadable_ptx, why_no_code
from kernelgate.runners._chips.survey import Query, Survey
from kernelgate.runners._chips.table import Chip
from kernelgate.runners._images.reading import codes
from kernelgate.runners._images.records import Code, ImageError
from kernelgate.runners._images.symbols import answers_to, readable

_NAMES_SHOWN = 5


class _Gap(NamedTuple):
    """Something that could not be checked. If it does not fail the command, it is printed as a note."""

    message: str
    fails: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("image", type=Path, metavar="IMAGE", help="a compiled image, or a library, object or program that holds some")
    add("--chip", action="append", default=[], help="a chip to check the kernels against; repeat it, or use commas")
    add("--kernel", help="a kernel's symbol or C++ name; by default, every kernel")
    add(
        "--threads", type=_sizes, metavar="N", help="threads in a group, as 256 or 16,16; by default, the most that fit"
    )
    add("--shared", type=_bytes, metavar="BYTES", help="dynamic shared memory, opted in")
    add("--groups", type=_sizes, metavar="N", help="groups in the grid, as 4096 or 64,64,8")
    add("--json", action="store_true", help="print JSON in place of the table")


@collector_paused()
def run(arguments: argparse.Namespace) -> int:
    try:
        survey = Survey(_query(arguments))
        with contextlib.closing(_with_progress(arguments.image)) as found:
            survey.add(found)
    except ImageError as error:
        raise InputError(str(error)) from None
    _require_kernel(survey, arguments.image)
    survey.rows.sort(key=lambda row: (by_number(row.chip), readable(row.usage.name)))
    image = str(arguments.image)
    gaps = list(_gaps(survey, image))
    problems = [gap.message for gap in gaps if gap.fails]
    notes = [gap.message for gap in gaps if not gap.fails]
    report = limits_output.LimitsReport(image, survey.query.is_launch, survey.rows, problems, notes)
    if arguments.json:
        limits_output.write_json(report)
    else:
        limits_output.write_table(report)
    return 0 if report.passed else 1


def _query(arguments: argparse.Namespace) -> Query:
    project = find_project(Path.cwd())
    known = known_chips(project)
    # Our own table prints targets such as sm_90a, so accept one as the name of its chip.
    written = [name.strip() for option in arguments.chip for name in option.split(",")]
    plain = [name if name in known else bare_target(name) for name in written]
    chips = list(dict.fromkeys(find_chip(name, known) for name in plain))
    query = Query(known, chips, arguments.kernel, arguments.threads, arguments.groups, arguments.shared)
    if query.is_launch and not chips and (targets := served_chips(project)):
        backends = {code.backend for code in codes(arguments.image)}
        return dataclasses.replace(query, chips=[chip for chip in targets if chip.backend in backends])
    return query


def _require_kernel(survey: Survey, image: Path) -> None:
    """Raise an `InputError`, with the nearest names, if --kernel matches none of the image's kernels."""
    written = survey.query.kernel
    if written is None or not survey.symbols or any(answers_to(each, written) for each in survey.symbols):
        return
    known = sorted(set(map(readable, survey.symbols)))
    near = [name for name in known if written in name] or difflib.get_close_matches(written, known)
    hint = f"near it are {_name_list(near)}" if near else f"it has {_name_list(known)}"
    raise InputError(f"{image}: it has no kernel {written!r}; {hint}")


def _gaps(survey: Survey, image: str) -> Iterator[_Gap]:
    """Yield each part of the query that could not be checked."""
    query = survey.query
    if not survey.symbols and not any(code.kind == "ir" for code in survey.codes):
        yield _Gap(f"{image} holds no {'kernels' if survey.codes else 'GPU code'}")
        return
    # A plain listing asks about no kernel in particular, so there a kernel without code is only a note.
    needs_every_kernel = query.is_launch or query.kernel is not None
    for chip in query.chips:
        yield from _gaps_on_chip(survey, image, chip, needs_every_kernel)
    only_ir = survey.lacking(None)
    if not query.chips and (only_ir or not survey.rows):
        what = _kernel_list(only_ir) if only_ir else "its kernels"
        message = f"{image} holds only PTX or other IR of {what}; build them for a chip"
        yield _Gap(message, fails=needs_every_kernel or not survey.rows)
    if unknown := sorted({row.chip for row in survey.rows if row.fit is None}, key=by_number):
        advice = "name a chip with --chip, or add one to pyproject.toml"
        message = f"not judged, since no chip is known by that name: {', '.join(unknown)}; {advice}"
        yield _Gap(message, fails=query.is_launch or not any(row.fit for row in survey.rows))
    readable_units = {code.unit for code in survey.codes if code.kind != "ir"}
    unread_units = sorted({code.unit for code in survey.codes} - readable_units)
    if survey.rows and unread_units:
        message = f"not judged, since it holds only IR: {_name_list(unread_units)}"
        yield _Gap(message, fails=query.is_launch and not query.kernel)
    if unlinked := sorted({row.usage.name for row in survey.rows if row.usage.unlinked}):
        message = f"linking may still raise the resources of {_kernel_list(unlinked)}; read the linked file"
        yield _Gap(message, fails=query.is_launch)


def _gaps_on_chip(survey: Survey, image: str, chip: Chip, needs_every_kernel: bool) -> Iterator[_Gap]:
    lacking = survey.lacking(chip.name)
    has_rows = any(row.chip == chip.name for row in survey.rows)
    if chip.backend == "metal":
        yield _Gap(f"{chip.name} has no image to read; gate 5 checks a declared Metal kernel against it")
    elif not loadable_code(survey.codes, chip):
        yield _Gap(f"{image} {why_no_code(survey.codes, chip)}")
    elif lacking:
        ptx = " (the driver may compile some from PTX)" if loadable_ptx(survey.codes, chip) else ""
        message = f"{image} holds no code for {chip.name} of {_kernel_list(lacking)}{ptx}"
        yield _Gap(message, fails=needs_every_kernel or not has_rows)
    elif not has_rows:
        yield _Gap(f"{image} holds no kernels for {chip.name}")


def _kernel_list(symbols: list[str]) -> str:
    # A library may have thousands, so demangle only those that are shown.
    listing = _name_list([*map(readable, symbols[:_NAMES_SHOWN]), *symbols[_NAMES_SHOWN:]])
    return listing if len(symbols) == 1 else f"{len(symbols)} kernels: {listing}"


def _name_list(found: list[str]) -> str:
    return abridged((name if len(name) <= 100 else f"{name[:97]}..." for name in found), _NAMES_SHOWN)


def _with_progress(image: Path) -> Generator[Code, None, None]:
    count = 0
    with Progress().step(f"reading {image.name}", watch=lambda: Status(counted(count, "image"))):
        for code in codes(image):
            count += 1
            yield code


def _sizes(text: str) -> Triple:
    if not re.fullmatch(r"[0-9]{1,15}( *[,x] *[0-9]{1,15}){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not one to three integers, as in 256 or 16,16")
    x, y, z, *_ = *map(int, re.split("[,x]", text)), 1, 1
    return x, y, z


def _bytes(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes")
    return int(text)
