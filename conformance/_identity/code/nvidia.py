"""Read a cubin's functions, each with its instructions, own sections, attributes and the data that it uses."""

import re
import struct

from kernelgate._identity.code.constant_banks import link_banks
from kernelgate._identity.code.graph import CodeGraph, CodeNode
from kernelgate._identity.code.module import FUNCTION, INFO_IS_A_SECTION, NOBITS, REL, RELA, WIDEST_LOAD, ElfModule
from kernelgate._identity.code.names import stable_name
from kernelgate.runners._images import cubin
from kernelgate.runners._images.elf import Section

# From sm_100 on, a cubin also holds its code in a second form, "Mercury", with tables of its own.
_INFO, _MERCURY_INFO, _MERCURY_RELA, _MERCURY_TEXT = 0x70000000, 0x70000083, 0x70000082, 0x70000016
_CALL_GRAPH, _PROTOTYPES, _MERCURY_SYMBOLS = 0x70000001, 0x70000002, 0x70000085
_UNSTORED = (NOBITS, 0x70000007, 0x70000009, 0x7000000A, 0x70000015)
_BANK = re.compile(r"\.nv\.constant(\d+)")
_POINTER_BANK = 4
# The top byte of the ELF flags is the number of a section.
_TARGET_FLAGS = 0xFFFFFF

# What a report calls a change in each attribute. Any other is compared too, as "attributes".
_PARTS = {
    attribute: part
    for part, attributes in {
        "launch bounds": (0x05, 0x10),
        "clusters": (0x3D, 0x3E, 0x3F),
        "parameters": (0x0A, 0x17, 0x19, 0x45),
        "registers": (0x1B, 0x2F),
        "stack": (0x11, 0x12, 0x1E, 0x23),
        "barriers": (0x38, 0x4C),
        "toolkit version": (0x37,),
        # These list the addresses of some kind of instruction.
        "instructions": (0x1C, 0x1D, 0x28, 0x31, 0x34, 0x39, 0x44, 0x46),
    }.items()
    for attribute in attributes
}
_PARAMETER_BANK, _EXTERNS, _COMMAND_LINE = 0x0A, 0x0F, 0x5A
_OF_A_SYMBOL = (0x11, 0x12, 0x23, 0x2F)
# The call graph has four lists, each after its marker. These two pair functions, and the others give prototypes.
_CALLS, _MAY_CALL = -1, -4


def read_cubin(data: bytes, origin: str) -> CodeGraph:
    """Return the graph of a cubin."""
    module = ElfModule(data, origin, _TARGET_FLAGS)
    texts = _read_functions(module)
    banks = _read_data(module)
    for index, section in list(module.pending.items()):
        if section.type in (_INFO, _MERCURY_INFO):
            if section.flags & INFO_IS_A_SECTION and section.info in module.owners:
                _read_attributes(module, index, module.owners[section.info][0])
            else:
                _read_common_attributes(module, index)
        elif section.type in (_CALL_GRAPH, _PROTOTYPES):
            _read_calls(module, index)
        elif section.type == _MERCURY_SYMBOLS or section.name == ".note.nv.tkinfo":
            module.ignore(index)  # The note holds the command line.
    module.relocate((REL, RELA, _MERCURY_RELA))
    # Before linking, relocations name every constant.
    if banks and not module.elf.is_relocatable:
        link_banks(module, texts, banks, cubin.sm_number(module.elf))
    return module.graph()


def _read_functions(module: ElfModule) -> dict[CodeNode, bytes]:
    """Add a node for each function, and return each node's instructions."""
    texts = {}
    for index, section in list(module.pending.items()):
        if section.name.startswith(".text."):
            node = module.node(section.name.removeprefix(".text."), "function")
            texts[node] = module.take(index)
            node.parts["instructions"].append(texts[node])
            node.extent = section.offset, section.size
            # Older chips keep the counts of registers and barriers in the section's header.
            node.parts["registers"].append(b"%d" % (section.info >> 24))
            node.parts["attributes"].append(b"%d %d" % (section.flags, module.elf.placements[index][1]))
            module.owners[index] = node, ""
    by_symbol = {node.symbol: node for node in texts}
    for symbol in module.symbols:
        if symbol.type == FUNCTION and symbol.section in module.owners and symbol.name[:1] != "$":
            name = b"" if symbol.name in by_symbol else stable_name(symbol.name).encode()
            linkage = b"%d %d %d %b" % (symbol.info, symbol.other, symbol.value, name)
            module.owners[symbol.section][0].parts["linkage"].append(linkage)
    for index, section in list(module.pending.items()):
        if section.type == _MERCURY_TEXT and (owner := by_symbol.get(section.name.partition(".text.")[2])):
            # It starts with the number of the section that it stands for.
            owner.parts["instructions"].append(module.take(index)[4:])
            module.owners[index] = owner, "mercury"
    return texts


def _read_data(module: ElfModule) -> dict[int, int]:
    """Add the data sections, and return those of the constant banks that all functions share, by bank."""
    banks = {}
    cut: dict[tuple[int, int], int] = {}
    for index, section in list(module.pending.items()):
        if section.type in (_INFO, _MERCURY_INFO, REL, RELA, _MERCURY_RELA):
            continue
        if section.flags & INFO_IS_A_SECTION and section.info in module.owners:
            _read_own_section(module, index, section)
        elif section.name.startswith(".nv.merc.") and (original := cut.get((section.offset, section.size))):
            # Both forms of the code share these bytes.
            module.chunks[index] = module.chunks[original]
            del module.pending[index]
        elif bank := _BANK.fullmatch(section.name):
            banks[int(bank[1])] = cut[section.offset, section.size] = index
            if int(bank[1]) == _POINTER_BANK and not module.elf.is_relocatable:
                module.cut_into_pointers(index)
                continue
            module.cut(index, module.take(index), "constant")
            if not module.elf.is_relocatable:
                for chunk in module.chunks[index]:
                    chunk.node.add("data", section.name, chunk.start)
        elif section.name in (".nv.global", ".nv.global.init"):
            module.cut(index, None if section.type in _UNSTORED else module.take(index), "variable")
            cut.setdefault((section.offset, section.size), index)
        elif section.type in _UNSTORED:
            del module.pending[index]
            if section.size:
                module.rest.add("other sections", stable_name(section.name), section.size)
    return banks


def _read_own_section(module: ElfModule, index: int, section: Section) -> None:
    """Add a section that belongs to one function, such as its parameters or its shared memory."""
    node = module.owners[section.info][0]
    role = section.name.removesuffix(node.symbol)
    module.owners[index] = node, role
    if section.type not in _UNSTORED:
        part = "parameters" if role == ".nv.constant0." else "data"
        node.parts[part] += [role.encode(), module.take(index)]
        return
    del module.pending[index]
    # A kernel without shared memory lists the driver's own part or not, as its neighbours have it.
    reserves = role == ".nv.shared." and cubin.reserves_shared(module.elf)
    is_only_reserved = reserves and section.size == cubin.RESERVED_SHARED_BYTES
    part = "shared memory" if "shared" in role else "data"
    if section.size and not is_only_reserved:
        node.add(part, role, section.size)
    if (alignment := module.elf.placements[index][1]) > WIDEST_LOAD:
        node.add(part, role, "alignment", alignment)


def _read_attributes(module: ElfModule, index: int, node: CodeNode) -> None:
    parts = node.parts
    for attribute, payload in cubin.info_records(module.elf, module.take(index)):
        if attribute == _COMMAND_LINE and module.sections[index].type == _MERCURY_INFO:
            continue
        if attribute == _PARAMETER_BANK:
            payload = payload[4:]
        elif attribute == _EXTERNS:
            symbols = module.table(module.sections[index].link)
            names = sorted(stable_name(symbols[number].name) for (number,) in struct.iter_unpack("<I", payload))
            payload = " ".join(names).encode()
        parts[_PARTS.get(attribute, "attributes")].append(b"%c%b" % (attribute, payload))


def _read_common_attributes(module: ElfModule, index: int) -> None:
    """Add the module's attributes to the nodes that they describe. They are sorted, since their order varies."""
    section = module.sections[index]
    symbols = module.table(section.link)
    found = []
    for attribute, payload in cubin.info_records(module.elf, module.take(index)):
        node, offset = module.rest, 0
        if attribute in _OF_A_SYMBOL:
            symbol = symbols[int.from_bytes(payload[:4], "little")]
            if symbol.section in module.owners:
                node, offset, payload = module.owners[symbol.section][0], symbol.value, payload[4:]
            else:
                payload = stable_name(symbol.name).encode() + payload[4:]
        found.append((b"%c%d %d %b" % (attribute, section.type, offset, payload), node))
    for record, node in sorted(found, key=lambda each: each[0]):
        node.parts[_PARTS.get(record[0], "attributes")].append(record)


def _read_calls(module: ElfModule, index: int) -> None:
    """Add the call graph as links, and the prototypes as parameters."""
    section = module.sections[index]
    symbols = module.table(section.link)
    strings = module.read(module.sections[module.sections[section.link].link])
    marker = 0
    for first, second in struct.iter_unpack("<ii", module.take(index)):
        if second < 0:
            marker = second
        elif marker in (_CALLS, _MAY_CALL):
            callee = module.target(symbols[second]).node
            module.target(symbols[first]).node.links.append((f"call {marker} {callee.name}", callee))
        else:
            prototype = strings[second : strings.index(b"\0", second)]
            module.target(symbols[first]).node.add("parameters", marker, prototype)
