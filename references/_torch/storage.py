"""The memory behind traced tensors. Reads and writes go by strides, so views and in-place ops need no rules."""

import math
from typing import NamedTuple

import numpy as np

from kernelgate.references._arrays.array import strided
from kernelgate.references._formats import Array, Format
from kernelgate.references._formula.graph import Move
from kernelgate.references._torch.values import Sizes, Value, concatenate, f, padded


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage, counted in elements."""

    shape: Sizes
    strides: Sizes
    offset: int

    @property
    def order(self) -> list[int]:
        """Its dimensions, from the one with the largest stride."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])

    def is_whole(self, length: int) -> bool:
        """Tell whether it has each of so many elements just once."""
        stride = 1
        for dim in reversed(self.order):
            if self.shape[dim] != 1 and self.strides[dim] != stride:
                return False
            stride *= self.shape[dim]
        return self.offset == 0 and stride == length


class Storage:
    """What one allocation holds by now.

    `rounding` is its type, if that has 16 bits. Eager code rounds what it computes to it, and a kernel may not.
    """

    def __init__(self, value: Value, layout: Layout, rounding: Format | None, *, is_rounded: bool) -> None:
        self._rounding = rounding
        self._views: dict[Layout, Value] = {}
        self._loaded: dict[Layout, Value] = {}
        self._fill(value, layout, is_rounded=is_rounded)

    def read(self, layout: Layout) -> Value:
        """Return a view's values as they were computed, for an op that only moves them or for a store."""
        if layout not in self._views:
            self._views[layout] = self._view(layout)
        return self._views[layout]

    def load(self, layout: Layout) -> Value:
        """Return a view's values for an op to compute with, rounded or not."""
        value = self.read(layout)
        if self._rounding is None or self.is_rounded:
            return value
        if layout not in self._loaded:
            self._loaded[layout] = Value(f.round(value.node, self._rounding.name, optional=True), value.shape)
        return self._loaded[layout]

    def write(self, layout: Layout, value: Value, *, is_rounded: bool) -> None:
        if layout.is_whole(self._whole.size):
            self._fill(value, layout, is_rounded=is_rounded)
            return
        # Writes wait until something else is read, so that a loop which fills an output does not copy it at each step.
        self._writes.append((layout, value))
        self._views, self._loaded = {layout: value}, {}
        self.is_rounded &= is_rounded

    def _fill(self, value: Value, layout: Layout, *, is_rounded: bool) -> None:
        #: Whether its type surely holds its values.
        self.is_rounded = is_rounded
        #: Its elements, in the order of memory.
        self._whole = value.permute(layout.order)
        self._flat = self._whole.reshape(-1)
        self._writes: list[tuple[Layout, Value]] = []
        self._views, self._loaded = {layout: value}, {}

    def _view(self, layout: Layout) -> Value:
        if self._writes:
            layouts, values = zip(*self._writes, strict=True)
            joined = concatenate([self._flat, *(value.reshape(-1) for value in values)], 0)
            self._whole = self._flat = joined.moved(_overwritten, self._flat.shape, self._flat.size, layouts)
            self._writes = []
        if layout.is_whole(self._whole.size):
            in_order = self._whole.reshape(*(layout.shape[dim] for dim in layout.order))
            return in_order.permute(np.argsort(layout.order).tolist())
        repeats = any(stride == 0 and size > 1 for size, stride in zip(layout.shape, layout.strides, strict=True))
        return self._flat.moved(_strided, layout.shape, layout, repeats=repeats)


def layout_of(move: Move) -> Layout | None:
    """Return the layout, if a move takes a view of a storage."""
    return move.arguments[0] if move.function is _strided else None


def _strided(flat: Array, layout: Layout) -> Array:
    """View a flat array as a tensor does its storage."""
    return strided(flat.reshape(-1)[layout.offset :], layout.shape, layout.strides).reshape(padded(layout.shape))


def _overwritten(joined: Array, length: int, layouts: tuple[Layout, ...]) -> Array:
    """Put values that follow a storage's own elements into the places of their layouts."""
    line, start = joined.reshape(-1), length
    result = line[:length].copy()
    for layout in layouts:
        count = math.prod(layout.shape)
        view = strided(result[layout.offset :], layout.shape, layout.strides)
        view[...] = line[start : start + count].reshape(layout.shape)
        start += count
    return result.reshape(padded([length]))
