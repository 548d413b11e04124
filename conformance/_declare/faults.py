"""A control's planted fault, and what a device and a check must have for it to show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from kernelgate.runners._api.device import Capability


class CheckFeature(Enum):
    """Something that only some checks have. A control that needs one goes only with those."""

    #: The check runs in a worker process, which a control may kill.
    WORKER = auto()
    #: Gate 4 tries one-hot rows on this kernel.
    ONE_HOT_ROWS = auto()
    #: The kernel's code names `torch.compile`.
    TORCH_COMPILE = auto()
    #: Gate 2 may run this kernel in Oclgrind.
    RACE_CHECK = auto()
    OPENCL_ATOMICS = auto()
    #: The kernel's code may have asynchronous copies or dependent launches.
    ASYNCHRONOUS_WORK = auto()
    #: The library runner's controls can be had for this host.
    CONTROL_LIBRARY = auto()
    #: Gate 3 may try this kernel at a size past the served ones.
    OVERSIZED = auto()
    TARGET_CHIPS = auto()
    #: The project sets `unlaunched = "error"`.
    UNLAUNCHED_IS_ERROR = auto()


Need = Capability | CheckFeature


@dataclass(frozen=True)
class ChipFault:
    """The part of an injected fault that lies in a chip or an image, and not in the source or the launcher."""

    #: The rule of the chip that the fault must break. Several rules share one reason code.
    rule: str | None = None
    #: For a fault that no compiler will build: the fields to replace in each kernel's resource usage, and in the chip.
    usage: Mapping[str, Any] = field(default_factory=dict)
    row: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it takes the image that we ship, even where a compiler could build one.
    needs_prebuilt_image: bool = False
    has_prebuilt_image: bool = True


@dataclass(frozen=True)
class InjectedFault:
    """What `kg.plant` returns: a control's fault, and the gate and reason that must detect it."""

    name: str
    gate: str
    reason: str
    edit: tuple[str, str] | None = None
    options: tuple[str, ...] = ()
    launcher: Callable[..., Any] | None = None
    backend: str | None = None
    setup: Callable[..., Any] | None = None
    #: What the device and the check must have for the fault to show. A user's own control always runs.
    needs: frozenset[Need] = frozenset()
    chip: ChipFault = field(default_factory=ChipFault)
