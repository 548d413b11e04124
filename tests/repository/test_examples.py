"""The examples that need no GPU, PyTorch's own kernels, and a slice of the corpus."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelgate._cli.main import main
from kernelgate._cli.ops import FORMULAS

from support.paths import ROOT, TESTS
from support.projects import Project

SHORT = ("fused_add_norm", "fused_gate_up", "packed_weights", "paged_cache", "byte_strides", "own_op")
PYTORCH_SAMPLE = ("math", "linear", "log_softmax", "gelu", "cumsum", "top_k", "cache_scatter", "quantize_blocks")


def run_copy(tmp_path, *arguments):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    # ninja lies beside the interpreter, and one thread keeps PyTorch from fighting the other tests for the cores.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # PyTorch's findings follow the instructions that it uses, and CI's processors differ.
    vectors = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    return Project(tmp_path).pytest(*arguments, env={"PATH": path, "OMP_NUM_THREADS": "1", **vectors})


@pytest.mark.nightly
def test_the_short_examples_pass(tmp_path):
    shutil.copy(TESTS / "support" / "thinned.py", tmp_path / "conftest.py")
    run = run_copy(tmp_path, "--backend=opencl", *(f"examples/{name}" for name in SHORT))
    assert (run.predicate["verdict"], len(run.predicate["kernels"])) == ("pass", len(SHORT)), run.text


def test_target_chips_are_checked_without_a_gpu(tmp_path):
    run = run_copy(tmp_path, "--backend=cuda", "examples/served_chips", "examples/tma_wgmma", "-m", "gate5")
    assert run.predicate["verdict"] == "pass", run.text
    chips = [set(check["figures"]["chips"]) for check in run.predicate["checks"]]
    assert chips == [{"sm_80", "sm_86", "sm_90", "sm_120"}, {"sm_90"}]


@pytest.mark.nightly
def test_an_extension_is_hashed_in_the_receipt(tmp_path):
    run = run_copy(tmp_path, "--backend=cpu", "examples/extension", "-m", "gate3")
    assert run.predicate["verdict"] == "pass", run.text
    assert any(subject["name"].startswith("extension kernelgate_example") for subject in run.receipt["subject"])


@pytest.mark.nightly
def test_pytorchs_kernels_raise_no_false_alarm(tmp_path):
    shutil.copy(TESTS / "support" / "thinned.py", tmp_path / "conftest.py")
    # The rest is left to `make examples`, for time. The planted faults are in bf16.
    chosen = " or ".join(f"{name}_bf16" for name in PYTORCH_SAMPLE)
    run = run_copy(tmp_path, "--backend=cpu", "examples/pytorch", "-k", chosen)
    assert run.predicate["verdict"] == "pass", run.text
    assert {kernel["name"] for kernel in run.predicate["kernels"]} >= {f"{name}_bf16" for name in PYTORCH_SAMPLE}


def test_every_op_has_a_subject_and_a_planted_fault(project, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "pytorch")
    kernels = [
        kernel for path in (ROOT / "examples" / "pytorch").glob("contract_*.py") for kernel in project.kernels(path)
    ]
    assert {kernel.op.name for kernel in kernels if kernel.controls and "cpu" in kernel.builds} == set(FORMULAS)


def test_every_op_is_listed_and_described(capsys):
    assert main(["ops", "--markdown"]) == 0
    assert re.findall(r"^## `(\w+)", capsys.readouterr().out, re.MULTILINE) == FORMULAS
    assert main(["ops"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == FORMULAS
    assert main(["ops", "rmsnorm"]) == 2


def test_only_markdown_has_escapes(capsys):
    assert main(["ops", *FORMULAS]) == 0
    assert r"\*" not in capsys.readouterr().out
    assert main(["ops", "--markdown"]) == 0
    assert r"\*" in capsys.readouterr().out


@pytest.mark.nightly
def test_a_slice_of_the_corpus_scores_in_full():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, ROOT / "benchmarks" / "score.py", "-k", "row_max", "--every=9"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| KernelBench |" in done.stdout


@pytest.mark.nightly
def test_the_benchmark_of_many_kernels_reaches_its_end():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, ROOT / "benchmarks" / "many.py", "--kernels", "2", "3", "--markers=gate5"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert "the worker's peak memory" in done.stdout, done.stderr


@pytest.fixture
def score(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("score")


def test_the_known_misses_are_in_the_corpus_and_in_the_manual(score):
    assert {kernel.name for kernel in score.corpus_kernels()} >= score.KNOWN_MISSES
    table = re.search(r"\| Wrong kernel \|.*?\n\n", (ROOT / "docs/evidence/detection.md").read_text(), re.DOTALL)[0]
    first_column = "".join(row.split("|")[1] for row in table.strip().splitlines())
    assert {f"wrong_{name}" for name in re.findall(r"`(\w+)`", first_column)} == score.KNOWN_MISSES


@pytest.mark.parametrize(
    ("name", "rejected", "status", "line"),
    [
        ("right_sum", False, 0, "OK "),
        ("wrong_sum", True, 0, "OK "),
        ("wrong_known", False, 0, "known misses: wrong_known"),
        ("wrong_known", True, 0, "take them out of KNOWN_MISSES: wrong_known"),
        ("right_sum", True, 1, "FAIL right kernels rejected: right_sum"),
        ("wrong_sum", False, 1, "FAIL wrong kernels missed: wrong_sum"),
    ],
)
def test_the_score_fails_for_a_false_alarm_or_a_lost_catch(score, monkeypatch, capsys, name, rejected, status, line):
    results = {score.CorpusKernel("black_box/contract_sum.py", name): score.Result(rejected, seconds=1.0)}
    monkeypatch.setattr(score, "KNOWN_MISSES", {"wrong_known"})
    monkeypatch.setattr(score, "corpus_kernels", lambda: list(results))
    monkeypatch.setattr(score, "run_gates", lambda *arguments: results)
    monkeypatch.setattr(sys, "argv", ["score.py", "--no-peers"])
    assert score.main() == status
    assert line in capsys.readouterr().out
