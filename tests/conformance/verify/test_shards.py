"""`--kg-shard`, and `verify` on the shards. The frozen run has two kernels in three shards, so its last is empty."""

import argparse
import json
import shutil
from pathlib import Path

import jsonschema
import pytest

from kernelgate._plugin.options import _shard
from kernelgate.receipts._format import statement as _statement

from support.paths import ROOT
from support.projects import Project
from support.verifying import Checkout

FROZEN = ROOT / "tests" / "frozen" / "shards-v1"
SHARDS = ["1.json", "2.json", "3.json"]


@pytest.fixture
def checkout(tmp_path, monkeypatch, capfd):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    return Checkout(tmp_path, monkeypatch, capfd)


def reseal(name, change, target=None):
    statement = _statement.read(Path(name)).json
    run = {key: value for key, value in statement["predicate"].items() if key not in ("version", "verdict", "digests")}
    change(run)
    _statement.write(_statement.finalize(statement["subject"], run), Path(target or name))


@pytest.mark.slow
@pytest.mark.nightly
def test_the_shards_hold_each_test_once_and_join_and_replay(checkout):
    project = Project(checkout.path)
    project.write("test_plain.py", "import pytest\n@pytest.mark.gate5\ndef test_plain(): pass")
    runs = []
    for index, workers in ((1, "--kg-in-process"), (2, "-n1"), (3, "--kg-in-process")):
        runs.append(project.pytest("sums.py", "test_plain.py", "--backend=opencl", "-m", "gate5", "-v", workers, f"--kg-shard={index}/3"))  # fmt: skip
        shutil.copy("receipt.json", f"{index}.json")
    assert [(run.status, run.predicate["verdict"]) for run in runs] == [(0, "pass"), (0, "pass"), (0, "incomplete")]
    assert [list(run.outcomes) for run in runs] == [
        ["plain::gate5-opencl"],
        ["tuned::gate5-opencl-threads_1", "tuned::gate5-opencl-threads_2"],
        [],
    ]
    assert [len(run.predicate["controls"]) for run in runs] == [4, 4, 0]
    assert ["test_plain PASSED" in run.text for run in runs] == [True, False, False]
    assert "this shard has no kernel" in runs[2].text
    checkout.verify_alone(*SHARDS, "--require=gate5").holds("3 of 3 checks")
    checkout.kernelgate("replay", "2.json", "--file=sums.py").holds("2 checks gave the same results")

    checkout.touch("sum.cl")
    project.pytest("sums.py", "--backend=opencl", "-m", "gate5", "--kg-in-process", "--kg-shard=3/3")
    checkout.verify_alone("1.json", "2.json", "receipt.json").fails(
        "shard 3/3 of its run is missing", "had other sources"
    )


def test_the_frozen_shards_verify_together_and_fit_the_schema(checkout):
    checkout.verify_alone(*SHARDS).holds("SHARD 3/3")
    checkout.verify_alone(*SHARDS, "1.json", "--require=opencl,gate1,gate5").holds("6 of 6 checks")
    schema = json.loads((ROOT / "receipts" / "receipt-v1.schema.json").read_text())
    for name in SHARDS:
        jsonschema.validate(json.loads(Path(name).read_text()), schema)


@pytest.mark.parametrize(
    ("given", "words"),
    [("1", "shards 2/3, 3/3 of its run are missing"), ("12", "shard 3/3 of its run is missing"), ("23", "shard 1/3 ")],
)
def test_a_missing_shard_is_named_and_the_others_cover_nothing(checkout, given, words):
    names = [f"{index}.json" for index in given]
    checkout.verify_alone(*names).fails(words, "enough? NO")
    checkout.verify_alone(*names, "--require=gate5").fails(words, "0 of 3 checks")


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("count", 2, "2.json (2/2) is one of another number"), ("plan", "0" * 64, "2.json (2/3) planned other checks")],
)
def test_a_shard_of_another_run_does_not_fill_the_gap(checkout, field, value, words):
    reseal("2.json", lambda run: run["shard"].update({field: value}))
    checkout.verify_alone(*SHARDS).fails("shard 2/3 of its run is missing", words)


def test_shards_must_add_up_to_their_plan(checkout):
    reseal("1.json", lambda run: run["shard"].update(index=2), "2.json")
    checkout.verify_alone(*SHARDS).fails("do not add up")


def test_a_damaged_shard_is_a_missing_one(checkout):
    checkout.edit("2.json", '"seed": 7', '"seed": 8')
    checkout.verify_alone(*SHARDS).fails("not intact", "shard 2/3 of its run is missing")


def test_shards_that_all_show_nothing_do_not_verify(checkout):
    for name in SHARDS:
        reseal(name, lambda run: [check.update(outcome="n/a") for check in run["checks"]])
    checkout.verify_alone(*SHARDS).fails("no kernel passed any gate")
    checkout.verify_alone(*SHARDS, "--require=gate1").fails("no kernel passed any gate")


def test_show_says_that_a_receipt_is_a_shard(checkout):
    for form in ([], ["--markdown"]):
        checkout.kernelgate("show", *form, "2.json").holds("SHARD 2/3 of a run")


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "a/b", "1/0", "-1/2", "1/99999999"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is not I/N"):
        _shard(text)
