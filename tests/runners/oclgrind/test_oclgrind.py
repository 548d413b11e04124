"""Single launches in Oclgrind: which of its reports are faults, and what happens when it cannot finish."""

import numpy as np
import pytest

from kernelgate.runners._api.device import Local, SubGroups
from kernelgate.runners._compilers.cache import default_folder
from kernelgate.runners._oclgrind import simulator
from kernelgate.runners._oclgrind.jobs import BufferOffset, Job
from kernelgate.runners._sources.sources import Source

from support.kernels import local_memory
from support.kernels.local_memory import PAIRS, RIGHT


def simulate(project, text, *options, n=128, seconds=30, ignored=(), sub_groups=None, **more):
    source = Source(project.write("sum.cl", text), options, project.path)
    buffers = (np.random.default_rng(0).random(n, np.float32).tobytes(), bytes(4), bytes(256))
    arguments = (*(BufferOffset(index, 0) for index in range(3)), np.int32(n).tobytes(), Local(256))
    sizes = ((1, 1, 1), (64, 1, 1))
    job = Job(
        source,
        default_folder(),
        "sum",
        *sizes,
        buffers,
        arguments,
        True,
        seconds,
        frozenset(ignored),
        sub_groups,
        **more,
    )
    return simulator.simulate(job)


@pytest.mark.parametrize("name", PAIRS)
def test_the_wrong_kernel_of_a_pair_has_its_fault_and_the_right_one_none(project, name):
    right = simulate(project, local_memory.source(name), n=576)
    assert (right.fault, right.stopped, right.instructions > 0) == (None, "", True)
    assert simulate(project, local_memory.source(name), "-DFAULTY", n=576).fault.reason == PAIRS[name][0]


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_that_looks_racy_has_no_fault(project, name):
    verdict = simulate(project, local_memory.source(name))
    assert (verdict.fault, verdict.stopped) == (None, "")


def test_a_race_names_both_lines_also_in_a_header_and_in_opencl_3(project):
    project.write("put.h", "void put(__local float* to, float v) {\n    to[get_local_id(0)] = v;\n}")
    text = '#include "put.h"' + local_memory.with_body("put(s, x[t]);\nJOIN(s)")
    lines = "\n".join(simulate(project, text, "-cl-std=CL3.0").fault.lines)
    assert "writes it at put.h:2: to[get_local_id(0)] = v;" in lines
    assert f"work-item (0,0,0) reads it at sum.cl:{text.count(chr(10)) - 1}: JOIN(s)" in lines


# Each makes `at` 0 in every work-item, but only from the right values. Any other is outside `s`, or races.
FROM_SUB_GROUPS = [
    "sub_group_reduce_add(lane) - 120",
    "sub_group_reduce_max(-1.0f - lane) + 1 + sub_group_reduce_min(t + 3u) - 3 - 16 * get_sub_group_id()",
    "sub_group_scan_exclusive_add(2) - 2 * lane + sub_group_scan_inclusive_max(t) - t",
    "sub_group_broadcast(sub_group_shuffle_xor(t, 1), 4) - (t - lane + 5) + sub_group_any(lane == 9) - 1",
]


@pytest.mark.parametrize("zero", FROM_SUB_GROUPS)
def test_sub_group_functions_give_the_right_values_and_order_nothing(project, zero):
    def verdict(*options):
        body = f"const int lane = get_sub_group_local_id(); s[t] = x[t]; RIGHT(SYNC;) const int at = {zero};"
        text = local_memory.with_body(f"{body} work[t] = s[(t ^ 1) + 64 * at];")
        return simulate(project, text, *options, sub_groups=SubGroups(16, ("cl_khr_subgroups",)))

    right = verdict()
    assert (right.fault, right.stopped, right.instructions > 0) == (None, "", True)
    assert verdict("-DFAULTY").fault.reason == "race"


@pytest.mark.parametrize(
    "body",
    [
        "s[t] = t; sub_group_barrier(CLK_LOCAL_MEM_FENCE); work[t] = s[t ^ 1];",
        "for (int i = 0; i < 17; i++) sum = sub_group_broadcast(sum, 0) + 1; s[0] = sum + t;",
    ],
)
def test_sub_groups_that_cannot_be_followed_give_no_verdict(project, body):
    verdict = simulate(project, local_memory.with_body(body), sub_groups=SubGroups(16, ()))
    assert (verdict.fault, verdict.cannot_run) == (None, True)


def test_a_fault_that_is_ignored_hides_no_other(project):
    text = local_memory.with_body("s[t] = x[t]; work[t] = s[63 - t]; SYNC; work[t] += dynamic[t + 1];")
    assert [simulate(project, text, ignored=each).fault.reason for each in ([], ["race"])] == ["race", "out-of-bounds"]


@pytest.mark.parametrize(
    ("body", "why", "ran_in_part"),
    [
        ("sum = no_such_name;", "cannot build sum.cl (use of undeclared identifier 'no_such_name')", False),
        ("float elsewhere(void); y[0] = elsewhere();", "cannot run sum (Undefined external function", False),
        ("while (!atomic_or(work, 0)) {}", "sum takes too long in Oclgrind", True),
        ("s[(int)x[n + t]] = 1; SYNC; JOIN(s)", "reaches past the global memory", True),
    ],
)
def test_a_launch_that_cannot_finish_says_why_and_has_no_fault(project, body, why, ran_in_part):
    verdict = simulate(project, local_memory.with_body(body), seconds=0.1)
    assert (verdict.fault, why in verdict.stopped, verdict.ran_in_part) == (None, True, ran_in_part), verdict


@pytest.mark.parametrize(("read", "reason"), [("vload4(0, x + n - 1).x", None), ("x[n]", "out-of-bounds")])
def test_a_read_must_start_within_its_buffer(project, read, reason):
    verdict = simulate(project, local_memory.with_body(f"work[t] = {read};"), padding=0, checks_reads=True)
    assert (verdict.fault and verdict.fault.reason, verdict.stopped) == (reason, "")


def test_a_race_before_the_time_runs_out_still_counts(project):
    body = "s[t] = x[t]; y[0] = s[63 - t] > 2; SYNC; while (!atomic_or(work, 0)) {}"
    assert simulate(project, local_memory.with_body(body), seconds=0.1).fault.reason == "race"


@pytest.mark.nightly
def test_the_process_starts_again_after_its_death_and_without_the_users_settings(project, monkeypatch):
    simulator._server()._process.kill()
    assert simulate(project, local_memory.source("same_value_written")).cannot_run
    monkeypatch.setenv("OCLGRIND_LOG", str(project.path / "log"))
    assert simulate(project, local_memory.source("reused"), "-DFAULTY").fault.reason == "race"
