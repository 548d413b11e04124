"""Gate 4's controls."""

from typing import Any

import kernelgate as kg
from kernelgate import references as ref
from kernelgate.controls._gates.baselines import SOURCES, fault, rms_norm
from kernelgate.controls._shared import TO_TRY_ONE_HOT_ROWS, only

kg.kernel(
    ref.rms_norm(dtype="bf16", eps=1e-6),
    source=SOURCES,
    options=["-DNORM"],
    served=[{"rows": 64, "n": 64}],
    dims={"rows": only(64)},
    controls=[fault("norm_summed_in_bf16", 4, "narrow-sum", "BF16_SUM")],
)(rms_norm)


@kg.kernel(
    ref.linear(dtype="f32"),
    source=SOURCES,
    options=["-DDOT"],
    served=[{"m": 24, "n": 24, "k": 32}],
    dims={"m": only(24), "n": only(24)},
    controls=[
        fault("dot_summed_in_f16", 4, "narrow-sum", "F16_SUM"),
        fault("operands_cut_to_tf32", 4, "narrow-operand", "TF32"),
    ],
)
def dot_products(image: Any, a: Any, b: Any, c: Any, m: int, n: int, k: int) -> None:
    image.dot_products[m * n, 1](a, b, c, n, k)


@kg.kernel(
    ref.layer_norm(dtype="f32", eps=1e-5),
    source=SOURCES,
    options=["-DLAYER_NORM"],
    served=[{"rows": 4, "n": 1024}],
    dims={"rows": only(4)},
    controls=[fault("variance_off_within_drift", 4, "wrong-value", "VARIANCE_OFF", needs=TO_TRY_ONE_HOT_ROWS)],
)
def layer_norm(image: Any, x: Any, w: Any, b: Any, y: Any, rows: int, n: int, eps: float) -> None:
    image.layer_norm[rows, 1](x, w, b, y, n, eps)
