"""C and C++ sources, built by the host's compiler and called through `lib`."""

import json
import subprocess
import sys

import pytest

from kernelgate._judge.request import Request
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.host_code_harness import HostBuild
from kernelgate.references._errors import DeclarationError
from kernelgate.runners._compilers import objects
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._host_code import hook
from kernelgate.runners._libraries.loading import load
from kernelgate.runners._sources.sources import HOST_SUFFIXES, Source

from support.libraries import ROW_SUM, row_sum_source
from support.projects import Project, checker
from support.tools import need

FUNCTIONS = """
typedef unsigned short count;
int elsewhere(int);
extern int table[];
extern thread_local int per_thread;
struct Base { virtual int f(); };
int never_called() { return elsewhere(table[3]) + per_thread + Base().f(); }
int (*also_never)(int) = elsewhere;
int main() { return 1; }

static long plain(int a, count b) { return a + b; }
static inline double y1(double x) { return x + 1; }
template <class T, int N = 2> static T scaled(T x) { return N * x; }
template <int N = 6, class T = int> static T all_default() { return N; }
struct Empty { static const int value = 1; };
static int after_tag(Empty, int a) { return a; }
namespace { int hidden() { return 3; } }
namespace outer { namespace inner { struct Tag; static int nested(const Tag*, int a) { return a + 4; } } }
namespace other { static int twice() { return 1; } }
static int twice() { return 2; }
static int overloaded(int a);
static int overloaded(int a, const char* text) { return a + text[0]; }
static int overloaded(int a) { return a; }
static int alike(int) { return 1; }
static int alike(float) { return 2; }
static float defaulted(float a, float b = 10, const char* = "),", int c = (1 << 2)) { return a + b + c; }
template <class T> T defaulted_template(T a, T b = 5) { return a + b; }
struct Ops { static int member(int a) { return -a; } };
#define DEFINE(name) static int pasted_##name() { return 7; }
DEFINE(f32)
#if 0
static int skipped(Unknown a) { return 0; }
#else
static int skipped(int a) { return a; }
#endif
template <class T> T only_instance(T a) { return a; }
template int only_instance<int>(int);
template <class T> int broken(T a) { return a.missing; }
static int variable;
#define A 1
#define F 1
#define R 1
#define T 1
#define call 1
#define type 1
#define used 1
"""
CALLS = [
    ("plain", (1, 2), 3),
    ("y1", (1,), 2.0),
    ("scaled<float>", (1.5,), 3.0),
    ("scaled<long, 3>", (2**40,), 3 * 2**40),
    ("all_default", (), 6),
    ("after_tag", (None, 11), 11),
    ("hidden", (), 3),
    ("nested", (None, 1), 5),
    ("inner::nested", (None, 1), 5),
    ("twice", (), 2),
    ("other::twice", (), 1),
    ("overloaded", (5,), 5),
    ("overloaded", (5, "a"), 102),
    ("alike(float)", (0,), 2),
    ("defaulted", (1,), 15.0),
    ("defaulted", (1, 2), 7.0),
    ("defaulted", (1, 2, None, 3), 6.0),
    ("defaulted_template<int>", (1,), 6),
    ("Ops::member", (2,), -2),
    ("pasted_f32", (), 7),
    ("skipped", (8,), 8),
    ("only_instance", (9,), 9),
]
MISTAKES = [
    ("plain", (1, 1 << 16), "bad-launch", "parameter b: 65536 does not fit"),
    ("plain", (1,), "bad-launch", "takes 2 arguments (a, b)"),
    ("plane", (), "bad-launch", "functions.cpp has no host function plane; the nearest are plain"),
    ("broken", (1,), "bad-launch", 'give its arguments, as in lib["broken<float>"]'),
    ("broken<int>", (1,), "compile-error", "missing"),
    ("alike", (1,), "bad-launch", 'lib["alike(float)"]'),
    ("variable", (), "bad-launch", "no host function variable"),
    ("plain(", (), "bad-launch", "no host function"),
]


@pytest.fixture(autouse=True)
def compilers():
    need("gcc", "g++")


@pytest.fixture(scope="module", params=["g++", "clang++"])
def lib(request, tmp_path_factory):
    path = Project(tmp_path_factory.mktemp("functions")).write("functions.cpp", FUNCTIONS)
    names = tuple(name for name, *_ in (*CALLS, *MISTAKES))
    source = Source(path, ("-std=c++11", "-Werror -Wall"), path.parent, text_suffixes=HOST_SUFFIXES, wanted=names)
    build = HostBuild([source], None, Heartbeat())
    with pytest.MonkeyPatch.context() as patch, hook.listening(lambda *call: 0):
        patch.setenv("CXX", need(request.param)[0])
        return build.lib(load(build.library().path))


def declaration(source="sum.cpp", call="lib.row_sum(x, y, rows, n)", more="", name="k"):
    return f"""
@kg.kernel(ref.row_sum(dtype="f32"), source={source!r}, served=[{{"rows": 4, "n": 40}}], {more})
def {name}(lib, x, y, rows, n):
    {call}
"""


@pytest.fixture
def compiled(monkeypatch):
    """The name of each source that is compiled."""
    names, compile = [], objects._compile

    def counting(source, *arguments, **options):
        names.append(source.path.name)
        return compile(source, *arguments, **options)

    monkeypatch.setattr(objects, "_compile", counting)
    return names


def test_every_kind_of_function_can_be_called(lib):
    assert [(name, lib[name](*given)) for name, given, _ in CALLS] == [(name, result) for name, _, result in CALLS]


@pytest.mark.parametrize(("name", "given", "reason", "words"), MISTAKES)
def test_a_wrong_call_says_what_to_write(lib, name, given, reason, words):
    with pytest.raises(KernelFaultError) as raised:
        lib[name](*given)
    assert raised.value.reason == reason
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("file", "linkage", "encoding"),
    [("sum.c", "static", "utf-16"), ("a b/sum.c", "inline", "utf-8"), ("sum.cc", "static", "utf-8-sig")],
)
def test_a_right_source_passes_and_its_planted_faults_fail(project, file, linkage, encoding):
    project.write(file, "").with_name("first.h").write_text("#ifndef FIRST\n#define FIRST 0\n#endif\n", encoding)
    text = '\ufeff#include "first.h"\n' + row_sum_source(linkage=linkage).replace("i = 0", "i = FIRST")
    project.write(file, text.replace("\n", "\r\n"))
    controls = """controls=[
        kg.plant("edited", 3, "wrong-value", edit=("i < n", "i < n - 1")),
        kg.plant("defined", 3, "wrong-value", options=["-DFIRST=1"])]"""
    kernel = project.declare(declaration(file, more=controls))
    assert kernel.backends == ["cpu"]
    assert project.check(kernel, 3, "cpu")["outcome"] == "pass"
    for fault in ("edited", "defined"):
        reply = checker().check(kernel, Request("gate3", "cpu", fault=fault, is_control=True))
        assert reply.result.findings[0].reason == "wrong-value"


def test_a_file_is_compiled_once_for_all_its_kernels_and_variants(project, compiled):
    project.write("sum.cpp", row_sum_source(linkage="template <int N> static") + row_sum_source(name="helped"))
    text = f"""
def helper(lib, *arguments):
    lib.helped(*arguments)
{declaration(call="helper(lib, x, y, rows, n)")}
for size in (1, 2):
    @kg.kernel(ref.row_sum(dtype="f32"), source="sum.cpp", served=[{{"rows": 4, "n": 40}}], name=f"k{{size}}", variants={{"more": [10, 20]}})
    def launch(lib, x, y, rows, n, more, size=size):
        lib[f"row_sum<{{size + more}}>"](x, y, rows, n)
"""
    for kernel in project.kernels(project.contract(text)):
        assert project.check(kernel, 1, "cpu")["outcome"] == "pass"
    assert compiled == ["sum.cpp"]


def test_an_unforeseen_name_builds_again_and_repeats_setup(project):
    text = "static int ready;\nstatic void start() { ready = 1; }\n"
    project.write("sum.cpp", text + row_sum_source(linkage="template <int N> static", before="if (!ready) return"))
    call = 'lib["row_sum<{}>".format(3)](x, y, rows, n)'
    kernel = project.declare(declaration(call=call, more="setup=lambda lib: lib.start()"))
    assert project.check(kernel, 3, "cpu")["outcome"] == "pass"


def test_the_cache_and_the_pins_follow_the_headers_that_the_compiler_read(project, compiled):
    project.write("sum.c", "#include <stdio.h>\n#include HEADER\n" + row_sum_source().replace("i = 0", "i = FIRST"))
    header = project.write("second/first.h", "#define FIRST 0\n")
    text = declaration("sum.c", more="""options=["-Ifirst", "-isystem second", "-DHEADER=<first.h>"]""")

    def check():
        return checker().check(project.declare(text), Request("gate1", "cpu"))

    reply = check()
    assert (reply.result.findings, reply.dependencies.unpinned) == ([], set())
    assert set(reply.files) == {str(project.path / "sum.c"), str(header)}
    assert not check().result.findings
    assert len(compiled) == 1
    header.write_text("#define FIRST 1\n")
    assert check().result.findings


def test_a_new_header_that_hides_a_listed_one_is_seen(project):
    project.write("sum.c", "#include <first.h>\n" + row_sum_source().replace("i = 0", "i = FIRST"))
    project.write("second/first.h", "#define FIRST 0\n")
    text = declaration("sum.c", more='options=["-Ifirst", "-Isecond"]')
    assert project.check(project.declare(text), 1, "cpu")["outcome"] == "pass"
    project.write("first/first.h", "#define FIRST 1\n")
    assert project.check(project.declare(text), 1, "cpu")["outcome"] == "fail"


def test_sources_and_libraries_are_linked_together_and_pinned(project):
    project.write("sum.cpp", 'extern "C" int one(), two();\n' + row_sum_source(before="if (one() + two() != 3) return"))
    project.write("one.c", "int one(void) { return 1; }\n")
    project.write("two.c", "int two(void) { return 2; }\n")
    subprocess.run(["gcc", "-shared", "-fPIC", "two.c", "-o", "libtwo.so"], cwd=project.path, check=True)
    kernel = project.declare(declaration(["one.c", "sum.cpp"], more='options=["-L.", "-ltwo"]'))
    reply = checker().check(kernel, Request("gate1", "cpu"))
    assert reply.result.findings == []
    assert set(reply.files) == {str(project.path / name) for name in ("sum.cpp", "one.c", "libtwo.so")}


def test_an_error_names_the_source_s_own_line(project):
    project.write("sum.cpp", row_sum_source() + "int broken = nothing;\n")
    result = project.check(project.declare(declaration()), 1, "cpu")
    assert result["reasons"] == ["compile-error"]
    assert "sum.cpp:8:" in json.dumps(result)


def test_without_a_compiler_the_check_is_not_run(project, monkeypatch):
    project.write("sum.cpp", row_sum_source())
    monkeypatch.setenv("CXX", "no-such-c++")
    result = project.check(project.declare(declaration()), 1, "cpu")
    assert (result["outcome"], result["detail"]) == ("not run", "no-such-c++ is not on the PATH")


@pytest.mark.parametrize(
    ("file", "launcher", "words"),
    [("sum.cpp", "image", "must call them through `lib`"), ("sum.cl", "lib", "launch it through `image`")],
)
def test_a_launcher_that_does_not_fit_its_source_is_refused(project, file, launcher, words):
    project.write(file, "")
    with pytest.raises(DeclarationError, match=words):
        project.declare(declaration(file).replace("(lib,", f"({launcher},"))


def test_a_whole_run_gives_a_receipt_that_follows_the_project_s_flags(project):
    uses = "extern int table[]; int elsewhere(int);\n"
    project.write("sum.cpp", f"#include <first.h>\n{uses}" + f"""
        static void row_sum(float* x, float* y, int rows, int n) {{ {ROW_SUM.replace("i = 0", "i = FIRST")} }}
        static int reads() {{ return table[1000]; }}
        static int calls() {{ return elsewhere(1); }}""")  # fmt: skip
    project.write("include/first.h", "")
    project.write(".gitignore", "build\nreceipt.json\n__pycache__\n")

    def configure(*flags):
        command = ["g++", "-I../include", "-DFIRST=0", *flags, "-c", "../sum.cpp", "-o", "sum.o"]
        entry = {"directory": str(project.path / "build"), "file": "../sum.cpp", "arguments": command}
        project.write("build/compile_commands.json", json.dumps([entry]))

    def verify():
        command = [sys.executable, "-m", "kernelgate", "verify", "receipt.json"]
        return subprocess.run(command, cwd=project.path, capture_output=True, text=True).stdout

    configure("-O2")
    project.write("other.cpp", "int elsewhere(int a) { return a; }")
    project.contract(
        declaration() + "".join(declaration(call=f"lib.{name}()", name=name) for name in ("reads", "calls"))
    )
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    run = project.pytest("-m", "gate1")
    assert run.outcomes == {"k::gate1-cpu": "pass", "reads::gate1-cpu": "fail", "calls::gate1-cpu": "fail"}, run.text
    assert "uses table, which none of its sources defines" in run.text
    assert "uses elsewhere, which none of its sources defines; add the file that does, perhaps other.cpp," in run.text
    kernel = run.predicate["kernels"][0]
    assert kernel["options"] == {"cpu": ["-Iinclude", "-DFIRST=0", "-O2"]}
    assert kernel["files"] == ["contract_kernel.py", "include/first.h", "sum.cpp"]
    assert "other flags" not in verify()
    configure("-O2", "-ffast-math")
    assert "sum.cpp has other flags in compile_commands.json now" in verify()
    project.write("build/compile_commands.json", "[]")
    assert "sum.cpp is no longer in compile_commands.json" in verify()
