"""List the functions that a built library exports, and its kernels, without loading it."""

import re
from pathlib import Path

from kernelgate._init.functions import Contents, Function
from kernelgate._init.suggestions import rank
from kernelgate._project.settings import InputError
from kernelgate.runners._api.device import Parameter
from kernelgate.runners._images.records import ImageError
from kernelgate.runners._images.symbols import name_and_types
from kernelgate.runners._libraries.dwarf import from_dwarf
from kernelgate.runners._libraries.exports import exports_of
from kernelgate.runners._libraries.gpu_code import backend_of, kernel_names

# What compilers and C++'s own library leave in every file, and const methods, whose names stay mangled.
_NOT_ITS_OWN = re.compile(r"_init$|_fini$|_ZNK|(?:\S+ )*(?:std::|__)|.*(?:\boperator\b|~|__device_stub|\{)")
# Each takes a search through its unit's DWARF, so only the likeliest functions are looked up.
_MOST_FROM_DWARF = 100


def read_library(path: Path, only: list[str]) -> Contents:
    """Read a library. The functions in `only` are sure to get their parameters from its DWARF, if it has any."""
    try:
        exported, backend, kernels = exports_of(path).functions, backend_of(path), kernel_names(path)
    except ImageError as error:
        raise InputError(str(error)) from None
    own = {}
    for symbol in sorted(exported, key=exported.__getitem__):
        name, types = name_and_types(symbol)
        if name not in kernels and not _NOT_ITS_OWN.match(name):
            # A template's name starts with its result.
            own[symbol] = Function(re.sub(r"^[^<(]* ", "", name), types)
    functions = [Function(name, None, is_kernel=True) for name in sorted(kernels)]
    for index, (symbol, function) in enumerate(sorted(own.items(), key=lambda item: rank(item[1]))):
        is_wanted = index < _MOST_FROM_DWARF or function.name in only or function.short_name in only
        prototype = from_dwarf(path, symbol, exported[symbol]) if is_wanted else None
        if prototype is not None and prototype.parameters is not None:
            function = Function(function.name, _written(prototype.parameters, function.parameters))
        functions.append(function)
    return Contents(path, backend, tuple(functions), is_library=True)


def _written(parameters: tuple[Parameter, ...], types: tuple[str, ...] | None) -> tuple[str, ...]:
    """Join the names that DWARF gives with the types of a mangled name, or else with their kinds and sizes."""
    if types is None or len(types) != len(parameters):
        types = tuple("void*" if each.kind == "pointer" else f"{each.kind}{8 * each.size}" for each in parameters)
    return tuple(f"{type_name} {each.name}" for type_name, each in zip(types, parameters, strict=True))
