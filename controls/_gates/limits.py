"""Gate 5's controls. The baseline asks for all that the device has, and each fault for a little more."""

from dataclasses import replace
from functools import partial
from typing import Any

import kernelgate as kg
from kernelgate import references as ref
from kernelgate._declare.faults import CheckFeature, ChipFault
from kernelgate.controls._gates.baselines import SOURCES, fault
from kernelgate.controls._shared import needing, only
from kernelgate.runners._api.device import Capability

# NVIDIA's OpenCL keeps a few bytes of local memory for itself.
_RESERVED_BYTES = 16
_LAST_LINE = '#include "subjects.h"'


def _staged_sum(
    image: Any,
    device: Any,
    x: Any,
    y: Any,
    rows: int,
    n: int,
    more_threads: int = 0,
    more_bytes: int = 0,
    fewer_groups: int = 0,
) -> None:
    shared_bytes = device.max_shared_bytes - _RESERVED_BYTES + more_bytes
    image.staged_sum[rows - fewer_groups, device.max_threads + more_threads, shared_bytes](x, y, n)


def _with_attributes(image: Any, device: Any, x: Any, y: Any, n: int, attributes: dict[str, Any]) -> None:
    """Launch one group more than there are multiprocessors, each with all of one's shared memory."""
    groups, shared_bytes = device.multiprocessors + 1, device.max_shared_bytes - _RESERVED_BYTES
    image.staged_sum[groups, 32, shared_bytes](x, y, n, **attributes)


def _attribute_fault(name: str, reason: str, **attributes: Any) -> Any:
    return kg.plant(name, 5, reason, launcher=partial(_with_attributes, attributes=attributes), backend="cuda")


def _on_card(name: str, reason: str, **fault: Any) -> Any:
    """Declare a control for an Intel card. No card can be made to differ, so its `row` or an image's `usage` does."""
    control = replace(kg.plant(name, 5, reason, launcher=_staged_sum), chip=ChipFault(**fault))
    return needing(control, [Capability.INTEL_CARD, Capability.KNOWN_CHIP])


def _misrecorded(name: str, **entry: int) -> Any:
    """Declare a control for a Mac, whose `pipelines=` is taken to have this entry."""
    return replace(
        kg.plant(name, 5, "image-mismatch", launcher=_staged_sum, backend="metal"), chip=ChipFault(usage=entry)
    )


kg.kernel(
    ref.row_sum(dtype="f32"),
    name="staged_sum",
    source=SOURCES,
    options=["-DSTAGED_SUM"],
    served=[{"rows": 1, "n": 64}],
    dims={"rows": only(1)},
    controls=[
        kg.plant("too_many_threads", 5, "threads", launcher=partial(_staged_sum, more_threads=1)),
        kg.plant(
            "too_much_shared_memory", 5, "shared-memory", launcher=partial(_staged_sum, more_bytes=_RESERVED_BYTES + 1)
        ),
        kg.plant("no_groups", 5, "grid", launcher=partial(_staged_sum, fewer_groups=1)),
        fault("too_many_registers", 5, "registers", "HOARDS_REGISTERS", "cuda"),
        _attribute_fault("too_large_a_cluster", "cluster", cluster=64),
        _attribute_fault("too_large_a_cooperative_grid", "cooperative", cooperative=True),
        kg.plant("box_of_12_bytes", 5, "tensor-map", launcher=lambda x: kg.tensor_map(x, (1, 3)), backend="cuda"),
        fault("wrong_group_size", 5, "group-size", "REQUIRES_OTHER_SIZE", "opencl"),
        fault("other_group_size", 5, "group-size", "REQUIRES_OTHER_SIZE", "xpu"),
        _on_card("card_of_another_pci_id", "card-mismatch", row={"pci_ids": (0,)}),
        _on_card("card_with_more_cores", "card-mismatch", row={"cores": 0}),
        _on_card("card_with_other_eus", "card-mismatch", row={"eus_per_core": 3}),
        _on_card("card_with_other_threads", "card-mismatch", row={"threads_per_eu": 3}),
        _on_card("image_of_another_sub_group", "image-mismatch", usage={"sub_group": 3}),
        _on_card("image_with_other_slm", "image-mismatch", usage={"shared_bytes": 3}),
        _on_card("image_with_fewer_spills", "image-mismatch", usage={"spill_bytes": -1}),
        _on_card("image_with_no_arguments", "image-mismatch", usage={"parameters": ()}),
        _misrecorded("pipeline_with_more_threads", max_threads=1 << 20),
        _misrecorded("pipeline_with_less_memory", shared_bytes=-1),
        needing(
            kg.plant("spare_kernel", 5, "unlaunched", edit=(_LAST_LINE, f"{_LAST_LINE}\nKERNEL spare() {{}}")),
            [CheckFeature.UNLAUNCHED_IS_ERROR],
        ),
    ],
)(_staged_sum)
