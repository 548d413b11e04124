"""Time whole processes that gate a large kernel on CUDA, beside one that only starts PyTorch and CUDA."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

START = "import torch\ntorch.ones(1, device='cuda')\n"
ATTENTION = """
import torch
import kernelgate as kg
from kernelgate import references as ref

SHAPE = dict(heads=32, kv_heads=32, q_len={tokens}, kv_len={tokens}, d=128)

@kg.kernel(ref.attention(dtype="bf16", causal=True), framework="torch", served=[SHAPE])
def attention(q, k, v):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
"""
NORM = """
import time, torch
import kernelgate as kg

def plain(x, w, b):
    return torch.nn.functional.layer_norm(x.float(), w.shape, w.float(), b.float()).to(x.dtype)

def fused(x, w, b):
    return torch.nn.functional.layer_norm(x, w.shape, w, b)

for rows, n in {shapes}:
    operands = [torch.randn(*each, device="cuda").bfloat16() for each in ((rows, n), (n,), (n,))]
    started = time.monotonic()
    kg.check(fused, plain, *operands)
    print(f"  kg.check at {{rows}} x {{n}}: {{time.monotonic() - started:.1f}} s", flush=True)
"""


def seconds(name, text, *command):
    """Run a file in a folder of its own, and return how long that took."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text)
        started = time.monotonic()
        subprocess.run([sys.executable, *command, name], cwd=folder, check=True)
        return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="of the attention (default: 4096)")
    tokens = parser.parse_args().tokens
    peer = seconds("start.py", START)
    print(f"starting PyTorch and CUDA: {peer:.1f} s", flush=True)
    pytest = ("-m", "pytest", "-q", "--backend=cuda")
    for title, *run in (
        (f"causal attention, 32 x {tokens} x 128", "contract_attention.py", ATTENTION.format(tokens=tokens), *pytest),
        ("two layer norms", "norm.py", NORM.format(shapes=[(16384, 8192), (64, 1024)])),
    ):
        spent = seconds(*run)
        print(f"{title}: {spent:.1f} s, {spent / peer:.1f} times the start", flush=True)


if __name__ == "__main__":
    main()
