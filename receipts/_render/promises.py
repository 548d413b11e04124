"""What each kernel's declaration promises, in a line. A pass means no more than that."""

from collections.abc import Collection, Iterator

from kernelgate.receipts._compare.changes import as_text, shape_text
from kernelgate.receipts._format.contracts import Contract, DimRecord, OpRecord
from kernelgate.receipts._format.math_flags import math_flags
from kernelgate.receipts._format.predicate import Predicate
from kernelgate.receipts._text import abridged, counted

_MOST_SHAPES = 2
_MOST_DOMAINS = 3


def promise_lines(predicate: Predicate) -> Iterator[str]:
    """Yield a line for each kernel that has an op."""
    refused: dict[str, set[str]] = {}
    for check in predicate.checks:
        refused.setdefault(check.kernel, set()).update(check.metrics.refused_shapes)
    titles = predicate.kernel_titles()
    for key, contract in predicate.contracts().items():
        if contract.op:
            # Shapes come last, since a long line is cut at its end.
            parts = [_op(contract.op), *_allowances(contract, contract.op), *_shapes(contract, refused.get(key, ()))]
            yield f"{titles[key]}: {'; '.join(parts)}"


def _op(op: OpRecord) -> str:
    return f"{op.name} in {', '.join(dict.fromkeys(op.dtypes.values()))}"


def _allowances(contract: Contract, op: OpRecord) -> Iterator[str]:
    """Yield what allows the kernel more error, or spares it some inputs."""
    if op.accum != "f32":
        yield f"accum={op.accum}"
    yield from (f"{name}={as_text(value)}" for name, value in (op.options or {}).items())
    if points := [*op.rounds, *op.may_round]:
        yield f"rounds at {', '.join(points)}"
    if flags := math_flags(contract.options):
        yield f"built with {' '.join(flags)}"
    if contract.domain:
        ranges = (f"{name} in [{', '.join(map(as_text, ends))}]" for name, ends in contract.domain.items())
        yield f"only {abridged(ranges, _MOST_DOMAINS)}"


def _shapes(contract: Contract, refused: Collection[str]) -> Iterator[str]:
    served = [shape_text(shape) for shape in contract.served or []]
    if any(served):
        yield f"serves {abridged(served, _MOST_SHAPES)}"
    varied = [_varied(name, rule) for name, rule in (contract.dims or {}).items()]
    yield f"varies {', '.join(varied)}" if varied else "no other shapes"
    if refused:
        yield f"refuses {counted(len(refused), 'edge shape')}, such as {min(refused)}"


def _varied(name: str, rule: DimRecord) -> str:
    limits = [f"from {rule.min}"] * (rule.min != rule.step) + [f"in steps of {rule.step}"] * (rule.step != 1)
    return f"{name} ({' '.join(limits)})" if limits else name
