"""Check each access to shared memory against the array that its address was made from."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from kernelgate.runners._ptx.late_copies import is_small_copy
from kernelgate.runners._ptx.reading import NAME, REGISTER, Statement, base_and_offset, type_bytes
from kernelgate.runners._ptx.writing import ADDRESS, IF, KERNEL, OTHER_WORD, TABLE, WORD, Editor, test

#: Each array's size in bytes, or None if the launch gives it.
Arrays = Mapping[str, int | None]

_MATRIX_ROW_BYTES = 16
_DYNAMIC = "%dynamic_smem_size"
# The operands that may be a pointer where the result is one.
_POINTER_OPERANDS = {"mov": (1,), "cvt": (1,), "cvta": (1,), "add": (1, 2), "sub": (1,), "mad": (3,), "selp": (1, 2)}
_POINTER_OPERANDS |= {"and": (1, 2), "or": (1, 2), "xor": (1, 2)}
# Stands for a pointer that may come from anywhere.
_ANY = ""


def shared_arrays(declarations: Iterable[str]) -> dict[str, int | None]:
    """Find the arrays in shared memory among declarations."""
    arrays: dict[str, int | None] = {}
    for text in declarations:
        parts = re.findall(r"\.(\w+)", text)
        if text.lstrip().startswith(".") and "shared" in parts and not {"ptr", "func", "entry"} & set(parts):
            for each in text.split(","):
                if name := NAME.search(each):
                    extents = re.findall(r"\[\s*(\w*)\s*\]", each)
                    is_dynamic = "extern" in parts or "" in extents
                    arrays[name[1]] = None if is_dynamic else type_bytes(parts) * math.prod(int(n, 0) for n in extents)
    return arrays


def add_bounds_checks(editor: Editor, arrays: Arrays) -> None:
    origins = _origins(editor.statements, arrays)
    for index in _outermost(editor.statements):
        each = editor.statements[index]
        nbytes = _checked_bytes(each)
        found = origins.get(base_and_offset(each.addresses[0])[0], set())
        # Those that the launch sizes all start at one address.
        if not found or _ANY in found or (len(found) > 1 and any(arrays[name] is not None for name in found)):
            continue
        array = min(found)
        size = _DYNAMIC if arrays[array] is None else arrays[array]
        site = editor.site("reads" if each.is_a("ld", "ldmatrix") else "writes", each)
        # An offset before the array's start is a large one.
        editor.before[index] += [
            editor.shared_address(each.addresses[0], WORD),
            f"mov.u32 {OTHER_WORD}, {array}; sub.u32 {WORD}, {WORD}, {OTHER_WORD};",
            f"{{ .reg .b32 %kg_size, %kg_kernel; mov.u32 %kg_size, {size};",
            f"sub.s32 {OTHER_WORD}, %kg_size, {nbytes - 1}; max.s32 {OTHER_WORD}, {OTHER_WORD}, 0;",
            test("ge.u32", WORD, OTHER_WORD, each.guard),
            *_only_lanes_with_a_row(each),
            f"ld.const.u64 {ADDRESS}, {TABLE}; ld.const.u32 %kg_kernel, {KERNEL};",
            f"@{IF} st.global.v4.u32 [{ADDRESS}], {{{site}, {WORD}, %kg_size, %kg_kernel}}; }}",
        ]


def _outermost(statements: list[Statement]) -> list[int]:
    """Pick the accesses to check. Of those that follow each other at offsets from one address, two are enough."""
    runs: list[list[tuple[int, int]]] = []
    open_runs: dict[tuple[str, str, str], list[tuple[int, int]]] = {}
    for index, each in enumerate(statements):
        if each.space in ("shared", "shared::cta") and _checked_bytes(each):
            base, offset = base_and_offset(each.addresses[0])
            if (key := (base, each.guard.lstrip("!"), each.guard + each.opcode)) not in open_runs:
                runs.append(open_runs.setdefault(key, []))
            open_runs[key].append((int(offset, 0), index))
        if each.is_label or each.is_a("bra", "brx", "ret", "exit", "trap", "call"):
            open_runs = {}
        elif open_runs and each.operands and not each.operands[0].startswith("["):
            changed = set(REGISTER.findall(each.operands[0]))
            open_runs = {key: run for key, run in open_runs.items() if changed.isdisjoint(key[:2])}
    return sorted({index for run in runs for _, index in (min(run), max(run))})


def _checked_bytes(statement: Statement) -> int:
    """Return how many bytes of an access must lie in its array, or 0 if it is not checked."""
    if statement.is_a("ldmatrix", "stmatrix"):
        return _MATRIX_ROW_BYTES if statement.has("m8n8") else 0
    if is_small_copy(statement):
        return int(statement.operands[2], 0)
    if statement.is_a("ld"):
        # The compiler may widen a load of an array's last elements.
        return 1
    return statement.nbytes if statement.is_a("st", "atom", "red") and not statement.has("async", "bulk") else 0


def _only_lanes_with_a_row(statement: Statement) -> list[str]:
    if not statement.is_a("ldmatrix", "stmatrix") or statement.has("x4"):
        return []
    return [f"mov.u32 {OTHER_WORD}, %laneid;", test("lt.u32", OTHER_WORD, 16 if statement.has("x2") else 8, IF)]


def _origins(statements: list[Statement], arrays: Arrays) -> dict[str, set[str]]:
    """Find the arrays that each register may point into, whatever path the function takes."""
    origins: dict[str, set[str]] = defaultdict(set, {name: {name} for name in arrays})
    users: dict[str, list[str]] = defaultdict(list)
    #: The registers that each instruction may take a pointer from, by the register that it sets.
    definitions: list[tuple[str, list[str], bool]] = []
    for each in statements:
        if each.operands and not each.operands[0].startswith("[") and not each.is_a("bra", "bar", "barrier"):
            sources = _pointer_sources(each)
            for target in REGISTER.findall(each.operands[0]):
                definitions.append((target, sources, each.is_a("selp")))
                for source in sources:
                    users[source].append(target)

    def spread(pending: list[str]) -> None:
        while pending:
            for target in users[source := pending.pop()]:
                if not origins[source] <= origins[target]:
                    origins[target] |= origins[source]
                    pending.append(target)

    spread(list(arrays))
    # A register that points into an array on one path may have been loaded from memory on another.
    mixed = [
        target
        for target, sources, is_choice in definitions
        if origins[target] and not (sources and (all if is_choice else any)(origins[each] for each in sources))
    ]
    # The distance between two pointers is none.
    mixed += [each.operands[0] for each in statements if each.is_a("sub") and origins[each.operands[2]]]
    for target in mixed:
        origins[target].add(_ANY)
    spread(mixed)
    return origins


def _pointer_sources(statement: Statement) -> list[str]:
    operands = statement.operands
    # A small mask leaves only an address's low bits.
    if statement.is_a("and") and re.fullmatch(r"\d{1,4}", operands[2]):
        return []
    return [operands[index] for index in _POINTER_OPERANDS.get(statement.parts[0], ())]
