"""`kg.check`, on PyTorch's own kernels and on faults planted in them."""

import copy
import gc
import re
import weakref

import pytest
import torch
from torch import nn

import kernelgate as kg
from kernelgate._check import run
from kernelgate._check.declaration import declare
from kernelgate._check.report import Report
from kernelgate._declare.site import Site
from kernelgate._gates.shapes import example, gate
from kernelgate._gates.shapes.layers import check_layers
from kernelgate._gates.sweep import Sweep
from kernelgate._inputs import input_sets, pattern_sets
from kernelgate._judge.check import CheckContext
from kernelgate._judge.request import Request
from kernelgate._judge.schedule import schedule
from kernelgate._run.outcomes import resolve_outcome
from kernelgate._run.results import CheckResult, ControlResult
from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome
from kernelgate.references._errors import DeclarationError

from support.paths import TESTS
from support.projects import checker

SITE = Site(TESTS / "call.py", 1, [TESTS], None, is_collected=False)


def declared(kernel, reference, *args, **options):
    return declare(SITE, kernel, reference, args, options)


def outputs(kernel, gate=3):
    """Run one gate with no controls, and stop at the first failure of each output."""
    request = Request(f"gate{gate}", "cpu", is_control=True)
    result = resolve_outcome(kernel, request.gate, "cpu", checker().check(kernel, request).result)
    return {name: str(outcome) for name, outcome in result.outputs.items()}


def weighted(x, w):
    return x * w


def test_a_gradient_is_an_output_and_the_batch_varies_all_the_same():
    x, w = torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    kernel = declared(lambda x, w: x * w.detach(), weighted, x, w)
    assert outputs(kernel) == {"y": "pass", "grad_x": "pass", "grad_w": "fail"}
    assert list(kernel.varied) == ["x_0", "x_1"]
    with torch.no_grad():
        assert declared(weighted, weighted, x, w).outputs == ("y",)


def test_a_weight_that_starts_as_one_cannot_be_dropped_and_keeps_its_value():
    reference, x = nn.LayerNorm(4).requires_grad_(False), torch.randn(2, 4)
    assert outputs(declared(copy.deepcopy(reference), reference, x)) == {"y": "pass"}
    assert outputs(declared(nn.LayerNorm(4, elementwise_affine=False), reference, x)) == {"y": "fail"}
    assert reference.weight.tolist() == [1] * 4


def test_the_example_gives_the_strides_and_is_one_of_the_cases():
    x = torch.full((3, 2), 0.123).T
    assert outputs(declared(lambda x: x + (x.stride(1) == 1 and min(x.shape) > 1), lambda x: x + 0, x)) == {"y": "pass"}
    assert outputs(declared(lambda x: x + (x == 0.123), lambda x: x + 0, x)) == {"y": "fail"}


def test_an_input_may_change_only_as_the_reference_changes_it_or_by_leave():
    x = torch.randn(2)
    assert outputs(declared(lambda x: 2 * x, lambda x: x.mul_(2), x)) == {"y": "pass", "x_after": "fail"}
    assert outputs(declared(lambda x: x.mul_(2), lambda x: 2 * x, x)) == {"y": "fail"}
    assert outputs(declared(lambda x: x.mul_(2), lambda x: 2 * x, x, overwritten=["x"])) == {"y": "pass"}


def test_an_axis_varies_with_those_that_may_share_its_size():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    kernel = declared(attend, attend, *torch.randn(3, 2, 6, 4), dims={("q", 1): kg.dim()})
    assert [operand.dims[1] for operand in kernel.op.inputs.values()] == ["q_1"] * 3
    assert set(kernel.varied) >= {"q_0", "q_1"}


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((torch.ones(2), 3, 4), {}, "cannot take these arguments"),
        ((1, 2), {}, "needs example tensors"),
        ((torch.ones(2).double(), 2), {}, "torch.float64"),
        ((torch.ones(0), 2), {}, "x has no elements"),
        ((torch.ones(2), 2), {"atol": 1}, "atol"),
        ((torch.ones(2), 2), {"dims": {"x": kg.dim()}}, "an operand and its axis"),
        ((torch.ones(2), 2), {"dims": {("x", 1): kg.dim()}}, "which has 1"),
    ],
)
def test_a_mistake_is_named(args, options, words):
    with pytest.raises(DeclarationError, match=words):
        kg.check(weighted, weighted, *args, **options)


@pytest.mark.parametrize(
    ("outcome", "control", "words"),
    [
        (Outcome.UNPROVEN, ControlOutcome.RED, "UNPROVEN shapes weighted on cpu: why"),
        (Outcome.NOT_RUN, ControlOutcome.RED, "NOT RUN shapes weighted on cpu: why"),
        (Outcome.PASS, ControlOutcome.MISSED, "this run is void"),
    ],
)
def test_only_a_pass_with_red_controls_passes(outcome, control, words):
    request = Request("gate3", "cpu")
    checks = {request: CheckResult(outcome=outcome, detail="why")}
    controls = {request: ControlResult(outcome=control, detail="")}
    report = Report(declared(weighted, weighted, torch.ones(2), 2), checks, controls)
    assert (report.has_passed, words in str(report)) == (False, True)


def test_operands_of_one_shape_keep_one_shape_and_an_axis_can_be_held():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    q, k, v = torch.randn(3, 2, 6, 4)
    assert list(declared(attend, attend, q, k, v).varied) == ["q_0"]
    assert list(declared(attend, attend, q[:, :5], k, v).varied) == ["q_0", "q_1"]
    assert list(declared(attend, attend, q[:, :5], k, v, dims={("q", 0): None}).varied) == ["q_1"]
    assert list(declared(torch.mm, torch.mm, torch.randn(4, 4), torch.randn(4, 4)).varied) == ["x0_0"]


def test_an_index_beside_values_leaves_the_proof_of_gate_4_to_them():
    def route(x):
        return x.float().softmax(-1).topk(2)

    assert set(outputs(declared(route, route, torch.randn(3, 8).half()), gate=4).values()) == {"pass"}


def through_layers(kernel, reference, count):
    """Run only gate 3's part for layers. Return the outputs that failed, and why any stayed hidden."""
    x, weights = torch.randn(2, 64), list(torch.randn(count, 64, 64) / 8)
    harness = checker().harness(declared(kernel, reference, x, weights, dims={("x", 0): None}), "", "cpu")
    context = CheckContext(harness, seed=7, is_control=True)
    hidden = check_layers(Sweep(context))
    return context.failed_outputs, hidden


def test_a_small_fault_in_the_first_of_many_layers_is_seen():
    def layers(x, weights, first=1.0):
        for number, w in enumerate(weights):
            x = (x @ w.T * (1 if number else first)).relu() + 1
        return x

    assert through_layers(layers, layers, 8) == (set(), {})
    assert through_layers(lambda x, weights: layers(x, weights, 1 + 2**-14), layers, 8) == ({"y"}, {})


def test_too_many_layers_are_unproven_from_the_one_that_loses_the_resolution():
    def normed(x, weights):
        for w in weights:
            x = torch.nn.functional.layer_norm(x @ w.T, (64,))
        return x

    assert through_layers(normed, normed, 2) == (set(), {})
    assert re.search(r"the product with weights_\d on, which is \d of 12", through_layers(normed, normed, 12)[1]["y"])


def test_no_two_operands_share_a_name():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.ones(2), requires_grad=False)

        def forward(self, y, bias):
            return y * self.bias + bias

    x = torch.randn(2, requires_grad=True)
    kernel = declared(lambda y, bias: y * bias + bias, Shifted(), x, torch.randn(2))
    assert list(kernel.op.inputs) == ["y", "bias_", "bias", "grad_out"]
    assert outputs(kernel) == {"out": "fail", "grad_y": "fail"}
    for reference in (lambda x, other: {"x": x + other}, lambda x, grad_y: x + grad_y):
        with pytest.raises(DeclarationError, match="would name both"):
            declared(reference, reference, x, torch.randn(2))


def test_a_module_is_not_kept_once_its_check_has_ended(monkeypatch):
    monkeypatch.setattr("kernelgate._check.controls.controls_for", lambda *_: ())
    module = nn.Tanh()
    is_kept = weakref.ref(module)
    run.run(declared(module, module, torch.ones(1), domain=(0, 1)))
    del module
    gc.collect()
    assert is_kept() is None


@pytest.mark.parametrize(("dims", "sizes"), [({}, [3, 3, 2]), ({("x", 0): kg.dim(step=4)}, [8, 8, 8])])
def test_every_row_of_a_large_example_is_launched(monkeypatch, dims, sizes):
    x = torch.arange(32.0).reshape(8, 4)
    monkeypatch.setattr(example, "_MOST_ELEMENTS", 24)
    kernel = declared(lambda x: x.softmax(1), lambda x: x.softmax(1), x, dims=dims)
    launched = [case.values()["x"] for case in example.example_cases(kernel)]
    assert [len(each) for each in launched] == sizes
    assert {row[0] for each in launched for row in each} == set(range(0, 32, 4))


def test_of_a_problems_large_random_example_only_the_first_rows_are_kept():
    x, w = torch.arange(32.0).reshape(8, 4), torch.ones(4)
    kernel = declare(SITE, normed_rows, normed_rows, (x, w), {}, 20)
    (case,) = example.example_cases(kernel)
    assert (case.values()["x"].tolist(), kernel.served[0]["x_0"]) == (x[:3].tolist(), 8)


def normed_rows(x, w):
    return x.softmax(1) * w


def test_a_scan_gets_decays_near_1_however_few_inputs_it_can_afford(monkeypatch):
    def loop(x, a):
        states = [x[:, 0]]
        for t in range(1, x.shape[1]):
            states.append(a[:, t].sigmoid() * states[-1] + x[:, t])
        return torch.stack(states, 1)

    kernel = declared(loop, loop, torch.randn(1, 12), torch.randn(1, 12))
    monkeypatch.setattr(input_sets, "STEP_WORK", 1 << 20)
    cases = schedule(kernel, kernel.served, pattern_sets.weak_decays(kernel), gate._EVERY_PATTERN, 7)
    assert any((case.values()["a"] > 4).all() for case in cases)


@pytest.mark.parametrize("wait", [lambda y: y.sum().item(), lambda y: torch.cuda.synchronize()], ids=["item", "sync"])
def test_a_kernel_that_cannot_be_captured_leaves_pytorch_whole(cuda, wait):
    def waiting(x):
        wait(x)
        return x + x

    stream, kernel = torch.cuda.current_stream(), declared(waiting, lambda x: x + x, torch.ones(2, 4, device="cuda"))
    for _ in range(2):
        assert "cannot be captured" in checker().check(kernel, Request("gate2", "cuda")).result.detail
    assert torch.cuda.current_stream() == stream
    assert torch.randn(8, device="cuda").isfinite().all()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.ones(1, device="cuda")
