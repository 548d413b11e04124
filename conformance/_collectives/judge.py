"""Check every rank's output of one call against what the ranks sent, and name the likely cause of an error."""

from collections.abc import Sequence

import numpy as np

from kernelgate._collectives.elements import ElementRules
from kernelgate._collectives.payloads import Payload
from kernelgate._collectives.rank_group import ranks_by_state
from kernelgate._judge.check import Finding
from kernelgate._judge.compare import holds_poison
from kernelgate.references._formats import BF16, F16, Array
from kernelgate.references._ops.collectives import CollectiveOp

# With fewer elements, a row could match another rank's by chance.
_LEAST_TO_NAME_A_SLOT = 8


class Judge:
    """The judge of one op's outputs. A narrow sum gets a reason of its own only with `reports_narrowing`, in gate 4."""

    def __init__(self, op: CollectiveOp, *, reports_narrowing: bool = False) -> None:
        self._op = op
        self._elements = ElementRules(op)
        self._reports_narrowing = reports_narrowing

    def findings(
        self, payload: Payload, peers: Sequence[int], outputs: Sequence[Array], poison_word: int | None
    ) -> list[Finding]:
        """Return a finding for each wrong row of each rank's output, and one if an all-reduce's ranks disagree."""
        is_shared = self._op.name in ("all_reduce", "all_gather")
        found = []
        for rank, output in enumerate(outputs):
            if is_shared and rank > 0 and np.array_equal(output, outputs[0]):
                continue
            for row, got in enumerate(np.atleast_2d(output)):
                source = {"all_gather": row, "reduce_scatter": rank, "exchange": peers[rank]}.get(self._op.name, 0)
                opening = f"rank {rank}'s y[{row}," if output.ndim > 1 else f"rank {rank}'s y["
                found.append(self._in_row(payload, source, got, opening, poison_word))
        # Where some rank is wrong, that is why they differ.
        if self._op.name == "all_reduce" and all(each is None or each.reason == "zero-sign" for each in found):
            found.append(self._disagreement(outputs))
        return [finding for finding in found if finding]

    def _terms(self, payload: Payload, source: int, length: int) -> Array:
        """Return what goes into one row of an output. `source` is a rank, or in a reduction, a row of x."""
        return payload.bits[:, source, :length] if self._op.reduction else payload.bits[source, :, :length]

    def _in_row(self, payload: Payload, source: int, row: Array, opening: str, word: int | None) -> Finding | None:
        """Return a finding for a row's first wrong element. `opening` starts its name, and `word` is the poison."""
        elements, period, judged = self._elements, payload.bits.shape[2], row[:0]
        for start in range(0, row.size, period):
            got = row[start : start + period]
            # The input repeats, so a period that equals the last one is right too.
            if np.array_equal(got, judged):
                continue
            terms, is_poison = self._terms(payload, source, got.size), holds_poison(got, word)
            wrong = ~elements.admits(terms, got)
            if elements.format.is_float and not payload.is_special:
                # Where NaN is right, the NaN that was there before the call is not.
                wrong |= is_poison & np.isnan(elements.values(got))
            if wrong.any():
                # A zero's sign is reported last, so that a known `zero-sign` hides no other error.
                not_by_sign = wrong & ~elements.has_other_zero(terms, got) if elements.format.is_float else wrong
                at = int(np.argmax(not_by_sign if not_by_sign.any() else wrong))
                unwritten = Finding("unwritten", "y is not written everywhere", "y")
                finding = unwritten if is_poison[at] else self._cause(payload, source, got, not_by_sign)
                right = elements.show_right(terms[:, at])
                lines = [f"{opening}{start + at}] is {elements.show(got[at])}; it must be {right}"]
                if self._op.reduction:
                    lines.append(f"the ranks sent {', '.join(map(elements.show, terms[:, at]))}")
                finding.lines[:0] = lines
                return finding
            judged = got
        return None

    def _cause(self, payload: Payload, source: int, got: Array, wrong: Array) -> Finding:
        """Name the likely cause of the `wrong` elements. If there are none, only a zero's sign is wrong."""
        if not wrong.any():
            advice = "a sum that starts from +0 loses -0; start from the first rank's x"
            return Finding(
                "zero-sign", "a zero arrives with the other sign", "y", [advice] if self._op.adds_floats else []
            )
        if payload.is_special:
            return Finding("payload-changed", f"a payload of {payload.label} does not arrive", "y")
        found = self._wrong_slot(payload, source, got)
        if self._elements.format.is_float:
            terms = self._terms(payload, source, got.size)[:, wrong]
            found = found or self._wrong_class(terms[:, 0], got[wrong][:1]) or self._narrowing(terms, got[wrong])
        return found or Finding("wrong-value", "y does not follow from what the ranks sent", "y")

    def _wrong_slot(self, payload: Payload, source: int, got: Array) -> Finding | None:
        """Return a finding if the row would be right in another slot."""
        if got.size < _LEAST_TO_NAME_A_SLOT:
            return None
        for other in range(payload.bits.shape[1 if self._op.reduction else 0]):
            if self._elements.admits(self._terms(payload, other, got.size), got).all():
                whose = "the result for rank" if self._op.reduction else "the x of rank"
                line = f"that row holds {whose} {other}, not {source}"
                return Finding("wrong-slot", "a shard is in the wrong place", "y", [line])
        return None

    def _wrong_class(self, terms: Array, got: Array) -> Finding | None:
        """Return a finding if one wrong element, or its right value, is NaN or infinite."""
        value, (low, high) = self._elements.values(got)[0], self._elements.bounds(terms)
        if np.isnan(value) and not np.isnan(low):
            return Finding("nan-invented", "y is NaN and must not be", "y")
        if np.isnan(low) and not np.isnan(value):
            return Finding("nan-dropped", "y must be NaN and is not", "y")
        if np.isinf([value, low, high]).any():
            return Finding("wrong-infinity", "y has the wrong infinity, or none", "y")
        return None

    def _narrowing(self, terms: Array, got: Array) -> Finding | None:
        """Return a finding for the narrower arithmetic that explains every wrong element, if one does."""
        elements, format, accum = self._elements, self._elements.format, self._op.accum
        if self._op.adds_floats and accum is not format and elements.admits(terms, got, format).all():
            summary = f"the sum is rounded to {format.name} at each hop; {accum.name} keeps {accum.precision} bits"
            advice = f'if that is intended, declare accum="{format.name}"'
            return Finding("narrow-sum" if self._reports_narrowing else "wrong-value", summary, "y", [advice])
        for wire in (BF16, F16):
            if wire.precision >= format.precision:
                continue
            rounded = wire.round(elements.values(terms)).astype(format.dtype).view(terms.dtype)
            if elements.admits(rounded, got).all():
                summary = f"x is rounded to {wire.precision} bits on its way; {format.name} keeps {format.precision}"
                return Finding("narrow-operand" if self._reports_narrowing else "wrong-value", summary, "y")
        return None

    def _disagreement(self, outputs: Sequence[Array]) -> Finding | None:
        for output in outputs[1:]:
            if index := self._elements.first_difference(outputs[0], output):
                held = ranks_by_state([f"got {self._elements.show(each[index])}" for each in outputs])
                lines = [f"in y[{index[0]}], {'; '.join(held)}"]
                if self._op.adds_floats:
                    lines.append("every rank must add in the same order")
                return Finding("ranks-differ", "the ranks do not hold the same bits", "y", lines)
        return None
