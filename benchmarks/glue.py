"""Gates 1 to 4 on the six fixtures that have TensorFold's nine glue outputs, beside the 7,955 ms that it reports.

A first run, which does not count, warms the compile cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GLUE = ["fixtures", "-k", "add_rmsnorm or gated_norm or swiglu or argmax or embed", "-m", "not gate5"]
REPORTED_SECONDS = 7.955


def run(backend, workers):
    with tempfile.TemporaryDirectory() as folder:
        receipt, started = Path(folder, "receipt.json"), time.perf_counter()
        options = [f"--backend={backend}", f"--receipt={receipt}", f"--numprocesses={workers}", "-q"]
        subprocess.run([sys.executable, "-m", "pytest", *GLUE, *options], cwd=ROOT, stdout=sys.stderr, check=True)
        return time.perf_counter() - started, json.loads(receipt.read_text())["predicate"]["checks"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 6], help="values of -n")
    arguments = parser.parse_args()
    run(arguments.backend, max(arguments.workers))
    print("| -n | Launches | Checks, s | The longest kernel, s | The whole command, s | Checks, of TensorFold's |")
    print("|---" * 6 + "|")
    for workers in arguments.workers:
        whole, checks = run(arguments.backend, workers)
        kernels = {}
        for check in checks:
            kernels[check["kernel"]] = kernels.get(check["kernel"], 0) + check["seconds"]
        launches, total = sum(check["figures"].get("launches", 0) for check in checks), sum(kernels.values())
        figures = f"{total:.1f} | {max(kernels.values()):.1f} | {whole:.1f} | {total / REPORTED_SECONDS:.2f}"
        print(f"| {workers} | {launches} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
