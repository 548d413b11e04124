"""Time judging every output of one large launch, reference included, beside float64 and `torch.testing.assert_close`.

Both start from operands and outputs that lie on the device. The launches are those that gate 3 makes at the shape.
Both run under the settings that a worker gets.
"""

import argparse
import os
import statistics
import sys
import time

import torch

import kernelgate as kg
from kernelgate import references as ref
from kernelgate._gates.shapes import gate
from kernelgate._inputs import pattern_sets
from kernelgate._judge.outputs import Judge
from kernelgate._judge.schedule import schedule
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launches import Conditions
from kernelgate._launch.torch_harness import TorchHarness
from kernelgate._run.worker_process import TUNING
from kernelgate.references._protocol import STRICT, offloading, on_gpu
from kernelgate.runners._platform import keep_freed_memory
from kernelgate.runners._registry import open_device

if TUNING.keys() - os.environ.keys():
    os.execve(sys.executable, sys.orig_argv, TUNING | os.environ)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", default="cpu", choices=["cpu", "cuda"])
parser.add_argument("--runs", type=int, default=5)
arguments = parser.parse_args()
SIDE = 8192 if arguments.backend == "cuda" else 2048
latest = {}


@kg.kernel(ref.rms_norm(dtype="bf16", eps=1e-6), framework="torch", served=[{"rows": 8320, "n": 5120}])
def rms_norm(x, w, y, eps):
    y.copy_(torch.nn.functional.rms_norm(x.float(), w.shape, w.float(), eps))
    latest.update(output=y, reference=lambda: torch.nn.functional.rms_norm(x.double(), w.shape, w.double(), eps))


@kg.kernel(ref.linear(dtype="bf16"), framework="torch", served=[dict.fromkeys("mnk", SIDE)])
def matmul(a, b, c):
    c.copy_(a.float() @ b.float().T if arguments.backend == "cpu" else a @ b.T)
    latest.update(output=c, reference=lambda: a.double() @ b.double().T)


def peer():
    """Judge the latest launch as a PyTorch test would, and return whether it passes."""
    try:
        torch.testing.assert_close(latest["output"], latest["reference"]().to(torch.bfloat16), equal_nan=True)
    except AssertionError:
        # It rejects some right outputs, and would then spend its time on the message.
        return False
    return True


def reference(case):
    return case.input_set.op.expect(case.input_set.values, case.input_set.shape, STRICT)


def compare(case, expected, result):
    assert not any(score.mismatches for score in Judge(expected).scores(case, result).values())


def seconds(function, *given):
    """Return the median time of a call, or None if it returns False."""
    taken = []
    for _ in range(arguments.runs):
        started = time.perf_counter()
        if function(*given) is False:
            return None
        taken.append(time.perf_counter() - started)
    return statistics.median(taken)


keep_freed_memory()
device = open_device("torch", arguments.backend)
print(f"On {device.info.name}, in milliseconds:\n")
print("| Op | Shape | Reference | Comparing | The peer | Both, of the peer's |\n" + "|---" * 6 + "|")
for kernel in (rms_norm, matmul):
    harness, taken = TorchHarness(kernel, {}, device, Heartbeat()), []
    for case in schedule(kernel, kernel.served, pattern_sets.finite(kernel), gate._EFFORT, 7):
        result = harness.run(case.stored, case.shape, Conditions())
        with offloading(lambda: on_gpu(0) if arguments.backend == "cuda" else None):
            reference(case)  # A check's first intervals also pay for the host's sample.
            taken.append((seconds(reference, case), seconds(compare, case, reference(case), result), seconds(peer)))
    means = [statistics.mean(filter(None, column)) for column in zip(*taken, strict=True)]
    figures = " | ".join(f"{mean * 1e3:.1f}" for mean in means)
    print(f"| {kernel.name} | {kernel.describe(kernel.served[0])} | {figures} | {sum(means[:2]) / means[2]:.2f} |")
