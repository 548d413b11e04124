"""The part of gate 3 that launches the user's own inputs."""

from collections.abc import Iterator

import numpy as np

from kernelgate._declare.kernel import Kernel
from kernelgate._inputs.cases import Case, gather
from kernelgate._inputs.input_sets import InputSet
from kernelgate._inputs.threads import elementwise
from kernelgate.references._formats import decode

# Intervals take eight times an fp32 output's memory, so a larger example is judged a part of its batch at a time.
_MOST_ELEMENTS = 1 << 23


def example_cases(kernel: Kernel) -> Iterator[Case]:
    """Yield cases that together hold the example, as far as it is within the declared domains."""
    op, shape = kernel.op, kernel.served[0]
    if kernel.example is None:
        return
    dim = next(iter(op.batch_dims), "")
    length = shape.get(dim, 1)
    step = max(1, length * _MOST_ELEMENTS // op.elements(shape))
    for start in range(0, length, step):
        rows = np.arange(start, min(start + step, length))
        part = {**shape, dim: len(rows)} if dim else shape
        values = {
            name: elementwise(decode, gather(op.inputs[name], each, {dim: rows}))
            for name, each in kernel.example.items()
        }
        if not kernel.promises(part, values):
            continue
        case = Case.from_values(op, part, values)
        if not kernel.admits(part):
            case = Case(InputSet(op, part, values), shape, {**case.indices, dim: np.arange(length) % len(rows)})
        yield case
