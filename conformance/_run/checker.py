"""Run one check in this process, on devices and images that stay loaded between checks."""

import contextlib
import functools
import gc
import pkgutil
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelgate._declare.builtin_controls import build_library_controls
from kernelgate._declare.collective import Collective
from kernelgate._declare.declared import Declared
from kernelgate._declare.implied import with_implications
from kernelgate._declare.kernel import Kernel
from kernelgate._gates.table import GATE_RECORDS
from kernelgate._judge.check import CheckContext, Finding, GateResult
from kernelgate._judge.request import Behaviour, CheckReply, Probe, Request, Settings, Sibling
from kernelgate._launch.harness import Harness
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launches import Conditions
from kernelgate._run.trials import DeclarationSearch
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._progress import Status
from kernelgate.references._protocol import offloading, on_gpu
from kernelgate.runners._api.device import Device, ImageDevice
from kernelgate.runners._chips.table import Chip
from kernelgate.runners._compilers.cache import default_folder
from kernelgate.runners._drivers.torch import process
from kernelgate.runners._errors import DeviceLostError, KernelFaultError, StaleProcessError, UnavailableError
from kernelgate.runners._platform import keep_freed_memory
from kernelgate.runners._registry import LIBRARY, alike_devices, count_gpus, is_built_in, open_device, spare_devices
from kernelgate.runners._sources.sources import Source

if TYPE_CHECKING:
    from kernelgate._collectives.checker import CollectiveChecker

# A kernel's checks follow each other, so only controls and `replaces` come back to an earlier harness.
_MOST_HARNESSES = 32


class _HarnessKey(NamedTuple):
    kernel: Kernel
    variant: str
    backend: str
    fault: str | None
    spare: int | None


class Checker:
    """Opens devices, builds harnesses, and hands each request to its gate."""

    def __init__(self, settings: Settings, heartbeat: Heartbeat, *, is_worker: bool = False) -> None:
        keep_freed_memory()
        self._settings = settings
        self._is_worker = is_worker
        self.heartbeat = heartbeat
        self._devices: dict[tuple[str, str], Device] = {}
        self._spares: dict[tuple[str, str, int], Device] = {}
        #: The index of the running check's device, if that is not the usual one.
        self._spare: int | None = None
        self._indices: dict[tuple[str, str], int] = {}
        #: The most recently used is last.
        self._harnesses: dict[_HarnessKey, Harness] = {}
        #: That of the latest kernel with wrong outputs.
        self._search: DeclarationSearch | None = None

    def probe(self, runner: str, backend: str) -> Probe:
        """Open a device, and describe it or say why there is none."""
        try:
            device = self._device(runner, backend)
            if runner == LIBRARY.name:
                build_library_controls(backend)
            spares = tuple(spare_devices(runner, backend, self._settings.devices))
            return Probe(device.info, self._indices[runner, backend], device.all_capabilities(), spares=spares)
        except UnavailableError as error:
            return Probe(unavailable=str(error))
        except (KernelFaultError, MemoryError) as error:
            return Probe(unavailable=f"our own kernel fails on it: {error}", crashed=True)

    def spare_for(self, runner: str, backend: str, sources: Sequence[Source]) -> Probe | None:
        """Find a device that has what some sources need, if the usual one lacks it."""

        def lacks_feature(device: Device) -> bool:
            with self.heartbeat.working(f"compiling {', '.join(source.path.name for source in sources)}"):
                cache = default_folder()
                return isinstance(device, ImageDevice) and any(
                    device.lacks_feature_for(each, cache) for each in sources
                )

        if lacks_feature(self._device(runner, backend)):
            for index in spare_devices(runner, backend, self._settings.devices):
                with contextlib.suppress(UnavailableError, KernelFaultError, MemoryError):
                    if not lacks_feature(device := self._device(runner, backend, index)):
                        return Probe(device.info, index, device.all_capabilities())
        return None

    def status(self) -> Status:
        return self.heartbeat.status()

    def count_gpus(self, runner: str, backend: str) -> int:
        try:
            return count_gpus(runner, backend, self._settings.devices)
        except UnavailableError:
            return 0

    def compile_error(self, kernel: Kernel, backend: str, chips: Sequence[Chip]) -> Finding | None:
        """Compile a kernel's sources with no device, and return the error if they compile for no target."""
        from kernelgate._gates.limits.compiling import compile_error

        try:
            return compile_error(kernel, backend, chips, self.heartbeat)
        except Exception:
            return self._own_failure([]).result.findings[0]

    def check(self, kernel: Declared, request: Request, siblings: Sequence[Sibling] = ()) -> CheckReply:
        """Run one check. It never raises: a fault of our own fails the check too."""
        self._spare = request.spare
        try:
            with process.keeping_subnormals():
                if isinstance(kernel, Collective):
                    return self._collectives.check(kernel, request)
                return GATE_RECORDS[request.gate].check(self, kernel, request, siblings)
        except Exception:
            return self._own_failure([])

    def on_device(self, kernel: Kernel, request: Request) -> CheckReply:
        """Run a gate on the device at hand, and turn whatever stops it into a result."""
        gate = GATE_RECORDS[request.gate]
        run = gate.run_sanitized if request.sanitized and gate.run_sanitized else gate.run
        harnesses: list[Harness] = []
        context = None
        try:
            harnesses.append(self.harness(kernel, request.variant, request.backend, request.fault))
            harnesses[0].allows_trials = request.allows_trials
            if kernel.replaces is not None:
                variants = kernel.replaces.variant_values
                variant = request.variant if request.variant in variants else next(iter(variants))
                harnesses.append(self.harness(kernel.replaces, variant, request.backend))
            context = CheckContext(
                harness=harnesses[0],
                seed=self._settings.seed,
                known_reasons=kernel.known_reasons(request.gate, request.backend),
                replaced=harnesses[1] if kernel.replaces else None,
                is_control=request.is_control,
                is_mutant=request.mutation is not None,
                saved_failure=Path(request.saved_failure) if request.saved_failure else None,
                # Controls show what a default run can see, so they get no more than it does.
                deep_seconds=None if request.is_control else self._settings.deep_seconds,
            )
            key = kernel.builds[request.backend].runner.name, request.backend
            with offloading(lambda: on_gpu(self._indices[key]) if request.backend == "cuda" else None) as offload:
                offload.wait_for_kernels = context.harness.wait_for_queue
                result = context.with_unheld(run(context))
                result.detail = "; ".join(filter(None, (result.detail, offload.describe())))
                self._list_kernels(context)
                if self._settings.advises:
                    self._try_declarations(context, request, result)
        except KernelFaultError as fault:
            return self._failure(Finding.of(fault), harnesses, must_restart=isinstance(fault, DeviceLostError))
        except StaleProcessError as error:
            result = GateResult(Outcome.NOT_RUN, str(error))
            return CheckReply(result, must_restart=True, needs_new_process=True, preload=error.preload)
        except UnavailableError as error:
            for harness in harnesses:
                harness.release()
            return CheckReply(GateResult(Outcome.NOT_RUN, str(error)))
        except MemoryError as error:
            result = GateResult(Outcome.NOT_RUN, f"out of memory: {error}")
            if context is not None:
                result = context.with_unheld(context.report(result.outcome, [result.detail]))
            return _reply(result, harnesses, must_restart=True)
        except Exception:
            return self._own_failure(harnesses)
        if context.saved_failure is not None and not result.findings:
            with contextlib.suppress(OSError):
                context.saved_failure.unlink()
        reply = _reply(result, harnesses, must_restart=context.device_lost, with_facts=not context.is_builtin_control)
        return replace(reply, cause=context.launcher_error, behaviour=Behaviour(f"{context.outputs_checksum:08x}"))

    def harness(self, kernel: Kernel, variant: str, backend: str, fault: str | None = None) -> Harness:
        """Return a kernel's harness on the device at hand, of the class that its runner names."""
        key = _HarnessKey(kernel, variant, backend, fault, self._spare)
        harness = self._harnesses.pop(key, None)
        if harness is None:
            self._drop_old_harnesses()
            runner = kernel.builds[backend].runner
            harness_class: type[Harness] = pkgutil.resolve_name(runner.harness)
            device = self._device(runner.name, backend, self._spare)
            subject = with_implications(kernel, backend, device.info)
            if fault:
                subject = subject.planted(kernel.fault_named(fault))
            harness = harness_class(subject, kernel.variant_values[variant], device, self.heartbeat)
            harness.is_in_worker = self._is_worker
        self._harnesses[key] = harness
        return harness

    def forget(self, kernel: Kernel) -> None:
        """Let go of a kernel that will not be checked again, and so of the module and the graphs that it holds."""
        self._harnesses = {key: each for key, each in self._harnesses.items() if key.kernel is not kernel}
        self._search = None

    @functools.cached_property
    def _collectives(self) -> "CollectiveChecker":
        from kernelgate._collectives.checker import CollectiveChecker

        return CollectiveChecker(self._settings, self.heartbeat)

    def _list_kernels(self, context: CheckContext) -> None:
        """Launch the largest served shape once more, to record what it runs. Nothing here fails a check."""
        harness, kernel = context.harness, context.kernel
        # If the profiler kills the worker, the check is run again without trials.
        if (
            context.is_control
            or context.device_lost
            or context.unheld
            or (self._is_worker and not harness.allows_trials)
        ):
            return

        def launch() -> None:
            case = context.ordinary_case(max(kernel.served, key=kernel.op.work))
            harness.run(case.stored, case.shape, Conditions())

        with self.heartbeat.trying(), self.heartbeat.stage("listing its device kernels"):
            try:
                harness.list_kernels(launch)
            except Exception as error:
                context.device_lost |= isinstance(error, DeviceLostError)

    def _try_declarations(self, context: CheckContext, request: Request, result: GateResult) -> None:
        """Add to the findings of wrong outputs the declaration that passes, if one does. The check fails either way."""
        # If another gate's launches kill the worker, the check is run again without trials.
        if context.is_control or not context.counterexamples or (self._is_worker and not request.allows_trials):
            return
        if self._search is None or self._search.harness is not context.harness:
            self._search = DeclarationSearch(context, request.backend)
        with self.heartbeat.trying(), self.heartbeat.stage("trying declarations"):
            self._search.advise(context, request.gate, result)

    def _own_failure(self, harnesses: Sequence[Harness]) -> CheckReply:
        added = [name for name, _ in self._devices if not is_built_in(name)]
        culprit = f"kernelgate or the runner {added[-1]}" if added else "kernelgate itself"
        finding = Finding("crash", f"{culprit} failed; please report this", log=traceback.format_exc())
        return replace(self._failure(finding, harnesses, must_restart=True), is_own_failure=True)

    def _failure(self, finding: Finding, harnesses: Sequence[Harness], *, must_restart: bool) -> CheckReply:
        return _reply(GateResult.failure(finding), harnesses, must_restart=must_restart)

    def _drop_old_harnesses(self) -> None:
        if len(self._harnesses) >= _MOST_HARNESSES:
            self._harnesses = dict(list(self._harnesses.items())[_MOST_HARNESSES // 2 :])
            # A harness is in a cycle, and the collector does not know how much a driver holds for it.
            gc.collect()

    def _device(self, runner: str, backend: str, spare: int | None = None) -> Device:
        settings = self._settings
        deep = settings.deep_seconds is not None
        if spare is not None:
            if (runner, backend, spare) not in self._spares:
                self._spares[runner, backend, spare] = open_device(runner, backend, [str(spare)], deep=deep)
            return self._spares[runner, backend, spare]
        if (key := (runner, backend)) not in self._devices:
            alike = alike_devices(runner, backend, settings.devices)
            index = self._indices[key] = alike[settings.worker_index % len(alike)]
            self._devices[key] = open_device(runner, backend, [str(index)], deep=deep)
        return self._devices[key]


def _reply(
    result: GateResult, harnesses: Sequence[Harness], *, must_restart: bool, with_facts: bool = True
) -> CheckReply:
    """Free the harnesses' buffers, and record the code that they ran. The first is the kernel's own."""
    reply = CheckReply(result, must_restart=must_restart or any(each.has_tainted_process for each in harnesses))
    for harness in reversed(harnesses):
        harness.release()
        reply.add_code_of(harness)
        if with_facts:
            reply.libraries |= harness.libraries()
            reply.facts = harness.facts()
    return reply
