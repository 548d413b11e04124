"""The check of every kernel in a file against the chips that would load it, for `kernelgate limits`."""

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kernelgate.runners._api.device import Geometry, Triple
from kernelgate.runners._chips.loadable import bare_target, loadable_code
from kernelgate.runners._chips.rules import Fit, fit, most_threads
from kernelgate.runners._chips.table import Chip
from kernelgate.runners._images.reading import kernel_symbols, usages
from kernelgate.runners._images.records import Code, Usage
from kernelgate.runners._images.symbols import answers_to

_fields_that_rules_read = operator.attrgetter(
    *(each.name for each in dataclasses.fields(Usage) if each.name not in ("name", "parameters", "spill_bytes"))
)


@dataclass(frozen=True)
class Query:
    """What to check: which chips, which kernel, and which launch.

    Without `chips`, each image is checked against the chips that it was built for. Without `threads`, each kernel gets
    the largest group that it takes.
    """

    known: Mapping[str, Chip]
    chips: Sequence[Chip] = ()
    kernel: str | None = None
    threads: Triple | None = None
    groups: Triple | None = None
    shared_bytes: int | None = None

    @property
    def is_launch(self) -> bool:
        """Whether it gives any part of a launch. If not, it asks for a listing."""
        return (self.threads, self.groups, self.shared_bytes) != (None, None, None)


@dataclass(frozen=True, slots=True)
class KernelOnChip:
    """One kernel, checked against one chip. `launch` and `fit` are None for a chip that is not in the table."""

    chip: str
    code: Code
    usage: Usage
    launch: Geometry | None
    fit: Fit | None


@dataclass
class Survey:
    """The answer to a query, which grows as images are added."""

    query: Query
    rows: list[KernelOnChip] = field(default_factory=list)
    codes: list[Code] = field(default_factory=list)
    #: The symbol of every kernel that was read, selected or not.
    symbols: set[str] = field(default_factory=set)
    #: By chip, the selected kernels of images that the chip may not load. Under None, those of units with only IR.
    _symbols_elsewhere: defaultdict[str | None, set[str]] = field(default_factory=lambda: defaultdict(set))
    _fits: dict[tuple[str, object], tuple[Geometry, Fit]] = field(default_factory=dict)

    def add(self, codes: Iterable[Code]) -> None:
        """Check the kernels of these images, which must come unit by unit."""
        for _, members in itertools.groupby(codes, lambda code: code.unit):
            self._add_unit(list(members))

    def lacking(self, chip: str | None) -> list[str]:
        """Return the selected kernels that have no machine code for a chip, or with None, for any chip."""
        found = {row.usage.name for row in self.rows if chip in (None, row.chip)}
        return sorted(self._symbols_elsewhere[chip] - found)

    def _add_unit(self, unit: list[Code]) -> None:
        self.codes += unit
        # An image is read at most once. Two images of a unit can compare equal, so the key is the identity.
        read: dict[int, list[Usage]] = {}

        def kernels(code: Code) -> list[Usage]:
            if id(code) not in read:
                read[id(code)] = self._selected_kernels(code)
            return read[id(code)]

        if self.query.chips:
            for chip in self.query.chips:
                self._check_on_chip(unit, chip, kernels)
        else:
            self._check_as_built(unit, kernels)

    def _check_on_chip(self, unit: list[Code], chip: Chip, kernels: Callable[[Code], list[Usage]]) -> None:
        loaded = loadable_code(unit, chip)
        self.rows += [self._row(code, usage, chip) for code in loaded for usage in kernels(code)]
        # A named kernel may be compiled for only some of a unit's chips.
        if self.query.kernel or not loaded:
            for code in _machine_code(unit) or unit:
                self._symbols_elsewhere[chip.name].update(usage.name for usage in kernels(code))

    def _check_as_built(self, unit: list[Code], kernels: Callable[[Code], list[Usage]]) -> None:
        machine_code = _machine_code(unit)
        for code in machine_code:
            for chip in _chips_built_for(code, self.query.known) or [None]:
                self.rows += [self._row(code, usage, chip) for usage in kernels(code)]
        if not machine_code:
            self._symbols_elsewhere[None].update(usage.name for usage in kernels(unit[0]))

    def _selected_kernels(self, code: Code) -> list[Usage]:
        """Return an image's kernels that the query selects, and note the symbols of them all."""
        found = usages(code) if code.is_machine_code else list(map(Usage, kernel_symbols(code)))
        self.symbols.update(usage.name for usage in found)
        written = self.query.kernel
        return [usage for usage in found if written is None or answers_to(usage.name, written)]

    def _row(self, code: Code, usage: Usage, chip: Chip | None) -> KernelOnChip:
        if chip is None:
            return KernelOnChip(bare_target(code.chip), code, usage, None, None)
        # A large library has few distinct sets of resources.
        key = chip.name, _fields_that_rules_read(usage)
        if key not in self._fits:
            query, largest = self.query, most_threads(usage, chip)
            groups, threads = query.groups or largest.groups, query.threads or largest.threads
            launch = Geometry(groups, threads, query.shared_bytes or 0)
            self._fits[key] = launch, fit(launch, usage, chip)
        return KernelOnChip(chip.name, code, usage, *self._fits[key])


def _machine_code(unit: list[Code]) -> list[Code]:
    return [code for code in unit if code.is_machine_code]


def _chips_built_for(code: Code, known: Mapping[str, Chip]) -> Sequence[Chip | None]:
    """Return the known chips that an image was built for. Generic code was built for every chip that loads it."""
    target = bare_target(code.chip)
    if target in known:
        return [known[target]] if known[target].backend == code.backend else []
    exact = [chip for chip in known.values() if (chip.backend, chip.target) == (code.backend, target)]
    if exact or code.backend == "cuda":
        return exact
    return [chip for chip in known.values() if loadable_code([code], chip)]
