"""What `--kg-deep` adds to gate 3: a random search for a given time."""

import itertools
import time
from collections.abc import Iterable, Mapping

import numpy as np

from kernelgate._declare.kernel import Kernel
from kernelgate._gates.sweep import Sweep
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case
from kernelgate._inputs.input_sets import InputSpec
from kernelgate._launch.launches import Conditions
from kernelgate.receipts._text import counted
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Shape

# In units of `Reference.work`.
_MOST_SEARCH_WORK = 1 << 17
_EXAMPLES_FOR_EACH_ROUND = 50


def search(sweep: Sweep, seconds: float) -> str:
    """Let Hypothesis pick shapes, patterns and single values for so many seconds, and return a note.

    Its cases are not counted in the metrics, since time decides them.
    """
    import hypothesis
    from hypothesis import strategies

    context, kernel = sweep.context, sweep.context.kernel
    all_sets = pattern_sets.swept(kernel)
    deadline, tried = time.monotonic() + seconds, 0

    def is_over() -> bool:
        return context.has_failed or time.monotonic() > deadline

    def attempt(data: strategies.DataObject) -> None:
        nonlocal tried
        # Hypothesis needs the same draws from an example whether or not the search is over.
        shape = dict(data.draw(strategies.sampled_from(kernel.served)))
        for dim, rule in kernel.varied.items():
            steps = strategies.integers(max(rule.min // rule.step, 1), max(kernel.largest[dim] // rule.step, 1))
            shape[dim] = data.draw(steps) * rule.step
        shape = _affordable(kernel, shape)
        pattern_set = data.draw(strategies.sampled_from(all_sets))
        start, seed = data.draw(strategies.integers(0, pattern_set.size)), data.draw(strategies.integers(0, 2**32))
        changes = data.draw(strategies.lists(strategies.tuples(strategies.integers(0), strategies.floats(width=32))))
        if is_over() or not kernel.admits(shape):
            return
        values = InputSpec(pattern_set, shape, start).generate(kernel, seed).values
        _overwrite(kernel, values, changes)
        if sweep.check(Case.from_values(kernel.op, shape, values), Conditions(), counted=False) is not None:
            tried += 1

    settings = hypothesis.settings(
        max_examples=_EXAMPLES_FOR_EACH_ROUND,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    one_round = settings(hypothesis.given(strategies.data())(attempt))
    for round_seed in itertools.count(context.seed):
        if is_over():
            break
        hypothesis.seed(round_seed)(one_round)()
    return f"a search of {counted(tried, 'case')} in {seconds:g} s"


def _overwrite(kernel: Kernel, values: Mapping[str, Array], changes: Iterable[tuple[int, float]]) -> None:
    """Put single values into the floating-point inputs, where their domains allow. A number picks each element."""
    names = pattern_sets.float_inputs(kernel)
    if not names:
        return
    for number, value in changes:
        element, which = divmod(number, len(names))
        name = names[which]
        rounded, domain = kernel.op.inputs[name].format.round(np.array(value)), kernel.domain.get(name)
        if domain is None or domain[0] <= rounded <= domain[1]:
            values[name].flat[element % values[name].size] = rounded


def _affordable(kernel: Kernel, shape: Shape) -> dict[str, int]:
    """Halve the batch, and then the other varied dimensions, until the reference is quick."""
    op = kernel.op
    sizes = dict(op.nearest_fit(shape))
    for dim in sorted(kernel.varied, key=lambda name: (name not in op.batch_dims, -sizes[name])):
        rule = kernel.varied[dim]
        while op.work(sizes) > _MOST_SEARCH_WORK:
            half = sizes[dim] // rule.step // 2 * rule.step
            if half < max(rule.min, 1):
                break
            sizes[dim] = half
    return dict(op.nearest_fit(sizes))
