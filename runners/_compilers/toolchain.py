"""Find nvcc and the host's C and C++ compilers, and ask them for their folders and a file's dependencies."""

import functools
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from kernelgate.runners._compilers.tools import find_tool, run_tool
from kernelgate.runners._errors import UnavailableError
from kernelgate.runners._extras import missing_package
from kernelgate.runners._sources.options import PATH_VARIABLES, words

#: A pattern for the environment variables that these compilers read.
VARIABLES = r"C\w*_INCLUDE_PATH|CPATH|LIBRARY_PATH|COMPILER_PATH|GCC_EXEC_PREFIX|NVCC_\w+|(PTXAS|CUDAFE)_FLAGS"
_DEPENDENCY = re.compile(r"(?:\\.|[^\s\\])+")
_GCC_OR_CLANG = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang(\+\+)?|icp?x)(-[\d.]+)?")


@dataclass(frozen=True)
class Compiler:
    """A compiler's program, and its name and release."""

    program: str
    version: str


def nvcc(preferred: str = "") -> Compiler:
    """Return $NVCC, or else the `preferred` program, or else any nvcc. Raises `UnavailableError`."""
    if named := os.environ.get("NVCC") or shutil.which(preferred):
        return _nvcc_at(find_tool(named))
    try:
        program = find_tool("nvcc")
    except UnavailableError:
        raise missing_package("nvcc", "nvcc") from None
    return _nvcc_at(program)


def host_compiler(*, is_c: bool, preferred: str = "") -> Compiler:
    """Return the `preferred` program, or else $CC or $CXX, or else the system's. Raises `UnavailableError`."""
    variable, usual = ("CC", ("cc", "gcc", "clang")) if is_c else ("CXX", ("c++", "g++", "clang++"))
    if _GCC_OR_CLANG.fullmatch(os.path.basename(preferred)) and shutil.which(preferred):
        return _host_compiler_at(find_tool(preferred))
    if named := words(os.environ.get(variable, "")):
        # It may start with ccache, and end with options.
        program = next((each for each in named if _GCC_OR_CLANG.fullmatch(os.path.basename(each))), named[0])
        return _host_compiler_at(find_tool(program))
    if found := next(filter(shutil.which, usual), None):
        return _host_compiler_at(find_tool(found))
    raise UnavailableError(
        f"no {'C' if is_c else 'C++'} compiler is on the PATH; install {usual[1]}, or set ${variable}"
    )


@functools.cache
def builds_for(compiler: Compiler, target: str) -> bool:
    """Tell whether an nvcc knows a target, such as sm_90a."""
    return target.rstrip("af") in run_tool([compiler.program, "--list-gpu-code"]).output.split()


@functools.cache
def toolkit_of(compiler: Compiler) -> Path:
    """Return the folder of nvcc's toolkit. The program may be a link or a script that lies elsewhere."""
    plan = run_tool([compiler.program, "--dryrun", "-E", "-x", "cu", os.devnull], in_full=True).output
    top = re.search(r"^#\$ TOP=(.*)", plan, re.MULTILINE)
    return Path(top[1].strip() if top else Path(compiler.program).resolve().parent.parent).resolve()


@functools.cache
def toolkit_folders(compiler: Compiler, *names: str) -> list[Path]:
    """Return a toolkit's folders of these names, such as "include"."""
    top = toolkit_of(compiler)
    found = (path for name in names for path in (top / name, *top.glob(f"targets/*/{name}")))
    return list(dict.fromkeys(path.resolve() for path in found if path.is_dir()))


def wheel_folders(compiler: Compiler) -> list[Path]:
    """Return the folders in which pip has put headers for this release of CUDA, such as cuBLAS's."""
    major = compiler.version.removeprefix("nvcc ").partition(".")[0]
    folders = (Path(root, "nvidia", f"cu{major}", "include") for root in sys.path)
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


@functools.cache
def system_folders(compiler: Compiler) -> list[Path]:
    """Return the folders of a host compiler's own headers, and of the system's."""
    unset = [word for name in PATH_VARIABLES for word in ("-u", name)]
    folders = []
    for language in ("c", "c++"):
        log = run_tool(["env", *unset, compiler.program, "-E", "-v", "-x", language, os.devnull], in_full=True).output
        listing = log.partition("<...> search starts here:")[2].partition("End of search list")[0]
        folders += [Path(line.strip()).resolve() for line in listing.splitlines() if line.strip()]
    return folders


def dependencies(rules: str, folder: Path) -> list[Path]:
    """Return the prerequisites of make rules, as compilers print them."""
    lines = rules.replace("\\\r\n", " ").replace("\\\n", " ").splitlines()
    found = []
    for line in lines:
        if colon := re.search(r":\s", line):
            found += _DEPENDENCY.findall(line, colon.end())
    return [folder / re.sub(r"\\(.)", r"\1", word).replace("$$", "$") for word in dict.fromkeys(found)]


@functools.cache
def _nvcc_at(program: str) -> Compiler:
    release = re.search(r"\bV(\d[\d.]+)", _version_text(program))
    return Compiler(program, f"nvcc {release[1] if release else ''}".strip())


@functools.cache
def _host_compiler_at(program: str) -> Compiler:
    return Compiler(program, _version_text(program).partition("\n")[0])


def _version_text(program: str) -> str:
    status, text = run_tool([program, "--version"])
    if status:
        raise UnavailableError(f"{Path(program).name} --version fails: {text}")
    return text
