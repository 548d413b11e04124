"""Tell whether an output depends on what shared memory held before the launch."""

from kernelgate._gates.trial import Trial
from kernelgate._inputs.cases import Case
from kernelgate._session.harness import Conditions
from kernelgate.runners._guarded import NAN, ZERO, Poison

SUMMARY = "{} depends on what shared memory held before the launch"
ADVICE = "look for a slot that no thread writes, or a missing barrier"
_TURNS = 8


def decides(trial: Trial, case: Case, output: str, poison: Poison) -> bool:
    """Whether the bits hold still over zeros, and mostly differ over NaN or `poison`.

    A GPU that turns to another process between two launches clears shared memory, so only zeros are sure to arrive.
    """
    first = trial.run(case, Conditions(shared=ZERO)) if trial.harness.poisons_shared else None
    if first is None:
        return False
    cleared = first.stored[output].kept()

    def differs(shared: Poison) -> bool:
        result = None if trial.device_lost else trial.run(case, Conditions(shared=shared))
        return result is not None and not result.stored[output].has_bytes_of(cleared)

    changes = {each: 0 for each in (NAN, poison) if each is not ZERO}
    for turn in range(_TURNS):
        for each in changes:
            changes[each] += differs(each)
        if differs(ZERO) or (turn == _TURNS // 2 - 1 and not any(changes.values())):
            return False
    return max(changes.values()) > _TURNS // 2
