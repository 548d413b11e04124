"""What the type in which a kernel adds means for the error of its sums."""

from kernelgate.references._arrays.array import asarray
from kernelgate.references._formats import F32, Array, Format
from kernelgate.references._intervals.error_bounds import JUDGED_MAGNITUDE, SMALLEST_NORMAL, U


class Accumulator:
    """The error bounds of one addition in a format."""

    def __init__(self, format: Format, *, rounds: bool = True) -> None:
        """Without `rounds`, only its range counts, for a caller that bounds the rounding itself."""
        self._precision = format.precision
        #: Whether it holds each fp32 term as it is. A narrower one rounds even a term that is added to nothing.
        self.is_fp32 = format is F32
        #: The relative error of one addition.
        self.roundoff = U * format.roundoff / F32.roundoff if rounds else 0.0
        #: What one term or one addition can lose at the bottom of the range.
        self.floor = max(SMALLEST_NORMAL, format.smallest)
        #: The magnitude past which a sum may overflow in some order, and so is not judged.
        self.ceiling = min(JUDGED_MAGNITUDE, format.largest)

    def adds_exactly(self, magnitude: Array, quantum: Array, divisor: int = 1) -> Array:
        """Return where a sum is exact in every order, even if each term is first divided by a power of two.

        The terms are multiples of `quantum`, and `magnitude` is the sum of their absolute values.
        """
        fits = magnitude <= quantum * 2.0**self._precision
        return asarray(fits & (quantum >= self.floor * divisor))
