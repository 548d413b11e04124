"""A source to an object file, by a GPU's compiler or the host's. The files that the compiler lists key the cache."""

import base64
import contextlib
import json
import os
import platform
import re
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgate.runners._compilers import hip_clang, pytorch, toolchain
from kernelgate.runners._compilers.cache import Compiled, cached_by, entry_path, locked
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.pytorch import PyTorch
from kernelgate.runners._compilers.toolchain import Compiler
from kernelgate.runners._compilers.tools import LOG_CHARACTERS, run_tool
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._platform import processor_features
from kernelgate.runners._sources.files import decode, file_sha256
from kernelgate.runners._sources.mirror import Mirrored, mirrored
from kernelgate.runners._sources.options import command_words
from kernelgate.runners._sources.sources import CUDA_SUFFIXES, Source

_ADDITION = "kernelgate-addition-"
_LINK_OPTION = re.compile(r"(?!-lineinfo$)-[lL].*|-Wl,.*|-Xlinker.*|[^-].*\.(a|o|so(\.\d+)*)")
_ARCHITECTURE = re.compile(r"-(arch|gencode|code)\b|--(gpu-architecture|generate-code|gpu-code)\b")
_CANNOT_BUILD = re.compile(
    r"Unsupported gpu architecture.*|unsupported (GNU|clang) version.*|Failed to preprocess host compiler.*"
    r"|Unsupported \.version.*|invalid target ID.*|No space left on device|.*(Killed signal|died due to signal 9).*"
)
#: Failures last only as long as the process, since their cause may be a header that is yet to be installed.
_FAILED: dict[Path, CompileError] = {}


@dataclass(frozen=True)
class ObjectFile:
    """A compiled source. `rejected` has the compiler's log for each addition that had to be left out."""

    data: bytes
    compiler: Compiler
    rejected: dict[str, str]
    #: The PyTorch that it was built against, if it needs one.
    pytorch: PyTorch | None = None
    packed_ptx: Sequence[str] = ()

    def ptx(self) -> list[str]:
        """Return the PTX that nvcc made on the way, for each target, whether or not the object holds it."""
        return [zlib.decompress(base64.b64decode(each)).decode(errors="replace") for each in self.packed_ptx]


def compile_object(
    source: Source,
    target: str | None,
    cache: Path,
    prelude: str = "",
    additions: Sequence[str] = (),
    *,
    needs_types: bool = False,
) -> ObjectFile:
    """Compile a source for a `target` such as sm_90 or gfx942, or with the host's compiler if there is none.

    `prelude` and `additions` are code that follows the source. The source learns which headers were read.
    PyTorch's headers make DWARF slow to write, so with them it is left out unless the caller `needs_types`.
    Raises `CompileError`, or `UnavailableError` if no compiler here can build it.
    """
    try:
        return _compile_against(None, source, target, cache, prelude, additions, has_types=True)
    except CompileError as error:
        # Only the compiler can tell whether an #if lets a header of PyTorch's in. If so, the first try stops there.
        if not any(name in error.log for name in pytorch.headers_named_by(source)):
            raise
    if hip_clang.is_target(target):
        raise UnavailableError(f"{source.path.name} needs PyTorch's headers, which kernelgate builds with only on cuda")
    return _compile_against(pytorch.installed(), source, target, cache, prelude, additions, has_types=needs_types)


def _compile_against(
    torch: PyTorch | None,
    source: Source,
    target: str | None,
    cache: Path,
    prelude: str,
    additions: Sequence[str],
    *,
    has_types: bool,
) -> ObjectFile:
    source.learn_environment(toolchain.VARIABLES)
    is_c = source.path.suffix == ".c"
    host = toolchain.host_compiler(is_c=is_c, preferred="" if target else source.compiler)
    is_hip = hip_clang.is_target(target)
    is_nvcc = target is not None and not is_hip
    compiler = hip_clang.rocm_compiler() if is_hip else toolchain.nvcc(source.compiler) if is_nvcc else host
    wrappers = [pytorch.WRAPPERS] if pytorch.headers_named_by(source) else []
    command = [
        compiler.program,
        *(f"-I{each}" for each in wrappers),
        *_options(source, target, torch, has_types=has_types),
    ]
    processor = _processor() if any("native" in word for word in command) else platform.machine()
    wheels = [*(torch.include_folders if torch else ()), *(toolchain.wheel_folders(compiler) if is_nvcc else ())]
    # NVRTC searches these folders too. Here they come last, so that no file in them hides a header of the system's.
    nearby = [source.path.parent, *([source.current_folder] if source.finds_other_headers else [])]
    late_folders = [*([] if source.project else nearby), *wheels]
    key = (
        *(
            "object",
            compiler,
            host,
            processor,
            command,
            late_folders,
            source.path,
            source.base,
            source.learned.variables,
        ),
        # Our own scan notices a new header that would now be found in place of one that the compiler listed.
        *(source.scanned_digest, prelude, tuple(additions)),
    )

    def build() -> Compiled:
        started = time.time()
        data, rejected, read, ptx = _compile(source, command, late_folders, prelude, additions, is_nvcc=is_nvcc)
        # A file that was saved meanwhile may not be what the compiler saw.
        digests = {str(path): "" if started < path.stat().st_mtime < time.time() else _digest(path) for path in read}
        packed = [base64.b64encode(zlib.compress(each, 1)).decode() for each in ptx]
        return data, {"rejected": rejected, "read": digests, "ptx": packed}

    entry = entry_path(cache, key)
    if failure := _FAILED.get(entry):
        raise failure
    try:
        if source.reads_unlisted_files:
            data, record = build()
        else:
            with locked(entry):
                data, record = cached_by(cache, key, build, is_fresh=_is_fresh)
    except CompileError as error:
        if not source.hides_headers:
            _FAILED[entry] = error
        raise
    tools = [
        *toolchain.system_folders(host),
        *wrappers,
        *wheels,
        *(toolchain.toolkit_folders(compiler, "include") if is_nvcc else ()),
        *(hip_clang.rocm_folders(compiler) if is_hip else ()),
    ]
    own = [path for path in map(Path, record["read"]) if path != source.path and not _is_of_toolchain(path, tools)]
    source.learn(listed_headers=tuple(sorted(own)))
    return ObjectFile(data, compiler, record["rejected"], torch, record["ptx"])


def link_options(source: Source) -> list[str]:
    """Return those of a source's options that name libraries, or are for the linker."""
    return list(filter(_LINK_OPTION.fullmatch, command_words(source.options, source.base)))


def architecture_options(source: Source, target: str) -> list[str]:
    """Return the options that make nvcc build for a target, or those that the source has for that."""
    if own := list(filter(_ARCHITECTURE.match, command_words(source.options, source.base))):
        return own
    chosen = source.target_for(target)
    return [f"-gencode=arch={chosen.replace('sm_', 'compute_')},code={chosen}"]


def _options(source: Source, target: str | None, torch: PyTorch | None, *, has_types: bool) -> list[str]:
    """Write a compiler's options. Ours come last, so that the object always fits a library."""
    own = [word for word in command_words(source.options, source.base) if not _LINK_OPTION.fullmatch(word)]
    # A project's command says how it is optimised, even by saying nothing.
    level = [] if source.project or any(re.match(r"-O|--optimize", word) for word in own) else ["-O2"]
    if torch is not None:
        # PyTorch's own builds give nvcc no level either. It would only bear on the host code, and slow the build.
        level = [] if target else level
        # pybind11 needs all of Python's API. The macro only hides declarations.
        own = [word for word in own if not word.startswith("-DPy_LIMITED_API")]
        own = [*torch.options(own, for_nvcc=bool(target), has_project=bool(source.project)), *own]
    debug = "-g2" if has_types else "-g0"
    ours = ["-fPIC", debug, "-fno-lto"]
    if target is None:
        return [*level, *own, *ours, "-w"]
    if hip_clang.is_target(target):
        return [*hip_clang.object_options(source, own, target), "-fPIC", "-Xarch_host", debug, "-w"]
    architecture = [word for word in architecture_options(source, target) if word not in own]
    return [*level, *own, *architecture, f"-Xcompiler={','.join(ours)}", "-w"]


def _compile(
    source: Source,
    command: list[str],
    late_folders: list[Path],
    prelude: str,
    additions: Sequence[str],
    *,
    is_nvcc: bool,
) -> tuple[bytes, dict[str, str], list[Path], list[bytes]]:
    """Run the compiler, and again without each addition that it rejects.

    Return the object, the log for each rejected addition, the files that were read, and the PTX.
    """
    rejected: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="kernelgate-") as temporary, _with_edited_headers(source) as mirror:
        folder = Path(temporary).resolve()
        suffix = ".cu" if source.path.suffix in CUDA_SUFFIXES else ".c" if source.path.suffix == ".c" else ".cpp"
        # The copy is alone in its folder, and its name is none that the source may include.
        unit = folder / "unit" / f"kernelgate_{re.sub(r'[^A-Za-z0-9]', '_', source.path.stem)}{suffix}"
        unit.parent.mkdir()
        start, is_copy = _start(source, mirror)
        # nvcc cuts the host compiler's options at spaces and commas, so it gets links to these folders.
        named = [("-iquote", (mirror or source).path.parent)] if is_copy else []
        search = [f"-I{each}" for each in mirror.include_folders[1:]] if mirror else []
        for index, (option, each) in enumerate([*named, *(("-idirafter", each) for each in late_folders)]):
            (folder / f"link{index}").symlink_to(each)
            search.append(f"{'-Xcompiler=' if is_nvcc else ''}{option}{folder}/link{index}")
        outputs = ["-MD", "-MF", str(folder / "read"), "-c", str(unit), "-o", str(folder / "object")]
        outputs += ["--keep", f"--keep-dir={folder}"] if is_nvcc else []
        while True:
            kept = {index: text for index, text in enumerate(additions) if text not in rejected}
            lines = [f'#line 1 "{_ADDITION}{index}"\n{text}' for index, text in kept.items()]
            unit.write_text("\n".join([start, prelude if kept else "", *lines, ""]), "utf-8", "surrogateescape")
            status, log = run_tool([command[0], *search, *command[1:], *outputs], source.base, in_full=True)
            if not status:
                break
            log = re.sub(rf"{re.escape(str(folder))}/(link\d+|unit)/", "", log)
            log = log.replace(f"In file included from {unit.name}:1:\n", "").replace(unit.name, source.path.name)
            if cause := _CANNOT_BUILD.search(log):
                raise UnavailableError(f"{Path(command[0]).name} cannot build {source.path.name} here: {cause[0]}")
            blamed = kept.keys() & map(int, re.findall(rf"{_ADDITION}(\d+)", log))
            if not blamed:
                raise CompileError(source.path.name, log[:LOG_CHARACTERS])
            rejected |= {kept[index]: _paragraphs_about(log, f"{_ADDITION}{index}") for index in blamed}
        if not (folder / "read").is_file() or not (folder / "object").is_file():
            raise CompileError(source.path.name, "an option keeps the compiler from writing an object file")
        rules = (folder / "read").read_text(errors="surrogateescape")
        read = {path.resolve() for path in toolchain.dependencies(rules, source.base)}
        if mirror is not None:
            read = {*filter(lambda path: not path.is_relative_to(mirror.root), read), *source.headers}
        inputs = [path for path in sorted(read) if not path.is_relative_to(folder) and path.is_file()]
        ptx = [path.read_bytes() for path in sorted(folder.glob("*.ptx"))]
        return (folder / "object").read_bytes(), rejected, inputs, ptx


@contextlib.contextmanager
def _with_edited_headers(source: Source) -> Iterator[Mirrored | None]:
    """Give a mirror of the headers if a mutant replaces one, or one is in an encoding that no compiler reads."""
    is_readable = source.embeds_files or all(map(_is_utf_8, source.headers.values()))
    if is_readable and not source.has_edited_headers:
        yield None
    else:
        with mirrored(source, source.text, source.plain_options) as mirror:
            yield mirror


def _start(source: Source, mirror: Mirrored | None) -> tuple[str, bool]:
    """Return the text that stands for the source, and whether that is a copy of it."""
    is_plain = _is_utf_8(source.data) and not re.search(r'["\n]', str(source.path))
    if is_plain and mirror is None and source.text == decode(source.data):
        return f'#include "{source.path}"', False
    return f"#line 1 {json.dumps(str(source.path), ensure_ascii=False)}\n{source.text}\n", True


def _is_utf_8(data: bytes) -> bool:
    return json.detect_encoding(data).startswith("utf-8")


def _paragraphs_about(log: str, name: str) -> str:
    """Keep the paragraphs of a log that mention an addition."""
    parts = [part for part in log.split("\n\n") if re.search(rf"{name}\b", part)]
    return re.sub(rf"{_ADDITION}\d+(\(\d+\)|:\d+(:\d+)?)?", "the launcher", "\n".join(parts))[:LOG_CHARACTERS]


def _is_fresh(record: dict[str, dict[str, str]]) -> bool:
    return all(digest and _digest(Path(name)) == digest for name, digest in record["read"].items())


def _digest(path: Path) -> str:
    try:
        return file_sha256(path)
    except KernelFaultError:
        return ""


def _is_of_toolchain(path: Path, folders: Sequence[Path]) -> bool:
    # With -ccbin, the host compiler is not the one that we asked for its folders.
    return any(map(path.is_relative_to, folders)) or bool(re.search(r"/(include/c\+\+|lib/gcc|lib/clang)/", str(path)))


def _processor() -> str:
    """Describe what -march=native builds for, since hosts may share a cache."""
    return " ".join(processor_features()) or os.uname().nodename
