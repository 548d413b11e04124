"""Run the controls again and again, each time on a new seed, and count the runs in which one is missed."""

import argparse
import sys
from dataclasses import replace

from kernelgate._declare.builtin_controls import runner_controls
from kernelgate._declare.faults import CheckFeature
from kernelgate._judge.request import Invocation, Request, Settings
from kernelgate._run.outcomes import resolve_control, resolve_outcome
from kernelgate._run.sanitizers import needs_sanitizer
from kernelgate._run.worker import Worker
from kernelgate.receipts._format.outcomes import ControlOutcome
from kernelgate.runners._registry import installed, runner_named


def misses(backend, runner, seed):
    settings = Settings(seed, invocation=Invocation(("-p", "no:cacheprovider")))
    worker = Worker("kernelgate._plugin.children.worker", settings)
    try:
        probe = worker.probe(runner, backend)
        if probe.device is None:
            sys.exit(probe.unavailable)
        available = {*probe.capabilities, CheckFeature.WORKER, CheckFeature.ONE_HOT_ROWS}
        available |= {CheckFeature.RACE_CHECK, CheckFeature.OVERSIZED}
        for baseline in runner_controls(runner_named(runner), backend):
            for fault in baseline.controls:
                if fault.backend not in (None, backend) or needs_sanitizer(fault) or not fault.needs <= available:
                    continue
                request = Request(fault.gate, backend, is_control=True)
                clean = resolve_outcome(baseline, fault.gate, backend, worker.check(baseline, request).result)
                faulty = worker.check(baseline, replace(request, fault=fault.name)).result
                if (result := resolve_control(fault, clean, faulty)).outcome != ControlOutcome.RED:
                    yield f"{fault.name}: {result.detail}"
    finally:
        worker.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="opencl")
    parser.add_argument("--runner", default="pyopencl", choices=list(installed().runners))
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    bad_runs = 0
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.runs):
        missed = list(misses(arguments.backend, arguments.runner, seed))
        bad_runs += bool(missed)
        print(f"seed {seed}: {'; '.join(missed) or 'all red as planted'}", flush=True)
    print(f"{bad_runs} of {arguments.runs} runs missed a control")
    return 1 if bad_runs else 0


if __name__ == "__main__":
    sys.exit(main())
