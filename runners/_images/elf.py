"""Sections, symbols and notes of 64-bit little-endian ELF files, which is what every GPU's images are.

The tables are unpacked in bulk. pyelftools builds an object for each entry, which is too slow for a library with a
million of them; it supplies the constants here, and the tests compare this reader with it.
"""

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from elftools.elf.enums import ENUM_E_TYPE, ENUM_SH_TYPE_BASE

from kernelgate.runners._images.spans import Span

MAGIC = b"\x7fELF"
#: A symbol's types, and its bindings.
FUNCTION, THREAD_LOCAL, INDIRECT_FUNCTION = 2, 6, 10
LOCAL, WEAK, UNIQUE = 0, 2, 10
_HEADER = "<4sBBxBB7xHH20xQI6xHHH"
_SEGMENTS = "<32xQ14xHH"
_SECTION = "<IIQ8xQQII16x"
_SECTION_BYTES = struct.calcsize(_SECTION)
_SYMBOL = "<IBBHQQ"
_FIRST_SPECIAL_SECTION, _EXTENDED_INDEX = 0xFF00, 0xFFFF
_64_BIT, _LITTLE_ENDIAN = 2, 1
_ALLOCATED = 2
_MAX_TABLE_BYTES = 64 << 20
# Names may share their endings, so they can add up to more than their table, but not to many times more.
_NAME_SHARING = 16
_NOBITS, _NOTE, _SYMTAB = (ENUM_SH_TYPE_BASE[f"SHT_{name}"] for name in ("NOBITS", "NOTE", "SYMTAB"))
_DYNAMIC, _NEEDED = ENUM_SH_TYPE_BASE["SHT_DYNAMIC"], 1
_SYMTAB_SHNDX = ENUM_SH_TYPE_BASE["SHT_SYMTAB_SHNDX"]


class _Header(NamedTuple):
    magic: bytes
    word_class: int
    byte_order: int
    os_abi: int
    abi_version: int
    type: int
    machine: int
    sections_offset: int
    flags: int
    section_bytes: int
    section_count: int
    names_index: int


class Section(NamedTuple):
    name: str
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int

    @property
    def is_stored(self) -> bool:
        """Whether its contents are in the file."""
        # Vendors' own types include some that take no room, such as an unlinked cubin's shared memory.
        return bool(self.type != _NOBITS and self.type < ENUM_SH_TYPE_BASE["SHT_LOOS"])


class Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def type(self) -> int:
        return self.info & 0xF

    @property
    def binding(self) -> int:
        return self.info >> 4


class Elf:
    """An ELF file, whose tables are read when they are first used."""

    def __init__(self, span: Span) -> None:
        self.span = span
        header = _Header(*span.fields(_HEADER, 0, "the ELF header"))
        if (header.magic, header.word_class, header.byte_order) != (MAGIC, _64_BIT, _LITTLE_ENDIAN):
            raise span.error("it is not a 64-bit little-endian ELF file")
        self.abi_version = header.abi_version
        self.type = header.type
        self.is_relocatable: bool = header.type == ENUM_E_TYPE["ET_REL"]
        self.machine = header.machine
        self.flags = header.flags
        self._header = header

    @cached_property
    def sections(self) -> list[Section]:
        """The section table. Reading it raises if the file is truncated."""
        header, offset = self._header, self._header.sections_offset
        if not offset or header.section_bytes != _SECTION_BYTES:
            raise self.span.error("it has no ELF section table, or a corrupt one")
        # A count or an index that is too large for the header is kept in section 0.
        *_, large_count, large_index, _ = self.span.fields(_SECTION, offset, "the section table")
        names_index = large_index if header.names_index == _EXTENDED_INDEX else header.names_index
        table = self.span.part(offset, (header.section_count or large_count) * _SECTION_BYTES, "the section table")
        rows = self._rows(table, _SECTION)
        if not 0 < names_index < len(rows):
            raise self.span.error("it is corrupt: its sections have no names")
        names = self._names(Section("the section names", *rows[names_index][1:]), rows)
        sections = [Section(name, *row[1:]) for name, row in zip(names, rows, strict=True)]
        # A cubin ends with its program headers, so only they show that its last bytes are gone.
        start, segment_bytes, segments = self.span.fields(_SEGMENTS, 0, "the ELF header")
        self.span.part(start, segment_bytes * segments, "the program headers")
        for section in sections[1:]:
            if section.offset + section.size > self.span.size and section.is_stored:
                self.contents(section)  # Raises, and names the section.
        return sections

    @property
    def end(self) -> int:
        """The offset at which the last table or section ends."""
        # A section of a vendor's own type is in the file unless it only reserves memory.
        ends = [each.offset + each.size for each in self.sections[1:] if each.is_stored or not each.flags & _ALLOCATED]
        start, segment_bytes, segments = self.span.fields(_SEGMENTS, 0, "the ELF header")
        table_end = self._header.sections_offset + len(self.sections) * _SECTION_BYTES
        return max(table_end, start + segment_bytes * segments, *ends)

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The symbols of the static symbol table."""
        index = next((index for index, section in enumerate(self.sections) if section.type == _SYMTAB), None)
        if index is None or self.sections[index].link >= len(self.sections):
            raise self.span.error("it has no symbol table")
        return self.symbols_in(index)

    def symbols_in(self, index: int) -> list[Symbol]:
        """Return the symbols of the table in section `index`. An absolute or common symbol has the section -1."""
        table = self.sections[index]
        rows = self._rows(self.contents(table), _SYMBOL)
        names = self._names(self.sections[table.link], rows)
        symbols = [Symbol(name, *row[1:]) for name, row in zip(names, rows, strict=True)]
        extended = [each for each in self.sections if each.type == _SYMTAB_SHNDX and each.link == index]
        extended_indices = self._rows(self.contents(extended[0]), "<I") if extended else []
        for number, symbol in enumerate(symbols):
            if symbol.section >= _FIRST_SPECIAL_SECTION:
                section = extended_indices[number][0] if symbol.section == _EXTENDED_INDEX else -1
                symbols[number] = symbol._replace(section=section)
        return symbols

    @cached_property
    def placements(self) -> list[tuple[int, ...]]:
        """Each section's address and alignment."""
        table = self.span.part(self._header.sections_offset, _SECTION_BYTES * len(self.sections), "the section table")
        return self._rows(table, "<16xQ24xQ8x")

    def needed(self) -> list[str]:
        """List the libraries that it links directly."""
        names: list[str] = []
        for section in self.sections:
            if section.type == _DYNAMIC and section.link < len(self.sections):
                rows = [(value,) for tag, value in self._rows(self.contents(section), "<qQ") if tag == _NEEDED]
                names += self._names(self.sections[section.link], list(rows))
        return names

    def contents(self, section: Section) -> Span:
        return self.span.part(section.offset, section.size, section.name[:100] or "a section")

    def require_apart(self, sections: list[Section]) -> None:
        """Raise if the sections add up to more than the file, since reading such overlaps could take any time."""
        if sum(section.size for section in sections) > self.span.size:
            raise self.span.error("it is corrupt: its sections overlap")

    def read_all(self, sections: list[Section]) -> Iterator[bytes]:
        self.require_apart(sections)
        return (self.contents(section).read() for section in sections)

    def notes(self, owner: bytes, name: str | None = None) -> dict[int, list[bytes]]:
        """Return an owner's notes by type, from every note section or only from the one named."""
        found: dict[int, list[bytes]] = {}
        sections = [each for each in self.sections if each.type == _NOTE and name in (None, each.name)]
        for data in self.read_all(sections):
            offset = 0
            while offset + 12 <= len(data):
                name_bytes, body_bytes, kind = struct.unpack_from("<III", data, offset)
                if not name_bytes:
                    break
                body = offset + 12 + name_bytes + -name_bytes % 4
                if body + body_bytes > len(data):
                    raise self.span.error("it is corrupt: a note runs past its section")
                if data[offset + 12 : body].rstrip(b"\0").lower() == owner.lower():
                    found.setdefault(kind, []).append(data[body : body + body_bytes])
                offset = body + body_bytes + -body_bytes % 4
        return found

    def _rows(self, table: Span, layout: str) -> list[tuple[int, ...]]:
        if table.size % struct.calcsize(layout) or table.size > _MAX_TABLE_BYTES:
            raise self.span.error(f"it is corrupt: an ELF table takes {table.size} bytes")
        return list(struct.iter_unpack(layout, table.read()))

    def _names(self, strings: Section, rows: list[tuple[int, ...]]) -> list[str]:
        """Return the name of each row, whose first field is an offset into the string table."""
        data = self.contents(strings).read()
        names, left = [], _NAME_SHARING * self.span.size
        for row in rows:
            end = data.find(b"\0", row[0])
            left -= end - row[0]
            if end < 0 or left < 0:
                raise self.span.error("it is corrupt: a name runs past its table")
            names.append(data[row[0] : end].decode(errors="replace"))
        return names
