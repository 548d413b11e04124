"""Load the Triton projects, for a GPU or for Triton's interpreter. This file does not use kernelgate."""

import functools
import importlib.util
import os
import sys
import types
from pathlib import Path

import torch
from triton.runtime import Autotuner, Heuristics

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
#: The arguments of `kg.kernel` that every Triton kernel takes.
TRITON = {"framework": "torch", "backends": [DEVICE], "chips": []}

if INTERPRETED:
    import interpreter

    interpreter.mend()


def load(name):
    """Import a module, and leave each of its package's autotuners one configuration.

    Tuning takes minutes, and its choice varies from run to run.
    """
    module, package = importlib.import_module(name), name.partition(".")[0]
    loaded = [each for key, each in sys.modules.items() if key.startswith(f"{package}.")]
    for kernel in (value for each in loaded for value in vars(each).values()):
        while isinstance(kernel, Heuristics):
            kernel = kernel.fn
        if isinstance(kernel, Autotuner):
            kernel.configs = kernel.configs[:1]
    return module


@functools.cache
def sglang_layer(path):
    """Load one file of sglang/srt/layers alone, since the package imports a whole server."""
    for name in ("sglang.srt.utils", "sglang.srt.layers.moe.topk"):
        stand_in = sys.modules.setdefault(name, types.ModuleType(name))
        stand_in.is_cuda, stand_in.is_hip, stand_in.fused_topk = torch.cuda.is_available, lambda: False, None
    file = Path(importlib.util.find_spec("sglang").origin).parent / "srt/layers" / path
    return _run_file(f"sglang_{file.stem}", file)


@functools.cache
def tutorial(name):
    """Load one of Triton's tutorials, from the checkout that TRITON_DIR names."""
    return _run_file("tutorial_" + name[:2], Path(os.environ["TRITON_DIR"], "python/tutorials", name))


def _run_file(name, file):
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def sglang_decode(q, k, v):
    """Return SGLang's decode attention of q[heads, d] over one sequence k, v[keys, kv_heads, d], with a scale of 1."""
    (heads, d), keys = q.shape, len(k)
    o, ends, splits = torch.empty_like(q), torch.tensor([0, keys], device=DEVICE), torch.tensor([1], device=DEVICE)
    parts, part_lse = torch.empty(1, heads, 1, d, device=DEVICE), torch.empty(1, heads, 1, device=DEVICE)
    # A spare slot gives an empty cache an address.
    k, v = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in (k, v))
    slots = torch.arange(keys + 1, device=DEVICE)
    decode = sglang_layer("attention/triton_ops/decode_attention.py").decode_attention_fwd
    decode(q[None], k, v, o[None], ends, slots, parts, part_lse, splits, 1, 1.0)
    return o
