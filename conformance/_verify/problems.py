"""What `verify` finds wrong, by the question that it answers with a no."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class Question(StrEnum):
    """What `verify` asks of receipts, in the order of its report."""

    INTACT = "intact"
    SIGNED = "signed"
    PASSED = "passed"
    FRESH = "fresh"
    KEPT = "kept"
    ENOUGH = "enough"


class Problem(NamedTuple):
    """One line of the report: `before`, then the `names`, which may be cut short, then `after`.

    Where there are too many problems to print, `subject` stands for the line.
    """

    question: Question
    subject: str
    before: str
    names: Sequence[str] = ()
    after: str = ""
    #: A command that would fix it, unless repeating the run does.
    remedy: str | None = None
    #: Sorts the worst check first. A problem of a whole run has (), and so comes before any check.
    rank: tuple[int, ...] = ()
