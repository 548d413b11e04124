"""Read a shared library's dynamic symbols and name, without loading it."""

import functools
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.enums import ENUM_D_TAG, ENUM_E_MACHINE, ENUM_E_TYPE, ENUM_SH_TYPE_BASE

from kernelgate.runners._images import archive, elf
from kernelgate.runners._images.elf import Elf, Symbol
from kernelgate.runners._images.records import ImageError
from kernelgate.runners._images.spans import Span
from kernelgate.runners._sources.files import file_stamp

_UNDEFINED_SECTION = 0
_IS_EXECUTABLE_FLAG = 0x08000000
_OTHER_FILES = {
    archive.MAGIC: "it is a static archive; link it into a shared library with -shared -Wl,--whole-archive",
    b"version https://git-lfs": "it is a Git LFS pointer; fetch the file with `git lfs pull`",
    b"MZ": "it is a Windows library",
    b"\xcf\xfa\xed\xfe": "it is a macOS library",
}


@dataclass(frozen=True)
class Exports:
    """What a shared library offers, and what could clash with another library's."""

    #: The address of each exported function, by symbol.
    functions: dict[str, int]
    #: The name under which other libraries ask for it.
    soname: str | None
    #: Variables of which a process has one copy, whichever library defines them, such as a template's statics.
    unique_variables: frozenset[str]
    #: The ELF number of the processor that it was built for.
    machine: int
    #: Whether it links the CUDA driver's call that tells a device's limits.
    can_ask_driver: bool


def exports_of(path: Path) -> Exports:
    """Read a shared library. Raises `ImageError`, which names the file and says what it is instead."""
    return _read(path, file_stamp(path))


def local_functions(path: Path) -> list[str]:
    """List the functions that a library holds and does not export. A stripped one lists none."""
    try:
        symbols = Elf(Span.open(path, path.name)).symbols
    except ImageError:
        return []
    return [symbol.name for symbol in symbols if _is_function(symbol) and symbol.binding == elf.LOCAL]


def why_not_for_this_machine(path: Path) -> str | None:
    """Say which processor a library is for, if not for this one."""
    machine = exports_of(path).machine
    if machine == Elf(Span.open(Path(sys.executable), "Python")).machine:
        return None
    names = {number: name.removeprefix("EM_").lower() for name, number in ENUM_E_MACHINE.items()}
    return f"{path.name} is built for {names.get(machine, machine)} processors, and this machine has another kind"


@functools.lru_cache(maxsize=64)
def _read(path: Path, stamp: object) -> Exports:
    image = _shared_object(Span.open(path, path.name))
    tables = {section.type: index for index, section in enumerate(image.sections)}
    symbols_index, dynamic_index = (tables.get(ENUM_SH_TYPE_BASE[name]) for name in ("SHT_DYNSYM", "SHT_DYNAMIC"))
    if symbols_index is None or dynamic_index is None:
        raise image.span.error("it has no dynamic symbols, as in a file of debugging symbols")
    dynamic = image.sections[dynamic_index]
    if dynamic.size % 16 or max(dynamic.link, image.sections[symbols_index].link) >= len(image.sections):
        raise image.span.error("it is corrupt: its dynamic tables are damaged")
    tags = dict(struct.iter_unpack("<qQ", image.contents(dynamic).read()))
    if tags.get(ENUM_D_TAG["DT_FLAGS_1"], 0) & _IS_EXECUTABLE_FLAG:
        raise image.span.error("it is an executable, not a shared library; link it with -shared")
    soname = None
    if (offset := tags.get(ENUM_D_TAG["DT_SONAME"])) is not None:
        strings = image.contents(image.sections[dynamic.link])
        soname = strings.peek(offset, 4096).partition(b"\0")[0].decode(errors="replace")
    symbols = image.symbols_in(symbols_index)
    defined = [each for each in symbols if each.section != _UNDEFINED_SECTION]
    return Exports(
        functions={each.name: each.value for each in defined if _is_function(each) and each.binding != elf.LOCAL},
        soname=soname,
        unique_variables=frozenset(each.name for each in defined if each.binding == elf.UNIQUE),
        machine=image.machine,
        can_ask_driver=any(each.name == "cuDeviceGetAttribute" for each in symbols),
    )


def _shared_object(span: Span) -> Elf:
    head = span.peek(0, 32)
    if not head.startswith(elf.MAGIC):
        known = [cause for magic, cause in _OTHER_FILES.items() if head.startswith(magic)]
        cause = known[0] if known else "it is not an ELF file" if head else "it is empty"
        raise ImageError(f"{span.name} is not a Linux shared library: {cause}")
    image = Elf(span)
    if image.is_relocatable:
        raise span.error("it is an object file, not a shared library; link it with -shared")
    if image.type != ENUM_E_TYPE["ET_DYN"]:
        raise span.error("it is an executable or a GPU image, not a shared library; an image goes in source=")
    return image


def _is_function(symbol: Symbol) -> bool:
    return symbol.type in (elf.FUNCTION, elf.INDIRECT_FUNCTION)
