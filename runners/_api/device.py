"""What a runner's driver implements: a device, its memory, and the images and functions that it loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kernelgate.references._formats import Array
from kernelgate.runners._api.rows import Rows
from kernelgate.runners._api.scheduler import Original, Scheduler
from kernelgate.runners._api.tensor_maps import TensorMap
from kernelgate.runners._sources.sources import Source

Triple = tuple[int, int, int]
#: Takes a 16-bit word and a size. It leaves the word all over the shared memory of a next launch of that size.
SharedPoison = Callable[[int, int], None]
ParameterKind = Literal[
    "pointer", "local", "signed", "unsigned", "integer", "float", "bfloat", "bool", "struct", "bytes"
]

MOST_GUARD_BYTES = 1 << 18
#: The largest cluster that CUDA launches without an opt-in.
PORTABLE_CLUSTER_GROUPS = 8


class Capability(Enum):
    """Something that only some devices can do. A control that needs one runs only on those."""

    UNMAPPED_PAGES = auto()
    #: Shared memory keeps a poison from one launch to the next.
    SHARED_POISON = auto()
    #: Work-items always run in ascending order, so a second build can reverse that order.
    FIXED_ORDER = auto()
    #: Work-items run side by side in vectors. A sub-group is one vector, and lies along the first axis.
    VECTOR_SUB_GROUPS = auto()
    #: It has a `Scheduler`.
    SCHEDULES = auto()
    #: It can hear of the launches that C++ makes under PyTorch, as no profiler is in the way.
    NATIVE_LAUNCHES = auto()
    #: It has `cp.async`.
    ASYNC_COPIES = auto()
    #: It has dependent launches and bulk copies.
    HOPPER = auto()
    #: It tells which chip it is.
    KNOWN_CHIP = auto()
    #: It is an Intel GPU, whose driver describes the card and each loaded kernel.
    INTEL_CARD = auto()


@dataclass(frozen=True)
class Geometry:
    """The sizes of one launch, and on CUDA its attributes. `shared_bytes` is its dynamic shared memory."""

    groups: Triple
    threads: Triple
    shared_bytes: int
    #: The groups in a cluster, where the launch sets more than one.
    cluster: Triple | None = None
    is_cooperative: bool = False
    #: Whether it may start before the launch in front of it has ended.
    is_dependent: bool = False
    #: Whether its kernel has opted into clusters of a non-portable size.
    allows_large_cluster: bool = False

    @property
    def has_attributes(self) -> bool:
        return self.cluster is not None or self.is_cooperative or self.is_dependent


@dataclass(frozen=True)
class Limits:
    """What a device allows one launch. Registers are known only where the driver tells."""

    threads: int
    threads_by_axis: Triple
    groups_by_axis: Triple
    shared_bytes: int
    registers: int | None = None
    has_tensor_maps: bool = False
    #: The threads of all groups along one axis, where that has a limit of its own.
    grid_threads: int | None = None


@dataclass(frozen=True)
class Room:
    """What a device or a chip offers the attributes of one launch of one kernel."""

    cluster_groups: int
    #: The cluster that the kernel's source demands.
    compiled_cluster: Triple | None = None
    #: How many of its groups can be resident at once, if that is known, and on how many multiprocessors.
    resident_groups: int | None = None
    cores: int = 0


@dataclass(frozen=True)
class Resources:
    """What the compiler gave one function."""

    max_threads: int
    shared_bytes: int
    spill_bytes: int
    registers: int | None = None
    required_threads: Triple | None = None


@dataclass(frozen=True)
class Traced:
    """One launch, as far as limits concern it."""

    name: str
    geometry: Geometry
    resources: Resources
    #: What the device at hand offers it, if it has attributes or its kernel has clusters.
    room: Room | None = None


@dataclass(frozen=True)
class Parameter:
    """A function's parameter. An "integer" may be signed or not; of "bytes", only the size is known."""

    name: str
    kind: ParameterKind
    size: int
    #: Whether it is passed by reference, and so takes a buffer of such values as well as one value.
    takes_pointer: bool = False


@dataclass(frozen=True)
class DeviceInfo:
    """What a launcher sees as `device`, and a receipt records."""

    backend: str
    runner: str
    name: str
    driver: str
    compiler: str
    max_threads: int
    max_shared_bytes: int
    has_unmapped_pages: bool = False
    #: The target that its code is compiled for, such as "sm_90", if the device tells.
    chip: str | None = None
    #: A CUDA device's multiprocessors, by which a launcher sizes a cooperative grid.
    multiprocessors: int | None = None


class Placement(Enum):
    """Where a buffer lies between unmapped pages, on devices that have them."""

    GUARDED = "between guard zones"
    AT_END = "right before an unmapped page"
    AT_START = "right after an unmapped page"


class Block(ABC):
    """`nbytes` of device memory, with guard zones of `before` and `after` bytes. Offset 0 is the data's first byte."""

    before: int
    nbytes: int
    after: int
    #: The address of offset 0, on a device whose memory has addresses.
    address: int | None = None

    @abstractmethod
    def write(self, offset: int, data: Array) -> None:
        """Copy bytes from the host."""

    @abstractmethod
    def fill_words(self, offset: int, count: int, word: int) -> None:
        """Repeat a 16-bit word, from an even offset."""

    @abstractmethod
    def read(self, offset: int, nbytes: int) -> Array:
        """Return bytes, which may be a view that the next launch changes."""


#: A block, and host memory for all of it, guards included.
Mirror = tuple[Block, Array]


class Mirrors(ABC):
    """Copies a GPU's small blocks whole, since there each call and each wait costs more than their bytes do."""

    @abstractmethod
    def memory_for(self, block: Block) -> Array:
        """Return host memory for one launch's copy of a block."""

    @abstractmethod
    def send(self, mirrors: Sequence[Mirror]) -> None:
        """Queue the copies to the device."""

    @abstractmethod
    def fetch(self, mirrors: Sequence[Mirror]) -> Callable[[], None]:
        """Queue the copies back, and return a function that waits for them and for all that was queued before.

        That function raises `DeviceLostError` if the device was lost before the copies ended.
        """


class Address(int):
    """An integer that is known to be a pointer, so that it needs no type in a call. An offset from it is one too."""

    def __add__(self, nbytes: int) -> "Address":
        return Address(int(self) + nbytes.__index__())

    __radd__ = __add__


@dataclass(frozen=True)
class Pointer:
    """A byte offset into a block. While launches are only being traced, there is no block."""

    block: Block | None
    offset: int = 0

    def at(self, nbytes: int) -> "Pointer":
        """Return this pointer, moved by a number of bytes."""
        return Pointer(self.block, self.offset + nbytes.__index__())

    @property
    def ptr(self) -> Address:
        """The address, for structs, tensor maps and ctypes."""
        if self.block is None:
            return Address(_TRACED_ADDRESS + self.offset)
        if self.block.address is None:
            raise TypeError("this backend's buffers have no addresses; pass the operand itself")
        return Address(self.block.address + self.offset)


# It is never read through. It is aligned and not null, since a launcher may dispatch on either.
_TRACED_ADDRESS = 1 << 40


@dataclass(frozen=True, kw_only=True)
class DeviceArray(Pointer):
    """An operand on the device, as a launcher sees it. `strides` are in elements."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)


@dataclass(frozen=True)
class Local:
    """OpenCL's local or Metal's threadgroup memory, as an argument."""

    nbytes: int


#: A checked argument of a launch. A number or a struct is its bytes, and None is a null pointer.
Argument = Pointer | Local | TensorMap | bytes | None


@dataclass(frozen=True)
class SubGroups:
    """A device splits a group into runs of so many work-items, and has these extensions for them."""

    size: int
    extensions: tuple[str, ...]


class Function(ABC):
    """A kernel of a loaded image."""

    name: str
    #: None where an image does not tell. Such a function is traced, and never launched.
    parameters: Sequence[Parameter] | None
    resources: Resources
    #: What a `Scheduler` needs of it, on a device that has one.
    original: Original | None = None

    def sub_groups(self, threads: Triple) -> SubGroups | None:
        """Describe the sub-groups of a group of this size, where the driver tells."""
        return None

    @abstractmethod
    def launch(self, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        """Start one launch, whose sizes and arguments have been checked."""

    def room_for(self, geometry: Geometry) -> Room | None:
        """Ask the device about a launch's attributes and its kernel's clusters. None if it has neither.

        The launch must be within the device's other limits.
        """
        return None

    def with_code(self, handle: int) -> "Function":
        """Return this function with the code of its second build."""
        raise NotImplementedError


class Image(ABC):
    """One source, compiled and loaded."""

    #: The SHA-256 of each binary loaded so far, by a name that is unique within the source.
    digests: dict[str, str]
    #: The binaries themselves, if it keeps them. Without them, no mutant is found to have the same code.
    binaries: Sequence[bytes] = ()
    #: What the code may assume of a buffer's address, or 1 if only its element type.
    alignment: int = 128

    @abstractmethod
    def names(self) -> list[str]:
        """List its kernels."""

    @abstractmethod
    def function(self, name: str) -> Function | None:
        """Find a kernel by the name that a launcher wrote."""

    def listed_name(self, function: Function) -> str:
        """Return what `names` calls a function, which a launcher may have spelt in another way."""
        return function.name


class Device(ABC):
    """An open device: its description, its limits and its memory."""

    info: DeviceInfo
    limits: Limits
    takes_any_offset = True
    #: Whether its buffers take the host's memory, as a CPU's do.
    uses_host_memory = False
    #: Those that `all_capabilities` cannot work out from the rest.
    capabilities: frozenset[Capability] = frozenset()
    #: On a device that should manage `poison_shared`, the cause and the remedy if that is None.
    why_no_poison = ""

    @abstractmethod
    def allocate(self, nbytes: int, placement: Placement, alignment: int, recycled: Block | None) -> Block:
        """Allocate a block. `recycled` is one that will not be used again, whose memory the new one may take."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all launches. Raises `DeviceLostError` if one left the device unusable."""

    def hold_launches(self) -> None:  # noqa: B027
        """Let the next launches start a moment later, so that several are queued before the first one runs."""

    def rows(self, block: Block, count: int) -> Rows | None:
        """View a block's data as `count` rows, if the device can copy and compare them in place."""
        return None

    @cached_property
    def mirrors(self) -> Mirrors | None:
        """What copies small blocks, if the device has a quicker way than `Block.write` and `Block.read`."""
        return None

    @cached_property
    def poison_shared(self) -> SharedPoison | None:
        """The function that poisons shared memory, if the device keeps that for the next launch."""
        return None

    def scheduler(self, cache: Path) -> Scheduler | None:
        """Make what runs kernels in other schedules, if the device can. Its builds stay loaded while it lives."""
        return None

    def leave_to_sanitizer(self) -> None:
        """Stop what would disturb a sanitizer that has this process to itself."""
        self.poison_shared = self.mirrors = None

    def all_capabilities(self) -> frozenset[Capability]:
        """Find all that it can do. This launches a kernel, to see whether shared memory keeps a poison."""
        found = {
            Capability.UNMAPPED_PAGES: self.info.has_unmapped_pages,
            Capability.SHARED_POISON: self.poison_shared is not None,
            Capability.KNOWN_CHIP: self.info.chip is not None,
        }
        return self.capabilities | {capability for capability, is_there in found.items() if is_there}


class ImageDevice(Device):
    """A device that compiles sources, or loads ready images."""

    @abstractmethod
    def load(self, source: Source, cache: Path) -> Image:
        """Compile and load a source. Raises `KernelFaultError` with the reason "compile-error"."""

    def lacks_feature_for(self, source: Source, cache: Path) -> bool:
        """Tell whether a source cannot be built here for want of an optional feature of its language."""
        return False


def guard_bytes(nbytes: int) -> int:
    """Size the guard of a block without unmapped pages: as large as the data, so that a stray row lands in it."""
    page = 4096
    return min(-(-max(nbytes, 1) // page) * page, MOST_GUARD_BYTES)
