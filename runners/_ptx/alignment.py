"""Let an unoptimised build get away with the casts that the optimiser makes harmless.

Code often reads an array of floats as vectors without aligning it. In registers that has no address to be wrong.
"""

import re

from kernelgate.runners._ptx.array_bounds import may_be_in
from kernelgate.runners._ptx.schedules import Checked
from kernelgate.runners._ptx.writing import ADDRESS, IF, OTHER_ADDRESS, WORD, Editor, call, test, wide_address

_BUFFER = "kg_aligned"
_VECTOR_BYTES = 16
_ARRAY = re.compile(r"(\.(?:shared|const)\s+\.align\s+)[1248](\s+\.b8\s+[\w$]+\[(\d*)\])")


def with_aligned_arrays(ptx: str) -> str:
    """Align each array of whole vectors in shared or constant memory, as the optimiser may have."""
    return _ARRAY.sub(
        lambda found: found[0] if int(found[3] or 0) % _VECTOR_BYTES else f"{found[1]}{_VECTOR_BYTES}{found[2]}", ptx
    )


def allow_misaligned(editor: Editor) -> None:
    """Pass each misaligned access to a thread's own memory through an aligned buffer."""
    editor.start.append(f".local .align 32 .b8 {_BUFFER}[32];")
    for index, each in enumerate(editor.statements):
        if not (each.is_a("ld", "st") and may_be_in(Checked.PRIVATE, each)):
            continue
        lines = [wide_address(each.addresses[0]), f"cvt.u32.u64 {WORD}, {ADDRESS};"]
        if each.space is None:
            lines.append(f"isspacep.local {IF}, {ADDRESS}; selp.b32 {WORD}, {WORD}, 0, {IF};")
        else:
            lines.append(f"cvta.local.u64 {ADDRESS}, {ADDRESS};")
        lines += [f"and.b32 {WORD}, {WORD}, {each.nbytes - 1};", test("ne.u32", WORD, 0, each.guard)]
        lines.append(f"cvta.local.u64 {OTHER_ADDRESS}, {_BUFFER};")
        buffer = f"[{OTHER_ADDRESS if each.space is None else _BUFFER}]"
        access = f"@{IF} {each.opcode} {', '.join(buffer if one.startswith('[') else one for one in each.operands)};"
        if each.is_a("ld"):
            lines += [call("copy_bytes", (OTHER_ADDRESS, ADDRESS, each.nbytes)), access]
        else:
            lines += [access, call("copy_bytes", (ADDRESS, OTHER_ADDRESS, each.nbytes))]
        editor.before[index] += lines
        editor.skip_where_set(index)
