"""Each kernel of this folder's CUDA files, as right_NAME and as wrong_NAME. They need a Hopper GPU."""

import kernelgate as kg
from kernelgate import references as ref

ROW_SUM = ref.row_sum(dtype="f32")
SHAPES = {"served": [{"rows": 4, "n": 1024}], "dims": {"n": kg.dim(tile=128, step=4)}}


def pair(name, launcher, source="races.cu", versions=("right", "wrong"), flags=(), **more):
    for version in versions:
        options = [f"-DRIGHT={int(version != 'wrong')}", "-arch=sm_90a", *flags]
        kg.kernel(ROW_SUM, name=f"{version}_{name}", source=source, options=options, **SHAPES | more)(launcher)


def declare(name, threads=128, parts=1, shared=0, first="", then="", versions=("right", "wrong"), **attributes):
    def launch(image, scratch, x, y, rows, n):
        arguments = (x, y, scratch(1024 * rows), scratch(4 * rows), n)
        if first:
            image[first][(parts, rows), threads](*arguments)
        image[name][(parts, rows), threads, shared](*arguments, **attributes)
        if then:
            image[then][(1, rows), 1](*arguments)

    pair(f"{name}_after_{first}" if attributes.get("dependent") else name, launch, versions=versions)


for each in ("slots_reused", "tile_reused_in_loop", "counters_cleared", "reused_in_a_function"):
    declare(each)
for each in ("reused_around_an_mbarrier", "warp_tile_reused", "past_a_static_array", "bulk_store"):
    declare(each)
for each in ("one_copy_too_many_pending", "group_copy", "copy_with_an_mbarrier", "pipeline"):
    declare(each)
for each in ("ticket", "ticket_of_block_scope", "fence_behind_ticket", "ticket_before_barrier", "turns"):
    declare(each, parts=4, first="clear")
for each in ("parts_with_trigger", "parts_with_last_trigger", "parts_without_trigger"):
    declare("dependent", parts=4, first=each, dependent=True)
for each in ("past_an_array_in_a_function", "before_swapped_buffers", "past_an_operand"):
    declare(each)
for each in ("result_of_every_thread", "lane_outside_its_mask", "past_a_private_array"):
    declare(each)
for each in ("halves_with_masks", "private_array_as_vectors"):
    declare(each, versions=["right"])
declare("specialised", 384)
declare("matrix_tile_reused")
declare("fence_before_barrier", parts=4, first="clear")
declare("parts_in_rounds", parts=4, first="clear")
declare("ticket_for_vectors", parts=4, first="clear")
declare("ticket_behind_an_atomic", parts=4, first="clear_both")
declare("halves_race", 256)
declare("warp_tail", 64)
declare("lane_broadcast", 32)
declare("active_lanes", 32)
declare("cleared_by_first_block", parts=4, first="clear", then="from_fixed")
declare("grid_not_awaited", parts=4, cooperative=True)
declare("ticket_in_a_variable", parts=4)
declare("cluster", parts=4)
declare("past_the_launchs_size", shared=500)


def primitives(lib, x, y, rows, n, stream):
    lib.primitives(x, y, rows, n, stream)


def reduce(lib, x, y, rows, n, stream):
    lib.reduce(x, y, rows, n, stream)


def look_back(lib, scratch, x, y, rows, n, stream):
    lib.look_back(x, y, scratch(16 * rows * n + (1 << 20)), rows, n, stream)


pair("cub_primitives", primitives, "cub.cu", ["right"])
pair("cub_reduce", reduce, "cub.cu", setup=lambda lib: lib.set_up())
pair("cub_look_back", look_back, "cub.cu", ["right"], served=[{"rows": 16, "n": 16384}])


def row_sum(lib, x, y, rows, n, stream):
    lib.row_sum(x, y, rows, n, stream)


pair("linked", row_sum, ["linked.cu", "linked_part.cu"], flags=["-rdc=true"])
pair("namesake", row_sum, ["namesake_other.cu", "namesake.cu"])
pair("namesake", row_sum, ["namesake_other.cu", "namesake.cu"], ["unproven"], ["-DALONE"])


def replay(lib, x, y, rows, n, stream):
    lib.replay(x, y, rows, n, stream)


pair("graph", replay, "graph.cu")
