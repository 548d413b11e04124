"""Choose which of a file's functions to declare, and suggest an op for each."""

import difflib
import inspect
import re
from collections.abc import Sequence
from typing import NamedTuple

from kernelgate import references
from kernelgate._init.functions import Contents, Function
from kernelgate._project.settings import InputError
from kernelgate.references._define import OpTemplate

#: More would bury the first one, and `--only` names any other.
MOST_DECLARED = 12
# What only C++ can make, and pointers to what is no buffer.
_CLASS = re.compile(r"Tensor\w*\W+\w|\bstd::(?!u?int|size_t|ptrdiff_t|byte)|context\s*&")
_STRUCT = re.compile(r"(?:tensor|context)\s*(?:const\s*)?\*")
_OTHER_NAMES = {"matmul": "linear", "mulmat": "linear", "gemm": "linear", "rotary": "rope", "sumrows": "row_sum"}
_OTHER_NAMES |= {"siluandmul": "swiglu", "geluandmul": "geglu", "flashattn": "attention", "getrows": "embedding"}
_TYPES = {"bf16": r"bf16|bfloat", "f16": r"f16|fp16|half", "f64": r"f64|double", "f32": r"f32|fp32|float"}


class Suggestion(NamedTuple):
    """A built-in op that a function's name suggests."""

    #: How to call it, such as `ref.silu(dtype="f32")`.
    call: str
    #: What a launcher may name: its operands, dimensions and parameters.
    names: list[str]
    dims: list[str]
    #: Its first output.
    output: str


def entry_points(contents: Contents, only: Sequence[str]) -> list[Function]:
    """Return the functions to declare. Host code comes before the kernels that it launches, since it has bugs too."""
    usable = [each for each in contents.functions if not (contents.is_library and each.is_kernel)]
    if not usable:
        what = "exports no function" if contents.is_library else "defines no kernel or host function"
        raise InputError(f"{contents.path}: it {what}; name the file that does")
    if only:
        return list(dict.fromkeys(each for name in only for each in _named(name, usable, contents)))
    kernels = [each for each in usable if each.is_kernel]
    hosts = [each for each in usable if not each.is_kernel and _takes_operands(each, contents)]
    launching = _leading_to({"<<<", *(each.short_name for each in kernels)}, usable)
    hosts = [each for each in hosts if each in launching] or ([] if kernels else hosts)
    reached = _reached_from(hosts, usable)
    # One that is given its grid leaves out the dispatch, which its caller has.
    hosts = [each for each in hosts if each.short_name not in reached or "dim3" not in str(each)]
    chosen = [*hosts, *(each for each in kernels if each.short_name not in reached)] or usable
    if len(chosen) > MOST_DECLARED:
        chosen.sort(key=lambda each: suggest(each) is None)
    return chosen[:MOST_DECLARED]


def suggest(function: Function) -> Suggestion | None:
    """Guess an op from a function's name."""
    name = re.sub(r"[^a-z0-9]", "", function.short_name.lower())
    templates = {each: op for each in references.__all__ if isinstance(op := getattr(references, each), OpTemplate)}
    spellings = {each.replace("_", ""): each for each in templates} | _OTHER_NAMES
    is_backward = bool(re.search(r"back|bwd|grad", name))
    fitting = [each for each in spellings if each in name and each.endswith("backward") == is_backward]
    if not fitting:
        return None
    op_name = spellings[max(fitting, key=len)]
    template = templates[op_name]
    first_pointer = next((each for each in function.parameters or () if "*" in each), "")
    types = (
        dtype for text in (function.name, first_pointer) for dtype, words in _TYPES.items() if re.search(words, text)
    )
    needed = [each for each, default in template._parameters.items() if default is inspect.Parameter.empty]
    arguments = ", ".join([f'dtype="{next(types, "f32")}"', *(f"{each}=..." for each in needed)])
    operands = {**template._inputs, **template._outputs}
    dims = list(dict.fromkeys(dim for spec in operands.values() for dim in spec.dims))
    names = [*operands, *dims, *(["eps"] if "eps" in needed else [])]
    return Suggestion(f"ref.{op_name}({arguments})", names, dims, next(iter(template._outputs)))


def _named(name: str, functions: Sequence[Function], contents: Contents) -> list[Function]:
    if found := [each for each in functions if name in (each.name, each.short_name)]:
        return found
    close = difflib.get_close_matches(name, {each.short_name for each in functions}, cutoff=0.3)
    raise InputError(f"{contents.path}: it has no function {name}{'; it has ' if close else ''}{', '.join(close)}")


def _takes_operands(function: Function, contents: Contents) -> bool:
    if function.parameters is None or (function.takes_tensors and not contents.is_library):
        return True
    takes_buffer = any(re.search(r"\*|\w\[", each) and not _STRUCT.search(each) for each in function.parameters)
    return takes_buffer and not any(map(_CLASS.search, function.parameters))


def _leading_to(names: set[str], functions: Sequence[Function]) -> set[Function]:
    """Return the functions that mention any of the names, or one of these functions."""
    found: set[Function] = set()
    while more := {each for each in functions if each not in found and each.mentions & names}:
        found |= more
        names = {each.short_name for each in more}
    return found


def _reached_from(callers: Sequence[Function], functions: Sequence[Function]) -> set[str]:
    """Return the names that the callers mention, or that a function so named does."""
    names: set[str] = set()
    while more := {name for each in callers for name in each.mentions} - names:
        names |= more
        callers = [each for each in functions if each.short_name in more]
    return names
