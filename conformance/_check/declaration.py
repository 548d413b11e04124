"""Turn the arguments of `kg.check` into a declaration."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kernelgate._check import dimensions
from kernelgate._check.example import Example, Tensors
from kernelgate._check.launcher import changed_name, launcher_for
from kernelgate._collector import collector_paused
from kernelgate._declare import api, arguments
from kernelgate._declare.kernel import Kernel
from kernelgate._declare.options import Dim
from kernelgate._declare.site import Site
from kernelgate.references._define import accumulator
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formats import BF16, F16, F32, Array
from kernelgate.references._formula.op import Operand
from kernelgate.references._formula.options import OPTION_NAMES, Options
from kernelgate.references._torch import define
from kernelgate.references._torch.reference import TorchOp
from kernelgate.references._torch.rules.casts import format_of
from kernelgate.references._torch.values import UntraceableError

# Those of `kg.kernel` that are handed on as they are.
_KERNEL_OPTIONS = ("known", "takes", "batch_invariant", "covers", "variants", "chips")
_OWN_OPTIONS = ("name", "dims", "domain", "overwritten", "accum")
BACKEND_OF_DEVICE = {"cpu": "cpu", "cuda": "hip" if torch.version.hip else "cuda", "xpu": "xpu", "mps": "metal"}


@collector_paused()
def declare(
    site: Site,
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    options: Mapping[str, Any],
    most_example_elements: float = math.inf,
) -> Kernel:
    """Return the declaration. An option that is a parameter of the reference is an argument of both.

    Of an example with more than `most_example_elements`, only the start of the batch is kept.
    """
    name = options.get("name") or define.name_of(kernel)
    try:
        if not callable(kernel) or not callable(reference):
            raise DeclarationError("it takes the kernel and the reference, and then their arguments; call neither")
        parameters = _parameters(reference)
        require_known("option", options, [*parameters, *_KERNEL_OPTIONS, *_OWN_OPTIONS, *OPTION_NAMES])
        own = {key: value for key, value in options.items() if key not in parameters}
        example = Example.of(reference, args, {key: value for key, value in options.items() if key in parameters})
        tensors = {**example.tensors, **{name: tensor for name, (_, tensor) in define.state_of(reference).items()}}
        op, dims = _op(reference, example, tensors, own)
        overwritten = list(map(str, arguments.one_or_more(own.get("overwritten", ()))))
        require_known("input in overwritten", overwritten, example.tensors)
        launcher = launcher_for(kernel, reference, example, op, overwritten, list(own.get("variants") or ()))
    except (DeclarationError, UntraceableError) as error:
        raise DeclarationError(f"kg.check of {name}: {error}") from None
    declared = api.declared_at(
        site,
        op,
        framework="torch",
        backends=[_backend(example.tensors)],
        served=[{dim: op.base[dim] for dim in op.free_dims}],
        dims=dims,
        domain=_domain(op, tensors, own.get("domain")),
        overwritten=overwritten,
        name=name if name.isidentifier() else "kernel",
        **{"chips": [], **{key: own[key] for key in _KERNEL_OPTIONS if key in own}},
    )(launcher)
    return replace(declared, example=_values(op, tensors, most_example_elements))


def _parameters(reference: Callable[..., Any]) -> Sequence[str]:
    try:
        return list(define.parameters_of(reference))
    except DeclarationError:
        return []


def _backend(tensors: Tensors) -> str:
    """Return the backend of the example's device. A number on the CPU may stand beside tensors on another."""
    kinds = {tensor.device.type for tensor in tensors.values()}
    kind = next(iter(kinds - {"cpu"}), "cpu")
    require_known("device", [kind], BACKEND_OF_DEVICE)
    return BACKEND_OF_DEVICE[kind]


def _op(
    reference: Callable[..., Any], example: Example, tensors: Tensors, options: Mapping[str, Any]
) -> tuple[TorchOp, dict[str, Dim]]:
    """Return the op at the example's shape, and the dimensions that vary."""
    if empty := [name for name, tensor in tensors.items() if not tensor.numel()]:
        raise DeclarationError(f"{empty[0]} has no elements")
    rules = _rules(example.tensors, options.get("dims") or {})
    varied = {axis: rule for axis, rule in rules.items() if rule is not None}
    whole = _fixed(_template(reference, example, tensors, options), {})
    result_sizes = {size for output in whole.outputs.values() for size in output.extents(whole.nearest_fit(whole.base))}

    def takes(sizes: dimensions.Sizes) -> bool:
        return whole.can_trace(
            {**whole.base, **{f"{name}_{at}": size for name in sizes for at, size in enumerate(sizes[name])}}
        )

    sizes = {name: tuple(tensor.shape) for name, tensor in example.tensors.items()}
    groups = dimensions.groups(sizes, varied, rules.keys() - varied.keys(), result_sizes, takes)
    names = {f"{name}_{at}": "{}_{}".format(*group[0]) for group in groups for name, at in group}
    if stuck := [axis for axis in varied if "{}_{}".format(*axis) not in names]:
        raise DeclarationError(f"dims names {stuck[0]}, and the reference takes no other size there")
    dims = {names["{}_{}".format(*axis)]: rule for axis, rule in varied.items()}
    forward = _fixed(whole, names)
    gradients = tuple(name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled())
    if not gradients:
        return forward, dims
    # The gradient of a weight sums over the batch, which must vary all the same.
    dims = dict.fromkeys(forward.batch_dims, Dim()) | dims
    fixed_sizes = {dim: size for dim, size in forward.base.items() if dim not in dims}
    return replace(forward, fixed_sizes=fixed_sizes, gradients=gradients, keeps_results=True).at([forward.base]), dims


def _template(reference: Callable[..., Any], example: Example, tensors: Tensors, options: Mapping[str, Any]) -> TorchOp:
    """Return an op in which each axis of each operand is a dimension of its own."""

    def function(given: Tensors) -> Tensors:
        # A leaf that needs its gradient cannot be written to.
        own = {name: given[name].clone() for name in example.tensors}
        returned = define.call_with_state(reference, given, *example.arguments(own))
        changed = {changed_name(name): tensor for name, tensor in own.items() if tensor._version}
        return (define.named_results(returned, inputs=tensors) if returned is not None or not changed else {}) | changed

    inputs = {
        name: Operand(name, tuple(f"{name}_{at}" for at in range(tensor.ndim)), format_of(tensor.dtype))
        for name, tensor in tensors.items()
    }
    return TorchOp(
        name=define.name_of(reference),
        file=define.file_of(reference),
        function=function,
        inputs=inputs,
        fixed_sizes={
            dim: size for name, each in inputs.items() for dim, size in zip(each.dims, tensors[name].shape, strict=True)
        },
        dtype=next((each.format for each in inputs.values() if each.format in (F16, BF16)), F32),
        accum=accumulator(options.get("accum", "f32")),
        options=Options(**{name: options[name] for name in OPTION_NAMES if name in options}),
    )


def _fixed(op: TorchOp, names: Mapping[str, str]) -> TorchOp:
    """Return an op whose dimensions are renamed by `names`. The others keep the example's sizes."""
    inputs = {
        name: replace(each, dims=tuple(names.get(dim, dim) for dim in each.dims)) for name, each in op.inputs.items()
    }
    fixed_sizes = {dim: size for dim, size in op.fixed_sizes.items() if dim not in names}
    return replace(op, inputs=inputs, fixed_sizes=fixed_sizes).at([op.fixed_sizes])


def _rules(tensors: Tensors, given: object) -> dict[dimensions.Axis, Dim | None]:
    """Read `dims`, whose keys are an operand's name and an axis. None keeps the example's size."""
    is_valid = isinstance(given, Mapping) and all(isinstance(key, tuple) and len(key) == 2 for key in given)
    if not is_valid or not isinstance(given, Mapping):
        raise DeclarationError('dims maps an operand and its axis to kg.dim, as in {("x", 1): kg.dim(tile=64)}')
    require_known("operand in dims", (name for name, _ in given), tensors)
    for name, axis in given:
        if not isinstance(axis, int) or not -tensors[name].ndim <= axis < tensors[name].ndim:
            raise DeclarationError(f"dims names axis {axis!r} of {name}, which has {tensors[name].ndim}")
    return {(name, axis % tensors[name].ndim): rule for (name, axis), rule in given.items()}


def _domain(op: TorchOp, tensors: Tensors, given: Any) -> dict[str, Any]:
    """Return each operand's domain: as it is given, for one or for all floating ones, or else as its use suggests."""
    floats = [name for name, operand in op.inputs.items() if operand.format.is_float]
    domain: dict[str, Any] = {
        name: (0, math.inf) for name in floats if name.endswith("running_var") and name in tensors
    }
    for name, tensor in tensors.items():
        # Nothing in the graph bounds a length or a position, though the kernel may rely on it.
        is_unbounded = name not in floats and name not in op.integers and name not in op.exact_inputs
        if is_unbounded and tensor.element_size() > 1:
            domain[name] = (int(tensor.min()), int(tensor.max()))
    return domain | dict(given if isinstance(given, Mapping) else dict.fromkeys(floats if given else (), given))


def _values(op: TorchOp, tensors: Tensors, most_elements: float) -> dict[str, Array]:
    """Return the example's values, with ordinary ones for the incoming gradients."""
    shape, rng, values = op.nearest_fit(op.base), np.random.default_rng(0), {}
    if op.batch_dims and (share := most_elements / op.elements(shape)) < 1:
        shape = {**shape, op.batch_dims[0]: math.ceil(share * shape[op.batch_dims[0]])}
    for name, operand in op.inputs.items():
        if name not in tensors:
            values[name] = operand.format.round(rng.standard_normal(operand.extents(shape)))
        else:
            dtype = torch.float32 if operand.format.is_float else None
            kept = tensors[name].detach()[tuple(map(slice, operand.extents(shape)))]
            values[name] = kept.to("cpu", dtype, copy=True).numpy()
    return values
