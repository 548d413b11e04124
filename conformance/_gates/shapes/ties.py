"""The part of gate 3 for a sum whose store breaks ties the wrong way.

A regrouped sum may land on either side of a tie, so its interval holds both neighbours. But its errors have either
sign. A kernel that takes the odd neighbour every time, for one sign and direction, has a store that is wrong.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from kernelgate._gates.sweep import Sweep
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case, gather
from kernelgate._judge.check import CheckContext, Finding
from kernelgate._judge.schedule import Budget, Effort, schedule
from kernelgate._launch.launches import Conditions
from kernelgate.receipts._format.severities import Severity
from kernelgate.references._formats import F32, Array, decode
from kernelgate.references._protocol import Expected, Shape

_FIRST_LOOK = Budget(work=1 << 17, launches=16, elements=1 << 20, least_launches=1)
_BUDGET = Budget(work=1 << 23, launches=256, elements=1 << 24, least_launches=1)
# If a right kernel takes either neighbour by chance, it takes the odd one so many times in a row once in 2^24.
_LEAST_TIES = 24

#: The sign of a tie, and whether its even neighbour is the one nearer to zero.
_Kind = tuple[bool, bool]


def check_ties(sweep: Sweep) -> None:
    """Check each summed output of fewer bits than fp32: at a served shape, and where the kernel first regrouped."""
    context, kernel = sweep.context, sweep.context.kernel
    bits = {name: kernel.op.outputs[name].format.precision for name in kernel.op.summed_outputs}
    names = [name for name in bits if 0 < bits[name] < F32.precision and not kernel.op.options.output_bits]
    served = min(kernel.served, key=kernel.op.work)
    if context.first_miss is None:
        # As written, a tie has one right value, so a few show whether there is more to look for.
        for precision in sorted({bits[name] for name in names}):
            sets = pattern_sets.tying(kernel, precision)[:1]
            if not context.finished and context.can_hold(served):
                sweep.run(schedule(kernel, [served], sets, Effort(_FIRST_LOOK, _FIRST_LOOK), context.seed))
        return
    shapes = {kernel.describe(shape): shape for shape in (served, context.first_miss)}
    for name, (where, shape) in itertools.product(names, shapes.items()):
        if context.finished or name in context.failed_outputs or not context.can_hold(shape):
            continue
        wrong: dict[_Kind, set[float]] = defaultdict(set)
        sometimes_right: set[_Kind] = set()
        for kind, ties, is_right in _launched_ties(context, name, shape):
            wrong[kind].update(ties[~is_right].tolist())
            if is_right.any():
                sometimes_right.add(kind)
        for kind, values in wrong.items():
            if kind not in sometimes_right and len(values) >= _LEAST_TIES:
                context.add(_finding(name, where, values, rounds_outwards=kind[1]))


def _launched_ties(context: CheckContext, name: str, shape: Shape) -> Iterator[tuple[_Kind, Array, Array]]:
    """Yield the exact ties of each launch by their kind, with whether each was stored as its even neighbour."""
    kernel, as_written = context.kernel, replace(context.error_bounds, regrouped=False)
    format = kernel.op.outputs[name].format
    sets = pattern_sets.tying(kernel, format.precision)
    input_set = None
    of_set: Mapping[str, Expected] = {}
    for case in schedule(kernel, [shape], sets, Effort(_BUDGET, _BUDGET), context.seed):
        result = context.run(case, Conditions())
        if result is None:
            return
        if case.input_set is not input_set:
            input_set = case.input_set
            of_set = kernel.op.expect(input_set.values, input_set.shape, as_written)
        expected, stored = _as_launched(case, name, of_set[name]), decode(result.outputs[name])
        exact, even = expected.middle, expected.low
        with np.errstate(invalid="ignore"):
            is_tie = (expected.radius == 0) & (np.abs(exact - even) == format.spacing(exact) / 2)
        for kind in np.ndindex(2, 2):
            chosen = is_tie & ((exact < 0) == kind[0]) & ((np.abs(even) < np.abs(exact)) == kind[1])
            yield (bool(kind[0]), bool(kind[1])), exact[chosen], stored[chosen] == even[chosen]


def _as_launched(case: Case, name: str, expected: Expected) -> Expected:
    return expected.select(lambda array: gather(case.input_set.op.outputs[name], array, case.indices))


def _finding(name: str, where: str, ties: set[float], *, rounds_outwards: bool) -> Finding:
    direction = "away from zero" if rounds_outwards else "towards zero"
    line = f"at {where}, all {len(ties)} such sums, {min(ties, key=abs)} among them, were stored as their odd neighbour"
    summary = f"the store rounds ties {direction}; it must round to nearest even"
    return Finding("wrong-value", summary, name, [line], severity=Severity.INEXACT)
