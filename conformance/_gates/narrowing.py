"""More inputs for an output whose intervals were too wide to show anything, before it is called unproven."""

from collections.abc import Callable

from kernelgate._gates.sweep import Sweep
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case
from kernelgate._judge.schedule import Budget, Effort, schedule
from kernelgate._launch.launches import LaunchResult
from kernelgate.references._protocol import STEP_WORK

_BUDGET_OF_SET = Budget(work=1 << 18, launches=16, elements=1 << 22, least_launches=1)
# For each output, in units of `Reference.work`. However large the shape, so many sets are tried.
_MOST_WORK = 1 << 24
_LEAST_SETS = 5


def try_narrowing(
    sweep: Sweep,
    output: str,
    is_shown: Callable[[str], bool],
    then: Callable[[Case, LaunchResult], None] | None = None,
) -> None:
    """Launch sparse inputs at the smallest served shape until `is_shown` holds for an output, or none are left."""
    context, kernel = sweep.context, sweep.context.kernel
    shape, work = min(kernel.served, key=kernel.op.work), 0.0
    least = kernel.op.steps * STEP_WORK
    for number, pattern_set in enumerate(pattern_sets.narrowing(kernel, output)):
        if is_shown(output) or context.finished or output in context.failed_outputs or not context.can_hold(shape):
            return
        if work > _MOST_WORK and number >= _LEAST_SETS:
            return
        cases = list(schedule(kernel, [shape], [pattern_set], Effort(_BUDGET_OF_SET, _BUDGET_OF_SET), context.seed))
        work += sum(max(kernel.op.work(each.shape), least) for each in {case.input_set for case in cases})
        sweep.run(cases, then)
