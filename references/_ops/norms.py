"""Normalisations along a row, and a gradient."""

from kernelgate.references._define import op
from kernelgate.references._formula.graph import Node
from kernelgate.references._formula.language import Language


def _inverse_rms(f: Language, x: Node, eps: float) -> Node:
    return f.rsqrt(f.mean(x * x, "n") + eps)


def _weighted(f: Language, x: Node, w: Node, eps: float, weight_offset: float) -> Node:
    weight = f.round(w + weight_offset, name="weight") if weight_offset else w
    return f.round(x * _inverse_rms(f, x, eps), name="normed") * weight


@op(x="rows n", w="n", out={"y": "rows n"})
def rms_norm(f: Language, x: Node, w: Node, eps: float, weight_offset: float = 0) -> Node:
    """x / sqrt(mean(x^2) + eps) * (weight_offset + w).

    The rounding point "normed" is before the weight, as in vLLM. With an offset, "weight" is after its sum with w.
    """
    return _weighted(f, x, w, eps, weight_offset)


@op(x="rows n", out={"y": "rows n"})
def weightless_rms_norm(f: Language, x: Node, eps: float) -> Node:
    """x / sqrt(mean(x^2) + eps)."""
    return x * _inverse_rms(f, x, eps)


@op(x="rows n", residual="rows n", w="n", out={"y": "rows n", "h": "rows n"})
def add_rms_norm(
    f: Language, x: Node, residual: Node, w: Node, eps: float, weight_offset: float = 0
) -> dict[str, Node]:
    """h = x + residual, and y is its `rms_norm`. With the rounding point "sum", the norm reads h as it is stored."""
    return {"y": _weighted(f, f.round(x + residual, "h", name="sum"), w, eps, weight_offset), "h": x + residual}


@op(x="rows n", w="n", b="n", out={"y": "rows n"})
def layer_norm(f: Language, x: Node, w: Node, b: Node, eps: float) -> Node:
    """(x - mean) / sqrt(variance + eps) * w + b, in two passes or by Welford.

    The rounding point "normed" is before the weight.
    """
    mean, variance = f.moments(x, "n")
    return f.round((x - mean) * f.rsqrt(variance + eps), name="normed") * w + b


@op(x="rows n", w="n", dy="rows n", out={"dx": "rows n", "dw": "n"})
def rms_norm_backward(f: Language, x: Node, w: Node, dy: Node, eps: float) -> dict[str, Node]:
    """The gradients of `rms_norm`.

    In the sum for dw, the rounding point "normed" is for the normed row, and "product" for each term.
    """
    r = _inverse_rms(f, x, eps)
    dx = dy * w * r - x * r**3 * f.mean(dy * w * x, "n")
    return {"dx": dx, "dw": f.sum(f.round(dy * f.round(x * r, name="normed"), name="product"), "rows")}
