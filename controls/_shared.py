"""What the built-in controls of all runners share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import kernelgate as kg
from kernelgate._declare.faults import CheckFeature, InjectedFault, Need
from kernelgate.runners._api.device import Capability

Needs = Iterable[Need]
#: The control touches an unmapped page, which kills the process that runs it.
TO_TOUCH_A_PAGE = (Capability.UNMAPPED_PAGES, CheckFeature.WORKER)
TO_READ_SHARED_POISON = (Capability.SHARED_POISON,)
TO_SCHEDULE = (Capability.SCHEDULES,)
TO_SCHEDULE_NATIVELY = (*TO_SCHEDULE, Capability.NATIVE_LAUNCHES)
TO_TRY_ONE_HOT_ROWS = (CheckFeature.ONE_HOT_ROWS,)
#: The control starts Oclgrind, so only a run with local memory in an OpenCL source carries it.
TO_RUN_OCLGRIND = (CheckFeature.RACE_CHECK,)
TO_HAND_OVER = (*TO_RUN_OCLGRIND, CheckFeature.OPENCL_ATOMICS)
TO_PASS_A_LIMIT = (CheckFeature.OVERSIZED,)
#: The control loads Dynamo, which takes two seconds.
TO_USE_DYNAMO = (CheckFeature.TORCH_COMPILE,)


def needing(fault: InjectedFault, needs: Needs) -> InjectedFault:
    """Keep a control to the devices and checks that have what it takes to show its fault."""
    return replace(fault, needs=frozenset(needs))


def only(size: int) -> Any:
    """Fix a batch dimension at one size, which keeps a control quick."""
    return kg.dim(step=size)


def one_batch(op: Any, served: Mapping[str, int]) -> dict[str, Any]:
    """Return the `dims` that fix all of an op's batch dimensions at their served sizes."""
    return {dim: only(served[dim]) for dim in op.batch_dims}


def faults_by_argument(
    launcher: Callable[..., Any],
    gate: int,
    reasons: Mapping[str, str],
    prefix: str = "",
    needs: Mapping[str, Needs] | None = None,
) -> list[InjectedFault]:
    """Make a control for each value of a launcher's argument `fault`. `reasons` and `needs` go by those values."""
    return [
        needing(
            kg.plant(prefix + fault, gate, reason, launcher=partial(launcher, fault=fault)),
            (needs or {}).get(fault, ()),
        )
        for fault, reason in reasons.items()
    ]
