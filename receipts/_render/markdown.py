"""Receipts for a pull request or a job's summary. Whatever a receipt says stands in a code span or a fence."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from kernelgate.receipts._format.outcomes import ControlOutcome, Outcome, Verdict
from kernelgate.receipts._render.budget import MARKDOWN_BYTES, fitting, size
from kernelgate.receipts._render.chips import headroom_line
from kernelgate.receipts._render.escaping import cell, code, fenced
from kernelgate.receipts._render.matrix import MatrixRow
from kernelgate.receipts._render.view import FailedCheck, ReceiptView, control_word, overall, tally
from kernelgate.receipts._text import counted_with_commas

_VERDICT_SIGNS: dict[str, str] = {Verdict.PASS: "✅", Verdict.INCOMPLETE: "⚠️"}
_CELLS = {Outcome.FAIL: "❌ **fail**", Outcome.PASS: "pass", Outcome.NOT_APPLICABLE: "n/a"}
# In bytes: for each receipt that is shown, and for a line that says what was left out.
_LEAST_ROOM = 6_000
_NOTICE_BYTES = 200
_FAILURE_LINES = 24
# A longer matrix is folded, and a wider one is left out.
_OPEN_ROWS = 15
_MOST_GATES = 24


def as_markdown(views: Sequence[ReceiptView]) -> str:
    """Render receipts within MARKDOWN_BYTES, however many kernels they have. What is left out is counted."""
    if len(views) == 1:
        return _receipt(views[0], MARKDOWN_BYTES, "##")
    rows = [f"| {cell(each.name)} | {_verdict(each.verdict)} | {_digest(each)} |" for each in views]
    index = _table(["Receipt", "Verdict", "SHA-256"], rows, len(rows), MARKDOWN_BYTES // 4)
    blocks = [f"## {_verdict(overall(views))}: kernelgate, {tally(views)}", index]
    room = MARKDOWN_BYTES - sum(map(size, blocks)) - _NOTICE_BYTES
    shown = views[: room // _LEAST_ROOM]
    for position, view in enumerate(shown):
        blocks.append(_receipt(view, room // (len(shown) - position), "###"))
        room -= size(blocks[-1]) + 1
    return "\n\n".join(blocks + _left_out(len(views) - len(shown), "receipt"))


def _receipt(view: ReceiptView, room: int, level: str) -> str:
    blocks = [f"{level} {_verdict(view.verdict)}: {code(view.name, 120)}", view.headline]
    if view.damage:
        return "\n\n".join([*blocks, fenced(view.damage[:3], 200)])
    if view.narrowing:
        blocks.append(f"Narrowed by {code(' '.join(view.narrowing))}.")
    blocks.append(f"The hash matches: SHA-256 {_digest(view)}")
    # Each section may take its share of what is left, so that none crowds out those after it.
    sections: list[tuple[Callable[[ReceiptView, int], Iterable[str]], float]] = [
        (_summaries, 0.3),
        (_ranking, 0.3),
        (_blockers, 0.15),
        (_failures, 0.5),
        (_promises, 0.25),
        (_controls, 0.25),
        (_not_run, 0.3),
        (_known, 0.25),
        (_headroom, 0.25),
        (_facts, 0.25),
        (_matrix, 1),
    ]
    for section, share in sections:
        left = room - sum(size(block) + 1 for block in blocks)
        blocks += section(view, int(left * share) - 2 * _NOTICE_BYTES)
    return "\n\n".join(blocks)


def _summaries(view: ReceiptView, room: int) -> Iterator[str]:
    return _fence(view.summaries, room)


def _ranking(view: ReceiptView, room: int) -> Iterator[str]:
    if view.ranking:
        yield "**Failing kernels, worst first**"
        yield from _fence(view.ranking, room)


def _blockers(view: ReceiptView, room: int) -> Iterator[str]:
    if view.other_blockers:
        yield "**Why it does not pass**"
        yield from _fence(view.other_blockers, room)


def _failures(view: ReceiptView, room: int) -> Iterator[str]:
    if failures := view.failures(Outcome.FAIL):
        yield f"**{counted_with_commas(len(failures), 'check')} failed**"
        yield from _findings(failures, room)


def _promises(view: ReceiptView, room: int) -> Iterable[str]:
    if not view.promises:
        return []
    title, blocks = "What each kernel promises", _fence(view.promises, room)
    return [f"**{title}**", *blocks] if len(view.promises) <= _OPEN_ROWS else _folded(title, blocks)


def _known(view: ReceiptView, room: int) -> Iterable[str]:
    known = view.failures(Outcome.KNOWN)
    if not known:
        return []
    return _folded(f"{counted_with_commas(len(known), 'check')} with known findings", _findings(known, room))


def _findings(failures: Sequence[FailedCheck], room: int) -> Iterator[str]:
    def block(failure: FailedCheck) -> str:
        lines = failure.lines
        if len(lines) > _FAILURE_LINES:
            lines = [*lines[:_FAILURE_LINES], "  ..."]
        return fenced(lines) + "\n"

    shown = fitting(map(block, failures), room)
    yield from (each.rstrip() for each in shown)
    yield from _left_out(len(failures) - len(shown), "check")


def _controls(view: ReceiptView, room: int) -> Iterator[str]:
    scopes: dict[tuple[str, str], Counter[ControlOutcome]] = {}
    for control in view.predicate.controls:
        scopes.setdefault((control.backend, control.gate), Counter())[control.outcome] += 1
    rows = []
    for (backend, gate), outcomes in scopes.items():
        red, total = outcomes[ControlOutcome.RED], outcomes.total()
        sign = "❌ " if red < total else ""
        rows.append(f"| {cell(backend)} | {cell(view.gates.get(gate, gate))} | {sign}{red} of {total} |")
    if rows:
        title = f"Controls: {view.controls[ControlOutcome.RED]:,} of {view.controls.total():,} planted faults caught"
        table = _table(["Backend", "Gate", "Caught"], rows, len(rows), room // 2)
        lines = [
            f"{each.id.removeprefix('kernelgate-controls::')}: {control_word(each.outcome)}: {each.detail}"
            for each in view.ranked_controls
        ]
        yield from _folded(title, [table, *_fence(lines, room // 2 - _NOTICE_BYTES)])


def _not_run(view: ReceiptView, room: int) -> Iterator[str]:
    items = [
        f"- {kind.capitalize()} not run: {code(names)}, because {code(why, 200)}"
        for kind, entries in view.not_run.items()
        for names, why in entries
    ]
    if shown := fitting(items, room):
        yield "\n".join(shown)
    yield from _left_out(len(items) - len(shown), "line")


def _headroom(view: ReceiptView, room: int) -> Iterable[str]:
    lines = [headroom_line(chip) for chip in view.chips]
    return _folded("Headroom, at the tightest launch", _fence(lines, room)) if lines else []


def _facts(view: ReceiptView, room: int) -> Iterable[str]:
    facts = [*view.facts, ("results", f"sha256 {view.predicate.digests.results}")]
    return _folded("The run", _fence([f"{name:<9}  {value}" for name, value in facts], room))


def _matrix(view: ReceiptView, room: int) -> Iterable[str]:
    if not view.rows or len(view.gates) > _MOST_GATES:
        return []
    titles = [view.noun.capitalize(), "Backend", *(cell(title, 40) for title in view.columns.values())]
    table = _table(titles, (_matrix_row(view, row) for row in view.rows), len(view.rows), room)
    title = f"{view.noun.capitalize()}s by gate, worst first"
    return [table] if len(view.rows) <= _OPEN_ROWS else _folded(title, [table])


def _matrix_row(view: ReceiptView, row: MatrixRow) -> str:
    cells = [cell(row.title, 120), cell(row.backend, 40)]
    for gate in view.gates:
        check = row.cell(gate)
        cells.append(_CELLS.get(check.outcome, f"⚠️ {check.outcome}") if check else row.absent)
    return f"| {' | '.join(cells)} |"


def _table(titles: Sequence[str], rows: Iterable[str], count: int, room: int) -> str:
    head = f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}"
    shown = fitting(rows, room - size(head))
    blocks = ["\n".join([head, *shown])] if shown else []
    return "\n\n".join(blocks + _left_out(count - len(shown), "row"))


def _fence(lines: Sequence[str], room: int) -> Iterator[str]:
    """Yield a fence of the first lines. A fence's size depends on all of them, so halve them until they fit."""
    count = min(len(lines), max(room, 0) // 20)
    while count and size(fenced(lines[:count])) > room:
        count //= 2
    if count:
        yield fenced(lines[:count])
    yield from _left_out(len(lines) - count, "line")


def _folded(title: str, blocks: Iterable[str]) -> list[str]:
    return [f"<details><summary>{title}</summary>", *blocks, "</details>"]


def _left_out(count: int, noun: str) -> list[str]:
    if not count:
        return []
    return [f"_{counted_with_commas(count, 'more ' + noun)} left out to fit; `kernelgate show --html` has the rest._"]


def _verdict(verdict: str) -> str:
    return f"{_VERDICT_SIGNS.get(verdict, '❌')} {verdict.upper()}"


def _digest(view: ReceiptView) -> str:
    return "does not match" if view.damage else code(view.digest)
