"""Kernels of NVIDIA's cuda-samples."""

from excerpts import lines, source
from study_ops import dot, exclusive_scan, matmul, tiled, transposed

import kernelgate as kg
from kernelgate import references as ref

GROUPS = "#include <cooperative_groups.h>\nnamespace cg = cooperative_groups;\nusing uint = unsigned;"
FIRST = "__global__ void first(float* y, const float* x) { *y = *x; }"


def sample(path, *spans):
    return lines("NVIDIA/cuda-samples", f"Samples/{path}", *spans)


FENCE = "2_Concepts_and_Techniques/threadFenceReduction/threadFenceReduction_kernel.cuh"
REDUCE = source("reduce.cu", GROUPS, sample(FENCE, (53, 118), (130, 130), (152, 206)), FIRST)
SCAN = source("scan.cu", GROUPS, sample("2_Concepts_and_Techniques/scan/scan.cu", (38, 118)))
DOT = source("dot.cu", GROUPS, sample("2_Concepts_and_Techniques/scalarProd/scalarProd_kernel.cuh", (40, 97)))
TRANSPOSE = source("transpose.cu", GROUPS, sample("6_Performance/transpose/transpose.cu", (56, 57), (166, 189)))
MATMUL = source("matmul.cu", sample("0_Introduction/matrixMul/matrixMul.cu", (58, 126)))


@kg.kernel(ref.row_sum(dtype="f32"), source=REDUCE, served=[{"rows": 1, "n": 100_000}], dims={"n": kg.dim(tile=256)})
def single_pass_sum(image, scratch, x, y, n):
    blocks = min(-(-n // 256), 160)
    sums = scratch(4 * blocks)
    image["reduceSinglePass<128, false>"][blocks, 128, 4 * 128](x, sums, n)
    image.first[1, 1](y, sums)


@kg.kernel(exclusive_scan(dtype="f32"), source=SCAN, served=[{"rows": 8, "n": 1024}], domain={"x": (0, 10_000)})
def scan(image, x, y, rows, n):
    image.scanExclusiveShared[rows, 256](y, x, n)


@kg.kernel(dot(dtype="f32"), source=DOT, served=[{"rows": 12, "n": 4096}], dims={"n": kg.dim(tile=1024)})
def scalar_products(image, a, b, y, rows, n):
    image.scalarProdGPU[4, 256](y, a, b, rows, n)


@kg.kernel(
    transposed(dtype="f32"), source=TRANSPOSE, served=[{"m": 96, "n": 160}], dims=dict.fromkeys("mn", kg.dim(step=32))
)
def transpose(image, x, y, m, n):
    image.transposeNoBankConflicts[(n // 32, m // 32), (32, 16)](y, x, n, m)


@kg.kernel(matmul(dtype="f32"), source=MATMUL, **tiled(16, 16, 16))
def block_matmul(image, a, b, c, m, n, k):
    image["MatrixMulCUDA<16>"][(n // 16, m // 16), (16, 16)](c, a, b, k, n)
