"""Score the gates and `assert_close` on the same mutants. Other arguments narrow the set, as pytest's do.

Other projects' files come from the clones under $CHECKOUTS, and a project that is missing prints how to get it.
Survivors were read, and mutation/labels.tsv has those that are still right. Any other survivor counts as missed.
"""

import argparse
import contextlib
import csv
import functools
import hashlib
import json
import multiprocessing
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import peers
from real.projects import PROJECTS

from kernelgate._inputs.shapes import all_shapes
from kernelgate._judge.request import Mutation, Settings
from kernelgate._launch.heartbeat import Heartbeat
from kernelgate._mutation.campaign import Effort
from kernelgate._mutation.planting import Planter
from kernelgate._mutation.subject import COUNTED, Fate
from kernelgate._plugin.children.mutating import Selection
from kernelgate._run.checker import Checker
from kernelgate.receipts._format.statement import read
from kernelgate.runners._errors import DeviceLostError, KernelFaultError

HERE = Path(__file__).resolve().parent
LABELS = HERE / "mutation/labels.tsv"


# The split is by project, and was fixed before any survivor was read. The figure of the second set is that of
# its first run.
SETS = {
    "tuning": [
        *("fixtures", "leetcuda", "llama2", "liger", "ggml_opencl"),
        *("llmc_cuda", "llmc_c", "sgemm", "cuda_samples", "clblast", "tutorials"),
    ],
    "held_out": ["yalm", "llama2_cu", "darknet", "sgemm_practice", "nvidia_blog", "shoc", "mygemm"],
}
# These are declared in real/, and the other projects in mutation/.
REAL = {"liger": "rms_norm geglu softmax", "ggml_opencl": "norm rms_norm rms_norm_mul gelu sum_rows cumsum argmax"}
FIXTURES = {"linear": "linear", "reductions": "argmax row_sum row_max"}
MUTANTS_OF_EACH = 40
PEER = "assert_close"
# The float64 values of a larger shape take longer than all of a kernel's mutants.
MOST_PEER_ELEMENTS = 1 << 22
PEER_SECONDS = 10


def paths_of(project):
    """Return what pytest is to collect for a project."""
    if project == "fixtures":
        return [
            f"{HERE.parent}/fixtures/{folder}/contract_{folder}.py::{name}::gate{gate}-cuda"
            for folder, names in FIXTURES.items()
            for name in names.split()
            for gate in range(1, 6)
        ]
    if project not in REAL:
        return [f"{HERE}/mutation/contract_{project}.py"]
    if how := PROJECTS[project].missing():
        print(f"{project} is left out: {how}")
        return []
    return [f"{HERE}/real/contract_{project}.py::{name}" for name in REAL[project].split()]


@functools.cache
def planter_on(backend, index):
    checker = Checker(Settings(seed=0, devices=() if index is None else (f"{backend}={index}",)), Heartbeat())
    return checker, Planter(checker)


@functools.lru_cache(maxsize=1)
def peer_cases(kernel):
    """Draw normal values at the gates' own shapes, which are more than most tests have."""
    shapes = [shape for shape in all_shapes(kernel) if kernel.op.elements(shape) <= MOST_PEER_ELEMENTS]
    return [peers.case_for(kernel, shape, peers.PEERS[PEER][1], np.random.default_rng(0)) for shape in shapes]


def answer(connection):
    """Say which of some cases the peer accepts: of all, or else up to the first that it does not."""
    for file, name, request, files, numbers in iter(connection.recv, None):
        kernel, (checker, planter) = peers.kernels(file)[name], planter_on(request.backend, request.spare)
        harness = checker.harness(planter.mutant(kernel, Mutation(files)), request.variant, request.backend)
        cases, accepted = peer_cases(kernel), []
        connection.send("ready")
        try:
            for number in numbers or range(len(cases)):
                if peers.passes(harness, PEER, *cases[number]):
                    accepted.append(number)
                elif numbers:
                    break
        except DeviceLostError:
            return
        except KernelFaultError:
            pass
        connection.send(accepted)


class Peer:
    """The peer in a process of its own. A mutant that ends that process, or takes too long, is accepted nowhere."""

    process = None

    def accepted(self, subject, files, numbers=None):
        is_new = self.process is None
        if is_new:
            self.connection, theirs = multiprocessing.Pipe()
            self.process = multiprocessing.get_context("spawn").Process(target=answer, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        with contextlib.suppress(EOFError, ConnectionError):
            self.connection.send((str(subject.kernel.file), subject.kernel.name, subject.requests[0], files, numbers))
            self.connection.recv()
            if self.connection.poll(PEER_SECONDS if numbers else None):
                return self.connection.recv()
        self.close()
        # An earlier mutant may have spoilt the process. On a GPU, a fault is reported and is the mutant's own.
        return [] if is_new or subject.backend == "cuda" else self.accepted(subject, files, numbers)

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
        self.process = None


def key_of(campaign, tried):
    """Name a mutant by a hash of its change, which holds none of the code."""
    subject = campaign.subject
    parts = (subject.kernel.file.name, subject.kernel.name, subject.backend, tried.mutant.file.name, *tried.diff)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


def records_of(campaign, peer):
    """Yield each mutant that ran. The peer is spared the shapes at which it rejects the kernel itself."""
    subject = campaign.subject
    fair = peer.accepted(subject, ())
    for each in campaign.tried:
        if each.trial.fate in COUNTED:
            kill = each.trial.kill
            # A new process takes long on a GPU, so the peer is given the mutants that stop the device.
            stops_gpu = subject.backend == "cuda" and kill is not None and kill.ends_process
            yield {
                "key": key_of(campaign, each),
                "project": subject.kernel.file.stem.removeprefix("contract_"),
                "kernel": subject.kernel.name,
                "language": "triton"
                if subject.kernel.framework
                else {"cpu": "c"}.get(subject.backend, subject.backend),
                "kind": each.mutant.kind.value,
                "file": each.mutant.file.name,
                **each.diff._asdict(),
                "killed": each.trial.fate is Fate.KILLED,
                "why": f"{kill.gate} {kill.finding.reason}" if kill else each.advice,
                "peer": (stops_gpu or peer.accepted(subject, each.files(), fair) != fair) if fair else None,
            }


def run(arguments, results):
    """Add each kernel's mutants to a file, as soon as they are judged."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Peer()) as peer:
        selection = Selection(Path(folder, "gates.json"))
        selection.run(["-q", "--kg-timeout=10", *arguments])
        if not Path(folder, "gates.json").is_file():
            sys.exit("no kernel was checked")
        predicate = read(Path(folder, "gates.json")).predicate
        for campaign in selection.campaigns(predicate, Effort(MUTANTS_OF_EACH, advises=False)):
            counts = ", ".join(f"{campaign.count(fate)} {fate}" for fate in Fate)
            print(f"{campaign.subject.id} on {campaign.subject.backend}: {campaign.obstacle or counts}", flush=True)
            lines = [json.dumps(record) + "\n" for record in records_of(campaign, peer)] if campaign.tried else []
            with results.open("a") as file:
                file.writelines(lines)


def score(records):
    """Print each survivor that is not known to be right, and a table."""
    with LABELS.open() as file:
        right = {row["key"] for row in csv.DictReader(file, delimiter="\t")}
    rows, kernels = defaultdict(Counter), defaultdict(set)
    for each in records:
        is_wrong = each["killed"] or each["key"] not in right
        if is_wrong and not each["killed"]:
            print("MISSED {key} {kernel}, {file}:{line}: {why}\n  - {before}\n  + {after}".format(**each))
        for name in (each["language"], "all"):
            kernels[name].add((each["project"], each["kernel"], each["language"]))
            rows[name].update(run=1, killed=each["killed"], wrong=is_wrong)
            if is_wrong and each["peer"] is not None:
                rows[name].update(asked=1, peer=each["peer"])
    print(f"| Language | Kernels | Mutants | Killed | Still right | Missed | Killed of the wrong | `{PEER}` |")
    print("|---" * 8 + "|")
    for name, row in sorted(rows.items(), key=lambda item: (item[0] == "all", item[0])):
        run, killed, wrong, asked, peer = (row[column] for column in ("run", "killed", "wrong", "asked", "peer"))
        counts = f"{len(kernels[name])} | {run} | {killed} ({killed / run:.1%}) | {run - wrong} | {wrong - killed}"
        print(f"| {name} | {counts} | {killed / wrong:.1%} | {peer / max(asked, 1):.1%} of {asked} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("set", choices=[*SETS, "none"], help="with none, only the given paths, or only --results")
    parser.add_argument("--results", type=Path, metavar="FILE", help="add to this file, and score all that it has")
    arguments, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        results = arguments.results or Path(folder, "results.jsonl")
        paths = [path for project in SETS.get(arguments.set, ()) for path in paths_of(project)]
        if selected := [*paths, *others]:
            run(selected, results)
        lines = results.read_text().splitlines() if results.is_file() else []
    score({record["key"]: record for record in map(json.loads, lines)}.values())
    return 0 if lines else "no mutant ran"


if __name__ == "__main__":
    sys.exit(main())
