"""Group an xdist worker's checks and controls for the scheduler."""

from collections.abc import Sequence

from kernelgate._declare.declared import Declared
from kernelgate._plugin.items import CheckItem, ControlItem, KernelNode
from kernelgate._plugin.placement import CheckPlacement
from kernelgate._plugin.xdist.messages import ControlGroup, Work


def describe_work(
    placement: CheckPlacement, checks: Sequence[CheckItem], controls: Sequence[ControlItem], *, by_kernel: bool
) -> Work:
    """Group the checks by kernel, and the built-in controls by baseline.

    Without `by_kernel`, the user's scheduler may send a check anywhere, so a kernel's own controls go to every device.
    """
    if not by_kernel:
        return Work(controls=_by_baseline(placement, controls))
    kernels: dict[str, list[str]] = {check.kernel_id: [] for check in checks}
    built_in = []
    for control in controls:
        if isinstance(control.parent, KernelNode):
            kernels[control.parent.nodeid].append(control.nodeid)
        else:
            built_in.append(control)
    for check in checks:
        kernels[check.kernel_id].append(check.nodeid)
    return Work(kernels=list(kernels.values()), controls=_by_baseline(placement, built_in))


def _by_baseline(placement: CheckPlacement, controls: Sequence[ControlItem]) -> list[ControlGroup]:
    groups: dict[tuple[str, Declared, str], list[str]] = {}
    for control in controls:
        spare = control.request.spare
        device = f"{control.backend} {placement.index(control.runner, control.backend) if spare is None else spare}"
        groups.setdefault((device, control.kernel, control.gate), []).append(control.nodeid)
    return [ControlGroup(device, tuple(ids)) for (device, _, _), ids in groups.items()]
