"""Follow kernels that were renamed or moved, so that neither looks like a loss."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from kernelgate.receipts._compare.changes import Level
from kernelgate.receipts._compare.contracts import contract_changes
from kernelgate.receipts._format.contracts import Contract, KernelRecord

# Sources that are not text. A contract lists them only among its files.
_IMAGES = (".cubin", ".fatbin", ".spv", ".zebin", ".hsaco", ".co", ".hipfb")


def moves(old: Sequence[KernelRecord], new: Sequence[KernelRecord]) -> dict[str, str]:
    """Return the new id of each kernel that left its own, by its old id.

    A new kernel succeeds at most one old one. It must promise at least as much, or else have the same name.
    """
    old_ids, new_ids = {kernel.id for kernel in old}, {kernel.id for kernel in new}
    left = [kernel for kernel in old if kernel.id not in new_ids]
    came = [kernel for kernel in new if kernel.id not in old_ids]
    arrivals = [kernel for kernel in came if isinstance(kernel, Contract)]
    # Those that kept their names choose first.
    names = {kernel.name for kernel in arrivals}
    departures = sorted((each for each in left if isinstance(each, Contract)), key=lambda each: each.name not in names)
    found = _pair_up({kernel.id: _successors(kernel, arrivals) for kernel in departures})
    left = [kernel for kernel in left if kernel.id not in found]
    came = [kernel for kernel in came if kernel.id not in found.values()]
    left_names, came_names = Counter(kernel.name for kernel in left), Counter(kernel.name for kernel in came)
    ids = {kernel.name: kernel.id for kernel in came}
    by_name = {each.id: ids[each.name] for each in left if left_names[each.name] == came_names[each.name] == 1}
    return found | by_name


def following(contract: Contract, moved: Mapping[str, str]) -> Contract:
    """Return an old contract with `replaces` under the name that its target has now."""
    renamed = {old.rpartition("::")[2]: new.rpartition("::")[2] for old, new in moved.items()}
    return replace(contract, replaces=renamed[contract.replaces]) if contract.replaces in renamed else contract


def sources_of(contract: Contract) -> set[str]:
    """Return the files that a declaration names in `source=` or `library=`, without their headers."""
    images = (name for name in contract.files if name.endswith(_IMAGES) and contract.op)
    return {*(source.file for source in contract.compiled), *images, *([contract.library] if contract.library else [])}


def _successors(old: Contract, arrivals: Sequence[Contract]) -> list[str]:
    """List the new kernels that promise all that an old one did, likeliest first."""
    # Where its source is still declared, no declaration of other code can take its place.
    pool = [new for new in arrivals if sources_of(old) & sources_of(new)] or arrivals
    fitting = [new for new in pool if bool(new.op) == bool(old.op) and not _is_weaker(old, new)]
    return [new.id for new in sorted(fitting, key=lambda new: new.name != old.name)]


def _is_weaker(old: Contract, new: Contract) -> bool:
    # What it replaces, and its files, may have been renamed too.
    comparable = replace(old, replaces=UNSET, files=[])
    return any(change.level == Level.REGRESSION for change in contract_changes(comparable, new))


def _pair_up(successors: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Give as many old kernels as possible a successor of their own, by augmenting paths."""
    owners: dict[str, str] = {}

    def place(old: str, tried: set[str]) -> bool:
        # Free ones first, which keeps the paths short.
        for new in sorted(successors[old], key=lambda each: each in owners):
            if new not in tried:
                tried.add(new)
                if new not in owners or place(owners[new], tried):
                    owners[new] = old
                    return True
        return False

    for old in successors:
        place(old, set())
    return {old: new for new, old in owners.items()}
