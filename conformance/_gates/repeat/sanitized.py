"""The launches that a sanitizer watches. It is slow, so they are few and small."""

from kernelgate._inputs.shapes import all_shapes, size_sweep
from kernelgate._judge.check import CheckContext, GateResult
from kernelgate._judge.schedule import launch_cost
from kernelgate._launch.launches import Conditions
from kernelgate.receipts._format.outcomes import Outcome

_COMFORTABLE_COST = 1 << 15
_MOST_COST = 1 << 20


def run(context: CheckContext) -> GateResult:
    """Launch the smallest shape and the longest loops that are affordable, each with a batch of a few rows."""
    kernel = context.kernel
    context.harness.device.leave_to_sanitizer()
    few = {dim: size_sweep(kernel, dim)[:2][-1] for dim in kernel.op.batch_dims[:1]}
    ordered = sorted(({**shape, **few} for shape in all_shapes(kernel)), key=lambda shape: launch_cost(kernel, shape))
    if launch_cost(kernel, ordered[0]) > _MOST_COST:
        return GateResult(Outcome.UNPROVEN, "the smallest shape is too large for it; declare a smaller one")
    affordable = [shape for shape in ordered if launch_cost(kernel, shape) <= _COMFORTABLE_COST] or ordered[:1]
    chosen = {
        kernel.describe(shape): shape for shape in (affordable[0], affordable[len(affordable) // 2], affordable[-1])
    }
    launched = [
        where
        for where, shape in chosen.items()
        if not context.finished and context.run(context.ordinary_case(shape), Conditions())
    ]
    return context.report(Outcome.PASS if launched else Outcome.UNPROVEN, [f"at {', '.join(launched) or 'no shape'}"])
