"""Build a project's CUDA file and call it on PyTorch's tensors, for the scripts in faults/. No kernelgate is used."""

import ctypes
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from projects import PROJECTS

HERE = Path(__file__).resolve().parent
_libc = ctypes.CDLL(None)
_libc.dlopen.restype = ctypes.c_void_p


def built(file, statement, *options, definitions=""):
    """Return a function that runs a C++ statement after a file. There `p[0]` and so on point to its tensors."""
    text = f"""#include "{file}"
    {definitions}
    struct Address {{ void* address; template <class T> operator T*() const {{ return (T*)address; }} }};
    extern "C" int run(Address* p) {{ {statement}; return cudaDeviceSynchronize(); }}"""
    headers = [
        f"-Xcompiler=-idirafter{folder}" for root in sys.path for folder in Path(root).glob("nvidia/cu*/include")
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.cu").write_text(text)
        command = ["nvcc", "-w", "-arch=native", "-shared", "-Xcompiler=-fPIC", *headers, *options]
        subprocess.run([*command, "a.cu", "-o", "a.so"], cwd=folder, check=True)
        # Lazily, since the file uses functions of others that the statement does not reach.
        handle = _libc.dlopen(f"{folder}/a.so".encode(), os.RTLD_LAZY)
    assert handle, f"{file.name} does not load"
    run = ctypes.CDLL(None, handle=handle).run

    def call(*tensors):
        assert run((ctypes.c_void_p * len(tensors))(*(each.data_ptr() for each in tensors))) == 0

    return call


def ggml(name, statement):
    root = PROJECTS["ggml_cuda"]
    options = (f"-I{root / 'include'}", f"-I{root / 'src'}", "--use_fast_math", "--extended-lambda", "-DNDEBUG")
    return built(root / f"src/ggml-cuda/{name}", statement, *options)


def llmc(name, statement):
    options = ("--use_fast_math", "-DENABLE_BF16", "-include", HERE / "include/llmc_prelude.h")
    return built(PROJECTS["llmc"] / f"llmc/{name}", statement, *options, definitions="cudaDeviceProp deviceProp;")


def vllm(name, statement):
    root = Path(torch.__file__).parent
    folders = (root / "include", root / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    libraries = (f"-L{root / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu")
    options = ("-std=c++20", "--expt-relaxed-constexpr", *(f"-I{each}" for each in folders), *libraries)
    return built(PROJECTS["vllm"] / f"csrc/{name}", statement, *options)
