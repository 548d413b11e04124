"""An array on a device, with NumPy's functions, types and results.

An operand on the host is copied to the device. A function that is not named here runs on the host, on a copy.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from kernelgate.references._arrays.libraries import Library

Axes = int | tuple[int, ...] | None


def asarray(values: Any) -> NDArray[Any]:
    """Do as `np.asarray` does, but leave an array that is on a device there."""
    return values if isinstance(values, OnDevice) else np.asarray(values)  # type: ignore[return-value]


def beside(array: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """Return some values on the device that an array is on, if any."""
    return asarray(OnDevice.of(array.library, values)) if isinstance(array, OnDevice) else values


def taken(array: NDArray[Any], indices: NDArray[Any], axis: int) -> NDArray[Any]:
    """Do as `take` does, without first copying all of an array that is not contiguous."""
    is_contiguous = isinstance(array, np.ndarray) and array.flags.c_contiguous
    return array.take(indices, axis) if is_contiguous else array[(slice(None),) * axis + (indices,)]


def strided(line: NDArray[Any], shape: Sequence[int], strides: Sequence[int]) -> NDArray[Any]:
    """View an array of one axis, wherever it is, with strides that count its elements."""
    if isinstance(line, OnDevice):
        return asarray(OnDevice(line.library, line.library.strided(line.data, shape, strides), line.dtype))
    return np.lib.stride_tricks.as_strided(line, shape, [stride * line.strides[0] for stride in strides])


class OnDevice(NDArrayOperatorsMixin):
    """It stands wherever the interval arithmetic takes an `Array`. Reducing all of it gives a scalar on the host."""

    def __init__(self, library: Library, data: Any, dtype: np.dtype[Any] | None = None) -> None:
        self.library, self.data = library, data
        self.dtype = library.dtype_of(data) if dtype is None else dtype
        self.shape: tuple[int, ...] = tuple(data.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @classmethod
    def of(cls, library: Library, values: Any, dtype: DTypeLike | None = None) -> "OnDevice":
        """Return a number or an array on a library's device."""
        if isinstance(values, OnDevice):
            return values if dtype is None else values.astype(dtype)
        array = np.asarray(values, dtype)
        return cls(library, library.upload(array), array.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.library.download(self.data), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        function = self.library.function(ufunc.__name__)
        if function is not None and method == "__call__" and not options:
            types = _types(ufunc, tuple(map(_type_of, inputs)))
            data = function(*map(self._operand, inputs, types))
            result = tuple(map(self._holding, data)) if ufunc.nout > 1 else self._holding(data)
        elif method in _FOLDS and ufunc in _ASSOCIATIVE and options.get("dtype") is None:
            result = _FOLDS[method](ufunc, self, options["axis"] % self.ndim, options.get("keepdims", False))
        else:
            result = self._through_host(getattr(ufunc, method), inputs, options)
        if out is None:
            return result
        out[0][...] = result
        return out[0]

    def __array_function__(self, function: Any, types: object, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if function not in _FUNCTIONS:
            return self._through_host(function, args, options)
        return _FUNCTIONS[function](self, *args, **options)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __len__(self) -> int:
        return self.shape[0]

    def __pow__(self, exponent: Any) -> Any:
        # As in NumPy, a square is one exact product.
        return self * self if isinstance(exponent, int) and exponent == 2 else np.power(self, exponent)

    def __getitem__(self, index: Any) -> "OnDevice":
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, slice) and (part.step or 1) < 0 for part in parts):
            return self._placed(np.asarray(self)[index])
        return self._like(self.data[self._index(parts)])

    def __setitem__(self, index: Any, values: Any) -> None:
        new = self._placed(values, self.dtype)
        if isinstance(index, OnDevice) and index.dtype == bool and not new.ndim:
            # Counting what the mask selects would wait for the device.
            self.data[...] = self._call("where", index.data, new.data, self.data)
        else:
            self.data[self._index(index if isinstance(index, tuple) else (index,))] = new.data

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "OnDevice":
        """Convert the values. Where the type is theirs already, they are not copied."""
        wanted = np.dtype(dtype)
        return self if wanted == self.dtype else OnDevice(self.library, self.library.cast(self.data, wanted), wanted)

    def view(self, dtype: DTypeLike) -> "OnDevice":
        return self._holding(self.library.view(self.data, np.dtype(dtype)))

    def clip(self, low: float, high: float) -> "OnDevice":
        return self._like(self._call("clip", self.data, low, high))

    def copy(self) -> "OnDevice":
        return self._like(self._call("copy", self.data))

    def erf(self) -> "OnDevice":
        return self._like(self._call("erf", self.data))

    # Reductions.

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return (self if self.dtype.kind == "f" else self.astype(np.int64))._reduced("sum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Any:
        total = self.sum(axis, keepdims)
        return total / (self.size // total.size)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self._reduced("amax", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self._reduced("amin", axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.astype(bool)._reduced("any", axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return self.astype(bool)._reduced("all", axis, keepdims)

    def argmax(self, axis: int, keepdims: bool = False) -> Any:
        return (self.astype(np.uint8) if self.dtype == bool else self)._reduced("argmax", axis, keepdims)

    def cumsum(self, axis: int) -> "OnDevice":
        return self._holding(self._call("cumsum", self.data, axis))

    # Moves.

    def reshape(self, *shape: Any) -> "OnDevice":
        return self._like(self.data.reshape(_sizes(shape)))

    def ravel(self) -> "OnDevice":
        return self.reshape(-1)

    def squeeze(self, axis: int) -> "OnDevice":
        return self._like(self.data.squeeze(axis))

    def transpose(self, *axes: Any) -> "OnDevice":
        return self._like(self._call("transpose", self.data, _sizes(axes)))

    def swapaxes(self, first: int, second: int) -> "OnDevice":
        return self._like(self.data.swapaxes(first, second))

    def take(self, indices: Any, axis: int) -> "OnDevice":
        return self[(slice(None),) * (axis % self.ndim) + (self._placed(indices, np.int64),)]

    def repeat(self, repeats: int, axis: int) -> "OnDevice":
        return self.take(np.arange(self.shape[axis]).repeat(repeats), axis)

    def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        return self.library.function(name)(*arguments, **options)

    def _holding(self, data: Any) -> "OnDevice":
        return OnDevice(self.library, data)

    def _like(self, data: Any) -> "OnDevice":
        return OnDevice(self.library, data, self.dtype)

    def _placed(self, values: Any, dtype: DTypeLike | None = None) -> "OnDevice":
        return OnDevice.of(self.library, values, dtype)

    def _operand(self, values: Any, dtype: np.dtype[Any]) -> Any:
        """Return the library's array for something that is only read."""
        if isinstance(values, OnDevice):
            return values.data if values.dtype == dtype else self.library.cast(values.data, dtype)
        return self.library.constant(np.asarray(values, dtype))

    def _index(self, parts: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self._placed(part).data if isinstance(part, OnDevice | np.ndarray) else part for part in parts)

    def _reduced(self, name: str, axis: Axes, keepdims: bool) -> Any:
        if axis is None:
            return self.library.download(self._call(name, self.data))[()]
        # PyTorch takes no axes for all of them.
        return self if axis == () else self._holding(self._call(name, self.data, axis=axis, keepdims=keepdims))

    def _through_host(self, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
        result = function(*_on_host(args), **{name: _on_host(value) for name, value in options.items()})
        return self._placed(result) if isinstance(result, np.ndarray) else result


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_on_host, value))
    return np.asarray(value) if isinstance(value, OnDevice) else value


def _sizes(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Read `f(2, 3)` and `f((2, 3))` alike."""
    return tuple(map(int, arguments[0] if len(arguments) == 1 and np.ndim(arguments[0]) else arguments))


def _type_of(value: Any) -> Any:
    """Return a value's type as NumPy promotes it. Python's numbers take that of the other operand."""
    return type(value) if type(value) in (int, float) else getattr(value, "dtype", np.dtype(bool))


@functools.cache
def _types(ufunc: np.ufunc, given: tuple[Any, ...]) -> tuple[np.dtype[Any], ...]:
    """Return the types in which NumPy would compute. Given those, a library has nothing to promote."""
    return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))


def _along(array: OnDevice, axis: int, start: int | None, stop: int | None) -> OnDevice:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def _reduce(ufunc: np.ufunc, array: OnDevice, axis: int, keepdims: bool) -> OnDevice:
    """Join the two halves again and again. They may overlap, since an element that is joined twice changes nothing."""
    while (length := array.shape[axis]) > 1:
        array = ufunc(_along(array, axis, None, (length + 1) // 2), _along(array, axis, length // 2, None))
    return array if keepdims else array.squeeze(axis)


def _accumulate(ufunc: np.ufunc, array: OnDevice, axis: int, keepdims: bool) -> OnDevice:
    """Join each element to the one that is 1, 2, 4 and so on before it."""
    for distance in (1 << power for power in range((array.shape[axis] - 1).bit_length())):
        joined = ufunc(_along(array, axis, distance, None), _along(array, axis, None, -distance))
        array = _concatenate(array, [_along(array, axis, None, distance), joined], axis)
    return array


def _where(own: OnDevice, condition: Any, a: Any, b: Any) -> OnDevice:
    dtype = _types(np.maximum, (_type_of(a), _type_of(b)))[-1]
    return own._holding(own._call("where", *map(own._operand, (condition, a, b), (np.dtype(bool), dtype, dtype))))


def _nan_to_num(own: OnDevice, x: OnDevice, nan: float = 0.0, posinf: float | None = None) -> OnDevice:
    return own._like(own._call("nan_to_num", x.data, nan=nan, posinf=posinf))


def _concatenate(own: OnDevice, parts: Sequence[Any], axis: int) -> OnDevice:
    dtype = np.result_type(*(part.dtype for part in parts))
    return own._holding(own._call("concatenate", [own._placed(part, dtype).data for part in parts], axis))


def _take_along_axis(own: OnDevice, array: Any, indices: Any, axis: int) -> OnDevice:
    return own._holding(own._call("take_along_axis", own._placed(array).data, own._placed(indices).data, axis))


def _moveaxis(own: OnDevice, array: OnDevice, source: Any, destination: Any) -> OnDevice:
    return own._like(own._call("moveaxis", array.data, source, destination))


def _expand_dims(own: OnDevice, array: OnDevice, axis: Any) -> OnDevice:
    return array.reshape(np.expand_dims(np.broadcast_to(False, array.shape), axis).shape)


_ASSOCIATIVE = (np.minimum, np.maximum, np.fmin, np.fmax, np.logical_or, np.logical_and, np.bitwise_or)
_FOLDS = {"reduce": _reduce, "accumulate": _accumulate}
#: Each takes an array on the device, and then NumPy's own arguments.
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array_equal: lambda own, a, b: a.shape == b.shape and bool((a == b).all()),
    np.broadcast_to: lambda own, array, shape: own._like(own._call("broadcast_to", array.data, tuple(shape))),
    np.clip: lambda own, array, low, high: np.minimum(np.maximum(array, low), high),
    np.concatenate: _concatenate,
    np.count_nonzero: lambda own, array, axis=None, keepdims=False: (array != 0).sum(axis, keepdims),
    np.cumsum: lambda own, array, axis: array.cumsum(axis),
    np.expand_dims: _expand_dims,
    np.flatnonzero: lambda own, array: own._holding(own._call("flatnonzero", array.data)),
    np.flip: lambda own, array, axis: own._like(own._call("flip", array.data, _sizes((axis,)))),
    np.moveaxis: _moveaxis,
    np.nan_to_num: _nan_to_num,
    np.reshape: lambda own, array, shape: array.reshape(shape),
    np.take_along_axis: _take_along_axis,
    np.transpose: lambda own, array, axes: array.transpose(axes),
    np.where: _where,
}
