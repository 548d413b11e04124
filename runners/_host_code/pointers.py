"""Write the code that exports a pointer to each host function that a launcher names.

Taking a function's address instantiates it if it is a template. If it is static, that keeps the compiler from dropping
it, or from changing its calling convention.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgate.runners._compilers.signatures import prefixed
from kernelgate.runners._images.symbols import base_name
from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.functions import DeclaredFunction, functions_in, is_name
from kernelgate.runners._sources.sources import Source

PREFIX = "kernelgate_pointer_"
_EXPORTED = '__attribute__((__visibility__("default"), __used__))'
_PARTS = re.compile(r"(?P<scope>(?:\w*::)*)(?P<base>\w+)\s*(?P<arguments><.*>)?\s*(?:\((?P<parameters>[^()]*)\))?")
_TENSOR = re.compile(r"(const )?(torch|at)::Tensor( const)?[ &]*\w*")
#: C++11 that chooses an overload by its parameters, and that calls a function without its last arguments.
PRELUDE = prefixed("""
namespace kernelgate_names {
template <class $F> struct $overload;
template <class... $A> struct $overload<void($A...)> {
    template <class $R> static constexpr auto $of($R (*$function)($A...)) -> $R (*)($A...) { return $function; }
};
template <class... $A> struct $types {};
template <class $Call, class $R, int $Left, class $Kept, class... $Rest> struct $shortened;
template <class $Call, class $R, int $Left, class... $Kept, class $Next, class... $Rest>
struct $shortened<$Call, $R, $Left, $types<$Kept...>, $Next, $Rest...> {
    struct $here { static $R $call($Kept... $kept) { return $Call::$call(static_cast<$Kept&&>($kept)...); } };
    template <bool $IsHere, class $Unused = void> struct $choose { typedef $here $type; };
    template <class $Unused> struct $choose<false, $Unused> {
        typedef typename $shortened<$Call, $R, $Left, $types<$Kept..., $Next>, $Rest...>::$type $type;
    };
    typedef typename $choose<sizeof...($Rest) + 1 == $Left>::$type $type;
};
template <class $Call, int $Left, class $R, class... $A>
typename $shortened<$Call, $R, $Left, $types<>, $A...>::$type $without($R (*)($A...));
}
""") + prefixed(Path(__file__).with_name("tensor_calls.h").read_text())

_OVERLOAD = prefixed("kernelgate_names::$overload<void({parameters})>::$of(&{function})")
_CALL = prefixed(
    "struct {struct} {{ template <class... $A> static auto $call($A&&... $a)"
    " -> decltype({function}(static_cast<$A&&>($a)...)) {{ return {function}(static_cast<$A&&>($a)...); }} }};"
)
_SHORTENED = prefixed("&decltype(kernelgate_names::$without<{struct}, {left}>({address}))::$call")


@dataclass(frozen=True)
class FunctionPointer:
    """An exported variable that points to a function, and the code that defines it."""

    variable: str
    code: str
    #: The function's name with its namespaces.
    function: str
    #: Whether it leads to the function itself, and not to a call that leaves out default arguments.
    is_direct: bool = True

    @property
    def tensor_caller(self) -> str:
        """The variable that leads to a caller for Python, if the function takes or returns PyTorch's tensors."""
        return _tensor_caller(self.variable)


def home_of(name: str, sources: Sequence[Source]) -> Source:
    """Choose the source in which to look a name up: the first that defines it, or else that knows it."""
    plain = base_name(name)

    def rank(source: Source) -> tuple[bool, ...]:
        defined_here = any(each.has_body and each.name == plain for each in functions_in(source.text))
        declared = declarations(source, plain)
        return defined_here, any(each.has_body for each in declared), bool(declared), source.mentions(plain)

    return max(sources, key=rank) if len(sources) > 1 else sources[0]


def declarations(source: Source, name: str) -> list[DeclaredFunction]:
    """List what a source and its headers seem to declare under a name's last part."""
    plain = base_name(name)
    texts = [source.text, *(decode(data) for data in source.headers.values() if plain.encode() in data)]
    return [each for text in texts for each in functions_in(text) if each.name == plain]


def always_has_tensors(source: Source, name: str) -> bool:
    """Tell whether the text leaves no doubt that each function of a name takes one of PyTorch's tensors."""
    found = declarations(source, name)
    return bool(found) and all(any(map(_TENSOR.fullmatch, each.parameters)) for each in found)


def guessed_pointers(source: Source, name: str) -> list[FunctionPointer]:
    """Write a pointer for each function that a name may stand for, going by the source's text."""
    parts = _PARTS.fullmatch(name)
    if source.path.suffix == ".c" or not (parts and is_name(name)):
        return plain_pointers(source, name)
    scope = tuple(filter(None, parts["scope"].split("::")))
    found = [
        each for each in declarations(source, name) if each.namespaces[len(each.namespaces) - len(scope) :] == scope
    ]
    # As in C++, `norm` means the global one even if `detail::norm` exists too.
    found = [each for each in found if each.namespaces == scope] or found
    pointers = [
        pointer
        for namespaces in dict.fromkeys(each.namespaces for each in found)
        for pointer in _in_namespace(source, parts, [each for each in found if each.namespaces == namespaces])
    ]
    return list(dict.fromkeys(pointers)) or plain_pointers(source, name)


def plain_pointers(source: Source, name: str) -> list[FunctionPointer]:
    """Write the pointer for a name just as the launcher gave it."""
    if source.path.suffix == ".c":
        variable = _variable(source, name)
        # The declaration makes the compiler emit a function that is only `inline`.
        code = f"extern __typeof__({name}) {name}; {_EXPORTED} __typeof__({name})* {variable} = &{name};"
        return [FunctionPointer(variable, code, name)] if name.isidentifier() else []
    if not is_name(name):
        return []
    written = re.fullmatch(r"(.*?)\(([^()]*)\)", name)
    if written:
        return [_pointer(source, (), written[1], _address(written[1], written[2]))]
    return [_pointer(source, (), name, f"&{name}")]


def _in_namespace(source: Source, parts: re.Match[str], found: list[DeclaredFunction]) -> Iterator[FunctionPointer]:
    arguments = parts["arguments"] or ""
    if not arguments and all(each.is_template for each in found) and not all(each.needs_arguments for each in found):
        arguments = "<>"
    function, namespaces = parts["base"] + arguments, found[0].namespaces
    fitting = [each for each in found if each.is_template == bool(arguments)]
    defaults = max((each.defaults for each in fitting), default=0)
    if parts["parameters"] is not None:
        addresses = {_address(function, parts["parameters"]): 0}
    elif arguments or len(found) == 1:
        addresses = {f"&{function}": defaults} if fitting else {}
    else:
        addresses = {}
        for each in sorted(fitting, key=lambda each: each.defaults):
            addresses[_address(function, ", ".join(each.parameters))] = each.defaults
    for address, count in addresses.items():
        yield _pointer(source, namespaces, function, address)
        for left in range(1, count + 1):
            call = f"{_variable(source, (namespaces, address, left))}_call"
            helper = _CALL.format(struct=call, function=function)
            shortened = _SHORTENED.format(struct=call, left=left, address=address)
            yield _pointer(source, namespaces, function, shortened, helper)


def _address(function: str, parameters: str) -> str:
    return _OVERLOAD.format(function=function, parameters=parameters)


def _pointer(
    source: Source, namespaces: tuple[str, ...], function: str, address: str, helper: str = ""
) -> FunctionPointer:
    """Define a pointer within its function's namespace, where the names of the parameters' types are known."""
    variable = _variable(source, (namespaces, address))
    opening = "".join(f"namespace {each} {{ " for each in namespaces)
    defined = f"{_EXPORTED} auto {variable} = {address}; KERNELGATE_TENSOR_CALL({_tensor_caller(variable)}, {variable})"
    code = f'{opening}{helper} extern "C" {{ {defined} }}{" }" * len(namespaces)}'
    return FunctionPointer(variable, code, "::".join((*namespaces, function)), is_direct=not helper)


def _variable(source: Source, what: object) -> str:
    return PREFIX + hashlib.sha256(repr((source.path.name, what)).encode()).hexdigest()[:16]


def _tensor_caller(variable: str) -> str:
    return variable.replace(PREFIX, "kernelgate_caller_")
