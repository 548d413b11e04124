"""Two git revisions: what is built, what is built again, and what fails."""

import os
import shlex
import sys

import pytest

from kernelgate._identity.build.jobs import files_read
from kernelgate.runners._sources.sources import Source

from support.identity_runs import Repository, identity, ptx
from support.projects import PREAMBLE
from support.sources import row_sum
from support.tools import tool

SETTINGS = """
[tool.kernelgate]
chips = ["sm_80", "sm_90"]
[tool.kernelgate.identity]
options = ["-Iinclude", "-DSTEP=1"]
images = ["kernels/*.cu"]
"""
CUDA = {
    "pyproject.toml": SETTINGS,
    "include/scale.cuh": "#define SCALE 3\n",
    "include/hopper.cuh": "#define EXTRA 5\n",
    "kernels/scaled.cu": """
        #define HEADER "scale.cuh"
        #include HEADER
        #if __CUDA_ARCH__ >= 900
        #include "hopper.cuh"
        #else
        #define EXTRA 0
        #endif
        __global__ void scaled(int* p) { *p = *p * SCALE + EXTRA; }
    """,
    "kernels/stepped.cu": "__global__ void stepped(int* p) { *p += STEP; }\n",
}


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def repository(tmp_path, monkeypatch, shared_cache):
    monkeypatch.setenv("KERNELGATE_CACHE", str(shared_cache))
    made = Repository(tmp_path / "repository")
    monkeypatch.chdir(made.path)
    return made


def commanded(command, more=""):
    """Settings for one image, made by a shell command."""
    return f"[[tool.kernelgate.identity.images]]\nname = 'one'\ncommand = '''{command}'''\n{more}\n"


def copying(repository, more=""):
    return repository.commit({"pyproject.toml": commanded("cp k.ptx {output}", more), "k.ptx": ptx()})


def control(name, file, old, new):
    return f"[[tool.kernelgate.identity.controls]]\nname = '{name}'\nfile = '{file}'\nold = '{old}'\nnew = '{new}'\n"


def last_commit(*options):
    return identity("HEAD~", "HEAD", *options)


def test_nvcc_builds_what_its_own_lists_say_that_a_change_reaches(repository):
    tool("nvcc")
    repository.commit(CUDA)
    repository.commit({"include/hopper.cuh": ("5", "6")})
    run = last_commit()
    assert (run.status, run.outcomes) == (1, {"kernels/scaled.cu::sm_90": "changed"})
    assert "does not reach 1 more images" in run.text
    assert run.predicate["compilers"][0].startswith("nvcc ")


def test_a_change_of_flags_reaches_everything_and_each_tree_has_its_own(repository):
    tool("nvcc")
    repository.commit(CUDA)
    repository.commit({"pyproject.toml": ("STEP=1", "STEP=2")})
    run = last_commit("--chip=sm_80")
    assert run.outcomes == {"kernels/scaled.cu::sm_80": "pass", "kernels/stepped.cu::sm_80": "changed"}


def test_a_command_is_run_for_each_target_chip_on_generated_sources(repository):
    settings = f"""
        [tool.kernelgate]
        chips = ["sm_80", "sm_90"]
        [tool.kernelgate.identity]
        generate = "sed s/VALUE/$(cat value)/ template > k.ptx"
        images = [{{name = "one", command = "{tool("ptxas")} -arch={{chip}} k.ptx -o {{output}}"}}]
    """
    # The committed copy is a stand-in, which must not be what is built.
    repository.commit({"pyproject.toml": settings, "template": ptx("VALUE"), "value": "1", "k.ptx": ptx()})
    repository.commit({"value": "2"})
    assert last_commit().outcomes == {"one::sm_80": "changed", "one::sm_90": "changed"}


def test_a_commands_own_list_narrows_what_is_built_until_an_unlisted_file_changes(repository):
    settings = """
        [[tool.kernelgate.identity.images]]
        source = "*.ptx"
        command = "cp {source} {output}"
        depends = "echo image: {source}"
    """
    repository.commit({"pyproject.toml": settings, "a b.ptx": ptx(), "c.ptx": ptx()})
    repository.commit({"c.ptx": ptx() + "// why"})
    assert last_commit().outcomes == {"c.ptx::compute_80": "pass"}
    repository.commit({"flags.mk": "-O2"})
    assert last_commit().outcomes == {"a b.ptx::compute_80": "pass", "c.ptx::compute_80": "pass"}


def test_a_merge_is_compared_as_its_tree_and_the_working_tree_is_left_alone(repository):
    first = copying(repository)
    repository.git("switch", "--create", "side")
    repository.commit({"k.ptx": ptx(2)})
    repository.git("switch", "main")
    repository.commit({"k.ptx": ptx(), "notes": ""})
    repository.git("merge", "--no-edit", "side")
    repository.write({"k.ptx": "uncommitted", "staged": "x"})
    repository.git("add", "staged")

    def everything():
        return {
            path: (path.read_bytes(), path.stat().st_mtime_ns) for path in repository.path.rglob("*") if path.is_file()
        }

    before = everything()
    run = identity(first, "HEAD")
    assert run.outcomes == {"one::compute_80": "changed"}
    assert run.predicate["compared"]["base"] == {"kind": "revision", "name": first, "commit": first}
    assert identity("HEAD^2", "HEAD").status == 0
    assert everything() == before


def scripted(repository, tmp_path, values):
    """Two revisions whose builds give these values in turn: BASE, HEAD, BASE again, HEAD again."""
    queue = shlex.quote(str(tmp_path / "values"))
    (tmp_path / "values").write_text("".join(f"{value}\n" for value in values))
    script = f"sed s/VALUE/$(head -1 {queue})/ k.ptx > {{output}} && sed -i 1d {queue}"
    repository.commit({"pyproject.toml": commanded(script), "k.ptx": ptx("VALUE")})
    repository.commit({"notes": ""})


@pytest.mark.parametrize(
    ("values", "outcome"),
    [("11", "pass"), ("1212", "changed"), ("1211", "unstable"), ("1222", "unstable"), ("1213", "unstable")],
)
def test_a_difference_counts_only_if_both_trees_repeat_it(repository, tmp_path, values, outcome):
    scripted(repository, tmp_path, values)
    run = last_commit()
    assert (run.status, run.outcomes) == (int(outcome != "pass"), {"one::compute_80": outcome})
    assert (tmp_path / "values").read_text() == ""


def test_a_second_run_takes_its_images_from_the_cache(repository, tmp_path):
    scripted(repository, tmp_path, "119")
    assert [last_commit().status, last_commit().status] == [0, 0]
    assert (tmp_path / "values").read_text() == "9\n"


def test_an_unstable_build_is_not_kept_for_the_next_run(repository, tmp_path):
    scripted(repository, tmp_path, "12111")
    assert [last_commit().outcomes["one::compute_80"] for _ in range(2)] == ["unstable", "pass"]


@pytest.mark.parametrize(
    ("change", "outcomes", "message"),
    [
        ({"k.ptx": None}, {"one::": "build-failed"}, "in HEAD, its command fails with status 1"),
        ({"k.ptx": "no image"}, {"one::": "build-failed"}, "it is not a cubin"),
        ({"pyproject.toml": ("cp k.ptx", "true")}, {"one::": "build-failed"}, "wrote no image"),
        ({"k.ptx": ptx().partition(".visible")[0]}, {"one::compute_80": "no-functions"}, "it has no functions"),
        (
            {"pyproject.toml": ("'one'", "'two'")},
            {"one::compute_80": "one-sided", "two::compute_80": "one-sided"},
            "only HEAD has this image",
        ),
    ],
)
def test_what_cannot_be_compared_fails(repository, change, outcomes, message):
    copying(repository)
    repository.commit(change)
    run = last_commit()
    assert (run.status, run.outcomes) == (1, outcomes)
    assert message in run.text


def test_a_committed_image_does_not_pass_for_the_commands_output(repository):
    repository.commit({"pyproject.toml": commanded("true", "output = 'k.ptx'"), "k.ptx": ptx()})
    repository.commit({"notes": ""})
    assert last_commit().outcomes == {"one::": "build-failed"}


def test_a_command_must_give_code_for_every_target_chip(repository):
    settings = "[tool.kernelgate]\nchips = ['sm_80', 'sm_90']\n"
    repository.commit({"pyproject.toml": settings + commanded(f"{tool('ptxas')} -arch=sm_80 k.ptx -o {{output}}")})
    repository.commit({"k.ptx": ptx()})
    assert identity("HEAD", "HEAD", "--all").outcomes == {"one::sm_80": "pass", "one::sm_90": "no-functions"}


def test_a_named_chip_selects_the_images_for_its_targets_and_must_exist(repository):
    repository.commit({"pyproject.toml": commanded("false {chip} {output}", "chips = ['gfx90a:xnack-', 'sm_90a']")})
    for chip, target in (("sm_90", "sm_90a"), ("gfx90a", "gfx90a:xnack-")):
        assert identity("HEAD", "HEAD", "--all", f"--chip={chip}").outcomes == {f"one::{target}": "build-failed"}
    assert "there is no chip 'gxf90a'" in identity("HEAD", "HEAD", "--all", "--chip=sm_90,gxf90a").errors


def test_a_missing_compiler_is_no_pass(repository, monkeypatch):
    monkeypatch.setenv("NVCC", "no-such-nvcc")
    copying(repository, "[[tool.kernelgate.identity.images]]\nsource = 'k.cu'\nchips = ['sm_80']")
    repository.commit({"k.cu": "// why"})
    run = last_commit()
    assert (run.status, run.outcomes) == (1, {"one::compute_80": "pass", "k.cu::sm_80": "not run"})


def test_a_failed_generator_fails(repository):
    copying(repository)
    repository.commit({"pyproject.toml": "[tool.kernelgate.identity]\ngenerate = 'exit 3'\n" + commanded(": {output}")})
    run = last_commit()
    assert run.status == 1
    assert "in HEAD, `generate` fails with status 3" in run.text


def test_a_change_that_reaches_nothing_shows_nothing_and_all_builds_anyway(repository):
    copying(repository)
    run = identity("HEAD", "HEAD")
    assert run.status == 1
    assert "reaches no image" in run.text
    assert identity("HEAD", "HEAD", "--all").status == 0


@pytest.mark.parametrize(
    ("command", "more", "script", "message"),
    [
        ("cp TOP/k.ptx {output}", "", "", "the build of one names the working tree"),
        ("cd ~/repository && cp k.ptx {output}", "", "", "the build of one names the working tree"),
        ("cp ${HOME}/repository/k.ptx {output}", "", "", "the build of one names the working tree"),
        ("cp {options} {output}", "options = ['TOP/k.ptx']", "", "the build of one names the working tree"),
        ("cp made {output}", "[tool.kernelgate.identity]\ngenerate = 'cp TOP/k.ptx made'", "", "`generate` names"),
        ("sh build.sh {output}", "", "\nROOT=TOP\ncp $ROOT/k.ptx $1", "line 2 of build.sh names the working tree"),
        ("cp ../../link/k.ptx {output}", "depends = 'cd; echo image: $PWD/link/k.ptx'", "", "reads k.ptx from the"),
    ],
)
def test_a_build_that_reads_the_working_tree_is_refused(repository, monkeypatch, command, more, script, message):
    monkeypatch.setenv("HOME", str(repository.path.parent))
    (repository.path.parent / "link").symlink_to(repository.path)
    files = {"pyproject.toml": commanded(command, more), "build.sh": script, "k.ptx": ptx()}
    repository.commit({name: text.replace("TOP", str(repository.path)) for name, text in files.items()})
    repository.commit({"k.ptx": ptx(2)})
    run = last_commit()
    assert run.status == 1
    assert message in run.text


def test_another_working_tree_of_the_repository_is_refused_too(repository, monkeypatch, tmp_path):
    repository.commit({"pyproject.toml": commanded(f"cp {repository.path}/k.ptx {{output}}"), "k.ptx": ptx()})
    repository.commit({"k.ptx": ptx(2)})
    repository.git("worktree", "add", tmp_path / "other")
    monkeypatch.chdir(tmp_path / "other")
    assert "names the working tree" in last_commit().text


def test_prose_a_neighbour_and_an_installed_program_may_share_the_working_trees_path(repository):
    top = repository.path
    repository.write({".venv/pyvenv.cfg": "", ".venv/copy": 'cp "$@"', ".gitignore": ".venv"})
    settings = commanded(f": {top}-data /x{top}; sh {top}/.venv/copy k.ptx {{output}}")
    repository.commit({"pyproject.toml": settings, "README.md": f"cd {top}", "a.sh": f"# cd {top}", "k.ptx": ptx()})
    repository.commit({"k.ptx": ptx(2)})
    assert last_commit().outcomes == {"one::compute_80": "changed"}


@pytest.mark.parametrize("value", ["TOP/src", "-ITOP/src", "/nowhere:TOP/src/"])
def test_a_variable_that_leads_into_the_working_tree_leads_to_the_revisions_files(repository, monkeypatch, value):
    monkeypatch.setenv("SOURCES", value.replace("TOP", str(repository.path)))
    repository.commit({"pyproject.toml": commanded("cp ${SOURCES##*[I:]}/k.ptx {output}"), "src/k.ptx": ptx()})
    repository.commit({"src/k.ptx": ptx(2)})
    assert last_commit().outcomes == {"one::compute_80": "changed"}
    assert os.environ["SOURCES"] == value.replace("TOP", str(repository.path))


def test_an_editable_install_leads_to_the_revisions_package(repository, monkeypatch):
    monkeypatch.syspath_prepend(repository.path / "python")
    settings = commanded(f"{sys.executable} -S -m generator > {{output}}")
    repository.commit({"pyproject.toml": settings, "python/generator.py": f"print({ptx(1)!r})"})
    repository.commit({"python/generator.py": f"print({ptx(2)!r})"})
    assert last_commit().outcomes == {"one::compute_80": "changed"}


def test_edits_that_are_not_committed_are_pointed_out(repository):
    copying(repository)
    repository.commit({"notes": ""})
    assert "not committed" not in last_commit().text
    repository.write({"k.ptx": ptx(2)})
    assert "note: edits that are not committed are not compared: k.ptx" in last_commit().text
    assert "not committed" not in identity("HEAD~", "HEAD~", "--all").text


def test_an_absolute_link_into_the_working_tree_leads_to_the_revisions_file(repository):
    (repository.path / "k.ptx").symlink_to(repository.path / "real.ptx")
    repository.commit({"pyproject.toml": commanded("cp k.ptx {output}"), "real.ptx": ptx(1)})
    repository.commit({"real.ptx": ptx(2)})
    assert last_commit().outcomes == {"one::compute_80": "changed"}


def test_a_generator_imports_its_revisions_package_before_an_installed_one(repository, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(repository.path / "src"))
    settings = commanded(f"{sys.executable} -S -m generator > {{output}}")
    repository.commit({"pyproject.toml": settings, "src/generator.py": f"print({ptx(1)!r})"})
    repository.commit({"src/generator.py": f"print({ptx(2)!r})"})
    assert last_commit().outcomes == {"one::compute_80": "changed"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("k.ptx", "], 1;", "], 2;"), "RED control mine on cuda: its edit of k.ptx changed 1 function,"),
        (("k.ptx", "ret;", "ret; // why"), "MISSED control mine on cuda: its edit of k.ptx changed 0 functions"),
        (("k.ptx", "absent", "x"), "k.ptx does not contain 'absent'"),
        (("other.ptx", "ret;", "x"), "there is no other.ptx"),
        (("k.ptx", ".version", "broken"), "the edited one"),
    ],
)
def test_a_source_control_is_red_only_if_it_changes_a_function(repository, edit, message):
    copying(repository, control("mine", *edit))
    repository.commit({"k.ptx": ptx() + "// why"})
    run = last_commit()
    assert message in run.text
    assert run.predicate["verdict"] == ("pass" if message.startswith("RED") else "void")


def test_a_revision_from_before_the_settings_takes_them_from_the_later_one(repository):
    repository.commit({"k.ptx": ptx(2)})
    copying(repository)
    run = last_commit()
    assert run.outcomes == {"one::compute_80": "changed"}
    assert "BASE has no tool.kernelgate.identity" in run.text


def test_a_project_in_a_folder_of_its_repository(repository, monkeypatch):
    repository.commit({"gpu/pyproject.toml": commanded("cp ../k.ptx {output}"), "k.ptx": ptx()})
    repository.commit({"k.ptx": ptx(2)})
    monkeypatch.chdir("gpu")
    assert last_commit().outcomes == {"one::compute_80": "changed"}


def test_a_baseline_stands_for_a_revision(repository, tmp_path):
    copying(repository)
    assert identity("HEAD", "HEAD", "--save-baseline", tmp_path / "baseline.json").status == 0
    repository.commit({"k.ptx": ptx() + "// why"})
    assert identity(tmp_path / "baseline.json", "HEAD").status == 0
    repository.commit({"k.ptx": ptx(2)})
    assert identity(tmp_path / "baseline.json", "HEAD").outcomes == {"one::compute_80": "changed"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("image = []", "has no key 'image'"),
        ("images = 'k.cu'", "images must be a list"),
        ("images = ['../k.cu']", "must be a relative path inside the project"),
        ("images = ['k.cpp']", "needs a command"),
        ("images = ['k.cu']", "no target chip can run k.cu"),
        ("images = [{source = 'k.cu', chips = ['h100']}]", "there is no chip 'h100'"),
        ("images = [{source = 'k.cu', options = ['-arch=sm_80']}]", "name its chips in `chips`"),
        ("images = [{name = 'a', command = 'make'}]", "must write to {output}"),
        ("controls = [{name = 'a', file = 'k.cu'}]", "needs old and new"),
        ("images = [", "it is not TOML"),
    ],
)
def test_a_mistake_in_the_settings_names_its_place(repository, settings, message):
    repository.commit({"pyproject.toml": f"[tool.kernelgate.identity]\n{settings}"})
    run = identity("HEAD", "HEAD")
    assert run.status == 2
    assert message in run.errors
    assert "h100" in message or "BASE:pyproject.toml" in run.errors or "HEAD:pyproject.toml" in run.errors


def test_a_word_must_be_a_folder_or_a_revision_and_not_both(repository):
    copying(repository)
    os.mkdir("main")
    assert "main is both a folder and a revision" in identity("main", "HEAD").errors
    assert "nothing: it is not a file, a folder, or a revision" in identity("nothing", "HEAD").errors
    assert "commit the edits" in identity("HEAD", ".").text


@pytest.mark.parametrize(("folder", "options"), [(".", []), ("kernels", []), (".", ["--pre-include=step.h"])])
def test_a_declared_kernels_header_is_never_read_from_the_current_folder(repository, folder, options):
    pytest.importorskip("cuda.bindings")
    source = '#include "step.h"\n' * (not options)
    source += 'extern "C" __global__ void sum(float* x, float* y, int n) { *y = *x + STEP; }'
    declaration = PREAMBLE + row_sum(source="sum.cu", more=f"options={options}")
    files = {f"{folder}/sum.cu": source, f"{folder}/contract_sum.py": declaration}
    repository.commit(files | {"step.h": "#define STEP 1"})
    repository.commit({"step.h": "#define STEP 2"})
    assert list(last_commit("--chip=sm_80").outcomes.values()) == ["changed"]


def test_a_file_that_is_only_tested_for_reaches_the_image_and_its_place_in_the_cache(repository):
    tool("clang++-19")
    source = '#if __has_include("fast.h")\n#define STEP 2\n#else\n#define STEP 1\n#endif\n' + CUDA["kernels/stepped.cu"]
    repository.commit({"pyproject.toml": "[tool.kernelgate.identity]\nimages = ['k.hip']", "k.hip": source})
    repository.commit({"fast.h": ""})
    assert last_commit("--chip=gfx942").outcomes == {"k.hip::gfx942": "changed"}


@pytest.mark.parametrize(
    ("text", "options"),
    [('#embed "table.bin"', ()), ("#include NAME", ()), ("#include <a.h>", ("-isystem", "include"))],
)
def test_a_source_whose_files_cannot_be_followed_may_read_any(tmp_path, text, options):
    (tmp_path / "k.hip").write_text(text)
    (tmp_path / "plain.hip").write_text("#include <a.h>")
    assert files_read(Source(tmp_path / "k.hip", options, tmp_path)) is None
    assert files_read(Source(tmp_path / "plain.hip", ("-Iinclude",), tmp_path)) == [tmp_path / "plain.hip"]
