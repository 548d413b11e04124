"""PyTorch's devices. Operands are tensors that view guarded storage."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from kernelgate.runners import _registry
from kernelgate.runners._api.device import (
    Block,
    Capability,
    Device,
    DeviceInfo,
    Limits,
    Mirrors,
    Placement,
    SharedPoison,
)
from kernelgate.runners._api.host_code import LibraryDevice
from kernelgate.runners._api.rows import HostRows, Rows
from kernelgate.runners._api.scheduler import Scheduler
from kernelgate.runners._drivers.torch.memory import TensorBlock, TensorMirrors, TensorRows, allocating, signed
from kernelgate.runners._drivers.torch.tensors import plain_tensors
from kernelgate.runners._errors import DeviceLostError, KernelFaultError, UnavailableError
from kernelgate.runners._memory.host import HostBlock
from kernelgate.runners._platform import processor_name

# ROCm builds call their devices "cuda" too.
_KINDS = {"cpu": "cpu", "cuda": "cuda", "hip": "cuda", "xpu": "xpu", "metal": "mps"}
_MOST_GROUPS = (2**31 - 1, 65535, 65535)
_TRITON_LIMITS = {"shared memory": "shared-memory", "tensor memory": "shared-memory", "threads": "threads"}


def device_names(backend: str) -> list[str]:
    if backend == "cpu":
        return [processor_name()]
    module = getattr(torch, _KINDS[backend], None)
    is_other_build = backend in ("cuda", "hip") and (backend == "hip") != bool(torch.version.hip)
    if module is None or is_other_build or not module.is_available():
        raise UnavailableError(f"PyTorch {torch.__version__} finds no {backend} device")
    if backend == "metal":
        return [processor_name()]
    return [module.get_device_name(index) for index in range(module.device_count())]


def open_device(backend: str, index: int, deep: bool) -> Device:
    return TorchDevice(backend, index)


class EndMarker:
    """Shows that MPS has run its queue to the end. PyTorch ignores a command buffer that the GPU aborts."""

    def __init__(self, device: torch.device) -> None:
        self._count = 0
        self._marker = torch.zeros(1, dtype=torch.int32, device=device)

    def wait(self) -> None:
        """Queue a write behind all other work, and raise `DeviceLostError` if it does not arrive."""
        self._count += 1
        with plain_tensors():
            has_arrived = self._marker.fill_(self._count).item() == self._count
        if not has_arrived:
            raise DeviceLostError("crash", "the device dropped its queued work, as it does after a fault or a timeout")


class TorchDevice(Device):
    def __init__(self, backend: str, index: int) -> None:
        kind = _KINDS[backend]
        self._module = getattr(torch, kind)
        self.handle = torch.device(kind) if kind in ("cpu", "mps") else torch.device(kind, index)
        self.uses_host_memory = kind == "cpu"
        self._marker = EndMarker(self.handle) if kind == "mps" else None
        properties = None
        if kind not in ("cpu", "mps"):
            self._module.set_device(index)
            properties = self._module.get_device_properties(index)
        threads = getattr(properties, "max_threads_per_block", 1024)
        # Where PyTorch does not report the limit, Triton still checks its own launches against it.
        shared_bytes = getattr(properties, "shared_memory_per_block_optin", 2**31)
        groups = _MOST_GROUPS if backend == "cuda" else (_MOST_GROUPS[0],) * 3
        self.limits = Limits(threads, (threads, 1, 1), groups, shared_bytes)
        toolkit = {"cuda": f" for CUDA {torch.version.cuda}", "hip": f" for ROCm {torch.version.hip}"}.get(backend, "")
        amd_target = getattr(properties, "gcnArchName", "").partition(":")[0] if backend == "hip" else ""
        self.info = DeviceInfo(
            backend=backend,
            runner="torch",
            name=device_names(backend)[index],
            driver=f"PyTorch {torch.__version__}{toolkit}",
            compiler=torch.backends.cpu.get_cpu_capability() if kind == "cpu" else "PyTorch's own",
            max_threads=threads,
            max_shared_bytes=shared_bytes,
            has_unmapped_pages=kind == "cpu",
            chip=amd_target or None,
        )

    def allocate(self, nbytes: int, placement: Placement, alignment: int, recycled: Block | None) -> Block:
        if self.info.has_unmapped_pages:
            return HostBlock(nbytes, placement, alignment, recycled)
        return TensorBlock(nbytes, self.handle)

    def rows(self, block: Block, count: int) -> Rows:
        if isinstance(block, HostBlock):
            return block.rows(count)
        assert isinstance(block, TensorBlock)
        return TensorRows(block.part(0, block.nbytes).view(count, -1))

    @cached_property
    def mirrors(self) -> Mirrors | None:
        return TensorMirrors(self.synchronize) if self.handle.type == "cuda" else None

    @cached_property
    def poison_shared(self) -> SharedPoison | None:
        """The function that poisons shared memory, through cuda-python, which shares PyTorch's context and stream."""
        if self.info.backend != "cuda":
            return None
        try:
            poison, self.why_no_poison = self._gpu.poison_shared, self._gpu.why_no_poison
        except (UnavailableError, KernelFaultError) as error:
            self.why_no_poison = f"that needs a cuda-python that works with this driver: {error}"
            return None

        def on_this_gpu(word: int, nbytes: int) -> None:
            assert poison is not None
            with torch.cuda.device(self.handle):
                poison(word, nbytes)

        return poison and on_this_gpu

    def scheduler(self, cache: Path) -> Scheduler | None:
        """Make the scheduler for Triton's kernels. Without cuda-python there is none, as `why_no_poison` says."""
        if self.info.backend == "cuda":
            with contextlib.suppress(UnavailableError, KernelFaultError):
                return self._gpu.scheduler(cache)
        return None

    def all_capabilities(self) -> frozenset[Capability]:
        if self.info.backend == "cuda":
            with contextlib.suppress(UnavailableError, KernelFaultError):
                return super().all_capabilities() | self._gpu.capabilities | self._watching_capabilities()
        return super().all_capabilities()

    def _watching_capabilities(self) -> set[Capability]:
        try:
            with self.watcher.unwatched():
                pass
        except UnavailableError:
            return set()
        self.watcher.stop_watching()
        return {Capability.NATIVE_LAUNCHES}

    @cached_property
    def watcher(self) -> LibraryDevice:
        """The same GPU, as one that hears of launches from C++. Raises `UnavailableError`."""
        return cast(LibraryDevice, _registry.open_device("library", "cuda", [str(self.handle.index)]))

    @cached_property
    def _gpu(self) -> Device:
        return _registry.open_device("cuda-python", "cuda", [str(self.handle.index)])

    def synchronize(self) -> None:
        try:
            if self._marker is not None:
                self._marker.wait()
            self._module.synchronize()
        except RuntimeError as error:
            reason = "out-of-bounds" if "illegal memory access" in str(error) else "crash"
            raise DeviceLostError(reason, f"the device stopped: {str(error).splitlines()[0]}") from None

    def tensor(
        self, block: Block, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> torch.Tensor:
        """Return a tensor that views a block. Its storage includes the guards, as if it were part of a larger one."""
        size = dtype.itemsize
        total_bytes = block.before + block.nbytes + block.after
        storage = (
            block.storage
            if isinstance(block, TensorBlock)
            else torch.from_numpy(block.read(-block.before, total_bytes))
        )
        # `data` is no view to autograd or Dynamo, and its version does not count our writes.
        return storage.view(torch_dtype(dtype)).as_strided(shape, strides, block.before // size + offset).data

    def call(self, launch: Callable[[], Any]) -> Any:
        """Call a launcher and wait for the device. Triton's and the allocator's errors get their own reasons."""
        # Our own copies are queued too, and a launcher may use any stream.
        self.synchronize()
        try:
            with allocating():
                return launch()
        except Exception as error:
            kinds = {kind.__name__ for kind in type(error).__mro__ if kind.__module__.startswith("triton")}
            if "OutOfResources" in kinds:
                raise KernelFaultError(_TRITON_LIMITS.get(getattr(error, "name", ""), "threads"), str(error)) from None
            if kinds & {"CompilationError", "PTXASError"}:
                raise KernelFaultError("compile-error", f"a Triton kernel does not compile\n{error}") from None
            raise
        finally:
            self.synchronize()

    def returned(self, name: str, tensor: object, dtype: np.dtype[Any], shape: tuple[int, ...], count: int) -> Rows:
        """Check an output that the launcher allocated itself, and copy it into `count` rows."""
        if not isinstance(tensor, torch.Tensor):
            raise KernelFaultError("bad-output", f"the launcher returns a {type(tensor).__name__} for {name}")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            kind = f"a {type(tensor).__name__}, which may compute its values only when they are read"
            raise KernelFaultError("bad-output", f"the launcher returns {name} as {kind}; return a plain tensor")
        with plain_tensors():
            if tensor.layout != torch.strided or tensor.is_nested:
                raise KernelFaultError("bad-output", f"the launcher returns {name} as a sparse or nested tensor")
            return self._copied(name, torch.Tensor.as_subclass(tensor, torch.Tensor), dtype, shape, count)

    def _copied(
        self, name: str, tensor: torch.Tensor, dtype: np.dtype[Any], shape: tuple[int, ...], count: int
    ) -> Rows:
        require_declared(name, tensor, dtype, shape, self.handle)
        with allocating():
            dense = torch.empty(shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
        matrix = dense.reshape(-1).view(torch.uint8).view(count, dense.numel() * dtype.itemsize // count)
        return HostRows(matrix.numpy()) if self.info.has_unmapped_pages else TensorRows(matrix)

    def poison_free_memory(self, sizes: Sequence[int], word: int) -> None:
        """Allocate, poison and free blocks of these sizes.

        The allocator tends to hand them out next, and they would otherwise still hold the last right answer.
        """
        # On a GPU, our freed copies of that answer may be handed out too.
        words = [(size + 1) // 2 for size in sizes] * (1 if self.info.has_unmapped_pages else 3)
        with allocating():
            held = [torch.full((count,), signed(word), dtype=torch.int16, device=self.handle) for count in words]
        held.clear()


def require_declared(
    name: str, tensor: torch.Tensor, dtype: np.dtype[Any], shape: tuple[int, ...], device: torch.device
) -> None:
    """Raise `KernelFaultError` unless a returned tensor has its output's type, shape and kind of device."""
    if (tensor.dtype, tuple(tensor.shape), tensor.device.type) != (torch_dtype(dtype), shape, device.type):
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device.type}"
        declared = f"{torch_dtype(dtype)} {list(shape)} on {device.type}"
        raise KernelFaultError("bad-output", f"the launcher returns {name} as {found}; it is declared as {declared}")


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Return PyTorch's type for one of NumPy's. Raises `KernelFaultError` if it has none."""
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise KernelFaultError("bad-launch", f"PyTorch has no type for {dtype}; let pack return its bytes")
    return found
