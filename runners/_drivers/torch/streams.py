"""Call a launcher the way a serving engine does: on a side stream, or captured into a CUDA graph.

In both, the operands hold zeros until the moment when a launch on the right stream would read them.
"""

import contextlib
import ctypes
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelgate.runners._drivers.torch.memory import INTEGER_TYPES
from kernelgate.runners._errors import KernelFaultError

# About 50 ms: far longer than a launcher takes to put its work on some other stream.
_DELAY_CYCLES = 10**8

Launcher = Callable[[Mapping[str, Any]], Any]


def on_side_stream(launcher: Launcher, arguments: Mapping[str, Any]) -> Any:
    """Call a launcher on a new stream, which restores the operands only after a delay."""
    restore = _zero_operands(arguments)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(_DELAY_CYCLES)
        restore()
        return launcher(arguments)


def through_graph(launcher: Launcher, arguments: Mapping[str, Any]) -> Any:
    """Capture a launcher into a CUDA graph, then restore the operands and replay the graph."""
    # Allocating scratch copies from the host, which cannot be captured, so a first call allocates it all.
    scratch: list[Any] = []
    restore = _zero_operands(arguments)
    launcher({**arguments, "scratch": lambda nbytes: _remember(scratch, arguments["scratch"](nbytes))})
    graph, same_scratch = torch.cuda.CUDAGraph(), iter(scratch)
    try:
        with _capturing(graph):
            returned = launcher({**arguments, "scratch": lambda nbytes: next(same_scratch)})
    except RuntimeError as error:
        raise KernelFaultError("not-capturable", str(error.__context__ or error).partition("\n")[0]) from None
    torch.cuda.synchronize()
    restore()
    graph.replay()
    torch.cuda.synchronize()
    return returned


@contextlib.contextmanager
def _capturing(graph: Any) -> Iterator[None]:
    """Capture as `torch.cuda.graph` does, but leave PyTorch whole if that fails: this may be the user's process."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), warnings.catch_warnings():
        # A graph that is empty gives wrong outputs, which says more than PyTorch's warning.
        warnings.simplefilter("ignore")
        graph.capture_begin()
        try:
            yield
        finally:
            _end_capture(graph, stream)


def _end_capture(graph: Any, stream: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch stopped halfway, and its allocator and random numbers would wait for the end of this capture for
        # ever. Ending an empty one lets it finish.
        ctypes.CDLL("libcuda.so.1").cuStreamBeginCapture_v2(ctypes.c_void_p(stream.cuda_stream), 0)
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        # The runtime keeps its last error for the next launch to report.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=stream.device)
        raise


def _remember(tensors: list[Any], tensor: Any) -> Any:
    tensors.append(tensor)
    return tensor


def _zero_operands(arguments: Mapping[str, Any]) -> Callable[[], None]:
    """Zero every operand, and return the function that puts their values back."""
    operands = [
        value.view(INTEGER_TYPES[value.element_size()])
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor) and name != "setup" and value.is_cuda
    ]
    copies = [operand.clone() for operand in operands]
    for operand in operands:
        operand.zero_()
    torch.cuda.synchronize()

    def restore() -> None:
        for operand, copy in zip(operands, copies, strict=True):
            operand.copy_(copy)

    return restore
