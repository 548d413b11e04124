"""`kernelgate identity` on two folders of images, beside `cuobjdump -sass` and `diff`. Needs nvcc and cuobjdump.

The subject is 50 instantiations of the fixtures' RMS norm, built for two chips, and copied under other names, since
compiling thousands would take minutes. No two images have the same bytes, so neither tool can skip one.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import measure

FIXTURE = Path(__file__).parents[1] / "fixtures" / "norms" / "add_rmsnorm.cu"
KERNELS, CHIPS, TAG = 50, ("sm_80", "sm_120"), "copy000"
# In HEAD, kernel 0 has another literal, 1 another constant, 2 another launch bound and 3 another shared size.
SOURCE = """
#include "{fixture}"
__constant__ float gain_{tag} = 1 + HEAD;
template <int N> __global__ void __launch_bounds__(N == 2 && HEAD ? 512 : 1024)
norm_{tag}(float* x, const half* r, const bf16* w, half* y, int n, float eps) {{
    if (N == 1) eps *= gain_{tag};
    if (N == 3) {{
        __shared__ volatile float spare[64 + HEAD];
        eps += spare[n];
    }}
    add_rmsnorm_row<32 << N % 5>(x, r, w, y, n, eps + (N == 0 && HEAD ? 0.25f : N + 0.5f));
}}
void* instances[] = {{{instances}}};
"""
# As TensorFold's script keeps them: an instruction, or its second word.
CODE = re.compile(r"^\s*/\*(?:[0-9a-f]{4,}\*/| 0x).*", re.MULTILINE)
PEER = """
for side in base head; do
    mkdir $side.sass
    for image in $side/*; do cuobjdump -sass $image > $side.sass/${image#*/} || exit 2; done
done
diff -r base.sass head.sass > sass.diff
"""

Function = tuple[str, str, str]


def make_subject(root: Path, copies: int) -> None:
    instances = ", ".join(f"(void*)norm_{TAG}<{number}>" for number in range(KERNELS))
    source = SOURCE.format(fixture=FIXTURE, tag=TAG, instances=instances)
    (root / "norms.cu").write_text(source)
    for is_head, side in enumerate(("base", "head")):
        targets = f"arch=compute_80,code=[{','.join(CHIPS)}]"
        command = ["nvcc", "-fatbin", "--no-compress", f"-DHEAD={is_head}", "-gencode", targets, "norms.cu"]
        subprocess.run(command, cwd=root, check=True)
        built = (root / "norms.fatbin").read_bytes()
        (root / side).mkdir()
        for copy in range(copies):
            (root / side / f"{copy}.fatbin").write_bytes(built.replace(TAG.encode(), b"copy%03d" % copy))


def listed(folder: Path) -> dict[Function, list[str]]:
    found, chip = {}, ""
    for path in folder.iterdir():
        for part in re.split(r"(?=arch = sm_|Function : )", path.read_text())[1:]:
            if part.startswith("arch"):
                chip = part.split()[2]
            else:
                found[path.name, chip, part.split()[2]] = [" ".join(line.split()) for line in CODE.findall(part)]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=20)
    parser.add_argument("--runs", type=int, default=5, help="of kernelgate; the peer runs once")
    arguments = parser.parse_args()
    from_pip = [str(Path(folder, "nvidia", "cu13", "bin")) for folder in sys.path]
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *from_pip])
    command = [sys.executable, "-m", "kernelgate", "identity", "base", "head", "--receipt=receipt.json"]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        make_subject(root, arguments.copies)
        # Both exit with 1, since they must find a difference.
        runs = [measure(command, [1], cwd=root) for _ in range(arguments.runs)]
        peer = measure(["sh", "-c", PEER], [1], cwd=root)
        old, new = listed(root / "base.sass"), listed(root / "head.sass")
        checks = json.loads((root / "receipt.json").read_text())["predicate"]["checks"]
    statuses = {
        (check["kernel"], check["variant"], name): row["status"]
        for check in checks
        for name, row in check["figures"]["functions"].items()
    }
    ours = {function for function, status in statuses.items() if status != "equal"}
    theirs = {function for function in old if old[function] != new[function]}
    clock, cpu = (statistics.median(run[part] for run in runs) for part in (0, 1))
    print(f"{len(old)} functions of {statistics.mean(map(len, old.values())) / 2:.0f} instructions on average")
    print(f"cuobjdump and diff {peer.seconds:6.2f} s, {peer.cpu_seconds:6.2f} s of CPU, {len(theirs)} changed")
    print(f"kernelgate         {clock:6.2f} s, {cpu:6.2f} s of CPU, {len(ours)} changed, {len(theirs - ours)} missed")
    print(f"{peer.seconds / clock:.0f} times as fast on the clock, and {peer.cpu_seconds / cpu:.0f} in CPU time")
    return int(statuses.keys() != old.keys() or not theirs or bool(theirs - ours) or peer.cpu_seconds < 30 * cpu)


if __name__ == "__main__":
    sys.exit(main())
