"""Find the PTX of the kernels that a PyTorch launcher starts by other means than Triton's own launch."""

import functools
import gc
import importlib
from pathlib import Path
from typing import Any

import torch

from kernelgate.runners._api.host_code import HostLaunch
from kernelgate.runners._api.scheduler import Original
from kernelgate.runners._drivers.torch.loaded_code import is_pytorchs, original_in_triton
from kernelgate.runners._images.reading import has_cuda_code, ptx_modules
from kernelgate.runners._images.records import ImageError
from kernelgate.runners._images.symbols import name_of
from kernelgate.runners._libraries.dependencies import is_platform
from kernelgate.runners._ptx.rewriting import Written

_INDUCTORS, _TRITONS = "torch._inductor.runtime.static_", "triton.compiler.compiler"


class NativeLaunches:
    """Tells whose kernel a launch runs. PyTorch's own kernels, and those of libraries such as cuBLAS, are nobody's."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], Original] = {}
        self._ptx_in = functools.cache(lambda files: [ptx for file in sorted(files) for ptx in ptx_modules(file)])

    def original_of(self, launch: HostLaunch) -> Original | None:
        files = frozenset(filter(_holds_kernels, launch.callers))
        if launch.is_vendors or launch.handle is None or any(map(is_pytorchs, files)):
            return None
        symbol, handle = key = launch.traced.name, launch.handle
        if key not in self._known:
            # Where no file and no object has it, as with a kernel that CuPy compiles, it has no PTX.
            in_files = Original(name_of(symbol), symbol, handle, functools.partial(self._ptx_in, files))
            self._known[key] = in_files if files else _compiled_by_triton(symbol, handle) or in_files
        return self._known[key]


@functools.cache
def _holds_kernels(file: Path) -> bool:
    try:
        return not is_platform(file) and has_cuda_code(file)
    except ImageError:
        return False


def _compiled_by_triton(symbol: str, handle: int) -> Original | None:
    """Find the object through which Inductor or Triton launches a function. Neither keeps a list of them."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if str(kind.__module__).startswith((_INDUCTORS, _TRITONS))}
    kernel = next((each for each in objects if type(each) in kinds and getattr(each, "function", None) == handle), None)
    if kernel is None:
        return None
    if type(kernel).__module__ == _TRITONS:
        return original_in_triton(kernel, handle)
    ptx = functools.partial(_ptx_from_cache, kernel)
    return Original(symbol, symbol, handle, ptx, written=Written.BY_GROUP, owner=kernel)


def _ptx_from_cache(kernel: Any) -> list[str]:
    utilities = importlib.import_module("torch._inductor.runtime.runtime_utils")
    folder = Path(
        utilities.triton_cache_dir(torch.cuda.current_device()), utilities.triton_hash_to_path_key(kernel.hash)
    )
    return [file.read_text() for file in folder.glob("*.ptx")]
