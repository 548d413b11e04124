"""Read the arguments of `ref.from_torch`, and wrap its function or module to take and return tensors by name."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelgate.references._define import LAUNCHER_NAMES, accumulator, checked_dtype, parse_operand
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.references._formats import FLOATS, FORMATS
from kernelgate.references._formula.op import Operand
from kernelgate.references._formula.options import OPTION_NAMES, Options
from kernelgate.references._torch.reference import TorchOp

Tensors = Mapping[str, torch.Tensor]

# An output gets the first of these names that no input has.
_DEFAULT_OUTPUTS = ("y", "out", "result")


def define(
    function: Callable[..., Any],
    *,
    dtype: str | None = None,
    out: str | Sequence[str] | Mapping[str, str] | None = None,
    grads: Sequence[str] = (),
    dtypes: Mapping[str, str] | None = None,
    accum: str | int = "f32",
    **given: Any,
) -> TorchOp:
    """Return the op of a function or a module. `ref.from_torch` describes the arguments."""
    dtype = checked_dtype(dtype)
    arguments = parameters_of(function)
    require_known("argument", given, [*arguments, *OPTION_NAMES])
    options = Options(**{name: value for name, value in given.items() if name not in arguments})
    described = {name: parse_operand(name, given[name]) for name in arguments if isinstance(given.get(name), str)}
    parameters = {name: given.get(name, each.default) for name, each in arguments.items() if name not in described}
    if missing := [name for name, value in parameters.items() if value is inspect.Parameter.empty]:
        raise DeclarationError(f'it needs {missing[0]}=: a value, or a tensor\'s dimensions such as "rows n"')

    types = {name: spec.type_name or dtype for name, spec in described.items()}
    dims = {name: spec.dims for name, spec in described.items()}
    fixed_sizes: dict[str, int] = {}
    for name, (_, tensor) in state_of(function).items():
        if name in arguments:
            raise DeclarationError(f"{name} is both a tensor of the module and an argument of forward; rename either")
        types[name], dims[name] = dtype, tuple(f"{name}_{at}" for at in range(tensor.ndim))
        fixed_sizes |= dict(zip(dims[name], tensor.shape, strict=True))
    types |= dtypes or {}
    require_known("type", types.values(), FORMATS)
    inputs = {name: Operand(name, dims[name], FORMATS[types[name]]) for name in dims}
    if not described:
        raise DeclarationError('it needs an input, such as x="rows n"')

    names = [out] if isinstance(out, str) else list(out or ())
    specs = {name: parse_operand(name, text) for name, text in out.items()} if isinstance(out, Mapping) else {}
    types = {name: spec.type_name for name, spec in specs.items() if spec.type_name} | types

    def forward(tensors: Tensors) -> Tensors:
        values = {**parameters, **{name: tensors[name] for name in described}}
        positional = [values.pop(name) for name, each in arguments.items() if each.kind is each.POSITIONAL_ONLY]
        return named_results(call_with_state(function, tensors, positional, values), names, inputs)

    gradients = (grads,) if isinstance(grads, str) else tuple(grads)
    require_known("input in grads", gradients, inputs)
    return TorchOp(
        name=name_of(function),
        file=file_of(function),
        function=forward,
        inputs=inputs,
        named_dims={name: spec.dims for name, spec in specs.items()},
        output_formats={name: FORMATS[type_name] for name, type_name in types.items() if name not in inputs},
        fixed_sizes=fixed_sizes,
        parameters=parameters,
        defaulted=frozenset(parameters.keys() - given.keys()),
        dtype=FLOATS[dtype],
        accum=accumulator(accum),
        options=options,
        gradients=gradients,
    )


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the named parameters of a function, or of a module's `forward`."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except (TypeError, ValueError):
        raise DeclarationError(
            f"{function!r} has no signature to name operands by; wrap it in a def or a lambda"
        ) from None
    return {
        name: each
        for name, each in signature.parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def state_of(function: object) -> dict[str, tuple[str, torch.Tensor]]:
    """Return a module's floating-point parameters and buffers by their operands' names, each with its own name."""
    if not isinstance(function, torch.nn.Module):
        return {}
    state = {**dict(function.named_parameters()), **dict(function.named_buffers())}
    named: dict[str, tuple[str, torch.Tensor]] = {}
    for path, tensor in state.items():
        if tensor.is_floating_point():
            named[unused(_operand_name(path), named)] = (path, tensor)
    return named


def unused(name: str, taken: Collection[str]) -> str:
    """Return a name, with as many underscores after it as tell it from those that are taken."""
    while name in taken:
        name += "_"
    return name


def _operand_name(path: str) -> str:
    name = path.replace(".", "_")
    return name if name.isidentifier() and name not in LAUNCHER_NAMES else f"module_{name}"


def call_with_state(
    function: Callable[..., Any], tensors: Tensors, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call a function, or a module with its parameters and buffers taken from `tensors`."""
    if not isinstance(function, torch.nn.Module):
        return function(*args, **kwargs)
    state = {path: tensors[name] for name, (path, _) in state_of(function).items()}
    attributes = [(vars(module), dict(vars(module))) for module in function.modules()]
    try:
        return torch.func.functional_call(function, state, tuple(args), dict(kwargs))
    finally:
        # A module may have cached a tensor for later calls, and a traced tensor holds no data.
        for now, before in attributes:
            now.clear()
            now.update(before)


def named_results(returned: object, names: Sequence[str] = (), inputs: Collection[str] = ()) -> dict[str, torch.Tensor]:
    """Name the tensors that a function returns: by `names`, by a dict's keys, or else y, or y0, y1 and so on."""
    leaves = torch.utils._pytree.tree_leaves(returned)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    if not tensors:
        raise DeclarationError(f"the reference must return a tensor, or several, and not {type(returned).__name__}")
    if isinstance(returned, Mapping) and len(returned) == len(tensors) and set(names) <= set(returned):
        return {name: returned[name] for name in names or returned}
    if names and len(names) != len(tensors):
        raise DeclarationError(f"out names {len(names)} tensors, and the reference returns {len(tensors)}")
    suffixes = [""] if len(tensors) == 1 else range(len(tensors))
    defaults = [[f"{stem}{suffix}" for suffix in suffixes] for stem in _DEFAULT_OUTPUTS]
    default = next((each for each in defaults if set(each).isdisjoint(inputs)), defaults[0])
    return dict(zip(names or default, tensors, strict=True))


def name_of(function: object) -> str:
    inner = function.func if isinstance(function, functools.partial) else function
    # Every autograd Function is called through a method named apply.
    if isinstance(owner := getattr(inner, "__self__", None), type):
        inner = owner
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def file_of(function: object) -> Path | None:
    """Return the file that defines a function or a module's class, unless that is one of PyTorch's."""
    inner = function.func if isinstance(function, functools.partial) else function
    try:
        file = Path(inspect.getfile(type(inner) if isinstance(inner, torch.nn.Module) else inner)).resolve()  # type: ignore[arg-type]
    except (TypeError, OSError):
        return None
    return file if file.is_file() and not file.is_relative_to(Path(torch.__file__).resolve().parent) else None
