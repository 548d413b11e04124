"""CUDA C++ to an image: by NVRTC, which is quick, or by nvcc where NVRTC cannot take the source."""

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kernelgate.runners._api.device import Parameter
from kernelgate.runners._compilers import nvcc, toolchain
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._extras import missing_package
from kernelgate.runners._images.symbols import unqualified_name
from kernelgate.runners._sources.functions import is_name
from kernelgate.runners._sources.sources import Source

# Both compilers end with ptxas, so nvcc would fail there too.
_FROM_PTXAS = re.compile(r"^ptxas\b", re.MULTILINE)
# `kernelgate mutate` asks which #if branches are live through an error of its own. That alone is no reason for nvcc.
_ANSWER = re.compile(r"kernelgate_end\b.*\b1 error detected", re.DOTALL)
_HOST_CODE = re.compile(r"JIT mode|__host__ function")
_MISSING_HEADER = re.compile(r'(?:cannot|could not) open source file "([^"]+)"')
# These run on registers after they have returned, so their operands cannot live in memory.
_NEEDS_REGISTERS = re.compile(r"\b(wgmma|tcgen05)\.")

#: NVRTC's error for each source and target that it has refused.
_REFUSED: dict[tuple[str, ...], CompileError] = {}
#: What each source's kernels take, by the names that have been asked about.
_PARAMETERS: dict[tuple[str, ...], dict[str, list[Parameter]]] = {}


class Binary(NamedTuple):
    """A compiled image. `compiler` is empty if it was prebuilt. `symbol` is that of the C++ expression, if any."""

    data: bytes
    compiler: str = ""
    symbol: str | None = None
    #: The PTX that it was made from, for each target.
    ptx: Callable[[], Sequence[str]] = tuple


def nvrtc_version() -> str:
    """Return NVRTC's name and version, or raise `UnavailableError` if it is not installed."""
    try:
        from kernelgate.runners._compilers import nvrtc
    except ImportError:
        raise missing_package("NVRTC", "cuda") from None
    return nvrtc.version()


def compile_source(source: Source, target: str, cache: Path, expression: str | None = None) -> Binary:
    """Return a source's cubin or PTX, and the symbol of the kernel that the C++ `expression` names, if given."""
    try:
        return _with_nvrtc(source, target, cache, expression)
    except (CompileError, UnavailableError) as refusal:
        if isinstance(refusal, CompileError) and (_FROM_PTXAS.search(refusal.log) or _ANSWER.search(refusal.log)):
            raise
        _require_nvcc(source, refusal)
        # If neither compiler knows the target, NVRTC's message says so more clearly.
        if isinstance(refusal, UnavailableError) and not toolchain.builds_for(toolchain.nvcc(source.compiler), target):
            raise
    module = nvcc.compile_source(source, target, cache, expression)
    if expression is not None and expression not in module.kernels:
        raise CompileError(source.path.name, module.rejected.get(expression, f"{expression} is not a kernel"))
    return Binary(module.data, module.compiler, module.kernels[expression][0] if expression else None, module.ptx)


def unoptimised_ptx(source: Source, target: str, cache: Path, expression: str | None = None) -> list[str]:
    """Return PTX that has its lines, and its loops and private arrays as written. nvcc would take too long for that."""
    if not _is_for_nvrtc(source, target):
        return []
    from kernelgate.runners._compilers import nvrtc

    # The first still inlines, so that it is known which array a function is given.
    options = ("--Ofast-compile=mid", "--generate-line-info") if nvrtc.release() >= (12, 9) else ("-G",)
    plain = replace(source, options=(*source.options, *options))
    ptx = nvrtc.compile_source(plain, source.target_for(target), cache, *filter(None, [expression])).ptx
    return [] if _NEEDS_REGISTERS.search(ptx) else [ptx]


def instances(source: Source, target: str, cache: Path) -> dict[str, Binary]:
    """Build in one go the template instances that a source's launchers are known to name, if NVRTC takes them all."""
    names = [name for name in _known_names(source) if "<" in name]
    if len(names) < 2 or not _is_for_nvrtc(source, target):
        return {}
    from kernelgate.runners._compilers import nvrtc

    if (key := (source.scanned_digest, target, *names)) not in _REFUSED:
        try:
            data, symbols, _ = nvrtc.compile_source(source, source.target_for(target), cache, *names)
        except CompileError as error:
            _REFUSED[key] = error
        else:
            return {name: Binary(data, nvrtc.version(), symbol) for name, symbol in zip(names, symbols, strict=True)}
    return {}


def parameters(source: Source, target: str, cache: Path, name: str, listed: Iterable[str]) -> list[Parameter] | None:
    """Return the parameters of the kernel `name`, or None if that is a symbol or is not visible at the file's end.

    One compilation answers for all the kernels that are `listed` in the image, or that launchers are known to name.
    """
    with contextlib.suppress(KernelFaultError):
        if not _is_for_nvrtc(source, target):
            found = nvcc.compile_source(source, target, cache, name).kernels.get(name)
            return found[1] if found else None
        from kernelgate.runners._compilers import nvrtc

        ask = functools.partial(nvrtc.parameters, source, source.target_for(target), cache)
        plain = {each for each, count in Counter(listed).items() if count == 1 and re.fullmatch(r"[\w:]+", each)}
        names = sorted({*plain, *(each for each in _known_names(source) if "<" in each)})
        if (key := (source.digest, target, *names)) not in _PARAMETERS:
            _PARAMETERS[key] = {}
            with contextlib.suppress(CompileError):
                _PARAMETERS[key] = ask(names) if names else {}
        known = _PARAMETERS[key]
        if name not in known:
            known |= ask([name])
        return known[name]
    return None


def _known_names(source: Source) -> list[str]:
    return [name for name in source.wanted if is_name(name) and source.mentions(unqualified_name(name))]


def _is_for_nvrtc(source: Source, target: str) -> bool:
    """Tell whether NVRTC is here, knows the target, and has not refused the source."""
    try:
        _require_nvrtc(source, target)
    except (CompileError, UnavailableError):
        return False
    return True


def _require_nvrtc(source: Source, target: str) -> None:
    compiler = nvrtc_version()
    from kernelgate.runners._compilers import nvrtc

    if not nvrtc.knows(target):
        raise UnavailableError(f"{compiler} does not know {target}")
    if refusal := _REFUSED.get((source.scanned_digest, target)):
        raise refusal


def _with_nvrtc(source: Source, target: str, cache: Path, expression: str | None) -> Binary:
    _require_nvrtc(source, target)
    from kernelgate.runners._compilers import nvrtc

    try:
        program = nvrtc.compile_source(source, source.target_for(target), cache, *filter(None, [expression]))
    except CompileError as error:
        if expression is None:
            _REFUSED[source.scanned_digest, target] = error
        raise
    return Binary(program.data, nvrtc.version(), next(iter(program.symbols), None), lambda: [program.ptx])


def _require_nvcc(source: Source, refusal: CompileError | UnavailableError) -> None:
    """Raise what stopped NVRTC if nvcc is not here. A source that plainly needs nvcc is not at fault."""
    try:
        toolchain.nvcc(source.compiler)
        toolchain.host_compiler(is_c=False)
    except UnavailableError as missing:
        log = refusal.log if isinstance(refusal, CompileError) else ""
        header = _MISSING_HEADER.search(log)
        if _HOST_CODE.search(log) or (header and f"<{header[1]}>" in source.code):
            raise UnavailableError(f"NVRTC cannot take {source.path.name}, and {missing}") from None
        raise refusal from None
