"""The examples in docs/concepts."""

import runpy
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
from walking import PAGES, walk

from kernelgate.receipts._render.summary import race_lines
from kernelgate.runners._ptx.schedules import Late

from support.paths import ROOT
from support.races.model import Gpu, repeat_gate
from support.sources import lines
from support.tools import tool

REUSED_TILE = """
__kernel void sum(__global const float* x, __global float* y, int n) {
    __local float tile[64];
    float total = 0;
    for (int t = get_local_id(0), at = 0; at < n; at += 64) {
        tile[t] = x[get_group_id(0) * n + at + t];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = 0; i < 64; i++) total += tile[i];
    }
    if (get_local_id(0) == 0) y[get_group_id(0)] = total;
}
"""


def test_the_worked_sum_has_the_products_numbers_and_picture():
    drawing, text = SimpleNamespace(**runpy.run_path(ROOT / "docs/draw_sum.py")), PAGES["intervals.md"].read_text()
    assert drawing.PICTURE.read_text() == drawing.picture(), "run python docs/draw_sum.py"
    (low, high), magnitude = drawing.interval(drawing.INEXACT), abs(drawing.INEXACT).sum()
    assert f"M = {magnitude:.1f}." in text and f"u M = {magnitude * 2**-24:.5f}." in text
    assert f"1.4 ± {(high - low) / 2:.5f}, which runs from {low:.5f} to {high:.5f}." in text
    assert all(low <= result <= high for result in drawing.in_every_order(drawing.INEXACT))
    result = drawing.from_left_to_right(drawing.INEXACT)
    assert f"gives {result:.5f}." in text and abs(result - 1.4) > 1e-5 + 1.3e-6 * 1.4
    assert drawing.interval(drawing.EXACT) == (2051, 2051) and "the single value 2051." in text
    assert f"gives {drawing.from_left_to_right(drawing.EXACT, np.float16):g}." in text


@walk("races.md")
def test_races(page):
    (finding,) = repeat_gate(page.project, Gpu(Late.STORES, 15)).findings
    page.shows("no fence", "\n".join([finding.summary, *finding.lines]))
    result = repeat_gate(page.project, Gpu(has_ptx=False))
    checks = [Mock(kernel="row_sum", backend="cuda", race_gap=result.figures["race_gap"])]
    page.shows("RACES", "\n".join(race_lines(Mock(checks=checks, kernel_titles=dict))))


@walk("receipts.md")
def test_receipts(page):
    page.commit_fixtures()
    page.shell(f"mkdir .ssh && {tool('ssh-keygen')} -q -t ed25519 -N '' -f .ssh/id_ed25519")
    page.sh("kernelgate sign", {"~/": "./"})
    page.commit_refactor("fixtures/embedding/embed.cu")
    page.console("kernelgate verify")
    page.sh("kernelgate identity", {"COMMIT_OF_THE_RUN": "--chip=sm_90 main"})


@walk("gates.md")
def test_gates(page):
    page.project.write("sum.cl", REUSED_TILE)
    kernel = page.project.declare("""
        @kg.kernel(ref.row_sum(dtype="f32"), source="sum.cl", served=[{"rows": 3, "n": 128}])
        def summed(image, x, y, rows, n):
            image.sum[rows, 64](x, y, n)
    """)
    page.shows("Oclgrind saw", lines(page.project.check(kernel, 2)))
