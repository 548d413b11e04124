"""Input patterns, and the random helpers with which a pattern fills some rows of an operand."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernelgate._declare.kernel import Domain
from kernelgate._inputs.threads import elementwise
from kernelgate.references._formats import Array, Format

#: The tile of a dimension that declares none.
DEFAULT_TILE = 32
TILE_POSITIONS: dict[str, Callable[[int, int], int]] = {
    "at the end of a tile": lambda length, tile: tile - 1,
    "at the start of a tile": lambda length, tile: tile,
    "at the start of the last tile": lambda length, tile: (length - 1) // tile * tile,
    "at the end of the last whole tile": lambda length, tile: length // tile * tile - 1,
}
#: The indices in a row at which loops start, end and hand over, by name. Each follows from the length and the tile.
POSITIONS: dict[str, Callable[[int, int], int]] = {
    "first": lambda length, tile: 0,
    "last": lambda length, tile: length - 1,
    "second": lambda length, tile: 1,
    "last but one": lambda length, tile: length - 2,
    **TILE_POSITIONS,
    "in the middle": lambda length, tile: length // 2,
}
#: The name of a random index.
ANYWHERE = "anywhere"


@dataclass(frozen=True)
class ReductionRows:
    """`count` rows of `length` elements that a pattern is to fill, along the dimension that the op reduces."""

    rng: np.random.Generator
    count: int
    length: int
    format: Format
    tile: int
    domain: Domain | None

    @property
    def extents(self) -> tuple[int, int]:
        return self.count, self.length

    @property
    def bounds(self) -> Domain:
        """The least and the largest finite value that the format and the domain allow."""
        low, high = self.domain or (-np.inf, np.inf)
        return max(low, self.format.lowest), min(high, self.format.largest)

    def full(self, value: float | Array) -> Array:
        return np.full(self.extents, value, np.float64)

    def normal(self) -> Array:
        return self.rng.standard_normal(self.extents)

    def uniform(self, low: float, high: float) -> Array:
        return self.rng.uniform(low, high, self.extents)

    def signs(self) -> Array:
        """Return 1 or -1 for each element."""
        return self.rng.integers(0, 2, self.extents) * 2.0 - 1

    def uniform_per_row(self, low: float, high: float) -> Array:
        """Return a column with one uniform value for each row."""
        return self.rng.uniform(low, high, (self.count, 1))

    def index(self, position: str) -> int:
        """Return the index that one of `POSITIONS`, or `ANYWHERE`, stands for."""
        if position == ANYWHERE:
            return int(self.rng.integers(self.length))
        return POSITIONS[position](self.length, self.tile) % self.length

    def scattered(self, terms: int) -> Array:
        """Return a mask of up to `terms` elements in each row, often a stride apart so that one lane adds them all."""
        # A row whose stride is 0, or too long, gets random indices.
        choices = np.array([1, 32, 128, 256, 1024, self.length // 2 or 1, 0, 0])
        strides = choices[self.rng.integers(choices.size, size=(self.count, 1))]
        strided = self.rng.integers(self.length, size=(self.count, 1)) + strides * np.arange(terms)
        random = self.rng.integers(self.length, size=(self.count, terms))
        indices = np.where((strides > 0) & (strides < self.length), strided % self.length, random)
        mask = np.zeros(self.extents, bool)
        mask[np.arange(self.count)[:, None], indices] = True
        return mask

    def confined(self, values: Array) -> Array:
        """Move values into the domain, and round them to the format. Finite ones stay finite."""
        low, high = self.bounds
        if self.format.lowest >= 0:
            values = np.abs(values)
        if not self.format.has_infinity:
            values = np.clip(values, self.format.lowest, self.format.largest)
        if self.domain is not None:
            values = self._folded(np.where(np.isinf(values), np.clip(values, *self.domain), values), *self.domain)
        # Neither comparison holds of a NaN.
        if not (values.size and low <= values.min() and values.max() <= high):
            values = np.where(np.isinf(values), values, np.clip(values, low, high))
        return elementwise(self.format.round, values, threaded=False)

    def _folded(self, values: Array, low: float, high: float) -> Array:
        """Reflect values into a range, or else draw them again. Clipping would heap them on its ends."""
        for move in (np.negative, lambda v: low + np.abs(v), lambda v: high - np.abs(v)):
            outside = ~((values >= low) & (values <= high))
            if not outside.any():
                return values
            with np.errstate(invalid="ignore"):
                moved = move(values)
            values = np.where(outside & np.isfinite(moved) & (moved > low) & (moved < high), moved, values)
        return np.where((values >= low) & (values <= high), values, self.uniform(*self.bounds))


@dataclass(frozen=True)
class Pattern:
    """A generator of one kind of row."""

    #: Completes "x holds ..." in a failure.
    label: str
    draw: Callable[[ReductionRows], Array]
    #: Whether it makes sense only in a row of several elements, and so not for an elementwise operand.
    needs_row: bool = False
    #: The NaNs and infinities that it holds.
    nonfinite: tuple[float, ...] = ()
