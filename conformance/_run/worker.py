"""A long-lived process that runs checks, so that a crash or a hang costs one check and not the run."""

import contextlib
import gc
import importlib
import math
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from kernelgate._collector import collector_paused
from kernelgate._declare.declared import Declared
from kernelgate._declare.kernel import Kernel
from kernelgate._judge.check import Finding, GateResult
from kernelgate._judge.request import LEAST_COMPILE_SECONDS, CheckReply, Probe, Request, Settings, Sibling
from kernelgate._launch.edge_shapes import STOPPING_REASONS
from kernelgate._launch.heartbeat import NOT_RUN, Heartbeat
from kernelgate._run.worker_process import (
    BYTES_PER_WORKER,
    EXTRA_VARIABLES,
    WorkerProcess,
    environment_with,
    preloading,
    variables_now,
)
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._progress import Status
from kernelgate.runners._chips.table import Chip
from kernelgate.runners._platform import available_bytes, oom_kills, own_cores
from kernelgate.runners._registry import TORCH
from kernelgate.runners._sources.sources import Source

_POLL_SECONDS = 0.25
# A check may need one restart to unload another kernel's library, and two to learn which libraries to preload.
_MOST_NEW_PROCESSES = 3
_ABORT_ADVICE = "if an assertion rules out some of the values, such as NaN, declare a domain= without them"
#: The exit status of an extra worker that leaves a request to the first.
DECLINED = 75
#: The drivers of the other backends have not been seen to share a device.
SHARED_BACKENDS = ("cuda", "opencl", "cpu")
_MOST_CONTROL_WORKERS = 3


class DeclinedError(Exception):
    """An extra worker exited, since the project's code was about to do something that could disturb the others."""


class _DeathError(Exception):
    def __init__(self, finding: Finding, status: int | None) -> None:
        self.finding = finding
        #: The process's exit status, or None if we had to kill it.
        self.status = status


class Worker:
    """Starts `module` when first needed and again after each death.

    The module receives `settings`, and then the requests that `serve` answers. It may have been `started` already.
    """

    def __init__(self, module: str, settings: Settings, started: WorkerProcess | None = None) -> None:
        self._module = module
        self.settings = settings
        #: A tool to run the process under, and the settings that it reads.
        self.command: Sequence[str] = ()
        self.environment: Mapping[str, str] = {}
        #: How many workers share this host's cores.
        self.workers_on_host = 1
        self._heartbeat = Heartbeat()
        self._dies_in_trials: set[tuple[Declared, str, str | None]] = set()
        self._preload: tuple[Path, ...] = ()
        self._variables: Mapping[str, str | None] = {}
        self._inherited: Mapping[str, str | None] = {}
        self._process: WorkerProcess | None = None
        self._successor = started
        #: What a successor imports while it waits.
        self._early_imports: Sequence[str] = ()
        self._is_killed = False

    def probe(self, runner: str, backend: str) -> Probe:
        try:
            probe: Probe = self._ask("probe", runner, backend)
        except _DeathError as death:
            last_words = death.finding.log.rpartition("\n")[2]
            return Probe(unavailable=f"{death.finding.summary} while opening it. {last_words}".strip(), crashed=True)
        return probe

    def spare_for(self, runner: str, backend: str, sources: Sequence[Source]) -> Probe | None:
        try:
            spare: Probe | None = self._ask("spare_for", runner, backend, sources)
        except _DeathError:
            return None  # Its checks then fail, or are not run, on the usual device.
        self._take_output()
        return spare

    def count_gpus(self, runner: str, backend: str) -> int:
        try:
            return int(self._ask("count_gpus", runner, backend))
        except _DeathError:
            return 0  # A probe dies likewise, and says how.

    def require_variables(self, variables: Mapping[str, str | None]) -> None:
        """Override inherited environment variables, and end a process that has others. None stands for unset."""
        self._variables = variables
        if any(self._inherited.get(name) != value for name, value in variables.items()):
            self._end()

    def compile_error(self, kernel: Kernel, backend: str, chips: Sequence[Chip]) -> Finding | None:
        try:
            finding: Finding | None = self._ask("compile_error", str(kernel.file), kernel.name, backend, chips)
        except _DeathError as death:
            return death.finding
        self._take_output()
        return finding

    def check(self, kernel: Declared, request: Request, siblings: Sequence[Sibling] = ()) -> CheckReply:
        """Run one check, in a new process if what the old one has loaded is in the way."""
        reply = self._check_once(kernel, request, siblings)
        for _ in range(_MOST_NEW_PROCESSES):
            if reply.needs_new_process:
                self._end()
                self._preload += reply.preload
                reply = self._check_once(kernel, request, siblings)
        self._preload = ()
        return reply

    def _check_once(self, kernel: Declared, request: Request, siblings: Sequence[Sibling]) -> CheckReply:
        subject = (kernel, request.variant, request.fault)
        request = replace(request, allows_trials=subject not in self._dies_in_trials)
        named = [(str(other.file), other.name, chips) for other, chips in siblings]
        earlier_kills, timeout = oom_kills(), request.mutation.timeout if request.mutation else math.inf
        try:
            reply: CheckReply = self._ask("check", str(kernel.file), kernel.name, request, named, timeout=timeout)
        except _DeathError as death:
            activity = self._heartbeat.read()
            if death.status == -signal.SIGKILL and not activity.cause and oom_kills() > earlier_kills:
                why = f"Linux killed the worker for lack of memory, {' '.join(death.finding.lines)}"
                return CheckReply(GateResult(Outcome.NOT_RUN, why))
            if activity.reason_for_death == NOT_RUN:
                return CheckReply(GateResult(Outcome.NOT_RUN, activity.cause))
            if request.allows_trials and activity.is_trial:
                self._dies_in_trials.add(subject)
                return self._check_once(kernel, request, siblings)
            return CheckReply(GateResult.failure(death.finding), has_died=True, died_at_work=activity.verb == "")
        reply.output = self._take_output()
        if reply.must_restart and not self.command:
            self._end()
        return reply

    def status(self) -> Status:
        """Say what the process is doing. Another thread may be waiting for its answer."""
        return self._heartbeat.status()

    def start(self) -> None:
        """Start the process now, so that it loads while this one does. `settings` may change until it is asked."""
        self._running()

    def import_ahead(self, *modules: str) -> None:
        """Have the process import some modules, and do not wait for that."""
        self._early_imports = [*self._early_imports, *modules]
        self._tell("import_ahead", *modules)

    def begin(self, method: str, *arguments: object) -> None:
        """Have the process call a method whose answer is not needed, and do not wait for that."""
        self._tell("begin", method, *arguments)

    def _tell(self, *message: object) -> None:
        with contextlib.suppress(ConnectionError):
            self._running().send(self.settings, message)

    def start_successor(self) -> None:
        """Start the next process now, since a check will soon kill this one."""
        if self._successor is None:
            self._successor = self._new_process()
            with contextlib.suppress(ConnectionError):
                self._successor.send(self.settings, ("import_ahead", *self._early_imports))

    def finish(self) -> str:
        """Let the process end by itself, and return what it printed since its last answer."""
        if self._process is None:
            return ""
        self._process.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.child.wait(LEAST_COMPILE_SECONDS)
        return self._take_output()

    def kill(self) -> None:
        """End the process for good. Another thread that waits for its answer, or asks, gets `InterruptedError`."""
        self._is_killed = True
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        self._end()
        if self._successor is not None:
            self._successor.close()
            self._successor = None

    def _end(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    def _environment(self) -> dict[str, str]:
        own = {**self.environment, **preloading(self._preload)}
        return environment_with(own, self.workers_on_host, self._variables)

    def _new_process(self) -> WorkerProcess:
        return WorkerProcess(self.command, self._module, self._environment())

    def _running(self) -> WorkerProcess:
        if self._process is None:
            self._process, self._successor = self._successor or self._new_process(), None
            self._heartbeat = self._process.heartbeat
        return self._process

    def _ask(self, *message: object, timeout: float = math.inf) -> Any:
        if self._is_killed:
            raise InterruptedError
        if self._process is not None and self._process.child.poll() is not None:
            self._end()
        # A process that was started early is replaced if the environment has changed since.
        while not (process := self._running()).was_asked and process.environment != self._environment():
            self._end()
        try:
            if not process.was_asked:
                process.was_asked, self._inherited = True, variables_now(self._variables)
                process.send(self.settings, ("use_path", sys.path))
            process.connection.send(message)
            self._wait(process, min(timeout, self.settings.timeout))
            reply = process.connection.recv()
        except (EOFError, ConnectionError):
            if self._is_killed:
                raise InterruptedError from None
            death = self._death(_explain_death(process.child, self._heartbeat))
            raise (DeclinedError if self.settings.is_extra and death.status == DECLINED else death) from None
        except BaseException:
            # After an interruption, such as pytest-timeout's, this answer would be taken for that of the next request.
            self._end()
            raise
        return reply

    def _wait(self, process: WorkerProcess, timeout: float) -> None:
        """Wait for a reply, for as long as the current step may take."""
        activity, since = self._heartbeat.read(), time.monotonic()
        while not process.connection.poll(_POLL_SECONDS):
            if self._is_killed or process.child.poll() is not None:
                raise EOFError
            now, latest = time.monotonic(), self._heartbeat.read()
            if latest != activity:
                activity, since = latest, now
            limit = timeout if activity.is_launch else self.settings.compile_timeout
            if now - since > limit:
                what = "a launch" if activity.is_launch else "the worker"
                summary = f"{what} did not end within {limit:g} s; --kg-timeout sets the limit"
                raise self._death(Finding("timeout", summary, lines=[activity.where]))

    def _death(self, finding: Finding) -> _DeathError:
        finding.log = self._take_output()
        if finding.reason in (*STOPPING_REASONS, "timeout") and (advice := self._heartbeat.read().advice):
            finding.lines.append(advice)
        status = self._process.child.returncode if self._process else None
        self._end()
        return _DeathError(finding, status)

    def _take_output(self) -> str:
        return self._process.log.text(forget=True) if self._process else ""


@contextlib.contextmanager
def control_workers(settings: Settings) -> Iterator[list[Worker]]:
    """Start a worker for PyTorch's controls on each of a few idle cores."""
    count = min(own_cores() - 2, _MOST_CONTROL_WORKERS, available_bytes() // BYTES_PER_WORKER)
    with contextlib.ExitStack() as stack:
        workers = []
        # If none can start, the caller runs the controls itself.
        with contextlib.suppress(OSError):
            for _ in range(count):
                worker = stack.enter_context(contextlib.closing(Worker("kernelgate._check.control_worker", settings)))
                worker.environment = EXTRA_VARIABLES
                worker.import_ahead("torch", *TORCH.controls)
                workers.append(worker)
        yield workers


def attach() -> tuple[Connection, Heartbeat]:
    """In the worker, open the pipe and the heartbeat that `WorkerProcess` has passed on its command line."""
    connection, heartbeat = map(int, sys.argv[1:])
    os.set_inheritable(connection, False)
    # Crashes are routine here, and each would leave a core file as large as the buffers.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return Connection(connection), Heartbeat(heartbeat)


def serve(connection: Connection, method_named: Callable[[str], Callable[..., object]]) -> NoReturn:
    """In the worker, answer requests until the pipe closes and raises `EOFError`."""
    while True:
        match connection.recv():
            case ("import_ahead", *modules):
                # Whoever needs one imports it again, and gets the error.
                with contextlib.suppress(Exception), collector_paused():
                    for module in modules:
                        importlib.import_module(module)
                    # With PyTorch loaded, each full collection would take a tenth of a second.
                    gc.freeze()
            case ("use_path", path):
                sys.path[:], os.environ["PYTHONPATH"] = path, os.pathsep.join(path)
            case ("begin", method, *arguments):
                method_named(method)(*arguments)
            case (method, *arguments):
                connection.send(method_named(method)(*arguments))


def _explain_death(process: subprocess.Popen[bytes], heartbeat: Heartbeat) -> Finding:
    """Say how a worker ended, and what it was doing."""
    try:
        status = process.wait(LEAST_COMPILE_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding("crash", "the worker stopped answering", lines=[heartbeat.read().where])
    activity = heartbeat.read()
    ending = f"the worker exited with status {status}" if status >= 0 else f"the worker died of {_signal_name(-status)}"
    if activity.cause:
        return Finding(activity.reason_for_death, activity.cause, lines=[activity.where, f"then {ending}"])
    if activity.reason_for_death == "out-of-bounds" and -status in (signal.SIGSEGV, signal.SIGBUS):
        return Finding("out-of-bounds", "the kernel touched memory outside its buffers", lines=[activity.where])
    is_about_values = -status == signal.SIGABRT and not activity.advice
    return Finding("crash", ending, lines=[activity.where, *[_ABORT_ADVICE] * is_about_values])


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"  # Real-time signals have no names.
