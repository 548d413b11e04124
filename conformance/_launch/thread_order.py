"""A second build of a kernel's OpenCL sources, whose work-items run in reverse order."""

import math
from collections.abc import Sequence
from enum import Enum
from pathlib import Path

from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.launcher_image import Launch
from kernelgate.receipts._format.math_flags import fast_math_flags
from kernelgate.runners._api.device import Capability, Function, Image, ImageDevice
from kernelgate.runners._errors import DeviceLostError, KernelFaultError
from kernelgate.runners._sources.reversed_items import WithReversedItems, with_reversed_items
from kernelgate.runners._sources.sources import Source

_WAIVE = "or check it with --kg-deep and waive this check in the policy"


class Order(Enum):
    """An order for the threads of a launch."""

    REVERSED = "reversed"
    #: The device's own order in the second build, which may round in another way than the first.
    USUAL = "usual"


class Reordering:
    """The second builds. No receipt pins their images: they only ever show a fault in the sources that it does pin."""

    #: What they do, for a failure's message.
    description = "work-items or groups in reverse order"

    def __init__(self, sources: Sequence[Source], device: ImageDevice, heartbeat: Heartbeat, cache: Path) -> None:
        self._device, self._heartbeat, self._cache = device, heartbeat, cache
        #: Each build's image, or why it has none.
        self._images: dict[Source, Image | KernelFaultError] = {}
        self._functions: dict[tuple[Source, str], Function | None] = {}
        self._notes: dict[str, None] = {}
        self._gaps: dict[str, None] = {}
        for source in sources:
            if source.path.suffix != ".cl":
                self._notes[f"{source.path.name} in one order only, since it is a ready image"] = None
        self._builds = {source: self._build(source) for source in sources if source.path.suffix == ".cl"}
        #: The orders to try. It is empty if no source has a second build.
        self.orders = (Order.REVERSED,) if self._builds else ()

    @property
    def notes(self) -> list[str]:
        """What was reordered so far, and what rightly was not."""
        return list(self._notes)

    @property
    def gaps(self) -> list[str]:
        """What should have been reordered so far and was not, each with its remedy."""
        return list(self._gaps)

    def function(self, source: Source, launch: Launch, order: Order) -> Function:
        """Get the second build of a function ready for one launch, or else return the usual one."""
        try:
            return self._second_function(source, launch, order) or launch.function
        except DeviceLostError:
            raise
        except KernelFaultError as fault:
            if math.prod((*launch.geometry.groups, *launch.geometry.threads)) > 1:
                lines = str(fault).splitlines()
                cause = next((line for line in lines if "error" in line), lines[0])
                gap = f"{source.path.name} in one order only, since its second build fails ({cause})"
                self._gaps[f"{gap}: mend that, {_WAIVE}"] = None
            return launch.function

    def _load(self, build: Source) -> Image | KernelFaultError:
        if build not in self._images:
            try:
                with self._heartbeat.working(f"compiling {build.path.name} for the other order"):
                    self._images[build] = self._device.load(build, self._cache)
            except DeviceLostError:
                raise
            except KernelFaultError as fault:
                self._images[build] = fault
        return self._images[build]

    def _find(self, build: Source, name: str) -> Function:
        image = self._load(build)
        if isinstance(image, KernelFaultError):
            raise KernelFaultError(image.reason, str(image))
        if (build, name) not in self._functions:
            self._functions[build, name] = None  # A template that does not compile is not tried again.
            with self._heartbeat.working(f"loading {name} for the other order"):
                self._functions[build, name] = image.function(name)
        if (function := self._functions[build, name]) is None:
            raise KernelFaultError("compile-error", f"it has no {name}")
        return function

    def _build(self, source: Source) -> WithReversedItems:
        on_vectors = Capability.VECTOR_SUB_GROUPS in self._device.capabilities
        build = with_reversed_items(source, fast_math_flags(source.options), on_vectors=on_vectors)
        while isinstance(fault := self._load(build), KernelFaultError) and (again := build.next_attempt(str(fault))):
            build = again
        return build

    def _second_function(self, source: Source, launch: Launch, order: Order) -> Function | None:
        """Return None if a source has no second build. Raises `KernelFaultError` if that fails."""
        if (build := self._builds.get(source)) is None:
            return None
        function = self._find(build if order is Order.REVERSED else build.in_usual_order(), launch.function.name)
        name, geometry = source.path.name, launch.geometry
        items = "sub-groups" if build.by_sub_group else "work-items"
        if what := " and ".join([items] * build.items + ["groups"] * build.groups):
            self._notes[f"{what} in reverse order"] = None
        if not build.groups:
            self._notes[f"the groups of {name} in one order only, since one may wait for another"] = None
        if not build.items:
            kept = f"the work-items of {name} in one order only, since it calls sub-group or work-group functions"
            if math.prod(geometry.threads) > 1 and geometry.shared_bytes + function.resources.shared_bytes:
                self._gaps[f"{kept} beside local memory: gate it on a GPU, {_WAIVE}"] = None
            else:
                self._notes[kept] = None
        return function


def reordering_for(
    sources: Sequence[Source], device: ImageDevice, heartbeat: Heartbeat, cache: Path
) -> Reordering | None:
    """Return the second builds, on a device that always runs work-items in one order."""
    return Reordering(sources, device, heartbeat, cache) if Capability.FIXED_ORDER in device.capabilities else None
