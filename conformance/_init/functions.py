"""The records of what a source or a library offers to a launcher."""

import re
from dataclasses import dataclass
from pathlib import Path

#: PyTorch's tensor, and not another namespace's.
TENSOR = re.compile(r"(?<![\w:])(?:(?:torch|at)::)?Tensor\b(?!\s*<)")


@dataclass(frozen=True)
class Function:
    """A kernel, or a host function."""

    #: With its namespaces.
    name: str
    #: Each as it is written, such as "const float* x". None where a library does not tell.
    parameters: tuple[str, ...] | None
    is_kernel: bool = False
    #: A template's parameters as they are written, such as "<typename T>".
    template: str = ""
    #: The identifiers in its body, and "<<<" if it has a launch.
    mentions: frozenset[str] = frozenset()
    returns_tensor: bool = False

    @property
    def takes_tensors(self) -> bool:
        return any(map(TENSOR.search, self.parameters or ()))

    @property
    def short_name(self) -> str:
        """Its name without namespaces and template arguments."""
        return self.name.partition("<")[0].rpartition("::")[2]

    def __str__(self) -> str:
        return f"{self.name}{self.template}({'?' if self.parameters is None else ', '.join(self.parameters)})"


@dataclass(frozen=True)
class Contents:
    """A file, the backend that it is for, and its functions: a source's in order, a library's likeliest first."""

    path: Path
    backend: str
    functions: tuple[Function, ...]
    is_library: bool = False
    #: Whether it is OpenCL C that names something which PoCL lacks.
    needs_more_than_pocl: bool = False
