"""The schedules in which a rewritten kernel can run, as support.cu reads them."""

import struct
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

VARIABLE = "kernelgate_schedule"
TABLE_BYTES = 4232 << 10
#: The start of the table: a `Violation`, with its site plus one.
VIOLATION = struct.Struct("<IiII")
_EVERY_SITE = range(1 << 31)


class Late(IntEnum):
    """What a schedule holds back."""

    NOTHING = 0
    WARPS = 1
    GROUPS = 2
    LANES = 3
    STORES = 4
    COPIES = 5
    RESULTS = 6


class Checked(Enum):
    """What a check holds an instruction to."""

    OPERAND = auto()
    SHARED = auto()
    PRIVATE = auto()
    MASK = auto()


class Overtaken(IntEnum):
    """When a kernel lets a dependent launch start, and then pauses."""

    NEVER = 0
    AT_ITS_TRIGGER = 1
    AT_ONCE = 2


class Extent(NamedTuple):
    """The addresses of an operand, and of the guard zones around it."""

    lowest: int
    start: int
    end: int
    highest: int


@dataclass(frozen=True)
class Schedule:
    late: Late = Late.NOTHING
    #: Whether the last warps, groups or lanes are the latest, and not the first.
    is_reversed: bool = False
    #: The one kernel, by its number, and those of its sites that hold anything back. None stands for all.
    only: tuple[int, range] | None = None
    #: Whether unoptimised builds run, for their checks of private arrays. Their outputs mean nothing.
    is_unoptimised: bool = False

    def packed(self, table: int, kernel: int, overtaken: Overtaken, operands: int = 0, count: int = 0) -> bytes:
        """Return the value of `VARIABLE` for a kernel, given the addresses of the table and of so many `Extent`s."""
        sites = _EVERY_SITE if self.only is None else self.only[1] if self.only[0] == kernel else range(0)
        fields = (kernel, self.late, self.is_reversed, sites.start, len(sites), overtaken)
        return struct.pack("<Q6IQI", table, *fields, operands, count)
