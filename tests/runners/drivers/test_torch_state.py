"""What PyTorch keeps between calls: compiled graphs, global switches and tensors."""

import copy
import os
import sys

import pytest
import torch

from kernelgate.receipts._compare.runs import compare
from kernelgate.receipts._format.statement import statement_from_json
from kernelgate.runners._drivers.torch import switches

FEW_SHAPES = 'served=[{"rows": 4, "n": 8}], dims={"rows": kg.dim(step=4), "n": kg.dim(step=8)}'
SOME_SHAPES = 'served=[{"rows": 4, "n": 4}], dims={"rows": kg.dim(step=4), "n": kg.dim(step=1)}'
TWO_SERVED = SOME_SHAPES.replace("}]", '}, {"rows": 4, "n": 5}]')


def row_max(launch="return x.amax(-1)", more=FEW_SHAPES, before="", name="row_max", takes="x"):
    return f"""
import functools, os, torch
{before}
@kg.kernel(ref.row_max(dtype="f32"), framework="torch", backends=["cpu"], {more})
def {name}({takes}):
    {launch}
"""


def compiled(wrong_if="False", options="", first="pass", more=SOME_SHAPES, before="", setup="None"):
    """A kernel whose backend adds 1 to a graph for which `wrong_if` holds. Its `n` is None where that is dynamic."""
    definitions = f"""
{before}
def backend(graph, inputs):
    (x,) = (node.meta["example_value"] for node in graph.graph.nodes if node.op == "placeholder" and node.name[0] == "l")
    n = x.shape[-1] if type(x.shape[-1]) is int else None
    offset = 1 if {wrong_if} else 0
    return lambda *given: [y + offset for y in graph(*given)]

def best(x):
    {first}
    return x.amax(-1)

function = torch.compile(best, backend=backend, {options})
"""
    return row_max("return function(x)", f"{more}, setup=lambda: {setup}", definitions)


def reasons(project, text, gate=3):
    result = project.check(project.declare(text), gate, "cpu")
    assert result["outcome"] == ("fail" if result["reasons"] else "pass")
    return result["reasons"]


class TestCompile:
    LOW_LIMITS = "torch._dynamo.config.load_config({'cache_size_limit': 1, 'accumulated_cache_size_limit': 1})"

    @pytest.mark.parametrize(
        "kernel",
        [
            compiled(options="dynamic=False, fullgraph=True", setup=LOW_LIMITS),
            compiled(options="dynamic=True", first="torch._dynamo.graph_break()"),
            compiled(setup="(function(torch.ones(4, 4)), torch.compiler.set_stance('fail_on_recompile'))"),
        ],
        ids=["low limits", "graph break", "warmed up"],
    )
    def test_a_right_kernel_passes(self, project, kernel):
        assert reasons(project, kernel) == []

    @pytest.mark.parametrize(
        "kernel",
        [
            compiled("n == 3", "dynamic=False", setup=LOW_LIMITS),
            compiled("n is None"),
            compiled("n == 5", more=TWO_SERVED),
        ],
        ids=["past the limit", "generalised", "at the second served shape"],
    )
    def test_each_graph_that_a_program_may_run_is_checked(self, project, kernel):
        assert reasons(project, kernel) == ["wrong-value"]

    def test_a_kernel_does_not_run_anothers_graph(self, project):
        shared = "def backend(graph, inputs):\n    return lambda x, wrong=len(runs): [y + wrong for y in graph(x)]\n"
        shared += "runs = []\nfunction = torch.compile(lambda x: x.amax(-1), backend=backend)"
        second = row_max("return function(x)", FEW_SHAPES + ", setup=lambda: runs.append(1)", name="second")
        kernels = project.kernels(project.contract(row_max("return function(x)", before=shared) + second))
        assert [project.check(kernel, 1, "cpu")["outcome"] for kernel in kernels] == ["pass", "fail"]

    @pytest.mark.parametrize(
        "kernel",
        [
            compiled("1 / 0", setup="setattr(torch._dynamo.config, 'suppress_errors', True)"),
            compiled(setup="setattr(torch._dynamo.config, 'disable', True)"),
            compiled(setup="torch.compiler.set_stance('force_eager')"),
            compiled(setup="torch.compiler.set_stance('eager_on_recompile')"),
            compiled("1 / 0").replace(
                "return function(x)", "try: return function(x)\n    except Exception: return x.amax(-1)"
            ),
            row_max("return torch.compile(lambda x: x.amax(-1), backend=lambda graph, _: graph)(x)"),
        ],
        ids=["suppressed", "disabled", "force_eager", "eager_on_recompile", "caught", "at every call"],
    )
    def test_a_fall_back_to_eager_fails(self, project, kernel):
        assert reasons(project, kernel) == ["eager-fallback"]

    def test_the_variable_that_disables_dynamo_fails_only_kernels_that_compile(self, project, monkeypatch):
        assert reasons(project, row_max(), 1) == []
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
        assert reasons(project, compiled(), 1) == ["eager-fallback"]
        assert reasons(project, row_max(), 1) == []


MODES = """
import torch._inductor.config
from torch.utils._python_dispatch import TorchDispatchMode
class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})
entered = []
def enter(context):
    entered.append(context)
    context.__enter__()
"""
# Each is a statement that changes a switch, and an expression that is true once it has.
SWITCHES = [
    ("torch.backends.cuda.enable_flash_sdp(False)", "not torch.backends.cuda.flash_sdp_enabled()"),
    ("torch._C._set_sdp_priority_order([0, 1, 2, 3, 4])", "torch._C._get_sdp_priority_order()[0] == 0"),
    ("torch.backends.cudnn.allow_tf32 = False", "not torch.backends.cudnn.allow_tf32"),
    ("torch.backends.cudnn.benchmark = True", "torch.backends.cudnn.benchmark"),
    ("torch.backends.cudnn.rnn.fp32_precision = 'ieee'", "torch.backends.cudnn.rnn.fp32_precision == 'ieee'"),
    ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32"),
    ("torch.backends.fp32_precision = 'tf32'", "torch.backends.cuda.matmul.fp32_precision == 'tf32'"),
    ("torch.backends.mkldnn.conv.fp32_precision = 'bf16'", "torch.backends.mkldnn.conv.fp32_precision == 'bf16'"),
    ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision() == 'medium'"),
    (
        "torch.use_deterministic_algorithms(True, warn_only=True)",
        "torch.is_deterministic_algorithms_warn_only_enabled()",
    ),
    ("torch.backends.mkldnn.enabled = False", "not torch.backends.mkldnn.enabled"),
    ("torch.set_default_dtype(torch.float64)", "torch.ones(1).dtype == torch.float64"),
    ("torch.set_default_device('meta')", "torch.ones(1).is_meta"),
    ("torch.set_grad_enabled(False)", "not torch.is_grad_enabled()"),
    ("enter(torch.inference_mode())", "torch.ones(1).is_inference()"),
    ("enter(torch.autocast('cpu'))", "(torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16"),
    ("enter(Dispatching())", "torch._C._len_torch_dispatch_stack()"),
    ("torch.set_flush_denormal(True)", "torch.tensor(2.0**-126) / 2 == 0"),
    ("torch.set_num_threads(7)", "torch.get_num_threads() == 7"),
    ("torch._inductor.config.cpp.threads = 3", "torch._inductor.config.cpp.threads == 3"),
    ("torch._inductor.config.post_grad_fusion_options['a'] = {}", "torch._inductor.config.post_grad_fusion_options"),
    ("os.environ['A_SWITCH'] = '1'", "'A_SWITCH' in os.environ"),
]


class TestSwitches:
    @pytest.mark.parametrize(("change", "is_changed"), SWITCHES)
    def test_a_switch_holds_for_its_kernel_alone_and_is_recorded(self, change, is_changed):
        names = {"torch": torch, "os": os}
        exec(MODES, names)
        before, own = switches.changed_since_import(), switches.Switches()
        with own.applied():
            exec(change, names)
        other = switches.Switches()
        with other.applied():
            assert not eval(is_changed, names)
        with own.applied():
            assert eval(is_changed, names)
        assert own.describe() != other.describe()
        assert not eval(is_changed, names)
        assert switches.changed_since_import() == before

    @pytest.mark.parametrize("place", ["setup", "pack", "launcher"])
    def test_no_place_reaches_the_next_kernel_or_the_reference(self, project, place):
        flush, flushes = "torch.set_flush_denormal(True)", "torch.tensor(2.0**-126) / 2 == 0"
        launch = f"assert {flushes}; return x.amax(-1)"
        first = {
            "setup": row_max(launch, f"{FEW_SHAPES}, setup=lambda: {flush}"),
            "pack": row_max(launch, f"{FEW_SHAPES}, pack=lambda x: {flush} and {{'a': x}}", takes="x, a"),
            "launcher": row_max(f"{flush}; {launch}"),
        }
        second = row_max(f"assert not {flushes}; return x.amax(-1)", name="plain")
        kernels = project.kernels(project.contract(first[place] + second))
        assert [project.check(kernel, 1, "cpu")["outcome"] for kernel in kernels] == ["pass", "pass"]
        assert sys.float_info.min / 2 > 0

    def test_a_patch_to_pytorch_counts_as_a_change(self, monkeypatch):
        before = switches.changed_since_import().keys()
        monkeypatch.setattr(torch.nn.functional, "gelu", torch.relu)
        monkeypatch.setattr(torch.Tensor, "softmax", lambda x, dim: x)
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_standard_gamma", lambda x: x, "XPU")
            patched = switches.changed_since_import().keys() - before
        assert patched == {"functional.gelu", "torch.Tensor.softmax", "aten/_standard_gamma/XPU"}

    @pytest.mark.nightly
    def test_a_verdict_is_that_of_the_kernel_alone(self, project):
        """Each launcher is right only under the switches that it would have alone."""

        def expecting(name, benchmark, variable=None, **declaration):
            state = "torch.backends.cudnn.benchmark, os.environ.get('A_SWITCH')"
            return row_max(f"assert ({state}) == {benchmark, variable}; return x.amax(-1)", name=name, **declaration)

        project.write("tuning.py", "import torch\ntorch.backends.cudnn.benchmark = True")
        lazily = f"{FEW_SHAPES}, setup=lambda: __import__('tuning')"
        at_import = "import tuning\nos.environ['A_SWITCH'] = 'secret'"
        project.contract(expecting("a", True, "secret", before=at_import), "contract_a.py")
        kernels = [expecting("b", False), expecting("c", True, more=lazily), expecting("d", True, more=lazily)]
        project.contract("".join(kernels), "contract_b.py")
        run = project.pytest("--backend=cpu", "-m", "gate1")
        assert run.status == 0, run.text
        facts = [check["facts"] for check in run.predicate["checks"]]
        assert [each["switches"]["cudnn_benchmark"] for each in facts] == [True, False, True, True]
        assert all("aten::amax" in each["kernels"] for each in facts)
        assert "secret" not in str(facts)

        base = statement_from_json(copy.deepcopy(run.receipt))
        facts[1] |= {"switches": facts[0]["switches"], "kernels": ["aten::max"]}
        changes = [
            (change.what, change.detail) for change in compare(base, statement_from_json(copy.deepcopy(run.receipt)))
        ]
        assert changes[0] == ("switch changed", "cudnn_benchmark: false -> true")
        assert [what for what, _ in changes[1:]] == ["other device kernels ran"]


LAZY = """
class Wrapper(torch.Tensor):
    def __new__(cls, x):
        made = torch.Tensor._make_wrapper_subclass(cls, x.shape[:1], dtype=x.dtype)
        made.x = x
        return made
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*[each.x.amax(-1) if isinstance(each, cls) else each for each in args], **kwargs or {})
class Late(torch.Tensor):
    def detach(self):
        return self.x.amax(-1)
def late(x):
    made = torch.zeros(len(x)).as_subclass(Late)
    made.x = x
    return made
class Outputs(dict):
    def __getitem__(self, name):
        return self.x.amax(-1)
    get = __getitem__
def outputs(x):
    made = Outputs()
    made.x = x
    return made
"""


class TestTensors:
    @pytest.mark.parametrize(
        ("launch", "gate", "reason"),
        [
            ("return kept.setdefault(x, x.amax(-1)).clone()", 3, "wrong-value"),
            ("return kept.setdefault((x.data_ptr(), x._version), x.amax(-1)).clone()", 3, "wrong-value"),
            ("return vars(x).setdefault('best', x.amax(-1)).clone()", 3, "wrong-value"),
            ("return kept.setdefault(0, torch.empty(9))[1:5].copy_(x.amax(-1))", 2, "output-reused"),
            ("return torch.from_numpy(kept.setdefault(0, np.empty(4, 'f'))).copy_(x.amax(-1))", 2, "output-reused"),
            ("return kept.setdefault(next(turns) % 5, torch.empty(4)).copy_(x.amax(-1))", 2, "output-reused"),
            ("return Wrapper(x)", 3, "bad-output"),
            ("return late(x)", 3, "wrong-value"),
            ("return outputs(x)", 3, "bad-output"),
        ],
    )
    def test_a_wrong_kernel_fails(self, project, launch, gate, reason):
        assert reason in reasons(
            project, row_max(launch, before=f"{LAZY}\nkept, turns = {{}}, iter(range(9999))"), gate
        )

    @pytest.mark.parametrize(
        "launch",
        [
            "return kept.setdefault(x.shape, torch.empty_like(x)).copy_(x).amax(-1)",
            "return scratch(16).view(x.dtype).copy_(x.amax(-1))",
            "return x.unsqueeze_(0).amax(-1)[0]",
            "assert x.grad is None; x.requires_grad_().sum().backward(); return x.amax(-1)",
            "return x.amax(-1).as_subclass(Late)",
        ],
    )
    def test_a_right_kernel_passes(self, project, launch):
        text = row_max(launch, before=f"{LAZY}\nkept = {{}}", takes="x, scratch")
        assert reasons(project, text, 2) == reasons(project, text, 3) == []


def test_device_kernels_are_listed_beside_a_graph_capture(cuda, project):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch is built without CUDA")
    project.contract(row_max().replace('"cpu"', '"cuda"'))
    run = project.pytest("--backend=cuda", "-m", "gate1 or gate2")
    assert run.status == 0, run.text
    assert all("reduce_kernel" in str(check["facts"]["kernels"]) for check in run.predicate["checks"])
