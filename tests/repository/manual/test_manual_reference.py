"""The examples in docs/reference."""

import re
from importlib import import_module
from types import SimpleNamespace

import pytest
from walking import NORM, PAGES, walk

from kernelgate._cli.main import _COMMANDS
from kernelgate.receipts._render.status_lines import Row, _Terminal
from kernelgate.references._errors import DeclarationError

from support.commands import command

PLAIN_NORM = """
__kernel void norm(__global const float* x, __global const float* w, __global float* y, int n, float eps) {
    x += get_global_id(0) * n, y += get_global_id(0) * n;
    float squares = 0;
    for (int i = 0; i < n; i++) squares += x[i] * x[i];
    for (int i = 0; i < n; i++) y[i] = x[i] * rsqrt(squares / n + eps) * w[i];
}
"""


NOISY = """
import torch

kg.check(abs, lambda x: torch.nn.functional.dropout(x), torch.ones(2))
"""


@walk("declaring.md")
def test_declaring(page):
    swiglu = """
@kg.kernel(ref.swiglu(dtype="f32"), framework="torch", pack=pack, served=[{"rows": 2, "n": 8}])
def swiglu(gate_up, n):
    return gate_up[:, :n] / (1 + (-gate_up[:, :n]).exp()) * gate_up[:, n:]
"""
    page.passes(page.take("python", "pack =") + swiglu, 1, "cpu")
    page.copy("examples/norm/norm.cl", "examples/norm/norm.cu")
    lists = page.take("python", "known =") + page.take("python", "controls =")
    arguments = 'source=["norm.cu", "norm.cl"], known=known, controls=controls'
    page.passes(page.take("python", "domain=").replace("norm.cu", "norm.cl"), 5, "opencl")
    page.passes(lists + NORM % (arguments, "rmsnorm[rows, 256]"), 5, "opencl")


@walk("formulas.md")
def test_formulas(page):
    kernel = """
@kg.kernel(op, framework="torch", served=[{"rows": 2, "n": 8}])
def dw(x, dy, eps):
    x = x.float()
    return (dy * x * (x.square().mean(1, keepdim=True) + eps).rsqrt()).sum(0).bfloat16()
"""
    page.passes(
        page.take("python", "rounds=") + page.take("python", "matmul=") + page.take("python") + kernel, 1, "cpu"
    )


@walk("torch-references.md")
def test_torch_references(page):
    page.project.write("norm.cl", PLAIN_NORM)
    kernel = """
assert list(backward.at([{"rows": 2, "n": 8}]).operands) == ["x", "w", "grad_y", "grad_x", "grad_w"]

@kg.kernel(forward, source="norm.cl", served=[{"rows": 2, "n": 8}])
def norm(image, x, w, y, rows, n, eps):
    image.norm[rows, 1](x, w, y, n, eps)
"""
    page.passes("import torch\n" + page.take("python") + kernel, 4, "opencl")
    with pytest.raises(DeclarationError) as refusal:
        page.project.declare(NOISY)
    assert page.take("text").strip().endswith(str(refusal.value).partition(".py:")[2].partition(" ")[2])


@walk("torch-launchers.md")
def test_torch_launchers(page):
    page.passes(page.take("python", "torch_softmax"), 1, "cpu")


@walk("ops.md")
def test_ops(page):
    assert page.take("console") == "$ kernelgate ops\n" + command("ops").out


def test_every_option_of_every_command_is_named():
    manual = "".join(path.read_text() for path in PAGES.values())
    helps = [command(*words.split(), "--help").out for words in (*_COMMANDS, "dumps reference", "dumps agree")]
    usages = "".join(text.partition("\n\n")[0] for text in helps)
    assert sorted(option for option in set(re.findall(r"--[\w-]+", usages)) if option not in manual) == []


@pytest.mark.parametrize("name", _COMMANDS)
def test_a_commands_help_ends_in_its_details(name):
    details = import_module(f"kernelgate._cli.{name}").__doc__.partition("\n\n")[2]
    assert "".join(command(name, "--help").out.split()).endswith("".join(details.split()))


@walk("running.md")
def test_running(page):
    row = Row("rmsnorm gate3-cuda: all shapes, case 410 of 600, launching at rows=512 n=5120", 8, 410 / 600)
    page.shows("━", f"contract_norm.py ..\n{_Terminal(SimpleNamespace(encoding='utf-8'))._line(row, '')}")
