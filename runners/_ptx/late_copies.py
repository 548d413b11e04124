"""Let an asynchronous copy start only at the wait that needs it."""

import re
from collections.abc import Callable, Sequence

from kernelgate.runners._ptx.reading import Statement
from kernelgate.runners._ptx.schedules import Late
from kernelgate.runners._ptx.writing import (
    ADDRESS,
    IF,
    OTHER_ADDRESS,
    OTHER_WORD,
    WORD,
    Editor,
    call,
    test,
    test_schedule,
    wide_address,
)

_RING_BYTES = 528
_ALL = -1
_MOST_DIMENSIONS = 5
# The forms that support.cu can issue.
_BULK = r"cp\.async\.bulk(\.tensor\.\dd)?\.{}(\.tile)?\.{}(\.L2::cache_hint)?"
_BULK_STORE = re.compile(_BULK.format(r"global\.shared::cta", "bulk_group"))
_BULK_LOAD = re.compile(_BULK.format(r"shared::(cta|cluster)\.global", "mbarrier::complete_tx::bytes"))
_TENSOR = re.compile(r"\[\s*([^,]+?)\s*,\s*\{(.*)\}\s*\]", re.DOTALL)
_WAITS = ("mbarrier.try_wait", "mbarrier.test_wait")


def is_small_copy(statement: Statement) -> bool:
    return statement.is_a("cp.async") and statement.has("ca", "cg")


def add_late_copies(editor: Editor) -> None:
    """Keep the copies that their own thread waits for: cp.async, and bulk stores."""
    _keep_in_ring(editor, "small", "cp.async", is_small_copy, _small_arguments)
    if not any(each.is_a("tensormap") for each in editor.statements):
        _keep_in_ring(editor, "bulk", "cp.async.bulk", _is_bulk_store, _store_arguments)


def may_keep_loads(statements: Sequence[Statement]) -> bool:
    """Tell whether a kernel has bulk loads that only their own group waits for, and whose tensor maps stay."""
    crosses = (
        each.is_a("mapa", "tensormap", "barrier.cluster") or each.has("multicast::cluster", "cta_group::2")
        for each in statements
    )
    return any(_BULK_LOAD.fullmatch(each.opcode) for each in statements) and not any(crosses)


def add_late_loads(editor: Editor) -> None:
    """Keep a bulk load until a thread finds its barrier's phase incomplete."""
    for index, each in enumerate(editor.statements):
        is_on = test_schedule(Late.COPIES, each.guard)
        if _BULK_LOAD.fullmatch(each.opcode):
            setting, arguments = _bulk_arguments(editor, each, *each.addresses[:2])
            site = editor.site("of the copy", each, Late.COPIES)
            editor.before[index] += [
                f"{is_on} {setting} {editor.short_address(each.addresses[2], OTHER_WORD)}",
                call("bulk_load", (OTHER_WORD, site, *arguments), OTHER_WORD),
                test("ne.u32", OTHER_WORD, 0, IF),
            ]
            editor.skip_where_set(index)
        elif each.is_a(*_WAITS):
            # A thread that sleeps in try_wait would not see a load that is kept meanwhile.
            operands = ", ".join(each.operands[:3])
            editor.before[index] += [
                f"{is_on} @{IF} {each.opcode.replace('try_wait', 'test_wait')} {operands};",
                f"{{ .reg .pred %kg_is_on; mov.pred %kg_is_on, {IF};",
                f"@{IF} not.pred {IF}, {each.operands[0]};",
                f"{_barrier(editor, each)} {call('start_loads', (WORD, 0))} mov.pred {IF}, %kg_is_on; }}",
            ]
            editor.skip_where_set(index)
        elif each.is_a("mbarrier") and each.has("expect_tx", "inval"):
            editor.before[index] += [is_on, _barrier(editor, each), call("start_loads", (WORD, 1))]


def _barrier(editor: Editor, statement: Statement) -> str:
    """Put the address of an instruction's mbarrier into `WORD`."""
    if statement.space is not None:
        return editor.short_address(statement.addresses[0], WORD)
    generic = wide_address(statement.addresses[0])
    return f"{generic} cvta.to.shared.u64 {ADDRESS}, {ADDRESS}; cvt.u32.u64 {WORD}, {ADDRESS};"


def _keep_in_ring(
    editor: Editor,
    kind: str,
    family: str,
    is_copy: Callable[[Statement], bool],
    arguments_of: Callable[[Editor, Statement], tuple[str, list[object]]],
) -> None:
    if not any(map(is_copy, editor.statements)):
        return
    ring = f"kg_{kind}_ring"
    editor.start.append(f".local .align 16 .b8 {ring}[{_RING_BYTES}]; st.local.v4.u32 [{ring}], {{0, 0, 0, 0}};")
    for index, each in enumerate(editor.statements):
        is_on = f"{test_schedule(Late.COPIES, each.guard)} cvta.local.u64 {OTHER_ADDRESS}, {ring};"
        if is_copy(each):
            setting, arguments = arguments_of(editor, each)
            site = editor.site("of the copy", each, Late.COPIES)
            editor.before[index] += [is_on, setting, call(f"{kind}_copy", (OTHER_ADDRESS, site, *arguments))]
            editor.skip_where_set(index)
        elif each.is_a(f"{family}.commit_group"):
            editor.before[index] += [is_on, call("commit", (OTHER_ADDRESS,))]
        elif each.is_a(f"{family}.wait_group"):
            editor.before[index] += [is_on, call(f"land_{kind}", (OTHER_ADDRESS, each.operands[0]))]
        # Another function cannot see the ring, and may be the one that waits.
        elif each.is_a(f"{family}.wait_all", f"{family}.mbarrier", "call", "ret", "exit"):
            editor.before[index] += [is_on, call(f"land_{kind}", (OTHER_ADDRESS, _ALL))]


def source_bytes(editor: Editor, copy: Statement) -> str:
    """Put the count of bytes that a small copy reads into `OTHER_WORD`."""
    _, _, nbytes, *rest = copy.operands
    given = rest[0] if len(rest) > copy.has("L2::cache_hint") else nbytes
    return (
        f"selp.u32 {OTHER_WORD}, 0, {nbytes}, {given};"
        if editor.is_predicate(given)
        else f"mov.u32 {OTHER_WORD}, {given};"
    )


def _small_arguments(editor: Editor, copy: Statement) -> tuple[str, list[object]]:
    """Return the instructions that set a call's arguments, and those arguments."""
    target, source, nbytes, *_ = copy.operands
    setting = f"{editor.short_address(target, WORD)} {wide_address(source)} {source_bytes(editor, copy)}"
    return setting, [WORD, ADDRESS, nbytes, OTHER_WORD]


def _is_bulk_store(statement: Statement) -> bool:
    return _BULK_STORE.fullmatch(statement.opcode) is not None


def _store_arguments(editor: Editor, copy: Statement) -> tuple[str, list[object]]:
    return _bulk_arguments(editor, copy, copy.addresses[1], copy.addresses[0])


def _bulk_arguments(editor: Editor, copy: Statement, shared: str, other: str) -> tuple[str, list[object]]:
    tensor = _TENSOR.fullmatch(other)
    at = [each.strip() for each in tensor[2].split(",")] if tensor else [copy.operands[2]]
    setting = f"{editor.short_address(shared, WORD)} {wide_address(f'[{tensor[1]}]' if tensor else other)}"
    return setting, [WORD, ADDRESS, len(at) if tensor else 0, *at, *[0] * (_MOST_DIMENSIONS - len(at))]
