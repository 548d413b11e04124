"""What a failure says: its cause, its size, its severity, and the declaration that passes."""

import re

import numpy as np
import pytest

from kernelgate._catalog import REASONS
from kernelgate._failures.explain import _ordinal
from kernelgate._judge.request import Request
from kernelgate._run.outcomes import _SEVERITIES
from kernelgate._run.proposals import _as_declared
from kernelgate.references._formats import F16, F32

from support.projects import checker
from support.sources import lines

pytest.importorskip("torch")

HELPERS = """
import math, torch

def chain(terms, dtype):
    return sum(terms.to(dtype).unbind(-1)).float()

def runs(terms, length):
    return terms.unflatten(-1, (-1, length))

def blocks(a, b):
    total = 0
    for left, right in zip(a.split(16, -1), b.split(16, -1)):
        total = (total + left @ right.T).half().float()
    return total

def hopper(a, b, m, n):
    from mmasim import nv_ptx
    unit, total = nv_ptx.WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3"), torch.zeros(m, n)
    for left, right in zip(a.split(32, -1), b.split(32, -1)):
        total = unit.dpa(left[:, None].expand(m, n, -1), right[None].expand(m, n, -1), total)
    return total

def int8(a):
    scale = a.abs().amax(-1, keepdim=True) / 127
    return torch.where(scale > 0, (a / scale).round() * scale, a)

def norm(x, w, divisor, rounded=False):
    normed = x.float() * (x.float().square().sum(-1, keepdim=True) / divisor + 1e-6).rsqrt()
    return ((normed.to(x.dtype) if rounded else normed).float() * w.float()).to(x.dtype)

def narrow_variance(x, w, b, n):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (chain(centred.square(), torch.bfloat16)[:, None] / n + 1e-5).rsqrt() * w + b

def rough_decode(q, k, v):
    scores = runs(q[:, :, None] * k[:, None], 16).sum(-1).sum(-1)
    return (scores.float().softmax(-1) @ v.float() + torch.where(k.isneginf().any((1, 2), True), math.nan, 0)).bfloat16()

def merge(parts, part_lse):
    empty = part_lse.isinf()
    lse = part_lse.masked_fill(empty, -math.inf)
    return {"o": (lse.softmax(0)[..., None] * parts.masked_fill(empty[..., None], 0)).sum(0), "lse": lse.logsumexp(0)}
"""
ROWS = {"rows": 16, "n": 32}
SUM = ('ref.row_sum(dtype="f32"{})', ROWS)
NORM = ('ref.rms_norm(dtype="bf16", eps=1e-6{})', ROWS)
LAYER_NORM = ('ref.layer_norm(dtype="f32", eps=1e-5{})', ROWS)
LINEAR = ('ref.linear(dtype="f32"{})', {"m": 4, "n": 4, "k": 32})
FP8_LINEAR = ('ref.linear(dtype="f32", dtypes=dict(a="e4m3", b="e4m3"){})', {"m": 4, "n": 4, "k": 64})
MERGE = ('ref.merge_attention(dtype="f32"{})', {"splits": 2, "rows": 16, "d": 4})
ARGMAX = ('ref.argmax(**dict(dict(dtype="f32", nan="first"){}))', ROWS)
SILU = ('ref.silu(dtype="f32"{})', ROWS)
SOFTMAX = ('ref.softmax(dtype="f32"{})', ROWS)


def declare(project, subject, launcher, op="", kernel=""):
    """Declare a PyTorch kernel whose batch takes few sizes, so that its gates are quick."""
    call, shape = subject
    dims = ", ".join(
        f'"{dim}": kg.dim(step={size})' for dim, size in shape.items() if dim in ("rows", "m") or subject is SILU
    )
    return project.declare(
        f'{HELPERS}\nkg.kernel({call.format(op and ", " + op)}, framework="torch", backends=["cpu"], name="k", '
        f"served=[{shape}], dims={{{dims}}}, {kernel})({launcher})"
    )


def check(project, subject, launcher, gate, advises=False, **more):
    return project.check(declare(project, subject, launcher, **more), gate, "cpu", advises=advises)


def severities(result):
    return [finding["severity"] for finding in result["findings"]]


class TestCauses:
    @pytest.mark.parametrize(
        ("subject", "launcher", "words"),
        [
            (SUM, "lambda x: chain(runs(x, 16), torch.bfloat16).sum(-1)", "bf16 accumulator, as runs of 16 joined"),
            (LINEAR, "blocks", "an f16 accumulator, as exact blocks of 16"),
            (LAYER_NORM, "narrow_variance", "as a chain, in 1 of the formula's 3 sums"),
        ],
    )
    def test_a_simulated_narrow_sum_is_named(self, project, subject, launcher, words):
        result = check(project, subject, launcher, 4)
        assert (result["reasons"], severities(result)) == (["narrow-sum"], ["inexact"])
        assert words in lines(result)

    @pytest.mark.nightly
    def test_a_long_sum_into_16_bits_is_named_though_few_outputs_show_it(self, project):
        subject = ('ref.linear(dtype="bf16"{})', {"m": 1, "n": 128, "k": 4096})
        kernel = declare(project, subject, "lambda a, b: blocks(a.float(), b.float()).bfloat16()")
        result = checker().check(kernel, Request("gate4", "cpu", is_control=True)).result
        assert [finding.reason for finding in result.findings] == ["narrow-sum"]

    def test_a_known_narrow_sum_needs_no_advice(self, project):
        result = check(project, LINEAR, "blocks", 4, advises=True, kernel='known=[kg.known(4, "narrow-sum")]')
        assert (result["outcome"], result["reasons"]) == ("known", ["narrow-sum"])

    @pytest.mark.nightly
    def test_hoppers_fp8_unit_is_named(self, project):
        pytest.importorskip("mmasim")
        result = check(project, FP8_LINEAR, "hopper", 4)
        assert result["reasons"] == ["narrow-sum"]
        assert "a 14-bit accumulator that truncates, as an FP8 matrix unit adds" in lines(result)

    @pytest.mark.parametrize(
        ("subject", "launcher", "severity", "summary"),
        [
            (LINEAR, "lambda a, b: int8(a) @ b.T", "inexact", "c is outside its interval"),
            (SUM, "lambda x: x.sum(-1) * 1.001", "inexact", "y is outside its interval"),
            (NORM, "lambda x, w, n: norm(x, w, n - 1)", "everyday", "a mean of n terms is divided by n - 1"),
            (SUM, "lambda x: x[:, :-1].sum(-1)", "everyday", "a sum leaves out its last term"),
        ],
    )
    def test_another_fault_is_not_called_one(self, project, subject, launcher, severity, summary):
        result = check(project, subject, launcher, 4, advises=severity == "everyday")
        assert (result["reasons"], severities(result), result["detail"]) == (["wrong-value"], [severity], summary)
        assert not re.search("accum|declare", lines(result))

    def test_a_dropped_tail_is_named_though_it_makes_outputs_far_too_large(self, project):
        launcher = "lambda x, w, n: x * (x[:, : n // 4 * 4].square().sum(-1, keepdim=True) / n + 1e-6).rsqrt() * w"
        arguments = f'ref.rms_norm(dtype="f32", eps=1e-6), framework="torch", backends=["cpu"], served=[{ROWS}]'
        dims = '{"rows": kg.dim(step=16), "n": kg.dim(step=2)}'
        result = project.check(project.declare(f'kg.kernel({arguments}, name="k", dims={dims})({launcher})'), 3, "cpu")
        assert result["detail"] == "a sum leaves out its tail"
        assert "match a sum that stops at its last multiple of 4" in lines(result)
        assert "no served shape was wrong, and rows=16 n=2 is an edge shape" in lines(result)

    def test_a_sample_variance_is_named_under_a_pytorch_reference(self, project):
        plain = "lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:])"
        subject = (f'ref.from_torch({plain}, dtype="f32", x="rows n"{{}})', ROWS)
        launcher = "lambda x: (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt()"
        result = check(project, subject, launcher, 4)
        assert (result["detail"], severities(result)) == ("a mean of n terms is divided by n - 1", ["everyday"])
        assert "edge shape" not in lines(result)


class TestSizes:
    def test_a_large_error_is_given_as_a_difference(self, project):
        assert "(off by 5; " in lines(check(project, SUM, "lambda x: x.sum(-1) + 5", 3))

    def test_an_error_is_given_in_ulps_and_in_bounds_before_the_store(self, project):
        text = lines(check(project, NORM, "lambda x, w, n: norm(x, w, n, rounded=True)", 4))
        assert re.search(r"\(off by 1 bf16 ulp; before rounding to bf16, [\d.,]+ error bounds from the exact", text)

    def test_ulps_are_counted_across_binades_and_zero(self):
        assert _ordinal(2.0, F16) - _ordinal(2 - 2.0**-10, F16) == 1
        assert _ordinal(F16.smallest, F16) - _ordinal(-F16.smallest, F16) == 2
        assert _ordinal(1.0, F32) == 0x3F800000


def test_every_reason_has_a_severity():
    measured = {"wrong-value", "nan-invented", "wrong-infinity"}
    assert set(_SEVERITIES) == set(REASONS) - measured


class TestDistinctFindings:
    def test_a_harmless_failure_does_not_hide_another(self, project):
        result = check(project, MERGE, "merge", 1)
        summaries = [finding["summary"] for finding in result["findings"]]
        assert "o drops a NaN, with +Inf in part_lse" in summaries
        assert "o is NaN where it must not be, with -Inf in part_lse" in summaries
        assert set(severities(result)) == {"extreme"}

    def test_a_small_error_does_not_hide_a_dropped_nan(self, project):
        result = check(project, SUM, "lambda x: x.nansum(-1) * 1.001", 1)
        assert (result["reasons"], severities(result)) == (["wrong-value", "nan-dropped"], ["inexact", "extreme"])

    @pytest.mark.parametrize("advises", [True, False])
    def test_a_declaration_is_looked_for_unless_advice_is_turned_off(self, project, advises):
        result = check(project, SUM, "lambda x: x.nansum(-1)", 1, advises=advises)
        assert (result["outcome"], bool(result["findings"][0].get("declaration"))) == ("fail", advises)

    @pytest.mark.nightly
    def test_nor_does_a_large_one_that_an_option_declares(self, project):
        subject = ('ref.attention(dtype="bf16", scale=1{})', dict(heads=4, kv_heads=4, q_len=1, kv_len=7, d=32))
        result = check(project, subject, "rough_decode", 1, advises=True)
        assert (result["reasons"], severities(result)) == (["wrong-value", "nan-invented"], ["inexact", "extreme"])

    @pytest.mark.parametrize("gate", [1, 3])
    def test_what_is_wrong_on_everyday_values_is_said_once(self, project, gate):
        assert severities(check(project, SUM, "lambda x: x.sum(-1) - x[:, 9]", gate)) == ["everyday"]

    def test_a_known_everyday_fault_hides_no_other_reason(self, project):
        result = check(project, SUM, "lambda x: 2 * x.nansum(-1)", 1, kernel='known=[kg.known(1, "wrong-value")]')
        assert (result["outcome"], result["reasons"]) == ("fail", ["nan-dropped", "wrong-value"])

    def test_the_rest_of_a_row_that_overflows_is_no_everyday_fault(self, project):
        subject = (SOFTMAX[0], {"rows": 4, "n": 200})
        result = check(project, subject, "lambda x: x.exp() / x.exp().sum(-1, keepdim=True)", 4)
        assert set(severities(result)) == {"extreme"}

    def test_a_nan_that_leaks_from_another_row_is_no_everyday_fault(self, project):
        result = check(project, SUM, "lambda x: x.sum(-1) + 0 * x[:, -1].roll(1)", 1)
        assert set(severities(result)) == {"extreme"}

    def test_errors_that_all_go_one_way_are_named_as_a_factor(self, project):
        def factors(launcher):
            lines = [line for each in check(project, SILU, launcher, 3)["findings"] for line in each["lines"]]
            return [line.partition(", all ")[2] for line in lines if "wrong scale" in line]

        assert factors("lambda x: x * x.sigmoid() * 0.9993")[0].startswith("toward zero, and the median is 0.99930 ")
        assert factors("lambda x: x * x.sigmoid().half().float()") == []
        assert factors("lambda x: x * x.sigmoid() * (x < 0.5)") == []

    def test_a_launcher_that_fails_at_one_shape_does_not_end_the_sweep(self, project):
        launcher = "lambda x, rows: x.sum(-1).clamp(-1e30, 1e30) * (rows > 1 or 1 // 0)"
        arguments = f'{SUM[0].format("")}, framework="torch", backends=["cpu"], name="k", served=[{ROWS}]'
        kernel = project.declare(f"kg.kernel({arguments})({launcher})")
        result = project.check(kernel, 3, "cpu")
        assert result["reasons"] == ["launcher-error", "wrong-value"]
        assert result["findings"][0]["lines"][-1].endswith(
            "is an edge shape, not a served one; if the kernel is not meant for it, "
            'declare dims={"rows": kg.dim(step=...)} or raise kg.Refused in the launcher'
        )


class TestDeclarations:
    @pytest.mark.parametrize(
        ("subject", "launcher", "gate", "op", "kernel"),
        [
            (
                NORM,
                "lambda x, w, n: norm(x.nan_to_num(0, math.inf, -math.inf), w, n, rounded=True)",
                4,
                'rounds=["normed"]',
                'domain={"x": (-float("inf"), float("inf"))}',
            ),
            (SUM, "lambda x: chain(x, torch.float16)", 3, 'accum="f16"', ""),
            (SILU, "lambda x: x * x.sigmoid().half().float()", 3, "output_bits=7, output_floor=2**-14", ""),
            (SOFTMAX, "lambda x: x.exp() / x.exp().sum(-1, keepdim=True)", 3, "", 'domain={"x": (-64, 64)}'),
            (
                SUM,
                "lambda x: x.nan_to_num(math.nan, 0, -math.inf).sum(-1)",
                1,
                "",
                'domain={"x": (-float("inf"), 3.41e+38)}',
            ),
            (ARGMAX, "lambda x, n: (n - 1 - x.flip(-1).argmax(-1)).int()", 3, 'ties="last"', ""),
            (
                ARGMAX,
                "lambda x: torch.where((y := x.nan_to_num(-math.inf, math.inf, -math.inf)).amax(-1) > -math.inf, "
                "y.argmax(-1), 2**31 - 1).int()",
                1,
                'nan="skip"',
                "",
            ),
        ],
        ids=["rounds and no NaN", "accum", "bits", "a range", "no +Inf", "ties", "a parameter"],
    )
    def test_the_printed_line_passes_every_gate(self, project, subject, launcher, gate, op, kernel):
        result = check(project, subject, launcher, gate, advises=True)
        assert result["findings"][0]["declaration"] == {"op": op, "kernel": kernel}
        printed = [line for line in lines(result).splitlines() if line.startswith("declare in")]
        wanted = [f"declare in the op's call: {op}"] * bool(op) + [f"declare in kg.kernel: {kernel}"] * bool(kernel)
        assert printed == wanted
        pasted = declare(project, subject, launcher, op, kernel)
        assert {project.check(pasted, each, "cpu")["outcome"] for each in (1, 3, 4)} <= {"pass", "n/a"}

    def test_none_is_printed_that_another_gate_still_fails(self, project):
        result = check(
            project, SUM, "lambda x: x.nansum(-1) + ((top := x.abs().amax(-1)) < 1e-20) * (top > 0)", 1, True
        )
        assert not any("declaration" in finding for finding in result["findings"])
        assert "tried, and not enough: domain=" in lines(result)
        assert "gate 3 still fails" in lines(result)


def test_an_advised_domain_keeps_the_digits_that_were_typed():
    assert _as_declared((float(F32.round(np.array(0.1))), 2.9999998026736597e38), F32) == (0.1, 3e38)
    assert _as_declared((F32.lowest, 2.0**60), F32) == (-3.41e38, 2**60)
    assert _as_declared((F16.lowest, 1.0009765625), F16) == (-65504, 1.001)
