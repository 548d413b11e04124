"""Buffers whose surroundings are poisoned before a launch and checked after it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgate.references._formats import Array
from kernelgate.runners._api.device import MOST_GUARD_BYTES, Block
from kernelgate.runners._api.rows import have_same_bytes

_CHUNK_BYTES = 1 << 18
_SMALL_BYTES = 1 << 18
# Few enough that the variants of a word differ only in its lowest four bits.
_VARIANTS = 14


@dataclass(frozen=True)
class Poison:
    """A 16-bit word that is repeated through memory.

    If it `varies`, its low bits differ with each buffer's slot, so that poison copied between two buffers is seen.
    """

    name: str
    word: int
    varies: bool = True

    def word_for(self, slot: int) -> int:
        return self.word + slot % _VARIANTS if self.varies else self.word

    def for_type(self, dtype: np.dtype[Any]) -> "Poison":
        """Return the poison for a buffer of a type, which differs only where that type has another NaN."""
        return _FNUZ_NAN if self == NAN and dtype.itemsize == 1 and dtype.name.endswith("fnuz") else self

    def pattern(self, slot: int, nbytes: int) -> Array:
        """Return `nbytes` of the poison for a slot."""
        return np.full((nbytes + 1) // 2, self.word_for(slot), np.uint16).view(np.uint8)[:nbytes]


NAN = Poison("NaN", 0x7FF1)  # NaN as f16, bf16, f32 and f64.
_FNUZ_NAN = Poison("NaN", 0x80F1)  # As in the other FP8 types, every second byte is NaN.
HUGE = Poison("a large number", 0x7B71)  # A maximum that skips NaN still picks this.
NEGATIVE = Poison("a large negative number", 0xFB71)
ZERO = Poison("zero", 0, varies=False)


class GuardedBuffer:
    """A block whose guard zones are poisoned, and can be checked. `slot` picks its variant of each poison.

    With a `mirror`, it writes and reads only that copy of the block, which the caller sends and fetches.
    """

    def __init__(self, block: Block, slot: int, mirror: Array | None = None) -> None:
        self.block = block
        self.mirror = mirror
        self._slot = slot
        self.poison_word = NAN.word
        self._host_copy = mirror

    def load(self, poison: Poison, data: Array) -> None:
        """Write some bytes from the start, and poison the rest and both guards."""
        if (mirror := self.mirror) is None:
            self.prepare(poison, data.size)
            if data.size:
                self.block.write(0, data)
            return
        self.poison_word = poison.word_for(self._slot)
        start, words = self.block.before, mirror[: mirror.size & -2].view(np.uint16)
        words[: start // 2] = words[(start + data.size) // 2 :] = self.poison_word
        if mirror.size % 2:
            mirror[-1] = self.poison_word & 0xFF
        mirror[start : start + data.size] = data

    def prepare(self, poison: Poison, filled: int) -> None:
        """Poison both guards, and the buffer past the `filled` bytes that the caller writes next."""
        self.poison_word, self._host_copy = poison.word_for(self._slot), None
        start, end = -self.block.before, self.block.nbytes + self.block.after
        if filled > _SMALL_BYTES:
            self._poison(start, 0)
            self._poison(filled, end)
        else:
            self._poison(start, end)  # For a small buffer, one fill is quicker than two.

    def contents(self) -> Array:
        return self._read(0, self.block.nbytes)

    def guard_overwrite(self) -> str | None:
        """Describe where a guard was overwritten, or return None if both are intact."""
        block = self.block
        after = self._first_written(block.nbytes, block.after)
        if after is not None:
            return f"{after} bytes past its end" if after else "just past its end"
        before = self._first_written(-block.before, block.before)
        return None if before is None else f"{block.before - before} bytes before its start"

    def _read(self, offset: int, nbytes: int) -> Array:
        """Return bytes of the block. Each copy from a GPU is costly, so a small block is copied once, in full."""
        block = self.block
        if self._host_copy is None:
            if block.nbytes > _SMALL_BYTES:
                return block.read(offset, nbytes)
            self._host_copy = block.read(-block.before, block.before + block.nbytes + block.after)
        return self._host_copy[block.before + offset : block.before + offset + nbytes]

    def _poison(self, start: int, end: int) -> None:
        """Poison the bytes from `start` up to `end`. Words lie at even offsets, so an odd edge gets half of one."""
        if start >= end:
            return
        if start % 2:
            self._poison_byte(start)
            start += 1
        if end % 2:
            end -= 1
            self._poison_byte(end)
        if start < end:
            self.block.fill_words(start, (end - start) // 2, self.poison_word)

    def _poison_byte(self, offset: int) -> None:
        self.block.write(offset, np.frombuffer(_guard_pattern(self.poison_word), np.uint8, 1, offset % 2))

    def _first_written(self, offset: int, nbytes: int) -> int | None:
        """Return the index of the first byte of a guard that is no longer poison."""
        guard, pattern = self._read(offset, nbytes), _guard_pattern(self.poison_word)
        if pattern.startswith(guard.data, offset % 2):
            return None
        return first_difference(guard, np.frombuffer(pattern, np.uint8, nbytes, offset % 2))


@functools.cache
def _guard_pattern(word: int) -> bytes:
    """Return a word repeated for longer than any guard."""
    return word.to_bytes(2, "little") * (MOST_GUARD_BYTES + 16)


def as_bytes(array: Array) -> Array:
    """Return an array's bytes as a flat array, copying only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def first_difference(a: Array, b: Array) -> int | None:
    """Return the first index at which two contiguous byte arrays of one size differ, or None."""
    if have_same_bytes(a, b):
        return None
    for start in range(0, a.size, _CHUNK_BYTES):
        ours, theirs = a[start : start + _CHUNK_BYTES], b[start : start + _CHUNK_BYTES]
        if not have_same_bytes(ours, theirs):
            return start + int(np.argmax(ours != theirs))
    return None
