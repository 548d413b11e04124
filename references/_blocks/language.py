"""The formula language for an op with block formats. It adds the steps that dequantise and quantise its operands."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kernelgate.references._blocks.format import SHUFFLE_STRIDE, BlockFormat
from kernelgate.references._blocks.operands import BlockOperand, block_dim
from kernelgate.references._formats import F32, Format
from kernelgate.references._formula.graph import Node, Term, combine, product
from kernelgate.references._formula.language import Language
from kernelgate.references._formula.products import factors_of

_POWERS_OF_TWO = Format("a power of two", "float32", 0.0, 2.0**127, 1, -126)
# Two ulps of fp32, for the approximate reciprocals by which quantisers multiply.
_TIE_WIDTH = 2.0**-22


class _Companion(NamedTuple):
    """An operand's value, with blocks along `dim`, and a term that goes with each of its elements."""

    value: Node
    dim: str
    term: Node


class BlockLanguage(Language):
    """A `Language` whose sums allow for the block sums that a format stores.

    `OpTemplate` calls `_dequantised`, `_quantised` and `_written`. Their underscores keep them out of a formula's `f`.
    """

    def __init__(
        self,
        dims: Collection[str],
        dtype: Format,
        formats: Mapping[str, Format],
        rounds: Collection[str],
        may_round: Collection[str],
    ) -> None:
        super().__init__(dims, dtype, formats, rounds, may_round)
        #: The term of each weight that does not depend on its code.
        self._offsets: list[_Companion] = []
        #: For each activation, its share of how far its block's stored sum lies from the sum of the values.
        self._sum_errors: list[_Companion] = []

    def sum(self, x: Node, dim: str, *more: str, start: Term | None = None) -> Node:
        """Sum as usual, but let a kernel multiply the weights' offsets by the activations' stored sums."""
        total = super().sum(x, dim, *more, start=start)
        for offset in self._offsets:
            for error in self._sum_errors:
                others = Counter(factors_of(x))
                others.subtract([*factors_of(offset.value), *factors_of(error.value)])
                if min(others.values()) >= 0 and offset.dim == error.dim and error.dim in (dim, *more):
                    terms = product([error.term, offset.term, *others.elements()])
                    total = self.either(total, total + super().sum(terms, dim, *more))
        return total

    def _dequantised(self, operand: BlockOperand) -> Node:
        """Return the value of an operand that the kernel is given in a block format."""
        format, dim = operand.format, operand.dims[-1]
        parts = {name: self._spread(operand, name) for name in format.parts}
        codes = parts["codes"]
        scale = product(parts[name] for name in ("scales", "sub_scales", "global_scale") if name in parts)
        zero = parts.get("zeros", format.parts["codes"].centre)
        steps = e2m1(self, codes) if format.is_e2m1 else self._aligned(codes, operand.inputs["codes"].format)
        value, offset = steps * scale, None
        if zero is not None and zero != 0:
            value, offset = (steps - zero) * scale, -(zero * scale)
        if "mins" in parts:
            offset = product(parts[name] for name in ("mins", "sub_mins") if name in parts)
            offset = offset if format.min_sign > 0 else -offset
            value = value + offset
        if self._dtype is not F32:
            if offset is not None:
                value = self.switch(f"{operand.name}_offsets", steps * scale + self.round(offset), value)
            value = self.round(value, name=operand.name)
        if format.takes_sums and offset is not None:
            self._offsets.append(_Companion(value, dim, offset))
        if format.sums:
            exact = _of_block("block_sum", codes, dim, format.column_step) * scale
            self._note_sums(value, dim, format, self.round(exact, format.sums.name) - exact, scale)
        return value

    def _quantised(self, x: Node, dim: str, format: BlockFormat) -> Node:
        """Return the value of an input once the kernel has quantised it."""
        codes, step = self._codes_and_step(x, dim, format)
        # A kernel that never stores the block need not round its scale.
        scale = self._stored_scale(step, format, optional=True)
        value = self._aligned(codes, format.type_of("codes")) * scale
        if x.operand and x.operand in self._may_round:
            value = self.switch(x.operand, value, x)
        if format.sums:
            exact = _of_block("block_sum", codes, dim, format.column_step) * scale
            self._note_sums(value, dim, format, self._stored_sum(x, codes, step, dim, format) - exact, scale)
        return value

    def _written(self, x: Node, operand: BlockOperand) -> dict[str, Node]:
        """Return the outputs that an operand is judged as, once the kernel has stored `x` in it."""
        format, dim = operand.format, operand.dims[-1]
        if self._dtype is not F32:
            x = self.round(x, name=operand.name)
        codes, step = self._codes_and_step(x, dim, format)
        scale = self._stored_scale(step, format, optional=False)
        values = [codes * scale]
        if format.sums:
            values.append(self._stored_sum(x, codes, step, dim, format))
        if format.summed_codes:
            values.append(_of_block("block_sum", codes, dim, format.summed_codes) * scale)
        return {
            name: self.where(scale < self.inf, value, self.nan)
            for name, value in zip(operand.outputs, values, strict=True)
        }

    def _codes_and_step(self, x: Node, dim: str, format: BlockFormat) -> tuple[Node, Node]:
        """Quantise each block by its largest magnitude."""
        code_type = format.code_values
        peak = _of_block("block_max", abs(x), dim, format.column_step)
        step = self._step(peak, format)
        ratio = x / self.where(step <= 0, 1, step)
        if _is_step_stored(format):
            # This division may be exact, and quantisers differ in where a tie goes.
            ratio = ratio * self.either(1 - _TIE_WIDTH, 1 + _TIE_WIDTH)
            step = self.where(peak < self.inf, step, peak)
        # The clamp keeps a block bounded where its step is too small to divide by.
        ratio = self.maximum(self.minimum(ratio, code_type.largest), -code_type.largest)
        codes = combine("round", ratio, format=code_type)
        if format.scale_rule:
            # A smaller step is subnormal in fp32, and quantisers differ in how far down they go.
            codes = self.where(peak < _least_normal_peak(code_type), self.either(0, 2 * ratio), codes)
        # No standard says what code Inf / Inf gives. Beside an infinite scale, any leaves the result not finite.
        return self.where(peak < self.inf, codes, 0), step

    def _step(self, peak: Node, format: BlockFormat) -> Node:
        """Return what a code of 1 stands for, in a block of this largest magnitude."""
        code_type = format.code_values
        if format.scale_rule:
            half = self.minimum(self.maximum(peak, _least_normal_peak(code_type)), F32.largest) / 2
            nearest = combine("round", half, format=_POWERS_OF_TWO)
            below = self.where(nearest > half, nearest / 2, nearest)
            step = below * (2 / _top_power(code_type))
            if format.scale_rule == "ceil":
                return self.where(half > below * (code_type.largest / _top_power(code_type)), 2 * step, step)
            rounds_up = half >= below * (2 - code_type.roundoff)
            return self.where(rounds_up, 2 * step, step) if format.scale_rule == "even" else step
        step = (self.maximum(peak, format.least_peak) if format.least_peak else peak) / code_type.largest
        if format.given_scale is None:
            return step
        scale_type = format.type_of("scales")
        scale = step / format.given_scale * self.either(1 - _TIE_WIDTH, 1 + _TIE_WIDTH)
        return combine("round", self.minimum(scale, scale_type.largest), format=scale_type) * format.given_scale

    def _stored_scale(self, step: Node, format: BlockFormat, *, optional: bool) -> Node:
        return step if _is_step_stored(format) else self.round(step, format.type_of("scales").name, optional=optional)

    def _stored_sum(self, x: Node, codes: Node, step: Node, dim: str, format: BlockFormat) -> Node:
        """Return a block's sum. Some of ggml's quantisers add the quantised values, and some the given ones."""
        of_codes, of_given = (_of_block("block_sum", each, dim, format.column_step) for each in (codes, x))
        return combine("round", self.either(of_codes * step, of_given), format=format.sums)

    def _note_sums(self, value: Node, dim: str, format: BlockFormat, error: Node, scale: Node) -> None:
        """Record how far an operand's stored sums are off. A kernel may take or leave each."""
        share = self.where(abs(scale) < self.inf, error, 0) / format.column_step
        self._sum_errors.append(_Companion(value, dim, self.either(0, share)))

    def _aligned(self, codes: Node, format: Format) -> Node:
        """Return the same codes, with the size that a matrix unit sees: a subnormal counts as a normal number."""
        if not format.is_float:
            return codes
        is_subnormal = (abs(codes) > 0) & (abs(codes) < format.smallest_normal)
        half = self.where(is_subnormal, format.smallest_normal / 2, 0)
        return codes + half - half

    def _spread(self, operand: BlockOperand, name: str) -> Node:
        """Return a part, with each of its numbers at every element that shares it."""
        part, held, dim = operand.format.parts[name], operand.inputs[name], operand.dims[-1]
        node = Node("input", dims=frozenset(held.dims), operand=held.name)
        if part.rows and part.rows > 1:
            rows = operand.dims[-2]
            node = self.take(node, block_dim(rows, part.rows), self.position(rows) // part.rows)
        if not part.columns or part.columns == 1:
            return node
        blocks = block_dim(dim, part.columns)
        if operand.format.is_shuffled:
            return self.take(node, blocks, self.position(dim) * SHUFFLE_STRIDE % self.size(dim) // part.columns)
        return Node("repeat", (node,), node.dims - {blocks} | {dim}, blocks, into=dim)


def e2m1(f: Language, codes: Node) -> Node:
    """Return the values of E2M1 codes, which have a sign bit, two bits of exponent and one of fraction."""
    exponent, fraction = codes // 2 % 4, codes % 2 / 2
    size = f.where(exponent < 1, fraction, (1 + fraction) * f.two_to(exponent - 1))
    return f.where(codes < 8, size, -size)


def _is_step_stored(format: BlockFormat) -> bool:
    """Tell whether a quantiser chooses its codes for the scale as it is stored."""
    return format.scale_rule is not None or format.given_scale is not None


def _top_power(code_type: Format) -> float:
    """Return the largest power of two among the codes."""
    return 2.0 ** math.floor(math.log2(code_type.largest))


def _least_normal_peak(code_type: Format) -> float:
    return F32.smallest_normal * _top_power(code_type)


def _of_block(kind: str, x: Node, dim: str, size: int) -> Node:
    """Return the maximum or the sum of each element's block."""
    return Node(kind, (x,), x.dims, dim, number=size)
