"""The ops of `kg.collective`. Each describes one rank's operands; `_collectives` says what they may hold."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgate.references._collectives import ELEMENTS
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formats import BF16, F16, F32
from kernelgate.references._formula.graph import Node
from kernelgate.references._formula.op import Op, Operand, Shape
from kernelgate.references._formula_op import FormulaOp

# The dimensions of an operand that holds one message, and of one that holds a message for each rank.
_ONE = ("n",)
_EACH = ("world", "n")


@dataclass(frozen=True, eq=False, repr=False)
class CollectiveOp(FormulaOp):
    """An op whose one step needs other ranks, so that no arithmetic evaluates it.

    Its shapes have the dimension `world` only while it runs.
    """

    @property
    def reduction(self) -> str | None:
        """The reduction, "sum", "max" or "min". It is None for an op that only moves bits."""
        return self.parameters.get("op")

    @property
    def adds_floats(self) -> bool:
        """Whether its result may depend on the order of the ranks."""
        return self.reduction == "sum" and self.accum.is_float

    def elements(self, shape: Shape) -> int:
        """Count the elements of all operands, for one rank if the shape has no `world`."""
        return sum(math.prod(operand.extents({"world": 1, **shape})) for operand in self.operands.values())


def all_reduce(*, dtype: str = "", op: str = "sum", accum: str | None = None, **unknown: object) -> Op:
    """x[n] -> y[n]: every rank gets the sum, max or min of all ranks' x."""
    return _collective("all_reduce", _ONE, _ONE, dtype, unknown, op=op, accum=accum)


def reduce_scatter(*, dtype: str = "", op: str = "sum", accum: str | None = None, **unknown: object) -> Op:
    """x[world,n] -> y[n]: rank r gets the sum, max or min of all ranks' x[r]."""
    return _collective("reduce_scatter", _EACH, _ONE, dtype, unknown, op=op, accum=accum)


def all_gather(*, dtype: str = "", **unknown: object) -> Op:
    """x[n] -> y[world,n]: on every rank, y[r] has the bits of rank r's x."""
    return _collective("all_gather", _ONE, _EACH, dtype, unknown)


def exchange(*, dtype: str = "", **unknown: object) -> Op:
    """x[n] -> y[n]: a rank gets the bits of its peer's x, and the peer gets its own."""
    return _collective("exchange", _ONE, _ONE, dtype, unknown)


def _collective(
    name: str, sent: tuple[str, ...], received: tuple[str, ...], dtype: str, unknown: dict[str, object], **options: Any
) -> CollectiveOp:
    """Check a collective's options and build its op. `sent` and `received` are the dimensions of x and y."""
    try:
        require_known("option", unknown, ["dtype", *options])
        require_known("dtype", [dtype], ELEMENTS)
        format, accum = ELEMENTS[dtype], options.pop("accum", None)
        default_accum = F32 if format in (F16, BF16) else format
        require_known("op", options.values(), ("sum", "max", "min"))
        if accum:
            require_known(f"accum for {dtype}:", [accum], (default_accum.name, dtype))
    except DeclarationError as error:
        raise DeclarationError(f"op {name}: {error}") from None
    x = Node("input", dims=frozenset(_ONE), operand="x")
    step = Node(name, (x,), x.dims, reduction=options.get("op"))
    return CollectiveOp(
        name=name,
        file=Path(__file__).resolve(),
        inputs={"x": Operand("x", sent, format)},
        outputs={"y": Operand("y", received, format)},
        results={"y": step},
        dims=_ONE,
        parameters=options,
        accum=ELEMENTS[accum] if accum else default_accum,
    )
