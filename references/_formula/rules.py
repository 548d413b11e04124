"""The rules that a formula sets for its shapes and for the values of its integer operands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

Shape = Mapping[str, int]


@dataclass(frozen=True)
class Integers:
    """The values that an integer operand takes. An op's digest hashes this class's repr.

    They run from `low` to `high`, both included. If there is a `dim`, its size is added to `high`. An index may also
    be `padding`. If it is `distinct`, no other value occurs twice.
    """

    low: int
    high: int
    dim: str | None = None
    padding: int | None = None
    distinct: bool = False

    @property
    def is_index(self) -> bool:
        """Whether the operand points into `dim`, which it does if it ends one short of that size."""
        return self.dim is not None and self.high == -1

    def bounds(self, shape: Shape) -> tuple[int, int]:
        """Return the least and the largest value at a shape."""
        return self.low, self.high + (shape[self.dim] if self.dim else 0)


@dataclass(frozen=True)
class SizeRule:
    """A rule that the size of `dim` is a multiple of `other`, or at least `other`: a number or a dimension."""

    dim: str
    other: str | int
    is_multiple: bool

    def fitted(self, shape: Shape) -> int:
        """Return the size of `dim`, rounded up until it keeps the rule."""
        size = shape[self.dim]
        other = shape[self.other] if isinstance(self.other, str) else self.other
        return size + -size % other if self.is_multiple else max(size, other)

    def broken(self, shape: Shape) -> str | None:
        """Say how a shape breaks the rule, or return None if it keeps it."""
        if self.fitted(shape) == shape[self.dim]:
            return None
        other = f"{self.other}={shape[self.other]}" if isinstance(self.other, str) else self.other
        relation = "not a multiple of" if self.is_multiple else "less than"
        return f"{self.dim}={shape[self.dim]} is {relation} {other}"

    def without_user_code(self) -> "SizeRule":
        return self


@dataclass(frozen=True)
class TiedSize:
    """A rule that the size of `dim` is a function of the sizes of `others`."""

    dim: str
    others: tuple[str, ...]
    function: Callable[..., int]

    def fitted(self, shape: Shape) -> int:
        return max(1, self._size(shape))

    def broken(self, shape: Shape) -> str | None:
        size = self._size(shape)
        return None if size == shape[self.dim] else f"{self.dim} would be {size}"

    def without_user_code(self) -> "TiedSize":
        """Return a copy that can be pickled. It still says which dimensions are tied, but computes no real size."""
        return replace(self, function=max)

    def _size(self, shape: Shape) -> int:
        return int(self.function(*(shape[dim] for dim in self.others)))
