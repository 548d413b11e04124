"""PyTorch and CuPy, each behind the few calls that an array on a device needs."""

import contextlib
import functools
import importlib
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib import util
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Library(ABC):
    """Holds arrays on one device. `function` finds the rest by NumPy's names."""

    name: str

    def __init__(self) -> None:
        self._constants: dict[tuple[object, ...], Any] = {}

    def constant(self, array: NDArray[Any]) -> Any:
        """Do as `upload` does for an array that is only read. Each single number is uploaded once while in use."""
        if array.size != 1:
            compact = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
            if compact.size == array.size:
                return self.upload(array)
            return self.function("broadcast_to")(self.constant(compact), array.shape)
        if (key := (array.tobytes(), array.dtype, array.ndim)) not in self._constants:
            self._constants[key] = self.upload(array)
        return self._constants[key]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Surround all work. No kernel of the user's runs meanwhile, so none can have written over a constant."""
        self._constants.clear()
        with self._as_current():
            yield

    def holds(self, data: object) -> bool:
        """Tell whether something is an array of its own, on its device."""
        return False

    @abstractmethod
    def function(self, name: str) -> Any:
        """Return the function that does what NumPy's does on operands of one type, or None."""

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Any: ...

    @abstractmethod
    def download(self, data: Any) -> NDArray[Any]: ...

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any: ...

    @abstractmethod
    def cast(self, data: Any, dtype: np.dtype[Any]) -> Any: ...

    @abstractmethod
    def view(self, data: Any, dtype: np.dtype[Any]) -> Any: ...

    @abstractmethod
    def strided(self, line: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        """View an array of one axis with strides that count its elements."""

    @abstractmethod
    def dtype_of(self, data: Any) -> np.dtype[Any]: ...

    @abstractmethod
    def _as_current(self) -> contextlib.AbstractContextManager[None]:
        """Make this the current device, and put aside any setting of the user's that would change a result."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def release(self) -> None:
        """Give the memory that it keeps for later back to the driver."""


# PyTorch's names, where they are not NumPy's. Its `sign` makes 0 of a NaN, and its `equal` compares whole tensors.
_TORCH_NAMES = {
    "copy": "clone",
    "equal": "eq",
    "invert": "bitwise_not",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "power": "pow",
    "rint": "round",
    "take_along_axis": "take_along_dim",
    "transpose": "permute",
}


class Torch(Library):
    name = "PyTorch"

    def __init__(self, device: str) -> None:
        super().__init__()
        self._torch = importlib.import_module("torch")
        self._device = self._torch.device(device)

    def holds(self, data: Any) -> bool:
        return isinstance(data, self._torch.Tensor) and data.device == self._device

    def function(self, name: str) -> Any:
        torch = self._torch
        if name == "sign":
            return lambda data: torch.where(data.isnan(), data, data.sign())
        if name == "flatnonzero":
            return lambda data: data.ravel().nonzero().ravel()
        return getattr(torch, _TORCH_NAMES.get(name, name), None)

    def upload(self, array: NDArray[Any]) -> Any:
        if array.size == 1:
            # A copy would wait for the device.
            return self._torch.full(array.shape, array.item(), dtype=_torch_type(array.dtype), device=self._device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of an array that is not writable, which this only reads.
            return self._torch.from_numpy(array if min(array.strides) >= 0 else array.copy()).to(
                self._device, copy=True
            )

    def download(self, data: Any) -> NDArray[Any]:
        return np.asarray(data.cpu().numpy())

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        return self._torch.empty(tuple(shape), dtype=_torch_type(dtype), device=self._device)

    def cast(self, data: Any, dtype: np.dtype[Any]) -> Any:
        return data.to(_torch_type(dtype))

    def view(self, data: Any, dtype: np.dtype[Any]) -> Any:
        return data.view(_torch_type(dtype))

    def strided(self, line: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return line.as_strided(tuple(shape), [stride * line.stride(0) for stride in strides])

    def dtype_of(self, data: Any) -> np.dtype[Any]:
        return _numpy_type(data.dtype)

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        with self._torch.autocast(self._device.type, enabled=False):
            yield

    def free_bytes(self) -> int:
        cuda, device = self._torch.cuda, self._device
        return int(cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device))

    def release(self) -> None:
        self._torch.cuda.empty_cache()


@functools.cache
def _numpy_type(dtype: object) -> np.dtype[Any]:
    return np.dtype(str(dtype).removeprefix("torch."))


@functools.cache
def _torch_type(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


class CuPy(Library):
    name = "CuPy"

    def __init__(self, index: int) -> None:
        super().__init__()
        self._cupy = importlib.import_module("cupy")
        self._device = self._cupy.cuda.Device(index)
        # CuPy compiles everything to flush fp32's subnormals, and only PTX of our own keeps them.
        self._conversions = {
            (source, target): self._cupy.ElementwiseKernel(f"{source} x", f"{target} y", code, f"to_{target}")
            for source, target, code in (
                ("float64", "float32", 'asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x));'),
                ("float32", "float64", 'asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x));'),
            )
        }

    def function(self, name: str) -> Any:
        module = importlib.import_module("cupyx.scipy.special") if name == "erf" else self._cupy
        return getattr(module, name, None)

    def upload(self, array: NDArray[Any]) -> Any:
        if array.size == 1:
            return self._cupy.full(array.shape, array.item(), array.dtype)
        return self._cupy.asarray(array)

    def download(self, data: Any) -> NDArray[Any]:
        return np.asarray(data.get())

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        return self._cupy.empty(tuple(shape), dtype)

    def cast(self, data: Any, dtype: np.dtype[Any]) -> Any:
        conversion = self._conversions.get((data.dtype.name, dtype.name))
        return conversion(data) if conversion else data.astype(dtype, copy=False)

    def view(self, data: Any, dtype: np.dtype[Any]) -> Any:
        return data.view(dtype)

    def strided(self, line: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return self._cupy.lib.stride_tricks.as_strided(line, shape, [stride * line.strides[0] for stride in strides])

    def dtype_of(self, data: Any) -> np.dtype[Any]:
        return np.dtype(str(data.dtype))

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        with self._device:
            yield

    def free_bytes(self) -> int:
        return int(self._device.mem_info[0] + self._cupy.get_default_memory_pool().free_bytes())

    def release(self) -> None:
        self._cupy.get_default_memory_pool().free_all_blocks()


def is_loaded() -> bool:
    """Tell whether `on_gpu` would be quick."""
    return "torch" in sys.modules


def on_gpu(index: int) -> Library | None:
    """Return a library for a CUDA device, if one is installed. CuPy comes second, since it compiles each function."""
    if util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        return Torch(f"cuda:{index}")
    return CuPy(index) if util.find_spec("cupy") else None
