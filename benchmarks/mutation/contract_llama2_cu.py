"""A kernel of llama2.cu."""

from excerpts import lines, source

import kernelgate as kg

GATE = source("gate.cu", "#include <cuda_fp16.h>", lines("ankan-ban/llama2.cu", "llama2.cu", (191, 199)))


@kg.op(gate="rows n", up="rows n", out={"y": "rows n"})
def gated(f, gate, up):
    return gate * f.sigmoid(gate) * up


@kg.kernel(gated(dtype="f16"), source=GATE, served=[{"rows": 4, "n": 1376}], inplace={"y": "gate"})
def silu_mul(image, up, y, rows, n):
    image.silu_element_wise_mul_kernel[-(-rows * n // 256), 256](y, up, rows * n)
