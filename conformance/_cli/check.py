"""`kernelgate check`: test a solution to a problem in KernelBench's form.

It exits 0 on a pass, and 1 if the solution fails, does not import or is unproven. It exits 2 for bad usage, for a file
that is not Python or lacks the expected names, and for a problem that cannot be traced as a reference.

A large problem is scaled down to --max-elements. Its module-level integers are halved, first the batch size and then
the largest, for as long as `Model` still runs. The solution's integers change with them, where name and value are the
same. A problem that cannot get small enough is still checked if it has at most 2^24 elements.

The solution runs only in a worker process. It fails if it crashes, hangs or exits, or if it patches PyTorch so that
`Model` computes something else. Its import and its first launch get 20 times --timeout, and at least 120 seconds. The
worker is not a sandbox, so use a container for code that you distrust. The problem is trusted.

--json prints `verdict` (pass, fail, incomplete or void), `seed`, `device`, `scaled`, `kernels`, `gates` and `controls`.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from kernelgate._catalog import GATES
from kernelgate._cli.output import print_lines
from kernelgate._judge.request import Settings
from kernelgate._problems import files
from kernelgate._problems.job import Job
from kernelgate._project.settings import InputError
from kernelgate._run.worker import Worker, control_workers
from kernelgate.receipts._format.outcomes import Verdict
from kernelgate.receipts._progress import Progress
from kernelgate.receipts._render.escaping import one_line
from kernelgate.references._errors import DeclarationError
from kernelgate.references._formats import MATRIX_TYPES
from kernelgate.references._formula.options import OPTION_NAMES, Options

if TYPE_CHECKING:
    from kernelgate._check.report import Report

# JSON numbers are exact up to here.
_NUMBER_LIMIT = 2**53
_MOST_NAME = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problem", type=Path, help="a file with Model, get_inputs and get_init_inputs")
    add("solution", type=Path, help="a file with ModelNew")
    add(
        "--timeout",
        type=_positive,
        default=30.0,
        metavar="SECONDS",
        help="the longest that one launch may take (default: 30)",
    )
    add("--json", action="store_true", help="print JSON in place of the text")
    add_problem_arguments(parser)


def add_problem_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `job_for` reads."""
    add = parser.add_argument
    add(
        "--seed",
        type=_integer,
        default=int.from_bytes(os.urandom(4)),
        metavar="N",
        help="the inputs' seed (default: random)",
    )
    add("--device", choices=("cpu", "cuda", "xpu", "mps"), help="where to run (default: cuda or xpu, or else cpu)")
    add(
        "--max-elements",
        type=_integer,
        default=2**18,
        metavar="N",
        help="scale the problem down until no tensor has more; 0 keeps its sizes (default: %(default)s)",
    )
    add("--eval", action="store_true", help="call eval() on both models, which turns dropout off")
    add(
        "--domain",
        type=_domain,
        metavar="LOW,HIGH",
        help="the range of all floating-point inputs, as --domain=-8,8 or finite",
    )
    add = parser.add_argument_group("what is less exact on purpose").add_argument
    add("--matmul", choices=list(MATRIX_TYPES), help="the type to which a matrix product's operands may be rounded")
    add("--accum", metavar="TYPE", help="the type of sums (default: f32)")
    add("--fast-math", action="store_true", help="elementary functions have fast math's error bounds")
    add("--flush-subnormals", action="store_true", help="f16 subnormals may enter a matrix product as zero")
    add("--output-bits", type=int, metavar="N", help="an output may err by 2^-N of the largest size in its row")
    add("--output-floor", type=_positive, metavar="X", help="for --output-bits, smaller sizes count as this")


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise InputError("check needs PyTorch: pip install 'kernelgate[torch]'")
    files.parse(arguments.problem)
    if not files.may_define(arguments.solution, "ModelNew"):
        raise InputError(f"{arguments.solution} has no ModelNew; name the problem first, and then the solution")
    if arguments.solution.samefile(arguments.problem):
        raise InputError("the solution needs a file of its own, since the problem runs in this process")
    settings = Settings(arguments.seed, timeout=arguments.timeout)
    with (
        contextlib.closing(Worker("kernelgate._problems.worker", settings)) as worker,
        control_workers(settings) as others,
    ):
        # Each process takes seconds to import PyTorch.
        worker.start()
        progress = Progress()
        with progress.step("importing PyTorch"):
            from kernelgate._problems.run import check_solution, verdict_of
        with progress.step(f"reading {arguments.problem.name}"):
            job = job_for(arguments.problem, arguments)
        if not arguments.json:
            print_lines(_heading(job, arguments.max_elements))
            sys.stdout.flush()
        report = check_solution(worker, others, job, arguments.solution, arguments.timeout, progress)
    verdict = verdict_of(report)
    if arguments.json:
        print(json.dumps(_as_json(job, report, verdict), indent=2))
    else:
        print_lines(_lines(job, report, verdict))
    return 0 if verdict is Verdict.PASS else 1


def job_for(problem: Path, arguments: argparse.Namespace) -> Job:
    """Return a problem as the options have it checked. Raise `InputError` if it cannot be."""
    from kernelgate._problems.problem import choose_device
    from kernelgate._problems.scaling import scale_down

    given = {name: getattr(arguments, name, None) for name in (*OPTION_NAMES, "accum", "domain")}
    options = {name: value for name, value in given.items() if value is not None and value is not False}
    try:
        Options(**{name: options[name] for name in OPTION_NAMES if name in options})
    except DeclarationError as error:
        raise InputError(str(error)) from None
    device = choose_device(arguments.device)
    scaled = scale_down(problem, arguments.max_elements) if arguments.max_elements else {}
    return Job(
        problem, arguments.seed, device, arguments.eval, options, scaled, has_own_sizes=not arguments.max_elements
    )


def _heading(job: Job, budget: int) -> Iterator[str]:
    yield f"checking on {job.device}; --seed={job.seed} repeats this run"
    if job.scaled:
        sizes = ", ".join(f"{name} {written} to {checked}" for name, (written, checked) in job.scaled.items())
        yield f"scaled down for --max-elements={budget}: {sizes}"


def _lines(job: Job, report: "Report", verdict: Verdict) -> Iterator[str]:
    yield from str(report).split("\n")
    if kernels := _kernels(report):
        yield f"ran on {job.device}:"
        yield from (f"  {one_line(name, _MOST_NAME)}" for name in kernels)
    elif verdict is Verdict.PASS:
        yield f"no kernel was seen to run on {job.device}"
    if job.scaled and verdict is Verdict.FAIL:
        yield "if the solution has the problem's sizes built in, check it with --max-elements=0"
    yield f"VERDICT {verdict}{', scaled down' if job.scaled else ''}"


def _as_json(job: Job, report: "Report", verdict: Verdict) -> dict[str, Any]:
    return {
        "verdict": verdict,
        "seed": job.seed,
        "device": job.device,
        "scaled": {name: size._asdict() for name, size in job.scaled.items()},
        "kernels": _kernels(report),
        "gates": {
            GATES[request.gate].name: {
                "outcome": result.outcome,
                "detail": result.detail,
                "findings": json.loads(msgspec.json.encode(result.findings)),
            }
            for request, result in report.checks.items()
        },
        "controls": [
            {"gate": GATES[request.gate].name, "name": request.fault, "outcome": result.outcome}
            for request, result in report.controls.items()
        ],
    }


def _kernels(report: "Report") -> list[str]:
    return sorted({name for result in report.checks.values() for name in result.facts.get("kernels", ())})


def _integer(text: str) -> int:
    if not text.isdecimal() or int(text) >= _NUMBER_LIMIT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number below 2^53")
    return int(text)


def _positive(text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _domain(text: str) -> str | tuple[float, float]:
    low, _, high = text.partition(",")
    if text != "finite" and not _number(low) < _number(high):
        raise argparse.ArgumentTypeError(f"{text!r} is neither 'finite' nor a range such as -8,8")
    return text if text == "finite" else (float(low), float(high))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
