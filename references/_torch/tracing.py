"""Trace a PyTorch function at one shape, on tensors that hold no data, into a formula's graph."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from kernelgate.references._formats import BF16, F16, Format
from kernelgate.references._formula.graph import Node
from kernelgate.references._torch.placeholders import CPU, Placeholders, without_shape_errors_logged
from kernelgate.references._torch.rules import casts, indexing, moving, windows  # noqa: F401 (They register their rules.)
from kernelgate.references._torch.rules.context import ELEMENTWISE, RULES, Call, Notes
from kernelgate.references._torch.rules.elementwise import OF_BOOLS, OF_INTEGERS
from kernelgate.references._torch.storage import Layout, Storage
from kernelgate.references._torch.values import UntraceableError, Value, dims_of

_ROUNDINGS = {torch.float16: F16, torch.bfloat16: BF16}
# They say where and how a result is stored, which its traced tensor shows.
_STORAGE_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
_PASS_IN, _NO_DROPOUT = "pass them in", "turn dropout off, as with eval() or p=0"
_DEVICE = torch.ops.prim.device.default
_CASTS = ("_to_copy", "convert_element_type")
_PLAIN = (int, float, bool, type(None))
_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent), contextlib.__file__)


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """Builds a node for each ATen op that runs within `tracing`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled within `tracing`, so each op need not turn Dynamo off.

    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self.notes = notes
        self._placeholders = Placeholders()
        #: By the address of PyTorch's storage. The tensor keeps that alive, so that the address is not used again.
        self._storages: dict[int, tuple[Storage, torch.Tensor]] = {}
        self._captured: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        #: Whether a tensor had no elements, as a slice past the end has.
        self.has_seen_empty = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace what runs, in its plain form: no fused back end, and no compiler."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            sdpa_kernel(SDPBackend.MATH),
            without_shape_errors_logged(),
            self._placeholders.mode,
            self,
        ):
            yield

    def input(self, name: str, shape: Sequence[int], format: Format) -> torch.Tensor:
        """Return the tensor of an operand."""
        tensor = self._empty(shape, casts.torch_type(format))
        self._keep(tensor, Value(Node("input", dims=dims_of(shape), operand=name), tuple(shape)), is_rounded=True)
        return tensor

    def result(self, tensor: torch.Tensor) -> Value:
        """Return what a tensor holds, before it is rounded for its store."""
        tensor = self._traced(tensor)
        return self._storage(tensor).read(_layout(tensor))

    def __torch_dispatch__(
        self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if op is _DEVICE:
            return args[0].fake_device
        kwargs = dict(kwargs or {})
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs |= {"device": CPU, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
        args, kwargs = _each(self._traced, (args, kwargs))
        name = op.overloadpacket.__name__
        try:
            return self._dispatch(op, name if name.endswith("__") else name.removesuffix("_"), args, dict(kwargs))
        except UntraceableError as error:
            if not hasattr(error, "__notes__"):
                error.add_note(_users_line())
            raise

    def _dispatch(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "lift_fresh":
            return args[0]
        if op.is_view and op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            # Such as `to` and `reshape`, which may also copy.
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            result = self._placeholders.view(op, args, kwargs)
            if any(each.dtype != args[0].dtype for each in tree_leaves(result)):
                raise UntraceableError("views a tensor's bits as another type")
            return result
        if name == "_local_scalar_dense":
            return self._number(args[0])
        if name == "native_dropout" and (args[2] is False or args[1] == 0):
            with self:
                return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise UntraceableError(f"draws random numbers with {name}; {_PASS_IN if 'rand' in name else _NO_DROPOUT}")
        if name in indexing.PUTS and any(each is not None and each.dtype == torch.bool for each in args[1]):
            return self._put_by_mask(op, *args)
        if name == "index" and any(each is not None and each.dtype == torch.bool for each in args[1]):
            raise UntraceableError("indexes with a mask, so a shape depends on values; use torch.where")
        if name in ELEMENTWISE or name in RULES or name in moving.COPYING or name in (*_CASTS, "copy"):
            return self._apply(op, name, args, kwargs)
        with self:
            if op in decomposition_table:
                result = decomposition_table[op](*args, **kwargs)
            else:
                result = op.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise UntraceableError(f"calls {op.namespace}.{name}, for which there are no intervals")
        return result

    def _apply(self, op: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an op for its results' types and shapes, and give them the values that its rule builds."""
        results = self._placeholders.compute(op, args, kwargs)
        tensors = list(results) if isinstance(results, tuple | list) else [results]
        first = next(tensor for tensor in tensors if tensor is not None)
        is_copy = name in _CASTS and args[0].dtype == first.dtype
        only_moves = is_copy or name in moving.COPYING | moving.MOVING
        sources = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        only_moves &= all(each.dtype == first.dtype for each in sources)
        if first.numel() == 0:
            self.has_seen_empty = True
            values: Any = [Value.of(0, tensor.shape) for tensor in tensors if tensor is not None]
        else:
            positional, named = _each(lambda each: self._argument(each, only_moves), _bound(op, args, kwargs))
            values = self._build(op, name, first, positional, named, sources)
        is_rounded = only_moves and all(self._storage(each).is_rounded for each in sources)
        for tensor, value in zip(tensors, values if isinstance(values, tuple | list) else [values], strict=False):
            if tensor is not None:
                # A batch norm that does not train returns its statistics empty.
                shaped = value.reshape(*tensor.shape) if tensor.numel() else Value.of(0, tensor.shape)
                self._keep(tensor, shaped, is_rounded=is_rounded)
        return results

    def _build(
        self,
        op: Any,
        name: str,
        result: torch.Tensor,
        positional: list[Any],
        named: dict[str, Any],
        sources: Sequence[torch.Tensor],
    ) -> Any:
        dtype, shape = result.dtype, tuple(result.shape)
        call = Call(self.notes, shape, torch.finfo(dtype).smallest_normal if dtype.is_floating_point else 0.0)
        if name in (*_CASTS, "copy"):
            at = 1 if name == "copy" else 0
            return Value.of(casts.converted(positional[at].node, sources[at].dtype, dtype), shape)
        if name in moving.COPYING:
            return moving.copied(op, call, *positional)
        if name in RULES:
            return RULES[name](call, *positional, **named)
        rules = OF_BOOLS if dtype == torch.bool else {} if dtype.is_floating_point else OF_INTEGERS
        terms = [each.node if isinstance(each, Value) else each for each in positional]
        node = rules.get(name, ELEMENTWISE[name])(*terms, **named)
        return Value.of(casts.within_type(node, dtype, name), shape)

    def _put_by_mask(
        self, op: Any, x: torch.Tensor, indexes: Sequence[Any], value: torch.Tensor, adds: bool = False, *_: Any
    ) -> Any:
        *skipped, mask = indexes
        if value.numel() != 1 or any(each is not None for each in skipped):
            raise UntraceableError(
                "assigns several values by a mask, so their places depend on values; use torch.where"
            )
        with self:
            mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim))
            result = torch.where(mask, x + value.reshape(()) if adds else value.reshape(()), x)
            return x.copy_(result) if op._schema.is_mutable else result

    def _number(self, tensor: torch.Tensor) -> Any:
        """Return a tensor's one value, if it is a number that the function itself wrote."""
        node = self.result(tensor).node
        while node.kind == "move":
            node = node.args[0]
        if node.literal is not None and node.literal.array.size == 1:
            return _as_python(node.literal.array.item(), tensor.dtype)
        if node.kind == "constant":
            return _as_python(node.detail, tensor.dtype)
        raise UntraceableError("reads a tensor's value in Python, as `if` and item() do; use torch.where")

    def _argument(self, argument: Any, only_moves: bool) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        storage = self._storage(argument)
        return (storage.read if only_moves else storage.load)(_layout(argument))

    def _traced(self, argument: Any) -> Any:
        """Turn a tensor that the function brought along, such as a table, into a traced one that holds its numbers."""
        if type(argument) in _PLAIN:
            return argument
        if isinstance(argument, FakeTensor) and argument.fake_mode is not self._placeholders.mode:
            raise UntraceableError("keeps a tensor from one call to the next; make it once outside, or pass it in")
        if not isinstance(argument, torch.Tensor) or isinstance(argument, FakeTensor):
            return argument
        if id(argument) not in self._captured:
            with _disable_current_modes():
                plain = (
                    argument.detach().to(CPU, torch.float64 if argument.is_floating_point() else torch.int64).numpy()
                )
            tensor = self._empty(argument.shape, argument.dtype)
            self._keep(tensor, Value.literal(plain.copy()), is_rounded=True)
            self._captured[id(argument)] = (tensor, argument)
        return self._captured[id(argument)][0]

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with _disable_current_modes(), self._placeholders.mode:
            return torch.empty(tuple(shape), dtype=dtype, device=CPU)

    def _storage(self, tensor: torch.Tensor) -> Storage:
        return self._storages[tensor.untyped_storage()._cdata][0]

    def _keep(self, tensor: torch.Tensor, value: Value, *, is_rounded: bool) -> None:
        """Record what a new tensor holds, or what an op wrote in place."""
        if tensor.is_complex():
            raise UntraceableError("computes with complex numbers")
        key, layout = tensor.untyped_storage()._cdata, _layout(tensor)
        if key in self._storages:
            self._storage(tensor).write(layout, value, is_rounded=is_rounded)
        elif layout.is_whole(value.size) or not value.size:
            self._storages[key] = (Storage(value, layout, _ROUNDINGS.get(tensor.dtype), is_rounded=is_rounded), tensor)
        else:
            raise UntraceableError("allocates a tensor with gaps between its elements")


def _each(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to an op's arguments, as `tree_map` does in five times as long."""
    if isinstance(tree, dict):
        return {key: _each(function, each) for key, each in tree.items()}
    return [_each(function, each) for each in tree] if isinstance(tree, list | tuple) else function(tree)


def _layout(tensor: torch.Tensor) -> Layout:
    # The stride of a dimension of size 1 means nothing, and must not tell equal layouts apart.
    strides = tuple(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return Layout(tuple(tensor.shape), strides, int(tensor.storage_offset()))


def _bound(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Return all of an op's positional arguments, defaults included, and the named ones that affect its values."""
    positional = list(args)
    for argument in op._schema.arguments[len(args) :]:
        if not argument.kwarg_only:
            positional.append(kwargs.get(argument.name, argument.default_value))
    by_name = {each.name for each in op._schema.arguments if each.kwarg_only and not each.is_out} - _STORAGE_OPTIONS
    named = {name: value for name, value in kwargs.items() if name in by_name}
    return [int(each) if isinstance(each, bool) else each for each in positional], named


def _as_python(number: float, dtype: torch.dtype) -> float:
    return bool(number) if dtype == torch.bool else float(number) if dtype.is_floating_point else int(number)


def _users_line() -> str:
    """Say where the innermost code that is neither PyTorch's nor ours is."""
    for frame in reversed(traceback.extract_stack()):
        if frame.name == "grad" and frame.filename.startswith(_NOT_THE_USERS):
            return "in its gradient"
        if not frame.filename.startswith(_NOT_THE_USERS):
            return f"at {Path(frame.filename).name}:{frame.lineno}"
    return ""
