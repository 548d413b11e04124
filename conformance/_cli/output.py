"""Print text that came from a user's files, so that it cannot start a line, or steer a terminal or a CI runner."""

import sys
from collections.abc import Iterable

from kernelgate.receipts._format.privacy import printable
from kernelgate.receipts._render.escaping import for_log, one_line
from kernelgate.receipts._text import emit


def print_lines(lines: Iterable[str]) -> None:
    emit(for_log("\n".join(map(one_line, lines))))


def print_error(message: object) -> None:
    print(for_log(printable(f"kernelgate: {message}")), file=sys.stderr)
