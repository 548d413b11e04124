"""Large graphs are evaluated in blocks, with the same intervals and in little memory."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from kernelgate import references as ref
from kernelgate.references._protocol import STRICT
from kernelgate.references._torch import blocks
from kernelgate.references._torch.rules import windows

pytestmark = pytest.mark.slow

REGROUPED = replace(STRICT, regrouped=True)


def biased(x, w):
    return functional.conv2d(x, w).relu() + w[:, :1, 0, :1]


def pooled(x, w):
    # The pool uses each sum several times, through a reshape.
    return functional.avg_pool2d(functional.conv2d(x, w, padding=1) + 1, 3, 2).sigmoid().sum((1, 2, 3))


def normalised(x, w):
    y = functional.group_norm(functional.conv_transpose2d(x, w, stride=2), 2)
    return y * y, y.amax(1) + 1


def attended(x, w):
    rows = x.flatten(2).transpose(1, 2)
    return (rows @ rows.transpose(1, 2)).softmax(-1) @ rows * w[0, :, 0, 0]


def chosen(x, w):
    y = torch.cat([x * 2, x.exp()], 1)
    return y.gather(1, y.argmax(1, keepdim=True)) * y[:, ::2] + w.sum()


def op_and_values(function, channels, side):
    op = ref.from_torch(function, dtype="f32", x="n c h v", w="o c k l")
    op = op.at([{"n": 1, "c": channels, "o": channels, "h": side, "v": side, "k": 3, "l": 3}])
    shape, rng = op.nearest_fit(op.base), np.random.default_rng(0)
    return (
        op,
        shape,
        {name: each.format.round(rng.normal(size=each.extents(shape))) for name, each in op.inputs.items()},
    )


@pytest.mark.parametrize("function", [biased, pooled, normalised, attended, chosen])
def test_blocks_give_the_intervals_of_the_whole(function, monkeypatch):
    monkeypatch.setattr(windows, "_CHUNK_ELEMENTS", 900)
    op, shape, values = op_and_values(function, 4, 8)
    odd = {**values, "x": values["x"].copy()}
    odd["x"].flat[[3, 100, 250]] = np.nan, np.inf, 1e-40
    cases = [(values, STRICT), (values, REGROUPED), (odd, REGROUPED)]
    whole = [op.expect(each, shape, bounds) for each, bounds in cases]
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", 32)
    plan = blocks.plan_for(op._graph(shape))
    assert any(len(each.steps) > 1 and len(each.blocks) > 1 for each in (*plan.groups.values(), *plan.outputs.values()))
    for (each, bounds), wanted in zip(cases, whole, strict=True):
        for name, expected in op.expect(each, shape, bounds).items():
            for own, other in zip(expected._arrays, wanted[name]._arrays, strict=True):
                np.testing.assert_allclose(own, other, rtol=1e-7, atol=1e-14)


def test_a_convolution_takes_little_more_memory_than_its_intervals(monkeypatch):
    monkeypatch.setattr(windows, "_CHUNK_ELEMENTS", 1 << 13)
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", 1 << 11)
    op, shape, values = op_and_values(biased, 16, 66)
    tracemalloc.start()
    try:
        expected = op.expect(values, shape, REGROUPED)["y"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * sum(each.nbytes for each in expected._arrays)
