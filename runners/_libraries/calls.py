"""The `lib` that a launcher receives."""

import ast
import ctypes
import inspect
import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np

from kernelgate.runners._api.device import Address
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._libraries import values
from kernelgate.runners._libraries.loading import Library
from kernelgate.runners._libraries.lookup import Callee, find
from kernelgate.runners._libraries.prototypes import UNKNOWN

_MOST_LISTED = 12


class Lib:
    """`lib.NAME(arguments)`, or `lib["NAME"]` for a name that Python cannot spell."""

    # The attributes are private names, so that none hides a function of the library's.
    def __init__(self, find: Callable[[str], Callable[..., Any]]) -> None:
        self.__find = find
        self.__functions: dict[str, Callable[..., Any]] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, name: str) -> Any:
        if name not in self.__functions:
            self.__functions[name] = self.__find(name)
        return self.__functions[name]


@dataclass
class HostFunction:
    """The overloads of one name."""

    _name: str
    _overloads: Sequence[Callee]
    #: The ctypes type of the result, if the launcher has stated it.
    _result: Any = None

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            advice = f"pass typed values such as np.int32(n), and state a result as lib.{self._name}.returns(TYPE)(...)"
            raise _bad_call(f"{self._name} has no {name} to set, as a ctypes function has; {advice}")
        super().__setattr__(name, value)

    def returns(self, result: Any) -> "HostFunction":
        """State the type of the result, as a NumPy or ctypes type, where the library does not tell it."""
        is_ctypes = isinstance(result, type) and hasattr(result, "from_address")
        return replace(self, _result=result if is_ctypes else values.ctypes_type(np.dtype(result)))

    def __call__(self, *given: object) -> Any:
        callee, arguments = self._choose(given)
        result = callee.prototype.result
        try:
            result_type = self._result or values.result_type(result)
        except ValueError as error:
            raise _bad_call(f"{self._name}: {error}; call it as lib.{self._name}.returns(TYPE)(...)") from None
        function = ctypes.CFUNCTYPE(result_type, *map(type, arguments))(callee.address)
        with callee.library.pinning_loads():
            raw = function(*arguments)
        if self._result is None:
            return values.from_c(result, raw)
        return Address(raw or 0) if self._result is ctypes.c_void_p else raw

    def _choose(self, given: Sequence[object]) -> tuple[Callee, list[Any]]:
        """Return the one overload that takes these values, and them as its arguments."""
        counted = [each for each in self._overloads if each.prototype.takes(len(given))]
        if not counted:
            raise _bad_call(self._wrong_count(len(given)))
        fitting, faults = [], []
        for callee in counted:
            try:
                fitting.append((callee, self._arguments(callee, given)))
            except KernelFaultError as fault:
                faults.append(fault)
        if len(fitting) > 1:
            listing = _listing([callee for callee, _ in fitting])
            raise _bad_call(f"{self._name} stands for {len(fitting)} functions; write one of these\n{listing}")
        if not fitting:
            raise faults[0]
        return fitting[0]

    def _arguments(self, callee: Callee, given: Sequence[object]) -> list[Any]:
        known = callee.prototype.parameters or ()
        arguments, bare = [], []
        for index, value in enumerate(given):
            parameter = known[index] if index < len(known) else replace(UNKNOWN, name=f"#{index + 1}")
            try:
                arguments.append(values.to_c(parameter, value))
            except values.BareNumberError:
                bare.append(index)
            except ValueError as error:
                raise _bad_call(f"{self._name}, parameter {parameter.name}: {error}") from None
        if bare:
            which = ", ".join(str(index + 1) for index in bare)
            raise _bad_call(
                f"{callee.file.name} does not tell the type of argument {which} of {self._name}, so a bare number will "
                "not do\nbuild it with -g (not -g1 or -gsplit-dwarf), or give each number its C type, as in\n"
                f"    {_typed_call(self._name, given, bare)}"
            )
        return [each for each in arguments if each is not None]

    def _wrong_count(self, count: int) -> str:
        if len(self._overloads) > 1:
            return f"no overload of {self._name} takes {count} arguments; there are\n{_listing(self._overloads)}"
        prototype = self._overloads[0].prototype
        names = [parameter.name for parameter in prototype.parameters or ()]
        noun = "argument" if len(names) == 1 else "arguments"
        takes = f"{'at least ' if prototype.is_variadic else ''}{len(names)} {noun} ({', '.join(names)})"
        return f"{self._name} takes {takes}, but the launcher gave {count}"


def lib_of(library: Library) -> Lib:
    """Offer the functions that a built library exports."""
    return Lib(lambda name: HostFunction(name, find(library, name)))


def _bad_call(message: str) -> KernelFaultError:
    return KernelFaultError("bad-launch", message)


def _listing(callees: Sequence[Callee]) -> str:
    return "\n".join(f'    lib["{callee.declaration}"]' for callee in callees[:_MOST_LISTED])


def _typed_call(name: str, given: Sequence[object], bare: Sequence[int]) -> str:
    """Write the launcher's call again, with a type around each bare number."""
    function, texts = f"lib.{name}", [repr(each) if isinstance(each, int | float) else "..." for each in given]
    call = _call_in_launcher()
    if call and len(call.args) == len(given) and not any(isinstance(each, ast.Starred) for each in call.args):
        function, texts = ast.unparse(call.func), [ast.unparse(each) for each in call.args]
    for index in bare:
        value = given[index]
        example = "bool_" if isinstance(value, bool) else "int32" if isinstance(value, int) else "float32"
        texts[index] = f"np.{example}({texts[index]})"
    return f"{function}({', '.join(texts)})"


def _call_in_launcher() -> ast.Call | None:
    """Find the expression that is calling into this module, if its source can be read."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    if frame is None or (place := inspect.getframeinfo(frame, 0).positions) is None:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except SyntaxError:
        return None
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    end = (place.end_lineno, place.end_col_offset)
    return next((call for call in calls if (call.end_lineno, call.end_col_offset) == end), None)
