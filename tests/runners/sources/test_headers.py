"""The files that a source may lead its compiler to."""

import json

import pytest

from kernelgate._cli.main import main
from kernelgate._verify.receipt import Receipt
from kernelgate._verify.tree import ProjectFiles
from kernelgate.receipts._format.statement import statement_from_json
from kernelgate.runners._compilers.opencl_c import assumed_alignment
from kernelgate.runners._sources.mirror import compilable
from kernelgate.runners._sources.sources import Source

from support.sources import SUM, row_sum
from support.verifying import Checkout


def headers_of(project, text, options=(), name="k.cl"):
    for header in ("a.h", "a_8.h", "other.h", "inc/b.h", "my inc/c.h"):
        project.write(header, "")
    source = Source(project.write(name, text), tuple(options), project.path)
    return sorted(path.relative_to(project.path).as_posix() for path in source.headers)


@pytest.mark.parametrize(
    ("text", "options", "headers"),
    [
        ('/* Two\n lines. */ #include "a.h"', [], ["a.h"]),
        ('#define FMT_HAS_INCLUDE __has_include\n#if FMT_HAS_INCLUDE("a.h")\n#endif', [], ["a.h"]),
        ("#include <b.h>\n#include <c.h>", ["-Wp,-Iinc", "-cxx-isystem", "my inc"], ["inc/b.h", "my inc/c.h"]),
        ('#embed "b.h"', ["--embed-dir=inc"], ["inc/b.h"]),
        ('#if __has_include("a.h") && __has_include ( <inc/b.h> )\n#endif', [], ["a.h", "inc/b.h"]),
        (
            '#include_next <a.h>\n#import "a_8.h"\nint t[] = {\n#embed "inc/b.h" limit(4)\n};',
            [],
            ["a.h", "a_8.h", "inc/b.h"],
        ),
        ("#include <b.h>", ["-isystem", "inc"], ["inc/b.h"]),
        ("#include <c.h>", ["-iquote", "my inc"], ["my inc/c.h"]),
        ("#include <b.h>\n#include <c.h>", ['-DN=1 -Iinc -I "my inc"'], ["inc/b.h", "my inc/c.h"]),
        ("#include <c.h>", ["-Imy inc"], ["my inc/c.h"]),
        ("", ["-w -include a.h", "-imacros", "a_8.h"], ["a.h", "a_8.h"]),
        (f'#include "{"long" * 99}.h"\n#include "a\0.h"', [], []),
    ],
)
def test_a_header_is_found_however_it_is_named(project, text, options, headers):
    assert headers_of(project, text, options) == headers


@pytest.mark.parametrize("string", ['"/*"', 'R"x(a " /* b)x"', "'\"' /* \" */"])
def test_a_string_opens_no_comment(project, string):
    text = f'auto s = {string};\n#define H "a.h"\n#include H\n/* The end. */'
    assert Source(project.write("k.cl", text), (), project.path).hides_headers


@pytest.mark.parametrize(
    ("text", "is_macro"),
    [
        ("#include H", True),
        ("# include /* which */ \\\n H", True),
        ('#include IF(FAST, "a.h", "a_8.h")', True),
        ("#embed TABLE", True),
        ("#if __has_include(H)\n#endif", True),
        ("#define FMT_HAS_INCLUDE(x) __has_include(x)\n#if FMT_HAS_INCLUDE(H)\n#endif", True),
        ("#define FMT_HAS_INCLUDE(x) __has_include(x)\n#if FMT_HAS_INCLUDE(<a.h>)\n#endif", False),
        ('#include /* which */ \\\n "a.h"', False),
        ("/*\n#include H\n*/", False),
    ],
)
def test_a_file_that_names_a_header_through_a_macro_is_noticed(project, text, is_macro):
    inner = project.write("inner.h", text)
    source = Source(project.write("k.cl", '#include "inner.h"'), (), project.path)
    assert source.macro_includers == ([inner] if is_macro else [])


@pytest.mark.parametrize(("text", "options"), [("#include H", ()), ("", ("@flags",)), ("", ("-w -iprefix a/",))])
def test_no_cache_can_match_a_source_whose_headers_are_not_known(project, text, options):
    """Drivers have caches of their own, which only the digest in the options keeps right."""
    path = project.write("k.cl", text)
    assert len({Source(path, options, project.path).digest for _ in range(2)}) == 2


def test_a_header_that_a_macro_names_is_pinned_whatever_covers_says(project, monkeypatch, capsys):
    checkout = Checkout(project.path, monkeypatch, capsys)
    project.write("sum.cl", '#define NAME "chosen.h"\n#include "by_name.h"\n' + SUM)
    project.write("by_name.h", '#include NAME\n#define MAYBE "later.h"\n#if __has_include(MAYBE)\n#endif')
    project.write("chosen.h", "#include <deeper.h>")
    project.write("inc/deeper.h", "")
    project.contract(row_sum("own", more='options=["-Iinc"], covers=["sum.cl"]'))
    assert project.pytest("-m", "gate5", "--backend=opencl", "--kg-in-process").status == 0
    checkout.verify_alone("receipt.json").holds()

    # Older releases asked no compiler.
    statement = json.loads((project.path / "receipt.json").read_text())
    assert statement["predicate"]["kernels"][0]["compiled"][0].pop("macro_names") == ["chosen.h", "later.h"]
    receipt = Receipt("receipt.json", statement_from_json(statement), root=project.path)
    (kernel,) = receipt.contracts.values()
    assert ProjectFiles([receipt]).unfollowed(receipt, kernel) == {"by_name.h"}

    project.write("inc/deeper.h", "// edited")
    checkout.verify_alone("receipt.json").fails("inc/deeper.h has changed since the run; run own again")
    project.write("inc/deeper.h", "")
    project.write("deeper.h", "")
    project.write("later.h", "")
    checkout.verify_alone("receipt.json").fails("deeper.h is new since the run", "later.h is new since the run")


def test_what_no_compiler_can_tell_is_never_fresh(project, monkeypatch, capsys):
    checkout = Checkout(project.path, monkeypatch, capsys)
    project.write("old.cl", "#define EXISTS(name) __has_include(name)\n" + SUM)
    project.contract(row_sum("old", source="old.cl", more='covers=["old.cl"]'))
    assert project.pytest("-m", "gate5", "--backend=opencl", "--kg-in-process").status == 0
    checkout.verify_alone("receipt.json").fails("old.cl names a header through a macro, and no compiler told which")


def test_a_template_in_a_header_that_a_macro_names_is_found(project):
    project.write("sum.cuh", "template <int N> __global__ void summed(const float* x, float* y, int n) {}")
    project.write("sum.cu", '#define NAME "sum.cuh"\n#include NAME')
    project.write("pyproject.toml", '[tool.kernelgate]\nchips = ["sm_80"]')
    project.contract(row_sum(source="sum.cu", launch='image["summed<1>"][rows, 1](x, y, n)'))
    run = project.pytest("-m", "gate5", "--kg-in-process", "--backend=cuda", "--kg-device=cuda=none")
    assert run.status == 0, run.text


def test_nothing_is_assumed_of_code_that_the_scan_has_not_read(project):
    project.write("a.h", SUM)
    source = Source(project.write("k.cl", '#define H "a.h"\n#include H'), (), project.path)
    assert assumed_alignment(source) == 128
    source.learn(macro_names=("a.h",), has_all_names=True)
    assert assumed_alignment(source) == 1


@pytest.mark.parametrize(("name", "headers"), [("k.cpp", ["a.h"]), ("k.cuh", ["a.h"]), ("k.C", ["a.h"]), ("k.bin", [])])
def test_a_covered_file_of_c_or_its_kin_has_headers(project, name, headers):
    assert headers_of(project, '#include "a.h"', name=name) == headers


def test_a_linked_header_includes_what_lies_beside_the_link(project):
    (project.path / "inc").mkdir()
    (project.path / "inc/link.h").symlink_to(project.write("shared.h", '#include "b.h"'))
    assert headers_of(project, '#include "inc/link.h"') == ["inc/b.h", "shared.h"]


@pytest.mark.parametrize("suffix", ["cl", "cu"])
def test_the_current_folder_is_searched_last(project, monkeypatch, suffix):
    """Both compilers would look there first."""
    monkeypatch.chdir(project.path)
    code = SUM if suffix == "cl" else 'extern "C" __global__ void sum(const float* x, float* y, int n) {}'
    project.write(f"kernels/sum.{suffix}", f'#include "common/root.h"\n#include "own.h"\n{code}')
    project.write("kernels/own.h", "")
    project.write("own.h", "#error another of that name")
    project.write("common/root.h", '#include "beside_it.h"')
    project.write("common/beside_it.h", "")
    project.write("pyproject.toml", '[tool.kernelgate]\nchips = ["sm_80"]')
    project.contract(row_sum(source=f"sum.{suffix}"), "kernels/contract_sum.py")
    gate5 = ("-m", "gate5", "--kg-in-process", "--backend", "opencl" if suffix == "cl" else "cuda")
    assert (run := project.pytest(*gate5)).status == 0, run.text
    project.write("common/root.h", "#error was edited")
    assert main(["verify", "--no-policy", "receipt.json"]) == 1
    assert "was edited" in project.pytest(*gate5).text


def test_an_include_folder_that_is_linked_elsewhere_makes_it_stale(project, monkeypatch, capsys):
    monkeypatch.chdir(project.path)
    project.write("sum.cl", "#include <a.h>\n" + SUM)
    project.write("old/a.h", "")
    project.write("new/a.h", "#error")
    (project.path / "inc").symlink_to("old")
    project.contract(row_sum(more='options=["-Iinc"]'))
    Checkout(project.path, monkeypatch, capsys)
    assert project.pytest("-m", "gate5", "--kg-in-process", "--backend=opencl").status == 0
    (project.path / "inc").unlink()
    (project.path / "inc").symlink_to("new")
    assert (
        main(["verify", "--no-policy", "receipt.json"]),
        "inc no longer leads to old" in capsys.readouterr().out,
    ) == (1, True)


def test_options_that_follow_a_folder_in_its_string_reach_the_compiler(project):
    project.write("sum.cl", "#ifndef START\n#define START 0\n#endif\n" + SUM.replace("total = 0", "total = START"))
    assert project.check(project.declare(row_sum(more='options=["-I. -DSTART=1"]')), 3)["outcome"] == "fail"


def test_each_such_header_makes_its_own_kernel_stale(project, monkeypatch, capsys):
    project.write("by_name.h", "#include NAME")
    sources = {
        "first": '#define NAME "first.h"\n#include "by_name.h"',
        "second": '#define NAME "second.h"\n#include "by_name.h"',
        "searched": "#include <searched.h>",
        "tested": '#if __has_include("tested.h")\n#endif',
        "covered": "",
    }
    headers = {name: f"{name}.h" for name in sources} | {"searched": "include/searched.h"}
    more = {"searched": f'options=["-DUNUSED -I{project.path}/include"]', "covered": 'covers=["host.cpp"]'}
    project.write("host.cpp", '#include "covered.h"')
    for name, text in sources.items():
        project.write(f"{name}.cl", f"{text}\n{SUM}")
        if name != "tested":
            project.write(headers[name], "")
    project.contract("".join(row_sum(name, source=f"{name}.cl", more=more.get(name, "")) for name in sources))
    assert project.pytest("--backend=opencl", "-m", "gate1").status == 0
    monkeypatch.chdir(project.path)
    assert main(["verify", "--no-policy", "receipt.json"]) == 0
    for header in headers.values():
        project.write(header, "// edited")
    capsys.readouterr()
    assert main(["verify", "--no-policy", "receipt.json"]) == 1
    told = capsys.readouterr().out.splitlines()
    for name, header in headers.items():
        assert [line.rpartition("; ")[2] for line in told[1:] if f" {header} " in line] == [f"run {name} again"], told


def test_an_edited_header_is_compiled_beside_an_embedded_file(project):
    header, data = project.write("a.h", "#define ONE 1"), project.write("table.bin", "")
    data.write_bytes(b"\xff\xfe\x00\r\n")
    path = project.write("k.cu", '#include "a.h"\nchar table[] = {\n#embed "table.bin"\n};')
    with compilable(Source(path, (), project.path, replaced=((header.resolve(), "#define ONE 2"),))) as given:
        found = [given.path.with_name(each.name).read_bytes() for each in (header, data)]
    assert found == [b"#define ONE 2", data.read_bytes()]
