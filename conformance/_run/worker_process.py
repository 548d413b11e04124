"""The worker's process: its environment, its pipes, and its end."""

import contextlib
import getpass
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from kernelgate._launch.heartbeat import HEARTBEAT_BYTES, Heartbeat
from kernelgate._launch.output_tail import OutputTail
from kernelgate.runners._platform import kill_when_cut, memory_file, usable_cores

_LOG_BYTES = 8000
_INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_MOST_TORCH_THREADS = 4
# Each thread's local memory is poisoned by a launch of its own.
_MOST_POCL_THREADS = 16
TUNING = {
    # The reference's matrices are small, and idle BLAS threads spin on the cores that a CPU device needs.
    "OPENBLAS_NUM_THREADS": "1",
}
#: For a worker that runs beside the first.
EXTRA_VARIABLES = {"KERNELGATE_CORES": "1", "OMP_WAIT_POLICY": "PASSIVE"}
#: The host's free memory that each such worker needs.
BYTES_PER_WORKER = 3 << 30


def cpu_share(workers: int) -> dict[str, str]:
    """Return the environment variables for one of so many workers on this host."""
    cores = usable_cores()
    # PyTorch splits a sum by its number of threads, so that number must not depend on the number of workers.
    settings = {"OMP_NUM_THREADS": str(min(cores, _MOST_TORCH_THREADS))}
    share = max(1, cores // workers)
    settings["POCL_MAX_PTHREAD_COUNT"] = str(min(share, _MOST_POCL_THREADS))
    if workers > 1:
        settings["OMP_WAIT_POLICY"] = "PASSIVE"
    return settings | {"KERNELGATE_CORES": str(share)}


def environment_with(
    own: Mapping[str, str], workers_on_host: int = 1, overrides: Mapping[str, str | None] | None = None
) -> dict[str, str]:
    """Return a worker's environment variables: this process's with any `overrides`, and then its `own`."""
    inherited = {name: value for name, value in variables_now(overrides or {}).items() if value is not None}
    inherited.pop("PYTEST_CURRENT_TEST", None)
    # Importing Dynamo sets this to its default, which is no reason to start a worker again.
    with contextlib.suppress(KeyError, OSError):
        if Path(inherited[_INDUCTOR_CACHE]) == Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"):
            del inherited[_INDUCTOR_CACHE]
    return {**TUNING, **cpu_share(workers_on_host), **inherited, **own}


def variables_now(overrides: Mapping[str, str | None]) -> dict[str, str | None]:
    # Pytest's thread may remove a variable meanwhile.
    return {name: os.environ.get(name) for name in os.environ} | dict(overrides)


def preloading(libraries: Sequence[Path]) -> dict[str, str]:
    """Return the environment variable that has a process load these libraries first."""
    names = [*map(str, libraries), *os.environ.get("LD_PRELOAD", "").split()]
    return {"LD_PRELOAD": ":".join(names)} if libraries else {}


class WorkerProcess:
    """Python, running a module that answers on `connection`. It ends when this process does."""

    def __init__(self, command: Sequence[str], module: str, environment: Mapping[str, str]) -> None:
        self.environment = environment
        self.was_asked = self._has_settings = False
        self._resources = resources = contextlib.ExitStack()
        self.log = resources.enter_context(contextlib.closing(OutputTail(_LOG_BYTES)))
        heartbeat_file = resources.enter_context(memory_file())
        heartbeat_file.truncate(HEARTBEAT_BYTES)
        self.heartbeat = Heartbeat(heartbeat_file.fileno())
        ours, theirs = Pipe()
        self.connection: Connection = resources.enter_context(ours)
        lifeline, held = os.pipe()
        resources.callback(os.close, held)
        with theirs, open(lifeline, "rb"):
            inherited = (theirs.fileno(), heartbeat_file.fileno())
            self.child = subprocess.Popen(
                [*command, sys.executable, "-P", "-m", module, *map(str, inherited)],
                stdin=subprocess.DEVNULL,
                stdout=self.log.fileno(),
                stderr=self.log.fileno(),
                pass_fds=(*inherited, lifeline),
                start_new_session=True,
                env={**environment, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1"},
            )
            # A thread in the worker could not do this, while a launcher holds the interpreter's lock.
            kill_when_cut(lifeline, self.child.pid)

    def send(self, settings: object, message: object) -> None:
        """Send a message. The process takes its settings first, and only once."""
        if not self._has_settings:
            self.connection.send(settings)
            self._has_settings = True
        self.connection.send(message)

    def kill(self) -> None:
        # The whole group, since a compiler or a launcher may have started processes of its own.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.child.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.child.wait()
        self._resources.close()
