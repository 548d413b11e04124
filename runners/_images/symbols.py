"""The names and parameter types of functions in compiled images, read from their symbols."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from kernelgate.runners._api.device import Parameter
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._images.demangling import demangled

_CPP_KINDS = {
    "signed": r"(signed )?char|short|int|long( long)?",
    "unsigned": r"unsigned .*",
    "float": r"float|double|__half|_Float16",
    "bfloat": r"__nv_bfloat16|(__)?hip_bfloat16",
    "bool": r"bool",
    "pointer": r".*\*( ?(const|restrict|__restrict))*",
}
_PTX_KINDS = {"pointer": r"\.ptr\b", "float": r"\.f(32|64)\b", "integer": r"\.[su]\d+\b"}
_BRACKETS = re.compile(r"[()<>]")
# What nvcc puts before the symbol of a static kernel in relocatable code.
_STATIC_PREFIX = re.compile(r"__nv_static_\d+_\w*?_(?=_Z)")


@functools.lru_cache(maxsize=1 << 16)
def name_and_types(symbol: str) -> tuple[str, tuple[str, ...] | None]:
    """Return a symbol's C++ name and its parameters' types, or the symbol and None if it cannot be demangled."""
    text = demangled(symbol)
    if not text.endswith(")"):
        return symbol, None
    # Walk back from the last parenthesis to its partner, cutting at the commas between the two.
    depth, types, end = 0, [], len(text) - 1
    for index in range(end, -1, -1):
        if text[index] in ")>":
            depth += 1
        elif text[index] in "(<":
            depth -= 1
        if depth == 0 or (depth == 1 and text[index] == ","):
            types.append(text[index + 1 : end].strip())
            end = index
        if depth == 0:
            break
    return text[:end].removeprefix("void "), tuple(filter(None, reversed(types)))


def name_of(symbol: str) -> str:
    """Return a symbol's C++ name without its parameters, or the symbol if it is not mangled."""
    return name_and_types(symbol)[0]


@functools.lru_cache(maxsize=1 << 16)
def plain_name(name: str) -> str:
    """Return one canonical spelling for a symbol, its C++ name, and the ways a launcher may write that name."""
    return _canonical(name_and_types(name)[0])


def unqualified_name(name: str) -> str:
    """Return a C++ name without its namespaces and template arguments: `norm` for `ops::norm<float>`."""
    return name.partition("<")[0].rpartition("::")[2].strip()


def base_name(name: str) -> str:
    """Do the same for a name that may end with its parameters' types, as in `ops::norm(float*, int)`."""
    return unqualified_name(name.partition("(")[0])


def matching(name: str, symbols: Iterable[str]) -> list[str]:
    """Return the symbols that `name` stands for, either as a symbol or as a C++ name."""
    # A mangled name holds the plain one, and a library has too many to demangle them all.
    plain, wanted = unqualified_name(name), _canonical(name)
    return sorted(symbol for symbol in symbols if plain in symbol and (name == symbol or plain_name(symbol) == wanted))


def only_match(name: str, symbols: Iterable[str]) -> str | None:
    """Return the symbol that `name` stands for, if any. Raises `KernelFaultError` if there are several."""
    found = matching(name, symbols)
    if len(found) > 1:
        raise KernelFaultError("bad-launch", f"{name} is overloaded; name one of {', '.join(found)}")
    return found[0] if found else None


@functools.lru_cache(maxsize=1 << 16)
def readable(symbol: str) -> str:
    """Return the name to show for a symbol. Unlike `name_of`, it drops a result type and nvcc's prefix for statics."""
    prefix = _STATIC_PREFIX.match(symbol)
    text = demangled(symbol[prefix.end() :] if prefix else symbol)
    return split_result(_without_last_group(text, "(", ")"))[1]


def declaration(symbol: str) -> str:
    """Return a symbol's C++ name with its parameters, and without its result."""
    text = demangled(symbol)
    result = split_result(_without_last_group(text, "(", ")"))[0]
    return text.removeprefix(f"{result} ")


def split_result(name: str) -> tuple[str, str]:
    """Split a C++ name from the result type before it. Only a template's name has one."""
    if not name.endswith(">"):
        return "", name.removeprefix("void ")
    depth = 0
    for index in reversed(range(len(name))):
        if name[index] in ">)":
            depth += 1
        elif name[index] in "<(":
            depth -= 1
        elif depth == 0 and name[index] == " ":
            return name[:index], name[index + 1 :]
    return "", name.removeprefix("void ")


def answers_to(symbol: str, written: str) -> bool:
    """Return whether a name that a user wrote matches a symbol.

    The name may leave out namespaces and template arguments, and may then match several kernels.
    """
    if symbol == written:
        return True
    name, wanted = _canonical(readable(symbol)), _canonical(written)
    forms = [name, _without_last_group(name, "<", ">")]
    if "(" in wanted:
        forms.append(_canonical(declaration(symbol)))
    return any(form == wanted or form.endswith(f"::{wanted}") for form in forms)


def parameters(symbol: str, sizes: list[int], ptx: str) -> list[Parameter]:
    """Return a function's parameters, given their sizes.

    Their kinds come from the mangled name, or else from the function's entry in `ptx`. Otherwise they are "bytes".
    """
    types = name_and_types(symbol)[1]
    entry = re.search(rf"\.entry\s+{re.escape(symbol)}\s*\(([^)]*)\)", ptx)
    kinds: list[Any] = []
    if types is not None:
        kinds = [_cpp_kind(type_name) for type_name in types]
    elif entry:
        kinds = [_ptx_kind(declaration) for declaration in entry[1].split(",")]
    if len(kinds) != len(sizes):
        kinds = ["bytes"] * len(sizes)
    return [Parameter(f"#{index + 1}", kinds[index], size) for index, size in enumerate(sizes)]


def with_kinds(symbol: str, listed: Sequence[Parameter], ptx: str = "") -> list[Parameter]:
    """Do the same for those parameters of which an image lists only the size."""
    typed = parameters(symbol, [each.size for each in listed], ptx)
    return [own if own.kind != "bytes" else other for own, other in zip(listed, typed, strict=True)]


def _cpp_kind(type_name: str) -> str:
    return next((kind for kind, pattern in _CPP_KINDS.items() if re.fullmatch(pattern, type_name)), "bytes")


def _ptx_kind(declaration: str) -> str:
    return next((kind for kind, pattern in _PTX_KINDS.items() if re.search(pattern, declaration)), "bytes")


def _canonical(name: str) -> str:
    """Drop `void`, spaces, the underscores of `__half` and `__nv_bfloat16`, and the suffixes of integer literals."""
    plain = re.sub(r"\b(\d+)[ul]+\b", r"\1", name.removeprefix("void "))
    return re.sub(r"\s+|\b__(?=half|nv_bfloat16)", "", plain)


def _without_last_group(text: str, opening: str, closing: str) -> str:
    """Remove the bracketed group that ends the text, if there is one."""
    if not text.endswith(closing):
        return text
    depth = 0
    for bracket in _BRACKETS.finditer(text[::-1]):
        if bracket[0] == closing:
            depth += 1
        elif bracket[0] == opening:
            depth -= 1
        if depth == 0:
            return text[: -bracket.end()]
    return text
