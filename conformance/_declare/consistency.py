"""Checks that the parts of a declaration agree with each other."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kernelgate._declare.arguments import EVERY_OPERAND
from kernelgate._declare.faults import InjectedFault
from kernelgate._declare.kernel import Kernel, NamedCall
from kernelgate._declare.options import Known
from kernelgate._declare.packing import packed_inputs
from kernelgate.references._define import LAUNCHER_NAMES
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._protocol import DeclaredReference
from kernelgate.runners._drivers.torch import process


def check_consistency(kernel: Kernel) -> None:
    """Raise `DeclarationError` if one part of a declaration contradicts another."""
    _check_names(kernel)
    op = kernel.op
    for block in kernel.block_outputs:
        if unnamed := [name for name in block.buffer_names if not NamedCall(kernel.launcher, op).wants(name)]:
            raise DeclarationError(f"the launcher must name {unnamed[0]} and fill it, since it is in a block format")
        if not kernel.inplace.keys().isdisjoint(block.outputs):
            raise DeclarationError(f"{block.name} is in a block format, so it cannot lie over an input")
    for output, target in kernel.inplace.items():
        if target in op.inputs and not kernel.packs:
            ours, theirs = op.outputs[output], op.inputs[target]
            if (ours.dims, ours.format.dtype.itemsize) != (theirs.dims, theirs.format.dtype.itemsize):
                raise DeclarationError(f"{output} cannot lie over {target}: their dimensions or widths differ")
    if len(set(kernel.inplace.values())) < len(kernel.inplace):
        raise DeclarationError("two outputs cannot lie over one input")
    for dim, rule in kernel.dims.items():
        if rule.min > kernel.largest[dim]:
            raise DeclarationError(f"dims[{dim!r}] starts at {rule.min}, above its largest served size")
    if kernel.batch_invariant and not op.batch_dims:
        raise DeclarationError(f"batch_invariant needs a batch dimension, and {op.name} has none")
    entries: list[Known | InjectedFault] = [*kernel.known, *kernel.controls]
    for entry in entries:
        if entry.backend:
            require_known("backend of this kernel", [entry.backend], kernel.builds)
    if len({fault.name for fault in kernel.controls}) < len(kernel.controls):
        raise DeclarationError("two controls have the same name")
    for fault in kernel.controls:
        _check_control(kernel, fault)
    if kernel.replaces is not None:
        _check_replaced(kernel, kernel.replaces)


def _check_names(kernel: Kernel) -> None:
    """Check that each function of the declaration asks only for names that exist, and each variant is used."""
    op = kernel.op
    if clashes := set(kernel.variants) & {*_input_names(op), *op.outputs, *op.dims, *op.parameters, *LAUNCHER_NAMES}:
        raise DeclarationError(f"the variant {clashes.pop()!r} has the name of something else")
    if clashes := set(kernel.runner_arguments) & {*op.operands, *op.dims, *op.parameters, *kernel.variants}:
        raise DeclarationError(f"{clashes.pop()!r} is an argument of its runner's, so nothing else can have that name")
    settings = [*op.parameters, *kernel.variants]
    for_setup = [*settings, "device", *kernel.names_for_setup, *kernel.runner_arguments]
    for setup in (kernel.setup, *(fault.setup for fault in kernel.controls)):
        _require_arguments(op, "setup", setup, for_setup)
    _require_arguments(op, "pack", kernel.pack, [*_input_names(op), *op.dims, *settings])
    _check_launchers(kernel, settings)
    readers = [NamedCall(function, op) for function in (kernel.launcher, kernel.pack, kernel.setup) if function]
    for name in kernel.variants:
        if name not in kernel.names_for_launcher and not any(reader.wants(name) for reader in readers):
            raise DeclarationError(f"nothing takes the variant {name!r}, so its values would all run the same code")


def _check_launchers(kernel: Kernel, settings: list[str]) -> None:
    op = kernel.op
    launchers = [kernel.launcher, *(fault.launcher for fault in kernel.controls if fault.launcher)]
    others = [*kernel.output_buffers, *op.dims, *settings, *kernel.runner_arguments, "scratch", "device"]
    if kernel.setup is not None:
        others.append("setup")
    others += kernel.names_for_launcher
    wanted = {name for launcher in launchers for name in NamedCall(launcher, op).required}
    wanted |= {*kernel.inplace.values(), *kernel.overwritten, *kernel.takes} - {EVERY_OPERAND}
    inputs = _input_names(op)
    # `pack` may be slow, so it is called only if some name can come from nowhere else.
    if kernel.pack is not None and not wanted <= {*inputs, *others}:
        inputs += _packed_names(kernel)
    for launcher in launchers:
        _require_arguments(op, "the launcher", launcher, [*inputs, *others])
    require_known("input in inplace", kernel.inplace.values(), inputs)
    require_known("input in overwritten", kernel.overwritten, inputs)
    require_known("operand in takes", kernel.takes.keys() - {EVERY_OPERAND}, [*inputs, *kernel.output_buffers])


def _input_names(op: DeclaredReference) -> list[str]:
    return [*(name for block in op.blocks.values() if not block.is_output for name in block.buffer_names), *op.inputs]


def _require_arguments(
    op: DeclaredReference, role: str, function: Callable[..., Any] | None, valid: Iterable[str]
) -> None:
    if function is not None:
        require_known(f"argument of {role}:", NamedCall(function, op).required, valid)


def _packed_names(kernel: Kernel) -> list[str]:
    shape = min(kernel.served, key=kernel.op.elements)
    zeros = {name: np.zeros(each.extents(shape), each.format.dtype) for name, each in kernel.op.inputs.items()}
    try:
        # A global switch of PyTorch's that `pack` sets now would otherwise apply to every kernel of its file.
        with process.undoing_changes() if kernel.framework else contextlib.nullcontext():
            return list(packed_inputs(kernel, zeros, shape, next(iter(kernel.variant_values.values()))))
    except Exception as error:
        raise DeclarationError(f"pack fails at {kernel.describe(shape)}: {type(error).__name__}: {error}") from None


def _check_control(kernel: Kernel, fault: InjectedFault) -> None:
    if any(entry.gate == fault.gate and entry.reason == fault.reason for entry in kernel.known):
        raise DeclarationError(f"the control {fault.name!r} would be red without its fault, which is a known finding")
    if not kernel.has_source and (fault.edit or fault.options):
        raise DeclarationError(f"the control {fault.name!r} needs launcher=, since the kernel has no source=")
    for backend, build in kernel.builds.items():
        if fault.edit and fault.backend in (None, backend):
            texts = (source.text for source in kernel.sources(backend))
            if not any(fault.edit[0] in text for text in texts):
                files = ", ".join(path.name for path in build.paths)
                raise DeclarationError(f"the edit of control {fault.name!r} matches nothing in {files}")


def _check_replaced(kernel: Kernel, other: object) -> None:
    if not isinstance(other, Kernel):
        raise DeclarationError(f"replaces takes another declared kernel, not {other!r}")
    if other.op.operands != kernel.op.operands:
        raise DeclarationError(f"it cannot replace {other.name}, whose operands or their types differ")
    if missing := [backend for backend in kernel.builds if backend not in other.builds]:
        raise DeclarationError(f"it cannot replace {other.name}, which has no source for {missing[0]}")
    for shape in kernel.served:
        if not other.admits(shape):
            raise DeclarationError(f"it cannot replace {other.name}, which does not take {kernel.describe(shape)}")
