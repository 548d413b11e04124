"""The part of gate 4 for long means and variances, whose worst case under Welford's updates hides too much.

In a one-hot row, the only term that is not zero is rounded once for each update after it. In any order that does not
look at the values, at least one index in 32 has no more than a 32nd of the updates after it. With the term at such an
index, a narrow interval must hold. So a kernel fails only if it is outside that interval at every index that we try.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernelgate._declare.kernel import Kernel
from kernelgate._failures.explain import describe
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case, cases
from kernelgate._inputs.input_sets import InputSet, InputSpec, generator
from kernelgate._inputs.shapes import size_sweep
from kernelgate._judge.check import CheckContext, Finding
from kernelgate._judge.compare import Distinct, judge
from kernelgate._judge.schedule import launch_cost
from kernelgate._launch.launches import Conditions
from kernelgate.receipts._format.severities import Severity
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Expected, Shape

_ONE_INDEX_IN = 32
# The chance that a right kernel has no such index among these is (31/32)^512, under 1e-7, even if its ends are none.
_RANDOM_INDICES = 512
# A built-in control's baseline is right at the first, and its fault is wrong at all.
_CONTROL_INDICES = 4
# It is hashed into the random seed, so another word gives other indices.
_INDEX_STREAM = "places"
_LEAST_UPDATES = 64
# Up to this length, the usual intervals are narrow enough.
_SHORT_LENGTH = 4 * _LEAST_UPDATES
_UNIQUE_ROWS = 4
# In units of `launch_cost`. A search that would cost more tries the two ends, and concludes nothing from a failure.
_MOST_COST = 1 << 31

#: Takes a case that passed at a served shape, and its narrow intervals.
OnPass = Callable[[Case, Mapping[str, Expected]], None]


def has_long_variance(kernel: Kernel) -> bool:
    """Return whether gate 4 tries one-hot rows on a kernel."""
    return any(kernel.largest[dim] > _SHORT_LENGTH for dim in kernel.op.variance_dims)


def check_one_hot_rows(context: CheckContext, on_pass: OnPass) -> str:
    """Check each long variance on one-hot rows, and return a note for the check's detail."""
    kernel, op = context.kernel, context.kernel.op
    # A failure takes many launches to establish, so each served shape comes first with its least batch.
    least_batch = {dim: size_sweep(kernel, dim)[0] for dim in op.batch_dims}
    shapes = {kernel.describe(shape): shape for each in kernel.served for shape in ({**each, **least_batch}, each)}
    searches = [
        (shape, dim)
        for shape in sorted(shapes.values(), key=op.elements)
        for dim in op.variance_dims
        if shape[dim] > _SHORT_LENGTH and kernel.admits(shape)
    ]
    for shape, dim in searches:
        if not context.finished:
            _search(context, shape, dim, on_pass)
    return "also one-hot rows" if searches else ""


def _search(context: CheckContext, shape: Shape, dim: str, on_pass: OnPass) -> None:
    """Move the term along `dim` until each output has been right once, and add a finding for any that never is."""
    kernel, op, length = context.kernel, context.kernel.op, shape[dim]
    updates = max(_LEAST_UPDATES, math.ceil(length / _ONE_INDEX_IN))
    error_bounds = replace(context.widest_bounds, one_hot_updates=updates)
    spec = InputSpec(pattern_sets.one_hot(kernel), {**shape, **dict.fromkeys(op.batch_dims, _UNIQUE_ROWS)}, 0)
    term_first = _with_unit_weight(kernel, spec.generate(kernel, context.seed), dim)

    indices = [length - 1, 0]
    is_affordable = (launch_cost(kernel, shape) + op.work(spec.shape) * op.steps) * _RANDOM_INDICES <= _MOST_COST
    if is_affordable:
        count = _CONTROL_INDICES if context.is_builtin_control else _RANDOM_INDICES
        indices += generator(context.seed, _INDEX_STREAM, shape).integers(length, size=count).tolist()
    indices = list(dict.fromkeys(indices))

    always_wrong: dict[str, Finding] = {}
    for index in indices:
        input_set = _rolled(term_first, dim, index)
        expected = op.expect(input_set.values, input_set.shape, error_bounds)
        all_cases = cases(input_set, shape, generator(context.seed, shape), from_start=True)
        launched = list(itertools.islice(all_cases, _UNIQUE_ROWS))
        wrong = _wrong_outputs(context, launched, expected)
        if wrong is None:
            return
        if index == indices[0]:
            always_wrong = wrong
        else:
            always_wrong = {name: finding for name, finding in always_wrong.items() if name in wrong}
        if not always_wrong:
            if shape in kernel.served:
                for case in launched:
                    on_pass(case, expected)
            return

    if is_affordable:
        for finding in always_wrong.values():
            finding.lines.append(
                f"it is wrong with the value at each of {len(indices)} indices, which no order of summation explains; "
                "look at the divisors and at the width of the sums"
            )
            # It lies within the usual intervals, or the sweep would have found it.
            finding.severity = Severity.INEXACT
            context.add(finding)


def _wrong_outputs(
    context: CheckContext, launched: Sequence[Case], expected: Mapping[str, Expected]
) -> dict[str, Finding] | None:
    """Launch cases, and describe each summed output that is wrong in one of them and has not failed already.

    Return None if a launch was refused or faulted.
    """
    op = context.kernel.op
    names = [name for name in op.summed_outputs if name not in context.failed_outputs]
    wrong: dict[str, Finding] = {}
    for case in launched:
        result = context.run(case, Conditions())
        if result is None:
            return None
        for name in names:
            if name in wrong:
                continue
            score = judge(Distinct.of(case, op.outputs[name], result.stored[name]), expected[name], None)
            if score.mismatches:
                wrong[name] = describe(context, case, next(iter(score.mismatches.values())))
        if len(wrong) == len(names):
            break
    return wrong


def _with_unit_weight(kernel: Kernel, input_set: InputSet, dim: str) -> InputSet:
    """Set each elementwise input to 1 at the term's index, if the domains allow.

    The term's own output has the narrowest interval, so no small weight may hide it.
    """
    values = {name: array.copy() for name, array in input_set.values.items()}
    for name, operand in kernel.op.inputs.items():
        if dim in operand.dims and operand.format.is_float and not kernel.op.reduced_dims[name]:
            np.moveaxis(values[name], operand.dims.index(dim), 0)[0] = 1
    return replace(input_set, values=values) if kernel.promises(input_set.shape, values) else input_set


def _rolled(input_set: InputSet, dim: str, shift: int) -> InputSet:
    """Roll all inputs together along a dimension, so that a wrong kernel errs alike at every index."""
    axes = {name: each.dims.index(dim) for name, each in input_set.op.inputs.items() if dim in each.dims}

    def roll(arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: np.roll(array, shift, axes[name]) if name in axes else array for name, array in arrays.items()}

    return InputSet(input_set.op, input_set.shape, roll(input_set.values), roll(input_set.labels))
