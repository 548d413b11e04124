"""Check each load from global memory against the guard zones around the launch's operands.

A stray store changes a guard. A stray load whose value is thrown away leaves no trace, and seldom faults.
"""

import re

from kernelgate.runners._ptx.late_copies import is_small_copy, source_bytes
from kernelgate.runners._ptx.pointers import outermost
from kernelgate.runners._ptx.reading import Statement, type_bytes
from kernelgate.runners._ptx.schedules import Checked
from kernelgate.runners._ptx.writing import (
    ADDRESS,
    IF,
    OTHER_ADDRESS,
    OTHER_WORD,
    WORD,
    Editor,
    call,
    test,
    wide_address,
)

_IS_ON = "%kg_checks_loads"
_MATRIX_SHAPE = re.compile(r"m(?P<m>\d+)n(?P<n>\d+)k(?P<k>\d+)")
# The dimensions of each matrix of a product, as rows and columns.
_MATRICES = {"a": "mk", "b": "kn", "c": "mn"}


def add_load_checks(editor: Editor) -> None:
    loads = outermost(editor.statements, _is_global_load)
    others = [index for index, each in enumerate(editor.statements) if is_small_copy(each) or _is_matrix_load(each)]
    if loads or others:
        is_on = f".reg .pred {_IS_ON}; setp.ne.u32 {_IS_ON}, {WORD}, 0;"
        editor.start += [call("checks_loads", (), WORD, always=True), is_on]
    for index in (*loads, *others):
        each = editor.statements[index]
        lines = [f"and.pred {IF}, {_IS_ON}, {each.guard};" if each.guard else f"mov.pred {IF}, {_IS_ON};"]
        if is_small_copy(each):
            # One that only fills with zeros may name any address.
            lines += [source_bytes(editor, each), test("ne.u32", OTHER_WORD, 0, IF)]
        site = editor.check(Checked.OPERAND, "reads", each)
        editor.before[index] += [*lines, wide_address(each.addresses[-1]), call("check_load", (ADDRESS, site))]
        if _is_matrix_load(each) and (step := _to_last_row(each)):
            editor.before[index] += [step, call("check_load", (ADDRESS, site))]


def _is_global_load(statement: Statement) -> bool:
    return statement.is_a("ld", "ldu") and statement.space in ("global", None)


def _is_matrix_load(statement: Statement) -> bool:
    return statement.is_a("wmma.load") and statement.space in ("global", None)


def _to_last_row(load: Statement) -> str:
    """Move `ADDRESS` to the last row or column that a matrix load reads. It is "" without a stride of whole bytes."""
    shape = next(filter(None, map(_MATRIX_SHAPE.fullmatch, load.parts)), None)
    element_bytes = 4 if load.has("tf32") else type_bytes(load.parts)
    if shape is None or not element_bytes or load.operands[-1].startswith("["):
        return ""
    count = int(shape[_MATRICES[load.parts[2]][load.has("col")]])
    stride = (
        f"mov.u32 {WORD}, {load.operands[-1]}; mul.wide.s32 {OTHER_ADDRESS}, {WORD}, {(count - 1) * element_bytes};"
    )
    return f"{stride} add.s64 {ADDRESS}, {ADDRESS}, {OTHER_ADDRESS};"
