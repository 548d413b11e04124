"""Compile our own small pieces of C and C++."""

import platform
import tempfile
from pathlib import Path

from kernelgate.runners._compilers import toolchain
from kernelgate.runners._compilers.cache import Compiled, cached_by
from kernelgate.runners._compilers.tools import run_tool
from kernelgate.runners._errors import UnavailableError


def compile_support(text: str, cache: Path, *options: str, depends_on: object = None) -> bytes:
    """Return what the host's compiler makes of a text. `depends_on` stands for any headers beyond the system's."""
    compiler = toolchain.host_compiler(is_c="c++" not in options)

    def build() -> Compiled:
        with tempfile.TemporaryDirectory(prefix="kernelgate-") as folder:
            Path(folder, "support").write_text(text)
            status, log = run_tool([compiler.program, "-fPIC", "-w", *options, "support", "-o", "out"], Path(folder))
            if status:
                raise UnavailableError(f"{compiler.version} does not build kernelgate's own code: {log}")
            return Path(folder, "out").read_bytes(), None

    return cached_by(cache, ("support", compiler, platform.machine(), options, depends_on, text), build)[0]
