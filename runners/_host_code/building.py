"""Build a kernel's sources into a library, and find the host functions that its launcher names."""

import ctypes
import difflib
import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelgate.runners._compilers.cache import library_file
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.objects import ObjectFile, compile_object
from kernelgate.runners._compilers.pytorch import PyTorch
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._host_code import pointers
from kernelgate.runners._host_code.linking import link
from kernelgate.runners._host_code.pointers import FunctionPointer
from kernelgate.runners._libraries import dwarf, lookup
from kernelgate.runners._libraries.loading import Library
from kernelgate.runners._libraries.lookup import Callee
from kernelgate.runners._libraries.prototypes import Prototype
from kernelgate.runners._sources.functions import functions_in
from kernelgate.runners._sources.sources import Source

_MOST_SUGGESTIONS = 5


class NotBuiltError(UnavailableError):
    """A launcher computes a name that the build did not include, so the library must be built again with it."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} was first named when the library could no longer be built again")
        self.name = name


@dataclass(frozen=True)
class Unit:
    """One source's object, with the pointers that were tried for each name."""

    source: Source
    built: ObjectFile
    tried: dict[str, list[FunctionPointer]]

    def accepted(self, name: str) -> list[FunctionPointer]:
        return [each for each in self.tried[name] if each.code not in self.built.rejected]


@dataclass(frozen=True)
class _Pointed:
    """A function that an exported pointer leads to."""

    library: Library
    file: Path
    address: int
    prototype: Prototype
    declaration: str


class TensorFunction(NamedTuple):
    """The addresses of a function that takes or returns tensors, and of the code that calls it for Python."""

    address: int
    caller: int


@dataclass(frozen=True)
class BuiltLibrary:
    """A library that we have built. `inputs` are the other libraries and objects that were linked."""

    path: Path
    units: list[Unit]
    inputs: list[Path]

    @property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of each object, by its source's name."""
        return {unit.source.path.name: hashlib.sha256(unit.built.data).hexdigest() for unit in self.units}

    @property
    def pytorch(self) -> PyTorch | None:
        """The PyTorch that it links, if any."""
        return next(filter(None, (unit.built.pytorch for unit in self.units)), None)

    def tensor_functions(self, library: Library, name: str) -> tuple[list[TensorFunction], bool]:
        """Return the overloads of a name that have tensors, and whether it has others, which `find` returns."""
        unit = self._unit_with(name)
        found = [(_read_pointer(library, each.variable), _caller(library, unit, each)) for each in unit.accepted(name)]
        return [TensorFunction(*each) for each in found if each[1]], not all(caller for _, caller in found)

    def find(self, library: Library, name: str) -> Sequence[Callee]:
        """Return the overloads of a name in this library, once it is loaded. Raises `KernelFaultError` for none."""
        unit = self._unit_with(name)
        found: dict[tuple[str, int], _Pointed] = {}
        plain = [each for each in unit.accepted(name) if not _caller(library, unit, each)]
        for pointer in sorted(plain, key=lambda each: not each.is_direct):
            address = _read_pointer(library, pointer.variable)
            if pointed := dwarf.through_pointer(self.path, pointer.variable):
                prototype, types = pointed
                declaration = f"{pointer.function}({types})"
                # A call without its last arguments may be written for each declaration of one function.
                if pointer.is_direct or all(declaration != other for other, _ in found):
                    found[declaration, address] = _Pointed(library, self.path, address, prototype, declaration)
        if found:
            return list(found.values())
        try:
            # As for any library: a mangled symbol, a template's only instance, or a function of one that it links.
            return lookup.find(library, name)
        except KernelFaultError:
            raise _not_callable(unit, name) from None

    def _unit_with(self, name: str) -> Unit:
        unit = next((each for each in self.units if name in each.tried), None)
        if unit is None:
            raise NotBuiltError(name)
        return unit


def _read_pointer(library: Library, variable: str) -> int:
    return ctypes.c_void_p.from_address(library.address(variable)).value or 0


def _caller(library: Library, unit: Unit, pointer: FunctionPointer) -> int:
    return _read_pointer(library, pointer.tensor_caller) if unit.built.pytorch else 0


def compile_unit(source: Source, names: Iterable[str], target: str | None, cache: Path) -> Unit:
    """Compile a source, with a pointer to each function of these names."""
    prelude = "" if source.path.suffix == ".c" else pointers.PRELUDE
    tried = {name: pointers.guessed_pointers(source, name) for name in sorted(names)}
    needs_types = not all(pointers.always_has_tensors(source, name) for name in tried)
    while True:
        codes = list(dict.fromkeys(pointer.code for each in tried.values() for pointer in each))
        unit = Unit(source, compile_object(source, target, cache, prelude, codes, needs_types=needs_types), tried)
        # A macro or an #if may have misled the guess.
        more = {
            name: [*tried[name], *plain]
            for name in tried
            if not unit.accepted(name) and not set(plain := pointers.plain_pointers(source, name)) <= set(tried[name])
        }
        if not more:
            return unit
        tried = tried | more


def names_by_source(sources: Sequence[Source], more: Iterable[str] = ()) -> list[tuple[Source, list[str]]]:
    """Share out among sources the names that their launchers are known to use, and some `more`."""
    homes = {name: pointers.home_of(name, sources) for name in {*sources[0].wanted, *more}}
    return [(source, [name for name, home in homes.items() if home is source]) for source in sources]


def link_units(units: list[Unit], target: str | None, cache: Path, recorded_for: object = None) -> BuiltLibrary:
    """Link a library. With `recorded_for`, it has the stand-in runtime, and shares its variables with no other use."""
    sources, objects = [unit.source for unit in units], [unit.built for unit in units]
    linked = link(sources, objects, target, cache, is_recorded=recorded_for is not None)
    return BuiltLibrary(
        library_file(linked.data, f"{sources[0].path.name}.so", cache, recorded_for), units, linked.inputs
    )


def _not_callable(unit: Unit, name: str) -> KernelFaultError:
    file, declared = unit.source.path.name, pointers.declarations(unit.source, name)
    log = next((unit.built.rejected[each.code] for each in unit.tried[name] if each.code in unit.built.rejected), "")
    if declared and "<" not in name and all(each.is_template for each in declared):
        return KernelFaultError("bad-launch", f'{name} is a template; give its arguments, as in lib["{name}<float>"]')
    if len({each.parameters for each in declared}) > 1 and "overload" in log and "(" not in name:
        advice = f'give its parameters\' types, as in lib["{name}(float*, int)"]'
        return KernelFaultError("bad-launch", f"{name} is overloaded in {file}; {advice}\n{log}")
    if declared and log:
        return CompileError(f"{name} of {file}", log)
    names = sorted({each.name for each in functions_in(unit.source.text) if not each.name.startswith("__")})
    close = difflib.get_close_matches(name.partition("<")[0], names, _MOST_SUGGESTIONS)
    listed = f"; the nearest are {', '.join(close)}" if close else f"; it has {', '.join(names[:_MOST_SUGGESTIONS])}"
    return KernelFaultError("bad-launch", f"{file} has no host function {name}{listed if names else ''}\n{log}".strip())
