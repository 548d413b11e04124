"""How a kernel's contract changed. A change that is not known to be harmless is a regression."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec import UNSET
from msgspec.structs import asdict

from kernelgate.receipts._compare.changes import Change, as_text, from_to, improvement, note, regression, shape_text
from kernelgate.receipts._format.contracts import Contract, DeclaredControl, DimRecord, KnownRecord, OpRecord, Range
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.math_flags import fast_math_flags, finite_math_flags, math_flags
from kernelgate.receipts._format.records import Maybe

_T = TypeVar("_T")

_EVERY_OPERAND = "*"
_ACCUMULATOR_BITS = {"f32": 24, "f16": 11, "bf16": 8, **{f"{bits}-bit": bits for bits in range(1, 25)}}
# For each option of an op, whether going from one value to another allows less. None stands for the default.
IS_TIGHTER: dict[str, Callable[[Any, Any], bool]] = {
    # bf16 has fewer bits than f16 and more range, so neither is the tighter.
    "matmul": lambda old, new: new is None or (new == "tf32" and old in ("f16", "bf16")),
    "flush_subnormals": lambda old, new: new is None,
    "fast_math": lambda old, new: new is None,
    "ties": lambda old, new: False,
    "output_bits": lambda old, new: new is None or (old is not None and new > old),
    "output_floor": lambda old, new: new is None or (old is not None and new < old),
}


def contract_changes(base: Contract, head: Contract) -> Iterator[Change]:
    """Yield the changes from one contract of a kernel to another."""
    yield from _field("op", base.op, head.op, _op)
    yield from _field("framework", base.framework, head.framework, _framework)
    if (base.library or None) != (head.library or None):
        yield note("library changed", from_to(base.library, head.library))
    # The receipt of an earlier release has no `covers`, and lists those files only in `files`.
    if head.library and base.covers and not head.covers and not set(base.covers) <= set(head.files):
        yield regression("dropped covers", ", ".join(base.covers))
    yield from _field("served", base.served, head.served, partial(_coverage, "shape", spell=shape_text))
    yield from _field("dims", base.dims, head.dims, _dims)
    yield from _field("domain", base.domain, head.domain, _domain)
    yield from _field("takes", base.takes, head.takes, _takes)
    yield from _field("inplace", base.inplace, head.inplace, _inplace)
    yield from _overwritten(base.overwritten or [], head.overwritten or [])
    yield from _field("batch_invariant", base.batch_invariant, head.batch_invariant, _batch_invariant)
    yield from _field("replaces", base.replaces, head.replaces, _replaces)
    yield from _field("variants", base.variants, head.variants, _variants)
    yield from _field("gates", base.gates, head.gates, partial(_coverage, "gate"))
    if base.verifier and base.verifier != head.verifier:
        yield _unjudged("verifier", base.verifier, head.verifier)
    yield from _known(base.known, head.known)
    yield from _controls(base.controls, head.controls)
    yield from _options(base.options, head.options)
    yield from _newly_finite(base, head)
    yield from _field("chips", base.chips, head.chips or [], partial(_coverage, "chip"))
    yield from _files(base, head)


def unknown_field_changes(base: Json, head: Json) -> Iterator[Change]:
    """Yield a regression for each changed field that only a later release knows, from two contracts' raw JSON."""
    for prefix, known, old, new in (
        ("", Contract.__struct_fields__, base, head),
        ("op.", OpRecord.__struct_fields__, base.get("op", {}), head.get("op", {})),
    ):
        for key in old:
            if key not in known and old[key] != new.get(key):
                yield _unjudged(f"{prefix}{key}", old[key], new.get(key))


def new_contract(contract: Contract) -> Iterator[Change]:
    """Yield a note with what a new kernel allows itself beyond its op's defaults, and its known findings."""
    allowed: dict[str, object] = {}
    if op := contract.op:
        allowed = {"accum": None if op.accum == "f32" else op.accum, "rounds": op.rounds, "may_round": op.may_round}
        allowed |= op.options or {}
    allowed["domain"] = contract.domain
    allowed["options"] = math_flags(contract.options)
    yield note("new kernel", ", ".join(f"{name}={as_text(value)}" for name, value in allowed.items() if value))
    yield from _known([], contract.known)


def _field(
    name: str, old: Maybe[_T], new: Maybe[_T], compare: Callable[[_T, _T], Iterable[Change]]
) -> Iterable[Change]:
    """Compare a field that a contract may lack. If the base lacks it, nothing was promised."""
    if old is UNSET or old == new:
        return []
    if new is UNSET:
        return [] if old is None else [_unjudged(name, old, new)]
    return compare(old, new)


def _unjudged(name: str, old: object, new: object) -> Change:
    """Report a change that may or may not be harmless, as a regression."""
    return regression("contract changed", f"{name}: {from_to(old, new)}")


def _only_in(these: Iterable[_T], those: Sequence[_T]) -> list[_T]:
    return [each for each in these if each not in those]


def _differing_keys(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _coverage(noun: str, old: list[_T], new: list[_T], spell: Callable[[_T], str] = str) -> Iterator[Change]:
    """Compare two lists in which each entry is one more thing that is checked."""
    yield from (regression(f"dropped {noun}", spell(each)) for each in _only_in(old, new))
    yield from (improvement(f"new {noun}", spell(each)) for each in _only_in(new, old))


def _controls(old: list[DeclaredControl], new: list[DeclaredControl]) -> Iterator[Change]:
    """Compare controls by their gates and reasons, so that one may be renamed."""
    gone, added = _only_in(old, new), _only_in(new, old)
    for control in list(gone):
        if renamed := [each for each in added if (each.gate, each.reason) == (control.gate, control.reason)]:
            gone.remove(control)
            added.remove(renamed[0])
    return _coverage("control", gone, added, lambda control: f"{control.name} ({control.gate}, {control.reason})")


def _variants(old: list[str], new: list[str]) -> Iterator[Change]:
    """Compare variants such as "block_64-warps_4". One is kept if a new one has its values, and perhaps more."""

    def parts(variant: str) -> dict[str, str]:
        return dict(part.rpartition("_")[::2] for part in variant.split("-"))

    old_names, new_names = (dict.fromkeys(name for each in side for name in parts(each)) for side in (old, new))
    pairs = zip(_only_in(old_names, list(new_names)), _only_in(new_names, list(old_names)), strict=False)
    # Two names with the same first word may be one name with two values, as "mode_fast_path" and "mode_slow_path" are.
    renamed = {was: now for was, now in pairs if was.partition("_")[0] != now.partition("_")[0]}
    kept = [parts(each).items() for each in new]
    for variant in _only_in(old, new):
        wanted = {renamed.get(name, name): value for name, value in parts(variant).items()}
        if not any(wanted.items() <= each for each in kept):
            yield regression("dropped variant", variant)
    yield from (improvement("new variant", each) for each in _only_in(new, old))


def _op(old: OpRecord, new: OpRecord) -> Iterator[Change]:
    is_same_formula = old.formula == new.formula or (old.all_rounded and old.all_rounded == new.all_rounded)
    if old.name != new.name and not is_same_formula:
        yield regression("op changed", from_to(old.name, new.name))
        return
    option_changes = [*_rounding(old, new), *_types_and_parameters(old, new)]
    yield from option_changes
    yield from _op_options(old.options or {}, new.options or {})
    if old.accum != new.accum:
        was, now = _ACCUMULATOR_BITS.get(old.accum), _ACCUMULATOR_BITS.get(new.accum)
        if was and now and now > was:
            yield improvement("wider accumulator", from_to(old.accum, new.accum))
        else:
            yield regression("narrower accumulator", from_to(old.accum, new.accum))
    if not is_same_formula:
        # The hash covers rounding points, types and parameters. Only in a user's op can an edit hide behind those.
        step = from_to(old.formula[:12], new.formula[:12])
        if old.builtin and new.builtin and not option_changes:
            yield note("built-in formula revised", step)
        elif not option_changes or (old.all_rounded and new.all_rounded):
            yield regression("formula changed", step)
        elif not new.builtin:
            yield regression("formula changed", f"{step}, perhaps only through its options")


def _op_options(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[Change]:
    for name in _differing_keys(old, new):
        was, now = old.get(name), new.get(name)
        try:
            is_tighter = IS_TIGHTER[name](was, now)
        except (KeyError, TypeError):
            # Only a later release knows this option, or this value.
            is_tighter = False
        step = f"{name}: {from_to(was, now)}"
        yield improvement("tighter option", step) if is_tighter else regression("option changed", step)


def _types_and_parameters(old: OpRecord, new: OpRecord) -> Iterator[Change]:
    for name in _differing_keys(old.dtypes, new.dtypes):
        yield regression("type changed", f"{name}: {from_to(old.dtypes.get(name), new.dtypes.get(name))}")
    for name in _differing_keys(old.parameters, new.parameters):
        # A later release may give a built-in op one more parameter. If that matters, the formula shows it.
        if name in old.parameters or old.formula != new.formula:
            step = from_to(old.parameters.get(name), new.parameters.get(name))
            yield regression("parameter changed", f"{name}: {step}")


def _rounding(old: OpRecord, new: OpRecord) -> Iterator[Change]:
    old_points, new_points = old.rounds + old.may_round, new.rounds + new.may_round
    for point in _only_in(new.rounds, old_points):
        yield regression("new rounding point", point)
    for point in _only_in(new.may_round, old.may_round):
        yield regression("new optional rounding point", point)
    for point in _only_in(old_points, new_points):
        yield improvement("rounding point removed", point)
    for point in _only_in(old.may_round, new.may_round):
        if point in new.rounds:
            yield improvement("rounding point no longer optional", point)


def _known(old: list[KnownRecord], new: list[KnownRecord]) -> Iterator[Change]:
    yield from (regression("new known finding", entry) for entry in _uncovered(new, old))
    yield from (improvement("known finding removed", entry) for entry in _uncovered(old, new))


def _uncovered(these: list[KnownRecord], those: list[KnownRecord]) -> Iterator[str]:
    """Describe each of these known findings that none of those covers."""
    for entry in these:
        backends = [other.backend for other in those if (other.gate, other.reason) == (entry.gate, entry.reason)]
        if entry.backend not in backends and None not in backends:
            why = f" ({entry.note})" if entry.note else ""
            yield f"{entry.reason} in {entry.gate} on {entry.backend or 'every backend'}{why}"


def _ends(domain: Range) -> tuple[float, float]:
    """Return a range's two ends. What is no range gets NaN, so that nothing counts as wider than it."""
    try:
        low, high = map(float, domain)
    except ValueError:
        return math.nan, math.nan
    return low, high


def _domain(old: dict[str, Range], new: dict[str, Range]) -> Iterator[Change]:
    for name in _differing_keys(old, new):
        (was_low, was_high), (low, high) = _ends(old.get(name, [])), _ends(new.get(name, []))
        before, after = f"[{was_low:.9g}, {was_high:.9g}]", f"[{low:.9g}, {high:.9g}]"
        if name not in new:
            yield improvement("domain removed", name)
        elif name not in old:
            yield regression("new domain", f"{name} in {after}")
        elif low <= was_low and high >= was_high:
            yield improvement("wider domain", f"{name}: {before} -> {after}")
        else:
            yield regression("narrower domain", f"{name}: {before} -> {after}")


def _dims(old: dict[str, DimRecord], new: dict[str, DimRecord]) -> Iterator[Change]:
    for dim in _differing_keys(old, new):
        if dim not in new:
            yield regression("coarser dims", f"{dim} now takes only its served sizes")
        elif dim not in old:
            yield improvement("finer dims", f"{dim} now takes other sizes too")
        else:
            was, now = asdict(old[dim]), asdict(new[dim])
            steps = ", ".join(f"{key} {from_to(was[key], now[key])}" for key in _differing_keys(was, now))
            if _loses_sizes(old[dim], new[dim]):
                yield regression("coarser dims", f"{dim}: {steps}")
            elif _loses_sizes(new[dim], old[dim]):
                yield improvement("finer dims", f"{dim}: {steps}")
            else:
                yield note("dims changed", f"{dim}: {steps}")


def _loses_sizes(old: DimRecord, new: DimRecord) -> bool:
    skips_sizes = (old.step or 1) % (new.step or 1) != 0
    return skips_sizes or new.min > old.min or bool(old.tile and not new.tile)


def _takes(old: dict[str, list[str]], new: dict[str, list[str]]) -> Iterator[Change]:
    def pairs(takes: dict[str, list[str]]) -> list[str]:
        return [f"{name} {layout}" for name, layouts in takes.items() for layout in layouts]

    for_all = new.get(_EVERY_OPERAND, [])
    still_taken = {name: [each for each in layouts if each in for_all] for name, layouts in old.items()}
    return _coverage("takes", _only_in(pairs(old), _only_in(pairs(still_taken), pairs(new))), pairs(new))


def _inplace(old: dict[str, str], new: dict[str, str]) -> Iterator[Change]:
    for name, source in _only_in(old.items(), list(new.items())):
        yield regression("dropped inplace", f"{name} over {source}")
    for name, source in _only_in(new.items(), list(old.items())):
        yield note("new inplace", f"{name} over {source}")


def _overwritten(old: list[str], new: list[str]) -> Iterator[Change]:
    yield from (regression("new overwritten", name) for name in _only_in(new, old))
    yield from (improvement("dropped overwritten", name) for name in _only_in(old, new))


def _batch_invariant(old: bool, new: bool) -> Iterator[Change]:
    yield improvement("new batch_invariant") if new else regression("dropped batch_invariant")


def _replaces(old: str | None, new: str | None) -> Iterator[Change]:
    return _coverage("replaces", [old] if old else [], [new] if new else [])


def _framework(old: str | None, new: str | None) -> Iterator[Change]:
    yield note("framework changed", from_to(old, new))


def _options(old: dict[str, list[str]], new: dict[str, list[str]]) -> Iterator[Change]:
    """Compare the compiler options, and with them the backends that the kernel is declared for."""
    for backend in _differing_keys(old, new):
        if backend not in new:
            yield regression("dropped backend", backend)
            continue
        before, after = old.get(backend, []), new[backend]
        if backend not in old:
            yield improvement("new backend", backend)
        changes = list(_flag_changes(before, after, backend))
        yield from changes
        if backend in old and not changes:
            yield note("options changed", f"{backend}: {from_to(before, after)}")


def _flag_changes(before: list[str], after: list[str], backend: str) -> Iterator[Change]:
    """Compare the flags that change what a kernel is held to. A new one of both kinds is reported once."""
    reported: list[str] = []
    for kind, flags_in in (("fast-math", fast_math_flags), ("finite-math", finite_math_flags)):
        old, new = flags_in(before), flags_in(after)
        if added := _only_in(new, old + reported):
            reported += added
            yield regression(f"new {kind} option", f"{' '.join(added)} on {backend}")
        elif old and not new:
            yield improvement(f"{kind} option removed", f"{' '.join(old)} on {backend}")


def _newly_finite(base: Contract, head: Contract) -> Iterator[Change]:
    """Report a finite-math flag that now turns gate 1 off, since what overrode the flag has been removed."""
    for backend, options in head.options.items():
        if flags := finite_math_flags(options):
            lost = [name for name, ends in (base.domain or {}).items() if math.inf in map(abs, _ends(ends))]
            lost = _only_in(lost, list(head.domain or {}))
            if lost or (_expects_gate_1(base, backend) and not _expects_gate_1(head, backend)):
                yield regression("new domain", f"{flags[0]} now means finite inputs on {backend}")


def _expects_gate_1(contract: Contract, backend: str) -> bool:
    known = [entry.gate for entry in contract.known if entry.backend in (None, backend)]
    return "gate1" in (*known, *(control.gate for control in contract.controls))


def _files(base: Contract, head: Contract) -> Iterator[Change]:
    """Report the files that are no longer pinned.

    A source's headers and a library's dependencies come and go with the code, which is itself pinned.
    A framework's kernel has nothing but `covers=`, so there it is a regression to pin fewer.
    """
    # What a run is seen to read comes and goes with the code too.
    declared = ([name for name in each.files if name not in (each.observed or ())] for each in (base, head))
    lost, gained = (_only_in(names, other.files) for names, other in zip(declared, (head, base), strict=True))
    has_only_covers = base.framework and not head.library
    if has_only_covers and len(lost) > len(gained):
        yield regression("no longer pins", ", ".join(lost))
    elif lost:
        yield note("no longer pins", ", ".join(lost))
