"""An input whose few unique entries are repeated to its full size only on the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelgate.references._formats import Array
from kernelgate.runners._api.rows import take_along


@dataclass(frozen=True, eq=False)
class GatheredInput:
    """An array that is kept unexpanded, so that a large one can be gathered on the device.

    It is `entries`, with `indices` taken along the first axis and those of `inner` along others.
    """

    entries: Array
    indices: Array
    inner: Mapping[int, Array] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        taken = {0: self.indices, **self.inner}
        return tuple(len(taken[axis]) if axis in taken else size for axis, size in enumerate(self.entries.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.entries.dtype

    @property
    def unique_rows(self) -> Array:
        """The array before `indices` are taken."""
        return take_along(self.entries, self.inner)

    def one_axis_later(self) -> dict[int, Array]:
        """Return all its indices, for `entries` with a new first axis."""
        return {axis + 1: indices for axis, indices in {0: self.indices, **self.inner}.items()}


Input = Array | GatheredInput


def as_array(given: Input) -> Array:
    """Return an input as an array on the host, gathering it if need be."""
    return given.unique_rows.take(given.indices, axis=0) if isinstance(given, GatheredInput) else given
