"""CUDA C++ to cubins through nvcc, for the sources that NVRTC cannot take."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate.runners._api.device import Parameter
from kernelgate.runners._compilers import signatures
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.objects import compile_object
from kernelgate.runners._images.demangling import demangled
from kernelgate.runners._images.elf import Elf
from kernelgate.runners._images.reading import codes, kernel_symbols
from kernelgate.runners._images.spans import Span
from kernelgate.runners._images.symbols import name_of, unqualified_name
from kernelgate.runners._sources.functions import is_name
from kernelgate.runners._sources.sources import Source

# We name each kernel from host code only. That instantiates it, and leaves the image as the project would build it.
_PRELUDE = f"""{signatures.PRELUDE}
template <int, class, class kg_F, kg_F kg_kernel> kg_F kernelgate_mention() {{ return kg_kernel; }}
"""
_MENTION = re.compile(r"_ZL?18kernelgate_mentionILi(\d+)E")


@dataclass(frozen=True)
class Module:
    """A source's image, with the symbol and the parameters of each kernel that was asked for by name."""

    data: bytes
    compiler: str
    kernels: dict[str, tuple[str, list[Parameter]]]
    #: The compiler's log for each name that it did not take.
    rejected: dict[str, str]
    ptx: Callable[[], Sequence[str]] = tuple


def compile_source(source: Source, target: str, cache: Path, name: str | None = None) -> Module:
    """Build a source with all the kernels that its launchers are known to name, and the kernel `name`."""
    known = [each for each in source.wanted if source.mentions(unqualified_name(each))]
    names = sorted(filter(is_name, {*known, *([name] if name else [])}))
    mentions = [
        f"void* kernelgate_kernel_{index} = (void*)&kernelgate_mention"
        f"<{index}, {signatures.codes_of(each)}, decltype(&{each}), &{each}>;"
        for index, each in enumerate(names)
    ]
    built = compile_object(source, target, cache, _PRELUDE, mentions)
    module = _read(built.data, source.path.name, target, tuple(names))
    rejected = {
        each: built.rejected[text] for each, text in zip(names, mentions, strict=True) if text in built.rejected
    }
    return replace(module, compiler=built.compiler.version, rejected=rejected, ptx=built.ptx)


@functools.lru_cache(maxsize=8)
def _read(data: bytes, file: str, target: str, names: tuple[str, ...]) -> Module:
    images = sorted(codes(data, file), key=lambda code: (not code.is_machine_code, code.chip.rstrip("af") != target))
    if not images:
        raise CompileError(file, "nvcc finds no device code in it")
    image = images[0]
    symbols = kernel_symbols(image)
    kernels = {}
    for symbol in Elf(Span.of(data, file)).symbols:
        if (mention := _MENTION.match(symbol.name)) and (kernel := _mentioned(symbol.name, symbols)):
            kernels[names[int(mention[1])]] = (kernel, signatures.parameters_in(symbol.name))
    return Module(image.read(), "", kernels, {})


def _mentioned(mention: str, symbols: list[str]) -> str | None:
    """Find the kernel that is a mention's last template argument. The demangler may leave its parameters out."""
    argument = demangled(mention).rpartition(", &")[2]
    for form, spell in (("({})>", _demangled), ("{}>", _demangled), ("{}>", name_of)):
        if found := [each for each in symbols if argument.startswith(form.format(spell(each)))]:
            return found[0] if len(found) == 1 else None
    return None


_demangled = functools.lru_cache(maxsize=1 << 14)(demangled)
