"""The test of whether an output depends on what shared memory held before the launch."""

from kernelgate._inputs.cases import Case
from kernelgate._judge.check import CheckContext
from kernelgate._launch.launches import Conditions
from kernelgate.runners._memory.guarded import NAN, ZERO, Poison

SUMMARY = "{} depends on what shared memory held before the launch"
ADVICE = "look for a slot that no thread writes, or a missing barrier"
# An output that varies at random has a chance of 1 in 256 at most to change so often over poison and never over zeros.
_CONVINCING_CHANGES = 8
_MOST_ROUNDS = 64


def affects(context: CheckContext, case: Case, output: str, poison: Poison) -> bool:
    """Return whether an output's bits repeat with zeros in shared memory, and change with NaN or `poison` there.

    A GPU that turns to another process between two launches clears shared memory, so only zeros are sure to arrive.
    """
    if not context.harness.poisons_shared or "unrepeatable" in context.known_reasons:
        return False
    first = context.run(case, Conditions(shared=ZERO))
    if first is None:
        return False
    over_zeros = first.stored[output].kept()

    def differs(shared: Poison) -> bool:
        result = None if context.device_lost else context.run(case, Conditions(shared=shared))
        return result is not None and not result.stored[output].has_bytes_of(over_zeros)

    changes = {each: 0 for each in (NAN, poison) if each is not ZERO}
    for rounds in range(1, _MOST_ROUNDS):
        for each in changes:
            if differs(each):
                changes[each] += 1
        if differs(ZERO):
            return False
        if max(changes.values()) == _CONVINCING_CHANGES:
            return True
        if rounds == _CONVINCING_CHANGES and not any(changes.values()):
            return False
    return False
