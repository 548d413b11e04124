"""The part of gate 2 for `batch_invariant`: a row has the same bits in every batch."""

import math
from collections.abc import Iterator

import numpy as np

from kernelgate._inputs import pattern_sets
from kernelgate._inputs.cases import Case
from kernelgate._inputs.input_sets import InputSpec
from kernelgate._inputs.shapes import power_of_two_sizes, size_sweep
from kernelgate._judge.bitwise import element_name, first_unequal
from kernelgate._judge.check import CheckContext, Finding
from kernelgate._judge.queue import Queued, run_each
from kernelgate._judge.schedule import launch_cost
from kernelgate._launch.launches import Conditions
from kernelgate._launch.outputs import Stored
from kernelgate.receipts._text import counted
from kernelgate.references._formats import Array
from kernelgate.references._protocol import Shape

# Another order of summation may alter only one 16-bit row in a hundred, so each batch size gets many unique rows.
_MOST_UNIQUE_ROWS = 512
_LEAST_UNIQUE_ROWS = 64
_UNIQUE_ELEMENTS = 1 << 23
# In units of `launch_cost`.
_COST_FOR_EACH_SIZE = 1 << 23


def check_batch_invariance(context: CheckContext) -> str:
    """Launch the same rows in batches of many sizes, and compare their bits. Return a note for the check's detail."""
    kernel = context.kernel
    batch_dim = kernel.op.batch_dims[0]
    # Served shapes that differ only in their batch size are tried once.
    held = filter(context.can_hold, kernel.served)
    shapes = {tuple(size for dim, size in shape.items() if dim != batch_dim): shape for shape in held}
    batches = sum(_Rows(context, served, batch_dim).compare_batches() for served in shapes.values())
    return f"rows compared across {counted(batches, 'batch')}"


class _Rows:
    """Unique rows of inputs for one served shape, with the outputs that each gave when it was first launched."""

    def __init__(self, context: CheckContext, served: Shape, batch_dim: str) -> None:
        kernel = context.kernel
        self._context, self._served, self._dim = context, served, batch_dim
        row_elements = kernel.op.elements({**served, batch_dim: 2}) - kernel.op.elements({**served, batch_dim: 1})
        self._count = min(_MOST_UNIQUE_ROWS, max(_LEAST_UNIQUE_ROWS, _UNIQUE_ELEMENTS // row_elements))
        spec = InputSpec(pattern_sets.ordinary(kernel), {**served, batch_dim: self._count}, 0)
        self._input_set = spec.generate(kernel, context.seed)
        self._first_outputs: dict[str, Array] = {}
        #: The size of each row's first batch, or 0 while it has had none.
        self._first_sizes = np.zeros(self._count, int)
        #: The batch sizes at which a launch was refused or faulted.
        self._stopped_sizes: set[int] = set()
        self._compared = 0

    def compare_batches(self) -> int:
        """Launch each batch size, largest first, and return how many batches were compared."""
        run_each(self._context, self._batches(), self._compare_batch)
        return self._compared

    def _batches(self) -> Iterator[Queued]:
        kernel, dim = self._context.kernel, self._dim
        sizes = {*size_sweep(kernel, dim), *power_of_two_sizes(kernel, dim), *(shape[dim] for shape in kernel.served)}
        for size in sorted(sizes, reverse=True):
            shape = {**self._served, dim: size}
            if not self._context.can_hold(shape):
                continue
            affordable = int(_COST_FOR_EACH_SIZE / launch_cost(kernel, shape))
            for launch in range(max(1, min(math.ceil(self._count / size), affordable))):
                if size in self._stopped_sizes:
                    break
                # The shift puts each row at another index than it had in the other sizes.
                rows = (size % 7 + launch * size + np.arange(size)) % self._count
                yield Queued(Case(self._input_set, shape, {dim: rows}), Conditions())

    def _compare_batch(self, queued: Queued) -> None:
        """Compare every output of a launch with what its rows first gave."""
        rows, result = queued.case.indices[self._dim], self._context.run(*queued)
        if result is None:
            self._stopped_sizes.add(len(rows))
            return
        self._compared += 1
        is_new = self._first_sizes == 0
        self._first_sizes[rows[is_new[rows]]] = len(rows)
        for name, stored in result.stored.items():
            self._compare_output(name, stored, queued.case.shape, rows, is_new)

    def _compare_output(self, name: str, stored: Stored, shape: Shape, rows: Array, is_new: Array) -> None:
        """Keep the outputs of the rows that are new, and compare all with those that were kept."""
        kernel = self._context.kernel
        axis = kernel.op.outputs[name].dims.index(self._dim)
        indices, stored = stored.distinct(axis, rows) if len(rows) > self._count else (np.arange(len(rows)), stored)
        outputs, rows = np.moveaxis(stored.array, axis, 0), rows[indices]
        if name not in self._first_outputs:
            self._first_outputs[name] = np.zeros((self._count, *outputs.shape[1:]), outputs.dtype)
        first, new = self._first_outputs[name], is_new[rows]
        first[rows[new]] = outputs[new]
        difference = first_unequal(name, Stored(outputs), Stored(first[rows]))
        if difference is None:
            return
        row, *within_row = difference.index
        element = element_name(name, (int(indices[row]), *within_row))
        lines = [
            f"at {kernel.describe(shape)}, {element} is {difference.first}",
            f"at {self._dim}={self._first_sizes[rows[row]]}, the same row gives {difference.second}",
        ]
        self._context.add(Finding("batch-variant", f"a row of {name} depends on its batch", name, lines))
