"""Put the declaration, the settings and the workflow in a project, and change nothing that it has.

Each function returns the lines that tell its user what it did, and what is left to do.
"""

import codecs
import json
import os
import re
import shutil
import tempfile
import textwrap
import tomllib
from collections.abc import Sequence
from pathlib import Path

from kernelgate._init import project_files
from kernelgate._init.declaration import declaration
from kernelgate._init.functions import Contents, Function
from kernelgate._project.git import top_of
from kernelgate._project.settings import FILE, InputError, Project, find_project
from kernelgate.receipts._format.files import write_atomically
from kernelgate.receipts._text import decode_text


def project_here() -> Project:
    """Find the project of the current folder: by our settings, by any pyproject.toml, or else by its repository."""
    project = find_project(Path.cwd())
    if project.settings:
        return project
    top = top_of(project.root)
    folders = (each for each in (project.root, *project.root.parents) if each.is_relative_to(top))
    return Project(next((each for each in folders if os.path.lexists(each / FILE)), top), FILE, {})


def write_declaration(contents: Contents, chosen: Sequence[Function], output: Path | None) -> list[str]:
    """Write a declaring file in the current folder, or at `output`."""
    if output is not None and os.path.lexists(output):
        raise InputError(f"{output}: it exists already; name another file")
    stem, whole = (re.sub(r"\W", "_", name) for name in (contents.path.name.partition(".")[0], contents.path.name))
    for file in [output] if output else [Path(f"contract_{stem}.py"), Path(f"contract_{whole}.py")]:
        path = _path_from(file.parent.resolve(), contents)
        if _create(file, declaration(contents, chosen, path)):
            return [f"wrote {file}, for {', '.join(dict.fromkeys(each.short_name for each in chosen))}"]
        if re.search(rf"""["'](\./)?{re.escape(path)}["']""", _read(file)):
            return [f"kept {file}, which declares {contents.path.name} already; --output writes another file"]
    raise InputError(f"{file}: it exists already; name another file with --output")


def write_settings(contents: Contents, project: Project) -> list[str]:
    """Add our tables to the end of the pyproject.toml, unless it has some."""
    file, text = project.root / FILE, project_files.settings(contents)
    name = os.path.relpath(file)
    if project.settings:
        chips = project_files.chips_for(contents)
        served = str(project.settings.get("chips", ""))
        if chips and re.split(r"\d", chips[0])[0] not in served:
            return [
                f"kept {name}",
                f"  add the chips that you serve to its [tool.kernelgate], such as {json.dumps(chips)}",
            ]
        return [f"kept {name}, which has settings already"]
    if _create(file, text):
        return [f"wrote {name}"]
    if _append(file, text):
        return [f"added [tool.kernelgate] to {name}"]
    return [
        f"kept {name}, which cannot be added to safely; give it these settings:",
        *textwrap.indent(text, "  ").splitlines(),
    ]


def write_workflow(contents: Contents, project: Project) -> list[str]:
    """Write a GitHub workflow, unless one runs kernelgate already."""
    top = top_of(project.root)
    folder = top / ".github/workflows"
    text = project_files.workflow(contents, project.root.relative_to(top).as_posix(), _path_from(top, contents))
    for file in sorted(folder.glob("*.y*ml")):
        if re.search(r"kernelgate@|kernelgate verify|command: *verify", old := _read(file)):
            lines = [f"kept {os.path.relpath(file)}, which runs kernelgate already"]
            if wanted := re.search(r"--backend=\w+", text):
                lines += [f"  give it a job for {wanted[0]}; see docs/guides/ci.md"] if wanted[0] not in old else []
            missing = [each for each in project_files.extras(contents).split(",") if each not in old]
            return lines + ([f"  that needs the extras {', '.join(missing)}"] if missing else [])
    for file in (folder / "kernels.yml", folder / "kernelgate.yml"):
        if _create(file, text):
            lines = [f"wrote {os.path.relpath(file)}"]
            if project_files.UNKNOWN_ACTION in text:
                lines.append(
                    f"  replace {project_files.UNKNOWN_ACTION} with the repository and commit of your kernelgate"
                )
            return lines + (["  put your build command in it"] if contents.is_library else [])
    return [f"kept {os.path.relpath(file)}, and wrote no workflow; docs/guides/ci.md has one"]


def _path_from(folder: Path, contents: Contents) -> str:
    # A library's own name may be a link that follows its version.
    return os.path.relpath(contents.path.parent.resolve() / contents.path.name, folder)


def _read(file: Path) -> str:
    return decode_text(file.read_bytes()) if file.is_file() else ""


def _create(file: Path, text: str) -> bool:
    """Write a new file whole. Return False if anything has its name, even a link to nothing."""
    if os.path.lexists(file):
        return False
    write_atomically(file, text.encode())
    return True


def _append(file: Path, text: str) -> bool:
    """Add tables after a TOML file's own bytes. Return False unless the result holds just the two together."""
    if not file.is_file() or not os.access(file, os.W_OK):
        return False
    file = file.resolve()
    old = file.read_bytes()
    newline = "\r\n" if b"\r\n" in old else "\n"
    gap = "" if not old else "\n" if old.endswith(b"\n") else "\n\n"
    new = old + (gap + text).replace("\n", newline).encode()
    try:
        before, after = (tomllib.loads(each.removeprefix(codecs.BOM_UTF8).decode()) for each in (old, new))
    except ValueError:
        return False
    if after != before | {"tool": before.get("tool", {}) | tomllib.loads(text)["tool"]}:
        return False
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        partial = Path(folder, file.name)
        partial.write_bytes(new)
        shutil.copymode(file, partial)
        partial.replace(file)
    return True
