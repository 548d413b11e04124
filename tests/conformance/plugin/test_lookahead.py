"""Checks that run side by side end as they would one by one, and disturb nothing of the project's."""

from unittest.mock import Mock

import pytest

from kernelgate._plugin import lookahead

SOURCE = """
kernel void total(global const float* x, global float* y, int n) {
    float sum = 0;
    for (int i = FIRST; i < n; i++) sum += x[get_group_id(0) * n + i];
    y[get_group_id(0)] = sum;
}
"""
KERNELS = """
import os, time

def declare(name, launcher, first=0, **more):
    op, served = ref.row_sum(dtype="f32"), [{"rows": 2, "n": 8}]
    return kg.kernel(op, name=name, source="total.cl", options=[f"-DFIRST={first}"], served=served, **more)(launcher)

def plain(image, x, y, rows, n):
    image.total[rows, 1](x, y, n)

def is_extra():
    return os.environ["KERNELGATE_CORES"] == "1"

def once_an_extra_has_begun(name):
    def launcher(image, x, y, rows, n):
        if is_extra():
            os.makedirs("begun", exist_ok=True)
            return EXTRAS[name](image, x, y, rows, n)
        for _ in range(600):
            os.path.isdir("begun") or time.sleep(0.1)
        plain(image, x, y, rows, n)
    return launcher

def out_of_memory(*arguments):
    raise MemoryError("the others have it all")

def writing(*arguments):
    open("written", "w").close()

EXTRAS = {"plain": plain, "out_of_memory": out_of_memory, "writing": writing, "crashing": lambda *_: os.abort()}
"""
ARGUMENTS = ("--backend=opencl", "-m", "gate1")


def run(project, text, *arguments, workers=2):
    project.write("total.cl", SOURCE)
    project.contract(KERNELS + text)
    return project.pytest(*ARGUMENTS, f"--kg-workers={workers}", *arguments, env={"KERNELGATE_CORES": "2"})


def beside_a_busy_first_worker(project, name, controls=""):
    """The first worker stays in one kernel until the extra worker has begun the other."""
    return run(
        project,
        f'declare("first", once_an_extra_has_begun("{name}"))\n'
        f'declare("second", once_an_extra_has_begun("{name}"), controls=[{controls}])',
    )


def test_the_results_are_those_of_a_serial_run(project):
    text = 'declare("right", plain)\ndeclare("wrong", plain, first=1)\npytest.mark.skip(declare("unwanted", lambda: 0))'
    serial, side_by_side = (run(project, text, "--kg-no-advice", workers=workers) for workers in (1, 3))
    assert list(side_by_side.outcomes.values()) == ["pass", "fail", "not run"]
    assert side_by_side.predicate["digests"]["results"] == serial.predicate["digests"]["results"]


@pytest.mark.parametrize("name", ["out_of_memory", "writing"])
def test_what_an_extra_worker_cannot_or_must_not_do_is_done_alone(project, name):
    ran = beside_a_busy_first_worker(project, name)
    assert (ran.status, [(project.path / each).exists() for each in ("begun", "written")]) == (0, [True, False])


def test_a_control_whose_baseline_had_no_memory_is_run_again_alone(project):
    control = 'kg.plant("drops", 1, "nan-dropped", edit=("= sum;", "= isnan(sum) ? 0 : sum;"))'
    ran = beside_a_busy_first_worker(project, "out_of_memory", control)
    assert (ran.status, {each["outcome"] for each in ran.predicate["controls"]}) == (0, {"red"})


@pytest.mark.parametrize(
    ("gate", "n", "is_alone"), [("gate3", 1 << 17, True), ("gate3", 1 << 16, False), ("gate1", 1 << 17, False)]
)
def test_a_launch_past_two_gigabytes_gets_all_the_memory(project, gate, n, is_alone):
    """Gate 3 passes without that launch if the memory is not there."""
    project.write("total.cl", SOURCE)
    served = f"[dict(rows=1024, n={n})]"
    kernel = project.declare(
        f'kg.kernel(ref.row_sum(dtype="f32"), source="total.cl", name="k", served={served})(lambda image: 0)'
    )
    item = Mock(kernel=kernel, gate=gate, backend="opencl", is_builtin=False)
    assert (lookahead._can_move(item), lookahead._must_run_alone(item)) == (not is_alone, is_alone)


def test_a_crash_in_an_extra_worker_stands(project):
    ran = beside_a_busy_first_worker(project, "crashing")
    assert (ran.status, ran.reasons("second::gate1-opencl")) == (1, ["crash"])


def test_a_conftest_that_starts_a_program_runs_in_no_extra_worker(project):
    conftest = """
        import os
        if os.environ["KERNELGATE_CORES"] == "1":
            os.mkdir("begun")
        os.system("echo $KERNELGATE_CORES >> started")
        """
    project.write("conftest.py", conftest)
    assert run(project, 'declare("right", once_an_extra_has_begun("plain"))').status == 0
    assert (project.path / "started").read_text().split() == ["2", "2"]


def test_a_check_waits_for_the_projects_hook_before_it(project):
    project.write(
        "conftest.py",
        "import os\ndef pytest_runtest_setup(item):\n    os.makedirs(item.parent.name or os.curdir, exist_ok=True)",
    )
    text = """
def after(folder):
    return lambda image, x, y, rows, n: os.path.isdir(folder) and plain(image, x, y, rows, n)

declare("first", after("first"))
declare("second", after("second"))
"""
    assert run(project, text).status == 0


def test_stopping_early_ends_a_check_that_had_begun(project):
    text = 'declare("wrong", plain, first=1)\ndeclare("endless", lambda: time.sleep(900))'
    ran = run(project, text, "-x", "--kg-no-advice", "--kg-timeout=900")
    assert (ran.status, list(ran.outcomes.values())) == (1, ["fail", "not run"])


@pytest.mark.parametrize(
    ("has_plugin", "setting", "mark", "is_timed"),
    [(True, "", None, False), (True, "300", None, True), (True, "", "timeout", True), (False, "300", None, False)],
)
def test_a_time_limit_on_each_test_is_noticed(monkeypatch, has_plugin, setting, mark, is_timed):
    monkeypatch.delenv("PYTEST_TIMEOUT", raising=False)
    config = Mock(getini=lambda name: setting, getoption=lambda name: None)
    config.pluginmanager.has_plugin.return_value = has_plugin
    assert lookahead.is_timed(Mock(config=config, get_closest_marker=lambda name: mark)) == is_timed


@pytest.mark.nightly
def test_a_launcher_sees_what_an_earlier_kernels_setup_has_done(project):
    text = """
tuned = []
declare("first", lambda image, x, y, rows, n: plain(image, x, y, rows, n) or time.sleep(0.1), setup=lambda: tuned.append(1))
declare("second", lambda image, x, y, rows, n: tuned and plain(image, x, y, rows, n))
"""
    assert run(project, text).status == 0


def test_a_contract_file_that_declares_only_through_a_helper_is_collected(project):
    project.write("helper.py", "import kernelgate as kg\nfrom kernelgate import references as ref\n" + KERNELS)
    project.write("contract_quiet.py", 'from helper import declare, plain\ndeclare("quiet", plain)')
    project.write("contract_of_sale.py", "import json\nraise SystemExit")
    project.write("total.cl", SOURCE)
    ran = project.pytest("--collect-only", "-q", receipt=False)
    assert (ran.status, "contract_quiet.py::quiet::gate1-opencl" in ran.text) == (0, True)
