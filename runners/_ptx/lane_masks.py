"""Check that the mask of a shuffle, a vote or a warp's barrier names each lane that calls it."""

from kernelgate.runners._ptx.schedules import Checked
from kernelgate.runners._ptx.writing import OTHER_WORD, WORD, Editor, report, test

_WITH_A_MASK = ("shfl", "vote", "match", "redux", "elect", "bar.warp")
_EVERY_LANE = ("-1", "0xffffffff", "4294967295")


def add_mask_checks(editor: Editor) -> None:
    for index, each in enumerate(editor.statements):
        if each.is_a(*_WITH_A_MASK) and each.has("sync") and (mask := each.operands[-1]).lower() not in _EVERY_LANE:
            site = editor.check(Checked.MASK, "calls", each)
            editor.before[index] += [
                f"mov.b32 {OTHER_WORD}, {mask}; mov.u32 {WORD}, %lanemask_eq; and.b32 {WORD}, {WORD}, {OTHER_WORD};",
                test("eq.u32", WORD, 0, each.guard),
                f"mov.u32 {WORD}, %laneid; {report(site, WORD, OTHER_WORD)}",
            ]
