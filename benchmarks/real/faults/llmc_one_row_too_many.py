"""llm.c's fused_residual_forward5 writes a row past the end, unless the rows are a multiple of 8."""

import torch
from plain_cuda import llmc

h, y, x, w = torch.ones(4, 2, 256, dtype=torch.bfloat16, device="cuda")
mean, rstd = torch.zeros(2, 2, device="cuda")
call = "fused_residual_forward5(p[0], p[1], p[2], p[3], p[4], p[4], p[5], p[5], 1, 256, 0)"
llmc("layernorm.cuh", call)(h, y, mean, rstd, x, w)
print("after a call on one row, the second holds", h[1, 0].item(), "in place of 1")
assert h[1, 0] != 1
