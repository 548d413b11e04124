"""A conformance suite for compiled GPU kernels.

Use `import kernelgate as kg`, and `help()` on any of these:

- `kg.check` tests a kernel against a PyTorch function.
- `kg.kernel` declares a kernel for pytest, with `kg.dim`, `kg.known`, `kg.plant` and `kg.todo`. Its launcher may use
  `kg.Refused`, `kg.local`, `kg.tensor` and `kg.tensor_map`.
- `kg.op` defines a formula, and `kernelgate.references` has the built-in ones.
- `kg.valid` checks generated code, and `kg.collective` a collective.
- `kernelgate.dumps`, `kernelgate.fabric` and `kernelgate.runners.api` are separate modules.

`pytest --help` lists the options of a run, and `kernelgate --help` the commands. A project's settings are the table
`[tool.kernelgate]` of its pyproject.toml:

- `chips` lists the GPU architectures whose launch limits are checked, and `chip.NAME` adds one that is `like` another.
- `unlaunched = "error"` or `"list"` looks for kernels that no declaration launches.
- `compile_commands` names the folder of a compile_commands.json, or is false.
- `policy` and `identity` are described by the `--help` of `kernelgate verify` and `kernelgate identity`.

pytest imports this package in every run, even one with no kernels, so the public names load only on first use. The
worker imports it before pytest does, and the word PYTEST_DONT_REWRITE keeps pytest from warning about that.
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

__version__ = "0.7.0"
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
