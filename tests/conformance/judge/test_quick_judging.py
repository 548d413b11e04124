"""Judging on a GPU, from memory, or with repeated heads gives the verdict that the host gives from scratch."""

from dataclasses import replace

import numpy as np
import pytest

from kernelgate._inputs import input_sets, pattern_sets
from kernelgate._inputs.cases import gather
from kernelgate._judge import outputs
from kernelgate._judge.compare import Distinct, judge
from kernelgate._judge.outputs import Judge
from kernelgate._judge.request import Mutation, Request
from kernelgate._judge.schedule import Budget, Effort, one_case, schedule
from kernelgate._launch.launches import LaunchResult
from kernelgate._launch.outputs import Stored, StoredRows
from kernelgate.references._formats import bits_of
from kernelgate.references._intervals import offload
from kernelgate.references._protocol import STRICT
from kernelgate.runners._memory.guarded import NAN

from support.oracles.arrays import TorchOnCpu
from support.projects import checker

DECLARATIONS = {
    "rows": ('ref.rms_norm(dtype="bf16", eps=1e-6)', [dict(rows=1, n=24), dict(rows=70, n=24)]),
    "two batch dimensions": ('ref.linear(dtype="f32")', [dict(m=2, n=3, k=8), dict(m=9, n=20, k=8)]),
    "two roundings": ('ref.softmax(dtype="bf16", dtypes={"y": "f16"})', [dict(rows=3, n=8), dict(rows=40, n=8)]),
    "no batch": ('ref.attention(dtype="f16")', [dict(heads=2, kv_heads=1, q_len=3, kv_len=5, d=4)]),
}
EFFORT = Effort(*[Budget(work=1 << 16, launches=8, elements=1 << 20, least_launches=2)] * 2)


def declare(project, name):
    op, served = DECLARATIONS[name]
    return project.declare(f'kg.kernel({op}, framework="torch", name="k", served={served})(lambda: 0)')


def right_result(case):
    """What a right kernel stores: the upper end of each interval that is finite, and NaN wherever it may."""
    ((name, output),) = case.input_set.op.outputs.items()
    expected = case.input_set.op.expect(case.input_set.values, case.input_set.shape, STRICT)[name]
    values = np.where(expected.nan, np.nan, np.where(expected.unjudged, 0, expected.high))
    stored = gather(output, output.format.encode(values), case.indices)
    return name, expected, LaunchResult({name: Stored(stored)}, {name: NAN.word}, {}, [])


def cases_of(kernel):
    for sets in (pattern_sets.finite(kernel), pattern_sets.nonfinite(kernel)):
        yield from schedule(kernel, kernel.served, sets, EFFORT, 7)


def from_scratch(case, name, expected, result):
    distinct = Distinct.of(case, case.input_set.op.outputs[name], result.stored[name])
    return judge(distinct, expected, NAN.word, with_resolution=True)


def on_gpu(library, case):
    with offload.offloading(lambda: library):
        return case.input_set.op.expect(case.input_set.values, case.input_set.shape, STRICT)


@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_bits_that_were_right_before_get_the_same_counts_and_no_second_look(project, monkeypatch, declaration):
    for case in cases_of(declare(project, declaration)):
        name, expected, result = right_result(case)
        remembering = Judge({name: expected})
        first = remembering.scores(case, result)[name]
        with monkeypatch.context() as patch:
            patch.delattr(outputs, "judge")
            assert remembering.scores(case, result)[name] == first
        assert not first.mismatches


@pytest.mark.parametrize("declaration", DECLARATIONS)
def test_a_wrong_element_among_bits_that_were_right_fails(project, declaration):
    kernel = declare(project, declaration)
    case = one_case(kernel, kernel.served[-1], pattern_sets.ordinary(kernel), 7)
    name, expected, result = right_result(case)
    remembering, stored = Judge({name: expected}), result.stored[name].array
    assert not remembering.scores(case, result)[name].mismatches
    stored.flat[-1] += 1
    for _ in range(2):
        (mismatch,) = remembering.scores(case, result)[name].mismatches.values()
        assert mismatch.index == tuple(size - 1 for size in stored.shape)


def test_zeros_are_not_taken_for_bits_that_were_right(project):
    kernel = declare(project, "rows")
    whole = one_case(kernel, kernel.served[-1], pattern_sets.ordinary(kernel), 7)
    first, second = (whole.restricted({"rows": np.array([row])}) for row in (0, 1))
    name, expected, result = right_result(first)
    remembering = Judge({name: expected})
    remembering.scores(first, result)
    bits_of(result.stored[name].array)[...] = 0
    assert remembering.scores(second, result)[name].mismatches


@pytest.mark.usefixtures("offloads_all")
class TestOnGpu:
    @pytest.mark.parametrize("declaration", DECLARATIONS)
    def test_a_pass_has_the_hosts_score_and_copies_no_intervals(self, project, array_library, monkeypatch, declaration):
        for case in list(cases_of(declare(project, declaration)))[::3]:
            name, expected, result = right_result(case)
            intervals = on_gpu(array_library, case)
            if intervals.is_resident(name):
                monkeypatch.setattr(outputs, "judge", None)
                score, own = (
                    Judge(intervals).scores(case, result, [name])[name],
                    from_scratch(case, name, expected, result),
                )
                assert replace(score, worst_ratio=0, resolution=0) == replace(own, worst_ratio=0, resolution=0)
                assert score.worst_ratio == pytest.approx(own.worst_ratio, rel=1e-3)
                assert score.resolution.value == pytest.approx(own.resolution.value, rel=1e-3)
        assert outputs.judge is None

    @pytest.mark.parametrize("declaration", ["rows", "two batch dimensions"])
    def test_an_output_that_is_on_the_gpu_is_judged_there(self, project, array_library, declaration):
        from kernelgate.runners._drivers.torch.memory import TensorRows

        kernel = declare(project, declaration)
        case = one_case(kernel, kernel.served[-1], pattern_sets.ordinary(kernel), 7)
        name, _, result = right_result(case)
        case = case.restricted({dim: np.arange(3) for dim in case.indices})
        array, intervals = result.stored[name].array[tuple(slice(3) for _ in case.indices)], on_gpu(array_library, case)

        def judged():
            transposed = array_library.upload(array.T.copy().view(np.uint8))
            if not array_library.holds(transposed):
                pytest.skip("only PyTorch's launchers leave their outputs in its own tensors")
            stored = StoredRows(TensorRows(transposed), array.shape, array.dtype, order=(1, 0))
            score = Judge(intervals).scores(case, replace(result, stored={name: stored}))[name]
            return [each.index for each in score.mismatches.values()], "array" in vars(stored)

        assert judged() == ([], False)
        array[2, 1] += 1
        assert judged() == ([(2, 1)], True)

    @pytest.fixture
    def wrong(self, project):
        """A case whose outputs are all too large."""
        kernel = declare(project, "rows")
        case = one_case(kernel, kernel.served[-1], pattern_sets.ordinary(kernel), 7)
        name, _, result = right_result(case)
        result.stored[name].array[...] += 1
        return case, name, result

    def test_one_wrong_element_fails(self, project, array_library):
        kernel = declare(project, "rows")
        case = one_case(kernel, kernel.served[-1], pattern_sets.ordinary(kernel), 7)
        name, _, result = right_result(case)
        intervals = on_gpu(array_library, case)
        intervals.samples.clear()
        result.stored[name].array[69, 23] += 1
        assert Judge(intervals).scores(case, result)[name].mismatches["wrong-value"].index == (69, 23)

    def test_a_nan_that_was_there_before_the_launch_fails(self, project, array_library):
        kernel = declare(project, "rows")
        case = one_case(kernel, kernel.served[0], pattern_sets.ordinary(kernel), 7)
        case.input_set.values["x"][...] = np.nan
        name, _, result = right_result(case)
        bits_of(result.stored[name].array)[...] = NAN.word
        assert "unwritten" in Judge(on_gpu(array_library, case)).scores(case, result)[name].mismatches

    def test_a_kernel_that_writes_over_its_intervals_does_not_pass(self, wrong, array_library):
        case, name, result = wrong
        intervals = on_gpu(array_library, case)
        intervals.samples.clear()
        with intervals.resident(name) as expected:
            expected.high[...] = np.inf
        assert Judge(intervals).scores(case, result)[name].mismatches

    def test_the_hosts_sample_finds_a_gpu_that_admits_everything(self, wrong):
        case, name, result = wrong
        library = TorchOnCpu()
        intervals = on_gpu(library, case)
        plain = library.function
        library.function = lambda name: (lambda a, b: a == a) if name.endswith("_equal") else plain(name)
        assert Judge(intervals).scores(case, result)[name].mismatches


ATTENTION = """
import torch

@kg.kernel(
    ref.attention(dtype="f32", causal=True),
    framework="torch",
    backends=["cpu"],
    served=[dict(heads=24, kv_heads=12, q_len=5, kv_len=5, d=4)],
    domain=dict.fromkeys("qkv", (-4, 4)),
)
def k(q, k, v):
    k, v = k.repeat_interleave(2, 0), v.repeat_interleave(2, 0)
    {fault}
    scores = (q @ k.mT / 2).masked_fill(torch.ones(5, 5).triu(1) > 0, -torch.inf)
    return scores.softmax(-1) @ v
"""


@pytest.fixture
def grouped(project, monkeypatch):
    """Declares an attention whose heads repeat, with a line that changes its operands."""
    pytest.importorskip("torch")
    monkeypatch.setattr(input_sets, "_MOST_GROUPED_WORK", (0, 0))
    return lambda fault: project.declare(ATTENTION.format(fault=fault))


@pytest.mark.parametrize("fault", ["pass", "v = v.roll(4, 0)", "q = q[[1, 0, *range(2, 24)]]", "k[22:] = k[:2]"])
def test_very_long_attention_repeats_its_heads_and_still_tells_them_apart(grouped, fault):
    kernel = grouped(fault)
    case = one_case(kernel, kernel.served[0], pattern_sets.ordinary(kernel), 7)
    assert (case.input_set.shape["kv_heads"], case.input_set.shape["heads"]) == (2, 4)
    reply = checker().check(kernel, Request("gate3", "cpu", is_control=True, mutation=Mutation()))
    assert not reply.is_own_failure
    assert (bool(reply.result.findings), reply.result.outcome) == (fault != "pass", "pass")


@pytest.mark.nightly
def test_a_failure_among_repeated_heads_names_its_head(project, grouped):
    result = project.check(grouped("v[23] *= 1.01"), 3, "cpu", advises=True)
    assert result["outcome"] == "fail"
    assert any("o[23," in line for line in result["findings"][0]["lines"])
