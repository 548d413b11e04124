"""Gate 5 for chips that are not here, one check at a time in this process."""

import subprocess
from pathlib import Path

import pytest

from kernelgate._judge.request import Request, Sibling, Targets
from kernelgate._run.outcomes import resolve_outcome
from kernelgate.runners._chips.table import built_in
from kernelgate.runners._compilers import hip_clang, nvrtc, tools
from kernelgate.runners._compilers.offline import compile_for
from kernelgate.runners._sources.sources import Source

from support.binaries import doubling
from support.chip_sources import CUDA, OPENCL, declaration
from support.projects import as_recorded, checker
from support.tools import need

HIP = """
#include <hip/hip_runtime.h>
#include <hip/hip_bf16.h>
template <int Threads> __global__ __launch_bounds__(Threads) void sum(const __hip_bfloat16* x, float* y, int n) {
    __shared__ float stage[Threads];
    stage[threadIdx.x] = __shfl_xor(expf(__bfloat162float(x[blockIdx.x * n + threadIdx.x])), 1);
    __syncthreads();
    atomicAdd(y, stage[n]);
}
"""
SUM = "image.sum[rows, 32](x, y, n)"


def check(project, text, names, unlaunched=None):
    """The last kernel in `text`, on chips of one backend."""
    *others, kernel = project.kernels(project.contract(text))
    chips = tuple(built_in()[name] for name in names.split())
    variant = next(iter(kernel.variant_values))
    request = Request("gate5", chips[0].backend, variant, targets=Targets(False, chips, unlaunched))
    answer = checker().check(kernel, request, [Sibling(other, chips) for other in others])
    result = as_recorded(resolve_outcome(kernel, "gate5", request.backend, answer.result))
    by_chip = result["figures"].get("chips", {})
    return result | {
        "chips": {name: figures["outcome"] for name, figures in by_chip.items()},
        "functions": {name: figures["functions"] for name, figures in by_chip.items()},
        "images": answer.images,
    }


@pytest.fixture(autouse=True)
def sources(project):
    for name, text in (("k.cu", CUDA), ("k.hip", HIP), ("k.cl", OPENCL)):
        project.write(name, text)


def build(project, source, target, name):
    built = Source(project.path / source, (), project.path)
    data = (
        nvrtc.compile_source(built, target, project.path / "cache")[0].rstrip(b"\0")
        if target.startswith("compute")
        else compile_for(built, target, project.path / "cache").data
    )
    (project.path / name).write_bytes(data)


def test_a_launch_that_fits_one_chip_fails_on_another(project):
    result = check(project, declaration("image.sum[rows, 256, 101_377](x, y, n)"), "sm_80 sm_86 sm_90")
    assert result["chips"] == {"sm_80": "pass", "sm_86": "fail", "sm_90": "pass"}
    assert result["reasons"] == ["shared-memory"]
    assert "sm_86 has 101376" in result["detail"]
    assert list(result["images"]) == ["k.cu for sm_80", "k.cu for sm_86", "k.cu for sm_90"]


def test_the_report_has_resources_occupancy_and_headroom(project):
    result = check(project, declaration('image["staged<1024>"][rows, 128, 90_000](y)'), "sm_86")
    (row,) = result["functions"]["sm_86"].values()
    assert 0 < row.pop("registers") < 32
    # One group of four warps fits, of the 48 that the core holds.
    assert row == {
        "threads": 128,
        "shared_bytes": 94_096,
        "spill_bytes": 0,
        "occupancy": round(4 / 48, 4),
        "nearest": {"rule": "shared-memory", "used": 94_096, "limit": 101_376},
    }
    assert "7280 short of its shared-memory limit" in result["detail"]


def test_a_launcher_may_adapt_to_the_chip(project):
    launch = 'image.sum[rows, 32 if device.chip == "sm_80" else 64, device.max_shared_bytes](x, y, n)'
    result = check(project, declaration(launch), "sm_80 sm_86")
    assert result["outcome"] == "pass"
    rows = [functions["sum"] for functions in result["functions"].values()]
    assert [(row["threads"], row["shared_bytes"]) for row in rows] == [(32, 166_912), (64, 101_376)]


@pytest.mark.parametrize(("rows", "reasons"), [(65_535, []), (65_536, ["grid"])])
def test_the_grid_is_held_at_a_shape_larger_than_memory(project, rows, reasons):
    text = declaration("image.sum[(1, rows), 32](x, y, n)", served=f'{{"rows": {rows}, "n": 1 << 19}}')
    assert check(project, text, "sm_80")["reasons"] == reasons


@pytest.mark.parametrize(
    ("launch", "more", "takes", "reason"),
    [
        ("image.sum[rows - 1, 32](x, y, n)", "", "", "grid"),
        ("image.sum[rows, threads](x, y, n)", 'variants={"threads": [2048, 32]}', "threads", "threads"),
        (SUM, "setup=lambda image: image.sum[1, 1025](None, None, 0)", "", "threads"),
        ("image.sum[rows, x.shape[0]](x, y, n)", 'pack=lambda x: {"x": np.zeros(1025, "f4")}', "", "threads"),
        ('image["staged<12289>"][rows, 32](y)', "", "", "shared-memory"),
        (SUM, 'options=["-arch=sm_90"]', "", "no-code"),
        (SUM, 'options=["-Dn=;"]', "", "compile-error"),
        ("image.sum[rows, 32](x, y)", "", "", "bad-launch"),
        ("image.sum[rows, 32](x, y, 2**31)", "", "", "bad-launch"),
        ("image.absent[rows, 32](x, y, n)", "", "", "bad-launch"),
        ("pass", "", "", "no-launch"),
        ("raise kg.Refused()", "", "", "refused"),
        ("1 / 0", "", "", "launcher-error"),
    ],
)
def test_a_fault_fails_for_its_reason(project, launch, more, takes, reason):
    result = check(project, declaration(launch, more=more, takes=takes), "sm_80")
    assert (result["outcome"], set(result["reasons"]), result["chips"]) == ("fail", {reason}, {"sm_80": "fail"})


def test_a_known_limit_hides_no_other(project):
    more = 'known=[kg.known(gate=5, reason="shared-memory")]'
    outcomes = [
        check(project, declaration(f"image.sum[rows, {sizes}](x, y, n)", more=more), "sm_80 sm_86")["outcome"]
        for sizes in ("32, 150_000", "2048, 150_000", "32")
    ]
    assert outcomes == ["known", "fail", "fail"]


def test_a_cubin_serves_its_own_generation_alone(project):
    build(project, "k.cu", "sm_80", "k.cubin")
    result = check(project, declaration(SUM, "k.cubin"), "sm_75 sm_80 sm_89 sm_90")
    assert result["chips"] == {"sm_75": "fail", "sm_80": "pass", "sm_89": "pass", "sm_90": "fail"}
    assert [finding["reason"] for finding in result["findings"]] == ["no-code"] * 2


def test_a_cut_image_fails(project):
    build(project, "k.cu", "sm_80", "k.cubin")
    (project.path / "k.cubin").write_bytes((project.path / "k.cubin").read_bytes()[:999])
    assert check(project, declaration(SUM, "k.cubin"), "sm_80")["reasons"] == ["compile-error"]


def test_ptx_is_assembled_for_each_later_chip(project):
    need("ptxas")
    build(project, "k.cu", "compute_80", "k.ptx")
    result = check(project, declaration(SUM, "k.ptx"), "sm_75 sm_120")
    assert (result["chips"], result["reasons"]) == ({"sm_75": "fail", "sm_120": "pass"}, ["no-code"])


def test_a_library_serves_by_its_cubins_and_its_ptx(project):
    (ptxas,) = need("ptxas")
    code = "-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=compute_90"
    subprocess.run([Path(ptxas).with_name("nvcc"), "-c", *code, "k.cu"], cwd=project.path, check=True)
    result = check(project, declaration(SUM, "k.o"), "sm_75 sm_86 sm_120")
    assert result["chips"] == {"sm_75": "fail", "sm_86": "pass", "sm_120": "pass"}
    assert "from its PTX" in result["figures"]["chips"]["sm_120"]["compiler"]


def test_hip_is_compiled_for_every_amd_chip_that_clang_knows(project):
    (clang,) = need("clang++")
    listed = subprocess.run([clang, "--target=amdgcn", "-print-supported-cpus"], capture_output=True, text=True)
    known = listed.stderr.split()
    assert "gfx942" in known
    chips = [chip.name for chip in built_in().values() if chip.backend == "hip"]
    result = check(project, declaration('image["sum<256>"][rows, 256](x, y, n)', "k.hip"), "gfx942")
    assert (result["outcome"], result["functions"]["gfx942"]["sum<256>"]["shared_bytes"]) == ("pass", 1024)
    project.write("bare.hip", 'extern "C" __attribute__((global)) void k(float* y) { *y = 0; }')
    result = check(project, declaration("image.k[rows, 64, 65_536](y)", "bare.hip"), " ".join(chips))
    assert result["chips"] == {chip: "pass" if chip in known else "not run" for chip in chips}


def test_hip_that_needs_rocm_is_not_run(project):
    need("clang++")
    if "of ROCm" in hip_clang.version():
        pytest.skip("ROCm is installed")
    project.write("k.hip", "#include <rocwmma/rocwmma.hpp>")
    result = check(project, declaration(SUM, "k.hip"), "gfx942")
    assert (result["outcome"], result["chips"]) == ("not run", {"gfx942": "not run"})
    assert "needs ROCm" in result["detail"]


def test_opencl_is_compiled_for_intel_chips(project):
    need("ocloc")
    result = check(project, declaration("image.sum[rows, 32](x, y, n, kg.local(65_537))", "k.cl"), "dg2 pvc")
    assert (result["chips"], result["reasons"]) == ({"dg2": "fail", "pvc": "pass"}, ["shared-memory"])
    assert check(project, declaration("image.sum[rows, 24, 4](x, y, n)", "k.cl"), "pvc")["reasons"] == ["sub-group"]


@pytest.mark.parametrize(("source", "chip"), [("k.hip", "gfx942"), ("k.cl", "pvc"), ("k.ptx", "sm_80")])
def test_a_missing_compiler_means_not_run(project, monkeypatch, source, chip):
    monkeypatch.setattr(tools.shutil, "which", lambda *arguments, **options: None)
    monkeypatch.setenv("PATH", "")
    project.write("k.ptx", ".version 8.0\n.target sm_80")
    result = check(project, declaration(SUM, source, 'known=[kg.known(gate=5, reason="grid")]'), chip)
    assert (result["outcome"], result["chips"]) == ("not run", {chip: "not run"})
    assert "is not on the PATH" in result["detail"]


def test_a_chip_that_is_not_run_hides_no_failure(project, monkeypatch):
    monkeypatch.setattr(nvrtc, "knows", lambda target: target == "sm_80")
    monkeypatch.setenv("NVCC", "no-nvcc")
    assert check(project, declaration(SUM), "sm_80 sm_90")["outcome"] == "not run"
    result = check(project, declaration("image.sum[rows, 1025](x, y, n)"), "sm_80 sm_90")
    assert (result["outcome"], result["chips"]) == ("fail", {"sm_80": "fail", "sm_90": "not run"})


@pytest.mark.parametrize(
    ("entry", "threads", "failing"),
    [
        ('{"shared_bytes": 0}', 256, []),
        ('{"shared_bytes": 0}', 512, ["m1", "m2"]),
        ('{"shared_bytes": 0, "max_threads": {"m1": 448, "m2": 512}}', 512, ["m1"]),
        ('{"shared_bytes": 32_769, "max_threads": 1024}', 512, ["m1", "m2", "m5"]),
    ],
)
def test_metal_is_held_by_its_declared_figures(project, entry, threads, failing):
    project.write("k.metal", "kernel void sum(device float* y) {}")
    text = declaration(f"image.sum[rows, {threads}](x, y, n)", "k.metal", f'pipelines={{"sum": {entry}}}')
    assert [chip for chip, outcome in check(project, text, "m1 m2 m5")["chips"].items() if outcome != "pass"] == failing


def test_a_pytorch_kernel_is_not_passed_for_a_chip_that_is_not_here(project):
    text = """
    @kg.kernel(ref.row_sum(dtype="f32"), framework="torch", served=[{"rows": 8, "n": 40}])
    def kernel(x):
        return x.sum(-1)
    """
    result = check(project, text, "sm_80")
    assert (result["outcome"], result["chips"]) == ("not run", {"sm_80": "not run"})


@pytest.mark.parametrize("bounds", [(64, 1024), (1024, 64)])
def test_every_ptx_build_of_one_symbol_is_held(project, bounds):
    (ptxas,) = need("ptxas")
    parts = []
    for bound in bounds:
        project.write("k.ptx", f".version 8.0\n.target sm_80\n.address_size 64\n.entry k() .maxntid {bound} {{ ret; }}")
        command = [Path(ptxas).with_name("nvcc"), "-fatbin", "-arch=compute_80", "k.ptx"]
        subprocess.run(command, cwd=project.path, check=True)
        parts.append((project.path / "k.fatbin").read_bytes())
    (project.path / "k.fatbin").write_bytes(b"".join(parts))
    assert check(project, declaration("image.k[1, 128]()", "k.fatbin"), "sm_80")["reasons"] == ["threads"]


class TestUnlaunched:
    FIRST = "image.first[rows, 32](y)"
    SECOND = 'image["inner::second<2>"][rows, 32](y)'

    @pytest.fixture(autouse=True)
    def two_kernels(self, project):
        project.write(
            "two.cu",
            """
            __device__ __noinline__ float helper(float v) { return v * v; }
            __global__ void first(float* y) { *y = helper(*y); }
            namespace inner { template <unsigned N> __global__ void second(float* y) { *y = N; } }
            template __global__ void inner::second<2>(float*);
            """,
        )

    @pytest.mark.parametrize(("mode", "reasons"), [(None, []), ("list", []), ("error", ["unlaunched"])])
    def test_they_are_listed_and_may_be_an_error(self, project, mode, reasons):
        result = check(project, declaration(self.FIRST, "two.cu"), "sm_80", mode)
        assert (result["figures"]["unlaunched"], result["reasons"]) == ({"two.cu": ["inner::second<2u>"]}, reasons)

    def test_a_name_that_ends_like_a_literal_is_another_kernel(self, project):
        project.write("two.cu", "__global__ void add_8(float* y) {}\n__global__ void add_8u(float* y) {}")
        result = check(project, declaration("image.add_8u[1, 1](y)", "two.cu"), "sm_80", "error")
        assert (result["figures"].get("unlaunched"), result["reasons"]) == ({"two.cu": ["add_8"]}, ["unlaunched"])

    def test_one_overload_does_not_stand_for_another(self, project):
        project.write("two.cu", "__global__ void f(float* y) {}\n__global__ void f(int* y) {}")
        result = check(project, declaration('image["_Z1fPf"][1, 1](y)', "two.cu"), "sm_80", "error")
        assert (result["figures"].get("unlaunched"), result["reasons"]) == ({"two.cu": ["_Z1fPi"]}, ["unlaunched"])

    def test_a_name_that_expands_without_end_is_listed_as_its_symbol(self, project):
        project.write(
            "two.cu", f'extern "C" __global__ void {doubling(60)}() {{}}\n__global__ void first(float* y) {{}}'
        )
        result = check(project, declaration(self.FIRST, "two.cu"), "sm_80")
        assert result["figures"]["unlaunched"] == {"two.cu": [doubling(60)]}

    @pytest.mark.parametrize(
        "text",
        [
            declaration(SECOND, "two.cu", name="other") + declaration(FIRST, "two.cu"),
            declaration(f"{SECOND} if late else {FIRST}", "two.cu", 'variants={"late": [0, 1]}', takes="late"),
            declaration(f"{SECOND} if rows == 1 else {FIRST}", "two.cu"),
        ],
        ids=["declaration", "variant", "shape"],
    )
    def test_a_launch_anywhere_counts(self, project, text):
        result = check(project, text, "sm_80", "error")
        assert (result["outcome"], result["figures"].get("unlaunched")) == ("pass", None)
