"""vLLM's norms and activations as they ship, in bf16, through their own host functions, which take tensors."""

import numpy as np
from projects import PROJECTS

import kernelgate as kg
from kernelgate import references as ref

# vLLM's build takes back these macros of PyTorch's.
NO_HALVES = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
ROWS = {"served": [{"rows": 16, "n": 4096}], "dims": {"n": kg.dim()}, "chips": ["sm_90"]}
ROWS["options"] = [f"-U__CUDA_NO_{name}__" for name in NO_HALVES]
NORMS = {"source": PROJECTS["vllm"] / "csrc/layernorm_kernels.cu", **ROWS}
ACTIVATIONS = {"source": PROJECTS["vllm"] / "csrc/activation_kernels.cu", **ROWS}
EPS = 1e-6


@kg.kernel(ref.rms_norm(dtype="bf16", eps=EPS, rounds=["normed"]), takes={"x": ["strided"]}, **NORMS)
def rms_norm(lib, x, w, y, eps):
    lib.rms_norm(y, x, w, eps)


ADD_NORM = ref.add_rms_norm(dtype="bf16", eps=EPS, rounds=["sum", "normed"])


@kg.kernel(ADD_NORM, inplace={"y": "x", "h": "residual"}, takes={"x": ["strided"]}, **NORMS)
def fused_add_rms_norm(lib, x, residual, w, eps):
    lib.fused_add_rms_norm(x, residual, w, eps)


def side_by_side(gate, up):
    return {"gate_up": np.concatenate([gate, up], axis=1)}


GATED = {"pack": side_by_side, **ACTIVATIONS}


@kg.kernel(ref.swiglu(dtype="bf16", rounds=["activation"]), **GATED)
def silu_and_mul(lib, gate_up, y):
    lib.silu_and_mul(y, gate_up)


@kg.kernel(ref.geglu(dtype="bf16", rounds=["activation"]), **GATED)
def gelu_and_mul(lib, gate_up, y):
    lib.gelu_and_mul(y, gate_up)


@kg.kernel(ref.geglu(dtype="bf16", approximate="tanh", rounds=["activation"]), **GATED)
def gelu_tanh_and_mul(lib, gate_up, y):
    lib.gelu_tanh_and_mul(y, gate_up)


@kg.kernel(ref.gelu(dtype="bf16", approximate="tanh"), **ACTIVATIONS)
def gelu_new(lib, x, y):
    lib.gelu_new(y, x)


@kg.op(x="rows n", out={"y": "rows n"})
def quick_gelu(f, x):
    return x * f.sigmoid(1.702 * x)


@kg.kernel(quick_gelu(dtype="bf16"), **ACTIVATIONS)
def gelu_quick(lib, x, y):
    lib.gelu_quick(y, x)
