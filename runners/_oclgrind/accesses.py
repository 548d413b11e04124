"""The accesses that a report names, their lines in the source, and the right idioms that Oclgrind calls races."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelgate.runners._oclgrind.builds import own_text
from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.sources import Source

_ENTITY = re.compile(r"(?:[Ee]ntity|Work-item): +(?:Global\S+ Local(\S+) )?Group")
_GROUP = re.compile(r"entity: .*(Group\(.*?\))")
_PLACE = re.compile(r"At line (\d+) \(column \d+\) of (.*):$")
_ATOMIC = re.compile(r"@_Z\d+atom(?:ic)?_([a-z]+)")
_WRITE = re.compile(r"^store |@_Z\d+vstore|@llvm\.memset")
_READ = re.compile(r"= load |@_Z\d+vload")
_TICKET = re.compile(r"mem_fence\s*\([^;]*CLK_LOCAL_MEM_FENCE.*\batom(?:ic)?_(?:inc|dec|add|sub)\b", re.DOTALL)
_ATOMIC_CALL = re.compile(r"\batom(?:ic)?_\w+\s*\(")
_WIDER_BARRIER = re.compile(r"barrier\s*\((?!\s*CLK_LOCAL_MEM_FENCE\s*\))")
_SHOWN_CHARACTERS = 100
# How far before its compare-and-swap a loop may read the first guess, and how far after it the next.
_LINES_BEFORE_SWAP, _LINES_AFTER_SWAP = 12, 3


class Access(NamedTuple):
    who: str
    #: In LLVM's text. An asynchronous copy has none.
    instruction: str = ""
    file: str = ""
    line: int = 0

    @property
    def atomic(self) -> str:
        """The atomic operation, such as "add", or "" for a plain access."""
        return found[1] if (found := _ATOMIC.search(self.instruction)) else ""

    @property
    def verb(self) -> str:
        if self.atomic:
            return "updates it atomically"
        if _WRITE.search(self.instruction):
            return "writes it"
        return "reads it" if _READ.search(self.instruction) else "uses it"


def accesses_in(report: str) -> list[Access]:
    """List the accesses of a report. Each has a line for its work-item, one for its instruction, and its place."""
    accesses: list[Access] = []
    who, previous = "a work-item", ""
    for line in map(str.strip, report.splitlines()):
        if entity := _ENTITY.search(line):
            who = f"work-item {entity[1]}" if entity[1] else "an asynchronous copy"
        elif place := _PLACE.match(line):
            accesses.append(Access(who, previous, Path(place[2]).name, int(place[1])))
        elif line == "Debugging information not available.":
            accesses.append(Access(who, previous))
        elif line == "(location unknown)":
            accesses.append(Access(who))
        previous = line
    return accesses


class SourceLines:
    """The lines of a source and its headers, by file name."""

    def __init__(self, source: Source) -> None:
        self._files = {path.name: decode(data).split("\n") for path, data in source.headers.items()}
        self._files[source.path.name] = own_text(source).split("\n")

    def between(self, file: str, first: int, last: int | None) -> str:
        return "\n".join(self._files.get(file, [])[max(first, 1) - 1 : last])

    def place(self, access: Access) -> str:
        """Return " at FILE:LINE: TEXT", or "" if that is not known."""
        text = self.between(access.file, access.line, access.line).strip()[:_SHOWN_CHARACTERS]
        return f" at {access.file}:{access.line}: {text}" if access.line else ""


def is_right_idiom(pair: Sequence[Access], text: SourceLines) -> bool:
    """Tell whether a race on local memory is one of the ways in which right kernels use atomics."""
    if len(pair) != 2 or pair[0].file != pair[1].file:
        return False
    read, other = sorted(pair, key=lambda access: access.verb != "reads it")
    if read.verb != "reads it" or not read.line:
        return False
    distance = other.line - read.line
    if other.atomic == "cmpxchg":
        # The read is a guess, which the swap checks.
        is_in_loop = "while" in text.between(read.file, other.line, other.line) and " volatile " in read.instruction
        return -_LINES_AFTER_SWAP * is_in_loop <= distance <= _LINES_BEFORE_SWAP
    if other.atomic in ("min", "max", "or", "and"):
        # The read only saves an atomic that would change nothing.
        return distance in (0, 1) and text.between(read.file, read.line, read.line).lstrip().startswith("if")
    # Each work-item writes, fences and takes a ticket, and the last one reads.
    return other.verb == "writes it" and bool(_TICKET.search(text.between(read.file, other.line + 1, read.line)))


def is_hand_over(report: str, text: SourceLines, source: Source) -> bool:
    """Tell whether a race on global memory is a plain store that an atomic announces to another group's plain load.

    Oclgrind does not say what a barrier fences, so a source with one that may fence global memory has none.
    """
    by_verb = {access.verb: access for access in accesses_in(report) if access.line}
    write, read = by_verb.get("writes it"), by_verb.get("reads it")
    if write is None or read is None or len(set(_GROUP.findall(report))) < 2 or _WIDER_BARRIER.search(source.code):
        return False
    after_write, before_read = text.between(write.file, write.line, None), text.between(read.file, 1, read.line)
    return bool(_ATOMIC_CALL.search(after_write) and _ATOMIC_CALL.search(before_read))
