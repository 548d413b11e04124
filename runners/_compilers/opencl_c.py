"""OpenCL C and SPIR-V to a loaded program, with the parameter types of its kernels."""

import contextlib
import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from kernelgate.runners._api.device import Parameter
from kernelgate.runners._compilers.cache import Compiled, cached
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.headers import INTEL_VARIABLES, follow_macros
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._images import spirv
from kernelgate.runners._sources.mirror import compilable
from kernelgate.runners._sources.sources import Source

_INTEGER_SIZES = {"char": 1, "short": 2, "int": 4, "long": 8}
_SCALARS = {
    **{name: ("signed", size) for name, size in _INTEGER_SIZES.items()},
    **{sign + name: ("unsigned", size) for name, size in _INTEGER_SIZES.items() for sign in ("u", "unsigned ")},
    "half": ("float", 2),
    "float": ("float", 4),
    "double": ("float", 8),
}
_VECTOR = r"\b(u?(?:char|short|int|long)|half|float|double)(2|3|4|8|16)\b"
_BASE_ALIGNMENT = 128
# The environment variables that change what a driver builds.
_VARIABLES = (
    r"POCL_(?!\w*(THREAD|CACHE|DEBUG|COUNT|AFFINITY|DEVICES))\w+|(PYOPENCL|OCLGRIND|AMD_OCL)_(BUILD|LINK)_OPTIONS\w*"
    rf"|CLOVER_EXTRA_\w+|{INTEL_VARIABLES}"
)


class Built(NamedTuple):
    program: Any
    binary: bytes
    #: Each kernel's parameters.
    signatures: dict[str, list[Parameter]]


def build(queue: Any, source: Source, cache: Path) -> Built:
    """Compile an OpenCL C or SPIR-V file for a queue's device, through the cache, and load it."""
    source.learn_environment(_VARIABLES)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        return _from_source(queue, source, cache) if source.is_text else _from_spirv(queue, source, cache)


def load_binary(queue: Any, binary: bytes, name: str) -> Any:
    """Return the program of a binary that is already compiled. `name` is what messages call it."""
    try:
        return cl.Program(queue.context, [queue.device], [binary]).build()
    except cl.Error as error:
        raise KernelFaultError("compile-error", f"the driver cannot load {name}\n{error}") from None


def takes_spirv(device: Any) -> bool:
    try:
        return "SPIR-V" in device.il_version
    except cl.Error:
        return False


def compile_with_prelude(queue: Any, source: Source, prelude: str) -> None:
    """Compile a source with some text before it, only to see whether that raises `CompileError`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)
        _compile(queue, source, f"{prelude}#line 1\n{source.text}")


def _key(device: Any) -> tuple[str, str, str]:
    return device.name, device.version, device.driver_version


def _from_spirv(queue: Any, source: Source, cache: Path) -> Built:
    name = source.path.name
    signatures = spirv.signatures(source.data, name)

    def compile() -> Compiled:
        try:
            program = cl.Program(queue.context, source.data).build(source.plain_options)
        except cl.Error as error:
            raise CompileError(name, str(error)) from None
        return bytes(program.binaries[0]), None

    binary, _ = cached(cache, source, _key(queue.device), compile)
    return Built(load_binary(queue, binary, name), binary, signatures)


def _from_source(queue: Any, source: Source, cache: Path) -> Built:
    def compile() -> Compiled:
        program = _compile(queue, source, source.text)
        signatures = {
            kernel.function_name: [_parameter(queue, source, kernel, index) for index in range(kernel.num_args)]
            for kernel in program.all_kernels()
        }
        return bytes(program.binaries[0]), signatures

    key = _key(queue.device)
    follow_macros(source, cache, key, lambda probe: _compile_plain(queue, probe, probe.text))
    binary, signatures = cached(cache, source, key, compile)
    program = cl.Program(queue.context, [queue.device], [binary]).build() if signatures else None
    return Built(program, binary, {name: [Parameter(*row) for row in rows] for name, rows in signatures.items()})


def assumed_alignment(source: Source) -> int:
    """Return the buffer alignment that the code may rely on, judged by the pointer types that it can form."""
    if source.has_unknown_code:
        return _BASE_ALIGNMENT
    code = f"{source.code}\n{' '.join(source.options)}"
    if re.search(rf"\b(vloada|vstorea|struct|union|aligned)|##|(typedef|#\s*define|-D)[^;\n]*{_VECTOR}", code):
        return _BASE_ALIGNMENT
    vectors = re.findall(rf"{_VECTOR}\s*(?:const\s*)?\*", code)
    sizes = [_SCALARS[element][1] * (4 if width == "3" else int(width)) for element, width in vectors]
    # A cast can also read a pair of 16-bit values as one word.
    casts = re.findall(r"\(\s*(?:(?:const|volatile|(?:__)?global)\s+)+(\w[\w ]*?)\s*(?:const\s*)?\*\s*\)", code)
    return max([1, *sizes, *(_SCALARS.get(name, ("", 8))[1] for name in casts)])


def _compile(queue: Any, source: Source, text: str) -> Any:
    with compilable(source) as plain:
        return _compile_plain(queue, plain, text)


def _compile_plain(queue: Any, source: Source, text: str) -> Any:
    # NVIDIA's own cache is keyed by the main file's text and the options, so the options carry the headers' hash.
    options = ["-cl-kernel-arg-info", f"-DKERNELGATE_SOURCE_{source.digest[:16]}", *source.plain_options]
    program = cl._cl._Program(queue.context, f"#line 1 {json.dumps(source.path.name)}\n{text}\n")
    # PoCL looks in the current folder first, and no option stops it.
    changes_folder = source.finds_other_headers
    working_folder = contextlib.chdir(source.path.parent) if changes_folder else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as links, working_folder:
        for number, folder in enumerate(source.search_folders if changes_folder else source.include_folders):
            # Drivers split options at spaces, and agree on no way to quote them.
            link = Path(links, str(number))
            link.symlink_to(folder)
            options += ["-I", str(link if re.search(r"[\s\"']", str(folder)) else folder)]
        try:
            program._build(options=" ".join(options).encode(), devices=[queue.device])
        except cl.Error as error:
            log = program.get_build_info(queue.device, cl.program_build_info.LOG).strip() or str(error)
            raise CompileError(source.path.name, log) from None
    return cl.Program(program)


def _parameter(queue: Any, source: Source, kernel: Any, index: int) -> tuple[str, str, int]:
    name, type_name, space = (
        kernel.get_arg_info(index, getattr(cl.kernel_arg_info, what))
        for what in ("NAME", "TYPE_NAME", "ADDRESS_QUALIFIER")
    )
    if space != cl.kernel_arg_address_qualifier.PRIVATE:
        return name, "local" if space == cl.kernel_arg_address_qualifier.LOCAL else "pointer", 8
    kind, size = _SCALARS.get(type_name) or _ask_compiler(queue, source, type_name)
    return name, kind, size


def _ask_compiler(queue: Any, source: Source, type_name: str) -> tuple[str, int]:
    """Return a type's kind and size by running a kernel that measures them.

    Drivers report a typedef, vector or struct by its name alone.
    """

    def measure(expression: str) -> int:
        text = f"{source.text}\n__kernel void kernelgate_probe(__global int* answer) {{ *answer = {expression}; }}"
        answer = np.zeros(1, np.int32)
        buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, answer.nbytes)
        cl.Kernel(_compile(queue, source, text), "kernelgate_probe")(queue, (1,), None, buffer).wait()
        cl.enqueue_copy(queue, answer, buffer)
        return int(answer[0])

    try:
        # The size times 4, plus 0 for unsigned, 1 for signed or 2 for float. These casts do not compile for a struct.
        code = measure(f"sizeof({type_name}) * 4 + (({type_name})0.5f != 0 ? 2 : ({type_name})-1 < 0)")
    except KernelFaultError:
        return "struct", measure(f"sizeof({type_name})")
    return ("unsigned", "signed", "float")[code % 4], code // 4
