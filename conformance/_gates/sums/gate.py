"""Gate 4: sums, products and operands are as wide as declared, on inputs shown to expose narrower ones."""

from dataclasses import replace
from functools import partial

from kernelgate._failures.evidence import Evidence
from kernelgate._failures.hypotheses import Hypotheses
from kernelgate._gates.narrowing import try_narrowing
from kernelgate._gates.sums.one_hot import check_one_hot_rows
from kernelgate._gates.sums.sensitivity import Sensitivity
from kernelgate._gates.sweep import Sweep, in_any_grouping
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.shapes import edge_shapes
from kernelgate._judge.check import CheckContext, GateResult
from kernelgate._judge.schedule import Budget, Effort
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.references._formats import F32

_EFFORT = Effort(
    served=Budget(work=1 << 22, launches=256, elements=1 << 24, least_launches=1),
    edge=Budget(work=1 << 16, launches=32, elements=1 << 20, least_launches=1),
)
_LEAST_SETS_WITHOUT_EDGES = 4


@in_any_grouping
def run(context: CheckContext) -> GateResult:
    """Run gate 4. An output is unproven if a narrow sum could have passed on these inputs too."""
    kernel, op = context.kernel, context.kernel.op
    if not op.summed_outputs:
        return GateResult(Outcome.NOT_APPLICABLE, "the op has no floating-point sum")
    sweep, sets = Sweep(context, names_reasons=True), pattern_sets.sums(kernel)

    # An index seldom shows the bits of a sum, so where values come from sums too, those must.
    measured = [name for name in op.summed_outputs if op.outputs[name].format.is_float] or op.summed_outputs
    at_served = Sensitivity(sweep, measured)
    with context.harness.stage("served shapes"):
        effort = _EFFORT if kernel.varied else replace(_EFFORT, least_sets=_LEAST_SETS_WITHOUT_EDGES)
        sweep.run(sweep.cases(sorted(kernel.served, key=op.elements), sets, effort), at_served.measure)
    with context.harness.stage("one-hot rows"):
        one_hot_note = check_one_hot_rows(context, at_served.include)

    # Shorter sums have narrower intervals, so edge shapes may show what served ones cannot. If they need not, half do.
    at_edges = Sensitivity(sweep, measured)
    inconclusive = [name for name in measured if not at_served.is_sufficient(name)]
    if inconclusive:
        sweep.run(sweep.cases(edge_shapes(kernel), sets, _EFFORT), at_edges.measure)
    else:
        sweep.run(sweep.cases(edge_shapes(kernel)[1::2], sets, _EFFORT))
    unproven = []
    for name in measured:
        if not (at_served.is_sufficient(name) or at_edges.is_sufficient(name)):
            try_narrowing(sweep, name, at_served.is_sufficient, partial(at_served.measure_one, name))
            unproven += [] if at_served.is_sufficient(name) else [name]
        try_narrowing(sweep, name, sweep.has_shown)
    inconclusive = [name for name in inconclusive if not at_served.is_sufficient(name)]

    bits = {}
    for name in measured:
        is_hidden = op.options.output_bits or op.operand_bits(name)
        if name not in unproven and not is_hidden and not context.findings and not context.unheld:
            bits[name] = _measured_bits(context, name)

    notes = [f"{name} keeps {kept} bits" for name, kept in bits.items()]
    notes += [at_served.describe(name) for name in measured]
    notes += [f"at edge shapes, {at_edges.describe(name)}" for name in inconclusive]
    if unproven:
        notes.append("declare dims that allow smaller sizes, where a narrow sum shows better")
    margins = {name: at_served.metrics(name) for name in measured}
    result = sweep.result(*notes, one_hot_note, margins=margins, bits=bits)
    result.outputs |= {name: Outcome.NOT_APPLICABLE for name in op.outputs if name not in op.summed_outputs}
    result.outputs |= dict.fromkeys(unproven, Outcome.UNPROVEN)
    return result


def _measured_bits(context: CheckContext, output: str) -> int:
    """Return the bits of the widest accumulator whose intervals hold an output that has passed."""
    op = context.kernel.op
    if op.accum is F32:
        return F32.precision
    samples = Evidence(context).samples(max(context.kernel.served, key=op.elements), output)
    widest = Hypotheses(op, output, samples, context.error_bounds).widest_accumulator()
    return op.accum.precision if widest is None else max(op.accum.precision, widest.precision)
