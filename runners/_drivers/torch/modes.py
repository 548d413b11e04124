"""What happens to the ops of PyTorch's own that an extension's host code calls, such as `torch::empty_like`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from kernelgate.runners._drivers.torch.memory import signed
from kernelgate.runners._errors import UnavailableError, is_out_of_memory

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
# Where the stand-in runtime takes an address for the device's, above those that it hands out itself.
_FIRST_ADDRESS, _ALIGNMENT = 1 << 45, 512
_META = torch.device("meta")


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    """Keeps the first error that is no fault of the kernel's, since C++ would turn it into a plain `RuntimeError`."""

    failure: BaseException | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing Dynamo takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        try:
            return self._run(op, args, kwargs or {})
        except Exception as error:
            if isinstance(error, UnavailableError) or is_out_of_memory(error):
                self.failure = self.failure or error
            raise

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class PoisoningMode(_Mode):
    """Fills each new and empty tensor with a 16-bit word, since its memory may still hold the last right answer."""

    def __init__(self, word: int) -> None:
        super().__init__()
        self._word = word

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if op.overloadpacket.__name__ in _ALLOCATIONS and result.layout == torch.strided and not result.is_meta:
            data = torch.empty(0, dtype=torch.uint8, device=result.device).set_(result.untyped_storage())
            even = len(data) // 2 * 2
            data[:even].view(torch.int16).fill_(signed(self._word))
            data[even:].fill_(self._word & 0xFF)
        return result


class StandInMode(_Mode):
    """Runs each op on CUDA tensors for its shapes alone. `view` makes a tensor at an address that holds nothing."""

    def __init__(self, view: Callable[[int, Sequence[int], Sequence[int], torch.dtype], torch.Tensor]) -> None:
        super().__init__()
        self._view = view
        self._next_address = _FIRST_ADDRESS
        self.has_computed = False

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not any(map(_is_cuda, tree_leaves((args, kwargs)))):
            return op(*args, **kwargs)
        originals: list[tuple[torch.Tensor, torch.Tensor]] = []

        def without_data(value: Any) -> Any:
            if not isinstance(value, torch.Tensor) or not value.is_cuda:
                return _META if _is_cuda(value) else value
            originals.append((torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META), value))
            return originals[-1][0]

        try:
            result = op(*tree_map(without_data, args), **tree_map(without_data, kwargs))
            if any((meta.shape, meta.stride()) != (given.shape, given.stride()) for meta, given in originals):
                raise RuntimeError("it reshapes a tensor in place")
        except (RuntimeError, NotImplementedError) as error:
            cause = str(error).partition("\n")[0]
            raise UnavailableError(f"the host code calls {op}, which only a device can answer ({cause})") from None
        self.has_computed |= not op.is_view and op.overloadpacket.__name__ not in _ALLOCATIONS
        return tree_map(lambda value: self._on_device(op, value, originals), result)

    def _on_device(self, op: Any, value: Any, originals: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not value.is_meta:
            raise UnavailableError(f"the host code calls {op} for a tensor on the host, which needs a device")
        offset = value.storage_offset() * value.element_size()
        for meta, given in originals:
            if value is meta:
                return given
            if torch._C._is_alias_of(value, meta):
                return self._view(given.data_ptr() + offset, value.shape, value.stride(), value.dtype)
        address = self._next_address
        self._next_address += (value.untyped_storage().nbytes() // _ALIGNMENT + 1) * _ALIGNMENT
        return self._view(address + offset, value.shape, value.stride(), value.dtype)


def _is_cuda(value: object) -> bool:
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"
