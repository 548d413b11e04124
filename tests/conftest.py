import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from kernelgate.references._arrays import libraries
from kernelgate.references._intervals import offload
from kernelgate.runners._oclgrind import simulator
from kernelgate.runners._platform import why_no_libraries

from support.oracles.arrays import TorchOnCpu
from support.paths import TESTS
from support.projects import Project, checker, show_progress_at_once

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("KERNELGATE_EXAMPLES", 36)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of whichever of our modules are loaded, so examples would follow the tests' order.
providers = sys.modules.get("hypothesis.internal.conjecture.providers")
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = providers.Constants

# Other tests have the other cores, so a pool for references would only do work twice.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("KERNELGATE_CORES", "1")

# Progress depends on the clock, so only its own tests show any.
os.environ.setdefault("KERNELGATE_PROGRESS", "0")

# Its declarations are for tests to run.
collect_ignore = ["support"]

EXCUSED_SKIPS = ("Skipped: needs an NVIDIA GPU", "Skipped: large:")
# `make quick` runs every test under these paths that is not marked `slow`.
QUICK_PATHS = (
    "references",
    "receipts",
    "runners/chips",
    "runners/images",
    "conformance/cli",
    "conformance/declare",
    "conformance/gates",
    "conformance/inputs",
    "conformance/judge",
    "conformance/project",
    "conformance/ranks",
    "conformance/verify",
    "repository/test_layers.py",
)
# Why this host cannot run the tests under each path, if it cannot.
UNSUPPORTED = {
    **dict.fromkeys(
        ("runners/libraries", "runners/host_code", "conformance/gates/test_block_kernels.py"), why_no_libraries()
    ),
    **dict.fromkeys(("runners/oclgrind", "conformance/gates/test_race_check.py"), simulator.why_missing()),
}


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: given to each test of `make quick`; never write it by hand")
    config.addinivalue_line(
        "markers", "slow: keeps a test out of `make quick`, since it starts pytest or takes seconds"
    )
    config.addinivalue_line("markers", "nightly: keeps a long end-to-end test out of `make test`, for `make nightly`")


def is_under_quick_path(path):
    return any(path.is_relative_to(TESTS / name) for name in QUICK_PATHS)


def pytest_ignore_collect(collection_path, config):
    # Some of the other files import PyTorch, which takes seconds.
    if config.option.markexpr == "quick" and collection_path.is_file() and not is_under_quick_path(collection_path):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    assert [name for name in QUICK_PATHS if not (TESTS / name).exists()] == [], "QUICK_PATHS names what has moved"
    unsupported = {TESTS / name: why for name, why in UNSUPPORTED.items() if why}
    for item in items:
        for why in (why for path, why in unsupported.items() if item.path.is_relative_to(path)):
            item.add_marker(pytest.mark.skip(why))
        if is_under_quick_path(item.path) and not any(map(item.get_closest_marker, ("slow", "nightly"))):
            item.add_marker("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fail a quick test that starts pytest, in any run. That is what makes tests slow, and a time limit is flaky."""

    def refuse(*arguments, **options):
        pytest.fail("a test that starts pytest is too slow for `make quick`; give it @pytest.mark.slow")

    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("quick"):
            patch.setattr(Project, "start", refuse)
        return (yield)


def skip_for_lack_of_cuda(report):
    """Only Linux has cuda-python, so elsewhere a test that imports it is skipped."""
    if sys.platform != "linux" and report.failed and "No module named 'cuda'" in report.longreprtext:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "Skipped: CUDA needs Linux")
    return report


def refuse_skip(report):
    """CI installs every tool, so there a skip means that something went untested."""
    if os.environ.get("KERNELGATE_NO_SKIP") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if not reason.startswith(EXCUSED_SKIPS):
            report.outcome, report.longrepr = "failed", f"KERNELGATE_NO_SKIP is set. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_skip(skip_for_lack_of_cuda((yield)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip(skip_for_lack_of_cuda((yield)))


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """PoCL's binary differs with its source's folder, and another test could replace one between two runs."""
    monkeypatch.setenv("KERNELGATE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def eager_progress(monkeypatch):
    monkeypatch.delenv("KERNELGATE_PROGRESS")
    show_progress_at_once(monkeypatch.setattr)


@pytest.fixture
def cuda():
    if why := checker().probe("cuda-python", "cuda").unavailable:
        pytest.skip(f"needs an NVIDIA GPU: {why}")


@pytest.fixture
def hopper(cuda):
    if checker().probe("cuda-python", "cuda").device.chip != "sm_90":
        pytest.skip("needs an NVIDIA GPU: a Hopper")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(params=["cpu", "cuda torch", "cuda cupy"])
def array_library(request):
    """Each library that can compute intervals: one that stands in on the CPU, and the real ones."""
    pytest.importorskip("torch")
    if request.param == "cpu":
        return TorchOnCpu()
    request.getfixturevalue("cuda")
    return libraries.Torch("cuda:0") if "torch" in request.param else libraries.CuPy(0)


@pytest.fixture
def offloads_all(monkeypatch):
    monkeypatch.setattr(offload, "_LEAST_WORK", 0)
    monkeypatch.setattr(offload, "_MOST_RESIDENT_WINDOWS", 1 << 20)
