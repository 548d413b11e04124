"""`kg.tensor`, which gives the launcher of a PyTorch extension an operand as a tensor."""

from typing import Any

from kernelgate.runners._api.device import DeviceArray


def tensor(x: DeviceArray) -> Any:
    """Return a `torch.Tensor` that views an operand, or the bytes of a scratch buffer.

    Use it in the launcher of a PyTorch extension, to reshape or slice an operand before passing it to `lib`.
    """
    from kernelgate.runners._drivers.torch.extension import Extension

    if Extension.current is None:
        raise TypeError("kg.tensor is for a launcher that names lib, and whose source includes PyTorch's headers")
    if not isinstance(x, DeviceArray):
        raise TypeError(f"kg.tensor takes a whole operand or scratch, not a {type(x).__name__}; slice its result")
    return Extension.current.tensor(x)
