"""Other tools' criteria and inputs, as we read them from their sources, at the shapes that kernelgate tries."""

import functools
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

from kernelgate._catalog import REGISTRY
from kernelgate._declare.options import Refused
from kernelgate._inputs.cases import Case
from kernelgate._inputs.integers import draw_integers
from kernelgate._inputs.shapes import all_shapes
from kernelgate._launch.buffers import Placed
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.image_harness import ImageHarness
from kernelgate._launch.launches import Conditions
from kernelgate.references._evaluate.float64 import Float64, compute
from kernelgate.references._formats import decode
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._memory.guarded import ZERO
from kernelgate.runners._registry import open_device


def close(got, want, atol, rtol):
    return bool(np.isclose(got, want, rtol, atol, equal_nan=True).all())


def assert_close(got, want, op, format):
    return close(got, want, 1e-5, {"f32": 1.3e-6, "f16": 1e-3, "bf16": 1.6e-2}[format.name])


def kernelbench(got, want, op, format):
    tolerance = 1e-4 if format.name == "f32" else 1e-2
    return close(got, want, tolerance, tolerance)


def ggml(got, want, op, format):
    limit = {"softmax": 1e-6, "linear": 5e-4, "attention": 5e-4}.get(op.name, 1e-7)
    return bool(np.sum((got - want) ** 2) <= limit * np.sum(want**2))


def flashinfer_bench(got, want, op, format):
    return close(got, want, 1e-2, 1e-2)


# Each peer's criterion, its distribution, its trials for each shape, and whether it has guard zones.
PEERS = {
    "assert_close": (assert_close, lambda rng, size: rng.standard_normal(size), 1, False),
    "KernelBench": (kernelbench, lambda rng, size: rng.uniform(0, 1, size), 5, False),
    "ggml": (ggml, lambda rng, size: rng.uniform(-1, 1, size), 1, True),
    "flashinfer-bench": (flashinfer_bench, lambda rng, size: rng.standard_normal(size), 1, False),
}


@functools.cache
def kernels(file):
    with mock.patch.object(sys, "path", [str(Path(file).parent), *sys.path]):
        return runpy.run_path(file)[REGISTRY]


@functools.cache
def device():
    return open_device("pyopencl", "opencl")


def case_for(kernel, shape, distribution, rng):
    """Draw a peer's inputs, and return them with each output's float64 value, rounded as it is stored."""
    op = kernel.op
    values = {
        name: operand.format.round(distribution(rng, operand.extents(shape)))
        if operand.format.is_float
        else draw_integers(kernel, operand, shape, rng, rng)
        for name, operand in op.inputs.items()
    }
    wanted = {}
    with np.errstate(all="ignore"):
        for name in op.outputs:
            wanted[name] = compute(op, values, shape, {}, Float64(), name)
            for format in op.store(name)[1]:
                wanted[name] = format.round(wanted[name])
    return Case.from_values(op, shape, values), wanted


def passes(harness, peer, case, wanted):
    """Launch a case, and tell whether a peer accepts the outputs. Raises `KernelFaultError`."""
    accepts, _, _, has_guards = PEERS[peer]
    op = harness.kernel.op

    def check_guards(placed, *, writable):
        if has_guards and placed.buffer.guard_overwrite():
            raise KernelFaultError("guard-written", placed.name)

    with mock.patch.object(Placed, "check", check_guards), np.errstate(all="ignore"):
        try:
            # Fresh memory is mostly zeros, so a peer gets no poison.
            outputs = harness.run(case.stored, case.shape, Conditions(ZERO)).outputs
        except Refused:
            return case.shape not in harness.kernel.served
        for name, output in op.outputs.items():
            got, want = decode(outputs[name]), wanted[name]
            coarsest = min(op.store(name)[1], key=lambda format: format.precision)
            if not (accepts(got, want, op, coarsest) if output.format.is_float else np.array_equal(got, want)):
                return False
    return True


def verdict(file, name, peer):
    """Return whether a peer rejects an OpenCL kernel, and the seconds that took."""
    kernel, started = kernels(file)[name], time.monotonic()
    harness, rng = ImageHarness(kernel, {}, device(), Heartbeat()), np.random.default_rng(0)
    _, distribution, trials, _ = PEERS[peer]
    cases = (case_for(kernel, shape, distribution, rng) for shape in all_shapes(kernel) for _ in range(trials))
    try:
        rejected = not all(passes(harness, peer, *case) for case in cases)
    except KernelFaultError:
        rejected = True
    return rejected, time.monotonic() - started
