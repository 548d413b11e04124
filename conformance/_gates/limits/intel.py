"""Gate 5 on an Intel GPU: the card must match its chip's row, and each loaded kernel its image."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, replace

from kernelgate._declare.faults import ChipFault
from kernelgate._judge.check import Finding, GateResult
from kernelgate._launch.harness import Harness
from kernelgate._launch.image_harness import ImageHarness
from kernelgate.receipts._format.outcomes import Outcome
from kernelgate.runners._chips import table
from kernelgate.runners._chips.rules import card_problems
from kernelgate.runners._chips.table import Chip, XpuChip
from kernelgate.runners._drivers.opencl.xpu import Card, Loaded, XpuDevice, XpuFunction
from kernelgate.runners._images.records import Usage

# Some drivers round a kernel's scratch up to a power of two, and to this at least.
_LEAST_SCRATCH_BYTES = 1024


def add_card(result: GateResult, harness: Harness, targets: Sequence[Chip], planted: ChipFault) -> None:
    """Add to a result how the card differs from its row, and each loaded kernel from its image."""
    assert isinstance(harness, ImageHarness)
    assert isinstance(harness.device, XpuDevice)
    card = harness.device.card
    functions = [function for function in harness.functions().values() if isinstance(function, XpuFunction)]
    row = _row_of(card, targets, {function.target for function in functions})
    result.figures["card"] = asdict(card) | {"chip": row.name if row else None}
    if row is None:
        unknown = [f"no chip's row has the card's PCI id, {card.pci_id or 0:#06x}"]
    else:
        problems = card_problems(replace(row, **planted.row), **asdict(_in_whole_cores(card, row)))
        result.findings += [Finding("card-mismatch", problem) for problem in problems]
        unknown = _unreported(card, "the card")
    for function in functions:
        if function.usage is None:
            unknown.append(f"the driver gives no zebin to compare {function.name} with")
            continue
        unknown += _unreported(function.loaded, function.name)
        usage = replace(function.usage, **planted.usage)
        for what, loaded, said in _differences(function.loaded, usage):
            summary = f"the driver loaded {function.name} with {what} {loaded}; its image says {said}"
            result.findings.append(Finding("image-mismatch", summary))
    if row is not None and not unknown:
        result.detail += f"; the card is as the row of {row.name} says"
    elif targets or planted.usage or planted.row:
        result.outcome, result.detail = Outcome.NOT_RUN, "; ".join(unknown)
    else:
        # A project that targets no Intel chip has asked only whether the launches fit this device.
        result.detail = "; ".join([result.detail, *unknown])


def _row_of(card: Card, targets: Sequence[Chip], compiled_for: Collection[str | None]) -> XpuChip | None:
    """Find the card's row by its PCI id, or else by the chip that the driver compiled for."""
    rows = [chip for chip in (*targets, *table.built_in().values()) if isinstance(chip, XpuChip)]
    matches = [row for row in rows if card.pci_id in row.pci_ids] + [row for row in rows if row.target in compiled_for]
    return matches[0] if matches else None


def _in_whole_cores(card: Card, row: XpuChip) -> Card:
    """Correct for drivers that count each half of a dg2's Xe-core: an A770 then has 64 of 8 EUs, not 32 of 16."""
    if row.target != "dg2" or card.cores is None or card.eus_per_core != row.eus_per_core // 2:
        return card
    return replace(card, cores=-(-card.cores // 2), eus_per_core=row.eus_per_core)


def _unreported(facts: Card | Loaded, subject: str) -> list[str]:
    return [f"the driver does not tell {key} of {subject}" for key, value in asdict(facts).items() if value is None]


def _differences(loaded: Loaded, usage: Usage) -> Iterator[tuple[str, int, int | None]]:
    if loaded.sub_group is not None and loaded.sub_group != usage.sub_group:
        yield "sub-group size", loaded.sub_group, usage.sub_group
    if loaded.shared_bytes != usage.shared_bytes:
        yield "SLM size", loaded.shared_bytes, usage.shared_bytes
    # The image's figure holds private memory too, so the driver's may be the smaller.
    most = usage.spill_bytes
    if most > 0:
        most = max(1 << (most - 1).bit_length(), _LEAST_SCRATCH_BYTES)
    if loaded.spill_bytes is not None and loaded.spill_bytes > most:
        yield "spill size", loaded.spill_bytes, usage.spill_bytes
    if usage.parameters is not None and loaded.arguments != len(usage.parameters):
        yield "argument count", loaded.arguments, len(usage.parameters)
