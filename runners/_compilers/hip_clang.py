"""HIP to AMD code objects through clang.

Code that is run needs ROCm. Gate 5 only measures code, so there a plain clang and our stand-ins for ROCm's headers do,
as long as the kernel uses only the basics.
"""

import contextlib
import functools
import json
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelgate.runners._api.device import Parameter
from kernelgate.runners._compilers import signatures
from kernelgate.runners._compilers.cache import Compiled, cached
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.headers import follow_macros
from kernelgate.runners._compilers.toolchain import Compiler, dependencies
from kernelgate.runners._compilers.tools import ToolRun, find_tool, run_tool
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._sources.mirror import compilable
from kernelgate.runners._sources.options import PATH_VARIABLES, command_words
from kernelgate.runners._sources.sources import Source

_STAND_INS = Path(__file__).parent
# Each of our stand-in headers, and the ROCm headers that it replaces.
_HEADERS = {
    "hip_runtime.h": ("hip_runtime.h", "hip_runtime_api.h", "hip_vector_types.h", "hip_math_constants.h"),
    "hip_halves.h": ("hip_fp16.h", "hip_bf16.h", "hip_bfloat16.h"),
}
_KEYWORDS = [
    *(f"-D__{name}__=__attribute__(({name}))" for name in ("global", "device", "host", "shared", "constant")),
    "-D__forceinline__=inline __attribute__((always_inline))",
    "-D__launch_bounds__(threads,...)="
    "__attribute__((amdgpu_flat_work_group_size(1,threads) __VA_OPT__(,amdgpu_waves_per_eu(__VA_ARGS__))))",
]
# What only the real headers and libraries could supply.
_NEEDS_ROCM = re.compile(
    r"'(hip|roc|amd|ck)[^']*' file not found|undefined (hidden )?symbol: __oc"
    r"|(undeclared identifier|unknown type name|no member named|no matching function for call to) "
    r"'(__(?!builtin)|hip|atomic|make_|warp)"
)
_NO_TOOLCHAIN = re.compile(
    r"invalid target ID|unsupported HIP gpu arch|No available targets|unable to execute command: (Exec|posix_spawn)"
    r"|cannot find (ROCm device library|HIP runtime)"
)
_SYSTEM_FOLDERS = (Path("/usr/include"), Path("/usr/lib"), Path("/usr/lib64"))
# We choose the chip, and an image is linked with nothing else.
_NOT_FOR_AN_IMAGE = re.compile(r"--(offload-arch|amdgpu-target|cuda-gpu-arch)|-fgpu-rdc")
_INSTANCE = "kernelgate_instance"


def version() -> str:
    program, has_rocm = _compiler()
    return _version_of(program) + (" of ROCm" if has_rocm else " without ROCm")


@functools.cache
def _full_version(program: str) -> str:
    return run_tool([program, "--version"]).output


def _version_of(program: str) -> str:
    release = re.search(r"version (\d[\d.]*)", _full_version(program))
    return f"clang {release[1] if release else 'of an unknown release'}"


def is_target(target: str | None) -> bool:
    return target is not None and target.startswith("gfx")


def rocm_compiler() -> Compiler:
    """Return a compiler with ROCm's headers and libraries, as code that is run needs. Raises `UnavailableError`."""
    with contextlib.suppress(UnavailableError):
        program, has_rocm = _compiler()
        if has_rocm:
            return Compiler(program, version())
    raise UnavailableError("ROCm's compiler is not found; put amdclang++ on the PATH, or set $ROCM_PATH")


def _compiler() -> tuple[str, bool]:
    """Return the compiler's path, and whether it has ROCm."""
    try:
        return find_tool("amdclang++"), True
    except UnavailableError:
        program = find_tool("clang++")
        return program, _finds_rocm(program, os.environ.get("ROCM_PATH"))


@functools.cache
def _finds_rocm(program: str, rocm_path: str | None) -> bool:
    """Tell whether a plain clang finds HIP's headers and device libraries, as with a distribution's packages."""
    return not run_tool([program, "-###", "-x", "hip", "--cuda-device-only", os.devnull]).status


def rocm_folders(compiler: Compiler) -> list[Path]:
    """Return the folders that may hold ROCm's own headers."""
    # ROCm keeps clang in lib/llvm/bin or llvm/bin.
    prefixes = list(Path(compiler.program).resolve().parents[2:4])
    prefixes += [Path(named).resolve() for named in [os.environ.get("ROCM_PATH")] if named]
    folders = [prefix / "include" for prefix in prefixes if (prefix / "include" / "hip").is_dir()]
    # Older releases link each component's folder from elsewhere.
    return [*folders, *((folder / "hip").resolve() for folder in folders)]


def compile_source(source: Source, architecture: str, cache: Path, expression: str | None = None) -> Compiled:
    """Return a source's code object, and the symbol of the kernel that the C++ `expression` names, if given."""

    def build() -> Compiled:
        with tempfile.TemporaryDirectory() as folder, compilable(source) as plain:
            return _compile(plain, architecture, expression, Path(folder))

    def run_probe(probe: Source) -> None:
        raise CompileError(source.path.name, _preprocess(probe, architecture, "-fsyntax-only").output)

    key = _key(architecture)
    source.learn_environment("|".join((*PATH_VARIABLES, "HIP_DEVICE_LIB_PATH")))
    follow_macros(source, cache, key, run_probe)
    _add_listed_headers(source, architecture)
    return cached(cache, source, (*key, expression), build)


def object_options(source: Source, own: Sequence[str], target: str) -> list[str]:
    """Write the options that build a source with its host code, given its `own`."""
    # hipcc's defaults. A project's command says how it is optimised, even by saying nothing.
    usual = [] if source.project else ["-O3", "-std=c++17"]
    kept = [word for word in own if word == "-fgpu-rdc" or not _NOT_FOR_AN_IMAGE.match(word)]
    language = "c" if source.path.suffix == ".c" else "hip"
    # Clang would otherwise name the unit by its temporary folder.
    return [*usual, *kept, f"-x{language}", f"--offload-arch={target}", f"-cuid={source.scanned_digest[:16]}"]


def parameters(source: Source, architecture: str, cache: Path, names: Sequence[str]) -> dict[str, list[Parameter]]:
    """Return the parameters of a compiled source's kernels, but for those not visible at the end of the file."""

    def build() -> Compiled:
        with tempfile.TemporaryDirectory() as folder, compilable(source) as plain:
            module = _as_ir(plain, architecture, _mentions(names), Path(folder))
        return b"", dict(re.findall(r"kernelgate_mentionILi(\d+)E(\w+)", module))

    found = cached(cache, source, (*_key(architecture), _mentions(names)), build)[1]
    if not found and len(names) > 1:
        return {key: value for name in names for key, value in parameters(source, architecture, cache, [name]).items()}
    return {names[int(index)]: signatures.parameters_in(symbol) for index, symbol in found.items()}


def _mentions(names: Sequence[str]) -> str:
    """Write code whose symbols spell each kernel's parameters."""
    lines = [signatures.PRELUDE, "template <int, class> __attribute__((device, used)) void kernelgate_mention() {}"]
    for index, name in enumerate(names):
        lines.append(
            f"template __attribute__((device)) void kernelgate_mention<{index}, {signatures.codes_of(name)}>();"
        )
    return "\n".join(lines)


def _key(architecture: str) -> tuple[object, ...]:
    # Two releases of ROCm may have clangs of one number.
    program, has_rocm = _compiler()
    rocm = [_full_version(program), program, os.environ.get("ROCM_PATH")] if has_rocm else _KEYWORDS
    return version(), rocm, [(_STAND_INS / name).read_text() for name in _HEADERS], architecture


def _add_listed_headers(source: Source, architecture: str) -> None:
    """Add what `clang -M` lists and the scan missed, such as a file that shadows one of the toolkit's."""
    listing = _preprocess(source, architecture, "-M")
    program, has_rocm = _compiler()
    # LLVM's own headers are in lib/clang beside bin.
    prefix = Path(program).resolve().parents[1]
    own = {prefix / "lib", prefix / "include", _STAND_INS, *_SYSTEM_FOLDERS}
    if has_rocm:
        own.update(rocm_folders(rocm_compiler()))
    files = {path.resolve() for path in dependencies(listing.output, Path()) if path.is_absolute()}
    missed = {path for path in files - source.headers.keys() if path.is_file() and own.isdisjoint(path.parents)}
    if missed:
        source.learn(more_headers=tuple(sorted(missed.union(source.learned.more_headers))))


def _preprocess(source: Source, architecture: str, option: str) -> ToolRun:
    with tempfile.TemporaryDirectory() as folder:
        command = _command(source, architecture, "", Path(folder))
        return run_tool([*command, option, "input"], Path(folder), in_full=True)


def _command(source: Source, architecture: str, addition: str, folder: Path) -> list[str]:
    """Write the source and the code that follows it into a folder. Return the command without its input and output."""
    program, has_rocm = _compiler()
    (folder / "input").write_text(f"#line 1 {json.dumps(source.path.name)}\n{source.text}\n{addition}\n")
    # Clang otherwise names the unit by a hash of its command line, and the image would differ with each folder.
    command = [program, "-x", "hip", f"--offload-arch={architecture}", "--cuda-device-only", "-fuse-cuid=none", "-O3"]
    command += ["-std=c++17", "--no-gpu-bundle-output", *(f"-I{each}" for each in source.include_folders)]
    if not has_rocm:
        _write_stand_ins(folder / "hip")
        command += ["-nogpuinc", "-nogpulib", "-isystem", ".", "-fdeclspec", "-Wno-macro-redefined", *_KEYWORDS]
    # clang would read NVRTC's way to write this option as a file whose name starts with "=".
    options = (re.sub(r"^-include=", "-include", each) for each in source.plain_options)
    # The compiler runs elsewhere, so it gets the folders of options such as -isystem again by their full paths.
    command += [f"-idirafter{each}" for each in source.named_folders[len(source.include_folders) :]]
    return [*command, *(word for word in command_words(options, source.base) if not _NOT_FOR_AN_IMAGE.match(word))]


def _run(source: Source, architecture: str, addition: str, folder: Path, *options: str) -> ToolRun:
    command = [*_command(source, architecture, addition, folder), *options, "input", "-o", "out"]
    result = run_tool(command, folder)
    if result.status and "hip_runtime.h" not in source.text:
        # hipRTC includes this header implicitly. It is only a second try, since a source may define those names itself.
        second = run_tool([*command, "-include", "hip/hip_runtime.h"], folder)
        if "redefinition" not in second.output:
            return second
    return result


def _as_ir(source: Source, architecture: str, addition: str, folder: Path) -> str:
    """Return LLVM's text for a source with an addition, or "" if that does not compile."""
    result = _run(source, architecture, addition, folder, "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
    return "" if result.status else (folder / "out").read_text()


def _compile(source: Source, architecture: str, expression: str | None, folder: Path) -> Compiled:
    addition = f'extern "C" {{ __attribute__((device, used)) auto {_INSTANCE} = &{expression}; }}' if expression else ""
    result = _run(source, architecture, addition, folder)
    if result.status:
        raise _failure(source, architecture, result, has_rocm=_compiler()[1])
    data = (folder / "out").read_bytes()
    if not expression:
        return data, None
    symbol = re.search(rf"@{_INSTANCE} =.*?@([\w$.]+)", _as_ir(source, architecture, addition, folder))
    if symbol is None:
        raise KernelFaultError("bad-launch", f"{expression} is not a kernel of {source.path.name}")
    return data, symbol[1]


def _write_stand_ins(folder: Path) -> None:
    """Write headers with ROCm's names, each of which includes our stand-in for it."""
    folder.mkdir(exist_ok=True)
    for stand_in, names in _HEADERS.items():
        for name in names:
            (folder / name).write_text(f"#include {json.dumps(str(_STAND_INS / stand_in))}\n")


def _failure(source: Source, architecture: str, result: ToolRun, has_rocm: bool) -> Exception:
    """Return the error for a failed compilation: a missing toolchain, or a fault in the source."""
    errors = [line for line in result.output.splitlines() if "error:" in line] or [result.output]
    if _NO_TOOLCHAIN.search(errors[0]):
        return UnavailableError(f"{version()} cannot build for {architecture}: {errors[0].partition('error: ')[2]}")
    if not has_rocm and _NEEDS_ROCM.search(errors[0]):
        return UnavailableError(f"{source.path.name} needs ROCm, which is not installed: {errors[0]}")
    return CompileError(source.path.name, result.output)
