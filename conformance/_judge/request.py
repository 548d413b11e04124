"""What passes between pytest and the process that runs checks."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from kernelgate._declare.declared import Declared
from kernelgate._declare.kernel import Kernel
from kernelgate._judge.check import Finding, GateResult
from kernelgate._launch.harness import Harness, KernelNames
from kernelgate.receipts._progress import Status
from kernelgate.runners._api.device import Capability, DeviceInfo
from kernelgate.runners._chips.table import Chip
from kernelgate.runners._sources.sources import Source

LEAST_COMPILE_SECONDS = 120.0

#: Files, named from the folder that pytest started in. Each has its SHA-256, or None if it must not be there.
Pins = tuple[tuple[str, str | None], ...]


class Sibling(NamedTuple):
    """Another kernel that shares a source with the one being checked, and its target chips."""

    kernel: Kernel
    chips: tuple[Chip, ...]


@dataclass(frozen=True)
class Invocation:
    """How pytest was started, so that another can collect as it did."""

    args: tuple[str, ...] = ()
    folder: str = field(default_factory=os.getcwd)
    #: When it was, by the clock that stamps files.
    started: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Settings:
    """The options of a run that the worker needs."""

    seed: int
    devices: tuple[str, ...] = ()
    timeout: float = 30.0
    #: How long `--kg-deep` searches for each kernel, or None without it.
    deep_seconds: float | None = None
    #: This xdist worker's index on its host, which decides its device.
    worker_index: int = 0
    invocation: Invocation = field(default_factory=Invocation)
    #: Whether a collective's ranks may be more than the GPUs.
    shares_gpus: bool = False
    #: With `--kg-torchrun`, how many processes the job has.
    job_size: int | None = None
    #: Whether a failing check looks for a declaration under which it passes.
    advises: bool = True
    #: Whether it runs beside the first worker, and so must decline what could disturb that one.
    is_extra: bool = False

    @property
    def compile_timeout(self) -> float:
        """The seconds for work that may rightly take much longer than a launch, such as a compiler's."""
        return max(20 * self.timeout, LEAST_COMPILE_SECONDS)


@dataclass(frozen=True)
class Probe:
    """What came of opening a runner's device on a backend."""

    device: DeviceInfo | None = None
    index: int | None = None
    capabilities: frozenset[Capability] = frozenset()
    #: Why there is no device.
    unavailable: str | None = None
    #: Whether opening it crashed, so that a device may well be there.
    crashed: bool = False
    #: The indices of the devices that may take a kernel which this one lacks a feature for.
    spares: tuple[int, ...] = ()


@dataclass(frozen=True)
class Targets:
    """What a launch is checked against. It needs a device, or chips, or both."""

    has_device: bool = True
    chips: tuple[Chip, ...] = ()
    #: The project's setting for kernels that nothing launches: "list" or "error".
    unlaunched: str | None = None
    #: Whether a chip's control uses the image that we ship, in place of its source.
    prebuilt: bool = False


@dataclass(frozen=True)
class Mutation:
    """How a kernel is changed for one check, which then ends at its first finding and explains nothing."""

    #: Texts in place of files, by their real paths.
    files: tuple[tuple[Path, str], ...] = ()
    #: Values in place of fields of the declaration, such as `dims`.
    redeclared: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: The seconds that a launch may take, if those are fewer than the run allows.
    timeout: float = math.inf


@dataclass(frozen=True)
class Request:
    """One gate on one kernel."""

    gate: str
    backend: str
    variant: str = ""
    #: Whether this is a control or its baseline, which gets no more effort than a default run.
    is_control: bool = False
    #: The name of the control whose fault is planted in the kernel.
    fault: str | None = None
    saved_failure: str | None = None
    sanitized: bool = False
    #: Whether it may make launches that a right kernel need not survive. After a death, it is sent again without.
    allows_trials: bool = False
    #: In a torchrun job, what the other hosts must have too.
    job_files: Pins = ()
    #: The index of the device that takes it, if that is not the usual one.
    spare: int | None = None
    targets: Targets = field(default_factory=Targets)
    mutation: Mutation | None = None
    #: For a solution, the reference's digest, as it was traced where the solution is never imported.
    digest: str = ""

    @property
    def label(self) -> str:
        """What tells this check from the kernel's others of its gate and backend."""
        if not self.sanitized:
            return self.variant
        return f"{self.variant}-sanitized" if self.variant else "sanitized"


class Dependencies(Struct, kw_only=True):
    """What a check was seen to depend on, beyond what its declaration shows. Files are named by full paths."""

    #: For each source, what its `#include MACRO` lines expand to.
    macro_names: dict[str, set[str]] = {}
    #: The SHA-256 of each file that the project's code loaded, opened or had compiled.
    files: dict[str, str] = {}
    #: The files that it tried to open, and the matches of each pattern that it expanded.
    absent: set[str] = set()
    listed: dict[str, list[str]] = {}
    #: The version of each installed package that it may have called.
    packages: dict[str, str] = {}
    #: What could not be pinned, and what to do about it.
    unpinned: set[str] = set()

    def add(self, other: "Dependencies") -> None:
        for file, names in other.macro_names.items():
            self.macro_names.setdefault(file, set()).update(names)
        self.files |= other.files
        self.absent |= other.absent
        self.listed |= other.listed
        self.packages |= other.packages
        self.unpinned |= other.unpinned


@dataclass
class Behaviour:
    """What tells one mutant of a kernel from another, as far as one check shows."""

    #: A hash of the outputs of its small launches.
    outputs: str = ""
    #: A hash of the machine code that it launches, or "" if that cannot be read.
    code: str = ""
    #: The functions that it is seen to use, each by its file and its name.
    functions: KernelNames = field(default_factory=set)


@dataclass
class CheckReply:
    """A gate's result, and the code that it was about."""

    result: GateResult
    #: The SHA-256 of each file that was compiled or loaded, by path.
    files: dict[str, str] = field(default_factory=dict)
    #: The SHA-256 of each binary that a compiler gave, by name.
    images: dict[str, str] = field(default_factory=dict)
    #: The same for code in the process that any kernel may have called.
    libraries: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    #: What the worker printed meanwhile.
    output: str = ""
    must_restart: bool = False
    #: Whether the check could not start in this process, and can in a new one.
    needs_new_process: bool = False
    #: Libraries which that process must load first.
    preload: tuple[Path, ...] = ()
    #: The exception in a launcher, for `--pdb` to stop at.
    cause: BaseException | None = None
    dependencies: Dependencies = field(default_factory=Dependencies)
    #: Whether its finding is a fault of ours or of a runner's, and not the kernel's.
    is_own_failure: bool = False
    #: Whether the worker died or hung, so that the finding is all that is known.
    has_died: bool = False
    #: Whether it did so while it compiled or loaded code, or did other work that is no launch.
    died_at_work: bool = False
    #: Only for a request with a mutation.
    behaviour: Behaviour = field(default_factory=Behaviour)

    def add_code_of(self, harness: Harness) -> None:
        """Record the files that a harness compiled or loaded, and the binaries that they gave."""
        self.files |= harness.files()
        self.images |= harness.images()
        for source in harness.loaded_sources():
            names = {name for name in source.learned.macro_names if not os.path.isabs(name)}
            self.dependencies.macro_names.setdefault(str(source.path), set()).update(names)
            self.dependencies.unpinned.update(source.why_unpinnable())


class Checks(Protocol):
    """A `Checker` in this process, or a `Worker` that holds one."""

    def probe(self, runner: str, backend: str) -> Probe: ...

    def spare_for(self, runner: str, backend: str, sources: Sequence[Source]) -> Probe | None: ...

    def status(self) -> Status: ...

    def count_gpus(self, runner: str, backend: str) -> int: ...

    def compile_error(self, kernel: Kernel, backend: str, chips: Sequence[Chip]) -> Finding | None: ...

    def check(self, kernel: Declared, request: Request, siblings: Sequence[Sibling] = ()) -> CheckReply: ...
