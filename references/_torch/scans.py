"""Recurrences in a traced reference, and the extra error that their chunked and parallel forms may have.

In a PyTorch reference, eight or more steps of `state = decay * state + term` are a scan.

A chunked kernel computes a product of decays as exp(G(i) - G(j)), where G is the running sum of their logarithms within
a chunk of at most 256 steps. Let u be fp32's roundoff, and L the sum of |log(decay)| over the 255 steps on either side
of a state. Relative to its size, the state may then have these further errors:

- 2 (8 u + 2.25 u) L for the two values of G, each summed in order or by a tree of 8 levels, and then scaled for exp;
- the error bound of log, times the logarithm's magnitude, for the step's own decay;
- 2 (3 ulp + u) for an exp and a product at each end.

No decay adds more than 103.3 to L, since that is the largest logarithm in fp32. So a gate of -10,000 that resets the
state does not excuse losing the gates after it. Gate 3 always tries decays just under 1, where L is small.

With `matmul=`, a sum that reads a state may have its operands rounded four times. That is a relative error of 8 times
the roundoff of that type, and it costs the output two of its declared bits.

A chunked kernel also multiplies later terms by a mask, and 0 times Inf is NaN. So if an output depends on a prefix or a
suffix of an input, through a scan or a sum, a value that is not finite may give NaN all along that axis.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelgate.references._evaluate.evaluate import Evaluation
from kernelgate.references._evaluate.float64 import Float64, compute
from kernelgate.references._formats import F32, MATRIX_TYPES, Array
from kernelgate.references._formula.graph import Node
from kernelgate.references._intervals.error_bounds import ErrorBounds, U
from kernelgate.references._torch.graph import Graph
from kernelgate.references._torch.values import is_zero

#: A reference with so many steps of one recurrence is a scan. Fewer come up in any chain of scales and shifts.
LEAST_STEPS = 8
_LONGEST_CHUNK = 256
# fp32 has no decay whose logarithm is larger.
_LARGEST_LOGARITHM = -math.log(F32.smallest)
# A chunk multiplies q and k, each with its decay, and then their product or the state.
CUTS = 4
# Along a shorter axis, a window can look like a prefix.
_SHORTEST_AXIS = 5


class Step(NamedTuple):
    """One step of `state = decay * state + term`."""

    state: Node
    #: The factors of the decay. A plain running sum has none.
    decay: tuple[Node, ...]


class Causality(NamedTuple):
    """The axes that count the steps of a scan, along which a kernel may multiply later terms by a mask."""

    of_inputs: dict[str, list[int]]
    of_output: set[int]


def recurrences(graph: Graph) -> list[list[Step]]:
    """Return each run of additions in which one term is the addition before, times any factors."""
    run_of: dict[Node, list[Step]] = {}
    runs: list[list[Step]] = []
    for node in (node for node in graph.nodes if node.kind == "add"):
        terms = list(map(_factors, node.args))
        links = [(each, factors) for factors in terms for each in factors if each in run_of or is_zero(each)]
        # The longest run goes on, since a decay such as 1 - z is an addition too.
        before, factors = max(links, key=lambda link: len(run_of.get(link[0], ())), default=(None, ()))
        if before in run_of and run_of[before][-1].state is before and factors.count(before) == 1:
            run = run_of[before]
        else:
            run = []
            runs.append(run)
        run.append(Step(node, tuple(each for each in factors if each is not before)))
        run_of[node] = run
    return [run for run in runs if _is_read_on_the_way(graph, run) or any(step.decay for step in run[1:])]


def _factors(term: Node) -> tuple[Node, ...]:
    term = _unwrapped(term)
    return tuple(map(_unwrapped, term.args)) if term.kind == "product" else (term,)


def _unwrapped(node: Node) -> Node:
    """Return the value beneath an optional rounding, or beneath the choice to skip a product with zeros."""
    while node.kind == "either" and (node.args[1].kind == "round" or is_zero(node.args[0])):
        node = node.args[0] if node.args[1].kind == "round" else node.args[1]
    return node


def _is_read_on_the_way(graph: Graph, run: Sequence[Step]) -> bool:
    """Tell a running sum from one long sum, whose partial results nothing else uses."""
    return all(graph.uses[step.state] > 1 for step in run[:-1]) and len(run) > 1


def drifts(graph: Graph, values: Mapping[str, Array], bounds: ErrorBounds) -> dict[Node, Array]:
    """Return the relative error that a chunked form may add to each state, and to each sum that reads one."""
    runs, evaluation, found = recurrences(graph), Evaluation(graph, Float64(), values, {}), {}
    # Either end of a run of decays is a logarithm summed by a tree, and then scaled for exp.
    of_span = 2 * (math.log2(_LONGEST_CHUNK) * U + bounds.exp_argument)
    for run in (run for run in runs if any(step.decay for step in run)):
        logarithms = np.zeros((len(run) + 1, *_shape_of_decays(graph, run)))
        for number, step in enumerate(run, 1):
            with np.errstate(all="ignore"):
                decay = math.prod((evaluation.value(factor, {}) for factor in step.decay), start=np.ones(()))
                logarithms[number] = np.fmin(np.abs(np.log(np.abs(decay))), _LARGEST_LOGARITHM)
        totals = np.cumsum(logarithms, 0)
        for number, step in enumerate(run, 1):
            span = totals[min(number + _LONGEST_CHUNK - 1, len(run))] - totals[max(number - _LONGEST_CHUNK, 0)]
            own = bounds.log * logarithms[number] + bounds.log_absolute + 2 * (bounds.exp + U)
            found[step.state] = _within(of_span * span + own, graph.shapes[step.state])
    if format := MATRIX_TYPES.get(graph.options.matmul or ""):
        states = {step.state for run in runs for step in run}
        readers = (node for node in graph.nodes if node.kind in ("sum", "dot") and _reads(node, states))
        found |= dict.fromkeys(readers, np.asarray(CUTS * 2 * format.roundoff))
    return found


def _shape_of_decays(graph: Graph, run: Sequence[Step]) -> tuple[int, ...]:
    return np.broadcast_shapes(*{graph.shapes[factor] for step in run for factor in step.decay})


def _within(array: Array, shape: Sequence[int]) -> Array:
    """Return the largest values along each axis that a state lacks, as a first state may."""
    return np.asarray(array.max(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True))


def _reads(node: Node, states: set[Node]) -> bool:
    """Tell whether a sum has a state among the factors of its terms."""
    pending = list(node.args)
    while pending:
        if (node := pending.pop()) in states:
            return True
        pending += node.args if node.kind == "product" else node.args[:1] if node.kind in ("move", "either") else ()
    return False


def causality(graph: Graph, axes: Mapping[str, Sequence[int]], output: str) -> Causality:
    """Find those `axes` of the inputs along which an output's elements take in a prefix, or a suffix."""
    ones = {name: np.ones(each.extents({})) * each.format.is_float for name, each in graph.inputs.items()}

    def reached(name: str, axis: int, index: int) -> Array:
        marked = ones[name].copy()
        np.moveaxis(marked, axis, 0)[index] = np.nan
        return np.isnan(compute(graph, {**ones, name: marked}, {}, {}, _SkippingZeros(), output))

    found = Causality({}, set())
    for name, axis in [(each, at) for each in axes for at in axes[each]]:
        if (length := ones[name].shape[axis]) < _SHORTEST_AXIS:
            continue
        least, middle, most = sorted((reached(name, axis, at) for at in (1, length // 2, length - 2)), key=np.sum)
        if (least <= middle).all() and (middle <= most).all() and 0 < least.sum() < middle.sum() < most.sum():
            found.of_inputs.setdefault(name, []).append(axis)
            found.of_output.update(at for at in range(middle.ndim) if (middle.any(at) != middle.all(at)).any())
    return found


def not_finite(graph: Graph, values: Mapping[str, Array]) -> dict[str, Array]:
    """Return a mask for each input that has values which are not finite, or may not be once they are cut."""
    largest = MATRIX_TYPES.get(graph.options.matmul or "", F32).largest
    masks = {name: ~(np.abs(each) <= largest) for name, each in values.items() if graph.inputs[name].format.is_float}
    return {name: mask for name, mask in masks.items() if mask.any()}


def leaks(graph: Graph, axes: Causality, values: Mapping[str, Array], output: str) -> Array:
    """Return where an output would be NaN if each value that is not finite met all the others along a causal axis."""
    spread = {
        name: mask.any(tuple(axes.of_inputs.get(name, ())), keepdims=True)
        for name, mask in not_finite(graph, values).items()
    }
    if not axes.of_inputs:
        return np.zeros((), bool)
    marked = {name: np.where(is_bad, np.nan, values[name]) for name, is_bad in spread.items()}
    is_nan = np.isnan(compute(graph, {**values, **marked}, {}, {}, Float64(), output))
    return np.asarray(is_nan.any(tuple(axes.of_output), keepdims=True))


class _SkippingZeros(Float64):
    """Keeps NaN from passing through a masked term, so that it marks what an output truly depends on."""

    def dot(self, left: Array, right: Array, start: Array, axis: int, sides: object) -> Array:
        plain = super().dot
        is_nan = plain(np.isnan(left) * 1.0, (right != 0) * 1.0, np.zeros(()), axis, sides)
        is_nan = is_nan + plain((left != 0) * 1.0, np.isnan(right) * 1.0, np.zeros(()), axis, sides)
        return np.where(is_nan > 0, np.nan, plain(np.nan_to_num(left), np.nan_to_num(right), start, axis, sides))
