"""The words for a wrong element: what it holds, where, by how much, and the smallest case that shows the same."""

import math
from collections.abc import Mapping

import numpy as np

from kernelgate._failures.reproducer import add_reproducer
from kernelgate._failures.shrink import Failure
from kernelgate._failures.witnesses import FailureMode, ModeFinder
from kernelgate._inputs.cases import Case
from kernelgate._inputs.rows import DEFAULT_TILE, TILE_POSITIONS
from kernelgate._judge.bitwise import element_name, shown
from kernelgate._judge.check import CheckContext, Finding
from kernelgate._judge.compare import Mismatch
from kernelgate._judge.samples import FINITE
from kernelgate._launch.launches import Conditions
from kernelgate.receipts._text import counted_with_commas
from kernelgate.references._formats import F32, Array, Format

_SUMMARIES = {
    "unwritten": "{} is not written everywhere",
    "nan-dropped": "{} drops a NaN",
    "nan-invented": "{} is NaN where it must not be",
    "wrong-infinity": "{} is wrong about an infinity",
    "wrong-value": "{} is outside its interval",
}
_MILLION = 1e6
# A count of more ulps than this tells a reader less than the difference does.
_MOST_ULPS = 1000


def describe(context: CheckContext, case: Case, mismatch: Mismatch) -> Finding:
    """Return the finding for a mismatch: the wrong element, and the patterns of its inputs. It launches nothing."""
    used = case.input_set.op.inputs_of(mismatch.output)
    labels = {name: label for name, label in case.labels(_position(case, mismatch)).items() if name in used}
    lines = [f"at {context.kernel.describe(case.shape)}, {_symptom(mismatch)}"]
    if labels:
        held = (f"{name} holds {label}{_domain_remark(context, name)}" for name, label in labels.items())
        lines.append("inputs there: " + "; ".join(held))
    is_tiled = any(rule.tile for rule in context.kernel.dims.values())
    if not is_tiled and any(label.endswith(tuple(TILE_POSITIONS)) for label in labels.values()):
        lines.append(f"no tile is declared, so one is taken to have {DEFAULT_TILE} elements")
    if mismatch.reason == "unwritten" and context.harness.takes_returned_outputs:
        lines.append(f"a launcher that names {mismatch.output} must fill it; what it returns is then not read")
    return Finding(mismatch.reason, _SUMMARIES[mismatch.reason].format(mismatch.output), mismatch.output, lines)


def _domain_remark(context: CheckContext, name: str) -> str:
    """Return a remark if a narrow domain may have made an input's values smaller than its pattern's label says."""
    format, domain = context.kernel.op.inputs[name].format, context.kernel.domain.get(name)
    return ", moved into its domain" if domain and (domain[0] > format.lowest or domain[1] < format.largest) else ""


def add_mismatch_reproducer(
    context: CheckContext,
    finding: Finding,
    case: Case,
    mismatch: Mismatch,
    outputs: Mapping[str, Array],
    conditions: Conditions,
    mode: FailureMode | None = None,
) -> None:
    """Shrink a mismatch's case within its failure `mode`, and save it. This launches, so `outputs` must be copies."""
    op, name = context.kernel.op, mismatch.output

    def is_alike(other: FailureMode) -> bool:
        if mode is None:
            return other.reason == mismatch.reason
        # Only labels tell gate 4's values from extreme ones, and a shrunk case has none.
        kind = {each for each in other.kind if mode.is_gross or each[1] not in FINITE}
        return other.reason == mode.reason and kind <= mode.kind and other.is_gross >= mode.is_gross

    def probe(smaller: Case) -> Failure | None:
        result = context.harness.run(smaller.stored, smaller.shape, conditions)
        expected = op.expect(smaller.input_set.values, smaller.shape, context.error_bounds)
        wrong = ModeFinder(context, smaller.input_set, op.outputs[name], expected[name]).of(smaller, result)
        again = next((each.mismatch for each in wrong if is_alike(each.mode)), None)
        if again is None:
            return None
        arrays = result.kept().outputs
        for output, intervals in expected.items():
            arrays[f"{output}.low"], arrays[f"{output}.high"] = intervals.ends
        return Failure(smaller, _symptom(again), _position(smaller, again), arrays)

    add_reproducer(context, finding, Failure(case, _symptom(mismatch), _position(case, mismatch), outputs), probe)


def _position(case: Case, mismatch: Mismatch) -> dict[str, int]:
    """Return the wrong element's index along each of its dimensions."""
    return dict(zip(case.input_set.op.outputs[mismatch.output].dims, mismatch.index, strict=True))


def _symptom(mismatch: Mismatch) -> str:
    """Say what the wrong element holds, what it should, and how far apart those are."""
    format = mismatch.expected.roundings[-1]
    low, high = (end.item() for end in mismatch.expected.ends)
    allowed = f"{shown(low, format)} to {shown(high, format)}" if low < high else shown(low, format)
    if mismatch.expected.nan[0] and not math.isnan(low):
        allowed += " or NaN"
    element = element_name(mismatch.output, mismatch.index)
    if mismatch.reason == "unwritten":
        return f"{element} holds what it held before the launch; a correct kernel stores {allowed}"
    distance = f" ({words})" if (words := _distance(mismatch, low, high)) else ""
    return f"{element} is {shown(mismatch.stored, format)}; a correct kernel stores {allowed}{distance}"


def _distance(mismatch: Mismatch, low: float, high: float) -> str:
    """Give an error in ulps or as a difference, and also in error bounds if any error is allowed."""
    stored, roundings = mismatch.stored, mismatch.expected.roundings
    format, nearest = roundings[-1], min(max(stored, low), high)
    if mismatch.reason != "wrong-value" or not math.isfinite(nearest):
        return ""
    if nearest == stored:
        return f"it is no {roundings[0].name} value"
    if not format.is_float:
        return f"off by {abs(int(stored) - int(nearest)):,}"
    count = abs(_ordinal(stored, format) - _ordinal(nearest, format))
    ulps = counted_with_commas(count, f"{format.name} ulp")
    if count > _MOST_ULPS:
        words = f"off by {abs(stored - nearest):.3g}"
    else:
        words = f"{ulps} outside" if low < high else f"off by {ulps}"
    if not math.isfinite(mismatch.ratio):
        return f"{words}; on these inputs the result must be exact"
    bounds = f"{_figure(mismatch.ratio)} error bounds from the exact value"
    # The bounds are fp32's, so one ulp of a narrower type is very many of them.
    return f"{words}; {bounds}" if roundings[0] is F32 else f"{words}; before rounding to {roundings[0].name}, {bounds}"


def _ordinal(value: float, format: Format) -> int:
    """Return how many values of a format lie between zero and this one, with its sign."""
    spacing = float(format.spacing(np.array(value)))
    binades = round(math.log2(spacing / format.smallest))
    return int(math.copysign(abs(value) / spacing + binades * 2 ** (format.precision - 1), value))


def _figure(ratio: float) -> str:
    if ratio > _MILLION:
        return "over a million"
    # A wrong output's error must not round to 1, which looks right.
    return f"{max(ratio, 1.01):.3g}" if ratio < 100 else f"{round(ratio):,}"
