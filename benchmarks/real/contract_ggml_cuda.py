"""ggml's CUDA files as they ship, through their own static host functions."""

import numpy as np
from formulas import weightless_layer_norm
from projects import PROJECTS

import kernelgate as kg
from kernelgate import references as ref

GGML = PROJECTS["ggml_cuda"]
# A checkout that CMake has configured needs none of these.
OPTIONS = [f"-I{GGML / 'include'}", f"-I{GGML / 'src'}", "--use_fast_math", "--extended-lambda", "-DNDEBUG"]
OPTIONS += ["-DGGML_CUDA_NO_VMM", "-D_GNU_SOURCE", "-Iinclude"]
# What tells the other files about the device, and prints it.
BACKEND = ("ggml-cuda/ggml-cuda.cu", "ggml.c")
ROWS = {"served": [{"rows": 16, "n": 4096}], "dims": {"n": kg.dim()}}


def files(*names):
    return {"source": {"cuda": [GGML / f"src/{name}" for name in names]}, "options": OPTIONS, "chips": ["sm_90"]}


@kg.kernel(weightless_layer_norm(dtype="f32", eps=1e-5), **files("ggml-cuda/norm.cu"), **ROWS)
def norm(lib, x, y, rows, n, eps, stream):
    lib.norm_f32_cuda(x, y, n, rows, 1, 1, n, rows * n, rows * n, eps, stream)


ROPE = ref.rope(dtype="f32", pairing="adjacent")
CORRECTION = np.zeros((), np.dtype([("v", "f4", 2)], align=True))[()]


@kg.kernel(ROPE, **files("ggml-cuda/rope.cu"), served=[{"tokens": 16, "heads": 8, "d": 128}])
def rope(lib, x, positions, y, tokens, heads, d, base, stream):
    sizes = (d, heads, tokens, *[d, heads * d, tokens * heads * d] * 2, d, 0, tokens * heads)
    angles = (positions, 1, base, 0, 1, CORRECTION, None)
    lib["rope_norm_cuda<true, float, float>"](x, y, *sizes, *angles, None, 0, False, stream)


SOFT_MAX = np.dtype([("nheads", "i8"), ("n_head_log2", "u4"), ("sizes", "i8", 12), ("factors", "f4", 4)], align=True)


@kg.kernel(ref.softmax(dtype="f32"), **files("ggml-cuda/softmax.cu", *BACKEND), **ROWS)
def softmax(lib, x, y, rows, n, scale, stream):
    sizes = (n, rows, rows, n, rows, 1, 1, 1, 1, 1, 1, 1)
    parameters = np.array((1, 1, sizes, (scale, 0, 1, 1)), SOFT_MAX)[()]
    # The context is only for rows that outgrow shared memory.
    lib["soft_max_f32_cuda<float>"](x, None, None, y, parameters, stream, None)


NO_FUSION = np.zeros((), np.dtype([("words", "u8", 10)], align=True))[()]
PRODUCT = {**files("ggml-cuda/mmvq.cu", *BACKEND), "served": [{"m": 8, "n": 64, "k": 1024}], "dims": {"k": kg.dim()}}

for weights, number, block in (("q4_0", 2, 32), ("q4_k", 12, 256)):

    @kg.kernel(ref.linear(dtype="f32", dtypes={"a": "q8_1", "b": weights}), name=f"mmvq_{weights}", **PRODUCT)
    def mmvq(lib, a, b, c, m, n, k, stream, number=number, block=block):
        lib.mul_mat_vec_q_switch_type(
            b, number, a, None, NO_FUSION, c, k, n, m, k // block, k // 32, n, *[1] * 11, 0, stream
        )
