"""Formulas that several projects' declarations share."""

import kernelgate as kg


@kg.op(a="m k", b="k n", out={"c": "m n"})
def matmul(f, a, b):
    return f.sum(a * b, "k")


@kg.op(a="m k", b="k n", before="m n", out={"c": "m n"})
def gemm(f, a, b, before, alpha=1.5, beta=0.75):
    return alpha * f.sum(a * b, "k") + beta * before


@kg.op(a="rows n", b="rows n", out={"y": "rows"})
def dot(f, a, b):
    return f.sum(a * b, "n")


@kg.op(x="rows n", w="n", b="n", out={"y": "rows n", "mean": "rows: f32", "rstd": "rows: f32"})
def layer_norm_with_moments(f, x, w, b, eps=1e-5):
    mean, variance = f.moments(x, "n")
    rstd = f.rsqrt(variance + eps)
    return {"y": (x - mean) * rstd * w + b, "mean": mean, "rstd": rstd}


@kg.op(x="m n", out={"y": "n m"})
def transposed(f, x):
    return x


@kg.op(a="k m", b="n k", before="n m", out={"c": "n m"})
def gemm_by_columns(f, a, b, before, alpha=1.5, beta=0.75):
    return alpha * f.sum(a * b, "k") + beta * before


@kg.op(x="rows n: i32", out={"y": "rows n: i32"})
def exclusive_scan(f, x):
    return f.cumsum(x, "n") - x


def tiled(m, n, k):
    """Return `served` and `dims` for a product of whole tiles."""
    steps = {"m": m, "n": n, "k": k}
    return {
        "served": [{"m": 2 * m, "n": 3 * n, "k": 256}],
        "dims": {dim: kg.dim(step=step) for dim, step in steps.items()},
    }
