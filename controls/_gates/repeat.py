"""Gate 2's controls."""

import itertools
from typing import Any

import kernelgate as kg
from kernelgate import references as ref
from kernelgate.controls._gates.baselines import SOURCES, fault, row_sum
from kernelgate.controls._shared import (
    TO_HAND_OVER,
    TO_READ_SHARED_POISON,
    TO_RUN_OCLGRIND,
    TO_TOUCH_A_PAGE,
    only,
)
from kernelgate.runners._api.device import Capability

_PARTS = 16
_turns = itertools.count()

kg.kernel(
    ref.row_sum(dtype="f32"),
    source=SOURCES,
    options=["-DROW_SUM"],
    served=[{"rows": 64, "n": 64}],
    # Every row is launched in each size of batch, so small batches would take many launches.
    dims={"rows": kg.dim(step=32)},
    batch_invariant=True,
    controls=[
        fault("sum_writes_its_input", 2, "input-changed", "WRITES_INPUT"),
        fault("write_past_the_end", 2, "guard-written", "WRITES_PAST_END"),
        fault("output_left_unwritten", 2, "unwritten", "SKIPS_LAST_ROW"),
        fault("output_read_before_written", 2, "reads-poison", "READS_OUTPUT"),
        fault("workspace_trusted", 2, "stale-state", "TRUSTS_WORKSPACE"),
        fault("order_follows_batch", 2, "batch-variant", "ORDER_BY_BATCH"),
        fault("discarded_read_past_the_end", 2, "out-of-bounds", "READS_AHEAD", needs=TO_TOUCH_A_PAGE),
    ],
)(row_sum)


@kg.kernel(
    ref.row_sum(dtype="f32"),
    source=SOURCES,
    options=["-DSPLIT_SUM"],
    served=[{"rows": 64, "n": 64}],
    dims={"rows": only(64)},
    controls=[fault("atomic_sum", 2, "unrepeatable", "ATOMIC")],
)
def split_sum(image: Any, x: Any, y: Any, rows: int, n: int) -> None:
    """Add the parts in another order at each launch, since on one core a scheduler might never vary it."""
    image.clear[rows, 1](y)
    image.add_parts[rows * _PARTS, 1](x, y, n, next(_turns) % _PARTS)


@kg.kernel(
    ref.row_sum(dtype="f32", dtypes={"y": "bf16"}),
    source=SOURCES,
    options=["-DSPLIT_SUM"],
    served=[{"rows": 2, "n": 40}],
    dims={"rows": only(2)},
    controls=[fault("atomic_sum_behind_16_bits", 2, "unrepeatable", "ATOMIC")],
)
def narrowed_split_sum(image: Any, scratch: Any, x: Any, y: Any, rows: int, n: int) -> None:
    """Round the sum to 16 bits. In so few outputs that hides its order, except on values that cancel."""
    total = scratch(4 * rows)
    split_sum(image, x, total, rows, n)
    image.narrow[rows, 1](total, y)


@kg.kernel(
    ref.row_sum(dtype="f32"),
    source=SOURCES,
    options=["-DSTAGED_SUM"],
    served=[{"rows": 2, "n": 64}],
    controls=[
        fault("barrier_left_out", 2, "race", "LACKS_BARRIER"),
        fault("barrier_of_other_lanes", 2, "race", "MISNAMES_LANES", "cuda"),
        fault("shared_slot_never_written", 2, "uninitialised", "LEAVES_A_SLOT", "opencl"),
    ],
)
def sanitized_sum(image: Any, x: Any, y: Any, rows: int, n: int) -> None:
    image.staged_sum[rows, n, 4 * n](x, y, n)


@kg.kernel(
    ref.row_sum(dtype="f32"),
    source=SOURCES,
    options=["-DSTAGED_SUM"],
    served=[{"rows": 2, "n": 64}],
    dims={"rows": only(2)},
    controls=[fault("shared_slot_trusted", 2, "reads-poison", "LEAVES_A_SLOT", needs=TO_READ_SHARED_POISON)],
)
def shared_sum(image: Any, x: Any, y: Any, rows: int, n: int) -> None:
    sanitized_sum(image, x, y, rows, n)


@kg.kernel(
    ref.row_sum(dtype="f32"),
    source="opencl.cl",
    options=["-DRELAYED_SUM"],
    served=[{"rows": 2, "n": 64}],
    dims={"rows": only(2)},
    controls=[fault("barrier_hidden_by_order", 2, "order-dependent", "LACKS_BARRIER", needs=[Capability.FIXED_ORDER])],
)
def relayed_sum(image: Any, x: Any, y: Any, rows: int, n: int) -> None:
    image.relayed_sum[rows, 2](x, y, n)


@kg.kernel(
    ref.row_sum(dtype="f32"),
    source="local_memory.cl",
    backends=["opencl"],
    served=[{"rows": 2, "n": 8}],
    dims={"rows": only(2)},
    controls=[
        fault("local_tile_reused", 2, "race", "LACKS_BARRIER", needs=TO_RUN_OCLGRIND),
        fault("read_past_local_memory", 2, "out-of-bounds", "READS_PAST_TILE", needs=TO_RUN_OCLGRIND),
        fault("read_past_a_private_array", 2, "out-of-bounds", "READS_PAST_ARRAY", needs=TO_RUN_OCLGRIND),
        fault("read_into_padding", 2, "out-of-bounds", "READS_PAST_OPERAND", needs=TO_RUN_OCLGRIND),
    ],
)
def tiled_sum(image: Any, x: Any, y: Any, rows: int, n: int) -> None:
    image.tiled_sum[rows, 4, 16](x, y, n)


@kg.kernel(
    ref.row_sum(dtype="f32"),
    source="hand_over.cl",
    backends=["opencl"],
    served=[{"rows": 1, "n": 2}],
    controls=[fault("ticket_with_no_fence", 2, "race", "LACKS_FENCE", needs=TO_HAND_OVER)],
)
def sum_by_last_group(image: Any, scratch: Any, x: Any, y: Any) -> None:
    work = scratch(12)
    image.clear[1, 1](work)
    image.join[2, 1](x, y, work)


@kg.kernel(
    ref.row_sum(dtype="f32"),
    source="sub_groups.cl",
    backends=["opencl"],
    served=[{"rows": 2, "n": 64}],
    dims={"rows": only(2)},
    controls=[
        fault(
            "barrier_between_sub_groups", 2, "order-dependent", "LACKS_BARRIER", needs=[Capability.VECTOR_SUB_GROUPS]
        ),
        fault(
            "overrun_by_a_sub_group",
            2,
            "out-of-bounds",
            "READS_PAST_SLOT",
            needs=[Capability.VECTOR_SUB_GROUPS, *TO_RUN_OCLGRIND],
        ),
    ],
)
def sum_of_sub_groups(image: Any, x: Any, y: Any, rows: int, n: int) -> None:
    image.relayed_sum[rows, 16](x, y, n)
