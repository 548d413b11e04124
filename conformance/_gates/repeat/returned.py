"""The part of gate 2 for outputs that a launcher returns: later calls must leave them as they are."""

from collections.abc import Sequence

from kernelgate._judge.check import CheckContext, Finding
from kernelgate._judge.schedule import launch_cost
from kernelgate._launch.launches import Conditions
from kernelgate.references._protocol import Shape

# A launcher may take turns among several buffers, so as many calls follow as these allow.
_MOST_CALLS = 32
# In units of `launch_cost`.
_SERVED_BUDGET = 1 << 23
_EDGE_BUDGET = 1 << 16
_MOST_EDGE_CALLS = 2
_ADVICE = "return a new tensor or a clone, or name the output and fill it"


def check_returned_outputs(context: CheckContext, shapes: Sequence[Shape]) -> None:
    """At each shape, hold on to one call's outputs while the launcher is called on other inputs."""
    kernel, harness = context.kernel, context.harness
    for shape in shapes:
        cost = launch_cost(kernel, shape)
        if shape in kernel.served:
            calls = min(_MOST_CALLS, max(1, int(_SERVED_BUDGET / cost)))
        else:
            calls = min(_MOST_EDGE_CALLS, int(_EDGE_BUDGET / cost))
        if context.finished or not calls or not context.can_hold(shape):
            continue
        first, other = (context.ordinary_case(shape, turn) for turn in (0, 1))
        if context.run(first, Conditions(holds_returned=True)) is not None:
            all(context.run(other, Conditions()) is not None for _ in range(calls))
        for name in harness.take_overwritten():
            summary = f"a later call overwrites the {name} that an earlier call returned"
            context.add(Finding("output-reused", summary, name, [f"at {kernel.describe(shape)}", _ADVICE]))
