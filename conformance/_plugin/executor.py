"""Send each check to the process that runs it: the worker, a sanitizer's worker, or this one."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import pytest

from kernelgate._declare.builtin_controls import runner_controls
from kernelgate._declare.declared import Declared
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.gate import Baseline
from kernelgate._judge.check import Finding
from kernelgate._judge.request import CheckReply, Checks, Invocation, Probe, Request, Settings, Sibling
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._plugin import options
from kernelgate._plugin.children import starting
from kernelgate._plugin.collected import STARTED, observer_of, reads_of
from kernelgate._plugin.imported_variables import Variables
from kernelgate._plugin.placement import CheckPlacement
from kernelgate._plugin.progress import display_of
from kernelgate._plugin.state import STATE
from kernelgate._plugin.torchrun import job_files
from kernelgate._run.prebuilding import Planned, Prebuilding
from kernelgate._run.results import CheckResult
from kernelgate._run.sanitizers import sanitize, sanitizer_for, why_missing
from kernelgate._run.worker import SHARED_BACKENDS, DeclinedError, Worker
from kernelgate._run.worker_process import EXTRA_VARIABLES, WorkerProcess
from kernelgate.receipts._progress import Progress, Status
from kernelgate.receipts._render.status_lines import Display
from kernelgate.references._errors import DeclarationError
from kernelgate.runners._registry import TORCH, runner_named

_EXECUTOR = pytest.StashKey["CheckExecutor"]()
#: NVIDIA's driver makes one context at a time, so with more they would all be ready only with the last.
OPENING_AT_ONCE = 3


class CheckExecutor:
    """Owns the worker, and with it the devices."""

    def __init__(self, config: pytest.Config, *, workers_for_mutants: int = 0) -> None:
        """`workers_for_mutants` is the number of executors that `mutate` makes, once pytest has ended."""
        self._config = config
        self._display = Display() if workers_for_mutants else display_of(config)
        #: A sanitizer's worker, while that has the check.
        self._watched: Worker | None = None
        state = config.stash[STATE]
        xdist = state.worker
        self.settings = Settings(
            seed=state.seed,
            devices=tuple(config.getoption("kg_device") or ()),
            timeout=config.getoption("kg_timeout"),
            deep_seconds=config.getoption("kg_deep_seconds") if config.getoption("kg_deep") else None,
            worker_index=xdist.worker_index if xdist else 0,
            invocation=Invocation(*options.invocation(config), config.stash.get(STARTED, state.started)),
            advises=not config.getoption("kg_no_advice"),
            shares_gpus=config.getoption("kg_share_gpus"),
            job_size=int(os.environ["WORLD_SIZE"]) if config.getoption("kg_torchrun") else None,
        )
        self._workers_on_host = xdist.workers_on_host if xdist else workers_for_mutants or 1
        self._must_count_gpus = xdist.one_worker_per_gpu if xdist else False
        #: Whether `-n auto` has more workers than GPUs, and this is one too many.
        self.is_idle = False
        self._checks = self._new_checks()
        #: The collected kernels that name each file, by backend.
        self._kernels_of_file: dict[tuple[str, Path], dict[Kernel, None]] = {}
        named, deep = options.named_backends(config), config.getoption("kg_deep")
        self.placement = CheckPlacement(config.rootpath, named, self._probe, deep=deep)
        self._spare_of: dict[tuple[Kernel, str], int | None] = {}
        self._prebuilding: Prebuilding | None = None
        self.baselines: dict[Baseline, CheckResult] = {}
        #: How many more workers may run checks beside this one's.
        self.most_extras = 0 if xdist or workers_for_mutants else starting.most_extras(config)
        self._started_early: list[Worker] = []

    @classmethod
    def of(cls, config: pytest.Config) -> "CheckExecutor":
        """Return the run's executor, making it when first asked."""
        if _EXECUTOR not in config.stash:
            config.stash[_EXECUTOR] = cls(config)
            config.add_cleanup(config.stash[_EXECUTOR].close)
        return config.stash[_EXECUTOR]

    def take_over(self, processes: starting.EarlyProcesses) -> None:
        """Make workers of processes that have started, which then load while this one imports the declarations."""
        self.most_extras = processes.most_extras
        self._started_early = [self._new_extra_worker(each) for each in processes.extras]
        for worker in self._started_early:
            worker.import_ahead(*processes.extras_modules)
        if self.placement.probes:
            processes.first.close()  # Another kind of file has declared kernels, and has started a worker.
        else:
            self._checks = self._new_worker(processes.first)
            self._checks.import_ahead(*processes.modules)
            # Its context is then ready by when this process has imported PyTorch too.
            if "torch" in processes.modules and "cuda" in self.placement.named:
                self._checks.begin("probe", TORCH.name, "cuda")

    def take_extras(self, wanted: int) -> list["CheckExecutor"]:
        """Return executors like this one with workers of their own, for the caller to close."""
        extras = [copy.copy(self) for _ in range(min(wanted, self.most_extras))]
        for extra in extras:
            extra._checks = self._started_early.pop(0) if self._started_early else self._new_extra_worker()
            extra._checks.start()
            extra._started_early = []
        self._close_early_workers()
        return extras

    def do_without_extras(self) -> None:
        self.most_extras = 0
        self._close_early_workers()

    def warm_up(self, kernel: Declared, request: Request) -> bool:
        """Have an extra worker start and open a check's device. Return whether it could."""
        assert isinstance(kernel, Kernel) and isinstance(self._checks, Worker)
        self._checks.require_variables(self._variables_for(kernel))
        try:
            probe = self._checks.probe(kernel.runner_name(request.backend), request.backend)
        except (DeclinedError, InterruptedError):
            return False
        first = self.placement.probes.get((kernel.runner_name(request.backend), request.backend), probe)
        return (probe.device, probe.capabilities) == (first.device, first.capabilities)

    def expect_death(self) -> None:
        """Start the worker's replacement now, since a control will kill it, unless other workers need the cores."""
        if isinstance(self._checks, Worker) and self._workers_on_host == 1 and not self.most_extras:
            self._checks.start_successor()

    @property
    def has_worker(self) -> bool:
        return isinstance(self._checks, Worker)

    def add(self, kernel: Kernel) -> None:
        """Note a collected kernel's files, so that those which share one are known to each other."""
        for backend, build in kernel.builds.items():
            for path in build.paths:
                self._kernels_of_file.setdefault((backend, path), {})[kernel] = None

    def why_not_run(self, kernel: Declared, request: Request) -> str | None:
        """Say which device or tool is missing for a check, if one is."""
        if why := self.placement.why_not_run(kernel, request):
            return why
        sanitizer = sanitizer_for(request.backend) if request.sanitized else None
        return why_missing(sanitizer) if sanitizer else None

    def with_device(self, kernel: Declared, request: Request) -> Request:
        """Send a check to a spare device, if its kernel needs a feature that the usual one lacks."""
        if not isinstance(kernel, Kernel) or request.sanitized:
            return request
        backend = request.backend
        if not self.placement.probe(kernel, backend).spares:
            return request
        if (kernel, backend) not in self._spare_of:
            if isinstance(self._checks, Worker):
                self._checks.require_variables(self._variables_for(kernel))
            runner = kernel.runner_name(backend)
            both = [each for each in (kernel, kernel.replaces) if each is not None and backend in each.builds]
            sources = [each for one in both for each in one.sources(backend)]
            with self.showing(f"choosing a device for {kernel.name}"):
                spare = self._checks.spare_for(runner, backend, sources)
            self._spare_of[kernel, backend] = spare.index if spare else None
            if spare is not None:
                self.placement.spares[runner, backend, spare.index] = spare
        return replace(request, spare=self._spare_of[kernel, backend])

    def check(self, kernel: Declared, request: Request) -> CheckReply:
        """Run one check."""
        if request.sanitized and isinstance(kernel, Kernel) and (sanitizer := sanitizer_for(request.backend)):
            return sanitize(sanitizer, self._new_sanitizer_worker, kernel, request)
        if self.settings.job_size is not None:
            request = replace(request, job_files=job_files(kernel, self._config))
        if isinstance(self._checks, Worker):
            self._checks.require_variables(self._variables_for(kernel))
        siblings = []
        if isinstance(kernel, Kernel) and (request.targets.chips or request.targets.unlaunched):
            siblings = self._siblings(kernel, request.backend)
        if self.has_worker:
            return self._checks.check(kernel, request, siblings)
        with reads_of(self._config).listening(is_foreign=False):
            reply = self._checks.check(kernel, request, siblings)
        if not request.is_control:
            reply.dependencies.add(observer_of(self._config).dependencies(kernel))
        return reply

    def compile_error(self, kernel: Kernel, backend: str) -> Finding | None:
        """Compile a kernel's sources with no device, and return the error if they compile for no target."""
        with self.showing(f"{kernel.name} for {backend}"):
            return self._checks.compile_error(kernel, backend, self.placement.chips(kernel, backend))

    def prebuild(self, checks: Iterable[tuple[Declared, Request]]) -> None:
        """Start to compile the slow sources of these checks side by side."""
        planned: list[Planned] = []
        for kernel, request in checks:
            if isinstance(kernel, Kernel):
                device = self.placement.probe(kernel, request.backend).device
                targets = [*([device.chip] if device else []), *(chip.target for chip in request.targets.chips)]
                planned += [(kernel, request.backend, target) for target in targets]
        self._prebuilding = Prebuilding(planned, self.settings, self._workers_on_host)
        self._config.add_cleanup(self._prebuilding.cancel)

    def finish_prebuilding(self) -> None:
        if self._prebuilding is not None:
            self._prebuilding.wait(Progress(self._display))
            self._prebuilding = None

    def interrupt(self) -> None:
        """End the check that another thread is waiting for."""
        if isinstance(self._checks, Worker):
            self._checks.kill()

    def close(self) -> None:
        """End the worker, if there is one."""
        if isinstance(self._checks, Worker):
            self._checks.close()
        self._close_early_workers()

    def _close_early_workers(self) -> None:
        while self._started_early:
            self._started_early.pop().close()

    def _variables_for(self, kernel: Declared) -> Variables:
        """Return the variables that collected files have set. A PyTorch kernel gets only its own file's."""
        alone = self._config.stash[STATE].variables.as_if_alone(kernel.file)
        return alone if isinstance(kernel, Kernel) and kernel.framework else {name: os.getenv(name) for name in alone}

    def _probe(self, runner: str, backend: str) -> Probe:
        """Open a device. An idle xdist worker only pretends to, so that it still collects any check that is named."""
        if self._must_count_gpus and (gpu_count := self._checks.count_gpus(runner, backend)):
            self._must_count_gpus = False
            self.is_idle = self.settings.worker_index >= gpu_count
            if gpu_count < self._workers_on_host:
                self._workers_on_host = gpu_count
                # An idle one needs no worker, and the others start theirs again with more of the cores.
                self.close()
                self._checks = self._new_checks()
        with self.showing(f"opening {backend}"):
            return Probe() if self.is_idle else self._open(runner, backend)

    def _open(self, runner: str, backend: str) -> Probe:
        """Have the worker open a device, while the other processes load what they will need for it."""
        if isinstance(self._checks, Worker):
            self._checks.begin("probe", runner, backend)
        # Unless it is named, a backend may well have no device.
        for worker in self._started_early if backend in self.placement.named else ():
            worker.import_ahead(runner_named(runner).drivers[backend], *runner_named(runner).controls)
        with contextlib.suppress(DeclarationError):
            runner_controls(runner_named(runner), backend)
        probe = self._checks.probe(runner, backend)
        if probe.device and backend in SHARED_BACKENDS and backend in (self.placement.named or [backend]):
            for worker in self._started_early[:OPENING_AT_ONCE]:
                worker.begin("probe", runner, backend)
        return probe

    def _new_checks(self) -> Checks:
        if not starting.uses_worker(self._config):
            from kernelgate._run.checker import Checker

            return Checker(self.settings, Heartbeat())
        return self._new_worker()

    def _new_worker(self, started: WorkerProcess | None = None) -> Worker:
        worker = Worker(starting.WORKER_MODULE, self.settings, started)
        worker.workers_on_host = self._workers_on_host
        return worker

    def _new_extra_worker(self, started: WorkerProcess | None = None) -> Worker:
        worker = self._new_worker(started)
        worker.settings = replace(self.settings, is_extra=True)
        worker.environment = EXTRA_VARIABLES
        return worker

    def _new_sanitizer_worker(self) -> Worker:
        worker = self._watched = self._new_worker()
        return worker

    def showing(self, title: str, watch: Callable[[], Status] | None = None) -> contextlib.AbstractContextManager[None]:
        """Show the progress of whatever is asked within the block, or else what `watch` tells."""
        self._watched = None
        return Progress(self._display).step(title, watch=watch or self.status)

    def status(self) -> Status:
        return (self._watched or self._checks).status()

    def _siblings(self, kernel: Kernel, backend: str) -> list[Sibling]:
        """List the other collected kernels, selected or not, that name one of this one's files."""
        sharing: dict[Kernel, None] = {}
        for path in kernel.builds[backend].paths:
            kernels = self._kernels_of_file.get((backend, path), {})
            # A built-in baseline was not collected, and has no siblings.
            if kernel in kernels:
                sharing |= kernels
        return [Sibling(other, self.placement.chips(other, backend)) for other in sharing if other is not kernel]
