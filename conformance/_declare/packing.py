"""Lay out a kernel's block formats, and apply its `pack`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelgate._declare.kernel import Kernel, NamedCall
from kernelgate.references._blocks.operands import BlockOperand
from kernelgate.references._define import LAUNCHER_NAMES
from kernelgate.references._protocol import Shape
from kernelgate.runners._memory.gathered import GatheredInput, Input, as_array


def packed_inputs(
    kernel: Kernel, inputs: Mapping[str, Input], shape: Shape, variant: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the op's inputs, updated with the buffers of its block formats, and then with what `pack` returns."""
    for block in kernel.blocks.values():
        if not block.is_output:
            inputs = {**inputs, **_laid_out(block, inputs)}
    if kernel.pack is None:
        return dict(inputs)
    pack = NamedCall(kernel.pack, kernel.op)
    frozen = {name: as_array(given).view() for name, given in inputs.items() if pack.wants(name)}
    for array in frozen.values():
        array.flags.writeable = False
    packed = pack({**frozen, **shape, **kernel.op.parameters, **variant})
    if not isinstance(packed, Mapping):
        raise TypeError(f"pack must return a dict of arrays by name, not a {type(packed).__name__}")
    if taken := [name for name in packed if name in (*kernel.output_buffers, *shape, *LAUNCHER_NAMES)]:
        raise ValueError(f"pack returns {taken[0]!r}, which names an output, a dimension or a launcher's own argument")
    if any(isinstance(value, np.ndarray) and value.dtype.hasobject for value in packed.values()):
        raise TypeError("pack returns an array of Python objects")
    return {**inputs, **packed}


def output_forms(kernel: Kernel, shape: Shape) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """Return the extents and the type of each of `Kernel.output_buffers`."""
    forms = {name: (output.extents(shape), output.format.dtype) for name, output in kernel.op.outputs.items()}
    for block in kernel.block_outputs:
        forms |= {name: (each.shape, each.dtype) for name, each in block.zeros(shape).items()}
    return {name: forms[name] for name in kernel.output_buffers}


def _laid_out(block: BlockOperand, inputs: Mapping[str, Input]) -> Mapping[str, Input]:
    """Return an operand's buffers. If its rows repeat, each distinct row is packed once."""
    parts = {part.name: inputs[part.name] for part in block.inputs.values()}
    codes = parts[block.inputs["codes"].name]
    if not (isinstance(codes, GatheredInput) and block.format.is_by_rows and len(block.dims) > 1):
        return block.laid_out({name: as_array(part) for name, part in parts.items()})
    unique = {name: part.unique_rows if isinstance(part, GatheredInput) else part for name, part in parts.items()}
    return {
        name: GatheredInput(rows, codes.indices) if rows.ndim else rows for name, rows in block.laid_out(unique).items()
    }
