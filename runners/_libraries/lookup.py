"""Find the exported functions that a launcher's name stands for."""

import difflib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._images.symbols import answers_to, base_name, declaration, readable
from kernelgate.runners._libraries.dwarf import from_dwarf
from kernelgate.runners._libraries.exports import exports_of, local_functions
from kernelgate.runners._libraries.loading import Library
from kernelgate.runners._libraries.prototypes import Prototype, from_mangled

_MOST_SUGGESTIONS = 5
# Demangling all of a large library's symbols would hold the message up.
_MOST_SEARCHED = 20_000


class Callee(Protocol):
    """A function of a loaded library that a launcher may call."""

    @property
    def library(self) -> Library: ...

    @property
    def file(self) -> Path: ...

    @property
    def address(self) -> int: ...

    @property
    def prototype(self) -> Prototype: ...

    @property
    def declaration(self) -> str: ...


@dataclass(frozen=True)
class Export:
    """One exported function of a loaded library, or of a library that it links."""

    library: Library
    file: Path
    symbol: str

    @cached_property
    def address(self) -> int:
        return self.library.address(self.symbol)

    @cached_property
    def prototype(self) -> Prototype:
        offset = exports_of(self.file).functions[self.symbol]
        return from_dwarf(self.file, self.symbol, offset) or from_mangled(self.symbol)

    @property
    def declaration(self) -> str:
        """Its C++ name and parameters, as a launcher may write them to choose among overloads."""
        return declaration(self.symbol)


def find(library: Library, name: str) -> list[Export]:
    """Return the overloads of a name, from the first file that has any. Raises `KernelFaultError` if none has."""
    for file in library.linked:
        if symbols := _matching(name, list(exports_of(file).functions)):
            return [Export(library, file, symbol) for symbol in symbols]
    raise KernelFaultError("bad-launch", _why_missing(library, name))


def _matching(name: str, symbols: list[str]) -> list[str]:
    if name in symbols:
        return [name]
    # A mangled name holds the plain one, and a library has too many to demangle them all.
    plain = base_name(name)
    found = [symbol for symbol in symbols if plain in symbol and answers_to(symbol, name)]
    # As in C++, `norm` means the global one even if `detail::norm` exists too.
    scoped = name.partition("(")[0].partition("<")[0].strip()
    return [symbol for symbol in found if readable(symbol).partition("<")[0] == scoped] or found


def _why_missing(library: Library, name: str) -> str:
    file = library.path
    if _matching(name, local_functions(file)):
        advice = 'it must not be static, and needs __attribute__((visibility("default"))) under -fvisibility=hidden'
        return f"{file.name} holds {name} and does not export it; {advice}"
    symbols = list(exports_of(file).functions)
    # With the right name and the wrong template arguments, the instances that exist are the best suggestions.
    instances = [readable(symbol) for symbol in _matching(base_name(name), symbols)]
    names = sorted({base_name(readable(symbol)) for symbol in symbols[:_MOST_SEARCHED]})
    close = instances[:_MOST_SUGGESTIONS] or difflib.get_close_matches(base_name(name), names, _MOST_SUGGESTIONS)
    if close:
        return f"{file.name} exports no function {name}; the nearest are {', '.join(close)}"
    if len(names) <= _MOST_SUGGESTIONS:
        return f"{file.name} exports no function {name}; it has {', '.join(names) or 'none'}"
    return f"{file.name} exports no function {name}; `nm -DC --defined-only {file.name}` lists those that it has"
