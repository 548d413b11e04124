"""Say what long work is doing, and how far it has come."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernelgate.receipts._render.status_lines import Display, Row, display_on

_FIRST_SECONDS = 2.0
_TICK_SECONDS = 0.2
# Between two updates, however fast the steps or their items go by.
_LEAST_SECONDS = 0.1


class Status(NamedTuple):
    """What is being done within a step, and the share of it that is done, where that is known."""

    text: str = ""
    share: float | None = None


class Progress:
    """The progress of one command or check, whose steps run one after another.

    It shows nothing in its first two seconds, or outside a step. The default display is on standard error.
    """

    def __init__(self, display: Display | None = None) -> None:
        self._display = display or display_on(sys.stderr)
        self._started = time.monotonic()
        self._next_tick = self._started + _FIRST_SECONDS
        self._title = ""
        self._total = self._done = 0
        self._in_bytes = self._is_shown = False
        self._watch: Callable[[], Status] | None = None

    @contextlib.contextmanager
    def step(
        self, title: str, total: int = 0, *, in_bytes: bool = False, watch: Callable[[], Status] = Status
    ) -> Iterator[None]:
        """Show a step while the block runs. `total` counts its items or bytes, and is 0 where that is not known.

        Another thread calls `watch` a few times a second, so the work itself need not stop to report.
        """
        self._title, self._total, self._in_bytes, self._done, self._watch = title, total, in_bytes, 0, watch
        is_over = threading.Event()
        ticker = threading.Thread(target=self._tick_until, args=(is_over,), name="kernelgate progress", daemon=True)
        with self._display.sharing_terminal():
            ticker.start()
            try:
                self._tick()
                yield
            finally:
                is_over.set()
                ticker.join()
                self._watch = None
                if self._is_shown:
                    self._is_shown = False
                    self._display.show(None)

    def advance(self, amount: int = 1) -> None:
        """Count some of the current step's work as done."""
        self._done += amount
        self._tick()

    def _tick_until(self, is_over: threading.Event) -> None:
        while not is_over.wait(_TICK_SECONDS):
            self._tick()

    def _tick(self) -> None:
        now = time.monotonic()
        if self._watch is None or now < self._next_tick:
            return
        self._next_tick, self._is_shown = now + _LEAST_SECONDS, True
        text, share = self._watch()
        if self._total:
            text, share = ", ".join(filter(None, (self._count(), text))), self._done / self._total
        self._display.show(Row(f"{self._title}: {text}" if text else self._title, now - self._started, share))

    def _count(self) -> str:
        if not self._in_bytes:
            return f"{self._done}/{self._total}"
        # Some bytes are read twice, so reaching the total does not end the step.
        return f"{min(100 * self._done // self._total, 99)}% of {self._total >> 20} MiB"
