"""Elementwise activations."""

import math

from kernelgate.references._define import op
from kernelgate.references._errors import require_known
from kernelgate.references._formula.graph import Node
from kernelgate.references._formula.language import Language


def gelu_of(f: Language, x: Node, approximate: str) -> Node:
    require_known("approximate", [approximate], ("none", "tanh"))
    if approximate == "tanh":
        return 0.5 * x * (1 + f.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + f.erf(x * math.sqrt(0.5)))


@op(x="rows n", out={"y": "rows n"})
def gelu(f: Language, x: Node, approximate: str = "none") -> Node:
    """x times the normal distribution function. approximate="none" uses erf, and "tanh" uses tanh or a sigmoid."""
    return gelu_of(f, x, approximate)


@op(x="rows n", out={"y": "rows n"})
def silu(f: Language, x: Node) -> Node:
    """x / (1 + exp(-x))."""
    return f.silu(x)


@op(gate="rows n", up="rows n", out={"y": "rows n"})
def swiglu(f: Language, gate: Node, up: Node) -> Node:
    """silu(gate) * up. The rounding point "activation" is before the product."""
    return f.round(f.silu(gate), name="activation") * up


@op(gate="rows n", up="rows n", out={"y": "rows n"})
def geglu(f: Language, gate: Node, up: Node, approximate: str = "none") -> Node:
    """gelu(gate) * up. The rounding point "activation" is before the product."""
    return f.round(gelu_of(f, gate, approximate), name="activation") * up
