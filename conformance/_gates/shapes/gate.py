"""Gate 3: every output is in its interval, at served and edge shapes, on ordinary, exact and hard values."""

from collections.abc import Iterator

import numpy as np

from kernelgate._declare.options import Refused
from kernelgate._gates.narrowing import try_narrowing
from kernelgate._gates.shapes import deep
from kernelgate._gates.shapes.example import example_cases
from kernelgate._gates.shapes.layers import check_layers
from kernelgate._gates.shapes.layouts import LayoutCheck
from kernelgate._gates.shapes.oversized import OversizedCheck
from kernelgate._gates.shapes.positions import check_every_position
from kernelgate._gates.shapes.replacement import ReplacementCheck
from kernelgate._gates.shapes.ties import check_ties
from kernelgate._gates.sweep import Sweep, in_any_grouping
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case
from kernelgate._inputs.input_sets import plan_specs
from kernelgate._inputs.shapes import edge_shapes, empty_shapes, power_of_two_shapes
from kernelgate._judge.check import CheckContext, Finding, GateResult
from kernelgate._judge.schedule import Budget, Effort, launch_cost
from kernelgate._launch.launches import Conditions
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._progress import Status
from kernelgate.references._protocol import STEP_WORK
from kernelgate.runners._errors import KernelFaultError

_EFFORT = Effort(
    served=Budget(work=1 << 23, launches=384, elements=1 << 25, least_launches=2),
    edge=Budget(work=1 << 18, launches=128, elements=1 << 21, least_launches=1),
    least_sets=6,
)
_POWER_OF_TWO_EFFORT = Effort(
    served=_EFFORT.served,
    edge=Budget(work=1 << 16, launches=24, elements=1 << 19, least_launches=1),
)
_AMPLE = Budget(work=1 << 30, launches=8, elements=1 << 25, least_launches=4)
_EVERY_PATTERN = Effort(served=_AMPLE, edge=_AMPLE)
# Beyond these, a shape gets degenerate values only in all its inputs at once, and not also in each alone.
_WHOLE_INPUT_WORK = 1 << 21
_WHOLE_INPUT_ELEMENTS = 1 << 25


@in_any_grouping
def run(context: CheckContext) -> GateResult:
    """Run gate 3. It is unproven if the kernel takes a layout that the device cannot be given."""
    kernel, sweep = context.kernel, Sweep(context)
    layouts, replacement = LayoutCheck(sweep), ReplacementCheck(sweep)
    if sweep.saved_case is not None:
        layouts.check(sweep.saved_case)
    with context.harness.stage() as report:

        def begin(part: str) -> None:
            report(Status(part))

        begin("the example")
        sweep.run(example_cases(kernel))
        begin("all shapes")
        sweep.run_all_shapes(pattern_sets.finite(kernel), _EFFORT, replacement.compare)
        begin("powers of two")
        quick_look = sweep.cases(power_of_two_shapes(kernel), [pattern_sets.core(kernel)], _POWER_OF_TWO_EFFORT)
        sweep.run(quick_look, replacement.compare)
        begin("degenerate inputs")
        sweep.run(_whole_input_cases(sweep), replacement.compare)
        if weak := pattern_sets.weak_decays(kernel):
            begin("weak decays")
            sweep.run(sweep.cases(kernel.served, weak, _EVERY_PATTERN), replacement.compare)

        begin("refilled tensors")
        if kernel.framework:
            _check_refilled(sweep, Conditions())
        if context.harness.generalises and len(kernel.served) > 1:
            # A program that serves several shapes comes to run generalised code at them.
            _check_refilled(sweep, Conditions(is_generalised=True))

        begin("sparse rows")
        notes = [check_every_position(sweep)]
        begin("layouts")
        notes += [layouts.check_all_shapes(), _check_empty_batches(context), replacement.finish()]
        begin("ties")
        check_ties(sweep)
        begin("sparse matrices")
        hidden = check_layers(sweep)
        for name in kernel.op.summed_outputs:
            try_narrowing(sweep, name, sweep.has_shown)
        begin("past the served sizes")
        oversized = OversizedCheck(sweep)
        notes.append(oversized.run())
        if context.deep_seconds is not None:
            begin("the deep search")
            notes.append(deep.search(sweep, context.deep_seconds))
    if fixed := kernel.describe_fixed():
        notes.append(f"only at {fixed}")
    if kernel.domain:
        notes.append(f"within the domain of {', '.join(kernel.domain)}")
    result = sweep.result(*hidden.values(), *notes)
    oversized.advise(result)
    result.outputs |= dict.fromkeys(hidden, Outcome.UNPROVEN)
    if layouts.skips_offsets:
        result.outcome = Outcome.UNPROVEN
    return result


def _whole_input_cases(sweep: Sweep) -> Iterator[Case]:
    """Yield cases with a degenerate input, at a small and a middling edge shape and at each served shape."""
    kernel, edges = sweep.context.kernel, edge_shapes(sweep.context.kernel)
    sets = pattern_sets.whole_inputs(kernel)
    for shape in (*edges[:: len(edges) // 2 + 1], *kernel.served):
        work = kernel.op.work(plan_specs(kernel, shape, sets[:1], budget=0)[0].shape)
        work = max(work, kernel.op.steps * STEP_WORK / 8)
        affordable = int(min(_WHOLE_INPUT_WORK / work, _WHOLE_INPUT_ELEMENTS / launch_cost(kernel, shape)))
        chosen = sets[: max(affordable, pattern_sets.WHOLE_INPUT_KINDS)]
        budget = Budget(work=0, launches=0, elements=0, least_launches=len(chosen))
        yield from sweep.cases([shape], chosen, Effort(budget, budget))


def _check_refilled(sweep: Sweep, conditions: Conditions) -> None:
    """Launch each served shape twice on the same tensors, with new values in all of them, and judge the second."""
    context, kernel = sweep.context, sweep.context.kernel
    for shape in filter(context.can_hold, kernel.served):
        first, second = (context.ordinary_case(shape, turn) for turn in (1, 2))
        if not context.finished and context.run(first, conditions) is not None:
            sweep.check(second, conditions, counted=True)


def _check_empty_batches(context: CheckContext) -> str:
    """Launch each empty shape, and return a note for the check's detail.

    There are no outputs to judge, but the launch can fail or write where it must not.
    """
    kernel, shapes = context.kernel, empty_shapes(context.kernel)
    if not shapes:
        return ""
    if not context.finished:
        for shape in shapes:
            inputs = {name: np.zeros(each.extents(shape), each.format.dtype) for name, each in kernel.op.inputs.items()}
            try:
                context.harness.run(inputs, shape, Conditions())
            except Refused as refusal:
                context.add(Finding("refused", "the launcher refuses an empty batch, against min=0", log=str(refusal)))
            except KernelFaultError as fault:
                context.note(fault, shape)
    return "also an empty batch"
