"""Calls of `kg.check` in the receipt of a pytest run, and what the commands make of them."""

import json
import sys

import pytest

from kernelgate._check.controls import Controls
from kernelgate._run.results import ControlResult
from kernelgate.receipts._format.outcomes import ControlOutcome

from support.projects import Project, Run
from support.verifying import Checkout

HEAD = """
import pytest, torch, kernelgate as kg
from fused import fused
from plain import plain
X = torch.ones(1)
"""
TESTS = """
class TestTwice:
    @pytest.mark.parametrize("label", ["a::b"])
    def test_it(self, label):
        kg.check(fused, plain, X)
        kg.check(fused, plain, X.half())  # second
"""
FIRST = "test_checked.py::TestTwice.test_it(a.b)"
# The controls take seconds, and other tests run them.
CONFTEST = """
import os
if "PYTEST_XDIST_WORKER" in os.environ:
    from kernelgate._check import controls
    from kernelgate.receipts._format.outcomes import ControlOutcome
    controls.Controls.result = lambda self, *_: controls.ControlResult(
        outcome=ControlOutcome.RED, detail=f"seed {self._check.__self__._settings.seed}"
    )
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch, capsys):
    checkout = Checkout(tmp_path, monkeypatch, capsys)
    checkout.write(".gitignore", "__pycache__\n.pytest_cache\n")
    checkout.write("plain.py", "def plain(x): return x * 2\n")
    checkout.write("fused.py", "def fused(x): return x + x\n")
    checkout.write("test_other.py", "def test_other(): pass\n")
    return checkout


@pytest.fixture
def run_tests(checkout, monkeypatch, capsys):
    """Run pytest in this process, which has imported PyTorch already."""
    monkeypatch.setattr(Controls, "result", lambda *_: ControlResult(outcome=ControlOutcome.RED, detail=""))
    # No audit hook can be removed, and each would slow all later tests.
    monkeypatch.setattr(sys, "addaudithook", lambda hook: None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run_tests(text, *arguments):
        checkout.write("test_checked.py", HEAD + text)
        try:
            status = pytest.main(["-p", "kernelgate._plugin", "--assert=plain", *arguments])
        finally:
            for name in ("plain", "fused", "test_checked", "test_other"):
                sys.modules.pop(name, None)
        receipts = [*checkout.path.glob(".kernelgate/receipts/*.json"), *checkout.path.glob("r.json")]
        return Run(status, capsys.readouterr().out, json.loads(receipts[0].read_text()) if receipts else None)

    return run_tests


def test_calls_make_a_receipt_that_is_verified_and_compared(checkout, run_tests):
    done = run_tests(TESTS, "--kg-receipt=r.json", "--kg-seed=11")
    assert (done.status, done.predicate["seed"]) == (0, 11), done.text
    assert [kernel["id"] for kernel in done.predicate["kernels"]] == [FIRST, f"{FIRST}#2"]
    checkout.touch("test_other.py")
    checkout.verify("r.json").holds("10 of 10 checks")
    checkout.kernelgate("replay", "r.json").fails("2 calls of kg.check", "--kg-seed=11")
    checkout.commit()
    checkout.verify("r.json", "--policy-from=main").holds()
    for name in ("test_checked.py", "plain.py", "fused.py"):
        checkout.touch(name)
        checkout.verify("r.json").fails(f"{name} has changed")
        checkout.git("checkout", name)

    checkout.edit("plain.py", "x * 2", "x + x")
    run_tests(TESTS.replace("kg.check(fused, plain, X.half())", ""), "--kg-receipt=new.json")
    checkout.verify("new.json").holds()
    checkout.verify("new.json", "--policy-from=main").fails(f"{FIRST}#2: dropped kernel", f"{FIRST}: formula changed")
    checkout.kernelgate("diff", "r.json", "new.json").fails("dropped kernel", "formula changed")


def test_only_a_negative_test_that_passes_hides_a_failure(run_tests):
    negative = "def test_negative():\n    with pytest.raises({}):\n        kg.check(abs, {}, X)\n"
    done = run_tests(negative.format("AssertionError", "plain"))
    assert (done.status, done.receipt) == (0, None), done.text
    caught = "def test_caught():\n    try: kg.check(abs, plain, X)\n    except AssertionError: pass\n"
    done = run_tests(caught + "@pytest.mark.xfail\n" + negative.format("KeyError", "torch.rand_like"))
    assert (done.status, done.predicate["verdict"]) == (1, "fail"), done.text
    assert done.outcomes["test_caught::gate3-cpu"] == "fail"
    assert "FAIL test_checked.py::test_negative could not be checked" in done.text


@pytest.mark.slow
@pytest.mark.nightly
def test_an_xdist_worker_hands_in_its_calls_with_the_seed_and_what_they_read(checkout):
    checkout.write("conftest.py", CONFTEST)
    checkout.write("scale.txt", "2")
    body = "scale = int(open('scale.txt').read())\n    kg.check(lambda x: x * scale, plain, X)"
    checkout.write("test_checked.py", f"{HEAD}def test_it():\n    {body}\n")
    done = Project(checkout.path).pytest("-n1", "--kg-seed=11")
    assert (done.status, {each["detail"] for each in done.predicate["controls"]}) == (0, {"seed 11"}), done.text
    checkout.verify("receipt.json").holds("5 of 5 checks")
    checkout.touch("scale.txt")
    checkout.verify("receipt.json").fails("scale.txt has changed")
