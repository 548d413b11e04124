"""An operand in a block format, as the inputs that hold its parts and the buffers that a kernel gets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from kernelgate.references._blocks.format import BlockFormat, Part
from kernelgate.references._errors import DeclarationError
from kernelgate.references._formats import F32, Array, Format
from kernelgate.references._formula.op import Operand
from kernelgate.references._formula.rules import Shape, SizeRule, TiedSize

WRITTEN_FORMATS = "q8_0, q8_1, q8_k, mxfp4, mxfp8, nvfp4 or fp8_block(rows=1)"


@dataclass(frozen=True)
class BlockOperand:
    """An operand in a block format, which the formula sees as plain values.

    For an input, the gates generate each part, such as `b_scales`. For an output, they judge the decoded values.
    """

    name: str
    dims: tuple[str, ...]
    format: BlockFormat
    #: The op's `dtype`.
    dtype: Format
    is_output: bool = False

    def __post_init__(self) -> None:
        if self.is_output and self.format.read is None:
            raise DeclarationError(f"an output may be in {WRITTEN_FORMATS}, and not in {self.format.name}")
        least = 1 if self.format.is_by_rows else 2
        if len(self.dims) < least:
            raise DeclarationError(f"{self.name} needs {least} or more dimensions to be in {self.format.name}")

    @cached_property
    def inputs(self) -> dict[str, Operand]:
        """The input that holds each part, by the part's name. An output has none."""
        return {} if self.is_output else self._parts

    @cached_property
    def outputs(self) -> dict[str, Operand]:
        """The outputs that it is judged as: its values, and at each element any sum that its block stores."""
        names = [self.name, f"{self.name}_sums"] if self.format.sums or self.format.summed_codes else [self.name]
        return {name: Operand(name, self.dims, F32) for name in names if self.is_output}

    @cached_property
    def _parts(self) -> dict[str, Operand]:
        return {
            name: Operand(f"{self.name}_{name}", self._dims_of(part), part.format or self.dtype, centre=part.centre)
            for name, part in self.format.parts.items()
            # A quantiser is given the scale of the whole tensor.
            if not (self.is_output and part.rows is None)
        }

    @property
    def size_rules(self) -> Iterator[SizeRule | TiedSize]:
        """The rules that blocks are whole, and then those that count them."""
        yield SizeRule(self.dims[-1], self.format.column_step, is_multiple=True)
        if self.format.row_step > 1:
            yield SizeRule(self.dims[-2], self.format.row_step, is_multiple=True)
        for part in self.format.parts.values():
            for dim, size in zip(self.dims[::-1], (part.columns, part.rows), strict=False):
                if size and size > 1:
                    yield TiedSize(block_dim(dim, size), (dim,), partial(_count, size))

    @cached_property
    def buffer_names(self) -> list[str]:
        shape = dict.fromkeys(self.dims, 1)
        for rule in self.size_rules:
            shape[rule.dim] = rule.fitted(shape)
        return list(self.zeros(shape))

    def zeros(self, shape: Shape) -> dict[str, Array]:
        """Return buffers of the sizes and types that the kernel gets at a shape."""
        return self.laid_out(
            {each.name: np.zeros(each.extents(shape), each.format.dtype) for each in self._parts.values()}
        )

    def laid_out(self, stored: Mapping[str, Array]) -> dict[str, Array]:
        """Return the kernel's buffers by name, given the op's inputs in their own types."""
        buffers = self.format.lay_out(**{name: stored[each.name] for name, each in self._parts.items()})
        return {self.name + suffix: buffer for suffix, buffer in buffers.items()}

    def unpacked(self, buffers: Mapping[str, Array]) -> dict[str, Array]:
        """Return `outputs`, given the buffers that a kernel has written. A block with no finite scale is all NaN."""
        assert self.format.read is not None
        parts = self.format.read(*map(buffers.__getitem__, self.buffer_names))
        length = parts["codes"].shape[-1]
        with np.errstate(all="ignore"):
            codes, scales, *sums = (
                parts[name].astype(np.float32).repeat(length // parts[name].shape[-1], -1)
                for name in ("codes", "scales", "sums")
                if name in parts
            )
            values = [codes * scales, *(each * scales if self.format.summed_codes else each for each in sums)]
        return {
            name: np.where(np.isfinite(scales), each, np.nan) for name, each in zip(self.outputs, values, strict=True)
        }

    def _dims_of(self, part: Part) -> tuple[str, ...]:
        if part.rows is None:
            return ()
        *outer, last = self.dims
        if part.rows > 1:
            outer[-1] = block_dim(outer[-1], part.rows)
        return (*outer, block_dim(last, part.columns)) if part.columns else tuple(outer)


def block_dim(dim: str, size: int) -> str:
    """Return the name of the dimension that counts the blocks of a size along another."""
    return dim if size == 1 else f"{dim}_by_{size}"


def _count(size: int, length: int) -> int:
    return -(-length // size)
