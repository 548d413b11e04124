"""The float64 arithmetic. It gives the value that a failure prints, and is the base of the narrowed arithmetic."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kernelgate.references._arrays.array import OnDevice, asarray
from kernelgate.references._evaluate.contraction import contract
from kernelgate.references._evaluate.evaluate import Evaluation, Window, as_operand
from kernelgate.references._formats import Array, Format
from kernelgate.references._formula.op import Op, Shape


def erf(values: Array) -> Array:
    """Apply erf to each value. NumPy has none, and SciPy is too heavy a dependency for one function."""
    if isinstance(values, OnDevice):
        return asarray(values.erf())
    return np.fromiter(map(math.erf, values.ravel().tolist()), np.float64, values.size).reshape(values.shape)


def descending(values: Array, axis: int) -> Array:
    """Return the indexes that put NaN first and then the largest, keeping ties in order."""
    return np.asarray(np.lexsort((-values, ~np.isnan(values)), axis))


class Float64:
    """An arithmetic that computes each kind of node plainly, in float64. A condition is 0 or 1.

    It ignores the arguments that only matter to an error bound, and takes the first form of an `either`.
    """

    negate = staticmethod(np.negative)
    absolute = staticmethod(np.abs)
    reciprocal = staticmethod(np.reciprocal)
    maximum = staticmethod(np.maximum)
    log = staticmethod(np.log)
    sqrt = staticmethod(np.sqrt)
    tanh = staticmethod(np.tanh)
    erf = staticmethod(erf)
    sin = staticmethod(np.sin)
    cos = staticmethod(np.cos)
    two_to = staticmethod(np.exp2)

    def load(self, values: Array) -> Array:
        return values

    def constant(self, values: Array) -> Array:
        return values

    def rearrange(self, value: Array, move: Callable[[Array], Array]) -> Array:
        return move(value)

    def integers(self, value: Array) -> Array:
        return np.nan_to_num(value, posinf=0, neginf=0).astype(np.intp)

    def concatenate(self, *arguments: Any) -> Array:
        *parts, axis = arguments
        return np.concatenate(parts, axis)

    def power(self, through_exp: Array, base: float) -> Array:
        return through_exp

    def cut_factor(self, x: Array, cut: object) -> Array:
        return np.ones([1] * x.ndim)

    def floor_divide(self, a: Array, b: Array) -> Array:
        return np.asarray(np.floor(a / b))

    def add(self, a: Array, b: Array, may_overflow: bool) -> Array:
        return np.asarray(a + b)

    def product(self, *factors: Array) -> Array:
        return np.asarray(math.prod(factors))

    def exp(self, x: Array) -> Array:
        return np.asarray(np.exp(x))

    def rsqrt(self, x: Array) -> Array:
        return np.asarray(1 / np.sqrt(x))

    def less(self, a: Array, b: Array, or_equal: bool) -> Array:
        return (a <= b if or_equal else a < b).astype(np.float64)

    def isnan(self, x: Array) -> Array:
        return np.asarray(np.isnan(x), np.float64)

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition != 0, a, b)

    def either(self, a: Array, b: Array) -> Array:
        return np.broadcast_arrays(a, b)[0]

    def round(self, x: Array, format: Format) -> Array:
        return format.round(x)

    def sum(self, x: Array, axis: int) -> Array:
        return np.asarray(x.sum(axis, keepdims=True))

    def dot(self, left: Array, right: Array, start: Array, axis: int, sides: object) -> Array:
        return np.asarray(contract(left, right, axis) + start)

    def cumsum(self, x: Array, axis: int) -> Array:
        return np.cumsum(x, axis)

    def mean(self, x: Array, axis: int) -> Array:
        return np.asarray(self.sum(x, axis) / x.shape[axis])

    def running_mean(self, x: Array, axis: int) -> Array:
        return self.mean(x, axis)

    def variance(self, x: Array, axis: int) -> Array:
        return self.mean((x - self.mean(x, axis)) ** 2, axis)

    def max(self, x: Array, axis: int) -> Array:
        return np.asarray(x.max(axis, keepdims=True))

    def argmax(self, x: Array, axis: int) -> Array:
        return np.asarray(x.argmax(axis, keepdims=True), np.float64)

    def top_places(self, x: Array, axis: int, count: int) -> Array:
        return descending(x.astype(np.float64), axis).take(range(count), axis).astype(np.float64)

    def top_values(self, x: Array, axis: int, count: int) -> Array:
        return np.take_along_axis(x, self.integers(self.top_places(x, axis, count)), axis)

    def softmax(self, x: Array, axis: int) -> Array:
        terms = np.exp(x - self.max(x, axis))
        return np.asarray(terms / self.sum(terms, axis))

    def logsumexp(self, x: Array, axis: int) -> Array:
        top = self.max(x, axis)
        return np.asarray(top + np.log(self.sum(np.exp(x - top), axis)))

    def weights(self, scores: Array, visible: Array, axis: int, format: Format) -> Array:
        seen = np.where(visible != 0, scores, -np.inf)
        return np.where(self.max(seen, axis) == -np.inf, 0.0, self.softmax(seen, axis))


def compute(
    op: Op, inputs: Mapping[str, Array], shape: Shape, window: Window, arithmetic: Float64, output: str
) -> Array:
    """Compute a window of one output, before it is rounded for the store."""
    value = Evaluation(op, arithmetic, inputs, shape).value(op.store(output)[0], window)
    return as_operand(op, op.outputs[output], value)
