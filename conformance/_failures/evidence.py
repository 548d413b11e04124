"""The launches that a diagnosis adds: everyday values at a shape that failed."""

from collections.abc import Iterable, Mapping

from kernelgate._declare.options import Refused
from kernelgate._failures.input_kinds import with_everyday_values
from kernelgate._failures.witnesses import Witness, Witnesses
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case
from kernelgate._judge.check import CheckContext
from kernelgate._judge.samples import Sample, Trait, take_sample
from kernelgate._judge.schedule import Budget, Effort, schedule
from kernelgate._launch.launches import Conditions, LaunchResult
from kernelgate.references._protocol import Expected, Shape
from kernelgate.runners._errors import DeviceLostError, KernelFaultError

_SUMS_BUDGET = Budget(work=1 << 20, launches=64, elements=1 << 22, least_launches=1)
_CORE_BUDGET = Budget(work=1 << 18, launches=24, elements=1 << 21, least_launches=1)


class Evidence:
    """Launches everyday values for all of a kernel's outputs. Nothing here adds a finding or changes a verdict."""

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        #: What these launches showed.
        self.witnesses = Witnesses(context)
        self._samples: dict[str, dict[str, list[Sample]]] = {}
        self._rounds = 0

    def samples(self, shape: Shape, output: str) -> list[Sample]:
        """Sample an output on gate 3's plain values and on gate 4's, since only some of those tell a sum's bits."""
        context, kernel = self._context, self._context.kernel
        where = kernel.describe(shape)
        if where not in self._samples:
            self._samples[where] = {name: [] for name in kernel.op.outputs}
            plans = [([pattern_sets.core(kernel)], _CORE_BUDGET)]
            if kernel.op.summed_outputs:
                plans.append((pattern_sets.sums(kernel), _SUMS_BUDGET))
            for sets, budget in plans:
                cases = schedule(kernel, [shape], sets, Effort(budget, budget), context.seed)
                self._judge(cases, Conditions(), self._samples[where])
        return self._samples[where][output]

    def more_samples(self, shape: Shape, output: str, rounds: int) -> list[Sample]:
        """Return an output's samples, with so many more rounds of gate 4's values."""
        context, kernel, samples = self._context, self._context.kernel, self.samples(shape, output)
        effort = Effort(_SUMS_BUDGET, _SUMS_BUDGET)
        for _ in range(rounds):
            self._rounds += 1
            cases = schedule(kernel, [shape], pattern_sets.sums(kernel), effort, context.seed + self._rounds)
            self._judge(cases, Conditions(), self._samples[kernel.describe(shape)])
        return samples

    def retry(self, witness: Witness, kept: tuple[str, Trait] | None = None) -> None:
        """Launch a witness's case again with everyday values in place of the others, but for a `kept` trait."""
        context = self._context
        self._judge([with_everyday_values(context.kernel, witness.case, context.seed, kept)], witness.conditions, {})

    def _judge(self, cases: Iterable[Case], conditions: Conditions, samples: dict[str, list[Sample]]) -> None:
        op = self._context.kernel.op
        input_set = None
        expected: Mapping[str, Expected] = {}
        for case in cases:
            if (result := self._launch(case, conditions)) is None:
                return
            if case.input_set is not input_set:
                input_set = case.input_set
                expected = op.expect(input_set.values, input_set.shape, self._context.error_bounds)
            for name, output in op.outputs.items():
                self.witnesses.include(case, conditions, result, name, expected[name])
                if name in samples:
                    samples[name].append(take_sample(case, output, result.stored[name].array, {}))

    def _launch(self, case: Case, conditions: Conditions) -> LaunchResult | None:
        context = self._context
        if context.device_lost:
            return None
        try:
            return context.harness.run(case.stored, case.shape, conditions)
        except (Refused, KernelFaultError) as error:
            context.device_lost |= isinstance(error, DeviceLostError)
            return None
