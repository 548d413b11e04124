"""The examples in docs/guides."""

import json
import shutil

import pytest
from walking import NORM, PAGES, Page, assert_shown, swapped, walk

from kernelgate._judge.request import Request, Targets
from kernelgate._project.chips import served_chips
from kernelgate._project.settings import find_project

from support import gpus
from support.block_kernels import SOURCE as BLOCK_LINEAR
from support.commands import command
from support.gpus.checking import checked
from support.libraries import build, row_sum_source
from support.libraries import declaration as library_declaration
from support.paths import ROOT
from support.projects import checker
from support.tools import need, tool


@walk("host-code.md")
def test_host_code(page):
    page.save("cuda", "sum.cu")
    page.project.write("pyproject.toml", page.take("toml") + 'chips = ["sm_90"]\n')
    entry = {"directory": str(page.path), "file": "sum.cu", "command": f"{tool('nvcc')} -O1 -c sum.cu"}
    page.project.write("out/release/compile_commands.json", json.dumps([entry]))
    (kernel,) = page.project.kernels(page.save("python", "contract_sum.py"))
    assert kernel.builds["cuda"].all_options == ("-O1",)
    assert_fits_its_chips(page, kernel)


def test_the_host_code_example_on_a_gpu(cuda, project):
    page = Page("host-code.md", project)
    page.save("cuda", "sum.cu")
    page.save("python", "contract_sum.py")
    page.shell("pytest")


def assert_fits_its_chips(page, kernel):
    targets = Targets(has_device=False, chips=tuple(served_chips(find_project(page.path))))
    result = checker().check(kernel, Request("gate5", "cuda", targets=targets)).result
    assert (result.outcome, result.findings) == ("pass", [])


@walk("kernelbench.md")
def test_kernelbench(page):
    page.save("python", "problem.py")
    page.save("python", "solution.py")
    line, _, shown = page.take("console", "kernelgate check").partition("\n")
    said = command(*line.split()[2:])
    assert said.status == 0, said
    assert_shown(shown, said.out)


@walk("failures.md")
def test_failures(page):
    # The tutorial's walk compares these lines with a run.
    assert page.take("text") in PAGES["first-kernel.md"].read_text()


@walk("extensions.md")
def test_extensions(page):
    # Its build takes a minute, so a test that needs a GPU runs one like it.
    page.project.write("relu.cu", page.take("cpp"))
    assert page.project.declare(page.take("python")).calls_host_code


@pytest.mark.nightly
@walk("libraries.md")
def test_libraries(page):
    example = ROOT / "examples" / "library"
    declaration = page.take("python")
    assert (example / "contract_library.py").read_text().endswith(declaration)
    page.copy(*(f"examples/library/{name}" for name in ("Makefile", "engine.cpp", "engine.cu", "contract_library.py")))
    page.project.write(".gitignore", "build/\n")
    page.sh("make", {"pytest ": "pytest -m gate1 ", "verify ": "verify --no-policy "})
    assert "build/libengine.so" in page.shell(
        "echo >> build/libengine.so; kernelgate verify --no-policy receipt.json", status=1
    )
    build(page.project, "libsum.so", row_sum_source(linkage='extern "C"'))
    page.project.contract(library_declaration("row_sum", "libsum.so"))
    page.shows("[bad-launch]", page.shell("pytest contract_kernel.py -m gate3", status=1))


@walk("quantised.md")
def test_quantised(page):
    wrapper = """
void mul_mat_q4_k(float* a, void* b, float* c, int m, int n, int k) {
    choose(plain, q4_k, q8_k, 0, 0, none);
    linear(a, 0, 0, b, 0, 0, 0, 0, c, m, n, k);
}
"""
    build(page.project, "libquant.so", BLOCK_LINEAR + wrapper, "-DT=float", "-DGROUP=32", "-g", "-lm", suffix=".c")
    own = page.take("python", "one_expert") + 'assert one_expert(dtype="f16").blocks\n'
    page.passes(own + page.take("python"), 2, "cpu")


@pytest.mark.nightly
@walk("mutants.md")
def test_mutants(page):
    page.save("c", "first.cl")
    page.save("python", "contract_first.py")
    page.console("kernelgate mutate")


@walk("adopting.md")
def test_adopting(page):
    page.save("c", "silu.cl")
    page.console("kernelgate init")
    assert page.take("python") in (page.path / "contract_silu.py").read_text()
    source = page.path / "silu.cl"
    source.write_text(swapped(source.read_text(), {"i < count": "i <= count"}))
    result = page.project.check(page.project.declare(page.take("python", "known=")), 3)
    assert result["outcome"] == "known", result
    page.shell(need("actionlint")[0])


@walk("limits.md")
def test_limits(page):
    page.copy("examples/norm/norm.cu")
    page.project.write("pyproject.toml", '[tool.kernelgate]\nchips = ["sm_86"]\n')
    page.project.contract(NORM % ('source="norm.cu"', "rmsnorm[rows, 256, 4 * n]"), "contract_cuda.py")
    run = page.project.pytest("-m", "gate5", "--kg-in-process")
    assert list(run.outcomes.values()) == ["fail"], run.text
    page.shows("[shared-memory]", run.text)
    shutil.copy(ROOT / "tests/images/sm_80.cubin", page.path / "kernels.cubin")
    page.console("kernelgate limits")


@walk("hip.md")
def test_hip(page):
    source = "__global__ void rmsnorm(const short* x, const short* w, short* y, int n, float eps) {}"
    page.project.write("norm.hip", f"#include <hip/hip_runtime.h>\n{source}")
    results = checked(page.project, page.take("python"), "hip", gpus.amd_gpu(), rmsnorm=5)
    assert results["rmsnorm"]["outcome"] == "pass", results


@walk("metal.md")
def test_metal(page):
    shutil.copytree(ROOT / "fixtures/include", page.path / "include")
    page.project.write("row_sum.metal", (ROOT / "fixtures/reductions/row_sum.metal").read_text().replace("../", ""))
    result = checked(page.project, page.take("python", "kg.kernel"), "metal", gpus.mac(), row_sum=5)["row_sum"]
    assert page.take("python").strip().replace(" = ", "=") in result["detail"], result


@walk("launches.md")
def test_launches(page):
    signatures = ("sum_parts(Map, float*)", "rescale(float*, int)", "finish(float*, float*)")
    kernels = "".join(f"__global__ void {each} {{}}\n" for each in signatures)
    page.project.write("sum.cu", "struct Map { char opaque[128]; };\n" + kernels)
    page.project.write("pyproject.toml", page.take("toml"))
    assert_fits_its_chips(page, page.project.declare(page.take("python")))


@pytest.mark.nightly
@walk("scaling.md")
def test_scaling(page):
    page.copy("examples/norm/norm.cl")
    page.project.contract(NORM % ('source="norm.cl"', "rmsnorm[rows, 256]"))
    page.sh(
        "--kg-shard",
        {"=cuda": "=opencl -m gate5 --kg-in-process", "--require cuda": "--require opencl,gate5 --no-policy"},
    )


@walk("reviewing.md")
def test_reviewing(page):
    page.commit_fixtures()
    page.shell("for name in run cuda opencl; do cp receipts/cuda.json $name.json; done")
    page.sh("kernelgate show")
    page.sh("kernelgate diff")
    page.shows("WORRY", diff_of_a_weakened_contract(page))


@walk("ci.md")
def test_ci(page):
    # test_action.py gives these two to actionlint.
    page.take("yaml", "name: kernels")
    page.take("yaml", "self-hosted")
    # Gate 5 on OpenCL stands in for a GPU's gates. The base serves two shapes, and the change drops one.
    page.project.write("pyproject.toml", "[tool.kernelgate.policy]\ngates = [5]\n")
    page.copy("examples/norm/norm.cl")
    declaration = NORM % ('source="norm.cl"', "rmsnorm[rows, 256]")
    page.project.contract(swapped(declaration, {"served=[": 'served=[{"rows": 1, "n": 5120}, '}), "contract_norm.py")
    page.shell("git add . && git commit -qm base && git update-ref refs/remotes/origin/main HEAD")
    page.project.contract(declaration, "contract_norm.py")
    page.sh("git add", {"--backend=cuda": "-m gate5 --kg-in-process"})
    page.shows("not kept", page.sh("--policy-from", status=1))


def diff_of_a_weakened_contract(page):
    """Run gate 5 of the README's kernel before and after a change that is worse in five ways, and diff the two."""
    page.shell("git rm -rq fixtures conftest.py")
    page.copy("examples/norm/norm.cu", "examples/norm/norm.cl", "examples/norm/contract_norm.py")
    settings = '[tool.kernelgate]\nchips = ["sm_90"]\n[tool.kernelgate.policy]\n'
    page.project.write("pyproject.toml", settings)
    run = "pytest contract_norm.py --backend=cuda -m gate5 --kg-in-process --receipt receipts/cuda.json"
    page.shell(f"{run} && cp receipts/cuda.json base.json")
    waiver = 'waivers = [{ kernel = "rmsnorm", gate = "gate4", reason = "slow on CI" }]\n'
    page.project.write("pyproject.toml", settings + waiver)
    declaration, source = page.path / "contract_norm.py", page.path / "norm.cu"
    weakenings = {
        "eps=1e-6),": 'eps=1e-6, may_round=["normed"]),\n    domain={"x": (-1e4, 1e4)},',
        '{"rows": 1, "n": 5120}, ': "",
    }
    declaration.write_text(swapped(declaration.read_text(), weakenings))
    source.write_text(swapped(source.read_text(), {"    for (": '    _Pragma("unroll 32") for ('}))
    page.shell(run)
    return page.shell("kernelgate diff <(cat base.json) receipts/cuda.json", status=1)
