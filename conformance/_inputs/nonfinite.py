"""Patterns with NaN and infinities in them."""

import math
from functools import partial

import numpy as np

from kernelgate._declare.kernel import Domain
from kernelgate._inputs.patterns import masked_run
from kernelgate._inputs.rows import ANYWHERE, POSITIONS, Pattern, ReductionRows
from kernelgate.references._formats import Array

_VALUES = {"NaN": math.nan, "+Inf": math.inf, "-Inf": -math.inf}
_NEGATIVE_NAN = math.copysign(math.nan, -1)


def _at(label: str, *entries: tuple[float, str], background: float | None = None) -> Pattern:
    """Return a pattern that puts each value at its position, among normal values or else among `background`."""

    def draw(rows: ReductionRows) -> Array:
        values = rows.normal() if background is None else rows.full(background)
        for value, position in entries:
            values[:, rows.index(position)] = value
        return values

    held = [*(value for value, _ in entries), background]
    nonfinite = tuple(value for value in held if value is not None and not math.isfinite(value))
    return Pattern(label, draw, needs_row=True, nonfinite=nonfinite)


def _only(label: str, value: float) -> Pattern:
    return Pattern(f"nothing but {label}", lambda rows: rows.full(value), nonfinite=(value,))


def _mostly(label: str, value: float) -> Pattern:
    def draw(rows: ReductionRows) -> Array:
        return np.where(rows.uniform(0, 4) < 3, value, rows.normal())

    return Pattern(f"mostly {label}", draw, needs_row=True, nonfinite=(value,))


# The first three are what every shape gets, however large. A pattern that is listed twice comes up twice as often.
_PATTERNS = (
    *(_at(f"{label} last", (value, "last")) for label, value in _VALUES.items()),
    *(_only(label, value) for label, value in _VALUES.items()),
    _only("NaN with its sign set", _NEGATIVE_NAN),
    *(
        _at(f"{label} {where}", (value, where))
        for label, value in _VALUES.items()
        for where in (*POSITIONS, ANYWHERE)
        if where != "last"
    ),
    *(_at(f"NaN with its sign set {where}", (_NEGATIVE_NAN, where)) for where in ("first", ANYWHERE)),
    _at("+Inf first and -Inf last", (math.inf, "first"), (-math.inf, "last")),
    _at("+Inf and -Inf anywhere", (math.inf, ANYWHERE), (-math.inf, ANYWHERE)),
    _at("+Inf before NaN", (math.inf, "first"), (math.nan, ANYWHERE)),
    _at("NaN before +Inf", (math.nan, ANYWHERE), (math.inf, "last")),
    *(_at(f"{label} in several places", *[(_VALUES[label], ANYWHERE)] * 4) for label in ("NaN", "+Inf") * 2),
    *(_at(f"{label} among zeros", (value, ANYWHERE), background=0.0) for label, value in _VALUES.items()),
    *(_at(f"NaN {where} among -Inf", (math.nan, where), background=-math.inf) for where in ("first", "last", ANYWHERE)),
    *(_at(f"one number, {where}, among -Inf", (-3.0, where), background=-math.inf) for where in ("first", "last")),
    _at("one number among NaN", (-3.0, ANYWHERE), background=math.nan),
    _mostly("-Inf", -math.inf),
    _mostly("NaN", math.nan),
    *(
        Pattern(
            f"a {side} run of -Inf beside values near {offset}",
            partial(masked_run, leading=side == "leading", value=-math.inf, offset=offset),
            needs_row=True,
            nonfinite=(-math.inf,),
        )
        for side in ("leading", "trailing")
        for offset in (0, 0, -1000)
    ),
)


def nonfinite_patterns(domain: Domain | None) -> tuple[Pattern, ...]:
    """Return the non-finite patterns that a domain allows, the essential ones first. No domain holds NaN."""
    if domain is None:
        return _PATTERNS
    low, high = domain
    return tuple(pattern for pattern in _PATTERNS if all(low <= value <= high for value in pattern.nonfinite))
