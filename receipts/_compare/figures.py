"""How the figures of one check moved: errors, margins, and what its launches ask of each chip."""

from collections.abc import Collection, Iterator
from statistics import fmean

from kernelgate.receipts._compare.changes import Change, from_to, improvement, note, regression
from kernelgate.receipts._format.digest import Json
from kernelgate.receipts._format.metrics import ChipResult, FunctionUsage, Metrics, RaceState
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._format.rows import CheckRow

# An error has grown if it rose by the large step, or doubled and rose by the small one. Both are shares of the error
# bound. Less is ignored, since reordering a right kernel's arithmetic moves its error a little.
_LARGE_STEP = 0.1
_SMALL_STEP = 0.03
# The rise in the share of unjudged outputs that counts as a regression.
_UNJUDGED_STEP = 0.01
_NEAR_LIMIT = 0.9
# A check that failed may have stopped early, so its figures cannot be compared.
_RAN_TO_THE_END = (Outcome.PASS, Outcome.KNOWN, Outcome.UNPROVEN)


def figure_changes(
    base: CheckRow, head: CheckRow, *, has_same_inputs: bool, undeclared_chips: Collection[str]
) -> Iterator[Change]:
    """Yield the changes in one check's figures. `undeclared_chips` left the contract, and are reported with that."""
    old, new = base.metrics, head.metrics
    yield from _functions(old.functions, new.functions, "")
    yield from _chips(old.chips, new.chips)
    for chip in old.chips:
        if chip not in new.chips and chip not in undeclared_chips:
            yield regression("dropped chip", chip)
    yield from _contents(old, new)
    if head.is_unpinned and not base.is_unpinned:
        yield regression("no source or binary is pinned any more")
    yield from _pytorch(base.facts or {}, head.facts or {})
    if base.outcome in _RAN_TO_THE_END and head.outcome in _RAN_TO_THE_END:
        if old.regrouped == new.regrouped:
            yield from _errors(old, new, has_same_inputs)
            yield from _margins(old, new)
        else:
            # Errors and margins are then shares of other bounds.
            what = "the bounds of the formula as written"
            yield (
                regression("error grew", f"past {what}") if new.regrouped else improvement("error shrank", f"to {what}")
            )
        yield from _coverage(old, new)


def _pytorch(old: Json, new: Json) -> Iterator[Change]:
    """Compare the switches that a PyTorch kernel ran under, and the device kernels that it ran."""
    was, now = _mapping(old.get("switches")), _mapping(new.get("switches"))
    # An earlier release recorded fewer switches, so compare those in both. "others" omits those at their defaults.
    pairs = {name: (was[name], now[name]) for name in was if name in now}
    was, now = map(_mapping, pairs.pop("others", (None, None)))
    pairs |= {name: (was.get(name, "default"), now.get(name, "default")) for name in was | now}
    for name, (before, after) in pairs.items():
        if before != after:
            yield regression("switch changed", f"{name}: {from_to(before, after)}")
    ran, runs = old.get("kernels"), new.get("kernels")
    if isinstance(ran, list) and isinstance(runs, list) and ran != runs:
        gone, added = [name for name in ran if name not in runs], [name for name in runs if name not in ran]
        yield note("other device kernels ran", from_to(gone or None, added or None))


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _contents(old: Metrics, new: Metrics) -> Iterator[Change]:
    """Compare what gate 5 found in a kernel's files."""
    if old.modules is not None and new.modules is not None:
        yield from (regression("dropped module", name) for name in old.modules if name not in new.modules)
    for file, names in new.unlaunched.items():
        if added := [name for name in names if name not in old.unlaunched.get(file, [])]:
            yield note("no declaration launches", f"{', '.join(added)} in {file}")


def _grew(old: float, new: float) -> bool:
    step = round(new - old, 6)
    return step >= _LARGE_STEP or (step >= _SMALL_STEP and new >= 2 * old)


def _errors(old: Metrics, new: Metrics, has_same_inputs: bool) -> Iterator[Change]:
    before, after = _errors_by_case(old), _errors_by_case(new)
    common = [case for case in after if case in before]
    was, now = old.worst_ratio, new.worst_ratio
    if common and before.keys() != after.keys():
        # Trying more shapes finds a larger error in the same kernel.
        was, now = max(before[case] for case in common), max(after[case] for case in common)
    if was is not None and now is not None and _grew(was, now):
        yield regression("error grew", _error_step(was, now))
        return
    if common and has_same_inputs:
        # The worst error hides growth at other shapes. At any one of them, a single rounding can make it jump.
        mean_was, mean_now = fmean(before[case] for case in common), fmean(after[case] for case in common)
        if _grew(mean_was, mean_now):
            most = max(common, key=lambda case: after[case] - before[case])
            yield regression("error grew", f"{_error_step(mean_was, mean_now)} on average over shapes, most in {most}")
            return
    if was is not None and now is not None and was != now:
        step = _error_step(was, now)
        yield improvement("error shrank", step) if _grew(now, was) else note("error moved", step)


def _errors_by_case(metrics: Metrics) -> dict[str, float]:
    return {
        f"{output} at {shape}": ratio for output, ratios in metrics.errors.items() for shape, ratio in ratios.items()
    }


def _error_step(was: float, now: float) -> str:
    return f"{was:.3g} -> {now:.3g} of its error bound"


def _margins(old: Metrics, new: Metrics) -> Iterator[Change]:
    for output, margins in old.margins.items():
        for accumulator, was in margins.items():
            now = new.margins.get(output, {}).get(accumulator)
            if now is None:
                yield regression("margin is gone", f"{output} against {accumulator} sums: it was {was:g}")
            elif now != was:
                step = f"{output} against {accumulator} sums: {was:g} -> {now:g}"
                yield regression("margin shrank", step) if now < was else improvement("margin grew", step)
    for output, had in old.bits.items():
        has = new.bits.get(output, had)
        if has != had:
            step = f"{output}: {had} -> {has}"
            yield regression("sum keeps fewer bits", step) if has < had else improvement("sum keeps more bits", step)


def _coverage(old: Metrics, new: Metrics) -> Iterator[Change]:
    if old.race_check == RaceState.COMPLETE and new.lacks_race_check:
        yield regression("races no longer fully checked", new.race_gap)
    if new.refused > old.refused:
        yield regression("more shapes refused", f"{old.refused} -> {new.refused}")
    elif new.refused < old.refused:
        yield improvement("fewer shapes refused", f"{old.refused} -> {new.refused}")
    was, now = old.unjudged / (old.outputs or 1), new.unjudged / (new.outputs or 1)
    if now - was >= _UNJUDGED_STEP:
        yield regression("more outputs not judged", f"{was:.1%} -> {now:.1%}")


def _chips(old: dict[str, ChipResult], new: dict[str, ChipResult]) -> Iterator[Change]:
    for chip, after in new.items():
        before = old.get(chip)
        if after.outcome == Outcome.PASS:
            if before and before.outcome != Outcome.PASS:
                yield improvement("chip now passes", f"{chip}: {before.outcome} -> {after.outcome}")
        elif before is None or before.outcome != after.outcome:
            was = before.outcome if before else "new"
            yield regression("chip's verdict changed", f"{chip}: {was} -> {after.outcome}: {after.detail}")
        if before:
            yield from _functions(before.functions, after.functions, f" on {chip}")


def _functions(old: dict[str, FunctionUsage], new: dict[str, FunctionUsage], on_chip: str) -> Iterator[Change]:
    gone = [name for name in old if name not in new]
    added = [name for name in new if name not in old]
    # A new name, or new template arguments, must not hide growth.
    old_names = {added[0]: gone[0]} if len(gone) == len(added) == 1 else {}
    for name, usage in new.items():
        if before := old.get(old_names.get(name, name)):
            yield from _usage(before, usage, f"{name}{on_chip}")
        elif old and usage.spill_bytes:
            yield regression("new function spills", f"{name}{on_chip}: {usage.spill_bytes} bytes")


def _usage(old: FunctionUsage, new: FunctionUsage, where: str) -> Iterator[Change]:
    for was, now, unit, grew, shrank in (
        (old.registers, new.registers, "", regression("registers grew"), improvement("registers shrank")),
        (old.spill_bytes, new.spill_bytes, " bytes", regression("spills grew"), improvement("spills shrank")),
        (old.shared_bytes, new.shared_bytes, " bytes", note("shared memory grew"), note("shared memory shrank")),
        (old.threads, new.threads, "", note("more threads"), note("fewer threads")),
    ):
        if was is not None and now is not None and was != now:
            kind = grew if now > was else shrank
            yield Change(kind.level, kind.what, f"{where}: {was} -> {now}{unit}")
    if old.occupancy is not None and new.occupancy is not None and old.occupancy != new.occupancy:
        step = f"{where}: {old.occupancy:.0%} -> {new.occupancy:.0%}"
        yield (
            regression("occupancy fell", step) if new.occupancy < old.occupancy else improvement("occupancy rose", step)
        )
    if old.nearest and new.nearest:
        used, uses = old.nearest.share, new.nearest.share
        if used is not None and uses is not None and uses > used and uses >= _NEAR_LIMIT:
            step = f"{where}: {used:.0%} -> {uses:.0%} of the nearest limit, {new.nearest.rule}"
            yield regression("headroom shrank", step)
