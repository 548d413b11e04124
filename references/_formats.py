"""Number formats as data, and rounding that does not depend on the installed ml_dtypes."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_EXPONENT_BITS = np.int64(0x7FF << 52)


@dataclass(frozen=True)
class Format:
    """A storage type. Integer formats have a precision of 0."""

    name: str
    dtype_name: str
    lowest: float
    largest: float
    precision: int = 0
    min_exponent: int = 0
    has_infinity: bool = True

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Formats are told apart with `is`, which must hold after pickling."""
        return (_named, (self.name,)) if FORMATS.get(self.name) is self else super().__reduce_ex__(protocol)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if not hasattr(np, self.dtype_name):
            # Late, since version 0.7 takes a second to load. It teaches NumPy the name.
            import ml_dtypes  # noqa: F401
        return np.dtype(self.dtype_name)

    @property
    def is_float(self) -> bool:
        return self.precision > 0

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding a normal value to nearest."""
        return 2.0**-self.precision

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest(self) -> float:
        return 2.0 ** (self.min_exponent - self.precision + 1)

    def spacing(self, values: Array) -> Array:
        """The gap between neighbours in the binade of each value."""
        magnitudes = np.asarray(values, np.float64).view(np.int64) & _EXPONENT_BITS
        binades = np.clip(magnitudes.view(np.float64), self.smallest_normal, 2 * self.largest)
        return np.asarray(binades * 2.0 ** (1 - self.precision))

    def round(self, values: Array) -> Array:
        """Round float64 values once, to nearest even.

        Subnormals, NaN and the sign of zero are kept. Overflow gives an infinity, or NaN if the format has none.
        Integer formats round to whole numbers, however large.
        """
        rounded = self._round_to_infinity(values)
        return rounded if self.has_infinity else np.where(np.isinf(rounded), np.nan, rounded)

    def round_range(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """Round both ends of ranges, and say where overflow may give NaN. Both are NaN where it must."""
        rounded = self._round_to_infinity(low)
        low, high = rounded, rounded if high is low else self._round_to_infinity(high)
        if self.has_infinity:
            return low, high, np.zeros((), bool)
        must = (low == np.inf) | (high == -np.inf)
        ends = (np.where(must, np.nan, np.clip(end, self.lowest, self.largest)) for end in (low, high))
        return next(ends), next(ends), np.isinf(low) | np.isinf(high)

    def _round_to_infinity(self, values: Array) -> Array:
        values = np.asarray(values, np.float64)
        if not self.is_float:
            return np.asarray(np.rint(values))
        with np.errstate(over="ignore", invalid="ignore"):
            if self is F32:
                return values.astype(np.float32).astype(np.float64)
            spacing = self.spacing(values)
            rounded = np.asarray(np.rint(values / spacing) * spacing)
            overflowed = np.abs(rounded) > self.largest
            return np.where(overflowed, rounded * np.inf, rounded) if overflowed.any() else rounded

    def encode(self, values: Array) -> Array:
        """Store values that this format holds exactly.

        +NaN gets CUDA's all-ones payload and -NaN is x86's default one, so kernels meet both.
        """
        if not self.is_float:
            return values.astype(self.dtype)
        stored = values.astype(np.float32).astype(self.dtype)
        positive_nan = np.isnan(values) & ~np.signbit(values)
        bits_of(stored)[positive_nan] = 2 ** (8 * self.dtype.itemsize - 1) - 1
        return stored


def bits_of(stored: Array) -> Array:
    """A view of an array as unsigned integers, for comparing bits."""
    return stored.view(f"u{stored.dtype.itemsize}")


def decode(stored: Array) -> Array:
    """The float64 values of a stored array."""
    if stored.dtype == np.float16 and stored.ndim:
        # NumPy converts each one in software, and a subnormal five times slower than this.
        return _every_f16().take(bits_of(stored), mode="wrap")
    with np.errstate(invalid="ignore"):
        return stored.astype(np.float64)


@cache
def _every_f16() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64)


def _floating(name: str, dtype_name: str, precision: int, max_exponent: int) -> Format:
    largest = (2 - 2.0 ** (1 - precision)) * 2.0**max_exponent
    return Format(name, dtype_name, -largest, largest, precision, 1 - max_exponent)


def _integer(name: str, dtype_name: str) -> Format:
    info = np.iinfo(dtype_name)
    return Format(name, dtype_name, info.min, info.max)


F32 = _floating("f32", "float32", 24, 127)
F16 = _floating("f16", "float16", 11, 15)
BF16 = _floating("bf16", "bfloat16", 8, 127)

# An op's `dtype` and `accum` are one of these. Single operands may be any of `FORMATS`.
FLOATS = {format.name: format for format in (F32, F16, BF16)}
FORMATS = FLOATS | {
    format.name: format
    for format in (
        Format("e4m3", "float8_e4m3fn", -448.0, 448.0, 4, -6, has_infinity=False),
        _floating("e5m2", "float8_e5m2", 3, 15),
        _integer("i64", "int64"),
        _integer("i32", "int32"),
        _integer("i8", "int8"),
        _integer("u8", "uint8"),
        Format("u4", "uint8", 0, 15),  # One to a byte; `pack=` lays them out.
    )
}


def _named(name: str) -> Format:
    return FORMATS[name]


def with_precision(bits: int) -> Format:
    """A format with fp32's range that keeps `bits` significant bits."""
    return F32 if bits == F32.precision else _floating(f"{bits}-bit", "float32", bits, 127)
