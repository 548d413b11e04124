"""`verify --policy-from` holds kernels that a change does not touch to the base, and follows those that it moves."""

import shutil
import subprocess

import pytest

from support.projects import PREAMBLE, Project
from support.sources import SUM
from support.verifying import Checkout

pytestmark = pytest.mark.slow

POLICY = '[tool.kernelgate.policy]\ngates = ["gate5"]\n'
KERNEL = """
@kg.kernel(ref.row_sum(dtype="f32"), source="sum.cl", backends=["opencl"], served=[{"rows": 1, "n": n} for n in %s])
def %s(image, x, y, rows, n):
    image.sum[rows, 1](x, y, n)
"""
SKIPPED = "import pytest\n@pytest.mark.skip" + KERNEL
LIBRARY = """
@kg.kernel(ref.row_sum(dtype="f32"), library="libsum.so", covers=["sum.c"], served=[{"rows": 1, "n": 8}])
def built(lib, x, y, rows, n):
    pass
"""
WAIVER = '[[tool.kernelgate.policy.waivers]]\nkernel = "%s"\nreason = "later"\n'


@pytest.fixture
def checkout(tmp_path, monkeypatch, capsys):
    checkout = Checkout(tmp_path, monkeypatch, capsys)
    checkout.write(".gitignore", "__pycache__/\n*.json\n*.so\n")
    checkout.write("pyproject.toml", POLICY)
    checkout.write("old/sum.cl", SUM)
    return checkout


def run(checkout):
    Project(checkout.path).pytest("-m", "gate5", "--kg-in-process")


def merge_gate(checkout, *receipts):
    return checkout.verify("receipt.json", *receipts, "--policy-from=main", "--all")


def test_a_run_that_a_variable_cut_down_blocks_though_verify_has_it_too(checkout, monkeypatch):
    sizes = '([8] if os.environ.get("QUICK") else [8, 9])'
    checkout.write("old/contract_quick.py", f"{PREAMBLE}import os" + KERNEL % (sizes, "quick"))
    checkout.commit()
    checkout.touch("old/sum.cl")
    monkeypatch.setenv("QUICK", "1")
    run(checkout)
    merge_gate(checkout).fails("quick: dropped shape: rows=1 n=9", "declares less, though unchanged")


def test_an_unchanged_file_that_cannot_be_imported_blocks_only_if_it_reads_a_setting(
    checkout, monkeypatch, tmp_path_factory
):
    site = tmp_path_factory.mktemp("python") / "site-packages"
    site.mkdir()
    (site / "heavy.py").touch()
    checkout.write("pyproject.toml", POLICY + 'external = ["heavy.py"]\n')
    checkout.write("old/contract_fixed.py", f"{PREAMBLE}import heavy" + KERNEL % ("[8]", "fixed"))
    checkout.write("old/contract_swayed.py", f"{PREAMBLE}import heavy, os" + KERNEL % ('[int(os.getenv("N", 8))]', "a"))
    checkout.commit()
    with monkeypatch.context() as installed:
        installed.setenv("PYTHONPATH", str(site))
        run(checkout)
    said = merge_gate(checkout).fails("contract_fixed.py: unchanged, and not compared")
    assert [each.split(": ")[1:3] for each in said.problems()] == [["old/contract_swayed.py", "not compared"]]


def test_a_machine_may_declare_its_own_contract_beside_a_committed_receipt(checkout, monkeypatch):
    sizes = '([64] if os.environ.get("HAS_GPU") else [8])'
    checkout.write("old/contract_sum.py", f"{PREAMBLE}import os" + KERNEL % (sizes, "total"))
    with monkeypatch.context() as gpu:
        gpu.setenv("HAS_GPU", "1")
        run(checkout)
    (checkout.path / "receipt.json").rename(checkout.path / "gpu.json")
    checkout.git("add", "-f", "gpu.json")
    checkout.commit()
    run(checkout)
    merge_gate(checkout, "gpu.json").holds("kept?   yes")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.nightly
def test_the_policy_follows_a_renamed_folder_with_a_library_and_a_waived_kernel(checkout):
    def settings(folder, waived):
        paths = f'paths = ["{folder}"]\nexclude = ["{folder}/drafts"]\n'
        checkout.write("pyproject.toml", POLICY + paths + WAIVER % f"{folder}/contract_sum.py::{waived}")

    settings("old", "later")
    checkout.write("old/contract_sum.py", PREAMBLE + KERNEL % ("[8]", "total") + SKIPPED % ("[9]", "later"))
    checkout.write("old/drafts/contract_draft.py", PREAMBLE)
    checkout.write("old/contract_built.py", PREAMBLE + LIBRARY)
    checkout.write("old/sum.c", "void sum(void) {}\n")
    subprocess.run(["cc", "-shared", "-fPIC", "old/sum.c", "-o", "old/libsum.so"], check=True)
    checkout.commit()
    checkout.git("mv", "old", "new")
    checkout.edit("new/contract_sum.py", "def later", "def postponed")
    settings("new", "postponed")
    run(checkout)
    merge_gate(checkout).holds("kept?   yes", "1 waived")

    # The waiver goes to another kernel, and the library's sources are no longer pinned.
    checkout.write("new/contract_sum.py", PREAMBLE + SKIPPED % ("[8]", "total") + KERNEL % ("[9]", "later"))
    checkout.edit("new/contract_built.py", 'covers=["sum.c"], ', "")
    settings("new", "total")
    run(checkout)
    merge_gate(checkout).fails("new waiver for new/contract_sum.py::total", "built: dropped covers", "of 2 problems")

    checkout.edit("pyproject.toml", "::total", "::t*")
    merge_gate(checkout).fails("FAIL: policy relaxed: new waiver")
