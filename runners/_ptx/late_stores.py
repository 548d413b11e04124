"""Let other groups read what a store replaced, until its own group has run a fence or a release.

A barrier alone does not end that, but a fence by any one thread does, since it also covers what that thread has waited
for at a barrier. No fence is asked of the reader.
"""

from collections.abc import Iterable

from kernelgate.runners._ptx.reading import Statement
from kernelgate.runners._ptx.schedules import Late
from kernelgate.runners._ptx.writing import ADDRESS, IF, OTHER_ADDRESS, Editor, call, test, test_schedule, wide_address

_STRONG = ("volatile", "relaxed", "acquire", "release", "mmio", "cv")
_ATOMIC_SITE = 0xFFFFFFFF
_FENCES_LEFT = "%kg_fences_left"
_MOST_PAUSES = 8


def may_hand_over(statements: Iterable[Statement]) -> bool:
    """Tell whether a kernel has any means by which one group could signal to another."""
    return any(_is_global(each) and (each.is_a("atom", "red") or each.has(*_STRONG)) for each in statements)


def add_late_stores(editor: Editor) -> None:
    editor.start.append(f".reg .b32 {_FENCES_LEFT}; mov.u32 {_FENCES_LEFT}, {_MOST_PAUSES * editor.is_entry};")
    for index, each in enumerate(editor.statements):
        if not each.opcode:
            continue
        is_on = test_schedule(Late.STORES, each.guard)
        if _releases(each):
            count = f"@{IF} max.u32 {_FENCES_LEFT}, {_FENCES_LEFT}, 1; @{IF} sub.u32 {_FENCES_LEFT}, {_FENCES_LEFT}, 1;"
            may_pause = 0 if each.addresses else _FENCES_LEFT
            editor.before[index] += [is_on, call("before_fence", (may_pause,)), *([] if each.addresses else [count])]
        if not _is_global(each):
            continue
        editor.before[index] += [is_on, wide_address(each.addresses[0])]
        if each.is_a("ld"):
            operands = ", ".join(f"[{OTHER_ADDRESS}]" if one.startswith("[") else one for one in each.operands)
            editor.after[index] += [
                f"mov.u64 {OTHER_ADDRESS}, 0;",
                call("after_load", (ADDRESS, each.nbytes, int(each.has(*_STRONG, "cg"))), OTHER_ADDRESS),
                f"{test('ne.u64', OTHER_ADDRESS, 0)} @{IF} {each.opcode} {operands};",
            ]
        else:
            site = editor.site("of the store", each, Late.STORES) if each.is_a("st") else _ATOMIC_SITE
            editor.before[index].append(call("before_store", (ADDRESS, each.nbytes, site)))


def _is_global(statement: Statement) -> bool:
    is_access = statement.is_a("ld", "st", "atom", "red") and not statement.has("async", "bulk")
    return is_access and statement.space in ("global", None)


def _releases(statement: Statement) -> bool:
    """Tell whether an instruction may publish earlier stores beyond its group."""
    if statement.is_a("fence", "membar"):
        return not statement.has("cta")
    if statement.is_a("mbarrier.arrive", "mbarrier.arrive_drop"):
        return statement.has("cluster", "shared::cluster")
    is_release = statement.has("release", "acq_rel") and not statement.has("cta")
    return is_release or statement.is_a("barrier.cluster.arrive", "st.async", "red.async")
