"""Find the declaration under which a failing kernel passes, by running its gates again under each candidate."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelgate._declare.kernel import Kernel
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.check import CheckContext, Finding, GateResult
from kernelgate._run.outcomes import STALE_KNOWN, resolve_outcome
from kernelgate._run.proposals import Proposal, Proposer
from kernelgate.receipts._format.outcomes import ACCEPTED, Outcome
from kernelgate.receipts._format.severities import Severity
from kernelgate.runners._errors import DeviceLostError, KernelFaultError, StaleProcessError, UnavailableError

#: The gates that judge outputs by their intervals.
_GATES = ("gate1", "gate3", "gate4")
_DECLARABLE = {"nan-dropped", "nan-invented", "wrong-infinity", "wrong-value", "narrow-sum", "narrow-operand"}
_PRECISION_OPTIONS = {
    "rounds",
    "may_round",
    "accum",
    "fast_math",
    "flush_subnormals",
    "matmul",
    "output_bits",
    "output_floor",
}
# For all of a kernel's checks together. A run that fails ends at its first wrong launch, and is short if that is early.
_MOST_RUNS = 24
_MOST_LONG_RUNS = 10
_SHORT_LAUNCHES = 64
_BITS_CAUTION = (
    "output_bits is for a kernel that is approximate by design, such as one that looks its results up in a table; "
    "in any other, an error of this size is a fault"
)
_MATMUL_CAUTION = (
    "no simulation of cut operands gave these outputs; "
    "unless the kernel's matrix products do take that type, the line would only hide another fault"
)


@dataclass(frozen=True)
class _Trial:
    """How one gate ended under a changed declaration."""

    gate: str
    outcome: Outcome
    detail: str
    #: Whether a `known=` entry of the gate no longer occurs.
    is_stale: bool = False

    @property
    def words(self) -> str:
        """Say that the gate did not pass."""
        if self.outcome is Outcome.FAIL:
            return f"gate {self.gate[-1]} still fails: {self.detail}"
        return f"gate {self.gate[-1]} is {self.outcome}"


class DeclarationSearch:
    """The search for one kernel on one device. Its checks share it, so each gate runs once under each declaration."""

    def __init__(self, context: CheckContext, backend: str) -> None:
        self.harness = context.harness
        self._backend = backend
        self._proposer = Proposer(context.kernel)
        self._trials: dict[tuple[str, str], _Trial] = {}
        self._long_runs = 0

    def advise(self, context: CheckContext, gate: str, result: GateResult) -> None:
        """Add to a failed check's findings the declaration that passes, or else the last one that was tried."""
        findings = [each for each in result.findings if each.reason not in context.known_reasons]
        is_declarable = all(each.reason in _DECLARABLE and each.severity is not Severity.UNSAFE for each in findings)
        # A known narrow sum leaves counterexamples, since they were only wrong values until it was named.
        if not (findings and is_declarable):
            return
        self._proposer.learn(context.counterexamples, context.error_bounds, context.named_faults)
        rejected: dict[str, _Trial] = {}
        # Each run that fails adds counterexamples. If they lead to no new proposal, there is none.
        while (proposal := next(self._proposer.proposals(), None)) and str(proposal) not in rejected:
            obstacle = self._obstacle(context, proposal, gate)
            if obstacle is None:
                if proposal.options and proposal.text.kernel:
                    # An option mends the everyday values, so what needs the domain is a fault of its own.
                    findings += context.overshadowed
                    result.findings += context.overshadowed
                self._offer(proposal, findings, context.kernel)
                if not proposal.text.kernel:
                    result.findings = _without_duplicates(result.findings)
                return
            if (str(proposal), obstacle.gate) not in self._trials:
                break  # The budget is spent, or the device is lost.
            rejected[str(proposal)] = obstacle
        if rejected:
            text, obstacle = rejected.popitem()
            others = f", the last of {len(rejected) + 1} declarations" * bool(rejected)
            findings[0].lines.append(f"tried, and not enough: {text}{others}; with that, {obstacle.words}")
        elif findings[0].severity is not Severity.EVERYDAY:
            findings[0].lines.append("no option or domain was found that allows these outputs")

    def _obstacle(self, context: CheckContext, proposal: Proposal, first: str) -> _Trial | None:
        """Run the gates under a proposal, and return the first that does not pass. `first` is the one that failed."""
        # Whichever failed last is the likeliest to fail again, and gate 3 has the hardest values.
        failed = [each.gate for each in self._trials.values() if each.outcome is Outcome.FAIL]
        for gate in dict.fromkeys([*reversed(failed), "gate3", first, *_GATES]):
            saved = context.saved_failure if gate == first else None
            trial = self._trial(context, gate, str(proposal), proposal.kernel, saved)
            if trial.outcome in ACCEPTED:
                continue
            # A gate that is just as inconclusive without the change does not count against it.
            is_excusable = gate != first and trial.outcome is not Outcome.FAIL
            if not (is_excusable and self._trial(context, gate, "", context.kernel, None).outcome is trial.outcome):
                return trial
            if (str(proposal), gate) not in self._trials:
                return trial
        return None

    def _trial(self, context: CheckContext, gate: str, text: str, kernel: Kernel, saved: Path | None) -> _Trial:
        if (text, gate) in self._trials:
            return self._trials[text, gate]
        if context.device_lost or len(self._trials) >= _MOST_RUNS or self._long_runs >= _MOST_LONG_RUNS:
            return _Trial(gate, Outcome.NOT_RUN, "")
        again = CheckContext(
            harness=context.harness,
            seed=context.seed,
            known_reasons=kernel.known_reasons(gate, self._backend),
            replaced=context.replaced,
            is_control=True,
            saved_failure=saved,
            redeclared=kernel,
        )
        with context.harness.stage(f"gate {gate[-1]} with {text or 'no change'}"):
            trial = self._trials[text, gate] = self._run(again, gate)
        context.device_lost |= again.device_lost
        if trial.outcome is Outcome.FAIL and kernel.op.options.output_bits:
            self._proposer.failed_bits += 1
        self._proposer.learn(again.counterexamples, again.error_bounds, again.named_faults)
        return trial

    def _run(self, context: CheckContext, gate: str) -> _Trial:
        with contextlib.suppress(MemoryError, StaleProcessError, UnavailableError):
            try:
                result = context.with_unheld(GATE_RECORDS[gate].run(context))
            except KernelFaultError as fault:
                context.device_lost |= isinstance(fault, DeviceLostError)
                return _Trial(gate, Outcome.FAIL, Finding.of(fault).summary)
            self._long_runs += result.figures.get("launches", 0) > _SHORT_LAUNCHES
            resolved = resolve_outcome(context.kernel, gate, self._backend, result)
            if {each.reason for each in resolved.findings if not each.known} != {STALE_KNOWN}:
                return _Trial(gate, resolved.outcome, resolved.detail)
            outcomes = [result.outputs.get(name, result.outcome) for name in context.kernel.outputs]
            return _Trial(gate, next((each for each in outcomes if each not in ACCEPTED), Outcome.PASS), "", True)
        return _Trial(gate, Outcome.NOT_RUN, "")

    def _offer(self, proposal: Proposal, findings: list[Finding], kernel: Kernel) -> None:
        trials = [self._trials[str(proposal), gate] for gate in _GATES]
        passed = [each.gate[-1] for each in trials if each.outcome in (Outcome.PASS, Outcome.KNOWN)]
        results = (
            [f"gate {passed[0]} passes" if len(passed) == 1 else f"gates {_listed(passed)} pass"] if passed else []
        )
        results += [each.words for each in trials if each.gate[-1] not in passed]
        conditions = ["that is intended"] * bool(proposal.text.op) + list(_promises(kernel, proposal.kernel))
        lines = [f"if {_listed(conditions)}:"]
        texts = {"the op's call": proposal.text.op, "kg.kernel": proposal.text.kernel}
        if kernel.example is not None:
            texts = {"kg.check": ", ".join(filter(None, texts.values()))}
        lines += [f"declare in {place}: {text}" for place, text in texts.items() if text]
        lines.append(f"tried: with that, {', and '.join(results)}")
        if stale := [f"gate {each.gate[-1]}" for each in trials if each.is_stale]:
            lines.append(f"then remove the known= entries that no longer occur, in {_listed(stale)}")
        lines += [_BITS_CAUTION] * ("output_bits" in proposal.options)
        lines += [_MATMUL_CAUTION] * ("matmul" in proposal.options and not self._proposer.has_named_fault)
        findings[0].lines += lines
        only_loosens = proposal.options and proposal.options.keys() <= _PRECISION_OPTIONS
        for finding in findings:
            finding.declaration = proposal.text
            if only_loosens and finding.severity is Severity.EVERYDAY:
                finding.severity = Severity.INEXACT


def _without_duplicates(findings: list[Finding]) -> list[Finding]:
    """Drop each finding at extreme values whose output fails for the same reason on everyday values."""
    everyday = {(each.output, each.reason) for each in findings if each.severity is not Severity.EXTREME}
    return [
        each for each in findings if each.severity is not Severity.EXTREME or (each.output, each.reason) not in everyday
    ]


def _promises(kernel: Kernel, changed: Kernel) -> Iterator[str]:
    """Yield in words what a changed domain rules out, for each input."""
    for name, (low, high) in changed.domain.items():
        format, (old_low, old_high) = kernel.op.inputs[name].format, kernel.domain.get(name, (-math.inf, math.inf))
        excluded = {
            "NaN": format.is_float and name not in kernel.domain,
            "+Inf": format.is_float and high < old_high == math.inf,
            "-Inf": format.is_float and low > old_low == -math.inf,
            "such large values": high < min(old_high, format.largest) or low > max(old_low, format.lowest),
        }
        if words := [each for each, applies in excluded.items() if applies]:
            yield f"{name} never holds {_listed(words, 'or')}"


def _listed(words: list[str], conjunction: str = "and") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)
