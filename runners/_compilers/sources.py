"""A source file with its options, and the headers that it reaches."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from kernelgate.runners._errors import KernelFaultError

MAX_SOURCE_BYTES = 1 << 30

_SMALL_BYTES = 1 << 24
_TEXT_SUFFIXES = (".cu", ".ptx", ".cl", ".hip", ".metal")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">])?', re.MULTILINE)
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_FOLDER_OPTION = re.compile(r"(?:-I|--include-path=)\s*(.*)")
_PREFIX_OPTION = re.compile(r"(?:-include[ =]?|--pre-include=)\s*(.*)")
# Directives and options that lead a compiler to files in ways that `headers` does not follow.
_OTHER_READ = re.compile(r"#\s*(embed|import)\b|\.incbin\b")
_OTHER_SEARCH = re.compile(
    r"(^|\s)(@|--?(isystem|iquote|idirafter|imacros|include-path|include-dir|options-file))|\s-(I|include)"
)
_FAST_MATH = ("-use_fast_math", "-cl-fast-relaxed-math", "-cl-unsafe-math-optimizations")


@dataclass(frozen=True)
class Source:
    """Relative folders in `options` are relative to `base`. `edits` are replacements in the file's own text."""

    path: Path
    options: tuple[str, ...]
    base: Path
    edits: tuple[tuple[str, str], ...] = ()

    @cached_property
    def data(self) -> bytes:
        return _read(self.path) if self.is_text else _read_once(self.path, _stamp(self.path))

    @property
    def is_text(self) -> bool:
        return self.path.suffix in _TEXT_SUFFIXES

    @cached_property
    def text(self) -> str:
        text = decode(self.data) if self.is_text else ""
        for old, new in self.edits:
            text = text.replace(old, new)
        return text

    @cached_property
    def include_folders(self) -> list[Path]:
        named = (self.base / folder.strip('"') for folder in self._values(_FOLDER_OPTION))
        return [self.path.parent, *(folder.resolve() for folder in named)]

    @cached_property
    def plain_options(self) -> list[str]:
        """The options that name no include folder."""
        return [option for option in self._joined_options if not _FOLDER_OPTION.fullmatch(option)]

    @property
    def uses_fast_math(self) -> bool:
        return any(option.endswith(_FAST_MATH) for text in self.options for option in text.split())

    @cached_property
    def headers(self) -> dict[Path, bytes]:
        """Every file that an #include could reach, whatever the #if around it. The toolkit's own are left out."""
        found: dict[Path, bytes] = {}
        pending = [(self.path.parent, name) for name in (*self._values(_PREFIX_OPTION), *_includes(self.text))]
        while pending:
            folder, name = pending.pop()
            for path in ((place / name).resolve() for place in (folder, *self.include_folders)):
                if path not in found and path.is_file():
                    found[path] = _read(path)
                    pending += [(path.parent, inner) for inner in _includes(decode(found[path]))]
        return found

    @cached_property
    def code(self) -> str:
        """The source and its headers, without comments."""
        return _COMMENT.sub(" ", "\n".join([self.text, *map(decode, self.headers.values())]))

    @cached_property
    def hides_headers(self) -> bool:
        """Whether a macro, a directive or an option names a file that only the compiler can then find."""
        in_code = "" in _INCLUDE.findall(self.code) or _OTHER_READ.search(self.code)
        return bool(in_code or any(map(_OTHER_SEARCH.search, self.plain_options)))

    @cached_property
    def digest(self) -> str:
        """A hash of everything of the user's that the compiler reads."""
        headers = [hashlib.sha256(data).hexdigest() for data in self.headers.values()]
        own = self.text if self.is_text else hashlib.sha256(self.data).hexdigest()
        return hashlib.sha256(repr((self.path.name, own, headers, self.plain_options)).encode()).hexdigest()

    @cached_property
    def _joined_options(self) -> list[str]:
        joined: list[str] = []
        for option in self.options:
            if joined and joined[-1] in ("-I", "-D", "-U", "-include"):
                joined[-1] += "=" + option if joined[-1] == "-include" else option
            else:
                joined.append(option)
        return joined

    def _values(self, pattern: re.Pattern[str]) -> Iterator[str]:
        return (match[1] for option in self._joined_options if (match := pattern.fullmatch(option)))


def _includes(text: str) -> list[str]:
    return [name for name in _INCLUDE.findall(text) if name]


@lru_cache(maxsize=4)
def _read_once(path: Path, stamp: object) -> bytes:
    """Many kernels may name one large library, and they share its bytes."""
    return _read(path)


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return object()
    # A small file is read again, since it could be rewritten within one tick of the clock.
    return (status.st_ino, status.st_size, status.st_ctime_ns) if status.st_size > _SMALL_BYTES else object()


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise KernelFaultError("compile-error", f"{path.name} is larger than {MAX_SOURCE_BYTES >> 30} GiB")
        return path.read_bytes()
    except OSError as error:
        raise KernelFaultError("compile-error", f"cannot read {path.name}: {error.strerror}") from None


def decode(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    return data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
