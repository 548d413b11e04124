"""PyTorch's own samples of its ops, and the comparison of a traced graph with what PyTorch computes on them.

Run as a module, it takes so many samples of each op, and prints how many outputs it compared.
"""

import itertools
import re
import sys
import warnings
from dataclasses import replace

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from kernelgate.references._evaluate.float64 import Float64, compute
from kernelgate.references._formats import F32
from kernelgate.references._formula.options import Options
from kernelgate.references._intervals.error_bounds import STRICT
from kernelgate.references._intervals.outputs import expect
from kernelgate.references._torch.graph import SizedOperand, trace
from kernelgate.references._torch.rules.casts import format_of
from kernelgate.references._torch.values import UntraceableError

NAMES = """
    abs add addcdiv addcmul addmm addmv all amax amin any argmax argmin argsort as_strided baddbmm bitwise_and
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm cat ceil chunk clamp clamp_max
    clamp_min clone constant_pad_nd contiguous cos cosh cumprod cumsum diag diag_embed diagonal div dot einsum eq erf
    erfc exp exp2 expand expm1 flatten flip floor floor_divide fmax fmin fmod frac full_like gather ge gt index_add
    index_put index_select isfinite isinf isnan le lerp linalg.vector_norm log log10 log1p log2 log_softmax logical_and
    logical_not logical_or logical_xor logsumexp lt masked_fill matmul max maximum mean min minimum mm mul mv nan_to_num
    narrow ne neg ones_like outer permute pow prod reciprocal remainder repeat reshape roll round rsqrt rsub scatter
    scatter_add select select_scatter sigmoid sign sin sinh slice slice_scatter softmax sort split split_with_sizes sqrt
    square squeeze stack std sub sum take_along_dim tan tanh tile topk transpose tril triu trunc unbind unfold unsqueeze
    var var_mean view where xlogy zeros_like __getitem__
"""
FUNCTIONAL = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d avg_pool1d
    avg_pool2d avg_pool3d batch_norm binary_cross_entropy binary_cross_entropy_with_logits celu conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity cross_entropy elu embedding gelu glu group_norm
    hardsigmoid hardswish hardtanh huber_loss instance_norm kl_div l1_loss layer_norm leaky_relu linear logsigmoid
    max_pool1d max_pool2d max_pool3d mish mse_loss nll_loss normalize pad pairwise_distance pixel_shuffle prelu relu
    relu6 rms_norm scaled_dot_product_attention selu silu smooth_l1_loss softplus softsign threshold triplet_margin_loss
    unfold
"""


def infos(pattern=None):
    names = {*NAMES.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())}
    return [info for info in op_db if info.name in names and re.search(pattern or "", info.full_name)]


def samples(info, count):
    """Return so many of an op's samples, spread over all of them. Those with dropout or an empty tensor are left out."""
    torch.manual_seed(0)
    dtype = torch.float32 if info.supports_dtype(torch.float32, "cpu") else torch.int32
    usable = [
        sample
        for sample in itertools.islice(info.sample_inputs("cpu", dtype), 2000)
        if all(0 < each.numel() < 20_000 for each in _tensors(sample)) and not sample.kwargs.get("dropout_p")
    ]
    return [usable[at] for at in sorted(set(np.linspace(0, len(usable) - 1, count + 2)[1:-1].astype(int))) if usable]


def _tensors(sample):
    return [each for each in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(each, torch.Tensor)]


def _widened(each):
    is_float = isinstance(each, torch.Tensor) and each.is_floating_point()
    return each.double() if is_float else torch.float64 if each is torch.float32 else each


def assert_holds(info, sample, *, gradients):
    """Hold a trace to PyTorch's float64, and PyTorch's fp32 to its intervals. Return how many outputs were compared."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    given = {f"x{at}": each for at, each in enumerate(leaves) if isinstance(each, torch.Tensor)}
    if any(each.dtype == torch.float64 or each.is_complex() for each in given.values()) or torch.float64 in [
        each for each in leaves if isinstance(each, torch.dtype)
    ]:
        return 0
    # Running statistics and the weights of classes have no gradient.
    first = next(iter(given), None)
    wanted = [name for name, each in given.items() if each.is_floating_point()]
    wanted = [first] if re.search("batch_norm|instance_norm|entropy|nll", info.name) else wanted
    if gradients and not (info.supports_autograd and wanted):
        return 0

    def function(tensors, widen=lambda each: each):
        tensors = {
            name: widen(each).clone().requires_grad_(gradients and name in wanted) for name, each in tensors.items()
        }
        first, args, kwargs = tree_unflatten(
            [tensors.get(f"x{at}", widen(each)) for at, each in enumerate(leaves)], spec
        )
        results = [each for each in tree_leaves(info.op(first, *args, **kwargs)) if each.numel()]
        if gradients:
            results = [each for each in results if each.requires_grad]
            seeds = [(torch.arange(each.numel()) % 5 - 1.5).reshape(each.shape).to(each.dtype) for each in results]
            results = results and torch.autograd.grad(
                results, [tensors[name] for name in wanted], seeds, materialize_grads=True
            )
        return {f"y{at}": each.detach() for at, each in enumerate(results)}

    given = {name: each.contiguous() for name, each in given.items()}
    in_double, in_single = function(given, _widened), function(given)
    if not in_single:
        return 0
    inputs = {name: SizedOperand.of(name, each.shape, format_of(each.dtype)) for name, each in given.items()}
    graph = trace(function, inputs, F32, F32, Options())
    values = {name: each.double().numpy() for name, each in given.items()}
    intervals = expect(graph, values, {}, replace(STRICT, regrouped=True))
    as_written = expect(graph, values, {})
    for name, tensor in in_double.items():
        expected, wanted_values = intervals[name], tensor.double().numpy()
        is_judged = ~expected.vague & (expected.middle == expected.middle) | np.isnan(wanted_values)
        with np.errstate(all="ignore"):
            computed = compute(graph, values, {}, {}, Float64(), name)
        computed = expected.stored(computed) if len(expected.roundings) > 1 else computed
        is_plain = is_judged & ~expected.unjudged
        assert np.allclose(computed[is_plain], wanted_values[is_plain], rtol=1e-6, atol=1e-7, equal_nan=True), (
            "float64 differs"
        )
        assert (as_written[name].admits(expected.stored(wanted_values)) | ~is_plain).all(), "float64 is outside"
        assert (expected.admits(in_single[name].double().numpy()) | expected.unjudged).all(), "fp32 is outside"
        assert is_judged.mean() > 0.5, "mostly unjudged"
    return len(in_double)


# Samples of these ask for what is refused: values read in Python, a lookup that writes, or a gradient that we lack.
_PARTLY = "narrow|index_put|embedding|scatter$|pad.replicate|as_strided.partial_views|complex|without_cudnn"

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    compared = 0
    for info in infos():
        for sample, gradients in itertools.product(
            samples(info, int(sys.argv[1]) if sys.argv[1:] else 1), (False, True)
        ):
            try:
                compared += assert_holds(info, sample, gradients=gradients)
            except (UntraceableError, RuntimeError):
                if not re.search(_PARTLY, info.full_name):
                    raise
            except AssertionError as error:
                raise AssertionError(f"{info.full_name}: {sample.summary()}") from error
    print(compared)
