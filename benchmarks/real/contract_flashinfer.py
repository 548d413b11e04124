"""FlashInfer's norm.cuh as it ships, in bf16, through its own host functions."""

from projects import PROJECTS

import kernelgate as kg
from kernelgate import references as ref

ROWS = {
    "source": PROJECTS["flashinfer"] / "include/flashinfer/norm.cuh",
    "options": [f"-I{PROJECTS['flashinfer'] / 'include'}"],
    "served": [{"rows": 16, "n": 4096}],
    "dims": {"n": kg.dim()},
    "chips": ["sm_90"],
}
EPS = 1e-6


@kg.kernel(ref.rms_norm(dtype="bf16", eps=EPS), **ROWS)
def rms_norm(lib, x, w, y, rows, n, eps, stream):
    assert lib["RMSNorm<nv_bfloat16>"](x, w, y, rows, n, n, n, eps, False, stream) == 0


@kg.kernel(ref.rms_norm(dtype="bf16", eps=EPS, weight_offset=1), **ROWS)
def gemma_rms_norm(lib, x, w, y, rows, n, eps, stream):
    assert lib["GemmaRMSNorm<nv_bfloat16>"](x, w, y, rows, n, n, n, eps, False, stream) == 0


@kg.kernel(ref.add_rms_norm(dtype="bf16", eps=EPS), inplace={"y": "x", "h": "residual"}, **ROWS)
def fused_add_rms_norm(lib, x, residual, w, rows, n, eps, stream):
    assert lib["FusedAddRMSNorm<nv_bfloat16>"](x, residual, w, rows, n, n, n, eps, False, stream) == 0
