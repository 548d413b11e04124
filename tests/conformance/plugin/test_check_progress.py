"""What a check says that it is doing, and how that reaches the user."""

import re

from kernelgate._launch.heartbeat import Heartbeat
from kernelgate.receipts._progress import Status

from support.paths import TESTS
from support.projects import checker
from support.sources import SUM, row_sum


def test_a_failing_check_names_each_thing_that_it_does(project, monkeypatch):
    heartbeat, seen = checker(7).heartbeat, []
    write = heartbeat._write
    monkeypatch.setattr(heartbeat, "_write", lambda *fields: (write(*fields), seen.append(heartbeat.status())))
    project.write("sum.cl", SUM.replace("= total;", "= isnan(total) ? 0 : total;"))
    assert project.check(project.declare(row_sum()), 1, advises=True)["outcome"] == "fail"
    said = "\n".join(each.text for each in seen)
    for doing in (
        r"compiling sum\.cl",
        r"^case 1 of \d+, computing the reference$",
        r"^case (\d+) of \1, launching at rows=\d+ n=\d+",
        r"^explaining what is wrong, shrinking, launching at ",
        r"^trying declarations, gate 3 with domain=.*, all shapes, case ",
    ):
        assert re.search(doing, said, re.MULTILINE), doing
    assert any(0.5 < (each.share or 0) < 1 for each in seen)
    assert seen[-1] == Status()


def test_stages_leave_the_time_limit_alone_and_one_left_open_ends_with_that_around_it():
    heartbeat = Heartbeat()
    with heartbeat.launching("at n=1", "crash"):
        before, inner = heartbeat.read(), heartbeat.stage("\U0001f600" * 9999)
        with heartbeat.stage("outer", 0.5):
            inner.__enter__()
            assert (heartbeat.read(), heartbeat.status().share) == (before, 0.5)
        assert heartbeat.status() == Status("launching at n=1")


def test_an_xdist_workers_progress_reaches_the_log_and_not_the_report_or_the_receipt(project):
    project.write("sum.cl", SUM)
    project.write("conftest.py", "from support.projects import show_progress_at_once\nshow_progress_at_once()")
    project.contract(row_sum())
    environment = {"KERNELGATE_PROGRESS": "1", "PYTHONPATH": str(TESTS)}
    run = project.pytest("--backend=opencl", "-m", "gate5", "--kg-in-process", "-n1", "-rA", env=environment)
    progress, _, report = run.text.partition("= PASSES =")
    assert re.search(r"^kernelgate: 0:\d+ \[gw0\] reading contract_\w+\.py$", progress, re.MULTILINE)
    assert re.search(r"^kernelgate: 0:\d+ \[gw0\] row_sum gate5-opencl$", progress, re.MULTILINE)
    assert re.search(r"^kernelgate: 0:\d+ \[gw0\] control gate5-opencl-", progress, re.MULTILINE)
    assert re.search(r"^\.{2,} +\[100%\]$", progress, re.MULTILINE)
    assert (run.status, "kernelgate: 0:" in report + str(run.receipt)) == (0, False)
