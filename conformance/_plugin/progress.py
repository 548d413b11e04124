"""Where a pytest run shows its progress: on the real standard error, or through xdist's controller."""

import contextlib
import os
import sys
from typing import Any

import pytest

from kernelgate._plugin.state import STATE
from kernelgate.receipts._render.status_lines import Display, Row, display_on, is_turned_off

_DISPLAY = pytest.StashKey[Display]()


class _Forwarder(Display):
    """Sends an xdist worker's row to the controller."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def show(self, row: Row | None, worker: str = "") -> None:
        with contextlib.suppress(OSError):
            # execnet cannot send a file's name that is not UTF-8.
            self._channel.send(row and (row.text.encode(errors="replace").decode(), row.seconds, row.share))


def display_of(config: pytest.Config) -> Display:
    """Return the run's display, making it when first asked."""
    if _DISPLAY not in config.stash:
        config.stash[_DISPLAY] = _new_display(config)
    return config.stash[_DISPLAY]


def _new_display(config: pytest.Config) -> Display:
    if is_turned_off() or config.getoption("kg_is_child", False):
        return Display()
    if worker := config.stash[STATE].worker:
        return _Forwarder(worker.channel)
    if not config.pluginmanager.has_plugin("terminalreporter"):
        return Display()
    capture = config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        return _on_standard_error(config)


def _on_standard_error(config: pytest.Config) -> Display:
    try:
        # A copy, which pytest does not capture.
        stream = open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="replace")  # noqa: SIM115
    except (AttributeError, OSError, ValueError):
        return Display()

    def close() -> None:
        with contextlib.suppress(OSError):
            stream.close()

    config.add_cleanup(close)
    writer: Any = config.get_terminal_writer()
    display = display_on(stream)
    writer._file = display.beside(writer._file, writer._current_line)
    return display
