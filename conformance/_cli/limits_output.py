"""What `kernelgate limits` prints. A library has 100,000 rows, so each is written as it is made."""

import functools
import json
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelgate._cli.output import print_lines
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.receipts._render.escaping import one_line
from kernelgate.receipts._text import counted
from kernelgate.runners._api.limits import Demand
from kernelgate.runners._chips.survey import KernelOnChip
from kernelgate.runners._images.records import Usage
from kernelgate.runners._images.symbols import readable

_JSON_VERSION = 1
_ALIGNED_LEFT = ("chip", "code", "nearest limit")
_fields_that_cells_show = operator.attrgetter(
    "registers", "shared_bytes", "spill_bytes", "sub_group", "required_threads", "max_threads", "cluster"
)


@dataclass(frozen=True)
class LimitsReport:
    """The result of the command. `problems` fail it, as a broken rule in `rows` does, and `notes` do not."""

    image: str
    is_launch: bool
    rows: list[KernelOnChip]
    problems: list[str]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return bool(self.rows) and not self.problems and not any(row.fit and row.fit.broken for row in self.rows)


def write_json(report: LimitsReport) -> None:
    """Print the report as JSON, with one kernel on each line."""
    head = {
        "version": _JSON_VERSION,
        "image": report.image,
        "outcome": Outcome.PASS if report.passed else Outcome.FAIL,
        "problems": [*report.problems, *_broken_rules(report)],
        "notes": report.notes,
    }
    print(json.dumps(head).removesuffix("}"), '"kernels": [', sep=", ")
    for number, row in enumerate(report.rows, 1):
        print(json.dumps(_kernel_json(row)), end=",\n" if number < len(report.rows) else "\n")
    print("]}")


def write_table(report: LimitsReport) -> None:
    """Print the report as a table, followed by its notes and failures."""
    if report.rows:
        _write_rows(report)
    print_lines(_conclusions(report))


def _conclusions(report: LimitsReport) -> Iterator[str]:
    if any(row.usage.reserved_bytes for row in report.rows):
        yield "note: shared is the kernel's own; from sm_90 on, cuobjdump adds 1024 bytes that the driver reserves"
    yield from (f"note: {note}" for note in report.notes)
    yield from (f"FAIL {problem}" for problem in (*_broken_rules(report), *report.problems))
    if report.passed:
        kernels = counted(len({row.usage.name for row in report.rows}), "kernel")
        chips = ", ".join(dict.fromkeys(row.chip for row in report.rows))
        outcome = f"the launch of {kernels} fits {chips}" if report.is_launch else f"{kernels} for {chips}"
        yield f"OK {report.image}: {outcome}"


def _write_rows(report: LimitsReport) -> None:
    """Print the table. A library has few distinct rows of numbers and repeats its names, so each is laid out once."""
    keys = [(row.chip, row.code.chip, id(row.fit), _fields_that_cells_show(row.usage)) for row in report.rows]
    distinct_rows = dict(zip(keys, report.rows, strict=True))
    cells = {key: _cells(row, report.is_launch) for key, row in distinct_rows.items()}
    columns = [name for name in cells[keys[0]] if any(each[name] for each in cells.values())]
    widths = {name: max(len(name), *(len(each[name]) for each in cells.values())) for name in columns}

    def padded(texts: dict[str, str]) -> str:
        return one_line("  ".join(_aligned(name, texts[name] or "-", width) for name, width in widths.items()))

    lines = {key: padded(each) for key, each in cells.items()}
    kernel = functools.cache(lambda symbol: one_line(readable(symbol) or "?"))
    print(padded({name: name for name in columns}), "kernel", sep="  ")
    for key, row in zip(keys, report.rows, strict=True):
        print(f"{lines[key]}  {kernel(row.usage.name)}")


def _aligned(column: str, text: str, width: int) -> str:
    return text.ljust(width) if column in _ALIGNED_LEFT else text.rjust(width)


def _broken_rules(report: LimitsReport) -> Iterator[str]:
    for row in report.rows:
        if row.fit is None:
            continue
        for demand in row.fit.broken:
            yield f"{readable(row.usage.name)} on {row.chip}: {demand.message} [{demand.rule}]"


def _cells(row: KernelOnChip, is_launch: bool) -> dict[str, str]:
    """Return a row's text by column. The table leaves out a column that is empty in every row."""
    usage, fit = row.usage, row.fit
    fits = fit is not None and not fit.broken
    threads = str(math.prod(row.launch.threads)) if row.launch and (fits or is_launch) else ""
    return {
        "chip": row.chip,
        "code": "" if row.code.chip == row.chip else row.code.chip,
        "registers": str(usage.registers),
        "shared": str(usage.shared_bytes),
        "spills": str(usage.spill_bytes),
        "sub-group": "" if row.code.backend == "cuda" else str(usage.sub_group),
        "bound": _bound(usage),
        "cluster": "x".join(map(str, usage.cluster or ())),
        "threads" if is_launch else "most threads": threads,
        "occupancy": f"{fit.occupancy:.0%}" if fit and fit.occupancy is not None else "",
        "nearest limit": _nearest(fit.nearest) if fit and (is_launch or not fits) else "",
    }


def _bound(usage: Usage) -> str:
    if usage.required_threads:
        return "x".join(map(str, usage.required_threads))
    return str(usage.max_threads or "")


def _nearest(demand: Demand) -> str:
    if demand.is_broken:
        return f"{demand.rule}: broken"
    return f"{demand.rule}: {demand.used} of {demand.limit}, {demand.headroom} left"


def _kernel_json(row: KernelOnChip) -> dict[str, Any]:
    usage, launch, fit = row.usage, row.launch, row.fit
    return {
        "name": readable(usage.name),
        "symbol": usage.name,
        "chip": row.chip,
        "target": row.code.chip,
        "origin": row.code.unit,
        "registers": usage.registers,
        "shared_bytes": usage.shared_bytes,
        "reserved_shared_bytes": usage.reserved_bytes,
        "spill_bytes": usage.spill_bytes,
        "sub_group": usage.sub_group,
        "launch_bound": usage.max_threads,
        "required_threads": usage.required_threads,
        "cluster": usage.cluster,
        "parameter_bytes": None if usage.parameters is None else [each.size for each in usage.parameters],
        "threads": launch and math.prod(launch.threads),
        "occupancy": fit and fit.occupancy,
        "nearest": fit and _demand_json(fit.nearest),
        "broken": fit
        and [_demand_json(each) | {"reason": each.reason, "message": each.message} for each in fit.broken],
    }


def _demand_json(demand: Demand) -> dict[str, Any]:
    return {"rule": demand.rule, "used": demand.used, "limit": demand.limit}
