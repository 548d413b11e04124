"""The tensor-core product of NVIDIA's developer blog."""

from excerpts import lines, source
from study_ops import gemm_by_columns, tiled

import kernelgate as kg

POST = "posts/tensor-cores/simpleTensorCoreGEMM.cu"
WMMA = source("wmma.cu", lines("NVIDIA-developer-blog/code-samples", POST, (55, 56), (64, 128)))


@kg.kernel(
    gemm_by_columns(dtype="f32", dtypes=dict.fromkeys("ab", "f16")),
    source=WMMA,
    inplace={"c": "before"},
    **tiled(16, 16, 16),
)
def wmma_gemm(image, a, b, c, m, n, k, alpha, beta):
    image.wmma_example[(-(-m // 32), -(-n // 32)), (64, 2)](a, b, c, m, n, k, alpha, beta)
