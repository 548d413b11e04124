"""The part of gate 2 for host code on CUDA: the work goes to the caller's stream, and survives graph capture."""

import functools
from dataclasses import replace

from kernelgate._declare.options import Refused
from kernelgate._failures.explain import describe
from kernelgate._inputs.cases import Case
from kernelgate._judge.check import CheckContext
from kernelgate._judge.compare import Mismatch
from kernelgate._judge.outputs import Judge
from kernelgate._launch.launches import Conditions, LaunchResult, StreamMode
from kernelgate.runners._errors import KernelFaultError

_SUMMARIES: dict[StreamMode, str] = {
    "stream": "{} is wrong on a side stream: some work goes to another stream than the current one",
    "graph": "{} is wrong when a CUDA graph is replayed on new inputs: some work escapes the capture",
}
_NAMES: dict[StreamMode, str] = {"stream": "a side stream", "graph": "a CUDA graph"}


def check_streams(context: CheckContext) -> str:
    """Call the launcher in each way that its harness offers, and return a clause for the check's detail.

    Outputs whose bits change are checked against their intervals, since libraries pick other kernels by stream.
    """
    kernel = context.kernel
    case = context.ordinary_case(min(kernel.served, key=kernel.op.elements))

    @functools.cache
    def judge() -> Judge:
        return Judge(kernel.op.expect(case.input_set.values, case.input_set.shape, context.widest_bounds))

    def mismatches(result: LaunchResult) -> dict[str, list[Mismatch]]:
        scores = judge().scores(case, replace(result, poison_words={}))
        return {name: list(score.mismatches.values()) for name, score in scores.items()}

    try:
        plain = replace(context.harness.run(case.stored, case.shape, Conditions()).kept(), buffers={}, scratch=[])
        for reason in context.harness.stream_modes:
            if context.finished:
                break
            result = context.harness.run(case.stored, case.shape, Conditions(stream=reason))
            if all(stored.has_bytes_of(plain.stored[name]) for name, stored in result.stored.items()):
                continue
            found = mismatches(result)
            # What is wrong on any stream is another gate's finding.
            right = [name for name, wrong in mismatches(plain).items() if not wrong]
            for mismatch in (each for name in right for each in found[name]):
                finding = describe(context, case, mismatch)
                finding.reason, finding.summary = reason, _SUMMARIES[reason].format(mismatch.output)
                context.add(finding)
    except (Refused, KernelFaultError) as error:
        return _stopped(context, case, error)
    return " and ".join(_NAMES[mode] for mode in context.harness.stream_modes)


def _stopped(context: CheckContext, case: Case, error: Refused | KernelFaultError) -> str:
    if isinstance(error, KernelFaultError) and error.reason == "not-capturable":
        # A kernel may read its inputs on the host.
        return f"a side stream; it cannot be captured into a CUDA graph ({error})"
    context.note(error, case.shape)
    return ""
