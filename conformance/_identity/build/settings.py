"""Read `[tool.kernelgate.identity]`: a project's list of images, and its own controls.

Paths are relative to `pyproject.toml`, and commands run in its folder. Without `declarations`, pytest chooses where to
collect kernels, and `[]` collects none. An entry of `images` has these keys:

- `source` is a path or a pattern. Without a `command`, nvcc (or `$NVCC`) builds `.cu`, clang `.hip`, and ocloc `.cl`.
- `name` is what reports call it. The default is its source.
- `options` come after the common ones, and `chips` take the place of the project's.
- `command` is a shell command, in which `{output}`, `{chip}`, `{source}` and `{options}` are filled in, quoted. With
  `{chip}` it runs for each chip. Otherwise it runs once, and its image must have code for all of its vendor's chips.
- `output` is the file that the command writes, if it does not take `{output}`. It may hold `{chip}`.
- `depends` is a command that prints the image's prerequisites as a rule for make, as `nvcc -M` does.

For each of `controls`, the first `old` in `file` becomes `new`, in a copy of the later tree. The control is red if the
images that read the file still build and some function changes.
"""

import re
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePosixPath
from typing import Any

from kernelgate._project.settings import InputError, Project, checked_table


class _Type(Enum):
    """The type of a setting, as an error names it."""

    STRING = "a string"
    STRINGS = "a list of strings"
    LIST = "a list"


_TOP = {
    "options": _Type.STRINGS,
    "generate": _Type.STRING,
    "declarations": _Type.STRINGS,
    "images": _Type.LIST,
    "controls": _Type.LIST,
}
_IMAGE = {
    "source": _Type.STRING,
    "name": _Type.STRING,
    "options": _Type.STRINGS,
    "chips": _Type.STRINGS,
    "command": _Type.STRING,
    "output": _Type.STRING,
    "depends": _Type.STRING,
}
_CONTROL = dict.fromkeys(("name", "file", "old", "new"), _Type.STRING)
_COMPILED = (".cu", ".hip", ".cl")
_NAMES_A_CHIP = re.compile(r"--?(arch|gpu-architecture|gencode|generate-code|code|gpu-code)(=|$)")


@dataclass(frozen=True)
class ListedImage:
    """An entry of `images`. `source` may be a glob, and `options` starts with those common to all images."""

    source: str = ""
    name: str = ""
    options: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    command: str = ""
    output: str = ""
    depends: str = ""


@dataclass(frozen=True)
class SourceEdit:
    """An entry of `controls`: a replacement in a file, which must change some function's code."""

    name: str
    file: str
    old: str
    new: str


@dataclass(frozen=True)
class IdentitySettings:
    """The whole table."""

    generate: str
    #: The paths to give pytest. None leaves the choice to it, and an empty list reads no declarations.
    declarations: list[str] | None
    images: list[ListedImage]
    controls: list[SourceEdit]


def read_settings(project: Project) -> IdentitySettings:
    """Return a project's identity settings, or raise `InputError` for a mistake in them."""
    where = f"{project.name}: tool.kernelgate.identity"
    table = _checked(project.settings.get("identity", {}), _TOP, where)
    images = [
        _image(entry, table.get("options", []), f"{where}.images[{index}]")
        for index, entry in enumerate(table.get("images", []))
    ]
    controls = [_control(entry, f"{where}.controls[{index}]") for index, entry in enumerate(table.get("controls", []))]
    if len({edit.name for edit in controls}) < len(controls):
        raise InputError(f"{where}.controls: two have one name")
    return IdentitySettings(table.get("generate", ""), table.get("declarations"), images, controls)


def _image(entry: Any, common: list[str], where: str) -> ListedImage:
    table = _checked({"source": entry} if isinstance(entry, str) else entry, _IMAGE, where)
    texts = {key: value for key, value in table.items() if _IMAGE[key] is _Type.STRING}
    image = ListedImage(**texts, options=(*common, *table.get("options", ())), chips=tuple(table.get("chips", ())))
    _require_inside(image.source, f"{where}.source")
    _require_inside(image.output, f"{where}.output")
    if table.get("chips") == []:
        raise InputError(f"{where}.chips is empty")
    if not image.command:
        if image.output or image.depends:
            raise InputError(f"{where}: output and depends go with a command")
        if not image.source.endswith(_COMPILED):
            raise InputError(f"{where} needs a command, or a source that ends in {', '.join(_COMPILED)}")
        if option := next(filter(_NAMES_A_CHIP.match, image.options), None):
            raise InputError(f"{where}: name its chips in `chips`, not with {option}")
    elif not (image.name or image.source or image.output):
        raise InputError(f"{where} needs a name")
    elif not image.output and "{output}" not in image.command:
        raise InputError(f"{where}: its command must write to {{output}}, or `output` must name the file it writes")
    return image


def _control(entry: Any, where: str) -> SourceEdit:
    table = _checked(entry, _CONTROL, where)
    # Only the replacement may be empty.
    given = {key for key, value in table.items() if value or key == "new"}
    if missing := [key for key in _CONTROL if key not in given]:
        raise InputError(f"{where} needs {' and '.join(missing)}")
    _require_inside(table["file"], f"{where}.file")
    return SourceEdit(**table)


def _require_inside(path: str, where: str) -> None:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise InputError(f"{where} must be a relative path inside the project, not {path!r}")


def _checked(table: Any, types: dict[str, _Type], where: str) -> dict[str, Any]:
    """Return `table` if it has only known keys, with values of their types."""
    checked = checked_table(table, types, where)
    for key, value in checked.items():
        if not _has_type(value, types[key]):
            raise InputError(f"{where}.{key} must be {types[key].value}")
        # The strings of a plain list are checked when each entry is read.
        if types[key] is not _Type.LIST and "\0" in "".join(value):
            raise InputError(f"{where}.{key} contains a NUL")
    return checked


def _has_type(value: object, wanted: _Type) -> bool:
    if wanted is _Type.STRING:
        return isinstance(value, str)
    if wanted is _Type.STRINGS:
        return isinstance(value, list) and all(isinstance(each, str) for each in value)
    return isinstance(value, list)
