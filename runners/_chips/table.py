"""The chip table: a record type for each backend, and the reader of the rows in chips.toml and in a project's settings.

A row either starts from the chip that `like` names, or gives `backend` and every field. A CUDA row of the second kind
may leave out `large_cluster_groups`, `tensor_maps`, `cores` and `fewest_cores`, which then come from the latest
built-in chip that is no later than its target.

A row with the name of a built-in chip replaces ours. For example, `sm_90` with `like = "sm_90"` and
`fewest_cores = 132` leaves out the cards that are smaller than an H100 SXM. Any other row that is like `sm_90` then
starts from the replacement, whichever of the two comes first in the file.

A core is an SM, a compute unit (on RDNA, a work-group processor) or an Xe-core. The fields are these:

- `target` is what compilers call the chip. By default it is the chip's name if that reads like a target, or else that
  of `like`. `also_runs` lists other targets whose code it loads.
- `threads` and `threads_by_axis` give the largest group, and `groups_by_axis` the largest grid. `grid_threads` is the
  most threads along one axis of the grid.
- `shared_bytes` is a group's shared memory once opted in, and `static_shared_bytes` how much of that may be static.
- `cluster_groups` is the largest cluster, or 1 without clusters. `large_cluster_groups` is the largest for a kernel
  that opts into a non-portable size. `tensor_maps` is true if the chip has TMA.
- On CUDA, `cores` and `fewest_cores` are the SMs of a usual card and of the smallest.
- `thread_registers` and `core_registers` count 32-bit registers, and a warp gets them in multiples of `register_unit`.
- `sub_groups` lists the sizes of a wave or a sub-group.
- `grf_modes` lists Intel's register modes, and `large_grf_sub_group` is the widest sub-group above 128 GRF.
- On Intel, `cores`, `eus_per_core` and `threads_per_eu` give the full chip at 128 GRF, and `pci_ids` its cards.
- `pipeline_threads` is the group that any Metal pipeline takes, whatever its registers.

The other fields change only the occupancy, so they can fail only a cooperative launch:

- `core_shared_bytes`, `core_warps`, `core_groups` and `core_barriers` (0 for no limit) are what one core holds.
- A group gets shared memory in multiples of `shared_unit`, and the driver takes `reserved_shared_bytes` in each.
"""

import dataclasses
import functools
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from kernelgate.runners._api.device import Triple

FILE = Path(__file__).with_name("chips.toml")
_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
_MAY_BE_ZERO = ("reserved_shared_bytes", "core_barriers")
# A row that leaves these out gets those of the nearest built-in chip.
_OPTIONAL_CUDA_FIELDS = ("large_cluster_groups", "tensor_maps", "cores", "fewest_cores")
_LARGEST = (1 << 53) - 1


class ChipError(Exception):
    """A chip is unknown, or its row is wrong."""


@dataclass(frozen=True)
class Chip:
    """The limits that every backend's chips have. `target` is what compilers call it."""

    backend: ClassVar[str]
    #: The names that are targets of this backend.
    targets: ClassVar[re.Pattern[str]]

    name: str
    target: str
    threads: int
    threads_by_axis: Triple
    groups_by_axis: Triple
    shared_bytes: int


@dataclass(frozen=True)
class WarpChip(Chip):
    """A chip whose core shares one pool of registers among its warps."""

    shared_unit: int
    thread_registers: int
    register_unit: int
    core_registers: int
    core_shared_bytes: int
    core_warps: int


@dataclass(frozen=True)
class CudaChip(WarpChip):
    backend = "cuda"
    targets = re.compile(r"sm_[1-9][0-9]{1,2}")

    static_shared_bytes: int
    reserved_shared_bytes: int
    cluster_groups: int
    core_groups: int
    core_barriers: int
    large_cluster_groups: int
    tensor_maps: bool
    cores: int
    fewest_cores: int

    @property
    def capability(self) -> int:
        """Its compute capability: 90 for sm_90."""
        return _capability(self.target)


@dataclass(frozen=True)
class HipChip(WarpChip):
    backend = "hip"
    targets = re.compile(r"gfx[0-9a-f]{3,4}")

    also_runs: tuple[str, ...]
    grid_threads: int
    sub_groups: tuple[int, ...]


@dataclass(frozen=True)
class XpuChip(Chip):
    backend = "xpu"
    targets = re.compile(r"dg[12]|pvc|bmg(-g[0-9]+)?|tgllp|rkl|(adl|mtl|arl|lnl|ptl)(-[a-z])?|intel-[0-9.]+")

    also_runs: tuple[str, ...]
    sub_groups: tuple[int, ...]
    grf_modes: tuple[int, ...]
    large_grf_sub_group: int
    core_shared_bytes: int
    eus_per_core: int
    threads_per_eu: int
    cores: int
    pci_ids: tuple[int, ...]


@dataclass(frozen=True)
class MetalChip(Chip):
    backend = "metal"
    targets = re.compile(r"m[0-9]+")

    pipeline_threads: int


_CHIP_TYPES: dict[str, type[Chip]] = {kind.backend: kind for kind in (CudaChip, HipChip, XpuChip, MetalChip)}


@functools.cache
def built_in() -> Mapping[str, Chip]:
    """Return the chips of chips.toml, by name."""
    chips: dict[str, Chip] = {}
    for name, row in tomllib.loads(FILE.read_text())["chip"].items():
        chips[name] = read_row(name, {key: value for key, value in row.items() if key != "sources"}, chips)
    return chips


@functools.cache
def implied_options(target: str) -> Mapping[str, Any]:
    """Return the options of an op that a target's matrix units imply."""
    row = tomllib.loads(FILE.read_text())["implied"].get(target, {})
    return {key: value for key, value in row.items() if key != "sources"}


def find(name: str, known: Mapping[str, Chip]) -> Chip:
    """Return the chip of that name, in any case, or raise a `ChipError` that suggests what to write."""
    lowered = name.lower()
    if lowered in known:
        return known[lowered]
    meant = re.sub(r"^(sm|compute)_?(\d+)[af]?$", r"sm_\2", lowered.partition(":")[0]).removeprefix("apple-")
    hint = f"write {meant}" if meant in known else f"the chips are {', '.join(known)}, and a project may add its own"
    raise ChipError(f"the chip {name!r} is unknown; {hint}")


def read_row(name: str, row: Any, known: Mapping[str, Chip]) -> Chip:
    """Build a chip from its TOML table, or raise `ChipError`.

    A field is in the row, or comes from the `known` chip that `like` names. Only CUDA has optional fields.
    """
    if not _NAME.fullmatch(name):
        raise ChipError("a chip's name has up to 64 small letters, digits and `_.-`")
    if not isinstance(row, dict):
        raise ChipError("it must be a table")
    given = dict(row)
    like = find(_text("like", given.pop("like")), known) if "like" in given else None
    backend = _text("backend", given.pop("backend", like.backend if like else ""))
    if backend not in _CHIP_TYPES:
        raise ChipError(f"it needs `like`, or a `backend` out of {', '.join(_CHIP_TYPES)}")
    if like and like.backend != backend:
        raise ChipError(f"its backend is {backend}, and that of {like.name} is {like.backend}")
    kind = _CHIP_TYPES[backend]
    types = {field.name: field.type for field in dataclasses.fields(kind) if field.name != "name"}
    values = dataclasses.asdict(like) if like else {}
    if kind.targets.fullmatch(name) or kind is MetalChip:
        values["target"] = name
    for key, value in given.items():
        if key not in types or (key == "target" and kind is MetalChip):
            raise ChipError(f"a {backend} chip has no field {key!r}; it has {', '.join(types)}")
        values[key] = _value(key, value, types[key])
    if kind is CudaChip and not values.keys() >= set(_OPTIONAL_CUDA_FIELDS):
        nearest = _nearest_cuda_chip(values.get("target", ""))
        values = {key: getattr(nearest, key) for key in _OPTIONAL_CUDA_FIELDS} | values
    if missing := [key for key in types if key not in values]:
        raise ChipError(f"it lacks {', '.join(missing)}; give them, or start from another chip with `like`")
    if kind is not MetalChip and not kind.targets.fullmatch(values["target"]):
        example = next(chip.target for chip in built_in().values() if chip.backend == backend)
        raise ChipError(f"its target is {values['target']!r}; a {backend} target reads like {example}")
    values["name"] = name
    return kind(**values)


def _capability(target: str) -> int:
    return int(re.sub(r"\D", "", target)[:3] or 0)


def _nearest_cuda_chip(target: str) -> CudaChip:
    """Return the latest built-in chip that is no later than a target, or else the first."""
    chips = [chip for chip in built_in().values() if isinstance(chip, CudaChip)]
    return next((chip for chip in reversed(chips) if chip.capability <= _capability(target)), chips[0])


def _value(key: str, value: Any, kind: Any) -> Any:
    """Check a TOML value against its field's type, and return it as that type."""
    if kind is str:
        return _text(key, value)
    if kind is int:
        return _number(key, value)
    if kind is bool:
        if not isinstance(value, bool):
            raise ChipError(f"{key} takes true or false, not {value!r:.80}")
        return value
    if kind == tuple[str, ...] and isinstance(value, list):
        return tuple(_text(key, item) for item in value)
    if not isinstance(value, list) or not value or (kind == Triple and len(value) != 3):
        wanted = "a list of three numbers" if kind == Triple else "a list"
        raise ChipError(f"{key} must be {wanted}, not {value!r:.80}")
    return tuple(_number(key, item) for item in value)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ChipError(f"{key} takes text, not {value!r:.80}")
    return value


def _number(key: str, value: Any) -> int:
    least = 0 if key in _MAY_BE_ZERO else 1
    if type(value) is not int:
        raise ChipError(f"{key} takes integers, not {value!r:.80}")
    if not least <= value <= _LARGEST:
        raise ChipError(f"{key} takes numbers from {least} to 2^53 - 1")
    return value
