"""`kernelgate init`: write a declaration to fill in, the project's settings and its CI workflow.

Without --only, it declares up to 12 of these, and lists other functions in a comment:

- In a source, each host function that takes buffers or tensors and launches a kernel, and each kernel that no such
  function launches. In C or C++ with no kernels, each function that takes a buffer.
- In a library, each function that takes a pointer to numbers. An `extern "C"` function without debug information has no
  known parameters, so it is left out only if its name is that of a query or of set-up, such as `has_avx`.

Of more than 12, it prefers those that are named after a built-in op, and one for each op before a second. The op in a
declaration is only a guess from that name. An argument is filled in where the op has an operand or a dimension of the
same name. A function that another file's macro makes is not seen.

Nothing of yours is overwritten:

- An existing declaring file is kept. If it is for another file, the new one is named like `contract_NAME_cu.py`.
- `[tool.kernelgate]` is appended to the nearest pyproject.toml, unless it has that table. Replace its chips with those
  that you ship for.
- No workflow is written if one already runs kernelgate. If yours only has the name kernels.yml, ours is kernelgate.yml.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from kernelgate._cli.output import print_lines
from kernelgate._init import project_files, writing
from kernelgate._init.entry_points import entry_points
from kernelgate._init.extras import has_extra
from kernelgate._init.functions import Contents
from kernelgate._init.libraries import read_library
from kernelgate._init.sources import BACKENDS, read_source
from kernelgate._project.settings import InputError
from kernelgate.receipts._text import counted
from kernelgate.runners._extras import install_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help=f"a source ({' '.join(BACKENDS)}) or a shared library")
    parser.add_argument("--only", action="append", default=[], metavar="NAME", help="declare this function; repeatable")
    parser.add_argument("--output", type=Path, metavar="PATH", help="the declaring file, in place of contract_FILE.py")


def run(arguments: argparse.Namespace) -> int:
    # All that can be refused is read before anything is written.
    if (output := arguments.output) and not (output.match("contract_*.py") or output.match("test_*.py")):
        raise InputError(f"{output}: pytest would not collect it; call it contract_NAME.py")
    contents = _read(arguments.file, arguments.only)
    chosen, project = entry_points(contents, arguments.only), writing.project_here()
    kernels = sum(function.is_kernel for function in contents.functions)
    hosts = len(contents.functions) - kernels
    print_lines([f"{contents.path} has {counted(kernels, 'kernel')} and {counted(hosts, 'host function')}"])
    print_lines(writing.write_declaration(contents, chosen, output))
    print_lines(writing.write_settings(contents, project))
    print_lines(writing.write_workflow(contents, project))
    print_lines(["next:", *(f"  {step}" for step in _next_steps(contents))])
    return 0


def _read(file: Path, only: list[str]) -> Contents:
    if not file.is_file():
        raise InputError(f"{file}: {'it is not a file' if file.exists() else 'there is no such file'}")
    if file.suffix in BACKENDS:
        return read_source(file)
    with file.open("rb") as opened:
        is_library = opened.read(4) == b"\x7fELF" or bool({".so", ".a", ".dll", ".dylib"}.intersection(file.suffixes))
    if not is_library:
        raise InputError(f"{file}: init reads a shared library, or a file that ends in {', '.join(BACKENDS)}")
    return read_library(file, only)


def _next_steps(contents: Contents) -> Iterator[str]:
    if missing := [extra for extra in project_files.extras(contents).split(",") if extra and not has_extra(extra)]:
        yield install_command(",".join(missing))
    yield "replace each kg.todo in the declaration; `pytest` lists those that are left"
    if receipt := project_files.GPU_RECEIPTS.get(contents.backend):
        yield f"on a GPU, run `pytest --backend={contents.backend} --receipt={receipt}`, and commit that file"
