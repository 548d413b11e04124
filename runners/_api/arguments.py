"""Check a launch's sizes and arguments against the function before anything reaches the device."""

import ctypes
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernelgate.references._formats import BF16, F16, F32
from kernelgate.runners._api import tensor_maps
from kernelgate.runners._api.device import (
    PORTABLE_CLUSTER_GROUPS,
    Argument,
    Function,
    Geometry,
    Local,
    Parameter,
    Pointer,
    Triple,
)
from kernelgate.runners._errors import KernelFaultError

_INTEGERS = ("signed", "unsigned", "integer", "bool")
_ATTRIBUTES = ("cluster", "cooperative", "dependent")
# CUDA takes each size of a cluster as 32 bits.
_MOST_CLUSTER_SIDE = 2**32 - 1


def parse_geometry(name: str, sizes: object) -> Geometry:
    """Read `[groups, threads]` or `[groups, threads, shared_bytes]`."""
    try:
        if not isinstance(sizes, tuple) or len(sizes) not in (2, 3):
            raise TypeError
        shared_bytes = operator.index(sizes[2]) if len(sizes) == 3 else 0
        if shared_bytes < 0:
            raise TypeError
        return Geometry(_triple(sizes[0]), _triple(sizes[1]), shared_bytes)
    except TypeError:
        raise KernelFaultError(
            "bad-launch",
            f"{name}[{sizes!r}]: write [groups, threads] or [groups, threads, shared_bytes], "
            "where groups and threads are each an integer or a tuple of up to three",
        ) from None


def with_attributes(name: str, geometry: Geometry, given: Mapping[str, object]) -> Geometry:
    """Read a launch's `cluster=`, `cooperative=` and `dependent=`."""
    if unknown := [key for key in given if key not in _ATTRIBUTES]:
        advice = "arguments go by position, and only cluster=, cooperative= and dependent= by name"
        raise KernelFaultError("bad-launch", f"{name} is launched with {unknown[0]}=; {advice}")
    for key in ("cooperative", "dependent"):
        if not isinstance(given.get(key, False), bool | np.bool_):
            raise KernelFaultError("bad-launch", f"{name}: {key}= is True or False, not {given[key]!r}")
    written = given.get("cluster")
    try:
        cluster = _triple(1 if written is None else written)
        if isinstance(written, bool) or not all(1 <= side <= _MOST_CLUSTER_SIDE for side in cluster):
            raise TypeError
    except TypeError:
        message = f"{name}: cluster= counts groups, as a positive integer or a tuple of up to three, not {written!r}"
        raise KernelFaultError("bad-launch", message) from None
    return replace(
        geometry,
        cluster=cluster_or_none(cluster),
        is_cooperative=bool(given.get("cooperative")),
        is_dependent=bool(given.get("dependent")),
        allows_large_cluster=math.prod(cluster) > PORTABLE_CLUSTER_GROUPS,
    )


def cluster_or_none(sizes: Sequence[int]) -> Triple | None:
    """Return a launch's cluster, or None if each group is on its own."""
    return (sizes[0], sizes[1], sizes[2]) if max(sizes) > 1 else None


def bind(function: Function, geometry: Geometry, values: Sequence[object]) -> tuple[Geometry, list[Argument]]:
    """Convert a launcher's values to the function's arguments, and add the shared memory they take to the geometry."""
    parameters, shared_bytes = function.parameters, geometry.shared_bytes
    if parameters is None:
        shared_bytes += sum(value.nbytes for value in values if isinstance(value, Local))
        return replace(geometry, shared_bytes=shared_bytes), []
    # One launcher serves both backends: CUDA's dynamic shared memory is OpenCL's last __local parameter.
    if shared_bytes and len(values) == len(parameters) - 1 and parameters[-1].kind == "local":
        values, shared_bytes = [*values, Local(shared_bytes)], 0
    if len(values) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        count = f"{len(parameters)} argument{'s' * (len(parameters) != 1)}"
        message = f"{function.name} takes {count} ({names}), but the launcher gave {len(values)}"
        raise KernelFaultError("bad-launch", message)
    arguments = []
    for parameter, value in zip(parameters, values, strict=True):
        try:
            arguments.append(_convert(parameter, value))
        except ValueError as error:
            raise KernelFaultError("bad-launch", f"{function.name}, parameter {parameter.name}: {error}") from None
    shared_bytes += sum(argument.nbytes for argument in arguments if isinstance(argument, Local))
    is_same = shared_bytes == geometry.shared_bytes
    return geometry if is_same else replace(geometry, shared_bytes=shared_bytes), arguments


def _triple(size: Any) -> Triple:
    sizes = [operator.index(part) for part in (size if isinstance(size, tuple | list) else [size])]
    if not 1 <= len(sizes) <= 3:
        raise TypeError
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _convert(parameter: Parameter, value: object) -> Argument:
    if isinstance(value, Local) != (parameter.kind == "local"):
        raise ValueError("kg.local(nbytes) goes to a __local or threadgroup parameter, and nothing else does")
    if isinstance(value, Local):
        return value
    if value is None or isinstance(value, Pointer):
        return pointer_for(parameter, value)
    # cuda-python's is known by its name, since the package may not be installed.
    if isinstance(value, tensor_maps.TensorMap) or type(value).__name__ in ("CUtensorMap", "CUtensorMap_st"):
        return _tensor_map_for(parameter, value)
    if parameter.kind == "pointer":
        raise ValueError(f"it is a pointer, and takes an operand, scratch or None, not {_shown(value)}")
    if isinstance(value, np.generic):
        return scalar_bytes(parameter, value)
    if isinstance(value, int | float):
        return number_bytes(parameter, value)
    raise ValueError(f"it cannot take {_shown(value)}; arrays reach a kernel through pack=")


def _tensor_map_for(parameter: Parameter, value: Any) -> Argument:
    if parameter.size != tensor_maps.NBYTES:
        wanted = "`const __grid_constant__ CUtensorMap`"
        raise ValueError(f"it takes {parameter.size} bytes, and a tensor map goes by value to a {wanted}")
    return value if isinstance(value, tensor_maps.TensorMap) else ctypes.string_at(value.getPtr(), parameter.size)


def pointer_for(parameter: Parameter, value: Pointer | None) -> Pointer | None:
    """Check an operand, scratch or None against its parameter. Raises `ValueError`."""
    may_be_address = parameter.kind in ("integer", "bytes") and parameter.size == 8
    if not (parameter.kind == "pointer" or parameter.takes_pointer or may_be_address):
        raise ValueError(f"it takes a {parameter.size}-byte number, not a pointer")
    if value is not None and value.block is not None and not 0 <= value.offset <= value.block.nbytes:
        raise ValueError(f"the offset {value.offset} is outside its buffer of {value.block.nbytes} bytes")
    return value


def scalar_bytes(parameter: Parameter, value: np.generic) -> bytes:
    """Return a NumPy scalar's bytes, if it has the parameter's size and kind. Raises `ValueError`."""
    if value.nbytes != parameter.size:
        raise ValueError(f"it takes {parameter.size} bytes, but {value.dtype} has {value.nbytes}")
    if parameter.kind in _INTEGERS and value.dtype.kind == "f":
        raise ValueError(f"it is an integer, not {value.dtype}")
    if parameter.kind == "float" and value.dtype.kind in "iu":
        raise ValueError(f"it is a float, not {value.dtype}")
    return np.asarray(value).tobytes()


def number_bytes(parameter: Parameter, value: float) -> bytes:
    """Return a Python number's bytes in the parameter's type, if it fits. Raises `ValueError`."""
    kind, size = parameter.kind, parameter.size
    if kind == "struct" or size not in (1, 2, 4, 8):
        raise ValueError(f"it is {size} bytes of a vector or struct; pass a NumPy scalar of a structured type")
    if kind in ("float", "bfloat") or (kind == "bytes" and isinstance(value, float)):
        return _float_bytes(float(value).hex(), parameter)
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"it is an integer, so {value} does not fit")
    bits = 8 * size
    low = 0 if kind in ("unsigned", "bool") else -(2 ** (bits - 1))
    value_bits = {"bool": 1, "signed": bits - 1}.get(kind, bits)
    high = 2**value_bits
    if not low <= value < high:
        raise ValueError(f"{value} does not fit its {bits} bits ({low} to {high - 1})")
    return int(value).to_bytes(size, "little", signed=value < 0)


@functools.lru_cache(maxsize=64)
def _float_bytes(hexadecimal: str, parameter: Parameter) -> bytes:
    """Encode a float in the parameter's type. It comes as text, since the cache would take -0 for 0."""
    value = float.fromhex(hexadecimal)
    if parameter.size == 8:
        return np.float64(value).tobytes()
    ieee_format = F16 if parameter.size == 2 else F32
    format = BF16 if parameter.kind == "bfloat" else ieee_format
    rounded = format.round(np.array([value]))
    overflows = math.isfinite(value) and np.isinf(rounded[0])
    underflows = value != 0 and rounded[0] == 0
    if parameter.size == 1 or overflows or underflows:
        raise ValueError(f"{value} does not fit {format.name}")
    return format.encode(rounded).tobytes()


def _shown(value: object) -> str:
    return repr(value) if isinstance(value, int | float) else f"a {type(value).__name__}"
