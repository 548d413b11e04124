"""Check each access to a thread's own array against that array.

The compiler packs a function's variables into one "depot", and reaches each by adding its offset to the stack pointer.
So a variable ends, at the latest, where the next one starts. An array that lives in registers is not there at all, and
its overrun has been compiled away: only an unoptimised build shows that.
"""

import itertools
import re
from dataclasses import replace
from functools import partial

from kernelgate.runners._ptx import array_bounds
from kernelgate.runners._ptx.pointers import ANY, origins_of, outermost
from kernelgate.runners._ptx.reading import Statement, base_and_offset
from kernelgate.runners._ptx.schedules import Checked
from kernelgate.runners._ptx.writing import Editor

_DEPOT = re.compile(r"\.local\b.*\b(__local_depot\d+)\[(\d+)\]")


def add_private_checks(editor: Editor) -> None:
    depot = next(filter(None, (_DEPOT.match(each.text) for each in editor.statements)), None)
    if depot is None:
        return
    name, nbytes = depot.groups()
    starts = sorted({int(each.operands[2]) for each in editor.statements if _takes_an_address(each)})
    sizes = {f"{name}+{start}": end - start for start, end in itertools.pairwise([*starts, int(nbytes)])}
    named = [
        replace(each, opcode="mov", operands=(each.operands[0], f"{name}+{each.operands[2]}"))
        if _takes_an_address(each)
        else each
        for each in editor.statements
    ]
    origins = origins_of(named, sizes)
    for index in outermost(editor.statements, partial(array_bounds.may_be_in, Checked.PRIVATE)):
        found = origins.get(base_and_offset(editor.statements[index].addresses[0])[0])
        if found and ANY not in found:
            array_bounds.add_check(editor, index, Checked.PRIVATE, {start: sizes[start] for start in found})


def _takes_an_address(statement: Statement) -> bool:
    return statement.is_a("add") and statement.operands[1] in ("%SP", "%SPL") and statement.operands[2].isdigit()
