"""Receipts for `show` and `diff`, made by editing the frozen one and hashing it again."""

import json
import re
from pathlib import Path

from kernelgate.receipts._format import statement

from support.paths import TESTS

FROZEN = TESTS / "frozen" / "receipt-v1" / "receipt.json"
HOSTILE = (
    "<script>window.broken=1</script><img src=x onerror=window.broken=1>\"'><b>bold</b></details>"
    "\n::error::x\n  ::add-mask::y ##[error]z\r::warning::w \x1b[31m\x1b]0;title\x07\u202e\u2028::notice::n"
    "\n```\n@octocat #1 :smile: [link](https://example.invalid) [bold red]x[/] a|b\\|c `tick` {{ 7 * 7 }}"
)


def sample():
    """The kernels row_sum and bounded through all five gates, with the figures that later releases record."""
    predicate = json.loads(FROZEN.read_text())["predicate"]
    for kernel in predicate["kernels"]:
        kernel["chips"] = ["sm_80", "sm_120"]
    for each in predicate["checks"]:
        if "worst_ratio" in each["figures"]:
            each["figures"]["errors"] = {"y": {"rows=8 n=24": each["figures"]["worst_ratio"], "rows=1 n=24": 0.0}}
        if each["gate"] == "gate5":
            each["figures"]["functions"]["sum"]["registers"] = 32
            each["figures"]["chips"] = {"sm_80": fitting_chip(), "sm_120": fitting_chip()}
    return {key: value for key, value in predicate.items() if key not in ("version", "verdict", "digests")}


def fitting_chip():
    usage = dict(threads=256, registers=32, shared_bytes=0, spill_bytes=0, occupancy=1.0)
    nearest = {"rule": "threads", "used": 256, "limit": 1024}
    return {"outcome": "pass", "detail": "", "functions": {"sum": usage | {"nearest": nearest}}}


def check(run, gate):
    return next(each for each in run["checks"] if each["gate"] == f"gate{gate}")


def end_as(row, outcome, detail="why"):
    row.update(outcome=outcome, detail=detail, outputs=dict.fromkeys(row["outputs"], outcome))


def fail(row, words="y is outside its interval", reason="wrong-value"):
    end_as(row, "fail", words)
    picture = {"output": "y", "shape": [4, 8], "wrong": 4, "rows": ["0000", "0099"]}
    row["findings"] = [dict(reason=reason, summary=words, lines=[words], log=words, known=False, map=picture)]
    row["figures"] = row["figures"] | {"errors": {"y": {"rows=8 n=24": 184.0, "rows=1 n=24": 0.5}}}


def multiplied(run, count):
    """`count` kernels like the first."""
    model = run["kernels"][0]
    rows = [each for each in run["checks"] if each["kernel"] == model["id"]]
    kernels = [model | {"id": f"many.py::kernel_{number}", "name": f"kernel_{number}"} for number in range(count)]
    checks = [
        row | {"kernel": kernel["id"], "id": row["id"].replace(model["id"], kernel["id"])}
        for kernel in kernels
        for row in rows
    ]
    return run | {"kernels": kernels, "checks": checks}


def hostile():
    """A red run with markup wherever a user's or a compiler's words can stand."""
    run = sample()
    run["kernels"][0]["name"] = run["devices"][0]["name"] = run["not_run"][0]["why"] = HOSTILE
    run["kernels"][1]["name"] = "::error::first"
    run["kernels"][1]["op"]["name"] = HOSTILE
    run["gates"]["gate2"] = run["selection"]["keywords"] = HOSTILE
    run["problems"].append({"kind": "collection-error", "message": HOSTILE})
    run["controls"][0].update(outcome="missed", detail=HOSTILE, id=HOSTILE)
    fail(check(run, 3), HOSTILE, HOSTILE)
    check(run, 3)["figures"]["errors"] = {HOSTILE: {HOSTILE: 2.0}}
    check(run, 3)["findings"][0]["map"]["output"] = HOSTILE
    check(run, 1)["outputs"] = {HOSTILE: "pass"}
    chips = check(run, 5)["figures"]["chips"]
    chips[HOSTILE] = {"outcome": "not run", "detail": HOSTILE, "functions": {HOSTILE: {"threads": 1}}}
    return run


def save(run, path):
    statement.write(statement.finalize([], run), path)
    return str(path)


def forge(path):
    """Turn a receipt's failures into passes, as someone with an editor would."""
    Path(path).write_text(Path(path).read_text().replace('"fail"', '"pass"'))
    return path


def assert_inert(printed):
    """Nothing in it steers a terminal or GitHub's runner."""
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]|##\[", printed)
    assert [line for line in printed.splitlines() if line.lstrip().startswith("::")] == []


def markdown_outside_code(markdown):
    """The text and the raw HTML that a renderer finds outside code spans and fences."""
    from markdown_it import MarkdownIt

    blocks = MarkdownIt("commonmark").enable("table").parse(markdown)
    tokens = [token for block in blocks for token in block.children or [block]]
    return " ".join(token.content for token in tokens if token.type not in ("code_inline", "fence"))
