"""CUDA sources that need nvcc. Gate 5 sees their launches with no GPU."""

import json
from dataclasses import replace

import pytest

from kernelgate._judge.request import Request, Targets
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.host_code_harness import HostBuild
from kernelgate.runners._chips.table import built_in
from kernelgate.runners._compilers import cuda as cuda_compilers
from kernelgate.runners._compilers import nvrtc, toolchain
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._extras import missing_package
from kernelgate.runners._host_code import hook
from kernelgate.runners._libraries.loading import load
from kernelgate.runners._sources.sources import Source

from support.projects import Project, checker
from support.tools import need

SOURCE = """
#include <cuda.h>
#include <stdlib.h>
#include "sum.cuh"
extern "C" int cublasCreate_v2(void**);
void elsewhere();
void never_called() { elsewhere(); }

static cudaDeviceProp device() { cudaDeviceProp found; cudaGetDeviceProperties(&found, 0); return found; }
static const size_t most = device().sharedMemPerBlockOptin;
inline int& calls() { static int count; return count; }
static int allow(size_t nbytes) { calls()++; return cudaFuncSetAttribute(sum<1>, cudaFuncAttributeMaxDynamicSharedMemorySize, nbytes); }

template <int N> static void launch(float* x, float* y, int rows, int n, cudaStream_t stream, int threads = 32, size_t shared = 0) {
    sum<N><<<rows, threads, shared, stream>>>(x, y, n);
}
static void by_chip(float* x, float* y, int rows, int n, int more) {
    int major;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
    allow(most);
    launch<1>(x, y, rows, n, 0, major == 9 ? 1024 + more : 64, most);
}
static int asks_for(float* x, float* y, int rows, int n, size_t nbytes, bool falls_back) {
    if (allow(nbytes) == 0) launch<1>(x, y, rows, n, 0, 32, nbytes);
    else if (falls_back) launch<0>(x, y, rows, n, 0);
    return cudaGetLastError();
}
static void wrong_at_first(float* x, float* y, int rows, int n) {
    static bool has_run;
    launch<0>(x, y, rows, n, 0, has_run ? 32 : 2048);
    has_run = true;
}
static void by_occupancy(float* x, float* y, int rows, int n) {
    int groups, threads;
    cudaOccupancyMaxPotentialBlockSize(&groups, &threads, bounded);
    float* work;
    cudaMalloc(&work, 64);
    cudaMemcpyAsync(work, &groups, 4, cudaMemcpyHostToDevice);
    cudaLaunchConfig_t config = {dim3(groups), dim3(x == y ? 0 : threads)};
    cudaLaunchKernelEx(&config, bounded, x, y, n);
}
static void asks(float* x, float* y, int rows, int n, int what) {
    void* handle;
    if (what == 0) cudaMemcpy(&n, x, 4, cudaMemcpyDeviceToHost);
    if (what == 1) cudaDeviceGetAttribute(&n, cudaDevAttrL2CacheSize, 0);
    if (what == 2) cublasCreate_v2(&handle);
    if (what == 3) cudaGetDriverEntryPointByVersion("cuMemCreate", &handle, 12000, 0);
    if (what == 4 && cudaMallocManaged(&handle, 4)) exit(1);
    launch<0>(x, y, rows, n, 0);
}
static void cooperative(float* x, float* y, int rows, int n, int cores) {
    int resident;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, bounded, 256, 0);
    if (!cores) cudaDeviceGetAttribute(&cores, cudaDevAttrMultiProcessorCount, 0);
    void* arguments[] = {&x, &y, &n};
    cudaLaunchCooperativeKernel(bounded, resident * cores, 256, arguments);
}
static void dependent(float* x, float* y, int rows, int n) {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {1, 32, 0, 0, &attribute, 1};
    cudaLaunchKernelEx(&config, bounded, x, y, n);
}
static void tensor_map(float* x, int rows, int n, int padding) {
    CUtensorMap map;
    cuuint64_t sizes[] = {(size_t)n, (size_t)rows}, stride = (4 * n + 15) / 16 * 16 + padding;
    cuuint32_t box[] = {4, 1}, steps[] = {1, 1};
    const char* text;
    if (CUresult status = cuTensorMapEncodeTiled(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, x, sizes, &stride, box, steps, {}, {}, {}, {}))
        cuGetErrorString(status, &text);
}
#define A 1
#define F 1
#define T 1
#define value 1
"""
KERNELS = """
template <int N> __global__ void sum(const float* x, float* y, int n) {
    __syncthreads();
    float total = 0;
    for (int i = 0; i < n; i++) total += x[blockIdx.x * n + i];
    if (threadIdx.x == 0) y[blockIdx.x] = total;
}
static __global__ void __launch_bounds__(256) bounded(const float* x, float* y, int n) { *y = *x; }
"""
PLAIN = 'lib["launch<0>"](x, y, rows, n, stream)'
CALLS = {
    "plain": PLAIN,
    "drops_second": f"{PLAIN}; lib.asks_for(x, y, rows, n, 120_000, False); {PLAIN}",
    "second_falls_back": f"{PLAIN}; lib.asks_for(x, y, rows, n, 120_000, True)",
    "asks_in_vain": f"{PLAIN}; lib.allow(120_000)",
    "fills_the_card": "lib.cooperative(x, y, rows, n, 0)",
    "fills_one_card": "lib.cooperative(x, y, rows, n, 132)",
    "too_many_cooperate": "lib.cooperative(x, y, rows, n, 1000)",
    "dependent": "lib.dependent(x, y, rows, n)",
    "tensor_map": f"lib.tensor_map(x, rows, n, 0); {PLAIN}",
    "odd_stride": f"lib.tensor_map(x, rows, n, 8 * (n == 40)); {PLAIN}",
    "too_many_threads": 'lib["launch<0>"](x, y, rows, n, stream, 1025 if n == 1 else 32)',
    "not_asked_for": 'lib["launch<0>"](x, y, rows, n, stream, 32, 49153)',
    "by_chip": "lib.by_chip(x, y, rows, n, 0)",
    "wrong_on_hopper": "lib.by_chip(x, y, rows, n, 1)",
    "asks_too_much": "assert lib.asks_for(x, y, rows, n, 120_000, False) == 0",
    "falls_back": "lib.asks_for(x, y, rows, n, 120_000, True)",
    "by_occupancy": "lib.by_occupancy(x, y, rows, n)",
    "nothing": "pass",
    "wrong_at_first": "lib.wrong_at_first(x, y, rows, n)",
    "counts_on_another": 'lib["launch<1>"](x, y, rows, n, stream, 32, 49153)',
    **{f"asks_{what}": f"lib.asks(x, y, rows, n, {what})" for what in range(5)},
}


def declaration(name, call, source="sum.cu", wants="lib, stream", more=""):
    return f"""
@kg.kernel(ref.row_sum(dtype="f32"), source="{source}", served=[{{"rows": 4, "n": 40}}], dims={{"n": kg.dim()}}, {more})
def {name}({wants}, x, y, rows, n):
    {call}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need("nvcc")
    project = Project(tmp_path_factory.mktemp("host_code"))
    project.write("sum.cu", SOURCE)
    project.write("sum.cuh", KERNELS)
    project.write("pyproject.toml", '[tool.kernelgate]\nchips = ["sm_90"]\n')
    more = 'options=["--default-stream=per-thread"]'
    project.contract("".join(declaration(name, call, more=more) for name, call in CALLS.items()))
    return project


@pytest.fixture(scope="module")
def kernels(folder):
    return {kernel.name: kernel for kernel in folder.kernels(folder.path / "contract_kernel.py")}


def gate5(kernel, *chips):
    rows = tuple(built_in()[chip] if isinstance(chip, str) else chip for chip in chips or ("sm_86", "sm_90"))
    result = checker().check(kernel, Request("gate5", "cuda", targets=Targets(has_device=False, chips=rows))).result
    outcomes = [row["outcome"] for row in result.figures["chips"].values()]
    return result, outcomes, [finding.reason for finding in result.findings]


@pytest.mark.parametrize(
    ("name", "outcomes", "reasons", "words"),
    [
        ("plain", ["pass", "pass"], [], "sum<0>: 32 threads"),
        ("too_many_threads", ["fail", "fail"], ["threads"], "1025 threads"),
        ("not_asked_for", ["fail", "fail"], ["shared-memory"], "must first raise"),
        ("by_chip", ["pass", "pass"], [], "on sm_86, sum<1>: 64 threads, 101376 shared bytes"),
        ("wrong_on_hopper", ["pass", "fail"], ["threads"], "1025 threads"),
        ("asks_too_much", ["fail", "pass"], ["shared-memory"], "sm_86 has 101376"),
        ("falls_back", ["pass", "pass"], [], "on sm_86, sum<0>"),
        ("by_occupancy", ["pass", "pass"], [], "bounded: 256 threads"),
        ("nothing", ["fail", "fail"], ["no-launch"], "launches nothing"),
        ("asks_0", ["not run", "not run"], [], "cudaMemcpy to read the device's memory"),
        ("asks_1", ["not run", "not run"], [], "cudaDeviceGetAttribute with attribute 38"),
        ("asks_2", ["not run", "not run"], [], "cublasCreate_v2"),
        ("asks_3", ["not run", "not run"], [], "cuMemCreate"),
        ("drops_second", ["fail", "pass"], ["shared-memory"], "drops that launch"),
        ("second_falls_back", ["pass", "pass"], [], ""),
        ("asks_in_vain", ["pass", "pass"], [], ""),
        ("fills_the_card", ["pass", "pass"], [], "down to 78 multiprocessors"),
        ("fills_one_card", ["fail", "fail"], ["cooperative"], "624 at once on 78 multiprocessors"),
        ("dependent", ["pass", "pass"], [], ""),
        ("tensor_map", ["fail", "pass"], ["tensor-map"], "sm_86 does not support"),
        ("odd_stride", ["fail", "fail"], ["tensor-map"], "a stride of 168 bytes"),
    ],
)
def test_gate_5_sees_what_host_code_launches_for_each_chip(kernels, name, outcomes, reasons, words):
    result, found, found_reasons = gate5(kernels[name])
    assert (found, sorted(set(found_reasons))) == (outcomes, reasons), result
    assert words in " ".join([result.detail, *(finding.summary for finding in result.findings)])


def test_a_trace_has_no_state_or_attribute_of_an_earlier_one(kernels):
    names = ("wrong_at_first", "wrong_at_first", "by_chip", "counts_on_another")
    assert [gate5(kernels[name], "sm_90")[1] for name in names] == [["fail"], ["fail"], ["pass"], ["fail"]]


def test_a_project_s_own_row_answers_for_its_chip(kernels):
    small = replace(built_in()["sm_90"], name="small", shared_bytes=60_000)
    result, outcomes, _ = gate5(kernels["by_chip"], "sm_90", small)
    assert outcomes == ["pass", "pass"]
    assert result.figures["chips"]["small"]["functions"]["sum<1>"]["shared_bytes"] == 60_000


def test_kernels_that_nothing_launches_are_listed(kernels):
    assert gate5(kernels["plain"], "sm_90")[0].figures["unlaunched"] == {"sum.cu": ["bounded", "sum<1>"]}


@pytest.mark.nightly
def test_host_code_that_exits_for_want_of_an_answer_is_not_run(folder):
    run = folder.pytest("contract_kernel.py::asks_4::gate5-cuda", "contract_kernel.py::plain::gate5-cuda")
    assert run.outcomes == {"asks_4::gate5-cuda": "not run", "plain::gate5-cuda": "pass"}, run.text
    assert "cudaMallocManaged" in json.dumps(run.predicate["checks"])
    assert {control["outcome"] for control in run.predicate["controls"]} == {"red"}
    assert sum("host_code_" in control["id"] for control in run.predicate["controls"]) == 8
    assert run.predicate["kernels"][0]["files"] == ["contract_kernel.py", "sum.cu", "sum.cuh"]


def test_relocatable_device_code_and_c_are_linked_in(project):
    need("nvcc")
    project.write("k.cu", 'extern "C" int width();\n__global__ void k() {}\nvoid go() { k<<<1, width()>>>(); }\n')
    project.write("width.c", "int width(void) { return 96; }\n")
    text = declaration("k", "lib.go()", more='options=["-rdc=true"]').replace(
        '"sum.cu"', '{"cuda": ["k.cu", "width.c"]}'
    )
    assert "k: 96 threads" in gate5(project.declare(text), "sm_90")[0].detail


def test_the_library_for_a_gpu_loads_with_the_real_runtime(kernels):
    build = HostBuild(kernels["plain"].sources("cuda"), "sm_90", Heartbeat())
    with hook.listening(lambda *call: 0):
        lib = build.lib(load(build.library().path))
    # The runtime refuses this size with a GPU, and everything without one.
    assert lib.asks_for(None, None, 1, 1, 1 << 30, False) != 0


def test_nvcc_builds_the_image_of_a_source_that_nvrtc_cannot_take(folder):
    launches = 'image["sum<7>"][rows, 32](x, y, n); image.bounded[rows, THREADS](x, y, N)'
    text = "".join(
        declaration(name, launches.replace("THREADS", threads).replace("N", n), wants="image")
        for name, threads, n in (("fits", "256", "n"), ("too_wide", "512", "n"), ("wrong_type", "256", "2**31"))
    )
    checked = [gate5(kernel, "sm_90") for kernel in folder.kernels(folder.contract(text, "contract_image.py"))]
    assert [reasons for _, _, reasons in checked] == [[], ["threads"], ["bad-launch"]]
    assert checked[0][0].figures["chips"]["sm_90"]["compiler"].startswith("nvcc")


def test_nvcc_keeps_the_ptx_that_its_image_does_not_hold(project):
    need("nvcc")
    project.write("barrier.h", '__device__ inline void wait() { asm volatile("bar.sync 0;"); }\n')
    path = project.write("k.cu", '#include <stdio.h>\n#include "barrier.h"\n__global__ void k() { wait(); }\n')
    source = Source(path, (), project.path)
    built = cuda_compilers.compile_source(source, "sm_90", project.path / "cache")
    assert built.compiler.startswith("nvcc")
    assert (b"bar.sync" in built.data, ["bar.sync" in each for each in built.ptx()]) == (False, [True])
    assert list(source.headers) == [project.path / "barrier.h"]


def test_without_nvcc_such_a_source_is_not_run(project, monkeypatch):
    def missing(preferred):
        raise missing_package("nvcc", "nvcc")

    monkeypatch.setattr(toolchain, "nvcc", missing)
    source = Source(project.write("k.cu", "#include <vector>\n"), (), project.path)
    with pytest.raises(UnavailableError, match=r"NVRTC cannot take k\.cu, and nvcc is not installed; .*\[nvcc\]"):
        cuda_compilers.compile_source(source, "sm_90", project.path)


def test_nvrtc_compiles_a_file_as_often_for_many_kernels_as_for_two(project, own_cache, monkeypatch):
    names = [*(f"k{index}" for index in range(5)), *(f"t<{index}>" for index in range(5))]
    plain = "".join(f'extern "C" __global__ void {name}(float* y, int n) {{}}\n' for name in names[:5])
    project.write("many.cuh", plain + "template <int N> __global__ void t(float* y, int n) {}\n")
    entry = {"directory": str(project.path), "file": "many.cuh", "command": "nvcc -O3 -Xcompiler -fopenmp many.cuh"}
    project.write("compile_commands.json", json.dumps([entry]))
    text = "".join(
        declaration(f"k{index}", f'image["{name}"][1, 32](y, n)', "many.cuh", "image")
        for index, name in enumerate(names)
    )
    compiles, compile = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *arguments: compiles.append(1) or compile(*arguments))
    for kernel in project.kernels(project.contract(text)):
        assert gate5(kernel, "sm_90")[0].figures["chips"]["sm_90"]["compiler"].startswith("NVRTC")
    assert len(compiles) == 3


@pytest.mark.parametrize("gate", [1, 2, 3, 4, 5])
def test_host_code_runs_on_a_gpu(cuda, folder, kernels, gate):
    assert folder.check(kernels["plain"], gate, "cuda")["outcome"] == "pass"


def test_a_gpu_refuses_what_the_stand_in_does(cuda, folder, kernels):
    assert folder.check(kernels["not_asked_for"], 5, "cuda")["reasons"] == ["shared-memory"]


@pytest.mark.parametrize(
    ("name", "reasons"),
    [("fills_the_card", []), ("too_many_cooperate", ["cooperative"]), ("odd_stride", ["tensor-map"])],
)
def test_cupti_sees_cooperative_launches_and_tensor_maps(cuda, folder, kernels, name, reasons):
    assert folder.check(kernels[name], 5, "cuda")["reasons"] == reasons


def test_an_image_from_nvcc_runs_on_a_gpu(cuda, folder):
    text = declaration("k", 'image["sum<7>"][rows, 64](x, y, n)', wants="image")
    (kernel,) = folder.kernels(folder.contract(text, "contract_gpu.py"))
    assert [folder.check(kernel, gate, "cuda")["outcome"] for gate in (2, 3)] == ["pass", "pass"]
