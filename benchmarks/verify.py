"""How long `kernelgate verify` takes over 10,000 checks, beside hashing the same receipt with the rfc8785 package.

The project is made up: 2,000 kernels in 100 declaring files, each with a source of its own and a shared header.
Its checks are copies of a real run's, with as many figures as a run records.
"""

import argparse
import copy
import hashlib
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from processes import measure

from kernelgate._provenance.stamp import stamped_receipt, subject
from kernelgate.receipts._format import statement

SAMPLE = Path(__file__).parents[1] / "tests" / "frozen" / "receipt-v1"
KERNELS_IN_A_FILE = 20
SHAPES = 45
HEADING = "import kernelgate as kg\nfrom kernelgate import references as ref\n"
DECLARATION = """

@kg.kernel(ref.row_sum(dtype="f32"), source="{name}.cl", served=[{{"rows": 8, "n": 24}}])
def {name}(image, x, y, rows, n):
    image.sum[rows, 1](x, y, n)
"""
PEER = "import hashlib, json, rfc8785; hashlib.sha256(rfc8785.dumps(json.load(open('receipt.json'))))"


def make_project(root: Path, kernel_count: int) -> int:
    """Write the project and its receipt, and return the number of checks."""
    sample = statement.read(SAMPLE / "receipt.json").json["predicate"]
    draw = random.Random(7)
    pins: dict[str, str] = {}
    run = {"kernels": [], "checks": [], "declarations": []}

    def write(name: str, text: str) -> str:
        (root / name).write_text(text)
        pins[name] = hashlib.sha256(text.encode()).hexdigest()
        return name

    header = write("common.h", "#define TILE 64\n")
    for first in range(0, kernel_count, KERNELS_IN_A_FILE):
        names = [f"sum_{index}" for index in range(first, min(first + KERNELS_IN_A_FILE, kernel_count))]
        file = write(f"contract_{first}.py", HEADING + "".join(DECLARATION.format(name=name) for name in names))
        declared = [{"id": f"{file}::{name}", "name": name, "backends": ["opencl"], "variants": []} for name in names]
        nothing = {"settings": {}, "absent": ["conftest.py"], "listed": {}, "symlinks": {}}
        run["declarations"].append({"file": file, "kernels": declared, "files": {file: pins[file]}, **nothing})
        for name in names:
            source = write(f"{name}.cl", f'#include "{header}"\n// {name}' + (SAMPLE / "sum.cl").read_text())
            own = {"id": f"{file}::{name}", "name": name, "files": [file, source, header]}
            compiled = [{"backend": "opencl", "file": source, "include": []}]
            run["kernels"].append(sample["kernels"][0] | own | {"compiled": compiled})
            for check in copy.deepcopy(sample["checks"][:5]):
                if check["gate"] in ("gate1", "gate3", "gate4"):
                    errors = {f"rows={size} n=24": round(draw.random(), 3) for size in range(SHAPES)}
                    check["figures"]["errors"] = {"y": errors}
                run["checks"].append(check | {"id": f"{own['id']}::{check['gate']}-opencl", "kernel": own["id"]})
    subjects = [subject(name, pins[name], "declaration" if name.endswith(".py") else "source") for name in pins]
    subjects += [subject(f"{each['id']} opencl {each['name']}.cl", "0" * 64, "image") for each in run["kernels"]]
    kept = {key: sample[key] for key in ("seed", "selection", "devices", "not_run", "gates", "controls")}
    statement.write(stamped_receipt("gates", root, time.time(), subjects, **kept, **run), root / "receipt.json")
    return len(run["checks"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    verify = ["-m", "kernelgate", "verify", "receipt.json"]
    commands = {
        "rfc8785 alone": ["-c", PEER],
        "verify --no-policy": [*verify, "--no-policy"],
        "verify --require": [*verify, "--require=opencl"],
    }
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        checks = make_project(root, arguments.kernels)
        print(f"{checks} checks, {(root / 'receipt.json').stat().st_size / 1e6:.1f} MB; medians of {arguments.runs}")
        runs = [
            {name: measure([sys.executable, *words], cwd=root) for name, words in commands.items()}
            for _ in range(arguments.runs)
        ]
    medians = {name: [statistics.median(run[name][part] for run in runs) for part in (0, 1)] for name in commands}
    for name, (clock, cpu) in medians.items():
        print(f"{name:18}{clock:6.2f} s, {cpu:5.2f} s of CPU, {cpu / medians['rfc8785 alone'][1]:.2f} of the peer's")


if __name__ == "__main__":
    main()
