"""Kernels of myGEMM, an OpenCL tutorial."""

import functools

from excerpts import lines, source
from study_ops import tiled, transposed

import kernelgate as kg

kernels = functools.partial(lines, "CNugteren/myGEMM", "src/kernels.cl")
TILED = {"opencl": source("tiled.cl", "#define TS 16", kernels((87, 129)))}
TRANSPOSE = {"opencl": source("transpose.cl", "#define TRANSPOSEX 16\n#define TRANSPOSEY 16", kernels((1247, 1277)))}


@kg.op(a="k m", b="n k", out={"c": "n m"})
def matmul_by_columns(f, a, b):
    return f.sum(a * b, "k")


@kg.kernel(matmul_by_columns(dtype="f32"), source=TILED, **tiled(16, 16, 16))
def tiled_matmul(image, a, b, c, m, n, k):
    image.myGEMM2[(m // 16, n // 16), (16, 16)](m, n, k, a, b, c)


@kg.kernel(
    transposed(dtype="f32"), source=TRANSPOSE, served=[{"m": 40, "n": 56}], dims=dict.fromkeys("mn", kg.dim(tile=16))
)
def transpose(image, x, y, m, n):
    image.transpose[(-(-n // 16), -(-m // 16)), (16, 16)](n, m, x, y)
