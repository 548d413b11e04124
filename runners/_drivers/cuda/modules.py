"""Load a module, and ask about its functions."""

import weakref
from typing import Any

from cuda.bindings import driver

from kernelgate.runners._api.device import Resources
from kernelgate.runners._drivers.cuda import releases
from kernelgate.runners._drivers.cuda.memory import call
from kernelgate.runners._errors import KernelFaultError

_LOG_BYTES = 1 << 14


def load_module(owner: object, binary: bytes, file_name: str) -> dict[str, Any]:
    """Load a module, and return each function's handle by symbol. It is unloaded when its owner is freed."""
    log = bytearray(_LOG_BYTES)
    options = [driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    status, module = driver.cuModuleLoadDataEx(binary + b"\0", len(options), options, [log, len(log)])
    if status:
        releases.require_driver_for(binary, file_name)
        if too_old := releases.error_for(status, file_name):
            raise too_old
        message = log.rstrip(b"\0").decode(errors="replace")
        raise KernelFaultError("compile-error", f"the driver cannot load {file_name}: {status.name}\n{message}".strip())
    weakref.finalize(owner, driver.cuModuleUnload, module).atexit = False
    # Asking by name also loads a function, which the driver otherwise puts off.
    return {symbol: call(driver.cuModuleGetFunction, module, symbol.encode()) for symbol in kernels_of(module)}


def kernels_of(module: Any) -> list[str]:
    """List the symbols of a loaded module's kernels."""
    count = call(driver.cuModuleGetFunctionCount, module)
    handles = call(driver.cuModuleEnumerateFunctions, count, module) if count else []
    return [call(driver.cuFuncGetName, handle).decode() for handle in handles]


def function_named(handle: int | None) -> Any:
    """Return the function that a launch named by itself or by its kernel, or None if it is not loaded."""
    if handle is None:
        return None
    status, function = driver.cuKernelGetFunction(driver.CUkernel(handle))
    function = driver.CUfunction(handle) if status else function
    status, _ = driver.cuFuncGetAttribute(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
    return None if status else function


def function_attribute(handle: Any, name: str) -> int:
    number = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return int(call(driver.cuFuncGetAttribute, number, handle))


def function_resources(handle: Any) -> Resources:
    """Ask the driver what the compiler gave a loaded function."""
    return Resources(
        max_threads=function_attribute(handle, "MAX_THREADS_PER_BLOCK"),
        shared_bytes=function_attribute(handle, "SHARED_SIZE_BYTES"),
        spill_bytes=function_attribute(handle, "LOCAL_SIZE_BYTES"),
        registers=function_attribute(handle, "NUM_REGS"),
    )
