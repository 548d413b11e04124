"""`library=` on the CPU, as a user runs it: verdicts, errors, and what the receipt pins."""

import shutil
import subprocess

import pytest

from kernelgate.controls._library.build import SOURCE, library_for
from kernelgate.references._errors import DeclarationError
from kernelgate.runners._sources.files import file_sha256

from support.commands import command
from support.libraries import build, declaration, row_sum_source
from support.paths import ROOT

RPATH = "-Wl,-rpath,$ORIGIN"
FORWARDS = (
    "void helper(float*, float*, int, int);\nvoid row_sum(float* x, float* y, int r, int n) { helper(x, y, r, n); }"
)
PLUG_IN = """
#include <dlfcn.h>
void row_sum(float* x, float* y, int rows, int n) {
    ((void (*)(float*, float*, int, int))dlsym(dlopen("libplugin.so", RTLD_NOW), "helper"))(x, y, rows, n);
}
"""


def summary(run, name):
    (check,) = (check for check in run.predicate["checks"] if f"::{name}::" in check["id"])
    return check["outcome"], list(dict.fromkeys(each["reason"] for each in check["findings"])), check["detail"]


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_the_controls_libraries_are_built_from_their_source(backend):
    assert file_sha256(SOURCE).encode() in library_for(backend).read_bytes()


def test_the_example_passes_and_every_control_is_detected(project):
    shutil.copytree(ROOT / "examples" / "library", project.path, dirs_exist_ok=True)
    subprocess.run(["make", "-s"], cwd=project.path, check=True)
    run = project.pytest()
    assert run.predicate["verdict"] == "pass", run.text
    assert list(run.outcomes.values()) == ["pass"] * 4 + ["n/a"]
    assert {control["gate"] for control in run.predicate["controls"]} == {"gate1", "gate2", "gate3", "gate4"}
    assert {(device["backend"], device["runner"]) for device in run.predicate["devices"]} == {("cpu", "library")}
    (contract,) = run.predicate["kernels"]
    assert contract["library"] == "build/libengine.so"
    assert contract["files"] == ["build/libengine.so", "contract_library.py", "engine.cpp", "engine.cu"]


def test_a_fault_costs_one_check_and_is_named(project):
    faults = {
        "reads_ahead": ("(void)+((volatile float*)x)[rows * n]", "out-of-bounds"),
        "reads_behind": ("(void)+((volatile float*)x)[-1]", "out-of-bounds"),
        "writes_beyond": ("y[rows] = 0", "guard-written"),
        "aborts": ("__builtin_abort()", "crash"),
        "exits_quietly": ("__builtin_exit(0)", "crash"),
        "throws": ("throw 1", "crash"),
        "right": ("", None),
    }
    build(project, "libengine.so", "".join(row_sum_source(after=code, name=name) for name, (code, _) in faults.items()))
    project.contract("".join(declaration(name, "libengine.so", f"lib.{name}(x, y, rows, n)") for name in faults))
    run = project.pytest("-m", "gate2")
    found = {name: summary(run, name)[1] for name in faults}
    assert found == {name: [reason] if reason else [] for name, (_, reason) in faults.items()}, run.text
    assert summary(run, "right")[0] == "pass"


@pytest.mark.nightly
def test_a_stop_at_an_edge_shape_says_how_to_rule_the_shape_out(project):
    bodies = {"aborts": "if (n % 8) __builtin_abort()", "always": "__builtin_abort()", "right": ""}
    build(project, "libengine.so", "".join(row_sum_source(body, name=name) for name, body in bodies.items()))
    calls = {name: f"lib.{name}(x, y, rows, n)" for name in ("aborts", "always")}
    calls["asserts"] = "assert n % 8 == 0; lib.right(x, y, rows, n)"
    dims = dict.fromkeys(("aborts", "asserts"), 'dims={"n": kg.dim()}')
    project.contract(
        "".join(declaration(name, "libengine.so", call, dims.get(name, "")) for name, call in calls.items())
    )
    run = project.pytest("-m", "gate4")
    said = {check["kernel"].partition("::")[2]: check["findings"][0]["lines"][-1] for check in run.predicate["checks"]}
    for name in ("aborts", "asserts"):
        assert "is an edge shape" in said[name]
        assert 'declare dims={"n": kg.dim(step=...)} or raise kg.Refused' in said[name]
    assert "declare a domain=" in said["always"]
    assert "NDEBUG" not in run.text


@pytest.mark.nightly
def test_a_ragged_tail_is_held_to_its_end_unless_the_code_needs_alignment(project):
    last_vector = "if (n % 4) { volatile __m128 tail = _mm_loadu_ps(x + (rows - 1) * n + n / 4 * 4); }"
    bodies = {
        "reads_a_whole_vector": last_vector,
        "loads_aligned": "if (n >= 4) { volatile __m128 head = _mm_load_ps(x); }",
        "aborts_unaligned": "if ((size_t)x % 64) abort()",
        "rounds_its_pointer_down": "*(float*)((size_t)y & ~63ul) = 0",
        "right": "",
    }
    functions = "".join(row_sum_source(body, name=name) for name, body in bodies.items())
    build(project, "libengine.so", f"#include <immintrin.h>\n#include <stdlib.h>\n{functions}")
    calls = {name: f"lib.{name}(x, y, rows, n)" for name in bodies}
    calls["asserts"] = "assert x.ptr % 64 == 0; lib.right(x, y, rows, n)"
    project.contract(
        "".join(declaration(name, "libengine.so", call, 'dims={"n": kg.dim()}') for name, call in calls.items())
    )
    run = project.pytest("-m", "gate2")
    expected = dict.fromkeys(calls, ("pass", [])) | {"reads_a_whole_vector": ("fail", ["out-of-bounds"])}
    assert {name: summary(run, name)[:2] for name in calls} == expected, run.text


def test_mistakes_get_a_clear_message(project):
    build(project, "libengine.so", row_sum_source())
    build(project, "libgone.so", row_sum_source(name="helper"))
    build(project, "libneeds.so", FORWARDS, "-L.", "-lgone", RPATH)
    (project.path / "libgone.so").unlink()
    build(project, "libunlinked.so", FORWARDS)
    project.contract(
        declaration("misspelt", "libengine.so", "lib.rowsum(x, y, rows, n)")
        + declaration("short", "libengine.so", "lib.row_sum(x, y, n)")
        + declaration("needs", "libneeds.so")
        + declaration("unlinked", "libunlinked.so")
    )
    run = project.pytest("-m", "gate3")
    expected = {
        "misspelt": ("bad-launch", "libengine.so exports no function rowsum; the nearest are row_sum"),
        "short": ("bad-launch", "row_sum takes 4 arguments"),
        "needs": ("compile-error", "libneeds.so needs libgone.so, which is not found"),
        "unlinked": ("compile-error", "libunlinked.so uses helper, which nothing that it links defines"),
    }
    for name, (reason, words) in expected.items():
        outcome, reasons, detail = summary(run, name)
        assert (outcome, reasons, detail[: len(words)]) == ("fail", [reason], words)
    assert "Traceback" not in run.text


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (": > lib.so", "lib.so is not a Linux shared library: it is empty"),
        ("cp k.cpp lib.so", "it is not an ELF file"),
        ("echo version https://git-lfs.github.com/spec/v1 > lib.so", "git lfs pull"),
        ("g++ -c k.cpp -o lib.so", "it is an object file"),
        ("g++ -c k.cpp && ar rc lib.so k.o", "it is a static archive"),
        ("g++ k.cpp -o lib.so", "it is an executable"),
        ("g++ -shared -fPIC k.cpp -o full.so && head -c 3000 full.so > lib.so", "it is cut or corrupt"),
        ("mkdir lib.so", "there is no file 'lib.so'"),
    ],
)
def test_a_file_that_is_no_library_is_refused(project, make, words):
    project.write("k.cpp", "int main() {}")
    subprocess.run(make, shell=True, cwd=project.path, check=True)
    with pytest.raises(DeclarationError, match=words):
        project.declare(declaration("k", "lib.so"))


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ('source="libengine.so.cpp"', "exactly one of"),
        ('options=["-O3"]', "a library is built already"),
        ('backends=["opencl"]', "opencl"),
        ('controls=[kg.plant("c", 3, "wrong-value", edit=("a", "b"))]', "needs launcher="),
    ],
)
def test_what_cannot_apply_to_a_library_is_refused(project, more, words):
    build(project, "libengine.so", row_sum_source())
    with pytest.raises(DeclarationError, match=words):
        project.declare(declaration("k", "libengine.so", more=more))


def test_verify_sees_a_change_to_any_library_that_ran(project, monkeypatch):
    def version(number, before=""):
        build(project, f"libhelper.so.{number}", row_sum_source(before, name="helper"), "-Wl,-soname,libhelper.so")
        (project.path / "libhelper.so").unlink(missing_ok=True)
        (project.path / "libhelper.so").symlink_to(f"libhelper.so.{number}")

    def verify():
        said = command("verify", "receipt.json")
        return said.status, said.out

    version(1)
    build(project, "libengine.so", FORWARDS, "-L.", "-lhelper", RPATH)
    build(project, "libplugin.so", row_sum_source(name="helper", linkage='extern "C"'))
    build(project, "libhost.so", PLUG_IN, RPATH)
    project.contract(declaration("linked", "libengine.so") + declaration("loaded", "libhost.so"))
    run = project.pytest()
    monkeypatch.chdir(project.path)
    assert verify()[0] == 0, run.text + verify()[1]
    pinned = {subject["name"] for subject in run.receipt["subject"] if ".so" in subject["name"]}
    assert pinned == {"libengine.so", "libhelper.so", "libhelper.so.1", "libhost.so", "libplugin.so"}
    for name in ("libengine.so", "libhelper.so.1", "libplugin.so"):
        before = (project.path / name).read_bytes()
        (project.path / name).write_bytes(before + b"\0")
        status, text = verify()
        assert (status, f"{name} has changed" in text or f"{name} changed" in text) == (1, True), text
        (project.path / name).write_bytes(before)
    version(2, before="y[0] = 1")
    assert verify()[0] == 1


@pytest.mark.nightly
def test_one_library_never_stands_in_for_another(project):
    """The loader goes by names, and shares a template's statics between libraries."""
    cached = "template <int> float offset() { static float kept = VALUE; return *(volatile float*)&kept; }\n"
    text = ""
    for folder, value in (("right", 0), ("wrong", 1), ("right_again", 0)):
        (project.path / folder).mkdir()
        helper = row_sum_source(after=f"y[0] += {value}", name="helper")
        build(project, f"{folder}/libhelper.so", helper, "-Wl,-soname,libhelper.so")
        build(project, f"{folder}/libengine.so", FORWARDS, f"-L{folder}", "-lhelper", RPATH)
        build(
            project, f"{folder}/libstatic.so", cached + row_sum_source(after="y[0] += offset<0>()"), f"-DVALUE={value}"
        )
        text += declaration(f"{folder}_by_name", f"{folder}/libengine.so")
    text += "".join(
        declaration(f"{each}_by_static", f"{each}/libstatic.so") for each in ("right", "wrong", "right_again")
    )
    project.contract(text)
    run = project.pytest("-m", "gate3")
    assert list(run.outcomes.values()) == ["pass", "fail", "pass"] * 2, run.text


def test_a_new_build_is_compared_with_the_one_that_it_replaces(project):
    backwards = row_sum_source().replace("x[row * n + i]", "x[row * n + n - 1 - i]")
    text = ""
    for name, source in (("old", row_sum_source()), ("same", row_sum_source("y[0] = 1")), ("other", backwards)):
        build(project, f"lib{name}.so", source, "-Wl,-soname,libengine.so")
        text += declaration(name, f"lib{name}.so", more="" if name == "old" else "replaces=old")
    project.contract(text)
    run = project.pytest("-m", "gate3")
    assert [summary(run, name)[:2] for name in ("same", "other")] == [("pass", []), ("fail", ["differs"])]


@pytest.mark.nightly
def test_a_library_gets_its_own_copy_of_one_that_python_has_loaded(project):
    build(project, "other.so", "", "-Wl,-soname,libown.so")
    build(project, "libown.so", row_sum_source(name="helper"), "-Wl,-soname,libown.so")
    build(project, "libengine.so", FORWARDS, "-L.", "-lown", RPATH)
    # This one has a helper of its own, which is wrong.
    build(project, "libwrong.so", FORWARDS + row_sum_source(after="y[0] += 1", name="helper"), "-fno-inline")
    text = declaration("k", "libengine.so") + declaration("wrong", "libwrong.so")
    project.contract('import ctypes\nctypes.CDLL("./other.so")\n' + text)
    run = project.pytest("-m", "gate3")
    assert list(run.outcomes.values()) == ["pass", "fail"], run.text


@pytest.mark.nightly
def test_a_missing_dependency_is_not_borrowed_from_another_kernel(project):
    (project.path / "deps").mkdir()
    build(project, "deps/libhelper.so", row_sum_source(name="helper"), "-Wl,-soname,libhelper.so")
    build(project, "libfinds.so", FORWARDS, "-Ldeps", "-lhelper", f"{RPATH}/deps")
    build(project, "liblost.so", FORWARDS, "-Ldeps", "-lhelper")
    text = declaration("finds", "libfinds.so") + declaration("lost", "liblost.so")
    project.contract(text)
    run = project.pytest("-m", "gate3")
    assert [summary(run, name)[:2] for name in ("finds", "lost")] == [("pass", []), ("fail", ["compile-error"])]

    # One that the declaration itself loads is meant, and is pinned.
    project.contract('import ctypes\nctypes.CDLL("deps/libhelper.so")\n' + declaration("lost", "liblost.so"))
    run = project.pytest("-m", "gate3")
    assert run.predicate["verdict"] == "pass", run.text
    assert "deps/libhelper.so" in [subject["name"] for subject in run.receipt["subject"]]


def test_a_librarys_rounding_mode_reaches_nothing_else(project):
    upward = "#include <cfenv>\n__attribute__((constructor)) void start() { fesetround(FE_UPWARD); }\n"
    build(project, "libengine.so", upward + row_sum_source() + "int is_upward() { return fegetround() == FE_UPWARD; }")
    call = "assert lib.is_upward(); lib.row_sum(x, y, rows, n)"
    result = project.check(project.declare(declaration("k", "libengine.so", call)), 2, "cpu")
    assert result["outcome"] == "pass", result
    tiny = 2.0**-60
    assert 1.0 + tiny == 1.0
