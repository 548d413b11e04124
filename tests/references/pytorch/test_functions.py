"""The intervals of PyTorch's functions that round, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
import torch
from torch.nn import functional

from kernelgate import references as ref
from kernelgate.references._protocol import STRICT

pytestmark = pytest.mark.slow


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


OF_ANY = {
    torch.exp: mp.exp,
    torch.exp2: lambda x: 2**x,
    torch.expm1: mp.expm1,
    torch.sin: mp.sin,
    torch.cos: mp.cos,
    torch.sinh: mp.sinh,
    torch.cosh: mp.cosh,
    torch.tanh: mp.tanh,
    torch.erf: mp.erf,
    torch.erfc: mp.erfc,
    torch.sigmoid: sigmoid,
    torch.reciprocal: lambda x: 1 / x,
    functional.silu: lambda x: x * sigmoid(x),
    functional.gelu: lambda x: x * mp.ncdf(x),
    functional.softplus: softplus,
    functional.softsign: lambda x: x / (1 + abs(x)),
    functional.logsigmoid: lambda x: -softplus(-x),
    functional.mish: lambda x: x * mp.tanh(softplus(x)),
    functional.elu: lambda x: x if x > 0 else mp.expm1(x),
    functional.hardswish: lambda x: x * min(max(x + 3, 0), 6) / 6,
}
OF_POSITIVE = {
    torch.log: mp.log,
    torch.log2: lambda x: mp.log(x, 2),
    torch.log10: mp.log10,
    torch.log1p: mp.log1p,
    torch.sqrt: mp.sqrt,
    torch.rsqrt: lambda x: 1 / mp.sqrt(x),
    (lambda x: x**1.5): lambda x: x**1.5,
}
OF_ROWS = {
    (lambda x: x.logsumexp(0)): lambda row: [mp.log(mp.fsum(map(mp.exp, row)))],
    (lambda x: x.softmax(0)): lambda row: [mp.exp(x) / mp.fsum(map(mp.exp, row)) for x in row],
    (lambda x: x.std()): lambda row: [mp.sqrt(mp.fsum((x - mp.fsum(row) / 8) ** 2 for x in row) / 7)],
    (lambda x: x.cumprod(0)): lambda row: [mp.fprod(row[: at + 1]) for at in range(8)],
    (lambda x: functional.normalize(x, dim=0)): lambda row: [x / mp.norm(row) for x in row],
}


def assert_holds(op, exact, **values):
    """The intervals hold the exact values, and leave at least 14 bits of those above 1 and as many places of others."""
    (expected,) = op.expect(values, op.nearest_fit(op.base), STRICT).values()
    exact = np.array(exact, float).reshape(expected.middle.shape)
    assert (np.abs(exact - expected.middle) <= expected.radius + 2.0**-50 * np.abs(exact)).all()
    assert (expected.radius <= 2.0**-14 * np.maximum(np.abs(exact), 1)).all()


@pytest.mark.parametrize("function", [*OF_ANY, *OF_POSITIVE], ids=lambda function: function.__name__)
def test_a_function_and_its_gradient_hold_mpmaths_value(function):
    rng, exact = np.random.default_rng(0), (OF_ANY | OF_POSITIVE)[function]
    x = (2 ** rng.uniform(-12, 4, 24) * rng.choice([1, -1 if function in OF_ANY else 1], 24)).astype("f").astype(float)
    forward, backward = (
        ref.from_torch(lambda x: function(x), dtype="f32", x="n", grads=grads).at([{"n": 24}]) for grads in ([], ["x"])
    )
    with mp.workprec(200):
        assert_holds(forward, [exact(mp.mpf(each)) for each in x], x=x)
        assert_holds(backward, [mp.diff(exact, mp.mpf(each)) for each in x], x=x, grad_y=np.ones(24))


@pytest.mark.parametrize("function", OF_ROWS)
def test_a_reduction_holds_mpmaths_value(function):
    x = (3 * np.random.default_rng(0).standard_normal(8)).astype("f").astype(float)
    with mp.workprec(200):
        exact = OF_ROWS[function](list(map(mp.mpf, x)))
    assert_holds(ref.from_torch(function, dtype="f32", x="n").at([{"n": 8}]), exact, x=x)


def test_a_product_may_be_nan_where_a_run_of_its_factors_underflows_beside_an_infinity():
    op = ref.from_torch(lambda x: x.cumprod(0), dtype="f32", x="n").at([{"n": 6}])
    # No block of two or four underflows, and the five together do.
    x = np.array([np.inf, *[2.0**-30] * 5])
    expected = op.expect({"x": x}, {"n": 6}, STRICT)["y"]
    assert expected.admits(np.full(6, np.inf)).all()
    assert expected.admits(np.full(6, np.nan)).tolist() == [False] * 5 + [True]
    assert not op.expect({"x": x[::-1].clip(0, 1)}, {"n": 6}, STRICT)["y"].nan.any()
