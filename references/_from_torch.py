"""`ref.from_torch`, which imports PyTorch only when it is called."""

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernelgate.references._errors import DeclarationError

if TYPE_CHECKING:
    from kernelgate.references._torch.reference import TorchOp


def from_torch(function: Callable[..., Any], /, **arguments: Any) -> "TorchOp":
    """Return the op that a PyTorch function or module computes, as in `from_torch(plain, dtype="bf16", x="rows n")`.

    - Describe each tensor by its dimensions and perhaps its type, as in `x="rows n"` or `target="rows: i64"`.
    - Any other argument, such as `eps=1e-5`, is a parameter that a launcher may take. A string would be read as a
      tensor's description, so bind it with `functools.partial` instead.
    - `out` names the results, and perhaps their dimensions: `out="o"`, `out=["o", "lse"]` or `out={"o": "rows p"}`.
      The default is `y`.
    - `grads=["x", "w"]` gives the backward pass. That op also takes `grad_y`, and returns `grad_x` and `grad_w`.
    - `dtype` and the other options of every op apply, except `rounds`, `may_round` and `ties`.

    A result may have a dimension that no input has, such as a convolution's length. Its size follows from the others,
    so `served` leaves it out. It is named for its output and axis, as `y_2` is, and a launcher may take it.

    The receipt holds a hash of the graph at the first served shape. Changing the reference, or that shape, therefore
    changes the contract.
    """
    if importlib.util.find_spec("torch") is None:
        raise DeclarationError("ref.from_torch needs PyTorch: pip install 'kernelgate[torch]'")
    from kernelgate.references._torch import define

    try:
        return define.define(function, **arguments)
    except DeclarationError as error:
        raise DeclarationError(f"op {define.name_of(function)}: {error}") from None
