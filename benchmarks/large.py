"""Time whole processes that gate a large kernel on CUDA, beside one that only starts PyTorch and CUDA.

Run it twice, since the first run fills the compile caches.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from processes import measure

START = "import torch\ntorch.ones(1, device='cuda')\n"
ATTENTION = """
import torch
import kernelgate as kg
from kernelgate import references as ref

SHAPE = dict(heads=32, kv_heads=32, q_len={tokens}, kv_len={tokens}, d=128)
# FlashAttention gives NaN where whole blocks of scores are -Inf, which gate 1 would report.
DOMAIN = dict(k=(-3.39e38, float("inf")))

@kg.kernel(ref.attention(dtype="bf16", causal=True), framework="torch", served=[SHAPE], domain=DOMAIN)
def attention(q, k, v):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
"""
DECLARED_NORM = """
import torch
import kernelgate as kg
from kernelgate import references as ref

@kg.kernel(ref.rms_norm(dtype="bf16", eps=1e-6), framework="torch", served=[dict(rows={rows}, n=8192)])
def rms_norm(x, w, eps):
    return torch.nn.functional.rms_norm(x, w.shape, w, eps)
"""
CHECKED_NORM = """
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


PYTEST = ("-m", "pytest", "-q", "--backend=cuda")
RUNS = {
    "attention": ("contract_a.py", ATTENTION.format(tokens=4096), *PYTEST),
    "long-attention": ("contract_a.py", ATTENTION.format(tokens=32768), *PYTEST),
    "norm": ("contract_n.py", DECLARED_NORM.format(rows=16384), *PYTEST),
    "tenfold-norm": ("contract_n.py", DECLARED_NORM.format(rows=163840), *PYTEST),
    "check": ("norm.py", CHECKED_NORM.format(shapes=[(16384, 8192), (64, 1024), (64, 1024)])),
}


def run_file(name, text, *command):
    """Run a file in a folder of its own. Return the seconds, and the peak memory of its largest process in GiB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(text)
        cost = measure([sys.executable, *command, name], cwd=folder, stdout=None)
    return cost.seconds, cost.peak_mib / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=f"some of {', '.join(RUNS)} (default: all)")
    runs = parser.parse_args().runs
    peer, memory = run_file("start.py", START)
    print(f"starting PyTorch and CUDA: {peer:.1f} s, {memory:.1f} GiB", flush=True)
    for title in runs:
        seconds, memory = run_file(*RUNS[title])
        print(f"{title}: {seconds:.1f} s, {seconds / peer:.1f} times the start, {memory:.1f} GiB", flush=True)


if __name__ == "__main__":
    main()
