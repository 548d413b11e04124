"""llm.c's files as they ship, in bf16, through their own host functions."""

from projects import PROJECTS

import kernelgate as kg
from kernelgate import references as ref

BUILD = {"options": ["--use_fast_math", "-DENABLE_BF16", "-include include/llmc_prelude.h"], "chips": ["sm_90"]}
NORMS = {"source": PROJECTS["llmc"] / "llmc/layernorm.cuh", **BUILD}
ROWS = {"served": [{"rows": 64, "n": 768}], "dims": {"n": kg.dim(step=8)}, **NORMS}
EPS = 1e-5


@kg.kernel(ref.layer_norm(dtype="bf16", eps=EPS), **ROWS)
def layer_norm(lib, x, w, b, y, rows, n, stream):
    lib.layernorm_forward(y, None, None, x, w, b, 1, rows, n, stream)


@kg.op(x="rows n", residual="rows n", out={"y": "rows n"})
def add(f, x, residual):
    return x + residual


@kg.kernel(add(dtype="bf16"), served=[{"rows": 8, "n": 4096}], dims={"n": kg.dim(step=2048)}, **NORMS)
def residual(lib, x, residual, y, rows, n, stream):
    lib.residual_forward(y, x, residual, rows * n, stream)


@kg.op(x="rows n", residual="rows n", w="n", b="n", out={"y": "rows n", "h": "rows n"})
def add_layer_norm(f, x, residual, w, b, eps):
    """The norm reads the sum as it is stored."""
    h = f.round(x + residual)
    mean, variance = f.moments(h, "n")
    return {"y": (h - mean) * f.rsqrt(variance + eps) * w + b, "h": h}


@kg.kernel(add_layer_norm(dtype="bf16", eps=EPS), **ROWS)
def fused_residual(lib, x, residual, w, b, y, h, rows, n, scratch, stream):
    lib.fused_residual_forward5(h, y, scratch(4 * rows), scratch(4 * rows), x, residual, w, b, rows, n, stream)


CLASSIFIER = {"source": PROJECTS["llmc"] / "llmc/fused_classifier.cuh", **BUILD}
# With fewer logits than its threads read at once, the kernel hangs.
CLASSIFIER["dims"] = {"n": kg.dim(step=8, min=8192)}


@kg.kernel(ref.cross_entropy(dtype="bf16"), served=[{"rows": 8, "n": 50304}], **CLASSIFIER)
def softmax_loss(lib, logits, target, loss, rows, n, stream):
    lib.cudaMemsetAsync(loss, 0, 4 * rows, stream)
    lib["fused_classifier<floatX, false>"](logits, loss, 1, target, 1, rows, n, n, None, stream)


@kg.op(x="heads t keys", before="heads t keys", out={"y": "heads t keys"}, sizes={"keys": lambda t: t})
def causal_softmax(f, x, before, scale):
    """Above the diagonal, the output keeps what it held."""
    visible = f.position("keys") <= f.position("t")
    return f.where(visible, f.softmax(f.where(visible, scale * x, -f.inf), "keys"), before)


ATTENTION = {"source": PROJECTS["llmc"] / "llmc/attention.cuh", **BUILD, "dims": {"t": kg.dim(step=4)}}
ATTENTION["options"] = [*BUILD["options"], f"-include {PROJECTS['llmc'] / 'llmc/matmul.cuh'}"]


@kg.kernel(
    causal_softmax(dtype="bf16", scale=0.125), inplace={"y": "before"}, served=[{"heads": 2, "t": 256}], **ATTENTION
)
def attention_softmax(image, x, y, heads, t, scale):
    # Its only host function is the whole of attention, with two products by cuBLAS. A warp takes a row.
    image.softmax_forward_kernel5[-(-heads * t // 8), 256](y, scale, x, heads, t)
