"""Which of a file's images a chip's driver would load.

A *unit* is one fatbin, bundle or archive in the file. It holds the same code for several chips, of which one loads.
"""

import re
from collections.abc import Iterable

from kernelgate.runners._chips.table import Chip, HipChip, XpuChip
from kernelgate.runners._images.records import Code

_SM = re.compile(r"sm_(?P<major>\d+)(?P<minor>\d)(?P<suffix>[af]?)")
_FEATURES = re.compile(r"(?<=^sm_\d\d)a$|(?<=^sm_\d{3})[af]$|:.*")
# NVIDIA promises that a cubin runs on later chips of its generation only outside Tegra.
_TEGRA = ("sm_53", "sm_62", "sm_72", "sm_87", "sm_101")


def loadable_code(codes: Iterable[Code], chip: Chip) -> list[Code]:
    """Return the machine code that the chip's driver would load: of each unit, the image nearest to the chip.

    A unit that was built with xnack both on and off gives two images.
    """
    return [code for unit in _units(codes, chip) for code in _nearest_machine_code(unit, chip)]


def without_code_for(codes: Iterable[Code], chip: Chip) -> list[Code]:
    """Return the images of every unit that is for the chip's backend but has no machine code for the chip."""
    return [code for unit in _units(codes, chip) if not _nearest_machine_code(unit, chip) for code in unit]


def loadable_ptx(codes: Iterable[Code], chip: Chip) -> list[Code]:
    """Return the PTX that the driver would compile, for each unit that has no machine code for the chip."""
    return [code for unit in _units(without_code_for(codes, chip), chip) for code in _nearest_ptx(unit, chip)]


def why_no_code(codes: Iterable[Code], chip: Chip) -> str:
    """Explain why a file has no machine code for the chip, in words that follow the file's name."""
    images = list(codes)
    if ptx := loadable_ptx(images, chip):
        return (
            f"holds only PTX for {chip.name} ({ptx[0].chip}), whose registers the driver assigns when it loads it; "
            f"build it for {chip.target}"
        )
    names = {code.chip if code.is_machine_code else f"{code.kind.upper()} for {code.chip}" for code in images}
    return f"holds no code for {chip.name}; it has {', '.join(sorted(names, key=by_number)) or 'no GPU code'}"


def bare_target(target: str) -> str:
    """Return a target without its features: sm_90 for sm_90a, and gfx90a for gfx90a:xnack-."""
    return _FEATURES.sub("", target)


def by_number(target: str) -> list[str]:
    """Return a sort key that puts sm_90 before sm_100."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", target)]


def _units(codes: Iterable[Code], chip: Chip) -> Iterable[list[Code]]:
    """Group the images of the chip's backend by their unit."""
    units: dict[str, list[Code]] = {}
    for code in codes:
        if code.backend == chip.backend:
            units.setdefault(code.unit, []).append(code)
    return units.values()


def _nearest_machine_code(unit: list[Code], chip: Chip) -> list[Code]:
    return _nearest([code for code in unit if code.is_machine_code], chip)


def _nearest_ptx(unit: list[Code], chip: Chip) -> list[Code]:
    return _nearest([code for code in unit if code.kind == "ptx"], chip)


def _nearest(images: list[Code], chip: Chip) -> list[Code]:
    """Return the loadable images that were built for the target nearest to the chip."""
    ranks = [_rank(code, chip) for code in images]
    best = max(ranks, default=0)
    return [code for code, rank in zip(images, ranks, strict=True) if rank and rank == best]


def _rank(code: Code, chip: Chip) -> int:
    """Return 0 if the chip cannot load an image, and otherwise a number that is higher for a nearer target."""
    if not isinstance(chip, HipChip | XpuChip):
        return _cuda_rank(code, chip)
    target = bare_target(code.chip)
    if target == chip.target:
        return 2
    return 1 if target in chip.also_runs else 0


def _cuda_rank(code: Code, chip: Chip) -> int:
    built, wanted = _SM.fullmatch(code.chip), _SM.fullmatch(chip.target)
    if not (built and wanted):
        return 0
    number, wanted_number = (int(match["major"] + match["minor"]) for match in (built, wanted))
    if built["suffix"] == "a" or (code.kind == "cubin" and chip.target in _TEGRA):
        loads = number == wanted_number
    elif code.kind == "ptx" and not built["suffix"]:
        loads = number <= wanted_number
    else:
        loads = number <= wanted_number and built["major"] == wanted["major"]
    # The driver's choice between sm_90 and sm_90a is not documented, so they rank alike.
    return number if loads else 0
