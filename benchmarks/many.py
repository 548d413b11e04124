"""The time of a run with 1,000 kernels and its worker's peak memory, beside those of a run with 100.

The kernels are tiny, and each loads an image of its own. Their sources are equal, so that the compiler runs once
and the figures are kernelgate's. A run with one kernel gives the cost that does not grow, such as the controls'.
"""

import argparse
import contextlib
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KERNELS_IN_A_FOLDER = 20
# Time should be linear and memory flat. This allows for noise, and for the memory of the declarations themselves.
MOST_GROWTH = 1.2
SOURCE = """
__kernel void sum(__global const float* x, __global float* y, int n) {
    float total = 0;
    for (int i = 0; i < n; i++) total += x[get_group_id(0) * n + i];
    y[get_group_id(0)] = total;
}
"""
HEADING = "import kernelgate as kg\nfrom kernelgate import references as ref\n"
DECLARATION = """

@kg.kernel(ref.row_sum(dtype="f32"), source="sum.cl", served=[{{"rows": 2, "n": 4}}])
def sum_{number}(image, x, y, rows, n):
    image.sum[rows, 1](x, y, n)
"""


def make_project(root: Path, kernel_count: int) -> None:
    # With this, gate 5 looks for the other kernels that share a source.
    (root / "pyproject.toml").write_text('[tool.kernelgate]\nunlaunched = "list"\n')
    for first in range(0, kernel_count, KERNELS_IN_A_FOLDER):
        numbers = range(first, min(first + KERNELS_IN_A_FOLDER, kernel_count))
        folder = root / f"family_{first}"
        folder.mkdir()
        (folder / "sum.cl").write_text(SOURCE)
        declarations = "".join(DECLARATION.format(number=number) for number in numbers)
        (folder / f"contract_{first}.py").write_text(HEADING + declarations)


def worker_peak(pytest: int) -> float:
    """Return the peak MiB so far of the worker of a pytest process, or 0 if it has none."""
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{pytest}/task/{pytest}/children").read_text().split():
            if b"kernelgate._plugin.children.worker" in Path(f"/proc/{child}/cmdline").read_bytes():
                peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child}/status").read_text())
                return int(peak[1]) / 1024 if peak else 0
    return 0


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(kernel_count: int, markers: str) -> tuple[float, float, float]:
    """Seconds on the clock and on the CPU, and the worker's peak."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        make_project(Path(folder), kernel_count)
        started, spent, peak = time.perf_counter(), cpu_seconds(), 0.0
        command = [sys.executable, "-m", "pytest", "-q", "--backend=opencl", "-m", markers]
        with subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as run:
            while run.poll() is None:
                peak = max(peak, worker_peak(run.pid))
                time.sleep(0.02)
        seconds = time.perf_counter() - started
        output.seek(0)
        if run.returncode or not peak:
            sys.exit(f"{output.read()[-3000:]}\nthe run did not pass, or its worker was not seen")
    return seconds, cpu_seconds() - spent, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, nargs=2, default=[100, 1000], metavar=("FEW", "MANY"))
    parser.add_argument("--markers", default="gate1 or gate5", help="'' runs all five gates")
    arguments = parser.parse_args()
    few, many = arguments.kernels
    measure(1, arguments.markers)  # Fills the caches.
    wall, cpu, peaks = {}, {}, {}
    for count in (1, few, many):
        wall[count], cpu[count], peaks[count] = measure(count, arguments.markers)
        print(f"{count:5} kernels: {wall[count]:.1f} s, {cpu[count]:.1f} s of CPU, {peaks[count]:.0f} MiB", flush=True)
    for clock, seconds in (("wall", wall), ("CPU", cpu)):
        each = {count: (seconds[count] - seconds[1]) * 1000 / (count - 1) for count in (few, many)}
        slowing = each[many] / each[few]
        whole = f"ratio {seconds[many] / seconds[few]:.2f} for {many / few:g} times the kernels"
        print(f"{clock}: {whole}; one more costs {each[few]:.0f} ms and {each[many]:.0f} ms, ratio {slowing:.2f}")
    growth = peaks[many] / peaks[few]
    print(f"the worker's peak memory: ratio {growth:.2f}")
    return int(max(slowing, growth) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
