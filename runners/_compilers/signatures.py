"""Learn a kernel's parameter types from its compiler.

We append a template whose arguments encode each parameter's kind and size, and read them back from its mangled name.
"""

import re
from typing import Any

from kernelgate.runners._api.device import Parameter

_KINDS = ("struct", "pointer", "signed", "unsigned", "float", "bfloat", "bool")
_SCALARS = {
    "signed": ("char", "signed char", "short", "int", "long", "long long"),
    "unsigned": ("unsigned char", "unsigned short", "unsigned", "unsigned long", "unsigned long long"),
    "float": ("float", "double", "::__half"),
    "bfloat": ("::__nv_bfloat16", "::__hip_bfloat16", "::hip_bfloat16"),
    "bool": ("bool",),
}


def prefixed(code: str) -> str:
    """Turn each `$name` into `kg_name`, since code that we append to a source must not clash with its macros."""
    return code.replace("$", "kg_")


_KIND_OF_SCALARS = "".join(
    f"template <> struct $kind<{type}> {{ static const int $value = {_KINDS.index(kind)}; }};\n"
    for kind, types in _SCALARS.items()
    for type in types
)
#: C++ in which `codes_of(name)` is a type with one template argument for each parameter's kind and size.
PRELUDE = prefixed(
    """
struct __half;
struct __nv_bfloat16;
struct __hip_bfloat16;
struct hip_bfloat16;
namespace kernelgate_probe {
template <class $T> struct $kind { static const int $value = __is_enum($T) ? 2 : 0; };
template <class $T> struct $kind<$T*> { static const int $value = 1; };
SCALARS
template <int... $Codes> struct $codes {};
template <class $F> struct $signature;
template <class... $A> struct $signature<void (*)($A...)> {
    typedef $codes<(int)sizeof($A) * 8 + $kind<$A>::$value...> $type;
};
}
""".replace("SCALARS", _KIND_OF_SCALARS)
)


def codes_of(name: str) -> str:
    """Write the type that spells the parameters of the kernel `name`."""
    return f"kernelgate_probe::kg_signature<decltype(&{name})>::kg_type"


def parameters_in(symbol: str) -> list[Parameter]:
    """Read the parameters from a symbol that mentions such a type."""
    spelt = re.search(r"8kg_codesIJ((?:Li\d+E)*)", symbol)
    codes = [int(code) for code in re.findall(r"\d+", spelt[1] if spelt else "")]
    kinds: Any = _KINDS
    return [Parameter(f"#{number}", kinds[code % 8], code // 8) for number, code in enumerate(codes, 1)]
