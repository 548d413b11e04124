"""What a trace makes of a PyTorch function, and what the gates learn from it."""

import functools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from kernelgate import references as ref
from kernelgate.references._errors import DeclarationError
from kernelgate.references._protocol import STRICT, Integers
from kernelgate.references._torch import reference, structure

from support.paths import TESTS

pytestmark = pytest.mark.slow


def traced(function, shape, dtype="f32", **arguments):
    return ref.from_torch(function, dtype=dtype, **arguments).at([shape])


def intervals(op, **values):
    arrays = {name: np.array(each, float) for name, each in values.items()}
    return op.expect(arrays, op.nearest_fit(op.base), STRICT)


@pytest.mark.nightly
def test_each_op_and_its_gradient_agree_with_pytorch_on_its_own_samples():
    # Importing PyTorch's samples freezes its switches, so they get a process of their own.
    done = subprocess.run([sys.executable, "-m", "support.oracles.opinfo"], cwd=TESTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[-1]) > 300


def doubled_first_row(x):
    x = x.clone()
    x[0] *= 2
    return x


@pytest.mark.parametrize(
    ("function", "batch", "reduced"),
    [
        (lambda x: x.softmax(-1), ("rows",), ("n",)),
        (lambda x: x.exp(), ("rows", "n"), ()),
        (lambda x: x.reshape(-1).exp().reshape(x.shape), ("rows", "n"), ()),
        (lambda x: x.clamp(max=x.amax(0, keepdim=True) + 1), ("n",), ("rows",)),
        (lambda x: x.roll(1, 0), ("n",), ()),
        (lambda x: x / len(x), ("n",), ()),
        (lambda x: x.tril(), (), ()),
        (lambda x: x + torch.arange(len(x))[:, None], ("n",), ()),
        (lambda x: torch.cat([x[:12], 2 * x[12:]]), ("n",), ()),
        (doubled_first_row, ("n",), ()),
        (lambda x: x.cumsum(0), ("n",), ("rows",)),
        (lambda x: x.t().reshape(x.shape), (), ()),
        (lambda x: (x.reshape(2, -1) * torch.tensor([[1.0], [2.0]])).reshape(x.shape), ("n",), ()),
    ],
)
def test_a_batch_dimension_is_one_whose_entries_depend_on_neither_each_other_nor_their_place(function, batch, reduced):
    op = traced(function, {"rows": 32, "n": 10}, x="rows n")
    assert (op.batch_dims, op.reduced_dims["x"]) == (batch, reduced)


def test_the_batch_of_a_convolution_is_told_without_evaluating_it(monkeypatch):
    monkeypatch.delattr(structure, "compute")
    shape = dict(b=5, c=2, h=9, w=9, o=3, r=3, s=3)
    op = traced(lambda x, f: functional.conv2d(x, f, padding=1).relu(), shape, x="b c h w", f="o c r s")
    assert op.batch_dims == ("b", "o")


def test_the_size_of_a_convolution_follows_from_the_others():
    shape = {"batch": 2, "c": 8, "length": 10, "o": 4, "k": 3}
    op = traced(lambda x, w: functional.conv1d(x, w, stride=2), shape, x="batch c length", w="o c k")
    assert (op.outputs["y"].dims, op.derived_dims) == (("batch", "o", "y_2"), ("y_2",))
    assert op.nearest_fit(shape | {"length": 21})["y_2"] == 10
    assert "raises RuntimeError" in op.shape_error(shape | {"length": 2, "y_2": 1})
    assert (op.row_dims("x"), op.row_dims("w")) == (("c",), ("c", "k"))


def test_a_batch_that_the_reference_itself_refuses_is_not_tried():
    op = traced(lambda x: functional.group_norm(x, 4), {"rows": 8, "c": 4}, x="rows c")
    assert [op.shape_error(op.nearest_fit({"rows": rows, "c": 4})) is None for rows in (1, 2)] == [False, True]


def test_an_index_takes_the_values_that_its_use_allows():
    op = traced(
        lambda x, target: functional.cross_entropy(x, target), {"rows": 4, "n": 10}, x="rows n", target="rows: i64"
    )
    assert op.integers == {"target": Integers(0, -1, "n", -100)}


def test_a_rounding_to_16_bits_may_be_taken_or_left_but_one_to_fp8_may_not():
    def scaled(dtype):
        return lambda x: (x * (1 + 2.0**-10)).to(dtype).float()

    (optional,) = intervals(traced(scaled(torch.bfloat16), {"n": 1}, x="n"), x=[1]).values()
    assert (optional.low[0], optional.high[0]) == (1, 1 + 2.0**-10)
    (required,) = intervals(traced(scaled(torch.float8_e4m3fn), {"n": 1}, x="n"), x=[1]).values()
    assert (required.low[0], required.high[0]) == (1, 1)


def test_padding_may_be_multiplied_or_skipped():
    op = traced(lambda x, w: functional.conv1d(x, w, padding=1), dict(b=1, c=1, n=2, o=1, k=3), x="b c n", w="o c k")
    (expected,) = intervals(op, x=[[[2, 3]]], w=[[[np.nan, 1, 1]]]).values()
    assert expected.admits(np.array([[[np.nan, np.nan]]])).all()
    assert expected.admits(np.array([[[5.0, 3.0]]])).tolist() == [[[True, False]]]


def test_packed_words_are_taken_apart_exactly():
    op = traced(lambda word, scale: ((word >> 28) & 15) * scale + (word & 15), {"n": 1}, word="n: i32", scale="n")
    (expected,) = intervals(op, word=[-(2**31) + 2**28 + 3], scale=[0.5]).values()
    assert (expected.low[0], expected.high[0], op.exact_inputs) == (7.5, 7.5, {"word"})


def test_an_index_that_is_in_doubt_leaves_what_it_takes_unjudged():
    op = traced(lambda x, table: table.gather(0, (x / 3).argmax(0, keepdim=True)), {"n": 2}, x="n", table="n")
    assert intervals(op, x=[1, 2], table=[10, 20])["y"].low.tolist() == [20]
    assert intervals(op, x=[1, 1 + 2.0**-23], table=[10, 20])["y"].unjudged.all()


def test_a_loop_may_be_longer_than_python_recurses():
    def scan(x):
        state, out = 0, torch.empty_like(x)
        for step in range(len(x)):
            out[step] = state = state + x[step]
        return out

    op = traced(scan, {"t": 600}, x="t")
    assert intervals(op, x=np.ones(600))["y"].low.tolist() == list(range(1, 601))


def test_the_digest_follows_what_a_reference_computes_and_not_its_spelling():
    forms = (lambda x: x * 2 + 1, lambda x: torch.add(x.mul(2), 1), lambda x: x * 3 + 1, lambda x: (x * 2 + 1).flip(0))
    digests = [traced(form, {"n": 4}, x="n").digest for form in forms]
    assert [digests.index(digest) for digest in digests] == [0, 0, 2, 3]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: functional.dropout(x, 0.1), r"test_tracing.py:\d+ draws random numbers"),
        (lambda x: x if x.sum() > 0 else -x, r"test_tracing.py:\d+ reads a tensor's value"),
        (lambda x: x[x > 0], r"test_tracing.py:\d+ indexes with a mask"),
        (lambda x: torch.fft.fft(x).real, r"test_tracing.py:\d+ calls aten._fft_r2c"),
        (lambda x: x.view(torch.int32), "as another type"),
        (lambda x: x.reshape(3), "raises RuntimeError"),
        (lambda x: 3, "must return a tensor"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_its_line(function, words):
    with pytest.raises(DeclarationError, match=words):
        traced(function, {"n": 4}, x="n")


def test_dropout_that_is_off_is_no_obstacle():
    op = traced(lambda x: functional.dropout(x, 0.1, training=False), {"n": 2}, x="n")
    assert intervals(op, x=[1, 2])["y"].low.tolist() == [1, 2]


def test_the_gradient_of_an_ignored_row_may_be_zero_beside_nan():
    def loss(x, target):
        return functional.cross_entropy(x, target, reduction="none")

    op = traced(loss, {"rows": 2, "n": 3}, x="rows n", target="rows: i64", grads=["x"])
    values = {"x": np.full((2, 3), np.nan), "target": np.array([-100.0, 1]), "grad_y": np.ones(2)}
    expected = op.expect(values, op.nearest_fit(op.base), replace(STRICT, regrouped=True))["grad_x"]
    assert expected.admits(np.zeros((2, 3))).tolist() == [[True] * 3, [False] * 3]
    assert expected.nan.all()


@pytest.mark.parametrize("reduced", [torch.sum, lambda losses: losses])
def test_the_gradient_of_a_loss_may_be_stored_before_it_is_scaled_and_no_sooner(reduced):
    op = traced(lambda x: reduced(x.float().exp().sum(1)), {"rows": 8, "n": 64}, "bf16", x="rows n", grads=["x"])
    torch.manual_seed(0)
    x, scale = torch.randn(8, 64).bfloat16(), reduced(torch.randn(8))
    values, by_row = {"x": x.double().numpy(), "grad_y": scale.double().numpy()}, scale.reshape(-1, 1)
    late, twice = x.exp() * by_row, ((x.exp() * 3).float() / 3).bfloat16() * by_row.bfloat16().float()
    for bounds, admitted in ((STRICT, [False, False]), (replace(STRICT, regrouped=True), [True, False])):
        expected = op.expect(values, op.nearest_fit(op.base), bounds)["grad_x"]
        assert [expected.admits(each.bfloat16().double().numpy()).all() for each in (late, twice)] == admitted


@pytest.mark.parametrize(("after", "is_exact"), [(torch.relu, True), (lambda y: y.relu() * 3, False)])
def test_a_cut_leaves_an_input_exact_unless_a_kernel_could_scale_it_first(after, is_exact):
    op = traced(lambda a, b: after(a @ b), {"m": 2, "k": 4, "n": 2}, a="m k", b="k n", matmul="tf32")
    expected = intervals(op, a=np.ones((2, 4)), b=np.ones((4, 2)))["y"]
    assert ((expected.radius == 0).all(), op.operand_bits("y")) == (is_exact, None if is_exact else 11)


def test_a_large_batch_is_evaluated_in_parts_with_the_same_intervals(monkeypatch):
    op = traced(lambda x, w: (x @ w).max(1), {"rows": 7, "k": 3, "n": 4}, x="rows k", w="k n")
    rng = np.random.default_rng(0)
    values = {"x": rng.integers(9, size=(7, 3)) / 3, "w": rng.integers(9, size=(3, 4))}
    whole = intervals(op, **values)
    monkeypatch.setattr(reference, "_MOST_WORK", op.work(op.base) * 0.45)
    for name, parts in intervals(op, **values).items():
        assert np.array_equal(
            [parts.low, parts.high, parts.radius], [whole[name].low, whole[name].high, whole[name].radius]
        )


def test_a_table_that_the_reference_keeps_is_made_anew_or_refused():
    class Shifted(torch.nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(3.0)
            return x + self.table

    module = Shifted()
    assert (traced(module, {"rows": 4, "n": 3}, x="rows n").batch_dims, module.table) == (("rows",), None)
    table = functools.cache(lambda: torch.arange(3.0))
    traced(lambda x: x + table(), {"n": 3}, x="n")
    with pytest.raises(DeclarationError, match="keeps a tensor from one call to the next"):
        traced(lambda x: x + table(), {"n": 3}, x="n")
