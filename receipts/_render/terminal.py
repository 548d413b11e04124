"""Receipts for a terminal. The verdict is the first line, and after a long table it is the last too."""

from collections.abc import Iterator, Sequence

from kernelgate.receipts._render.chips import Chip, percent
from kernelgate.receipts._render.escaping import for_log, one_line
from kernelgate.receipts._render.report import Report, overall, tally
from kernelgate.receipts._render.table import render_table

_COLOURS = {"pass": 32, "incomplete": 33}
_RED = 31
_SCREEN_LINES = 40


def as_terminal(reports: Sequence[Report], width: int, *, colour: bool) -> str:
    parts = ["\n\n".join(filter(None, _blocks(report, width, colour))) for report in reports]
    if len(reports) > 1:
        parts.insert(0, _verdict_line(overall(reports), tally(reports), colour))
    whole = "\n\n".join(parts)
    if whole.count("\n") > _SCREEN_LINES:
        whole += "\n\n" + whole.partition("\n")[0]
    return for_log(whole)


def _blocks(report: Report, width: int, colour: bool) -> Iterator[str]:
    heading = _verdict_line(report.verdict, f"{report.name}: {report.headline}", colour)
    if report.damage:
        yield f"{heading}\n{_text(f'  {problem}' for problem in report.damage)}"
        return
    facts = [("intact", f"sha256 {report.digest}"), *report.facts]
    yield f"{heading}\n{_text(f'  {name:<9}  {value}' for name, value in facts)}"
    if report.rows:
        yield render_table(report.predicate, width, colour=colour)
    if report.chips:
        yield _text(["headroom, at the tightest launch:", *(f"  {headroom_line(chip)}" for chip in report.chips)])
    for failure in (*report.failures("known"), *report.failures("fail")):
        yield _text(failure.lines)
    yield _text(f"not passed: {message}" for message in report.other_objections)
    yield _text(f"not run: {names}: {why}" for entries in report.not_run.values() for names, why in entries)
    yield _text(report.summaries)


def headroom_line(chip: Chip) -> str:
    line = f"{chip.name}: {chip.outcome}"
    if chip.usages and (share := (tightest := chip.usages[0]).share) is not None:
        line += f"; {tightest.kernel} uses {percent(share)} of {tightest.rule}"
        line += f" ({tightest.used:,} of {tightest.limit:,})"
    if chip.spilling:
        line += f"; spills in {chip.spilling} of {len(chip.usages)} functions"
    return line


def _text(lines: Iterator[str] | Sequence[str]) -> str:
    return "\n".join(map(one_line, lines))


def _verdict_line(verdict: str, sentence: str, colour: bool) -> str:
    word = f"\x1b[1;{_COLOURS.get(verdict, _RED)}m{verdict.upper()}\x1b[0m" if colour else verdict.upper()
    return f"{word} {one_line(sentence)}"
