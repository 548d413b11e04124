"""Compute large intervals on a GPU, with the same code, and leave them there. The host repeats a sample of them.

On `cuda`, this uses PyTorch, or else CuPy, and there is nothing to set. The check's detail says when it did.

It is the host's code, on that library's arrays, and it takes up to three quarters of the free memory. A checksum shows
whether a kernel has written over the intervals. The host also computes a random part of each check's first ones, and
the part that holds each failure, and judges both by its own. If that sample differs, or the library raises an error,
the host does all the rest, and the detail says why.

These stay on the host:

- an intermediate below 2^18 elements, or below 2^24 if PyTorch is not yet imported, since the host is quicker;
- a scan, whose steps are too small, and `output_bits=`, of which no part can be repeated alone.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from kernelgate.references._arrays import libraries
from kernelgate.references._arrays.array import OnDevice, asarray
from kernelgate.references._evaluate.evaluate import HOST, Site
from kernelgate.references._formats import Array, decode
from kernelgate.references._intervals.expected import Expected, Index

# The work from which a GPU is quicker, and from which that also pays for an import.
_LEAST_WORK = 1 << 18
_LEAST_WORK_TO_IMPORT = 1 << 24
# What a window's temporaries may take, as a share of the free memory and for each element.
_SHARE_OF_MEMORY = 1 / 2
_BYTES_PER_ELEMENT = 512
_MOST_WINDOW_ELEMENTS = 1 << 25
# The intervals of an output stay on the GPU if it is no larger than so many windows would be. They take 34 bytes for
# each element, so that is about a quarter of the free memory.
_MOST_RESIDENT_WINDOWS = 8
# A GPU's float64 sums and functions differ from the host's in their last bits, which seldom moves a rounded end.
_ONE_DIFFERS_IN = 1000


class Part(NamedTuple):
    """A part of one output, by its region of the whole, with the intervals that the host gives it."""

    region: tuple[Any, ...]
    expected: Expected


Compute = Callable[[Site], dict[str, Expected]]
#: Computes, on the host, a small part of an output that holds an element.
Around = Callable[[str, Index], Part]


class Offloaded(Mapping[str, Expected]):
    """The intervals of each output, which a GPU has computed. Looking one up copies it to the host."""

    def __init__(self, library: libraries.Library, site: Site, compute: Compute, around: Around) -> None:
        self._library, self._compute, self._around = library, compute, around
        self._computed = computed = compute(site)
        self._on_host: dict[str, Expected] = {}
        self._checksums = {name: _checksum(each) for name, each in computed.items() if isinstance(each.low, OnDevice)}
        #: Parts that the host has computed too.
        self.samples: dict[str, Part] = {}

    def __getitem__(self, name: str) -> Expected:
        if name not in self._on_host:
            try:
                with self.resident(name) if self.is_resident(name) else contextlib.nullcontext():
                    whole = self._computed[name].select(np.asarray)
                self._on_host[name] = replace(whole, redo=partial(_redo, whole, name, self._around))
            except Exception:
                # A kernel has damaged them, or the device.
                self._on_host, self._checksums = self._compute(HOST), {}
        return self._on_host[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._computed)

    def __len__(self) -> int:
        return len(self._computed)

    def take_samples(self) -> None:
        """Compute a part of each output on the host. Raises `ArithmeticError` if the GPU's differs."""
        for name, whole in self._computed.items():
            part = self._around(name, tuple(map(int, np.random.default_rng().integers(whole.low.shape))))
            differing = np.count_nonzero(whole[part.region].select(np.asarray).differs_from(part.expected))
            if differing * _ONE_DIFFERS_IN > part.expected.low.size:
                raise ArithmeticError(f"its intervals of {name} are not the host's")
            self.samples[name] = part

    def without_copy(self, name: str) -> Expected:
        """Return an output's intervals with no copy, for a caller that takes a small part to the host."""
        return self._computed[name] if self.is_resident(name) else self[name]

    def is_resident(self, name: str) -> bool:
        return name in self._checksums

    @contextlib.contextmanager
    def resident(self, name: str) -> Iterator[Expected]:
        """Give an output's intervals on the GPU. Raises `ArithmeticError` if a kernel has written over them."""
        with self._library.in_use():
            if _checksum(self._computed[name]) != self._checksums[name]:
                raise ArithmeticError(f"the intervals of {name} were overwritten")
            yield self._computed[name]

    @contextlib.contextmanager
    def bits(self, tensor: object, on_host: Callable[[], Array]) -> Iterator[Array]:
        """Give an output's bits as signed integers on the GPU. They are uploaded unless `tensor` has them there."""
        if self._library.holds(tensor):
            yield asarray(OnDevice(self._library, tensor))
            return
        stored = on_host()
        uploaded = OnDevice.of(self._library, stored.view(f"i{stored.itemsize}"))
        try:
            yield asarray(uploaded)
        finally:
            # The allocator may hand this memory to the kernel next, which would then find a right answer in its output.
            uploaded[...] = 0

    def decoded(self, bits: Array, dtype: np.dtype[Any]) -> Array:
        """Do as `decode` does for floats of a type, given their `bits` on the GPU."""
        if dtype == np.float32:
            return bits.view(dtype).astype(np.float64)
        # A negative index counts from the table's end, which is where the unsigned bits point.
        return asarray(OnDevice.of(self._library, _every_value(dtype)).take(bits, 0))


class Offload:
    """One check's use of a GPU for its intervals."""

    def __init__(self, find: Callable[[], libraries.Library | None]) -> None:
        self._find = find
        #: Called before each use of the GPU, to wait for the kernels that may still be running there.
        self.wait_for_kernels: Callable[[], None] = lambda: None
        self._is_sampled = False
        #: The library that has computed some intervals.
        self.used: libraries.Library | None = None
        #: Why the rest were left to the host.
        self.failure = ""

    def takes(self, work: float) -> bool:
        """Tell whether intervals that cost so much are computed on the GPU."""
        if self.failure or work < (_LEAST_WORK if libraries.is_loaded() else _LEAST_WORK_TO_IMPORT):
            return False
        with self._noting_failure():
            return self._library is not None
        return False

    def expect(self, compute: Compute, around: Around) -> Mapping[str, Expected]:
        assert self._library is not None
        self.wait_for_kernels()
        with self._noting_failure():
            return self._on_device(self._library, compute, around)
        return compute(HOST)

    def describe(self) -> str:
        """Return a clause for the check's detail."""
        if self.failure:
            return f"the GPU could not compute the intervals ({self.failure})"
        return f"large intervals from {self.used.name} on the GPU" if self.used else ""

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Whatever stops a library, such as a lack of memory, the host still gives the right answer."""
        try:
            yield
        except Exception as error:
            self.failure = str(error).partition("\n")[0] or type(error).__name__

    @cached_property
    def _library(self) -> libraries.Library | None:
        return self._find()

    def _on_device(self, library: libraries.Library, compute: Compute, around: Around) -> Offloaded:
        self.used = library
        with library.in_use():
            room = int(library.free_bytes() * _SHARE_OF_MEMORY) // _BYTES_PER_ELEMENT
            expected = Offloaded(library, site_on(library, room), compute, around)
            if not self._is_sampled:
                expected.take_samples()
                self._is_sampled = True
        return expected


_CURRENT: ContextVar[Offload | None] = ContextVar("offload", default=None)


@contextlib.contextmanager
def offloading(find: Callable[[], libraries.Library | None]) -> Iterator[Offload]:
    """Let references use the library that `find` returns. It is called once the first large intervals are wanted."""
    offload = Offload(find)
    token = _CURRENT.set(offload)
    try:
        yield offload
    finally:
        _CURRENT.reset(token)
        if offload.used is not None:
            # The kernel may have left the device unusable.
            with contextlib.suppress(Exception):
                offload.used.release()


def is_offloaded(work: float) -> bool:
    """Tell whether a GPU is at hand for intervals that cost so much, in units of `Reference.work`."""
    offload = _CURRENT.get()
    return offload is not None and offload.takes(work)


def offloaded(compute: Compute, around: Around) -> Mapping[str, Expected]:
    """Return `compute`'s intervals from the GPU. Call it only if `is_offloaded` is true."""
    offload = _CURRENT.get()
    assert offload is not None
    return offload.expect(compute, around)


def site_on(library: libraries.Library, room: int) -> Site:
    """Return a library's device as a place to evaluate a formula. It has `room` for a window of so many elements."""

    def place(values: Any) -> Any:
        # Steps on single numbers are quicker on the host.
        return values if values.size == 1 else OnDevice.of(library, values)

    def empty(extents: tuple[int, ...], kind: type) -> Array:
        if not 1 < math.prod(extents) <= _MOST_RESIDENT_WINDOWS * room:
            return np.empty(extents, kind)
        return asarray(OnDevice(library, library.empty(extents, np.dtype(kind))))

    return Site(place, min(room, _MOST_WINDOW_ELEMENTS), empty)


@cache
def _every_value(dtype: np.dtype[Any]) -> Array:
    return decode(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype))


def _checksum(expected: Expected) -> list[int]:
    """Sum the bits of all that decides a verdict."""
    masks = [mask for mask in (expected.nan, expected.infinite) if mask is not None]
    return [int(array.sum()) for array in (expected.low.view(np.int64), expected.high.view(np.int64), *masks)]


def _redo(whole: Expected, name: str, around: Around, index: Index) -> None:
    whole.fill(*around(name, index))
