"""Hold what every rank got from one call to what the ranks sent."""

from collections.abc import Sequence

import numpy as np

from kernelgate._gates.bits import shown
from kernelgate._gates.judge import holds_poison
from kernelgate._gates.trial import Finding
from kernelgate._ranks.live.crew import grouped
from kernelgate._ranks.live.payloads import Payload
from kernelgate.references._collectives import fold, sums_in_any_order, values_of
from kernelgate.references._formats import BF16, F16, Array, Format, with_precision
from kernelgate.references._ops.collectives import CollectiveOp

# With fewer elements, a row could match another rank's by chance.
_LEAST_TO_NAME_A_SLOT = 8
_WIRE_FORMATS = (BF16, F16, with_precision(11))


class Judge:
    """Only where it `names_widths`, as in gate 4, does a narrow sum get a reason of its own."""

    def __init__(self, op: CollectiveOp, *, names_widths: bool = False) -> None:
        self._op = op
        self._format = op.outputs["y"].format
        self._adds_floats = op.reduction == "sum" and self._format.is_float
        self._names_widths = names_widths

    def findings(
        self, payload: Payload, peers: Sequence[int], outputs: Sequence[Array], poison_word: int | None
    ) -> list[Finding]:
        is_shared = self._op.name in ("all_reduce", "all_gather")
        found = []
        for rank, output in enumerate(outputs):
            if is_shared and rank > 0 and np.array_equal(output, outputs[0]):
                continue
            for row, got in enumerate(np.atleast_2d(output)):
                source = {"all_gather": row, "reduce_scatter": rank, "exchange": peers[rank]}.get(self._op.name, 0)
                name = f"rank {rank}'s y[{f'{row},' * (output.ndim > 1)}{{}}]"
                found += self._row_findings(payload, source, got, name, poison_word)
        return found + (self._disagreement(outputs) if self._op.name == "all_reduce" else [])

    def admits(self, terms: Array, got: Array, accumulator: Format | None = None) -> Array:
        """Whether each element is right for what the ranks sent to it."""
        format, reduction = self._format, self._op.reduction
        if reduction is None or not format.is_float:
            return np.asarray(got == (fold(terms, format, reduction) if reduction else terms[0]))
        values = self._values(got)
        if self._adds_floats:
            return sums_in_any_order(terms, format, accumulator or self._op.accum).hold(values)
        # Libraries differ on whether a NaN wins, and on which zero does.
        is_best = (values == self._values(fold(terms, format, reduction))) & (terms == got).any(0)
        return np.asarray(is_best | np.isnan(values) & np.isnan(self._values(terms)).any(0))

    def first_unlike(self, ours: Array, theirs: Array) -> tuple[int, ...] | None:
        """Where bits differ. A reduction's NaNs are all alike, since two operands may meet either way round."""
        unlike = ours != theirs
        if self._op.reduction and self._format.is_float and unlike.any():
            first, second = self._values(ours), self._values(theirs)
            unlike &= ~(np.isnan(first) & np.isnan(second)) & (self._adds_floats | (first != second))
        return tuple(map(int, np.unravel_index(np.argmax(unlike), unlike.shape))) if unlike.any() else None

    def show(self, bits: Array) -> str:
        element = np.reshape(bits, 1)
        if not self._format.is_float:
            return str(element.view(self._format.dtype)[0])
        return f"{self._text(self._values(element)[0])} ({int(element[0]):#x})"

    def _text(self, value: float) -> str:
        if value == 0:
            return "-0" if np.signbit(value) else "0"
        return repr(float(value)) if self._format.dtype.itemsize == 8 and np.isfinite(value) else shown(float(value))

    def _values(self, bits: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return values_of(bits, self._format).astype(np.float64)

    def _terms(self, payload: Payload, source: int) -> Array:
        """By rank, what goes into one row of an output. `source` is a rank, or for a reduce-scatter, a row of x."""
        return payload.bits[:, source] if self._op.reduction else payload.bits[source]

    def _row_findings(self, payload: Payload, source: int, row: Array, name: str, word: int | None) -> list[Finding]:
        period, judged = payload.bits.shape[2], row[:0]
        for start in range(0, row.size, period):
            got = row[start : start + period]
            if np.array_equal(got, judged):
                continue
            terms = self._terms(payload, source)[:, : got.size]
            right = self.admits(terms, got)
            # Where NaN is right, a NaN that was there before the call is not, unless a rank sent it.
            unwritten = holds_poison(got, word) & (~right | self._adds_floats & np.isnan(self._values(got)))
            wrong = ~right | unwritten & ~(terms == got).any(0) & (not payload.is_special)
            if wrong.any():
                at = int(np.argmax(wrong))
                reason, summary, more = self._diagnosis(payload, source, got, wrong, at, bool(unwritten[at]))
                line = f"{name.format(start + at)} is {self.show(got[at])}; it must be {self._wanted(terms[:, at])}"
                sent = [f"the ranks sent {', '.join(map(self.show, terms[:, at]))}"] * bool(self._op.reduction)
                return [Finding(reason, summary, "y", [line, *sent, *more])]
            judged = got
        return []

    def _wanted(self, terms: Array) -> str:
        format, reduction, column = self._format, self._op.reduction, terms[:, None]
        if not self._adds_floats:
            return self.show(fold(column, format, reduction) if reduction else column[0])
        sums = sums_in_any_order(column, format, self._op.accum)
        low, high = (
            self._text(-0.0 if sums.zero_is_negative[0] and not end[0] else end[0]) for end in (sums.low, sums.high)
        )
        return low if low == high else f"{low} to {high}"

    def _diagnosis(
        self, payload: Payload, source: int, got: Array, wrong: Array, at: int, is_unwritten: bool
    ) -> tuple[str, str, list[str]]:
        terms = self._terms(payload, source)[:, : got.size]
        if is_unwritten:
            return "unwritten", "y is not written everywhere", []
        if payload.is_special:
            advice = ["a sum that starts from +0 loses it; start from the first rank's x"]
            return (
                "payload-changed",
                f"a payload of {payload.label} does not arrive",
                advice * (payload.label == "-0" and self._adds_floats),
            )
        others = range(payload.bits.shape[1 if self._op.reduction else 0]) if got.size >= _LEAST_TO_NAME_A_SLOT else ()
        for other in others:
            if other != source and self.admits(self._terms(payload, other)[:, : got.size], got).all():
                whose = "the result for rank" if self._op.reduction else "the x of rank"
                return "wrong-slot", "a shard is in the wrong place", [f"that row holds {whose} {other}, not {source}"]
        if self._format.is_float:
            value, wanted = self._values(got[at : at + 1])[0], self._wanted(terms[:, at])
            if np.isnan(value) != wanted.startswith("NaN"):
                return (
                    ("nan-invented", "y is NaN and must not be", [])
                    if np.isnan(value)
                    else ("nan-dropped", "y must be NaN and is not", [])
                )
            if np.isinf(value) or "Inf" in wanted:
                return "wrong-infinity", "y has the wrong infinity, or none", []
            if narrow := self._narrowing(terms[:, wrong], got[wrong]):
                reason, summary, line = narrow
                return (reason if self._names_widths else "wrong-value"), summary, [line]
        return "wrong-value", "y does not follow from what the ranks sent", []

    def _narrowing(self, terms: Array, got: Array) -> tuple[str, str, str] | None:
        """The narrower arithmetic that explains every wrong element, if one does."""
        format, accum = self._format, self._op.accum
        if self._adds_floats and accum is not format and self.admits(terms, got, format).all():
            summary = f"the sum is rounded to {format.name} at each hop; {accum.name} keeps {accum.precision} bits"
            return "narrow-sum", summary, f'if that is intended, declare accum="{format.name}"'
        for wire in (wire for wire in _WIRE_FORMATS if wire.precision < format.precision):
            rounded = wire.round(self._values(terms)).astype(format.dtype).view(terms.dtype)
            if self.admits(rounded, got).all():
                return (
                    "narrow-operand",
                    f"x is rounded to {wire.precision} bits on its way",
                    f"{format.name} keeps {format.precision}",
                )
        return None

    def _disagreement(self, outputs: Sequence[Array]) -> list[Finding]:
        for output in outputs[1:]:
            if index := self.first_unlike(outputs[0], output):
                held = grouped([f"got {self.show(each[index])}" for each in outputs])
                lines = [f"at y[{index[0]}], {'; '.join(held)}", "every rank must add in the same order"]
                return [
                    Finding("ranks-differ", "the ranks do not hold the same bits", "y", lines[: 1 + self._adds_floats])
                ]
        return []
