"""The records of a whole run: the in-toto predicate of each checker, and the subjects."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct

from kernelgate.receipts._format.contracts import Contract, Declaration, KernelRecord
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.outcomes import Verdict
from kernelgate.receipts._format.records import Maybe, Sha256
from kernelgate.receipts._format.rows import CheckRow, ControlRow

#: The one kind of problem that leaves a run incomplete. Any other fails it.
MODULE_SKIPPED = "module-skipped"


class SubjectDigest(Struct, kw_only=True):
    sha256: Sha256


class SubjectAnnotations(Struct, kw_only=True):
    """A `declaration` or a `source` is compared with the tree, and a `dump` if it is there.

    There are also `external`, `image` and others.
    """

    kind: str


class Subject(Struct, kw_only=True):
    """A file or an image that the run depends on."""

    name: str
    digest: SubjectDigest
    annotations: SubjectAnnotations

    @property
    def kind(self) -> str:
        return self.annotations.kind


class Digests(Struct, kw_only=True):
    """`receipt` is of the statement's RFC 8785 form, without that field. `results` is of the sorted results alone."""

    results: Sha256
    receipt: Sha256


class Tool(Struct, kw_only=True):
    name: str
    version: str


class GitState(Struct, kw_only=True):
    commit: str
    dirty: bool


class DeviceRecord(Struct, kw_only=True):
    """A device that ran checks. Its `id` is BACKEND:INDEX@HOST, and hosts are numbered from 1.

    `chip` is the target that its code is compiled for, or null if the device does not tell.
    """

    backend: str
    runner: str
    name: str
    driver: Maybe[str] = UNSET
    compiler: Maybe[str] = UNSET
    max_threads: Maybe[int] = UNSET
    max_shared_bytes: Maybe[int] = UNSET
    has_unmapped_pages: Maybe[bool] = UNSET
    chip: Maybe[str | None] = UNSET
    multiprocessors: Maybe[int | None] = UNSET
    index: Maybe[int] = UNSET
    id: Maybe[str] = UNSET

    @property
    def target(self) -> str | None:
        """The chip that its code is compiled for, if it tells."""
        if self.chip is not UNSET:
            return self.chip
        # A receipt with no such key has it only at the end of this text, as in "NVRTC 13.0 for sm_90".
        _, separator, chip = (self.compiler or "").rpartition(" for ")
        return chip if separator else None


class UnusedBackend(Struct, kw_only=True):
    backend: str
    why: str


class RunProblem(Struct, kw_only=True):
    """Something that went wrong outside any check, such as a collection error or an interruption."""

    kind: str
    message: str


class Predicate(Struct, kw_only=True):
    """What every checker records.

    `checker` is "gates", or the command that wrote the receipt. `gates` has the gates' names, by marker.
    """

    version: Literal[1]
    verdict: Verdict
    digests: Digests
    checker: str
    tool: Tool
    started: Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
    seconds: float
    git: GitState | None
    devices: list[DeviceRecord]
    not_run: list[UnusedBackend]
    problems: list[RunProblem]
    gates: dict[str, str] = {}
    kernels: Sequence[KernelRecord]
    checks: list[CheckRow]
    controls: list[ControlRow]

    def device_of(self, check: CheckRow) -> DeviceRecord | None:
        """Return the device that ran a check."""
        wanted = (check.backend, check.runner, check.device)
        return next((each for each in self.devices if (each.backend, each.runner, each.id) == wanted), None)

    def target_of(self, check: CheckRow) -> str | None:
        """Return the chip that a check ran on. PyTorch does not name it, so ask any runner that used that device."""
        device = self.device_of(check)
        alike = (each for each in self.devices if device and (each.backend, each.name) == (device.backend, device.name))
        return next((each.target for each in alike if each.target), None)

    def kernel_titles(self) -> dict[str, str]:
        """Return what to call each kernel, by its id: its name, or the id where two share a name."""
        names = {check.kernel: check.kernel for check in self.checks}
        names |= {kernel.id: kernel.name for kernel in self.kernels}
        uses = Counter(names.values())
        return {key: name if name and uses[name] == 1 else key for key, name in names.items()}

    def contracts(self) -> dict[str, Contract]:
        """Return each kernel's contract, by its id. Only the gates have any."""
        return {}

    def declared_kernels(self) -> dict[str, str]:
        """Return the name of each kernel that was collected, selected or not, by its id. Only the gates have any."""
        return {}


class Selection(Struct, kw_only=True):
    """The options that chose a run's checks. `changed` is the commit that --kg-changed compared with."""

    paths: list[str]
    markers: str
    keywords: str
    backends: list[str]
    deep: bool = False
    devices: list[str]
    timeout: Maybe[float] = UNSET
    deep_seconds: Maybe[float] = UNSET
    changed: Maybe[str] = UNSET

    @property
    def is_narrowed(self) -> bool:
        """Whether it may have left out some kernels of a file that it collected."""
        return bool(self.keywords or self.markers) or any("::" in path for path in self.paths)


class Shard(Struct, kw_only=True):
    """One part of a run that --kg-shard split. The hashes are of the whole run's checks, and of its files."""

    index: Annotated[int, Meta(ge=1)]
    count: Annotated[int, Meta(ge=1)]
    plan: Sha256
    sources: Sha256

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


class PolicyRecord(Struct, kw_only=True):
    """The project's policy during the run, for `diff`. `verify` never takes it from here."""

    table: Json
    signers: list[str]


class GatesPredicate(Predicate, kw_only=True):
    """What a run of the gates records.

    `folder` is pytest's root folder, from the top of the repository. Files are named relative to it.
    """

    kernels: Sequence[Contract]
    seed: Annotated[int, Meta(extra_json_schema={"minimum": 0})]
    selection: Selection
    shard: Maybe[Shard] = UNSET
    folder: Maybe[str] = UNSET
    declarations: Maybe[list[Declaration]] = UNSET
    policy: Maybe[PolicyRecord | None] = UNSET

    def contracts(self) -> dict[str, Contract]:
        return {contract.id: contract for contract in self.kernels}

    def declared_kernels(self) -> dict[str, str]:
        return {kernel.id: kernel.name for declaration in self.declarations or () for kernel in declaration.kernels}


class ComparedSide(Struct, kw_only=True):
    """The base or the head of a comparison: an image, a folder, a revision or a baseline."""

    kind: str
    name: str
    commit: str | None


class ImagePair(Struct, kw_only=True):
    base: Sha256
    head: Sha256


class EqualCode(Struct, kw_only=True):
    """The images of a kernel that hold equal code for one chip, by name."""

    backend: str
    chip: str
    compiler: str
    options: list[str]
    images: dict[str, ImagePair]


class IdentityLink(Struct, kw_only=True):
    """What carries a kernel's results from the sources in `base` to those in `head`.

    `untouched` has the backends whose sources are the same in both.
    """

    kernel: str
    base: dict[str, Sha256]
    head: dict[str, Sha256]
    untouched: list[str]
    equal: list[EqualCode]


class IdentityPredicate(Predicate, kw_only=True):
    """What `kernelgate identity` records."""

    compared: dict[str, ComparedSide] = {}
    compilers: list[str] = []
    notes: list[str] = []
    links: list[IdentityLink] = []


class CommandPredicate(Predicate, kw_only=True):
    """What any other command records, such as `dumps` or `fabric`. `selection` has its options."""

    selection: Json = {}


#: By `checker`. Any other has a `CommandPredicate`.
PREDICATES: dict[str, type[Predicate]] = {"gates": GatesPredicate, "identity": IdentityPredicate}
