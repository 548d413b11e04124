"""One difference between two receipts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from msgspec import UNSET

from kernelgate.receipts._format.records import to_json


class Level(StrEnum):
    """What a change means for a reviewer. The value starts its line in the output of `diff`."""

    REGRESSION = "WORRY"
    IMPROVEMENT = "better"
    NOTE = "note"


@dataclass(frozen=True)
class Change:
    """One difference. `what` is in our words; `subject` and `detail` may quote a receipt, so they must be escaped."""

    level: Level
    what: str
    detail: str = ""
    subject: str = ""

    def of(self, subject: str) -> "Change":
        """Return this change with a subject, such as the kernel that it is about."""
        return replace(self, subject=subject)


def regression(what: str, detail: str = "") -> Change:
    return Change(Level.REGRESSION, what, detail)


def improvement(what: str, detail: str = "") -> Change:
    return Change(Level.IMPROVEMENT, what, detail)


def note(what: str, detail: str = "") -> Change:
    return Change(Level.NOTE, what, detail)


def as_text(value: object) -> str:
    """Spell any value of a receipt for a person. One that is null or absent is the empty string."""
    if value is None or value is UNSET:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(to_json(value), ensure_ascii=False, sort_keys=True)


def from_to(old: object, new: object) -> str:
    """Return "old -> new"."""
    return f"{as_text(old) or 'none'} -> {as_text(new) or 'none'}"


def shape_text(shape: Mapping[str, int]) -> str:
    """Spell a shape as messages do, such as "rows=4 n=64"."""
    return " ".join(f"{dim}={size}" for dim, size in shape.items())
