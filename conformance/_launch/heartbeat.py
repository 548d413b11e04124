"""What the worker is doing, kept in shared memory so that it can be shown, and its death or silence explained."""

import contextlib
import functools
import json
import mmap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kernelgate.receipts._progress import Status
from kernelgate.runners._errors import KernelFaultError, UnavailableError

HEARTBEAT_BYTES = 16384
# The activity's serial number comes first, then the rest of it, and then the stages.
_ACTIVITY_AT, _STAGES_AT = 8, 8192
_MOST_STAGES_CHARACTERS = 300
#: Stands for a reason code where a death would be no fault of the kernel's, and leaves its check not run.
NOT_RUN = "not-run"
_MOST_WHERE_CHARACTERS = 150
_MOST_CAUSE_CHARACTERS = 400


class Activity(NamedTuple):
    """One step of the worker's. `serial` changes with every step, so a reader can tell how long one has lasted."""

    serial: int = 0
    where: str = "starting"
    #: Whether the time limit for a launch applies.
    is_launch: bool = False
    #: The reason code that the check fails with, if the worker dies now.
    reason_for_death: str = "crash"
    #: A fault that has been seen already, and that would explain such a death.
    cause: str = ""
    #: Whether this step is within `Heartbeat.trying`, so that a death now is no fault of the kernel's.
    is_trial: bool = False
    #: What comes before `where` in a line of progress. None leaves the step out of that line.
    verb: str | None = None
    #: What to do about a death, at a shape that is not served.
    advice: str = ""


class Heartbeat:
    """Both ends of that memory: the worker writes it, and pytest reads it."""

    def __init__(self, file_descriptor: int = -1) -> None:
        self._memory = mmap.mmap(file_descriptor, HEARTBEAT_BYTES)
        self._current = Activity(where="between launches")
        self._serial = 0
        self._is_trial = False
        #: The outermost is first.
        self._stages: dict[object, Status] = {}

    def launching(
        self, where: str, reason_for_death: str, advice: str = "", *, is_timed: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """Mark a call of the launcher."""
        return self._during(
            Activity(
                where=where, is_launch=is_timed, reason_for_death=reason_for_death, verb="launching ", advice=advice
            )
        )

    def working(self, where: str) -> contextlib.AbstractContextManager[None]:
        """Mark work that may rightly take much longer than a launch."""
        return self._during(Activity(where=where, reason_for_death=self._current.reason_for_death, verb=""))

    @contextlib.contextmanager
    def stage(self, text: str = "", share: float | None = None) -> Iterator[Callable[[Status], None]]:
        """Name a part of a check for its line of progress, and give a function that renames it.

        Stages nest. They have no bearing on time limits, or on how a death is reported.
        """
        key = object()

        def rename(status: Status) -> None:
            self._drop_from(key)
            self._stages[key] = status
            self._publish_stages()

        rename(Status(text, share))
        try:
            yield rename
        finally:
            self._drop_from(key)
            self._publish_stages()

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Mark launches that ask more than the kernel promises. If one kills the worker, the check is rerun."""
        was_trial, self._is_trial = self._is_trial, True
        try:
            yield
        finally:
            self._is_trial = was_trial
            self.beat()

    def beat(self) -> None:
        """Start the current step's time again, since it has made progress."""
        self._publish(self._current)

    def blame(self, error: KernelFaultError | UnavailableError) -> None:
        """Name the fault to report if the worker dies in this step, as it does when host code exits on an error."""
        reason = error.reason if isinstance(error, KernelFaultError) else NOT_RUN
        self._publish(self._current._replace(reason_for_death=reason, cause=str(error)[:_MOST_CAUSE_CHARACTERS]))

    def read(self) -> Activity:
        return Activity(int.from_bytes(self._memory[:_ACTIVITY_AT]), *self._read(_ACTIVITY_AT))

    def status(self) -> Status:
        """Say what the check is doing: its stages, and then its latest step."""
        stages, activity = Status(*self._read(_STAGES_AT)), self.read()
        step = "" if activity.verb is None else activity.verb + activity.where
        return stages._replace(text=", ".join(filter(None, (stages.text, step))))

    def _read(self, start: int) -> Any:
        try:
            return json.loads(self._memory[start:].partition(b"\0")[0])
        except ValueError:
            return ()  # Nothing is written yet, or it is being written.

    def _write(self, start: int, fields: tuple[object, ...]) -> None:
        text = _encoded(fields)
        self._memory[start : start + len(text)] = text

    def _drop_from(self, key: object) -> None:
        """Forget a stage and those within it, which a generator that was not run to its end may have left open."""
        while key in self._stages:
            self._stages.popitem()

    def _publish_stages(self) -> None:
        stages = list(self._stages.values())
        text = ", ".join(each.text for each in stages if each.text)[:_MOST_STAGES_CHARACTERS]
        self._write(_STAGES_AT, (text, next((each.share for each in stages if each.share is not None), None)))

    @contextlib.contextmanager
    def _during(self, activity: Activity) -> Iterator[None]:
        outer = self._current
        self._publish(activity)
        try:
            yield
        finally:
            afterwards = outer._replace(where=f"between launches, the last {activity.where}", verb=None)
            self._publish(outer if outer.is_launch else afterwards)
            self._current = outer

    def _publish(self, activity: Activity) -> None:
        self._serial += 1
        self._current = activity
        _, where, is_launch, reason, cause, _, *rest = activity
        self._write(_ACTIVITY_AT, (where[:_MOST_WHERE_CHARACTERS], is_launch, reason, cause, self._is_trial, *rest))
        self._memory[:_ACTIVITY_AT] = self._serial.to_bytes(_ACTIVITY_AT)


@functools.lru_cache(maxsize=256)
def _encoded(fields: tuple[object, ...]) -> bytes:
    return json.dumps(fields).encode() + b"\0"
