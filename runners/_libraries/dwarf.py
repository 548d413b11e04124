"""Read a function's type from a library's DWARF, in the file or in the one that its debug link names."""

import functools
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from elftools.dwarf.enums import ENUM_DW_ATE
from elftools.elf.elffile import ELFFile

from kernelgate.runners._api.device import Parameter, ParameterKind
from kernelgate.runners._libraries.prototypes import CUDA_HALVES, EMPTY, UNKNOWN, VOID, Prototype

_KINDS: dict[int, ParameterKind] = {
    ENUM_DW_ATE["DW_ATE_boolean"]: "bool",
    ENUM_DW_ATE["DW_ATE_float"]: "float",
    ENUM_DW_ATE["DW_ATE_signed"]: "signed",
    ENUM_DW_ATE["DW_ATE_signed_char"]: "signed",
    ENUM_DW_ATE["DW_ATE_unsigned"]: "unsigned",
    ENUM_DW_ATE["DW_ATE_unsigned_char"]: "unsigned",
    ENUM_DW_ATE["DW_ATE_UTF"]: "unsigned",
}
_ALIASES = {f"DW_TAG_{name}" for name in ("typedef", "const_type", "volatile_type", "restrict_type", "atomic_type")}
_POINTERS = {f"DW_TAG_{name}_type" for name in ("pointer", "reference", "rvalue_reference", "unspecified")}
_STRUCTS = {f"DW_TAG_{name}_type" for name in ("structure", "class", "union")}
_SPELLINGS = {
    "DW_TAG_pointer_type": "*",
    "DW_TAG_reference_type": "&",
    "DW_TAG_rvalue_reference_type": "&&",
    "DW_TAG_const_type": " const",
}
_ORIGINS = ("DW_AT_abstract_origin", "DW_AT_specification")


def from_dwarf(library: Path, symbol: str, address: int) -> Prototype | None:
    """Return the prototype of the function at an address, or None if the library's DWARF does not give it."""
    elf_files: Any = ELFFile
    try:
        with elf_files.load_from_path(bytes(library)) as file:
            if not (file.has_dwarf_info(strict=True) or file.has_dwarf_link()):
                return None
            for unit in _units(file.get_dwarf_info(relocate_dwarf_sections=False), address):
                for function in _definitions(unit.get_top_DIE()):
                    if _symbol_of(function) == symbol:
                        return _prototype(function)
    # pyelftools raises all kinds of errors for what it cannot read. The call then needs typed arguments.
    except Exception:
        return None
    return None


def through_pointer(library: Path, variable: str) -> tuple[Prototype, str] | None:
    """Return the prototype of the function that a variable points to, and its parameters' types as C++ spells them.

    Return None if it points to anything else. The answer is cached, so the library's file must never change.
    """
    return _pointed_functions(library, variable.rpartition("_")[0]).get(variable)


@functools.lru_cache(maxsize=16)
def _pointed_functions(library: Path, prefix: str) -> dict[str, tuple[Prototype, str]]:
    elf_files: Any = ELFFile
    found = {}
    with elf_files.load_from_path(bytes(library)) as file:
        pointers = {each.name: each["st_value"] for each in _dynamic_symbols(file) if each.name.startswith(prefix)}
        targets = _relocated_values(file)
        for unit in file.get_dwarf_info(relocate_dwarf_sections=False).iter_CUs():
            entries = list(_definitions(unit.get_top_DIE(), ("DW_TAG_subprogram", "DW_TAG_variable")))
            at = {each.attributes["DW_AT_low_pc"].value: each for each in entries if "DW_AT_low_pc" in each.attributes}
            for entry in (each for each in entries if each.tag == "DW_TAG_variable"):
                if (name := _text(entry, "DW_AT_name")) in pointers and (type := _function_type(entry)):
                    found[name] = _with_names(type, at.get(targets.get(pointers[name])))
    return found


def _dynamic_symbols(file: Any) -> Iterator[Any]:
    for table in file.iter_sections("SHT_DYNSYM"):
        yield from table.iter_symbols()


def _relocated_values(file: Any) -> dict[int, int]:
    """Return where in the library each of its own pointers leads, by the pointer's address."""
    table = file.get_section_by_name(".rela.dyn")
    rows = struct.iter_unpack("<QQq", table.data() if table else b"")
    return {address: addend for address, _, addend in rows}


def _function_type(variable: Any) -> Any:
    """Return the type of the function that a variable points to, or None."""
    entry, pointers = variable, 0
    while holder := _entry_with(entry, "DW_AT_type"):
        entry = holder.get_DIE_from_attribute("DW_AT_type")
        pointers += entry.tag == "DW_TAG_pointer_type"
        if entry.tag not in (*_ALIASES, "DW_TAG_pointer_type"):
            break
    return entry if pointers == 1 and entry.tag == "DW_TAG_subroutine_type" else None


def _with_names(type: Any, function: Any) -> tuple[Prototype, str]:
    """Read a function's type. Only its definition, if that is found, has the names of its parameters."""
    prototype = _prototype(type) or Prototype((), VOID)
    parameters, defined = prototype.parameters or (), _prototype(function) if function else None
    if defined and defined.parameters and len(defined.parameters) == len(parameters):
        named = (replace(own, name=other.name) for own, other in zip(parameters, defined.parameters, strict=True))
        prototype = replace(prototype, parameters=tuple(named))
    return prototype, ", ".join(map(_type_name, _parameter_entries(type)))


def _type_name(entry: Any) -> str:
    """Spell the type that an entry refers to, without its namespaces."""
    if entry.tag == "DW_TAG_unspecified_parameters":
        return "..."
    if "DW_AT_type" not in entry.attributes:
        return "void"
    target = entry.get_DIE_from_attribute("DW_AT_type")
    if target.tag == "DW_TAG_typedef" or not (name := _text(target, "DW_AT_name")):
        is_top = entry.tag == "DW_TAG_formal_parameter"
        return _type_name(target) + ("" if is_top and target.tag in _ALIASES else _SPELLINGS.get(target.tag, ""))
    return name


def _units(dwarf: Any, address: int) -> Iterator[Any]:
    """Yield the unit that holds an address, or every unit if there is no index of addresses, as with clang."""
    index = dwarf.get_aranges()
    offset = index.cu_offset_at_addr(address) if index and index.entries else None
    yield from dwarf.iter_CUs() if offset is None else [dwarf.get_CU_at(offset)]


def _definitions(scope: Any, tags: tuple[str, ...] = ("DW_TAG_subprogram",)) -> Iterator[Any]:
    """Yield the functions that a unit defines. A mere declaration may leave its parameters out."""
    for entry in scope.iter_children():
        if entry.tag == "DW_TAG_namespace":
            yield from _definitions(entry, tags)
        elif entry.tag in tags and "DW_AT_declaration" not in entry.attributes:
            yield entry


def _entry_with(entry: Any, attribute: str) -> Any:
    """Return the entry that has an attribute: this one, or one that it completes. Return None if none has it."""
    if attribute in entry.attributes:
        return entry
    origin = next((name for name in _ORIGINS if name in entry.attributes), None)
    return _entry_with(entry.get_DIE_from_attribute(origin), attribute) if origin else None


def _text(entry: Any, attribute: str) -> str:
    holder = _entry_with(entry, attribute)
    return holder.attributes[attribute].value.decode(errors="replace") if holder else ""


def _symbol_of(function: Any) -> str:
    if not _entry_with(function, "DW_AT_external"):
        return ""
    return _text(function, "DW_AT_linkage_name") or _text(function, "DW_AT_name")


def _prototype(function: Any) -> Prototype | None:
    # An optimised copy may have dropped parameters, and its origin has them all.
    while "DW_AT_abstract_origin" in function.attributes:
        function = function.get_DIE_from_attribute("DW_AT_abstract_origin")
    entries = list(_parameter_entries(function))
    result = _described("its result", function)
    # With -g1 every function looks like `void f()`.
    if not entries and result is VOID and not _has_types(function.cu):
        return None
    parameters = [
        _described(_text(entry, "DW_AT_name") or f"#{index + 1}", entry)
        for index, entry in enumerate(entries)
        if entry.tag == "DW_TAG_formal_parameter"
    ]
    return Prototype(tuple(parameters), result, is_variadic=len(parameters) < len(entries))


def _parameter_entries(function: Any) -> Iterator[Any]:
    for entry in function.iter_children():
        if entry.tag == "DW_TAG_GNU_formal_parameter_pack":
            yield from _parameter_entries(entry)
        elif entry.tag in ("DW_TAG_formal_parameter", "DW_TAG_unspecified_parameters"):
            yield entry


def _has_types(unit: Any) -> bool:
    return any(entry.tag == "DW_TAG_base_type" for entry in unit.get_top_DIE().iter_children())


def _is_empty(type: Any) -> bool:
    """Tell whether a struct holds no data. A static member is only declared in it."""
    for entry in type.iter_children():
        if entry.tag == "DW_TAG_member" and "DW_AT_declaration" not in entry.attributes:
            return False
        if entry.tag == "DW_TAG_inheritance" and not _is_empty(entry.get_DIE_from_attribute("DW_AT_type")):
            return False
    return True


def _described(name: str, entry: Any) -> Parameter:
    """Describe the type that an entry refers to."""
    holder = _entry_with(entry, "DW_AT_type")
    if holder is None:
        return VOID
    target = holder.get_DIE_from_attribute("DW_AT_type")
    if target.tag in _ALIASES:
        return _described(name, target)
    if target.tag in _POINTERS:
        return Parameter(name, "pointer", 8)
    size = target.attributes["DW_AT_byte_size"].value if "DW_AT_byte_size" in target.attributes else 0
    if target.tag == "DW_TAG_enumeration_type" and size:
        return Parameter(name, "integer", size)
    kind = _KINDS.get(target.attributes["DW_AT_encoding"].value) if target.tag == "DW_TAG_base_type" else None
    # ctypes cannot pass a _Float16 or a long double, nor an integer of 128 bits.
    if kind and size in ((4, 8) if kind == "float" else (1, 2, 4, 8)):
        return Parameter(name, kind, size)
    if target.tag in _STRUCTS and size == 1 and _is_empty(target):
        return replace(EMPTY, name=name)
    if target.tag in _STRUCTS and size:
        return Parameter(name, *CUDA_HALVES.get(_text(target, "DW_AT_name"), ("struct", size)))
    return Parameter(name, UNKNOWN.kind, UNKNOWN.size)
