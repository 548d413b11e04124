"""Plan a tree's build jobs, from its list of images and from its kernel declarations."""

import glob
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelgate._identity.build.jobs import BuildJob, CommandJob, NvccJob, SourceJob
from kernelgate._identity.build.records import BuildTarget, CollectedKernels, DescribedKernel, DescribedSource
from kernelgate._identity.build.settings import ListedImage
from kernelgate._identity.code.keys import ImageKey
from kernelgate._project.chips import known_chips, served_chips
from kernelgate._project.repository import revision_environment
from kernelgate._project.settings import InputError, Project
from kernelgate._provenance.stamp import relative_name
from kernelgate.receipts._format.records import from_json
from kernelgate.runners._chips.loadable import bare_target

_CHILD = "kernelgate._plugin.children.collect_only"
_BACKENDS_OF_TARGETS = {r"sm_\d+[af]?": "cuda", r"gfx[\w:+-]+": "hip"}
_BACKENDS_OF_SOURCES = {".cu": "cuda", ".hip": "hip", ".cl": "xpu"}
_NEEDS_A_CHIP = (".cu", ".cuh", ".hip", ".cl", ".spv", ".metal")
_NO_CHIPS = 'name them in `[tool.kernelgate] chips = ["sm_80", ...]`, or with --chip'

_OptionsKey = tuple[tuple[str, ...], str]


@dataclass
class TreeDeclarations:
    """The kernels that a tree declares, and their jobs."""

    root: Path
    kernels: list[DescribedKernel] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)
    modules: list[Path] = field(default_factory=list)
    jobs: list[BuildJob] = field(default_factory=list)


def listed_jobs(images: list[ListedImage], project: Project, chosen: Sequence[str]) -> list[BuildJob]:
    """Return the jobs of the images in the settings. `chosen` has the chips that --chip names."""
    jobs = [job for image in images for one in _expanded(image, project) for job in _jobs(one, project, chosen)]
    seen = set()
    for job in jobs:
        if (job.image, job.chip) in seen:
            raise InputError(f"{project.name}: two images are called {job.image}; give each a `name`")
        seen.add((job.image, job.chip))
    return jobs


def _expanded(image: ListedImage, project: Project) -> list[ListedImage]:
    """Return an image for each file that a listed source's glob matches."""
    if not glob.has_magic(image.source) or (project.root / image.source).exists():
        return [replace(image, name=image.name or image.source or image.output)]
    paths = sorted(glob.glob(image.source, root_dir=project.root, recursive=True))
    # A pattern that matches nothing stays, and fails to build.
    return [replace(image, source=path, name=f"{image.name} {path}".strip()) for path in paths or [image.source]]


def _jobs(image: ListedImage, project: Project, chosen: Sequence[str]) -> Iterator[BuildJob]:
    backend = _BACKENDS_OF_SOURCES.get(Path(image.source).suffix)
    targets = _listed_targets(image, backend, project, chosen)
    fields = project.root, image.source, image.options, image.command, image.output, image.depends
    if image.command and "{chip}" not in image.command + image.output:
        # One run of the command builds for all chips.
        required = tuple((target.compiled_as, target.backend) for target in targets)
        yield CommandJob(image.name, "", "", backend or "", *fields, required)
        return
    if not targets and not chosen:
        raise InputError(f"{project.name}: no target chip can run {image.name}; {_NO_CHIPS}")
    for target in targets:
        if image.command:
            required = ((target.compiled_as, target.backend),)
            yield CommandJob(image.name, target.chip, target.compiled_as, target.backend, *fields, required)
        elif backend == "cuda":
            yield NvccJob(image.name, *target, project.root, image.source, image.options)
        else:
            yield SourceJob(image.name, *target, project.root, project.root / image.source, image.options, project.root)


def _listed_targets(
    image: ListedImage, backend: str | None, project: Project, chosen: Sequence[str]
) -> list[BuildTarget]:
    """Return an image's own chips, narrowed by --chip; or else the chips of --chip or the project that can run it."""
    names = image.chips or chosen or [chip.name for chip in served_chips(project)]
    if image.chips and chosen:
        wanted = {bare_target(_target(name, project).chip) for name in chosen}
        names = [name for name in image.chips if bare_target(name) in wanted]
    targets = [_target(name, project) for name in dict.fromkeys(names)]
    if backend and not image.chips:
        targets = [target for target in targets if target.backend == backend]
    return [target for target in targets if target.backend != "metal"]


def _target(name: str, project: Project) -> BuildTarget:
    """Look up a chip by name. A compiler needs no limits, so a chip that the table lacks will do."""
    known = known_chips(project)
    if name in known:
        return BuildTarget(name, known[name].target, known[name].backend)
    for pattern, backend in _BACKENDS_OF_TARGETS.items():
        if re.fullmatch(pattern, name):
            return BuildTarget(name, name, backend)
    raise InputError(f"there is no chip {name!r}; there are {', '.join(known)}")


def read_declarations(folder: Path, top: Path, paths: list[str] | None, chips: Sequence[str]) -> TreeDeclarations:
    """Collect a tree's kernel declarations. This runs the tree's Python, in a pytest of its own."""
    if paths == []:
        return TreeDeclarations(folder)
    if paths is None and not any(_mentions_kernelgate(path) for path in folder.rglob("*.py")):
        return TreeDeclarations(folder)
    variables = revision_environment(folder, top)
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer")
        command = [sys.executable, "-m", _CHILD, str(answer), " ".join(chips), *(paths or ())]
        done = subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
        # pytest exits 2 for errors in collection, which the answer lists, and 5 for no tests.
        if not answer.is_file() or done.returncode not in (0, 2, 5):
            log = (done.stdout + done.stderr).decode(errors="replace").strip()[-1000:]
            return TreeDeclarations(
                folder, problems=[("collection-error", f"pytest cannot collect the declarations: {log}")]
            )
        found = from_json(json.loads(answer.read_text()), CollectedKernels)
    declared = TreeDeclarations(Path(found.root), found.kernels, found.problems, list(map(Path, found.modules)))
    _add_jobs(declared)
    return declared


def _mentions_kernelgate(path: Path) -> bool:
    return path.is_file() and b"kernelgate" in path.read_bytes()


def _add_jobs(declared: TreeDeclarations) -> None:
    """Fill in the jobs of the declared sources. Kernels that compile one file with the same options share its image."""
    uses = [
        (source, target)
        for kernel in declared.kernels
        for source in kernel.sources
        for target in _declared_targets(kernel, source)
    ]
    # For each file, the label of the first kernel with each set of options.
    labels: dict[str, dict[_OptionsKey, str]] = {}
    for source, _ in uses:
        labels.setdefault(source.path, {}).setdefault(_options_key(source), source.label)
    jobs: dict[ImageKey, SourceJob] = {}
    for source, target in uses:
        path = Path(source.path)
        image = relative_name(path, declared.root)
        if len(labels[source.path]) > 1:
            image += f" ({labels[source.path][_options_key(source)]})"
        key = image, target.chip
        if key not in jobs:
            folder = Path(source.base) if source.options else declared.root
            jobs[key] = SourceJob(image, *target, folder, path, source.options, Path(source.current_folder))
        job = jobs[key]
        launched = tuple(sorted({*job.launched, *source.launched.get(target.chip, ())}))
        jobs[key] = replace(job, launched=launched, failure=job.failure or source.failure)
        source.jobs[target.chip] = key
    declared.jobs = list(jobs.values())


def _options_key(source: DescribedSource) -> _OptionsKey:
    """Return a source's options, with the folder that any paths in them are relative to."""
    return source.options, source.base if source.options else ""


def _declared_targets(kernel: DescribedKernel, source: DescribedSource) -> list[BuildTarget]:
    """Return the chips that a declared source is compiled for. An image or PTX is read as it is, for no chip."""
    if not source.path.endswith(_NEEDS_A_CHIP):
        return [BuildTarget("", "", source.backend)]
    if source.backend == "metal":
        return []
    return [target for target in kernel.targets if target.backend == source.backend]
