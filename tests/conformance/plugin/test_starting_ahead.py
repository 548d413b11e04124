"""Work that starts ahead of the checks: a worker, which must be as if it had started on time, and compilers."""

import contextlib
import os
import sys
import threading

import pytest

from kernelgate._judge.request import Settings
from kernelgate._run import prebuilding
from kernelgate._run.worker import Worker
from kernelgate.receipts._progress import Progress

SERVER = """
import os, sys
from multiprocessing.connection import Connection
from kernelgate._run.worker import serve

connection = Connection(int(sys.argv[1]))
connection.recv()
serve(connection, lambda method: lambda: (os.getpid(), os.getenv("LATE"), sys.path[0], "colorsys" in sys.modules, method))
"""


@pytest.fixture
def worker(project, monkeypatch):
    monkeypatch.syspath_prepend(project.write("echo_server.py", SERVER).parent)
    with contextlib.closing(Worker("echo_server", Settings(7))) as worker:
        yield worker


def test_it_imports_ahead_and_takes_the_path_of_its_first_request(worker, monkeypatch):
    worker.import_ahead("colorsys")
    early = worker._process.child.pid
    monkeypatch.setattr(sys, "path", ["/late", *sys.path])
    assert worker._ask("echo") == (early, None, "/late", True, "echo")


def test_a_variable_that_is_set_meanwhile_gets_a_new_process(worker, monkeypatch):
    worker.start()
    worker.start_successor()
    early = {worker._process.child.pid, worker._successor.child.pid}
    monkeypatch.setenv("LATE", "1")
    pid, late, *_ = worker._ask("echo")
    assert (pid in early, late) == (False, "1")


def test_the_folder_that_importing_dynamo_names_gets_none(worker, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    worker.start()
    early = worker._process.child.pid
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    assert worker._ask("echo")[0] == early


def test_the_successor_takes_over_after_a_death_and_ends_with_the_run(worker):
    worker.start()
    worker.start_successor()
    successor = worker._successor.child.pid
    worker._process.kill()
    worker._process.child.wait()
    assert worker._ask("echo")[0] == successor
    worker.start_successor()
    unused = worker._successor.child.pid
    worker.close()
    with pytest.raises(ProcessLookupError):
        os.kill(unused, 0)


def test_the_answer_to_an_abandoned_request_is_not_taken_for_the_next(worker, monkeypatch):
    """pytest-timeout raises in the middle of a check, and the run goes on."""
    with monkeypatch.context() as patch:
        patch.setattr(worker, "_wait", lambda *_: pytest.fail("too slow"))
        with pytest.raises(pytest.fail.Exception):
            worker._ask("first")
    assert worker._ask("second")[-1] == "second"


def test_slow_sources_compile_while_other_work_goes_on(project, monkeypatch):
    project.write("k.cu", "void f() { g<<<1, 1>>>(); }")
    kernel = project.declare(
        'kg.kernel(ref.row_sum(dtype="f32"), source="k.cu", name="k", served=[dict(rows=1, n=1)])(lambda image: 0)'
    )
    may_end, compiled = threading.Event(), []
    monkeypatch.setattr(prebuilding._Job, "run", lambda job: compiled.append((str(job), may_end.wait(60))))
    started = prebuilding.Prebuilding([(kernel, "cuda", "sm_90")], Settings(7), 1)
    may_end.set()
    started.wait(Progress())
    assert compiled == [("k.cu for sm_90", True)]
