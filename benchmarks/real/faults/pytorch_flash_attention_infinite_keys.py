"""PyTorch's flash attention gives NaN to a query whose last few hundred keys all score -Inf. Needs a GPU."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 32, 4096, 128, device="cuda", dtype=torch.bfloat16)
q[..., 0], k[:, :, 2048:, 0] = 1, -torch.inf
rows = []
for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION):
    with sdpa_kernel(backend):
        y = scaled_dot_product_attention(q, k, v, is_causal=True)
    rows.append(int(y[0, 0].isnan().any(-1).sum()))
print(f"of a head's 4096 rows, {rows[1]} hold a NaN with flash attention, and {rows[0]} with the plain formula")
assert rows[0] == 0 < rows[1]
