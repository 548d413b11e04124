"""Sources whose host functions take PyTorch's tensors. Each build is slow, so all the kernels of one share it."""

import pytest

from kernelgate._judge.request import Request, Targets
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.host_code_harness import HostBuild
from kernelgate.runners._api.device import DeviceArray
from kernelgate.runners._chips.table import built_in
from kernelgate.runners._compilers import pytorch
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._extras import missing_package
from kernelgate.runners._host_code import hook

from support.projects import Project, checker
from support.tools import need

torch = pytest.importorskip("torch")

ON_CPU = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

static void sum(at::Tensor& y, at::Tensor x, const std::optional<at::Tensor>& unused, double scale = 1) {
    TORCH_CHECK(x.dim() == 2, "x must have two dimensions");
    for (int64_t row = 0; row < x.size(0); row++) {
        float total = 0;
        for (int64_t i = 0; i < x.size(1); i++) total += x.data_ptr<float>()[row * x.stride(0) + i];
        // An output that is 0 anyway is left as it was.
        if (total != 0 || scale > 0) y.data_ptr<float>()[row] = total;
    }
}
static at::Tensor summed(const at::Tensor& x, int64_t writes_zeros, const float* address) {
    TORCH_CHECK(address == x.data_ptr());
    auto y = at::empty({x.size(0)}, x.options());
    if (x.is_cpu()) sum(y, x, {}, writes_zeros);
    return y;
}
"""
CALLS = {
    "named": "lib.sum(y, x, None); lib.sum(y, kg.tensor(x).view(-1, n), scratch(4), 1)",
    "returned": "return lib.summed(x, 1, x.ptr)",
    "trusts_empty": "return lib.summed(x, 0, x.ptr)",
    "wrong_type": "return lib.summed(x, 1, x.ptr).double()",
    "not_returned": "lib.summed(x, 1, x.ptr)",
}
ON_CUDA = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

__global__ void sum(const float* x, float* y, int n) {
    float total = 0;
    for (int i = 0; i < n; i++) total += x[(size_t)blockIdx.x * n + i];
    y[blockIdx.x] = total;
}
at::Tensor summed(at::Tensor x, int64_t threads, bool is_on_current, bool reads) {
    const c10::cuda::CUDAGuard guard(x.device());
    const c10::DeviceGuard any_guard(x.device());
    auto y = at::empty({x.size(0), 1}, x.options()).view({-1});
    if (reads) x[0][0].item<float>();
    const cudaStream_t stream = is_on_current ? c10::cuda::getCurrentCUDAStream().stream() : nullptr;
    sum<<<x.size(0), threads, 0, stream>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return y;
}
int plain(int a) { return a + 1; }
TORCH_LIBRARY(kernelgate_test, library) { throw "a build registers nothing"; }
"""
CUDA_CALLS = {
    "right": "return lib.summed(x, lib.plain(0), True, False)",
    "default_stream": "return lib.summed(x, 1, False, False)",
    "too_wide": "return lib.summed(x, 1025, True, False)",
    "reads": "return lib.summed(x, 1, True, True)",
}


def declared(folder, file, text, calls):
    project = Project(folder)
    project.write(file, text)
    # A folder of PyTorch's that the user names must not be pinned, header by header.
    build = f"source={file!r}, options=['-O0', '-DPy_LIMITED_API=3', '-I{pytorch.installed().folder}/include']"
    contract = "".join(
        f"@kg.kernel(ref.row_sum(dtype='f32'), {build}, served=[{{'rows': 2, 'n': 4}}])\n"
        f"def {name}(lib, x, n, scratch{', y' * ('(y' in call)}):\n    {call}\n"
        for name, call in calls.items()
    )
    return project, {kernel.name: kernel for kernel in project.kernels(project.contract(contract))}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    need("g++")
    return declared(tmp_path_factory.mktemp("cpu"), "sum.cpp", ON_CPU, CALLS)


@pytest.fixture(scope="module")
def cuda_folder(tmp_path_factory):
    need("nvcc")
    return declared(tmp_path_factory.mktemp("cuda"), "sum.cu", ON_CUDA, CUDA_CALLS)


@pytest.mark.nightly
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason", "words"),
    [
        ("named", None, ""),
        ("returned", None, ""),
        ("trusts_empty", "nan-invented", ""),
        ("wrong_type", "bad-output", "returns y as torch.float64"),
        ("not_returned", "bad-output", "must name y and fill it, or return it"),
    ],
)
def test_operands_arrive_as_tensors(on_cpu, name, reason, words):
    project, kernels = on_cpu
    result = project.check(kernels[name], 3, "cpu")
    assert result["outcome"] == ("fail" if reason else "pass"), result
    assert reason is None or reason in result["reasons"]
    assert words in str(result["findings"])


@pytest.mark.nightly
@pytest.mark.slow
def test_with_no_device_ops_give_shapes_and_no_values_and_a_wrong_call_is_explained(on_cpu):
    build = HostBuild(on_cpu[1]["named"].sources("cpu"), None, Heartbeat())
    build.library("another copy")
    with hook.listening(lambda *call: 0):
        library = build.load(0, is_recorded=True)
    assert [name.rpartition("/")[2] for name in build.files(library)] == ["sum.cpp"]
    x = DeviceArray(None, shape=(3, 5), dtype=torch.zeros(0).numpy().dtype, strides=(5, 1))
    lib = build.lib(library)
    with build.running():
        y = lib.summed(x, 1, x.ptr)
        with pytest.raises(RuntimeError, match="x must have two dimensions"):
            lib.sum(y, y, None)
        for given, words in (((x, 0.5, 0), "#2: it takes long, not 0.5"), ((x, 1, x), "takes x.ptr"), ((x,), "gave 1")):
            with pytest.raises(KernelFaultError, match=words):
                lib.summed(*given)
    assert (y.shape, y.device.type) == ((3,), "cuda")
    with pytest.raises(UnavailableError, match="only a device can answer"), build.running():
        torch.ops.aten._local_scalar_dense(build.extension.tensor(x))


def test_pytorch_is_needed_only_where_the_compiler_reaches_its_header(project, monkeypatch):
    def missing():
        raise missing_package("PyTorch", "torch")

    need("g++")
    monkeypatch.setattr(pytorch, "installed", missing)
    project.write("sum.cpp", "#ifdef WITH\n#include <torch/all.h>\n#endif\nvoid f() {}\n")
    for option, outcome in (("-DWITHOUT", "fail"), ("-DWITH", "not run")):
        head = (
            f"@kg.kernel(ref.row_sum(dtype='f32'), source='sum.cpp', options=['{option}'], served=[dict(rows=1, n=1)])"
        )
        result = project.check(project.declare(f"{head}\ndef k(lib): lib.f()"), 3, "cpu")
        assert (result["outcome"], result["reasons"]) == (outcome, ["unwritten"] * (outcome == "fail"))


@pytest.mark.parametrize(
    ("name", "gate", "reasons"),
    [
        *(("right", gate, []) for gate in (2, 3, 5)),
        ("default_stream", 3, []),
        ("default_stream", 2, ["stream"]),
        ("too_wide", 3, ["threads"]),
    ],
)
def test_an_extension_runs_on_a_gpu(cuda, cuda_folder, name, gate, reasons):
    project, kernels = cuda_folder
    result = project.check(kernels[name], gate, "cuda")
    assert (result["outcome"], result["reasons"]) == ("fail" if reasons else "pass", reasons), result


# It needs no GPU, but its build takes a minute.
@pytest.mark.parametrize(("name", "outcome"), [("right", "pass"), ("too_wide", "fail"), ("reads", "not run")])
def test_gate_5_sees_an_extension_s_launches_for_a_chip(cuda, cuda_folder, name, outcome):
    request = Request("gate5", "cuda", targets=Targets(has_device=False, chips=(built_in()["sm_90"],)))
    result = checker().check(cuda_folder[1][name], request).result
    assert result.figures["chips"]["sm_90"]["outcome"] == outcome, result
