"""Answer the stand-in CUDA runtime from a chip's row, and record the launches that host code makes.

Each declaration and variant gets a new copy of the library, so it starts with no state of another's. Host code gets
these answers:

- `<<<...>>>`, `cudaLaunchKernel`, `cudaLaunchKernelEx` and `cudaLaunchCooperativeKernel` succeed. Each launch is
  checked against the chip's rules, and against the shared memory and cluster size that the code has opted into.
- `cuTensorMapEncodeTiled`, linked or through `cudaGetDriverEntryPoint`, succeeds if the map is valid on the chip.
  Otherwise the check fails.
- The device's limits, its compute capability, `cudaFuncGetAttributes` and occupancy come from the chip's row, and from
  the kernel as compiled for it.
- `cudaFuncSetAttribute` returns an error if the chip has less shared memory than is asked for, so that the host code
  can fall back. The launcher is then traced again with the request granted. If the only difference is that the kernel
  is now launched, the host code had dropped that launch, and the check fails.
- The number of multiprocessors and the size of memory are those of a usual card with that chip. After a cooperative
  launch, the smallest card's multiprocessors are tried too.
- Allocations, copies to the device, streams and events succeed, and store nothing.

Anything else leaves the check not run for that chip. Examples are a copy back to the host, managed memory, the
occupancy of clusters, a graph, the size of L2, cuBLAS, and a built library with GPU code.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernelgate.runners._api import tensor_maps
from kernelgate.runners._api.arguments import cluster_or_none
from kernelgate.runners._api.device import Geometry, Resources, Traced
from kernelgate.runners._api.limits import RegisterFiles, not_opted_in
from kernelgate.runners._chips import cores
from kernelgate.runners._chips.rules import fit, most_threads
from kernelgate.runners._chips.table import CudaChip
from kernelgate.runners._errors import KernelFaultError, UnavailableError
from kernelgate.runners._host_code.hook import NOT_SUPPORTED
from kernelgate.runners._host_code.missing import why_missing
from kernelgate.runners._images.records import Usage
from kernelgate.runners._images.symbols import name_of
from kernelgate.runners._sources.sources import Source

_INVALID_VALUE = 1
_CONSTANT_BYTES = 1 << 16
# The memory of a usual card, by compute capability. No rule of gate 5 depends on it.
_GIBIBYTES = {75: 16, 80: 80, 86: 48, 89: 48, 90: 80, 100: 180, 120: 32, 121: 128}
# The namespaces c10::cuda and at::cuda, whose libraries a stand-in does not link.
_PYTORCH_CUDA = re.compile(r"_Z(T[VI])?NK?(3c10|2at)4cuda")
# The fields that our cudaGetDeviceProperties leaves at 0, though a launch may depend on them.
_UNKNOWN_PROPERTY = re.compile(
    r"(?:\.|->)\s*(l2CacheSize|persistingL2CacheMaxSize|accessPolicyMaxWindowSize|memoryBusWidth|(?:memoryC|c)lockRate"
    r"|asyncEngineCount|memPitch|texture\w*Alignment|max(?:Texture|Surface)\w+|memoryPoolsSupported)\b"
)


@dataclass
class Permissions:
    """What host code has asked for each kernel, by its symbol. It lasts as long as the library is loaded."""

    shared_bytes: dict[str, int] = field(default_factory=dict)
    large_clusters: dict[str, bool] = field(default_factory=dict)
    #: The latest request for shared memory that was refused, which host code may rightly recover from.
    refused: dict[str, KernelFaultError] = field(default_factory=dict)
    #: Whether no request is refused, to see what host code would launch then.
    grants_all: bool = False


@dataclass
class Recording:
    """What host code did during one call."""

    #: Each has its kernel's symbol for a name.
    launches: list[Traced] = field(default_factory=list)
    #: What would have made CUDA refuse a launch, beyond the chip's rules.
    fault: KernelFaultError | None = None
    #: A request that was refused, which host code may rightly recover from.
    refusal: KernelFaultError | None = None
    #: The first call that has no answer.
    unanswered: UnavailableError | None = None


@dataclass
class Recorder:
    """Listens to one library for one chip. `blame` gets each error at once, in case host code exits on it."""

    chip: CudaChip
    sources: Sequence[Source]
    usage_of: Callable[[str], Usage]
    blame: Callable[[KernelFaultError | UnavailableError], None]
    permissions: Permissions
    recording: Recording = field(default_factory=Recording)

    def __call__(self, call: str, name: str, values: Any) -> int:
        try:
            return int(getattr(self, f"_on_{call}")(name, values) or 0)
        except KernelFaultError as fault:
            self.recording.fault = self.recording.fault or fault
            self._blame(fault)
            return _INVALID_VALUE
        except UnavailableError as error:
            if self.recording.unanswered is None:
                self.blame(error)
                self.recording.unanswered = error
            return NOT_SUPPORTED

    def _blame(self, fault: KernelFaultError) -> None:
        # After a call without an answer, the host code is on a path that it would not take on a device.
        if self.recording.unanswered is None:
            self.blame(fault)

    def _on_missing(self, symbol: str, values: None) -> None:
        if _PYTORCH_CUDA.match(symbol):
            self._on_unanswered(name_of(symbol), values)
        self._blame(KernelFaultError("compile-error", why_missing(symbol, self.sources)))

    def _on_unanswered(self, call: str, values: None) -> None:
        raise UnavailableError(f"the host code calls {call}, which only a device can answer")

    def _on_properties(self, unused: str, values: None) -> None:
        if unknown := _unknown_property(tuple(source.code for source in self.sources)):
            raise UnavailableError(f"the host code reads the device's {unknown[1]}, which no chip's row has")

    def _on_fact(self, name: str, values: Any) -> None:
        values[0] = _facts(self.chip)[name]

    def _on_launch(self, symbol: str, values: Any) -> None:
        """Record a launch. One that breaks a rule of the chip succeeds, so that gate 5 sees the others too."""
        geometry = Geometry(
            tuple(values[:3]),
            tuple(values[3:6]),
            values[6] % 2**64,  # A negative size becomes a huge one.
            cluster=cluster_or_none(values[7:10]),
            is_cooperative=bool(values[10]),
            is_dependent=bool(values[11]),
            allows_large_cluster=self.permissions.large_clusters.get(symbol, False),
        )
        usage = self.usage_of(symbol)
        if self.recording.unanswered is None:
            self.recording.launches.append(Traced(symbol, geometry, Resources(0, 0, 0)))
        most = self._most_dynamic_bytes(usage)
        if most < geometry.shared_bytes <= self.chip.shared_bytes - usage.shared_bytes:
            raise not_opted_in(name_of(symbol), geometry.shared_bytes, most)

    def _on_allow_shared(self, symbol: str, values: Any) -> int:
        usage, chip = self.usage_of(symbol), self.chip
        if self.permissions.grants_all or 0 <= values[0] <= chip.shared_bytes - usage.shared_bytes:
            self.permissions.shared_bytes[symbol] = values[0]
            return 0
        asked = f"{values[0]} bytes of dynamic shared memory beside {usage.shared_bytes} static"
        message = f"the host code asks that {name_of(symbol)} may have {asked}; {chip.name} has {chip.shared_bytes}"
        self.recording.refusal = self.permissions.refused[symbol] = KernelFaultError("shared-memory", message)
        self._blame(self.recording.refusal)
        return _INVALID_VALUE

    def _on_allow_clusters(self, symbol: str, values: Any) -> None:
        self.permissions.large_clusters[symbol] = bool(values[0])

    def _on_tensor_map(self, unused: str, values: Any) -> None:
        if not self.chip.tensor_maps:
            raise tensor_maps.unsupported(self.chip.name)
        data_type, rank, address, *modes = values[:7]
        starts = range(7, 7 + 4 * tensor_maps.MOST_RANK, tensor_maps.MOST_RANK)
        arrays = [[value % 2**64 for value in values[start : start + tensor_maps.MOST_RANK]] for start in starts]
        tensor_maps.TensorMap.of_call(data_type, rank, address, arrays, modes).check()

    def _on_resources(self, symbol: str, values: Any) -> None:
        usage = self.usage_of(symbol)
        threads = math.prod(most_threads(usage, self.chip).threads)
        figures = (usage.registers or 0, usage.shared_bytes, usage.spill_bytes, threads)
        for index, value in enumerate((*figures, self._most_dynamic_bytes(usage), self.chip.capability)):
            values[index] = value

    def _on_resident_groups(self, symbol: str, values: Any) -> None:
        usage, (threads, shared_bytes) = self.usage_of(symbol), values[:2]
        geometry = Geometry(usage.cluster or (1, 1, 1), (threads, 1, 1), shared_bytes % 2**64)
        geometry = replace(geometry, allows_large_cluster=self.permissions.large_clusters.get(symbol, False))
        fits = not fit(geometry, usage, self.chip).broken and geometry.shared_bytes <= self._most_dynamic_bytes(usage)
        values[0] = cores.resident_groups(geometry, usage, self.chip) if fits else 0

    def _most_dynamic_bytes(self, usage: Usage) -> int:
        return self.permissions.shared_bytes.get(usage.name, self.chip.static_shared_bytes - usage.shared_bytes)


@functools.lru_cache(maxsize=8)
def _unknown_property(codes: tuple[str, ...]) -> re.Match[str] | None:
    return next(filter(None, map(_UNKNOWN_PROPERTY.search, codes)), None)


def _facts(chip: CudaChip) -> dict[str, int]:
    """Return the fields of cudaDeviceProp that have an answer."""
    warp = RegisterFiles().warp
    major, minor = divmod(chip.capability, 10)
    gibibytes = _GIBIBYTES[min(_GIBIBYTES, key=lambda capability: abs(capability - chip.capability))]
    return {
        "major": major,
        "minor": minor,
        "warpSize": warp,
        "maxThreadsPerBlock": chip.threads,
        **{f"maxThreadsDim[{axis}]": most for axis, most in enumerate(chip.threads_by_axis)},
        **{f"maxGridSize[{axis}]": most for axis, most in enumerate(chip.groups_by_axis)},
        "sharedMemPerBlock": min(chip.static_shared_bytes, chip.shared_bytes),
        "sharedMemPerBlockOptin": chip.shared_bytes,
        "sharedMemPerMultiprocessor": chip.core_shared_bytes,
        "reservedSharedMemPerBlock": chip.reserved_shared_bytes,
        "regsPerBlock": chip.core_registers,
        "regsPerMultiprocessor": chip.core_registers,
        "maxThreadsPerMultiProcessor": chip.core_warps * warp,
        "maxBlocksPerMultiProcessor": chip.core_groups,
        "clusterLaunch": int(chip.cluster_groups > 1),
        "multiProcessorCount": chip.cores,
        "totalGlobalMem": gibibytes << 30,
        "totalConstMem": _CONSTANT_BYTES,
        **dict.fromkeys(("cooperativeLaunch", "concurrentKernels", "unifiedAddressing"), 1),
    }
