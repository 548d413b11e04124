"""Read the options with which a project's own build compiles a file, from its compile_commands.json.

CMake, Meson and `bear` write such a database. We look for it in each folder from the source up to the top of the
repository, and in a `build` folder in each of those. Then we do the same from the declaration's folder. Its flags also
apply to `image` launches, and `options=` come after them.

- A file that is listed twice gets its first command. A `.cuh` or `.hpp` gets that of a file that includes it directly.
- Flags for outputs, warnings, debugging, sanitizers and linking are left out.
- Architectures are left out too, since each device and target chip gets a build of its own. If the project builds
  `sm_90a`, so does our build for `sm_90`. An `-arch` or `-gencode` in `options=` is kept.
- A file with no command is built with `-O2`.

The receipt records the flags. `verify` fails if the database gives other flags, cannot be read, or no longer lists the
file. It does not fail if there is no database.
"""

import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgate.runners._sources.files import decode, file_stamp
from kernelgate.runners._sources.options import ProjectFlags, words
from kernelgate.runners._sources.sources import CUDA_SUFFIXES

_HEADER_USERS = {".cuh": (".cu",), ".hpp": (".cc", ".cpp", ".cxx")}
_LAUNCHERS = ("ccache", "sccache", "distcc", "icecc", "env")
_MOST_NESTED_FILES = 8

# Options whose value may be the next word. Each is rewritten as one word, which starts as given here.
_PATH_OPTIONS = {
    **dict.fromkeys(("-I", "--include-path"), "-I"),
    **dict.fromkeys(("-isystem", "--system-include"), "-isystem "),
    **dict.fromkeys(("-include", "--pre-include"), "-include "),
    **{name: f"{name} " for name in ("-iquote", "-idirafter", "-imacros", "-isysroot", "--sysroot")},
}
_VALUE_OPTIONS = {
    **dict.fromkeys(("-D", "--define-macro"), "-D"),
    **dict.fromkeys(("-U", "--undefine-macro"), "-U"),
    **dict.fromkeys(("-Xcompiler", "--compiler-options"), "-Xcompiler="),
    **dict.fromkeys(("-Xptxas", "--ptxas-options"), "-Xptxas="),
    **dict.fromkeys(("-ccbin", "--compiler-bindir"), "-ccbin="),
    **dict.fromkeys(("-std", "--std"), "-std="),
    **dict.fromkeys(("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code"), "-arch="),
    **{
        f"{dashes}{name}": f"--{name}="
        for dashes in ("-", "--")
        for name in ("maxrregcount", "ftz", "fmad", "prec-div", "prec-sqrt", "default-stream", "target")
    },
}
_DROPPED_WITH_VALUE = (
    *("-o", "--output-file", "-MF", "-MT", "-MQ", "-MJ", "--dependency-output", "-x", "--x", "-Werror", "--Werror"),
    *("-t", "--threads", "-Xcudafe", "-Xfatbin", "-Xlinker", "-Xnvlink", "-L", "-l", "-cudart", "--cudart"),
    *("-diag-suppress", "--diag-suppress", "-keep-dir", "--keep-dir", "-compress-mode", "--compress-mode"),
)
# What chooses an output, warnings, debugging information or instruments. None changes what the code computes.
_DROPPED = re.compile(
    r"-(c|S|E|w|v|pipe|shared|cubin|ptx|fatbin|MM?D?|MP|pedantic.*|g|g\d|ggdb\d?|gdwarf.*|gsplit.*|gz.*|gline.*)"
    r"|--?(compile|keep|generate-dep.*|lineinfo|generate-line-info|forward-unknown.*|verbose|coverage|dlto)"
    r"|-W(?!p,).*|-[Ll].*|-o.*[./].*|-f(pi[ce]|PI[CE]|lto.*|sanitize.*|profile.*|test-coverage|diagnostics.*|color.*)"
    r"|-f(visibility.*|modules-ts|module-mapper.*|deps-.*)"
)
_RELOCATABLE = re.compile(r"--?(rdc|relocatable-device-code)(=.*)?|-dc|--device-c")
_FOR_ANY_COMPILER = re.compile(r"-[IDU].*|-(isystem|include) .*|-std=c\+\+.*|-O[0-3]")
_SPECIFIC_TARGET = re.compile(r"(?:sm|compute)_(\d+[af])\b")


class DatabaseError(Exception):
    """A compile_commands.json cannot be read. The message names it and the cause."""


@dataclass(frozen=True)
class _Entry:
    folder: Path
    command: str | tuple[str, ...]


def project_flags(database: Path, path: Path, base: Path, *, for_nvcc: bool) -> ProjectFlags | None:
    """Return a file's flags, or None if the database has no command for it. Raises `DatabaseError`.

    Paths come relative to `base` if they lie near it, so that two checkouts agree.
    """
    entries = _entries(database, file_stamp(database))
    compiled = path if path in entries else _including(path, entries)
    if compiled is None:
        return None
    entry = entries[compiled]
    command = words(entry.command) if isinstance(entry.command, str) else list(entry.command)
    while command[1:] and (os.path.basename(command[0]) in _LAUNCHERS or re.match(r"\w+=", command[0])):
        del command[0]
    compiler, *arguments = command
    is_nvcc = "nvcc" in os.path.basename(compiler)
    expanded = _expanded(arguments, entry.folder, database, _MOST_NESTED_FILES)
    options = list(_normalised(expanded, entry.folder, base, is_nvcc))
    targets = _SPECIFIC_TARGET.findall(" ".join(each for each in options if each.startswith("-arch=")))
    # Each chip gets a build of its own, and the toolkit comes with the compiler.
    options = [each for each in options if not each.startswith("-arch=") and not _is_toolkit_folder(each, base)]
    if for_nvcc and not is_nvcc:
        options = list(_translated(options, is_cuda=path.suffix in CUDA_SUFFIXES))
    elif is_nvcc and not for_nvcc:
        options = list(filter(_FOR_ANY_COMPILER.fullmatch, options))
    if "/" in compiler:
        compiler = str(entry.folder / compiler)
    specific = tuple(dict.fromkeys(f"sm_{each}" for each in targets))
    return ProjectFlags(database, tuple(options), compiler if is_nvcc == for_nvcc else "", specific)


def listed_files(database: Path) -> list[Path]:
    """Return the files that have a command. Raises `DatabaseError`."""
    return list(_entries(database, file_stamp(database)))


@functools.lru_cache(maxsize=8)
def _entries(database: Path, stamp: object) -> dict[Path, _Entry]:
    """Read the first command for each file."""
    try:
        listed = json.loads(decode(database.read_bytes()))
    except OSError as error:
        raise DatabaseError(f"{database}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DatabaseError(f"{database}: it is not JSON: {error}") from None
    if not isinstance(listed, list):
        raise DatabaseError(f"{database}: it is not a list of commands")
    entries: dict[Path, _Entry] = {}
    for number, entry in enumerate(listed, 1):
        fields = entry if isinstance(entry, dict) else {}
        command = fields.get("arguments") or fields.get("command")
        texts = [fields.get("directory"), fields.get("file"), *(command if isinstance(command, list) else [command])]
        if not all(isinstance(each, str) and "\0" not in each for each in texts) or not str(texts[2]).strip():
            raise DatabaseError(f'{database}: entry {number} needs "directory", "file", and "command" or "arguments"')
        folder = database.parent / fields["directory"]
        command = command if isinstance(command, str) else tuple(map(str, texts[2:]))
        entries.setdefault(Path(os.path.realpath(folder / fields["file"])), _Entry(folder, command))
    return entries


def _including(header: Path, entries: dict[Path, _Entry]) -> Path | None:
    """Find the compiled file that includes a header, and is nearest to it by name and folder."""
    users = [path for path in entries if path.suffix in _HEADER_USERS.get(header.suffix, ())]
    users.sort(key=lambda path: (path.stem != header.stem, path.parent != header.parent))
    directive = re.compile(rf'#\s*include\s*["<]([^">]*\b{re.escape(header.name)})[">]')
    for path in filter(os.path.isfile, users):
        for name in directive.findall(decode(path.read_bytes())):
            if (path.parent / name).resolve() == header or header.as_posix().endswith(f"/{name}"):
                return path
    return None


def _expanded(arguments: Sequence[str], folder: Path, database: Path, depth: int) -> Iterator[str]:
    """Replace each file of options by its words. CMake gives nvcc its include folders so."""
    rest = iter(arguments)
    for word in rest:
        name, _, value = word.partition("=")
        if name in ("--options-file", "-optf"):
            files = (value or next(rest, "")).split(",")
        elif word.startswith("@") and not word.endswith(".modmap"):
            files = [word[1:]]
        else:
            yield word
            continue
        for file in files:
            if depth == 0 or not os.path.isfile(folder / file):
                cause = "which names itself" if depth == 0 else "which is not there; configure the build again"
                raise DatabaseError(f"{database}: a command takes options from {file}, {cause}")
            yield from _expanded(words(decode((folder / file).read_bytes())), folder, database, depth - 1)


def _normalised(arguments: Iterator[str], folder: Path, base: Path, is_nvcc: bool) -> Iterator[str]:
    """Yield each option that bears on the code as one string, and leave out the files."""
    for word in arguments:
        name, value = _name_and_value(word)
        takes_value = name in _PATH_OPTIONS or name in _VALUE_OPTIONS or name in _DROPPED_WITH_VALUE
        # Only nvcc's -Werror takes a value.
        if takes_value and value is None and (is_nvcc or name != "-Werror"):
            value = next(arguments, "")
        if name in _PATH_OPTIONS:
            yield _PATH_OPTIONS[name] + _path_from(base, folder, value or "", is_file=name.endswith("include"))
        elif _VALUE_OPTIONS.get(name) == "-Xcompiler=":
            kept = [each for each in re.split(r"[ ,]+", (value or "").strip("\"'")) if not _DROPPED.fullmatch(each)]
            yield from [f"-Xcompiler={','.join(kept)}"] if any(kept) else ()
        elif name in _VALUE_OPTIONS:
            yield f"{_VALUE_OPTIONS[name]}{value}"
        elif _RELOCATABLE.fullmatch(word):
            if (value or (next(arguments, "") if word.endswith(("rdc", "code")) else "true")) == "true":
                yield "-rdc=true"
        elif word == "-Xclang":
            # What follows is for clang's own front end, such as a precompiled header.
            next(arguments, None)
        elif word == "--param":
            yield f"--param={next(arguments, '')}"
        elif word.startswith("-") and word != "--" and not takes_value and not _DROPPED.fullmatch(word):
            yield word


def _name_and_value(word: str) -> tuple[str, str | None]:
    if joined := re.fullmatch(r"(-[IDU]|-isystem|-iquote|-idirafter)=?(.+)", word, re.DOTALL):
        return joined[1], joined[2]
    name, equals, value = word.partition("=")
    return name, value if equals else None


def _path_from(base: Path, folder: Path, name: str, *, is_file: bool) -> str:
    path = Path(os.path.realpath(folder / name))
    # Such a file is then looked for in the include folders.
    if is_file and not os.path.exists(path):
        return name
    top = next((each for each in (base, *base.parents) if os.path.exists(each / ".git")), base)
    return os.path.relpath(path, base) if path.is_relative_to(top) else str(path)


def _is_toolkit_folder(option: str, base: Path) -> bool:
    if not (named := re.fullmatch(r"(?:-I|-isystem )(/.*?)(?:/cccl)?", option)):
        return False
    return os.path.isfile(base / named[1] / "cuda_runtime_api.h")


def _translated(options: Sequence[str], *, is_cuda: bool) -> Iterator[str]:
    """Turn gcc's or clang's options into nvcc's."""
    for option in options:
        if _FOR_ANY_COMPILER.fullmatch(option):
            yield option
        elif not is_cuda:
            yield f"-Xcompiler={option.replace(' ', ',')}"
        elif option in ("-ffast-math", "-Ofast"):
            yield "--use_fast_math"
