"""Judge an output on the GPU that holds its intervals. The host decides every failure, and rechecks a sample."""

import numpy as np

from kernelgate._judge.compare import Distinct, Score, chunks, count, is_nan_poison, poison_bits
from kernelgate.references._formats import Array, decode
from kernelgate.references._protocol import Offloaded, Part

_CHUNK_ELEMENTS = 1 << 24
_MOST_SAMPLED_ELEMENTS = 1 << 17


def passing_score(
    distinct: Distinct, intervals: Offloaded, poison_word: int | None, *, with_resolution: bool
) -> Score | None:
    """Return an output's score if all of it is right. Return None if the host must judge it."""
    name, dtype, total = distinct.output.name, distinct.output.format.dtype, Score()
    if not intervals.is_resident(name):
        return None
    # One byte is too little to tell. These bits are positive as a signed integer too.
    can_tell = dtype.itemsize > 1 and is_nan_poison(poison_word)
    poison = poison_bits(poison_word, dtype.itemsize) if poison_word and can_tell else None
    try:
        with (
            intervals.resident(name) as expected,
            intervals.bits(distinct.stored.as_tensor(), lambda: distinct.array) as bits,
        ):
            if name in intervals.samples and not _host_agrees(distinct, bits, intervals.samples[name]):
                return None
            for chunk in chunks(distinct, expected, _CHUNK_ELEMENTS, bits):
                values = intervals.decoded(chunk.stored, dtype)
                if not chunk.expected.admits(values).all() or (poison and (chunk.stored == poison).any()):
                    return None
                total.include(count(chunk.expected, values, is_right=True, with_resolution=with_resolution))
    except Exception:
        return None  # Whatever stops the GPU, such as a lack of memory, the host still gives the right answer.
    return total


def _host_agrees(distinct: Distinct, bits: Array, sample: Part) -> bool:
    """Judge some of the elements for which the host has intervals of its own."""
    output, in_set, room = distinct.output, distinct.in_set, _MOST_SAMPLED_ELEMENTS
    launched: list[Array] = []
    within: list[Array] = []
    for dim, size, span in list(zip(output.dims, bits.shape, sample.region, strict=False))[::-1]:
        entries = in_set.get(dim, np.arange(size))
        start, stop, _ = span.indices(distinct.case.input_set.shape[dim])
        launched.insert(0, np.flatnonzero((start <= entries) & (entries < stop))[:room])
        within.insert(0, entries[launched[0]] - start)
        room = max(1, room // max(1, len(launched[0])))
    stored = np.ascontiguousarray(bits[np.ix_(*launched)]).view(output.format.dtype)
    return bool(sample.expected[np.ix_(*within)].admits(decode(stored)).all())
