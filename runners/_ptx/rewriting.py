"""Cut one kernel out of a module's PTX, and rewrite it so that a variable chooses its schedule."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from kernelgate.runners._ptx import (
    alignment,
    global_bounds,
    lane_masks,
    late_copies,
    late_stores,
    modules,
    pauses,
    private_bounds,
    reading,
    shared_bounds,
)
from kernelgate.runners._ptx.reading import NAME, Statement
from kernelgate.runners._ptx.schedules import Late
from kernelgate.runners._ptx.writing import Editor, Site

SUPPORT = Path(__file__).with_name("support.cu")
#: With a variable's name behind it, this names the pointer through which the rewritten kernel reaches that variable.
POINTER_TO = "kernelgate_pointer_to_"
_HOPPER = 90
# A multiprocessor is full of threads that have so many registers, and hands them out in eights.
_FREE_REGISTERS, _REGISTER_STEP = 32, 8


class Written(Enum):
    """How a kernel's PTX came about, which decides what is added to it."""

    #: As in CUDA C++.
    BY_THREAD = auto()
    #: As in Triton. Its lanes and its shared memory are its compiler's business, and are left alone.
    BY_GROUP = auto()
    #: By thread, with its private arrays left in memory. Only those are checked.
    UNOPTIMISED = auto()


@dataclass(frozen=True)
class Rewritten:
    text: str
    sites: list[Site]
    #: Its variables in global memory, each of which has a pointer, and those in constant memory.
    variables: list[str]
    constants: list[str]
    #: Whether it ever waits for the launch in front of it.
    waits_for_launch: bool
    #: What it takes from files that have no PTX.
    unresolved: list[str]

    @property
    def late(self) -> set[Late]:
        """What its schedules can hold back."""
        return {late for site in self.sites for late in site.late}


def rewritten(
    ptx: str,
    symbol: str,
    support: str,
    registers: int,
    written: Written = Written.BY_THREAD,
    others: Sequence[str] = (),
) -> Rewritten:
    """Rewrite a kernel that took so many `registers`. `support` is the PTX of `SUPPORT`, and `others` may be linked in.

    As many of its groups fit a multiprocessor as before, since they may wait for each other. Raises `ValueError` for
    PTX that cannot be read.
    """
    header, kept = modules.parsed(ptx).header, modules.linked(symbol, ptx, others)
    bodies = {item.name: reading.statements(item.body, item.files) for item in kept if item.body}
    if symbol not in bodies:
        raise ValueError(f"it has no kernel {symbol}")
    everything = [each for body in bodies.values() for each in body]
    declarations = [item for item in kept if not item.is_function]
    variables, constants = (_variables(declarations, space) for space in (".global", ".const"))
    arrays = shared_bounds.shared_arrays([*(item.head for item in declarations), *(each.text for each in everything)])
    hoisted = shared_bounds.hoisted(bodies) if shared_bounds.may_check_any(arrays, everything) else None
    parts, bodies = hoisted or ([], bodies)
    target = re.search(r"sm_(\d+)", header)
    # A wait in another function would come after a trigger at the kernel's start.
    in_functions = (each for name, body in bodies.items() if name != symbol for each in body)
    plan = _Plan(
        written,
        arrays,
        checks_any_array=hoisted is not None,
        may_hand_over=late_stores.may_hand_over(everything),
        may_keep_loads=late_copies.may_keep_loads(everything),
        may_trigger=bool(target and int(target[1]) >= _HOPPER)
        and not any(each.is_a(pauses.WAIT) for each in in_functions),
    )

    sites: list[Site] = []
    for item in kept:
        if not item.body:
            pointer = f".visible .const .align 8 .u64 {POINTER_TO}{item.name} = {item.name};"
            parts += [item.head, pointer] if item.name in variables else [item.head]
            continue
        is_entry = item.name == symbol
        # ptxas cannot move registers between warps in a kernel with calls, so those that would get more spill.
        body = [each for each in bodies[item.name] if not each.is_a("setmaxnreg")]
        editor = Editor(_through_pointers(body, variables), sites, is_entry=is_entry)
        plan.apply(editor)
        parts += [_capped(item.head, registers) if is_entry else item.head, editor.text()]
    own = "\n".join(parts)
    if written is Written.UNOPTIMISED:
        own = alignment.with_aligned_arrays(own)
    called = modules.reached(modules.parsed(support).items, set(re.findall(r"kernelgate_\w+", own)))
    ours = "\n".join(re.sub(r"\.visible\s+\.func", ".func", item.head) + item.body for item in called)
    waits = any(each.is_a(pauses.WAIT) for each in everything)
    return Rewritten(f"{header}\n{ours}\n{own}\n", sites, variables, constants, waits, modules.unresolved(kept))


@dataclass(frozen=True)
class _Plan:
    """What goes into each function of a kernel."""

    written: Written
    arrays: shared_bounds.Arrays
    checks_any_array: bool
    may_hand_over: bool
    may_keep_loads: bool
    may_trigger: bool

    def apply(self, editor: Editor) -> None:
        if self.written is Written.UNOPTIMISED:
            private_bounds.add_private_checks(editor)
            alignment.allow_misaligned(editor)
            return
        is_by_thread = self.written is Written.BY_THREAD
        pauses.add_pauses(editor, for_lanes=is_by_thread)
        if editor.is_entry and self.may_trigger:
            pauses.add_early_trigger(editor)
        if editor.is_entry and is_by_thread:
            pauses.add_late_results(editor)
        if is_by_thread:
            shared_bounds.add_shared_checks(editor, self.arrays, checks_any=self.checks_any_array)
            private_bounds.add_private_checks(editor)
            lane_masks.add_mask_checks(editor)
        global_bounds.add_load_checks(editor)
        if self.may_hand_over:
            late_stores.add_late_stores(editor)
            late_stores.add_late_atomics(editor, across_barriers=not is_by_thread)
        late_copies.add_late_copies(editor)
        if self.may_keep_loads:
            late_copies.add_late_loads(editor)


def _variables(declarations: list[modules.Item], space: str) -> list[str]:
    """Name the variables of a state space, but for literals and for tables of this module's own addresses."""
    return [
        item.name
        for item in declarations
        if space in (words := item.head.split())
        and not {".extern", ".texref", ".surfref", ".samplerref"} & set(words)
        and not item.name.startswith("$")
        and not NAME.search(item.head.partition("=")[2])
    ]


def _through_pointers(statements: list[Statement], variables: list[str]) -> list[Statement]:
    """Reach each variable through a pointer, so that the kernel can share it with the module that it came from."""
    result = []
    for each in statements:
        if variables and each.opcode and (used := sorted(set(NAME.findall(each.text)).intersection(variables))):
            text = each.text
            result.append(Statement("{"))
            for number, name in enumerate(used):
                register = f"%kg_variable{number}"
                result.append(Statement(f".reg .b64 {register}; ld.const.u64 {register}, [{POINTER_TO}{name}];"))
                text = re.sub(rf"(?<![\w$.%]){re.escape(name)}(?![\w$])", register, text)
            (changed,) = reading.statements(f"{{{text}}}", {})
            result += [replace(changed, lines=each.lines), Statement("}")]
        else:
            result.append(each)
    return result


def _capped(head: str, registers: int) -> str:
    most = min(255, max(_FREE_REGISTERS, -(-registers // _REGISTER_STEP) * _REGISTER_STEP))
    return re.sub(r"\.maxnreg\s+\d+", "", head) + f"\n.maxnreg {most}"
