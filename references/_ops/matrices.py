"""Matrix products."""

from kernelgate.references._blocks.language import e2m1
from kernelgate.references._define import op
from kernelgate.references._formula.graph import Node
from kernelgate.references._formula.language import Language


@op(a="m k", b="n k", out={"c": "m n"})
def linear(f: Language, a: Node, b: Node) -> Node:
    """a times the transpose of b."""
    return f.sum(a * b, "k")


@op(a="m k", b="n k", bias="n", out={"c": "m n"})
def linear_bias(f: Language, a: Node, b: Node, bias: Node) -> Node:
    """`linear` plus a bias, which may start the sum or follow it. The rounding point "product" is before the bias."""
    return f.round(f.sum(a * b, "k"), name="product") + bias


@op(a="m k: e4m3", b="n k: e4m3", a_scale="m: f32", b_scale="n: f32", out={"c": "m n"})
def scaled_linear(f: Language, a: Node, b: Node, a_scale: Node, b_scale: Node) -> Node:
    """`linear` in FP8, times a scale for each row and each column. Hopper's FP8 units need a narrow `accum`."""
    return f.sum(a * b, "k") * a_scale * b_scale


@op(a="m groups lane", codes="n groups lane: u4", scales="n groups", zeros="n groups: u4", out={"c": "m n"})
def quant_linear(f: Language, a: Node, codes: Node, scales: Node, zeros: Node) -> Node:
    """`linear` with the weights (codes - zeros) * scales, in groups of `lane`.

    For 8 bits, give codes and zeros the type u8. For a fixed zero point, give zeros a domain of one value. The rounding
    point "weights" is before the product.
    """
    return f.sum(a * f.round((codes - zeros) * scales, name="weights"), "groups", "lane")


@op(a="m groups lane", codes="n groups lane: u4", scales="n groups: u8", out={"c": "m n"}, sizes={"lane": 32})
def mxfp4_linear(f: Language, a: Node, codes: Node, scales: Node) -> Node:
    """`linear` with MXFP4 weights: E2M1 codes, and an E8M0 scale for each 32, of which 255 is NaN."""
    scale = f.where(scales < 255, f.two_to(scales - 127), f.nan)
    return f.sum(a * f.round(e2m1(f, codes) * scale, name="weights"), "groups", "lane")
