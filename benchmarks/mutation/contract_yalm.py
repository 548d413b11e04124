"""Kernels of yalm, an inference engine."""

import functools

from excerpts import lines, source

import kernelgate as kg

yalm = functools.partial(lines, "andrewkchan/yalm", "src/infer.cu")
HALF = "#include <cuda_fp16.h>"
PRODUCTS = source("products.cu", HALF, yalm((11, 11), (110, 134), (224, 232), (250, 268)))
SCORES = source("scores.cu", HALF, yalm((339, 362)))


@kg.op(w="n k: f16", x="k", out={"y": "n"})
def matrix_by_vector(f, w, x):
    return f.sum(w * x, "k")


@kg.kernel(
    matrix_by_vector(dtype="f32"),
    source=PRODUCTS,
    served=[{"n": 32, "k": 512}],
    dims={"n": kg.dim(step=8), "k": kg.dim(tile=32)},
)
def wide_matmul(image, w, x, y, n, k):
    image["matmul_wide<half>"][n // 8, 256](w, x, k, n, y)


@kg.op(keys="t groups d: f16", q="groups heads d", out={"y": "groups heads t"})
def grouped_scores(f, keys, q):
    return f.sum(q * keys, "d") / f.sqrt(f.size("d"))


@kg.kernel(grouped_scores(dtype="f32"), source=SCORES, served=[{"t": 100, "groups": 2, "heads": 4, "d": 64}])
def attention_scores(image, keys, q, y, t, groups, heads, d):
    image.attn_dot[(-(-t // 32), groups), (32, heads)](keys, q, d, t, t, groups * heads, groups, y)
