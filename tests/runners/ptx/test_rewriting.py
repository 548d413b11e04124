"""What the rewriting of PTX puts where, and that ptxas takes the result."""

import re

import pytest

from kernelgate.runners._compilers import cuda, nvrtc, ptxas
from kernelgate.runners._drivers.cuda.scheduler import support_ptx
from kernelgate.runners._images.reading import codes, usages
from kernelgate.runners._ptx import modules, reading, rewriting
from kernelgate.runners._ptx.rewriting import Written
from kernelgate.runners._ptx.schedules import Checked, Late
from kernelgate.runners._sources.sources import Source

from support.paths import ROOT
from support.tools import need

DECLARATIONS = """
.shared .align 16 .b8 tile[512];
.shared .f32 other[4][2];
.extern .shared .align 16 .b8 dynamic[];
.global .u32 ticket;
.const .f32 scale;
"""
EVERY_ARRAY = ["%dynamic_smem_size", "32", "512"]


def module(body, declarations=DECLARATIONS):
    registers = ".reg .pred %p<4>; .reg .b32 %r<9>; .reg .b64 %rd<9>;"
    return f".version 8.0\n.target sm_90\n.address_size 64\n{declarations}\n.entry k() {{ {registers} {body} ret; }}"


def rewritten(body, **options):
    return rewriting.rewritten(module(body), "k", "", 32, **options)


def sites(body, late):
    return [site.what for site in rewritten(body).sites if late in site.late]


def checked_sizes(body):
    return re.findall(r"mov\.u32 %kg_size, (\S+);", rewritten(body).text)


def checks_once_assembled(instruction, tmp_path):
    need("ptxas")
    result = rewriting.rewritten(module(instruction), "k", support_ptx(cache := tmp_path.parent / "ptx"), 32)
    assert ptxas.assemble(result.text, "k", "sm_90", cache).startswith(b"\x7fELF")
    return [site.checked for site in result.sites]


def test_statements_are_read_with_their_guards_operands_and_lines():
    body = """{ .loc 1 7 2
        .loc 2 30 1, function_name $L__info_string0, inlined_at 1 7 2
        { WAIT: @!%p1 ld.shared::cta.v2.b32 { %r1, %r2 }, [ %r3 + -8 ]; } }"""
    _, label, load, _ = reading.statements(body, {"1": "/src/k.cu", "2": "util.cuh"})
    assert (label.is_label, load.guard, load.space, load.nbytes) == (True, "!%p1", "shared::cta", 8)
    assert (load.operands[0], reading.base_and_offset(load.addresses[0])) == ("{ %r1, %r2 }", ("%r3", "-8"))
    assert list(map(str, load.lines)) == ["util.cuh:30", "k.cu:7"]


@pytest.mark.parametrize(
    ("instruction", "pauses"),
    [
        ("bar.sync 0;", 1),
        ("@%p1 barrier.cta.red.popc.aligned.u32 %r1, 0, %p2;", 1),
        ("barrier.cluster.wait;", 1),
        ("mbarrier.try_wait.parity.shared.b64 %p1, [%r1], 0;", 1),
        ("mbarrier.arrive.shared.b64 _, [%r1];", 1),
        ("bar.warp.sync -1;", 0),
    ],
)
def test_warps_pause_at_the_start_and_wherever_they_meet(instruction, pauses):
    assert len(sites(instruction, Late.WARPS)) == 1 + pauses


def test_lanes_pause_once_after_each_place_where_they_may_meet_and_never_in_triton():
    body = "ld.shared.b32 %r1, [%r2]; st.shared.b32 [%r2], %r1; bar.warp.sync -1; st.b32 [%rd1], %r1;"
    assert len(sites(body, Late.LANES)) == 2
    assert sites("ld.global.b32 %r1, [%rd1];", Late.LANES) == []
    assert Late.LANES not in rewritten(body, written=Written.BY_GROUP).late


@pytest.mark.parametrize(
    ("instruction", "publishes"),
    [
        ("membar.gl;", True),
        ("fence.acq_rel.cluster;", True),
        ("st.release.gpu.global.b32 [%rd2], 1;", True),
        ("atom.global.gpu.acq_rel.add.u32 %r1, [%rd2], 1;", True),
        ("barrier.cluster.arrive;", True),
        ("membar.cta;", False),
        ("bar.sync 0;", False),
        ("atom.global.add.u32 %r1, [%rd2], 1;", False),
        ("atom.acq_rel.cta.global.add.u32 %r1, [%rd2], 1;", False),
    ],
)
def test_only_a_fence_or_a_release_beyond_the_group_publishes_its_stores(instruction, publishes):
    text = rewritten(f"st.volatile.global.b32 [%rd1], %r1; {instruction}").text
    assert ("kernelgate_before_store" in text, "kernelgate_before_fence" in text) == (True, publishes)


@pytest.mark.parametrize(
    ("between", "signal", "is_held"),
    [
        ("add.s64 %rd2, %rd3, 4;", "atom.global.inc.u32 %r3, [%rd2], 9;", True),
        ("", "st.volatile.global.u32 [%rd2], 1;", True),
        ("", "atom.acq_rel.gpu.global.inc.u32 %r3, [%rd2], 9;", False),
        ("membar.gl;", "atom.global.inc.u32 %r3, [%rd2], 9;", False),
        ("again:", "atom.global.inc.u32 %r3, [%rd2], 9;", False),
        ("add.s64 %rd1, %rd1, 4;", "atom.global.inc.u32 %r3, [%rd1], 9;", False),
        ("", "atom.global.add.u32 %r3, [%rd2], %r1;", False),
    ],
)
def test_an_atomic_is_held_behind_a_signal_only_if_nothing_orders_them(between, signal, is_held):
    found = sites(f"atom.global.max.s32 %r1, [%rd1], %r2; {between} {signal}", Late.STORES)
    assert ("of the atomic" in found) == is_held


@pytest.mark.parametrize(
    ("index", "barrier", "is_by_thread", "is_held"),
    [
        ("%ctaid.x", "bar.sync 0;", False, True),
        ("%tid.x", "bar.sync 0;", False, False),
        ("%ctaid.x", "bar.sync 0, 128;", False, False),
        ("%ctaid.x", "bar.sync 0;", True, False),
    ],
)
def test_in_triton_it_is_held_across_a_barrier_if_the_signal_has_one_address(index, barrier, is_by_thread, is_held):
    body = f"mov.u32 %r4, {index}; mad.wide.u32 %rd2, %r4, 4, %rd3; red.global.add.u32 [%rd1], %r2; {barrier}"
    result = rewritten(
        f"{body} atom.global.inc.u32 %r3, [%rd2], 9; st.b32 [%rd4], %r3;",
        written=Written.BY_THREAD if is_by_thread else Written.BY_GROUP,
    )
    assert any(site.what == "of the atomic" for site in result.sites) == is_held
    assert result.text.count("bar.sync") == 1 + is_held


def test_the_next_launch_starts_early_only_once_the_one_in_front_has_ended():
    text = rewritten("bar.sync 0; griddepcontrol.wait; bar.sync 0;").text
    assert re.findall(r"griddepcontrol\.(\w+)", text) == ["wait", "launch_dependents"]


def test_stores_are_left_alone_where_no_group_can_signal_to_another():
    assert sites("st.global.b32 [%rd1], %r1; atom.shared.add.u32 %r1, [%r2], 1;", Late.STORES) == []


@pytest.mark.parametrize(
    ("address", "sizes"),
    [
        ("mov.u32 %r1, tile; mad.lo.s32 %r2, %r3, 4, %r1;", ["512"]),
        ("mov.u32 %r1, other; add.s32 %r2, %r3, %r1;", ["32"]),
        ("mov.u32 %r1, dynamic; add.s32 %r3, %r1, 1023; and.b32 %r2, %r3, -1024;", ["%dynamic_smem_size"]),
        # Either array may be meant.
        ("mov.u32 %r1, tile; mov.u32 %r3, other; selp.b32 %r2, %r1, %r3, %p1;", ["32", "512"]),
        ("mov.u32 %r1, tile; ld.global.b32 %r3, [%rd1]; selp.b32 %r2, %r1, %r3, %p1;", EVERY_ARRAY),
        ("mov.u32 %r2, tile; @%p1 ld.global.b32 %r2, [%rd1];", EVERY_ARRAY),
        # These are no pointers into `tile`.
        ("mov.u32 %r1, tile; and.b32 %r3, %r1, 15; ld.global.b32 %r4, [%rd1]; add.s32 %r2, %r3, %r4;", EVERY_ARRAY),
        ("mov.u32 %r1, tile; add.s32 %r3, %r1, 64; sub.s32 %r4, %r3, %r1; add.s32 %r2, %r4, %r5;", EVERY_ARRAY),
    ],
)
def test_an_access_is_checked_against_each_array_that_may_be_meant(address, sizes):
    assert checked_sizes(f"mov.u32 %r7, other; mov.u32 %r7, dynamic; {address} st.shared.b32 [%r2], %r8;") == sizes


def test_a_generic_access_in_a_function_is_checked_against_its_callers_arrays(tmp_path):
    need("ptxas")
    function = ".func f(.reg .b64 %at) { st.b32 [%at+4], 1; ret; }"
    text = module(".shared .b8 own[96]; cvta.shared.u64 %rd1, own; call f, (%rd1);", function)
    result = rewriting.rewritten(text, "k", support_ptx(cache := tmp_path.parent / "ptx"), 32)
    assert re.findall(r"mov\.u32 %kg_size, (\S+);", result.text) == ["96"]
    assert ptxas.assemble(result.text, "k", "sm_90", cache).startswith(b"\x7fELF")


def test_an_uncertain_access_is_left_alone_where_memory_has_no_name():
    assert checked_sizes("mov.u32 %r2, %reserved_smem_offset_1; mov.u32 %r1, tile; st.shared.b32 [%r2], %r1;") == []


@pytest.mark.parametrize(
    ("instruction", "is_checked"),
    [
        ("@!%p1 ld.global.nc.v2.b32 {%r1, %r2}, [%rd1+8];", True),
        ("ld.b32 %r1, [%rd1];", True),
        ("cp.async.cg.shared.global [%r1], [%rd1], 16, %r2;", True),
        ("cp.async.ca.shared.global [%r1], [%rd1], 4, %p1;", True),
        ("wmma.load.b.sync.aligned.col.m16n16k16.global.s8 {%r1, %r2}, [%rd1], %r3;", True),
        ("wmma.load.b.sync.aligned.col.m16n16k16.shared.s8 {%r1, %r2}, [%r4], %r3;", False),
        ("ld.const.f32 %r1, [scale];", False),
        ("prefetch.global.L2 [%rd1];", False),
    ],
)
def test_each_load_from_global_memory_is_checked(tmp_path, instruction, is_checked):
    assert (Checked.OPERAND in checks_once_assembled(instruction, tmp_path)) == is_checked


@pytest.mark.parametrize(
    ("instruction", "is_checked"),
    [
        ("shfl.sync.bfly.b32 %r1|%p1, %r2, 1, 31, %r3;", True),
        ("@%p1 vote.sync.ballot.b32 %r1, %p2, -2;", True),
        ("bar.warp.sync 0xffff;", True),
        ("shfl.sync.bfly.b32 %r1, %r2, 1, 31, -1;", False),
        ("bar.sync 1, 64;", False),
    ],
)
def test_a_mask_is_checked_unless_it_names_every_lane(tmp_path, instruction, is_checked):
    assert (Checked.MASK in checks_once_assembled(instruction, tmp_path)) == is_checked


PRIVATE = """extern "C" __global__ void k(float* x, int n) {
    float first[5], second[3];
    for (int i = 0; i < 5; i++) first[i] = x[i];
    for (int i = 0; i < 3; i++) second[i] = x[5 + i];
    for (int i = 0; i < 3; i++) x[i] = first[i + 2] * second[i] + (n ? x : first)[n];
}"""


@pytest.mark.parametrize("release", [(12, 8), (13, 0)])
def test_an_unoptimised_build_checks_each_private_array_against_its_own_size(tmp_path, monkeypatch, release):
    need("ptxas")
    cache, source = tmp_path.parent / "ptx", Source(tmp_path / "k.cu", (), tmp_path)
    source.path.write_text(PRIVATE)
    support_ptx(cache)
    monkeypatch.setattr(nvrtc, "release", lambda: release)
    (ptx,) = cuda.unoptimised_ptx(source, "sm_90", cache)
    result = rewriting.rewritten(ptx, "k", support_ptx(cache), 32, Written.UNOPTIMISED)
    sizes = re.findall(r"mov\.u32 %kg_size, (\S+);", result.text)
    checks = {(site.what, site.lines[0].number, size) for site, size in zip(result.sites, sizes, strict=True)}
    # A pointer that may be to `x` is left alone.
    assert checks == {("writes", 3, "20"), ("writes", 4, "12"), ("reads", 5, "20"), ("reads", 5, "12")}
    assert ptxas.assemble(result.text, "k", "sm_90", cache).startswith(b"\x7fELF")


def test_an_unoptimised_build_takes_vectors_from_arrays_that_are_not_aligned_for_them():
    body = ".shared .align 4 .b8 own[32]; ld.local.v4.b32 {%r1, %r2, %r3, %r4}, [%rd1]; st.global.b32 [%rd2], %r1;"
    text = rewritten(body, written=Written.UNOPTIMISED).text
    assert (text.count("kernelgate_copy_bytes"), ".shared .align 16 .b8 own[32]" in text) == (1, True)


def test_warps_pause_again_only_before_a_store_that_follows_a_read_of_shared_memory():
    read, store = "ld.shared.b32 %r1, [%r2];", "st.global.b32 [%rd1], %r1;"
    assert [len(sites(body, Late.RESULTS)) for body in (store + read, read + store + store)] == [0, 1]


@pytest.mark.parametrize(
    ("matrix", "steps"),
    [
        ("a.sync.aligned.row.m32n8k16.f16", [31 * 2]),
        ("a.sync.aligned.col.m32n8k16.bf16", [15 * 2]),
        ("b.sync.aligned.col.m32n8k16.s8", [7]),
        ("b.sync.aligned.row.m16n16k8.tf32", [7 * 4]),
        ("c.sync.aligned.col.m32n8k16.f32", [7 * 4]),
        ("a.sync.aligned.row.m8n8k32.s4", []),
    ],
)
def test_a_matrix_load_is_checked_at_its_last_row_too(matrix, steps):
    text = rewritten(f"wmma.load.{matrix} {{%r1}}, [%rd1], %r3;").text
    assert [int(each) for each in re.findall(r"mul\.wide\.s32 \S+ \S+ (\d+);", text)] == steps


def test_of_accesses_at_offsets_from_one_address_the_outer_two_are_checked():
    loads = "".join(f"ld.shared.b32 %r2, [%r1+{offset}];" for offset in (4, 12, 0, 8))
    assert len(checked_sizes(f"mov.u32 %r1, tile; {loads}")) == 2
    assert len(checked_sizes(f"mov.u32 %r1, tile; {loads} add.s32 %r1, %r1, 16; {loads}")) == 4


def test_a_bulk_load_is_kept_only_if_no_other_group_may_wait_for_it():
    load = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r1], [%rd1], 16, [%r2];"
    assert sites(load, Late.COPIES) == ["of the copy"]
    assert sites(f"mapa.shared::cluster.u32 %r2, %r2, 1; {load}", Late.COPIES) == []


def test_only_the_variables_that_a_kernel_uses_are_kept_and_shared():
    result = rewritten("atom.global.inc.u32 %r1, [ticket], 3;")
    assert (result.variables, result.constants) == (["ticket"], [])
    assert "atom.global.inc.u32 %r1, [%kg_variable0], 3;" in result.text


def test_a_kernel_that_moves_registers_between_its_warps_still_assembles(tmp_path):
    need("ptxas")
    body = "@%p1 bra more; setmaxnreg.dec.sync.aligned.u32 24; bar.sync 1; ret; "
    body += "more: setmaxnreg.inc.sync.aligned.u32 240; bar.sync 1;"
    cache = tmp_path.parent / "ptx"
    text = rewriting.rewritten(module(body).replace("sm_90", "sm_90a"), "k", support_ptx(cache), 168).text
    assert "setmaxnreg" not in text
    assert ptxas.assemble(text, "k", "sm_90", cache).startswith(b"\x7fELF")


def test_two_kernels_of_one_name_are_told_apart_only_by_what_was_loaded_with_them():
    first, second = module("bar.sync 0;"), module("bar.sync 1;")
    assert (modules.module_with("k", [first, first]), modules.module_with("other", [first])) == (first, None)
    with pytest.raises(ValueError, match="several"):
        modules.module_with("k", [first, second], ["k"])
    second += ".entry other() { ret; }"
    assert [modules.module_with("k", [first, second], each) for each in (["k"], ["other", "k"])] == [first, second]


LINKED = {
    "kernel.cu": """__device__ float total(float*); extern __device__ int calls;
        extern "C" __global__ void k(float* x) { printf("kernel %d", calls); *x = total(x); }""",
    "total.cu": """__device__ int calls; __device__ float twice(float);
        __device__ float total(float* x) {
            __shared__ float tile[64];
            printf("total"), tile[threadIdx.x] = twice(*x), __syncthreads();
            return tile[1];
        }""",
    "twice.cu": "extern __device__ int calls; __device__ float twice(float x) { calls++; return 2 * x; }",
}


def test_relocatable_code_is_linked_before_it_is_rewritten(tmp_path):
    need("ptxas")
    cache, texts = tmp_path.parent / "ptx", []
    for name, code in LINKED.items():
        (tmp_path / name).write_text(code)
        source = Source(tmp_path / name, ("-arch=compute_90", "-rdc=true", "--generate-line-info"), tmp_path)
        texts.append(nvrtc.compile_source(source, "sm_90", cache).ptx)
    whole = rewriting.rewritten(texts[0], "k", support_ptx(cache), 32, others=texts)
    assert (whole.unresolved, whole.variables) == ([], ["calls"])
    assert [str(site.lines[0]) for site in whole.sites if site.what == "after the barrier"] == ["total.cu:4"]
    assert ptxas.assemble(whole.text, "k", "sm_90", cache).startswith(b"\x7fELF")
    assert rewriting.rewritten(texts[0], "k", "", 32, others=texts[:2]).unresolved == ["_Z5twicef"]


@pytest.mark.parametrize(
    ("file", "target", "names"),
    [
        ("controls/_gates/schedules.cu", "sm_75", ["hand_over"]),
        ("controls/_gates/schedules.cu", "sm_90", ["copy_small", "copy_bulk", "produce"]),
        ("examples/tma_wgmma/tma_wgmma.cu", "sm_90a", ["linear"]),
    ],
)
def test_ptxas_takes_a_rewritten_kernel_with_no_more_registers_or_shared_memory(tmp_path, file, target, names):
    need("ptxas")
    cache = tmp_path.parent / "ptx"
    program = nvrtc.compile_source(Source(ROOT / file, (), ROOT), target, cache)
    first = {usage.name: usage for usage in usages(next(codes(program.data)))}
    for name in names:
        text = rewriting.rewritten(program.ptx, name, support_ptx(cache), first[name].registers).text
        (second,) = usages(next(codes(ptxas.assemble(text, name, target, cache))))
        assert second.registers <= max(32, first[name].registers + -first[name].registers % 8)
        assert second.shared_bytes == first[name].shared_bytes
