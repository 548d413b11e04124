"""Check each access to shared memory against the array that its address was made from.

Where that is not certain, as behind a function's parameter, the access must at least lie in one of the arrays.
"""

import math
import re
from collections.abc import Iterable, Mapping
from functools import partial

from kernelgate.runners._ptx import array_bounds
from kernelgate.runners._ptx.pointers import ANY, origins_of, outermost
from kernelgate.runners._ptx.reading import NAME, Statement, base_and_offset, type_bytes
from kernelgate.runners._ptx.schedules import Checked
from kernelgate.runners._ptx.writing import Editor

#: Each array's size in bytes, or None if the launch gives it.
Arrays = Mapping[str, int | None]

_DYNAMIC = "%dynamic_smem_size"
_MOST_CANDIDATES = 8
# Cooperative groups keep their own data in shared memory that no array names, and a cluster's addresses are others'.
_UNNAMED_MEMORY = re.compile(r"reserved_?(smem|shared)|envreg|mapa", re.IGNORECASE)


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


def may_check_any(arrays: Arrays, statements: Iterable[Statement]) -> bool:
    """Tell whether every access of a kernel must lie in one of these arrays, and they are few enough to try."""
    return 0 < len(arrays) <= _MOST_CANDIDATES and not any(_UNNAMED_MEMORY.search(each.text) for each in statements)


def hoisted(bodies: Mapping[str, list[Statement]]) -> tuple[list[str], dict[str, list[Statement]]] | None:
    """Take the arrays' declarations out of the functions, so that all can name them. Return None if names repeat."""
    found = [each.text for body in bodies.values() for each in body if shared_arrays([each.text])]
    if len(shared_arrays(found)) < len(found):
        return None
    return found, {name: [each for each in body if each.text not in found] for name, body in bodies.items()}


def add_shared_checks(editor: Editor, arrays: Arrays, *, checks_any: bool) -> None:
    origins = origins_of(editor.statements, arrays)
    for index in outermost(editor.statements, partial(array_bounds.may_be_in, Checked.SHARED)):
        each = editor.statements[index]
        found = origins.get(base_and_offset(each.addresses[0])[0], set())
        if not found or ANY in found or each.space is None:
            found = set(arrays) if checks_any else set()
        if found:
            sizes = {name: _DYNAMIC if (size := arrays[name]) is None else size for name in found}
            array_bounds.add_check(editor, index, Checked.SHARED, sizes)
