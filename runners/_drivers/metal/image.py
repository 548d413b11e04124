"""A Metal source, compiled by the system, and the pipelines of its kernels."""

import ast
import hashlib
from collections.abc import Sequence
from typing import Any

import Metal
import objc

from kernelgate.runners._api.arguments import number_bytes
from kernelgate.runners._api.device import (
    Argument,
    Function,
    Geometry,
    Image,
    Local,
    Parameter,
    ParameterKind,
    Pointer,
    Resources,
)
from kernelgate.runners._api.limits import round_up
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._drivers.metal.memory import MetalBlock
from kernelgate.runners._drivers.metal.queue import Queue
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._sources.metal import MetalText, flattened, without_constants
from kernelgate.runners._sources.sources import Source

_SCALARS: dict[int, tuple[ParameterKind, int]] = {
    Metal.MTLDataTypeChar: ("signed", 1),
    Metal.MTLDataTypeShort: ("signed", 2),
    Metal.MTLDataTypeInt: ("signed", 4),
    Metal.MTLDataTypeLong: ("signed", 8),
    Metal.MTLDataTypeUChar: ("unsigned", 1),
    Metal.MTLDataTypeUShort: ("unsigned", 2),
    Metal.MTLDataTypeUInt: ("unsigned", 4),
    Metal.MTLDataTypeULong: ("unsigned", 8),
    Metal.MTLDataTypeHalf: ("float", 2),
    Metal.MTLDataTypeFloat: ("float", 4),
    Metal.MTLDataTypeBFloat: ("bfloat", 2),
    Metal.MTLDataTypeBool: ("bool", 1),
}
_THREADGROUP_UNIT_BYTES = 16
_MOST_INLINE_BYTES = 4096

# PyObjC does not know which way these pointers go. Its numbers count the object and the selector too.
_OUT = {"type": b"^@", "type_modifier": b"o"}
objc.registerMetaDataForSelector(
    b"NSObject",
    b"newComputePipelineStateWithFunction:options:reflection:error:",
    {"retval": {"already_retained": True}, "arguments": {4: _OUT, 5: _OUT}},
)
objc.registerMetaDataForSelector(
    b"MTLFunctionConstantValues",
    b"setConstantValue:type:atIndex:",
    {"arguments": {2: {"type": b"^v", "type_modifier": b"n", "c_array_of_variable_length": True}}},
)


class MetalImage(Image):
    def __init__(self, device: Any, queue: Queue, source: Source, language: str) -> None:
        self._device, self._queue, self._file = device, queue, source.path.name
        whole = flattened(source, language)
        self._library, error = device.newLibraryWithSource_options_error_(whole.text, _compile_options(whole), None)
        # A warning comes as an error too, but with a library.
        if self._library is None:
            raise CompileError(self._file, _described(error))
        # Metal does not hand its machine code out, so this is of all that its compiler was given.
        self.digests = {"": hashlib.sha256(repr(whole).encode()).hexdigest()}

    def names(self) -> list[str]:
        return sorted(map(str, self._library.functionNames()))

    def listed_name(self, function: Function) -> str:
        return without_constants(function.name)

    def function(self, name: str) -> Function | None:
        plain = without_constants(name)
        if plain not in self.names():
            return None
        function = self._library.newFunctionWithName_(plain)
        if function.functionType() != Metal.MTLFunctionTypeKernel:
            raise KernelFaultError("bad-launch", f"{plain} is not a kernel")
        constants = function.functionConstantsDictionary()
        if constants or name != plain:
            values = _constant_values(name, {str(key): constants[key] for key in constants or ()})
            function, error = self._library.newFunctionWithName_constantValues_error_(plain, values, None)
            if function is None:
                raise CompileError(f"{name} of {self._file}", _described(error))
        reflected = Metal.MTLPipelineOptionArgumentInfo | Metal.MTLPipelineOptionBufferTypeInfo
        create = self._device.newComputePipelineStateWithFunction_options_reflection_error_
        pipeline, reflection, error = create(function, reflected, None, None)
        if pipeline is None:
            raise CompileError(f"{name} of {self._file}", _described(error))
        return MetalFunction(self._queue, name, pipeline, reflection.bindings())


class MetalFunction(Function):
    """A pipeline. It takes its buffers in the order of their indices, and then its threadgroup memory."""

    def __init__(self, queue: Queue, name: str, pipeline: Any, bindings: Sequence[Any]) -> None:
        self.name, self._queue, self._pipeline = name, queue, pipeline
        ordered = sorted(bindings, key=lambda each: (each.type() != Metal.MTLBindingTypeBuffer, each.index()))
        self._indices = [each.index() for each in ordered]
        self.parameters = [_parameter(name, each) for each in ordered]
        self.resources = Resources(
            max_threads=pipeline.maxTotalThreadsPerThreadgroup(),
            shared_bytes=pipeline.staticThreadgroupMemoryLength(),
            spill_bytes=0,
        )

    def launch(self, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        if any(isinstance(each, bytes) and len(each) > _MOST_INLINE_BYTES for each in arguments):
            advice = f"Metal takes {_MOST_INLINE_BYTES} bytes by value, so pass a larger struct through pack="
            raise KernelFaultError("bad-launch", f"{self.name}: {advice}")
        encoder = self._queue.encoder()
        encoder.setComputePipelineState_(self._pipeline)
        for index, argument in zip(self._indices, arguments, strict=True):
            if isinstance(argument, Local):
                encoder.setThreadgroupMemoryLength_atIndex_(round_up(argument.nbytes, _THREADGROUP_UNIT_BYTES), index)
            elif isinstance(argument, bytes):
                encoder.setBytes_length_atIndex_(argument, len(argument), index)
            elif isinstance(argument, Pointer) and isinstance(block := argument.block, MetalBlock):
                encoder.setBuffer_offset_atIndex_(block.buffer, block.before + argument.offset, index)
            else:
                encoder.setBuffer_offset_atIndex_(None, 0, index)
        encoder.dispatchThreadgroups_threadsPerThreadgroup_(geometry.groups, geometry.threads)


def _parameter(function: str, binding: Any) -> Parameter:
    name = str(binding.name())
    if binding.type() == Metal.MTLBindingTypeThreadgroupMemory:
        return Parameter(name, "local", 8)
    if binding.type() != Metal.MTLBindingTypeBuffer:
        raise KernelFaultError("bad-launch", f"{function} takes {name}, which is no buffer or threadgroup memory")
    if binding.access() != Metal.MTLBindingAccessReadOnly:
        return Parameter(name, "pointer", 8)
    # Metal does not tell `constant int&` from `const device int*`.
    kind, _ = _SCALARS.get(binding.bufferDataType(), ("struct", 0))
    return Parameter(name, kind, binding.bufferDataSize(), takes_pointer=True)


def _constant_values(name: str, declared: dict[str, Any]) -> Any:
    """Read the function constants in a name such as `norm(has_bias=True, width=4)`."""
    try:
        call = ast.parse(f"f{name[name.index('(') :]}" if "(" in name else "f()", mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError
        given = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError):
        raise KernelFaultError("bad-launch", f"{name}: write its function constants as in norm(width=4)") from None
    if missing := [key for key, constant in declared.items() if constant.required() and key not in given]:
        example = f'image["{without_constants(name)}({missing[0]}=...)"]'
        raise KernelFaultError(
            "bad-launch", f"{name} needs the function constants {', '.join(missing)}, as in {example}"
        )
    values = Metal.MTLFunctionConstantValues.new()
    for key, value in given.items():
        try:
            if key not in declared:
                raise ValueError(f"it has only {', '.join(declared) or 'none'}")
            if declared[key].type() not in _SCALARS or not isinstance(value, int | float):
                raise ValueError("it must be a scalar, and take a number")
            data = number_bytes(Parameter(key, *_SCALARS[declared[key].type()]), value)
        except ValueError as error:
            raise KernelFaultError("bad-launch", f"{name}, function constant {key}: {error}") from None
        values.setConstantValue_type_atIndex_(data, declared[key].type(), declared[key].index())
    return values


def _compile_options(whole: MetalText) -> Any:
    options = Metal.MTLCompileOptions.new()
    major, minor = map(int, whole.language.split("."))
    options.setLanguageVersion_(major << 16 | minor)
    # Metal's default is fast math, which assumes that no value is NaN.
    if not hasattr(options, "setMathMode_"):
        options.setFastMathEnabled_(whole.has_fast_math)
    elif whole.has_fast_math:
        options.setMathMode_(Metal.MTLMathModeFast)
        options.setMathFloatingPointFunctions_(Metal.MTLMathFloatingPointFunctionsFast)
    else:
        options.setMathMode_(Metal.MTLMathModeSafe)
        options.setMathFloatingPointFunctions_(Metal.MTLMathFloatingPointFunctionsPrecise)
    return options


def _described(error: Any) -> str:
    return "Metal gives no reason" if error is None else str(error.localizedDescription())
