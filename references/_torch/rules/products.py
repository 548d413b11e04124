"""The rules of ATen's matrix products, and what sets attention's apart."""

from dataclasses import replace

import numpy as np

from kernelgate.references._formats import F16, F32, MATRIX_TYPES, Format
from kernelgate.references._formula.graph import Cut, MatrixSides, Node, as_node, combine
from kernelgate.references._torch.rules.context import Call, Notes, rule
from kernelgate.references._torch.rules.reductions import reduced
from kernelgate.references._torch.values import AXES, Value, dims_of, f, is_zero, multiply

# How many steps back from a matrix product we look for a mask, or for the gradient of attention's scores.
_MOST_STEPS = 12


def dot(call: Call, left: Value, right: Value, *, skips_zeros: bool = False) -> Value:
    """Sum the products along the last dimension of two operands that broadcast. That dimension is dropped."""
    notes, shape, first = call.notes, np.broadcast_shapes(left.shape, right.shape), left
    if shape[-1] == 0:
        return Value.of(0, shape[:-1])
    if not skips_zeros and _has_own_zeros(right.node, _MOST_STEPS):
        left, right = right, left
    skips_zeros |= _has_own_zeros(left.node, _MOST_STEPS)
    sides = [_operand(notes, side.node) for side in (left, right)]
    # An operand that was widened first may still reach a matrix unit in the op's own type.
    floor = call.smallest_normal and max(call.smallest_normal, notes.dtype.smallest_normal)
    kept = (*shape[:-1], 1)
    node = Node("dot", (*sides, as_node(0)), dims_of(kept), AXES[-1], sides=MatrixSides(skips_zeros, (floor, floor)))
    notes.left_operands[node] = first
    return Value(node, kept).reshape(*shape[:-1])


def _has_own_zeros(node: Node, steps: int) -> bool:
    """Tell whether the function itself makes some of a value zero, as a mask does. A kernel may skip those terms."""
    if is_zero(node) or node.literal is not None:
        return node.literal is None or not node.literal.array.all()
    passed_on = {
        "move": node.args,
        "either": node.args[:1],
        "product": node.args,
        "where": node.args[1:],
        "concatenate": node.args[:1],
    }
    return steps > 0 and any(_has_own_zeros(arg, steps - 1) for arg in passed_on.get(node.kind, ()))


def _operand(notes: Notes, node: Node) -> Node:
    """Let a kernel cut an operand: as it declares, or as fused attention does the gradient of its scores."""
    options = notes.options
    format = MATRIX_TYPES.get(options.matmul or "")
    if (
        format is None
        and notes.dtype is not F32
        and notes.score_gradients
        and _is_score_gradient(notes, node, _MOST_STEPS)
    ):
        format = notes.dtype
    flushes = options.flush_subnormals and (format or notes.dtype) is F16
    if format is None and not flushes:
        return node
    cut = Cut(format or F16, rounds=format is not None, flushes=flushes, is_scaled=format is not None)
    return combine("product", node, combine("cut_factor", node, cut=cut))


def _is_score_gradient(notes: Notes, node: Node, steps: int) -> bool:
    if node in notes.score_gradients:
        return True
    is_linear = node.kind in ("move", "either", "product", "where")
    return is_linear and steps > 0 and any(_is_score_gradient(notes, arg, steps - 1) for arg in node.args)


def _beneath(node: Node) -> Node:
    """Return the value beneath any moves and optional roundings."""
    while node.kind == "move" or (node.kind == "either" and node.args[1].kind == "round"):
        node = node.args[0]
    return node


def _as_weights(node: Node, format: Format) -> Node:
    """Make a softmax attention's weights, which a kernel may round before it normalises them, and keep its moves."""
    if node.kind == "move":
        return replace(node, args=(_as_weights(node.args[0], format),))
    if node.kind == "either":
        rounding = node.args[1].format
        assert rounding is not None
        return _as_weights(node.args[0], min(format, rounding, key=lambda each: each.precision))
    return Node("weights", (node.args[0], as_node(1)), node.dims, node.along, format=format)


@rule("mm", "bmm", "_int_mm")
def _matmul(call: Call, a: Value, b: Value) -> Value:
    *batch, rows, inner = a.shape
    left = a.reshape(*batch, rows, 1, inner)
    right = b.permute([*range(len(batch)), -1, -2]).reshape(*batch, 1, b.shape[-1], inner)
    softmax = _beneath(a.node)
    if softmax.kind not in ("softmax", "weights"):
        return dot(call, left, right)
    result = dot(call, Value(_as_weights(left.node, call.notes.dtype), left.shape), right, skips_zeros=True)
    call.notes.attended.setdefault(softmax, result)
    return result


@rule("mv", "dot")
def _matvec(call: Call, a: Value, b: Value) -> Value:
    return dot(call, a, b)


def _added(start: Value, product: Value, beta: float, alpha: float) -> Value:
    scaled = product.node if alpha == 1 else multiply(product.node, alpha)
    if beta == 0:
        return Value(scaled, product.shape)
    return Value(scaled + (start.node if beta == 1 else multiply(start.node, beta)), product.shape)


@rule("addmm", "baddbmm")
def _addmm(call: Call, start: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return _added(start, _matmul(call, a, b), beta, alpha)


@rule("addmv")
def _addmv(call: Call, start: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return _added(start, dot(call, a, b), beta, alpha)


@rule("_softmax_backward_data")
def _softmax_backward(call: Call, gradient: Value, y: Value, dim: int, input_dtype: object = None) -> Value:
    notes = call.notes
    # PyTorch's own kernel on CUDA takes this product in the tensors' type.
    terms = f.round(multiply(gradient.node, y.node), notes.dtype.name, optional=True)
    total = reduced("sum", Value(terms, y.shape), dim)
    output, incoming = notes.attended.get(_beneath(y.node)), notes.left_operands.get(_beneath(gradient.node))
    if (
        output is None
        or incoming is None
        or incoming.size != output.size
        or output.size != total.size * output.shape[-1]
    ):
        return Value(terms - multiply(y.node, total.node), y.shape)
    # Fused attention takes the same total from the output that it stored.
    stored = f.round(output.node, notes.dtype.name, optional=True)
    other = reduced("sum", Value(multiply(stored, incoming.reshape(*output.shape).node), output.shape), -1)
    result = terms - multiply(y.node, f.either(total.node, other.reshape(*total.shape).node))
    notes.score_gradients.add(result)
    return Value(result, y.shape)
