"""Check an access against the arrays that it may be meant for, in shared memory or in a thread's own."""

from collections.abc import Mapping

from kernelgate.runners._ptx.late_copies import is_small_copy
from kernelgate.runners._ptx.reading import Statement
from kernelgate.runners._ptx.schedules import Checked
from kernelgate.runners._ptx.writing import ADDRESS, IF, OTHER_WORD, WORD, Editor, report, test, wide_address

_MATRIX_ROW_BYTES = 16
_SPACES = {Checked.SHARED: "shared", Checked.PRIVATE: "local"}


def may_be_in(checked: Checked, statement: Statement) -> bool:
    """Tell whether an instruction may be an access to a kind of memory, and can be checked."""
    is_generic = statement.space is None and statement.is_a("ld", "st", "atom", "red")
    space = _SPACES[checked]
    return (is_generic or statement.space in (space, f"{space}::cta")) and _checked_bytes(statement) > 0


def add_check(editor: Editor, index: int, checked: Checked, sizes: Mapping[str, int | str]) -> None:
    """Check one access. `sizes` has each array's bytes by its start, which is a name and perhaps an offset."""
    each, space = editor.statements[index], _SPACES[checked]
    site = editor.check(checked, "reads" if each.is_a("ld", "ldmatrix") else "writes", each)
    lines = ["{ .reg .b32 %kg_offset, %kg_size; .reg .pred %kg_is_there;"]
    if each.space is None:
        lines += [
            f"{wide_address(each.addresses[0])} isspacep.{space} %kg_is_there, {ADDRESS};",
            f"cvta.to.{space}.u64 {ADDRESS}, {ADDRESS}; cvt.u32.u64 {WORD}, {ADDRESS};",
        ]
    else:
        lines.append(editor.short_address(each.addresses[0], WORD))
    editor.before[index] += [
        *lines,
        *_nearest(sizes),
        f"sub.s32 {OTHER_WORD}, %kg_size, {_checked_bytes(each) - 1}; max.s32 {OTHER_WORD}, {OTHER_WORD}, 0;",
        test("ge.u32", "%kg_offset", OTHER_WORD, each.guard),
        *([f"and.pred {IF}, {IF}, %kg_is_there;"] if each.space is None else _only_lanes_with_a_row(each)),
        f"{report(site, '%kg_offset', '%kg_size')} }}",
    ]


def _nearest(sizes: Mapping[str, int | str]) -> list[str]:
    """Find the array that starts closest before the address in `WORD`. An offset before a start is a large one."""
    lines: list[str] = []
    for number, (start, size) in enumerate(sorted(sizes.items())):
        lines.append(f"mov.u32 {OTHER_WORD}, {start}; sub.u32 {OTHER_WORD}, {WORD}, {OTHER_WORD};")
        guard = f"@{IF} " if number else ""
        if guard:
            lines.append(test("lt.u32", OTHER_WORD, "%kg_offset"))
        lines.append(f"{guard}mov.u32 %kg_offset, {OTHER_WORD}; {guard}mov.u32 %kg_size, {size};")
    return lines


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
