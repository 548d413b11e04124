"""Compile the sources that no other check of a run compiles, so that a run cannot pass with a broken one."""

import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kernelgate._declare.kernel import Kernel
from kernelgate._declare.options import Refused
from kernelgate._judge.check import Finding
from kernelgate._launch.chip_harness import ChipHarness, SharedByChips
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate.runners._chips.table import Chip, built_in
from kernelgate.runners._compilers.errors import MISSING_HEADER
from kernelgate.runners._drivers.offline import ChipDevice
from kernelgate.runners._errors import KernelFaultError, UnavailableError

# Most sources compile for these, so they are tried first.
_USUAL_CHIPS = ("sm_90", "gfx942", "pvc")
# Some instructions, such as wgmma and tcgen05, exist only in the target that is specific to a chip.
_SPECIFIC_TARGETS = ("sm_90", "sm_100", "sm_120", "sm_121")


def compile_error(kernel: Kernel, backend: str, chips: Sequence[Chip], heartbeat: Heartbeat) -> Finding | None:
    """Return the first error of a kernel whose sources compile for no target. `chips` are those that it serves.

    Return None if the compiler or a header is not on this machine.
    """
    first = None
    for chip in _targets(backend, chips):
        try:
            _compile(kernel, chip, heartbeat)
        except UnavailableError:
            continue
        except KernelFaultError as fault:
            # The machine that has the device may well have the header.
            if MISSING_HEADER.search(str(fault)):
                return None
            if fault.reason != "no-code":
                first = first or Finding.of(fault)
        else:
            return None
    return first


def _targets(backend: str, served: Sequence[Chip]) -> Iterator[Chip]:
    known = sorted(built_in().values(), key=lambda chip: chip.name not in _USUAL_CHIPS)
    for chip in dict.fromkeys([*served, *known]):
        if chip.backend == backend:
            yield chip
            if chip.target in _SPECIFIC_TARGETS:
                yield replace(chip, target=f"{chip.target}a")


def _compile(kernel: Kernel, chip: Chip, heartbeat: Heartbeat) -> None:
    """Compile the sources for each variant."""
    runner = kernel.builds[chip.backend].runner
    harness_class: type[ChipHarness] = pkgutil.resolve_name(runner.chip_harness)
    device = ChipDevice(chip, runner.name, kernel.pipelines, {})
    for variant in kernel.variant_values.values():
        harness = harness_class(kernel, variant, device, heartbeat, SharedByChips())
        try:
            harness.compile(min(kernel.served, key=kernel.op.elements))
        except (Refused, MemoryError):
            pass
        except KernelFaultError as fault:
            # What else the launcher does wrong for this chip is for gate 5 to say, if the chip is served.
            if fault.reason == "compile-error" or harness.cannot_load:
                raise
