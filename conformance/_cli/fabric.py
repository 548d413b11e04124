"""`kernelgate fabric`: pair the ranks' RoCE ports, list this machine's, or check a design.

It reads files, and opens no connection. It exits 0 when every rank accepts the pairing, and 1 when any refuses or a
listing may be incomplete. It exits 2 for bad usage, for a listing that cannot be read, and for a name in --ports that
has no IPv4 address on any rank. A receipt has the listings' hashes, but not their names or addresses.

Ports are paired like this:

- A port is in use when it has an IPv4 GID. Addresses in 169.254/16 count only with --ports, or on a rank that has no
  others.
- Ranks pair over RoCE v2. If one has only v1 and all have v1, they pair over v1, with a warning.
- A rank's k-th port on a subnet pairs with its peer's k-th port there. A port with several subnets uses the lowest one
  that has a partner. The pairs to one peer are its stripes. Indices, as in `(0,1)`, count only the ports in use.
- If a peer is left with no pair, the report names the ports that are still free. They are not paired, since nothing in
  a listing shows that they reach each other.

A rank refuses for these reasons:

- P4: a peer has no pair. A ring of four ranks fails this way, since a gather writes to every peer.
- P5: its peers have different numbers of pairs.
- P6: one of its ports serves no peer.
- P7: a peer has another number of ports in use.
- same-address: a peer has one of its addresses. Give one listing for each machine, even if it runs several ranks.

The report names the layout, such as straight, crossed, switched, ring or irregular. It takes a shared subnet for a
cable. So separate cables on one subnet may pair wrongly, a routed fabric is refused, and a link that is down does not
show. A rank may have more than two ports, and the report then notes that TensorFold's gather takes only two.

A listing may be pasted with tabs or spaces, as Markdown or a quotation, with the prefixes of `pdsh`, `mpirun` or
`grep`, with colours, or as UTF-16. Prompts and prose around the table are skipped, unless a line has both a GID and a
RoCE version. A row that was wrapped or cut is refused, and so is a file over 4 MiB. Two machines in one file are
refused if they share a device's name, or if `pdsh` names them.

A listing may be incomplete if its number of rows is not what `n_gids_found` states, or if it has a header and lacks
that last line. The check is then unproven, unless --ports names the ports to pair.

--check runs its file as Python, and takes `worlds`, `staggered` and `waive` from the file's variables. See
`help(kernelgate.fabric.check)`.
"""

import argparse
import contextlib
import dataclasses
import runpy
import sys
import tempfile
import time
from pathlib import Path

from kernelgate._cli.output import print_error, print_lines
from kernelgate._cli.receipt_io import check_receipt_path
from kernelgate._project.settings import InputError
from kernelgate._provenance.stamp import subject
from kernelgate._ranks.fabric.cabling import DEFAULT_PREFIX, cabling_controls, check_cabling, refusal_summary
from kernelgate._ranks.fabric.listing import format_listing, read_listing
from kernelgate._ranks.fabric.sysfs import collect
from kernelgate._ranks.receipt import name_in_receipt, write_receipt
from kernelgate._ranks.results import controls_line, why_void
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._render.escaping import for_log
from kernelgate.receipts._text import emit

# The options that each mode takes.
_OPTIONS = {"FILE": ("prefix", "ports", "receipt"), "--collect": ("sysfs",), "--check": ("receipt",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="each rank's show_gids, in rank order")
    parser.add_argument(
        "--prefix", type=_prefix, metavar="BITS", help=f"the length of a subnet's prefix; {DEFAULT_PREFIX} by default"
    )
    parser.add_argument(
        "--ports", type=_names, metavar="NAMES", help="pair only these: DEV, DEV:PORT or interfaces, with commas"
    )
    parser.add_argument("--collect", action="store_true", help="print this machine's listing, from sysfs")
    parser.add_argument("--sysfs", type=Path, metavar="ROOT", help="where --collect finds sysfs; /sys by default")
    parser.add_argument("--check", type=Path, metavar="MODULE.py", help="test your own pairing functions in this file")
    parser.add_argument("--receipt", type=Path, metavar="PATH", help="write a receipt")


def _prefix(text: str) -> int:
    bits = text.removeprefix("/")
    if not (bits.isdecimal() and 1 <= int(bits) <= 32):
        raise argparse.ArgumentTypeError(f"{text} is not a prefix length from 1 to 32")
    return int(bits)


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("it names no port")
    return names


def run(arguments: argparse.Namespace) -> int:
    given = {"FILE": arguments.files, "--collect": arguments.collect, "--check": arguments.check}
    modes = [mode for mode, value in given.items() if value]
    if len(modes) != 1:
        raise InputError("give either a show_gids listing for each rank, or --collect > FILE, or --check MODULE.py")
    for option in ("prefix", "ports", "sysfs", "receipt"):
        if getattr(arguments, option) is not None and option not in _OPTIONS[modes[0]]:
            raise InputError(f"--{option} does not go with {modes[0]}")
    if arguments.collect:
        return _collect(arguments.sysfs or Path("/sys"))
    check_receipt_path(arguments.receipt, arguments.files or [arguments.check])
    return _check(arguments.check, arguments.receipt) if arguments.check else _pair(arguments)


def _collect(root: Path) -> int:
    gids, inactive = collect(root)
    for warning in inactive if gids else ["no port has a GID"]:
        print_error(f"warning: {warning}")
    emit(for_log(printable(format_listing(gids).rstrip())))
    return 0 if gids else 1


def _pair(arguments: argparse.Namespace) -> int:
    """Check that the listings' ranks pair up, and return the exit status."""
    started, prefix = time.time(), arguments.prefix or DEFAULT_PREFIX
    listings = [read_listing(path) for path in arguments.files]
    if len(listings) < 2:
        raise InputError(f"{listings[0].name} has nobody to pair with; give a listing for each of two or more ranks")
    check = check_cabling(listings, prefix, arguments.ports or ())
    controls = cabling_controls()
    failure = why_void(controls) or (refusal_summary(check) if check.findings else None)
    verdict = f"FAIL: {failure}" if failure else f"{check.outcome.upper()}: {check.detail}"
    for warning in check.warnings:
        print_error(f"warning: {warning.summary} [{warning.reason}]")
    print_lines([*check.report, controls_line(controls), verdict])
    if arguments.receipt:
        # A listing is often named after its host.
        subjects = [subject(f"rank {rank}", sha256_of(own.data), "listing") for rank, own in enumerate(listings)]
        selection = {"prefix": prefix, "ports_named": bool(arguments.ports)}
        write_receipt(arguments.receipt, "fabric", "cabling", started, subjects, selection, [check], controls)
    return 1 if failure or check.outcome != Outcome.PASS else 0


def _check(path: Path, receipt: Path | None) -> int:
    """Check the design in a user's module, and return the exit status."""
    from hypothesis.configuration import set_hypothesis_home_dir

    from kernelgate._ranks.fabric.designs import judge, report, why_failed
    from kernelgate._ranks.fabric.search import Design

    started, folder, known_modules = time.time(), path.resolve().parent, set(sys.modules)
    with contextlib.ExitStack() as stack:
        # Hypothesis would leave its cache in the current folder.
        set_hypothesis_home_dir(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(set_hypothesis_home_dir, None)
        sys.path.insert(0, str(folder))
        stack.callback(sys.path.remove, str(folder))
        try:
            source = path.read_bytes()
            names = runpy.run_path(str(path))
        except (Exception, SystemExit) as error:
            if isinstance(error, OSError) and error.filename == str(path):
                raise InputError(f"{path}: {error.strerror}") from None
            raise InputError(f"{path}: {type(error).__name__}: {error}") from None
        design = Design(
            **{field.name: names[field.name] for field in dataclasses.fields(Design) if field.name in names}
        )
        try:
            checks, controls = judge(design)
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None
    print_lines(report(design, checks, controls))
    if receipt:
        files = {path: source} | {file: file.read_bytes() for file in _imported_from(folder, known_modules)}
        named = {name_in_receipt(file): sha256_of(data) for file, data in files.items()}
        subjects = [subject(n, digest, "external" if n.startswith(".../") else "source") for n, digest in named.items()]
        selection = {"worlds": sorted(design.worlds), "staggered": bool(design.staggered), "waive": dict(design.waive)}
        write_receipt(receipt, "fabric", "design", started, subjects, selection, checks, controls)
    return 1 if why_failed(checks, controls) else 0


def _imported_from(folder: Path, known_modules: set[str]) -> list[Path]:
    """List the files of the modules and packages in `folder` that the checked module imported."""
    files = []
    for name, module in list(sys.modules.items()):
        if name in known_modules or not (filename := getattr(module, "__file__", None)):
            continue
        file, package = Path(filename), folder / name.partition(".")[0]
        if (file.parent == folder or file.is_relative_to(package)) and file.is_file():
            files.append(file)
    return sorted(files)
