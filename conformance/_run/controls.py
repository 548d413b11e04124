"""Choose and name the controls that go with a check, for declared kernels and for `kg.check` alike.

A run has the controls of the gates and backends that it selected. Every reason that a gate can find has one, other than
those that only say that the kernel did not run, such as `compile-error`. There are also controls for these parts:

- gate 2's values that cancel, and the poison in shared memory;
- Oclgrind's check, where it is installed and an OpenCL source names local memory;
- CUDA's schedules, for sources, Triton and libraries, with more where the files name asynchronous copies or dependent
  launches; for PyTorch, also those of a kernel that C++ launches;
- `torch.compile` in gates 2 and 3, where a kernel's files name it;
- the sizes past the served ones, for sources, where a batch or an operand is near its limit;
- gate 4's one-hot row, in a run that tries one.

A user's own `kg.plant` for `race` runs only with `--kg-deep`. The atomic sum's launcher changes which part arrives
first at each launch, because on one core a scheduler might never vary it.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from kernelgate._declare.declared import Declared
from kernelgate._declare.faults import InjectedFault, Need
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.gate import Baseline
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.request import Request
from kernelgate._run.sanitizers import needs_sanitizer

#: The id of a built-in control is this and its name.
BUILTIN_CONTROL = "kernelgate-controls::"


def controls_for(
    kernel: Declared, request: Request, at_hand: Collection[Need]
) -> Iterator[tuple[Baseline, InjectedFault]]:
    """Yield a check's built-in controls and then the kernel's own. `at_hand` is what its device and process have."""
    gate, available = GATE_RECORDS[request.gate], set(at_hand)
    baselines: list[Baseline] = []
    if isinstance(kernel, Kernel):
        available.update(gate.features(kernel, request))
        baselines += gate.baselines(kernel, request)
    baselines.append(Baseline(kernel, replace(request, variant=next(iter(kernel.variant_values)))))
    for baseline in baselines:
        for fault in baseline.kernel.controls:
            if _is_for(fault, request) and fault.needs <= available:
                yield baseline, fault


def control_name(baseline: Baseline, fault: InjectedFault, runner: str) -> str:
    """Name a control. `runner` is that of the checks that it vouches for."""
    name = f"{fault.gate}-{baseline.request.backend}-{fault.name}"
    # The chips' controls serve every runner of a backend.
    return name if runner == baseline.kernel.runner_name(baseline.request.backend) else f"{name}-{runner}"


def _is_for(fault: InjectedFault, request: Request) -> bool:
    is_alike = needs_sanitizer(fault) == request.sanitized
    return fault.gate == request.gate and fault.backend in (None, request.backend) and is_alike
