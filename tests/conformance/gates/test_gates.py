"""Each gate's verdicts and messages, on kernels with one fault each."""

import json
import shutil

import numpy as np
import pytest

from kernelgate._catalog import REASONS
from kernelgate._declare.builtin_controls import builtin_controls, chip_controls
from kernelgate._judge.check import Finding, GateResult
from kernelgate._run.outcomes import resolve_outcome
from kernelgate.receipts._format.outcomes import Outcome

from support.paths import TESTS
from support.sources import NORM, SOFTMAX, SUM, lines, row_sum

RAGGED = 'dims={"n": kg.dim(tile=8)}'
FROZEN = TESTS / "frozen"


def norm(narrow="", op="", n=5120):
    return f"""
@kg.kernel(ref.rms_norm(dtype="bf16", eps=1e-6, {op}), source="norm.cl", options=["-DNARROW={narrow}"],
           served=[{{"rows": 64, "n": {n}}}])
def norm(image, x, w, y, rows, n, eps):
    image.norm[rows, 1](x, w, y, n, eps)
"""


def softmax(more=""):
    return f"""
@kg.kernel(ref.softmax(dtype="f32"), source="softmax.cl", served=[{{"rows": 64, "n": 40}}], {more})
def softmax(image, x, y, rows, n):
    image.softmax[rows, 1](x, y, n)
"""


def test_a_right_kernel_passes_every_gate(project):
    project.write("sum.cl", SUM)
    kernel = project.declare(row_sum(more=RAGGED + ", batch_invariant=True"))
    assert [project.check(kernel, gate)["outcome"] for gate in range(1, 6)] == ["pass"] * 5


@pytest.mark.parametrize(
    ("old", "new", "gate", "reason", "words"),
    [
        ("y[row] = total", "y[row] = isnan(total) ? 0 : total", 1, "nan-dropped", "is 0; a correct kernel stores NaN"),
        ("y[row] = total", "if (!isnan(total)) y[row] = total", 1, "unwritten", "holds what it held before"),
        ("total = 0", "total = row ? 0 * x[row * n - 1] : 0", 1, "nan-invented", "is NaN"),
        (
            "y[row] = total",
            "y[row] = total; if (n == 7) y[row + 1] = 0",
            3,
            "guard-written",
            "outside y, just past its end",
        ),
        (
            "y[row] = total",
            "y[row] = total; if (isinf(total)) y[-2] = 0",
            1,
            "guard-written",
            "8 bytes before its start",
        ),
        (
            "y[row] = total",
            "y[row] = total; ((__global float*)x)[0] = 1",
            4,
            "input-changed",
            "its input x, at element 0",
        ),
        ("y[row] = total", "y[row] = total + (x[-1] > 1e30f)", 2, "reads-poison", "the memory beside x"),
        ("y[row] = total", "y[row] = total + (y[row] > 1e30f)", 2, "reads-poison", "what y held before"),
        ("i < n", "i < n - (n == 9)", 3, "wrong-value", "n=9"),
        ("y[row] = total", "y[row] = row == 35 ? -total : total", 3, "wrong-value", "y[35]"),
    ],
)
def test_a_fault_fails_for_its_reason(project, old, new, gate, reason, words):
    project.write("sum.cl", SUM.replace(old, new))
    result = project.check(project.declare(row_sum(more=RAGGED)), gate)
    assert (result["outcome"], result["reasons"]) == ("fail", [reason])
    assert words in lines(result)


def test_gate_4_names_a_narrow_accumulator_at_full_width(project):
    project.write("norm.cl", NORM)
    right = project.check(project.declare(norm()), 4)
    assert (right["outcome"], right["figures"]["margins"]) == ("pass", {"y": {"bf16": 100, "f16": 100}})
    wrong = project.check(project.declare(norm("to_f16")), 4)
    assert wrong["reasons"] == ["narrow-sum"]
    assert "the sum keeps 11 bits; f32 keeps 24" in lines(wrong)
    assert "match an f16 accumulator, as 128 lanes joined in fp32" in lines(wrong)
    assert "the sum keeps 11 bits" in lines(project.check(project.declare(norm("to_f16", n=256)), 3))
    assert project.check(project.declare(norm("to_f16", 'accum="f16"')), 4)["reasons"] == []


def test_gate_4_measures_bits_that_are_no_known_types(project):
    project.write(
        "sum.cl",
        SUM.replace("total += x[row * n + i]", "total = as_float(as_uint(total + x[row * n + i]) + 511 & ~1023)"),
    )
    assert "the sum keeps 14 bits; f32 keeps 24" in lines(project.check(project.declare(row_sum()), 4))


def test_gate_4_is_unproven_where_a_narrow_sum_would_not_show(project):
    project.write("sum.cl", SUM.replace("y[row] = total", "y[row] = total > 1e30f"))
    declaration = row_sum().replace(
        "ref.row_sum", 'kg.op(x="rows n", out={"y": "rows"})(lambda f, x: f.sum(x, "n") > 1e30)'
    )
    result = project.check(project.declare(declaration), 4)
    assert result["outcome"] == "unproven"
    assert "f16 sums could go unseen" in result["detail"]


def test_nothing_judged_is_no_pass(project):
    project.write("sum.cl", SUM)
    assert project.check(project.declare(row_sum(more='domain={"x": (1e36, 1e37)}')), 3)["outcome"] == "unproven"


def test_a_failure_names_the_rounding_point_that_explains_it(project):
    project.write("norm.cl", NORM.replace("widen(x[i]) * scale", "widen(to_bf16(widen(x[i]) * scale))"))
    assert "takes the rounding point 'normed'" in lines(project.check(project.declare(norm(n=256)), 3))
    assert project.check(project.declare(norm(op='rounds=["normed"]', n=256)), 3)["outcome"] == "pass"


def test_a_failure_names_a_truncating_store(project):
    project.write("norm.cl", NORM.replace("(b + 0x7fff + (b >> 16 & 1))", "b"))
    assert "the store truncates" in lines(project.check(project.declare(norm(n=256)), 3))


def test_a_folded_scale_fails_with_the_domain_that_passes(project):
    project.write("softmax.cl", SOFTMAX.replace("exp(x[i] - top)", "exp2(fma(x[i], M_LOG2E_F, -(top * M_LOG2E_F)))"))
    assert 'domain={"x": (-2**29, 2**29)}' in lines(project.check(project.declare(softmax()), 3, advises=True))
    limited = project.declare(softmax('domain={"x": (-2**29, 2**29)}'))
    assert [project.check(limited, gate)["outcome"] for gate in (1, 3, 4)] == ["n/a", "pass", "pass"]


def test_a_domain_with_minus_infinity_still_gets_it(project):
    project.write(
        "softmax.cl", SOFTMAX.replace("y[i] = exp(x[i] - top) / total", "y[i] = exp(x[i] - top) / total + 0 * x[i]")
    )
    assert project.check(project.declare(softmax('domain={"x": (-np.inf, 100)}')), 1)["reasons"] == ["nan-invented"]


def test_a_failure_is_shrunk_saved_and_run_first(project):
    project.write("sum.cl", SUM.replace("i < n", "i < n - (n > 8 && n % 2)"))
    declaration = row_sum(more=RAGGED, launch="shapes.append((rows, n)); image.sum[rows, 1](x, y, n)")
    kernel = project.declare("shapes = []\n" + declaration)
    assert "smallest: at rows=1 n=9, y[0] is 8; a correct kernel stores 8.99999" in lines(
        project.check(kernel, 3, save=True)
    )
    with np.load(project.path / "failure.npz") as saved:
        assert (saved["x"].tolist(), saved["y"].tolist(), saved["y.low"].tolist()) == (
            [[1] * 9],
            [8],
            [pytest.approx(9)],
        )
    shapes = kernel.launcher.__globals__["shapes"]
    shapes.clear()
    assert project.check(kernel, 3, save=True)["outcome"] == "fail"
    assert shapes[0] == (1, 9)
    project.write("sum.cl", SUM)
    assert project.check(project.declare(row_sum(more=RAGGED)), 3, save=True)["outcome"] == "pass"
    assert not (project.path / "failure.npz").exists()


def test_a_shrunk_case_shows_the_sign_of_a_zero(project):
    project.write("sum.cl", SUM.replace("y[row] = total", "y[row] = total + (as_uint(x[row * n]) == 0x80000000)"))
    assert "x=[-0]" in lines(project.check(project.declare(row_sum(more=RAGGED)), 3, save=True))


def test_a_stray_write_is_shrunk_too(project):
    project.write("sum.cl", SUM.replace("y[row] = total", "y[row] = total; if (n > 8 && row == 0) y[-1] = 0"))
    assert "smallest: at rows=1 n=9" in lines(project.check(project.declare(row_sum(more=RAGGED)), 3, save=True))


def test_a_failure_records_where_it_is_wrong_and_the_error_at_each_shape(project):
    project.write("softmax.cl", SOFTMAX.replace("/ total;", "/ total * (get_num_groups(0) == 64 && i >= 38 ? 2 : 1);"))
    result = project.check(project.declare(softmax()), 3)
    picture, errors = result["findings"][0]["map"], result["figures"]["errors"]["y"]
    assert (picture["shape"], len(picture["rows"])) == ([64, 40], 32)
    assert {row[:38] for row in picture["rows"]} == {"0" * 38}
    assert picture["rows"][0][38:] == "99"
    assert [where for where, error in errors.items() if error > 1] == ["rows=64 n=40"]


def test_a_failure_saved_in_version_1_still_runs(project):
    project.write("sum.cl", SUM.replace("y[row] = total", "y[row] = total + (total == 12345)"))
    kernel = project.declare(row_sum(more=RAGGED))
    assert project.check(kernel, 3, save=True)["outcome"] == "pass"
    shutil.copy(FROZEN / "failure-v1.npz", project.path / "failure.npz")
    assert "y[0] is 12346; a correct kernel stores 12344.99" in lines(project.check(kernel, 3, save=True))


@pytest.mark.parametrize("values", [None, [[np.nan]], [[0.1]], [[1.0, 2.0]]])
def test_a_saved_failure_that_is_not_promised_is_passed_over(project, values):
    project.write("sum.cl", SUM.replace("y[row] = total", "y[row] = isnan(total) ? 0 : total"))
    if values is None:
        (project.path / "failure.npz").write_bytes(b"PK\x03\x04 cut short")
    else:
        header = np.array(json.dumps({"version": 1, "shape": {"rows": 1, "n": 1}}))
        np.savez(project.path / "failure.npz", x=np.array(values), **{"kernelgate.json": header})
    kernel = project.declare(row_sum(more=RAGGED + ', domain={"x": "finite"}'))
    assert project.check(kernel, 4, save=True)["outcome"] == "pass"


class TestKnownFindings:
    KNOWN = 'known=[kg.known(gate=1, reason="nan-dropped", note="by design")]'
    DROPS = SUM.replace("y[row] = total", "y[row] = isnan(total) ? 0 : total")

    def test_it_is_known_while_it_fails(self, project):
        project.write("sum.cl", self.DROPS)
        result = project.check(project.declare(row_sum(more=self.KNOWN)), 1)
        assert (result["outcome"], result["detail"]) == ("known", "y drops a NaN (by design)")

    def test_it_fails_once_it_is_fixed(self, project):
        project.write("sum.cl", SUM)
        result = project.check(project.declare(row_sum(more=self.KNOWN)), 1)
        assert (result["outcome"], result["reasons"]) == ("fail", ["stale-known"])

    def test_it_does_not_hide_that_another_output_is_unproven(self, project):
        project.write("sum.cl", SUM)
        op = 'kg.op(x="rows n", out={"y": "rows", "z": "rows"})(lambda f, x: dict.fromkeys("yz", f.sum(x, "n")))'
        kernel = project.declare(row_sum(more=self.KNOWN, takes="image, x, y, z, rows, n").replace("ref.row_sum", op))
        report = GateResult(
            Outcome.PASS, "z is unseen", [Finding("nan-dropped", "y drops a NaN", "y")], {"z": Outcome.UNPROVEN}
        )
        result = resolve_outcome(kernel, "gate1", "opencl", report)
        assert (result.outcome, result.detail) == ("unproven", "z is unseen")
        assert result.outputs == {"y": "known", "z": "unproven"}

    def test_it_hides_no_other_fault(self, project):
        project.write("sum.cl", self.DROPS.replace("? 0 : total", "? 0 : row > 20 ? fmin(total, 1e38f) : total"))
        result = project.check(project.declare(row_sum(more=self.KNOWN)), 1)
        assert (result["outcome"], result["reasons"]) == ("fail", ["wrong-infinity", "nan-dropped"])


def test_a_replacement_is_checked_against_the_bits_and_the_formula(project):
    project.write("sum.cl", SUM)
    project.write("backwards.cl", SUM.replace("x[row * n + i]", "x[row * n + n - 1 - i]"))
    project.write("wrong.cl", SUM.replace("i = 0", "i = 1"))

    def reasons(old, new):
        text = row_sum("old", source=old) + row_sum("new", source=new, more="replaces=old")
        return project.check(project.declare(text), 3)["reasons"]

    assert reasons("sum.cl", "sum.cl") == []
    assert reasons("sum.cl", "backwards.cl") == ["differs"]
    assert reasons("wrong.cl", "wrong.cl") == ["wrong-value"]


def test_refusing_an_edge_is_counted_and_refusing_a_served_shape_fails(project):
    project.write("sum.cl", SUM)
    launch = "if rows {}: raise kg.Refused\n    image.sum[rows, 1](x, y, n)"
    edges = project.check(project.declare(row_sum(launch=launch.format("!= 40"))), 3)
    assert (edges["outcome"], edges["figures"]["shapes"], edges["figures"]["refused"] > 5) == ("pass", 1, True)
    served = project.declare(row_sum(launch=launch.format("== 40")))
    assert [project.check(served, gate)["reasons"] for gate in range(1, 6)] == [["refused"]] * 5


def test_a_launcher_that_launches_nothing_fails_every_gate(project):
    project.write("sum.cl", SUM)
    kernel = project.declare(row_sum(launch="pass"))
    assert [project.check(kernel, gate)["reasons"] for gate in range(1, 6)] == [["unwritten"]] * 4 + [["no-launch"]]


def test_each_output_has_its_own_verdict(project):
    project.write(
        "sum.cl",
        SUM.replace("y, int n", "y, __global float* twice, int n").replace(
            "y[row] =", "twice[row] = 3 * total; y[row] ="
        ),
    )
    op = 'kg.op(x="rows n", out={"y": "rows", "twice": "rows"})(lambda f, x: {"y": f.sum(x, "n"), "twice": 2 * f.sum(x, "n")})'
    text = row_sum(launch="image.sum[rows, 1](x, y, twice, n)", takes="image, x, y, twice, rows, n").replace(
        "ref.row_sum", op
    )
    assert project.check(project.declare(text), 3)["outputs"] == {"y": "pass", "twice": "fail"}


@pytest.mark.parametrize(("note", "is_packed_each_time"), [("1", False), ("[]", True)])
def test_a_repeated_case_is_packed_once_unless_its_launcher_could_change_that(project, note, is_packed_each_time):
    project.write("sum.cl", SUM)
    pack = f'pack=lambda x: calls.append(0) or {{"note": {note}}}'
    kernel = project.declare("calls = []" + row_sum(more=pack, takes="image, x, y, rows, n, note"))
    calls = kernel.pack.__globals__["calls"]
    calls.clear()
    launches = project.check(kernel, 2)["figures"]["launches"]
    assert len(calls) == launches if is_packed_each_time else 0 < len(calls) < launches / 2


def test_packed_operands_are_what_the_launcher_gets(project):
    project.write("sum.cl", SUM.replace("x[row * n + i]", "x[i * get_num_groups(0) + row]"))
    text = row_sum(more='pack=lambda x, n: {"columns": x.T, "count": n}', takes="image, columns, y, rows, count")
    assert project.check(project.declare(text.replace("(x, y, n)", "(columns, y, count)")), 3)["outcome"] == "pass"


class TestLayouts:
    STRIDED = SUM.replace("int n", "int n, int stride").replace("row * n", "row * stride")
    LAUNCH = "image.sum[rows, 1](x, y, n, x.strides[0])"

    def test_offset_and_strided_operands_pass(self, project):
        project.write("sum.cl", self.STRIDED)
        result = project.check(project.declare(row_sum(launch=self.LAUNCH, more='takes=["offset", "strided"]')), 3)
        assert result["outcome"] == "pass"
        assert "also offset and strided operands" in result["detail"]

    def test_an_address_that_is_rounded_down_fails(self, project):
        project.write(
            "sum.cl", self.STRIDED.replace("float total", "x = (__global float*)((size_t)x & ~15ul); float total")
        )
        assert project.check(project.declare(row_sum(launch=self.LAUNCH)), 3)["outcome"] == "pass"
        assert project.check(project.declare(row_sum(launch=self.LAUNCH, more='takes={"x": ["offset"]}')), 3)[
            "reasons"
        ] == ["layout"]

    def test_a_write_between_rows_fails(self, project):
        project.write("softmax.cl", SOFTMAX)
        assert project.check(project.declare(softmax('takes={"y": ["strided"]}')), 3)["reasons"] == ["guard-written"]

    @pytest.mark.parametrize(("guard", "reasons"), [("", ["grid"]), ("if rows: ", [])])
    def test_an_empty_batch(self, project, guard, reasons):
        project.write("sum.cl", SUM)
        kernel = project.declare(
            row_sum(launch=guard + "image.sum[rows, 1](x, y, n)", more='dims={"rows": kg.dim(min=0)}')
        )
        assert [project.check(kernel, gate)["reasons"] for gate in (3, 5)] == [reasons] * 2


def test_an_order_that_follows_alignment_is_no_fault(project):
    project.write("sum.cl", SUM.replace("x[row * n + i]", "x[row * n + ((size_t)x % 64 ? n - 1 - i : i)]"))
    assert project.check(project.declare(row_sum(more=RAGGED)), 2)["outcome"] == "pass"


def test_state_outside_scratch_is_seen(project):
    project.write("sum.cl", SUM)
    launch = "calls.append(1); image.sum[rows, 1](x, y, n - (len(calls) > 45))"
    assert project.check(project.declare("calls = []\n" + row_sum(launch=launch)), 2)["outcome"] == "fail"


def test_static_shared_memory_counts_towards_the_limit(project):
    project.write("sum.cl", SUM.replace("float total", "__local volatile float big[1 << 24]; big[n] = 0; float total"))
    assert project.check(project.declare(row_sum()), 5)["reasons"] == ["shared-memory"]


def test_every_reason_that_a_gate_looks_for_has_a_control():
    for_chips = [baseline for backend in ("cuda", "hip", "xpu", "metal") for baseline in chip_controls(backend)]
    planted = {plant.reason for baseline in (*builtin_controls(), *for_chips) for plant in baseline.controls}
    not_found_by_a_gate = {
        "refused",
        "no-launch",
        "bad-launch",
        "bad-output",
        "launcher-error",
        "compile-error",
        "crash",
        "timeout",
    }
    assert planted == set(REASONS) - not_found_by_a_gate - {"invalid-code"}  # Each verifier carries its own.


@pytest.mark.parametrize(("more", "is_named"), [("", True), ('dims={"n": kg.dim(tile=8)}', False)])
def test_a_pass_names_the_dimension_that_never_varied(project, more, is_named):
    project.write("sum.cl", SUM)
    result = project.check(project.declare(row_sum(more=more)), 3)
    assert (result["outcome"], "only at n=24" in result["detail"]) == ("pass", is_named)
    assert "rows=" not in result["detail"]
