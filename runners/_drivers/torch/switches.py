"""PyTorch's global switches: find them, give each kernel its own, and describe them for the receipt."""

import contextlib
import copy
import enum
import functools
import operator
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch.utils import _config_module, _device, _python_dispatch
from torch.utils._config_module import ConfigModule

from kernelgate.runners._drivers.torch.process import environment

Values = dict[str, Any]

_C: Any = torch._C
_UNSET = getattr(_config_module, "_UNSET_SENTINEL", object())
_FLUSH, _INFERENCE, _ENVIRONMENT = "flush_denormal", "inference_mode", "environment"
# These have a getter and a setter too, but are a call's own business, or cannot be set twice.
_NOT_SWITCHES = re.compile(r"thread_name|tracing_state|graph_exec_group|num_interop_threads|autocast_(?!cache).*")
# A receipt always has these, and any other only if it was changed.
_ALWAYS_SHOWN = re.compile(
    r"(float32_matmul_precision|sdp_use_(flash|mem_efficient|math|cudnn)|deterministic_algorithms|default_dtype"
    r"|cudnn_(enabled|benchmark|deterministic|allow_tf32)|mkldnn_enabled|(cuda|mkldnn)_(matmul|conv)_fp32_precision"
    rf"|{_FLUSH})"
)
_REDUCTIONS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
# The variables of PyTorch and its libraries. Any other's value may be a secret.
_LIBRARY_VARIABLES = re.compile(
    r"(?!.*(TOKEN|KEY|SECRET|PASSWORD|VERSION|_PATH|_HOME|_DIR))"
    r"(TORCH(INDUCTOR|DYNAMO)?|PYTORCH|ATEN|TRITON|CUBLAS(LT)?|CUDNN|NVIDIA_TF32|ONEDNN|DNNL|MKL|MIOPEN|HIPBLASLT)_.*"
)
_ATEN_KERNEL = re.compile(r"aten/.*/(CPU|CUDA|XPU|MPS|Autograd(CPU|CUDA|XPU|MPS)?|Composite\w+|)")


class _Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def read(self) -> Any:
        try:
            return self.get()
        except RuntimeError:
            return _UNTOLD  # The older getters of TF32 refuse to answer once the newer setters have been used.


_UNTOLD = "mixed"


def _pairs_by_name() -> Iterator[tuple[str, _Switch]]:
    """Find each getter in `torch._C` that has a setter of the same name, so that a new release's are found too."""
    for getter in dir(_C):
        if match := re.fullmatch(r"(_?(?:cuda_|jit_)?)(?:get|is)_(\w+)", getter):
            prefix, name = match.groups()
            if sdp := re.fullmatch(r"(\w+)_sdp_enabled", name):
                name = f"sdp_use_{sdp[1]}"
            setter = getattr(_C, f"{prefix}set_{name}", None) or getattr(_C, f"_set_{name}", None)
            # Asking CUDA for anything but cuDNN's settings may start its driver.
            if setter and not _NOT_SWITCHES.fullmatch(name) and ("cuda" not in prefix or "cudnn" in name):
                yield name, _Switch(getattr(_C, getter), partial(_call_setter, setter))


def _call_setter(setter: Callable[..., object], value: Any) -> None:
    setter(*value) if isinstance(value, tuple) else setter(value)


def _precisions() -> Iterator[tuple[str, _Switch]]:
    """Yield the newer settings of fp32's precision, each after those that it inherits from."""
    if hasattr(_C, "_get_fp32_precision_getter"):
        operations = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
        for key in [("generic", "all"), *operations]:
            getter, setter = partial(_C._get_fp32_precision_getter, *key), partial(_C._set_fp32_precision_setter, *key)
            yield "{}_{}_fp32_precision".format(*key), _Switch(getter, setter)


def _others() -> Iterator[tuple[str, _Switch]]:
    """Yield the switches whose names follow no rule."""
    yield "default_dtype", _Switch(torch.get_default_dtype, torch.set_default_dtype)
    yield _FLUSH, _Switch(_flushes, torch.set_flush_denormal)
    yield (
        "deterministic_algorithms",
        _Switch(
            _C._get_deterministic_algorithms,
            lambda on: _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only()),
        ),
    )
    yield (
        "deterministic_warn_only",
        _Switch(
            _C._get_deterministic_algorithms_warn_only,
            lambda on: _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=on),
        ),
    )
    for kind in ("cpu", "cuda", "xpu", "mps"):
        enabled = _Switch(partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind))
        yield f"autocast_{kind}", enabled
        dtype = _Switch(partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind))
        yield f"autocast_{kind}_dtype", dtype
    # Casts of weights are cached until this is 0 again.
    yield "_autocast_depth", _Switch(_autocast_depth, _set_autocast_depth)
    yield (
        "function_modes",
        _stack(
            _C._len_torch_function_stack,
            _C._get_function_stack_at,
            _C._pop_torch_function_stack,
            _C._push_on_torch_function_stack,
        ),
    )
    yield (
        "dispatch_modes",
        _stack(
            _C._len_torch_dispatch_stack,
            _C._get_dispatch_stack_at,
            lambda: _C._pop_torch_dispatch_stack(None),
            _C._push_on_torch_dispatch_stack,
        ),
    )
    # The default device is a function mode. These are what Python notes beside the two stacks.
    yield "default_device", _attribute(_device, "CURRENT_DEVICE")
    yield "_device_context", _attribute(torch._GLOBAL_DEVICE_CONTEXT, "device_context")
    yield from ((name, _attribute(_python_dispatch, name)) for name in vars(_python_dispatch) if name[:7] == "_is_in_")
    yield "mha_fastpath", _attribute(torch.backends.mha, "_is_fastpath_enabled")
    if hasattr(_C, "_cuda_tunableop_is_enabled"):
        yield "tunable_ops", _Switch(_C._cuda_tunableop_is_enabled, _C._cuda_tunableop_enable)
    yield "stance", _Switch(_stance, _set_stance)
    yield _ENVIRONMENT, _Switch(_environment, _set_environment)


def _flushes() -> bool:
    return sys.float_info.min / 2 == 0


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _set_autocast_depth(depth: int) -> None:
    while (now := _autocast_depth()) != depth:
        torch.autocast_increment_nesting() if now < depth else torch.autocast_decrement_nesting()
    torch.clear_autocast_cache()


def _stack(size: Callable[[], int], at: Callable[[int], Any], pop: Callable[[], Any], push: Any) -> _Switch:
    def replace(modes: list[Any]) -> None:
        for _ in range(size()):
            pop()
        for mode in modes:
            push(mode)

    return _Switch(lambda: [at(index) for index in range(size())], replace)


def _attribute(owner: object, name: str) -> _Switch:
    return _Switch(partial(getattr, owner, name, None), partial(setattr, owner, name))


def _stance() -> Values:
    """Return what `torch.compiler.set_stance` has changed."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return (
        {name: value for name, value in vars(stance).items() if value not in (None, False, "default")} if stance else {}
    )


def _set_stance(fields: Values) -> None:
    frames: Any = sys.modules["torch._dynamo.eval_frame"]
    frames._stance = frames.DynamoStance(**fields)


def _environment() -> dict[str, str]:
    # Decoding them all would take longer than most launches.
    return _decoded(tuple(os.environ._data.items()))  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4)
def _decoded(encoded: object) -> dict[str, str]:
    return environment()


def _set_environment(wanted: Mapping[str, str]) -> None:
    now = _environment()
    for name in now.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if now.get(name) != value})


def _find_switches() -> dict[str, _Switch]:
    """Return the switches that this build has, in the order in which to set them."""
    found = dict(_pairs_by_name())
    # It sets several of the others.
    first = {"float32_matmul_precision": found.pop("float32_matmul_precision")}
    switches = first | found | dict(_precisions()) | dict(_others())
    for name, switch in list(switches.items()):
        try:
            switch.read()
        except TypeError:  # It takes an argument, such as a tensor.
            del switches[name]
    return switches


_SWITCHES = _find_switches()
_GETTERS = {name: switch.get for name, switch in _SWITCHES.items()} | {_INFERENCE: torch.is_inference_mode_enabled}


def _read() -> Values:
    try:
        # This runs twice at each launch.
        return dict(zip(_GETTERS, map(operator.call, _GETTERS.values()), strict=True))
    except RuntimeError:
        return {name: each.read() for name, each in _SWITCHES.items()} | {_INFERENCE: _GETTERS[_INFERENCE]()}


def _write(wanted: Values) -> None:
    """Set each switch that differs. It is read only now, since setting one may change those after it."""
    for name, switch in _SWITCHES.items():
        if wanted[name] is not _UNTOLD and switch.read() != wanted[name]:
            switch.set(wanted[name])


def _configs() -> Iterator[tuple[str, Any]]:
    """Yield each loaded module of settings, such as `torch._inductor.config`."""
    modules = list(sys.modules.items())
    return ((name, module) for name, module in modules if name[:6] == "torch." and isinstance(module, ConfigModule))


def _config_default(module: Any, key: str) -> Any:
    entry = module._config[key]
    if not hasattr(entry, "default"):
        return module._default[key]  # PyTorch 2.5.
    from_environment = (getattr(entry, name, None) for name in ("env_value_force", "env_value_default"))
    return next((value for value in from_environment if isinstance(value, bool | str)), entry.default)


def _may_be_set(entry: Any) -> bool:
    """Rule out most of the thousand settings without reading them. PyTorch 2.5 does not tell."""
    override = getattr(entry, "user_override", None)
    return (override.get() if isinstance(override, ContextVar) else override) is not _UNSET


def _read_configs() -> Values:
    """Return the settings that differ from their defaults, by their full names."""
    changed = {}
    with warnings.catch_warnings(action="ignore"):
        for name, module in _configs():
            for key, entry in module._config.items():
                if _may_be_set(entry) and not (getattr(entry, "alias", None) or getattr(entry, "hide", False)):
                    value = getattr(module, key)
                    if value != _config_default(module, key):
                        changed[f"{name}.{key}"] = _own_copy(value)
    return changed


def _write_configs(wanted: Values) -> None:
    now = _read_configs()
    with warnings.catch_warnings(action="ignore"):
        for name, module in _configs():
            for full_name in now.keys() | wanted.keys():
                if (key := full_name.removeprefix(f"{name}.")) in module._config:
                    setattr(module, key, _own_copy(wanted.get(full_name, _config_default(module, key))))


def _own_copy(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set) else value


def _functions() -> Iterator[tuple[str, Any]]:
    """Yield the members of the namespaces that projects patch."""
    for prefix, owner in (("torch", torch), ("torch.Tensor", torch.Tensor), ("functional", torch.nn.functional)):
        yield from ((f"{prefix}.{name}", value) for name, value in list(vars(owner).items()) if callable(value))


def _patches() -> Values:
    """Name the functions and ATen kernels that have been replaced. We cannot undo that, but a new process does."""
    names = []
    for name, value in _functions():
        is_new = name not in _FUNCTIONS and not hasattr(_C.TensorBase, name.removeprefix("torch.Tensor."))
        file = getattr(getattr(value, "__code__", None), "co_filename", "")
        # Dynamo patches a few itself.
        if not is_new and value is not _FUNCTIONS.get(name) and not file.startswith(torch.__path__[0] + os.sep):
            names.append(name)
    names += filter(_ATEN_KERNEL.fullmatch, torch.library._impls - _KERNELS)
    return dict.fromkeys(names, "replaced")


_AT_IMPORT = _read()
_FUNCTIONS, _KERNELS = dict(_functions()), set(torch.library._impls)
# Whether the project flushes subnormals, while `keeping_subnormals` hides that.
_flushing_set_aside = False


def changed_since_import() -> Values:
    """Return the switches and settings that are not as PyTorch's import left them."""
    changed = {name: value for name, value in _read().items() if name != _ENVIRONMENT and value != _AT_IMPORT[name]}
    return changed | _read_configs() | _patches()


@contextlib.contextmanager
def keeping_subnormals() -> Iterator[None]:
    """Stop flushing subnormals, except in the code of kernels."""
    global _flushing_set_aside
    _flushing_set_aside = _flushes()
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(_flushing_set_aside)
        _flushing_set_aside = False


@contextlib.contextmanager
def undone() -> Iterator[None]:
    """Undo what a block does to the switches."""
    switches = Switches()
    try:
        with switches.applied():
            yield
    finally:
        switches.release()


class Switches:
    """One kernel's switches. They start as the project's, and hold only while that kernel's code runs."""

    #: The compilers' settings are too many to swap at each launch, and we use none. They stay until `release`.
    _has_configs: ClassVar["Switches | None"] = None

    def __init__(self) -> None:
        if Switches._has_configs is not None:
            Switches._has_configs.release()
        self._project = _read()
        self._project[_FLUSH] |= _flushing_set_aside
        self._values = self._project
        self._project_configs = self._configs = self._outer_configs = _read_configs()
        self._ever_changed: set[str] = set()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Set the switches, and afterwards keep what the block made of them and put the former ones back."""
        self._take_configs()
        # Inference mode has no setter. Leaving this guard also ends one that the block left entered.
        with _C._InferenceMode(self._values[_INFERENCE]):
            # The guard itself puts back what it has changed.
            if (outer := _read()) != self._values:
                _write(self._values)
            try:
                yield
            finally:
                if (left := _read()) != self._values:
                    self._ever_changed |= _differences(self._values, left)
                    self._values = left
                if left != outer:
                    _write(outer)

    def release(self) -> None:
        """Put the compilers' settings back too."""
        if Switches._has_configs is self:
            self._note_configs()
            if self._configs != self._outer_configs:
                _write_configs(self._outer_configs)
            Switches._has_configs = None

    def changed(self) -> set[str]:
        """Return the name of each switch and variable that this kernel's code has changed."""
        self._note_configs()
        return self._ever_changed

    @property
    def cannot_be_undone(self) -> bool:
        """Whether a change lives on: a library reads its variable once, and new threads inherit flushing."""
        return any(name == _FLUSH or _LIBRARY_VARIABLES.fullmatch(name) for name in self._ever_changed)

    def describe(self) -> Values:
        """Return the switches as JSON. Those that are seldom changed are under "others", if they were."""
        with self.applied():
            matmul = torch.backends.cuda.matmul
            shown: Values = {name: bool(getattr(matmul, name)) for name in _REDUCTIONS if hasattr(matmul, name)}
        self.release()
        values = dict(self._values)
        variables = values.pop(_ENVIRONMENT)
        shown |= {name: _plain(value) for name, value in values.items() if _ALWAYS_SHOWN.fullmatch(name)}
        if shown["float32_matmul_precision"] == _UNTOLD and shown["cuda_matmul_fp32_precision"] == "tf32":
            shown["float32_matmul_precision"] = "high"
        others = {
            name: _plain(value)
            for name, value in (values | self._configs).items()
            if name not in shown and name[0] != "_" and (name in self._configs or value != _AT_IMPORT[name])
        }
        others |= dict.fromkeys(_differences(_AT_IMPORT[_ENVIRONMENT], variables) & self._ever_changed, "changed")
        others |= {name: value for name, value in variables.items() if _LIBRARY_VARIABLES.fullmatch(name)}
        return shown | {"others": dict(sorted((others | _patches()).items()))}

    def _take_configs(self) -> None:
        if Switches._has_configs is not self:
            if Switches._has_configs is not None:
                Switches._has_configs.release()
            self._outer_configs = _read_configs()
            if self._configs != self._outer_configs:
                _write_configs(self._configs)
            Switches._has_configs = self

    def _note_configs(self) -> None:
        if Switches._has_configs is self:
            self._configs = _read_configs()
            self._ever_changed |= _differences(self._project_configs, self._configs)


def _differences(old: Values, new: Values) -> set[str]:
    names = {name for name in old.keys() | new.keys() if name not in old or name not in new or old[name] != new[name]}
    if _ENVIRONMENT in names:
        return names - {_ENVIRONMENT} | _differences(old[_ENVIRONMENT], new[_ENVIRONMENT])
    return names


def _plain(value: Any) -> Any:
    """Turn a value into JSON that is the same in every run."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int | float):
        return value if abs(value) < 2**53 else str(value)
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    if isinstance(value, set | frozenset):
        return sorted(str(_plain(member)) for member in value)
    if isinstance(value, torch.dtype | torch.device | enum.Enum) or hasattr(value, "__members__"):
        return str(value)
    return getattr(value, "__qualname__", type(value).__qualname__)
