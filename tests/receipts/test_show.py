"""`kernelgate show` for the terminal and as Markdown, and what all its forms share."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate._cli.main import main
from kernelgate.receipts._compare.runs import compare
from kernelgate.receipts._format import statement as _statement
from kernelgate.receipts._format.metrics import FunctionUsage, NearestLimit
from kernelgate.receipts._render.changes import changes_as_markdown
from kernelgate.receipts._render.chips import ChipHeadroom, LargestLaunch, headroom_line
from kernelgate.receipts._render.escaping import cell, code, fenced
from kernelgate.receipts._render.markdown import as_markdown
from kernelgate.receipts._render.page import as_html
from kernelgate.receipts._render.summary import summary_lines
from kernelgate.receipts._render.terminal import as_terminal
from kernelgate.receipts._render.view import ReceiptView

from support.paths import TESTS
from support.sample_receipts import (
    FROZEN,
    assert_inert,
    check,
    end_as,
    fail,
    forge,
    hostile,
    markdown_outside_code,
    multiplied,
    sample,
    save,
)

FORMS = {"terminal": [], "markdown": ["--markdown"], "html": ["--html", "page.html"]}


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(form, *receipts):
        paths = [each if isinstance(each, str) else save(each, Path(f"{at}.json")) for at, each in enumerate(receipts)]
        status = main(["show", *paths, *FORMS[form]])
        printed = capsys.readouterr().out
        return status, Path("page.html").read_text().partition("<body>")[2] if form == "html" else printed

    return run


def red():
    run = sample()
    fail(check(run, 3))
    check(run, 5)["figures"]["chips"]["sm_120"] = {"outcome": "not run", "detail": "no compiler", "functions": {}}
    end_as(check(run, 5), "not run")
    return run


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_what_a_reviewer_needs(show, form):
    status, text = show(form, red())
    statement = _statement.read(Path("0.json"))
    assert status == 0
    assert "FAIL" in text[: text.index("2 kernels: 1 failed, 1 passed. The checks caught 22 of 22 planted faults.")]
    for words in (
        statement.predicate.digests.receipt,
        *summary_lines(statement.predicate),
        "y is outside its interval",
        "pytest declaration.py::row_sum::gate3-opencl --kg-seed=7",
        "limits not checked for 1 of 2: no compiler",
        "only limits were checked",
        "256 of 1,024",
    ):
        assert words in text


@pytest.mark.parametrize("form", FORMS)
def test_a_receipt_of_the_first_release_shows(show, form):
    status, text = show(form, str(FROZEN))
    assert status == 0
    assert "PASS" in text
    assert "bounded" in text


@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_receipt_shows_nothing_but_that(show, form):
    status, text = show(form, forge(save(red(), Path("forged.json"))))
    assert status == 1
    assert "DAMAGED" in text
    assert [word for word in ("PASS", "SUMMARY", "row_sum") if word in text] == []
    status, text = show(form, sample(), "forged.json")
    assert status == 1
    assert text.index("DAMAGED") < text.index("2 receipts: 1 damaged, 1 passed.") < text.index("PASS")


@pytest.mark.parametrize(
    ("change", "start"),
    [
        (
            lambda run: run["controls"][0].update(outcome="missed"),
            "VOID 0.json: The checks missed 1 of 22 planted faults",
        ),
        (lambda run: end_as(check(run, 4), "unproven"), "INCOMPLETE 0.json: 2 kernels: 1 unproven, 1 passed."),
        (lambda run: run["controls"].clear(), "FAIL 0.json: 2 kernels: 2 passed. No control ran."),
        (lambda run: run.update(checks=[], kernels=[]), "FAIL 0.json: Nothing was checked."),
    ],
)
def test_the_first_line_is_the_verdict_and_why(show, change, start):
    run = sample()
    change(run)
    assert show("terminal", run)[1].startswith(start)


def test_rounding_never_makes_a_launch_seem_to_fit():
    launch = LargestLaunch(
        "norm", "f", FunctionUsage(), NearestLimit(rule="shared-memory", used=101_400, limit=101_376)
    )
    assert "uses 101% of shared-memory" in headroom_line(ChipHeadroom("sm_86", has_run=False, launches=[launch]))


def test_a_chip_that_the_kernels_ran_on_is_not_listed_as_not_run(show):
    run = sample()
    run["devices"][0]["compiler"] = "NVRTC 13.0 for sm_120"
    assert "- Chips not run: `sm_80`, because `only limits were checked`\n" in show("markdown", run)[1]
    idle = copy.deepcopy(run)
    for row in (row for row in idle["checks"] if row["gate"] != "gate5"):
        end_as(row, "not run")
    assert "- Chips not run: `sm_80, sm_120`, because `only limits were checked`\n" in show("markdown", idle)[1]
    run["checks"] = [row for row in run["checks"] if row["gate"] != "gate5"]
    text = show("markdown", run)[1]
    assert "- Chips not run: `sm_80, sm_120`, because `limits not checked" in text
    assert "- Gates not run: `gate5`" in text


@pytest.mark.parametrize("form", FORMS)
def test_another_checkers_receipt_shows_its_own_gates(show, form):
    run = sample() | {"checker": "fabric", "gates": {"pairs": "pairing"}, "kernels": [], "devices": []}
    row = dict(gate="pairs", backend="", runner="", kernel="rank 0", variant="", outputs={}, findings=[], figures={})
    run["checks"] = [row | dict(id=outcome, outcome=outcome, detail="no peer") for outcome in ("pass", "fail")]
    text = show(form, run)[1]
    assert [word for word in ("1 subject: 1 failed.", "pairing", "rank 0", "no peer") if word not in text] == []
    assert "pytest" not in text
    assert form != "terminal" or ["rank", "0", "fail"] in [line.split() for line in text.splitlines()]


@pytest.mark.parametrize("form", FORMS)
def test_a_narrowed_run_says_what_it_left_out(show, form):
    run = sample()
    kernels = [
        dict(id=f"declaration.py::{name}", name=name, backends=["opencl"], variants=[])
        for name in ("row_sum", "bounded", "left_out")
    ]
    pins = dict(files={}, settings={}, absent=[], listed={}, symlinks={})
    run["declarations"] = [dict(file="declaration.py", kernels=kernels, **pins)]
    run["selection"]["keywords"] = "not left"
    text = show(form, run)[1]
    assert "3 kernels: 2 passed, 1 with no check in this run." in text
    assert "not left" in text.partition("<details")[0]
    assert "left_out" in text


@pytest.mark.parametrize("form", FORMS)
def test_the_worst_receipt_comes_first(show, form):
    text = show(form, sample(), red())[1]
    assert text.index("1.json") < text.index("0.json")


@pytest.mark.parametrize("form", FORMS)
def test_the_published_gpu_receipt_shows(show, form):
    status, text = show(form, str(TESTS.parent / ".ci/cuda-receipt.json"))
    assert status == 0
    assert [words for words in ("NVIDIA H100", "9 kernels: 9 passed.") if words not in text] == []


def test_real_receipts_of_other_checkers_say_what_was_compared(show, capsys):
    for name in ("sm_80.cubin", "sm_90a.cubin"):
        shutil.copy(TESTS / "images" / name, name)
    assert main(["identity", "sm_80.cubin", "sm_90a.cubin", "--receipt=identity.json"]) == 1
    dumps = [shutil.copy(TESTS / "frozen" / "dumps" / f"v3-rank{rank}.tpdump", f"{rank}.tpdump") for rank in (0, 1)]
    assert main(["dumps", "reference", *dumps, "--receipt=dumps.json"]) == 0
    capsys.readouterr()
    for form in FORMS:
        status, text = show(form, "identity.json", "dumps.json")
        wanted = ("image sm_80.cubin with image sm_90a.cubin", "0.tpdump, 1.tpdump", "pass rule1 reference: every")
        assert (status, [words for words in wanted if words not in text]) == (0, [])
        assert "SUMMARY" not in text


def test_names_stay_text_in_a_terminal_and_in_markdown(show):
    text = show("terminal", hostile())[1]
    assert_inert(text)
    assert "[bold red]x[/]" in text
    markdown = show("markdown", hostile())[1]
    assert_inert(markdown)
    assert "@octocat" in markdown
    outside = markdown_outside_code(markdown)
    assert [word for word in ("script", "bold", "@octocat", "smile", "link", "tick", "error") if word in outside] == []
    assert outside.count("<details>") == outside.count("</details>")


@given(st.lists(st.sampled_from(["`", "```", "|", "\\", "\n", "\r", " ", "*", "<b>", "~~~", "@word"])).map("".join))
def test_no_text_leaves_a_span_a_cell_or_a_fence(text):
    markdown = f"{code(text)}\n\n|a|b|\n|-|-|\n| {cell(text)} | c |\n\n{fenced([text, text])}\n\nd"
    assert markdown_outside_code(markdown).split() == ["a", "b", "c", "d"]


@pytest.mark.slow
def test_markdown_fits_a_comment_at_1000_failing_kernels_and_at_40_receipts(show):
    run = red()
    fail(check(run, 3), "é" * 150)
    run["checks"] = [check(run, 3), check(run, 4)]
    end_as(check(run, 4), "unproven")
    for receipts in ([multiplied(run, 1000)], [multiplied(run, 9)] * 40):
        markdown = show("markdown", *receipts)[1]
        assert 40_000 < len(markdown.encode()) < 65_536
        for words in ("SUMMARY [", "SHA-256", "Controls: 22 of 22", "Chips not run", "FAIL shapes", "left out to fit"):
            assert words in markdown
    assert markdown.count("| ❌ FAIL |") == 40


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value[:5]) if isinstance(value, list) else ()
    return [place for key, member in members for place in [(*path, key), *places(member, (*path, key))]]


SOUND = _statement.finalize([], red())
ODD = [None, True, -1, 0, 1e300, 2**52, "", "text", [], [None], [[]], [{}], {}, {"a": None}, {"a": {"b": []}}]


@settings(max_examples=settings().max_examples // 4)
@given(st.lists(st.tuples(st.sampled_from(places(red())), st.sampled_from(ODD)), min_size=20, max_size=20))
def test_odd_types_give_no_traceback(edits):
    run = red()
    for path, value in edits:
        holder = context = json.loads(json.dumps(run))
        try:
            for key in path[:-1]:
                holder = holder[key]
            holder[path[-1]] = copy.deepcopy(value)
            # Only what the reader lets through is ever shown.
            _statement.parse(json.dumps(SOUND.json | {"predicate": SOUND.json["predicate"] | context}).encode())
        except (ValueError, LookupError, TypeError):
            continue
        run = context
    statement = _statement.finalize([], run)
    views = [ReceiptView("odd.json", statement)]
    for text in (as_terminal(views, 100, colour=True), as_markdown(views), as_html(views)):
        assert statement.predicate.digests.receipt in text
    for pair in ((SOUND, statement), (statement, SOUND)):
        assert "kernelgate diff" in changes_as_markdown(compare(*pair), [])


def test_the_page_never_replaces_a_receipt(show, capsys):
    first, second = (save(sample(), Path(name)) for name in ("a.json", "b.txt"))
    assert main(["show", "--html", first, second]) == main(["show", second, "--html", second]) == 2
    assert main(["show", first, "--html", "."]) == main(["show", first, "absent.json", "--html", "page.html"]) == 2
    assert "absent.json: No such file" in capsys.readouterr().err
    assert show("terminal", first, second)[0] == 0
    assert not Path("page.html").exists()


@pytest.mark.parametrize("form", FORMS)
def test_failing_kernels_are_listed_worst_first(show, form):
    run = multiplied(sample(), 4)
    for kernel, severity in zip(run["kernels"], ["extreme", "inexact", "everyday", "unsafe"], strict=True):
        row = next(each for each in run["checks"] if (each["kernel"], each["gate"]) == (kernel["id"], "gate3"))
        fail(row)
        row["findings"][0] |= {"severity": severity, "declaration": {"op": "fast_math=True", "kernel": ""}}
    text = show(form, run)[1]
    places = [text.index(f"kernel_{number} on opencl fails") for number in (3, 2, 1, 0)]
    assert "(a memory fault, race or crash)" in text[places[0] : places[1]]
    assert places == sorted(places)
    assert "if that is intended, declare fast_math=True" in text


@pytest.mark.parametrize("form", FORMS)
def test_a_gate_that_a_kernel_did_not_go_through_is_no_blank_cell(show, form):
    run = sample()
    run["checks"].remove(check(run, 3))
    assert "left out" in show(form, run)[1]
    run["devices"] = []
    text = show(form, run)[1]
    assert ("left out" in text, "no device" in text, "3 shapes" in text) == (False, True, True)


def test_a_summary_counts_each_kernel_once_and_lists_only_other_backends_as_not_run(show):
    run = sample()
    run["not_run"] = [{"backend": name, "why": "no driver"} for name in ("opencl", "cuda", "metal")]
    run["kernels"][0]["options"] = {"opencl": [], "cuda": []}
    end_as(check(run, 3), "not run")
    (summary,) = (line for line in show("terminal", run)[1].splitlines() if line.startswith("SUMMARY"))
    assert "] 2 kernels: 1 pass, 0 fail, 1 not fully run; " in summary
    assert summary.endswith("; other backends not run: cuda")


@pytest.mark.parametrize("form", FORMS)
def test_a_pass_says_what_was_promised(show, form):
    run = sample()
    run["kernels"][0]["op"]["options"] = {"matmul": "tf32"}
    run["kernels"][0] |= {
        "options": {"opencl": ["-DTILE=8", "-cl-fast-relaxed-math"]},
        "domain": {"x": [0, "inf"]},
        "served": [{"rows": 8, "n": 24}],
        "dims": {"n": {"tile": None, "step": 8, "min": 8}},
    }
    check(run, 1)["figures"]["refused_shapes"] = ["rows=8 n=8"]
    check(run, 3)["figures"]["refused_shapes"] = ["rows=8 n=16", "rows=8 n=8"]
    assert (
        "row_sum: row_sum in f32; matmul=tf32; built with -cl-fast-relaxed-math; only x in [0, inf]; "
        "serves rows=8 n=24; varies n (in steps of 8); refuses 2 edge shapes, such as rows=8 n=16"
    ) in show(form, run)[1]


def test_a_failed_call_is_run_again_by_its_tests_id(show):
    run = red()
    run["kernels"][0]["test"] = "test_sum.py::test_sum[f32-True]"
    assert "again: pytest 'test_sum.py::test_sum[f32-True]' --kg-seed=7\n" in show("terminal", run)[1]
    run["kernels"][0]["test"] = "--basetemp=src"
    assert "again:" not in show("terminal", run)[1]


def test_a_summary_tells_gates_that_could_not_run_from_gates_left_out_and_compile_errors_from_limits(show):
    run = sample()
    for row in (row for row in run["checks"] if row["gate"] != "gate5"):
        end_as(row, "not run")
    fail(check(run, 5), reason="compile-error")
    text = show("terminal", run)[1]
    assert ("; only gate 5 could run]" in text, "; 0 limit problems" in text) == (True, True)
    run["checks"] = [check(run, 5)]
    fail(check(run, 5), reason="shared-memory")
    text = show("terminal", run)[1]
    assert ("; only gate 5]" in text, "; 1 limit problem" in text) == (True, True)


def test_the_table_breaks_a_long_name_between_words(show):
    run = sample()
    run["kernels"][0]["name"] = "test_fused_add_layer_norm_forward(False-dtype0-True)"
    table = show("terminal", run)[1].split("\n\n")[1]
    assert [word for word in ("layer", "norm", "forward", "False", "dtype0", "True") if word not in table] == []
