"""What GPU code a shared library holds."""

import mmap
from collections.abc import Iterable
from pathlib import Path

from kernelgate.runners._chips.loadable import loadable_code, loadable_ptx
from kernelgate.runners._chips.table import Chip
from kernelgate.runners._images.reading import codes, kernel_symbols
from kernelgate.runners._images.symbols import name_of


def backend_of(library: Path) -> str:
    """Return the backend of a library's GPU code, or "cpu" if it has none. Raises `ImageError`."""
    first = next(codes(library, library.name), None)
    return first.backend if first else "cpu"


def kernel_names(library: Path) -> set[str]:
    """Return the C++ name of each kernel in a library, for whichever chip."""
    return {name_of(symbol) for code in codes(library, library.name) for symbol in kernel_symbols(code)}


def may_hold(library: Path, symbol: str) -> bool:
    """Tell cheaply whether a library may hold a kernel. Its host code names each one, even if the images are packed."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(symbol.encode()) >= 0 and backend_of(library) != "cpu"


def any_has_code_for(libraries: Iterable[Path], chip: Chip) -> bool:
    """Tell whether any of the libraries holds any code that a chip would load."""
    images = [code for library in libraries for code in codes(library, library.name)]
    return bool(loadable_code(images, chip) or loadable_ptx(images, chip))
