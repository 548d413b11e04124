"""The controls of the library runner, for all gates. Each fault is in the host or device code of subjects.cu."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import kernelgate as kg
from kernelgate import references as ref
from kernelgate._declare.faults import CheckFeature, ChipFault
from kernelgate.controls._library.build import library_for, library_here
from kernelgate.controls._shared import (
    TO_READ_SHARED_POISON,
    TO_SCHEDULE,
    TO_TOUCH_A_PAGE,
    TO_TRY_ONE_HOT_ROWS,
    Needs,
    faults_by_argument,
    needing,
    one_batch,
    only,
)

_ROW_SUM = ref.row_sum(dtype="f32")
_CHIP_SHARED_BYTES = 1 << 14
_NEEDS: dict[str, Needs] = {
    "discarded_read_past_the_end": TO_TOUCH_A_PAGE,
    "shared_slot_trusted": TO_READ_SHARED_POISON,
    "variance_off_within_drift": TO_TRY_ONE_HOT_ROWS,
    "barrier_hidden_by_timing": TO_SCHEDULE,
    "barrier_hidden_in_a_graph": TO_SCHEDULE,
    "spare_kernel": [CheckFeature.UNLAUNCHED_IS_ERROR],
}


def _row_max(lib: Any, x: Any, y: Any, rows: int, n: int, stream: Any, fault: str = "") -> None:
    lib.row_max(x, y, rows, n, stream, fault)


def _row_sum(lib: Any, x: Any, y: Any, scratch: Any, rows: int, n: int, stream: Any, fault: str = "") -> None:
    lib.row_sum(x, y, scratch(8 * rows), rows, n, x.strides[0], stream, fault)


def _rms_norm(lib: Any, x: Any, w: Any, y: Any, rows: int, n: int, eps: float, stream: Any, fault: str = "") -> None:
    lib.rms_norm(x, w, y, rows, n, eps, stream, fault)


def _layer_norm(
    lib: Any, x: Any, w: Any, b: Any, y: Any, rows: int, n: int, eps: float, stream: Any, fault: str = ""
) -> None:
    lib.layer_norm(x, w, b, y, rows, n, eps, stream, fault)


def _dot_products(lib: Any, a: Any, b: Any, c: Any, m: int, n: int, k: int, stream: Any, fault: str = "") -> None:
    lib.dot_products(a, b, c, m, n, k, stream, fault)


def _staged_sum(lib: Any, x: Any, y: Any, rows: int, n: int, stream: Any, fault: str = "") -> None:
    lib.staged_sum(x, y, rows, n, n, _CHIP_SHARED_BYTES, stream, fault)


def _relay(lib: Any, x: Any, y: Any, stream: Any, fault: str = "") -> None:
    lib.relay(x, y, stream, fault)


def _relay_in_graph(lib: Any, x: Any, y: Any, stream: Any, fault: str = "") -> None:
    from cuda.bindings import driver

    driver.cuStreamBeginCapture(int(stream), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    _relay(lib, x, y, stream, fault and "barrier_hidden_by_timing")
    _, graph = driver.cuStreamEndCapture(int(stream))
    _, executable = driver.cuGraphInstantiate(graph, 0)
    driver.cuGraphLaunch(executable, int(stream))
    driver.cuGraphExecDestroy(executable)
    driver.cuGraphDestroy(graph)


def _largest_sum(lib: Any, device: Any, x: Any, y: Any, rows: int, n: int, stream: Any, fault: str = "") -> None:
    """Ask for all that the device has. Each fault asks for a little more."""
    lib.staged_sum(x, y, rows, n, device.max_threads, device.max_shared_bytes, stream, fault)


def _declare(
    backend: str,
    launcher: Callable[..., Any],
    op: Any,
    gate: int,
    faults: Mapping[str, str],
    served: Mapping[str, int],
    **declaration: Any,
) -> Any:
    """Declare a baseline. `faults` gives each fault's reason code. Its batch has one size, unless `dims` is given."""
    controls = faults_by_argument(launcher, gate, faults, "library_", _NEEDS)
    declaration.setdefault("dims", one_batch(op, served))
    name = f"{backend}_baseline_of_{next(iter(faults))}"
    return on_our_library(backend, launcher, op, name=name, served=[served], controls=controls, **declaration)


def on_our_library(backend: str, launcher: Callable[..., Any], op: Any, **declaration: Any) -> Any:
    """Declare a kernel of subjects.cu, which is built again on a host that the shipped library does not suit."""
    # Each AMD chip and each release of ROCm needs a build of its own, so we ship none.
    if backend == "hip":
        return kg.kernel(op, source="subjects.hip", **declaration)(launcher)
    kernel = kg.kernel(op, library=library_for(backend), backends=[backend], **declaration)(launcher)
    kernel.builds = {backend: replace(kernel.builds[backend], for_this_host=partial(library_here, backend))}
    return kernel


def _declare_for_any_backend(declare: Callable[..., Any], past_end: Mapping[str, int]) -> None:
    nonfinite = {
        "max_drops_nan": "nan-dropped",
        "max_blends_with_zero_times_inf": "nan-invented",
        "max_starts_finite": "wrong-infinity",
    }
    declare(_row_max, ref.row_max(dtype="f32"), 1, nonfinite, {"rows": 128, "n": 40})

    repeat = {
        "sum_in_arrival_order": "unrepeatable",
        "sum_writes_its_input": "input-changed",
        "write_past_the_end": "guard-written",
        "output_left_unwritten": "unwritten",
        "output_read_before_written": "reads-poison",
        "workspace_trusted": "stale-state",
        "order_follows_batch": "batch-variant",
    }
    declare(_row_sum, _ROW_SUM, 2, repeat, {"rows": 64, "n": 64}, dims={"rows": kg.dim(step=32)}, batch_invariant=True)
    declare(_row_sum, _ROW_SUM, 2, {"discarded_read_past_the_end": "out-of-bounds"}, past_end)

    # The served shape has no tail, so only an edge shape can show that one is lost.
    shapes, served = {"lost_tail": "wrong-value", "stride_forgotten": "layout"}, {"rows": 128, "n": 16}
    ragged = {"rows": only(128), "n": kg.dim(min=15)}
    original = declare(_row_sum, _ROW_SUM, 3, shapes, served, dims=ragged, takes={"x": ["strided"]})
    declare(_row_sum, _ROW_SUM, 3, {"other_order": "differs"}, served, replaces=original)
    norm = ref.rms_norm(dtype="bf16", eps=1e-6)
    declare(_rms_norm, norm, 3, {"store_truncates": "wrong-value"}, {"rows": 128, "n": 128})

    declare(_rms_norm, norm, 4, {"norm_summed_in_bf16": "narrow-sum"}, {"rows": 64, "n": 64})
    products = {"dot_summed_in_f16": "narrow-sum", "operands_cut_to_tf32": "narrow-operand"}
    declare(_dot_products, ref.linear(dtype="f32"), 4, products, {"m": 24, "n": 24, "k": 32})
    drift = {"variance_off_within_drift": "wrong-value"}
    declare(_layer_norm, ref.layer_norm(dtype="f32", eps=1e-5), 4, drift, {"rows": 4, "n": 1024})


def _declare_for_gpu(backend: str, chip: str, limits: Mapping[str, str]) -> None:
    declare, small = partial(_declare, backend), {"rows": 2, "n": 64}
    _declare_for_any_backend(declare, past_end={"rows": 1, "n": 64})
    declare(_row_sum, _ROW_SUM, 2, {"launch_on_default_stream": "stream"}, small)
    declare(_staged_sum, _ROW_SUM, 2, {"shared_slot_trusted": "reads-poison", "barrier_left_out": "race"}, small)
    declare(_relay, _ROW_SUM, 2, {"barrier_hidden_by_timing": "order-dependent"}, {"rows": 1, "n": 1})
    if backend == "cuda":
        declare(_relay_in_graph, _ROW_SUM, 2, {"barrier_hidden_in_a_graph": "order-dependent"}, {"rows": 1, "n": 1})
    declare(_row_sum, _ROW_SUM, 3, {"launch_error_swallowed": "threads"}, small)
    limits = {
        "too_many_threads": "threads",
        "too_much_shared_memory": "shared-memory",
        **limits,
        "no_groups": "grid",
        "spare_kernel": "unlaunched",
    }
    declare(_largest_sum, _ROW_SUM, 5, limits, small)

    # The device takes this launch, so only the check against the chip can fail.
    smaller_chip = ChipFault("shared-memory", row={"shared_bytes": _CHIP_SHARED_BYTES - 1})
    control = kg.plant("library_launch_too_large_for_a_chip", 5, "shared-memory", launcher=_staged_sum)
    on_our_library(
        backend,
        _staged_sum,
        _ROW_SUM,
        name="baseline_for_a_chip" if backend == "cuda" else f"{backend}_baseline_for_a_chip",
        chips=[chip],
        served=[small],
        dims={"rows": only(2)},
        controls=[needing(replace(control, chip=smaller_chip), [CheckFeature.TARGET_CHIPS])],
    )


# On a CPU, even a read that stays within an operand's alignment must show.
_declare_for_any_backend(partial(_declare, "cpu"), past_end={"rows": 1, "n": 7})
_declare_for_gpu("cuda", "sm_90", {"shared_memory_not_asked_for": "shared-memory"})
_declare_for_gpu("hip", "gfx90a", {})
