"""The backward pass of the Triton tutorial's attention rounds scaled keys to f16, so a probability can exceed 1."""

import torch
from triton_setup import DEVICE, tutorial

q, k, v = (torch.zeros(1, 1, 128, 64, dtype=torch.float16, device=DEVICE) for _ in range(3))
q[..., 0], k[..., 0, 0] = 28, 28  # Every query sees the first key alone, with a score of 392.
o = tutorial("06-fused-attention.py").attention(q, k, v.requires_grad_(), False, 0.5, False)
share = torch.autograd.grad(o, v, torch.ones_like(o))[0][0, 0, 0, 0].item() / 128
print("the backward pass gives the one key that counts a probability of", share)
assert abs(share - 1) > 0.02
