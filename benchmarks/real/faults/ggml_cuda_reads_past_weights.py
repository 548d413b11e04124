"""ggml's CUDA product of quantised weights reads a row past their end, unless their rows fill its last block."""

import re
import subprocess
import tempfile
from pathlib import Path

from projects import PROJECTS

# In both types, a row of 1,024 weights takes 576 bytes. The functions before main stand in for those of other files.
PROGRAM = """#include "ggml-cuda/mmvq.cu"
void ggml_abort(const char*, int, const char*, ...) { abort(); }
void ggml_cuda_error(const char*, const char*, const char*, int, const char*) { abort(); }
int64_t ggml_blck_size(ggml_type type) { return type == GGML_TYPE_Q4_K ? 256 : 32; }
bool ggml_is_quantized(ggml_type) { return true; }
int ggml_cuda_get_device() { return 0; }
bool ggml_cuda_kernel_can_use_pdl(const void*) { return false; }
const ggml_cuda_device_info& ggml_cuda_info() {
    static ggml_cuda_device_info info;
    info.devices[0].cc = 900, info.devices[0].warp_size = 32;
    return info;
}
int main(int, char** words) {
    const bool is_k = words[1] == std::string("q4_k");
    const int rows = atoi(words[2]);
    float *x, *y, *weights;
    cudaMalloc(&x, 2304), cudaMalloc(&y, 512), cudaMalloc(&weights, 576 * rows);
    mul_mat_vec_q_switch_type(weights, is_k ? GGML_TYPE_Q4_K : GGML_TYPE_Q4_0, x, nullptr, {}, y, 1024, rows, 2,
                              is_k ? 4 : 32, 32, rows, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0);
    return cudaDeviceSynchronize();
}"""
SANITIZER = ["compute-sanitizer", "--padding=1024", "--print-limit=1", "--show-backtrace=no", "--error-exitcode=1"]

root = PROJECTS["ggml_cuda"]
options = ["-w", "-arch=native", f"-I{root / 'include'}", f"-I{root / 'src'}", "--use_fast_math", "--extended-lambda"]
with tempfile.TemporaryDirectory() as folder:
    Path(folder, "a.cu").write_text(PROGRAM)
    # The file uses functions of others that this call does not reach.
    subprocess.run(
        ["nvcc", *options, "-Xcompiler=-ffunction-sections", "-Xlinker=--gc-sections", "a.cu"], cwd=folder, check=True
    )
    for name in ("q4_0", "q4_k"):
        even, odd = (
            subprocess.run([*SANITIZER, "./a.out", name, rows], cwd=folder, capture_output=True, text=True, check=False)
            for rows in ("64", "63")
        )
        print(even.stdout, odd.stdout)
        assert even.returncode == 0
        assert re.search(
            r"Invalid __global__ read.*after the nearest allocation .* of size 36,?288", odd.stdout, re.DOTALL
        )
print("with 63 rows of either type it reads past the weights, and with 64 it does not")
