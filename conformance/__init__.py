"""A conformance suite for compiled GPU kernels.

pytest imports this package in every run of an environment, so the public names load on first use.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelgate._check.api import check
    from kernelgate._declare.api import kernel
    from kernelgate._declare.collective import collective
    from kernelgate._declare.options import Refused, dim, known, local, plant
    from kernelgate._declare.tensor import tensor
    from kernelgate._declare.tensor_map import tensor_map
    from kernelgate._declare.todo import todo
    from kernelgate._declare.valid import valid
    from kernelgate.references._define import op

__version__ = "0.4.0"
__all__ = [
    "Refused",
    "check",
    "collective",
    "dim",
    "kernel",
    "known",
    "local",
    "op",
    "plant",
    "tensor",
    "tensor_map",
    "todo",
    "valid",
]

_HOMES = {
    "check": "kernelgate._check.api",
    "collective": "kernelgate._declare.collective",
    "tensor": "kernelgate._declare.tensor",
    "tensor_map": "kernelgate._declare.tensor_map",
    "todo": "kernelgate._declare.todo",
    "valid": "kernelgate._declare.valid",
    "kernel": "kernelgate._declare.api",
    "op": "kernelgate.references._define",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"kernelgate has no {name!r}; it has {', '.join(__all__)}")
    return getattr(importlib.import_module(_HOMES.get(name, "kernelgate._declare.options")), name)
