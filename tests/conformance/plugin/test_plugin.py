"""Whole pytest runs in a user's folder. Most select one cheap gate, to keep the controls few."""

import getpass
import json
import shlex
import signal
import socket
import time

import pytest

from support.sources import SUM, row_sum

DROPS_NAN = SUM.replace("y[row] = total", "y[row] = isnan(total) ? 0 : total")
GATE1 = ("--backend=opencl", "-m", "gate1")
# For the runs that are not about the worker, which is a third of their cost.
NO_WORKER = "--kg-in-process"


@pytest.fixture(autouse=True)
def sources(project):
    project.write("sum.cl", SUM)
    project.write("drops.cl", DROPS_NAN)


def test_a_default_run_passes_and_leaves_a_receipt_that_verifies(project):
    project.contract(row_sum())
    run = project.pytest(receipt=False)
    assert run.status == 0
    summary = next(line for line in run.text.splitlines() if line.startswith("SUMMARY"))
    (receipt,) = (project.path / ".kernelgate/receipts").iterdir()
    controls = len(json.loads(receipt.read_text())["predicate"]["controls"])
    assert controls >= 23
    assert summary.endswith(
        f"opencl] 1 kernel: 1 pass, 0 fail; {controls} controls: {controls} red as planted, "
        "0 missed; 0 limit problems; other backends not run: xpu"
    )
    assert project.finish(project.start("kernelgate", "verify", str(receipt), "--require=opencl")).status == 0
    subjects = {
        subject["name"]: subject["annotations"]["kind"] for subject in json.loads(receipt.read_text())["subject"]
    }
    assert subjects == {
        "contract_kernel.py": "declaration",
        "sum.cl": "source",
        "contract_kernel.py::row_sum opencl sum.cl": "image",
    }


def test_a_failure_says_what_where_and_how_to_see_it_again(project):
    project.contract(row_sum(source="drops.cl"))
    run = project.pytest(*GATE1, "--kg-seed=random")
    assert (run.status, run.predicate["verdict"]) == (1, "fail")
    severity = "wrong only at extreme values or on NaN"
    assert (
        f"on opencl: y drops a NaN, with NaN in x [nan-dropped]\n  severity: {severity}\n  at rows=1 n=24" in run.text
    )
    assert '\n  declare in kg.kernel: domain={"x": ' in run.text
    assert f"\nFAIL row_sum on opencl fails nonfinite: y drops a NaN, with NaN in x ({severity})" in run.text
    assert "Traceback" not in run.text
    again = shlex.split(run.text.partition("  again: ")[2].splitlines()[0])
    assert again == ["pytest", "contract_kernel.py::row_sum::gate1-opencl", f"--kg-seed={run.predicate['seed']}"]
    assert project.pytest(*again[1:], NO_WORKER).outcomes == {"row_sum::gate1-opencl": "fail"}


def test_a_crash_a_hang_and_an_exit_each_fail_one_check(project):
    project.write("wild.cl", SUM.replace("y[row] =", "y[row + (1 << 20)] ="))
    project.contract(
        row_sum("wild", source="wild.cl")
        + row_sum("hangs", launch="import time; time.sleep(60)")
        + row_sum("exits", launch="import os; print('last words'); os._exit(0)")
        + row_sum("skips", launch="pytest.skip('no')")
        + row_sum("right")
    )
    run = project.pytest(*GATE1, "--kg-timeout=2")
    reasons = [run.reasons(f"{name}::gate1-opencl") for name in ("wild", "hangs", "exits", "skips", "right")]
    assert reasons == [["crash"], ["timeout"], ["crash"], ["launcher-error"], []]
    assert (
        "the worker died of SIGSEGV [crash]\n  severity: a memory fault, race or crash\n  at rows=40 n=24" in run.text
    )
    assert "last words" in run.text


def test_the_worker_sees_what_conftest_did_and_marks_and_variants_work(project):
    project.write(
        "conftest.py", "import builtins\nbuiltins.ONE = 1\ndef pytest_addoption(parser): parser.addoption('--backend')"
    )
    project.write("helper.py", "import kernelgate as kg\ndef declare(op, **more): return kg.kernel(op, **more)")
    project.write(
        "other.py", "import kernelgate as kg\nfrom kernelgate import references as ref\n" + row_sum("imported")
    )
    varied = row_sum(
        "varied",
        "assert setup == [block]; image.sum[rows, ONE](x, y, n)",
        'variants={"block": [64, 128]}, setup=lambda block: [block]',
        "image, x, y, rows, n, block, setup",
    )
    project.contract(
        "import helper\nfrom other import imported\ndef test_plain(): pass\n"
        + varied.replace("kg.kernel", "helper.declare")
        + "@pytest.mark.skip(reason='above')"
        + row_sum("above")
        + row_sum("below").replace("def below", "@pytest.mark.skip(reason='below')\ndef below"),
        name="test_kernel.py",
    )
    run = project.pytest("--backend=theirs", "--kg-backend=opencl", "-m", "gate5")
    assert run.outcomes == {
        "varied::gate5-opencl-block_64": "pass",
        "varied::gate5-opencl-block_128": "pass",
        "above::gate5-opencl": "not run",
        "below::gate5-opencl": "not run",
    }
    assert (run.status, run.predicate["verdict"]) == (1, "incomplete")


@pytest.mark.usefixtures("own_cache")
@pytest.mark.nightly
def test_xdist_writes_one_receipt_with_the_same_results(project):
    project.contract(row_sum() + row_sum("wrong", source="drops.cl"))
    alone, spread = (
        project.pytest("--backend=opencl", "-m", "gate1 or gate5", *more) for more in ((NO_WORKER,), ("-n", "2"))
    )
    assert spread.status == 1
    assert spread.predicate["digests"]["results"] == alone.predicate["digests"]["results"]
    assert spread.receipt["subject"] == alone.receipt["subject"]


def test_controls_survive_every_way_to_select(project):
    project.contract(row_sum() + row_sum("wrong", source="drops.cl"))
    project.pytest(*GATE1, NO_WORKER)
    run = project.pytest(
        "--lf", "-x", "-k", "wrong and not max", "--deselect=kernelgate-controls", "--backend", "opencl"
    )
    assert run.outcomes == {"wrong::gate1-opencl": "fail"}
    assert [control["outcome"] for control in run.predicate["controls"]] == ["red"] * 3


def test_a_users_control_that_stays_green_voids_the_run(project):
    plants = """controls=[
        kg.plant("loses_first", 1, "nan-dropped", edit=("i = 0", "i = n > 1 && isnan(x[row * n])")),
        kg.plant("harmless", 1, "nan-dropped", options=["-DUNUSED"]),
        kg.plant("other_reason", 1, "nan-dropped", edit=("y[row] = total", "")),
    ]"""
    project.contract(row_sum(more=plants))
    run = project.pytest(*GATE1, NO_WORKER)
    own = {control["id"].rpartition("-")[2]: control for control in run.predicate["controls"][3:]}
    assert {name: control["outcome"] for name, control in own.items()} == {
        "loses_first": "red",
        "harmless": "missed",
        "other_reason": "missed",
    }
    assert "it fails for unwritten, not for nan-dropped" in own["other_reason"]["detail"]
    assert (run.status, run.predicate["verdict"], run.outcomes) == (1, "void", {"row_sum::gate1-opencl": "pass"})


def test_neither_reruns_nor_xfail_turn_a_failure_green(project):
    flaky = (
        "import os\n    if not os.path.exists('ran'): open('ran', 'w'); raise OSError\n    image.sum[rows, 1](x, y, n)"
    )
    project.contract(row_sum("flaky", flaky) + "@pytest.mark.xfail" + row_sum("excused", source="drops.cl"))
    run = project.pytest(*GATE1, "--reruns=2", NO_WORKER)
    assert run.outcomes == {"flaky::gate1-opencl": "fail", "excused::gate1-opencl": "fail"}
    assert project.pytest(*GATE1, "-k", "excused", NO_WORKER).status == 1


def test_a_known_finding_does_not_fail_the_run(project):
    project.contract(row_sum(source="drops.cl", more='known=[kg.known(gate=1, reason="nan-dropped")]'))
    run = project.pytest(*GATE1, NO_WORKER)
    assert (run.status, run.predicate["verdict"]) == (0, "pass")
    assert "1 kernel: 0 pass, 0 fail, 1 with known findings" in run.text


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (
            row_sum(),
            ["--backend=opencl", "--device=absent"],
            "--backend=opencl has no device: no device matches 'absent'",
        ),
        (row_sum(), ["--device=absent"], "no kernel has a backend with a device"),
        (row_sum(), ["--backend=opencl,metal", "-m", "gate5"], "--backend=metal: no kernel is declared for it"),
        (row_sum(), ["-k", "absent"], "no kernel was selected"),
        (row_sum(), ["-k", "absent", "-n", "1"], "no kernel was selected"),
        ("def test_plain(): pass", ["--backend=opencl"], "no kernel was found"),
        ("@pytest.mark.skip" + row_sum(), ["-m", "gate5"], "no kernel passed any gate"),
        ("pytest.importorskip('absent')" + row_sum(), [], "contract_kernel.py was skipped as a whole"),
        (row_sum(more='domain={"x": "finite"}'), ["-m", "gate1"], "no kernel passed any gate"),
        (
            row_sum(takes="image, x, z"),
            [],
            "contract_kernel.py:6: kernel row_sum: unknown argument of the launcher: 'z'",
        ),
    ],
)
def test_a_run_that_shows_nothing_fails_with_the_cause(project, text, arguments, words):
    project.contract(text)
    run = project.pytest(*arguments, NO_WORKER)
    assert run.status != 0
    assert run.predicate["verdict"] == "fail"
    assert words in run.text
    assert "Traceback" not in run.text


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--backend=cdua", "did you mean 'cuda'"),
        ("--kg-seed=-1", "not 'random' or a whole number"),
        ("--kg-timeout=0", "not a positive number"),
        ("--receipt=sum.cl/receipt.json", "not a file that can be written"),
    ],
)
def test_bad_usage_is_refused_at_once(project, argument, words):
    run = project.pytest(argument, receipt=False)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert words in run.text


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGTERM, 1)])
def test_an_interrupted_run_leaves_a_receipt(project, number, workers):
    project.contract(row_sum() + row_sum("waits", "import time; open('waiting', 'w'); time.sleep(60)"))
    # An xdist worker goes on to the next check before the controller has heard of the last.
    project.write(
        "conftest.py",
        """
        import os
        def pytest_runtest_logreport(report):
            if "PYTEST_XDIST_WORKER" not in os.environ and "::row_sum::" in report.nodeid and report.when == "teardown":
                open("heard", "w").close()
        """,
    )
    process = project.start(
        "pytest",
        *GATE1,
        f"-n{workers}",
        "--receipt=receipt.json",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not all((project.path / name).exists() for name in ("heard", "waiting")) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(number)
    run = project.finish(process)
    assert run.outcomes == {"row_sum::gate1-opencl": "pass", "waits::gate1-opencl": "not run"}
    assert (run.status, run.predicate["verdict"]) == (pytest.ExitCode.INTERRUPTED, "fail")


def test_a_receipt_holds_nothing_of_this_machine(project):
    project.write("broken.h", "int broken = nope;")
    project.write("broken.cl", '#include "broken.h"')
    launch = "import getpass, socket; raise OSError(f'{getpass.getuser()} on {socket.gethostname()} in {np.__file__} \\x1b[31m')"
    project.contract(
        row_sum("a", source="broken.cl", more=f'options=["-I{project.path.parent}"]') + row_sum("b", launch)
    )
    text = json.dumps(project.pytest(str(project.path), "--backend=opencl", "-m", "gate5").receipt)
    assert "broken.h:1:14" in text
    for private in (
        str(project.path.parent),
        "site-packages",
        f"{getpass.getuser()} on",
        f"on {socket.gethostname()}",
        "\\u001b",
    ):
        assert private not in text


def test_pdb_stops_in_the_launcher(project):
    project.contract(row_sum(launch="secret = 41 + 1; 1 / 0"))
    with project.write("typed", "p ('secret is', secret)\nq\n").open() as typed:
        assert "('secret is', 42)" in project.pytest(*GATE1, "--pdb", stdin=typed).text


def test_without_a_kernel_the_plugin_changes_nothing(project):
    project.write("contract_law.py", "raise SystemExit")
    project.write("deep/conftest.py", "def pytest_addoption(parser): parser.addoption('--device')")
    project.write("deep/test_plain.py", "import sys\ndef test_light(): assert not {'numpy', 'rich'} & set(sys.modules)")
    run = project.pytest("-p", "no:hypothesispytest", receipt=False)
    assert run.status == 0
    assert "SUMMARY" not in run.text
    assert not (project.path / ".kernelgate").exists()


def test_other_tests_run_alone_as_before(project):
    project.contract(row_sum() + "def test_plain(): pass")
    run = project.pytest("-k", "test_plain", NO_WORKER, receipt=False)
    assert (run.status, "SUMMARY" in run.text) == (0, False)


class TestDeep:
    @pytest.mark.nightly
    def test_a_sanitizer_finds_a_race_that_a_cpu_never_loses(self, project):
        racy = SUM.replace(
            "float total = 0;", "__local volatile float zero; if (!get_local_id(0)) zero = 0; float total = zero;"
        )
        project.write("racy.cl", racy.replace("y[row] =", "if (get_local_id(0)) y[row] ="))
        project.contract(row_sum("racy", "image.sum[rows, 2](x, y, n)", source="racy.cl") + row_sum())
        run = project.pytest("--backend=opencl", "--kg-deep", "-k", "sanitized")
        assert run.reasons("racy::gate2-opencl-sanitized") == ["race"]
        assert run.text.partition("again:")[0].count("Second entity") == 1
        assert run.outcomes["row_sum::gate2-opencl-sanitized"] == "pass"
        assert [control["outcome"] for control in run.predicate["controls"]] == ["red"] * 2

    @pytest.mark.nightly
    def test_oversized_batches_and_the_search_find_what_the_default_run_does_not(self, project):
        project.write("short.cl", SUM.replace("const size_t row", "const ushort row"))
        project.write("rare.cl", SUM.replace("i < n", "i < n - (n > 18 && n < 23)"))
        project.contract(
            row_sum("short", source="short.cl") + row_sum("rare", source="rare.cl", more='dims={"n": kg.dim()}')
        )
        # Keeps 2^31 elements, and the minute that they take, out of this test.
        project.write("conftest.py", "from kernelgate._gates.shapes import oversized\noversized._MOST_COST //= 2**12")
        assert set(project.pytest("--backend=opencl", "-m", "gate3", NO_WORKER).outcomes.values()) == {"pass"}
        run = project.pytest("--backend=opencl", "-m", "gate3", "--kg-deep")
        assert (run.reasons("short::gate3-opencl"), run.reasons("rare::gate3-opencl")) == (
            ["unwritten"],
            ["wrong-value"],
        )
