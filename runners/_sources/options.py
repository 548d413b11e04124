"""Compiler options, parsed for the folders and files that they make a compiler read."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_FOLDER_OPTION = re.compile(r"(?:-I|--include-path=)\s*(.*)")
_NEXT_OPTION = re.compile(r"\s+(?=--?[A-Za-z])")
_PREFIX_OPTION = re.compile(r"(?:-include[ =]?|--pre-include=)\s*(.*)")
# With the options joined one to a line, an option's value is the next line, or else the next word on its own line.
_VALUE = r'(?:\n(.+)|[ =]*"([^"]*)"|[ =]*(\S+))'
_OTHER_FOLDER = re.compile(
    rf"(?<![^\s,])(?:-I|--?(?:(?:cxx-)?isystem|iquote|idirafter|include-path|include-directory|embed-dir)){_VALUE}"
)
_OTHER_PREFIX = re.compile(rf"(?<!\S)--?(?:include(?!-)|imacros|pre-include){_VALUE}")
# These lead a compiler to files in ways that we cannot be sure to follow.
_OTHER_SEARCH = re.compile(
    r"(^|\s)(@|--?(i(?!nclude)|include-path|include-dir|imacros|options-file|cxx-isystem|sysroot|Wp,))|\s-(I|include)"
)
# Nothing tells which files these make a compiler read.
_UNFOLLOWED = re.compile(
    r"(?<![^\s,])(?:@|--?(?:iprefix|iwith|isysroot|sysroot|ivfsoverlay|include-(?:prefix|with|pch)|options-file|optf"
    r"|use-pch|config|fmodule|mlink-\S*bitcode|hip-device-lib))\S*"
)
#: Variables that hold a list of include folders.
PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
#: A pattern for the variables through which any of the compilers may find headers.
SEARCH_VARIABLES = r"C\w*_INCLUDE_PATH|CPATH|\w+_(BUILD|APPEND)_(FLAGS|OPTIONS)\w*|IGC_\w+"

# What joins an option to a value that is given as the next word.
_JOINED_BY = {
    **dict.fromkeys(("-I", "-D", "-U", "-L", "-l"), ""),
    **dict.fromkeys(("-Xlinker", "-Xcompiler", "-arch", "-gencode", "-code", "-rdc", "-ccbin"), "="),
    **dict.fromkeys(("--gpu-architecture", "--generate-code", "--gpu-code"), "="),
}


@dataclass(frozen=True)
class ProjectFlags:
    """How a project's own build compiles one file, as its `database` of commands says."""

    database: Path
    options: tuple[str, ...]
    #: The project's compiler, as its command names it.
    compiler: str = ""
    #: Its targets that have instructions of their own, such as sm_90a.
    specific_targets: tuple[str, ...] = ()


class Options:
    """A source's options, split into include `folders` and the other, `plain` options.

    Each compiler is given the folders in its own way, and the plain options unchanged.
    """

    def __init__(self, given: Iterable[str], base: Path) -> None:
        joined: list[str] = []
        for option in (part for text in given for part in _split_options(text, base)):
            previous = joined[-1] if joined else None
            if previous in ("-I", "-D", "-U"):
                joined[-1] += option
            elif previous == "-include":
                joined[-1] += f"={option}"
            else:
                joined.append(option)
        self.folders = [(base / name.strip('"')).resolve() for name in _values(_FOLDER_OPTION, joined)]
        self.plain = [option for option in joined if not _FOLDER_OPTION.fullmatch(option)]

    @property
    def other_folders(self) -> list[str]:
        """The search folders that plain options name, such as -isystem."""
        return self._plain_values(_OTHER_FOLDER)

    @property
    def prefixes(self) -> list[str]:
        """The files that are included before the source."""
        return [*_values(_PREFIX_OPTION, self.plain), *self._plain_values(_OTHER_PREFIX)]

    @property
    def hides_headers(self) -> bool:
        """Whether an option leads the compiler to files that our scan may not find."""
        return any(map(_OTHER_SEARCH.search, self.plain))

    @property
    def unfollowed(self) -> list[str]:
        """The options that lead the compiler to files which cannot be pinned."""
        return [found for option in self.plain for found in _UNFOLLOWED.findall(option)]

    def _plain_values(self, pattern: re.Pattern[str]) -> list[str]:
        return ["".join(forms) for forms in pattern.findall("\n".join(self.plain))]


def options_in(variables: Mapping[str, str]) -> list[str]:
    """Return the options that a compiler takes from these environment variables."""
    options = []
    for name, value in variables.items():
        if name in PATH_VARIABLES:
            options += [f"-I{folder or '.'}" for folder in value.split(os.pathsep)]
        else:
            options += words(value)
    return options


def words(command: str) -> list[str]:
    """Split a command as a shell would, or at its spaces if its quotes do not pair."""
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()


def command_words(options: Iterable[str], base: Path) -> list[str]:
    """Turn options into the words of a compiler's command. One string may hold an option and its value, or several."""
    found: list[str] = []
    for option in options:
        is_macro = option.startswith("-D") and "=" in option.split()[0]
        parts = _split_options(option, base) if option.startswith("-I") or is_macro else _NEXT_OPTION.split(option)
        for part in filter(None, map(str.strip, parts)):
            apart = re.fullmatch(r"(-[-A-Za-z]+)\s+(.*)", part) if not re.match(r"-[IDL]\S", part) else None
            for word in apart.groups() if apart else [part]:
                if found and found[-1] in _JOINED_BY:
                    found[-1] += _JOINED_BY[found[-1]] + word
                else:
                    found.append(word)
    return [re.sub(r'^-I"(.*)"$', r"-I\1", word) for word in found]


def without_pytorch(options: Sequence[str], base: Path) -> tuple[str, ...]:
    """Leave out the options that only name an include folder of PyTorch's. The installed one's take their place."""

    def is_pytorchs(option: str) -> bool:
        # Not conda's include folder, which holds other packages' headers too.
        named = re.fullmatch(r"(?:-I|-isystem)\s*(.*torch/include\b.*)", option)
        headers = ("c10/macros/Macros.h", "torch/all.h")
        return named is not None and any(os.path.isfile(base / named[1] / header) for header in headers)

    return tuple(option for option in options if not is_pytorchs(option))


def moved(option: str, root: Path) -> str:
    """Rewrite an -include option of a full path, so that it names that path below `root`."""
    return re.sub(r"(?<!\S)(--?(?:include|imacros|pre-include)[ =]*)(?=/)", lambda match: f"{match[1]}{root}", option)


def located(option: str, folders: Sequence[Path]) -> str:
    """Rewrite an -include option with its file's full path, or return any other option unchanged.

    NVRTC would otherwise look for the file in the current folder first.
    """
    paths = (folder / name for name in _values(_PREFIX_OPTION, [option]) for folder in folders)
    return next((f"--pre-include={path}" for path in paths if os.path.isfile(path)), option)


def _split_options(option: str, base: Path) -> list[str]:
    """Split a string such as "-Ia -DB" into its options, unless all that follows -I is the name of a folder."""
    folder = _FOLDER_OPTION.fullmatch(option)
    if folder is None or os.path.isdir(base / folder[1].strip('"')):
        return [option]
    first, *rest = _NEXT_OPTION.split(option, maxsplit=1)
    return [first, *(part for text in rest for part in _split_options(text, base))]


def _values(pattern: re.Pattern[str], options: Iterable[str]) -> Iterator[str]:
    return (match[1] for option in options if (match := pattern.fullmatch(option)))
