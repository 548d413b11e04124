"""Kernels that PyTorch launches from C++, as right_NAME and as wrong_NAME: an extension's, Inductor's, and a graph's."""

import functools
from ctypes import CDLL, c_void_p

import torch
import triton
import triton.language as tl
from torch.utils.cpp_extension import load_inline

import kernelgate as kg
from kernelgate import references as ref

# It includes nothing of PyTorch's, so that it builds in seconds.
EXTENSION = """
__global__ void sum(const float* x, float* y, int n, bool is_right) {
    __shared__ float slots[2];
    float total = 0;
    for (int half = 0; half < 2; half++) {
        if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = x[blockIdx.x * n + 2 * half + threadIdx.x / 32];
        __syncthreads();
        total += slots[0] + slots[1];
        if (is_right) __syncthreads();
    }
    if (threadIdx.x == 0) y[blockIdx.x] = total;
}
extern "C" void row_sum(const float* x, float* y, int rows, int n, bool is_right, cudaStream_t stream) {
    sum<<<rows, 64, 0, stream>>>(x, y, n, is_right);
}
"""


@functools.cache
def library():
    options = {"is_python_module": False, "no_implicit_headers": True, "extra_ldflags": ["-Wl,--no-as-needed"]}
    # Whatever TORCH_CUDA_ARCH_LIST says, this keeps the PTX.
    return CDLL(
        load_inline("kernelgate_races", "", EXTENSION, extra_cuda_cflags=["-arch=sm_90", "-lineinfo"], **options)
    )


def extension(x, y, rows, n, is_right):
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    library().row_sum(c_void_p(x.data_ptr()), c_void_p(y.data_ptr()), rows, n, is_right, stream)


@triton.jit
def staged(x, y, parts, is_right: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(parts + at, tl.load(x + at))
    if is_right:
        tl.debug_barrier()
    tl.store(y + tl.program_id(0), tl.sum(tl.load(parts + (at ^ 255))))


@torch.compile
def doubled_sums(x, is_right):
    y = x.new_empty(len(x))
    staged[(len(x),)](x * 2, y, torch.empty_like(x), is_right)
    return y / 2


def compiled(x, is_right):
    return doubled_sums(x, is_right)


@functools.cache
def captured(rows, is_right):
    x, y, parts = (torch.zeros(rows, n, device="cuda") for n in (256, 1, 256))
    staged[(rows,)](x, y, parts, is_right)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        parts.zero_()
        staged[(rows,)](x, y, parts, is_right)
    return graph, x, y, parts


def replayed(x, rows, is_right):
    graph, own_x, y, _ = captured(rows, is_right)
    own_x.copy_(x)
    graph.replay()
    return y[:, 0].clone()


for launcher, n in ((extension, 4), (compiled, 256), (replayed, 256)):
    for version in ("right", "wrong"):
        kg.kernel(
            ref.row_sum(dtype="f32"),
            name=f"{version}_{launcher.__name__}",
            framework="torch",
            backends=["cuda"],
            served=[{"rows": 4, "n": n}],
            dims={"rows": kg.dim(step=4)},
        )(functools.partial(launcher, is_right=version == "right"))
