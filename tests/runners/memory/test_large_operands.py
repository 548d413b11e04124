"""Large operands are expanded, checked and compared on their device."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate._gates.repeat import batch_invariance, gate
from kernelgate._gates.sweep import Sweep
from kernelgate._inputs import pattern_sets
from kernelgate._judge.check import CheckContext
from kernelgate._judge.schedule import one_case
from kernelgate._launch.buffers import Buffers, Layout
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._launch.image_harness import ImageHarness
from kernelgate._launch.launches import Conditions
from kernelgate._launch.outputs import StoredRows
from kernelgate._launch.torch_harness import TorchHarness
from kernelgate.runners._api.device import Placement
from kernelgate.runners._api.rows import HostRows
from kernelgate.runners._memory.gathered import GatheredInput
from kernelgate.runners._memory.guarded import HUGE, GuardedBuffer
from kernelgate.runners._registry import open_device

from support.projects import checker

# The second and the fourth are the CPU, with the memory that they would have on a GPU.
PLACES = ["pyopencl opencl", "pyopencl opencl apart", "torch cpu", "torch cpu apart", "cuda-python cuda", "torch cuda"]
WIDTH = 777

BODY = """{
    for (int i = 0; i < n; i++) y[ROW * n + i] = x[ROW * n + i] * (FAULT == 1 && ROW == 700 && i == 776 ? 3 : 2);
    if (FAULT == 2 && ROW == 699) x[ROW * n + 5] = 1e30f;
    if (FAULT == 3 && ROW == 700) y[ROW * n + 1] = kept;
}"""
PARAMETERS = "(GLOBAL float* x, GLOBAL float* y, int n, int FAULT, float kept)"
DECLARATION = """
import itertools
turns = itertools.count()

@kg.op(x="rows n", out={{"y": "rows n"}})
def doubled(f, x):
    return x * 2 + 0 * f.max(x, "n")

declare = lambda **how: kg.kernel(doubled(dtype="f32"), served=[{{"rows": 701, "n": 777}}], **how)

@declare(source=["twice.cl", "twice.cu"])
def compiled(image, x, y, rows, n):
    image.twice[rows, 1](x, y, n, {fault}, next(turns))

@declare(framework="torch")
def returned(x, rows):
    y = x * 2
    if rows == 701:
        {in_torch}
    return y
"""
IN_TORCH = ["pass", "y[700, 776] *= 1.5", "x[699, 5] = 1e30", "y[700, 1] = next(turns)"]


@functools.cache
def opened(place):
    runner, backend, *apart = place.split()
    device = open_device(runner, backend)
    if apart:
        device.info = replace(device.info, has_unmapped_pages=False)
    return device


@pytest.fixture(params=PLACES, scope="module")
def device(request):
    if "cuda" in request.param and (why := checker().probe("cuda-python", "cuda").unavailable):
        pytest.skip(f"needs an NVIDIA GPU: {why}")
    return opened(request.param)


def trial_of(project, device, fault):
    project.write(
        "twice.cl", f"#define GLOBAL __global\n#define ROW get_group_id(0)\nkernel void twice{PARAMETERS}{BODY}"
    )
    project.write("twice.cu", f"#define GLOBAL\n#define ROW blockIdx.x\n__global__ void twice{PARAMETERS}{BODY}")
    compiled, returned = project.kernels(project.contract(DECLARATION.format(fault=fault, in_torch=IN_TORCH[fault])))
    if device.info.runner == "torch":
        return CheckContext(TorchHarness(returned, {}, device, Heartbeat()), seed=7)
    return CheckContext(ImageHarness(compiled, {}, device, Heartbeat()), seed=7)


def production_case(context):
    return one_case(context.kernel, context.kernel.served[0], pattern_sets.ordinary(context.kernel), 7)


def found(context):
    return [(each.reason, " ".join([each.summary, *each.lines])) for each in context.findings.values()]


@settings(max_examples=10)
@given(st.integers(1, 9), st.sampled_from([1, 6, 1024, 16_385, 40_000]), st.data())
def test_rows_are_copied_and_compared_as_numpy_would(device, count, row_bytes, data):
    unique_rows = np.random.default_rng(count).integers(256, size=(4, row_bytes), dtype=np.uint8)
    index = np.array(data.draw(st.lists(st.integers(0, 3), min_size=count, max_size=count)))
    block = device.allocate(count * row_bytes, Placement.GUARDED, 128, None)
    buffer, rows = GuardedBuffer(block, 0), device.rows(block, count)
    buffer.prepare(HUGE, 0)
    source = rows.holding(unique_rows)
    rows.fill(source, index)
    assert (np.array_equal(rows.read(), unique_rows[index]), buffer.guard_overwrite()) == (True, None)
    row, byte = (
        data.draw(st.integers(0, count - 1)),
        data.draw(st.sampled_from([0, row_bytes // 2, row_bytes - 1])),
    )
    block.write(row * row_bytes + byte, unique_rows[index[row], byte : byte + 1] ^ 0x80)
    assert np.flatnonzero(rows.unlike(source, index)).tolist() == [row]
    assert np.array_equal(source.taken(index).read(), unique_rows[index])


@pytest.mark.parametrize("first", [2, 2000], ids=["long rows", "one row"])
def test_an_operand_repeats_along_several_axes_and_one_odd_element_is_kept(device, first):
    rng = np.random.default_rng(first)
    entries = rng.random((2, 3, 4), np.float32)
    indices = [rng.integers(unique, size=size) for unique, size in ((2, first), (3, 6), (4, 90_000 // first))]
    whole = entries[np.ix_(*indices)]
    whole[-1, -1, -1] = 7
    layout = Layout.of(whole.shape, whole.dtype)
    given = GatheredInput(entries, indices[0], dict(enumerate(indices[1:], 1)))
    placed = Buffers(device).place("x", layout, given, HUGE, Placement.GUARDED, 128)
    placed.check(writable=False)
    placed.buffer.block.write(whole.nbytes - 4, np.float32([7]).view(np.uint8))
    stored, kept = placed.stored(layout), {}
    for axis in (2, 0, 1):
        kept[axis], stored = stored.distinct(axis, indices[axis])
    assert [int(kept[axis][-1]) for axis in range(3)] == [size - 1 for size in whole.shape]
    assert stored.array.size < 200
    assert np.array_equal(stored.array, whole[np.ix_(kept[0], kept[1], kept[2])])


@pytest.mark.parametrize(("nbytes", "filled"), [(0, 0), (7, 3), (4096, 4096), (70_001, 70_000)])
def test_a_buffer_is_loaded_with_poison_all_around_its_data(device, nbytes, filled):
    data, wanted = np.arange(filled).astype(np.uint8), HUGE.pattern(0, nbytes)
    wanted[:filled] = data
    buffers = Buffers(device)
    placed = buffers.place("scratch", Layout.of((nbytes,), data.dtype), data, HUGE, Placement.GUARDED, 128)
    buffers.send([placed])
    on_device = GuardedBuffer(placed.buffer.block, 0)
    on_device.poison_word = placed.buffer.poison_word
    assert (on_device.guard_overwrite(), on_device.contents().tobytes()) == (None, wanted.tobytes())
    placed.buffer.block.write(nbytes, np.zeros(1, np.uint8))
    buffers.fetch([placed])()
    assert placed.buffer.guard_overwrite() == "just past its end"


def test_a_right_output_is_judged_without_coming_to_the_host(project, device):
    context = trial_of(project, device, 0)
    stored = Sweep(context).check(production_case(context), Conditions(), counted=True).stored["y"]
    assert (found(context), type(stored), "array" in vars(stored)) == ([], StoredRows, False)


@pytest.mark.parametrize(
    ("fault", "reason", "words"),
    [(1, "wrong-value", "y[700,776] is"), (2, "input-changed", f"at element {699 * WIDTH + 5}")],
)
def test_one_wrong_element_is_found_and_named(project, device, fault, reason, words):
    context = trial_of(project, device, fault)
    Sweep(context).check(production_case(context), Conditions(), counted=True)
    assert [(why, words in text) for why, text in found(context)] == [(reason, True)]


def test_one_element_that_does_not_repeat_is_found(project, device):
    context = trial_of(project, device, 3)
    gate._Repeats(context).check(production_case(context))
    assert [(why, "y[700,1] is" in text) for why, text in found(context)] == [("unrepeatable", True)]


def test_a_late_copy_of_a_row_is_compared_with_its_first(project):
    context = trial_of(project, opened("pyopencl opencl apart"), 1)
    batch_invariance.check_batch_invariance(context)
    assert [why for why, _ in found(context)] == ["batch-variant"]


def test_a_comparison_that_sees_nothing_is_not_believed(project, monkeypatch):
    monkeypatch.setattr(HostRows, "unlike", lambda self, other, index: np.zeros(self.count, bool))
    context = trial_of(project, opened("torch cpu"), 1)
    with pytest.raises(RuntimeError, match="does not copy or compare rows rightly"):
        context.run(production_case(context), Conditions())


@pytest.mark.parametrize("nbytes", [0, 1, 7, 4096, (1 << 18) + 1])
def test_guards_and_poison_keep_their_phase_at_odd_sizes(device, nbytes):
    buffer = GuardedBuffer(device.allocate(nbytes, Placement.GUARDED, 128, None), 0)
    buffer.prepare(HUGE, 0)
    assert (buffer.guard_overwrite(), buffer.contents().tobytes()) == (None, HUGE.pattern(0, nbytes).tobytes())
    for offset, where in ((nbytes, "just past its end"), (-1, "1 bytes before its start")):
        buffer.prepare(HUGE, nbytes)
        buffer.block.write(offset, np.ones(1, np.uint8))
        assert buffer.guard_overwrite() == where


def test_outputs_that_are_cut_into_other_rows_are_compared_by_their_bytes():
    memory = np.zeros((3, 8), np.uint8)
    memory[1] = 1
    halves, whole = (StoredRows(HostRows(each), (8,), memory.dtype) for each in (memory[2].reshape(2, 4), memory[:1]))
    assert halves.has_bytes_of(whole)
