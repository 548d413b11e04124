"""A kernel's target chips: its project's, narrowed by its own `chips=`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kernelgate._declare.kernel import Kernel
from kernelgate._project.settings import InputError, Project, find_project
from kernelgate.references._errors import DeclarationError, require_known

if TYPE_CHECKING:
    from kernelgate.runners._chips.table import Chip

_UNLAUNCHED_MODES = ("list", "error")


def project_of(kernel: Kernel, root: Path) -> Project:
    """Return the project that a declaration lies in, or else the run's project."""
    own = find_project(kernel.file.parent)
    return own if own.settings else find_project(root)


def chips_of(kernel: Kernel, root: Path) -> list["Chip"]:
    """Return a kernel's target chips.

    Raise `InputError` for a mistake in the project's settings, and `DeclarationError` for one in the declaration.
    """
    project = project_of(kernel, root)
    if not (kernel.chips or kernel.pipelines or project.settings.keys() & {"chips", "chip"}):
        return []
    from kernelgate._project.chips import find_chip, known_chips, served_chips

    served, known = served_chips(project), known_chips(project)
    for entry in kernel.pipelines.values():
        if isinstance(recorded := entry.get("max_threads"), Mapping):
            require_known("chip in pipelines", recorded, [name for name in known if known[name].backend == "metal"])
    if kernel.chips is None:
        return [chip for chip in served if chip.backend in kernel.builds]
    try:
        own = [find_chip(name, known) for name in kernel.chips]
    except InputError as error:
        raise DeclarationError(str(error)) from None
    for chip in own:
        if served and chip not in served:
            names = ", ".join(each.name for each in served)
            raise DeclarationError(f"chips= can only narrow the project's chips ({names}), and {chip.name} is not one")
        if chip.backend not in kernel.builds:
            raise DeclarationError(f"chips= names {chip.name}, but the kernel is not declared for {chip.backend}")
    return own


def unlaunched_mode(project: Project) -> str | None:
    """Return the project's `unlaunched` setting, for kernels that nothing launches, or None."""
    mode = project.settings.get("unlaunched")
    if mode is not None and mode not in _UNLAUNCHED_MODES:
        raise InputError(f'{project.name}: tool.kernelgate.unlaunched must be "list" or "error", not {mode!r}')
    return mode
