"""`kernelgate replay`, on a real run of one gate with a seed of its own."""

import json
import shutil
from pathlib import Path

import pytest

from kernelgate.receipts._format import statement as _statement

from support.projects import Project
from support.sources import SUM, row_sum
from support.verifying import Checkout

pytestmark = pytest.mark.slow

TRAP = "open('sprung', 'w')"


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ran"))
    project.write("pytest.ini", "[pytest]\naddopts = --kg-in-process -m gate5 -p no:hypothesispytest")
    project.write("sum.cl", SUM)
    project.write("tool.py", f"import kernelgate as kg\n{TRAP}\nkg.kernel(None)")
    project.contract(row_sum() + row_sum("left_out") + f"def test_plain(): {TRAP}")
    run = project.pytest("--backend=opencl", "-m", "gate1", "-k", "not left_out", "--kg-seed=12345")
    assert run.status == 0, run.text
    return project.path


@pytest.fixture
def checkout(ran, tmp_path, monkeypatch, capfd):
    shutil.copytree(ran, tmp_path, dirs_exist_ok=True)
    return Checkout(tmp_path, monkeypatch, capfd)


def forge(change):
    statement = json.loads(Path("receipt.json").read_text())
    run = {key: value for key, value in statement["predicate"].items() if key not in ("version", "verdict", "digests")}
    change(run)
    _statement.write(_statement.finalize(statement["subject"], run), Path("receipt.json"))


def test_the_same_plan_and_seed_give_the_same_results(checkout):
    checkout.kernelgate("replay", "receipt.json", "--receipt=again.json").holds("1 check gave the same results")
    then, now = (_statement.read(Path(name)).json["predicate"] for name in ("receipt.json", "again.json"))
    assert (now["seed"], now["digests"]["results"]) == (12345, then["digests"]["results"])


def test_a_kernel_that_now_fails_is_named_with_what_changed(checkout):
    checkout.edit("sum.cl", "y[row] = total", "y[row] = isnan(total) ? 0 : total")
    checkout.kernelgate("replay", "receipt.json").fails(
        "row_sum::gate1-opencl was pass, and is fail [nan-dropped]", "not fresh, so this was not the same run: sum.cl"
    )


def test_a_forged_receipt_verifies_but_does_not_replay_and_chooses_nothing_to_run(checkout):
    def change(run):
        run["checks"][0]["figures"]["launches"] = 1
        run["checks"].append(run["checks"][0] | {"id": "contract_kernel.py::test_plain"})
        run["selection"].update(paths=["tool.py", "-ptool"], keywords="test_plain")

    forge(change)
    checkout.verify_alone("receipt.json").holds()
    checkout.kernelgate("replay", "receipt.json").fails(
        "contract_kernel.py::test_plain is only in the receipt", "ends alike, but figures.launches was 1 and is"
    )
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        (
            lambda run: run["declarations"][0].update(file="tool.py"),
            1,
            "tool.py is not a declaring file that pytest finds",
        ),
        (lambda run: run["checks"].clear(), 1, "it has no check"),
        (lambda run: run["selection"].update(backends=["-ptool"]), 2, "is not one that a run can have"),
        (lambda run: run.update(seed=-1), 2, "is not one that a run can have"),
        (lambda run: run.update(checker="dumps"), 2, "only a run of the gates can be replayed"),
    ],
)
def test_what_cannot_be_replayed_is_refused_before_anything_runs(checkout, change, status, cause):
    forge(change)
    assert "passed" not in checkout.kernelgate("replay", "receipt.json").says(status, cause).text
    assert not Path("sprung").exists()


def test_a_damaged_receipt_is_not_replayed_and_none_is_written_over(checkout):
    checkout.kernelgate("replay", "receipt.json", "--receipt=./receipt.json").says(2, "it is an input")
    checkout.kernelgate("replay", "receipt.json", "--receipt=sum.cl").says(2, "it is not a receipt")
    checkout.kernelgate("replay", "receipt.json", "--receipt=sum.cl/again.json").says(2, "cannot be written")
    checkout.edit("receipt.json", '"seed": 12345', '"seed": 7')
    checkout.kernelgate("replay", "receipt.json").fails("was not replayed", "not intact")
