"""Intervals from an array library are the host's, and the host has the last word on a failure."""

from dataclasses import replace

import numpy as np
import pytest

from kernelgate import references as ref
from kernelgate._judge.request import Request
from kernelgate._run import checker as checker_module
from kernelgate.references._arrays.array import OnDevice
from kernelgate.references._intervals import offload
from kernelgate.references._intervals.error_bounds import STRICT
from kernelgate.references._intervals.outputs import expect
from kernelgate.references._torch import blocks
from kernelgate.references._torch.rules import windows

from support.oracles.arrays import TorchOnCpu
from support.oracles.op_cases import OPS, draw
from support.projects import checker

torch = pytest.importorskip("torch")
REGROUPED = replace(STRICT, regrouped=True)


class Lying(TorchOnCpu):
    """Its square roots are too large, from some call on."""

    def __init__(self, honest_calls=0):
        super().__init__()
        self.honest_calls = honest_calls

    def function(self, name):
        self.honest_calls -= name == "sqrt"
        return (lambda data: 2 * data.sqrt()) if name == "sqrt" and self.honest_calls < 0 else super().function(name)


def site_of(library):
    return offload.site_on(library, 64)


def test_every_op_has_the_same_bits(array_library):
    for number, (name, template) in enumerate(OPS.items()):
        for turn, bounds in enumerate((STRICT, REGROUPED)):
            op = template(dtype=("f32", "f16", "bf16")[(number + turn) % 3])
            shape, values = draw(op, np.random.default_rng([number, turn]), 40, nonfinite=bool((number + turn) % 2))
            with array_library.in_use():
                theirs = expect(op, values, shape, bounds, site=site_of(array_library))
            for output, own in expect(op, values, shape, bounds).items():
                assert not own.differs_from(theirs[output].select(np.asarray)).any(), (name, output, bounds.regrouped)


@pytest.mark.parametrize("bounds", [STRICT, REGROUPED], ids=["as written", "regrouped"])
@pytest.mark.parametrize("name", ["attention1", "linear", "layer_norm", "gelu", "cumsum"])
def test_nothing_comes_back_to_the_host(name, bounds, monkeypatch):
    op, copies, plain = OPS[name](dtype="bf16"), [], OnDevice.__array__
    monkeypatch.setattr(OnDevice, "__array__", lambda *args, **named: copies.append(1) or plain(*args, **named))
    shape = dict.fromkeys(op.dims, 3)
    values = {each.name: np.full(each.extents(shape), 0.75) for each in op.inputs.values()}
    expect(op, values, shape, bounds, site=offload.site_on(TorchOnCpu(), 1000))
    assert not copies


def attention(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def convolution(x, w):
    y = torch.nn.functional.conv2d(x, w, padding=1)
    y[:, 1:] += 1
    return torch.nn.functional.max_pool2d(y, 2).flip(-1).roll(1, -2)


@pytest.mark.parametrize("bounds", [STRICT, REGROUPED], ids=["as written", "regrouped"])
@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (attention, dict(q="b h n d", k="b h n d", v="b h n d", grads=["q", "k", "v"])),
        (convolution, dict(x="b h n d", w="c h r s")),
    ],
    ids=["attention", "convolution"],
)
def test_a_traced_reference_has_the_same_bits(array_library, offloads_all, monkeypatch, function, operands, bounds):
    monkeypatch.setattr(windows, "_CHUNK_ELEMENTS", 18)  # The host and the GPU then gather in different parts.
    shape = dict(b=4, h=2, n=6, d=4, c=2, r=3, s=3)
    op = ref.from_torch(function, dtype="bf16", **operands)
    op = op.at([shape := {dim: shape[dim] for dim in op.free_dims}])
    shape, rng = op.nearest_fit(shape), np.random.default_rng(0)
    values = {name: each.format.round(rng.normal(size=each.extents(shape))) for name, each in op.inputs.items()}
    with offload.offloading(lambda: array_library) as used:
        theirs = op.expect(values, shape, bounds)
    assert used.describe() == f"large intervals from {array_library.name} on the GPU"
    assert [
        name for name, own in op.expect(values, shape, bounds).items() if own.differs_from(theirs[name]).any()
    ] == []


@pytest.mark.parametrize(
    ("function", "operands"),
    [(convolution, dict(x="b h n d", w="c h r s")), (lambda x, w: x @ w, dict(x="b n", w="n d"))],
    ids=["convolution", "product"],
)
def test_the_host_repeats_one_block_of_a_large_entry(offloads_all, monkeypatch, function, operands):
    monkeypatch.setattr(blocks, "_BLOCK_ELEMENTS", 8)
    shape = dict(b=3, h=2, n=8, d=12, c=4, r=3, s=3)
    op = ref.from_torch(function, dtype="bf16", **operands)
    op = op.at([shape := {dim: shape[dim] for dim in op.free_dims}])
    shape, rng = op.nearest_fit(shape), np.random.default_rng(0)
    values = {name: each.format.round(rng.normal(size=each.extents(shape))) for name, each in op.inputs.items()}
    ((name, whole),) = op.expect(values, shape, STRICT).items()
    with offload.offloading(TorchOnCpu):
        around = op.expect(values, shape, STRICT)._around
    for index in map(tuple, rng.integers(whole.low.shape, size=(6, whole.low.ndim)).tolist()):
        part, inside = around(name, index), np.zeros(whole.low.shape, bool)
        inside[part.region] = True
        assert inside[index] and inside.sum() < inside[0].size
        assert not whole[part.region].differs_from(part.expected).any()


def test_an_entry_that_is_larger_than_a_window_is_computed_in_blocks(offloads_all, monkeypatch):
    shape, sizes, plain = dict(b=2, h=2, n=32, d=32, c=4, r=3, s=3), [], OnDevice.__array_ufunc__
    op = ref.from_torch(lambda x, w: torch.nn.functional.conv2d(x, w).exp(), dtype="bf16", x="b h n d", w="c h r s")
    op = op.at([shape])
    shape, rng = op.nearest_fit(shape), np.random.default_rng(0)
    values = {name: each.format.round(rng.normal(size=each.extents(shape))) for name, each in op.inputs.items()}
    own, library = op.expect(values, shape, STRICT)["y"], TorchOnCpu()
    monkeypatch.setattr(library, "free_bytes", lambda: 1 << 21)

    def recorded(array, ufunc, *arguments, **options):
        sizes.extend([array.size] * (ufunc is np.exp))
        return plain(array, ufunc, *arguments, **options)

    monkeypatch.setattr(OnDevice, "__array_ufunc__", recorded)
    with offload.offloading(lambda: library) as used:
        assert (own.differs_from(op.expect(values, shape, STRICT)["y"]).any(), used.failure) == (False, "")
    assert 0 < max(sizes) < own.low[0].size / 3


def norms(library):
    op, shape = ref.rms_norm(dtype="f32", eps=1e-6), {"rows": 4, "n": 8}
    values = {"x": np.arange(32.0).reshape(4, 8), "w": np.ones(8)}
    with offload.offloading(lambda: library) as used:
        return op.expect(values, shape, STRICT)["y"], expect(op, values, shape)["y"], used.describe()


@pytest.mark.usefixtures("offloads_all")
class TestDistrust:
    def test_a_right_library_is_used_and_named(self):
        theirs, own, clause = norms(TorchOnCpu())
        assert (theirs.differs_from(own).any(), clause) == (False, "large intervals from PyTorch on the GPU")

    def test_a_sample_finds_a_wrong_library_and_the_host_takes_over(self):
        theirs, own, clause = norms(Lying())
        assert not theirs.differs_from(own).any()
        assert "its intervals of y are not the host's" in clause

    @pytest.mark.parametrize(("factor", "outcome"), [(1, "pass"), (1.01, "fail")])
    def test_the_host_decides_a_failure(self, project, monkeypatch, factor, outcome):
        library = Lying(honest_calls=2)
        monkeypatch.setattr(checker_module, "offloading", lambda find: offload.offloading(lambda: library))
        kernel = project.declare(
            'kg.kernel(ref.weightless_rms_norm(dtype="f32", eps=1e-6), framework="torch", backends=["cpu"], name="k", '
            'served=[{"rows": 4, "n": 8}], domain={"x": (-8, 8)})'
            f"(lambda x: x * (x.square().mean(-1, True) + 1e-6).rsqrt() * {factor})"
        )
        result = checker().check(kernel, Request("gate3", "cpu", is_control=True)).result
        assert library.honest_calls < 0
        assert ("fail" if result.findings else result.outcome) == outcome
