"""Choose which of a file's functions to declare."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence

from kernelgate._init.functions import Contents, Function
from kernelgate._init.suggestions import is_housekeeping, op_of, rank
from kernelgate._project.settings import InputError
from kernelgate.receipts._text import abridged

# More would bury the first one, and `--only` names any other.
_MOST_DECLARED = 12
# What only C++ can make, and pointers to what is no buffer.
_CLASS = re.compile(r"Tensor\w*\W+\w|\bstd::(?!u?int|size_t|ptrdiff_t|byte)|context\s*&")
_STRUCT = re.compile(r"(?:tensor|context)\s*(?:const\s*)?\*")
# A library's types have no typedefs or template parameters, so a pointer to numbers can be told from any other.
_BUFFER = re.compile(
    r"(?i)(?:(?:un)?signed char|(?:\w+ )*(?:float\d?|double|short|int|long|void)|[\w:]*(?:half|float16|fp8)\w*)"
    r"(?: const| volatile)*\*"
)


def entry_points(contents: Contents, only: Sequence[str]) -> list[Function]:
    """Return the functions that `only` names, or else those that are most worth declaring."""
    usable = [each for each in contents.functions if not (contents.is_library and each.is_kernel)]
    if not usable:
        what = "exports no function" if contents.is_library else "defines no kernel or host function"
        raise InputError(f"{contents.path}: it {what}; name the file that does")
    if only:
        return list(dict.fromkeys(each for name in only for each in _named(name, usable, contents)))
    chosen = _of_library(usable) if contents.is_library else _of_source(usable)
    if not chosen:
        names = abridged(dict.fromkeys(each.short_name for each in usable), _MOST_DECLARED)
        raise InputError(f"{contents.path}: no function seems to take a buffer; name one with --only. It has {names}")
    return chosen if len(chosen) <= _MOST_DECLARED else _most_varied(chosen)


def _of_library(functions: Sequence[Function]) -> list[Function]:
    """Choose the functions that take buffers, or may. Failing that, choose by name: some take only a struct."""
    chosen = list(filter(_may_take_buffers, functions))
    if len(chosen) > _MOST_DECLARED:
        chosen = [each for each in chosen if each.parameters or op_of(each)] or chosen
    return chosen or [each for each in functions if op_of(each) and not is_housekeeping(each)]


def _may_take_buffers(function: Function) -> bool:
    """Judge a library's function by its parameters, or by its name where the library does not tell them."""
    if function.parameters is None:
        return not is_housekeeping(function)
    return any(map(_BUFFER.match, function.parameters)) and not any(map(_CLASS.search, function.parameters))


def _of_source(functions: Sequence[Function]) -> list[Function]:
    """Choose host code in place of the kernels that it launches, since it has bugs too."""
    kernels = [each for each in functions if each.is_kernel]
    hosts = [each for each in functions if not each.is_kernel and _takes_operands(each)]
    launching = _leading_to({"<<<", *(each.short_name for each in kernels)}, functions)
    hosts = [each for each in hosts if each in launching] or ([] if kernels else hosts)
    reached = _reached_from(hosts, functions)
    # One that is given its grid leaves out the dispatch, which its caller has.
    hosts = [each for each in hosts if each.short_name not in reached or "dim3" not in str(each)]
    return [*hosts, *(each for each in kernels if each.short_name not in reached)] or list(functions)


def _most_varied(functions: Sequence[Function]) -> list[Function]:
    """Keep the likeliest function of each op before a second of any. Those that suggest no op come last."""
    seen: Counter[str | None] = Counter()
    turns = {}
    for function in sorted(functions, key=rank):
        seen[op := op_of(function)] += 1
        turns[function] = is_housekeeping(function), op is None, seen[op]
    return sorted(turns, key=turns.__getitem__)[:_MOST_DECLARED]


def _named(name: str, functions: Sequence[Function], contents: Contents) -> list[Function]:
    if found := [each for each in functions if name in (each.name, each.short_name)]:
        return found
    close = difflib.get_close_matches(name, {each.short_name for each in functions}, cutoff=0.3)
    raise InputError(f"{contents.path}: it has no function {name}{'; it has ' if close else ''}{', '.join(close)}")


def _takes_operands(function: Function) -> bool:
    parameters = function.parameters or ()
    takes_buffer = any(re.search(r"\*|\w\[", each) and not _STRUCT.search(each) for each in parameters)
    return function.takes_tensors or (takes_buffer and not any(map(_CLASS.search, parameters)))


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
