"""A kernel's C, C++, CUDA or OpenCL sources and their headers, as something to mutate."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from kernelgate._mutation.c.branches import Branches
from kernelgate._mutation.c.definitions import definitions, reachable
from kernelgate._mutation.c.loops import TRAP, bounds, counters
from kernelgate._mutation.c.operators import ROUND, mutants_in
from kernelgate._mutation.mutants import Files, Mutant, Splice, distinct, spliced
from kernelgate.runners._images.symbols import unqualified_name
from kernelgate.runners._sources.files import decode
from kernelgate.runners._sources.sources import CUDA_SUFFIXES, HOST_SUFFIXES, Source

SUFFIXES = (".cl", ".hip", *CUDA_SUFFIXES, *HOST_SUFFIXES)

_TRAP = f"""\
#if defined(__CUDA_ARCH__)
#define {TRAP} __trap()
#else
#define {TRAP} __builtin_trap()
#endif
"""
# To nearest, as f16 rounds, but with fp32's range: an overflow would be caught too easily.
_ROUNDED = "(bits + 0xfffu + (bits >> 13 & 1u)) & 0xffffe000u"
_ROUND_IN_OPENCL = "".join(
    f"static inline float{width} __attribute__((overloadable)) {ROUND}(float{width} x) "
    f"{{ uint{width} bits = as_uint{width}(x); return x == x ? as_float{width}({_ROUNDED}) : x; }}\n"
    for width in ("", 2, 3, 4, 8, 16)
)
_ROUND_IN_C = f"""\
#ifdef __CUDACC__
__host__ __device__
#endif
static inline float {ROUND}(float x) {{
    union {{ float value; unsigned bits; }} both = {{x}};
    unsigned bits = both.bits;
    both.bits = {_ROUNDED};
    return x == x ? both.value : x;
}}
"""


class CProgram:
    """The definitions that a kernel's functions reach, in the branches that its compiler reads.

    `compile_log` builds the sources with some texts in place of their files, and returns the compiler's errors.
    """

    def __init__(self, sources: Sequence[Source], roots: Iterable[str], compile_log: Callable[[Files], str]) -> None:
        self._mains = [source.path.resolve() for source in sources]
        self._is_opencl = sources[0].path.suffix == ".cl"
        self.texts = {path: decode(data).encode() for source in sources for path, data in source.headers.items()}
        self.texts |= {source.path.resolve(): source.text.encode() for source in sources}
        branches = Branches(self.texts)
        read = set[int]().union(*(branches.read_by(compile_log(branches.question(main))) for main in self._mains))
        self._all = list(definitions(branches.code(read), is_opencl=self._is_opencl))
        self._reached = reachable(self._all, map(unqualified_name, roots))
        self._bounds_by_turns: dict[int, list[tuple[Path, Splice]]] = {}

    def mutants(self) -> list[Mutant]:
        return distinct(mutants_in(self._reached), self.texts)

    def files(self, mutant: Mutant | None, most_turns: int | None) -> Files:
        splices: dict[Path, list[Splice]] = defaultdict(list)
        for path, splice in self._bounds(most_turns) if most_turns else ():
            splices[path].append(splice)
        if mutant is not None:
            splices[mutant.file].append(mutant.splice)
        prelude = _TRAP + (_ROUND_IN_OPENCL if self._is_opencl else _ROUND_IN_C)
        # Every reached file is always given, so that all the builds of a kernel are made alike.
        paths = dict.fromkeys([*self._mains, *(each.file for each in self._reached), *splices])
        texts = {path: spliced(self.texts[path], splices[path]).decode() for path in paths}
        return tuple(
            (path, f"{prelude}#line 1\n{text}" if path in self._mains else text) for path, text in texts.items()
        )

    def trapped(self, mutant: Mutant) -> Mutant | None:
        if mutant.around is None:
            return None
        start, end = mutant.around
        text = f"({TRAP}, {self.texts[mutant.file][start:end].decode()})"
        return Mutant(mutant.kind, mutant.file, Splice(start, end, text))

    def _bounds(self, most_turns: int) -> list[tuple[Path, Splice]]:
        if most_turns not in self._bounds_by_turns:
            loops = [(each, splice) for each in self._reached for splice in bounds(each, most_turns)]
            # Even a function that is not reached may use a macro that now counts its turns.
            counting = self._all if any(each.is_macro for each, _ in loops) else self._reached
            starts = [(each, splice) for each in counting for splice in counters(each)]
            self._bounds_by_turns[most_turns] = [(each.file, splice) for each, splice in (*starts, *loops)]
        return self._bounds_by_turns[most_turns]
