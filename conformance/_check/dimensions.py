"""Name the example's dimensions. Axes are one dimension if the reference needs their sizes to change together."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping

#: An operand's name, and one of its axes.
Axis = tuple[str, int]
Sizes = Mapping[str, tuple[int, ...]]

# How many ways of tying one axis to others are tried.
_MOST_GROUPS = 32


def groups(
    sizes: Sizes,
    varied: Collection[Axis],
    fixed: Collection[Axis],
    result_sizes: Collection[int],
    takes: Callable[[Sizes], bool],
) -> list[list[Axis]]:
    """Return the groups of axes whose size can change: each of the `varied`, and any that may be a batch.

    `takes` tells whether the reference can be called with tensors of some sizes.
    """
    axes = [(name, at) for name, shape in sizes.items() for at in range(len(shape))]
    found: list[list[Axis]] = []
    for axis in [*varied, *(each for each in axes if _size(sizes, each) in result_sizes)]:
        taken = {*fixed, *(each for group in found for each in group)}
        if axis in taken:
            continue
        free = [each for each in axes if each not in taken and _size(sizes, each) == _size(sizes, axis)]
        candidates = sorted(itertools.islice(_groups_with(axis, free), _MOST_GROUPS), key=len)
        if axis in varied:
            # A kernel may need sizes to be equal where its reference does not, as self-attention does.
            candidates.sort(key=lambda group: (len(set(group) & set(varied)), -len(group)))
        else:
            candidates = [group for group in candidates if _keeps_equal_shapes(sizes, group)]
        for group in candidates:
            if any(takes(_resized(sizes, group, size)) for size in _other_sizes(_size(sizes, axis))):
                found.append(group)
                break
    return found


def _keeps_equal_shapes(sizes: Sizes, group: Collection[Axis]) -> bool:
    """Tell whether operands of equal shape stay equal if a group's size changes. Kernels count on that for k and v."""
    for name, at in group:
        alike = [other for other in sizes if sizes[other] == sizes[name]]
        # The rows of a square matrix product are too likely a batch to leave alone.
        is_rows = len(sizes[name]) == 2 and (name, at) == (alike[0], 0)
        if len(sizes[name]) > 1 and not is_rows and any((other, at) not in group for other in alike):
            return False
    return True


def _groups_with(axis: Axis, free: Collection[Axis]) -> Iterator[list[Axis]]:
    """Yield an axis with at most one axis of each other operand."""
    others = [each for each in free if each[0] != axis[0]]
    # These two are the likeliest, and many operands would put them past the limit.
    yield [axis]
    yield [axis, *(each for each in others if each[1] == axis[1])]
    for count in range(1, len({name for name, _ in others}) + 1):
        for chosen in itertools.combinations(others, count):
            if len({name for name, _ in chosen}) == count:
                yield [axis, *chosen]


def _other_sizes(size: int) -> list[int]:
    """Return sizes to try in place of one: a small one, which is quick, and one that keeps any divisibility."""
    return [5 if size == 3 else 3, 2 * size]


def _resized(sizes: Sizes, group: Collection[Axis], size: int) -> Sizes:
    return {
        name: tuple(size if (name, at) in group else old for at, old in enumerate(shape))
        for name, shape in sizes.items()
    }


def _size(sizes: Sizes, axis: Axis) -> int:
    return sizes[axis[0]][axis[1]]
