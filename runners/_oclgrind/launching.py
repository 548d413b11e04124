"""Build and launch a job in Oclgrind, in this process. All that it finds goes to the standard streams."""

import contextlib
import hashlib
import operator
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import util
from pathlib import Path
from typing import Any

import pyopencl as cl

from kernelgate.runners._api.device import Local
from kernelgate.runners._compilers import opencl_c
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._oclgrind import sub_groups
from kernelgate.runners._oclgrind.jobs import BufferOffset, Job
from kernelgate.runners._oclgrind.reports import FINISHED, STOPPED
from kernelgate.runners._oclgrind.simulator import PACKAGE
from kernelgate.runners._sources.sources import Source

_SETTINGS = {
    "OCLGRIND_DATA_RACES": "1",
    "OCLGRIND_INST_COUNTS": "1",
    # With one thread, groups run in order, and the same launch gives the same reports.
    "OCLGRIND_NUM_THREADS": "1",
    # Reports that are no fault must not use up its limit.
    "OCLGRIND_MAX_ERRORS": str(1 << 30),
    # The launch has fitted the real device.
    "OCLGRIND_LOCAL_MEM_SIZE": str(1 << 24),
    "OCLGRIND_CONSTANT_MEM_SIZE": str(1 << 26),
    "OCLGRIND_MAX_WGSIZE": str(1 << 16),
    # It prints counts in the locale's form.
    "LC_ALL": "C",
    "PYOPENCL_NO_CACHE": "1",
}
_BUILD_SECONDS = 60


def load_oclgrind() -> None:
    """Load Oclgrind and no other driver, since those may not survive a fork."""
    spec = util.find_spec(PACKAGE)
    assert spec is not None and spec.origin is not None
    # The wheel has its precompiled headers where Oclgrind does not look.
    headers = Path(spec.origin).parent / ".libs" / "include"
    os.environ.update(_SETTINGS, OCLGRIND_PCH_DIR=str(headers))
    for library in Path(cl.__file__).with_name(".libs").glob("liboclgrind-rt-icd*"):
        os.environ["OCL_ICD_VENDORS"] = str(library)
    with contextlib.suppress(cl.Error):
        cl.get_platforms()


def launch(job: Job) -> None:
    """Print Oclgrind's reports, and then how the launch ended. Past its time, the process dies of SIGPROF."""
    try:
        ending = f"{FINISHED}{_launch(job)}"
    except CompileError as error:
        lines = error.log.splitlines() or [""]
        cause = next((line.partition("error: ")[2] for line in lines if "error: " in line), lines[0])
        ending = f"{STOPPED}Oclgrind cannot build {job.source.path.name} ({cause})"
    except Exception as error:
        cause = str(error).partition("\n")[0]
        ending = f"{STOPPED}Oclgrind cannot launch {job.name} ({cause})"
    os.write(1, f"\n{ending}\n".encode(errors="replace"))


def _launch(job: Job) -> str:
    """Return a hash of the buffers after the launch."""
    if not job.runs_every_group:
        os.environ["OCLGRIND_QUICK"] = "1"
    os.chdir(job.source.current_folder)
    signal.setitimer(signal.ITIMER_PROF, _BUILD_SECONDS)
    platforms = [each for each in cl.get_platforms() if each.name == "Oclgrind"]
    if not platforms:
        raise LookupError("this pyopencl does not load it")
    queue = cl.CommandQueue(cl.Context(platforms[0].get_devices()))
    table = sub_groups.Table(job) if job.sub_groups else None
    source = job.source
    if table is not None:
        table_buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, table.words.nbytes)
        source = sub_groups.with_sub_groups(job, _address_of(table_buffer, queue, job))
    kernel = cl.Kernel(opencl_c.build(queue, source, job.cache).program, job.name)
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, len(data) + job.padding) for data in job.buffers]
    arguments = [_argument(each, buffers) for each in job.arguments]
    for index, argument in enumerate(arguments):
        kernel.set_arg(index, argument)
    items = tuple(map(operator.mul, job.groups, job.threads))
    axes = 3 if items[2] > 1 else 2 if items[1] > 1 else 1

    def run() -> None:
        for buffer, data in zip(buffers, job.buffers, strict=True):
            cl.enqueue_copy(queue, buffer, data + bytes(job.padding))
        cl.enqueue_nd_range_kernel(queue, kernel, items[:axes], job.threads[:axes]).wait()

    signal.setitimer(signal.ITIMER_PROF, job.seconds)
    if table is None:
        run()
    else:
        _until_settled(run, table, table_buffer, queue)
    signal.setitimer(signal.ITIMER_PROF, 0)
    digest = hashlib.sha256()
    for buffer in buffers:
        cl.enqueue_copy(queue, contents := bytearray(buffer.size), buffer)
        digest.update(contents[: buffer.size - job.padding])
    return digest.hexdigest()


def _address_of(buffer: Any, queue: Any, job: Job) -> int:
    """Ask for a buffer's address, through which a function can reach it with no parameter."""
    source = Source(Path(__file__).with_name("address.cl"), (), Path(__file__).parent)
    cl.Kernel(opencl_c.build(queue, source, job.cache).program, "address")(queue, (1,), (1,), buffer)
    cl.enqueue_copy(queue, contents := bytearray(8), buffer)
    return int.from_bytes(contents, "little")


def _until_settled(run: Callable[[], None], table: sub_groups.Table, buffer: Any, queue: Any) -> None:
    """Launch until the sub-group functions have had their right values, and print only that launch's reports."""
    for _ in range(sub_groups.MOST_RUNS):
        cl.enqueue_copy(queue, buffer, table.words)
        with _holding_output() as log:
            run()
        cl.enqueue_copy(queue, table.words, buffer)
        if table.answer():
            sys.stdout.buffer.write(log)
            sys.stdout.buffer.flush()
            return
    raise ValueError("its sub-group functions depend on each other too deeply")


@contextlib.contextmanager
def _holding_output() -> Iterator[bytearray]:
    """Collect what is printed meanwhile. Both standard streams are one."""
    log, kept = bytearray(), os.dup(1)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(kept, 1)
            os.dup2(kept, 2)
            os.close(kept)
        file.seek(0)
        log += file.read()


def _argument(argument: BufferOffset | Local | bytes | None, buffers: list[Any]) -> Any:
    if isinstance(argument, Local):
        return cl.LocalMemory(argument.nbytes)
    if isinstance(argument, BufferOffset):
        buffer, offset = buffers[argument.buffer], argument.offset
        return buffer.get_sub_region(offset, buffer.size - offset) if offset else buffer
    return argument
