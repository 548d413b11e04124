"""A loop as the reference, and the forms in which kernels take it."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from kernelgate import references as ref
from kernelgate.references._intervals.error_bounds import U
from kernelgate.references._protocol import STRICT

pytestmark = pytest.mark.slow

REGROUPED = replace(STRICT, regrouped=True)
STEPS = 48


def loop(x, g):
    h, y = torch.zeros_like(x[:, 0]), torch.empty_like(x)
    for t in range(x.shape[1]):
        h = g[:, t].exp() * h + x[:, t]
        y[:, t] = h
    return y


def attention_loop(q, k, v):
    state, y = 0, []
    for t in range(q.shape[0]):
        state = state + k[t, :, None] * v[t]
        y.append((q[t, :, None] * state).sum(0))
    return torch.stack(y)


@functools.cache
def scan_op():
    return ref.from_torch(loop, dtype="f32", x="rows t", g="rows t").at([{"rows": 64, "t": STEPS}])


def admits(op, y, bounds=REGROUPED, **values):
    arrays = {name: each.double().numpy() for name, each in values.items()}
    return op.expect(arrays, op.nearest_fit(op.base), bounds)["y"].admits(y.double().numpy())


def by_tree(g):
    for step in range(math.ceil(math.log2(g.shape[1]))):
        g = g + functional.pad(g, (2**step, 0))[:, : g.shape[1]]
    return g


def chunked(x, g, totals=lambda g: g.cumsum(1), size=16, factored=False, carried=lambda h: h):
    h, parts = 0 * x[:, :1].nan_to_num(), []
    for terms, total in zip(x.split(size, 1), map(totals, g.split(size, 1)), strict=True):
        seen = torch.ones(size, size).tril()
        if factored:
            y = total.exp() * (h + (terms * (-total).exp()).cumsum(1))
        else:
            decays = (total[:, :, None] - total[:, None]).masked_fill(seen == 0, -math.inf).exp()
            y = (decays * terms[:, None]).sum(-1) + total.exp() * h
        h = carried(y[:, -1:])
        parts.append(y)
    return torch.cat(parts, 1)


def draws():
    torch.manual_seed(0)
    # Some rows hardly decay, and in others a few strong gates lie among weak ones.
    scales = torch.logspace(-4, 0.5, 64)[:, None]
    return torch.randn(64, STEPS) * (torch.rand(64, STEPS) < 0.5), -scales * torch.rand(64, STEPS) ** 4


@pytest.mark.parametrize("form", [{}, {"totals": by_tree}, {"size": STEPS}, {"factored": True}])
def test_a_chunked_scan_is_inside_and_one_with_a_16_bit_state_is_not(form):
    x, g = draws()
    g = g if form.get("factored") else 10 * g
    assert admits(scan_op(), chunked(x, g, **form), x=x, g=g).all()
    narrow = chunked(x, g, **form | {"size": 16}, carried=lambda h: h.half().float())
    assert not admits(scan_op(), narrow, x=x, g=g).all()


def test_a_state_drifts_as_far_as_the_manual_says():
    x, g = torch.zeros(64, STEPS, dtype=torch.float64), torch.full((64, STEPS), -2.0)
    x[:, -1] = 1
    # The logarithms of all the steps and of its own, two exps and products, its addition, and three for scaling.
    bound = U * (2 * 10.25 * 2 * STEPS + 8 * 2 + 2 * 7 + 1 + 3)
    assert admits(scan_op(), x * (1 + 0.995 * bound), x=x, g=g).all()
    assert not admits(scan_op(), x * (1 + 1.005 * bound), x=x, g=g)[:, -1].any()


def test_a_gate_that_resets_the_state_does_not_excuse_losing_the_others():
    x, g = draws()
    g[:, 3] = -1e6
    assert not admits(scan_op(), chunked(x, g), x=x, g=g).all()


def test_a_nan_may_reach_earlier_steps_of_its_own_row_and_must_reach_later_ones():
    x, g = draws()
    x[0, 5] = math.nan
    y = chunked(x, g)
    assert y[0, 0].isnan()
    assert admits(scan_op(), y, x=x, g=g).all()
    assert not admits(scan_op(), y.nan_to_num(), x=x, g=g)[0, 5:].any()
    assert not admits(scan_op(), y * math.nan, x=x, g=g)[1:].any()


def test_a_window_and_a_polynomial_are_no_scans():
    def function(x):
        y = functional.avg_pool1d(functional.pad(x, (2, 0)), 3, 1)
        return functools.reduce(lambda total, coefficient: total * y + coefficient, [1.5, 2.5, 3.5], y)

    op, x = ref.from_torch(function, dtype="f32", x="rows t").at([{"rows": 2, "t": 16}]), torch.full((2, 16), 100.0)
    assert not admits(op, function(x) * (1 + 100 * U), x=x)[:, 2:].any()
    x[0, 8] = math.nan
    assert admits(op, x * math.nan, x=x)[0].nonzero()[0].tolist() == [8, 9, 10]


def test_matmul_covers_the_products_that_only_the_chunked_form_has():
    def cut(x):
        return x.bfloat16().float()

    torch.manual_seed(0)
    values, shape = {name: torch.randn(16, 4) for name in "qkv"}, [{"t": 16, "d": 4}]
    y = cut((cut(values["q"]) @ cut(values["k"]).T).tril()) @ cut(values["v"])
    op = ref.from_torch(attention_loop, dtype="f32", q="t d", k="t d", v="t d").at(shape)
    assert not admits(op, y, **values).all()
    declared = op.redeclared(matmul="bf16")
    assert (admits(declared, y, **values).all(), declared.declared_bits("y")) == (True, 6)


def test_the_gates_learn_which_inputs_make_the_decays():
    assert scan_op().decay_inputs == {"g"}


def mixed_loop(x, w):
    """It has weights that each set has its own of, a table that all share, and a gather."""
    h, y = torch.zeros_like(x[0]), []
    for row in x:
        h = h @ w * torch.tensor([0.5, 0.25, 1.0]) + row
        y.append(h.gather(0, row.argmax(0, keepdim=True)) + h.flip(0))
    return torch.stack([torch.ones(3), *y])


@pytest.mark.parametrize("bounds", [STRICT, REGROUPED], ids=["as written", "regrouped"])
@pytest.mark.parametrize(
    "make",
    [scan_op, lambda: ref.from_torch(mixed_loop, dtype="bf16", x="t n", w="n m").at([{"t": 20, "n": 3, "m": 3}])],
)
def test_sets_that_are_evaluated_together_get_their_own_intervals(make, bounds):
    op, rng = make(), np.random.default_rng(0)
    shape = op.nearest_fit(op.base)
    sets = [
        {name: each.format.round(rng.uniform(-size, 0, each.extents(shape))) for name, each in op.inputs.items()}
        for size in (0, 1, 30)
    ]
    sets[1]["x"][5, 2] = np.nan
    assert op.sets_at_once(shape) >= len(sets)
    for values, together in zip(sets, op.expect_each(sets, shape, bounds), strict=True):
        for own, alone in zip(together["y"]._arrays, op.expect(values, shape, bounds)["y"]._arrays, strict=True):
            np.testing.assert_allclose(own, alone, rtol=1e-7, strict=True)


def test_a_changed_declaration_traces_again_only_if_it_changes_the_steps():
    calls = []
    op = ref.from_torch(lambda x: calls.append(x) or x @ x.T, dtype="f32", x="m n").at([{"m": 2, "n": 2}])
    before = len(calls)
    assert (op.redeclared(output_bits=9).declared_bits("y"), len(calls)) == (9, before)
    assert op.redeclared(matmul="bf16").digest != op.digest
