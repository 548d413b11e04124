"""The kernels in a declaration's images that neither it nor any other declaration launches."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelgate._judge.check import Finding, GateResult
from kernelgate._launch.harness import Harness, KernelNames
from kernelgate.receipts._text import abridged
from kernelgate.runners._images import symbols

_SHOWN = 8
_RECORDED = 1000


def add_unlaunched(result: GateResult, own: Sequence[Harness], others: Iterable[KernelNames], is_error: bool) -> None:
    """Add to a result the kernels that nothing launches.

    `others` are what the other variants launch, and the declarations that share a file. Each may cost a trace.
    """
    left = {kernel for harness in own for kernel in harness.available_kernels()}
    # A kernel that is listed by its symbol, as an overload is, answers to nothing else.
    by_plain_name: dict[tuple[Path, str], KernelNames] = {}
    for path, name in left:
        if not name.startswith("_Z"):
            by_plain_name.setdefault((path, symbols.plain_name(name)), set()).add((path, name))
    for launched in itertools.chain((harness.launched for harness in own), others):
        left.difference_update(
            launched, *(by_plain_name.get((path, symbols.plain_name(name)), ()) for path, name in launched)
        )
        if not left:
            break
    by_file: dict[str, list[str]] = {}
    for path, name in sorted(left):
        by_file.setdefault(path.name, []).append(name)
    for file, names in by_file.items():
        result.figures.setdefault("unlaunched", {})[file] = names[:_RECORDED]
        summary = f"no declaration launches {abridged(names, _SHOWN)} in {file}"
        result.detail += f"; {summary}"
        if is_error:
            result.findings.append(Finding("unlaunched", summary, lines=["only collected declarations count"]))
