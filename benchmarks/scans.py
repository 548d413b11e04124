"""Time `kg.check` of a parallel scan against a Python loop, in CPU seconds: declaring it, and each gate."""

import argparse
import math
import time
from pathlib import Path

import torch
from torch.nn import functional

from kernelgate._check.declaration import declare
from kernelgate._declare.site import Site
from kernelgate._judge.request import Request, Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._run.checker import Checker


def loop(x, a):
    state, y = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = a[:, t] * state + x[:, t]
        y.append(state)
    return torch.stack(y, 1)


def parallel(x, a):
    for step in (2**power for power in range(math.ceil(math.log2(x.shape[1])))):
        x = x + functional.pad(a[:, step:] * x[:, :-step], (0, 0, step, 0))
        a = a * functional.pad(a[:, :-step], (0, 0, step, 0), value=1)
    return x


def declared(steps):
    site = Site(Path(__file__), 1, [Path(__file__).parent], None, is_collected=False)
    arguments = torch.randn(2, steps, 16), torch.rand(2, steps, 16)
    return declare(site, parallel, loop, arguments, {"domain": {"x": (-1e6, 1e6), "a": (0, 1)}})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4096)
    parser.add_argument("--gates", type=int, nargs="*", default=[1, 2, 3, 4])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    declared(8)  # PyTorch's own imports are not counted.
    started, checker = time.process_time(), Checker(Settings(7), Heartbeat())
    kernel = declared(arguments.steps)
    print(f"declaring {time.process_time() - started:5.1f} s", flush=True)
    for gate in arguments.gates:
        started = time.process_time()
        result = checker.check(kernel, Request(f"gate{gate}", "cpu")).result
        outcome = "fail" if result.findings else result.outcome
        print(f"gate {gate}    {time.process_time() - started:5.1f} s, {outcome}: {result.detail}", flush=True)


if __name__ == "__main__":
    main()
