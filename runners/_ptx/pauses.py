"""Let warps, groups and lanes pause.

Warps and groups pause wherever they may have just met others, each for a time of its own. So between two such places
they run one after another, and two schedules give any two accesses both orders. Lanes do likewise.
"""

from kernelgate.runners._ptx.reading import Statement
from kernelgate.runners._ptx.schedules import Late, Overtaken
from kernelgate.runners._ptx.writing import (
    FIRST_SITE,
    IF,
    OTHER_WORD,
    OVERTAKEN,
    SITE_COUNT,
    WORD,
    Editor,
    call,
    test,
    test_schedule,
)

_TURN, _HAS_PAUSED, _CYCLES = "%kg_turn", "%kg_has_paused", "%kg_cycles"
_RESULT_PAUSES = "%kg_result_pauses"
_ACCESSES = ("ld", "st", "atom", "red")
TRIGGER, WAIT = "griddepcontrol.launch_dependents", "griddepcontrol.wait"
# Only a lane that sleeps lets the others of its warp go on without it. Each pause is a 64th shorter than the last.
_LANE_PAUSE = f"""{{{{
setp.le.s32 {IF}, {_CYCLES}, 0; @{IF} bra kg_awake;
shr.s32 {WORD}, {_CYCLES}, 6; sub.s32 {_CYCLES}, {_CYCLES}, {WORD}; sub.s32 {_CYCLES}, {_CYCLES}, 16;
ld.const.u32 {WORD}, {FIRST_SITE}; sub.u32 {WORD}, {{site}}, {WORD}; ld.const.u32 {OTHER_WORD}, {SITE_COUNT};
setp.ge.u32 {IF}, {WORD}, {OTHER_WORD}; @{IF} bra kg_awake;
mov.u32 {WORD}, %clock;
kg_asleep: nanosleep.u32 200;
mov.u32 {OTHER_WORD}, %clock; sub.u32 {OTHER_WORD}, {OTHER_WORD}, {WORD};
max.s32 {_CYCLES}, {_CYCLES}, 0; setp.lt.u32 {IF}, {OTHER_WORD}, {_CYCLES}; @{IF} bra kg_asleep;
kg_awake:
}}}}"""


def add_pauses(editor: Editor, *, for_lanes: bool) -> None:
    editor.start += [
        f".reg .b32 {_TURN}, {_HAS_PAUSED}; mov.u32 {_HAS_PAUSED}, 0;",
        call("turn" if editor.is_entry else "turn_in_function", (), _TURN, always=True),
    ]
    if for_lanes:
        editor.start += [f".reg .b32 {_CYCLES};", call("cycles_of_lane", (_TURN,), _CYCLES, always=True)]
    if editor.is_entry:
        editor.start.append(_pause(editor, "at the kernel's start", None))
    lanes_may_have_met = True
    for index, each in enumerate(editor.statements):
        if for_lanes and (each.is_a("activemask") or (lanes_may_have_met and _may_reach_other_lanes(each))):
            site = editor.site("before the access", each, Late.LANES)
            editor.before[index].append(_LANE_PAUSE.format(site=site))
            lanes_may_have_met = False
        lanes_may_have_met |= each.is_label or each.is_a("bra", "call", "bar", "barrier") or each.has("sync")
        if each.is_a("bar", "barrier") and not each.has("warp"):
            editor.after[index].append(_pause(editor, "after the barrier", each, each.guard))
        elif each.is_a("mbarrier.try_wait", "mbarrier.test_wait"):
            editor.after[index].append(_pause(editor, "after the wait", each, each.operands[0]))
        elif each.is_a("mbarrier.arrive", "mbarrier.arrive_drop"):
            editor.after[index].append(_pause(editor, "after the arrival", each, each.guard))
        elif each.is_a(TRIGGER):
            editor.after[index].append(_pause_for_dependents(editor, each))


def add_late_results(editor: Editor) -> None:
    """Let warps pause again, in the opposite order, between a read of shared memory and a store to global memory.

    Otherwise a warp that reads too early also stores early, and one that has the right value stores over that.
    """
    editor.start.append(f".reg .b32 {_RESULT_PAUSES}; mov.u32 {_RESULT_PAUSES}, 0;")
    has_read = False
    for index, each in enumerate(editor.statements):
        has_read |= each.is_a("ld") and each.space in ("shared", "shared::cta")
        if has_read and each.is_a("st") and each.space in ("global", None):
            site = editor.site("before the store", each, Late.RESULTS)
            pause = call("pause_for_result", (_RESULT_PAUSES, site), _RESULT_PAUSES)
            editor.before[index] += [test_schedule(Late.RESULTS, each.guard), pause]
            has_read = False


def add_early_trigger(editor: Editor) -> None:
    """Let the next launch start at once, where the schedule asks: as soon as the one in front of this has ended."""
    waits = [index for index, each in enumerate(editor.statements) if each.is_a(WAIT)]
    for index in waits:
        wait = editor.statements[index]
        editor.after[index].append(_early_trigger(editor, wait.guard))
    if not waits:
        # In front of the first pause, since the next launch waits for every group's word.
        editor.start.insert(1, _early_trigger(editor, ""))


def _early_trigger(editor: Editor, guard: str) -> str:
    site = editor.site("once the next launch may start", None, Late.GROUPS)
    is_asked = f"ld.const.u32 {WORD}, {OVERTAKEN}; {test('eq.u32', WORD, Overtaken.AT_ONCE.value, guard)}"
    return f"{is_asked} @{IF} {TRIGGER}; {call('pause_for_dependents', (_HAS_PAUSED, site), _HAS_PAUSED)}"


def _pause(editor: Editor, what: str, statement: Statement | None, guard: str = "") -> str:
    site = editor.site(what, statement, Late.WARPS, Late.GROUPS)
    return f"{test('gt.s32', _TURN, 0, guard)} {call('pause', (_TURN, site), _TURN)}"


def _pause_for_dependents(editor: Editor, trigger: Statement) -> str:
    site = editor.site("once the next launch may start", trigger, Late.GROUPS)
    return call("pause_for_dependents", (_HAS_PAUSED, site), _HAS_PAUSED, always=True)


def _may_reach_other_lanes(statement: Statement) -> bool:
    if not statement.is_a(*_ACCESSES):
        return False
    return statement.space is None or statement.space.startswith("shared") or statement.has("volatile")
