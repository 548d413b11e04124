"""Reverse the order of an OpenCL kernel's work-items, for a device that always runs them in ascending order.

OpenCL promises no order, so a correct kernel gives the same bits. One that lacks a barrier does not.

Each built-in function that returns a work-item's index is declared again with an asm label, which sends its calls to a
function of ours. Unlike a macro, that works whatever the source declares, defines or undefines.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property

from kernelgate.runners._sources.comments import LITERAL
from kernelgate.runners._sources.sources import Source

# Two loops that add a float atomically. Both retry an exchange, and neither waits for another group.
_DO_SUM = re.compile(r"\bdo\b(?=[^}]*\+|[^;]*;\s*while[^;]*\+)(?:(?!\bwhile\b).)*\bwhile\b[^;]*;", re.DOTALL)
_FLAT_LOOP = re.compile(r"\b(?:while\s*\(|for\s*\(\s*;\s*;)[^{};]*(?:\{[^{}]*\}|;)")
_FLOAT_SUM = re.compile(r"(?:as_float|as_double|\w\.[a-z])[^;]*\+|\+[^;]*(?:as_float|as_double)")
# A `while` that compares a counter, and ends by stepping it by a number, a variable or a size.
_COUNTED_WHILE = re.compile(
    r"\bwhile\s*\(\s*(\w+)\s*[<>]=?\s*\w+\s*\)\s*\{(?:[^{}]*;)?\s*"
    r"(?:\1\s*(?:\+\+|--)|(?:\+\+|--)\1|\1\s*(?:[-+/]|>>|<<)=\s*(?P<step>\w+|get_\w+\(\d\)))\s*;\s*\}"
)
# A `for` is open when it has no condition or no step, or when its condition reads memory.
_OPEN_FOR = r"\bfor\s*\([^;]*;(?:\s*[;*]|[^;]*(?:;\s*\)|atom|\[|[^\w)\s;]\s*\*))"
_OPEN_LOOP = re.compile(rf"\bwhile\b|\bgoto\b|{_OPEN_FOR}")
_SIGNAL = re.compile(r"\bvolatile\b|\batom(?:ic)?_|mem_fence")

_PRELUDE = """
size_t kernelgate_item(uint) __asm__("_Z12get_local_idj");
size_t kernelgate_group(uint) __asm__("_Z12get_group_idj");
"""
_FUNCTION = """
size_t __attribute__((overloadable)) {name}({parameters}) __asm__("kernelgate_{name}");
size_t kernelgate_{name}({parameters}) {{ return {value}; }}
"""
_GLOBAL_ID = "(get_group_id({0}) * get_local_size({0}) + get_local_id({0}))"
# These follow from get_local_id and get_group_id. A source may define them for itself.
_DERIVED = {
    "get_global_id": _GLOBAL_ID.format("kernelgate_axis"),
    "get_local_linear_id": (
        "(get_local_id(2) * get_local_size(1) + get_local_id(1)) * get_local_size(0) + get_local_id(0)"
    ),
    "get_global_linear_id": "({2} * get_global_size(1) + {1}) * get_global_size(0) + {0}".format(
        *map(_GLOBAL_ID.format, range(3))
    ),
}
# Whole sub-groups change places, and each lane keeps its own. A last one that is not full stays where it is.
_BY_SUB_GROUP = """
size_t kernelgate_moved(uint axis) {
    size_t item = kernelgate_item(axis), size = get_max_sub_group_size();
    size_t index = item / size, full = get_local_size(0) / size;
    return axis ? get_local_size(axis) - 1 - item : (index < full ? full - 1 - index : index) * size + item % size;
}
uint kernelgate_sub_group(void) {
    uint size = get_max_sub_group_size(), across = (get_local_size(0) + size - 1) / size;
    return (kernelgate_moved(2) * get_local_size(1) + kernelgate_moved(1)) * across + kernelgate_moved(0) / size;
}
#define get_sub_group_id kernelgate_sub_group
"""
# In a vector, work-items move as one, which hides a missing barrier between them in either order.
_NO_VECTORS = """
#define __kernel __kernel __attribute__((intel_vec_len_hint(1)))
#define kernel __kernel
"""
_CLASH = re.compile(r"redefinition|same mangled name|follows non-static|conflicting types|redeclaration|overloadable")

# These depend on a work-item's real index, so a kernel that calls one cannot be reversed. Each is renamed to an
# undeclared name, so that the compiler tells whether it is really called.
_COLLECTIVES = [
    "broadcast",
    *(f"{kind}_{how}" for kind in ("scan_inclusive", "scan_exclusive") for how in ("add", "min", "max")),
    "reduce_add",
]
_PLACED = [
    *(f"{scope}_group_{name}" for scope in ("sub", "work") for name in _COLLECTIVES),
    *(f"sub_group_{name}" for name in ("any", "all", "reduce_min", "reduce_max", "barrier", "ballot", "elect")),
    *(f"{vendor}sub_group_shuffle{way}" for vendor in ("", "intel_") for way in ("", "_xor", "_up", "_down")),
    *(f"intel_sub_group_block_{way}{width}" for way in ("read", "write") for width in ("", "2", "4", "8")),
    "get_sub_group_id",
    "get_sub_group_local_id",
]
_RENAME = '#undef {0}\n#define {0} kernelgate_placed_{0}\n#pragma clang diagnostic ignored "-Wmacro-redefined"\n'
_RENAMES = "".join(map(_RENAME.format, _PLACED))
_WORK_GROUP_RENAMES = "".join(_RENAME.format(name) for name in _PLACED if name.startswith("work_group"))


@dataclass(frozen=True)
class WithReversedItems(Source):
    items: bool = True
    groups: bool = True
    #: The functions of `_DERIVED` that the source defines.
    own: tuple[str, ...] = ()
    #: Whether the device runs work-items in vectors, and whether the source must keep those, as its sub-groups.
    on_vectors: bool = False
    by_sub_group: bool = False

    @cached_property
    def text(self) -> str:
        item = f"{'get_local_size(kernelgate_axis) - 1 - ' if self.items else ''}kernelgate_item(kernelgate_axis)"
        group = f"{'get_num_groups(kernelgate_axis) - 1 - ' if self.groups else ''}kernelgate_group(kernelgate_axis)"
        before, after = "", _RENAMES if self.items else ""
        if self.by_sub_group and self.items:
            item, before, after = "kernelgate_moved(kernelgate_axis)", _BY_SUB_GROUP, _WORK_GROUP_RENAMES
        elif self.on_vectors and not self.by_sub_group:
            after += _NO_VECTORS
        functions = [
            _FUNCTION.format(name=name, parameters="void" if "linear" in name else "uint kernelgate_axis", value=value)
            for name, value in {"get_local_id": item, "get_group_id": group, **_DERIVED}.items()
            if name not in self.own
        ]
        return f"{_PRELUDE}{before}{''.join(functions)}{after}#line 1\n{super().text}"

    def in_usual_order(self) -> "WithReversedItems":
        """Return the same build with nothing reversed."""
        return replace(self, items=False, groups=False)

    def next_attempt(self, log: str) -> "WithReversedItems | None":
        """Return what to compile after this build failed with a compiler's log, if anything."""
        clashes = "\n".join(line for line in log.splitlines() if "error" in line and _CLASH.search(line))
        if own := [name for name in _DERIVED if name in clashes and name not in self.own]:
            return replace(self, own=(*self.own, *own))
        return replace(self, items=False) if self.items and "kernelgate_placed_" in log else None


def with_reversed_items(
    source: Source, fast_math: Collection[str] = (), *, on_vectors: bool = False
) -> WithReversedItems:
    """Rewrite a source.

    Its `fast_math` flags are left out, since they let a work-item's bits depend on whether it falls in a vector or a
    loop's tail.
    """
    same = {field.name: getattr(source, field.name) for field in fields(Source)}
    if fast_math:
        macro = ["-D__FAST_RELAXED_MATH__=1"] if "-cl-fast-relaxed-math" in fast_math else []
        kept = (
            " ".join(word for word in option.split(" ") if word.strip() not in fast_math) for option in source.options
        )
        same["options"] = (*filter(None, kept), *macro)
    may_wait = source.has_unknown_code or may_wait_for_a_group(source.code)
    by_sub_group = on_vectors and (source.has_unknown_code or "sub_group" in f"{source.code} {source.options}")
    return WithReversedItems(**same, groups=not may_wait, on_vectors=on_vectors, by_sub_group=by_sub_group)


def may_wait_for_a_group(code: str) -> bool:
    """Tell whether a group may spin until an earlier one is done. That works on real devices, and would hang here."""
    rest = _DO_SUM.sub(lambda loop: "" if "cmpxchg" in loop[0] else loop[0], LITERAL.sub("", code))
    rest = _FLAT_LOOP.sub(lambda loop: "" if "xchg" in loop[0] and _FLOAT_SUM.search(loop[0]) else loop[0], rest)
    rest = _COUNTED_WHILE.sub(_without_counted_while, rest)
    return bool(_OPEN_LOOP.search(rest) and _SIGNAL.search(rest))


def _without_counted_while(loop: re.Match[str]) -> str:
    """Drop a loop's keyword, unless its body sets its step, perhaps from memory. A loop in that body still counts."""
    sets_step = loop["step"] and re.search(rf"\b{re.escape(loop['step'])}\s*[-+|&]?=", loop[0])
    return loop[0] if sets_step else loop[0].removeprefix("while")
