"""Decide which of an output's failure modes are distinct faults, and how much each matters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgate._failures import shared_memory
from kernelgate._failures.causes import explains
from kernelgate._failures.evidence import Evidence
from kernelgate._failures.explain import describe
from kernelgate._failures.hypotheses import Hypotheses, Hypothesis
from kernelgate._failures.input_kinds import describe_kind
from kernelgate._failures.witnesses import Witness
from kernelgate._judge.check import CheckContext, Finding
from kernelgate._judge.samples import FINITE
from kernelgate.receipts._format.severities import Severity
from kernelgate.receipts._text import abridged

# For one output, the most findings whose cause is looked for in their own launch alone.
_MOST_SINGLE_LAUNCH_SEARCHES = 2
# Further findings at extreme values are only named.
_MOST_EXTREME_FINDINGS = 6
_MOST_NAMED_KINDS = 12


@dataclass(frozen=True)
class Fault:
    """A finding, with the launch that shows it and the cause, if one was found."""

    finding: Finding
    witness: Witness
    hypothesis: Hypothesis | None = None


class Diagnosis:
    """Turns one output's witnesses into findings.

    Each reason that the sweep saw gets a finding, unless another finding fails the output anyway. A `known=` entry
    therefore hides only its own reason. The extra launches of a diagnosis never add a reason, so they cannot make an
    entry fail or go stale.
    """

    def __init__(
        self, context: CheckContext, evidence: Evidence, witnesses: Sequence[Witness], *, names_reasons: bool
    ) -> None:
        """With `names_reasons`, as in gate 4, a cause may give its finding a reason code of its own."""
        self._context, self._evidence, self._names_reasons = context, evidence, names_reasons
        self._witnesses = list(witnesses)
        self._output = witnesses[0].mode.output
        self._reasons = {each.mode.reason for each in witnesses}

    def faults(self, hypothesis: Hypothesis | None) -> list[Fault]:
        """Return the output's distinct faults, given the cause that was found for it, if any."""
        witnesses = [*self._witnesses, *self._narrower_evidence()]
        witnesses.sort(key=lambda each: (len(each.mode.kind), not each.mode.is_gross, each.mode.is_beside, each.rank))
        faults: list[Fault] = []
        if hypothesis is not None and (lead := self._lead_for(hypothesis, witnesses)):
            faults.append(self._explained(lead, hypothesis))
        for witness in witnesses:
            if witness.mode.reason in self._reasons and not any(self._accounts_for(each, witness) for each in faults):
                faults.append(self._unexplained(witness))
        self._raise_severity(faults, hypothesis)
        if self._context.redeclared is None:
            self._add_single_launch_causes(faults)
            self._note_overshadowed(faults, witnesses)
        return self._abridged(faults)

    def _narrower_evidence(self) -> list[Witness]:
        """List the extra launches' witnesses that have everyday values, or fewer traits than one of the sweep's."""
        return [
            each
            for each in self._evidence.witnesses.of_output(self._output)
            if each.is_everyday or any(each.mode.is_narrower_than(other.mode) for other in self._witnesses)
        ]

    def _everyday_evidence(self) -> list[Witness]:
        return [each for each in self._evidence.witnesses.of_output(self._output) if each.is_everyday]

    def _lead_for(self, hypothesis: Hypothesis, witnesses: Sequence[Witness]) -> Witness | None:
        """Return the witness that best shows a cause."""
        own = [each for each in witnesses if each.mode.reason in self._reasons]
        own.sort(key=lambda each: (len(each.mode.kind), each.mode.reason != "wrong-value", each.rank))
        return next((each for each in own if explains(hypothesis, each)), None)

    def _accounts_for(self, fault: Fault, witness: Witness) -> bool:
        """Tell whether a fault's finding already says all that a witness shows."""
        shown, mode, known = fault.witness.mode, witness.mode, self._context.known_reasons
        is_renamed = fault.finding.reason != shown.reason
        fails = fault.finding.reason not in known
        if mode.reason != shown.reason and not fails and (mode.reason in known or not is_renamed):
            return False
        if fault.finding.severity is Severity.EVERYDAY and (fails or mode.reason == shown.reason):
            # What is wrong on everyday values needs no list of the other values on which it is wrong too.
            return mode.reason == shown.reason or not witness.is_everyday
        if fault.hypothesis is not None and explains(fault.hypothesis, witness):
            return True
        if mode.reason != shown.reason:
            # Rows with several traits add nothing to a finding for one of them.
            return (
                fails and bool(shown.kind) and (shown.kind < mode.kind or (mode.is_beside and shown.kind == mode.kind))
            )
        if not shown.kind:
            return mode.is_beside or not mode.is_gross
        # A small error shows wherever the intervals happen to be narrow, which says little about any one input.
        is_small_and_finite = not mode.is_gross and all(trait in FINITE for _, trait in shown.kind | mode.kind)
        return shown.kind <= mode.kind or is_small_and_finite

    def _explained(self, witness: Witness, hypothesis: Hypothesis) -> Fault:
        finding = self._finding(witness, is_gross=not hypothesis.is_imprecision)
        finding.summary = hypothesis.cause
        finding.lines.append(hypothesis.evidence)
        if hypothesis.reason and self._names_reasons:
            finding.reason = hypothesis.reason
        return Fault(finding, witness, hypothesis)

    def _unexplained(self, witness: Witness) -> Fault:
        finding, mode = self._finding(witness, is_gross=witness.mode.is_gross), witness.mode
        if mode.kind and not self._context.is_control and mode.reason not in self._context.known_reasons:
            finding.summary += f", with {describe_kind(mode.kind)}{' elsewhere' * mode.is_beside}"
        if witness.scale:
            finding.lines.append(witness.scale)
        return Fault(finding, witness)

    def _finding(self, witness: Witness, *, is_gross: bool) -> Finding:
        finding = describe(self._context, witness.case, witness.mismatch)
        finding.map = witness.map
        if witness.is_everyday:
            finding.severity = Severity.EVERYDAY if is_gross else Severity.INEXACT
        else:
            finding.severity = Severity.EXTREME
        return finding

    def _raise_severity(self, faults: list[Fault], hypothesis: Hypothesis | None) -> None:
        """If only the extra launches show a gross error on everyday values, give the findings that severity."""
        if any(fault.finding.severity is Severity.EVERYDAY for fault in faults):
            return
        for witness in self._everyday_evidence():
            is_gross = witness.mode.is_gross
            if hypothesis is not None and explains(hypothesis, witness):
                is_gross = not hypothesis.is_imprecision
            if is_gross:
                known = self._context.known_reasons
                faults.sort(key=lambda fault: fault.finding.reason in known)
                if faults[0].finding.reason not in known:
                    del faults[1:]
                example = describe(self._context, witness.case, witness.mismatch).lines[0]
                for fault in faults:
                    fault.finding.severity = Severity.EVERYDAY
                    fault.finding.lines.append(f"everyday values are wrong too: {example}")
                return

    def _note_overshadowed(self, faults: Sequence[Fault], witnesses: Sequence[Witness]) -> None:
        """Set aside the findings that an everyday fault hides. They return if an option turns out to explain it."""
        if any(fault.finding.severity is Severity.EVERYDAY for fault in faults):
            hidden = self._reasons - {fault.witness.mode.reason for fault in faults} - self._context.known_reasons
            firsts = {each.mode.reason: each for each in reversed(witnesses) if each.mode.reason in hidden}
            self._context.overshadowed += [
                self._unexplained(each).finding for each in firsts.values() if each.mode.kind
            ]

    def _add_single_launch_causes(self, faults: list[Fault]) -> None:
        """Look for causes that a finding's own launch shows: stale shared memory, or flushed subnormals."""
        context, first = self._context, faults[0].witness
        # That test takes some twenty launches, which is too long for oversized ones.
        can_launch = not (first.conditions.is_oversized or context.device_lost or faults[0].hypothesis)
        if can_launch and shared_memory.affects(context, first.case, self._output, first.conditions.poison):
            finding = faults[0].finding
            finding.summary, finding.severity = shared_memory.SUMMARY.format(self._output), Severity.UNSAFE
            finding.lines.append(shared_memory.ADVICE)
            if finding.reason not in context.known_reasons and not context.is_control:
                del faults[1:]
            return
        unexplained = [
            at for at, each in enumerate(faults) if not each.hypothesis and each.finding.reason == "wrong-value"
        ]
        for at in unexplained[:_MOST_SINGLE_LAUNCH_SEARCHES]:
            witness = faults[at].witness
            # On everyday values a cause has been looked for already, except in a control.
            if not witness.is_everyday or (context.is_control and not self._names_reasons):
                samples = [witness.counterexample.sample]
                hypotheses = Hypotheses(context.kernel.op, self._output, samples, context.error_bounds)
                for hypothesis in hypotheses.matches(with_sums=False)[:1]:
                    faults[at].finding.summary = hypothesis.cause
                    faults[at].finding.lines.append(hypothesis.evidence)
                    faults[at] = replace(faults[at], hypothesis=hypothesis)

    def _abridged(self, faults: list[Fault]) -> list[Fault]:
        """Merge a finding at extreme values into an earlier one of its reason, if it is known or there are many."""
        kept: list[Fault] = []
        folded: dict[str, list[str]] = {}
        for fault in faults:
            reason, extreme = fault.finding.reason, sum(each.finding.severity is Severity.EXTREME for each in kept)
            is_surplus = extreme >= _MOST_EXTREME_FINDINGS or reason in self._context.known_reasons
            if fault.witness.mode.kind and is_surplus and any(each.finding.reason == reason for each in kept):
                folded.setdefault(reason, []).append(describe_kind(fault.witness.mode.kind))
            else:
                kept.append(fault)
        for reason, kinds in folded.items():
            last = next(each for each in reversed(kept) if each.finding.reason == reason)
            last.finding.lines.append(f"likewise with {abridged(kinds, _MOST_NAMED_KINDS, '; ')}")
        return kept
