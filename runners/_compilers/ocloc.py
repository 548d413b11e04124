"""OpenCL C and SPIR-V to zebins through Intel's ocloc, which needs no GPU."""

import functools
import json
import re
import tempfile
from pathlib import Path

from kernelgate.runners._compilers.cache import Compiled, cached
from kernelgate.runners._compilers.errors import CompileError
from kernelgate.runners._compilers.headers import INTEL_VARIABLES, follow_macros
from kernelgate.runners._compilers.tools import find_tool, run_tool
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._sources.mirror import compilable
from kernelgate.runners._sources.sources import Source


def version() -> str:
    return _version_of(find_tool("ocloc"))


@functools.cache
def _version_of(program: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        printed = run_tool([program, "query", "OCL_DRIVER_VERSION"], Path(folder)).output
        # Older releases answer in a file.
        printed += "".join(path.read_text() for path in Path(folder).iterdir())
    release = re.search(r"\d+(\.\d+)+", printed)
    return f"ocloc {release[0] if release else 'of an unknown release'}"


def compile_source(source: Source, device: str, cache: Path) -> bytes:
    """Return the zebin of an OpenCL C or SPIR-V file for the chip that ocloc calls `device`."""

    def build() -> Compiled:
        with tempfile.TemporaryDirectory() as folder, compilable(source) as plain:
            return _compile(plain, device, Path(folder)), None

    def run_probe(probe: Source) -> None:
        with tempfile.TemporaryDirectory() as folder:
            _compile(probe, device, Path(folder), is_probe=True)

    source.learn_environment(INTEL_VARIABLES)
    follow_macros(source, cache, (version(), device), run_probe)
    return cached(cache, source, (version(), device), build)[0]


def _compile(source: Source, device: str, folder: Path, *, is_probe: bool = False) -> bytes:
    command = [find_tool("ocloc"), "compile", "-file", "input", "-device", device, "--format", "zebin"]
    options = ["-cl-kernel-arg-info", *source.plain_options]
    if source.path.suffix == ".spv":
        (folder / "input").write_bytes(source.data)
        command.append("-spirv_input")
    else:
        (folder / "input").write_text(f"#line 1 {json.dumps(source.path.name)}\n{source.text}\n")
    # The options are kept in the image, and are split at spaces, so they name links and not the user's folders.
    for number, included in enumerate(source.include_folders):
        (folder / f"include{number}").symlink_to(included)
        options += ["-I", f"include{number}"]
    command += ["-output", "out", "-output_no_suffix", "-options", " ".join(options)]
    result = run_tool(command, folder, in_full=is_probe)
    built = [path for path in (folder / "out", folder / "out.bin") if path.is_file()]
    if not result.status and built:
        return built[0].read_bytes()
    log = re.sub(r"\n?Command was:.*|include\d+/", "", result.output)
    if re.search(r"Cannot get HW Info|Could not determine device|Unknown device|Failed to parse target", log):
        raise UnavailableError(f"{version()} does not know {device}; install a newer one")
    if re.search(r"Loading of \w+ library has failed", log):
        raise UnavailableError(f"{version()} has no compiler: {log.splitlines()[0]}")
    raise CompileError(source.path.name, log)
