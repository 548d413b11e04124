"""Find the kernels that a PyTorch launcher starts from C++ or in a graph, and swap in their second builds."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from kernelgate._launch.schedules import Scheduling
from kernelgate.runners._api.device import Geometry
from kernelgate.runners._api.host_code import HostActivity, LibraryDevice
from kernelgate.runners._api.scheduler import Original, SecondBuild
from kernelgate.runners._drivers.torch.device import TorchDevice
from kernelgate.runners._drivers.torch.native_launches import NativeLaunches
from kernelgate.runners._errors import StaleProcessError, UnavailableError
from kernelgate.runners._images.symbols import name_of


class NativeWatch:
    """Watching slows launches, so it watches only each shape's first call until it has seen such a kernel."""

    def __init__(self, device: TorchDevice, scheduling: Scheduling | None, *, is_in_worker: bool) -> None:
        self._device, self._scheduling, self._is_in_worker = device, scheduling, is_in_worker
        #: Whether an earlier check has called the launcher, which may then have captured a graph unseen.
        self._has_run_before = False
        self._launches = NativeLaunches()
        #: The handles that Triton's own launches have told the schedules of, and those of their second builds.
        self._in_triton: set[int] = set()
        self._shapes: set[Hashable] = set()
        self._has_seen_kernel = False
        #: Where the names of a call's kernels go, if they are asked for.
        self._names: list[str] | None = None
        #: The device that has watched launches in this check, and whether it is watching now.
        self._watcher: LibraryDevice | None = None
        self._is_watching = False

    def see_in_triton(self, original: Original, geometry: Geometry) -> SecondBuild | None:
        second = self._scheduling.see(original, geometry) if self._scheduling else None
        self._in_triton |= {original.handle, (second or original).handle}
        return second

    def names_launched_by(self, call: Callable[[], object]) -> list[str]:
        names: list[str] = []
        self._names = names
        try:
            call()
        finally:
            self._names = None
        return names

    @contextlib.contextmanager
    def watching(self, shape: Hashable) -> Iterator[None]:
        """Surround a call of the launcher."""
        scheduling, activity = self._scheduling, None
        is_wanted = (
            scheduling is not None and scheduling.is_wanted and (self._has_seen_kernel or shape not in self._shapes)
        )
        with contextlib.ExitStack() as stack:
            if scheduling is not None and (is_wanted or self._names is not None):
                activity = self._start(scheduling, stack, is_wanted=is_wanted)
            yield
        if activity is not None and self._names is not None:
            self._names += [name_of(launch.traced.name) for launch in (*activity.launches, *activity.replayed)]
            self._names += ["a CUDA graph"] if activity.has_unknown_graph else []
        elif activity is not None and scheduling is not None:
            self._shapes.add(shape)
            self._tell(scheduling, activity)

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Leave our own launches out."""
        with self._watcher.unwatched() if self._watcher and self._is_watching else contextlib.nullcontext():
            yield

    def release(self) -> None:
        """End a check."""
        if self._scheduling is not None:
            self._scheduling.is_wanted = False
        if self._watcher is not None:
            self._watcher.stop_watching()
        self._watcher, self._shapes, self._has_run_before = None, set(), True

    def _start(self, scheduling: Scheduling, stack: contextlib.ExitStack, *, is_wanted: bool) -> HostActivity | None:
        try:
            self._watcher = self._device.watcher
            activity = stack.enter_context(self._watcher.watching(lambda _: None, scheduling.swaps))
        except UnavailableError as error:
            if is_wanted:
                scheduling.miss("any kernels that C++ launches", str(error))
            return None
        self._is_watching = True
        stack.callback(setattr, self, "_is_watching", False)
        return activity

    def _tell(self, scheduling: Scheduling, activity: HostActivity) -> None:
        if activity.has_unknown_graph:
            if self._is_in_worker and self._has_run_before:
                raise StaleProcessError("the launcher replays a graph whose capture was not seen")
            scheduling.miss_graph()
        direct = [launch for launch in activity.launches if launch.handle not in self._in_triton]
        previous = None
        for launch in (*direct, *activity.replayed):
            if original := self._launches.original_of(launch):
                # Only a kernel with a second build can be overtaken.
                geometry, self._has_seen_kernel = launch.traced.geometry, True
                scheduling.see(original, replace(geometry, is_dependent=geometry.is_dependent and bool(previous)))
            previous = original
        # A graph that is known must not change unseen.
        self._has_seen_kernel |= activity.replayed_graph
