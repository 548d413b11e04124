"""Where and how a run was made, as labels and values."""

from collections import Counter
from collections.abc import Iterator

from kernelgate.receipts._compare.changes import as_text
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.predicate import GatesPredicate, IdentityPredicate, Predicate
from kernelgate.receipts._format.statement import Statement

_TIMINGS = ("timeout", "deep_seconds")


def facts_of(statement: Statement) -> list[tuple[str, str]]:
    """Return each label with its value. A label may repeat, and one with no value is left out."""
    predicate = statement.predicate
    particular = _devices(predicate) if isinstance(predicate, GatesPredicate) else _inputs(statement)
    return [(name, value) for name, value in (*particular, *_common_facts(statement)) if value]


def _devices(predicate: Predicate) -> Iterator[tuple[str, str]]:
    backends = Counter(device.backend for device in predicate.devices)
    for device in predicate.devices:
        # Only where a backend has several do checks need an id to tell them apart.
        label = device.id if device.id and backends[device.backend] > 1 else device.backend
        parts = dict.fromkeys(part for part in (device.name, device.driver, device.compiler) if part)
        yield "device", f"{label}: {'; '.join(parts)}"


def _inputs(statement: Statement) -> Iterator[tuple[str, str]]:
    """Yield what a checker other than the gates was given. Its verdict is of that alone."""
    predicate = statement.predicate
    if not isinstance(predicate, IdentityPredicate):
        yield "compared", ", ".join(subject.name for subject in statement.subjects)
        return
    sides = [(side.kind, side.name, (side.commit or "")[:12]) for side in predicate.compared.values()]
    yield "compared", " with ".join(" ".join(filter(None, words)) for words in sides)
    yield "compilers", ", ".join(predicate.compilers)
    yield from (("note", note) for note in predicate.notes)


def _common_facts(statement: Statement) -> Iterator[tuple[str, str]]:
    predicate = statement.predicate
    if git := predicate.git:
        yield "commit", f"{git.commit:.12}, with uncommitted changes" if git.dirty else git.commit[:12]
    yield "started", f"{predicate.started}, for {predicate.seconds} s"
    if isinstance(predicate, GatesPredicate):
        yield "seed", str(predicate.seed)
    if not isinstance(predicate, IdentityPredicate):
        # From the raw JSON, so that a later release's options are shown too.
        yield "selection", "; ".join(_options(statement.json["predicate"].get("selection", {})))
    yield "checker", f"{predicate.checker}, kernelgate {predicate.tool.version}"


def _options(selection: Json) -> Iterator[str]:
    for name, value in selection.items():
        if not value or name in _TIMINGS or value == ["."]:
            continue
        if value is True:
            yield name
        elif isinstance(value, list):
            yield f"{name} {', '.join(map(as_text, value))}"
        else:
            yield f"{name} {as_text(value)}"
