"""The examples in docs/tools."""

import numpy as np
import pytest
from walking import swapped, walk

from support.commands import command
from support.listings import listing
from support.tools import tool

SHADER = """OpEntryPoint GLCompute %main "main"
OpExecutionMode %main LocalSize 1 1 1
%void = OpTypeVoid
%type = OpTypeFunction %void
%main = OpFunction %void None %type
%start = OpLabel
OpReturn
OpFunctionEnd
"""
# The collectives' own tests run them, and they take half a minute.
WITHOUT_CONTROLS = """
from kernelgate._plugin import planner

planner.plan_controls = lambda *arguments: []
"""


REFUSES_WITHOUT_A_VOTE = """
import torch
import torch.distributed as dist

def connect(refuse):
    if refuse:
        raise kg.Refused("no port")
    dist.all_reduce(torch.ones(1))

@kg.collective(ref.all_reduce(dtype="i32"), worlds=[3], served=[{"n": 8}], setup=connect, inplace={"y": "x"})
def one_shot(x):
    dist.all_reduce(x)
"""


THREE_KERNELS = """
__constant__ float eps = 1e-6f;
extern "C" __global__ void rms_norm(float* y) { *y += eps; }
extern "C" __global__ void __launch_bounds__(128) softmax(float* y) { *y = 1; }
extern "C" __global__ void untouched(float* y) { *y = 2; }
"""


@pytest.mark.nightly
@walk("collectives.md")
def test_collectives(page):
    page.passes(page.take("python"), 1, "cpu")
    page.project.contract(REFUSES_WITHOUT_A_VOTE, "contract_one_shot.py")
    page.project.write("conftest.py", WITHOUT_CONTROLS)
    page.shows("[hang]", page.shell("pytest contract_one_shot.py --backend=cpu -m gate2 --kg-timeout=5", status=1))


@walk("identity.md")
def test_identity(page):
    source = page.project.write("kernels/norm.cu", THREE_KERNELS)
    settings = '[tool.kernelgate]\nchips = ["sm_90"]\nidentity = { declarations = [], images = ["kernels/norm.cu"] }\n'
    page.project.write("pyproject.toml", settings)
    page.shell("git add . && git commit -qm base")
    page.commit_refactor("kernels/norm.cu")
    tool("nvcc")
    page.sh("kernelgate identity")
    source.write_text(swapped(source.read_text(), {"1e-6f": "1e-5f", "bounds__(128)": "bounds__(1024, 2)"}))
    page.shows("changed", page.shell("git commit -qam change && kernelgate identity main HEAD", status=1))


@walk("dumps.md")
def test_dumps(page):
    import torch

    model = torch.nn.Linear(4, 8)
    model.layers = [model]
    names = {"model": model, "tokens": torch.ones(2, 4), "world": 2}
    exec(page.take("python", "dumps.record"), names)
    assert "compared 2" in command("dumps", "agree", "run0.tpdump", "run0.tpdump", "--max-abs=0").out
    writing = page.take("python", "dumps.Writer")
    for rank in range(2):
        exec(writing, names | {"rank": rank, "sent": np.float32([rank + 1]), "received": np.float32([3])})
    assert command("dumps", "reference", "run0.tpdump", "run1.tpdump").status == 0
    for rank in range(4):
        with names["dumps"].Writer(f"run{rank}.tpdump", rank, 4) as dump:
            # Rank 2 leaves rank 1 out of the second element's sum.
            received = np.float32([0, 13 if rank == 2 else 15])
            dump.all_reduce(np.float32([0, 2**rank]), received, seq=9, layer=7, phase="ffn")
    # Nothing in this output varies, so its numbers are compared too.
    assert page.take("text", "mismatch") in command("dumps", "reference", *sorted(page.path.glob("*.tpdump"))).out


@walk("fabric.md")
def test_fabric(page):
    page.project.write("host0", listing("10.0.1.1", "", "10.0.2.1"))
    page.project.write("host1", listing("10.0.2.2", "10.0.1.2"))
    page.console("kernelgate fabric")


@walk("verifiers.md")
def test_verifiers(page):
    compiler = "import types\nmy_compiler, MATMUL = types.SimpleNamespace(lower=str), 'func.func @f() { return }'\n"
    page.project.contract(compiler + page.take("python", "kg.valid"), "contract_valid.py")
    page.project.write("golden/a/k.ptx", ".version 8.0\n.target sm_80\n.address_size 64\n.entry k() { ret; }\n")
    page.project.write("kernel.spvasm", "OpCapability Shader\nOpMemoryModel Logical GLSL450\n" + SHADER)
    page.shell(f"{tool('spirv-as')} --target-env vulkan1.2 kernel.spvasm -o kernel.spv")
    page.shell(f"mkdir -p build/bin && ln -s {tool('mlir-opt-19')} build/bin/my-opt")
    run = page.project.pytest("-m", "gate5", "--kg-in-process")
    assert list(run.outcomes.values()) == ["pass"] * 3, run.text
