"""`pytest -m gate5` checks these launches against the chips in pyproject.toml, with NVRTC and no GPU."""

import kernelgate as kg
from kernelgate import references as ref


@kg.kernel(
    ref.rms_norm(dtype="bf16", eps=1e-6),
    source="../norm/norm.cu",
    served=[{"rows": 1, "n": 5120}, {"rows": 512, "n": 5120}],
)
def rmsnorm(image, x, w, y, rows, n, eps):
    image.rmsnorm[rows, 256](x, w, y, n, eps)
