"""NVIDIA's cubins. The format has no specification, so the tests compare this reader with ptxas and cuobjdump."""

import functools
import math
import struct
from collections.abc import Iterator

from kernelgate.runners._api.device import Parameter, Triple
from kernelgate.runners._images.elf import FUNCTION, Elf, Section
from kernelgate.runners._images.records import Usage

MACHINE = 190
_WARP = 32
# From this ELF ABI version on (CUDA 13, and Blackwell before it), the flags are laid out anew.
_NEW_ABI = 8
_OLD_SPECIFIC_FLAG, _NEW_SPECIFIC_FLAG = 0x800, 0x8
_SPECIFIC_TARGET = 0x09
# Bits of a symbol's `other` field.
_ENTRY, _SPACE, _SHARED = 0x10, 0xE0, 0x40
_RELOCATIONS = {".rel": "<12xI", ".rela": "<12xI8x"}
# The format of an .nv.info record that has a payload, and then the records' attributes.
_HAS_PAYLOAD = 4
_MAX_THREADS, _REQUIRED_THREADS, _FRAME, _STACK = 0x05, 0x10, 0x11, 0x12
_PARAMETER, _REGISTERS, _CLUSTER, _LARGE_PARAMETER, _BARRIERS = 0x17, 0x2F, 0x3D, 0x45, 0x4C
_MAX_CLUSTER_GROUPS = 0x3F
_UNKNOWN_STACK = 0xFFFFFFFF
# From sm_90 on, a linked kernel's shared section starts with the driver's own part.
_FIRST_RESERVING, RESERVED_SHARED_BYTES = 90, 1024


def chip(elf: Elf) -> str:
    """Return the target that a cubin was built for, such as "sm_80" or "sm_90a"."""
    if elf.abi_version < _NEW_ABI:
        specific = bool(elf.flags & _OLD_SPECIFIC_FLAG)
    else:
        sections = [section for section in elf.sections if section.name == ".nv.compat"]
        records = [record for data in elf.read_all(sections) for record in info_records(elf, data)]
        specific = bool(elf.flags & _NEW_SPECIFIC_FLAG) or (_SPECIFIC_TARGET, b"\1\0") in records
    suffix = "a" if specific else ""
    return f"sm_{sm_number(elf)}{suffix}"


def usages(elf: Elf) -> list[Usage]:
    """Return the resources of each kernel."""
    try:
        return list(_usages(elf))
    except (struct.error, IndexError):
        raise elf.span.error("it is corrupt: a record has the wrong size, or points outside its table") from None


def sm_number(elf: Elf) -> int:
    """Return the number of a cubin's target: 90 for sm_90a."""
    shift = 8 if elf.abi_version >= _NEW_ABI else 0
    return (elf.flags >> shift) & 0xFF


def reserves_shared(elf: Elf) -> bool:
    """Return whether each kernel's shared section starts with bytes that are reserved for the driver."""
    return sm_number(elf) >= _FIRST_RESERVING and not elf.is_relocatable


def _usages(elf: Elf) -> Iterator[Usage]:
    sections = {section.name: section for section in elf.sections}
    infos = [section for section in sections.values() if section.name.startswith(".nv.info")]
    info = {section.name: data for section, data in zip(infos, elf.read_all(infos), strict=True)}
    by_symbol: dict[tuple[int, int], int] = {}
    for attribute, payload in info_records(elf, info.get(".nv.info", b"")):
        if attribute in (_REGISTERS, _FRAME, _STACK):
            index, value = struct.unpack("<II", payload)
            by_symbol[attribute, index] = value
    reserves = reserves_shared(elf)
    for index, symbol in enumerate(elf.symbols):
        # A device function has a text section too.
        if not (symbol.type == FUNCTION and symbol.other & _ENTRY and symbol.section):
            continue
        name = symbol.name
        text, kernel_info = sections.get(f".text.{name}"), info.pop(f".nv.info.{name}", None)
        if text is None or kernel_info is None:
            raise elf.span.error(f"it is corrupt: the kernel {name[:200]} lacks its code or its .nv.info")
        # Without a record, the counts of registers and barriers are bits of the text section's header.
        registers = by_symbol.get((_REGISTERS, index), text.info >> 24)
        if not registers:
            raise elf.span.error(f"it is corrupt: the kernel {name[:200]} has no register count")
        records = list(info_records(elf, kernel_info))
        attributes = dict(records)
        stack = by_symbol.get((_STACK, index), _UNKNOWN_STACK)
        if stack == _UNKNOWN_STACK:
            stack = by_symbol.get((_FRAME, index), 0)
        bound = _triple(attributes.get(_MAX_THREADS))
        shared, local = (_size(sections.get(f".nv.{space}.{name}")) for space in ("shared", "local"))
        reserved = RESERVED_SHARED_BYTES if reserves and shared >= RESERVED_SHARED_BYTES else 0
        yield Usage(
            name,
            registers=registers,
            shared_bytes=shared - reserved,
            reserved_bytes=reserved,
            spill_bytes=local + stack,
            max_threads=math.prod(bound) if bound else None,
            required_threads=_triple(attributes.get(_REQUIRED_THREADS)),
            sub_group=_WARP,
            cluster=_triple(attributes.get(_CLUSTER)),
            max_cluster_groups=int.from_bytes(attributes.get(_MAX_CLUSTER_GROUPS, b""), "little") or None,
            barriers=attributes[_BARRIERS][0] if attributes.get(_BARRIERS) else text.flags >> 20 & 0x1F,
            unlinked=elf.is_relocatable and _awaits_linking(elf, sections, name),
            parameters=_parameters(tuple(record for record in records if record[0] in (_PARAMETER, _LARGE_PARAMETER))),
        )


def info_records(elf: Elf, data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each attribute of an .nv.info section with its payload, or with the two bytes of a small value."""
    offset, end = 0, len(data)
    while offset < end:
        if offset + 4 > end or not 1 <= data[offset] <= _HAS_PAYLOAD:
            raise elf.span.error("it is corrupt: .nv.info holds something that is no record")
        start, stop = offset + 2, offset + 4
        if data[offset] == _HAS_PAYLOAD:
            start, stop = stop, stop + (data[start] | data[start + 1] << 8)
            if stop > end:
                raise elf.span.error("it is corrupt: a record runs past the end of .nv.info")
        yield data[offset + 1], data[start:stop]
        offset = stop


def _awaits_linking(elf: Elf, sections: dict[str, Section], kernel: str) -> bool:
    """Return whether a kernel calls a function, or uses a shared array, that is defined outside it.

    The linker adds their registers and shared memory to the kernel's.
    """
    own_shared = sections.get(f".nv.shared.{kernel}")
    for prefix, layout in _RELOCATIONS.items():
        table = sections.get(f"{prefix}.text.{kernel}")
        if table is None:
            continue
        for (index,) in struct.iter_unpack(layout, elf.contents(table).read()):
            symbol = elf.symbols[index]
            if symbol.type == FUNCTION and not symbol.other & _ENTRY and not symbol.name.startswith("$"):
                return True
            if symbol.other & _SPACE == _SHARED and symbol.size and elf.sections[symbol.section] != own_shared:
                return True
    return False


def _size(section: Section | None) -> int:
    return section.size if section else 0


def _triple(payload: bytes | None) -> Triple | None:
    return None if payload is None else struct.unpack_from("<III", payload)


@functools.lru_cache(maxsize=1024)
def _parameters(records: tuple[tuple[int, bytes], ...]) -> tuple[Parameter, ...]:
    """Return a kernel's parameters in order. A cubin tells only their sizes."""
    sizes = {}
    for attribute, payload in records:
        index, word = struct.unpack("<4xH2xI", payload)
        sizes[index] = word >> 18 if attribute == _PARAMETER else word & 0xFFFF
    return tuple(Parameter(f"#{index + 1}", "bytes", sizes[index]) for index in sorted(sizes))
