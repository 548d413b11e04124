"""Stop a run in good order when it is signalled, and keep its output from failing or from steering a CI runner."""

import contextlib
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, TextIO

import pytest

from kernelgate.receipts._render.escaping import for_log, for_terminal

#: Ctrl-C, a cancelled CI job, a closed terminal, and Ctrl-\.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# After this long without reaching pytest, an interrupt must have been swallowed.
_UNWINDING_SECONDS = 2.0
# How long further signals leave a run alone to write its receipt.
_FINISHING_SECONDS = 10.0


class StopSignals:
    """Turns the first signal into a Ctrl-C, and keeps later ones from breaking into the end of the run."""

    def __init__(self, config: pytest.Config, numbers: tuple[signal.Signals, ...]) -> None:
        self._raised_at = -_UNWINDING_SECONDS
        self._finishing_at: float | None = None
        self._was_signalled = self._is_over = False
        # A signal that is ignored, as under nohup, or that has another handler, stays as it is.
        self._defaults: dict[int, Any] = {
            number: handler
            for number in numbers
            if (handler := signal.getsignal(number)) in (signal.SIG_DFL, signal.default_int_handler)
            and threading.current_thread() is threading.main_thread()
        }
        for number in self._defaults:
            signal.signal(number, self._handle)
        config.add_cleanup(self._close)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Any:
        self._finishing_at = time.monotonic()
        return (yield)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        now, self._was_signalled = time.monotonic(), True
        if self._finishing_at is None:
            if now - self._raised_at >= _UNWINDING_SECONDS:
                self._raised_at = now
                raise KeyboardInterrupt
        elif now - self._finishing_at >= _FINISHING_SECONDS:
            # Either a teardown hangs, or a program that called `pytest.main` has gone on.
            signal.signal(number, self._defaults[number] if self._is_over else signal.SIG_DFL)
            signal.raise_signal(number)

    def _close(self) -> None:
        self._is_over = True
        self._finishing_at = time.monotonic()
        # After one signal, another may still come while Python exits.
        if not self._was_signalled:
            for number, handler in self._defaults.items():
                signal.signal(number, handler)


def guard_output(config: pytest.Config) -> None:
    """Filter all that pytest reports: its failures, captured output, paths and short summary hold foreign text."""
    if (reporter := config.pluginmanager.get_plugin("terminalreporter")) is None:
        return
    writer: Any = config.get_terminal_writer()
    # The stream itself may be captured just now.
    write, is_terminal = writer.write, bool(reporter.isatty)

    def filtered(text: str, **options: bool) -> None:
        # pytest itself goes back to the start of a line only to show its progress.
        start = "\r" if is_terminal and text.startswith("\r") else ""
        write(start + for_log(for_terminal(text.removeprefix(start), colour=writer.hasmarkup)), **options)

    writer.write, writer._file = filtered, _UnfailingOutput(writer._file)


class _UnfailingOutput:
    """A stream that drops its text once its pipe or terminal is closed, or its disk is full."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
        except OSError:
            self._drop()
        # pytest's capturing flushes this stream too, and would fail on text that is still in it.
        self.flush()

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._drop()

    def _drop(self) -> None:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
            self._stream.flush()
