"""Link objects into a library that loads even if it lacks symbols. Only a use of such a symbol fails the check."""

import hashlib
import mmap
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.enums import ENUM_SH_TYPE_BASE

from kernelgate.runners._compilers import hip_clang, toolchain
from kernelgate.runners._compilers.cache import Compiled, cached_by
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.objects import ObjectFile, architecture_options, link_options
from kernelgate.runners._compilers.pytorch import PyTorch
from kernelgate.runners._compilers.tools import LOG_CHARACTERS, run_tool
from kernelgate.runners._host_code.support import compile_support
from kernelgate.runners._images import elf
from kernelgate.runners._images.elf import Elf
from kernelgate.runners._images.spans import Span
from kernelgate.runners._libraries.dependencies import has_vendor_kernels
from kernelgate.runners._libraries.process import loaded_as, loaded_files
from kernelgate.runners._sources.files import file_sha256, in_real_folder
from kernelgate.runners._sources.options import command_words
from kernelgate.runners._sources.sources import Source

# As GNU's linkers, lld and mold word it.
_UNDEFINED = re.compile(r"undefined (?:reference to [`']|(?:hidden )?symbol: )([\w.$]+)")
_CUDA_CALL = re.compile(r"(__)?cuda[A-Z].*|cu[A-Z].*|(cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc)[A-Z].*")
_PYTHONS = re.compile(r"_?Py[A-Z_]\w*")
_RELOCATABLE = re.compile(r"--?(rdc|relocatable-device-code)=true")
_PER_THREAD = re.compile(r"_pt(sz|ds)$")
_RUNTIME = re.compile(r"lib(cuda|cudart|cudart_static|nvrtc|amdhip64)\.(so|a).*")
_HIP_RUNTIME = re.compile(r"libamdhip64\.so.*")
# These also choose a library when they are given to the link.
_NEEDED_TO_LINK = re.compile(r"-f(openmp.*|sanitize=.*)|-pthread|-stdlib=.*|--(target|gcc-toolchain)=.*")
_SYMBOL_TABLE, _SYMBOL_BYTES, _INFO_OFFSET = ENUM_SH_TYPE_BASE["SHT_SYMTAB"], 24, 4
# Each missing symbol gets this much unreadable memory, so that an access to an array's element is traced to that array.
_MOST_ARRAY_BYTES, _MOST_MISSING_BYTES = 1 << 20, 1 << 28

_MISSING = """
struct missing {{ char* start; unsigned long stride, count; const char* const* names; struct missing* next; }};
__attribute__((weak)) void kernelgate_guard(struct missing*);
__attribute__((visibility("hidden"))) extern char kernelgate_missing[];
__asm__(".pushsection .bss\\n.balign {page}\\nkernelgate_missing:\\n" {labels} ".popsection");
static const char* const names[] = {{{names}}};
static struct missing symbols = {{kernelgate_missing, {stride}, {count}, names}};
__attribute__((constructor(101))) static void guard(void) {{ kernelgate_guard(&symbols); }}
"""


@dataclass(frozen=True)
class Linked:
    """A shared library, and the files beside its objects that went into it."""

    data: bytes
    inputs: list[Path]


class _LinkError(CompileError):
    def __init__(self, name: str, log: str) -> None:
        super().__init__(name, log[:LOG_CHARACTERS])
        self.undefined: set[str] = set(_UNDEFINED.findall(log))


def link(
    sources: Sequence[Source], objects: Sequence[ObjectFile], target: str | None, cache: Path, *, is_recorded: bool
) -> Linked:
    """Link sources' objects. CUDA code that `is_recorded` gets our stand-in runtime, and no vendor's library."""
    base, name = sources[0].base, sources[0].path.name
    own = list(dict.fromkeys(word for source in sources for word in link_options(source)))
    # The runtime and the driver are ours to choose.
    own = [word for word in own if not _RUNTIME.fullmatch(_file_name(word))]
    if is_recorded:
        own = [word for word in own if not has_vendor_kernels(Path(_file_name(word)))]
    folders = [(base / word[2:]).resolve() for word in own if word.startswith("-L")]
    inputs = list(_named_files(own, folders, base))
    torch = next(filter(None, (each.pytorch for each in objects)), None)
    torch_files = torch.libraries(with_cuda=target is not None and not is_recorded) if torch else []
    own += map(str, torch_files)
    rpaths = dict.fromkeys([*folders, *(path.parent for path in (*inputs, *torch_files) if ".so" in path.suffixes)])
    # A function of the source's own must win over one of that name in the process, such as libm's y1.
    linker = ["--no-demangle", "-Bsymbolic", *(f"-rpath={folder}" for folder in rpaths)]
    own = [str(base / word) if not word.startswith("-") else word for word in own]
    parts = [_weakened(each.data) for each in objects]
    if target is None:
        command, passing = _host_command(sources, objects), "-Wl,"
    elif hip_clang.is_target(target):
        command, passing = _hip_command(sources, objects[0], target), "-Wl,"
        own += [str(path) for path in loaded_files() if _HIP_RUNTIME.fullmatch(path.name)]
    else:
        nvcc, passing = _nvcc_command(sources, objects[0]), "-Xlinker="
        command = [*nvcc, "-shared", "--no-device-link", f"--cudart={'none' if is_recorded else 'static'}"]
        if any(map(_RELOCATABLE.fullmatch, _words(sources))):
            parts.append(_device_linked([*nvcc, *architecture_options(sources[0], target)], parts, name, cache))
        if is_recorded:
            parts += [_recording_pytorch(torch, objects[0].compiler, cache)] if torch else []
            parts.append(_stand_in("recording_runtime.cpp", objects[0].compiler, cache))
        elif driver := loaded_as("libcuda.so.1"):
            own.append(f"-Xlinker=--as-needed,{driver}")
    options = [re.sub(r"^(-Wl,|-Xlinker=)", passing, word) for word in own] + [passing + each for each in linker]

    def build() -> Compiled:
        missing: list[str] = []
        # Each failed link names the undefined symbols, and the next one defines them.
        strict = [f"{passing}--no-undefined"]
        while True:
            stubs, aliases = _stubs(missing, parts[-1] if is_recorded else None, cache)
            words = [*options, *strict, *(passing + each for each in aliases), "-lm"]
            try:
                return _run_linker(command, [*parts, *stubs], words, base, name), None
            except _LinkError as error:
                if not strict or not (new := error.undefined.difference(missing)):
                    raise
            ours = sorted(each for each in new if not (torch and _PYTHONS.fullmatch(each)))
            missing += ours
            # Only Python's own symbols are left, which the interpreter defines when the library loads.
            if not ours:
                strict = []

    digests = [*(hashlib.sha256(data).hexdigest() for data in parts), *map(file_sha256, inputs)]
    key = ("library", _MISSING, command, options, digests, torch, os.environ.get("LIBRARY_PATH"))
    return Linked(cached_by(cache, key, build)[0], inputs)


def _run_linker(command: list[str], objects: Sequence[bytes], options: list[str], base: Path, name: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="kernelgate-") as folder:
        files = [Path(folder, f"{index}.o") for index in range(len(objects))]
        for file, data in zip(files, objects, strict=True):
            file.write_bytes(data)
        status, log = run_tool([*command, *files, *options, "-o", f"{folder}/out"], base, in_full=True)
        if status:
            raise _LinkError(name, log.replace(f"{folder}/", ""))
        return Path(folder, "out").read_bytes()


def _host_command(sources: Sequence[Source], objects: Sequence[ObjectFile]) -> list[str]:
    # Only a C++ compiler links the C++ runtime.
    first = next((index for index, source in enumerate(sources) if source.path.suffix != ".c"), 0)
    return [objects[first].compiler.program, "-shared", *filter(_NEEDED_TO_LINK.fullmatch, _words(sources))]


def _hip_command(sources: Sequence[Source], built: ObjectFile, target: str) -> list[str]:
    """Link with the runtime that is loaded. Relocatable device code is linked here too."""
    words = _words(sources)
    device = ["--hip-link", "-no-hip-rt", "-fgpu-rdc", f"--offload-arch={target}"] if "-fgpu-rdc" in words else []
    return [built.compiler.program, "--driver-mode=g++", "-shared", *filter(_NEEDED_TO_LINK.fullmatch, words), *device]


def _nvcc_command(sources: Sequence[Source], built: ObjectFile) -> list[str]:
    words = _words(sources)
    host = [each for word in words if word.startswith("-Xcompiler=") for each in word.partition("=")[2].split(",")]
    host = ["-fPIC", *filter(_NEEDED_TO_LINK.fullmatch, host)]
    folders = toolchain.toolkit_folders(built.compiler, "lib", "lib64")
    return [
        built.compiler.program,
        *[word for word in words if word.startswith("-ccbin=")][:1],
        f"-Xcompiler={','.join(host)}",
        *(option for folder in folders for option in (f"-L{folder}", f"-Xlinker=-rpath={folder}")),
    ]


def _device_linked(nvcc: list[str], objects: Sequence[bytes], name: str, cache: Path) -> bytes:
    """Link relocatable device code into one more object."""

    def build() -> Compiled:
        with tempfile.TemporaryDirectory(prefix="kernelgate-") as folder:
            files = {f"{index}.o": data for index, data in enumerate(objects)}
            for file, data in files.items():
                Path(folder, file).write_bytes(data)
            status, log = run_tool([*nvcc, "-dlink", *files, "-o", "linked.o"], Path(folder))
            if status:
                raise CompileError(name, log)
            return Path(folder, "linked.o").read_bytes(), None

    return cached_by(cache, ("device link", nvcc, [hashlib.sha256(data).hexdigest() for data in objects]), build)[0]


def _words(sources: Sequence[Source]) -> list[str]:
    return list(dict.fromkeys(word for source in sources for word in command_words(source.options, source.base)))


def _file_name(option: str) -> str:
    """Name the library of an option such as -lcublas."""
    if option.startswith("-l"):
        return option[3:] if option.startswith("-l:") else f"lib{option[2:]}.so"
    return os.path.basename(option)


def _named_files(options: Sequence[str], folders: Sequence[Path], base: Path) -> Iterator[Path]:
    """Yield the libraries and objects that options name, other than those in the linker's own folders."""
    for option in options:
        if option.startswith("-l"):
            names = dict.fromkeys((_file_name(option), re.sub(r"\.so$", ".a", _file_name(option))))
            candidates = [folder / name for folder in folders for name in names]
            yield from [path for path in candidates if os.path.isfile(path)][:1]
        elif not option.startswith("-L"):
            paths = (base / word for word in re.split(r"[=,]", option) if word and not word.startswith("-"))
            yield from map(in_real_folder, filter(os.path.isfile, paths))


def _stand_in(name: str, nvcc: toolchain.Compiler, cache: Path, *options: str, depends_on: object = None) -> bytes:
    text = Path(__file__).with_name(name).read_text()
    options += ("-x", "c++", "-c", "-fvisibility=hidden")
    folders = [f"-I{folder}" for folder in toolchain.toolkit_folders(nvcc, "include")]
    return compile_support(text, cache, *options, *folders, depends_on=(nvcc, depends_on))


def _recording_pytorch(torch: PyTorch, nvcc: toolchain.Compiler, cache: Path) -> bytes:
    options = [*torch.options([], for_nvcc=False, has_project=False), *(f"-I{each}" for each in torch.include_folders)]
    return _stand_in("recording_pytorch.cpp", nvcc, cache, *options, depends_on=torch)


def _stubs(missing: Sequence[str], runtime: bytes | None, cache: Path) -> tuple[list[bytes], list[str]]:
    """Define the missing symbols. Return the object that does, if any is needed, and options for the linker."""
    lines, aliases, guarded = ["int kernelgate_unanswered(const char*);"], [], []
    answered = (
        {symbol.name for symbol in Elf(Span.of(runtime, "the runtime")).symbols} if runtime and missing else set()
    )
    for index, symbol in enumerate(missing):
        if (plain := _PER_THREAD.sub("", symbol)) in answered:
            aliases.append(f"--defsym={symbol}={plain}")
        elif runtime and _CUDA_CALL.fullmatch(symbol):
            lines.append(f'int call_{index}(void) __asm__("{symbol}");')
            lines.append(f'int call_{index}(void) {{ return kernelgate_unanswered("{symbol}"); }}')
        else:
            guarded.append(symbol)
    if guarded:
        page = mmap.PAGESIZE
        stride = max(min(_MOST_ARRAY_BYTES, _MOST_MISSING_BYTES // len(guarded)) // page, 1) * page
        labels = "\n".join(rf'".globl {each}\n.hidden {each}\n{each}: .zero {stride}\n"' for each in guarded)
        names = ", ".join(f'"{each}"' for each in guarded)
        lines.append(_MISSING.format(page=page, labels=labels, names=names, stride=stride, count=len(guarded)))
    return [compile_support("\n".join(lines), cache, "-x", "c", "-c")] if len(lines) > 1 else [], aliases


def _weakened(data: bytes) -> bytes:
    """Make two kinds of an object's symbols weak.

    One is a missing thread-local variable. It must stay undefined, since no unreadable page can take its place. The
    other is the static variable of a template or an inline function, which gcc has all libraries in a process share.
    """
    image, patched = Elf(Span.of(data, "an object")), bytearray(data)
    for index, table in enumerate(image.sections):
        for number, symbol in enumerate(image.symbols_in(index) if table.type == _SYMBOL_TABLE else ()):
            if (symbol.type == elf.THREAD_LOCAL and not symbol.section) or symbol.binding == elf.UNIQUE:
                patched[table.offset + number * _SYMBOL_BYTES + _INFO_OFFSET] = elf.WEAK << 4 | symbol.type
    return bytes(patched)
