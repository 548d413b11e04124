"""Run ATen ops on tensors that hold no data, for the shapes, strides and types of their results.

PyTorch's fake tensors do that, at up to a millisecond an op. A loop asks the same again and again, so answers are kept.
"""

import contextlib
import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

CPU = torch.device("cpu")


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Placeholders:
    """The tensors of one trace. Its methods are for a dispatch mode that lies on top of `mode`."""

    def __init__(self) -> None:
        self.mode = FakeTensorMode()
        self._results: dict[Hashable, _Form] = {}

    def compute(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an op that gives new tensors, or writes to its first argument."""
        key = (op, _key(args), _key(list(kwargs.items())))
        if form := self._results.get(key):
            if op._schema.is_mutable:
                return args[0]
            with in_kernel_invocation_manager(self.mode):
                return self._wrapped(torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta"))
        result = op(*args, **kwargs)
        if isinstance(result, torch.Tensor) and (not op._schema.is_mutable or result is args[0]):
            self._results[key] = _form(result)
        return result

    def view(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an op whose results share its argument's storage."""
        if op is not torch.ops.aten.select.int:
            return op(*args, **kwargs)
        # Each step of a loop has another index, so no answer could be kept.
        with in_kernel_invocation_manager(self.mode):
            return self._wrapped(op(*args, **kwargs))

    def _wrapped(self, meta: torch.Tensor) -> FakeTensor:
        return FakeTensor(self.mode, meta, CPU)


@contextlib.contextmanager
def without_shape_errors_logged() -> Iterator[None]:
    """Keep PyTorch from logging each shape that an op refuses. We try such shapes on purpose."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _form(tensor: torch.Tensor) -> _Form:
    return _Form(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _key(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return _form(argument)
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    # 1, 1.0 and True are equal, and give results of different types.
    return type(argument).__name__, argument
