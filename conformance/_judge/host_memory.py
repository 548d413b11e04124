"""Tell beforehand that the host cannot hold a shape, since Linux would grant the memory and then kill the process."""

from kernelgate.references._protocol import Reference, Shape
from kernelgate.runners._platform import available_bytes

# Any host has this much, so a smaller shape does not ask the system.
_SMALL_BYTES = 256 << 20
# A case has an int64 for each index of its batch, and shuffling them takes a copy.
INDEX_BYTES = 16
# The least for each element of one entry of the batch: float64 values, and the ends of intervals.
_ENTRY_BYTES = 24


def operand_bytes(op: Reference, shape: Shape) -> int:
    """Return the size of all the inputs and outputs of one launch."""
    return sum(each.nbytes(shape) for each in (*op.inputs.values(), *op.outputs.values()))


def require_room(op: Reference, shape: Shape, *, with_buffers: bool, only_if_small: bool) -> None:
    """Raise `MemoryError` if the least that a launch takes of the host's memory is not there."""
    needed = INDEX_BYTES * sum(shape[dim] for dim in op.batch_dims)
    repeating = (*op.batch_dims, *op.table_dims, *op.grouped_dims, *op.grouped_dims.values())
    needed += _ENTRY_BYTES * op.elements({**shape, **dict.fromkeys(repeating, 1)})
    if with_buffers:
        needed += operand_bytes(op, shape)
    if needed > _SMALL_BYTES and (only_if_small or needed > available_bytes()):
        raise MemoryError(f"it takes {needed / 2**30:.1f} GiB or more of the host's memory")
