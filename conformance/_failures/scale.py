"""Notice an output that is right but for one factor, such as that of a mean over n - 1."""

import math

import numpy as np

from kernelgate._inputs.cases import Case
from kernelgate._judge.compare import Distinct, chunks
from kernelgate._launch.outputs import Stored
from kernelgate.references._formats import Array, decode
from kernelgate.references._protocol import Expected, Operand

# Fewer may all err one way by chance.
_LEAST_WRONG = 16
# The share of the wrong elements that the factor must account for.
_LEAST_EXPLAINED = 0.9
# A kernel may round before its last step too, as a norm does before its weights.
_ROUNDING_ULPS = 2


def scale_line(case: Case, output: Operand, expected: Expected, stored: Array) -> str:
    """Say by what factor an output is off, if all its errors go one way and one factor accounts for them.

    Only the first part of a large output is read.
    """
    if not output.format.is_float:
        return ""
    chunk = next(chunks(Distinct(case, output, {}, Stored(stored)), expected))
    values, exact = decode(chunk.stored).astype(np.float64), chunk.expected.middle
    usable = np.isfinite(values) & np.isfinite(exact) & (exact != 0)
    is_wrong = ((values < chunk.expected.low) | (values > chunk.expected.high))[usable]
    if (count := int(is_wrong.sum())) < _LEAST_WRONG:
        return ""
    values, exact = values[usable], exact[usable]
    with np.errstate(all="ignore"):
        ratios = values / exact
        # Of all the elements, since those that rounding happens to push outside their intervals are the worst.
        factor = float(np.median(ratios))
        slack = _ROUNDING_ULPS * output.format.spacing(values) + np.abs((factor - 1) * exact) / 2
        is_explained = (np.abs(values - factor * exact) <= slack)[is_wrong]
    is_one_way = (np.sign(ratios[is_wrong] - 1) == np.sign(factor - 1)).all()
    if not (0 < factor < math.inf and factor != 1 and is_one_way and is_explained.mean() >= _LEAST_EXPLAINED):
        return ""
    digits = max(2, 1 - math.floor(math.log10(abs(factor - 1))))
    return (
        f"{count:,} of {chunk.stored.size:,} values are wrong, all {'toward' if factor < 1 else 'away from'} zero, and "
        f"the median is {factor:.{digits}f} times its exact value: look for a wrong scale, or for truncation"
    )
