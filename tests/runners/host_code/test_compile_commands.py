"""The flags that a compile_commands.json gives a source."""

import json

import pytest

from kernelgate._declare.implied import with_implications
from kernelgate._project.compile_commands import why_flags_differ
from kernelgate.receipts._format.math_flags import fast_math_flags
from kernelgate.references._errors import DeclarationError
from kernelgate.runners._compilers.objects import link_options
from kernelgate.runners._drivers.cpu import CpuDevice
from kernelgate.runners._sources.options import command_words
from kernelgate.runners._sources.sources import Source

NVCC = (
    "ccache /opt/cuda/bin/nvcc -forward-unknown-to-host-compiler -DA=1 -D B --options-file includes.rsp -O3 "
    '"--generate-code=arch=compute_80,code=[sm_80]" -gencode arch=compute_90a,code=sm_90a -use_fast_math '
    "-Xcompiler -fPIC -Xcompiler=-Wall,-fopenmp -Werror all-warnings -MD -MT k.o -MF k.o.d -x cu -c ../k.cu -o k.o"
)


@pytest.fixture
def declare(project):
    def run(file, command, source=None, more="", database="build/compile_commands.json", launcher="lib"):
        project.write(".git/HEAD", "")
        for name in {file, source or file} - {path.name for path in project.path.iterdir()}:
            project.write(name, "")
        entry = {"directory": str(project.path / "build"), "file": f"../{file}", "command": command}
        project.write(database, "\ufeff" + json.dumps([entry]))
        return project.declare(f"""
            @kg.kernel(ref.row_sum(dtype="f32"), source="{source or file}", served=[{{"rows": 1, "n": 1}}], {more})
            def k({launcher}): pass
        """)

    return run


def options(kernel):
    return list(kernel.sources(kernel.backends[0])[0].options)


def test_a_command_from_cmake_gives_what_bears_on_the_code(project, declare):
    project.write("build/includes.rsp", '-I"../my include" -isystem ../third')
    kernel = declare("k.cu", NVCC, more='options=["-DC"]')
    expected = ["-DA=1", "-DB", "-Imy include", "-isystem third", "-O3", "-use_fast_math", "-Xcompiler=-fopenmp", "-DC"]
    assert options(kernel) == expected
    (source,) = kernel.sources("cuda")
    assert [source.target_for(each) for each in ("sm_80", "sm_90")] == ["sm_80", "sm_90a"]
    assert source.compiler == "/opt/cuda/bin/nvcc"


@pytest.mark.parametrize(
    ("file", "command", "is_fast"),
    [
        ("k.cu", "nvcc --use_fast_math -c ../k.cu", True),
        ("k.cu", "nvcc -Xcompiler -ffast-math -c ../k.cu", False),
        ("k.cu", "clang++ -x cuda --cuda-gpu-arch=sm_80 -ffast-math -c ../k.cu", True),
        ("k.c", "cc -Ofast -c ../k.c", True),
        ("k.c", "cc -ffast-math -fno-fast-math -c ../k.c", False),
        ("k.c", "cc -O3 -Werror -c ../k.c", False),
    ],
)
def test_fast_math_is_inferred(declare, file, command, is_fast):
    kernel = declare(file, command)
    assert bool(fast_math_flags(kernel.builds[kernel.backends[0]].all_options)) == is_fast


def test_finite_math_gives_a_finite_domain(declare):
    kernel = declare("k.c", "cc -ffast-math -c ../k.c")
    assert with_implications(kernel, "cpu", CpuDevice().info).finite_by == "-ffast-math"


def test_a_header_gets_the_flags_of_a_file_that_includes_it(project, declare):
    project.write("main.cu", '#include "k.cuh"\n')
    assert options(declare("main.cu", "nvcc -DA -c ../main.cu", "k.cuh", launcher="image")) == ["-DA"]
    assert options(declare("main.cu", "nvcc -DA -c ../main.cu", "other.cuh")) == []


def test_a_setting_names_the_file_or_turns_it_off(project, declare):
    project.write("pyproject.toml", '[tool.kernelgate]\ncompile_commands = "out"\n')
    project.write("build/keep", "")
    assert options(declare("k.c", "cc -DA -c ../k.c", database="out/compile_commands.json")) == ["-DA"]
    project.write("pyproject.toml", "[tool.kernelgate]\ncompile_commands = false\n")
    assert options(declare("k.c", "cc -DA -c ../k.c")) == []
    project.write("pyproject.toml", '[tool.kernelgate]\ncompile_commands = "gone"\n')
    with pytest.raises(DeclarationError, match="names gone, which is not there"):
        declare("k.c", "cc")


@pytest.mark.parametrize(
    ("text", "words"),
    [("[{", "is not JSON"), ("{}", "not a list"), ('[{"file": "k.c"}]', "entry 1 needs"), ("[3]", "entry 1 needs")],
)
def test_a_broken_file_is_refused_by_name(project, declare, text, words):
    project.write("compile_commands.json", text)
    with pytest.raises(DeclarationError, match=f"compile_commands.json: .*{words}"):
        declare("k.c", "cc")


def test_a_missing_file_of_options_is_refused(declare):
    with pytest.raises(DeclarationError, match=r"gone\.rsp, which is not there"):
        declare("k.c", "cc @gone.rsp")


def test_options_become_the_words_of_a_command(tmp_path):
    given = ["-DA -DB", "-DC=a -b", "-isystem my folder", "-I", "x y", "-gencode", "arch=a,code=b", "-L lib", "-O2 -g"]
    expected = [
        "-DA",
        "-DB",
        "-DC=a -b",
        "-isystem",
        "my folder",
        "-Ix y",
        "-gencode=arch=a,code=b",
        "-Llib",
        "-O2",
        "-g",
    ]
    assert command_words(given, tmp_path) == expected


def test_a_corrupt_database_vouches_for_no_flags_and_an_absent_one_denies_none(project):
    path = project.write("k.c", "")
    project.write("pyproject.toml", '[tool.kernelgate]\ncompile_commands = "out"\n')
    assert why_flags_differ(path, project.path, "cpu", "digest") is None
    project.write("out/compile_commands.json", "[{")
    assert "it is not JSON" in why_flags_differ(path, project.path, "cpu", "digest")


def test_lineinfo_names_no_library(tmp_path):
    source = Source(tmp_path / "sum.cu", ("-lineinfo", "-lcublas", "-O3"), tmp_path)
    assert link_options(source) == ["-lcublas"]
