"""What launchers, `pack` and `setup` are seen to depend on while they run."""

import json
import shutil

import numpy as np
import pytest

from kernelgate._project.packages import Versions

from support.projects import Project
from support.sources import SUM, row_sum
from support.verifying import Checkout

GATE5 = ("--backend=opencl", "-m", "gate5")
IMPORTS = "import ctypes, functools, glob, importlib, os, pkgutil, runpy, subprocess\n"
# Each kernel's `setup`, and the file whose change must make it stale.
SETUPS = {
    "ran": ("lambda: runpy.run_path('ran.py')", "ran.py"),
    "partial": ("functools.partial(runpy.run_path, 'partial.py')", "partial.py"),
    "executed": ("lambda: exec(open('executed.txt').read())", "executed.txt"),
    "computed": ("lambda: importlib.import_module('comp' + 'uted')", "computed.py"),
    "table": ("lambda: np.load('table.npy')", "table.npy"),
    "mapped": ("lambda: np.memmap('mapped.bin')", "mapped.bin"),
    "resource": ("lambda: pkgutil.get_data('pack' + 'age', 'data.txt')", "package/data.txt"),
    "ignored": ("lambda: importlib.import_module('ignored_' + 'module')", "ignored_module.py"),
    "compiled": (
        "lambda: (os.path.exists('build/a.so') or os.system('cd csrc && cc -shared a.c -o ../build/a.so'), "
        "ctypes.CDLL('build/a.so'))",
        "csrc/by_macro.h",
    ),
    "extension": (
        "lambda: (os.path.exists('build/b.so') or subprocess.run(['ninja', '-C', 'build']), ctypes.CDLL('build/b.so'))",
        "csrc/of_ninja.h",
    ),
    "asked": ("lambda: os.path.exists(OVERRIDE)", "override.txt"),
    "optional": ("lambda: None", "faster.py"),
    "tried": ("lambda: tuning()", "tuned.json"),
    "listed": ("lambda: glob.glob('tables/*.csv')", "tables/new.csv"),
}
HELPERS = """
OVERRIDE = "override.txt"
try:
    import faster
except ImportError:
    pass

def tuning():
    try:
        return open("tuned.json").read()
    except OSError:
        if not os.path.exists("build/cache.txt"):
            open("build/cache.txt", "w").write("1")
        open("log.txt", "a").write(open("build/cache.txt").read())
"""
NINJA = """
rule cc
  command = cc -shared -MD -MF $out.d $in -o $out
  depfile = $out.d
  deps = gcc
build b.so: cc ../csrc/b.c
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch, capsys):
    (tmp_path / "project").mkdir()
    checkout = Checkout(tmp_path / "project", monkeypatch, capsys)
    checkout.write(".gitignore", "__pycache__\nbuild\nignored_*\n")
    return checkout


def with_setup(name, setup):
    return row_sum(name, more=f"setup={setup}", takes="image, x, y, rows, n, setup")


def install(folder, name, version, text="", requires=()):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    site = Project(folder)
    site.write(f"{name}/__init__.py", text)
    site.write(f"{name}.dist-info/METADATA", metadata + "".join(f"Requires-Dist: {each}\n" for each in requires))
    site.write(f"{name}.dist-info/RECORD", f"{name}/__init__.py,,\n")


def test_each_file_that_a_run_reads_is_pinned_and_none_that_it_writes(checkout):
    project = Project(checkout.path)
    for name in ("ran.py", "partial.py", "executed.txt", "computed.py", "ignored_module.py", "package/__init__.py"):
        project.write(name, "")
    for name in ("mapped.bin", "package/data.txt", "csrc/by_macro.h", "early.txt", "tables/old.csv"):
        project.write(name, "// text\n")
    np.save(checkout.path / "table.npy", np.zeros(1))
    project.write("csrc/a.c", '#define NAME "by_macro.h"\n#include NAME\n')
    project.write("csrc/b.c", '#include "of_ninja.h"\n')
    project.write("csrc/of_ninja.h", "")
    project.write("build/build.ninja", NINJA)
    project.write("conftest.py", "open('early.txt').read()")
    project.write("sum.cl", SUM)
    project.contract(IMPORTS + HELPERS + "".join(with_setup(name, setup) for name, (setup, _) in SETUPS.items()))
    checkout.commit()
    cold = project.pytest(*GATE5)
    assert cold.status == 0, cold.text
    # This one finds the library and the cache ready.
    warm = project.pytest(*GATE5, "--kg-in-process")
    assert [each["name"] for each in warm.receipt["subject"]] == [each["name"] for each in cold.receipt["subject"]]
    fresh = (checkout.path / "receipt.json").read_text()
    project.write("csrc/by_macro.h", "// newer than the library")
    (kernel,) = project.pytest(*GATE5, "--kg-in-process", "-k", "compiled").predicate["kernels"]
    assert kernel["unpinned"] == ["a.so was built from an older by_macro.h; delete it"]
    project.write("csrc/by_macro.h", "// text\n")
    project.write("receipt.json", fresh)
    shutil.rmtree("build")
    (checkout.path / "log.txt").unlink()
    checkout.verify("receipt.json", "--no-policy").holds()

    for name in ("early.txt", *(file for _, file in SETUPS.values())):
        project.write(name, "# edited")
    problems = checkout.verify("receipt.json", "--all").fails("early.txt has changed").text.splitlines()
    for kernel, (_, file) in SETUPS.items():
        assert [line for line in problems if f" {file} " in line and kernel in line.partition("; run")[2]], problems


def test_packages_and_outside_files_are_recorded_and_a_hidden_build_is_never_fresh(checkout, tmp_path, monkeypatch):
    project, site = Project(checkout.path), tmp_path / "site"
    install(site, "fastsum", "1.2+cu130", "import fastcore", requires=["fastcore"])
    install(site, "fastcore", "3.0")
    outside = Project(tmp_path / "editable").write("editable.py", "")
    install(site, "own", "0.1")
    origin = json.dumps({"url": checkout.path.as_uri(), "dir_info": {}})
    Project(site).write("own.dist-info/direct_url.json", origin)
    project.write("src/own/__init__.py", "")
    project.write("sum.cl", SUM)
    project.write("build.sh", "")
    project.contract(
        IMPORTS
        + with_setup(
            "packaged", "lambda: (__import__('fastsum'), __import__('own'), importlib.import_module('edit' + 'able'))"
        )
        + with_setup("scripted", "lambda: subprocess.run(['sh', 'build.sh'])")
    )
    run = project.pytest(*GATE5, env={"PYTHONPATH": f"{site}:{outside.parent}"})
    assert run.status == 0, run.text
    packaged, _ = run.predicate["kernels"]
    assert packaged["packages"] == {"fastcore": "3.0", "fastsum": "1.2+cu130", "numpy": np.__version__}
    assert packaged["observed"] == [".../editable.py", "src/own/__init__.py"]
    checkout.verify("receipt.json").fails("its sources are not known; name them in covers=, and run scripted again")

    project.write("requirements.txt", "fastsum>=1.3")
    install(site, "fastcore", "3.1")
    monkeypatch.syspath_prepend(site)
    checkout.verify("receipt.json").fails(
        "fastsum was 1.2+cu130 in the run, and requirements.txt does not allow that",
        "fastcore was 3.0 in the run, and 3.1 is installed here",
    )


@pytest.mark.parametrize(
    ("ran", "installed", "is_fresh"),
    [
        ("2.11.0+cu130", None, True),
        ("2.11.0+cu130", "2.11.0+cpu", True),
        ("2.11.0+cu130", "2.11", True),
        ("2.11.0+cu130", "2.11.0+cu128", False),
        ("2.11.0+cu130", "2.11.1+cu130", False),
        ("1.0+g1234", "1.0+g5678", False),
        ("1.0", "1.0+patched", False),
    ],
)
def test_an_installed_package_must_be_of_the_same_release(tmp_path, monkeypatch, ran, installed, is_fresh):
    if installed:
        install(tmp_path, "fastsum", installed, "raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert (Versions(tmp_path).change("fastsum", ran) is None) == is_fresh


@pytest.mark.nightly
def test_what_any_rank_of_a_collective_reads_is_pinned(project):
    pytest.importorskip("torch")
    project.write("rank1.txt", "")
    project.contract(
        """
        import torch.distributed as dist

        @kg.collective(ref.all_gather(dtype="f32"), worlds=[2], served=[{"n": 8}], backends=["cpu"])
        def gather(x, y, rank):
            if rank:
                open(f"rank{rank}.txt").close()
            dist.all_gather(list(y), x)
        """
    )
    (kernel,) = project.pytest("-m", "gate1").predicate["kernels"]
    assert (kernel["observed"], "torch" in kernel["packages"]) == (["rank1.txt"], True)


LOCK = '[[package]]\nname = "Fast_Sum"\nversion = "{}"\n'.format


@pytest.mark.parametrize(
    ("files", "is_fresh"),
    [
        ({"requirements.txt": "fast-sum==2.0 \\\n  --hash=sha256:00  # why\nother==1"}, True),
        ({"requirements.txt": "-r deps/gpu.in", "deps/gpu.in": "Fast_Sum[all]==2.1"}, False),
        ({"requirements.txt": "https://example.com/fast_sum-2.1%2Bcu130-py3-none-any.whl"}, False),
        ({"constraints.txt": "fast-sum==2.0+cpu"}, True),
        ({"constraints.txt": "fast-sum==1.0; sys_platform == 'darwin'"}, True),
        ({"requirements-gpu.txt": "fast-sum==2.0", "requirements-docs.txt": "fast-sum==1.0"}, True),
        ({"requirements/gpu.txt": "fast-sum==2.1", "requirements/docs.txt": "fast-sum"}, False),
        ({"pyproject.toml": '[project]\ndependencies = ["fast-sum<2"]'}, False),
        ({"pyproject.toml": '[project.optional-dependencies]\ngpu = ["fast-sum>2"]'}, False),
        ({"uv.lock": LOCK("2.0+cpu") + LOCK("1.0")}, True),
        ({"poetry.lock": LOCK("2.1")}, False),
        ({"Pipfile.lock": '{"default": {"fast-sum": {"version": "==2.1"}}}'}, False),
    ],
)
def test_the_projects_own_files_must_allow_the_version(project, files, is_fresh):
    for name, text in files.items():
        project.write(name, text)
    assert (Versions(project.path).change("fast-sum", "2.0+cu130") is None) == is_fresh
