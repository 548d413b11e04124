"""Find the selected kernels' sources that no check will compile, and have them compiled."""

from collections.abc import Iterator, Sequence

import pytest

from kernelgate._declare.kernel import Kernel
from kernelgate._plugin.executor import CheckExecutor
from kernelgate._plugin.items import CheckItem, KernelNode
from kernelgate.receipts._format.predicate import RunProblem
from kernelgate.receipts._text import abridged_lines
from kernelgate.runners._api.runner import ChipTracing
from kernelgate.runners._compilers.tools import find_tool
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._registry import is_built_in

# Those whose compilers need no device.
_BACKENDS = ("cuda", "hip", "xpu")
_SHOWN_LINES = 12


def compile_problems(
    config: pytest.Config, executor: CheckExecutor, nodes: Sequence[KernelNode], checks: Sequence[CheckItem]
) -> Iterator[RunProblem]:
    """Yield a problem for each kernel and backend whose sources could be compiled here, and do not compile."""
    placement = executor.placement
    compiled_on: dict[str, set[str]] = {}
    for check in checks:
        backends = compiled_on.setdefault(check.kernel_id, set())
        if not executor.why_not_run(check.kernel, check.request):
            backends.add(check.backend)
    # A kernel with no check here cannot be selected. These options show that the run is about others.
    shard, _ = config.getoption("kg_shard") or (1, 1)
    selects_all = shard == 1 and not placement.named and not config.getoption("keyword")
    selects_all = selects_all and bool(checks or not config.getoption("markexpr"))
    for node in nodes:
        kernel = node.kernel
        is_selected = node.nodeid in compiled_on or (selects_all and node.has_no_checks)
        if not is_selected or not isinstance(kernel, Kernel):
            continue
        for backend in _uncompiled(executor, kernel, compiled_on.get(node.nodeid, set())):
            if finding := executor.compile_error(kernel, backend):
                log = abridged_lines(finding.log.splitlines(), _SHOWN_LINES, " lines")
                message = "\n  ".join([f"{node.nodeid} on {backend}: {finding.summary} [{finding.reason}]", *log])
                yield RunProblem(kind="compile-error", message=message)


def _uncompiled(executor: CheckExecutor, kernel: Kernel, compiled_on: set[str]) -> Iterator[str]:
    """Yield each backend that has a source of its own which none of the kernel's checks compiles."""
    compiled = {path for backend in compiled_on for path in kernel.builds[backend].paths}
    for backend, build in kernel.builds.items():
        has_compiler = backend in _BACKENDS and is_built_in(build.runner.name)
        if not has_compiler or build.runner.chip_tracing is not ChipTracing.OFFLINE or compiled.issuperset(build.paths):
            continue
        # Intel's compiler is no judge of OpenCL C that another driver here would take.
        if backend == "xpu" and "opencl" in kernel.builds and _is_left_to_opencl(executor, kernel):
            continue
        # A CUDA file that is also built as HIP has been shown to be code.
        if backend == "hip" and "cuda" in kernel.builds and set(build.paths) <= set(kernel.builds["cuda"].paths):
            continue
        if not any(known.reason == "compile-error" and known.backend in (None, backend) for known in kernel.known):
            yield backend


def _is_left_to_opencl(executor: CheckExecutor, kernel: Kernel) -> bool:
    # To open a device takes long, and without ocloc nothing would compile the text anyway.
    if all(source.is_text for source in kernel.sources("xpu")):
        try:
            find_tool("ocloc")
        except UnavailableError:
            return True
    return executor.placement.has_device(kernel, "opencl")
