"""A stand-in for a target chip that is not here. It compiles and reads images for gate 5, and runs nothing."""

import contextlib
import functools
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from kernelgate.runners._api.device import DeviceInfo, Function, Image, ImageDevice, Limits, Parameter, Resources
from kernelgate.runners._chips.loadable import loadable_code, loadable_ptx, why_no_code, without_code_for
from kernelgate.runners._chips.table import Chip, CudaChip
from kernelgate.runners._compilers import cuda, ptxas
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.offline import as_cubin, compile_for
from kernelgate.runners._compilers.templates import instantiate
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._images.reading import codes, kernel_symbols, usages
from kernelgate.runners._images.records import Code, ImageError, Usage
from kernelgate.runners._images.symbols import matching, name_of, only_match, with_kinds
from kernelgate.runners._sources.files import decode_text
from kernelgate.runners._sources.metal import may_define, without_constants
from kernelgate.runners._sources.sources import CUDA_SUFFIXES, Source

# How ptxas and clang refuse more static shared memory than the chip has.
_TOO_MUCH_SHARED = re.compile(r"uses too much shared data|local memory \(\d+\) exceeds limit")
_METAL_KERNEL = re.compile(r"(?:\bkernel|\[\[\s*kernel\b[^;{]*?\]\])\s+void\s+(\w+)\s*\(")
_CUDA_PARAMETERS: dict[object, list[Parameter] | None] = {}


class ChipDevice(ImageDevice):
    """A target chip, as a device that can only load images.

    `pipelines` has the declared resources of Metal functions. `planted` is a control's injected fault: it replaces
    fields of each kernel's `Usage`.
    """

    def __init__(
        self, chip: Chip, runner: str, pipelines: Mapping[str, Mapping[str, Any]], planted: Mapping[str, Any]
    ) -> None:
        self.chip = chip
        self.limits = Limits(chip.threads, chip.threads_by_axis, chip.groups_by_axis, chip.shared_bytes)
        if isinstance(chip, CudaChip):
            self.limits = replace(self.limits, has_tensor_maps=chip.tensor_maps)
        self.info = DeviceInfo(
            backend=chip.backend,
            runner=runner,
            name=chip.name,
            driver="none",
            compiler=f"a compiler for {chip.target}",
            max_threads=chip.threads,
            max_shared_bytes=chip.shared_bytes,
            chip=chip.target,
            multiprocessors=chip.cores if isinstance(chip, CudaChip) else None,
        )
        self._pipelines = pipelines
        self._planted = planted

    def load(self, source: Source, cache: Path) -> "ChipImage":
        if source.path.suffix == ".metal":
            return _MetalImage(source, self.chip, self._pipelines)
        return _CompiledImage(source, self.chip, cache, self._planted)

    def allocate(self, *request: object) -> NoReturn:
        raise UnavailableError(f"{self.chip.name} is not here")

    def synchronize(self) -> None:
        """Nothing runs."""


class ChipFunction(Function):
    """A kernel that can be read but not launched. A library may hold several builds of it, each in `usages`."""

    def __init__(self, name: str, found: Sequence[Usage], parameters: Sequence[Parameter] | None) -> None:
        self.name = name
        self.usages = found
        self.parameters = parameters
        first = found[0]
        self.resources = Resources(first.max_threads or 0, first.shared_bytes, first.spill_bytes, first.registers)

    def launch(self, *launch: object) -> NoReturn:
        raise UnavailableError(f"{self.name} is only read")


class ChipImage(Image):
    """A source or a prebuilt file, as one target chip would load it."""

    #: The compilers that we ran to make the machine code. It is empty for a prebuilt image.
    compilers: set[str]


class _Contents(NamedTuple):
    """What a file has for one chip."""

    codes: list[Code]
    usages: dict[str, list[Usage]]
    #: The PTX that the driver would compile, for each kernel that has no machine code.
    ptx: dict[str, list[Code]]


class _CompiledImage(ChipImage):
    """An image whose resources are read from its machine code, which is compiled first if need be."""

    def __init__(self, source: Source, chip: Chip, cache: Path, planted: Mapping[str, Any]) -> None:
        self._source, self._chip, self._cache, self._planted = source, chip, cache, planted
        self.compilers, self.digests = set(), {}
        with self._translating_errors():
            self._codes, self._usages, self._ptx = self._build(None)[0]

    def names(self) -> list[str]:
        return sorted(self._listing.values())

    def listed_name(self, function: Function) -> str:
        assert isinstance(function, ChipFunction)
        symbol = function.usages[0].name
        return self._listing.get(symbol) or name_of(symbol)

    @functools.cached_property
    def _listing(self) -> dict[str, str]:
        """What a launcher calls each symbol. Overloads share a name, so they go by their symbols."""
        names = {symbol: name_of(symbol) for symbol in (*self._usages, *self._ptx)}
        uses = Counter(names.values())
        return {symbol: name if uses[name] == 1 else symbol for symbol, name in names.items()}

    def function(self, name: str) -> Function | None:
        with self._translating_errors():
            found = self._find(name)
        if not found:
            return None
        if any(usage.unlinked for usage in found):
            raise UnavailableError(f"{name} calls code that is not linked yet, so its resources are not final")
        overridden = [replace(usage, **self._planted) for usage in found]
        return ChipFunction(name, overridden, self._parameters(name, found[0]))

    def _find(self, name: str) -> list[Usage]:
        symbols = {*self._usages, *self._ptx}
        # Only the compiler can choose among the overloads of a source.
        if self._source.path.suffix in (*CUDA_SUFFIXES, ".hip") and len(matching(name, symbols)) != 1:
            return self._instantiate(name)
        if symbol := only_match(name, symbols):
            return self._usages_of(symbol)
        self._fail_if_built_for_other_chips(name)
        return []

    def _build(self, expression: str | None) -> tuple[_Contents, str | None]:
        """Compile the source. Return its contents, and the symbol of the template instance `expression`, if given."""
        source, target = self._source, self._chip.target
        together = cuda.instances(source, target, self._cache) if expression and self._chip.backend == "cuda" else {}
        if expression in together:
            binary = as_cubin(together[expression], source.path.name, target, self._cache)
        else:
            binary = compile_for(source, target, self._cache, expression)
        # The receipt already hashes a prebuilt image as a file.
        if binary.compiler:
            self.compilers.add(binary.compiler)
            self.digests[expression or ""] = hashlib.sha256(binary.data).hexdigest()
        return _contents(binary.data, self._source.path.name, self._chip), binary.symbol

    def _instantiate(self, name: str) -> list[Usage]:
        """Compile the source again with the template instance `name`, and return that kernel's resources."""
        instance = instantiate(self._source, name, self._build)
        if instance is None:
            return []
        built, symbol = instance
        return built.usages.get(symbol or "", [])

    def _usages_of(self, symbol: str) -> list[Usage]:
        """Return the resources of each build of a symbol, assembling those that are only PTX."""
        found = list(self._usages.get(symbol, ()))
        for code in self._ptx.get(symbol, ()):
            text = decode_text(code.read().rstrip(b"\0"))
            cubin = ptxas.assemble(text, self._source.path.name, self._chip.target, self._cache)
            self.compilers.add(f"{ptxas.version()}, from its PTX")
            found += _by_symbol(codes(cubin, self._source.path.name)).get(symbol, [])
        return found

    def _fail_if_built_for_other_chips(self, name: str) -> None:
        """Raise "no-code" if the kernel is in a part of the library that was built only for other chips."""
        for code in without_code_for(self._codes, self._chip):
            if code.is_machine_code and matching(name, kernel_symbols(code)):
                why = why_no_code([each for each in self._codes if each.unit == code.unit], self._chip)
                raise KernelFaultError("no-code", f"the part of {self._source.path.name} with {name} {why}")

    def _parameters(self, name: str, usage: Usage) -> Sequence[Parameter] | None:
        """Return a kernel's parameters, with the most exact types that its compiler, symbol or image gives."""
        if self._source.path.suffix in CUDA_SUFFIXES and self._chip.backend == "cuda":
            # Asking costs a compilation, so chips that agree on the symbol and the sizes share the answer.
            key = (self._source.digest, usage.name, usage.parameters)
            if key not in _CUDA_PARAMETERS:
                listed = map(name_of, self._usages)
                _CUDA_PARAMETERS[key] = cuda.parameters(self._source, self._chip.target, self._cache, name, listed)
            if (told := _CUDA_PARAMETERS[key]) is not None:
                return told
        if usage.parameters is None or self._chip.backend == "xpu":
            return usage.parameters
        return with_kinds(usage.name, usage.parameters, self._source.text)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Give the reason "compile-error" to a corrupt image, and "shared-memory" to too much static shared memory."""
        try:
            yield
        except ImageError as error:
            raise KernelFaultError("compile-error", str(error)) from None
        except CompileError as error:
            if not _TOO_MUCH_SHARED.search(error.log):
                raise
            summary = f"{self._source.path.name} has more static shared memory than its compiler allows"
            raise KernelFaultError("shared-memory", f"{summary}\n{error.log}") from None


class _MetalImage(ChipImage):
    """A Metal source. Only Apple's compiler can read it, so its resources are those that `pipelines=` declares."""

    def __init__(self, source: Source, chip: Chip, pipelines: Mapping[str, Mapping[str, Any]]) -> None:
        self._source, self._chip = source, chip
        self._pipelines = {name: entry for name, entry in pipelines.items() if may_define(source, name)}
        self.compilers, self.digests = {"the figures in pipelines="}, {}

    def names(self) -> list[str]:
        plain = re.sub(r"\btemplate\s*<[^;{]*", "", self._source.code)
        return sorted({*map(without_constants, self._pipelines), *_METAL_KERNEL.findall(plain)})

    def listed_name(self, function: Function) -> str:
        return without_constants(function.name)

    def function(self, name: str) -> Function | None:
        if name not in self._pipelines:
            # A template's instance gets its name in quotes, from [[host_name]].
            if (plain := without_constants(name)) in self.names() or f'"{plain}"' in self._source.code:
                advice = "gate 5 prints one on a Mac"
                raise KernelFaultError("bad-launch", f"pipelines= has no entry for {name}; {advice}")
            return None
        entry = self._pipelines[name]
        limit = entry.get("max_threads")
        recorded = limit.get(self._chip.name) if isinstance(limit, Mapping) else limit
        return ChipFunction(name, [Usage(name, shared_bytes=entry["shared_bytes"], max_threads=recorded)], None)


@functools.lru_cache(maxsize=32)
def _contents(data: bytes, name: str, chip: Chip) -> _Contents:
    """Read what a file has for a chip. It is cached, since many declarations may name one large library."""
    images = list(codes(data, name))
    machine_code, ptx = loadable_code(images, chip), loadable_ptx(images, chip)
    entries: dict[str, list[Code]] = {}
    for code in ptx:
        for symbol in set(kernel_symbols(code)):
            entries.setdefault(symbol, []).append(code)
    if not (machine_code or entries):
        raise KernelFaultError("no-code", f"{name} {why_no_code(images, chip)}")
    return _Contents(images, _by_symbol(machine_code), entries)


def _by_symbol(images: Iterable[Code]) -> dict[str, list[Usage]]:
    found: dict[str, list[Usage]] = {}
    for usage in dict.fromkeys(usage for code in images for usage in usages(code)):
        found.setdefault(usage.name, []).append(usage)
    return found
