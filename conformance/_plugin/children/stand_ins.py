"""Ask a launcher whether it refuses a shape, with no device and nothing compiled."""

from collections.abc import Mapping
from typing import Any, NoReturn
from unittest.mock import MagicMock

import numpy as np

from kernelgate._declare.kernel import Kernel, NamedCall
from kernelgate._declare.options import Refused
from kernelgate._declare.packing import output_forms, packed_inputs
from kernelgate._launch.buffers import Layout
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import DeviceArray, Pointer


class _Absent:
    """Stands for a device or a library. A launcher that consults one gives no answer."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(f"{name} is not known here")


def takes(kernel: Kernel, variant: str, described: str) -> bool | None:
    """Tell whether a kernel promises and launches a shape such as "rows=4 n=64". None stands for not known."""
    try:
        sizes = {dim: int(size) for dim, _, size in (word.partition("=") for word in described.split())}
        shape = {**kernel.served[0], **sizes}
        if not kernel.admits(shape):
            return False
        _call(kernel, kernel.variant_values[variant], shape)
    except Refused:
        return False
    except (Exception, SystemExit):
        return None
    # A framework's launcher may take another path for tensors that have no device.
    return None if kernel.framework else True


def _call(kernel: Kernel, variant: Mapping[str, Any], shape: Shape) -> None:
    own = {name: MagicMock() if name == "image" else _Absent() for name in (*kernel.runner_arguments, "device")}
    settings = {**kernel.op.parameters, **variant, **own}
    try:
        setup = NamedCall(kernel.setup, kernel.op)(settings) if kernel.setup else None
    except Exception:
        setup = _Absent()
    # They take no memory, however large the shape.
    zeros = {
        name: np.broadcast_to(np.zeros((), each.format.dtype), each.extents(shape))
        for name, each in kernel.op.inputs.items()
    }
    outputs = {
        name: np.broadcast_to(np.zeros((), dtype), extents)
        for name, (extents, dtype) in output_forms(kernel, shape).items()
    }
    values = outputs | packed_inputs(kernel, zeros, shape, variant)
    operands = {name: _operand(kernel, each) if isinstance(each, np.ndarray) else each for name, each in values.items()}
    given = {**settings, **shape, **operands, "setup": setup, "scratch": lambda nbytes: Pointer(None)}
    NamedCall(kernel.launcher, kernel.op)(given)


def _operand(kernel: Kernel, array: np.ndarray[Any, Any]) -> Any:
    if kernel.framework == "torch":
        import torch

        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name, torch.uint8), device="meta")
    layout = Layout.of(array.shape, array.dtype)
    return DeviceArray(None, 0, shape=layout.shape, dtype=layout.dtype, strides=layout.strides)
