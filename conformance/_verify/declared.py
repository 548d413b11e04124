"""Which kernels the working tree declares, as far as current receipts and a reading of its files can tell."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kernelgate._project.policy import Policy, lies_in
from kernelgate._project.waivers import Gap, Waivers
from kernelgate._verify.discovery import DeclaringFile, declaring_files
from kernelgate._verify.evidence import Evidence
from kernelgate._verify.problems import Problem, Question
from kernelgate._verify.receipt import file_of
from kernelgate._verify.remedies import run_missing
from kernelgate.receipts._format.contracts import Contract, DeclaredKernel

_MOST_NAMES = 3


@dataclass
class SeenKernel:
    """What any run saw of a kernel. Two machines may declare different backends and variants."""

    backends: list[str] = field(default_factory=list)
    variants: list[str] = field(default_factory=list)
    #: In both, None stands for all.
    gates: Sequence[str] | None = None
    chips: Sequence[str] | None = None
    #: Its backends, grouped by the source that they run. It is empty if no receipt has its contract.
    sources: list[tuple[str, ...]] = field(default_factory=list)

    def add(self, kernel: DeclaredKernel) -> None:
        self.backends = list(dict.fromkeys([*self.backends, *kernel.backends]))
        self.variants = list(dict.fromkeys([*self.variants, *(kernel.variants or [""])]))
        self.gates = kernel.gates if isinstance(kernel.gates, list) else None
        self.chips = kernel.chips if isinstance(kernel.chips, list) else None


def source_groups(contract: Contract) -> list[tuple[str, ...]]:
    """Group a kernel's backends by the code that they run. A framework's kernel or a library is one piece of code."""
    if contract.framework or contract.library:
        return [tuple(contract.options)]
    groups: dict[object, list[str]] = {}
    for backend in contract.options:
        texts = frozenset(source.file for source in contract.compiled if source.backend == backend)
        # Of ready images, only SPIR-V runs on two backends.
        groups.setdefault(texts or ("opencl" if backend == "xpu" else backend), []).append(backend)
    return list(map(tuple, groups.values()))


class DeclaredKernels:
    """The kernels in the files that a policy covers."""

    def __init__(self, policy: Policy, evidence: Evidence) -> None:
        self._policy = policy
        self._in_tree = {file: found for file, found in declaring_files(policy.root).items() if policy.covers(file)}
        #: The files that some run collected, and those of them that a valid receipt describes as they are today.
        self._collected: set[str] = set()
        self._current: set[str] = set()
        #: By FILE::NAME.
        self.kernels: dict[str, SeenKernel] = {}
        for receipt in evidence.by_receipt:
            if receipt.root is None:
                continue
            for declaration in receipt.declarations:
                file = receipt.relative_name(declaration.file, policy.root)
                if not policy.covers(file) or file.startswith(("/", "../")):
                    continue
                self._collected.add(file)
                if receipt.is_authentic and declaration.file in receipt.current_files:
                    self._current.add(file)
                    for kernel in declaration.kernels:
                        seen = self.kernels.setdefault(f"{file}::{kernel.name}", SeenKernel())
                        seen.add(kernel)
                        if contract := receipt.contracts.get(kernel.id):
                            seen.sources = list(dict.fromkeys([*seen.sources, *source_groups(contract)]))
        self._with_kernels = set(map(file_of, self.kernels))

    def unseen(self, waivers: Waivers) -> list[Problem]:
        """Return a problem for each declaring file or kernel that no current receipt knows, unless it is waived."""
        problems = []
        for file in sorted(self._in_tree.keys() | self._collected):
            for name, text in self._unseen_in(file, waivers):
                if not waivers.excuse(Gap(f"{file}::{name}")):
                    subject, remedy = f"{file}::{name}" if name else file, run_missing(self._policy.root, [file])
                    problems.append(Problem(Question.ENOUGH, subject, text, remedy=remedy))
        return problems

    def _unseen_in(self, file: str, waivers: Waivers) -> Iterator[tuple[str, str]]:
        """Yield the name of each unseen kernel with a message. The empty name stands for the whole file."""
        found = self._in_tree.get(file, DeclaringFile())
        if file not in self._collected:
            are_all_named = found.names and not found.has_unnamed
            if not (are_all_named and all(waivers.excuse(Gap(f"{file}::{name}")) for name in found.names)):
                yield "", f"{file} {_what_it_declares(found)}, and no receipt has a run of it"
        elif file not in self._current:
            if (self._policy.root / file).exists():
                yield "", f"no receipt that counts says what {file} declares now"
        elif found.declares:
            unseen = [name for name in dict.fromkeys(found.names) if f"{file}::{name}" not in self.kernels]
            for name in unseen:
                yield name, f"{file} declares {name}, which no run saw"
            if not unseen and file not in self._with_kernels:
                yield "", f"{file} declares kernels, and no run saw any"

    def empty_paths(self) -> Iterator[Problem]:
        """Yield a problem for each of the policy's paths that has no declaring file."""
        for path in self._policy.paths:
            if not any(lies_in(file, [path]) for file in (*self._in_tree, *self._collected)):
                where = "the project" if path == "." else f"{path}, which {self._policy.name or '--within'} names"
                yield Problem(Question.ENOUGH, path, f"no kernel is declared in {where}")


def _what_it_declares(found: DeclaringFile) -> str:
    if not found.declares:
        return "may declare kernels"
    if not found.names:
        return "declares kernels"
    more = " and more" if len(found.names) > _MOST_NAMES or found.has_unnamed else ""
    return f"declares {', '.join(found.names[:_MOST_NAMES])}{more}"
