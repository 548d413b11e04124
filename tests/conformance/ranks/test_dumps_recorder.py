"""Real ranks, on gloo over loopback. They start once, since that takes seconds."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kernelgate._ranks.dumps.reader import Dump

from support.commands import command
from support.paths import TESTS


def start_ranks(folder):
    program = [sys.executable, TESTS / "support" / "dump_program.py", folder]
    with subprocess.Popen(
        program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            text = process.communicate(timeout=300)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, text
    return text


def calls(path):
    return list(Dump.in_memory(path, Path(path).read_bytes()).calls())


@pytest.mark.slow
@pytest.mark.nightly
def test_recorded_programs_keep_the_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = start_ranks(tmp_path)
    assert (example.count("\nPASS: "), "64 calls, 128 buffers" in example, "compared 16" in example) == (3, True, True)
    assert [call.layer for call in calls("example/a1.tpdump")[:5]] == [0, 1, 2, 2, 0]

    assert [call.describe().partition(",")[0] for call in calls("calls2")] == [
        *(f"all-reduce sum of {dtype}" for dtype in ("f32", "bf16", "f16", "f64")),
        *(
            "all-reduce max of i64",
            "all-reduce min of f32",
            "all-gather of f32",
            "all-gather of f32",
            "all-gather of u8",
        ),
    ]
    files = ["calls0", "calls1", "calls2"]
    assert command("dumps", "reference", *files, "--order=any", "--strict").status == 0
    in_rank_order = command("dumps", "reference", *files)
    assert (in_rank_order.status, "pass --order any" in in_rank_order.out) == (1, True)

    for path in map(Path, files):
        path.write_bytes(path.read_bytes()[: -(24 + 4 * 4)])
    assert "holds 10 records, and its recorder wrote 11" in command("dumps", "reference", *files, "--order=any").out

    others = command("dumps", "reference", "others0", "others1", "others2")
    assert (others.status, "others0 lacks 3 calls" in others.err) == (0, True)
    assert (
        Path("warned0")
        .read_text()
        .endswith("broadcast (1), all-reduce that is no sum, max or min (1), all-reduce on another group (1)")
    )
    assert command("dumps", "reference", "pair0", "pair1", "--strict").status == 0
