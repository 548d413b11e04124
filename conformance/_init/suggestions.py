"""Guess from a function's name which built-in op it computes, and whether it computes anything."""

import functools
import inspect
import itertools
import re
from typing import NamedTuple

from kernelgate import references
from kernelgate._init.functions import Function
from kernelgate.references._define import OpTemplate

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# Other names of ops, without their underscores.
_ALIASES = {
    "linear": "matmul mulmat matvec gemm gemv sgemm dgemm hgemm sgemv dgemv hgemv",
    "attention": "attn",
    "rope": "rotary rotaryembedding",
    "row_sum": "sumrows",
    "swiglu": "siluandmul",
    "geglu": "geluandmul",
    "embedding": "getrows",
    "cast": "tobf16 tof16 tofp16 tof32 tofp32",
}
_BACKWARD = re.compile(r"\b(?:back|backwards?|bwd|grad)\b")
_HOUSEKEEPING = re.compile(
    r"\b(?:is|has|can|supports?|[gs]et|init|new|create|alloc|free|destroy|load|save|print|reg|register|name|type|size"
    r"|version|error|backend|config|desc|descriptor|workspace)\b"
)
_TYPES = {"bf16": r"bf16|bfloat", "f16": r"f16|fp16|half", "f64": r"f64|double", "f32": r"f32|fp32|float"}
_TYPE = re.compile("|".join(f"(?P<{name}>{spellings})" for name, spellings in _TYPES.items()))


class Suggestion(NamedTuple):
    """A built-in op that a function's name suggests."""

    #: How to call it, such as `ref.silu(dtype="f32")`.
    call: str
    #: What a launcher may name: its operands, dimensions and parameters.
    names: list[str]
    dims: list[str]
    #: Its first output.
    output: str


def suggest(function: Function) -> Suggestion | None:
    """Describe the op that a function's name suggests, if there is one."""
    if (name := op_of(function)) is None:
        return None
    template = getattr(references, name)
    first_pointer = next((each for each in function.parameters or () if "*" in each), "")
    dtype = _TYPE.search(f"{function.name} {first_pointer}")
    needed = [each for each, default in template._parameters.items() if default is inspect.Parameter.empty]
    arguments = ", ".join([f'dtype="{dtype.lastgroup if dtype else "f32"}"', *(f"{each}=..." for each in needed)])
    operands = {**template._inputs, **template._outputs}
    dims = list(dict.fromkeys(dim for spec in operands.values() for dim in spec.dims))
    names = [*operands, *dims, *(["eps"] if "eps" in needed else [])]
    return Suggestion(f"ref.{name}({arguments})", names, dims, next(iter(template._outputs)))


def op_of(function: Function) -> str | None:
    """Return the name of the built-in op that a function is named after."""
    op, other_words = _read_name(function.short_name)
    if op and _BACKWARD.search(other_words):
        return _ops_by_spelling().get(f"{op}backward".replace("_", ""))
    return op


def is_housekeeping(function: Function) -> bool:
    """Tell whether a function is named like a query or a set-up call, such as `has_matmul` or `gemm_init`."""
    return bool(_HOUSEKEEPING.search(_read_name(function.short_name)[1]))


def rank(function: Function) -> tuple[bool, bool, bool, int]:
    """Return a key that sorts the likeliest kernels first. One that is named after a type likely takes bare buffers."""
    names_a_type = bool(_TYPE.search(function.name))
    return is_housekeeping(function), op_of(function) is None, not names_a_type, len(function.short_name)


@functools.cache
def _read_name(name: str) -> tuple[str | None, str]:
    """Return the op that the longest run of a name's words spells, and the other words. "property" has no "rope"."""
    words = [word.lower() for word in _WORD.findall(name)]
    runs = {"".join(words[i:j]): (i, j) for i, j in itertools.combinations(range(len(words) + 1), 2)}
    spelling = max((each for each in runs if each in _ops_by_spelling()), key=len, default="")
    start, end = runs.get(spelling, (0, 0))
    return _ops_by_spelling().get(spelling), " ".join(words[:start] + words[end:])


@functools.cache
def _ops_by_spelling() -> dict[str, str]:
    ops = [name for name in references.__all__ if isinstance(getattr(references, name), OpTemplate)]
    aliases = {alias: name for name, text in _ALIASES.items() for alias in text.split()}
    return {name.replace("_", ""): name for name in ops} | aliases
