"""The gates' names and reason codes. Users store both, so neither is ever renamed.

It imports only the standard library, since pytest loads it in every run, even one with no kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class GateInfo(NamedTuple):
    """What every layer may know of a gate. `_gates/gate.py` has the record that runs it."""

    marker: str
    name: str
    question: str
    #: Whether it checks target chips too. Such a gate may run with no device, and depends on the project's settings.
    checks_chips: bool = False


GATES = {
    gate.marker: gate
    for gate in (
        GateInfo("gate1", "nonfinite", "do NaN and the infinities give the right outputs?"),
        GateInfo("gate2", "repeat", "do the bytes repeat, and is other memory left alone?"),
        GateInfo("gate3", "shapes", "is every output in its interval, at served and edge shapes?"),
        GateInfo("gate4", "sums", "are sums, products and operands as wide as declared?"),
        GateInfo("gate5", "limits", "does every launch fit every target chip, and the device?", checks_chips=True),
    )
}
#: The markers of the gates that check target chips. They are the only gates of `kg.valid`.
CHIP_GATES = tuple(gate.marker for gate in GATES.values() if gate.checks_chips)
#: The marker for each way in which a user may write a gate: "4", "gate4" or "sums".
GATE_SPELLINGS = {name: gate.marker for gate in GATES.values() for name in (gate.marker[-1], gate.marker, gate.name)}
DEFAULT_SEED = 7
#: The module attribute under which a file's declarations are listed.
REGISTRY = "__kernelgate_kernels__"
#: While a test runs, the plugin puts a function here. `kg.check` calls the last one in place of running by itself, and
#: gives it the user's kernel and a function that declares it.
CALL_RUNNERS: list[Callable[[object, Callable[[], Any]], Any]] = []

LIMIT_REASONS = {
    "threads": "a group has more threads than the device or the compiled kernel takes",
    "registers": "a group needs more registers than the device has",
    "shared-memory": "a group needs more shared memory than the device has",
    "grid": "there are no groups along an axis, or too many",
    "group-size": "the group is not the size that the kernel requires",
    "cluster": "the chip or the kernel takes no clusters of that size, or the grid is not made of whole ones",
    "cooperative": "a cooperative launch has more groups than can be resident at once",
    "tensor-map": "a tensor map breaks one of CUDA's rules, or the chip has none",
    "sub-group": "the chip does not run the kernel's sub-group size, or the group is not made of whole ones",
}

REASONS = {
    "nan-dropped": "an output that must be NaN is not",
    "nan-invented": "an output is NaN where no correct kernel gives it",
    "wrong-infinity": "an output is infinite and must not be, or the reverse",
    "wrong-value": "an output is outside its interval",
    "narrow-sum": "a simulated sum with a narrower accumulator gives the outputs",
    "narrow-operand": "outputs are wrong in the way of operands rounded to fewer bits",
    "unwritten": "an output still holds its poison",
    "unrepeatable": "the same launch gives different bytes",
    "order-dependent": "the bytes change when work-items, warps or groups run in another order",
    "reads-poison": "outputs depend on memory that the kernel does not own or has not written",
    "stale-state": "outputs depend on what an earlier launch left behind",
    "output-reused": "a later call overwrites a tensor that a PyTorch launcher returned",
    "batch-variant": "a row's bits depend on its batch, against `batch_invariant`",
    "input-changed": "the kernel wrote to an input",
    "guard-written": "the kernel wrote outside a buffer",
    "out-of-bounds": "the kernel touched an unmapped page, or reached outside an operand or an array",
    "stream": "outputs are wrong when the current stream is not the default one",
    "graph": "outputs are wrong when a captured CUDA graph is replayed",
    "race": "a data race, a divergent barrier, a lane outside its mask, or a copy that is not awaited",
    "uninitialised": "a sanitizer reports the use of memory that was never written",
    "layout": "outputs are right on dense operands, and wrong on a layout in `takes`",
    "differs": "the bits are not those of the kernel in `replaces`",
    "eager-fallback": "a function under torch.compile ran eagerly, so its compiled code was not checked",
    "wrong-slot": "a collective puts a shard where another belongs",
    "ranks-differ": "the ranks of an all-reduce do not hold the same bits",
    "payload-changed": "a subnormal or a sentinel pattern does not arrive",
    "zero-sign": "a zero arrives with the other sign",
    "hang": "a rank does not return before the deadline",
    "split-decision": "the ranks do not all refuse, or all go on over one transport",
    "fallback": "a collective does not state the transport that it declares",
    **LIMIT_REASONS,
    "no-code": "an image holds no code for a target chip",
    "unlaunched": "an image holds a kernel that no declaration launches",
    "card-mismatch": "an Intel card is not as its chip's row says",
    "image-mismatch": "a driver loaded a kernel that is not as its image or pipelines= says",
    "invalid-code": "a verifier rejects a module",
    "refused": "the launcher refused a served shape",
    "no-launch": "the launcher launched nothing",
    "bad-launch": "a launch has the wrong name, sizes or arguments",
    "bad-output": "a PyTorch launcher returns no output, a lazy one, or one of another type, shape or device",
    "launcher-error": "the launcher, `pack` or `setup` raised an exception",
    "compile-error": "a source does not compile, or an image or a library does not load",
    "crash": "the worker or the device died",
    "timeout": "a launch did not end in time",
}
