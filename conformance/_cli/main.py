"""Exits 0 when its check passes, 1 when it fails or checked nothing, and 2 for bad usage or unreadable input."""

import argparse
import importlib
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import kernelgate
from kernelgate._cli.output import print_error
from kernelgate._project.settings import InputError
from kernelgate.receipts._format.withdrawal import named_in, withdraw

# Each is a module here, with `add_arguments(parser)` and `run(arguments)`. Its docstring, after the first
# paragraph, ends its `--help`. If it sets `TAKES_PYTEST_ARGUMENTS`, unknown words become `arguments.for_pytest`.
_COMMANDS = {
    "init": "write a declaration to fill in for a source or a library, with the settings and the CI workflow",
    "check": "test a solution against a PyTorch problem in KernelBench's form",
    "mutate": "plant faults in your kernels' own sources, and list those that the gates miss",
    "verify": "check that receipts are intact, passed, fresh and enough",
    "show": "render receipts for a terminal, a pull request or a browser",
    "diff": "list what got worse between two receipts",
    "replay": "run a receipt's plan again, and compare the results",
    "sign": "sign a receipt with an SSH key",
    "limits": "list the resources of a compiled image's kernels, and check a launch against chips",
    "identity": "check that two images, folders or revisions hold the same machine code",
    "dumps": "check the dumps of a tensor-parallel run",
    "fabric": "check that ranks' RoCE ports pair up",
    "ops": "list the built-in ops, or describe some",
    "doctor": "list devices and compilers and what is missing, or test kernelgate on those devices",
}
_WRITE_RECEIPTS = ("mutate", "replay", "identity", "dumps", "fabric")
_INTERRUPTED = 130


class _Paragraphs(argparse.HelpFormatter):
    """Wraps a command's details to the terminal, and keeps their paragraphs and lists."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        def fill(item: str) -> str:
            hanging = "  " if item.startswith("- ") else ""
            return textwrap.fill(" ".join(item.split()), width, subsequent_indent=hanging, break_on_hyphens=False)

        return "\n\n".join("\n".join(map(fill, re.split(r"\n(?=- )", part))) for part in text.split("\n\n"))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        _withdraw_receipt(words)
        return _run(words)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _withdraw_receipt(words: list[str]) -> None:
    """Move aside the receipt that the command is to replace, unless it is also an input."""
    named, others = named_in(words[1:], "--receipt")
    if not named or words[0] not in _WRITE_RECEIPTS or {"-h", "--help"}.intersection(others):
        return
    if os.path.exists(named) and not any(os.path.exists(word) and os.path.samefile(word, named) for word in others):
        withdraw(Path(named))


def _run(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="kernelgate", description="The gates run under pytest. These commands do the rest.", epilog=__doc__
    )
    parser.add_argument("--version", action="version", version=f"kernelgate {kernelgate.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    module: Any = None
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False, formatter_class=_Paragraphs
        )
        # Each command loads only what it needs.
        if words[:1] == [name]:
            module = importlib.import_module(f"kernelgate._cli.{name}")
            command.epilog = (module.__doc__ or "").partition("\n\n")[2]
            module.add_arguments(command)
    arguments, others = parser.parse_known_args(words)
    if others and not getattr(module, "TAKES_PYTEST_ARGUMENTS", False):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.for_pytest = others
    try:
        status = int(module.run(arguments))
        sys.stdout.flush()
    except InputError as error:
        print_error(error)
        return 2
    except BrokenPipeError:
        # The reader left, as `head` does.
        _drop_output()
        return 1
    except OSError as error:
        file = f"{error.filename}: " if error.filename else ""
        print_error(f"{file}{error.strerror or error}")
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        return 2
    return status


def _drop_output() -> None:
    """Send stdout nowhere, or Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
