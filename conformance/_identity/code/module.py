"""What the three vendors' ELF images share: sections are cut into nodes by symbol, and linked by relocations."""

import bisect
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from kernelgate._identity.code.graph import REST, CodeGraph, CodeNode, NodeKind
from kernelgate._identity.code.names import ASSERT_HANDLERS, stable_name, without_folder
from kernelgate.runners._images.elf import Elf, Section, Symbol
from kernelgate.runners._images.spans import Span

SYMTAB, STRTAB, RELA, NOBITS, REL, DYNSYM, SYMTAB_SHNDX = 2, 3, 4, 8, 9, 11, 18
WRITABLE, ALLOCATED, EXECUTABLE, INFO_IS_A_SECTION = 1, 2, 4, 0x40
FUNCTION, _SECTION = 2, 3
POINTER_BYTES, WIDEST_LOAD = 8, 16
# AMD keeps kernels' descriptors among the constants.
_DESCRIPTOR_ALIGNMENT = 64
_DEBUG = re.compile(r"(\.nv\.merc)?(\.rela?)?\.(z?debug_|nv_debug|comment$)")


class Location(NamedTuple):
    """An offset in a node. `role` tells apart the sections that one node owns."""

    node: CodeNode
    role: str
    offset: int


class Chunk(NamedTuple):
    """The range of a section's bytes that one node stands for."""

    start: int
    end: int
    node: CodeNode


class ElfModule:
    """An ELF image on its way to becoming a graph.

    A vendor's reader takes the sections that it knows out of `pending`. Whatever is left is compared as it stands.
    """

    def __init__(self, data: bytes, origin: str, flags_mask: int = -1) -> None:
        self.elf = Elf(Span.of(data, origin))
        self.sections = self.elf.sections
        self.rest = CodeNode(REST, "constant")
        self.rest.add(
            "target", self.elf.machine, self.elf.flags & flags_mask, self.elf.abi_version, self.elf.is_relocatable
        )
        self.nodes: list[CodeNode] = []
        #: By section: the node that owns all of it, and the section's role in that node.
        self.owners: dict[int, tuple[CodeNode, str]] = {}
        #: By section: the nodes that it is cut into.
        self.chunks: dict[int, list[Chunk]] = {}
        self.ignored = {index for index, section in enumerate(self.sections) if _DEBUG.match(section.name)}
        self.pending = {
            index: section
            for index, section in enumerate(self.sections)
            if index and index not in self.ignored and section.type not in (SYMTAB, STRTAB, DYNSYM, SYMTAB_SHNDX)
        }
        self._data = data
        # A corrupt file's sections may all overlap, and make a small file take long to read.
        self._read_budget = 4 * len(data)
        self._tables: dict[int, list[Symbol]] = {}
        self._externals: dict[str, CodeNode] = {}

    def take(self, index: int) -> bytes:
        """Return a section's content, and mark the section as handled."""
        del self.pending[index]
        return self.read(self.sections[index])

    def ignore(self, index: int) -> None:
        """Leave a section, and its relocations, out of the comparison."""
        del self.pending[index]
        self.ignored.add(index)

    def read(self, section: Section) -> bytes:
        data = self._data[section.offset : section.offset + section.size]
        self._read_budget -= len(data)
        if len(data) != section.size or self._read_budget < 0:
            raise self.elf.span.error(f"it is cut or corrupt: {section.name[:100]} runs past the end or over others")
        return data

    def table(self, index: int) -> list[Symbol]:
        """Return the symbols of the symbol table in a section."""
        if index not in self._tables:
            self._tables[index] = self.elf.symbols_in(index)
        return self._tables[index]

    @cached_property
    def symbols(self) -> list[Symbol]:
        tables = sorted((each.type, index) for index, each in enumerate(self.sections) if each.type in (SYMTAB, DYNSYM))
        if not tables:
            raise self.elf.span.error("it has no symbol table")
        return self.table(tables[0][1])

    def node(self, symbol: str, kind: NodeKind) -> CodeNode:
        """Add a node for a symbol. A function always has a name, even one that the compiler numbered."""
        name = stable_name(symbol)
        if not name and kind == "function":
            name = symbol
        node = CodeNode(name, kind, symbol)
        self.nodes.append(node)
        return node

    def cut(self, index: int, content: bytes | None, kind: NodeKind, padding: re.Pattern[bytes] | None = None) -> None:
        """Cut a section into a node for each symbol and each gap. `content` is None if the file does not store it."""
        section = self.sections[index]
        self.pending.pop(index, None)
        chunks = self._chunks_by_symbol(index, kind)
        section_alignment = max(self.elf.placements[index][1], 1)
        # Some variable here asks for it, and the image does not say which.
        is_widely_aligned = section_alignment > (WIDEST_LOAD if kind == "variable" else _DESCRIPTOR_ALIGNMENT)
        for start, end, node in chunks:
            body = b"" if content is None else content[start:end]
            if not node.symbol and (not any(body) or (padding and padding.fullmatch(body))):
                node.kind = "padding"
            alignment = math.gcd(section_alignment, start)
            if node.name and kind != "code" and (is_widely_aligned or 2 * alignment <= min(WIDEST_LOAD, end - start)):
                node.notable_alignment = alignment
            if content is None:
                node.add("data", end - start)
            elif kind == "code":
                node.parts["instructions"].append(body)
                node.extent = section.offset + start, end - start
            else:
                node.parts["data"].append(without_folder(body) if self._has_asserts and not node.name else body)
        self.chunks[index] = chunks

    def _chunks_by_symbol(self, index: int, kind: NodeKind) -> list[Chunk]:
        """Return chunks that cover a section. Symbols that overlap share one."""
        size, base = self.sections[index].size, self.address(index)
        chunks: list[Chunk] = []
        end = 0
        for symbol in sorted(
            self._sized_symbols[index], key=lambda each: (each.value, -each.size, stable_name(each.name))
        ):
            start = symbol.value - base
            if start < 0 or start + symbol.size > size:
                raise self.elf.span.error(f"it is corrupt: {symbol.name[:100]} lies outside its section")
            if start > end:
                chunks.append(Chunk(end, start, self.node("", kind)))
            if start >= end:
                is_function = symbol.type == FUNCTION and kind == "code"
                chunks.append(Chunk(start, start, self.node(symbol.name, "function" if is_function else kind)))
            end = max(end, start + symbol.size)
            last = chunks[-1] = chunks[-1]._replace(end=end)
            last.node.add("linkage", stable_name(symbol.name), start - last.start, symbol.info, symbol.other)
        if size > end:
            chunks.append(Chunk(end, size, self.node("", kind)))
        return chunks

    def cut_into_pointers(self, index: int) -> None:
        """Cut a table of addresses into a node for each slot."""
        content = self.take(index)
        self.chunks[index] = []
        for start in range(0, len(content), POINTER_BYTES):
            slot = content[start : start + POINTER_BYTES]
            node = self.node("", "constant" if any(slot) else "pointer")
            node.parts["data"].append(slot)
            self.chunks[index].append(Chunk(start, start + len(slot), node))

    def all_of(self, *indexes: int) -> CodeNode:
        """Return a node that stands for whole sections and their layout, for code that may read any part of them."""
        node = self.node("", "pointer")
        for index in indexes:
            node.links += [(f"{self.sections[index].name}+{each.start}", each.node) for each in self.chunks[index]]
        return node

    def address(self, index: int) -> int:
        return 0 if self.elf.is_relocatable else self.elf.placements[index][0]

    def at(self, index: int, offset: int) -> Location:
        """Return the node that an offset in a section falls in."""
        if index in self.owners:
            return Location(*self.owners[index], offset)
        if chunks := self.chunks.get(index):
            chunk = chunks[max(bisect.bisect_right(chunks, offset, key=lambda each: each.start) - 1, 0)]
            return Location(chunk.node, "", offset - chunk.start)
        return Location(self.rest, self.sections[index].name, offset)

    def target(self, symbol: Symbol, addend: int = 0) -> Location:
        """Return the location that a symbol and an addend point at."""
        if symbol.section <= 0:
            if symbol.name not in self._externals:
                self._externals[symbol.name] = node = CodeNode(stable_name(symbol.name), "external")
                node.add("linkage", symbol.info, symbol.other, symbol.section, symbol.value, symbol.size)
            return Location(self._externals[symbol.name], "", addend)
        offset = symbol.value - self.address(symbol.section)
        if symbol.type == _SECTION:
            return self.at(symbol.section, offset + addend)
        location = self.at(symbol.section, offset)
        # An unlinked cubin's shared variables all have their alignment as their value.
        role = f"{location.role} {stable_name(symbol.name)} {symbol.size}" if location.role else ""
        return Location(location.node, role, location.offset + addend)

    def link(self, site: Location, how: object, target: Location) -> None:
        """Record that `site` refers to `target`. `how` is the kind of reference, such as a relocation's type."""
        site.node.links.append((f"{site.role}+{site.offset} {how} {target.role}+{target.offset}", target.node))
        if site.node.kind == "padding":
            site.node.kind = "constant"

    def relocations(self, index: int) -> Iterator[tuple[int, int, Symbol, int]]:
        """Yield the offset, type, symbol and addend of each relocation in a section."""
        section = self.sections[index]
        layout = "<QII" if section.type == REL else "<QIIq"
        for offset, kind, symbol, *addend in struct.iter_unpack(layout, self.take(index)):
            yield offset, kind, self.table(section.link)[symbol], sum(addend)

    def relocate(self, types: tuple[int, ...] = (REL, RELA)) -> None:
        """Turn the pending relocations of these section types into links."""
        for index, section in list(self.pending.items()):
            if section.type in types and section.info in self.ignored:
                self.ignore(index)
            elif section.type in types:
                for offset, kind, symbol, addend in self.relocations(index):
                    target = self.target(symbol, addend)
                    if section.type == REL and symbol.type == _SECTION and symbol.section in self.chunks:
                        # The offset is somewhere in the instruction.
                        target = Location(self.all_of(symbol.section), "", 0)
                    self.link(self.at(section.info, offset), kind, target)

    def graph(self) -> CodeGraph:
        """Return the graph, with the sections that no reader took counted in the rest of the image."""
        for section in sorted(self.pending.values(), key=lambda each: stable_name(each.name)):
            if section.size:
                self.rest.add("other sections", stable_name(section.name), section.type, section.flags, section.size)
                self.rest.parts["other sections"].append(b"" if section.type == NOBITS else self.read(section))
        return CodeGraph(self.nodes, self.rest)

    @cached_property
    def _sized_symbols(self) -> defaultdict[int, list[Symbol]]:
        by_section = defaultdict(list)
        for symbol in self.symbols:
            if symbol.size and symbol.type != _SECTION:
                by_section[symbol.section].append(symbol)
        return by_section

    @cached_property
    def _has_asserts(self) -> bool:
        return any(symbol.name in ASSERT_HANDLERS for symbol in self.symbols)
