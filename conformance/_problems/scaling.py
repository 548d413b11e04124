"""Halve a problem's module-level sizes until its tensors fit a budget. Nothing here allocates them."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelgate._problems import files
from kernelgate._problems.job import Scaled, Size
from kernelgate._problems.problem import load_problem
from kernelgate._project.settings import InputError
from kernelgate.references._torch.placeholders import without_shape_errors_logged

# A smaller number is usually a window, a stride or an axis, and a norm over fewer values is ill-conditioned.
_LEAST_SIZE = 8
_LEAST_BATCH = 2
# A problem that cannot be scaled down to its budget is still checked, if its tensors are no larger than this.
_MOST_ELEMENTS = 1 << 24

#: A name, and the place in its tuple or list if it has one.
_Slot = tuple[str, int | None]
_Values = Mapping[_Slot, int]


@dataclass
class _Measured:
    """What came of running a problem on tensors that hold no data."""

    #: The number of elements in each tensor that it made.
    counts: list[int] = field(default_factory=list)
    written: dict[str, Size] = field(default_factory=dict)
    error: str | None = None

    def excess(self, budget: int) -> int:
        return sum(count for count in self.counts if count > budget)


def scale_down(path: Path, budget: int) -> dict[str, Scaled]:
    """Return the sizes to change, to bring each input, parameter and intermediate near to `budget` elements."""
    with files.running_problem(path):
        original = current = _measure(path, {})
        if original.error and original.excess(budget):
            raise InputError(f"{original.error}; to be scaled down, it must run on tensors that hold no data")
        values = {slot: value for name, size in original.written.items() for slot, value in _slots(name, size)}
        while current.excess(budget):
            for smaller in _smaller(values):
                trial = _measure(path, _scaled(original.written, smaller))
                # An empty tensor would leave a step with nothing to do.
                is_valid = not trial.error and trial.counts.count(0) <= original.counts.count(0)
                if is_valid and trial.excess(budget) < current.excess(budget):
                    values, current = smaller, trial
                    break
            else:
                break
        if current.excess(max(budget, _MOST_ELEMENTS)):
            raise InputError(
                f"{path.name} does not scale down to {budget} elements in a tensor; "
                f"it fits --max-elements={max(current.counts)}"
            )
        return _scaled(original.written, values)


def _smaller(values: _Values) -> Iterator[dict[_Slot, int]]:
    """Yield the next sizes to try: half the batch, half of the largest others, and at last a still smaller batch."""

    def halved(slots: Sequence[_Slot]) -> dict[_Slot, int]:
        return {**values, **{slot: values[slot] // 2 for slot in slots}}

    batches = [slot for slot in values if "batch" in slot[0].lower()]
    yield from (halved([slot]) for slot in batches if values[slot] >= 2 * _LEAST_SIZE)
    others = [slot for slot in values if slot not in batches and values[slot] >= 2 * _LEAST_SIZE]
    for value in sorted({values[slot] for slot in others}, reverse=True):
        # Equal sizes may have to stay equal, and groups should not dwindle to one channel each.
        equal = [slot for slot in others if values[slot] == value]
        groups = [slot for slot in others if "group" in slot[0].lower() and value % values[slot] == 0]
        tries = [[*equal, *groups], equal, *([slot] for slot in equal)]
        yield from map(halved, dict.fromkeys(map(tuple, tries)))
    # One size may follow from another, as a norm's width does from an upsampled image's.
    yield halved(others)
    yield halved([*others, *(slot for slot in batches if values[slot] >= 2 * _LEAST_BATCH)])
    yield from (halved([slot]) for slot in batches if 2 * _LEAST_BATCH <= values[slot] < 2 * _LEAST_SIZE)


def _slots(name: str, size: Size) -> list[tuple[_Slot, int]]:
    return [((name, None), size)] if isinstance(size, int) else [((name, at), each) for at, each in enumerate(size)]


def _scaled(written: Mapping[str, Size], values: _Values) -> dict[str, Scaled]:
    """Return the sizes that differ from those that are written."""
    scaled = {}
    for name, size in written.items():
        numbers = [values[slot] for slot, _ in _slots(name, size)]
        checked = numbers[0] if isinstance(size, int) else type(size)(numbers)
        if checked != size:
            scaled[name] = Scaled(size, checked)
    return scaled


def _is_size(value: object) -> bool:
    return all(type(each) is int for each in (value if isinstance(value, tuple | list) else [value]))


def _measure(path: Path, scaled: Mapping[str, Scaled]) -> _Measured:
    measured, names = _Measured(), files.literal_names(path)
    # The plain form of attention makes its matrix of scores, as the intervals do.
    with (
        contextlib.redirect_stdout(io.StringIO()),
        without_shape_errors_logged(),
        torch.no_grad(),
        sdpa_kernel(SDPBackend.MATH),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        try:
            with _Counter(measured.counts):
                module = load_problem(path, scaled)
                measured.written = {name: vars(module)[name] for name in names if _is_size(vars(module).get(name))}
                inputs = module.get_inputs()
                module.Model(*module.get_init_inputs())(*inputs)
        except InputError:
            raise
        except Exception as error:
            measured.error = files.explain(error, path).partition("\n")[0]
    return measured


class _Counter(TorchDispatchMode):  # type: ignore[misc]
    """Notes the size of each tensor that an op makes."""

    def __init__(self, counts: list[int]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self._counts += [int(each.numel()) for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        return result
