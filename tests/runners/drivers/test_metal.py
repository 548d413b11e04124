"""The Metal runner, on a stand-in for PyObjC's Metal that runs kernels on the CPU."""

import subprocess

import pytest

from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._sources.metal import flattened
from kernelgate.runners._sources.sources import Source

from support import gpus
from support.gpus.checking import checked, verdicts
from support.tools import need

SOURCE = """
#include <metal_stdlib>
using namespace metal;
struct Sizes { int n; float scale; };
constant short skipped [[function_constant(3)]];

[[max_total_threads_per_threadgroup(64)]]
kernel void sum(const device float* x [[buffer(0)]], device float* y [[buffer(4)]], constant Sizes& sizes [[buffer(2)]],
                constant half& one [[buffer(5)]], threadgroup float* parts [[threadgroup(0)]],
                uint row [[threadgroup_position_in_grid]], uint place [[thread_position_in_threadgroup]]) {
    threadgroup float total[4];
    float part = 0;
    for (int i = place; i < sizes.n; i += 64) part += x[row * sizes.n + i];
    part = simd_sum(part);
    if (place % 32 == 0 && place / 32 != skipped) parts[place / 32] = part;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (place == 0) y[row] = total[0] = (parts[0] + parts[1]) * sizes.scale * one;
}
kernel void faults(device float* y) {}
kernel void hangs(device float* y) {}
"""
SIZES = 'np.array((n, 1), "i4,f4")[()]'
LAUNCH = f'image["sum(skipped=-1)"][rows, 64, 8](x, {SIZES}, y, 1)'
LARGEST = """
#include <metal_stdlib>
kernel void largest(const device float* x, device float* y, constant int& n, uint row [[threadgroup_position_in_grid]]) {
    float best = x[row * n];
    for (int i = 1; i < n; i++) best = x[row * n + i] > best || x[row * n + i] != x[row * n + i] ? x[row * n + i] : best;
    y[row] = best;
}
"""


def declaration(name, launch=LAUNCH, more="", op="row_sum", file="sum.metal"):
    return f"""
@kg.kernel(ref.{op}(dtype="f32"), source="{file}", served=[{{"rows": 2, "n": 100}}], dims={{"rows": kg.dim(step=2)}}, {more})
def {name}(image, x, y, rows, n):
    {launch}
"""


@pytest.fixture(autouse=True)
def source(project):
    project.write("sum.metal", SOURCE)


def test_launches_are_typed_poisoned_limited_and_asked_for_their_errors(project):
    def recorded(shared_bytes, threads):
        return f'pipelines={{"sum(skipped=-1)": {{"shared_bytes": {shared_bytes}, "max_threads": {threads}}}}}'

    cases = {
        "right": (LAUNCH, "", 2, "pass"),
        "reads_slot": (LAUNCH.replace("-1", "1"), "", 2, "reads-poison"),
        "no_constant": (LAUNCH.replace("(skipped=-1)", ""), "", 3, "bad-launch"),
        "wide_constant": (LAUNCH.replace("-1", "40000"), "", 3, "bad-launch"),
        "number_for_output": (LAUNCH.replace(", y,", ", 0,"), "", 3, "bad-launch"),
        "too_many_threads": (LAUNCH.replace("64", "96"), "", 5, "threads"),
        "unrecorded": (LAUNCH, "", 5, "pass"),
        "recorded": (LAUNCH, recorded(16, {"m1": 1024, "m2": 64}), 5, "pass"),
        "false_threads": (LAUNCH, recorded(16, {"m2": 65}), 5, "image-mismatch"),
        "false_memory": (LAUNCH, recorded(15, 64), 5, "image-mismatch"),
        "faults": (f'{LAUNCH}; image["faults(skipped=0)"][1, 1](y)', "", 3, "out-of-bounds"),
        "hangs": (f'{LAUNCH}; image["hangs(skipped=0)"][1, 1](y)', "", 3, "crash"),
    }
    text = "".join(declaration(name, *case[:2]) for name, case in cases.items())
    results = checked(project, text, "metal", gpus.mac(), **{name: case[2] for name, case in cases.items()})
    assert verdicts(results) == {name: case[3] for name, case in cases.items()}
    assert "no race schedules on metal" in results["right"]["detail"]
    line = 'pipelines={"sum(skipped=-1)": {"shared_bytes": 16, "max_threads": {"m2": 64}}}'
    assert line in results["unrecorded"]["detail"]
    assert "pipelines=" not in results["recorded"]["detail"]


def test_headers_are_put_in_as_a_compiler_would_read_them(project):
    project.write("include/once.h", '#pragma once\n/* #include "absent.h"\n */\nonce __LINE__\n#include "other.h"\n')
    project.write("include/other.h", '#ifndef OTHER\n#define OTHER\nother\n#include "once.h"\n#endif\n')
    project.write("again.h", "again VALUE\n")
    text = '#if 0\n#include <once.h>\n#endif\nfirst __LINE__\n#include <once.h>\n#include "include/once.h"\n'
    path = project.write(
        "k.metal", text + '#include "again.h"\n#undef VALUE\n#include "again.h" // Twice.\nlast __LINE__'
    )
    options = ["-Iinclude", "-DVALUE=7"]

    def preprocessed(*arguments, **given):
        command = [*need("c++"), "-x", "c++", "-E", "-P", *arguments]
        return subprocess.run(
            command, cwd=project.path, capture_output=True, text=True, check=True, **given
        ).stdout.split()

    whole = flattened(Source(path, tuple(options), project.path), "3.1")
    assert "#include" not in whole.text
    assert preprocessed("-", input=whole.text) == preprocessed(*options, "k.metal") != []


def test_an_option_that_metal_would_not_get_is_refused(project):
    with pytest.raises(KernelFaultError, match="cannot be built with -fmetal-math-mode=relaxed"):
        flattened(Source(project.path / "sum.metal", ("-fmetal-math-mode=relaxed",), project.path), "3.1")


@pytest.mark.nightly
@pytest.mark.parametrize("macos", [14, 26])
def test_fast_math_is_off_unless_it_is_asked_for(project, macos):
    project.write("largest.metal", LARGEST)
    launch, fast = (
        "image.largest[rows, 1](x, y, n)",
        'options=["-ffast-math"], known=[kg.known(1, "nan-invented", "to run gate 1")]',
    )
    text = declaration("safe", launch, "", "row_max", "largest.metal")
    text += declaration("fast", launch, fast, "row_max", "largest.metal")
    results = checked(project, text, "metal", gpus.mac(macos=macos), safe=1, fast=1)
    assert verdicts(results)["safe"] == "pass"
    assert "nan-dropped" in results["fast"]["reasons"]


@pytest.mark.nightly
def test_a_whole_run_prints_the_line_that_serves_runs_with_no_mac(project):
    project.contract(declaration("kernel"))
    run = project.pytest("--backend=metal", env=gpus.mac())
    assert (run.status, set(run.outcomes.values())) == (0, {"pass"}), run.text
    assert {row["outcome"] for row in run.predicate["controls"]} == {"red"}
    assert len(run.predicate["controls"]) > 20

    project.write("pyproject.toml", '[tool.kernelgate]\nchips = ["m2"]')
    assert project.pytest("--backend=metal", "-m", "gate5").reasons("gate5-metal") == ["bad-launch"]
    on_mac = project.pytest("--backend=metal", "-m", "gate5", env=gpus.mac())
    line = next(each for each in on_mac.text.splitlines() if "declare pipelines=" in each)
    project.contract(declaration("kernel", more=line.partition("declare ")[2]))
    assert project.pytest("--backend=metal", "-m", "gate5").outcomes == {"kernel::gate5-metal": "pass"}


@pytest.mark.nightly
@pytest.mark.parametrize("fault", gpus.FAULTS)
def test_a_device_that_drops_or_garbles_launches_voids_the_run(project, fault):
    project.contract(declaration("kernel"))
    run = project.pytest("--backend=metal", "-m", "gate1 or gate4", env=gpus.mac(fault))
    assert (run.status, run.predicate["verdict"]) == (1, "void"), run.text
    assert "its baseline, without the fault, does not pass" in run.text
    assert "compile-error" not in run.text


@pytest.mark.nightly
def test_the_fixtures_compile_and_fit(project):
    run = project.pytest("--pyargs", "kernelgate.fixtures", "--backend=metal", "-m", "gate5", env=gpus.mac())
    assert (run.status, list(run.outcomes.values())) == (0, ["pass"] * 5), run.text
