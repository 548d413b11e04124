"""The five gates' records."""

from collections.abc import Iterator

from kernelgate._catalog import GATES
from kernelgate._declare.collective import Collective
from kernelgate._declare.faults import CheckFeature
from kernelgate._declare.kernel import Kernel
from kernelgate._gates import nonfinite
from kernelgate._gates.gate import Gate
from kernelgate._gates.limits import controls as limit_controls
from kernelgate._gates.limits import device as limits_on_device
from kernelgate._gates.limits import gate as limits
from kernelgate._gates.repeat import gate as repeat
from kernelgate._gates.repeat import oclgrind, sanitized, schedules
from kernelgate._gates.shapes import gate as shapes
from kernelgate._gates.shapes import oversized
from kernelgate._gates.sums import gate as sums
from kernelgate._gates.sums.one_hot import has_long_variance
from kernelgate._judge.request import Request


def _repeat_features(kernel: Kernel, request: Request) -> Iterator[CheckFeature]:
    yield from oclgrind.features_of(kernel, request.backend)
    if schedules.may_work_asynchronously(kernel, request.backend):
        yield CheckFeature.ASYNCHRONOUS_WORK
    if schedules.has_control_library(kernel, request.backend):
        yield CheckFeature.CONTROL_LIBRARY
    yield from _compile_features(kernel)


def _shape_features(kernel: Kernel, request: Request) -> Iterator[CheckFeature]:
    # A collective has its own gate 3, and shapes that depend on the world.
    if not isinstance(kernel, Collective) and oversized.is_near_a_limit(kernel):
        yield CheckFeature.OVERSIZED
    yield from _compile_features(kernel)


def _compile_features(kernel: Kernel) -> Iterator[CheckFeature]:
    if kernel.framework:
        files = [file for file in (kernel.file, *kernel.covers) if file.suffix == ".py" and file.is_file()]
        if any(b"torch.compile" in file.read_bytes() for file in files):
            yield CheckFeature.TORCH_COMPILE


def _sum_features(kernel: Kernel, request: Request) -> Iterator[CheckFeature]:
    if has_long_variance(kernel):
        yield CheckFeature.ONE_HOT_ROWS


#: By marker.
GATE_RECORDS = {
    gate.info.marker: gate
    for gate in (
        Gate(GATES["gate1"], nonfinite.run),
        Gate(
            GATES["gate2"], repeat.run, run_sanitized=sanitized.run, features=_repeat_features, has_optional_builds=True
        ),
        Gate(GATES["gate3"], shapes.run, features=_shape_features),
        Gate(GATES["gate4"], sums.run, features=_sum_features),
        Gate(
            GATES["gate5"],
            limits_on_device.run,
            check=limits.check,
            baselines=limit_controls.baselines,
            features=limit_controls.features,
            attempts=limit_controls.attempts,
        ),
    )
}
