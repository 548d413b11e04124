"""Check each load from global memory against the guard zones around the launch's operands.

A stray store changes a guard. A stray load whose value is thrown away leaves no trace, and seldom faults.
"""

from kernelgate.runners._ptx.late_copies import is_small_copy, source_bytes
from kernelgate.runners._ptx.pointers import outermost
from kernelgate.runners._ptx.reading import Statement
from kernelgate.runners._ptx.schedules import Checked
from kernelgate.runners._ptx.writing import ADDRESS, IF, OTHER_WORD, WORD, Editor, call, test, wide_address

_IS_ON = "%kg_checks_loads"


def add_load_checks(editor: Editor) -> None:
    loads = outermost(editor.statements, _is_global_load)
    copies = [index for index, each in enumerate(editor.statements) if is_small_copy(each)]
    if loads or copies:
        is_on = f".reg .pred {_IS_ON}; setp.ne.u32 {_IS_ON}, {WORD}, 0;"
        editor.start += [call("checks_loads", (), WORD, always=True), is_on]
    for index in (*loads, *copies):
        each = editor.statements[index]
        lines = [f"and.pred {IF}, {_IS_ON}, {each.guard};" if each.guard else f"mov.pred {IF}, {_IS_ON};"]
        if is_small_copy(each):
            # One that only fills with zeros may name any address.
            lines += [source_bytes(editor, each), test("ne.u32", OTHER_WORD, 0, IF)]
        site = editor.check(Checked.OPERAND, "reads", each)
        editor.before[index] += [*lines, wide_address(each.addresses[-1]), call("check_load", (ADDRESS, site))]


def _is_global_load(statement: Statement) -> bool:
    return statement.is_a("ld", "ldu") and statement.space in ("global", None)
