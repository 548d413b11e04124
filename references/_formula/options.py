"""The options by which a declaration says that a kernel is less exact on purpose, or breaks ties another way.

To add one, give it a field here, and say in `receipts/_compare/contracts.py` which of its values are looser.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from kernelgate.references._errors import DeclarationError
from kernelgate.references._formats import MATRIX_TYPES


def _option(default: object, valid: str, is_valid: Callable[[Any], bool]) -> Any:
    """Return the field of an option. `valid` says in words what `is_valid` takes, besides the default."""
    return field(default=default, metadata={"valid": valid, "is_valid": is_valid})


def _one_of(default: object, *others: object) -> Any:
    """Return the field of an option that takes one of a few values."""
    valid = " or ".join(repr(value) for value in (default, *others) if value is not None)
    return _option(default, valid, lambda value: type(value) is type(others[0]) and value in others)


@dataclass(frozen=True)
class Options:
    """The options that every op takes, unless its formula has a parameter of that name. No digest covers them."""

    #: The type to which the operands of every matrix product may be rounded or truncated.
    matmul: str | None = _one_of(None, *MATRIX_TYPES)
    #: Whether f16 subnormals may be flushed to zero where they enter a matrix product.
    flush_subnormals: bool = _one_of(False, True)
    #: Whether the elementary functions have fast math's error bounds, whatever the compiler's flags.
    fast_math: bool = _one_of(False, True)
    #: Which index wins where the largest values are equal.
    ties: str = _one_of("first", "last")
    #: Each floating-point output may also err by 2^-output_bits times the largest magnitude in its row.
    output_bits: int | None = _option(
        None, "a whole number from 4 to 23", lambda value: type(value) is int and 4 <= value <= 23
    )
    #: For `output_bits`, smaller sizes count as this.
    output_floor: float | None = _option(
        None, "a positive number", lambda value: type(value) in (int, float) and 0 < value < math.inf
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            is_default = type(value) is type(option.default) and value == option.default
            if not is_default and not option.metadata["is_valid"](value):
                raise DeclarationError(f"{option.name} is {option.metadata['valid']}, not {value!r}")
        if self.output_floor and not self.output_bits:
            raise DeclarationError("output_floor needs output_bits")

    @property
    def declared(self) -> dict[str, Any]:
        """Those that differ from their defaults, by name."""
        return {
            each.name: getattr(self, each.name) for each in fields(self) if getattr(self, each.name) != each.default
        }


OPTION_NAMES = tuple(option.name for option in fields(Options))
