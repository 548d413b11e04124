"""Softmax, and what is built on it."""

from kernelgate.references._define import op
from kernelgate.references._formula.graph import Node
from kernelgate.references._formula.language import Language


@op(x="rows n", out={"y": "rows n"})
def softmax(f: Language, x: Node, scale: float = 1) -> Node:
    """exp(scale x) / sum(exp(scale x)), in three passes, online or in base 2.

    A row with NaN, +Inf or nothing but -Inf is NaN.
    """
    return f.softmax(x if scale == 1 else x * scale, "n")


@op(x="rows n", mask="rows n", out={"y": "rows n"})
def masked_softmax(f: Language, x: Node, mask: Node, scale: float = 1) -> Node:
    """The `softmax` of scale x + mask. The rounding point "scaled" is for the product, and "masked" for the sum."""
    return f.softmax(f.round(f.round(x * scale, name="scaled") + mask, name="masked"), "n")


@op(x="rows n", out={"y": "rows n"})
def log_softmax(f: Language, x: Node) -> Node:
    """x - log(sum(exp(x))). In a row with +Inf, the finite elements give -Inf or NaN."""
    return x - f.logsumexp(x, "n")


@op(logits="rows n", target="rows: i32", out={"loss": "rows: f32"})
def cross_entropy(f: Language, logits: Node, target: Node) -> Node:
    """-log(softmax(logits)[target]). Targets are always in range.

    A row with NaN, or with nothing but -Inf, gives NaN. One with +Inf may give NaN or the limit.
    """
    return f.logsumexp(logits, "n") - f.take(logits, "n", target)


@op(y="rows n", dy="rows n", out={"dx": "rows n"})
def softmax_backward(f: Language, y: Node, dy: Node) -> Node:
    """y (dy - sum(y dy)). The rounding point "product" is for y dy, which PyTorch rounds on CUDA."""
    product = f.round(y * dy, name="product")
    return f.round(y * dy, name="product", optional=True) - y * f.sum(product, "n")
