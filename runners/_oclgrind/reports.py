"""Read Oclgrind's reports on one launch, and decide which of them are faults."""

import re
from collections.abc import Iterable, Iterator

from kernelgate.runners._oclgrind.accesses import Access, SourceLines, accesses_in, is_hand_over, is_right_idiom
from kernelgate.runners._oclgrind.jobs import MOST_PADDING, Fault, Job, Verdict

#: The last line of a launch begins with one of these.
FINISHED, STOPPED = "kernelgate finished: ", "kernelgate stopped: "

_RACE = re.compile(r"(?:Read|Write)-write data race at (\w+) memory")
_INVALID = re.compile(r"Invalid (read|write) of size (\d+) at (\w+) memory")
_COUNT = re.compile(r" +(\d+) - ")
_FATAL = "OCLGRIND FATAL ERROR"
_BARRIER_ADVICE = "put barrier(CLK_LOCAL_MEM_FENCE) between them, also within a warp or a sub-group"


def read_verdict(log: Iterable[str], job: Job) -> Verdict:
    """Read a launch's log as far as its first fault, or the first point after which it proves nothing."""
    verdict, text, is_fatal = Verdict(), SourceLines(job.source), False
    hand_over: list[Access] = []
    has_fence = False
    for heading, body in _reports(log):
        race, invalid = _RACE.match(heading), _INVALID.match(heading)
        if is_fatal:
            verdict.stopped = f"Oclgrind cannot run {job.name} ({heading})"
        elif heading.startswith(_FATAL):
            is_fatal = True  # The next line says why.
        elif heading.startswith(STOPPED):
            verdict.stopped = heading.removeprefix(STOPPED)
        elif heading.startswith(FINISHED):
            verdict.digest = heading.removeprefix(FINISHED)
            if hand_over and not has_fence and "race" not in job.ignored:
                verdict.fault = _missing_fence(hand_over, text)
        elif count := _COUNT.match(heading):
            verdict.instructions += int(count[1])
            has_fence |= "fence" in heading
        elif race and (race[1] != "local" or is_right_idiom(accesses_in(body), text)):
            # Oclgrind knows no fences, so to it every hand-over through global memory is a race.
            verdict.has_undecided_race = True
            if not hand_over and race[1] == "global" and is_hand_over(body, text, job.source):
                hand_over = accesses_in(body)
        elif invalid and invalid[3] not in ("local", "private") and not _is_stray_read(invalid, job):
            # What it reads there is arbitrary, and could lead to a false report.
            verdict.stopped = f"{job.name} reaches past the {invalid[3]} memory that Oclgrind holds"
            verdict.ran_in_part = True
            verdict.wants_padding = (
                min(int(invalid[2]) - 1, MOST_PADDING) if _is_checked(invalid, job) else MOST_PADDING
            )
        elif (fault := _fault(heading, accesses_in(body), text)) and fault.reason not in job.ignored:
            verdict.fault = fault
        if verdict.fault or verdict.stopped:
            break
    return verdict


def _is_checked(invalid: re.Match[str], job: Job) -> bool:
    return job.checks_reads and invalid[1] == "read" and "out-of-bounds" not in job.ignored


def _is_stray_read(invalid: re.Match[str], job: Job) -> bool:
    """Tell whether a read does not even start within a buffer, since the padding would hold the rest of it."""
    return _is_checked(invalid, job) and int(invalid[2]) <= job.padding + 1


def _reports(log: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each report's first line, and the indented ones after it."""
    heading, body = "", ""
    for line in log:
        if line.startswith("\t") or not line.strip():
            body += line
            continue
        if heading:
            yield heading, body
        heading, body = line.rstrip(), ""
    if heading:
        yield heading, body


def _missing_fence(accesses: list[Access], text: SourceLines) -> Fault:
    places = (f"a group {each.verb}{text.place(each)}" for each in accesses)
    advice = "put mem_fence(CLK_GLOBAL_MEM_FENCE) between the store and the atomic that announces it"
    return Fault("race", "a result is handed to another group with no fence", (*places, advice))


def _fault(heading: str, accesses: list[Access], text: SourceLines) -> Fault | None:
    """Word a report on an access, a barrier or a copy. Return None for any other."""

    def lines(*verbs: str) -> tuple[str, ...]:
        return tuple(f"{each.who} {verb}{text.place(each)}" for each, verb in zip(accesses, verbs, strict=False))

    if _RACE.match(heading):
        advice = _BARRIER_ADVICE
        if any(not each.instruction for each in accesses):
            advice = "put a barrier before the copy, and wait_group_events after it"
        return Fault("race", "work-items race on local memory", (*lines(*(each.verb for each in accesses)), advice))
    if invalid := _INVALID.match(heading):
        verb = f"{invalid[1]}s"
        what = f"{invalid[3]} memory" if invalid[3] in ("local", "private") else "buffers"
        summary = f"the kernel {verb} outside its {what}"
        return Fault("out-of-bounds", summary, lines(f"{verb} {invalid[2]} bytes"))
    if heading.startswith("Work-group divergence detected"):
        what = "barrier" if "(barrier)" in heading else "asynchronous copy"
        places = tuple(f"some reach it{text.place(each)}" for each in accesses)
        return Fault("race", f"the work-items of a group do not all reach the same {what}", places)
    if heading.startswith("Work-item finished without waiting for events"):
        advice = "call wait_group_events on each copy's event"
        return Fault("race", "the kernel does not wait for an asynchronous copy", (advice,))
    return None
