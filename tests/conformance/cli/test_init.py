"""`kernelgate init`: what it finds in a file, what it writes, and what it leaves alone."""

import re
import subprocess
import tomllib
from importlib import metadata

import pytest
import yaml

from kernelgate._init.entry_points import entry_points
from kernelgate._init.functions import Contents, Function
from kernelgate._init.libraries import read_library
from kernelgate._init.project_files import workflow
from kernelgate._init.sources import read_source
from kernelgate._init.suggestions import op_of
from kernelgate._project.policy import policy_in_tree
from kernelgate.references._errors import DeclarationError

from support.commands import command
from support.libraries import build, row_sum_source
from support.tools import need

OPENCL = """
#include "absent.h"
#define NAME second
#define MAKE(name, T) kernel void name(global T* x) { x[0] = 0; }
// kernel void commented(global int* x) {}
float helper(global float* x) { return x[0]; }
#ifdef ADRENO
REQD_SUBGROUP_SIZE_64
#endif
__kernel __attribute__((reqd_work_group_size(64, 1, 1))) void first(__global const half *restrict x, /* , */ local float* sums) {
    sums[0] = sub_group_reduce_add(x[0]);
}
kernel void NAME(global int* y) {}
MAKE(made, float)
#if 0
kernel void dead(global int* y) {}
#elif defined(FLAG)
kernel void flagged(global int* y) {}
#endif
"""
CUDA = """
#include <torch/all.h>
namespace ops {
template <typename T, int N = 4>
static __global__ void __launch_bounds__(max(N, 2)) norm(const T* __restrict__ x, Pair<T, int> p) { x[threadIdx.x]; }
__device__ float helper(float* x) { return *x; }
struct Plan { void method(float* x) {} };
static void launch(float* x, dim3 grid, cudaStream_t s) { norm<float><<<grid, 1, 0, s>>>(x, {}); }
}
extern "C" __global__ void alone(float* y) {}
static void rms_norm_cuda(const float* x, float* dst, int n, float eps, cudaStream_t s) { ops::launch(dst, 1, s); }
void from_class(tvm::TensorView& y, float* z) { alone<<<1, 1>>>(z); }
int main(int argc, char** argv) { rms_norm_cuda(0, 0, 0, 0, 0); }
"""
SUM = "kernel void row_sum(global const float* x, global float* y, int n) { y[0] = x[0]; }"


@pytest.fixture
def here(project, monkeypatch):
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    monkeypatch.chdir(project.path)
    return project


def files(project):
    paths = (path for path in project.path.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {path.relative_to(project.path).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_opencl_kernels_are_found_behind_macros_and_conditions(project, encoding):
    need("cpp")
    (file := project.path / "k.cl").write_bytes(OPENCL.replace("\n", "\r\n").encode(encoding))
    assert list(map(str, read_source(file).functions)) == [
        "first(__global const half *restrict x, local float* sums)",
        "second(global int* y)",
        "made(global float* x)",
        "flagged(global int* y)",
    ]


def test_host_code_is_declared_in_place_of_the_kernels_that_it_launches(project):
    contents = read_source(project.write("k.cu", CUDA))
    assert [str(each) for each in contents.functions if each.is_kernel] == [
        "ops::norm<typename T, int N = 4>(const T* __restrict__ x, Pair<T, int> p)",
        "alone(float* y)",
    ]
    assert [each.name for each in contents.functions if not each.is_kernel] == [
        "ops::launch",
        "rms_norm_cuda",
        "from_class",
    ]
    assert [each.name for each in entry_points(contents, [])] == ["rms_norm_cuda", "alone"]
    assert [each.name for each in entry_points(contents, ["norm"])] == ["ops::norm"]


def test_an_extension_is_declared_by_its_functions_that_take_tensors(here):
    here.write(
        "k.cu",
        """
        __global__ void kernel(float* y) {}
        #define LAUNCH(type) kernel<<<1, 1>>>(x.data_ptr<type>())
        torch::Tensor softmax_cuda(torch::Tensor x) { DISPATCH(x, LAUNCH); return x; }
    """,
    )
    assert command("init", "k.cu").status == 0
    written = files(here)
    assert b"def softmax_cuda(lib, x, rows, n):\n    return lib.softmax_cuda(\n        x,\n" in written["contract_k.py"]
    assert b"image" not in written["contract_k.py"]
    assert b"extras: cuda,nvcc,torch" in written[".github/workflows/kernels.yml"]


@pytest.mark.parametrize(
    ("name", "text", "job"),
    [
        ("k.cl", OPENCL, "intel-opencl"),
        ("k.cuh", CUDA, "-m gate5"),
        ("k.hip", "__global__ void k(float* x) {}", "=hip"),
        ("k.c", "void lambda(int x[]) {}", "=cpu"),
    ],
)
def test_it_writes_three_files_and_a_second_run_changes_nothing(here, name, text, job):
    here.write(name, text)
    assert command("init", name).status == 0
    written = files(here)
    assert written.keys() == {name, "contract_k.py", "pyproject.toml", ".github/workflows/kernels.yml"}
    assert policy_in_tree(here.path) is not None
    *gates, verify = (jobs := yaml.safe_load(written[".github/workflows/kernels.yml"])["jobs"])
    assert (jobs[verify]["needs"], jobs[verify]["if"], job in str(jobs[gates[0]])) == (gates, "always()", True)
    with pytest.raises(DeclarationError, match=r"(?s)line \d+: the op.*the shapes.*contract_k.py is not filled in"):
        here.kernels(here.path / "contract_k.py")
    again = command("init", name)
    assert (again.status, again.out.count("kept "), files(here)) == (0, 3, written)


def test_only_the_extras_that_are_missing_are_to_be_installed(here, monkeypatch):
    requires = {
        "kernelgate": ['pytest>=1; extra == "cuda"', 'toolkit[nvcc]; extra == "nvcc"'],
        "toolkit": ['absent; extra == "nvcc"'],
    }
    real = metadata.version
    monkeypatch.setattr(metadata, "requires", requires.get)
    monkeypatch.setattr(metadata, "version", lambda name: "13" if name == "toolkit" else real(name))
    here.write("k.cu", "__global__ void k(float* x) {}")
    assert "[nvcc]'" in command("init", "k.cu").out
    requires["kernelgate"] = requires["kernelgate"][:1]
    assert "pip install" not in command("init", "k.cu").out


def test_hips_host_code_is_left_to_a_receipt_from_a_gpu(here):
    here.write("k.hip", CUDA)
    assert command("init", "k.hip").status == 0
    jobs = yaml.safe_load(files(here)[".github/workflows/kernels.yml"])["jobs"]
    assert (list(jobs), "receipts/hip.json" in str(jobs)) == (["verify"], True)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_the_job_that_verifies_copies_a_library_and_never_builds_it(tmp_path, backend):
    contents = Contents(tmp_path / "lib k.so", backend, (), is_library=True)
    builder, verify = yaml.safe_load(workflow(contents, ".", "build/lib k.so"))["jobs"].values()
    assert "Build the library" in str(builder) and {"name": "library", "path": "build/lib k.so"} in (
        step.get("with") for step in builder["steps"]
    )
    (copy,) = (step["run"] for step in verify["steps"] if "run" in step)
    (tmp_path / "temp/library").mkdir(parents=True)
    for name in ("lib k.so", "conftest.py"):
        (tmp_path / "temp/library" / name).write_text("from the pull request")
    subprocess.run(["bash", "-ec", f"RUNNER_TEMP=temp; {copy}"], cwd=tmp_path, check=True)
    assert [path.name for path in (tmp_path / "build").iterdir()] == ["lib k.so"]


def test_a_library_is_declared_from_its_dwarf_and_passes_once_the_last_blank_is_filled(here):
    library = build(here, "libsum.so", row_sum_source(linkage='extern "C"'), "-g")
    assert command("init", library).status == 0
    (file,) = here.path.glob("contract_*.py")
    text = re.sub(r"kg.todo\('the op, perhaps (.*)'\)", r"\1", file.read_text())
    text = re.sub(r"served=.*", 'served=[{"rows": 2, "n": 8}],', text)
    file.write_text(text.replace("        rows,", '        rows if n else kg.todo("a branch that never runs"),'))
    with pytest.raises(DeclarationError, match="never runs"):
        here.kernels(file)
    file.write_text(text)
    assert here.check(here.kernels(file)[0], 5, "cpu")["outcome"] in ("pass", "n/a")
    assert here.check(here.kernels(file)[0], 1, "cpu")["outcome"] == "pass"


def test_an_op_is_suggested_by_whole_words():
    ops = {
        "get_property": None,
        "broadcast_rows": None,
        "upscale_bilinear": None,
        "gelu_bwd": None,
        "backend_softmax": "softmax",
        "soft_max_ext_back": "softmax_backward",
        "FusedAddRMSNormKernel": "add_rms_norm",
        "cublasSgemm": "linear",
        "layernorm2d": "layer_norm",
    }
    assert {name: op_of(Function(name, None)) for name in ops} == ops


@pytest.mark.parametrize("debug", ["-g0", "-g"])
def test_a_large_library_is_declared_by_one_function_of_each_op(here, debug):
    text = 'extern "C" { int has_matmul() { return 1; } void rope_init(int) {}\n'
    text += "".join(f"int query_{n}() {{ return 1; }} void gemm_{n}(float* c, int n) {{}}\n" for n in range(55))
    text += "void vec_silu_f32(float* x, float* y, int n) {} }\n"
    text += "struct Model { void rope() const; }; void Model::rope() const {}\n"
    text += "void argmax(Model*, const char*) {} void softmax(const float* x, float* y) {}"
    chosen = entry_points(read_library(here.path / build(here, "libbig.so", text, debug), []), [])
    assert [each.name for each in chosen[:4]] == ["vec_silu_f32", "gemm_0", "softmax", "gemm_1"]
    assert {op_of(each) for each in chosen} == {"silu", "linear", "softmax"}
    assert chosen[0].parameters == (("void* x", "void* y", "signed32 n") if debug == "-g" else None)


def test_a_library_with_nothing_like_a_kernel_needs_a_name(here):
    library = build(here, "libplugin.so", 'extern "C" int plugin_version() { return 1; }')
    said = command("init", library)
    assert (said.status, "--only. It has plugin_version" in said.err) == (2, True)
    assert command("init", library, "--only=plugin_version").status == 0


@pytest.mark.parametrize(
    ("old", "is_added"),
    [(b"\xef\xbb\xbf# Mine.\r\n[tool.ruff]\r\nline-length = 9 # why", True), (b"tool = { ruff = {} }\n", False)],
)
def test_the_users_files_keep_every_byte(here, monkeypatch, old, is_added):
    (settings := here.path / "app/pyproject.toml").parent.mkdir()
    settings.write_bytes(old)
    settings.chmod(0o640)
    here.write(".github/workflows/kernels.yml", "name: mine\n")
    here.write("app/tests/contract_k.py", "mine = 1\n")
    here.write("app/k.cl", SUM)
    before = files(here)
    monkeypatch.chdir("app/tests")
    said = command("init", "../k.cl")
    after = files(here)
    assert [name for name in before if after[name] != before[name]] == ["app/pyproject.toml"] * is_added
    assert after["app/pyproject.toml"].startswith(old) and settings.stat().st_mode & 0o777 == 0o640
    assert ("kernelgate" in tomllib.loads(settings.read_text("utf-8-sig"))["tool"]) == is_added
    assert is_added or "[tool.kernelgate.policy]" in said.out
    assert b'source="../k.cl"' in after["app/tests/contract_k_cl.py"]
    assert b"working-directory: app" in after[".github/workflows/kernelgate.yml"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.cu"], "no such file"),
        (["."], "not a file"),
        (["empty.cu"], "defines no kernel"),
        (["notes.txt"], "a file that ends in .cl"),
        (["libempty.so"], "it is empty"),
        (["k.cl", "--only", "row_sun"], "it has row_sum"),
        (["k.cl", "--output", "contract_mine.py"], "exists already"),
        (["k.cl", "--output", "k.py"], "would not collect"),
        (["k.cl"], "not TOML"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(here, words, cause):
    for name in ("empty.cu", "notes.txt", "libempty.so", "contract_mine.py"):
        here.write(name, "")
    here.write("k.cl", SUM)
    here.write("pyproject.toml", "[" if cause == "not TOML" else "")
    before = files(here)
    said = command("init", *words)
    assert (said.status, cause in said.err, files(here)) == (2, True, before), said.err
