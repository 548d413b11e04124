"""Validate and normalize each argument of `kg.kernel`. A mistake raises `DeclarationError`."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kernelgate._declare.kernel import Domain
from kernelgate._declare.options import Dim, Known
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formats import Format
from kernelgate.references._protocol import DeclaredReference, Shape

LAYOUTS = ("offset", "strided")
EVERY_OPERAND = "*"
MAX_ELEMENTS = 2**36

Entry = TypeVar("Entry")
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def mapping(argument: str, given: object, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """Read an argument that takes a dict, with only these `keys` if they are given."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise DeclarationError(f"{argument} must be a dict, not {given!r}")
    if keys is not None:
        require_known(f"name in {argument}", given, keys)
    return dict(given)


def entries(argument: str, given: object, kind: type[Entry]) -> list[Entry]:
    if not isinstance(given, list | tuple) or not all(isinstance(entry, kind) for entry in given):
        raise DeclarationError(f"{argument} must be a list of kg.{'known' if kind is Known else 'plant'}(...)")
    return list(given)


def function(argument: str, given: Callable[..., Any] | None) -> Callable[..., Any] | None:
    if given is not None and not callable(given):
        raise DeclarationError(f"{argument} must be a function, not {given!r}")
    return given


def one_or_more(given: object) -> list[object]:
    """Read an argument that takes a value or a list of them."""
    return list(given) if isinstance(given, list | tuple) else [given]


def covers(given: object, folders: Sequence[Path]) -> list[Path]:
    return [existing_file(file, folders) for file in one_or_more(given)]


def chips(given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) for name in given):
        raise DeclarationError(f'chips is a list of names, such as ["sm_90"], not {given!r}')
    return tuple(dict.fromkeys(given))


def backends(given: object, possible: Collection[str]) -> list[str]:
    if given is None:
        return list(possible)
    if not isinstance(given, list | tuple) or not given:
        raise DeclarationError(f"backends lists some of {', '.join(possible)}")
    require_known("backend for this kernel", given, possible)
    return list(given)


def existing_file(file: object, folders: Sequence[Path]) -> Path:
    """Find a file as `located` does, and follow its links."""
    return located(file, folders).resolve()


def located(file: object, folders: Sequence[Path]) -> Path:
    """Find a file in the first of `folders` that has it."""
    if not isinstance(file, str | os.PathLike):
        raise DeclarationError(f"a source is a path, not {file!r}")
    for folder in folders:
        if os.path.isfile(folder / file):
            return folder / file
    raise DeclarationError(f"there is no file {os.fspath(file)!r} beside the declaration")


def served_sizes(op: DeclaredReference, given: object) -> list[Shape]:
    """Read `served=` as it is written, with the op's free dimensions only."""
    free = op.free_dims
    if not isinstance(given, list | tuple) or not given:
        raise DeclarationError(f"served must list the production shapes, such as {[dict.fromkeys(free, 64)]}")
    shapes: list[Shape] = []
    for entry in given:
        sizes = mapping("a served shape", entry, free)
        for dim in free:
            size = sizes.get(dim)
            if not isinstance(size, Integral) or isinstance(size, bool) or int(size) < 1:
                raise DeclarationError(f"the served shape {entry} needs a positive integer for {dim}")
        shapes.append({dim: int(sizes[dim]) for dim in free})
    return shapes


def served(op: DeclaredReference, given: object) -> list[Shape]:
    """Read `served=`, and add to each shape the sizes that the op fixes or derives."""
    shapes: list[Shape] = []
    for entry in served_sizes(op, given):
        known = {**dict.fromkeys(op.derived_dims, 1), **op.fixed_sizes, **entry}
        derived = op.nearest_fit(known)
        shape = {dim: derived[dim] if dim in op.derived_dims else known[dim] for dim in op.dims}
        if shape_error := op.shape_error(shape):
            raise DeclarationError(f"in the served shape {entry}, {shape_error}")
        if op.elements(shape) > MAX_ELEMENTS:
            raise DeclarationError(f"the served shape {entry} has more than 2^36 elements")
        if shape not in shapes:
            shapes.append(shape)
    return shapes


def dims(op: DeclaredReference, given: object) -> dict[str, Dim]:
    rules = mapping("dims", given, op.free_dims)
    for dim, rule in rules.items():
        if not isinstance(rule, Dim):
            raise DeclarationError(f"dims[{dim!r}] must be kg.dim(...), not {rule!r}")
        if rule.min == 0 and dim not in op.batch_dims:
            raise DeclarationError(f"only a batch dimension may be empty, and {dim} is not one")
    return rules


def variants(given: object) -> dict[str, list[Any]]:
    choices = mapping("variants", given)
    for name, values in choices.items():
        if not isinstance(name, str) or not isinstance(values, list | tuple | range) or not values:
            raise DeclarationError(f"variants[{name!r}] must be a list with at least one value")
    return {name: list(values) for name, values in choices.items()}


def takes(given: object) -> dict[str, tuple[str, ...]]:
    layouts: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {EVERY_OPERAND: given}
    for listed in layouts.values():
        if not isinstance(listed, list | tuple):
            raise DeclarationError(f"takes lists layouts, such as {list(LAYOUTS)}, for all operands or by name")
        require_known("layout in takes", listed, LAYOUTS)
    return {name: tuple(listed) for name, listed in layouts.items() if listed}


def domain(op: DeclaredReference, given: object) -> dict[str, Domain]:
    indexes = [name for name, rule in op.integers.items() if rule.is_index]
    in_blocks = [name for name, block in op.blocks.items() if not block.is_output]
    ranges = mapping("domain", given, (name for name in (*op.inputs, *in_blocks) if name not in indexes))
    for name in [name for name in ranges if name in op.blocks]:
        floats = [part.name for part in op.blocks[name].inputs.values() if part.format.is_float]
        if not isinstance(promised := ranges.pop(name), str) or promised != "finite":
            raise DeclarationError(f'domain[{name!r}] can only be "finite"; give a range to {" or ".join(floats)}')
        ranges = dict.fromkeys(floats, promised) | ranges
    return {name: _range(name, promised, op.inputs[name].format) for name, promised in ranges.items()}


def _range(name: str, promised: Any, format: Format) -> Domain:
    """Read one operand's domain, and round its ends inward to values of the format."""
    if isinstance(promised, str) and promised == "finite":
        return format.lowest, format.largest
    is_pair = isinstance(promised, list | tuple) and len(promised) == 2
    if not is_pair or not all(isinstance(end, Real) for end in promised) or not promised[0] <= promised[1]:
        raise DeclarationError(f'domain[{name!r}] must be "finite" or (low, high), not {promised!r}')
    # Integers stay as they are, since a float would round a large one.
    low, high = (int(end) if isinstance(end, Integral) and not format.is_float else float(end) for end in promised)
    low, high = _at_least(low, format), -_at_least(-high, format)
    if not format.is_float or format.lowest >= 0:
        low, high = max(low, format.lowest), min(high, format.largest)
    if not max(low, format.lowest) <= min(high, format.largest):
        raise DeclarationError(f"domain[{name!r}] holds no finite {format.name} value")
    return low, high


def _at_least(bound: float, format: Format) -> float:
    """Return the format's least value that is not below `bound`."""
    if math.isinf(bound):
        return bound
    if not format.is_float:
        return math.ceil(bound)
    bound = max(bound, -format.largest)
    spacing = float(format.spacing(np.array(bound)))
    return math.ceil(bound / spacing) * spacing
