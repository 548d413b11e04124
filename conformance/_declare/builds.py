"""Work out from `source=`, `library=` or `framework=` how a kernel gets onto each backend."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelgate._declare import arguments
from kernelgate._declare.kernel import Build
from kernelgate._declare.options import option_list
from kernelgate._project.compile_commands import flags_of
from kernelgate._project.settings import InputError
from kernelgate.receipts._format.math_flags import fast_math_flags
from kernelgate.references._errors import DeclarationError, require_known
from kernelgate.runners._api.runner import Runner
from kernelgate.runners._platform import why_no_libraries
from kernelgate.runners._registry import (
    CUDA,
    HIP,
    HIP_HOST_CODE,
    HOST_CODE,
    LIBRARY,
    OFFLINE,
    installed,
    source_runners,
)
from kernelgate.runners._sources.files import in_real_folder
from kernelgate.runners._sources.metal import may_define
from kernelgate.runners._sources.options import without_pytorch
from kernelgate.runners._sources.sources import CUDA_SUFFIXES, HOST_SUFFIXES, Source

# The suffixes that do not tell a file's backend: those of libraries, objects, executables and ocloc's output.
_CONTAINER = re.compile(r"|\.(so|o|a|ar|bin|out|elf|\d+)")
_PIPELINE_KEYS = ("shared_bytes", "max_threads")


def source_builds(
    source: object, options: object, backends: object, folders: Sequence[Path], *, names_lib: bool
) -> dict[str, Build]:
    """Read `source=`. A file's suffix decides its backends. Their runners also depend on whether `lib` is named."""
    paths: dict[str, list[Path]] = {}
    runners: dict[str, Runner] = {}
    files_by_backend = source if isinstance(source, Mapping) else {None: source}
    # A CUDA file is built as HIP only where the declaration asks for hip, and has no other file for it.
    cuda_files_run_on = [] if backends is None or _has_hip_file(source) else arguments.one_or_more(backends)
    for named_backend, files in files_by_backend.items():
        for file in arguments.one_or_more(files):
            path = arguments.existing_file(file, folders)
            if path.suffix in CUDA_SUFFIXES and "hip" in ([named_backend] if named_backend else cuda_files_run_on):
                choices = {"cuda": HOST_CODE, "hip": HIP_HOST_CODE} if names_lib else {"cuda": CUDA, "hip": HIP}
            elif names_lib or (path.suffix in HOST_SUFFIXES and path.suffix not in source_runners()):
                choices = _host_code_runners(path, named_backend, names_lib)
            else:
                choices = source_runners().get(path.suffix) or _runners_by_contents(path)
            chosen = list(choices) if named_backend is None else [named_backend]
            require_known(f"backend for {path.name}:", chosen, choices)
            for backend in chosen:
                paths.setdefault(backend, []).append(path)
                runners[backend] = _joint_runner(runners.get(backend, choices[backend]), choices[backend], backend)
    by_backend = _options_by_backend(options, paths)
    # The same OpenCL file is compiled in the same way for an Intel GPU, unless the declaration says otherwise.
    if "opencl" in by_backend and paths.get("xpu") == paths["opencl"]:
        by_backend.setdefault("xpu", by_backend["opencl"])
    return {
        backend: Build(runners[backend], tuple(paths[backend]), by_backend.get(backend, ()))
        for backend in arguments.backends(backends, paths)
    }


def framework_builds(framework: str, options: object, backends: object) -> dict[str, Build]:
    """Read `framework=`, which names its runner."""
    runners = {name: runner for name, runner in installed().runners.items() if runner.keyword == "framework"}
    require_known("framework", [framework], runners)
    if options:
        raise DeclarationError("options are for a compiler of ours, and a PyTorch kernel has none")
    return dict.fromkeys(arguments.backends(backends, runners[framework].drivers), Build(runners[framework]))


def library_builds(library: object, options: object, backends: object, folders: Sequence[Path]) -> dict[str, Build]:
    """Read `library=`. Its contents tell its backend, unless `backends=` does."""
    from kernelgate.runners._images.records import ImageError
    from kernelgate.runners._libraries.exports import exports_of
    from kernelgate.runners._libraries.gpu_code import backend_of

    if not isinstance(library, str | os.PathLike):
        raise DeclarationError(f"library is the path of one shared library, not {library!r}")
    path = in_real_folder(arguments.located(library, folders))
    try:
        exports_of(path)
        chosen = [backend_of(path)] if backends is None else arguments.backends(backends, LIBRARY.drivers)
    except ImageError as error:
        if not why_no_libraries():
            raise DeclarationError(str(error)) from None
        # Libraries cannot run on this system, so the file may be fine. Its checks will be not run, and say why.
        chosen = ["cpu"]
    stated = option_list(options)
    if others := [option for option in stated if not fast_math_flags([option])]:
        advice = "it can only state that it was built with --use_fast_math or -ffast-math"
        raise DeclarationError(f"a library is built already, so options cannot hold {others[0]}; {advice}")
    return dict.fromkeys(chosen, Build(LIBRARY, (path,), stated))


def with_project_flags(build: Build, backend: str, base: Path) -> Build:
    """Give each of a build's files the flags that a compile_commands.json has for it."""
    if build.runner not in (CUDA, HIP, HOST_CODE, HIP_HOST_CODE):
        return build
    try:
        found = {path: flags_of(path, base, backend) for path in build.paths}
    except InputError as error:
        raise DeclarationError(str(error)) from None
    project = {path: flags for path, flags in found.items() if flags is not None}
    # An image is loaded alone, so there is nothing for it to be linked with.
    if build.runner in (CUDA, HIP):
        for path, flags in project.items():
            project[path] = replace(flags, options=tuple(each for each in flags.options if each != "-rdc=true"))
        return replace(build, project=project)
    project = {path: replace(flags, options=without_pytorch(flags.options, base)) for path, flags in project.items()}
    return replace(build, project=project, options=without_pytorch(build.options, base))


def _has_hip_file(source: object) -> bool:
    files = arguments.one_or_more(source)
    return any(isinstance(each, str | os.PathLike) and Path(each).suffix in HIP.suffixes for each in files)


def _options_by_backend(options: object, paths: Mapping[str, object]) -> dict[str, tuple[str, ...]]:
    if not isinstance(options, Mapping):
        return dict.fromkeys(paths, option_list(options))
    return {backend: option_list(each) for backend, each in arguments.mapping("options", options, paths).items()}


def _joint_runner(first: Runner, second: Runner, backend: str) -> Runner:
    """Choose the runner for two files of one kernel. If either cannot be launched, the kernel cannot."""
    if OFFLINE in (first, second):
        return OFFLINE
    if first is not second:
        raise DeclarationError(f"its sources for {backend} need two runners, {first.name} and {second.name}")
    return first


def _host_code_runners(path: Path, named_backend: object, names_lib: bool) -> dict[str, Runner]:
    """Find the backend of a file whose host functions are called. C and C++ may also be a part of GPU code."""
    if not names_lib:
        raise DeclarationError(f"{path.name} has only host functions, so the launcher must call them through `lib`")
    if path.suffix in HIP_HOST_CODE.suffixes or (named_backend == "hip" and path.suffix in HOST_SUFFIXES):
        return {"hip": HIP_HOST_CODE}
    if path.suffix not in HOST_CODE.suffixes:
        advice = (
            "a built library goes in library=" if _CONTAINER.fullmatch(path.suffix) else "launch it through `image`"
        )
        kinds = ", ".join([*HOST_CODE.suffixes, *HIP_HOST_CODE.suffixes])
        raise DeclarationError(f"`lib` has the host functions of {kinds} files, and not of {path.name}; {advice}")
    return dict.fromkeys(("cuda",) if named_backend == "cuda" else HOST_CODE.suffixes[path.suffix], HOST_CODE)


def _runners_by_contents(path: Path) -> dict[str, Runner]:
    """Find the backend of a file whose suffix does not tell, and its runner."""
    if not _CONTAINER.fullmatch(path.suffix):
        try:
            require_known(f"suffix of {path.name}:", [path.suffix], source_runners())
        except DeclarationError as error:
            raise DeclarationError("; ".join([str(error), *installed().problems])) from None
    from kernelgate.runners._images.reading import codes
    from kernelgate.runners._images.records import ImageError

    try:
        first = next(codes(path, path.name), None)
    except ImageError as error:
        raise DeclarationError(str(error)) from None
    if first is None:
        raise DeclarationError(f"{path.name} holds no GPU code")
    return source_runners()[".zebin"] if first.kind == "zebin" else {first.backend: OFFLINE}


def read_pipelines(given: object, builds: Mapping[str, Build]) -> dict[str, dict[str, Any]]:
    """Read `pipelines=`: what only Apple's compiler could tell of each Metal function, as the user recorded it."""
    declared = {
        name: arguments.mapping(f"pipelines[{name!r}]", entry, _PIPELINE_KEYS)
        for name, entry in arguments.mapping("pipelines", given).items()
    }
    paths = builds["metal"].paths if "metal" in builds else ()
    if declared and not paths:
        raise DeclarationError("pipelines is for a .metal source")
    for name, entry in declared.items():
        if not _is_valid_pipeline(entry):
            raise DeclarationError(
                f"pipelines[{name!r}] needs shared_bytes, which may be 0, and may have max_threads, "
                "as a positive integer or a dict of them by chip"
            )
        if not any(may_define(Source(path, (), path.parent), str(name)) for path in paths):
            raise DeclarationError(
                f"pipelines names {name!r}, which is not in {', '.join(path.name for path in paths)}"
            )
    return declared


def _is_valid_pipeline(entry: Mapping[str, Any]) -> bool:
    shared_bytes, recorded = entry.get("shared_bytes"), entry.get("max_threads", {})
    limits = recorded.values() if isinstance(recorded, Mapping) else [recorded]
    return type(shared_bytes) is int and shared_bytes >= 0 and all(type(each) is int and each > 0 for each in limits)
