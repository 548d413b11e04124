"""Test the L invariants on a user's layout of the memory region that peers write to."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

from hypothesis import strategies

from kernelgate._declare.options import Refused
from kernelgate._ranks.fabric.search import NO_ANSWER, Design, InvariantTest, MisuseError, Violations, call
from kernelgate.runners._api.limits import round_up

_PAGE, _LINE, _SLOTS, _MOST_STRIPES = 4096, 128, 2, 2
_PARTS = ("receive", "flags", "send", "control")
_MOST_CAP = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Region:
    """One rank's region, in bytes. `cap` is the largest shard that the rank will send through it.

    Each part is (offset, size). `slot_offsets` and `flag_offsets` list every receive slot and every flag, from the
    start of its part.
    """

    size: int
    cap: int
    receive: tuple[int, int]
    flags: tuple[int, int]
    send: tuple[int, int]
    control: tuple[int, int]
    slot_offsets: Sequence[int]
    flag_offsets: Sequence[int]


def layout_test(design: Design) -> InvariantTest:
    """Return the test of a design's layout. A case is the cap that each rank offers."""
    worlds, caps = sorted(design.worlds), strategies.integers(1, _MOST_CAP)
    known = [[cap] * world for world in worlds for cap in (_PAGE, _PAGE + 16)]
    # 511 KiB and 512 KiB share a slot size, and 256 KiB has another.
    for world, low, index in itertools.product(worlds, (511 << 10, 256 << 10), (0, 1, -1)):
        known.append([low if rank == index % world else 512 << 10 for rank in range(world)])

    def offers(world: int) -> strategies.SearchStrategy[list[int]]:
        return caps.map(lambda cap: [cap] * world) | strategies.lists(caps, min_size=world, max_size=world)

    cases = strategies.one_of([offers(world) for world in worlds]).map(lambda caps: [round_up(cap, 16) for cap in caps])
    return InvariantTest(("L1", "L2", "L3", "L4"), known, cases, functools.partial(_violations, design))


def _region(design: Design, rank: int, caps: list[int]) -> Region | None:
    """Call the user's layout function for one rank, and return its region, or None if it refuses."""
    assert design.layout
    try:
        region = call("layout", design.layout, rank, list(caps), expected=(Refused,))
    except Refused:
        return None
    try:
        if not isinstance(region, Region):
            raise TypeError(f"it is a {type(region).__name__}")
        fields = {name: tuple(map(operator.index, getattr(region, name))) for name in _PARTS}
        if any(len(part) != 2 for part in fields.values()):
            raise TypeError("a part is not (offset, size)")
        fields |= {name: tuple(map(operator.index, getattr(region, name))) for name in ("slot_offsets", "flag_offsets")}
        return Region(size=operator.index(region.size), cap=operator.index(region.cap), **fields)  # type: ignore[arg-type]
    except TypeError as error:
        raise MisuseError(f"layout({rank}, {caps}) must return a Region of integers: {error}") from None


def _violations(design: Design, caps: list[int]) -> Violations:
    world = len(caps)
    case = f"at world {world} with " + (f"caps {caps}" if len(set(caps)) > 1 else f"a cap of {caps[0]}")
    regions = [_region(design, rank, caps) for rank in range(world)]
    made = {rank: region for rank, region in enumerate(regions) if region}
    if not made:
        yield NO_ANSWER
    # All ranks may refuse together, but only if their caps differ.
    if len(made) < world and (made or len(set(caps)) == 1):
        others = f"rank {min(made)} does not" if made else "all ranks offer the same"
        yield "L1", f"{case}, rank {regions.index(None)} refuses, though {others}"
    for (first, ours), (rank, theirs) in itertools.pairwise(made.items()):
        for name in (field.name for field in dataclasses.fields(Region) if field.name != "cap"):
            a, b = getattr(ours, name), getattr(theirs, name)
            if a != b:
                yield "L1", f"{case}, {name} is {a} on rank {first} and {b} on rank {rank}, and neither refuses"
    for rank, region in made.items():
        if region.cap != min(caps):
            yield "L4", f"{case}, rank {rank} uses a cap of {region.cap}; the smallest on offer is {min(caps)}"
    for region in set(made.values()):
        yield from (("L2", f"{case}, {fault}") for fault in _overlaps(region, world))
        yield from (("L3", f"{case}, {fault}") for fault in _gaps(region, world))


def _collisions(spans: Iterable[tuple[int, int, str]], size: int, container: str) -> Iterator[str]:
    """Describe each span that leaves its container or overlaps the next. A span is a start, a length and a name."""
    ordered = sorted(spans)
    for start, length, name in ordered:
        if start < 0 or length <= 0 or start + length > size:
            yield f"{name} takes {length} bytes from {start}, and {container} has {size}"
    for (start, length, name), (following, _, other) in itertools.pairwise(ordered):
        if start + length > following:
            yield f"{name} ends at {start + length}, and overlaps {other}, which starts at {following}"


def _overlaps(region: Region, world: int) -> Iterator[str]:
    """Describe how a region breaks L2: something is missing, overlaps, or lies outside it."""
    slot, slots, flags = round_up(region.cap, _PAGE), len(region.slot_offsets), len(region.flag_offsets)
    parts: dict[str, tuple[int, int]] = {name: getattr(region, name) for name in _PARTS}
    yield from _collisions(((*part, name) for name, part in parts.items()), region.size, "the region")
    if slots not in (_SLOTS * (world - 1), _SLOTS * world):
        yield f"there are {slots} receive slots; {world - 1} peers need {_SLOTS * (world - 1)}"
    if flags not in (slots, _MOST_STRIPES * slots):
        yield f"there are {flags} flags; {slots} slots need one for each of one or two stripes"
    for kind, offsets, length, part in (
        ("slot", region.slot_offsets, slot, "receive"),
        ("flag", region.flag_offsets, _LINE, "flags"),
    ):
        spans = ((offset, length, f"{kind} {index}") for index, offset in enumerate(offsets))
        yield from _collisions(spans, parts[part][1], f"the {part} part")
    if region.send[1] < _SLOTS * slot:
        yield f"send has {region.send[1]} bytes, and two slots take {_SLOTS * slot}"


def _gaps(region: Region, world: int) -> Iterator[str]:
    """Describe how a region breaks L3. Padding to a power of two, up to a page, explains a gap."""
    slot, slots = round_up(region.cap, _PAGE), len(region.slot_offsets)
    needs = (slots * slot, slots * _MOST_STRIPES * _LINE, _SLOTS * slot, _LINE)
    parts = sorted((getattr(region, name)[0], need, name) for name, need in zip(_PARTS, needs, strict=True))
    end = 0
    for start, need, name in (*parts, (region.size, 0, "the region's end")):
        if start > end and start not in {round_up(end, 1 << bits) for bits in range(_PAGE.bit_length())}:
            yield f"{start - end} bytes before {name} hold nothing, and are no alignment"
        end = start + need
    if world == 2:
        flags = _SLOTS * _MOST_STRIPES * _LINE
        original = (0, 2 * slot, 2 * slot + flags, 4 * slot + flags, 4 * slot + flags + _LINE)
        offsets = (*(getattr(region, name)[0] for name in _PARTS), region.size)
        for name, offset, wanted in zip((*_PARTS, "the region's end"), offsets, original, strict=True):
            if offset != wanted:
                yield f"{name} is at {offset}, and at {wanted} in the original two-rank layout"
