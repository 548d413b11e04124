"""The ops that the intervals are tested on, random inputs for them, and what the tests ask of both."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from hypothesis import settings

import kernelgate as kg
from kernelgate import references as ref
from kernelgate._cli.ops import FORMULAS
from kernelgate._declare.kernel import Kernel
from kernelgate._inputs import patterns
from kernelgate._inputs.integers import draw_integers
from kernelgate._inputs.nonfinite import nonfinite_patterns
from kernelgate._inputs.rows import ReductionRows
from kernelgate.references._evaluate.evaluate import Evaluation, as_operand
from kernelgate.references._intervals.error_bounds import STRICT
from kernelgate.references._intervals.outputs import expect


@kg.op(x="rows n", dy="rows n", out={"dw": "n"})
def norm_dw(f, x, dy):
    return f.sum(dy * x * f.rsqrt(f.mean(x * x, "n") + 1e-6), "rows")


@kg.op(x="rows n", w="n", out={"y": "n rows"})
def medley(f, x, w):
    capped = f.minimum(abs(x), 20) * f.round(w, "bf16", optional=True) - f.min(x, "n")
    stepwise = f.exp(x - f.max(x, "n"))
    return f.where((x > w) & ~f.equal(x, 0) | (w <= -1), capped / 3, f.log(1 + f.sqrt(x**2)) + stepwise)


OPTIONS = {
    "rms_norm": [{"eps": 1e-6}, {"eps": 1e-6, "weight_offset": 1, "rounds": ["normed", "weight"]}],
    "add_rms_norm": [{"eps": 1e-6}, {"eps": 1e-6, "rounds": ["sum"]}],
    **{name: [{"eps": 1e-5}] for name in ("layer_norm", "weightless_rms_norm", "quantize_rows")},
    "rms_norm_backward": [{"eps": 1e-5}, {"eps": 1e-5, "rounds": ["normed", "product"]}],
    "quantize_blocks": [{"eps": 1e-10, "dtypes": {"codes": "e4m3"}}],
    **{name: [{}, {"approximate": "tanh"}] for name in ("gelu", "geglu")},
    **{name: [{"nan": "skip"}, {"nan": "first"}] for name in ("argmax", "top_k")},
    "moe_routing": [{"nan": "skip"}, {"nan": "first", "renormalise": False}],
    "softmax": [{}, {"scale": 0.3}],
    "attention": [{}, {"causal": True}, {"causal": True, "window": 3, "soft_cap": 30.0, "scale": 0.2}],
    "batched_attention": [{}, {"causal": True}],
    "rope": [{"pairing": "halves"}, {"pairing": "adjacent", "rounds": ["table", "products"]}],
    "embedding": [{"padding": -1}],
    "cast": [{"dtypes": {"y": "e4m3"}}, {"dtypes": {"y": "e5m2"}, "saturate": True}],
}
OPS = {
    f"{template.__name__}{number or ''}": partial(template, **options)
    for template in (*(getattr(ref, name) for name in FORMULAS), norm_dw, medley)
    for number, options in enumerate(OPTIONS.get(template.__name__, [{}]))
}


def seeded_cases(name):
    """Yield each seed, the op in one of its types, and a generator. Hypothesis cannot shrink a seed; this is quicker."""
    ops = [OPS[name](dtype=dtype) for dtype in ("f32", "f16", "bf16")]
    for seed in range(settings().max_examples):
        yield seed, ops[seed % len(ops)], np.random.default_rng([seed, *name.encode()])


def integers(op, operand, shape, rng):
    kernel = SimpleNamespace(op=op, domain={})
    kernel.integer_bounds = partial(Kernel.integer_bounds, kernel)
    return draw_integers(kernel, operand, shape, rng, rng)


def draw(op, rng, longest, *, nonfinite):
    """Return a random shape, and inputs whose rows follow any of the gates' input patterns."""
    shape = {dim: int(rng.integers(1, 4)) for dim in op.dims}
    for reduced in op.reduced_dims.values():
        shape |= {dim: int(rng.integers(1, longest)) for dim in reduced[:1]}
    shape = op.nearest_fit(shape | op.fixed_sizes)
    values = {}
    for name, operand in op.inputs.items():
        extents = operand.extents(shape)
        if not operand.format.is_float:
            values[name] = integers(op, operand, shape, rng)
            continue
        listed = [
            *patterns.CORE,
            *patterns.SUMS,
            *patterns.hard(operand.format),
            *(nonfinite_patterns(None) if nonfinite else ()),
        ]
        row = ReductionRows(rng, 1, extents[-1], operand.format, 4, None)
        rows = [listed[rng.integers(len(listed))].draw(row) for _ in range(np.prod(extents[:-1], dtype=int))]
        values[name] = row.confined(np.concatenate(rows)).reshape(extents)
    return shape, values


def assert_inside(op, shape, values, *arithmetics, seed=None, bounds=STRICT):
    for name, expected in expect(op, values, shape, bounds).items():
        for arithmetic in arithmetics:
            value = Evaluation(op, arithmetic, values, shape).value(op.store(name)[0], {})
            with np.errstate(all="ignore"):
                array = arithmetic.value(value) if isinstance(value, list) else value
                stored = expected.stored(as_operand(op, op.outputs[name], array).astype(float))
            outside = ~expected.admits(stored) & ~expected.unjudged
            assert not outside.any(), (
                f"seed {seed}, {type(arithmetic).__name__}: {name} has {stored[outside]}, outside "
                f"{expected.low[outside]} to {expected.high[outside]}, for {values}"
            )


def intervals(op, bounds=STRICT, **inputs):
    values = {name: np.array(value, float) for name, value in inputs.items()}
    shape = {
        dim: size for name, array in values.items() for dim, size in zip(op.inputs[name].dims, array.shape, strict=True)
    }
    (expected,) = expect(op, values, shape, bounds).values()
    return expected
