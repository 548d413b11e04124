"""The three ways to build one image for one chip: nvcc, the project's own command, and the compilers of the gates.

Two trees' jobs are equal when they build the same way.
A job runs while its tree is mounted, and its paths lie in the mount.
"""

import contextlib
import functools
import os
import re
import shlex
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelgate._project.repository import revision_environment
from kernelgate.runners._compilers.offline import compile_for
from kernelgate.runners._compilers.templates import instantiate
from kernelgate.runners._compilers.toolchain import dependencies, nvcc
from kernelgate.runners._errors import KernelFaultError
from kernelgate.runners._images import symbols as cuda_symbols
from kernelgate.runners._images.reading import codes, usages
from kernelgate.runners._sources.options import SEARCH_VARIABLES
from kernelgate.runners._sources.sources import Source

_LOG_CHARACTERS = 4000
_PLACEHOLDER = re.compile(r"(?<!\$)\{(output|chip|source|options)\}")


class BuildOutput(NamedTuple):
    """What a job built. `binaries` has the image under "", and one more for each template that a launcher names."""

    binaries: dict[str, bytes]
    compiler: str = ""


@dataclass(frozen=True)
class BuildJob(ABC):
    """How to build one image for one chip. `chip` is empty where one build is for all chips."""

    image: str
    chip: str
    target: str
    backend: str
    folder: Path

    @property
    def lock_name(self) -> str:
        """A name that jobs share if they must not run at the same time, or ""."""
        return ""

    @abstractmethod
    def reads(self) -> list[Path] | None:
        """List the files that a build reads, or return None if they cannot be known."""

    @abstractmethod
    def build(self, cache: Path) -> BuildOutput:
        """Build the image, or raise `KernelFaultError` or `UnavailableError`. `cache` is this job's own folder."""


@dataclass(frozen=True)
class NvccJob(BuildJob):
    """A listed .cu file, compiled by nvcc."""

    source: str
    options: tuple[str, ...]

    def reads(self) -> list[Path]:
        # The compiler does not list a file of options, so any word of an option may be one.
        named = [self.folder / word for option in self.options for word in re.split("[=,@]", option) if word]
        with tempfile.TemporaryDirectory() as scratch:
            self._nvcc("-M", Path(scratch, "list"))
            listed = dependencies(Path(scratch, "list").read_text(errors="surrogateescape"), self.folder)
        return [*listed, *filter(os.path.isfile, named)]

    def build(self, cache: Path) -> BuildOutput:
        with tempfile.TemporaryDirectory() as scratch:
            self._nvcc("-cubin", Path(scratch, "image"))
            return BuildOutput({"": _read_output(Path(scratch, "image"), "nvcc")}, nvcc().version)

    def _nvcc(self, mode: str, output: Path) -> None:
        command = [nvcc().program, mode, f"-arch={self.target}", *self.options, f"./{self.source}", "-o", str(output)]
        run(command, self.folder, f"nvcc fails on {self.source}")


@dataclass(frozen=True)
class CommandJob(BuildJob):
    """A listed image that the project's own shell command builds."""

    source: str
    options: tuple[str, ...]
    command: str
    output: str
    depends: str
    #: Pairs of a target and a backend. The image must have code for each target of its own backend.
    required_targets: tuple[tuple[str, str], ...]

    @property
    def lock_name(self) -> str:
        """The image's name, as a command may write beside its output. Fixed outputs share one build folder."""
        return "the build folder" if self.output else self.image

    def reads(self) -> list[Path] | None:
        if not self.depends:
            return None
        rules = run(self._filled(self.depends, os.devnull), self.folder, "its `depends` fails")
        listed = dependencies(rules, self.folder)
        if not listed:
            raise KernelFaultError("compile-error", "its `depends` prints no rule, such as `nvcc -M` does")
        return listed

    def build(self, cache: Path) -> BuildOutput:
        with tempfile.TemporaryDirectory() as scratch:
            output = self.folder / self.output.replace("{chip}", self.target) if self.output else Path(scratch, "image")
            # A committed copy must not pass for what the command wrote.
            with contextlib.suppress(OSError):
                output.unlink()
            run(self._filled(self.command, str(output)), self.folder, "its command fails")
            return BuildOutput({"": _read_output(output, "its command")})

    def _filled(self, command: str, output: str) -> list[str]:
        """Return the shell's arguments for a command, with its placeholders filled in."""
        words = {"output": [output], "chip": [self.target], "source": [self.source], "options": list(self.options)}
        return ["sh", "-c", _PLACEHOLDER.sub(lambda found: shlex.join(words[found[1]]), command)]


@dataclass(frozen=True)
class SourceJob(BuildJob):
    """A source, compiled as the gates compile it."""

    path: Path
    options: tuple[str, ...]
    #: Where pytest would start in the revision.
    current_folder: Path
    #: The functions that its launchers name.
    launched: tuple[str, ...] = ()
    #: Why those names are not known.
    failure: str = ""

    @property
    def source(self) -> Source:
        """A new `Source` each time, since one caches what it has read and the mounted tree changes."""
        return Source(self.path, self.options, self.folder, current_folder=self.current_folder)

    def reads(self) -> list[Path] | None:
        return files_read(self.source)

    def build(self, cache: Path) -> BuildOutput:
        if self.failure:
            raise KernelFaultError("compile-error", self.failure)
        source = self.source
        if not self.chip:
            return BuildOutput({"": source.text.encode() if self.path.suffix == ".ptx" else source.data})
        image = compile_for(source, self.target, cache)
        symbols = [usage.name for code in codes(image.data, self.path.name) for usage in usages(code)]
        binaries = {"": image.data}
        for name in self.launched:
            # A template that the image does not have as exactly one symbol is compiled by its name.
            if sum(name in (symbol, cuda_symbols.name_of(symbol)) for symbol in symbols) != 1:
                instance = instantiate(source, name, functools.partial(compile_for, source, self.target, cache))
                if instance is not None:
                    binaries[name] = instance.data
        return BuildOutput(binaries, image.compiler)

    def names_in(self, source: Source) -> list[str]:
        """Return the launched names that occur in `source`. The others belong to the kernel's other sources."""
        return [name for name in self.launched if source.mentions(cuda_symbols.unqualified_name(name))]


def files_read(source: Source) -> list[Path] | None:
    """List a source and its headers, or return None if they cannot be followed.

    NVRTC and ocloc print no list, so this follows every #include, whatever the #if around it.
    """
    source.learn_environment(SEARCH_VARIABLES)
    return None if source.hides_headers else [source.path, *source.headers]


def run(command: Sequence[str], folder: Path, failure: str) -> str:
    """Run a build's command and return its stdout, or raise `KernelFaultError` with `failure` and its log."""
    variables = revision_environment(folder) | {"PWD": str(folder)}
    try:
        done = subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise KernelFaultError("compile-error", f"{failure}: {command[0]}: {error.strerror}") from None
    if done.returncode:
        log = (done.stdout + done.stderr).decode(errors="replace").strip()[-_LOG_CHARACTERS:]
        raise KernelFaultError("compile-error", f"{failure} with status {done.returncode}\n{log}")
    return os.fsdecode(done.stdout)


def _read_output(path: Path, writer: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        raise KernelFaultError("compile-error", f"{writer} wrote no image") from None
