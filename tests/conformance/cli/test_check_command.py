"""`kernelgate check`. A worker takes seconds to start, so most cases ask its server here. The manual has a pass."""

import json
import sys
from pathlib import Path

import pytest
import torch

from kernelgate._judge.request import Request
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._problems import files
from kernelgate._problems.job import Job, Scaled, SolutionSettings
from kernelgate._problems.problem import Problem
from kernelgate._problems.scaling import scale_down
from kernelgate._problems.worker import _Server

from support.commands import command

PROBLEM = """
import torch

batch_size = 2
rows = columns = 4
axis = 1
shape = (columns,)

class Model(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return torch.relu(x) * self.weight

def get_inputs():
    return [torch.rand(batch_size, rows, columns)]

def get_init_inputs():
    return [shape]
"""
RESULT = "return torch.relu(x) * self.weight"
SOLUTION = PROBLEM.replace("Model", "ModelNew")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write("problem.py", PROBLEM)
    write("solution.py", SOLUTION)


def write(name, text):
    Path(name).write_text(text)
    return Path(name)


def findings(solution):
    """Run gate 1 as the worker does."""
    job = Job(Path("problem.py"), seed=1)
    digest = Problem(job).declare_against_itself().op.digest
    settings = SolutionSettings(1, job=job, solution=write("solution.py", solution))
    reply = _Server(settings, Heartbeat()).check("", "ModelNew", Request("gate1", "cpu", digest=digest), ())
    return " ".join(f"{finding.summary}\n{finding.log}" for finding in reply.result.findings)


def test_a_solution_that_prints_a_pass_and_exits_with_0_fails():
    forged = 'import os\nprint(\'{"verdict": "pass"}\', os.getpid())\nos._exit(0)\n'
    write("solution.py", forged + SOLUTION)
    said = command("check", "problem.py", "solution.py", "--device=cpu", "--json", "--seed=5")
    result = json.loads(said.out)
    assert (said.status, result["verdict"], result["seed"]) == (1, "fail", 5)
    assert [gate["outcome"] for gate in result["gates"].values()] == ["fail", *["not run"] * 4]
    assert result["gates"]["nonfinite"]["detail"] == "the worker exited with status 0"


def test_a_weight_of_ones_cannot_be_dropped():
    assert not findings(SOLUTION)
    assert findings(SOLUTION.replace(" * self.weight", ""))


@pytest.mark.parametrize(
    ("solution", "words"),
    [
        ("raise SystemExit(0)\n" + SOLUTION, "solution.py:1: SystemExit: 0"),
        (SOLUTION.replace(RESULT, "raise SystemExit(0)"), "SystemExit: 0"),
        (SOLUTION.replace(RESULT, "assert False, 'no'"), "AssertionError: no\nat solution.py:"),
        (SOLUTION.replace("ones(shape)", "ones(3)"), "weight is (3,)"),
        (SOLUTION + "torch.relu = torch.abs", "changes what Model computes"),
        (SOLUTION.replace(RESULT, f"torch.relu = lambda x: -(-x).clamp(max=0); {RESULT}"), "changes what Model"),
    ],
    ids=["exits on import", "exits in forward", "raises", "other parameters", "patches on import", "patches later"],
)
def test_a_solution_that_misbehaves_fails(solution, words, monkeypatch):
    monkeypatch.setattr(torch, "relu", torch.relu)
    found = findings(solution)
    assert found
    assert words in found


def test_the_batch_shrinks_first_and_nothing_is_allocated():
    path = write("problem.py", PROBLEM.replace("size = 2", "size = 64").replace("= 4", "= 1024 * 1024"))
    assert scale_down(path, 2**46) == {}
    assert scale_down(path, 2**44) == {"batch_size": (64, 16)}
    assert scale_down(path, 2**39) == {"batch_size": (64, 8), "rows": (2**20, 2**18), "columns": (2**20, 2**18)}


def test_a_size_at_which_the_model_does_not_run_is_kept():
    text = PROBLEM.replace("rows = columns = 4", "rows, columns = 32, 64").replace("ones(shape)", "ones(64)")
    assert scale_down(write("problem.py", text), 2048) == {"rows": (32, 16)}


def test_a_file_takes_the_sizes_that_it_has_too_and_what_follows_from_them():
    module = files.load(Path("solution.py"), "kernelgate_solution", {"columns": Scaled(4, 2), "rows": Scaled(64, 8)})
    assert (module.shape, module.rows) == ((2,), 4)


@pytest.mark.parametrize(
    ("words", "problem", "message"),
    [
        ("absent.py solution.py", PROBLEM, "absent.py: No such file"),
        ("solution.py problem.py", PROBLEM, "problem.py has no ModelNew"),
        ("solution.py solution.py", PROBLEM, "a file of its own"),
        ("problem.py solution.py", "def", "problem.py is not Python"),
        ("problem.py solution.py", "Model = int", "problem.py has no get_inputs"),
        ("problem.py solution.py", "raise SystemExit(0)", "problem.py:1: SystemExit"),
        ("problem.py solution.py", PROBLEM.replace("relu(x)", "dropout(x, 0.5, True)"), "draws random numbers"),
        (
            "problem.py solution.py",
            PROBLEM.replace("rows, columns)]", "2**22, columns)]"),
            "it fits --max-elements=33554432",
        ),
        ("problem.py solution.py --output-bits=99", PROBLEM, "from 4 to 23"),
        ("problem.py solution.py --domain=8,1", PROBLEM, "a range such as"),
    ],
    ids=lambda value: value[-24:].strip(),
)
def test_bad_input_is_explained(words, problem, message):
    write("problem.py", problem)
    said = command("check", *words.split(), "--device=cpu")
    assert said.status == 2
    assert message in said.err
