"""Start the workers' processes as soon as a run is seen to have kernels.

They take as long to import kernelgate as this process does, so this module imports little.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from kernelgate._run.worker_process import BYTES_PER_WORKER, EXTRA_VARIABLES, WorkerProcess, environment_with
from kernelgate.runners._platform import available_bytes, own_cores

WORKER_MODULE = "kernelgate._plugin.children.worker"
_MOST_WORKERS = 12
# The others start once there is known to be work for them.
_MOST_EARLY_EXTRAS = 7
# PyTorch kernels stay on the first worker, so the extra ones would get only the controls.
_MOST_EXTRAS_WITH_TORCH = 4
_IMPORTS_TORCH = re.compile(rb"^(import|from) torch\b", re.MULTILINE)


@dataclass
class EarlyProcesses:
    """Processes that no `Worker` has taken yet."""

    first: WorkerProcess
    extras: list[WorkerProcess]
    #: How many extra workers the run may have in all.
    most_extras: int
    #: What the first and the extra ones are to import while they wait.
    modules: tuple[str, ...]
    extras_modules: tuple[str, ...]


def uses_worker(config: pytest.Config) -> bool:
    return not (config.getoption("usepdb") or config.getoption("kg_in_process"))


def most_extras(config: pytest.Config) -> int:
    """Return how many more workers may run checks beside the first, in a run without xdist."""
    if not uses_worker(config) or config.getoption("kg_deep") or config.getoption("kg_torchrun"):
        return 0
    affordable = min(own_cores(), _MOST_WORKERS, available_bytes() // BYTES_PER_WORKER)
    return max(0, int(config.getoption("kg_workers") or affordable) - 1)


def start_processes(config: pytest.Config, declaring_file: Path) -> EarlyProcesses:
    """Start the first worker's process, and another for each idle core."""
    text, most = declaring_file.read_bytes(), most_extras(config)
    torch = ("torch",) if _IMPORTS_TORCH.search(text) else ()
    if torch and not config.getoption("kg_workers"):
        most = min(most, _MOST_EXTRAS_WITH_TORCH)
    first = WorkerProcess((), WORKER_MODULE, environment_with({}))
    extras = [
        WorkerProcess((), WORKER_MODULE, environment_with(EXTRA_VARIABLES))
        for _ in range(min(most, _MOST_EARLY_EXTRAS, own_cores() - 2))
    ]
    # Tracing a reference needs this slow import.
    tracer = ("torch._dynamo",) if torch and b"from_torch" in text else ()
    return EarlyProcesses(first, extras, most, torch + tracer, torch)
