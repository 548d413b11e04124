"""What `--require` and a policy ask for: gates, on backends or on chips."""

from collections.abc import Iterable
from dataclasses import dataclass

from kernelgate._catalog import GATE_SPELLINGS, GATES
from kernelgate._project.settings import InputError
from kernelgate.runners._registry import BACKENDS


@dataclass(frozen=True)
class Requirement:
    """Requires each gate on each backend and chip. If it names neither, one backend of each kernel will do."""

    gates: tuple[str, ...] = tuple(GATES)
    backends: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()

    @property
    def targets(self) -> tuple[str, ...]:
        return (*self.backends, *self.chips)

    def __str__(self) -> str:
        return f"{list_gates(self.gates)} on {', '.join(self.targets) or 'one backend of each kernel'}"


def on_named_targets(main: Requirement, others: Iterable[Requirement]) -> Requirement:
    """If `main` names no backend or chip, give it those of each other requirement that has all its gates."""
    if main.targets:
        return main
    naming = [each for each in others if set(each.gates) >= set(main.gates)]
    backends = tuple(dict.fromkeys(name for each in naming for name in each.backends))
    return Requirement(main.gates, backends, tuple(dict.fromkeys(name for each in naming for name in each.chips)))


def requirements_in(texts: Iterable[str], origin: str) -> list[Requirement]:
    """Parse requirements.

    Each term with colons, such as gate5:sm_80, is one requirement. All the plain words together make one more.
    """
    terms = [term.strip() for text in texts for term in text.split(",")]
    groups = [[term for term in terms if ":" not in term], *(term.split(":") for term in terms if ":" in term)]
    if not all(word.strip() for words in groups for word in words):
        raise InputError(f"{origin}: an empty word is no backend, gate or chip")
    return [_requirement([word.strip() for word in words]) for words in groups if words]


def _requirement(words: list[str]) -> Requirement:
    """Sort words into gates, backends and chips. Only the project's table can confirm that the rest are chips."""
    return Requirement(
        gates=tuple(sorted({GATE_SPELLINGS[word] for word in words if word in GATE_SPELLINGS})) or tuple(GATES),
        backends=tuple(backend for backend in BACKENDS if backend in words),
        chips=tuple(dict.fromkeys(word for word in words if word not in GATE_SPELLINGS and word not in BACKENDS)),
    )


def gate_marker(gate: object, origin: str) -> str:
    """Return the marker of a gate that a user named. `origin` says where, for the `InputError`."""
    if str(gate) not in GATE_SPELLINGS:
        names = ", ".join(each.name for each in GATES.values())
        raise InputError(f"{origin}: there is no gate {gate!r}; there are 1 to 5, gate1 to gate5, and {names}")
    return GATE_SPELLINGS[str(gate)]


def backend_name(backend: object, origin: str) -> str:
    """Return a backend that a user named. `origin` says where, for the `InputError`."""
    if backend not in BACKENDS:
        raise InputError(f"{origin}: there is no backend {backend!r}; there are {', '.join(BACKENDS)}")
    return str(backend)


def list_gates(gates: Iterable[str]) -> str:
    """List gates for a message."""
    distinct = sorted(set(gates))
    return "all five gates" if distinct == list(GATES) else ", ".join(distinct)
