"""Compile a source for a chip that need not be here."""

from pathlib import Path

from kernelgate.runners._compilers import cuda, hip_clang, ocloc, ptxas
from kernelgate.runners._compilers.cuda import Binary
from kernelgate.runners._sources.files import decode_text
from kernelgate.runners._sources.sources import CUDA_SUFFIXES, HIP_SUFFIXES, Source


def compile_for(source: Source, target: str, cache: Path, expression: str | None = None) -> Binary:
    """Compile a source for a `target` such as sm_90, gfx942 or pvc. A prebuilt image is returned unchanged.

    `expression` names a C++ template to instantiate. Raises `KernelFaultError` for a fault in the source, and
    `UnavailableError` when there is no compiler for the target.
    """
    suffix, name = source.path.suffix, source.path.name
    if suffix in HIP_SUFFIXES and hip_clang.is_target(target):
        data, symbol = hip_clang.compile_source(source, target, cache, expression)
        return Binary(data, hip_clang.version(), symbol)
    if suffix in CUDA_SUFFIXES:
        return as_cubin(cuda.compile_source(source, target, cache, expression), name, target, cache)
    if suffix == ".ptx":
        return Binary(ptxas.assemble(source.text, name, target, cache), ptxas.version())
    if suffix in (".cl", ".spv"):
        return Binary(ocloc.compile_source(source, target, cache), ocloc.version())
    return Binary(source.data)


def as_cubin(binary: Binary, name: str, target: str, cache: Path) -> Binary:
    """Assemble what is PTX. Options that name a virtual architecture leave that step to the driver."""
    if binary.data.startswith(b"\x7fELF"):
        return binary
    data = ptxas.assemble(decode_text(binary.data.rstrip(b"\0")), name, target, cache)
    return Binary(data, f"{binary.compiler} and {ptxas.version()}", binary.symbol)
