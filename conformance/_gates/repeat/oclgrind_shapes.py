"""The shapes of the race check: few, since Oclgrind is slow, but with loops that repeat and with the edges of tiles.

What a shape costs is known only from running one, so each dimension grows in steps from a modest shape.
"""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

from kernelgate._declare.kernel import Kernel
from kernelgate._declare.options import Dim
from kernelgate._inputs.shapes import all_shapes, allowed_size, power_of_two_shapes, power_of_two_sizes, size_sweep
from kernelgate._judge.host_memory import operand_bytes
from kernelgate._judge.schedule import launch_cost
from kernelgate.references._protocol import Shape
from kernelgate.runners._api.device import Traced

#: The simulated instructions after which a check tries only functions that it has not seen.
MOST_INSTRUCTIONS = 4 << 20
_MOST_FOR_A_SHAPE = 1 << 20
# What starting a launch costs, in instructions.
_START = 1 << 16
#: The most that a launch's buffers may hold together, since Oclgrind keeps 48 bytes for each of theirs.
MOST_BYTES = 12 << 20
_SMALL_BYTES = 1 << 20
_LOOPING_GROWTH = 1.4
# Where no tile is declared.
_BATCH_TILE, _OTHER_TILE = 1, 64


class Runs(Protocol):
    def launches(self, shape: Shape) -> list[Traced]:
        """List the launches of a shape that are still to be checked."""

    def share(self, launch: Traced, *, is_modest: bool) -> float:
        """Return the part of a launch's groups that is simulated."""

    def run(self, shape: Shape, *, is_modest: bool) -> int:
        """Check a shape, and return how many instructions that took. A modest one may have more of its groups run."""


def run_all(kernel: Kernel, runs: Runs) -> None:
    """Check the shapes that are likeliest to show a race first, until the budget is spent."""
    search = _Search(kernel, runs)
    fixed = [dim for dim in kernel.op.dims if dim not in kernel.varied]
    by_work = sorted(kernel.served, key=kernel.op.work)
    bases = list({tuple(shape[dim] for dim in fixed): shape for shape in by_work}.values())
    modest = [search.at_tiles(base, lambda tile, rule: 2 * tile + rule.step) for base in bases]
    # A loop over tiles runs three times, so that a second buffer is used again too, and its last tile is ragged.
    for shape in modest:
        search.check(shape)
    for base in bases:
        search.check(search.at_tiles(base, lambda tile, rule: tile))
        search.check(search.at_tiles(base, lambda tile, rule: tile - rule.step))
        search.check(search.at_tiles(base, lambda tile, rule: 1))
    # The declared tile may not be the step of every loop, and groups may loop over the batch.
    for shape in modest:
        for dim in sorted(kernel.varied, key=lambda name: name in kernel.op.batch_dims):
            search.grow(shape, dim)
    # A launcher may pick its function and its group by the shape.
    for shape in by_work:
        few_rows = {dim: size for dim, size in modest[0].items() if dim in kernel.op.batch_dims}
        search.check_if_new(kernel.op.nearest_fit({**shape, **few_rows}))
    for shape in (*all_shapes(kernel), *power_of_two_shapes(kernel)):
        search.check_if_new(shape)


class _Search:
    def __init__(self, kernel: Kernel, runs: Runs) -> None:
        self._kernel, self._runs = kernel, runs
        #: What each shape that has run took.
        self._instructions: dict[str, int] = {}
        #: The sizes of group at which each function has run.
        self._seen: dict[str, set[tuple[int, ...]]] = {}

    def at_tiles(self, base: Shape, size: Callable[[int, Dim], int]) -> Shape:
        """Return `base` with each varied dimension at a size that follows from its tile."""
        kernel, shape = self._kernel, dict(base)
        for dim, rule in kernel.varied.items():
            tile = rule.tile or (_BATCH_TILE if dim in kernel.op.batch_dims else _OTHER_TILE)
            shape[dim] = allowed_size(size(tile, rule), rule, kernel.largest[dim])
        return kernel.op.nearest_fit(shape)

    def check(self, shape: Shape, *, is_modest: bool = True) -> None:
        """Run a shape if the budget allows, or if it has a function that has not run."""
        where, launches = self._kernel.describe(shape), self._launches(shape)
        has_budget = sum(self._instructions.values()) + _START * len(self._instructions) < MOST_INSTRUCTIONS
        is_first = any(each.name not in self._seen for each in launches)
        if launches and where not in self._instructions and (has_budget or is_first):
            self._instructions[where] = self._runs.run(shape, is_modest=is_modest)
            for each in launches:
                self._seen.setdefault(each.name, set()).add(each.geometry.threads)

    def check_if_new(self, shape: Shape) -> None:
        """Run a shape if it has a function that has not run, or is small and has a new size of group."""
        launches = self._launches(shape)
        is_first = any(each.name not in self._seen for each in launches)
        has_new_group = any(each.geometry.threads not in self._seen.get(each.name, ()) for each in launches)
        if is_first or (has_new_group and self._is_small(shape)):
            self.check(shape, is_modest=is_first)

    def grow(self, start: Shape, dim: str) -> None:
        """Run ever larger sizes of one dimension, each the largest that the one before shows to be affordable."""
        kernel, shape = self._kernel, start
        while taken := self._instructions.get(kernel.describe(shape)):
            # The first shape may be costly already. With no tile declared, a loop may still not have repeated.
            least_factor = 4 if shape is start and not kernel.varied[dim].tile else 0
            most_work = self._work(shape, is_modest=shape is start) * max(_MOST_FOR_A_SHAPE / taken, least_factor)
            larger = self._larger(shape, dim, most_work)
            if larger is None:
                return
            self.check(shape := larger, is_modest=False)

    def _larger(self, shape: Shape, dim: str, most_work: float) -> Shape | None:
        """Return a shape that is larger along one dimension, and within so much work."""
        kernel = self._kernel
        sizes = sorted({*size_sweep(kernel, dim), *power_of_two_sizes(kernel, dim)})
        shapes = [kernel.op.nearest_fit({**shape, dim: size}) for size in sizes]
        shapes = [each for each in shapes if each[dim] > shape[dim]]
        # A larger batch shows nothing new unless each group gets more of it.
        least_work = self._work(shape) * _LOOPING_GROWTH if dim in kernel.op.batch_dims else 0
        # The longest of the small ones, or else the first that is worth its large buffers.
        small = [each for each in reversed(shapes) if self._is_small(each)]
        large = [
            each for each in shapes if not self._is_small(each) and operand_bytes(self._kernel.op, each) <= MOST_BYTES
        ]
        pool = small + large if least_work and self._is_small(shape) else small
        return next((each for each in pool if least_work < self._work(each) <= most_work), None)

    def _launches(self, shape: Shape) -> list[Traced]:
        return self._runs.launches(shape) if self._kernel.admits(shape) else []

    def _work(self, shape: Shape, *, is_modest: bool = False) -> float:
        """Return a number that grows with what is simulated of a shape. A ragged tile costs as much as a full one."""
        tiles = {dim: rule.tile for dim, rule in self._kernel.varied.items() if rule.tile}
        padded: Mapping[str, int] = {
            **shape,
            **{dim: math.ceil(shape[dim] / tile) * tile for dim, tile in tiles.items()},
        }
        shares = (self._runs.share(each, is_modest=is_modest) for each in self._launches(shape))
        return launch_cost(self._kernel, padded) * max(shares, default=0)

    def _is_small(self, shape: Shape) -> bool:
        return operand_bytes(self._kernel.op, shape) <= _SMALL_BYTES
