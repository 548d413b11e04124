"""The process that serves jobs. It forks for each launch, so that a crash or an early stop costs no new start."""

import os
import resource
import signal
import sys
from dataclasses import replace
from multiprocessing.connection import Connection

from kernelgate.runners._oclgrind import launching
from kernelgate.runners._oclgrind.builds import in_each_language, unoptimised, with_early_copies
from kernelgate.runners._oclgrind.jobs import Fault, Job, Verdict
from kernelgate.runners._oclgrind.reports import read_verdict

_UNOPTIMISED_SLOWDOWN = 8
_LATE_COPY = Fault(
    "race",
    "the results depend on when an asynchronous copy arrives",
    ("call wait_group_events on a copy's own event before its memory is used",),
)


def examine(job: Job) -> Verdict:
    """Check a launch in the first language in which Oclgrind can run it, or else say what stops the first."""
    verdicts = []
    for source in in_each_language(job.source):
        verdicts.append(verdict := _with_both_copies(replace(job, source=source)))
        if not verdict.cannot_run:
            return verdict
    return verdicts[0]


def _with_both_copies(job: Job) -> Verdict:
    """Run a launch, and again with early copies if it has asynchronous ones.

    Oclgrind copies only at the wait, and a device may copy at any time until then. A right kernel allows both.
    """
    late = _confirmed(job)
    if late.fault or late.stopped or "race" in job.ignored or (source := with_early_copies(job.source)) is None:
        return late
    early = _confirmed(replace(job, source=source))
    if early.fault or early.stopped:
        return replace(early, ran_in_part=True)
    return replace(late, fault=None if early.digest == late.digest else _LATE_COPY)


def _confirmed(job: Job) -> Verdict:
    """Run a launch, and again without optimisation if it has a fault or stops.

    An optimiser may move a read out of its guard, or write an instruction that Oclgrind does not know.
    """
    quick = _run(job)
    if not quick.fault and not quick.cannot_run:
        return quick
    literal = _run(replace(job, source=unoptimised(job.source), seconds=job.seconds * _UNOPTIMISED_SLOWDOWN))
    return quick if quick.fault and literal.stopped else literal


def _run(job: Job) -> Verdict:
    """Run a launch with the least padding that its vectors need."""
    verdict = _in_a_child(job)
    return _run(replace(job, padding=verdict.wants_padding)) if verdict.wants_padding > job.padding else verdict


def _in_a_child(job: Job) -> Verdict:
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(ours)
            os.dup2(theirs, 1)
            os.dup2(theirs, 2)
            launching.launch(job)
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, errors="replace") as log:
        verdict = read_verdict(log, job)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if verdict.fault or verdict.stopped or verdict.digest:
        return verdict
    if status == -signal.SIGPROF:
        return replace(verdict, stopped=f"{job.name} takes too long in Oclgrind", ran_in_part=True)
    return replace(verdict, stopped=f"Oclgrind crashes on {job.name}")


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    launching.load_oclgrind()
    try:
        while True:
            connection.send(examine(connection.recv()))
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    main()
