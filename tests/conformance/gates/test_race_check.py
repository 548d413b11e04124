"""Gate 2's check of local memory: its shapes, its groups, its controls, and what it says where it cannot run."""

import pytest

from kernelgate._gates.repeat import gate, oclgrind_shapes
from kernelgate._judge.request import Request
from kernelgate._run.controls import controls_for
from kernelgate.runners._api.device import Geometry, Resources, Traced
from kernelgate.runners._oclgrind import simulator

from support.kernels import local_memory
from support.sources import SUM, lines, row_sum


@pytest.fixture(autouse=True)
def few_other_launches(monkeypatch):
    """The rest of gate 2 would compile each kernel again, and might find its fault first."""
    monkeypatch.setattr("kernelgate._launch.image_harness.reordering_for", lambda *arguments: None)
    monkeypatch.setattr(gate._Repeats, "_conditions", lambda *arguments, **options: [])
    monkeypatch.setattr(gate._Repeats, "check_order", lambda *arguments: None)


def declare(project, name, more=""):
    project.write("sum.cl", local_memory.source(name))
    return project.declare(f"""
        @kg.kernel(ref.row_sum(dtype="f32"), source="sum.cl", served=[{{"rows": 4, "n": 1000}}],
                   dims={{"n": kg.dim(tile=64)}}, options=["-DFAULTY"], {more})
        def summed(image, scratch, x, y, rows, n):
            image.sum[rows, 64, 256](x, y, scratch(256 * rows), n)
    """)


def test_a_loop_whose_step_is_longer_than_the_tile_repeats(project):
    result = project.check(declare(project, "reused_in_a_loop_of_long_steps"), 2)
    assert result["reasons"] == ["race"]
    assert "at rows=3 n=1000, Oclgrind saw this in sum" in lines(result)


def test_a_full_tile_is_tried_and_a_known_fault_is_stale_only_where_it_was_ruled_out(project, monkeypatch):
    kernel = declare(
        project, "read_past_dynamic_at_a_full_tile", 'known=[kg.known(2, "out-of-bounds"), kg.known(2, "race")]'
    )
    result = project.check(kernel, 2)
    assert result["reasons"] == ["stale-known", "out-of-bounds"]
    assert "the known finding race no longer occurs" in lines(result)
    assert "at rows=1 n=64" in lines(result)

    monkeypatch.setattr(simulator, "PACKAGE", "not_installed")
    result = project.check(kernel, 2)
    assert (result["outcome"], result["figures"]["race_check"]) == ("pass", "not run")
    assert "local memory not checked for races, since Oclgrind is not installed; run: pip install" in result["detail"]


@pytest.mark.parametrize("options", [[], ["-DFAULTY"]])
def test_a_ticket_is_no_race_and_the_last_groups_own_work_is_checked(project, options):
    project.write("sum.cl", local_memory.TICKET)
    kernel = project.declare(f"""
        @kg.kernel(ref.row_sum(dtype="f32"), source="sum.cl", served=[{{"rows": 3, "n": 100}}], options={options})
        def summed(image, scratch, x, y, rows, n):
            tickets = scratch(4 * rows)
            image.clear[rows, 1](tickets)
            image.sum[(4, rows), 16](x, y, scratch(16 * rows), tickets, n)
    """)
    # Without its barrier, the kernel also reads parts that are not yet there.
    kernel.known = [] if not options else project.declare(row_sum(more='known=[kg.known(2, "unrepeatable")]')).known
    result = project.check(kernel, 2)
    assert (result["figures"]["race_check"], "race" in result["reasons"]) == ("complete", bool(options))
    assert options or result["outcome"] == "pass"


TURNS = """
__kernel void clear(__global int* turn) { *turn = 0; }
__kernel void sum(__global const float* x, __global volatile float* y, __global int* turn) {
    const int part = get_group_id(0);
    while (atomic_or(turn, 0) != part) {}
    *y = (part ? *y : 0) + x[part];
    FENCE;
    atomic_inc(turn);
}
"""


@pytest.mark.parametrize(
    ("fence", "reasons"),
    [("mem_fence(CLK_GLOBAL_MEM_FENCE)", []), ("barrier(CLK_GLOBAL_MEM_FENCE)", []), ("", ["race"])],
)
def test_a_result_for_another_group_needs_a_fence_even_with_no_local_memory(project, fence, reasons):
    project.write("sum.cl", f"#if 0\nmem_fence(CLK_GLOBAL_MEM_FENCE);\n#endif\n#define FENCE {fence}{TURNS}")
    kernel = project.declare("""
        @kg.kernel(ref.row_sum(dtype="f32"), source="sum.cl", served=[{"rows": 1, "n": 2}])
        def summed(image, scratch, x, y):
            image.clear[1, 1](turn := scratch(4))
            image.sum[2, 1](x, y, turn)
    """)
    result = project.check(kernel, 2)
    assert (result["reasons"], result["figures"]["race_check"]) == (reasons, "complete")
    assert ("a group writes it at sum.cl:9" in lines(result)) == bool(reasons)
    planned = {fault.name for _, fault in controls_for(kernel, Request("gate2", "opencl"), ())}
    assert "ticket_with_no_fence" in planned


def test_a_kernel_that_oclgrind_cannot_build_passes_and_says_so(project):
    project.write("sum.cl", "#ifdef __SPIR__\n#error not here\n#endif" + local_memory.source("reused"))
    result = project.check(project.declare(row_sum(launch="image.sum[rows, 64, 256](x, y, None, n)")), 2)
    assert (result["outcome"], result["figures"]["race_check"]) == ("pass", "not run")
    assert "local memory not checked for races, since Oclgrind cannot build sum.cl (not here)" in result["detail"]


def test_the_controls_go_only_with_local_memory_and_oclgrind(project, monkeypatch):
    def planned(text, **request):
        project.write("sum.cl", text)
        controls = controls_for(project.declare(row_sum()), Request("gate2", "opencl", **request), ())
        return {fault.name for baseline, fault in controls if baseline.kernel.name == "tiled_sum"}

    with_local = local_memory.source("reused")
    assert planned(with_local) == {
        "local_tile_reused",
        "read_past_local_memory",
        "read_past_a_private_array",
        "read_into_padding",
    }
    assert planned(SUM) == planned(with_local, sanitized=True) == set()
    monkeypatch.setattr(simulator, "PACKAGE", "not_installed")
    assert planned(with_local) == set()


class ModelRuns:
    """A launcher with at most 128 groups, and another function for long rows."""

    def __init__(self):
        self.shapes = []

    def launches(self, shape):
        geometry = Geometry((min(shape["rows"], 128), 1, 1), (64, 1, 1), 256)
        return [Traced("long" if shape["n"] > 1 << 18 else "short", geometry, Resources(64, 0, 0))]

    def share(self, launch, is_modest):
        return min(1, 2 / launch.geometry.groups[0])

    def run(self, shape, is_modest):
        self.shapes.append(shape)
        return int(20 * shape["rows"] * shape["n"] * self.share(self.launches(shape)[0], is_modest))


def test_groups_come_to_loop_over_the_batch_and_each_function_runs(project):
    project.write("sum.cl", SUM)
    served = '[{"rows": 4096, "n": 4096}, {"rows": 4, "n": 1 << 19}]'
    kernel = project.declare(
        f'kg.kernel(ref.row_sum(dtype="f32"), source="sum.cl", served={served}, name="k")(lambda image, x, y: 0)'
    )
    oclgrind_shapes.run_all(kernel, runs := ModelRuns())
    assert any(shape["n"] == 1 << 19 for shape in runs.shapes)
    kernel.served = kernel.served[:1]
    oclgrind_shapes.run_all(kernel, runs := ModelRuns())
    assert any(shape["rows"] > 128 for shape in runs.shapes)
    assert len(runs.shapes) <= 5
