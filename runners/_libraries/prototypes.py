"""A host function's parameters and result, from its debugging information or its mangled name."""

import re
from dataclasses import dataclass

from kernelgate.runners._api.device import Parameter, ParameterKind
from kernelgate.runners._images.symbols import name_and_types, split_result

#: A size of 0 marks a type of which nothing is known, such as an enum or a struct that only a mangled name mentions.
UNKNOWN = Parameter("", "bytes", 0)
VOID = Parameter("void", "struct", 0)
#: A struct with no data, such as `std::true_type`.
EMPTY = Parameter("", "struct", -1)

#: CUDA's structs that stand for a number.
CUDA_HALVES: dict[str, tuple[ParameterKind, int]] = {"__half": ("float", 2), "__nv_bfloat16": ("bfloat", 2)}
_FUNDAMENTAL: dict[str, tuple[ParameterKind, int]] = {
    "bool": ("bool", 1),
    # Whether a plain char is signed depends on the processor.
    "char": ("integer", 1),
    "signed char": ("signed", 1),
    "unsigned char": ("unsigned", 1),
    "short": ("signed", 2),
    "unsigned short": ("unsigned", 2),
    "int": ("signed", 4),
    "unsigned int": ("unsigned", 4),
    "long": ("signed", 8),
    "unsigned long": ("unsigned", 8),
    "long long": ("signed", 8),
    "unsigned long long": ("unsigned", 8),
    "float": ("float", 4),
    "double": ("float", 8),
    **CUDA_HALVES,
}
_POINTER = re.compile(r".*([*&]( ?(const|volatile|restrict))*|\([*&]\) ?[(\[].*)|decltype\(nullptr\)")
# In a template's symbol, the parameters are written as its arguments are, and may be qualified.
_QUALIFIERS = re.compile(r"( const| volatile)+$")


@dataclass(frozen=True)
class Prototype:
    """What is known of a function's type."""

    #: None where nothing tells, as for an `extern "C"` function without debugging information.
    parameters: tuple[Parameter, ...] | None = None
    result: Parameter = UNKNOWN
    is_variadic: bool = False

    def takes(self, count: int) -> bool:
        """Tell whether a call may have so many arguments."""
        if self.parameters is None:
            return True
        return count >= len(self.parameters) if self.is_variadic else count == len(self.parameters)


def from_mangled(symbol: str) -> Prototype:
    """Read a C++ symbol. Only a template's tells its result."""
    name, types = name_and_types(symbol)
    if types is None:
        return Prototype()
    # `name_and_types` has dropped a result of void.
    result = split_result(name)[0] or ("void" if name.endswith(">") else "")
    parameters = [_parameter(f"#{index + 1} ({text})", text) for index, text in enumerate(types) if text != "..."]
    return Prototype(tuple(parameters), _parameter(result, result) if result else UNKNOWN, "..." in types)


def _parameter(name: str, type_name: str) -> Parameter:
    if type_name == "void":
        return VOID
    if _POINTER.fullmatch(type_name):
        return Parameter(name, "pointer", 8)
    return Parameter(name, *_FUNDAMENTAL.get(_QUALIFIERS.sub("", type_name), ("bytes", 0)))
