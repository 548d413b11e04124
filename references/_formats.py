"""Number formats as data, and rounding that does not depend on the installed ml_dtypes."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from kernelgate.references._arrays.array import asarray

Array = NDArray[Any]

# The bits that the least exact of the fast-math functions keep.
FAST_MATH_BITS = 11
_EXPONENT_BITS = np.int64(0x7FF << 52)


@dataclass(frozen=True)
class Format:
    """A type in which numbers are stored."""

    name: str
    #: NumPy's name for it.
    dtype_name: str
    lowest: float
    largest: float
    #: The number of significant bits, with the implicit one. It is 0 for an integer format.
    precision: int = 0
    #: The exponent of the smallest normal number.
    min_exponent: int = 0
    has_infinity: bool = True
    #: In a format with no -0, that bit pattern is the only NaN.
    has_negative_zero: bool = True

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle a built-in format by its name, since formats are told apart with `is`."""
        return (_named, (self.name,)) if FORMATS.get(self.name) is self else super().__reduce_ex__(protocol)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if not hasattr(np, self.dtype_name):
            # This teaches NumPy the name. It is imported late, since version 0.7 takes a second to load.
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
        """The smallest positive value, which is a subnormal."""
        return 2.0 ** (self.min_exponent - self.precision + 1)

    def spacing(self, values: Array) -> Array:
        """Return the gap between this format's neighbouring numbers in the binade of each value."""
        exponent_bits = asarray(values).astype(np.float64, copy=False).view(np.int64) & _EXPONENT_BITS
        binades = exponent_bits.view(np.float64).clip(self.smallest_normal, 2 * self.largest)
        return asarray(binades * 2.0 ** (1 - self.precision))

    def round(self, values: Array) -> Array:
        """Round float64 values once, to nearest even.

        Subnormals, NaN and the sign of zero are kept. Overflow gives an infinity, or NaN if the format has none.
        A format with no -0 gives +0. Integer formats round to the nearest integer, however large.
        """
        rounded = self._round_with_infinities(values)
        if not self.has_negative_zero:
            rounded = rounded + 0.0
        return rounded if self.has_infinity else np.where(np.isinf(rounded), np.nan, rounded)

    def round_range(self, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """Round both ends of ranges, and also return where overflow may give NaN. Both ends are NaN where it must."""
        is_one_array = high is low
        low = self._round_with_infinities(low)
        high = low if is_one_array else self._round_with_infinities(high)
        if self.has_infinity:
            return low, high, np.zeros((), bool)
        may_overflow, must_overflow = np.isinf(low) | np.isinf(high), (low == np.inf) | (high == -np.inf)
        low, high = (np.where(must_overflow, np.nan, np.clip(end, self.lowest, self.largest)) for end in (low, high))
        return low, high, may_overflow

    def _round_with_infinities(self, values: Array) -> Array:
        """Round as `round` does, but overflow to an infinity even if the format has none."""
        values = asarray(values).astype(np.float64, copy=False)
        if not self.is_float:
            return asarray(np.rint(values))
        with np.errstate(over="ignore", invalid="ignore"):
            if self is F32:
                return values.astype(np.float32).astype(np.float64)
            spacing = self.spacing(values)
            rounded = asarray(np.rint(values / spacing) * spacing)
            overflowed = np.abs(rounded) > self.largest
            return np.where(overflowed, rounded * np.inf, rounded) if overflowed.any() else rounded

    def encode(self, values: Array) -> Array:
        """Convert float64 values that this format holds exactly to its NumPy type.

        +NaN gets CUDA's all-ones payload and -NaN is x86's default one, so kernels are given both.
        """
        if not self.is_float:
            return values.astype(self.dtype)
        stored = values.astype(np.float32).astype(self.dtype)
        if self.has_negative_zero:
            positive_nan = np.isnan(values) & ~np.signbit(values)
            bits_of(stored)[positive_nan] = 2 ** (8 * self.dtype.itemsize - 1) - 1
        return stored


def bits_of(stored: Array) -> Array:
    """View an array as unsigned integers, for comparing bits."""
    return stored.view(f"u{stored.dtype.itemsize}")


def decode(stored: Array) -> Array:
    """Convert a stored array to float64. One of 64-bit integers, which that would round, is only copied."""
    if stored.dtype.kind in "iu" and stored.itemsize == 8:
        return stored.copy()
    if stored.dtype == np.float16 and stored.ndim:
        # NumPy converts each one in software, and a subnormal five times slower than this.
        return _every_f16().take(bits_of(stored), mode="wrap")
    with np.errstate(invalid="ignore"):
        return stored.astype(np.float64)


@cache
def _every_f16() -> Array:
    """Return the float64 value of each f16 bit pattern."""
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
        Format("e4m3fnuz", "float8_e4m3fnuz", -240.0, 240.0, 4, -7, has_infinity=False, has_negative_zero=False),
        Format("e5m2fnuz", "float8_e5m2fnuz", -57344.0, 57344.0, 3, -15, has_infinity=False, has_negative_zero=False),
        _integer("i64", "int64"),
        _integer("u64", "uint64"),
        _integer("i32", "int32"),
        _integer("i8", "int8"),
        _integer("u8", "uint8"),
        Format("bool", "bool", 0, 1),
        Format("u4", "uint8", 0, 15),  # One to a byte; `pack=` lays them out.
    )
}


def _named(name: str) -> Format:
    return FORMATS[name]


def with_precision(bits: int) -> Format:
    """Return a format with fp32's range that keeps `bits` significant bits."""
    return F32 if bits == F32.precision else _floating(f"{bits}-bit", "float32", bits, 127)


TF32 = replace(with_precision(11), name="tf32")
# What `matmul=` may name.
MATRIX_TYPES = {format.name: format for format in (TF32, F16, BF16)}
