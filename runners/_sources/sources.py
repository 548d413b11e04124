"""A source file with its options, and the headers that it includes."""

import hashlib
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from kernelgate.runners._sources.comments import uncommented
from kernelgate.runners._sources.files import decode, in_real_folder, read_binary, read_file
from kernelgate.runners._sources.includes import has_macro_include, include_operands, plain_name
from kernelgate.runners._sources.options import Options, ProjectFlags, options_in

CUDA_SUFFIXES = (".cu", ".cuh")
#: Many projects build their CUDA files as HIP too.
HIP_SUFFIXES = (".hip", *CUDA_SUFFIXES)
#: C and C++ files, of which only host functions can be called.
HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".hpp")

_TEXT_SUFFIXES = (*CUDA_SUFFIXES, ".ptx", ".cl", ".hip", ".metal")
# The C and C++ files that `covers=` may name.
_C_SUFFIX = re.compile(r"\.([chit](pp|xx|\+\+)|c|cc|h|hh|cppm|mm?|cuh|inc|inl|tcc)", re.IGNORECASE)
# Directives that lead a compiler to files in ways that `headers` cannot be sure to follow.
_OTHER_READ = re.compile(r"#\s*(embed|import|include_next)\b|\.incbin\b")

# Options that name a file which no list of dependencies has.
_UNLISTED = re.compile(r"@|--?(options-file|optf|config|include-pch|use-pch|fmodule|mlink|ivfsoverlay)")


class HeaderScan(NamedTuple):
    """What the search for a source's headers finds."""

    headers: dict[Path, bytes]
    #: The source or headers that name a file through a macro, as in `#include NAME`.
    macro_includers: list[Path]
    #: Each path by which a header is reached, with its links and its `..`.
    spellings: set[Path]
    #: The names that are looked for.
    names: set[str]


@dataclass(frozen=True)
class Learned:
    """What is known of a source only once a compiler has been chosen and asked."""

    #: The environment variables that the compiler reads, with their values.
    variables: tuple[tuple[str, str], ...] = ()
    #: What each `#include MACRO` expands to, and whether the compiler could tell them all.
    macro_names: tuple[str, ...] = ()
    has_all_names: bool = False
    #: Files that the compiler reads, though no directive of the source or its headers names them.
    more_headers: tuple[Path, ...] = ()
    #: The headers that the compiler says it has read, without its own and the system's. None if it lists none.
    listed_headers: tuple[Path, ...] | None = None


@dataclass(frozen=True)
class Source:
    """A source file or a compiled image, with its compiler options.

    Relative folders in `options` are relative to `base`. `edits` are (old, new) replacements in the file's own text.
    """

    path: Path
    options: tuple[str, ...]
    base: Path
    edits: tuple[tuple[str, str], ...] = ()
    #: By default, NVRTC and PoCL search this folder first. We make them search it last.
    current_folder: Path = field(default_factory=Path.cwd)
    #: The suffixes that are text, beyond those that kernelgate itself compiles.
    text_suffixes: tuple[str, ...] = ()
    learned: Learned = field(default=Learned(), compare=False)
    #: Where the first of `options` come from, if from the project's own build.
    project: ProjectFlags | None = None
    #: The kernels or host functions that its launchers are known to name, so that one build can hold them all.
    wanted: tuple[str, ...] = field(default=(), compare=False)
    #: A mutant's texts, each with the real path of the file or header that it replaces.
    replaced: tuple[tuple[Path, str], ...] = ()

    def learn(self, **facts: Any) -> None:
        """Set fields of `learned`, and drop the cached properties that depend on them. Equality is not affected."""
        if (learned := replace(self.learned, **facts)) != self.learned:
            kept = {"data", "text", "scanned_digest", *(each.name for each in fields(self))}
            for name in vars(self).keys() - kept:
                del vars(self)[name]
            vars(self)["learned"] = learned

    def learn_environment(self, names: str) -> None:
        """Note the environment variables that the compiler reads. `names` is a pattern for them."""
        variables = (each for each in os.environ.items() if each[1] and re.fullmatch(names, each[0]))
        self.learn(variables=tuple(sorted(variables)))

    @cached_property
    def data(self) -> bytes:
        return read_file(self.path) if self.is_text else read_binary(self.path)

    @property
    def is_text(self) -> bool:
        return self.path.suffix in (*_TEXT_SUFFIXES, *self.text_suffixes)

    @property
    def compiler(self) -> str:
        """The compiler that the project's own build uses, or ""."""
        return self.project.compiler if self.project else ""

    def target_for(self, target: str) -> str:
        """Return the form of a target that the project builds, such as sm_90a for sm_90."""
        specific = self.project.specific_targets if self.project else ()
        return next((each for each in specific if each[:-1] == target), target)

    @cached_property
    def text(self) -> str:
        """The decoded file with `edits` applied. It is empty for a binary."""
        text = decode(self._replacement_for(self.path) or self.data) if self.is_text else ""
        for old, new in self.edits:
            text = text.replace(old, new)
        return text

    @property
    def has_edited_headers(self) -> bool:
        """Whether a compiler must be given other text than some header's file holds."""
        return any(path in self.headers for path, _ in self.replaced)

    def _replacement_for(self, path: Path) -> bytes | None:
        return next((text.encode() for each, text in self.replaced if each == path.resolve()), None)

    @cached_property
    def include_folders(self) -> list[Path]:
        """The file's own folder, then those of its -I options."""
        return [self.path.parent, *self._options.folders]

    @cached_property
    def named_folders(self) -> list[Path]:
        """The include folders, then those of the environment's -I, and of other options such as -isystem."""
        names = [*self._options.other_folders, *self._environment.other_folders]
        others = (root / name for name in names for root in (self.base, self.current_folder))
        return _extended(self.include_folders, [*self._environment.folders, *others])

    @cached_property
    def search_folders(self) -> list[Path]:
        """The named folders, then the current folder."""
        return _extended(self.named_folders, [self.current_folder])

    @cached_property
    def finds_other_headers(self) -> bool:
        """Whether some header may be found only outside the include folders."""
        return bool(self.macro_includers) or self.headers.keys() != self.scan(self.include_folders).headers.keys()

    @property
    def plain_options(self) -> list[str]:
        """The options that name no include folder."""
        return self._options.plain

    @property
    def prefixes(self) -> list[str]:
        """The files that options such as -include put before the source."""
        return [*self._options.prefixes, *self._environment.prefixes]

    @property
    def headers(self) -> dict[Path, bytes]:
        """Every file that an #include could reach, whatever the #if around it. The toolkit's own are left out."""
        return self._scan.headers

    @property
    def macro_includers(self) -> list[Path]:
        """The files, among the source and its headers, that have an `#include MACRO`."""
        return self._scan.macro_includers

    @property
    def header_spellings(self) -> set[Path]:
        return self._scan.spellings

    @property
    def included_names(self) -> set[str]:
        """The names in the #include directives of the source and its headers."""
        return self._scan.names

    @property
    def absolute_headers(self) -> list[Path]:
        """The headers that are named by a full path."""
        return [Path(name) for name in self._scan.names if os.path.isabs(name) and os.path.isfile(name)]

    def scan(self, folders: Sequence[Path]) -> HeaderScan:
        """Find every header that the source may include, directly or not, from `folders`."""
        found = HeaderScan({}, [], set(), set())

        def included_by(path: Path, text: str, prefixes: Sequence[str] = ()) -> list[Path]:
            names = [*prefixes, *filter(None, map(plain_name, include_operands(text)))]
            if has_macro_include(text):
                found.macro_includers.append(path.resolve())
                names += self.learned.macro_names
            found.names.update(names)
            # A symlinked header's own includes are looked for beside the link, not beside its target.
            candidates = (root / name for name in names for root in (path.parent, *folders))
            files = [each.absolute() for each in candidates if os.path.isfile(each)]
            found.spellings.update(files)
            return list(map(in_real_folder, files))

        told = [*self.learned.more_headers, *(self.learned.listed_headers or ())]
        found.spellings.update(told)
        pending = [*told, *included_by(self.path, self._c_text, self.prefixes)]
        visited: set[Path] = set()
        while pending:
            path = pending.pop()
            if path not in visited:
                visited.add(path)
                data = found.headers[path.resolve()] = self._replacement_for(path) or read_file(path)
                pending += included_by(path, decode(data))
        return found

    @cached_property
    def code(self) -> str:
        """The source and its headers, without comments."""
        return uncommented("\n".join([self._c_text, *map(decode, self.headers.values())]))

    @cached_property
    def hides_headers(self) -> bool:
        """Whether a macro, a directive or an option names a file that only the compiler is sure to find."""
        return bool(self.macro_includers) or self.reads_unkeyed_files

    @cached_property
    def reads_unkeyed_files(self) -> bool:
        """Whether a directive or an option leads to files in a way that `digest` may not reflect."""
        options = (self._options, self._environment)
        return bool(_OTHER_READ.search(self.code)) or any(each.hides_headers or each.unfollowed for each in options)

    @property
    def reads_unlisted_files(self) -> bool:
        """Whether it leads to files that even a compiler's list of dependencies leaves out."""
        return ".incbin" in self.code or any(map(_UNLISTED.match, self._unfollowed))

    @property
    def embeds_files(self) -> bool:
        return bool(re.search(r"#\s*embed\b", self.code))

    @property
    def includes_other_headers(self) -> bool:
        """Whether it names any header, which may then be a toolkit's."""
        return bool(self._scan.names)

    @property
    def has_unknown_code(self) -> bool:
        """Whether `code` may lack a header, because a macro names it and no compiler has told which."""
        return bool(self.macro_includers) and not self.learned.has_all_names and self.learned.listed_headers is None

    def why_unpinnable(self) -> list[str]:
        """Say what leads the compiler to files that are not known, and what to do about it."""
        reasons = [
            f"{self.path.name} is built with {option}, so its headers are not known; name their folders with -I"
            for option in self._unfollowed
            if self.learned.listed_headers is None or _UNLISTED.match(option)
        ]
        if ".incbin" in self.code:
            reasons.append(f"{self.path.name} reads a file through .incbin; #include the data instead")
        if self.has_unknown_code:
            reasons += [
                f'{path.name} names a header through a macro, and no compiler told which; write #include "FILE" there'
                for path in self.macro_includers
            ]
        return reasons

    def mentions(self, word: str) -> bool:
        """Return whether an identifier occurs in `code`."""
        return word in self._words if word.isidentifier() else bool(re.search(rf"\b{re.escape(word)}\b", self.code))

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.code))

    @cached_property
    def digest(self) -> str:
        """A hash of everything of the user's that the compiler reads.

        Where that is not known, the value is random, so that no cache matches it, a driver's included.
        """
        return secrets.token_hex(32) if self.why_unpinnable() else self.known_digest

    @cached_property
    def known_digest(self) -> str:
        """A hash of the text, the options, the environment's options, and the headers found so far."""
        headers = [
            (os.path.relpath(path, self.path.parent), hashlib.sha256(data).hexdigest())
            for path, data in self.headers.items()
        ]
        own = self.text if self.is_text else hashlib.sha256(self.data).hexdigest()
        inputs = (self.path.name, own, headers, self.plain_options, self.learned.variables)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    @cached_property
    def scanned_digest(self) -> str:
        """`known_digest` without `learned`, so that it stays the same while one compiler after another is tried."""
        return replace(self, learned=Learned()).known_digest

    @property
    def _unfollowed(self) -> list[str]:
        return [*self._options.unfollowed, *self._environment.unfollowed]

    @cached_property
    def _scan(self) -> HeaderScan:
        return self.scan(self.search_folders)

    @cached_property
    def _options(self) -> Options:
        return Options(self.options, self.base)

    @cached_property
    def _environment(self) -> Options:
        return Options(options_in(dict(self.learned.variables)), self.current_folder)

    @property
    def _c_text(self) -> str:
        """The text to search for #include directives."""
        is_c = _C_SUFFIX.fullmatch(self.path.suffix)
        return decode(self._replacement_for(self.path) or self.data) if is_c else self.text


def _extended(folders: list[Path], more: Sequence[Path]) -> list[Path]:
    """Append those of `more` that exist, and are not among the folders yet."""
    others = dict.fromkeys(folder.resolve() for folder in more if os.path.isdir(folder))
    return [*folders, *(each for each in others if each not in folders)]
