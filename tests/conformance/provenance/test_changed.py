"""`--kg-changed`. Each kernel is named for the change that should reach it."""

import shutil

import pytest

from kernelgate._project.git import changed_since

from support.projects import Project
from support.sources import SUM, row_sum
from support.verifying import Checkout

GATE5 = ("--backend=opencl", "-m", "gate5", "--kg-in-process")


@pytest.fixture
def checkout(tmp_path, monkeypatch, capsys):
    checkout = Checkout(tmp_path, monkeypatch, capsys)
    checkout.write(".gitignore", "__pycache__\n*.json\nbuilt.cl\n")
    return checkout


def declare(checkout, name, header="", more="", before=""):
    """In a folder of its own, with a source of its own."""
    checkout.write(f"{name}/sum.cl", header + SUM)
    Project(checkout.path).contract(before + row_sum(name, more=more), f"{name}/contract_{name}.py")


def reached(checkout, revision):
    run = Project(checkout.path).pytest("-m", "gate5", "--kg-in-process", "--co", "-q", f"--kg-changed={revision}")
    assert run.status == 0, run.text
    return {line.split("::")[1] for line in run.text.splitlines() if "::gate5-" in line and "controls::" not in line}


def test_each_kind_of_change_reaches_its_kernel_and_no_other(checkout):
    plain = ["committed", "staged", "declaration", "conftest", "no_conftest", "settings", "ignored", "only_on_main"]
    for name in (*plain, "untouched"):
        declare(checkout, name)
    for name in ("header", "shadowed", "deleted", "same_header_name"):
        declare(checkout, name, '#include "a.h"\n', 'options=["-Ifirst", "-Isecond"]')
        checkout.write(f"{name}/second/a.h", '#include "b.h"\n')
        checkout.write(f"{name}/second/b.h", "")
    declare(checkout, "macro", "#include HEADER\n")
    declare(checkout, "walking", before="import pathlib\nlist(pathlib.Path('walking').rglob('*.cl'))\n")
    checkout.write("walking/gone/deep/more.cl", "")
    declare(checkout, "imported", before="import tiles\n")
    declare(checkout, "no_module", before="try: import tuning\nexcept ImportError: pass\n")
    declare(checkout, "covered", more='covers=["table.txt"]')
    declare(checkout, "reading", more="setup=lambda: np.load(NAME)", before="NAME = 'any'\n")
    declare(checkout, "locked")
    declare(checkout, "old")
    replacing = "import sys; sys.path.append('old')\nfrom contract_old import old\n"
    declare(checkout, "replacing", more="replaces=old", before=replacing)
    declare(checkout, "counted", before="# Its gate 5 asks who launches the rest of its source.\n")
    checkout.write("counted/pyproject.toml", '[tool.kernelgate]\nunlaunched = "error"\n')
    checkout.write("counted/other.py", "# It declared another kernel of sum.cl.")
    checkout.edit("ignored/contract_ignored.py", "sum.cl", "built.cl")
    checkout.write("ignored/built.cl", SUM)
    for name in ("imported/tiles.py", "no_module/tuning.py", "covered/table.txt", "no_conftest/conftest.py"):
        checkout.write(name, "")
    checkout.write("deleted/first/a.h", "")
    checkout.commit()
    checkout.git("branch", "work")
    checkout.touch("only_on_main/sum.cl")
    checkout.commit()
    checkout.git("switch", "-q", "work")

    checkout.touch("committed/sum.cl")
    checkout.commit()
    checkout.touch("staged/sum.cl")
    checkout.git("add", "staged")
    checkout.write("staged/sum.cl", SUM)
    edited = ("declaration/contract_declaration.py", "header/second/b.h", "imported/tiles.py", "covered/table.txt")
    for name in (*edited, "old/sum.cl"):
        checkout.touch(name)
    for name in ("conftest/conftest.py", "shadowed/first/a.h", "untouched/notes.txt", "locked/uv.lock"):
        checkout.write(name, "")
    checkout.write("settings/pyproject.toml", '[tool.kernelgate]\nunlaunched = "list"\n')
    shutil.rmtree("walking/gone")
    for name in ("deleted/first/a.h", "no_module/tuning.py", "no_conftest/conftest.py", "counted/other.py"):
        (checkout.path / name).unlink()
    declared = {path.parent.name for path in checkout.path.glob("*/contract_*.py")}
    assert reached(checkout, "main") == declared - {"untouched", "only_on_main", "same_header_name"}


def test_a_file_that_git_is_told_not_to_look_at_reaches_its_kernel(checkout):
    for name in ("assumed", "skipped", "untouched"):
        declare(checkout, name)
    checkout.write("sparse/conftest.py", "")
    checkout.commit()
    checkout.git("update-index", "--assume-unchanged", "assumed/sum.cl")
    checkout.git("update-index", "--skip-worktree", "skipped/sum.cl", "sparse/conftest.py")
    # What a sparse checkout leaves out has not been deleted.
    (checkout.path / "sparse/conftest.py").unlink()
    checkout.touch("assumed/sum.cl")
    checkout.touch("skipped/sum.cl")
    assert reached(checkout, "HEAD") == {"assumed", "skipped"}
    assert changed_since("HEAD", checkout.path)[1] == {"assumed/sum.cl", "skipped/sum.cl"}


def test_a_pytorch_kernel_is_reached_unless_it_names_its_sources(checkout):
    declaration = """
    @kg.kernel(ref.row_sum(dtype="f32"), framework="torch", backends=["cpu"], served=[{{"rows": 2, "n": 4}}], {})
    def {}(x): return x.sum(-1)
    """
    # Collecting needs only a device's description, and PyTorch takes seconds to import.
    conftest = """
    from kernelgate._judge.request import Probe
    from kernelgate._run.checker import Checker
    from kernelgate.runners._api.device import DeviceInfo
    Checker.probe = lambda *_: Probe(DeviceInfo("cpu", "torch", "CPU", "", "", 1, 1), index=0)
    """
    Project(checkout.path).write("conftest.py", conftest)
    checkout.write("sum.cpp", "")
    Project(checkout.path).contract(declaration.format("", "unknown") + declaration.format('covers="sum.cpp"', "known"))
    checkout.commit()
    assert reached(checkout, "HEAD") == {"unknown"}


@pytest.mark.nightly
def test_a_change_that_reaches_no_kernel_exits_0_and_is_no_evidence(checkout):
    project = Project(checkout.path)
    declare(checkout, "one")
    declare(checkout, "two")
    checkout.commit()
    run = project.pytest(*GATE5, "--kg-changed=HEAD")
    assert (run.status, run.outcomes, run.predicate["verdict"]) == (0, {}, "incomplete")
    assert "no kernel is affected by a change since" in run.text
    checkout.verify("receipt.json").fails("no kernel is affected by a change")
    checkout.verify("receipt.json", "--require=gate5").fails("no receipt has a run of it")
    project.contract("pytest.importorskip('absent')", "skipped/contract_skipped.py")
    assert project.pytest(*GATE5, "--kg-changed=HEAD", "-k", "mistyped").status != 0
    shutil.rmtree("skipped")

    checkout.touch("two/sum.cl")
    run = project.pytest("--backend=opencl", "-m", "gate5", "-n1", "--kg-changed=HEAD")
    assert (run.status, run.outcomes) == (0, {"two::gate5-opencl": "pass"})
    assert run.predicate["selection"]["changed"] == run.predicate["git"]["commit"]
    checkout.verify("receipt.json", "--require=gate5").fails("no run of all five gates on opencl or xpu for one")


def test_a_bad_revision_or_no_repository_is_a_usage_error(project, monkeypatch, capsys):
    run = project.pytest("--kg-changed=main")
    assert (run.status, "--kg-changed=main: " in run.text, "is not in a git repository" in run.text) == (4, True, True)
    Checkout(project.path, monkeypatch, capsys).commit()
    run = project.pytest("--kg-changed=mian")
    assert (run.status, run.receipt, "--kg-changed=mian: git has no such revision" in run.text) == (4, None, True)
