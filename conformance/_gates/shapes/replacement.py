"""The part of gate 3 for `replaces=`: a kernel gives the same bits as the one that it replaces."""

from kernelgate._declare.options import Refused
from kernelgate._gates.sweep import Sweep
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case
from kernelgate._judge.bitwise import first_unequal
from kernelgate._judge.check import Finding
from kernelgate._judge.schedule import one_case
from kernelgate._launch.launches import Conditions, LaunchResult
from kernelgate.receipts._text import counted
from kernelgate.runners._errors import KernelFaultError


class ReplacementCheck:
    """Compares a sweep's launches with those of the old kernel. It does nothing for a kernel that replaces none."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._compared = 0

    def compare(self, case: Case, result: LaunchResult) -> None:
        """Launch the old kernel on a case, if it takes it, and compare its outputs with `result`."""
        context = self._sweep.context
        old = context.replaced
        # If a later launch in the queue has lost the device, the old kernel would be blamed for that.
        if old is None or context.lost_at is not None or not old.kernel.admits(case.shape):
            return
        if not old.kernel.promises(case.input_set.shape, case.input_set.values):
            return
        try:
            old_outputs = old.run(case.stored, case.shape, Conditions()).stored
        except Refused:
            return
        except KernelFaultError as fault:
            fault.args = (f"{old.kernel.name}, which it replaces, fails: {fault}",)
            context.note(fault, case.shape)
            return
        self._compared += 1
        for name, stored in result.stored.items():
            if difference := first_unequal(name, stored, old_outputs[name], any_nan=True):
                where = context.kernel.describe(case.shape)
                line = f"at {where}, {difference.element} is {difference.first} here and {difference.second} there"
                context.add(Finding("differs", f"{name} does not have the bits of {old.kernel.name}", name, [line]))

    def finish(self) -> str:
        """Compare one case with non-finite inputs too, and fail if nothing was compared. Return a note."""
        context = self._sweep.context
        kernel, old = context.kernel, context.kernel.replaces
        if old is None:
            return ""
        if pattern_sets.nonfinite_inputs(kernel) and context.can_hold(kernel.served[0]):
            case = one_case(kernel, kernel.served[0], pattern_sets.nonfinite(kernel)[0], context.seed)
            self._sweep.run([case], self.compare)
        if not self._compared and not context.findings:
            context.add(Finding("differs", f"{old.name} takes none of these inputs, so nothing was compared"))
        return f"the bits of {old.name} in {counted(self._compared, 'launch')}"
