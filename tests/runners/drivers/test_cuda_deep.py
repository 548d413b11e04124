"""`--kg-deep` on an NVIDIA GPU."""

import shutil

import pytest

pytestmark = pytest.mark.usefixtures("cuda")

SUM = """
extern "C" __global__ void sum(const float* x, float* y, int n) {
    __shared__ volatile float parts[64];
    const size_t row = blockIdx.x;
    const int thread = threadIdx.x;
    float total = 0;
    for (int i = thread; i < n; i += 64) total += x[row * n + i];
    parts[thread] = total;
    __syncthreads();
    if (thread >= 32) return;
    for (int step = 32; step; step /= 2) {
        if (thread < step) parts[thread] += parts[thread + step];
        __syncwarp();
    }
    if (thread == 0) y[row] = parts[0];
}
"""
FAULTS = {
    "right": ("", ""),
    "reads_ahead": ("parts[thread] = total;", "parts[thread] = total; ((const volatile float*)x)[row * n + n];"),
    "reads_behind": ("parts[thread] = total;", "parts[thread] = total; ((const volatile float*)x)[row * n - 1];"),
    "trusts_the_warp": ("__syncwarp();", ""),
    "reads_past_shared": ("if (thread == 0)", "if (n > 0) parts[64 + thread * (n > 0)]; if (thread == 0)"),
    "syncs_half_a_warp": ("__syncwarp();", "__syncwarp(); if (thread < 17) __syncwarp(0xffff);"),
    "short_row": ("const size_t row", "const unsigned short row"),
    "int_offset": ("x[row * n + i]", "x[(unsigned)row * n + i & 0x7fffffff]"),
}


def run(project, names, *arguments):
    for name in names:
        project.write(f"{name}.cu", SUM.replace(*FAULTS[name]))
    project.contract(f"""
        for name in {names}:
            @kg.kernel(ref.row_sum(dtype="f32"), source=name + ".cu", name=name, served=[{{"rows": 4, "n": 1024}}])
            def launch(image, x, y, rows, n):
                image.sum[rows, 64](x, y, n)
    """)
    return project.pytest("--backend=cuda", *arguments)


def findings(run):
    return {name.partition("::")[0]: run.reasons(name) or outcome for name, outcome in run.outcomes.items()}


def test_a_read_whose_value_is_thrown_away_meets_a_check_or_an_unmapped_page(project):
    names = ["reads_ahead", "reads_behind", "right"]
    usual, deep = run(project, names, "-m", "gate2"), run(project, names, "--kg-deep", "-k", "gate2 and not sanitized")
    expected = {"reads_ahead": ["out-of-bounds"], "reads_behind": ["out-of-bounds"], "right": "pass"}
    assert findings(usual) == findings(deep) == expected
    assert ("reads outside x" in usual.text, "reads outside x" in deep.text) == (True, False)
    assert ("out-of-bounds", "red") in [(row["planted"], row["outcome"]) for row in deep.predicate["controls"]]


def test_the_sanitizer_finds_what_this_gpu_never_shows(project):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs an NVIDIA GPU and compute-sanitizer")
    deep = run(
        project, ["trusts_the_warp", "reads_past_shared", "syncs_half_a_warp", "right"], "--kg-deep", "-k", "sanitized"
    )
    assert findings(deep) == {
        "trusts_the_warp": ["race"],
        "reads_past_shared": ["out-of-bounds"],
        "syncs_half_a_warp": ["race"],
        "right": "pass",
    }, deep.text
    assert {row["outcome"] for row in deep.predicate["controls"]} == {"red"}
    assert "barrier_of_other_lanes" in str(deep.predicate["controls"])


def test_oversized_batches_show_a_narrow_index(project):
    names = ["short_row", "int_offset", "right"]
    assert findings(run(project, names, "-m", "gate3")) == dict.fromkeys(names, "pass")
    deep = run(project, names, "-m", "gate3", "--kg-deep", "--kg-deep-seconds=1")
    assert findings(deep) == {"short_row": ["unwritten"], "int_offset": ["wrong-value"], "right": "pass"}, deep.text
