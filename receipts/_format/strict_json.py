"""A strict JSON parser that accepts a receipt however it was saved or pasted."""

import json
import math
import re
from typing import Any, NoReturn

from kernelgate.receipts._text import decode_text

MAX_DEPTH = 32

_FENCE = re.compile(r"^[ \t]*(?:`{3,}|~{3,})[^\n]*$", re.MULTILINE)
# What mail, chat and quoted comments put before a line. A JSON string cannot span lines, so removing it is safe.
_MARGIN = re.compile(r"^[ \t\xa0>]+", re.MULTILINE)
_CONFLICT = re.compile(r"^<{7} ", re.MULTILINE)


class _StrictnessError(ValueError):
    """Python's parser accepts the text, but a receipt may not hold it."""


def loads(data: bytes) -> Any:
    """Parse JSON, refusing duplicate keys, NaN, infinities and deep nesting. Raise `ValueError` with the cause."""
    try:
        text = decode_text(data).strip()
    except UnicodeError:
        raise ValueError("it is not text in UTF-8 or UTF-16, or it is cut short") from None
    if text.startswith(">") or "\xa0" in text:
        text = _MARGIN.sub("", text)
    if not text.startswith("{"):
        text = _unfenced(text)
    try:
        value = json.loads(
            text, object_pairs_hook=_without_duplicates, parse_constant=_refuse_constant, parse_float=_finite
        )
        _check_depth([value], MAX_DEPTH + 1)
    except json.JSONDecodeError as error:
        raise ValueError(_cause(text, error)) from None
    except _StrictnessError:
        raise
    except ValueError:
        # Python refuses to convert an integer of thousands of digits.
        raise ValueError("it holds too large a number") from None
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    return value


def _cause(text: str, error: json.JSONDecodeError) -> str:
    if _CONFLICT.search(text):
        return "it holds a merge conflict; keep one side whole, or make it again"
    if text.startswith("version https://git-lfs."):
        return "it is only a Git LFS pointer; `git lfs pull` fetches the file"
    return f"it is not whole JSON: {error}" if text else "it is empty"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise _StrictnessError(f"it holds {text:.40}, which is too large a number")
    return number


def _unfenced(text: str) -> str:
    """Return the receipt in a Markdown text, which may have other blocks, such as the commands that made it."""
    blocks = [block for block in _FENCE.split(text)[1::2] if block.lstrip().startswith("{")]
    ours = [block for block in blocks if "in-toto" in block]
    if len(ours) > 1:
        raise ValueError(f"it holds {len(ours)} receipts; give each a file of its own")
    return (ours or blocks or [text])[0]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise _StrictnessError(f"the key {key!r} appears twice")
            seen.add(key)
    return members


def _refuse_constant(name: str) -> NoReturn:
    raise _StrictnessError(f"it holds {name}, which is not JSON")


def _check_depth(container: Any, levels: int) -> None:
    if not levels:
        raise RecursionError
    members = container.values() if isinstance(container, dict) else container
    for member in members:
        if isinstance(member, (dict, list)):
            _check_depth(member, levels - 1)
