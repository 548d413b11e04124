"""`kernelgate sign`: put an intact receipt in a signed envelope.

The signed file holds the receipt, and every command reads it as one. Signing it again with another key adds a
signature. A damaged receipt is not signed.
"""

import argparse
from pathlib import Path

from kernelgate._cli.output import print_lines
from kernelgate._cli.receipt_io import read_receipt
from kernelgate._project.settings import InputError
from kernelgate.receipts._format.envelope import Envelope
from kernelgate.receipts._format.integrity import damage
from kernelgate.receipts._format.signing import SigningError, key_of, sign
from kernelgate.receipts._format.statement import UnreadableError, encode, read_signed, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("receipt", type=Path, metavar="RECEIPT")
    parser.add_argument(
        "--key", type=Path, required=True, help="an SSH private key, or the public half of one that ssh-agent holds"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PATH",
        help="the signed file (default: NAME.dsse.json, or the given file if that is signed already)",
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        return _sign(arguments.receipt, arguments.key, arguments.output)
    except SigningError as error:
        raise InputError(str(error)) from None
    except OSError as error:
        raise InputError(f"{arguments.output or arguments.receipt}: {error.strerror}") from None


def _sign(path: Path, key: Path, output: Path | None) -> int:
    statement, envelope = read_receipt(path)
    problems = list(damage(statement))
    if envelope and not all(key_of(envelope, signature) for signature in envelope.signatures):
        problems.append("one of its signatures does not match")
    if problems:
        print_lines([f"FAIL {path} is not signed", *(f"  not intact: {problem}" for problem in problems)])
        return 1
    if output is None:
        output = path if envelope and path.suffix == ".json" else path.with_suffix(".dsse.json")
    if not key.is_file():
        raise InputError(f"{key}: there is no such key file")
    if output.exists() and output.samefile(key):
        raise InputError(f"--output={output} is the key")
    signed = sign(envelope or _envelope_for(encode(statement), output), key)
    write(signed, output)
    print_lines([f"{output}: signed by {signed.signatures[-1].key}; its verdict is {statement.predicate.verdict}"])
    return 0


def _envelope_for(payload: bytes, output: Path) -> Envelope:
    """Wrap a bare receipt, keeping the good signatures that `output` already has on the very same one."""
    try:
        envelope = read_signed(output)[1] if output.is_file() else None
    except UnreadableError:
        envelope = None
    if envelope is None or envelope.payload != payload:
        return Envelope(payload)
    return Envelope(payload, tuple(signature for signature in envelope.signatures if key_of(envelope, signature)))
