"""List the functions that a built library exports, and its kernels, without loading it."""

import re
from pathlib import Path

from kernelgate._init.functions import Contents, Function
from kernelgate._project.settings import InputError
from kernelgate.runners._api.device import Parameter
from kernelgate.runners._images.records import ImageError
from kernelgate.runners._images.symbols import name_and_types
from kernelgate.runners._libraries.dwarf import from_dwarf
from kernelgate.runners._libraries.exports import exports_of
from kernelgate.runners._libraries.gpu_code import backend_of, kernel_names

# What compilers and C++'s own library leave in every file.
_NOT_ITS_OWN = re.compile(r"_init$|_fini$|(?:\S+ )*(?:std::|__)|.*(?:\boperator\b|~|__device_stub|\{)")
# Each is a search through its unit, so a library with more has its prototypes from the mangled names alone.
_MOST_FROM_DWARF = 100


def read_library(path: Path, only: list[str]) -> Contents:
    """Read a library. The functions in `only` are sure to get their parameters from its DWARF, if it has any."""
    try:
        exported, backend, kernels = exports_of(path).functions, backend_of(path), kernel_names(path)
    except ImageError as error:
        raise InputError(str(error)) from None
    own = {symbol: name_and_types(symbol) for symbol in sorted(exported, key=exported.__getitem__)}
    own = {symbol: each for symbol, each in own.items() if each[0] not in kernels and not _NOT_ITS_OWN.match(each[0])}
    functions = [Function(name, None, is_kernel=True) for name in sorted(kernels)]
    for symbol, (name, types) in own.items():
        # A template's name starts with its result.
        function = Function(re.sub(r"^[^<(]* ", "", name), types)
        wanted = len(own) <= _MOST_FROM_DWARF or function.short_name in only
        prototype = from_dwarf(path, symbol, exported[symbol]) if wanted else None
        if prototype is not None and prototype.parameters is not None:
            function = Function(function.name, _written(prototype.parameters, types))
        functions.append(function)
    return Contents(path, backend, tuple(functions), is_library=True)


def _written(parameters: tuple[Parameter, ...], types: tuple[str, ...] | None) -> tuple[str, ...]:
    """Join the names that DWARF gives with the types of a mangled name, or else with their kinds and sizes."""
    if types is None or len(types) != len(parameters):
        types = tuple("void*" if each.kind == "pointer" else f"{each.kind}{8 * each.size}" for each in parameters)
    return tuple(f"{type_name} {each.name}" for type_name, each in zip(types, parameters, strict=True))
