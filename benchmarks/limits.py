"""Compare `kernelgate limits` with `cuobjdump -res-usage` on a library: time, memory, and each kernel's resources.

python benchmarks/limits.py path/to/libcublasLt.so
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from cuda import pathfinder
from processes import measure

ARCH_OR_KERNEL = re.compile(
    r"^arch = sm_(\d+)|^ Function (\S+):\n +REG:(\d+) STACK:(\w+) SHARED:(\d+) LOCAL:(\d+) (.*)", re.MULTILINE
)


def run_measured(name: str, command: list[str], output: Path) -> float:
    """Run a command into the file `output`, print its time and peak memory, and return its CPU seconds."""
    with output.open("w") as file:
        # kernelgate exits with 1 if a kernel does not fit its chip.
        cost = measure(command, (0, 1), stdout=file)
    print(f"{name}: {cost.cpu_seconds:.1f} CPU seconds in {cost.seconds:.1f} s, {cost.peak_mib:.0f} MiB at most")
    return cost.cpu_seconds


def cuobjdump_rows(text: str) -> Counter[tuple[object, ...]]:
    kernels: Counter[tuple[object, ...]] = Counter()
    chip = ""
    for number, symbol, registers, stack, shared, local, rest in ARCH_OR_KERNEL.findall(text):
        if number:
            chip = f"sm_{number}"
        # It lists device functions too, which have no bank of parameters.
        if "CONSTANT[0]" in rest:
            spill_bytes = int(local) + (int(stack) if stack.isdigit() else 0)
            kernels[chip, symbol, int(registers), int(shared), spill_bytes] += 1
    return kernels


def kernelgate_rows(text: str) -> Counter[tuple[object, ...]]:
    return Counter(
        (k["chip"], k["symbol"], k["registers"], k["shared_bytes"] + k["reserved_shared_bytes"], k["spill_bytes"])
        for k in json.loads(text)["kernels"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    library = parser.parse_args().library
    cuobjdump = shutil.which("cuobjdump") or pathfinder.find_nvidia_binary_utility("cuobjdump")
    if not cuobjdump:
        parser.error("cuobjdump is missing; run: pip install nvidia-cuda-cuobjdump")
    print(f"{library.name}: {library.stat().st_size >> 20} MiB")
    with tempfile.TemporaryDirectory() as folder:
        table, report = Path(folder, "table"), Path(folder, "report")
        command = [sys.executable, "-m", "kernelgate", "limits", str(library), "--json"]
        seconds = run_measured("kernelgate", command, table)
        peer_seconds = run_measured("cuobjdump", [cuobjdump, "-res-usage", str(library)], report)
        found, expected = kernelgate_rows(table.read_text()), cuobjdump_rows(report.read_text())
    print(f"{seconds / peer_seconds:.1f} times cuobjdump's time")
    print(f"{(found & expected).total()} rows agree; we have {found.total()} and cuobjdump has {expected.total()}")
    for side, rows in (("ours", found - expected), ("cuobjdump's", expected - found)):
        for row in list(rows)[:5]:
            print(f"only {side}: {row}")
    return 0 if found and found == expected else 1


if __name__ == "__main__":
    sys.exit(main())
