"""A copy of a source's headers in another folder, so that a compiler can be given other text than the files hold."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.options import moved
from kernelgate.runners._sources.sources import Source


@dataclass(frozen=True, kw_only=True)
class Mirrored(Source):
    """A source whose folders are those below `root`."""

    original: Source
    root: Path
    own_text: str

    @cached_property
    def text(self) -> str:
        return self.own_text

    @cached_property
    def include_folders(self) -> list[Path]:
        # These are searched first, so no option or variable leads the compiler to the originals.
        return [_below(self.root, folder) for folder in self.original.named_folders]

    @cached_property
    def search_folders(self) -> list[Path]:
        return [_below(self.root, folder) for folder in self.original.search_folders]

    @cached_property
    def finds_other_headers(self) -> bool:
        return True

    @cached_property
    def code(self) -> str:
        return self.original.code

    @cached_property
    def digest(self) -> str:
        return self.original.digest

    @property
    def plain_options(self) -> list[str]:
        return [moved(option, self.root) for option in self.options]


@contextlib.contextmanager
def compilable(source: Source) -> Iterator[Source]:
    """Give the source itself, or a mirror if a header is edited, or has a byte order mark or another encoding."""
    is_plain = source.embeds_files or all(json.detect_encoding(data) == "utf-8" for data in source.headers.values())
    if is_plain and not source.has_edited_headers:
        yield source
    else:
        with mirrored(source, source.text, source.plain_options) as mirror:
            yield mirror


@contextlib.contextmanager
def mirrored(
    source: Source, text: str, options: list[str], rewrite: Callable[[str], str] | None = None
) -> Iterator[Mirrored]:
    """Give a source of this text and these options, which finds each header as `rewrite` leaves it."""
    with tempfile.TemporaryDirectory(prefix="kernelgate-") as temporary:
        root = Path(temporary)
        for folder in source.search_folders:
            _below(root, folder).mkdir(parents=True, exist_ok=True)
        for spelling in source.header_spellings:
            _copy_links(root, spelling)
        for path, data in source.headers.items():
            if source.embeds_files and rewrite is None:
                # Any of them may be an embedded file, which is data and must keep its bytes.
                _below(root, path).write_bytes(data)
            else:
                line = f"#line 1 {json.dumps(str(path), ensure_ascii=False)}"
                _below(root, path).write_text(f"{line}\n{(rewrite or str)(decode(data))}\n", "utf-8", "replace")
        path = _below(root, source.path)
        yield Mirrored(
            path, tuple(options), source.base, project=source.project, original=source, root=root, own_text=text
        )


def _copy_links(root: Path, spelling: Path) -> None:
    """Make the folders and symbolic links through which a path leads to its file."""
    folder = Path(spelling.anchor)
    for part in spelling.parts[1:]:
        step, folder = folder / part, (folder / part).resolve()
        _below(root, folder if folder.is_dir() else folder.parent).mkdir(parents=True, exist_ok=True)
        if step.is_symlink() and not os.path.lexists(_below(root, step)):
            _below(root, step).symlink_to(_below(root, folder))


def _below(root: Path, path: Path) -> Path:
    return root.joinpath(*path.absolute().parts[1:])
