"""Which of a file's images a chip's driver would load."""

import re
from collections.abc import Iterable

from kernelgate.runners._chips.table import Chip, HipChip, XpuChip
from kernelgate.runners._images.records import Code

_SM = re.compile(r"sm_(\d+)(\d)([af]?)")
_FEATURES = re.compile(r"(?<=^sm_\d\d)a$|(?<=^sm_\d{3})[af]$|:.*")
# NVIDIA promises that a cubin runs on later chips of its generation only outside Tegra.
_TEGRA = ("sm_53", "sm_62", "sm_72", "sm_87", "sm_101")


def serving(codes: Iterable[Code], chip: Chip) -> list[Code]:
    """Of each unit, the machine code that is nearest to the chip. With xnack on and off, that may be two images."""
    return [code for unit in _units(codes, chip) for code in _best(unit, chip, machine_code=True)]


def unserved(codes: Iterable[Code], chip: Chip) -> list[Code]:
    """The images of the units, of the chip's backend, that have no machine code for it."""
    return [code for unit in _units(codes, chip) if not _best(unit, chip, machine_code=True) for code in unit]


def loadable_ptx(codes: Iterable[Code], chip: Chip) -> list[Code]:
    """Of each unit without machine code for the chip, the PTX that its driver would compile."""
    return [code for unit in _units(unserved(codes, chip), chip) for code in _best(unit, chip, machine_code=False)]


def no_code(codes: Iterable[Code], chip: Chip) -> str:
    """Why nothing serves the chip, to read on from a file's name."""
    held = list(codes)
    if ptx := loadable_ptx(held, chip):
        return (
            f"holds only PTX for {chip.name} ({ptx[0].chip}), whose registers the driver settles when it loads it; "
            f"build it for {chip.target}"
        )
    names = {code.chip if code.is_machine_code else f"{code.kind.upper()} for {code.chip}" for code in held}
    return f"holds no code for {chip.name}; it has {', '.join(sorted(names, key=by_number)) or 'no GPU code'}"


def bare_target(target: str) -> str:
    """Without its features: sm_90 for sm_90a, and gfx90a for gfx90a:xnack-."""
    return _FEATURES.sub("", target)


def by_number(target: str) -> list[str]:
    """A sort key that puts sm_90 before sm_100."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", target)]


def _units(codes: Iterable[Code], chip: Chip) -> Iterable[list[Code]]:
    units: dict[str, list[Code]] = {}
    for code in codes:
        if code.backend == chip.backend:
            units.setdefault(code.unit, []).append(code)
    return units.values()


def _best(unit: list[Code], chip: Chip, *, machine_code: bool) -> list[Code]:
    wanted = [code for code in unit if (code.is_machine_code if machine_code else code.kind == "ptx")]
    ranks = [_rank(code, chip) for code in wanted]
    best = max(ranks, default=0)
    return [code for code, rank in zip(wanted, ranks, strict=True) if rank and rank == best]


def _rank(code: Code, chip: Chip) -> int:
    """Higher is nearer, and 0 does not load."""
    if isinstance(chip, HipChip | XpuChip):
        target = bare_target(code.chip)
        return 2 if target == chip.target else int(target in chip.also_runs)
    built, wanted = _SM.fullmatch(code.chip), _SM.fullmatch(chip.target)
    if not (built and wanted):
        return 0
    number, wanted_number, suffix = int(built[1] + built[2]), int(wanted[1] + wanted[2]), built[3]
    if suffix == "a" or (code.kind == "cubin" and chip.target in _TEGRA):
        loads = number == wanted_number
    else:
        loads = number <= wanted_number and (built[1] == wanted[1] or (code.kind == "ptx" and not suffix))
    # The driver's choice among sm_90 and sm_90a is not documented, so both count.
    return number if loads else 0
