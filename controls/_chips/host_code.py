"""The controls of the stand-in CUDA runtime, which must pass all that it sees of a launch on to the chip's rules."""

from dataclasses import replace
from functools import partial
from typing import Any

import kernelgate as kg
from kernelgate import references as ref
from kernelgate._declare.faults import ChipFault, InjectedFault
from kernelgate.controls._shared import only


def _launch(
    lib: Any,
    y: Any,
    stream: Any,
    groups: int = 1,
    more_threads: int = 0,
    more_bytes: int = 0,
    asks: bool = True,
    allows_cluster: bool = True,
    more_cooperative_groups: int = 0,
    box: int = 32,
    more_second_bytes: int = 0,
) -> None:
    lib.launch(y, groups, more_threads, more_bytes, asks, stream)
    lib.launch_with_attributes(y, allows_cluster, more_cooperative_groups, stream)
    lib.make_tensor_map(y, box)
    lib.launch_if_allowed(y, more_second_bytes, stream)


def _fault(name: str, reason: str, row: dict[str, Any] | None = None, **fault: Any) -> InjectedFault:
    control = kg.plant(f"host_code_{name}", 5, reason, launcher=partial(_launch, **fault))
    return replace(control, chip=ChipFault(row=row or {}, has_prebuilt_image=False))


kg.kernel(
    ref.row_sum(dtype="f32"),
    name="host_code",
    source="host_code.cu",
    chips=["sm_90"],
    served=[{"rows": 1, "n": 1}],
    dims={"rows": only(1)},
    controls=[
        _fault("no_groups", "grid", groups=0),
        _fault("too_many_threads", "threads", more_threads=1),
        _fault("too_much_shared_memory", "shared-memory", more_bytes=1),
        _fault("shared_memory_not_asked_for", "shared-memory", asks=False),
        _fault("dropped_launch", "shared-memory", more_second_bytes=1),
        _fault("large_cluster_not_asked_for", "cluster", allows_cluster=False),
        _fault("cooperative_grid", "cooperative", more_cooperative_groups=1),
        _fault("box_past_its_swizzle", "tensor-map", box=36),
    ],
)(_launch)
