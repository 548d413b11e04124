"""Whether the version of a package that a run called is still the one that a project uses. This imports no package."""

import contextlib
import fnmatch
import functools
import importlib.metadata
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import Specifier
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from kernelgate._project.git import top_of
from kernelgate._project.settings import FILE
from kernelgate.receipts._text import decode_text

_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pylock.toml", "Pipfile.lock")
#: Each of these must allow a version.
_MAIN_FILES = (FILE, "requirements.txt", "constraints.txt", *_LOCKS)
#: These are often for one kind of machine each, so one of them must.
_OTHER_FILES = ("*requirements*.txt", "*constraints*.txt", "requirements/*.txt", "pylock.*.toml")
# A local suffix that names the hardware of a build, as in 2.11.0+cu130.
_GPU_BUILD = re.compile(r"(cu|rocm|xpu)[\d.]*")
_INCLUDED = re.compile(r"(?:-[rc]|--requirement|--constraint)[ =]*(\S+)")


def names_versions(path: Path) -> bool:
    """Tell whether a file may say which versions of packages a project uses."""
    return path.name in _MAIN_FILES or any(path.match(pattern) for pattern in _OTHER_FILES)


def requirements_of(texts: Iterable[str]) -> Iterator[Requirement]:
    """Parse requirements, and skip what is none."""
    for text in texts:
        with contextlib.suppress(InvalidRequirement):
            yield Requirement(text)


class Versions:
    """The versions that are installed here, and those that a project's files allow."""

    def __init__(self, root: Path) -> None:
        self._root = root
        top = top_of(root)
        self._folders = [folder for folder in (root, *root.parents) if folder.is_relative_to(top)]

    def change(self, name: str, version: str) -> str | None:
        """Say what stands against a recorded version, or return None if nothing does."""
        installed = _installed(name)
        # verify's own installation brings those that kernelgate needs, whatever the project uses.
        if installed and name not in kernelgate_needs() and not _is_same(version, installed):
            return f"{installed} is installed here"
        main, others = (self._verdicts(files, name, version) for files in self._files)
        refusing = [file for file, allows in main.items() if not allows]
        if not any(others.values()):
            refusing += others
        return f"{refusing[0].name} does not allow that" if refusing else None

    def _verdicts(self, files: dict[Path, list[Requirement]], name: str, version: str) -> dict[Path, bool]:
        """Tell of each file that limits a package whether it allows a version."""
        verdicts = {}
        for file, requirements in files.items():
            lines = [each for each in requirements if canonicalize_name(each.name) == name and each.specifier]
            allowed = {line: all(_allows(specifier, version) for specifier in line.specifier) for line in lines}
            # Lines with markers are for different machines, and we do not know which the run's was.
            marked = [allows for line, allows in allowed.items() if line.marker]
            if lines:
                plain = all(allows for line, allows in allowed.items() if not line.marker)
                verdicts[file] = plain and (any(marked) or not marked)
        return verdicts

    @functools.cached_property
    def _files(self) -> tuple[dict[Path, list[Requirement]], dict[Path, list[Requirement]]]:
        """The requirements in the main files, and those in the others. Extras and groups count among the others."""
        main = {folder / name: _read(folder / name) for folder in self._folders for name in _MAIN_FILES}
        found = (file for folder in self._folders for pattern in _OTHER_FILES for file in sorted(folder.glob(pattern)))
        others = {file: _read(file) for file in found if file not in main}
        others |= {folder / FILE: _read(folder / FILE, extras=True) for folder in self._folders}
        return main, others


@functools.cache
def kernelgate_needs() -> frozenset[str]:
    """Return the names of kernelgate and of the packages that it installs for itself and its drivers."""
    names: set[str] = set()
    pending = ["kernelgate"]
    while pending:
        if (name := canonicalize_name(pending.pop())) not in names:
            names.add(name)
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                required = requirements_of(importlib.metadata.requires(name) or ())
                others = r"extra == .(torch|test)" if name == "kernelgate" else "extra"
                pending += [each.name for each in required if not re.search(others, str(each.marker))]
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def _parsed(version: str) -> Version | None:
    try:
        return Version(version)
    except InvalidVersion:
        return None


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except (importlib.metadata.PackageNotFoundError, ValueError, OSError, re.error):
        return None


def _is_same(first: str, second: str) -> bool:
    """Tell whether two versions are of one release. A CPU's or an unmarked build stands for any GPU's."""
    one, other = _parsed(first), _parsed(second)
    if one is None or other is None or one == other:
        return one == other if one else first == second
    marked = [local for local in (one.local, other.local) if local not in (None, "cpu")]
    is_one_build = len(marked) < 2 and all(_GPU_BUILD.fullmatch(local or "") for local in marked)
    return Version(one.public) == Version(other.public) and is_one_build


def _allows(specifier: Specifier, version: str) -> bool:
    if specifier.operator == "==" and "+" in specifier.version:
        return _is_same(version, specifier.version)
    return _parsed(version) is not None and specifier.contains(version, prereleases=True)


def _read(file: Path, *, extras: bool = False) -> list[Requirement]:
    """Return the requirements in a file that apply to Linux. A file that no installer could read has none."""
    try:
        return [each for each in requirements_of(_lines(file, extras)) if _may_apply(each)]
    except (OSError, ValueError, TypeError, AttributeError, KeyError, RecursionError):
        return []


def _may_apply(requirement: Requirement) -> bool:
    pythons = ({"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.0"} for minor in range(11, 20))
    machines = (python | {"platform_machine": cpu} for python in pythons for cpu in ("x86_64", "aarch64"))
    linux = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    return requirement.marker is None or any(requirement.marker.evaluate(linux | each) for each in machines)


def _lines(file: Path, extras: bool) -> list[str]:
    if file.suffix == ".txt":
        return list(_requirements_file(file, set()))
    text = file.read_text("utf-8-sig")
    if file.name == "Pipfile.lock":
        return [name + each.get("version", "") for name, each in json.loads(text)["default"].items()]
    table = tomllib.loads(text)
    if file.name != FILE:
        packages = table.get("package") or table.get("packages") or ()
        return [_one_of(f"{each['name']}=={each['version']}") for each in packages if "version" in each]
    project = table.get("project", {})
    if not extras:
        constraints = table.get("tool", {}).get("uv", {}).get("constraint-dependencies", ())
        return [*project.get("dependencies", ()), *constraints]
    groups: list[Any] = [
        *project.get("optional-dependencies", {}).values(),
        *table.get("dependency-groups", {}).values(),
    ]
    return [_one_of(line) for group in groups for line in group if isinstance(line, str)]


def _one_of(line: str) -> str:
    """Give a requirement a marker that always holds, which makes it one alternative among those of its name."""
    return line if ";" in line else f"{line} ; os_name == 'posix'"


def _requirements_file(file: Path, seen: set[Path]) -> Iterator[str]:
    """Yield the requirements of a file for pip, and of those that it includes."""
    seen.add(file.resolve())
    for line in decode_text(file.read_bytes()).replace("\r", "").replace("\\\n", " ").splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash.*", "", line).strip()
        if included := _INCLUDED.match(line):
            if (other := (file.parent / included[1]).resolve()) not in seen and other.is_file():
                yield from _requirements_file(other, seen)
        elif fnmatch.fnmatch(wheel := line.rpartition("/")[2].partition("#")[0].replace("%2B", "+"), "*.whl"):
            with contextlib.suppress(InvalidWheelFilename, InvalidVersion):
                yield "{}=={}".format(*parse_wheel_filename(wheel))
        else:
            yield line
