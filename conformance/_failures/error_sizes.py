"""Tell a gross error from one that a lack of precision could cause."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from kernelgate._inputs.input_sets import InputSet
from kernelgate._judge.compare import WrongElements
from kernelgate.references._formats import Array
from kernelgate.references._protocol import STRICT, Expected, Operand

# An error is gross above this share of the output's scale, and above so many ulps.
_GROSS_SHARE = 2.0**-5
_GROSS_ULPS = 2
# If a whole row is within so many error bounds of zero, its terms have cancelled. Their size is then estimated as the
# second factor times the bound.
_CANCELLED_BOUNDS = 4
_SIZE_OVER_BOUND = 2.0**20
# Quantising a row errs in proportion to its peak, so each non-zero input counts as at least this share of the peak.
_SHARE_OF_PEAK = 1 / 4


class ErrorSizes:
    """Measures the errors of one output on one input set."""

    def __init__(self, input_set: InputSet, output: Operand, expected: Expected) -> None:
        self._input_set, self._output, self._expected = input_set, output, expected
        self._op = input_set.op

    def grossness(self, wrong: WrongElements, index: Mapping[str, Array]) -> Array:
        """Divide each error by the smallest that is gross. `index` places the elements in the input set."""
        expected, format = wrong.expected, self._output.format
        if wrong.reason != "wrong-value":
            return np.full(wrong.stored.shape, np.inf)
        stored = wrong.stored.astype(np.float64)
        with np.errstate(all="ignore"):
            outside = np.maximum(np.maximum(expected.low - stored, stored - expected.high), 0)
            if not format.is_float:
                # A code that is rounded from a float may be one off. An index or a count may not.
                return np.where(expected.middle % 1 != 0, outside, np.inf)
            at = tuple(index[dim] for dim in self._output.dims)
            ulps = _GROSS_ULPS * format.spacing(np.clip(stored, expected.low, expected.high))
            least = np.maximum(_GROSS_SHARE * self._row_sizes[at], ulps)
            if (outside > least).any() and any(self._op.reduced_dims.values()):
                least = np.maximum(least, _GROSS_SHARE * self._magnitudes[at])
            return np.asarray(outside / least)

    @cached_property
    def _row_sizes(self) -> Array:
        """The largest right value among the elements that share an entry of the batch."""
        sizes, radius = _finite_sizes(self._expected.middle), _finite_sizes(self._expected.radius)
        if not any(self._op.reduced_dims.values()):
            # An elementwise function's tails are judged beside its usual values.
            return np.asarray(np.maximum(sizes, np.quantile(np.minimum(sizes, 1), 0.75)))
        axes = tuple(axis for axis, dim in enumerate(self._output.dims) if dim not in self._op.batch_dims)
        largest = sizes.max(axes[-1:], keepdims=True)
        if not axes and sizes.ndim > 1:
            # As in a matrix product. The other columns may hold extreme values, so the largest would say nothing.
            largest = np.maximum(largest, np.quantile(sizes, 0.75, axis=-1, keepdims=True))
        return np.where(largest <= _CANCELLED_BOUNDS * radius, _SIZE_OVER_BOUND * radius, largest)

    @cached_property
    def _magnitudes(self) -> Array:
        """What the output would be if no terms cancelled, since a sum's rounding errors grow with that."""
        op, input_set, values = self._op, self._input_set, dict(self._input_set.values)
        for name in (name for name, operand in op.inputs.items() if operand.format.is_float):
            axes = tuple(op.inputs[name].dims.index(dim) for dim in op.reduced_dims[name])
            peaks = _finite_sizes(values[name]).max(axes, keepdims=True)
            values[name] = np.where(values[name] == 0, 0.0, np.maximum(np.abs(values[name]), _SHARE_OF_PEAK * peaks))
        return _finite_sizes(op.expect(values, input_set.shape, STRICT)[self._output.name].middle)


def _finite_sizes(values: Array) -> Array:
    return np.where(np.isfinite(values), np.abs(values), 0.0)
