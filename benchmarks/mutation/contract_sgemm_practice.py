"""Two steps of NVIDIA_SGEMM_PRACTICE."""

import functools

from excerpts import lines, source
from study_ops import gemm, tiled

import kernelgate as kg

practice = functools.partial(lines, "wangzyon/NVIDIA_SGEMM_PRACTICE")
FRAGMENTS = source("fragments.cu", practice("src/kernel/kernel_5.cuh", (8, 88)))
PREFETCH = source("prefetch.cu", practice("src/kernel/kernel_7.cuh", (8, 180)))


@kg.kernel(gemm(dtype="f32"), source=FRAGMENTS, inplace={"c": "before"}, **tiled(64, 64, 8))
def fragment_gemm(image, a, b, c, m, n, k, alpha, beta):
    image["mysgemm_v5<64, 64, 8, 4, 4>"][(n // 64, m // 64), 256](m, n, k, alpha, a, b, beta, c)


@kg.kernel(gemm(dtype="f32"), source=PREFETCH, inplace={"c": "before"}, **tiled(64, 64, 16))
def prefetching_gemm(image, a, b, c, m, n, k, alpha, beta):
    image["mysgemm_v7<64, 64, 16, 4, 4>"][(n // 64, m // 64), 256](m, n, k, alpha, a, b, beta, c)
