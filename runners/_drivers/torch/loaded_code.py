"""Find the code that a PyTorch launcher really runs: Triton's binaries and loaded extensions."""

import contextlib
import functools
import hashlib
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelgate.runners._api.device import Geometry, Resources, Traced
from kernelgate.runners._api.scheduler import Original, SecondBuild
from kernelgate.runners._images.elf import Elf
from kernelgate.runners._images.records import ImageError
from kernelgate.runners._images.spans import Span
from kernelgate.runners._platform import mapped_files
from kernelgate.runners._ptx.rewriting import Written

Swap = Callable[[Original, Geometry], SecondBuild | None]
_PYTORCH = Path(torch.__file__).resolve().parent
_REGISTER_BYTES = 4


def load_triton() -> None:
    """Import Triton if it is installed. Otherwise a launcher that imports it would make its first launch unseen."""
    with contextlib.suppress(ImportError):
        importlib.import_module("triton.compiler.compiler")


@contextlib.contextmanager
def watching_triton(on_launch: Callable[[Traced, bytes], None], swap: Swap | None = None) -> Iterator[None]:
    """Report each Triton launch before it starts. No public hook is told the grid, so this wraps a method that is.

    Triton reads a kernel's handle after that, so `swap` can have another launched.
    """
    compiled = getattr(sys.modules.get("triton.compiler.compiler"), "CompiledKernel", None)
    original = getattr(compiled, "launch_metadata", None)
    if compiled is None or original is None:
        yield
        return
    handles: dict[Any, int] = {}

    def launch_metadata(kernel: Any, grid: Any, *arguments: Any) -> Any:
        kernel._init_handles()
        x, y, z = (*grid, 1, 1)[:3]
        threads = kernel.metadata.num_warps * getattr(kernel.metadata.target, "warp_size", 32)
        spill_bytes = kernel.n_spills * _REGISTER_BYTES
        resources = Resources(getattr(kernel, "n_max_threads", threads), 0, spill_bytes, kernel.n_regs)
        if x and y and z:  # Triton itself skips an empty grid.
            geometry = Geometry((int(x), int(y), int(z)), (threads, 1, 1), kernel.metadata.shared)
            on_launch(Traced(kernel.name, geometry, resources), kernel.kernel)
            if swap is not None:
                handle = handles.setdefault(kernel, kernel.function)
                is_dependent = getattr(kernel.metadata, "launch_pdl", False)
                second = swap(original_in_triton(kernel, handle), replace(geometry, is_dependent=is_dependent))
                # A graph would keep it for later calls.
                kernel.function = second.handle if second and not torch.cuda.is_current_stream_capturing() else handle
        return original(kernel, grid, *arguments)

    compiled.launch_metadata = launch_metadata
    try:
        yield
    finally:
        compiled.launch_metadata = original
        for kernel, handle in handles.items():
            kernel.function = handle


def original_in_triton(kernel: Any, handle: int) -> Original:
    ptx = functools.partial(_ptx_of, kernel)
    return Original(kernel.name, kernel.name, handle, ptx, written=Written.BY_GROUP, owner=kernel)


def _ptx_of(kernel: Any) -> list[str]:
    return [kernel.asm["ptx"]] if "ptx" in kernel.asm else []


@functools.cache
def is_pytorchs(path: Path) -> bool:
    return path.resolve().is_relative_to(_PYTORCH)


def loaded_extensions() -> dict[str, str]:
    """Return the SHA-256 of each extension, by its name."""
    return {f"extension {path.name}": digest for path, digest in extension_files().items()}


def extension_files() -> dict[Path, str]:
    """Return the SHA-256 of each library in this process that links against PyTorch and is not part of it."""
    paths = {Path(name) for name in (*mapped_files(), *torch.ops.loaded_libraries) if ".so" in name or ".dylib" in name}
    return {path: digest for path in sorted(paths) if (digest := _extension_digest(path))}


@functools.cache
def _extension_digest(path: Path) -> str | None:
    """Return a library's SHA-256 if it is a PyTorch extension, and otherwise None."""
    if is_pytorchs(path):
        return None
    with contextlib.suppress(OSError, ImageError):
        if str(path) in torch.ops.loaded_libraries or _links_pytorch(path):
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _links_pytorch(path: Path) -> bool:
    return any(name.startswith(("libtorch", "libc10")) for name in Elf(Span.open(path, path.name)).needed())
