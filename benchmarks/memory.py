"""Measure the host memory that each gate takes for KernelBench's models, beyond that of the idle process.

Each problem and batch size has a process of its own, with a worker's settings. It first checks the problem at a tiny
size, so that imports and PyTorch's own start-up count as idle. On the CPU, the peak includes the kernel's buffers
and whatever the model itself allocates.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import time
from dataclasses import replace
from pathlib import Path

from kernelbench import problems

from kernelgate._cli.check import add_problem_arguments, job_for
from kernelgate._judge.request import Request, Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._problems.job import Scaled
from kernelgate._problems.problem import Problem, load_problem
from kernelgate._run.checker import Checker
from kernelgate._run.worker_process import TUNING


def resident(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) << 10


def idle():
    """Give free memory back, start the peak again, and return what is left."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def measure(path, batch, arguments):
    checker = Checker(Settings(arguments.seed), Heartbeat())
    scaled_down = job_for(path, arguments)
    checker.check(tiny := Problem(scaled_down).declare_against_itself(), Request("gate3", *tiny.backends))
    written = load_problem(path, {}).batch_size
    problem = Problem(sized := replace(scaled_down, scaled={"batch_size": Scaled(written, batch)}))
    inputs, before = problem.draw_inputs(), idle()
    problem.reference.requires_grad_(False)(*inputs)
    peaks = {"model": (resident("VmHWM") - before, "")}
    del problem, inputs
    before, started = idle(), time.process_time()
    kernel = Problem(sized).declare_against_itself()
    peaks["declaring"] = resident("VmHWM") - before, f" in {time.process_time() - started:.0f} s"
    for gate in arguments.gates:
        idle()
        started = time.process_time()
        result = checker.check(kernel, Request(f"gate{gate}", *kernel.backends)).result
        outcome = "fail" if result.findings else result.outcome
        peaks[f"gate {gate}"] = resident("VmHWM") - before, f" {outcome} in {time.process_time() - started:.0f} s"
    shape = kernel.served[0]
    operands = sum(each.nbytes(shape) for each in kernel.op.operands.values())
    print(f"{path.stem}, {operands / 2**20:.0f} MiB of operands at {kernel.describe(shape)}")
    for name, (peak, note) in peaks.items():
        print(f"  {name:10}{peak / 2**20:6.0f} MiB {peak / operands:5.1f} times{note}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of ScalingIntelligence/KernelBench")
    parser.add_argument("--level", type=int, default=2)
    parser.add_argument("--only", type=int, nargs="+", default=[1], metavar="N", help="the problems (default: 1)")
    parser.add_argument("--batches", type=int, nargs="+", default=[2, 8, 32], help="each replaces batch_size")
    parser.add_argument("--gates", type=int, nargs="+", default=[1, 2, 3, 4])
    add_problem_arguments(parser)
    parser.set_defaults(max_elements=1 << 12)
    arguments = parser.parse_args()
    paths = problems(arguments.checkout, arguments.level)
    if missing := set(arguments.only) - paths.keys():
        parser.error(f"{arguments.checkout} has no problem {min(missing)} in KernelBench/level{arguments.level}")
    os.environ.update(TUNING)
    for number in arguments.only:
        for batch in arguments.batches:
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(paths[number], batch, arguments)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main()
