"""Write the PTX that is put around a function's statements."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kernelgate.runners._ptx.reading import Line, Statement, base_and_offset
from kernelgate.runners._ptx.schedules import VARIABLE, Checked, Late

#: Scratch registers, which hold nothing from one statement to the next: a predicate, two words and two addresses.
IF, WORD, OTHER_WORD, ADDRESS, OTHER_ADDRESS = "%kg_if", "%kg_word", "%kg_other_word", "%kg_at", "%kg_other_at"
_SCRATCH = f".reg .pred {IF}; .reg .b32 {WORD}, {OTHER_WORD}; .reg .b64 {ADDRESS}, {OTHER_ADDRESS};"
#: The fields of support.cu's Schedule.
TABLE, KERNEL, KIND, FIRST_SITE, SITE_COUNT, OVERTAKEN = (f"[{VARIABLE}+{offset}]" for offset in (0, 8, 12, 20, 24, 28))
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*);", re.DOTALL)


@dataclass(frozen=True)
class Site:
    """A place in a kernel at which something is held back, or checked."""

    #: The schedules that act here. It is empty for a check.
    late: tuple[Late, ...]
    #: Such as "after the barrier".
    what: str
    lines: tuple[Line, ...]
    checked: Checked | None = None


class Editor:
    """One function's statements, and what is to go around each."""

    def __init__(self, statements: list[Statement], sites: list[Site], *, is_entry: bool) -> None:
        self.statements = statements
        self.is_entry = is_entry
        self.start: list[str] = []
        self.before: dict[int, list[str]] = defaultdict(list)
        self.after: dict[int, list[str]] = defaultdict(list)
        #: Those of the whole kernel.
        self._sites = sites
        #: Each register's type. A numbered range has one entry, which ends in "<".
        self._types = {
            re.sub(r"<.*", "<", name.strip()): found[1]
            for each in statements
            if (found := _REGISTERS.fullmatch(each.text))
            for name in found[2].split(",")
        }

    def site(self, what: str, statement: Statement | None, *late: Late) -> int:
        """Add a site, and return its number."""
        self._sites.append(Site(late, what, statement.lines if statement else ()))
        return len(self._sites) - 1

    def check(self, checked: Checked, verb: str, statement: Statement) -> int:
        """Add the site of a check, and return its number."""
        self._sites.append(Site((), verb, statement.lines, checked))
        return len(self._sites) - 1

    def short_address(self, operand: str, target: str) -> str:
        """Put an operand's address in shared or local memory into a word."""
        base, offset = base_and_offset(operand)
        is_wide = self._type_of(base).endswith("64")
        return f"{'cvt.u32.u64' if is_wide else 'mov.u32'} {target}, {base}; add.s32 {target}, {target}, {offset};"

    def skip_where_set(self, index: int) -> None:
        """Leave a statement out where `IF` is set. This must be the last that is put before it."""
        self.before[index].append(f"{{ @{IF} bra kg_skipped;")
        self.after[index].insert(0, "kg_skipped: }")

    def is_predicate(self, operand: str) -> bool:
        return self._type_of(operand.lstrip("!")) == "pred"

    def _type_of(self, name: str) -> str:
        return self._types.get(name) or self._types.get(f"{name.rstrip('0123456789')}<", "")

    def text(self) -> str:
        parts = ["{", _SCRATCH, *self.start]
        for index, statement in enumerate(self.statements):
            parts += [*self.before.get(index, ()), statement.text, *self.after.get(index, ())]
        return "\n".join([*parts, "}"])


def wide_address(operand: str) -> str:
    """Put an operand's global or generic address into `ADDRESS`."""
    base, offset = base_and_offset(operand)
    return f"mov.u64 {ADDRESS}, {base}; add.s64 {ADDRESS}, {ADDRESS}, {offset};"


def test(comparison: str, left: str, right: object, guard: str = "") -> str:
    """Set `IF` to a comparison such as "lt.s32", and to false where a guard is."""
    how, kind = comparison.split(".")
    if guard:
        return f"setp.{how}.and.{kind} {IF}, {left}, {right}, {guard};"
    return f"setp.{comparison} {IF}, {left}, {right};"


def test_schedule(late: Late, guard: str = "") -> str:
    return f"ld.const.u32 {WORD}, {KIND}; {test('eq.u32', WORD, late.value, guard)}"


def report(site: int, first: str, second: str) -> str:
    """Record a `Violation` where `IF` is set."""
    kernel = f".reg .b32 %kg_kernel; ld.const.u32 %kg_kernel, {KERNEL}; ld.const.u64 {ADDRESS}, {TABLE};"
    return f"{{ {kernel} @{IF} st.global.v4.u32 [{ADDRESS}], {{{site + 1}, {first}, {second}, %kg_kernel}}; }}"


def call(name: str, arguments: Sequence[object] = (), result: str | None = None, *, always: bool = False) -> str:
    """Call a function of support.cu where `IF` is set. Only addresses have 64 bits."""

    def kind(value: object) -> str:
        return "b64" if value in (ADDRESS, OTHER_ADDRESS) else "b32"

    names = [f"kg_argument{index}" for index in range(len(arguments))]
    lines = [] if always else [f"@!{IF} bra kg_called;"]
    lines.append("{")
    for parameter, value in zip(names, arguments, strict=True):
        lines.append(f".param .{kind(value)} {parameter}; st.param.{kind(value)} [{parameter}], {value};")
    if result:
        lines.append(f".param .{kind(result)} kg_result; call (kg_result), kernelgate_{name}, ({', '.join(names)});")
        lines.append(f"ld.param.{kind(result)} {result}, [kg_result];")
    else:
        lines.append(f"call kernelgate_{name}, ({', '.join(names)});")
    return " ".join(["{", *lines, "}", "" if always else "kg_called:", "}"])
