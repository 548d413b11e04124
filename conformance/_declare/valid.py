"""`kg.valid`: declare that a verifier must accept some emitted code."""

import glob
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelgate._catalog import CHIP_GATES
from kernelgate._declare import arguments
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.options import Known, option_list, plain_name
from kernelgate._declare.site import Site
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.runners._compilers.verifiers import GOOD, KINDS, Verifier
from kernelgate.runners._registry import BACKENDS


@dataclass(eq=False, repr=False)
class ValidCode:
    """A `kg.valid` declaration, which has only gate 5. The plugin treats it as a kernel. No attribute is public."""

    name: str
    file: Path
    line: int
    backend: str
    verifier: Verifier
    #: By their names in messages.
    files: Mapping[str, Path]
    emit: Callable[[], object] | None
    known: Sequence[Known]

    outputs = ("code",)

    @property
    def backends(self) -> list[str]:
        return [self.backend]

    @property
    def baseline(self) -> "ValidCode":
        """The baseline of its controls. It checks a valid module of ours, so no known finding applies."""
        return replace(self, known=())

    @property
    def variant_values(self) -> dict[str, dict[str, Any]]:
        return {"": {}}

    @property
    def controls(self) -> list[InjectedFault]:
        names = [name for name in self.verifier.planted() if name != GOOD]
        return [InjectedFault(name, gate, "invalid-code") for gate in CHIP_GATES for name in names]

    @property
    def pytestmark(self) -> list[Any]:
        return list(getattr(self.emit, "pytestmark", ()))

    def runner_name(self, backend: str) -> str:
        return self.verifier.kind

    def known_at(self, gate: str, backend: str) -> list[Known]:
        return list(self.known)


def valid(
    code: arguments.Paths | Callable[[], object],
    *,
    verifier: str | os.PathLike[str] = "",
    options: Sequence[str] = (),
    backend: str | None = None,
    known: Sequence[Known] = (),
    name: str | None = None,
    **unknown: object,
) -> None:
    """Declare that `verifier` must accept some PTX, SPIR-V or MLIR. The check belongs to gate 5.

    - `code` is one or more paths or patterns, relative to the declaring file. Each must match a file. It may also be a
      function that returns text or bytes, or a list or a dict of them.
    - `verifier` is a program's name, or its path relative to the declaring file. It is taken for an `mlir-opt` unless
      its name contains `ptxas` or `spirv-val`.
    - `options` lists the verifier's options. ptxas builds for the module's own `.target` unless they name another.
      `--allow-unregistered-dialect` is refused.
    - `backend` is the backend under which the check is listed and selected. The default is `cuda` for ptxas, `opencl`
      for spirv-val and `cpu` for MLIR.
    - `known` and `name` work as in `kg.kernel`.

    The verifier gets each module unchanged, except that SPIR-V assembly goes through `spirv-as` first. If it rejects a
    module, the check fails with `invalid-code` and the verifier's message. A module with nothing but comments fails
    too. The check is not run if the verifier is missing, lacks an MLIR dialect, or is older than the PTX.

    The verifier is tested first, with your options. It must accept a good module of ours and reject some bad ones, or
    else the check is unproven. If it accepts a bad one, the run is also void.
    """
    site = Site.of(sys._getframe(1))
    require_known("argument of kg.valid", unknown, valid.__kwdefaults__ or ())
    files = {} if callable(code) else _files(code, site.folders)
    checker = Verifier(_program(verifier, site.folders), option_list(options))
    if any("allow-unregistered-dialect" in option for option in checker.options):
        raise DeclarationError("kg.valid: with --allow-unregistered-dialect, an unknown op would pass unread")
    require_known("backend", [backend] if backend else [], BACKENDS)
    entries = arguments.entries("known", known, Known)
    if any(entry.gate not in CHIP_GATES for entry in entries):
        raise DeclarationError("kg.valid has gate 5 alone, so a known finding has gate=5")
    default_name = Path(next(iter(files))).name if len(files) == 1 else checker.name
    own_name = plain_name(name or getattr(code, "__name__", None) or default_name)
    emit = code if callable(code) else None
    backend = backend or KINDS[checker.kind]
    site.register(ValidCode(own_name, site.file, site.line, backend, checker, files, emit, entries))


def _program(given: object, folders: Sequence[Path]) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise DeclarationError('kg.valid needs verifier="ptxas", "spirv-val", or the name or path of an mlir-opt')
    program = os.fspath(given)
    return str(folders[0] / program) if os.sep in program else program


def _files(given: object, folders: Sequence[Path]) -> dict[str, Path]:
    """Expand paths and glob patterns, each in the first of `folders` where it matches a file."""
    files: dict[str, Path] = {}
    patterns = given if isinstance(given, list | tuple) and given else [given]
    for pattern in patterns:
        if not isinstance(pattern, str | os.PathLike):
            raise DeclarationError(f"kg.valid takes paths, or a function that returns text, not {pattern!r}")
        for folder in folders:
            if os.path.isfile(folder / pattern):
                matches = [os.fspath(pattern)]
            else:
                matches = glob.glob(os.fspath(pattern), root_dir=folder, recursive=True)
            if paths := [(folder / match).resolve() for match in sorted(matches) if os.path.isfile(folder / match)]:
                files |= {os.path.relpath(path, folder): path for path in paths}
                break
        else:
            shown = os.fspath(pattern).partition("\n")[0][:100]
            raise DeclarationError(f"kg.valid: no file beside the declaration matches {shown!r}")
    return files
