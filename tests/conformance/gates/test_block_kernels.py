"""Right kernels on block formats stay within their intervals, and each planted fault leaves them."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from kernelgate._declare.packing import packed_inputs
from kernelgate._inputs import pattern_sets
from kernelgate._inputs.input_sets import plan_specs
from kernelgate._provenance.contracts import describe
from kernelgate.receipts._compare.changes import Level
from kernelgate.receipts._compare.contracts import contract_changes
from kernelgate.references._formats import decode
from kernelgate.references._protocol import STRICT

from support.block_kernels import BUFFERS, FP8_ROWS, SUBJECTS, Subject, build_libraries
from support.projects import Project

WIDEST = replace(STRICT, regrouped=True)


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return build_libraries(Project(tmp_path_factory.mktemp("blocks")))


def stays_within(library, choices, buffers, shape, expected, dtype):
    c = np.empty((shape["m"], shape["n"]), dtype)
    pointers = [ctypes.c_void_p(each.ctypes.data) if each is not None else None for each in (*buffers, c)]
    library.choose(*choices)
    library.linear(*pointers, shape["m"], shape["n"], shape["k"])
    return expected.admits(decode(c)).all()


@pytest.mark.parametrize("name", SUBJECTS)
def test_the_gates_inputs_tell_a_right_kernel_from_each_fault(project, libraries, name):
    subject = SUBJECTS[name]
    n, k = 40 if "fp8" in name else 8, 256 if "_k" in name else 96
    kernel, library = subject.declare(project, libraries, n=n, k=k), ctypes.CDLL(libraries[subject.dtype])
    sets = [pattern_sets.ordinary(kernel), *pattern_sets.sums(kernel)[:2], *pattern_sets.finite(kernel)[-2:]]
    sets.append(pattern_sets.nonfinite(kernel)[0])
    unseen = set(subject.faults)
    for each in sets:
        spec = plan_specs(kernel, kernel.served[0], [each], budget=0)[0]
        shape = kernel.op.nearest_fit({**spec.shape, "m": 8, "n": n})
        inputs = replace(spec, shape=shape).generate(kernel, seed=7)
        buffers = list(map(packed_inputs(kernel, inputs.stored, shape, {}).get, BUFFERS))
        run = (buffers, shape, kernel.op.expect(inputs.values, shape, WIDEST)["c"], kernel.op.outputs["c"].format.dtype)
        assert stays_within(library, subject.choices(), *run), each.name
        unseen = {fault for fault in unseen if stays_within(library, subject.choices(fault), *run)}
    assert unseen == set()


@pytest.mark.parametrize("name", ["q4_0 by q8_1 inside", "mxfp4 by mxfp4"])
def test_gate_4_has_power_beside_stored_sums_and_over_short_exact_runs(project, libraries, name):
    result = project.check(SUBJECTS[name].declare(project, libraries, m=64, n=4, k=128), 4, "cpu")
    assert (result["outcome"], result["reasons"]) == ("pass", []), result


def test_a_failure_shrinks_to_one_block_and_names_the_quantisation_that_explains_it(project, libraries):
    kernel = SUBJECTS["q8_0 by q8_0 inside"].declare(
        project, libraries, m=1, n=1, k=64, more='dims={"k": kg.dim()}', quantize={}
    )
    (finding, *_) = project.check(kernel, 4, "cpu", advises=True)["findings"]
    assert finding["declaration"]["op"] == 'quantize={"a": "q8_0"}'
    assert any(line.startswith("smallest: at m=1 k=32 n=1") for line in finding["lines"])


def quantiser(project, libraries, format, fault="none", n=256):
    scales = "y_scales" if "fp" in format else "y_scales=None"
    return project.declare(f"""
        @kg.kernel(
            ref.cast(dtype="f32", dtypes={{"y": "{format}"}}), library="{libraries["f32"]}", served=[dict(rows=8, n={n})]
        )
        def quantise(lib, x, y, rows, n, {scales}):
            lib.choose{Subject("plain", inside=FP8_ROWS if "fp8" in format else format).choices(fault)}
            lib.store(x, y, y_scales, rows, n)
        """)


@pytest.mark.parametrize(
    ("format", "gate", "fault", "failing"),
    [
        ("q8_1", 3, "none", ""),
        ("q8_k", 1, "none", ""),
        ("fp8_block(rows=1, columns=32, column_major=True)", 1, "none", ""),
        ("mxfp4(scale='ceil')", 1, "scale_rounded_up", ""),
        ("q8_k", 1, "half_of_the_sum", "y_sums"),
    ],
)
def test_an_output_in_a_block_format_is_unpacked_and_judged(project, libraries, format, gate, fault, failing):
    result = project.check(quantiser(project, libraries, format, fault), gate, "cpu")
    assert result["outcome"] == ("fail" if failing else "pass"), result
    assert not failing or result["outputs"][failing] == "fail"


def test_the_contract_shows_the_formats_and_any_change_of_one_is_a_regression(project, libraries):
    def contract(**options):
        return describe("linear", SUBJECTS["q4_0"].declare(project, libraries, **options)).contract

    def regressions(base, head):
        return [change.detail for change in contract_changes(base, head) if change.level is Level.REGRESSION]

    base = contract(quantize={"a": "Q8_0"})
    assert (base.op.dtypes, base.op.options) == ({"a": "f32", "b": "q4_0", "c": "f32"}, {"quantize[a]": "q8_0"})
    assert regressions(base, contract(quantize={"a": "q8_0"}, dtypes={"b": "Q4_0"})) == []
    assert any("quantize[a]" in each for each in regressions(base, contract(quantize={"a": "q8_1"})))
    # These two have one formula, and differ only in their bytes.
    plain, swizzled = (contract(dtypes={"b": name}) for name in ("mxfp4", "mxfp4( swizzled = True )"))
    assert ["mxfp4(swizzled=True)" in each for each in regressions(plain, swizzled)] == [True]
