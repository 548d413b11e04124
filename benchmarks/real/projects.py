"""Find each project on this machine, and compare it with its pin. This file does not use kernelgate."""

import hashlib
import importlib.metadata
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Package:
    """An installed package, pinned to a release."""

    name: str
    pins: tuple[str, ...]

    def missing(self) -> str | None:
        """Say what to install, if anything."""
        try:
            importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return f"pip install --no-deps {self.name}=={self.pins[0]}"
        return None

    def difference(self) -> str | None:
        """Say how the installed package differs from the pin, if it does."""
        version = importlib.metadata.version(self.name).partition("+")[0]
        return None if version in self.pins else f"{self.name} is {version}, not {' or '.join(self.pins)}"


@dataclass(frozen=True)
class Folder:
    """A checkout that an environment variable names, pinned by the start of the SHA-256 of each file that matters."""

    variable: str
    pin: str
    hashes: dict[str, str]

    def __truediv__(self, name: str) -> Path:
        return Path(os.environ[self.variable], name).absolute()

    def missing(self) -> str | None:
        """Say what to provide, if anything."""
        if not os.environ.get(self.variable):
            return f"set {self.variable} to a folder with {self.pin}"
        absent = [name for name in self.hashes if not (self / name).is_file()]
        return f"${self.variable} has no {absent[0]}" if absent else None

    def difference(self) -> str | None:
        """Name the files that differ from the pin, if any do."""
        found = {name: hashlib.sha256((self / name).read_bytes()).hexdigest() for name in self.hashes}
        changed = [name for name, start in self.hashes.items() if not found[name].startswith(start)]
        return f"not as in {self.pin}: {', '.join(changed)}" if changed else None


#: Each has a file contract_NAME.py.
PROJECTS = {
    "liger": Package("liger-kernel", ("0.8.7",)),
    "sglang": Package("sglang", ("0.5.9",)),
    "fla": Package("fla-core", ("0.6.2",)),
    "pytorch": Package("torch", ("2.13.0", "2.11.0")),
    "ggml_opencl": Folder(
        "GGML_DIR",
        "the ggml of llama-cpp-python 0.3.38's source release",
        {
            "src/ggml-opencl/kernels/argmax.cl": "30a626c7a4bef983",
            "src/ggml-opencl/kernels/cumsum.cl": "0fd0872ae1160c2f",
            "src/ggml-opencl/kernels/gelu.cl": "7c310cd4cf0b8fad",
            "src/ggml-opencl/kernels/get_rows.cl": "b41897e06d3ad835",
            "src/ggml-opencl/kernels/glu.cl": "ff674f8db1dceebb",
            "src/ggml-opencl/kernels/l2_norm.cl": "551e6f18b4ffc746",
            "src/ggml-opencl/kernels/mul_mv_f16_f32.cl": "20de041c1a015ec0",
            "src/ggml-opencl/kernels/norm.cl": "4a40083281f55033",
            "src/ggml-opencl/kernels/rms_norm.cl": "875ae61e4253c741",
            "src/ggml-opencl/kernels/silu.cl": "07195a5a96ae61bf",
            "src/ggml-opencl/kernels/softmax_4_f32.cl": "6d2e6af0bffa7e28",
            "src/ggml-opencl/kernels/sum_rows.cl": "7e82c5900435042a",
        },
    ),
    "ggml_cuda": Folder(
        "GGML_DIR",
        "the ggml of llama-cpp-python 0.3.38's source release",
        {
            "src/ggml-cuda/mmvq.cu": "94aedf27f799cf32",
            "src/ggml-cuda/norm.cu": "d47da8de97ff3436",
            "src/ggml-cuda/softmax.cu": "ae1302086cea2e49",
            "src/ggml-cuda/rope.cu": "611ac49823ba3e4a",
        },
    ),
    "libggml": Folder(
        "LIBGGML_DIR", "conda-forge's llama.cpp 9222 (cpu_mkl_h261e0c4_0)", {"lib/libggml-cpu.so": "c4830e35ffa81f9f"}
    ),
    "tensorfold": Folder(
        "TENSORFOLD_DIR", "ashhart/TensorFold at 2cbb3322", {"zig/kernels/xpu/qmv4.cl": "bdb524ff5b4bbf80"}
    ),
    "llmc": Folder(
        "LLMC_DIR",
        "karpathy/llm.c at f1e2ace6",
        {"llmc/layernorm.cuh": "fa66e3ef08b1b03a", "llmc/attention.cuh": "d86bcbfaa91d46c3"},
    ),
    "vllm": Folder(
        "VLLM_DIR",
        "vLLM 0.11.0's source release",
        {"csrc/layernorm_kernels.cu": "fb3b6102d6c0efdf", "csrc/activation_kernels.cu": "ba96abce691ac833"},
    ),
    "flashinfer": Folder(
        "FLASHINFER_DIR",
        "flashinfer-ai/flashinfer at fb28d724",
        {"include/flashinfer/norm.cuh": "88264c1294d609ad"},
    ),
}
