"""Time `kernelgate dumps` against sha256sum on the same files, and measure its peak memory.

    python benchmarks/dumps.py [--mib 2048] [--folder PATH] [CASE ...]

It exits 1 if a case is slower than half of sha256sum's speed, in CPU time, or takes more than 256 MiB.
"""

import argparse
import functools
import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import measure

MIB = 1 << 20
# A decode step of a model 5,120 wide.
SMALL = 5120


def write_all_reduces(paths, size, dtype, elements=None, ring=False):
    """Without `elements`, each dump is one record."""
    import ml_dtypes
    import numpy as np

    from kernelgate.dumps import Writer

    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    total = size // len(paths) // 2 // dtype.itemsize
    elements = elements or total
    sends = np.random.default_rng(0).uniform(-4, 4, (len(paths), min(elements, MIB))).astype(dtype)
    summed = functools.reduce(np.add, sends[::-1] if ring else sends.astype(np.float32)).astype(dtype)
    for rank, path in enumerate(paths):
        send, receive = np.resize(sends[rank], elements), np.resize(summed, elements)
        with Writer(path, rank, len(paths)) as dump:
            for _ in range(total // elements):
                dump.all_reduce(send, receive)


def write_all_gathers(paths, size, elements):
    import numpy as np

    from kernelgate.dumps import Writer

    sends = np.random.default_rng(0).random((len(paths), elements), np.float32)
    for rank, path in enumerate(paths):
        with Writer(path, rank, len(paths)) as dump:
            for _ in range(size // len(paths) // (sends.nbytes + sends[0].nbytes)):
                dump.all_gather(sends[rank], sends)


def write_logits(paths, size, values=None, noise=0.0):
    import numpy as np

    from kernelgate.dumps import Writer

    total = size // len(paths) // 4
    values = values or total
    for side, path in enumerate(paths):
        row = np.random.default_rng(0).standard_normal(min(values, MIB), np.float32) * np.float32(1 + side * noise)
        row = np.resize(row, values)
        with Writer(path) as dump:
            for _ in range(total // values):
                dump.logits(row, chosen=0)


# Each has its command, its number of files, and how they are written.
CASES = {
    "f32-one-record": ("reference", 2, functools.partial(write_all_reduces, dtype="float32")),
    "bf16-small": ("reference", 2, functools.partial(write_all_reduces, dtype="bfloat16", elements=SMALL)),
    "f16-8-ranks": ("reference", 8, functools.partial(write_all_reduces, dtype="float16", elements=MIB)),
    "gather-small": ("reference", 4, functools.partial(write_all_gathers, elements=SMALL)),
    "bf16-ring": (
        "reference --order any",
        4,
        functools.partial(write_all_reduces, dtype="bfloat16", elements=SMALL, ring=True),
    ),
    "f32-ring-one-record": (
        "reference --order any",
        3,
        functools.partial(write_all_reduces, dtype="float32", ring=True),
    ),
    "repeat": ("repeat", 2, functools.partial(write_logits, values=32_000)),
    "agree": ("agree --max-abs 1", 2, functools.partial(write_logits, values=151_936, noise=1e-3)),
    "agree-one-record": ("agree --max-abs 1", 2, functools.partial(write_logits, noise=1e-3)),
}
USUAL = list(CASES)
# It runs only when named. With buffers of 1 KiB, Python's cost for each record is most of the time.
CASES["tiny-records"] = ("reference", 2, functools.partial(write_all_reduces, dtype="float32", elements=256))


def run_case(name, size, folder):
    rule, files, write = CASES[name]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        paths = [Path(scratch, f"{rank}.tpdump") for rank in range(files)]
        # In a process of its own, since a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write, args=(paths, size))
        writer.start()
        writer.join()
        peer = measure(["sha256sum", *paths]).cpu_seconds
        command = [sys.executable, "-m", "kernelgate", "dumps", *rule.split(), *paths]
        _, seconds, peak = measure(command, stderr=subprocess.DEVNULL)
    print(f"| {name} | `{rule}` | {seconds:.1f} | {peer:.1f} | {peer / seconds:.2f} | {peak:.0f} |", flush=True)
    return peer / seconds >= 0.5 and peak <= 256


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--mib", type=int, default=2048, help="of all a case's dumps together")
    parser.add_argument("--folder", type=Path, help="where the dumps lie while they are checked")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    print("| Case | Command | CPU s | sha256sum | Speed ratio | Peak MiB |\n|---|---|---|---|---|---|")
    in_target = [run_case(name, arguments.mib * MIB, arguments.folder) for name in arguments.cases or USUAL]
    return 0 if all(in_target) else 1


if __name__ == "__main__":
    sys.exit(main())
