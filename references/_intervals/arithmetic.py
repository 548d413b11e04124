"""The interval arithmetic as `Evaluation` takes it: the function that computes each kind of node."""

from functools import partial

from kernelgate.references._formula.graph import MatrixSides
from kernelgate.references._intervals import cuts, elementwise, matrices, moments, ordering, softmax, sums
from kernelgate.references._intervals.accumulator import Accumulator
from kernelgate.references._intervals.error_bounds import ErrorBounds
from kernelgate.references._intervals.interval import Interval


class Intervals:
    """The intervals of a kernel whose functions have these error bounds, and whose sums run in this accumulator."""

    # The steps that are the same for every kernel.
    load = staticmethod(elementwise.load)
    constant = staticmethod(elementwise.constant)
    rearrange = staticmethod(elementwise.rearrange)
    concatenate = staticmethod(elementwise.concatenate)
    integers = staticmethod(elementwise.integers)
    negate = staticmethod(elementwise.negate)
    absolute = staticmethod(elementwise.absolute)
    add = staticmethod(elementwise.add)
    product = staticmethod(elementwise.product)
    floor_divide = staticmethod(elementwise.floor_divide)
    two_to = staticmethod(elementwise.two_to)
    maximum = staticmethod(elementwise.maximum)
    less = staticmethod(elementwise.less)
    isnan = staticmethod(elementwise.isnan)
    where = staticmethod(elementwise.where)
    either = staticmethod(elementwise.either)
    round = staticmethod(elementwise.round_to)
    cut_factor = staticmethod(cuts.cut_factor)
    cut_normaliser = staticmethod(cuts.cut_normaliser)
    max = staticmethod(ordering.row_max)
    argmax = staticmethod(ordering.argmax)
    top_values = staticmethod(ordering.top_values)
    top_places = staticmethod(ordering.top_places)

    def __init__(self, bounds: ErrorBounds, accumulator: Accumulator) -> None:
        self._accumulator = accumulator

        self.reciprocal = partial(elementwise.reciprocal, bounds=bounds)
        self.exp = partial(elementwise.exp, bounds=bounds)
        self.power = partial(elementwise.power, bounds=bounds)
        self.log = partial(elementwise.log, bounds=bounds)
        self.sqrt = partial(elementwise.sqrt, bounds=bounds)
        self.rsqrt = partial(elementwise.rsqrt, bounds=bounds)
        self.sin = partial(elementwise.sin, bounds=bounds)
        self.cos = partial(elementwise.cos, bounds=bounds)
        self.tanh = partial(elementwise.tanh, bounds=bounds)
        self.erf = partial(elementwise.erf, bounds=bounds)

        self.sum = partial(sums.row_sum, bounds=bounds, accumulator=accumulator)
        self.mean = partial(sums.mean, bounds=bounds, accumulator=accumulator)
        self.cumsum = partial(sums.cumsum, accumulator=accumulator)
        self.running_mean = partial(moments.running_mean, bounds=bounds, accumulator=accumulator)
        self.variance = partial(moments.variance, bounds=bounds, accumulator=accumulator)
        self.softmax = partial(softmax.softmax, bounds=bounds, accumulator=accumulator)
        self.logsumexp = partial(softmax.logsumexp, bounds=bounds, accumulator=accumulator)
        self.weights = partial(softmax.attention_weights, bounds=bounds, accumulator=accumulator)

    def dot(self, left: Interval, right: Interval, start: Interval, axis: int, sides: MatrixSides) -> Interval:
        """Return the interval of a matrix product, which is attention's if its left side is `f.weights`."""
        if sides.skips_zeros:
            return softmax.attention_sum(left, right, start, axis, sides.floors, self._accumulator)
        return matrices.dot(left, right, start, axis, sides.floors, self._accumulator)
