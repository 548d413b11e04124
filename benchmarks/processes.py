"""Measure what a whole process costs."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Cost(NamedTuple):
    """`cpu_seconds` includes the children that the process waited for, and `peak_mib` is that of the largest."""

    seconds: float
    cpu_seconds: float
    peak_mib: float


def measure(command, statuses=(0,), **options) -> Cost:
    """Run a command with `Popen`'s options, by default with no stdout. Exit if its status is not among `statuses`."""
    started = time.perf_counter()
    process = subprocess.Popen(command, **{"stdout": subprocess.DEVNULL, **options})
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in statuses:
        sys.exit(f"{' '.join(map(str, command))} exited with {process.returncode}")
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
