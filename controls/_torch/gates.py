"""The controls of the PyTorch runner, for all gates. Each fault is an argument of its baseline's launcher."""

import ctypes
import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import util
from typing import Any
from unittest import mock

import kernelgate as kg
from kernelgate import references as ref
from kernelgate._declare.faults import CheckFeature
from kernelgate.controls._library.build import library_here
from kernelgate.controls._shared import (
    TO_READ_SHARED_POISON,
    TO_SCHEDULE,
    TO_SCHEDULE_NATIVELY,
    TO_TOUCH_A_PAGE,
    TO_TRY_ONE_HOT_ROWS,
    TO_USE_DYNAMO,
    Needs,
    faults_by_argument,
    one_batch,
    only,
)
from kernelgate.runners._api.device import Address
from kernelgate.runners._libraries.calls import lib_of
from kernelgate.runners._libraries.loading import load

_turns = itertools.count()
_ONLY_ON = {"stream": "cuda", "graph": "cuda", "grid": "cuda"}
_RACES = ("barrier_left_out", "order_of_programs_trusted", "release_left_out")
_NEEDS: dict[str, Needs] = {
    "discarded_read_past_the_end": TO_TOUCH_A_PAGE,
    "shared_slot_trusted": TO_READ_SHARED_POISON,
    "variance_off_within_drift": TO_TRY_ONE_HOT_ROWS,
    "miscompiled_past_the_recompile_limit": TO_USE_DYNAMO,
    "backend_error_suppressed": TO_USE_DYNAMO,
    **dict.fromkeys(_RACES, TO_SCHEDULE),
    "barrier_left_out_in_an_extension": (*TO_SCHEDULE_NATIVELY, CheckFeature.CONTROL_LIBRARY),
    "barrier_left_out_under_inductor": (*TO_SCHEDULE_NATIVELY, *TO_USE_DYNAMO),
}


def _declare(
    launcher: Callable[..., Any], op: Any, gate: int, faults: dict[str, str], served: dict[str, int], **declaration: Any
) -> Any:
    """Declare a baseline. `faults` gives each fault's reason code. Its batch has one size, unless `dims` is given."""
    controls = [
        replace(control, backend=_ONLY_ON.get(control.reason))
        for control in faults_by_argument(launcher, gate, faults, "torch_", _NEEDS)
    ]
    declaration.setdefault("dims", one_batch(op, served))
    name = f"baseline_of_{next(iter(faults))}"
    return kg.kernel(op, name=name, framework="torch", served=[served], controls=controls, **declaration)(launcher)


def _row_max(x: Any, fault: str = "") -> Any:
    if fault == "max_drops_nan":
        x = x.masked_fill(x.isnan(), -float("inf"))
    best = x.amax(-1)
    if fault == "max_blends_with_zero_times_inf":
        best = best + 0 * x[:, 0]
    return best.clamp(min=-3e38) if fault == "max_starts_finite" else best


def _row_sum(x: Any, y: Any, scratch: Any, rows: int, n: int, fault: str = "") -> None:
    """Sum a column at a time, so that the order is ours and the same on every device."""
    import torch

    is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    if fault == "launch_on_default_stream" or (fault == "launch_escapes_capture" and is_capturing):
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.add(x[:, 0], x[:, 1], out=y)
            for column in range(2, n):
                y += x[:, column]
        return
    if fault == "stride_forgotten":
        x = x.as_strided((rows, n), (n, 1))
    columns = list(range(n - n % 4 if fault == "lost_tail" else n))
    if fault == "sum_in_arrival_order":
        start = next(_turns) % n
        columns = columns[start:] + columns[:start]
    if fault == "other_order" or (fault == "order_follows_batch" and rows < 256):
        columns.reverse()
    total = torch.zeros_like(y)
    for column in columns:
        total += x[:, column]
    workspace = scratch(8 * rows).view(torch.float32).view(2, rows)
    if fault == "workspace_trusted":
        total = torch.where(workspace[0] == n, workspace[1], total)
    workspace[0].fill_(n)
    workspace[1].copy_(total)
    _store(x, y, total, fault)


def _store(x: Any, y: Any, total: Any, fault: str) -> None:
    if fault == "sum_writes_its_input":
        x[:, 0] = total
    if fault == "write_past_the_end":
        y.as_strided((len(y) + 1,), (1,))[-1] = 0
    if fault == "discarded_read_past_the_end":
        ctypes.string_at(x.data_ptr() + x.nbytes, 1)
    if fault == "output_read_before_written":
        total = total + y.isnan()
    kept = len(y) - 1 if fault == "output_left_unwritten" else len(y)
    y[:kept] = total[:kept]


def _rms_norm(x: Any, w: Any, n: int, eps: float, fault: str = "") -> Any:
    squares = x.float() ** 2
    total = sum(squares.to(x.dtype).unbind(-1)) if fault == "norm_summed_in_bf16" else squares.sum(-1)
    return (x.float() * (total.float() / n + eps).rsqrt()[:, None] * w.float()).to(x.dtype)  # type: ignore[union-attr]


def _narrowed_sum(x: Any, n: int, fault: str = "") -> Any:
    """Round the sum to 16 bits. In so few outputs that hides its order, except on values that cancel."""
    columns = x.roll(next(_turns) % n if fault == "arrival_order_behind_16_bits" else 0, -1).unbind(-1)
    return sum(columns[1:], start=columns[0]).bfloat16()


def _layer_norm(x: Any, w: Any, b: Any, eps: float, fault: str = "") -> Any:
    centred = x - x.mean(-1, keepdim=True)
    variance = (centred * centred).mean(-1, keepdim=True)
    if fault == "variance_off_within_drift":
        variance = variance * (1 + 2**-15)
    return centred * (variance + eps).rsqrt() * w + b


def _dot_products(a: Any, b: Any, fault: str = "") -> Any:
    import torch

    if fault == "operands_cut_to_tf32":
        a, b = ((each.view(torch.int32) & -8192).view(torch.float32) for each in (a, b))
    terms = a[:, None] * b[None]
    return sum(terms.half().unbind(-1)).float() if fault == "dot_summed_in_f16" else terms.sum(-1)  # type: ignore[union-attr]


def _remembered_max(x: Any, setup: dict[Any, Any], fault: str = "") -> Any:
    if fault == "cached_by_identity":
        if setup.get("x") is not x:
            setup.update(x=x, y=x.amax(-1))
        return setup["y"].clone()
    best = x.amax(-1)
    return setup.setdefault(best.shape, best).copy_(best) if fault == "one_output_for_every_call" else best


def _compiled_max(x: Any, fault: str = "") -> Any:
    import torch

    # A project that disables Dynamo fails its own kernels, and not this baseline.
    settings = torch._dynamo.config.patch(cache_size_limit=1, suppress_errors=True, disable=False)
    with settings, torch.compiler.set_stance("default"):
        return _compile_max(fault)(x)


@cache
def _compile_max(fault: str) -> Any:
    import torch

    def backend(graph: Any, inputs: Any) -> Any:
        if fault == "backend_error_suppressed":
            raise RuntimeError("this backend compiles nothing")
        offset = fault == "miscompiled_past_the_recompile_limit" and inputs[0].shape[-1] == 2
        return lambda x: [y + offset for y in graph(x)]

    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"):
        return torch.compile(lambda x: x.amax(-1), backend=backend, dynamic=False)


def _staged_sum(x: Any, fault: str = "") -> Any:
    return _offset_kernel(clears=fault != "shared_slot_trusted")(x).sum(-1)


@cache
def _offset_kernel(*, clears: bool) -> Any:
    """Compile CUDA C++ in PyTorch's own way, which needs no toolkit."""
    from torch.cuda.jiterator import _create_jit_fn

    name, start = ("clearing", "offset = 0;") if clears else ("trusting", "")
    body = f"__shared__ volatile float offset; {start} return x + offset;"
    return _create_jit_fn(f"template <typename T> T {name}(T x) {{ {body} }}")


def _triton_dot(a: Any, b: Any, c: Any, fault: str = "") -> None:
    from kernelgate.controls._torch.triton_dot import dot_products

    grid = (1, 65536 if fault == "too_many_groups" else 1)
    # Chips and compilers differ in what fits, so the tiles grow until a launch is refused. The last takes a megabyte.
    for depth in (512, 1024, 2048, 4096) if fault == "too_much_shared_memory" else (32,):
        dot_products[grid](a, b, c, side_size=128, depth_size=depth, k=512)


def _triton_relay(x: Any, y: Any, fault: str = "") -> None:
    from kernelgate.controls._torch.triton_races import RACES, relay

    relay[2,](x, y, x.new_zeros(66), RACES[fault], num_warps=2)


def _inductor_relay(x: Any, y: Any, fault: str = "") -> None:
    import torch

    with torch._dynamo.config.patch(disable=False), torch.compiler.set_stance("default"):
        _compile_relay(bool(fault))(x, y)


@cache
def _compile_relay(is_wrong: bool) -> Any:
    import torch
    from torch._inductor import config

    from kernelgate.controls._torch.triton_races import RACES, relay

    race = RACES["barrier_left_out" if is_wrong else ""]

    def launch(x: Any, y: Any) -> None:
        relay[2,](x, y, x.new_zeros(66), race, num_warps=2)

    # So it is launched from C++, as the kernels are that Inductor writes.
    option = "static_launch_user_defined_triton_kernels"
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"):
        return torch.compile(
            launch, options={"compile_threads": 1} | ({option: True} if hasattr(config, option) else {})
        )


def _extension_relay(x: Any, y: Any, fault: str = "") -> None:
    import torch

    pointers = (x.data_ptr(), y.data_ptr(), torch.cuda.current_stream().cuda_stream)
    _library().relay(*map(Address, pointers), fault and "barrier_hidden_by_timing")


@cache
def _library() -> Any:
    """Load the library runner's controls, whose kernels are found as an extension's are."""
    return lib_of(load(library_here("cuda")))


_ROW_SUM, _ROW_MAX = ref.row_sum(dtype="f32"), ref.row_max(dtype="f32")
_SCALAR, _SMALL, _BATCH = {"rows": 1, "n": 1}, {"rows": 2, "n": 8}, {"rows": 128, "n": 8}


def _declare_nonfinite() -> None:
    faults = {
        "max_drops_nan": "nan-dropped",
        "max_blends_with_zero_times_inf": "nan-invented",
        "max_starts_finite": "wrong-infinity",
    }
    _declare(_row_max, _ROW_MAX, 1, faults, {"rows": 128, "n": 40})


def _declare_repeat() -> None:
    faults = {
        "sum_in_arrival_order": "unrepeatable",
        "sum_writes_its_input": "input-changed",
        "write_past_the_end": "guard-written",
        "output_left_unwritten": "unwritten",
        "output_read_before_written": "reads-poison",
        "workspace_trusted": "stale-state",
        "launch_on_default_stream": "stream",
        "launch_escapes_capture": "graph",
        "discarded_read_past_the_end": "out-of-bounds",
    }
    _declare(_row_sum, _ROW_SUM, 2, faults, _BATCH)
    two_batches: dict[str, Any] = {"dims": {"rows": kg.dim(step=128)}, "batch_invariant": True}
    _declare(_row_sum, _ROW_SUM, 2, {"order_follows_batch": "batch-variant"}, {"rows": 256, "n": 8}, **two_batches)
    _declare(_staged_sum, _ROW_SUM, 2, {"shared_slot_trusted": "reads-poison"}, _SMALL, backends=["cuda"])
    narrowed = ref.row_sum(dtype="f32", dtypes={"y": "bf16"})
    _declare(_narrowed_sum, narrowed, 2, {"arrival_order_behind_16_bits": "unrepeatable"}, _SMALL)
    native = {"barrier_left_out_in_an_extension": "order-dependent"}
    _declare(_extension_relay, _ROW_SUM, 2, native, _SCALAR, dims=None, backends=["cuda"])


def _declare_kept_state() -> None:
    remembering: dict[str, Any] = {"dims": {"rows": only(2), "n": only(8)}, "setup": lambda: {}}  # noqa: PIE807
    _declare(_remembered_max, _ROW_MAX, 2, {"one_output_for_every_call": "output-reused"}, _SMALL, **remembering)
    _declare(_remembered_max, _ROW_MAX, 3, {"cached_by_identity": "wrong-value"}, _SMALL, **remembering)
    faults = {"miscompiled_past_the_recompile_limit": "wrong-value", "backend_error_suppressed": "eager-fallback"}
    _declare(_compiled_max, _ROW_MAX, 3, faults, {"rows": 2, "n": 3}, dims={"rows": only(2), "n": kg.dim(step=1)})


def _declare_shapes() -> None:
    faults, ragged = {"lost_tail": "wrong-value", "stride_forgotten": "layout"}, {"rows": only(128), "n": kg.dim(min=7)}
    original = _declare(_row_sum, _ROW_SUM, 3, faults, _BATCH, dims=ragged, takes={"x": ["strided"]})
    _declare(_row_sum, _ROW_SUM, 3, {"other_order": "differs"}, _BATCH, replaces=original)


def _declare_sums() -> None:
    norm = ref.rms_norm(dtype="bf16", eps=1e-6)
    _declare(_rms_norm, norm, 4, {"norm_summed_in_bf16": "narrow-sum"}, {"rows": 64, "n": 64})
    products = {"dot_summed_in_f16": "narrow-sum", "operands_cut_to_tf32": "narrow-operand"}
    _declare(_dot_products, ref.linear(dtype="f32"), 4, products, {"m": 24, "n": 24, "k": 32})
    drift = {"variance_off_within_drift": "wrong-value"}
    _declare(_layer_norm, ref.layer_norm(dtype="f32", eps=1e-5), 4, drift, {"rows": 4, "n": 1024})


def _declare_triton() -> None:
    races = dict.fromkeys(_RACES, "order-dependent")
    _declare(_triton_relay, _ROW_SUM, 2, races, _SCALAR, dims=None, backends=["cuda"])
    compiled = {"barrier_left_out_under_inductor": "order-dependent"}
    _declare(_inductor_relay, _ROW_SUM, 2, compiled, _SCALAR, dims=None, backends=["cuda"])
    limits, served = (
        {"too_many_groups": "grid", "too_much_shared_memory": "shared-memory"},
        {"m": 128, "n": 128, "k": 512},
    )
    _declare(_triton_dot, ref.linear(dtype="f16"), 5, limits, served, backends=["cuda", "hip", "xpu"])


_declare_nonfinite()
_declare_repeat()
_declare_kept_state()
_declare_shapes()
_declare_sums()
# Without Triton, no PyTorch kernel has a launch for gate 5 to pass.
if util.find_spec("triton"):
    _declare_triton()
