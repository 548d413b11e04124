"""Where progress is shown: on a terminal as lines that are redrawn and then erased, and in a log now and then.

Both share their place with pytest, which leaves its own line unfinished for as long as a test runs. rich's `Live`
would overwrite that line.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from kernelgate.receipts._render.escaping import for_log, one_line

_SECONDS_BETWEEN_LINES = 10.0
_MOST_CHARACTERS = 300
_BAR_WIDTH = 12
_ERASE_BELOW = "\x1b[J"
# Unlike a line feed, this keeps the column. It scrolls at the foot of the screen.
_DOWN = "\x1bD"
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


class Row(NamedTuple):
    """What one piece of work is doing, for how long it has run, and the share of it that is done."""

    text: str
    seconds: float
    share: float | None = None

    @property
    def elapsed(self) -> str:
        return "{}:{:02}".format(*divmod(int(self.seconds), 60))


class Display:
    """Shows nothing."""

    def show(self, row: Row | None, worker: str = "") -> None:
        """Replace a worker's row, or with None remove it. Any thread may call this."""

    def beside(self, stream: TextIO, unfinished: str = "") -> Any:
        """Wrap a stream that prints where the rows are, so that the two do not mix. `unfinished` is its open line."""
        return stream

    def sharing_terminal(self) -> contextlib.AbstractContextManager[None]:
        """Keep what is printed within the block clear of the rows."""
        return contextlib.nullcontext()


def display_on(stream: TextIO | None) -> Display:
    """Return the display that suits a stream."""
    if stream is None or is_turned_off():
        return Display()
    return _Terminal(stream) if _is_terminal(stream) and os.environ.get("TERM") != "dumb" else _Log(stream)


def is_turned_off() -> bool:
    return os.environ.get("KERNELGATE_PROGRESS") == "0"


class _OnStream(Display):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._lock = threading.RLock()
        #: The other output's last line, until that ends.
        self._unfinished = ""

    def beside(self, stream: TextIO, unfinished: str = "") -> Any:
        self._unfinished = unfinished or self._unfinished
        return _SharedStream(stream, self)

    def write_other(self, stream: TextIO, text: str) -> int:
        with self._lock:
            self._make_room()
            count = stream.write(text)
            stream.flush()
            self._unfinished = (self._unfinished + text).rpartition("\n")[2][-_MOST_CHARACTERS * 4 :]
            self._draw()
        return count

    def _make_room(self) -> None:
        """Leave the stream as the other output last left it."""

    def _draw(self) -> None:
        """Show again what had to make room."""

    def _write(self, text: str) -> None:
        # A closed pipe or a full disk is no reason to stop the work.
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()


class _Log(_OnStream):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._next_line_at: dict[str, float] = {}
        self._has_cut_line = False

    def show(self, row: Row | None, worker: str = "") -> None:
        with self._lock:
            now = time.monotonic()
            if row is None or now < self._next_line_at.get(worker, now):
                return
            self._next_line_at[worker] = now + _SECONDS_BETWEEN_LINES
            start = "\n" if self._unfinished and not self._has_cut_line else ""
            self._has_cut_line = bool(self._unfinished)
            self._write(f"{start}kernelgate: {row.elapsed} {for_log(_text(row, worker))}\n")

    def beside(self, stream: TextIO, unfinished: str = "") -> Any:
        with contextlib.suppress(OSError, ValueError):
            if os.path.sameopenfile(stream.fileno(), self._stream.fileno()):
                return super().beside(stream, unfinished)
        return stream

    def _make_room(self) -> None:
        # The line is begun again, so that whatever reads the log finds a test's name beside its outcome.
        if self._has_cut_line:
            self._has_cut_line = False
            self._write(self._unfinished)


class _Terminal(_OnStream):
    """Draws below the cursor and puts it back, so that nothing has to be undone if this process is killed."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._rows: dict[str, Row] = {}
        self._is_drawn = False

    def show(self, row: Row | None, worker: str = "") -> None:
        with self._lock:
            if row is None or _is_debugging():
                self._rows.pop(worker, None)
            else:
                self._rows[worker] = row
            if self._rows:
                self._draw()
            else:
                self._make_room()

    def beside(self, stream: TextIO, unfinished: str = "") -> Any:
        return super().beside(stream, unfinished) if _is_terminal(stream) else stream

    @contextlib.contextmanager
    def sharing_terminal(self) -> Iterator[None]:
        with contextlib.redirect_stdout(self.beside(sys.stdout)), contextlib.redirect_stderr(self.beside(sys.stderr)):
            yield

    def _make_room(self) -> None:
        if self._is_drawn:
            self._is_drawn = False
            self._write(_ERASE_BELOW)

    def _draw(self) -> None:
        if not self._rows:
            return
        columns, height = _size(self._stream)
        lines = [self._line(self._rows[worker], worker)[: columns - 1] for worker in sorted(self._rows)]
        lines = [""] * bool(self._unfinished) + lines[: max(height - 2, 1)]
        # Scrolling comes first, since a saved position would not move with the text.
        room = f"{_DOWN * (len(lines) - 1)}\x1b[{len(lines) - 1}A" if len(lines) > 1 else ""
        text = "\r\n".join(lines)
        self._is_drawn = True
        self._write(f"{room}{_SAVE_CURSOR}{_ERASE_BELOW}{_NO_WRAP}{text}{_WRAP}{_RESTORE_CURSOR}")

    def _line(self, row: Row, worker: str) -> str:
        done, left = "━─" if (self._stream.encoding or "").lower().startswith("utf") else "#-"
        bar = "" if row.share is None else (done * round(min(row.share, 1) * _BAR_WIDTH)).ljust(_BAR_WIDTH, left)
        return f"{row.elapsed} {bar:{_BAR_WIDTH}} {_text(row, worker)}"


class _SharedStream:
    """A stream whose text a display makes room for."""

    def __init__(self, stream: TextIO, display: _OnStream) -> None:
        self._stream, self._display, self._process = stream, display, os.getpid()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        # After a fork, the display's lock may be held by a thread that is gone.
        is_forked = os.getpid() != self._process
        return self._stream.write(text) if is_forked else self._display.write_other(self._stream, text)


def _text(row: Row, worker: str) -> str:
    return one_line(f"[{worker}] {row.text}" if worker else row.text, _MOST_CHARACTERS)


def _is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except (AttributeError, ValueError):
        return False


def _size(stream: TextIO) -> tuple[int, int]:
    with contextlib.suppress(OSError, ValueError):
        if all(size := os.get_terminal_size(stream.fileno())):
            return size.columns, size.lines
    return 80, 24


def _is_debugging() -> bool:
    """Tell whether the main thread has stopped at pdb's prompt."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_globals.get("__name__") != "bdb":
        frame = frame.f_back
    return frame is not None
