"""Arithmetics whose sums are wrong in a known way: they keep too few bits, or they miscount their terms.

They show that gate 4's inputs would expose a narrow accumulator, and whether such a fault explains a failure.
"""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kernelgate.references._evaluate.contraction import contract
from kernelgate.references._evaluate.float64 import Float64
from kernelgate.references._formats import BF16, F16, Array, Format, decode

#: What Hopper's FP8 units keep, and how many products they add at once.
UNIT_BITS, _UNIT_BLOCK = 14, 32
_NO_EXPONENT = -500
# On an H200, cuBLAS splits a sum of 16,384 terms into runs of 256 or 384.
_SPLIT_LENGTHS = (64, 128, 192, 256, 384, 512, 768, 1024, 2048)


@dataclass(frozen=True)
class NarrowSum:
    """A way to sum with too few bits, for a reference to simulate."""

    accumulator: Format
    #: A key of `ALL_STRUCTURES` or of `UNIT_STRUCTURES`.
    structure: str
    #: Whether each sum is first scaled into the accumulator's range, so that it loses bits but does not overflow.
    rescaled: bool
    #: The sums that are narrow, numbered as the formula takes them. None stands for all.
    only: Set[int] | None = None
    truncates: bool = False


@dataclass(frozen=True)
class MiscountedSum:
    """A way to leave terms out of a sum, or to divide a mean by the wrong number."""

    #: Returns the terms that are added, given how many there are.
    kept: Callable[[int], slice] = slice
    #: Returns a mean's divisor, given the same.
    divisor: Callable[[int], int] = int
    #: As in `NarrowSum`.
    only: Set[int] | None = None


class _Adder:
    """Rounds and adds in a narrow accumulator. Sums run along the last axis."""

    def __init__(self, format: Format, truncates: bool) -> None:
        self._format, self._truncates = format, truncates
        # NumPy's own types are many times quicker.
        self._is_native = format in (F16, BF16) and not truncates

    def narrow(self, x: Array) -> Array:
        if self._is_native:
            return x.astype(np.float32).astype(self._format.dtype)
        if self._truncates:
            spacing = self._format.spacing(x)
            return np.asarray(np.trunc(x / spacing) * spacing)
        return self._format.round(x)

    def add(self, a: Array, b: Array) -> Array:
        return np.asarray(a + b) if self._is_native else self.narrow(a + b)

    def scan(self, narrowed: Array, axis: int) -> Array:
        """Return the sum of each prefix of terms that are narrow already."""
        if self._is_native:
            # `accumulate` rounds every step to the type; `reduce` may keep fp32 between steps.
            return np.add.accumulate(narrowed, axis)
        return self.fused_scan(narrowed, axis)

    def fused_scan(self, terms: Array, axis: int) -> Array:
        """Return the sum of each prefix, where only the result of each addition is rounded."""
        totals: list[Array] = []
        for term in np.moveaxis(terms, axis, 0):
            totals.append(self.narrow(term + totals[-1] if totals else term))
        return np.stack(totals, axis)

    def total(self, terms: Array, axis: int, fused: bool) -> Array:
        scanned = self.fused_scan(terms, axis) if fused else self.scan(self.narrow(terms), axis)
        return np.asarray(scanned.take(-1, axis))


# An order of summation. It takes float64 terms, and returns the partial sums that a kernel would then join in fp32.
Structure = Callable[[_Adder, Array], Array]


def _grouped(terms: Array, size: int) -> Array:
    """Cut the last axis into groups of `size`, with zeros to fill the last."""
    padding = np.zeros((*terms.shape[:-1], -terms.shape[-1] % size), terms.dtype)
    return np.concatenate([terms, padding], axis=-1).reshape(*terms.shape[:-1], -1, size)


def _chain(adder: _Adder, terms: Array, fused: bool = False) -> Array:
    """Add the terms one after another."""
    return adder.total(terms, -1, fused)[..., None]


def _tree(adder: _Adder, terms: Array, width: int = 1) -> Array:
    """Add the second half to the first until one term is left. Zeros first make up a multiple of `width`."""
    terms = adder.narrow(_grouped(terms, width).reshape(*terms.shape[:-1], -1) if width > 1 else terms)
    while terms.shape[-1] > 1:
        halves = _grouped(terms, (terms.shape[-1] + 1) // 2)
        terms = adder.add(halves[..., 0, :], halves[..., 1, :])
    return terms


def _pairwise(adder: _Adder, terms: Array) -> Array:
    """Add neighbours until one term is left."""
    terms = adder.narrow(terms)
    while terms.shape[-1] > 1:
        pairs = _grouped(terms, 2)
        terms = adder.add(pairs[..., 0], pairs[..., 1])
    return terms


def _lanes(adder: _Adder, terms: Array, lanes: int, fused: bool = False) -> Array:
    """Deal the terms to lanes in turn, and add those of each lane one after another."""
    return adder.total(_grouped(terms, min(lanes, terms.shape[-1])), -2, fused)


def _busy_lanes(adder: _Adder, terms: Array, lanes: int) -> Array:
    """Do as `_lanes` does, with fewer lanes for a short sum, since a lane with one term adds nothing."""
    return _lanes(adder, terms, max(1, min(lanes, terms.shape[-1] // 2)))


def _lanes_and_tree(adder: _Adder, terms: Array, lanes: int, fused: bool = False) -> Array:
    return _tree(adder, decode(_lanes(adder, terms, lanes, fused)), lanes)


def _runs(adder: _Adder, terms: Array, run: int, fused: bool = False) -> Array:
    """Add each run of consecutive terms."""
    return adder.total(_grouped(terms, run), -1, fused)


def _blocks(adder: _Adder, terms: Array, block: int) -> Array:
    """Add each block exactly, and then to the accumulator, as a matrix unit does."""
    return _chain(adder, _grouped(terms, block).sum(-1), fused=True)


def _splits(adder: _Adder, terms: Array, splits: int, join: Structure) -> Array:
    """Add each of a few equal parts exactly, and hand their sums to `join`."""
    return join(adder, _grouped(terms, -(-terms.shape[-1] // splits)).sum(-1))


def _rounded_runs(adder: _Adder, terms: Array, run: int) -> Array:
    """Add each run exactly, and store it in the accumulator's type, as cuBLAS does with the splits of a long sum."""
    return adder.narrow(_grouped(terms, run).sum(-1))


def _each_rounded(adder: _Adder, terms: Array) -> Array:
    return adder.narrow(terms)


def _exponents(values: Array, smallest_normal: float = 0.0) -> Array:
    return np.asarray(np.frexp(np.maximum(np.abs(values), smallest_normal))[1] - 1)


def _on_unit(adder: _Adder, terms: Array, exponents: Array) -> Array:
    """Add as Hopper's FP8 units do: a block and the total so far are aligned to their largest exponent, and truncated.

    A product's exponent is the sum of its factors', since it is not normalised first.
    """
    blocks, tops = _grouped(terms, _UNIT_BLOCK), _grouped(exponents, _UNIT_BLOCK)
    tops = np.where(blocks == 0, _NO_EXPONENT, tops).max(-1)
    total = np.zeros(terms.shape[:-1])
    for block, top in zip(np.moveaxis(blocks, -2, 0), np.moveaxis(tops, -1, 0), strict=True):
        step = np.ldexp(1.0, np.maximum(top, np.where(total == 0, _NO_EXPONENT, _exponents(total))) + 1 - UNIT_BITS)
        total = adder.narrow((np.trunc(block / step[..., None]).sum(-1) + np.trunc(total / step)) * step)
    return total


#: Those that gate 4's inputs must expose.
STRUCTURES: dict[str, Structure] = {
    "a chain": _chain,
    "a tree": _tree,
    **{f"{lanes} lanes joined in fp32": partial(_busy_lanes, lanes=lanes) for lanes in (32, 128, 256, 1024)},
    **{f"runs of {run} joined in fp32": partial(_runs, run=run) for run in (2, 8)},
}
#: The structure that rounds each term and no partial sum, and so has no narrow accumulator.
ROUNDED_TERMS = "rounded terms"
#: The few that a diagnosis also tries with unusual widths, or in only some of a formula's sums.
COMMON_STRUCTURES: dict[str, Structure] = {
    "one rounding of the total": partial(_splits, splits=1, join=_each_rounded),
    **{name: STRUCTURES[name] for name in ("a chain", "a tree", "32 lanes joined in fp32")},
    "a chain of fused multiply-adds": partial(_chain, fused=True),
    **{f"exact blocks of {block} added to it": partial(_blocks, block=block) for block in (8, 16, 32)},
}
#: All that a diagnosis tries.
ALL_STRUCTURES: dict[str, Structure] = {
    ROUNDED_TERMS: _each_rounded,
    **COMMON_STRUCTURES,
    **STRUCTURES,
    "a tree of neighbours": _pairwise,
    **{f"runs of {run} joined in fp32": partial(_runs, run=run) for run in (4, 16, 32, 64, 128)},
    **{f"fused runs of {run} joined in fp32": partial(_runs, run=run, fused=True) for run in (2, 4, 8, 16, 32, 64)},
    **{f"{lanes} lanes joined in fp32": partial(_lanes, lanes=lanes) for lanes in (2, 4, 8, 16, 64, 512)},
    **{f"{n} fused lanes joined in fp32": partial(_lanes, lanes=n, fused=True) for n in (2, 32, 64, 128, 256)},
    **{f"{lanes} lanes and a tree": partial(_lanes_and_tree, lanes=lanes) for lanes in (32, 64, 128, 256, 1024)},
    "32 fused lanes and a tree": partial(_lanes_and_tree, lanes=32, fused=True),
    **{f"exact blocks of {block} added to it": partial(_blocks, block=block) for block in (2, 4, 64, 128, 256)},
    **{f"{n} exact parts added in it": partial(_splits, splits=n, join=_chain) for n in (2, 3, 4, 8, 16)},
    **{f"{n} rounded parts joined in fp32": partial(_splits, splits=n, join=_each_rounded) for n in (2, 4, 8, 16)},
    **{f"rounded runs of {run} joined in fp32": partial(_rounded_runs, run=run) for run in _SPLIT_LENGTHS},
}

#: For matrix products alone, with a truncating accumulator of `UNIT_BITS`: after how many terms it is added to fp32.
UNIT_STRUCTURES = {"an FP8 matrix unit adds": 2**62, "an FP8 matrix unit adds runs of 128, joined in fp32": 128}


class _FaultySums(Float64):
    """Float64, except for the sums in `only`. It numbers the sums as they come, so it serves one evaluation."""

    #: Of a matrix product with more terms, only the outputs in the middle are faulty. Those at its ends may be padding.
    most_terms = math.inf

    def __init__(self, only: Set[int] | None) -> None:
        self._only = only
        self._begun = 0

    def dot(self, left: Array, right: Array, start: Array, axis: int, *details: object) -> Array:
        whole = np.broadcast_shapes(left.shape, right.shape)
        sizes = list(whole)
        if math.prod(sizes) <= self.most_terms:
            return np.asarray(self.sum(left * right, axis) + start)
        others = [other for other in range(len(sizes)) if other != axis]
        while math.prod(sizes) > self.most_terms and sizes[widest := max(others, key=sizes.__getitem__)] > 1:
            sizes[widest] //= 2
        middle = [slice((full - size) // 2, (full + size) // 2) for full, size in zip(whole, sizes, strict=True)]
        terms = np.broadcast_to(left, whole)[*middle] * np.broadcast_to(right, whole)[*middle]
        result = contract(left, right, axis)
        result[*middle[:axis], :, *middle[axis + 1 :]] = self.sum(terms, axis)
        return np.asarray(result + start)

    def _is_next_faulty(self) -> bool:
        self._begun += 1
        return self._only is None or self._begun - 1 in self._only


class Narrowed(_FaultySums):
    """Float64, except that sums round their terms and their partial sums to an accumulator."""

    def __init__(self, narrow: NarrowSum) -> None:
        super().__init__(narrow.only)
        self._rescaled = narrow.rescaled
        self._adder = _Adder(narrow.accumulator, narrow.truncates)
        self._structure = ALL_STRUCTURES.get(narrow.structure, _chain)
        self._unit_run = UNIT_STRUCTURES.get(narrow.structure)

    def dot(self, left: Array, right: Array, start: Array, axis: int, *details: Any) -> Array:
        if self._unit_run is None:
            return super().dot(left, right, start, axis)
        exponents = sum(_exponents(side, floor) for side, floor in zip((left, right), details[0].floors, strict=True))
        terms, exponents = (np.moveaxis(each, axis, -1) for each in np.broadcast_arrays(left * right, exponents))
        run = min(self._unit_run, terms.shape[-1])
        totals = _on_unit(self._adder, _grouped(terms, run), _grouped(exponents, run))
        return np.asarray(np.expand_dims(totals.sum(-1), axis) + start)

    def sum(self, x: Array, axis: int) -> Array:
        if not self._is_next_faulty():
            return super().sum(x, axis)
        scale = self._scale(x, axis)
        partials = decode(self._structure(self._adder, np.moveaxis(x * scale, axis, -1)))
        return np.asarray(np.expand_dims(partials.sum(-1), axis) / scale)

    def cumsum(self, x: Array, axis: int) -> Array:
        """Add as a chain whatever the structure, since a scan has no one total for partial sums to join."""
        if not self._is_next_faulty():
            return super().cumsum(x, axis)
        scale = self._scale(x, axis)
        terms = self._adder.narrow(x * scale)
        if self._structure is _each_rounded:
            return np.asarray(np.cumsum(decode(terms), axis) / scale)
        return np.asarray(decode(self._adder.scan(terms, axis)) / scale)

    def _scale(self, x: Array, axis: int) -> Array | float:
        """Return a power of two that brings each sum's magnitude just below 2^14, which f16 holds with room."""
        if not self._rescaled:
            return 1.0
        _, exponent = np.frexp(np.abs(x).sum(axis, keepdims=True))
        return np.asarray(np.ldexp(1.0, 14 - exponent))


class Miscounted(_FaultySums):
    """Float64, except that sums leave terms out, or means have another divisor."""

    def __init__(self, fault: MiscountedSum) -> None:
        super().__init__(fault.only)
        self._fault = fault

    def sum(self, x: Array, axis: int) -> Array:
        return super().sum(self._kept(x, axis) if self._is_next_faulty() else x, axis)

    def mean(self, x: Array, axis: int) -> Array:
        if not self._is_next_faulty():
            return np.asarray(x.mean(axis, keepdims=True))
        return np.asarray(self._kept(x, axis).sum(axis, keepdims=True) / self._fault.divisor(x.shape[axis]))

    def _kept(self, x: Array, axis: int) -> Array:
        return x[(slice(None),) * axis + (self._fault.kept(x.shape[axis]),)]
