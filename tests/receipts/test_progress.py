"""Progress on a terminal and in a log."""

import bdb
import io
import os
import re
import sys
import threading
from types import SimpleNamespace

import pytest

from kernelgate.receipts import _progress
from kernelgate.receipts._progress import Progress, Status
from kernelgate.receipts._render import status_lines
from kernelgate.receipts._render.status_lines import Row, display_on


class Terminal(io.TextIOBase):
    """A screen of five lines, which knows the sequences that a display uses and refuses others."""

    encoding = "utf-8"

    def __init__(self):
        self.lines, self._row, self._column, self._saved = [""] * 5, 0, 0, None

    def isatty(self):
        return True

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    def write(self, text):
        for token in re.findall(r"\x1b\[[?\d]*\w|\x1b.|.", text, re.DOTALL):
            line = self.lines[self._row].ljust(self._column)
            if token in ("\n", "\x1bD", "\r"):
                self._row, self._column = self._row + (token != "\r"), self._column * (token == "\x1bD")
                if self._row == len(self.lines):
                    self.lines, self._row = [*self.lines[1:], ""], self._row - 1
            elif token == "\x1b7":
                self._saved = self._row, self._column
            elif token == "\x1b8":
                self._row, self._column = self._saved
            elif token == "\x1b[J":
                self.lines[self._row :] = [line[: self._column]] + [""] * (len(self.lines) - self._row - 1)
            elif re.fullmatch(r"\x1b\[\d+A", token):
                self._row -= int(token[2:-1])
            elif token not in ("\x1b[?7l", "\x1b[?7h"):
                assert token.isprintable()
                self.lines[self._row] = line[: self._column] + token + line[self._column + 1 :]
                self._column += 1
        return len(text)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Time passes only when a test says so, and no thread ticks."""
    clock = SimpleNamespace(now=0)
    for module in (_progress, status_lines):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(_progress, "_TICK_SECONDS", None)
    monkeypatch.delenv("KERNELGATE_PROGRESS")
    monkeypatch.setenv("TERM", "xterm")
    return clock


def test_a_log_gets_a_line_after_two_seconds_and_then_every_ten(clock, capsys):
    progress = Progress()
    with progress.step("building \x1b[2J\n##[group]", 23):
        for clock.now in range(1, 24):
            progress.advance()
    out, err = capsys.readouterr()
    assert err.splitlines() == [f"kernelgate: 0:{at:02} building  # #[group]: {at}/23" for at in (2, 12, 22)]
    assert out == ""


def test_bytes_are_a_share_that_stays_below_100_and_nothing_is_shown_between_steps(clock, capsys):
    progress = Progress()
    with progress.step("comparing", 4 << 20, in_bytes=True):
        for second, size in ((10, 1 << 20), (20, 8 << 20)):
            clock.now = second
            progress.advance(size)
    clock.now = 70
    progress.advance()
    with progress.step("reading"):
        progress.advance()
    assert capsys.readouterr().err.splitlines() == [
        "kernelgate: 0:10 comparing: 25% of 4 MiB",
        "kernelgate: 0:20 comparing: 99% of 4 MiB",
        "kernelgate: 1:10 reading",
    ]


def test_work_that_never_reports_is_watched_by_a_thread_that_ends_with_the_step(clock, capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_TICK_SECONDS", 0.001)
    was_asked, threads = threading.Event(), set(threading.enumerate())
    with Progress().step("norm", watch=lambda: was_asked.set() or Status("compiling norm.cu")):
        clock.now = 3
        assert was_asked.wait(600)
    assert capsys.readouterr().err == "kernelgate: 0:03 norm: compiling norm.cu\n"
    assert set(threading.enumerate()) <= threads


def test_a_terminal_gets_a_bar_that_makes_room_for_prints_and_is_erased_even_after_an_error(clock, monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(sys, "stdout", terminal)
    progress = Progress()
    with pytest.raises(KeyError), progress.step("reading [bold]\x1b[2J\r", 4):
        clock.now = 2
        progress.advance(3)
        print("a\nb")
        assert terminal.text == "a\nb\n0:02 ━━━━━━━━━─── reading [bold]?: 3/4"
        raise KeyError
    assert (terminal.text, sys.stdout, sys.stderr) == ("a\nb", terminal, terminal)


def test_rows_go_below_an_unfinished_line_at_the_foot_of_the_screen_which_then_goes_on():
    terminal = Terminal()
    terminal.write("1\n2\n3\n4\ntest.py ")
    display = display_on(terminal)
    pytests = display.beside(terminal, "test.py ")
    display.show(Row("b" * 200, 61), "gw1")
    display.show(Row("a", 2, 0.5), "gw0")
    pytests.write(".")
    assert terminal.lines[:4] == ["3", "4", "test.py .", "0:02 ━━━━━━────── [gw0] a"]
    assert terminal.lines[4] == "1:01              [gw1] ".ljust(79, "b")
    for worker in ("gw0", "gw1"):
        display.show(None, worker)
    pytests.write("F\n")
    assert terminal.text == "3\n4\ntest.py .F"


def test_nothing_is_drawn_over_a_debuggers_prompt():
    terminal, seen = Terminal(), []
    display = display_on(terminal)

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            display.show(Row("norm", 3))
            seen.append(terminal.text)

    display.show(Row("norm", 2))
    tracer = sys.gettrace()
    Debugger().run("pass")
    sys.settrace(tracer)
    assert seen == [""]


@pytest.mark.parametrize(
    ("other", "logged"),
    [("log", "test_a \nkernelgate: 0:02 a\nkernelgate: 0:12 a\ntest_a PASSED\n"), ("out", "test_a PASSED\n")],
)
def test_a_line_that_progress_cuts_in_a_log_is_written_again_whole(other, logged, clock, tmp_path):
    with (tmp_path / "log").open("a") as errors, (tmp_path / other).open("a") as output:
        display = display_on(errors)
        pytests = display.beside(output)
        pytests.write("test_a ")
        for second in (2, 12):
            clock.now = second
            display.show(Row("a", second))
        pytests.write("PASSED\n")
    assert (tmp_path / other).read_text() == logged
    assert "\n\n" not in f"\n{(tmp_path / 'log').read_text()}"


def test_it_can_be_turned_off_and_a_closed_pipe_stops_nothing(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True) as broken:
        display_on(broken).show(Row("a", 2))
    monkeypatch.setenv("KERNELGATE_PROGRESS", "0")
    terminal = Terminal()
    display_on(terminal).show(Row("a", 2))
    assert terminal.text == ""
