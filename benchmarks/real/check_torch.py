"""Triton kernels of Liger, flash-linear-attention and Triton's tutorial, each in one `kg.check` against its reference.

Run it as `pytest benchmarks/real/check_torch.py`. Liger's references are PyTorch's layers and those of Llama.
"""

import functools
import os

import pytest
import torch
from torch.nn import functional
from triton_setup import DEVICE, load, tutorial

import kernelgate as kg

EPS = 1e-6


def drawn(*shape, dtype=torch.bfloat16, has_gradient=True):
    return torch.randn(*shape, dtype=dtype, device=DEVICE, requires_grad=has_gradient)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def liger():
    return load("liger_kernel.ops")


def test_rms_norm(liger):
    def plain(x, w):
        h = x.float()
        return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)

    kg.check(lambda x, w: liger.LigerRMSNormFunction.apply(x, w, EPS), plain, drawn(4, 200), drawn(200))


def test_layer_norm(liger):
    def plain(x, w, b):
        return functional.layer_norm(x, w.shape, w, b, EPS)

    kg.check(lambda *args: liger.LigerLayerNormFunction.apply(*args, EPS), plain, drawn(4, 200), drawn(200), drawn(200))


@pytest.mark.parametrize(
    ("name", "activation"),
    [("SiLU", functional.silu), ("GELU", functools.partial(functional.gelu, approximate="tanh"))],
)
def test_glu(liger, name, activation):
    fused, inputs = getattr(liger, f"Liger{name}MulFunction").apply, (drawn(3, 96), drawn(3, 96))
    # Each width is compiled anew.
    kg.check(fused, lambda a, b: activation(a) * b, *inputs, overwritten=["a", "b"], dims={("a", 1): None})


def test_rope(liger):
    def plain(q, k, cos, sin):
        cos, sin = (table.repeat(1, 1, 2)[:, None] for table in (cos, sin))
        return [x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin for x in (q, k)]

    def fused(q, k, cos, sin):
        return liger.LigerRopeFunction.apply(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))

    tables = (drawn(1, 3, 8, has_gradient=False) for _ in range(2))
    kg.check(fused, plain, drawn(2, 4, 3, 16), drawn(2, 2, 3, 16), *tables, overwritten=["q", "k"])


def test_cross_entropy(liger):
    def fused(logits, target):
        return liger.LigerCrossEntropyFunction.apply(logits, target, None)[0]

    def plain(logits, target):
        return functional.cross_entropy(logits, target)

    target = torch.tensor([5, -100, 0, 99], device=DEVICE)
    kg.check(fused, plain, drawn(4, 100, dtype=torch.float32), target, overwritten="logits")


def test_kl_divergence(liger):
    def fused(predicted, target):
        return liger.LigerKLDivLossFunction.apply(predicted, target, "batchmean", True)

    def plain(predicted, target):
        return functional.kl_div(predicted, target, reduction="batchmean", log_target=True)

    predicted, target = (drawn(4, 100, dtype=torch.float32, has_gradient=each) for each in (True, False))
    kg.check(fused, plain, predicted, target)


def test_simple_gla():
    gla, naive = load("fla.ops.simple_gla"), load("fla.ops.simple_gla.naive")
    q, k, v = (drawn(1, 72, 1, 16, has_gradient=False) for _ in range(3))
    g = -torch.rand(1, 72, 1, device=DEVICE)
    plain = functools.partial(naive.naive_recurrent_simple_gla, output_final_state=False)
    kg.check(gla.chunk_simple_gla, plain, q, k, v, g, matmul="bf16", domain={"g": (-20, 0)})


def test_hgrn():
    hgrn, naive = load("fla.ops.hgrn"), load("fla.ops.hgrn.naive")
    x, g = drawn(1, 136, 4, dtype=torch.float32, has_gradient=False), -torch.rand(1, 136, 4, device=DEVICE)
    kg.check(hgrn.chunk_hgrn, naive.naive_recurrent_hgrn, x, g, domain={"g": (-20, 0)})


@pytest.mark.skipif("TRITON_DIR" not in os.environ, reason="set TRITON_DIR to a checkout of Triton")
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("has_gradient", [False, True], ids=["forward", "backward"])
def test_tutorial_attention(has_gradient, causal):
    attention = tutorial("06-fused-attention.py").attention

    def plain(q, k, v):
        scores = q @ k.mT * 0.5
        if causal:
            scores[:, :, torch.ones(scores.shape[-2:], device=q.device).tril() == 0] = -torch.inf
        return scores.float().softmax(-1).half() @ v

    def fused(q, k, v):
        return attention(q, k, v, causal, 0.5, False)

    # The backward pass scales k, and rounds it to f16 again: see faults/tutorial_rounds_scaled_keys.py.
    options = {"matmul": "f16"} if has_gradient else {}
    q, k, v = (drawn(1, 2, 128, 64, dtype=torch.float16, has_gradient=has_gradient) for _ in range(3))
    kg.check(fused, plain, q, k, v, **options)
