"""Load rewritten kernels beside their originals, and set the schedule in which they run."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

from kernelgate.runners._api.device import Placement
from kernelgate.runners._api.scheduler import Original, Scheduler, SecondBuild, Violation
from kernelgate.runners._compilers import nvrtc, ptxas
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._drivers.cuda import attributes, releases
from kernelgate.runners._drivers.cuda.memory import CudaBlock, call
from kernelgate.runners._drivers.cuda.modules import function_attribute, function_resources, kernels_of, load_module
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._images.symbols import name_of
from kernelgate.runners._ptx import modules, rewriting, schedules
from kernelgate.runners._ptx.rewriting import Rewritten, Written
from kernelgate.runners._ptx.schedules import Extent, Overtaken, Schedule
from kernelgate.runners._sources.sources import Source

_ALIGNMENT = 128
_NAME = "its rewritten PTX"


@functools.cache
def support_ptx(cache: Path) -> str:
    """Compile the functions that rewritten kernels call."""
    source = Source(rewriting.SUPPORT, ("-arch=compute_90", "-rdc=true"), rewriting.SUPPORT.parent)
    return nvrtc.compile_source(source, "sm_90", cache).ptx


def assembled(ptx: str, architecture: str, cache: Path) -> bytes:
    """Return what the driver is to load for rewritten PTX. Without ptxas, that is the text."""
    try:
        return ptxas.assemble(ptx, _NAME, architecture, cache)
    except UnavailableError:
        return ptx.encode()
    except CompileError:
        # Optimising, it may run out of predicates where lanes that have slept go on to vote.
        return ptxas.assemble(ptx, _NAME, architecture, cache, "-O0")


@dataclass(frozen=True)
class _Addresses:
    """Where a second build's constant memory is written."""

    schedule: Any
    #: The target, the source and the size of each constant that is copied from the first build.
    constants: list[tuple[Any, Any, int]]


class CudaScheduler(Scheduler):
    def __init__(self, index: int, architecture: str, shared_bytes: int, cache: Path) -> None:
        self._index, self._architecture, self._shared_bytes, self._cache = index, architecture, shared_bytes, cache
        self._addresses: dict[SecondBuild, _Addresses] = {}
        self._operands: CudaBlock | None = None

    def load(self, original: Original, number: int) -> SecondBuild:
        first = driver.CUfunction(original.handle)
        rewritten = self._rewritten(original, original.ptx())
        if not rewritten.sites:
            raise UnavailableError("it has nothing to check")
        # The driver would refuse the code of a later CUDA's ptxas, and can compile the text itself.
        is_too_new = ptxas.major_release() > releases.of_driver()[0]
        binary = rewritten.text.encode() if is_too_new else assembled(rewritten.text, self._architecture, self._cache)
        handle = load_module(self, binary, _NAME)[original.symbol]
        before, after = function_resources(first), function_resources(handle)
        if after.max_threads < before.max_threads:
            raise KernelFaultError("registers", f"its second build takes only {after.max_threads} threads")
        if original.written is Written.UNOPTIMISED and after.shared_bytes > before.shared_bytes:
            raise UnavailableError("unoptimised, it takes more shared memory")
        # Host code may allow its first build more at any time.
        opt_in = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(driver.cuFuncSetAttribute, handle, opt_in, self._shared_bytes - after.shared_bytes)
        attributes.allow_large_clusters(handle)
        build = SecondBuild(original, number, int(handle), rewritten)
        self._addresses[build] = _share_variables(first, handle, rewritten)
        return build

    def start(
        self,
        kernels: Sequence[SecondBuild],
        schedule: Schedule,
        overtaken: Mapping[SecondBuild, Overtaken],
        operands: Sequence[Extent],
    ) -> None:
        self._table.fill_words(0, schedules.TABLE_BYTES // 2, 0)
        address = self._store(operands) if operands else 0
        for kernel in kernels:
            for target, source, nbytes in self._addresses[kernel].constants:
                call(driver.cuMemcpyDtoD, target, source, nbytes)
            self._set(kernel, schedule, overtaken.get(kernel, Overtaken.NEVER), address, len(operands))

    def finish(self, kernels: Sequence[SecondBuild]) -> Violation | None:
        # A graph that captured one of them may be replayed in any later call.
        for kernel in kernels:
            self._set(kernel, Schedule(), Overtaken.NEVER)
        site, *rest = schedules.VIOLATION.unpack(self._table.read(0, schedules.VIOLATION.size).tobytes())
        return Violation(site - 1, *rest) if site else None

    def with_lines(self, kernel: SecondBuild) -> Rewritten:
        with contextlib.suppress(KernelFaultError, UnavailableError):
            if kernel.original.ptx_with_lines is not None:
                again = self._rewritten(kernel.original, kernel.original.ptx_with_lines())
                if [site.what for site in again.sites] == [site.what for site in kernel.rewritten.sites]:
                    return again
        return kernel.rewritten

    @functools.cached_property
    def _table(self) -> CudaBlock:
        return CudaBlock(schedules.TABLE_BYTES, Placement.GUARDED, _ALIGNMENT, None, self._index)

    def _store(self, operands: Sequence[Extent]) -> int:
        """Copy the operands' extents to the device, and return their address."""
        value = np.array(operands, np.uint64).tobytes()
        if self._operands is None or self._operands.nbytes < len(value):
            self._operands = CudaBlock(len(value), Placement.GUARDED, _ALIGNMENT, None, self._index)
        call(driver.cuMemcpyHtoD, self._operands.address, value, len(value))
        return self._operands.address

    def _set(
        self, kernel: SecondBuild, schedule: Schedule, overtaken: Overtaken, operands: int = 0, count: int = 0
    ) -> None:
        value = schedule.packed(self._table.address, kernel.number, overtaken, operands, count)
        call(driver.cuMemcpyHtoD, self._addresses[kernel].schedule, value, len(value))

    def _rewritten(self, original: Original, texts: Sequence[str]) -> Rewritten:
        first, support = driver.CUfunction(original.handle), support_ptx(self._cache)
        # PTX for another target may be other code, which the host does not launch in this way.
        target = re.compile(rf"sm_{function_attribute(first, 'PTX_VERSION')}[af]?")
        fitting = [each for each in texts if target.fullmatch(ptxas.target_of(each) or "")]
        registers, symbol = function_attribute(first, "NUM_REGS"), original.symbol
        has_namesake = sum(symbol in each for each in fitting) > 1
        neighbours = kernels_of(call(driver.cuFuncGetModule, first)) if has_namesake else ()
        try:
            if (ptx := modules.module_with(symbol, fitting, neighbours)) is None:
                raise UnavailableError(f"it comes with no PTX; build that in, as with -arch={self._architecture}")
            rewritten = rewriting.rewritten(ptx, symbol, support, registers, original.written, fitting)
        except (ValueError, IndexError) as error:
            raise KernelFaultError("compile-error", f"its PTX cannot be rewritten: {error}") from None
        if rewritten.unresolved:
            raise UnavailableError(f"it uses {name_of(rewritten.unresolved[0])}, which comes with no PTX")
        return rewritten


def _share_variables(first: Any, second: Any, rewritten: Rewritten) -> _Addresses:
    """Point a second build at the first one's variables. Of one that the first does not list, it keeps its own."""
    first_module, second_module = (call(driver.cuFuncGetModule, each) for each in (first, second))
    constants = []
    for name in (*rewritten.variables, *rewritten.constants):
        is_constant = name in rewritten.constants
        is_unlisted, source, nbytes = driver.cuModuleGetGlobal(first_module, name.encode())
        own_name = name if is_constant else rewriting.POINTER_TO + name
        is_unused, target, _ = driver.cuModuleGetGlobal(second_module, own_name.encode())
        if is_unlisted or is_unused:
            continue
        if is_constant:
            constants.append((target, source, nbytes))
        else:
            call(driver.cuMemcpyHtoD, target, int(source).to_bytes(8, "little"), 8)
    return _Addresses(call(driver.cuModuleGetGlobal, second_module, schedules.VARIABLE.encode()), constants)
