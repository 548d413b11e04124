"""The controls for the schedules in which gate 2 runs CUDA sources."""

from functools import partial
from typing import Any

import kernelgate as kg
from kernelgate import references as ref
from kernelgate._declare.faults import CheckFeature, Need
from kernelgate.controls._shared import needing
from kernelgate.runners._api.device import Capability


def _launch(image: Any, scratch: Any, x: Any, y: Any, name: str, sizes: tuple[int, int], is_wrong: int = 0) -> None:
    arguments = (x, y, scratch(16), is_wrong)
    if first := {"hand_over": "clear_scratch", "consume": "produce"}.get(name):
        image[first][1, 1](*arguments)
    image[name][sizes](*arguments, dependent=name == "consume")


def _declare(fault: str, name: str, sizes: tuple[int, int], *needs: Need, reason: str = "order-dependent") -> None:
    launcher = partial(_launch, name=name, sizes=sizes)
    control = kg.plant(fault, 2, reason, launcher=partial(launcher, is_wrong=1))
    kg.kernel(
        ref.row_sum(dtype="f32"),
        name=f"baseline_of_{fault}",
        source="schedules.cu",
        served=[{"rows": 1, "n": 1}],
        controls=[needing(control, [Capability.SCHEDULES, *needs])],
    )(launcher)


_declare("barrier_hidden_by_timing", "reuse_slot", (1, 64))
_declare("result_stored_by_all", "store_from_all", (1, 64))
_declare("lane_outside_its_mask", "shuffle", (1, 32), reason="race")
_declare("lanes_trusted", "pass_to_lane", (1, 32))
_declare("order_of_blocks_trusted", "clear_then_fill", (2, 1))
_declare("fence_left_out", "hand_over", (2, 1))
_declare("read_past_shared_memory", "read_slot", (1, 1), reason="out-of-bounds")
_declare("write_past_a_private_array", "write_array", (1, 1), reason="out-of-bounds")
# A deep run puts an unmapped page there.
_declare("read_past_an_operand", "read_operand", (1, 1), CheckFeature.WORKER, reason="out-of-bounds")
_declare("copy_not_awaited", "copy_small", (1, 1), Capability.ASYNC_COPIES, CheckFeature.ASYNCHRONOUS_WORK)
_declare("bulk_copy_not_awaited", "copy_bulk", (1, 1), Capability.HOPPER, CheckFeature.ASYNCHRONOUS_WORK)
_declare("launch_not_awaited", "consume", (1, 1), Capability.HOPPER, CheckFeature.ASYNCHRONOUS_WORK)
