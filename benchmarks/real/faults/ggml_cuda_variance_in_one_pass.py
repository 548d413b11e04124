"""ggml's CUDA norm takes the variance in one pass, so rows with a large mean are NaN or far off."""

import torch
from plain_cuda import ggml

x, y = torch.randn(2, 20, 128, generator=torch.manual_seed(0)).cuda() / 100 + 100
ggml("norm.cu", "norm_f32_cuda(p[0], p[1], 128, 20, 1, 1, 128, 0, 0, 1e-5f, 0)")(x, y)
right = torch.nn.functional.layer_norm(x.double(), [128])
worst = (y - right).abs().nan_to_num().max().item()
print(y.isnan().any(1).sum().item(), "of 20 rows are NaN; the others err by up to", worst)
assert not torch.allclose(y.double(), right, atol=0.1)
