"""The part of gate 3 for `takes=`: the outputs are right on offset and strided operands too."""

import itertools

from kernelgate._declare.arguments import LAYOUTS
from kernelgate._failures.explain import add_mismatch_reproducer, describe
from kernelgate._failures.reproducer import run_with_reproducer
from kernelgate._gates.sweep import Sweep
from kernelgate._inputs.cases import Case
from kernelgate._inputs.shapes import all_shapes
from kernelgate._judge.schedule import launch_cost
from kernelgate._launch.launches import Conditions

# In units of `launch_cost`.
_MOST_COST = 1 << 24


class LayoutCheck:
    """Launches cases in each combination of the layouts that the kernel takes."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._context = sweep, sweep.context
        declared = {layout for layouts in self._context.kernel.takes.values() for layout in layouts}
        #: Whether the kernel takes offset operands, but this device cannot be given any.
        self.skips_offsets = "offset" in declared and not self._context.harness.device.takes_any_offset
        if self.skips_offsets:
            declared.remove("offset")
        self._layouts = [layout for layout in LAYOUTS if layout in declared]

    def check_all_shapes(self) -> str:
        """Check one case at each affordable shape, or else at the smallest. Return a note for the check's detail."""
        kernel = self._context.kernel
        untried = "; this device cannot be given offset operands" if self.skips_offsets else ""
        if not self._layouts:
            return f"dense operands only{untried}" if untried else ""
        shapes = all_shapes(kernel)
        affordable = [shape for shape in shapes if launch_cost(kernel, shape) <= _MOST_COST]
        for shape in filter(self._context.can_hold, affordable or shapes[:1]):
            self.check(self._context.ordinary_case(shape))
        return f"also {' and '.join(self._layouts)} operands{untried}"

    def check(self, case: Case) -> None:
        """Launch and judge one case in each combination of layouts."""
        for count in range(1, len(self._layouts) + 1):
            for layouts in itertools.combinations(self._layouts, count):
                if not self._context.finished:
                    self._check_in(layouts, case)

    def _check_in(self, layouts: tuple[str, ...], case: Case) -> None:
        context, conditions = self._context, Conditions(layouts=layouts)
        result = run_with_reproducer(context, case, conditions)
        if result is None:
            return
        mismatches = [each for score in self._sweep.score(case, result).values() for each in score.mismatches.values()]
        if not mismatches:
            return
        outputs = result.kept().outputs
        if context.failed_outputs and (dense := context.run(case, Conditions())):
            # What is wrong on dense operands too has a finding of its own.
            explained = {name for name, score in self._sweep.score(case, dense).items() if score.mismatches}
            mismatches = [each for each in mismatches if each.output not in explained & context.failed_outputs]
        for mismatch in mismatches:
            finding = describe(context, case, mismatch)
            finding.reason = "layout"
            finding.summary = f"{mismatch.output} is wrong on {' and '.join(layouts)} operands"
            if context.add(finding):
                add_mismatch_reproducer(context, finding, case, mismatch, outputs, conditions)
