"""Cut kernels out of other projects' checkouts, so that mutants compile quickly and none of their code is here."""

import hashlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest

#: Each repository's folder under $CHECKOUTS has the last part of its name. Lines are counted at these commits.
COMMITS = {
    "xlite-dev/LeetCUDA": "cb6a0497",
    "karpathy/llama2.c": "350e04f",
    "karpathy/llm.c": "f1e2ace6",
    "siboehm/SGEMM_CUDA": "60cba6f",
    "NVIDIA/cuda-samples": "c94ff366",
    "CNugteren/CLBlast": "eeff2514",
    "triton-lang/triton": "5c846f01",
    "andrewkchan/yalm": "6cd1ef6",
    "ankan-ban/llama2.cu": "cb0c6fa",
    "pjreddie/darknet": "f6afaabc",
    "wangzyon/NVIDIA_SGEMM_PRACTICE": "d6068b1",
    "NVIDIA-developer-blog/code-samples": "72d62ec",
    "vetter/shoc": "0aea03b",
    "CNugteren/myGEMM": "e2a3645",
}
FOLDER = Path(__file__).parent / ".kernelgate/excerpts"


def lines(repository, path, *spans):
    """Return some lines of a file. Each span is a first and a last line. Without the checkout, skip the module."""
    name = repository.partition("/")[2]
    folder = Path(os.environ.get("CHECKOUTS", "."), name)
    if not (folder / path).is_file():
        how = f"git clone https://github.com/{repository} && git -C {name} checkout {COMMITS[repository]}"
        pytest.skip(f"in the folder that $CHECKOUTS names, run: {how}", allow_module_level=True)
    text = (folder / path).read_text().splitlines(keepends=True)
    return "".join(line for first, last in spans for line in text[first - 1 : last])


def source(name, *parts):
    """Write a file of these parts, once, and return its path."""
    text = "\n".join(parts)
    path = FOLDER / hashlib.sha256(text.encode()).hexdigest()[:12] / name
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another run may be reading it.
        (unfinished := path.with_name(str(os.getpid()))).write_text(text)
        unfinished.replace(path)
    return path


def triton_module(name, *parts):
    """Import Triton functions from a file of their own."""
    path = source(f"{name}.py", "import triton", "import triton.language as tl", *parts)
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
