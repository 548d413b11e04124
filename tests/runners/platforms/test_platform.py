"""Hosts other than x86-64 Linux, as far as one can stand in for them."""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import time

import pytest

from kernelgate._judge.request import Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._run.checker import Checker
from kernelgate.controls._library import build
from kernelgate.runners import _extras, _platform
from kernelgate.runners._libraries.exports import exports_of

from support.libraries import declaration
from support.paths import ROOT, TESTS
from support.tools import need

NOT_LINUX = {"PYTHONPATH": str(TESTS / "support" / "not_linux")}
LINUX_ONLY = re.compile(
    r"""["']/(proc|sys)/|os\.(memfd_create|sched_[gs]etaffinity|waitid|pidfd_open|pipe2|eventfd)|F_SETSIG|prctl"""
    r"""|mallopt|"lo"|lib[cm]\.so"""
)


def test_only_one_module_makes_the_calls_that_linux_alone_has():
    packages = ("conformance", "controls", "receipts", "references", "runners")
    files = (path for package in packages for path in (ROOT / package).rglob("*.py"))
    found = {path.relative_to(ROOT).as_posix() for path in files if LINUX_ONLY.search(path.read_text())}
    # The other mends pip's PoCL, which exists only for Linux.
    assert found == {"runners/_platform.py", "runners/_drivers/opencl/pocl.py"}


@pytest.mark.parametrize("has_waitid", [True, False])
@pytest.mark.parametrize(("script", "status"), [("read a; exit 3", 3), ("read a; kill $$", -signal.SIGTERM)])
def test_a_childs_ending_is_told_as_often_as_asked(monkeypatch, has_waitid, script, status):
    if not has_waitid:
        monkeypatch.delattr(os, "waitid", raising=False)
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True) as child:
        assert _platform.exit_status(child.pid) is None
        child.stdin.close()
        while _platform.exit_status(child.pid) is None:
            time.sleep(0.005)
        assert _platform.exit_status(child.pid) == status
        _platform.reap(child.pid)
        with pytest.raises(ChildProcessError):
            os.waitpid(child.pid, os.WNOHANG)


def test_without_linux_a_source_is_checked_and_native_code_is_not_run(project):
    shutil.copytree(ROOT / "examples" / "norm", project.path, dirs_exist_ok=True)
    (project.path / "libmac.so").write_bytes(b"\xcf\xfa\xed\xfe" + bytes(60))
    project.write("sum.c", "void row_sum(float* x, float* y, int rows, int n) {}")
    host_code = declaration("host_code", "sum.c").replace("library=", "source=")
    project.contract(declaration("built", "libmac.so") + host_code)
    run = project.pytest("-m", "gate1", "--backend=opencl,cpu", env=NOT_LINUX)
    assert "Traceback" not in run.text
    assert run.outcomes == {
        "built::gate1-cpu": "not run",
        "host_code::gate1-cpu": "not run",
        "rmsnorm::gate1-opencl": "pass",
    }
    assert run.status == 1
    assert "libraries and host code run only on Linux, and this is macOS" in json.dumps(run.receipt)


@pytest.mark.nightly
def test_without_linux_pytorch_and_collectives_pass(project):
    shutil.copytree(ROOT / "examples" / "collectives", project.path, dirs_exist_ok=True)
    run = project.pytest("--backend=cpu", "-m", "gate1 or gate5", env=NOT_LINUX)
    assert run.predicate["verdict"] == "pass", run.text
    run = project.finish(project.start("kernelgate", "doctor", "--self-test", "--backend=cpu", env=NOT_LINUX))
    assert run.status == 0, run.text


@pytest.fixture
def other_processor(monkeypatch, own_cache):
    monkeypatch.setattr(build, "why_not_for_this_machine", lambda path: "it is built for x86_64 processors")
    build.library_here.cache_clear()
    yield
    build.library_here.cache_clear()


def test_the_library_controls_are_compiled_for_another_processor(other_processor):
    need("g++")
    built, shipped = build.library_here("cpu"), build.library_for("cpu")
    assert built.name != shipped.name
    assert exports_of(built).functions.keys() == exports_of(shipped).functions.keys()


def test_with_no_compiler_there_the_library_runner_has_no_device(other_processor, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    probe = Checker(Settings(7), Heartbeat()).probe("library", "cpu")
    assert probe.unavailable.startswith("its controls must be compiled for this host, and no C++ compiler")


@pytest.mark.parametrize(
    ("system", "machine", "extra", "advice"),
    [
        ("Linux", "x86_64", "pocl", "[pocl]"),
        ("Linux", "aarch64", "pocl", "pocl-opencl-icd"),
        ("Linux", "aarch64", "oclgrind", "only for x86-64 Linux"),
        ("Darwin", "arm64", "cuda", "needs Linux"),
    ],
)
def test_nobody_is_sent_to_an_extra_that_is_empty_on_their_host(monkeypatch, system, machine, extra, advice):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert advice in _extras.how_to_get(extra)


def test_nothing_imports_hypothesis_internals_which_our_oldest_release_of_it_lacks():
    files = [TESTS / "conftest.py", *(ROOT / "conformance").rglob("*.py")]
    assert [path for path in files if re.search(r"(from|import) hypothesis\.internal", path.read_text())] == []
