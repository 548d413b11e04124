"""ggml's CUDA RoPE gives its angle unreduced to a fast sine and cosine, whose error grows with the position."""

import torch
from plain_cuda import ggml

positions = torch.arange(1 << 20, dtype=torch.int32, device="cuda")
x, y = torch.tensor([1.0, 0.0], device="cuda").repeat(2, 1 << 20, 1)
sizes, rest = "2, 1, 1 << 20, 2, 2, 0, 2, 2, 0, 2, 0, 1 << 20", "1, 10000, 0, 1, {}, nullptr, nullptr, 0, false, 0"
ggml("rope.cu", f"rope_norm_cuda<true, float, float>(p[0], p[1], {sizes}, p[2], {rest})")(x, y, positions)
errors = (y[:, 1] - positions.double().sin()).abs()
print("the sine errs by up to", {count: errors[:count].max().item() for count in (1 << 12, 1 << 17, 1 << 20)})
assert errors.max() > 0.01 > errors[:4096].max()
