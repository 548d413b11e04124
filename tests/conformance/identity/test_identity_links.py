"""Declared kernels: a refactor of our fixtures, and the link that carries their GPU receipt over it."""

import json
import re
import shutil

import jsonschema
import pytest

from support.identity_runs import ROOT, Repository, command, identity
from support.tools import tool

SETTINGS = """
[[tool.kernelgate.identity.controls]]
name = "constant"
file = "fixtures/include/common.cuh"
old = "0xff800000u"
new = "0xff000000u"

[[tool.kernelgate.identity.controls]]
name = "order"
file = "fixtures/include/common.cuh"
old = "int step = LANES / 2; step > 0; step /= 2"
new = "int step = 1; step < LANES; step *= 2"
"""
pytest.importorskip("cuda.bindings")


@pytest.fixture(scope="module")
def refactor(tmp_path_factory):
    """Two headers' helpers move into one, and every source that used them includes that."""
    folder = tmp_path_factory.mktemp("refactor")
    repository = Repository(folder / "repository")
    shutil.copytree(ROOT / "fixtures", repository.path / "fixtures", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / ".ci/cuda-receipt.json", repository.path / "cuda.json")
    shutil.copy(ROOT / "conftest.py", repository.path)
    repository.commit({})
    moved = {name: repository.path / "fixtures" / "include" / name for name in ("activation.cuh", "reduce.cuh")}
    edits = {"fixtures/include/common.cuh": "".join(path.read_text() for path in moved.values())}
    for source in repository.path.glob("fixtures/*/*.cu"):
        edits[source] = re.sub(r"(activation|reduce)\.cuh", "common.cuh", source.read_text())
    repository.commit(edits | dict.fromkeys(moved.values()) | {"pyproject.toml": SETTINGS})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELGATE_CACHE", str(folder / "cache"))
        patch.chdir(repository.path)
        run = identity("HEAD~", "HEAD", "--chip=sm_90")
    (repository.path / "identity.json").write_text(json.dumps(run.receipt))
    return repository, run


@pytest.fixture
def refactored(refactor, tmp_path, monkeypatch):
    """A copy that a test may edit."""
    shutil.copytree(refactor[0].path, tmp_path / "repository")
    monkeypatch.chdir(tmp_path / "repository")
    monkeypatch.setenv("KERNELGATE_CACHE", str(refactor[0].path.parent / "cache"))
    return Repository(tmp_path / "repository")


@pytest.mark.nightly
def test_moving_the_fixtures_helpers_into_a_common_header_is_equal_with_both_controls_red(refactor):
    _, run = refactor
    assert run.status == 0, run.text
    assert list(run.outcomes.values()) == ["pass"] * 6
    assert {name: control["outcome"] for name, control in run.controls.items()} == dict.fromkeys(
        ("far-byte", "second-word", "constant", "order"), "red"
    )
    # Only the maxima start from the constant.
    assert 0 < run.controls["constant"]["functions"] < run.controls["order"]["functions"]
    jsonschema.validate(run.receipt, json.loads((ROOT / "receipts" / "receipt-v1.schema.json").read_text()))


@pytest.mark.nightly
def test_the_h200s_receipt_is_stale_alone_and_fresh_with_the_link(refactored):
    assert command("verify", "--no-policy", "cuda.json").status == 1
    linked = command("verify", "--no-policy", "cuda.json", "identity.json")
    assert linked.status == 0, linked.text
    assert "identity.json shows that the code is equal" in linked.text


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        ({"fixtures/norms/contract_norms.py": ("[rows, 128]", "[rows, 64]")}, "a declaration changed"),
        ({"fixtures/norms/contract_norms.py": ("eps=1e-6", "eps=1e-5")}, "a declaration changed"),
        ({"fixtures/include/common.cuh": ("1.0f + expf", "2.0f + expf")}, "its head is not the sources that are here"),
    ],
    ids=["launcher", "declaration", "source"],
)
def test_a_later_edit_is_not_carried_over(refactored, edit, why):
    refactored.write(edit)
    refused = command("verify", "--no-policy", "cuda.json", "identity.json")
    assert refused.status == 1
    assert why in refused.text


def test_equal_code_for_another_chip_carries_nothing_over(refactored):
    first = refactored.git("rev-parse", "HEAD~")
    refactored.git("reset", "--hard", first)
    settings = "[tool.kernelgate.identity]\ndeclarations = ['fixtures/embedding']"
    refactored.commit({"fixtures/embedding/embed.cu": ("// ", "//  "), "pyproject.toml": settings})
    assert command("identity", first, "HEAD", "--chip=sm_80", "--receipt=identity.json").status == 0
    refused = command("verify", "--no-policy", "cuda.json", "identity.json")
    assert refused.status == 1
    assert "it does not show equal code for sm_90" in refused.text


DECLARATION = """
import kernelgate as kg
from kernelgate import references as ref


@kg.kernel(ref.row_max(dtype="f32"), source="{name}.cu", served=[{{"rows": 1, "n": 8}}]{more})
def {name}(image, x, y, rows, n):
    image["{function}"][rows, 1](x, y, n)
"""
FRAMEWORK = (
    DECLARATION.partition("@")[0]
    + '@kg.kernel(ref.row_max(dtype="f32"), framework="torch", served=[{"rows": 1, "n": 8}])\n'
    + "def top(x):\n    return x.amax(-1)\n"
)
KERNEL = 'extern "C" __global__ void {name}(float* x, float* y, int n) {{ *y = x[0]; }}\n'
TEMPLATE = "template <int N> __global__ void first(float* x, float* y, int n) { *y = x[N]; }\n"


def declared(name, more="", function=None):
    return {
        f"contract_{name}.py": DECLARATION.format(name=name, more=more, function=function or name),
        f"{name}.cu": TEMPLATE if function else KERNEL.format(name=name),
    }


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGATE_CACHE", str(tmp_path / "cache"))
    made = Repository(tmp_path / "repository")
    monkeypatch.chdir(made.path)
    return made


def test_equal_code_gets_no_link_where_more_than_the_code_decides(repository):
    names = ("plain", "launcher", "typed", "covering", "hiding")
    files = {name: text for each in names for name, text in declared(each).items()}
    files |= declared("covering", ', covers=["table.bin"]') | declared("templated", function="first<1>")
    hiding = {"hiding.cu": '#define NAME "empty.h"\n#include NAME\n' + files["hiding.cu"], "empty.h": ""}
    repository.commit(files | hiding | {"table.bin": "1"})
    repository.commit(
        {f"{name}.cu": ("*y =", "*y  =") for name in (*names, "templated")}
        | {"contract_launcher.py": ("[rows, 1]", "[rows, 2]"), "typed.cu": ("int n", "float n"), "table.bin": "2"}
    )
    run = identity("HEAD~", "HEAD", "--chip=sm_90")
    assert (run.status, list(run.outcomes.values())) == (0, ["pass"] * 6)
    assert [link["kernel"].partition("::")[2] for link in run.predicate["links"]] == ["plain", "templated"]
    assert dict(re.findall(r"no link is made for \S+::(\w+): (.{20})", run.text)) == {
        "covering": "table.bin changed, a",
        "hiding": "a macro or an option",
        "launcher": "its declaration chan",
        "typed": "the types of its par",
    }


def test_templates_options_and_other_vendors_are_built_as_declared_or_named_as_left_out(repository):
    tool("clang++-19")
    files = declared("templated", function="first<1>") | declared("flagged", ', options=["-DAT=0"]') | declared("same")
    settings = "[tool.kernelgate]\nchips = ['sm_90', 'gfx942']"
    repository.write(files | {"same.hip": files["same.cu"], "same.cl": '#include "both.h"', "both.h": ""})
    repository.commit(
        {
            "pyproject.toml": settings,
            "flagged.cu": '#include "both.h"\n' + files["flagged.cu"].replace("x[0]", "x[AT]"),
            "contract_same.py": ('"same.cu"', '["same.cu", "same.hip", "same.cl"]'),
            "contract_framework.py": FRAMEWORK,
        }
    )
    repository.commit(
        {
            "templated.cu": ("x[N]", "x[N + 1]"),
            "contract_flagged.py": ("AT=0", "AT=1"),
            "same.hip": ("[0]", "[1]"),
            "both.h": "// why",
            "contract_framework.py": ("amax", "amin"),
        }
    )
    run = identity("HEAD~", "HEAD")
    assert run.outcomes == dict.fromkeys(("flagged.cu::sm_90", "same.hip::gfx942", "templated.cu::sm_90"), "changed")
    assert [problem["message"] for problem in run.predicate["problems"]] == [
        "both.h changed, and is not compared, since it has a use that is built for no target chip",
        "contract_framework.py changed, and is not compared, since its kernel has no source=",
    ]
    assert run.predicate["links"] == []


def test_an_edit_to_a_header_that_a_macro_names_is_never_called_equal(repository):
    files = declared("templated", function="first<1>") | declared("same")
    by_macro = '#define NAME "{}"\n#include NAME'.format
    repository.write(files | {"hidden.cuh": files["templated.cu"], "same.cl": by_macro("hidden.h"), "hidden.h": ""})
    repository.commit(
        {
            "pyproject.toml": "[tool.kernelgate]\nchips = ['sm_90']",
            "templated.cu": by_macro("hidden.cuh"),
            "contract_same.py": ('"same.cu"', '["same.cu", "same.cl"]'),
        }
    )
    repository.commit({"hidden.cuh": ("x[N]", "x[N + 1]"), "hidden.h": "// edited"})
    run = identity("HEAD~", "HEAD")
    assert run.outcomes == {"templated.cu::sm_90": "changed"}
    (problem,) = run.predicate["problems"]
    assert problem["message"].startswith("same.cl may have changed, since a macro names one of its headers")
