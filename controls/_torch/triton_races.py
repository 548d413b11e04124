"""The Triton kernel of gate 2's controls. It copies x to y by a roundabout way, and `race` plants a fault in that.

A GPU wins each race by itself, since the side that should come second dawdles.
"""

import triton
import triton.language as tl

RACES = {"": 0, "barrier_left_out": 1, "order_of_programs_trusted": 2, "release_left_out": 3}


# Inductor copies the functions' text, so each must be called by the name in its `def`.
@triton.jit  # type: ignore[untyped-decorator]
def dawdle(word: tl.tensor, turns: tl.tensor) -> None:
    for _ in range(turns):
        tl.load(word, volatile=True)


def _relay(x: tl.tensor, y: tl.tensor, words: tl.tensor, race: tl.tensor) -> None:
    """Take two programs of two warps, and 66 words of zeros."""
    threads, word, flag = tl.arange(0, 64), words + 64, words + 65
    if tl.program_id(0) == 0:
        # From the second warp to the first, which is the one that stores a scalar.
        tl.store(words + threads, tl.load(x), mask=threads == 32)
        dawdle(word, 20)
        if race != 1:
            tl.debug_barrier()
        tl.store(word, tl.load(words + 32, volatile=True))
        dawdle(word, 20)
        if race == 3:
            tl.atomic_xchg(flag, 1.0, sem="relaxed")
        else:
            tl.atomic_xchg(flag, 1.0, sem="release")
    else:
        if race == 2:
            dawdle(words, 1500)
        else:
            turns = 0
            while (tl.load(flag, volatile=True) == 0) & (turns < 1 << 22):
                turns += 1
        tl.atomic_add(flag, 0.0, sem="acquire")
        tl.store(y, tl.load(word, volatile=True))


relay = triton.jit(_relay, do_not_specialize=["race"])
