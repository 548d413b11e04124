"""What the plugin adds to a pytest run that has no kernel, beside the same run with `-p no:kernelgate`.

The two alternate. The cost is the median of the pairs' differences, which a busy machine disturbs least.
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

from processes import measure

TARGET_MS = 30
TESTS_IN_A_FILE = 20


def make_project(root: Path, test_count: int) -> None:
    for first in range(0, test_count, TESTS_IN_A_FILE):
        numbers = range(first, min(first + TESTS_IN_A_FILE, test_count))
        (root / f"test_{first}.py").write_text("".join(f"def test_{number}():\n    pass\n" for number in numbers))


def timed(root: Path, arguments: list[str]) -> tuple[float, float]:
    """Milliseconds on the clock, and on the CPU."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    cost = measure([sys.executable, "-m", "pytest", "-q", *arguments], cwd=root, env=environment)
    return cost.seconds * 1000, cost.cpu_seconds * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--pairs", type=int, default=21)
    parser.add_argument("pytest_arguments", nargs="*", help="after --, such as -n 2")
    arguments = parser.parse_args()
    ours, peer = arguments.pytest_arguments, [*arguments.pytest_arguments, "-p", "no:kernelgate"]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        make_project(root, arguments.tests)
        timed(root, ours)  # Writes the bytecode.
        pairs = [(timed(root, ours), timed(root, peer)) for _ in range(arguments.pairs)]
    added = []
    for place, clock in enumerate(("wall", "CPU")):
        with_plugin, without = (statistics.median(pair[side][place] for pair in pairs) for side in (0, 1))
        added.append(statistics.median(pair[0][place] - pair[1][place] for pair in pairs))
        times = f"{with_plugin:.0f} ms with the plugin, {without:.0f} ms without, ratio {with_plugin / without:.3f}"
        print(f"{arguments.tests} tests, {clock}: {times}; it adds {added[-1]:.1f} ms (target: {TARGET_MS})")
    return int(added[0] > TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
