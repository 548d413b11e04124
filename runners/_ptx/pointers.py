"""Find the accesses that are worth a check, and the arrays that their addresses were made from."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection

from kernelgate.runners._ptx.reading import REGISTER, Statement, base_and_offset

# The operands that may be a pointer where the result is one.
_POINTER_OPERANDS = {"mov": (1,), "cvt": (1,), "cvta": (1,), "add": (1, 2), "sub": (1,), "mad": (3,), "selp": (1, 2)}
_POINTER_OPERANDS |= {"and": (1, 2), "or": (1, 2), "xor": (1, 2)}
#: Stands for a pointer that may come from anywhere.
ANY = ""


def outermost(statements: list[Statement], is_access: Callable[[Statement], bool]) -> list[int]:
    """Pick the accesses to check. Of those that follow each other at offsets from one address, two are enough."""
    runs: list[list[tuple[int, int]]] = []
    open_runs: dict[tuple[str, str, str], list[tuple[int, int]]] = {}
    for index, each in enumerate(statements):
        if is_access(each):
            base, offset = base_and_offset(each.addresses[0])
            if (key := (base, each.guard.lstrip("!"), each.guard + each.opcode)) not in open_runs:
                runs.append(open_runs.setdefault(key, []))
            open_runs[key].append((int(offset, 0), index))
        if each.is_label or each.is_a("bra", "brx", "ret", "exit", "trap", "call"):
            open_runs = {}
        elif open_runs and each.operands and not each.operands[0].startswith("["):
            changed = set(REGISTER.findall(each.operands[0]))
            open_runs = {key: run for key, run in open_runs.items() if changed.isdisjoint(key[:2])}
    return sorted({index for run in runs for _, index in (min(run), max(run))})


def origins_of(statements: list[Statement], arrays: Collection[str]) -> dict[str, set[str]]:
    """Find the arrays that each register may point into, whatever path the function takes."""
    origins: dict[str, set[str]] = defaultdict(set, {name: {name} for name in arrays})
    users: dict[str, list[str]] = defaultdict(list)
    #: The registers that each instruction may take a pointer from, by the register that it sets.
    definitions: list[tuple[str, list[str], bool]] = []
    for each in statements:
        if each.operands and not each.operands[0].startswith("[") and not each.is_a("bra", "bar", "barrier"):
            sources = _pointer_sources(each)
            for target in REGISTER.findall(each.operands[0]):
                definitions.append((target, sources, each.is_a("selp")))
                for source in sources:
                    users[source].append(target)

    def spread(pending: list[str]) -> None:
        while pending:
            for target in users[source := pending.pop()]:
                if not origins[source] <= origins[target]:
                    origins[target] |= origins[source]
                    pending.append(target)

    spread(list(arrays))
    # A register that points into an array on one path may have been loaded from memory on another.
    mixed = [
        target
        for target, sources, is_choice in definitions
        if origins[target] and not (sources and (all if is_choice else any)(origins[each] for each in sources))
    ]
    # The distance between two pointers is none.
    mixed += [each.operands[0] for each in statements if each.is_a("sub") and origins[each.operands[2]]]
    for target in mixed:
        origins[target].add(ANY)
    spread(mixed)
    return origins


def _pointer_sources(statement: Statement) -> list[str]:
    operands = statement.operands
    # A small mask leaves only an address's low bits.
    if statement.is_a("and") and re.fullmatch(r"\d{1,4}", operands[2]):
        return []
    return [operands[index] for index in _POINTER_OPERANDS.get(statement.parts[0], ())]
