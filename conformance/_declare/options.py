"""`kg.dim`, `kg.known`, `kg.plant`, `kg.local` and `kg.Refused`: the small parts of a declaration."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgate._catalog import GATE_SPELLINGS, REASONS
from kernelgate._declare.faults import InjectedFault
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.runners._api.device import Local
from kernelgate.runners._registry import BACKENDS


class Refused(Exception):  # noqa: N818
    """Raise this in a launcher for a shape that the kernel does not serve."""


@dataclass(frozen=True)
class Dim:
    """What `kg.dim` returns."""

    tile: int | None = None
    step: int = 1
    min: int = 1


@dataclass(frozen=True)
class Known:
    """What `kg.known` returns."""

    gate: str
    reason: str
    note: str
    backend: str | None


def dim(tile: int | None = None, step: int = 1, min: int | None = None, **unknown: object) -> Dim:
    """Let a dimension take any multiple of `step`, from `min` up to its largest served size.

    If the kernel works in tiles, give their size as `tile`, and the sizes around it are tried too. `min=0` says that
    the kernel takes an empty batch.
    """
    require_known("argument of kg.dim", unknown, ("tile", "step", "min"))
    if tile is not None:
        _require_size("tile", tile, least=1)
    _require_size("step", step, least=1)
    if min is None:
        return Dim(tile, step, step)
    _require_size("min", min, least=0)
    return Dim(tile, step, -(-min // step) * step)


def known(gate: int | str, reason: str, note: str = "", backend: str | None = None, **unknown: object) -> Known:
    """Record a failure that you accept for now. The check must keep failing for that reason, and for no other.

    - `gate` is a number, a marker such as "gate1", or a name such as "nonfinite".
    - `reason` is the code in brackets at the end of the failure's first line. `python -m pydoc kernelgate._catalog`
      lists the codes.
    - `backend` limits the entry to one backend.

    Once the kernel is fixed, the check fails with `stale-known` until you remove the entry.
    """
    require_known("argument of kg.known", unknown, ("gate", "reason", "note", "backend"))
    _require_reason_and_backend(reason, backend)
    return Known(_gate_marker(gate), reason, str(note), backend)


def plant(
    name: str,
    gate: int | str,
    reason: str,
    *,
    edit: tuple[str, str] | None = None,
    options: Sequence[str] = (),
    launcher: Callable[..., Any] | None = None,
    setup: Callable[..., Any] | None = None,
    backend: str | None = None,
    **unknown: object,
) -> InjectedFault:
    """Declare a control: with this fault planted in it, the kernel must fail `gate` for `reason`.

    The fault is an `edit` of the source as (old, new), more compiler `options`, or another `launcher` or `setup`. An
    edit that matches nothing is refused at collection. `backend` limits the control to one backend.

    The run is void if the gate misses the fault, or if the kernel fails that gate even without it.
    """
    require_known("argument of kg.plant", unknown, ("edit", "options", "launcher", "setup", "backend"))
    _require_reason_and_backend(reason, backend)
    if not (edit or options or launcher or setup):
        raise DeclarationError(f"kg.plant({name!r}) needs edit=, options=, launcher= or setup=")
    is_pair = isinstance(edit, tuple | list) and len(edit) == 2 and all(isinstance(text, str) for text in edit)
    if edit is not None and not (is_pair and edit[0] and edit[0] != edit[1]):
        raise DeclarationError(f"kg.plant({name!r}): edit is a pair of different strings, (old, new)")
    pair = (edit[0], edit[1]) if edit else None
    return InjectedFault(
        plain_name(name), _gate_marker(gate), reason, pair, option_list(options), launcher, backend, setup
    )


def local(nbytes: int) -> Local:
    """Make the argument for an OpenCL `__local` parameter, or for a Metal `threadgroup` one."""
    if operator.index(nbytes) < 1:
        raise ValueError(f"kg.local takes a positive number of bytes, not {nbytes}")
    return Local(operator.index(nbytes))


def plain_name(name: object) -> str:
    """Check a name, and make it fit to be part of a pytest node id."""
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or "::" in name:
        raise DeclarationError(f"the name {name!r} must be printable text without '::'")
    return name.replace("[", "(").replace("]", ")")


def option_list(options: object) -> tuple[str, ...]:
    """Check a list of compiler options."""
    if not isinstance(options, list | tuple) or not all(isinstance(option, str) for option in options):
        raise DeclarationError(f'options is a list of strings, such as ["-DTILE=64"], not {options!r}')
    return tuple(options)


def _require_size(name: str, size: object, *, least: int) -> None:
    if type(size) is not int or size < least:
        raise DeclarationError(f"kg.dim({name}={size!r}) must be an integer of at least {least}")


def _gate_marker(gate: int | str) -> str:
    require_known("gate", [str(gate)], GATE_SPELLINGS)
    return GATE_SPELLINGS[str(gate)]


def _require_reason_and_backend(reason: str, backend: str | None) -> None:
    require_known("reason", [reason], REASONS)
    if backend:
        require_known("backend", [backend], BACKENDS)
