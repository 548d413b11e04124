"""The calls that only Linux has, each with what stands in for it on macOS."""

import contextlib
import ctypes
import fcntl
import functools
import os
import platform
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import IO

#: The exit status of each child that had to be reaped to learn it.
_REAPED: dict[int, int] = {}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def why_no_libraries() -> str | None:
    """Say why this system cannot run libraries and host code, which we read as ELF and pin through glibc's loader."""
    if (system := platform.system()) == "Linux":
        return None
    return f"libraries and host code run only on Linux, and this is {system.replace('Darwin', 'macOS')}"


def usable_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def own_cores() -> int:
    """Return how many cores the other workers of a run leave to this process."""
    cores = usable_cores() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    # The plugin knows better how many of those workers run kernels on this host.
    return int(os.environ.get("KERNELGATE_CORES", cores))


@functools.cache
def processor_name() -> str:
    """Name the host's processor. Linux has no name for most ARM processors, so they get their architecture's."""
    if named := re.search(r"^model name\s*: (.+)$", _text("/proc/cpuinfo"), re.MULTILINE):
        return named[1]
    with contextlib.suppress(OSError):
        answer = subprocess.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True)
        return answer.stdout.strip() or platform.machine()
    return platform.machine()


def processor_features() -> list[str]:
    """List the processor's instruction sets, such as "avx2". The list is empty where the system does not tell."""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", _text("/proc/cpuinfo"), re.MULTILINE)
    return listed[1].split() if listed else []


def available_bytes() -> int:
    """Return the free memory, or the container's limit if that is less. Where neither is told, return all memory."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if free := re.search(r"^MemAvailable:\s*(\d+)", _text("/proc/meminfo"), re.MULTILINE):
        limits.append(int(free[1]) * 1024)
    if (limit := _text("/sys/fs/cgroup/memory.max").strip()).isdecimal():
        limits.append(int(limit))
    return min(limits)


def keep_freed_memory() -> None:
    """Have glibc reuse NumPy's temporaries. It would unmap each, and the page faults cost more than the arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def oom_kills() -> int:
    """Count the processes that the system has killed for lack of memory, where it tells."""
    counted = re.search(r"^oom_kill (\d+)", _text("/proc/vmstat"), re.MULTILINE)
    return int(counted[1]) if counted else 0


def boot_id() -> str:
    """Return what tells this boot of this host from any other, or "" where there is no such thing."""
    return _text("/proc/sys/kernel/random/boot_id")


def mapped_files() -> set[str]:
    """Return the files that this process has mapped. macOS lists only its libraries."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "_dyld_image_count"):
        return {line.split(maxsplit=5)[-1] for line in _text("/proc/self/maps").splitlines()}
    libc._dyld_get_image_name.restype = ctypes.c_char_p
    return {os.fsdecode(libc._dyld_get_image_name(index) or b"") for index in range(libc._dyld_image_count())}


def loopback_interface() -> str:
    with contextlib.suppress(OSError):
        socket.if_nametoindex("lo0")
        return "lo0"
    return "lo"


def math_library() -> ctypes.CDLL:
    """Load the C library's mathematics, which only glibc keeps apart."""
    try:
        return ctypes.CDLL("libm.so.6")
    except OSError:
        return ctypes.CDLL(None)


def memory_file() -> IO[bytes]:
    """Open a file with no name. On Linux it is in memory, so a write to its mapping survives a full disk."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("kernelgate"), "r+b")
    return tempfile.TemporaryFile()


def kill_when_cut(lifeline: int, group: int) -> None:
    """Have Linux kill a process group once the pipe's other end closes, as it does however this process ends.

    Elsewhere, and if a sandbox refuses, this does nothing.
    """
    with contextlib.suppress(OSError, AttributeError):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def exit_status(child: int) -> int | None:
    """Return a child's exit status, or minus its signal, or None if it runs.

    Where Python has `waitid`, the child is left for `reap`, so that its number stays its own.
    """
    if hasattr(os, "waitid"):
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return None if ended is None else ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    if child not in _REAPED:
        has_ended, status = os.waitpid(child, os.WNOHANG)
        if has_ended:
            _REAPED[child] = os.waitstatus_to_exitcode(status)
    return _REAPED.get(child)


def reap(child: int) -> None:
    """Kill a child and its process group, and wait for it."""
    is_reaped = _REAPED.pop(child, None) is not None
    # It may not have a process group of its own yet.
    for kill in (os.killpg,) if is_reaped else (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
    if not is_reaped:
        os.waitpid(child, 0)


def _text(path: str) -> str:
    try:
        return Path(path).read_text(errors="surrogateescape")
    except OSError:
        return ""
