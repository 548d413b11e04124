"""On CUDA, PyTorch's transposed convolutions change from call to call, and one turns an infinity into NaN."""

import torch
from torch import nn

torch.manual_seed(0)
layers = {
    (8, 32, 32): nn.ConvTranspose1d(32, 32, 5, dilation=3),
    (2, 8, 12, 12, 12): nn.ConvTranspose3d(8, 8, (3, 5, 7), 2, (1, 2, 3), 1, groups=4),
    (4, 8, 8, 8, 8): nn.ConvTranspose3d(8, 8, 3, padding=1),
    (2, 8, 8, 8, 8): nn.ConvTranspose3d(8, 8, 5, 2, 2),
}
results = []
for shape, layer in layers.items():
    x, layer = torch.randn(shape, device="cuda"), layer.cuda()
    results.append(len({layer(x).detach().cpu().numpy().tobytes() for _ in range(20)}))

layer, x = nn.ConvTranspose3d(8, 8, 3, 2, 1, dilation=2, bias=False), torch.ones(2, 8, 8, 8, 8)
x[:, -1] = torch.inf
nn.init.ones_(layer.weight)
on_cpu, on_gpu = (layer.to(device)(x.to(device)).isnan().sum().item() for device in ("cpu", "cuda"))
print(f"20 calls give {results} different results; an infinity gives {on_gpu} NaNs, and {on_cpu} on the CPU")
assert min(results) > 1 and on_gpu > on_cpu
