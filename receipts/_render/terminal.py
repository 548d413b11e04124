"""Receipts for a terminal. The verdict is the first line, and after a long table it is the last too."""

from collections.abc import Iterable, Iterator, Sequence

from kernelgate.receipts._format.outcomes import Outcome, Verdict
from kernelgate.receipts._render.chips import headroom_line
from kernelgate.receipts._render.escaping import for_log, one_line
from kernelgate.receipts._render.table import render_table
from kernelgate.receipts._render.view import ReceiptView, overall, tally

_RED, _GREEN, _YELLOW = 31, 32, 33
_COLOURS: dict[str, int] = {Verdict.PASS: _GREEN, Verdict.INCOMPLETE: _YELLOW}
_SCREEN_LINES = 40


def as_terminal(views: Sequence[ReceiptView], width: int, *, colour: bool) -> str:
    parts = ["\n\n".join(filter(None, _blocks(view, width, colour))) for view in views]
    if len(views) > 1:
        parts.insert(0, _verdict_line(overall(views), tally(views), colour))
    text = "\n\n".join(parts)
    if text.count("\n") > _SCREEN_LINES:
        text += "\n\n" + text.partition("\n")[0]
    return for_log(text)


def _blocks(view: ReceiptView, width: int, colour: bool) -> Iterator[str]:
    heading = _verdict_line(view.verdict, f"{view.name}: {view.headline}", colour)
    if view.damage:
        yield f"{heading}\n{_text(f'  {problem}' for problem in view.damage)}"
        return
    facts = [("intact", f"sha256 {view.digest}"), *view.facts]
    yield f"{heading}\n{_text(f'  {name:<9}  {value}' for name, value in facts)}"
    if view.rows:
        yield render_table(view.predicate, width, colour=colour)
    if view.promises:
        yield _text(["what each kernel promises:", *(f"  {line}" for line in view.promises)])
    if view.chips:
        yield _text(["headroom, at the tightest launch:", *(f"  {headroom_line(chip)}" for chip in view.chips)])
    for failure in (*view.failures(Outcome.KNOWN), *view.failures(Outcome.FAIL)):
        yield _text(failure.lines)
    if view.ranking:
        yield _text(["failing kernels, worst first:", *(f"  {line}" for line in view.ranking)])
    yield _text(f"not passed: {message}" for message in view.other_blockers)
    yield _text(f"not run: {names}: {why}" for entries in view.not_run.values() for names, why in entries)
    yield _text(view.summaries)


def _text(lines: Iterable[str]) -> str:
    return "\n".join(map(one_line, lines))


def _verdict_line(verdict: str, sentence: str, colour: bool) -> str:
    word = f"\x1b[1;{_COLOURS.get(verdict, _RED)}m{verdict.upper()}\x1b[0m" if colour else verdict.upper()
    return f"{word} {one_line(sentence)}"
