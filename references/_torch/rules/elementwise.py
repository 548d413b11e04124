"""The rules of ATen's elementwise ops. A condition is 0 or 1."""

import math
import operator
from collections.abc import Callable
from typing import Any

from kernelgate.references._formula.graph import Node, Term, as_node, combine
from kernelgate.references._ops.activations import gelu_of
from kernelgate.references._torch.rules.context import ELEMENTWISE
from kernelgate.references._torch.values import UntraceableError, f, if_certain, multiply

# A whole power up to this is a product.
_MOST_POWER = 64
LEFT_SHIFTS = ("bitwise_left_shift", "__lshift__", "__ilshift__", "shift_left")


def is_true(x: Term) -> Node:
    return ~f.equal(x, 0)


def truncate(x: Node) -> Node:
    return f.where(x < 0, f.ceil(x), f.floor(x))


def wrapped(x: Node, lowest: int, largest: int) -> Node:
    """Wrap an integer around into a type's range."""
    return f.where((x >= lowest) & (x <= largest), x, (x - lowest) % (largest - lowest + 1) + lowest)


def _scaled(x: Term, factor: float) -> Node:
    return as_node(x) if factor == 1 else multiply(x, factor)


def _divide(a: Term, b: Term, rounding_mode: str | None = None) -> Node:
    quotient = multiply(a, combine("reciprocal", b))
    return {None: quotient, "floor": f.floor(quotient), "trunc": truncate(quotient)}[rounding_mode]


def _divide_integers(a: Term, b: Term, rounding_mode: str = "trunc") -> Node:
    a, b = as_node(a), as_node(b)
    return a // b if rounding_mode == "floor" else _sign(a) * _sign(b) * (abs(a) // abs(b))


def _sign(x: Node) -> Node:
    return f.where(x > 0, 1, f.where(x < 0, -1, 0))


def _power(base: Term, exponent: Term) -> Node:
    if not isinstance(base, Node):
        if base <= 0:
            raise UntraceableError(f"raises {base} to a tensor's power")
        return f.power(base, exponent)
    if isinstance(exponent, Node):
        size = f.where(f.equal(exponent, 0) | f.equal(abs(base), 1), 1, _through_logarithm(abs(base), exponent))
        of_negative = f.where(f.equal(exponent, f.floor(exponent)), size * (1 - 2 * (exponent % 2)), f.nan)
        return f.where(base < 0, of_negative, size)
    if abs(exponent) == 0.5:
        return f.sqrt(base) if exponent > 0 else f.rsqrt(base)
    if exponent % 1 or abs(exponent) > _MOST_POWER:
        return _through_logarithm(base, exponent) if exponent % 1 else _power(base, as_node(exponent))
    if exponent <= 0:
        return 1 / _power(base, -exponent) if exponent else as_node(1)
    return base if exponent == 1 else combine("product", *[base] * int(exponent))


def _through_logarithm(base: Node, exponent: Term) -> Node:
    # Only the base of `f.power` has a rounding that fast math could make worse, so any will do here.
    return combine("power", f.exp(multiply(f.log(base), exponent)), base=math.e)


def _clamp(x: Node, low: Term | None = None, high: Term | None = None) -> Node:
    x = x if low is None else f.maximum(x, low)
    return x if high is None else f.minimum(x, high)


def _round(x: Node, decimals: int = 0) -> Node:
    return f.round(x, "i64") if decimals == 0 else f.round(x * 10.0**decimals, "i64") / 10.0**decimals


def _bitwise(name: str) -> Callable[[Term, Term], Node]:
    def apply(a: Term, b: Term) -> Node:
        a, b = as_node(a), as_node(b)
        return if_certain(a, if_certain(b, combine("bitwise", a, b, function=name)))

    return apply


def _compare(function: Callable[[Any, Any], Node]) -> Callable[[Term, Term], Node]:
    return lambda a, b: function(as_node(a), as_node(b))


ELEMENTWISE |= {
    "add": lambda a, b, alpha=1: as_node(a) + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: as_node(a) - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: as_node(b) - _scaled(a, alpha),
    "mul": multiply,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "remainder": lambda a, b: a - multiply(_divide(a, b, "floor"), b),
    "fmod": lambda a, b: a - multiply(_divide(a, b, "trunc"), b),
    "pow": _power,
    "neg": operator.neg,
    "abs": abs,
    "reciprocal": lambda x: combine("reciprocal", x),
    **{name: getattr(f, name) for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "sigmoid")},
    **{name: getattr(f, name) for name in ("silu", "log1p", "floor", "ceil", "maximum", "minimum", "isnan", "where")},
    "exp2": lambda x: f.power(2, x),
    "expm1": lambda x: f.exp(x) - 1,
    "log2": lambda x: f.log(x) * (1 / math.log(2)),
    "log10": lambda x: f.log(x) * (1 / math.log(10)),
    "erfc": lambda x: 1 - f.erf(x),
    "tan": lambda x: f.sin(x) / f.cos(x),
    "sinh": lambda x: (f.exp(x) - f.exp(-x)) * 0.5,
    "cosh": lambda x: (f.exp(x) + f.exp(-x)) * 0.5,
    "gelu": lambda x, approximate="none": gelu_of(f, x, approximate),
    "relu": lambda x: f.maximum(x, 0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": f.minimum,
    "hardtanh": _clamp,
    "fmax": lambda a, b: f.where(f.isnan(a), b, f.where(f.isnan(b), a, f.maximum(a, b))),
    "fmin": lambda a, b: f.where(f.isnan(a), b, f.where(f.isnan(b), a, f.minimum(a, b))),
    "masked_fill": lambda x, mask, value: f.where(mask, value, x),
    "trunc": truncate,
    "round": _round,
    "sign": _sign,
    "sgn": _sign,
    "isinf": lambda x: abs(x) >= math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "eq": f.equal,
    "ne": lambda a, b: ~f.equal(a, b),
    **{name: _compare(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "logical_not": lambda x: f.equal(x, 0),
    "logical_and": lambda a, b: is_true(a) & is_true(b),
    "logical_or": lambda a, b: is_true(a) | is_true(b),
    "logical_xor": lambda a, b: ~f.equal(is_true(a), is_true(b)),
    "bitwise_not": lambda x: -x - 1,
    **{f"bitwise_{name}": _bitwise(name) for name in ("and", "or", "xor")},
    **dict.fromkeys(LEFT_SHIFTS, _bitwise("lshift")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__", "__irshift__", "shift_right_arithmetic"), _bitwise("rshift")),
}

#: The rules that take the place of those where the result is an integer, and where it is a bool.
OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "div": _divide_integers,
    "floor_divide": lambda a, b: _divide_integers(a, b, "floor"),
    "remainder": lambda a, b: as_node(a) % b,
    "fmod": lambda a, b: a - _divide_integers(a, b, "trunc") * b,
}
OF_BOOLS: dict[str, Callable[..., Any]] = {
    **{f"bitwise_{name}": ELEMENTWISE[f"logical_{name}"] for name in ("not", "and", "or", "xor")},
    "add": lambda a, b, alpha=1: is_true(a) | is_true(b),
}
