"""Gather the wrong launches of a sweep, and turn them into findings when it ends."""

import contextlib
from collections.abc import Mapping

from kernelgate._failures.causes import CauseSearch
from kernelgate._failures.diagnosis import Diagnosis, Fault
from kernelgate._failures.evidence import Evidence
from kernelgate._failures.explain import add_mismatch_reproducer, describe
from kernelgate._failures.witnesses import FailureMode, Witnesses
from kernelgate._inputs.cases import Case
from kernelgate._judge.check import CheckContext
from kernelgate._judge.compare import Score
from kernelgate._launch.edge_shapes import edge_advice
from kernelgate._launch.launches import Conditions, LaunchResult
from kernelgate.receipts._format.severities import Severity, severity_rank
from kernelgate.references._protocol import Expected, Shape

# The key of a finding that only marks its output as failed, until `finish` replaces it with a diagnosed one.
_PROVISIONAL = "provisional"


class Reporter:
    """Gives a check a finding for each distinct way in which its launches are wrong."""

    def __init__(self, context: CheckContext, *, names_reasons: bool) -> None:
        self._context, self._names_reasons = context, names_reasons
        self._witnesses = Witnesses(context)
        #: For each output, the shapes at which it was wrong, and those of them at which everyday values were.
        self._shapes: dict[str, list[Shape]] = {}
        self._everyday_shapes: dict[str, list[Shape]] = {}
        #: While this is set, wrong launches do not end a control's sweep, so that smaller shapes have their turn.
        self.is_holding = False
        self._held: set[FailureMode] = set()

    @property
    def is_settled(self) -> bool:
        """Whether every output is grossly wrong on everyday values, so that other values would add no finding."""
        gross = {mode.output for mode in self._witnesses.by_mode if mode.is_gross and not mode.kind}
        return not self._context.known_reasons and gross >= set(self._context.kernel.op.outputs)

    def note(
        self,
        case: Case,
        conditions: Conditions,
        result: LaunchResult,
        expected: Mapping[str, Expected],
        scores: Mapping[str, Score],
    ) -> None:
        """Keep what is new about a wrong launch. This launches nothing."""
        for name in (name for name, score in scores.items() if score.mismatches):
            modes = self._witnesses.include(case, conditions, result, name, expected[name])
            self._held |= modes & self._witnesses.by_mode.keys()
            is_everyday = any(not mode.kind or mode.is_beside for mode in modes)
            for by_output in (self._shapes, self._everyday_shapes) if is_everyday else (self._shapes,):
                if not conditions.is_oversized and case.shape not in by_output.setdefault(name, []):
                    by_output[name].append(case.shape)
        if not self.is_holding or self._context.ends_at_first_finding:
            self.release(up_to=case.shape)

    def release(self, up_to: Shape | None = None) -> None:
        """Mark the outputs of the held launches as failed. With `up_to`, hold back those of a larger shape."""
        context, elements = self._context, self._context.kernel.op.elements
        for mode in list(self._held):
            witness = self._witnesses.by_mode[mode]
            if up_to is None or elements(witness.case.shape) <= elements(up_to):
                self._held.remove(mode)
                if (mode.output, mode.reason, _PROVISIONAL) not in context.findings:
                    context.add(describe(context, witness.case, witness.mismatch), _PROVISIONAL)

    def finish(self) -> None:
        """Replace the provisional findings with diagnosed ones, worst first, and shrink the first few."""
        context = self._context
        self.release()
        if context.ends_at_first_finding:
            return
        evidence, faults = Evidence(context), list[Fault]()
        for name in context.kernel.op.outputs:
            if witnesses := self._witnesses.of_output(name):
                shapes = self._everyday_shapes.get(name) or self._shapes.get(name, [])
                search = CauseSearch(context, evidence, witnesses, names_reasons=self._names_reasons)
                cause = search.run(shapes, is_first=not faults)
                faults += Diagnosis(context, evidence, witnesses, names_reasons=self._names_reasons).faults(cause)
        for fault in faults:
            self._note_edge_shape(fault)
        faults.sort(key=lambda fault: severity_rank(fault.finding.severity))
        context.findings = {key: finding for key, finding in context.findings.items() if _PROVISIONAL not in key}
        for number, fault in enumerate(faults):
            context.add(fault.finding, str(number))
            if fault.hypothesis is not None and fault.hypothesis.declarations is not None:
                context.named_faults.append(fault.hypothesis.declarations)
        failing = {
            (mode.output, mode.reason) for mode in self._witnesses.by_mode if mode.reason not in context.known_reasons
        }
        examples = [*self._witnesses.counterexamples, *evidence.witnesses.counterexamples]
        context.counterexamples += [each for each in examples if (each.output, each.reason) in failing]
        for fault in faults:
            each = fault.witness
            # The finding is valid without its smallest case.
            with contextlib.suppress(MemoryError):
                add_mismatch_reproducer(
                    context, fault.finding, each.case, each.mismatch, each.outputs, each.conditions, each.mode
                )

    def _note_edge_shape(self, fault: Fault) -> None:
        """Say so if an output is wrong only at shapes that kernelgate added."""
        kernel, witness = self._context.kernel, fault.witness
        shapes = self._shapes.get(witness.mode.output, [])
        is_edge_only = witness.case.shape in shapes and not any(shape in kernel.served for shape in shapes)
        if is_edge_only and fault.finding.severity is Severity.EVERYDAY:
            fault.finding.lines.append(f"no served shape was wrong, and {edge_advice(kernel, witness.case.shape)}")
