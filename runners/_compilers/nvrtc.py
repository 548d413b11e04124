"""CUDA C++ to cubins through NVRTC, which needs no GPU."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from kernelgate.runners._api.device import Parameter
from kernelgate.runners._compilers import signatures
from kernelgate.runners._compilers.cache import Compiled, cached
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.headers import add_shadowing_headers, follow_macros
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._extras import missing_package
from kernelgate.runners._sources.mirror import compilable
from kernelgate.runners._sources.options import located
from kernelgate.runners._sources.sources import Source


def _defined(**macros: str) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in macros.items())


# NVRTC has no C library. These stand in for the headers that kernels written for nvcc include.
_STANDARD_HEADERS = {
    "stdint": "#include <cuda/std/cstdint>\n",
    "float": _defined(FLT_MAX="0x1.fffffep127f", FLT_MIN="0x1p-126f", FLT_EPSILON="0x1p-23f"),
    "limits": "#include <cuda/std/climits>\n",
    "stddef": "",
    "math": _defined(INFINITY="(1.0f / 0.0f)", NAN="(0.0f / 0.0f)"),
}

# NVRTC first looks for a header beside the program's name, and takes a bare name to be in the current folder.
_NOWHERE = "/nonexistent/"

_PROBE = f"{signatures.PRELUDE}template <int, class> __global__ void kernelgate_probe_of() {{}}\n"
# What a project's build tells nvcc about host code and headers. NVRTC has no host code, and is given the folders.
_FOR_NVCC_ALONE = re.compile(
    r"-O\d|-Xcompiler=(?!(.*,)?-[DUIi]).*|-ccbin=.*|-isystem .*|--?(expt-|extended-lambda|default-stream|allow-).*"
)
# A header of the runtime, of CCCL and of the compiler. pip has a package for each.
_PARTS = ("cuda_runtime_api.h", "cuda/std/version", "crt/host_defines.h")
# Below an installation's top: a toolkit's and CUDA 13's wheels', then conda's, then CUDA 12's wheels'.
_INCLUDE_FOLDERS = ("include", "include/cccl", "targets/*/include", "targets/*/include/cccl", "cuda_*/include")
_RUNTIME_VERSION = re.compile(rb"#define\s+CUDART_VERSION\s+(\d+)")


class Program(NamedTuple):
    """A cubin, the symbol for each C++ expression, and the PTX that the cubin was made from."""

    data: bytes
    symbols: list[str]
    ptx: str


@functools.cache
def release() -> tuple[int, int]:
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except (RuntimeError, OSError):
        raise missing_package("NVRTC", "cuda") from None
    return major, minor


def version() -> str:
    return "NVRTC {}.{}".format(*release())


def knows(architecture: str) -> bool:
    """Return whether this NVRTC can compile for an architecture, such as "sm_90a"."""
    return architecture.rstrip("af") in (f"sm_{number}" for number in _checked(nvrtc.nvrtcGetSupportedArchs())[0])


def compile_source(source: Source, architecture: str, cache: Path, *expressions: str) -> Program:
    """Compile a source, with the kernels that C++ expressions name."""

    def build() -> Compiled:
        with compilable(source) as plain:
            program = _compile(plain, source.text, architecture, expressions)
        return program.data, (program.symbols, program.ptx)

    _learn_headers(source, architecture, cache)
    data, (symbols, ptx) = cached(cache, source, (version(), _toolkit_folders(), architecture, expressions), build)
    return Program(data, symbols, ptx)


def parameters(source: Source, architecture: str, cache: Path, names: Sequence[str]) -> dict[str, list[Parameter]]:
    """Return the parameters of the kernels that C++ expressions name.

    They come from a second compilation, with a probe appended, so that the image stays as the user wrote it.
    """

    def build() -> Compiled:
        probes = [f"kernelgate_probe_of<{index}, {signatures.codes_of(name)}>" for index, name in enumerate(names)]
        with compilable(source) as plain:
            return b"", _compile(plain, f"{source.text}\n{_PROBE}", architecture, probes).symbols

    _learn_headers(source, architecture, cache)
    _, symbols = cached(cache, source, (version(), _PROBE, architecture, list(names)), build)
    return dict(zip(names, map(signatures.parameters_in, symbols), strict=True))


def _learn_headers(source: Source, architecture: str, cache: Path) -> None:
    source.learn_environment(r"NVRTC_\w+_FLAGS|NV_NVVM_VERSION")
    add_shadowing_headers(source, _toolkit_folders(), version())
    key = (version(), _toolkit_folders(), architecture)
    follow_macros(source, cache, key, lambda probe: _compile(probe, probe.text, architecture, []))


def _compile(source: Source, text: str, architecture: str, expressions: Sequence[str]) -> Program:
    headers = {
        spelling.encode(): f"#pragma once\n{body}".encode()
        for name, body in _STANDARD_HEADERS.items()
        for spelling in (f"{name}.h", f"c{name}")
    }
    folders = dict.fromkeys((*source.include_folders, *_toolkit_folders(), *source.search_folders))
    options = [f"-I{folder}" for folder in folders]
    unused = set(filter(_FOR_NVCC_ALONE.fullmatch, source.project.options if source.project else ()))
    options += [located(option, source.search_folders) for option in source.plain_options if option not in unused]
    if not any(option.startswith(("-arch", "--gpu-architecture")) for option in options):
        options.append(f"--gpu-architecture={architecture}")
    text, name = f"#line 1 {json.dumps(source.path.name, ensure_ascii=False)}\n{text}", _NOWHERE + source.path.name
    created = nvrtc.nvrtcCreateProgram(
        text.encode(), name.encode(), len(headers), list(headers.values()), list(headers)
    )
    (program,) = _checked(created)
    try:
        for expression in expressions:
            _checked(nvrtc.nvrtcAddNameExpression(program, expression.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            message = log.decode(errors="replace").replace(_NOWHERE, "").strip("\0\n ") or status.name
            raise CompileError(source.path.name, message)
        symbols = [_checked(nvrtc.nvrtcGetLoweredName(program, each.encode()))[0].decode() for each in expressions]
        binary = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        ptx = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        # A virtual architecture in the options gives PTX alone.
        return Program(binary or ptx, symbols, ptx.rstrip(b"\0").decode(errors="replace"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _toolkit_folders() -> list[str]:
    return headers_for(release(), _installations())


def headers_for(wanted: tuple[int, int], installations: Iterable[Path]) -> list[str]:
    """Return the folders of CUDA's headers for a release, from the first installation that has each part.

    Another minor release's serve only where there are none of this one's, and another major release's never do.
    """
    exact: list[Path] = []
    others: list[Path] = []
    for top in installations:
        folders = [folder for pattern in _INCLUDE_FOLDERS for folder in sorted(top.glob(pattern))]
        found = _runtime_release(folders)
        if found == wanted:
            exact += folders
            if all(any((folder / header).is_file() for folder in exact) for header in _PARTS):
                break
        elif found[0] == wanted[0]:
            others += folders
    if not exact + others:
        raise missing_package("the CUDA {}.{} runtime, whose headers NVRTC needs,".format(*wanted), "cuda")
    parts = (next((folder for folder in exact + others if (folder / header).is_file()), None) for header in _PARTS)
    return list(dict.fromkeys(str(folder.resolve()) for folder in parts if folder))


def _installations() -> Iterator[Path]:
    """Yield the top of each installation of CUDA, starting with those around the NVRTC that this process has loaded."""
    library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    yield from Path(library).resolve().parents[1:3] if library else ()
    yield from (top for root in sys.path for name in ("nvidia/cu13", "nvidia") if (top := Path(root, name)).is_dir())
    yield from (Path(text) for name in ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH") if (text := os.environ.get(name)))
    yield from sorted(Path("/usr/local").glob("cuda*"))
    yield Path("/usr")


def _runtime_release(folders: Iterable[Path]) -> tuple[int, int]:
    for folder in folders:
        with contextlib.suppress(OSError):
            if stated := _RUNTIME_VERSION.search((folder / _PARTS[0]).read_bytes()):
                return divmod(int(stated[1]) // 10, 100)
    return 0, 0


def _fetch(program: object, get_size: Any, get: Any) -> bytes:
    data = bytes(_checked(get_size(program))[0])
    if data:
        _checked(get(program, data))
    return data


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the values of an NVRTC call's result, or raise if its status is an error."""
    if result[0]:
        raise UnavailableError(f"NVRTC failed with {result[0].name}")
    return result[1:]
