"""Whether the receipts together are enough: every declared kernel, through every gate that is required of it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

from kernelgate._project.policy import Policy
from kernelgate._project.requirements import Requirement, list_gates
from kernelgate._project.waivers import Gap, Waivers
from kernelgate._verify.declared import DeclaredKernels, SeenKernel
from kernelgate._verify.evidence import Cell, Evidence, Result
from kernelgate._verify.problems import Problem, Question
from kernelgate._verify.receipt import file_of, kernel_name
from kernelgate._verify.remedies import run_missing
from kernelgate.receipts._format.outcomes import ACCEPTED, INCONCLUSIVE, Outcome
from kernelgate.receipts._format.rows import LIMITS_GATE
from kernelgate.receipts._text import counted

# How a receipt starts the name of a file outside the project.
_EXTERNAL_PREFIX = ".../"
# A longer list of kernels is counted too.
_FEW_KERNELS = 3


class Target(NamedTuple):
    """Where a gate is required: a backend, or one of its chips. `architecture` is what compilers call that chip."""

    backend: str
    chip: str | None = None
    architecture: str | None = None

    def __str__(self) -> str:
        return self.chip or self.backend


class State(Enum):
    """How a required check stands. It is blocked when a receipt has it, but that receipt has a problem."""

    COVERED = auto()
    WAIVED = auto()
    BLOCKED = auto()
    MISSING = auto()


class _Needs(NamedTuple):
    """The gates that a kernel needs on each target, and those that it needs on one of several backends."""

    by_target: dict[Target, set[str]]
    on_one_of: dict[tuple[str, ...], set[str]]


class _Lack(NamedTuple):
    """Gates that no receipt has. `where` is what a message calls the target."""

    gates: tuple[str, ...]
    where: str
    backend: str


class Coverage:
    """What the receipts lack together. `chips` has the target for each chip's name in the requirements."""

    def __init__(
        self,
        policy: Policy,
        requirements: Sequence[Requirement],
        chips: Mapping[str, Target],
        evidence: Evidence,
        waivers: Waivers,
    ) -> None:
        self._policy = policy
        self._requirements = requirements
        self._chips = chips
        self._evidence = evidence
        self._waivers = waivers
        self._declared = DeclaredKernels(policy, evidence)
        self._kernels = self._declared.kernels
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        #: Whether the receipts say what each declaring file declares, but for those that are waived.
        self.knows_all_kernels = False
        #: The required checks, by state.
        self.counts: Counter[State] = Counter()

    @property
    def kernel_count(self) -> int:
        return len(self._kernels)

    def check(self) -> None:
        """Fill in `problems`, `notes` and `counts`."""
        unseen = self._declared.unseen(self._waivers)
        self.knows_all_kernels = not unseen
        self.problems += [*unseen, *self._declared.empty_paths()]
        if unseen and not self._policy.name and self._policy.paths == (".",):
            self.notes.append("--within, or a policy's paths, can leave out files that are not meant to be run")
        needs = {key: self._needs(kernel) for key, kernel in self._kernels.items()}
        self._check_required(needs)
        self._check_targets_are_used(needs)
        if not self.counts[State.COVERED] and not self.counts[State.BLOCKED] and not self.problems:
            self.problems.append(Problem(Question.ENOUGH, "nothing", "no receipt has a check that was asked for"))
        self.problems += self._external_files()
        for waiver, why in self._waivers.stale(knows_all_kernels=not unseen):
            self.problems.append(Problem(Question.ENOUGH, str(waiver), f"the waiver for {waiver} is stale: {why}"))
        self.notes += self._waivers.in_use()

    def _needs(self, kernel: SeenKernel) -> _Needs:
        """Add up what each requirement asks of a kernel. None of them takes anything away."""
        needs = _Needs({}, {})
        every_backend = tuple(kernel.backends) or ("any backend",)
        for requirement in self._requirements:
            gates = {gate for gate in requirement.gates if kernel.gates is None or gate in kernel.gates}
            chips = [self._chips[name] for name in requirement.chips if _is_declared_for(kernel, self._chips[name])]
            backends = set(requirement.backends).intersection(kernel.backends) - {chip.backend for chip in chips}
            for target in (*chips, *map(Target, sorted(backends))):
                needs.by_target.setdefault(target, set()).update(gates)
            if requirement == self._policy.main and not chips and not backends:
                for group in kernel.sources or [every_backend]:
                    needs.on_one_of.setdefault(group, set()).update(gates)
            elif not requirement.targets:
                needs.on_one_of.setdefault(every_backend, set()).update(gates)
        # A kernel for none of the named targets still needs every gate that is required anywhere.
        for asked in (self._requirements, self._policy.requirements):
            named = {name for requirement in asked for name in requirement.targets}
            if not any(self._is_named(target, named) for target in needs.by_target):
                required = {gate for requirement in asked for gate in requirement.gates}
                needs.on_one_of.setdefault(every_backend, set()).update(required.intersection(kernel.gates or required))
        return needs

    def _is_named(self, target: Target, named: set[str]) -> bool:
        return target.backend in named or any(self._chips.get(name) == target for name in named)

    def _check_required(self, needs: Mapping[str, _Needs]) -> None:
        """Count the required checks by state, and add a problem for each set of gates that is missing on a target."""
        name_counts = Counter(map(kernel_name, self._kernels))
        missing: dict[_Lack, list[tuple[str, str]]] = {}
        for key, kernel in self._kernels.items():
            title = kernel_name(key) if name_counts[kernel_name(key)] == 1 else key
            for variant in kernel.variants:
                for target, where, gates in self._targets(key, variant, needs[key]):
                    states = {gate: self._state(Cell(key, variant, gate, target.backend), target) for gate in gates}
                    self.counts.update(states.values())
                    if lacking := [gate for gate, state in states.items() if state is State.MISSING]:
                        lack = _Lack(tuple(sorted(lacking)), where, target.backend)
                        missing.setdefault(lack, []).append((file_of(key), f"{title} {variant}".strip()))
        for lack, kernels in missing.items():
            files, names = zip(*kernels, strict=True)
            what = f"{list_gates(lack.gates)} on {lack.where}"
            count = f"{len(names)} kernels: " if len(names) > _FEW_KERNELS else ""
            remedy = run_missing(self._policy.root, files, lack.backend, lack.gates)
            self.problems.append(Problem(Question.ENOUGH, what, f"no run of {what} for {count}", names, remedy=remedy))
        groups = ((group, self._kernels[key].backends) for key in needs for group in needs[key].on_one_of)
        if missing and any(len(group) < len(backends) for group, backends in groups):
            self.notes.append("with no backend named, each source must have run; a policy's `backends` can name some")

    def _targets(self, key: str, variant: str, needs: _Needs) -> Iterator[tuple[Target, str, set[str]]]:
        """Yield each target of a variant, with what a message calls it and the gates that it needs.

        The gates that one of several backends may have go to the one that comes nearest to having them.
        """
        gates = dict(needs.by_target)
        names = {target: str(target) for target in gates}
        for backends, wanted in needs.on_one_of.items():
            if not wanted:
                continue
            scores = {each: (*self._nearness(key, variant, each, wanted), Target(each) in gates) for each in backends}
            best = max(backends, key=lambda backend: scores[backend])
            gates[Target(best)] = gates.get(Target(best), set()) | wanted
            names[Target(best)] = best if any(scores[best]) else " or ".join(backends)
        for target, name in names.items():
            yield target, name, gates[target]

    def _nearness(self, key: str, variant: str, backend: str, gates: set[str]) -> tuple[int, int]:
        """Score a backend: by its gates that are covered, and then by those that were run or are waived."""
        runs = [self._evidence.by_cell.get(Cell(key, variant, gate, backend), []) for gate in gates]
        covered = sum(any(result.is_valid and result.is_accepted for result in results) for results in runs)
        accounted_for = sum(1 for results in runs if results)
        if covered < len(runs):
            gaps = [Gap(key, Outcome.NOT_RUN, gate, backend, None, variant) for gate in gates]
            accounted_for += sum(1 for gap in gaps if self._waivers.matching(gap))
        return covered, accounted_for

    def _state(self, cell: Cell, target: Target) -> State:
        results = [result for result in self._evidence.by_cell.get(cell, ()) if _is_about(result, target)]
        if accepted := [result for result in results if result.is_valid and _is_accepted_on(result, target)]:
            needs_waiver = all(result.is_waived and not result.on_chip(target.chip) for result in accepted)
            return State.WAIVED if needs_waiver else State.COVERED
        outcomes = {(result.on_chip(target.chip) or result.check).outcome for result in results} or {Outcome.NOT_RUN}
        gaps = [Gap(cell.kernel, outcome, cell.gate, cell.backend, target.chip, cell.variant) for outcome in outcomes]
        if outcomes.issubset(INCONCLUSIVE) and any(map(self._waivers.excuse, gaps)):
            return State.WAIVED
        # What blocks a check is reported with its receipt.
        return State.BLOCKED if any(result.receipt.problems for result in results) else State.MISSING

    def _check_targets_are_used(self, needs: Mapping[str, _Needs]) -> None:
        """Add a problem for each required backend or chip that no kernel is declared for."""
        if not needs:
            return
        kernel_counts: Counter[str] = Counter()
        for each in needs.values():
            kernel_counts.update({name for target in each.by_target for name in (target.backend, str(target))})
        required = []
        for requirement in self._requirements:
            required += [*requirement.backends, *(str(self._chips[chip]) for chip in requirement.chips)]
        for name in dict.fromkeys(required):
            if not kernel_counts[name]:
                text = f"{name} is required, and no kernel is declared for it"
                self.problems.append(Problem(Question.ENOUGH, name, text))
            elif others := len(needs) - kernel_counts[name]:
                self.notes.append(f"not declared for {name}: {others} of {counted(len(needs), 'kernel')}")

    def _external_files(self) -> Iterator[Problem]:
        """Yield a problem for each file outside the project that a kernel depends on, unless the policy allows it."""
        users: dict[str, list[str]] = {}
        for receipt, results in self._evidence.by_receipt.items():
            external = {name for name, _ in receipt.subjects("external")}
            for result in results:
                kernel = receipt.kernels.get(result.check.kernel)
                if external and kernel and result.cell.kernel in self._kernels:
                    for name in external.intersection(kernel.files):
                        kernels = users.setdefault(name.removeprefix(_EXTERNAL_PREFIX), [])
                        kernels.append(kernel_name(result.cell.kernel))
        for name, kernels in sorted(users.items()):
            if not any(fnmatchcase(name, pattern) for pattern in self._policy.external):
                before = f"{name} lay outside the project, so it cannot be compared for "
                after = "; see `external` in the policy"
                yield Problem(Question.ENOUGH, name, before, list(dict.fromkeys(kernels)), after)


def _is_declared_for(kernel: SeenKernel, chip: Target) -> bool:
    # A declaration that names its gates is a `kg.valid`, which has no chips.
    if chip.backend not in kernel.backends or kernel.gates is not None:
        return False
    return kernel.chips is None or chip.chip in kernel.chips


def _is_about(result: Result, target: Target) -> bool:
    """Return whether a result speaks for a target. Only gate 5 speaks for chips that it did not run on."""
    check = result.check
    if target.chip is None:
        return True
    if check.gate == LIMITS_GATE and (target.chip in result.chips or check.outcome == Outcome.NOT_APPLICABLE):
        return True
    return result.receipt.predicate.target_of(check) == target.architecture


def _is_accepted_on(result: Result, target: Target) -> bool:
    on_chip = result.on_chip(target.chip)
    if on_chip is None:
        return result.is_accepted
    is_known_failure = on_chip.outcome == Outcome.FAIL and result.check.outcome == Outcome.KNOWN
    return on_chip.outcome in ACCEPTED or is_known_failure
