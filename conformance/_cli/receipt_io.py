"""Read the receipts that a command is given, and check the path at which it is to write one."""

import os
from collections.abc import Iterable
from pathlib import Path

from kernelgate._project.settings import InputError
from kernelgate.receipts._format.envelope import Envelope
from kernelgate.receipts._format.files import can_write
from kernelgate.receipts._format.statement import Statement, UnreadableError, read_signed
from kernelgate.receipts._render.escaping import for_log, one_line


def read_receipt(path: Path) -> tuple[Statement, Envelope | None]:
    """Read a receipt, with its envelope if it is signed. Raise `InputError` if it cannot be read."""
    try:
        return read_signed(path)
    except UnreadableError as error:
        raise InputError(for_log(one_line(str(error)))) from None


def check_receipt_path(path: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` if --receipt cannot be written, or names another kind of file, as in `--receipt *.tpdump`."""
    if path is None:
        return
    if not can_write(path.absolute()):
        raise InputError(f"--receipt={path} cannot be written")
    if not os.path.isfile(path):
        return
    if any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise InputError(f"{path}: it is an input, and the receipt would replace it")
    with path.open("rb") as file:
        start = file.read(64).lstrip()
    if path.suffix != ".json" and start and not start.startswith(b"{"):
        raise InputError(f"{path}: it is not a receipt, and the receipt would replace it")
