"""Kernels of the SHOC benchmarks."""

import functools

from excerpts import lines, source
from study_ops import exclusive_scan, gemm_by_columns, tiled

import kernelgate as kg
from kernelgate import references as ref

shoc = functools.partial(lines, "vetter/shoc")
SCAN = source("scan.cu", shoc("src/cuda/level1/scan/scan_kernel.h", (10, 19), (142, 228)))
FLOAT = "#define FPTYPE float"
REDUCE = {"opencl": source("reduce.cl", FLOAT, shoc("src/opencl/level1/reduction/reduction.cl", (11, 62)))}
GEMM = {"opencl": source("gemm.cl", FLOAT, shoc("src/opencl/level1/gemm/gemmN.cl", (23, 40), (114, 185)))}


@kg.kernel(
    exclusive_scan(dtype="f32"),
    source=SCAN,
    served=[{"rows": 1, "n": 256}],
    dims={"n": kg.dim(tile=32)},
    domain={"x": (0, 10_000)},
    inplace={"y": "x"},
)
def block_scan(image, y, n):
    image["scan_single_block<int, 256>"][1, 256, 2 * 4 * 256](y, n)


@kg.kernel(ref.row_sum(dtype="f32"), source=REDUCE, served=[{"rows": 1, "n": 4096}], dims={"n": kg.dim(step=128)})
def two_pass_sum(image, scratch, x, y, n):
    sums = scratch(4 * 8)
    image.reduce[8, 64](x, sums, kg.local(4 * 64), n)
    image.reduceNoLocal[1, 1](sums, y, 8)


@kg.kernel(gemm_by_columns(dtype="f32"), source=GEMM, inplace={"c": "before"}, **tiled(64, 16, 16))
def volkov_gemm(image, a, b, c, m, n, k, alpha, beta):
    image.sgemmNN[(m // 64, n // 16), (16, 4)](a, m, b, k, c, m, k, alpha, beta)
