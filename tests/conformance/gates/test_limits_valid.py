"""`kg.valid`: emitted code goes through its real consumer."""

import re

import pytest

from kernelgate._judge.request import Request, Targets
from kernelgate._run.outcomes import resolve_outcome
from kernelgate.references._errors import DeclarationError
from kernelgate.runners._compilers.verifiers import GOOD, Verifier
from kernelgate.runners._errors import UnavailableError

from support.projects import as_recorded, checker
from support.tools import need

PTX = """.version 8.0
.target sm_90a
.address_size 64
.visible .entry k() { .reg .b32 %r; mov.b32 %r, 1; ret; }
"""
SPIRV = """OpCapability Addresses
OpCapability Kernel
OpMemoryModel Physical64 OpenCL
OpEntryPoint Kernel %main "main"
%void = OpTypeVoid
%type = OpTypeFunction %void
%main = OpFunction %void None %type
%start = OpLabel
OpReturn
OpFunctionEnd
"""
MLIR = """func.func @twice(%x: f32) -> f32 {
  %y = arith.addf %x, %x : f32
  return %y : f32
}
"""


def check(project, text):
    code = project.declare(text)
    report = checker().check(code, Request("gate5", code.backend, targets=Targets(has_device=False))).result
    return as_recorded(resolve_outcome(code, "gate5", code.backend, report))


def emitting(value, verifier="mlir-opt"):
    return f"def emit():\n    return {value}\nkg.valid(emit, verifier={verifier!r})"


def script(project, name, body):
    project.write(name, f"#!/bin/sh\n{body}\n").chmod(0o755)


@pytest.mark.parametrize(
    ("verifier", "good", "old", "new", "words"),
    [
        ("ptxas", PTX, "mov.b32", "mov.f64", "Arguments mismatch"),
        ("ptxas", PTX, "ret; }", "ret;", "syntax error"),
        ("spirv-val", SPIRV, "OpReturn\n", "", "block"),
        ("spirv-val", SPIRV, "OpLabel", "OpLable", "OpLable"),
        ("mlir-opt", MLIR, "-> f32", "-> f16", "doesn't match function result type"),
        ("mlir-opt", MLIR, "arith.addf", "arith.plus", "is unknown"),
    ],
)
def test_a_verifier_judges_files(project, verifier, good, old, new, words):
    need(verifier)
    project.write("golden/good.txt", good)
    project.write("golden/deeper/bad.txt", good.replace(old, new))
    result = check(project, f'kg.valid("golden/**/*.txt", verifier="{verifier}")')
    assert result["figures"]["modules"] == {"golden/deeper/bad.txt": "fail", "golden/good.txt": "pass"}
    assert (result["outcome"], result["reasons"]) == ("fail", ["invalid-code"])
    assert words in result["findings"][0]["log"]


@pytest.mark.parametrize(
    ("program", "options"),
    [
        ("ptxas", ("-arch=sm_90a",)),
        ("ptxas", ("-c", "--gpu-name", "sm_120")),
        ("spirv-val", ("--target-env", "vulkan1.2")),
        ("spirv-val", ("--target-env", "opencl2.0")),
        ("mlir-opt", ("--canonicalize",)),
    ],
)
def test_the_planted_modules_hold_under_usual_options(program, options):
    need(program)
    verifier = Verifier(program, options)

    def is_accepted(name, module):
        try:
            return verifier.diagnostic(name, module) is None
        except UnavailableError:
            assert name == "unknown_dialect"
            return False

    assert [name for name, module in verifier.planted().items() if is_accepted(name, module)] == [GOOD]


@pytest.mark.parametrize(
    ("value", "outcome", "reasons"),
    [
        (repr(MLIR), "pass", []),
        (f"[{MLIR!r}, {MLIR.encode()!r}]", "pass", []),
        (f"{{'a': {MLIR!r}, 'b': 'func.func'}}", "fail", ["invalid-code"]),
        ("' '", "fail", ["invalid-code"]),
        (repr("// lowered by my-opt\r\n\n  // nothing"), "fail", ["invalid-code"]),
        (repr("// lowered by my-opt\n" + MLIR), "pass", []),
        ("[]", "fail", ["launcher-error"]),
        ("None", "fail", ["launcher-error"]),
        ("1 / 0", "fail", ["launcher-error"]),
        ("'tile.load'", "not run", []),
        ("""'"tile.load"() : () -> ()'""", "not run", []),
        ("['tile.load', 'func.func']", "fail", ["invalid-code"]),
    ],
)
def test_a_function_emits_the_modules(project, value, outcome, reasons):
    need("mlir-opt")
    result = check(project, emitting(value))
    assert (result["outcome"], result["reasons"]) == (outcome, reasons)


def test_ptx_that_is_newer_than_ptxas_is_not_run(project):
    need("ptxas")
    assert check(project, emitting(repr(PTX.replace("8.0", "99.0")), "ptxas"))["outcome"] == "not run"


@pytest.mark.parametrize(("status", "words"), [(0, "accepts a bad module"), (1, "rejects a good module")])
def test_a_verifier_that_cannot_tell_proves_nothing(project, status, words):
    script(project, "my-opt", f"exit {status}")
    result = check(project, emitting(repr(MLIR), "./my-opt"))
    assert result["outcome"] == "unproven"
    assert words in result["detail"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ('"a.mlir"', 'needs verifier="ptxas"'),
        ('"*.absent", verifier="ptxas"', "no file beside the declaration matches '*.absent'"),
        ('[], verifier="ptxas"', "takes paths, or a function"),
        ('"a.mlir", verifyer="ptxas"', "did you mean 'verifier'"),
        ('"a.mlir", verifier="mlir-opt", options=["--allow-unregistered-dialect"]', "would pass unread"),
        ('"a.mlir", verifier="mlir-opt", backend="gpu"', "valid: cuda"),
        ('"a.mlir", verifier="mlir-opt", known=[kg.known(1, "crash")]', "gate 5 alone"),
    ],
)
def test_a_mistake_is_refused(project, arguments, words):
    project.write("a.mlir", MLIR)
    with pytest.raises(DeclarationError, match=re.escape(words)):
        project.declare(f"kg.valid({arguments})")


@pytest.mark.slow
def test_a_run_carries_each_verifiers_controls_and_pins_the_files(project):
    need("ptxas", "spirv-val", "mlir-opt")
    project.write("k.ptx", PTX)
    project.write("k.spvasm", SPIRV)
    project.write("bad.mlir", "func.func")
    project.contract(
        f"""
{emitting(repr(MLIR))}
kg.valid("k.ptx", verifier="ptxas")
kg.valid("k.spvasm", verifier="spirv-val")
kg.valid("bad.mlir", verifier="mlir-opt", known=[kg.known(5, "invalid-code")])
kg.valid("bad.mlir", verifier="absent-opt", name="missing")
"""
    )
    run = project.pytest()
    assert run.outcomes == {
        "emit::gate5-cpu": "pass",
        "k.ptx::gate5-cuda": "pass",
        "k.spvasm::gate5-opencl": "pass",
        "bad.mlir::gate5-cpu": "known",
        "missing::gate5-cpu": "not run",
    }
    assert [control["outcome"] for control in run.predicate["controls"]] == ["red"] * 6
    assert (run.status, run.predicate["verdict"]) == (1, "incomplete")
    assert {"k.ptx", "k.spvasm", "bad.mlir"} <= {subject["name"] for subject in run.receipt["subject"]}


@pytest.mark.slow
def test_a_verifier_that_accepts_everything_voids_the_run(project):
    script(project, "my-opt", "exit 0")
    project.contract(emitting(repr(MLIR), "./my-opt"))
    run = project.pytest("--kg-in-process")
    assert (run.status, run.predicate["verdict"]) == (1, "void")
