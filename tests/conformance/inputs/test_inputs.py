"""The shapes and values that a kernel gets."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate._gates import nonfinite
from kernelgate._inputs import input_sets, pattern_sets, patterns, threads
from kernelgate._inputs.nonfinite import nonfinite_patterns
from kernelgate._inputs.rows import ReductionRows
from kernelgate._inputs.shapes import all_shapes
from kernelgate._judge import compare
from kernelgate._judge.compare import Distinct, judge
from kernelgate._judge.schedule import Budget, Effort, one_case, schedule
from kernelgate._launch.outputs import Stored
from kernelgate.references._evaluate.float64 import Float64, compute
from kernelgate.references._formats import FLOATS
from kernelgate.references._protocol import STRICT

from support.sources import SUM

AMPLE = Budget(work=1 << 24, launches=4096, elements=1 << 30, least_launches=1)


@pytest.fixture
def declare(project):
    project.write("sum.cl", SUM)
    return lambda op, more: project.declare(f'kg.kernel({op}, source="sum.cl", name="k", {more})(lambda: 0)')


def test_shapes_cover_tile_edges_and_stay_within_the_promise(declare):
    kernel = declare(
        'ref.row_sum(dtype="f32")', 'served=[{"rows": 300, "n": 5120}], dims={"n": kg.dim(tile=256, step=8, min=16)}'
    )
    sizes = {shape["n"] for shape in all_shapes(kernel)}
    assert {16, 248, 256, 264, 1032, 5112, 5120} <= sizes
    assert all(16 <= size <= 5120 and size % 8 == 0 for size in sizes)
    assert {1, 257, 300} <= {shape["rows"] for shape in all_shapes(kernel)}


def test_other_dimensions_take_only_served_combinations(declare):
    served = [dict(heads=8, kv_heads=2, q_len=5, kv_len=40, d=16), dict(heads=6, kv_heads=3, q_len=9, kv_len=70, d=32)]
    kernel = declare(
        'ref.attention(dtype="f32", causal=True)', f'served={served}, dims={{"heads": kg.dim(), "kv_len": kg.dim()}}'
    )
    shapes = all_shapes(kernel)
    assert {(shape["kv_heads"], shape["q_len"], shape["d"]) for shape in shapes} == {(2, 5, 16), (3, 9, 32)}
    assert all(shape["heads"] % shape["kv_heads"] == 0 for shape in shapes)
    assert any(shape["kv_len"] < shape["q_len"] for shape in shapes)


@given(
    format=st.sampled_from(list(FLOATS.values())),
    length=st.integers(1, 70),
    domain=st.sampled_from([None, (-4.0, 4.0), (2.0**-10, 2.0**-6), (0.0, np.inf), (-np.inf, 0.0), (1.0, 1.0)]),
)
def test_every_pattern_gives_values_of_its_format_and_domain(format, length, domain):
    rows = ReductionRows(np.random.default_rng(0), 2, length, format, 32, domain)
    for pattern in (*patterns.CORE, *patterns.SUMS, *patterns.hard(format), *nonfinite_patterns(domain)):
        values = rows.confined(pattern.draw(rows))
        assert values.shape == (2, length)
        assert np.array_equal(format.round(values), values, equal_nan=True)
        assert pattern.nonfinite or np.isfinite(values).all()
        assert domain is None or ((values >= domain[0]) & (values <= domain[1])).all()


@pytest.mark.parametrize("rows", [1, 7, 500])
def test_a_served_shape_gets_every_pattern_whatever_its_batch(declare, rows):
    kernel = declare('ref.softmax(dtype="bf16")', f'served=[{{"rows": {rows}, "n": 40}}]')
    cases = list(schedule(kernel, kernel.served, pattern_sets.finite(kernel), Effort(AMPLE, AMPLE), 7))
    seen = {case.labels({"rows": row})["x"] for case in cases for row in range(rows)}
    assert seen == {pattern.label for pattern in (*patterns.CORE, *patterns.hard(FLOATS["bf16"]))}


def test_the_seed_alone_decides_the_inputs(declare):
    kernel = declare('ref.linear(dtype="f16")', 'served=[{"m": 50, "n": 60, "k": 9}]')
    first, again, other = (
        one_case(kernel, kernel.served[0], pattern_sets.core(kernel), seed).values()["a"] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


LOOKUP = 'kg.op(ids="rows: i32", t="vocab n", out={"y": "rows n"})(lambda f, ids, t: 2 * f.take(t, "vocab", ids))(dtype="f16")'


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ('ref.linear(dtype="f16")', dict(m=200, n=300, k=8)),
        ('ref.gelu(dtype="f32")', dict(rows=90, n=3000)),
        ('ref.cross_entropy(dtype="f32")', dict(rows=200, n=9)),
        (LOOKUP, dict(rows=100, vocab=500, n=7)),
    ],
)
def test_every_element_of_a_gathered_case_is_judged(declare, op, shape):
    kernel = declare(op, f"served=[{shape}]")
    case = one_case(kernel, kernel.served[0], pattern_sets.ordinary(kernel), 7)
    assert kernel.op.elements(case.input_set.shape) < kernel.op.elements(shape)
    ((name, output),) = kernel.op.outputs.items()
    expected = kernel.op.expect(case.input_set.values, case.input_set.shape, STRICT)[name]
    stored = output.format.encode(expected.stored(compute(kernel.op, case.values(), shape, {}, Float64(), name)))
    assert not judge(Distinct.of(case, output, Stored(stored)), expected, None).mismatches
    for flat in (0, stored.size // 2, stored.size - 1):
        wrong = stored.copy()
        wrong.flat[flat] += 1
        mismatch = judge(Distinct.of(case, output, Stored(wrong)), expected, None).mismatches["wrong-value"]
        assert mismatch.index == np.unravel_index(flat, wrong.shape)


def test_a_lookup_reaches_both_ends_of_its_table(declare):
    kernel = declare(LOOKUP, "served=[dict(rows=100, vocab=500, n=7)]")
    assert {0, 499} <= set(one_case(kernel, kernel.served[0], pattern_sets.ordinary(kernel), 7).values()["ids"])


def test_large_inputs_are_the_same_in_any_number_of_threads_and_each_element_is_judged(declare, monkeypatch):
    for module in (input_sets, threads, compare):
        monkeypatch.setattr(module, "LARGE", 64)
    monkeypatch.setattr(input_sets, "PART", 16)
    monkeypatch.setattr(threads, "PART", 50)
    monkeypatch.setattr(compare, "_CHUNK_ELEMENTS", 16)
    shape = dict(heads=6, kv_heads=6, q_len=5, kv_len=7, d=4)
    kernel = declare('ref.attention(dtype="bf16", causal=True)', f"served=[{shape}]")
    cases = []
    for cores in "13":
        monkeypatch.setenv("KERNELGATE_CORES", cores)
        cases.append(one_case(kernel, kernel.served[0], pattern_sets.core(kernel), 7))
    case, output = cases[0], kernel.op.outputs["o"]
    for name, values in case.input_set.values.items():
        assert np.array_equal(values, cases[1].stored[name].astype(float))
        assert len({head.tobytes() for head in values}) == 6
    expected = kernel.op.expect(case.input_set.values, case.shape, STRICT)["o"]
    stored = output.format.encode(expected.stored(expected.middle))
    assert not judge(Distinct.of(case, output, Stored(stored)), expected, None).mismatches
    stored[5, 4, 3] = stored[4, 0, 1] = np.nan
    score = judge(Distinct.of(case, output, Stored(stored)), expected, None)
    assert (score.outputs, score.mismatches["nan-invented"].index) == (120, (4, 0, 1))


def test_a_kernel_whose_every_shape_is_over_budget_still_gets_nan_in_each_operand(declare):
    kernel = declare('ref.attention(dtype="f32")', "served=[dict(heads=8, kv_heads=8, q_len=4, kv_len=4, d=4)]")
    least = Budget(work=0, launches=0, elements=0, least_launches=1)
    effort = replace(nonfinite._EFFORT, served=least, edge=least)
    cases = list(schedule(kernel, all_shapes(kernel), pattern_sets.nonfinite(kernel), effort, 7))
    assert {name for case in cases for name, values in case.values().items() if np.isnan(values).any()} == set("qkv")
