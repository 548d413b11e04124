"""Record the collectives of a torch.distributed program."""

import contextlib
import functools
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernelgate._ranks.dumps import layout
from kernelgate._ranks.dumps.writer import NUMPY_NAMES, Writer

# PyTorch's operators, with the indices of their sends and their receives among the arguments.
_RECORDED = {
    "allreduce_": (0, 0),
    "allreduce_coalesced_": (0, 0),
    "allgather_": (1, 0),
    "_allgather_base_": (1, 0),
    "allgather_into_tensor_coalesced_": (1, 0),
}
_NO_PAYLOAD = ("barrier", "monitored_barrier_", "check_for_nan")
_RECORDING = threading.Lock()


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str],
    *,
    layers: Iterable[Any] = (),
    group: Any = None,
    label: str = "",
    provenance: str = "",
    fed: Iterable[tuple[int, int, int]] | None = None,
) -> Iterator[Writer]:
    """Write each all-reduce and all-gather of `group` to `path`, in which `{rank}` stands for this process's rank.

    It gives a `Writer` that takes tensors, for the logits. Entering one of the modules in `layers` sets its `layer`.
    Without a process group, the dump is that of a one-rank run.

    `label` is free text. `provenance` ties dumps to one run, as in "commit=... model=... prompts=...". `fed` is as for
    `Writer`. Functional collectives are recorded too. The format has no place for a broadcast, a reduce-scatter, an
    all-to-all, a lone send, an average or a call on another group. These run unrecorded, and both the recorder and the
    checker warn of them.
    """
    import torch.distributed as dist

    distributed = dist.is_available() and dist.is_initialized()
    rank, world = (dist.get_rank(group), dist.get_world_size(group)) if distributed else (0, 1)
    if rank < 0:
        raise ValueError("this process is not in the group to be recorded")
    if world > 1 and "{rank}" not in os.fspath(path):
        raise ValueError(f"all {world} ranks would write {path}; put {{rank}} in it")
    with contextlib.ExitStack() as stack:
        if not _RECORDING.acquire(blocking=False):
            raise RuntimeError("this process is being recorded already")
        stack.callback(_RECORDING.release)
        own_path = os.fspath(path).replace("{rank}", str(rank))
        provenance = f"{provenance} {layout.tally(0, 0)}".lstrip()
        writer = stack.enter_context(_TensorWriter(own_path, rank, world, label=label, provenance=provenance, fed=fed))
        for index, module in enumerate(layers):
            stack.enter_context(module.register_forward_pre_hook(functools.partial(writer.enter_layer, index)))
        if distributed:
            stack.enter_context(_intercepted(writer, dist.get_process_group_ranks(group or dist.group.WORLD)))
        yield writer
    if writer.left_out:
        calls = ", ".join(f"{name} ({times})" for name, times in writer.left_out.items())
        warnings.warn(f"{own_path} lacks these calls, which it cannot hold: {calls}", stacklevel=3)


class _TensorWriter(Writer):
    """A writer that takes tensors, and counts the calls that the format cannot store."""

    @functools.cached_property
    def left_out(self) -> Counter[str]:
        return Counter()

    def enter_layer(self, index: int, *_: object) -> None:
        self.layer = index

    def logits(
        self, values: ArrayLike, prompt: int = 0, position: int | None = None, chosen: ArrayLike | None = None
    ) -> None:
        super().logits(values.float() if hasattr(values, "detach") else values, prompt, position, chosen)  # type: ignore[union-attr]

    def close(self) -> None:
        if not self._file.closed:
            tally = layout.tally(self._calls + self._rows, self.left_out.total()).encode()
            self._file.seek(self._header_bytes - len(tally))
            self._file.write(tally)
        super().close()

    def _array(self, values: Any) -> tuple[NDArray[Any], str | None]:
        import torch

        if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
            values = torch.cat([part.reshape(-1) for part in values])
        if not isinstance(values, torch.Tensor):
            return super()._array(values)
        if values.dtype is torch.bfloat16:
            return values.detach().cpu().view(torch.int16).numpy().view(np.uint16), "bf16"
        return super()._array(values.detach().cpu().numpy())


@contextlib.contextmanager
def _intercepted(writer: _TensorWriter, members: list[int]) -> Iterator[None]:
    """Record the c10d operators while the block runs.

    Every collective passes the dispatcher, however it was imported and whether Python or C++ calls it.
    """
    import torch

    library = torch.library.Library("c10d", "IMPL")
    try:
        for qualified in torch._C._dispatch_get_all_op_names():
            space, _, name = qualified.partition("::")
            if space == "c10d" and name.isidentifier() and name not in _NO_PAYLOAD:
                # No tensor or mode turns this key off, and it comes just before the backend's own kernel.
                library.impl(name, functools.partial(_call, writer, members, name), "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()


def _call(writer: _TensorWriter, members: list[int], name: str, keys: Any, *arguments: Any) -> Any:
    """Run one c10d operator, and record it or count it as left out."""
    import torch
    import torch.distributed as dist

    operator = getattr(torch.ops.c10d, name).default
    proceed = functools.partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), *arguments)
    if name not in _RECORDED:
        writer.left_out[name.strip("_")] += 1
        return proceed()
    named = dict(zip((parameter.name for parameter in operator._schema.arguments), arguments, strict=False))
    sends, receives = (_as_list(arguments[index]) for index in _RECORDED[name])
    if sends[0].is_meta:
        return proceed()
    ops = {int(getattr(dist.ReduceOp, op.upper())): op for op in layout.OPS}
    op = ops.get(named["reduce_op"].op(), "other") if "reduce_op" in named else None
    if dist.get_process_group_ranks(dist.ProcessGroup.unbox(named["process_group"])) != members:
        obstacle: str | None = "on another group"
    else:
        obstacle = _why_not_recordable(op, sends, receives)
    if obstacle:
        writer.left_out[f"{'all-reduce' if op else 'all-gather'} {obstacle}"] += 1
        return proceed()
    before = [send.detach().to("cpu", copy=True) for send in sends]
    result = proceed()
    # A backend may give no work for a call that it queued on the current stream.
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None and (work := dist.Work.unbox(work)) is not None:
        work.wait()
    for send, receive in zip(before, receives, strict=True):
        if op:
            writer.all_reduce(send, receive, op)
        elif _has_dump_type(send):
            writer.all_gather(send, receive)
        else:
            writer.all_gather(_as_bytes(send), [_as_bytes(part) for part in _as_list(receive)])
    return result


def _why_not_recordable(op: str | None, sends: list[Any], receives: list[Any]) -> str | None:
    """Return why the format cannot store a call, or None. Every rank must come to the same answer."""
    if op == "other":
        return "that is no sum, max or min"
    if any(send.is_sparse for send in sends):
        return "of a sparse tensor"
    if op and not all(map(_has_dump_type, sends)):
        return f"of {sends[0].dtype}"
    if any(len({part.numel() for part in parts}) > 1 for parts in receives if isinstance(parts, list)):
        return "of unequal shards"
    return None


def _as_list(tensors: Any) -> list[Any]:
    return tensors if isinstance(tensors, list) else [tensors]


def _has_dump_type(tensor: Any) -> bool:
    return str(tensor.dtype).removeprefix("torch.") in NUMPY_NAMES


def _as_bytes(tensor: Any) -> Any:
    import torch

    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)
