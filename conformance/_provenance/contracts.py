"""A kernel's contract as a receipt records it, with the files that it depends on."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import UNSET

from kernelgate import references
from kernelgate._catalog import CHIP_GATES
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.kernel import Kernel
from kernelgate._declare.options import Known
from kernelgate._declare.valid import ValidCode
from kernelgate._project.compile_commands import flags_digest
from kernelgate._provenance.records import Pin, PinnedContract
from kernelgate.receipts._format.contracts import (
    CompiledSource,
    Contract,
    DeclaredControl,
    DimRecord,
    KnownRecord,
    OpRecord,
)
from kernelgate.receipts._format.digest import sha256_of
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._libraries.dependencies import project_files
from kernelgate.runners._sources.files import file_sha256
from kernelgate.runners._sources.sources import Source

_BUILT_IN_OPS = Path(references.__file__).resolve().parent


def describe(kernel_id: str, kernel: Kernel) -> PinnedContract:
    """Return a kernel's contract, with the files that it depends on."""
    contract = Contract(
        id=kernel_id,
        name=kernel.name,
        files=[],
        op=_op(kernel),
        framework=kernel.framework,
        library=str(kernel.library) if kernel.library else UNSET,
        covers=list(map(str, kernel.covers)) or UNSET,
        served=[dict(shape) for shape in kernel.served],
        dims={dim: DimRecord(tile=rule.tile, step=rule.step, min=rule.min) for dim, rule in kernel.varied.items()},
        domain={name: [_number(end) for end in ends] for name, ends in kernel.domain.items()},
        takes={name: list(layouts) for name, layouts in kernel.takes.items()},
        inplace=dict(kernel.inplace),
        overwritten=sorted(kernel.overwritten) or UNSET,
        batch_invariant=kernel.batch_invariant,
        replaces=kernel.replaces.name if kernel.replaces else None,
        variants=[variant for variant in kernel.variant_values if variant],
        known=_known_records(kernel.known),
        controls=_control_records(kernel.controls),
        options={backend: list(build.all_options) for backend, build in kernel.builds.items()},
        compiled=[_compiled(backend, source, kernel) for backend, source in _sources(kernel) if source.is_text],
    )
    return _with_pins(contract, _files(kernel))


def describe_call(kernel_id: str, kernel: Kernel, files: Iterable[Path | None]) -> PinnedContract:
    """Return the contract of a call of `kg.check`, which depends on these files too.

    Its launcher is ours, and a kernel or a reference from an installed package is pinned by that package's version.
    """
    pinned, ours = describe(kernel_id, kernel), str(_file_of(kernel.launcher))
    more = [Pin(str(path), "declaration", sha256_of(path.read_bytes())) for path in files if path and path.is_file()]
    pins = {pin.name: pin for pin in (*more, *pinned.pins)}
    kept = [
        pin for pin in pins.values() if pin.kind != "declaration" or not (pin.name == ours or "-packages/" in pin.name)
    ]
    return PinnedContract(pinned.contract, kept)


def describe_valid(code_id: str, code: ValidCode) -> PinnedContract:
    """Return the contract of a `kg.valid`, with the files that it depends on."""
    contract = Contract(
        id=code_id,
        name=code.name,
        files=[],
        gates=list(CHIP_GATES),
        verifier=code.verifier.name,
        known=_known_records(code.known),
        controls=_control_records(code.controls),
        options={code.backend: list(code.verifier.options)},
    )
    sources = [file for path in code.files.values() for file in _hashed(path, "source")]
    return _with_pins(contract, [*_hashed(code.file, "declaration"), *sources])


def _with_pins(contract: Contract, files: Iterable[tuple[Path, str, str]]) -> PinnedContract:
    """Pair a contract with one pin for each of its files, given by path, kind and hash."""
    pins = {path: Pin(str(path), kind, digest) for path, kind, digest in files}
    return PinnedContract(contract, list(pins.values()))


def _known_records(entries: Iterable[Known]) -> list[KnownRecord]:
    return [KnownRecord(gate=each.gate, reason=each.reason, note=each.note, backend=each.backend) for each in entries]


def _control_records(faults: Iterable[InjectedFault]) -> list[DeclaredControl]:
    return [DeclaredControl(name=fault.name, gate=fault.gate, reason=fault.reason) for fault in faults]


def _op(kernel: Kernel) -> OpRecord:
    op = kernel.op
    is_built_in = op.file is not None and op.file.is_relative_to(_BUILT_IN_OPS)
    parts = {part.name for block in op.blocks.values() for part in (block.inputs | block.outputs).values()}
    dtypes = {name: operand.format.name for name, operand in op.operands.items() if name not in parts}
    options = op.options.declared | {f"quantize[{name}]": format.name for name, format in op.quantised.items()}
    return OpRecord(
        name=op.name,
        formula=op.digest,
        all_rounded=UNSET if is_built_in else op.all_rounded_digest or UNSET,
        builtin=is_built_in,
        dtypes=dtypes | {name: block.format.name for name, block in op.blocks.items()},
        parameters={name: repr(value) for name, value in op.parameters.items()},
        accum=op.accum.name,
        rounds=list(op.rounds),
        may_round=list(op.may_round),
        options=options or UNSET,
    )


def _compiled(backend: str, source: Source, kernel: Kernel) -> CompiledSource:
    """Return what `verify` needs to search for a source's headers again."""
    has_macro_include = False
    with contextlib.suppress(KernelFaultError):
        has_macro_include = bool(source.macro_includers)
    return CompiledSource(
        backend=backend,
        file=str(source.path),
        include=list(map(str, source.search_folders[1:])),
        covers=list(map(str, kernel.covers)) or UNSET,
        macro_names=[] if has_macro_include else UNSET,
        project_flags=flags_digest(source.project) if source.project else UNSET,
    )


def pinned_digests(kernel: Kernel) -> list[str]:
    """Return the hashes of a kernel's files, which tell whether another host has the same ones."""
    return sorted({digest for _, _, digest in _files(kernel)})


def _number(value: float) -> float | str:
    """Return a number as a receipt can hold it. JSON has no infinity, and RFC 8785 refuses large integers."""
    return value if math.isfinite(value) and abs(value) < 2**53 else repr(float(value))


def _files(kernel: Kernel) -> Iterator[tuple[Path, str, str]]:
    """Yield the path, kind and hash of each file that a kernel's result depends on."""
    functions = (kernel.launcher, kernel.pack, kernel.setup)
    declarations = {kernel.file, kernel.op.file, *(_file_of(function) for function in functions if function)}
    for path in sorted(filter(None, declarations)):
        if not path.is_relative_to(_BUILT_IN_OPS):
            yield from _hashed(path, "declaration")
    covered = [Source(path, (), kernel.file.parent) for path in kernel.covers]
    for source in (*covered, *(source for _, source in _sources(kernel))):
        with contextlib.suppress(KernelFaultError):
            yield source.path, "source", sha256_of(source.data)
            yield from ((path, "source", sha256_of(data)) for path, data in source.headers.items())
    if kernel.library is not None:
        with contextlib.suppress(KernelFaultError, UnavailableError):
            yield from ((path, "source", file_sha256(path)) for path in project_files(kernel.library))
    if kernel.replaces is not None:
        yield from _files(kernel.replaces)


def _hashed(path: Path, kind: str) -> Iterator[tuple[Path, str, str]]:
    # A file that cannot be read fails its checks, which say so.
    with contextlib.suppress(OSError):
        yield path, kind, sha256_of(path.read_bytes())


def _sources(kernel: Kernel) -> Iterator[tuple[str, Source]]:
    return ((backend, source) for backend in kernel.builds for source in kernel.sources(backend))


def _file_of(function: Any) -> Path | None:
    """Return the file that defines a function, looking through partials and decorators."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Path(code.co_filename).resolve() if code else None
