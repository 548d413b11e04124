"""The flags with which a source is built against the installed PyTorch, which is not imported for that."""

import functools
import importlib.metadata
import importlib.util
import re
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._extras import missing_package
from kernelgate.runners._sources.sources import Source

#: Our wrappers of two of its headers, which a compiler must find first.
WRAPPERS = Path(__file__).with_name("pytorch_include").resolve()
_HEADER = re.compile(r"(torch|ATen|c10)/.*")
# As torch.utils.cpp_extension gives them. Code that was written with them may be ambiguous without them.
_NO_HALVES = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
_FOR_NVCC = (*(f"-D__CUDA_NO_{name}__" for name in _NO_HALVES), "--expt-relaxed-constexpr")


@dataclass(frozen=True)
class PyTorch:
    """An installed PyTorch."""

    folder: Path
    version: str

    @property
    def include_folders(self) -> list[Path]:
        """Its folders, and Python's."""
        own = self.folder / "include"
        python = Path(sysconfig.get_path("include")).resolve()
        if not (python / "Python.h").is_file():
            raise UnavailableError(f"PyTorch's headers need Python.h, which {python} lacks; install python3-dev")
        return [own, own / "torch/csrc/api/include", python]

    def options(self, given: list[str], *, for_nvcc: bool, has_project: bool) -> list[str]:
        """Return the options that go before the `given` ones. A project's own command needs few."""
        config = "".join(path.read_text() for path in self.folder.glob("share/cmake/Torch/TorchConfig.cmake"))
        standard = re.search(r"CXX_STANDARD (\d+)", config)
        options = (
            [] if any(re.match(r"--?std\b", word) for word in given) else [f"-std=c++{standard[1] if standard else 17}"]
        )
        # A build for the CPU has all of c10/cuda's headers but one, which only matters on Windows.
        macros = ["KERNELGATE_PYTORCH", "TORCH_API_INCLUDE_EXTENSION_H", "C10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        macros += ["TORCH_EXTENSION_NAME=kernelgate_extension", *re.findall(r"_GLIBCXX_USE_CXX11_ABI=\d", config)[:1]]
        defined = {word[2:].partition("=")[0] for word in given if word.startswith("-D")}
        options += [f"-D{macro}" for macro in macros if macro.partition("=")[0] not in defined]
        return [*options, *(_FOR_NVCC if for_nvcc and not has_project else ())]

    def libraries(self, *, with_cuda: bool) -> list[Path]:
        """Return the files that an extension links, as far as this build has them."""
        names = ("c10", "torch_cpu", "torch_python", *(("c10_cuda", "torch_cuda") if with_cuda else ()))
        return [path for name in names if (path := self.folder / f"lib/lib{name}.so").is_file()]


def headers_named_by(source: Source) -> list[str]:
    """List PyTorch's headers that a source may include, whatever the #if around them."""
    return sorted(filter(_HEADER.fullmatch, source.included_names))


@functools.cache
def installed() -> PyTorch:
    """Find the PyTorch that `import torch` would load. Raises `UnavailableError`."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise missing_package("PyTorch, whose headers the source includes,", "torch")
    return PyTorch(Path(spec.origin).resolve().parent, importlib.metadata.version("torch"))
