"""The compiler options that change what a kernel is held to. A receipt records the options, and not what they imply."""

import re
from collections.abc import Iterable, Mapping, Sequence

_FAST_MATH = (
    *("-use_fast_math", "-ffast-math", "-Ofast", "-funsafe-math-optimizations"),
    *("-cl-fast-relaxed-math", "-cl-unsafe-math-optimizations"),
)
# With these the compiler may assume that no value is NaN or infinite. NVIDIA's --use_fast_math does not say that.
_FINITE_MATH = ("-cl-finite-math-only", "-cl-fast-relaxed-math", "-ffinite-math-only", "-ffast-math", "-Ofast")
_UNDOING_FINITE_MATH = ("-fno-finite-math-only", "-fno-fast-math", "-fhonor-nans", "-fhonor-infinities")

_FOR_THE_HOST = re.compile(r"(?<!\S)(-Xcompiler|--compiler-options)[= ]\S+")


def fast_math_flags(options: Iterable[str]) -> list[str]:
    """Return the flags that allow less exact functions, also where another option passes one on to a GPU's compiler."""
    flags: set[str] = set()
    for word in _words(options):
        if word.endswith(_FAST_MATH):
            flags.add(word)
        elif word == "-fno-fast-math":
            flags -= {"-ffast-math", "-funsafe-math-optimizations"}
    return sorted(flags)


def finite_math_flags(options: Iterable[str]) -> list[str]:
    """Return the flags that promise finite values, and that no later one takes back."""
    flags: set[str] = set()
    for word in _words(options):
        if word in _FINITE_MATH:
            flags.add(word)
        elif word in _UNDOING_FINITE_MATH:
            flags.clear()
    return sorted(flags)


def math_flags(options: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the flags of both kinds, from a contract's options for all its backends."""
    return sorted({flag for each in options.values() for flag in (*fast_math_flags(each), *finite_math_flags(each))})


def _words(options: Iterable[str]) -> list[str]:
    """Split options into words, and leave out those that nvcc gives only to the host's compiler."""
    return _FOR_THE_HOST.sub("", " ".join(options)).split()
