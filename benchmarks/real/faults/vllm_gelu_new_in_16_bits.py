"""vLLM's gelu_new rounds each step to the tensor's type, so 1 + tanh cancels for negative inputs."""

import torch
from plain_cuda import vllm

x, y = torch.tensor([[-2.0, -2.5, -3.0, -3.25]] * 2, dtype=torch.bfloat16, device="cuda")
tensors = "auto x = torch::from_blob(p[0].address, {1, 4}, kind), y = torch::from_blob(p[1].address, {1, 4}, kind)"
call = f"auto kind = torch::dtype(at::kBFloat16).device(at::kCUDA); {tensors}; gelu_new(y, x)"
vllm("activation_kernels.cu", call)(x, y)
right = torch.nn.functional.gelu(x.double(), approximate="tanh")
print("it gives", y.tolist(), "for", right.tolist())
assert (y / right - 1).abs().max() > 0.1
