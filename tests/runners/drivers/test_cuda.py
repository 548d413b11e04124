"""The CUDA runner. NVRTC's tests run anywhere; the rest need a GPU."""

from pathlib import Path

import pytest

from kernelgate import controls, fixtures
from kernelgate._declare.builtin_controls import builtin_controls
from kernelgate.runners._compilers import nvrtc
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._images import symbols
from kernelgate.runners._sources.sources import Source

SUM = """
#include <cuda_bf16.h>
#include <math.h>
#include <stdint.h>
template <class T, bool Guarded>
__global__ void typed(const T* x, float* y, int64_t n, float zero) {
    float sum = zero;
    for (int64_t i = 0; i < n; i++) sum += (float)x[blockIdx.x * n + i];
    y[blockIdx.x] = sum;
}
template __global__ void typed<float, true>(const float*, float*, int64_t, float);
extern "C" __global__ void plain(const float* x, float* y, unsigned n, float zero) {
    float sum = zero;
    for (unsigned i = 0; i < n; i++) sum += x[blockIdx.x * n + i];
    y[blockIdx.x] = sum;
}
extern "C" __global__ void wild(float* y) { y[1ll << 40] = 0; }
extern "C" __global__ void slow() {
    // Ends by itself within about ten seconds.
    for (int i = 0; i < 10000; i++) __nanosleep(1000000);
}
"""


def source(project, text, name="sum.cu", options=()):
    return Source(project.write(name, text), options, project.path)


def declaration(name, launch, file="sum.cu", dtype="f32"):
    return f"""
@kg.kernel(ref.row_sum(dtype="{dtype}"), source="{file}", served=[{{"rows": 8, "n": 40}}])
def {name}(image, x, y, rows, n):
    {launch}
"""


@pytest.mark.parametrize("path", sorted(Path(fixtures.__file__).parent.rglob("*.cu")), ids=lambda path: path.name)
def test_fixtures_compile(path, tmp_path):
    assert nvrtc.compile_source(Source(path, (), path.parent), "sm_80", tmp_path)[0].startswith(b"\x7fELF")


def test_every_cuda_control_compiles_to_other_code_than_its_baseline(tmp_path):
    folder = Path(controls.__file__).parent

    def cubin(kernel):
        build = kernel.builds["cuda"]
        return nvrtc.compile_source(Source(build.paths[0], build.options, folder), "sm_90", tmp_path)[0]

    pairs = [
        (plant.name, cubin(baseline) != cubin(baseline.planted(plant)))
        for baseline in builtin_controls()
        for plant in baseline.controls
        if plant.options and "cuda" in baseline.builds and plant.backend in (None, "cuda")
    ]
    assert pairs
    assert [name for name, differs in pairs if not differs] == []


def test_parameter_types_come_from_the_compiler(project):
    text = """
    #include <cuda_fp16.h>
    #include <cuda_bf16.h>
    typedef unsigned short count;
    struct Pair { int a, b, c; };
    namespace inner { template <class T> __global__ void k(T*, T, count, long long, bool, Pair, double, __nv_bfloat16) {} }
    """
    (found,) = nvrtc.parameters(source(project, text), "sm_80", project.path, ["inner::k<half>"]).values()
    assert [(each.kind, each.size) for each in found] == [
        ("pointer", 8),
        ("float", 2),
        ("unsigned", 2),
        ("signed", 8),
        ("bool", 1),
        ("struct", 12),
        ("float", 8),
        ("bfloat", 2),
    ]


def test_c_library_headers_are_stood_in_for(project):
    text = """
    #include <stdint.h>
    #include <cstdint>
    #include <float.h>
    #include <math.h>
    #include <cmath>
    #include <limits.h>
    #include <cuda_runtime.h>
    __global__ void k(uint16_t* a, float* b) { *a = UINT16_MAX + INT_MAX; b[0] = -INFINITY; b[1] = FLT_MAX; b[2] = NAN; }
    """
    assert nvrtc.compile_source(source(project, text), "sm_80", project.path)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("header", ["mma.h", "cuda_fp8.h", "cuda_pipeline.h", "cooperative_groups.h"])
def test_the_extra_brings_the_headers_that_kernels_use(project, monkeypatch, header):
    # A toolkit on this machine would make up for a missing one.
    installed = [folder for folder in nvrtc._toolkit_folders() if "site-packages" in folder]
    monkeypatch.setattr(nvrtc, "_toolkit_folders", lambda: installed)
    text = f"#include <{header}>\n__global__ void k() {{}}"
    assert nvrtc.compile_source(source(project, text), "sm_80", project.path)[0].startswith(b"\x7fELF")


def test_a_compile_error_has_the_compilers_words(project):
    with pytest.raises(KernelFaultError, match=r'(?s)sum.cu does not compile.*sum.cu\(1\).*"nope" is undefined'):
        nvrtc.compile_source(source(project, "__global__ void k() { nope; }"), "sm_80", project.path)


def test_the_cache_notices_a_nested_header(project):
    project.write("include/outer.h", '#include "inner.h"')
    text = "#include <outer.h>\n__global__ void k(int* a) { *a = VALUE; }"
    cubins = []
    for value in (1, 2, 1):
        project.write("include/inner.h", f"#define VALUE {value}")
        cubins.append(
            nvrtc.compile_source(source(project, text, options=("-I", "include")), "sm_80", project.path / "c")[0]
        )
    assert cubins[0] == cubins[2] != cubins[1]
    assert len(list((project.path / "c").iterdir())) == 2


def test_ready_images_tell_their_parameters():
    symbol = "_Z5typedI6__halfLb1EEvPKT_Pflf"
    assert symbols.only_match("typed<half,true>", [symbol]) == symbol
    assert [each.kind for each in symbols.parameters(symbol, [8, 8, 8, 4], "")] == [
        "pointer",
        "pointer",
        "signed",
        "float",
    ]
    ptx = ".visible .entry k(\n.param .u64 .ptr .align 1 a,\n.param .u32 n,\n.param .f32 eps\n)"
    assert [each.kind for each in symbols.parameters("k", [8, 4, 4], ptx)] == ["pointer", "integer", "float"]
    assert [each.kind for each in symbols.parameters("k", [8, 4], "")] == ["bytes", "bytes"]


@pytest.mark.usefixtures("cuda")
class TestOnAGpu:
    @pytest.mark.parametrize(
        ("launch", "dtype"),
        [
            ("image.plain[rows, 1](x, y, n, 0)", "f32"),
            ('image["typed<float, true>"][rows, 1](x, y, n, 0)', "f32"),
            ('image["typed<__nv_bfloat16, false>"][(rows, 1), (1, 1, 1), 100_000](x, y, n, np.float32(0))', "bf16"),
        ],
    )
    def test_source_kernels_pass(self, project, launch, dtype):
        project.write("sum.cu", SUM)
        kernel = project.declare(declaration("right", launch, dtype=dtype))
        assert [project.check(kernel, gate, "cuda")["outcome"] for gate in range(1, 6)] == ["pass"] * 5

    @pytest.mark.parametrize("suffix", ["ptx", "cubin", "fatbin"])
    @pytest.mark.parametrize("name", ["plain", "typed<float, true>"])
    def test_ready_images_pass(self, project, suffix, name):
        from kernelgate.runners._registry import open_device

        architecture = open_device("cuda-python", "cuda").info.compiler.rpartition("sm_")[2]
        target = f"compute_{architecture}" if suffix == "ptx" else f"sm_{architecture}"
        binary = nvrtc.compile_source(source(project, SUM), target, project.path)[0]
        if suffix == "fatbin":
            binary = as_fatbin(binary, architecture)
        (project.path / f"sum.{suffix}").write_bytes(binary.rstrip(b"\0") if suffix == "ptx" else binary)
        kernel = project.declare(declaration("right", f'image["{name}"][rows, 1](x, y, n, 0.0)', f"sum.{suffix}"))
        assert [project.check(kernel, gate, "cuda")["outcome"] for gate in (3, 5)] == ["pass"] * 2

    @pytest.mark.parametrize(
        ("launch", "words"),
        [
            ("image.plain[rows, 1](x, y, -1, 0)", "-1 does not fit"),
            ("image.plain[rows, 1](x, y, np.int64(n), 0)", "it takes 4 bytes"),
            ("image.plain[rows, 1](x, y, n)", "takes 4 arguments"),
            ("image.plain[rows, 1](x, kg.local(4), n, 0)", "kg.local"),
            ("image.plane[rows, 1](x, y, n, 0)", "there are: plain"),
        ],
    )
    def test_bad_launches_are_refused(self, project, launch, words):
        project.write("sum.cu", SUM)
        result = project.check(project.declare(declaration("wrong", launch)), 3, "cuda")
        assert result["reasons"] == ["bad-launch"]
        assert words in result["detail"]

    @pytest.mark.parametrize("data", [b"not an image", b"\x7fELF" + bytes(40)])
    def test_a_broken_image_fails_its_checks_alone(self, project, data):
        project.write("sum.cu", SUM)
        (project.path / "sum.cubin").write_bytes(data)
        launch = "image.plain[rows, 1](x, y, n, 0)"
        project.contract(declaration("broken", launch, "sum.cubin") + declaration("right", launch))
        run = project.pytest("--backend=cuda", "-m", "gate5")
        assert run.outcomes == {"broken::gate5-cuda": "fail", "right::gate5-cuda": "pass"}

    def test_an_illegal_address_or_a_hang_fails_one_check(self, project):
        project.write("sum.cu", SUM)
        project.contract(
            declaration("wild", "image.wild[1, 1](y)")
            + declaration("slow", "image.slow[1, 1]()")
            + declaration("right", "image.plain[rows, 1](x, y, n, 0)")
        )
        run = project.pytest("--backend=cuda", "-m", "gate1", "--kg-timeout=2")
        assert run.reasons("wild::gate1-cuda") == ["out-of-bounds"]
        assert run.reasons("slow::gate1-cuda") == ["timeout"]
        assert run.outcomes["right::gate1-cuda"] == "pass"


def as_fatbin(cubin, architecture):
    """One uncompressed ELF entry in a fatbin container."""
    import struct

    payload = cubin + bytes(-len(cubin) % 8)
    entry = struct.pack("<HHIQIIHHIIIQQQ", 2, 0x101, 64, len(payload), 0, 0, 8, 1, int(architecture), 0, 0, 0x11, 0, 0)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry) + len(payload)) + entry + payload
