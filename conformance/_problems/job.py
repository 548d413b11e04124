"""What the command and its worker both need, to make the same declaration."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kernelgate._judge.request import Settings

#: A module-level size: an integer, or a tuple or list of them.
Size = int | tuple[int, ...] | list[int]


class Scaled(NamedTuple):
    """A size as the problem has it, and as it is checked."""

    written: Size
    checked: Size


@dataclass(frozen=True)
class Job:
    """A problem, and how to check a solution of it."""

    problem: Path
    seed: int
    device: str = "cpu"
    is_eval: bool = False
    #: The options for `kg.check`.
    options: Mapping[str, Any] = field(default_factory=dict)
    scaled: Mapping[str, Scaled] = field(default_factory=dict)
    #: Whether it runs at the sizes that the problem gives, so that its inputs may take gigabytes.
    has_own_sizes: bool = False


@dataclass(frozen=True, kw_only=True)
class SolutionSettings(Settings):
    """The settings of a worker that checks one solution."""

    job: Job
    solution: Path
