"""The links that let `verify` carry a receipt of the gates from BASE's sources over to HEAD's."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelgate._identity.build.building import Builder
from kernelgate._identity.build.jobs import SourceJob, files_read
from kernelgate._identity.build.records import DescribedKernel
from kernelgate._identity.code.keys import ImageKey
from kernelgate._identity.revisions import Revision
from kernelgate._provenance.stamp import relative_name
from kernelgate.receipts._format.digest import Json
from kernelgate.runners._compilers import cuda
from kernelgate.runners._sources.sources import CUDA_SUFFIXES

#: By backend, the hashes of the files that its compiler reads, or None where they are not known.
_FilesByBackend = dict[str, dict[Path, str] | None]


class _Version(NamedTuple):
    """A declared kernel in one revision."""

    kernel: DescribedKernel
    revision: Revision
    files: _FilesByBackend
    parameter_types: dict[ImageKey, object]


def links(base: Revision, head: Revision, selected: set[ImageKey], builder: Builder) -> tuple[list[Json], list[str]]:
    """Return a link for each kernel whose sources changed, and a note for each that cannot have one.

    Call it only for a run in which all code was equal.
    """
    old_kernels = {kernel.id: kernel for kernel in base.tree.declared.kernels}
    changed = [
        new
        for new in head.tree.declared.kernels
        if new.id in old_kernels
        and not new.lacks_source
        and _dependencies(old_kernels[new.id], base) != _dependencies(new, head)
    ]
    if not changed:
        return [], []
    old_types, new_types = (_parameter_types(each, selected, builder) for each in (base, head))
    old_files, new_files = _backend_files(base), _backend_files(head)
    found, notes = [], []
    for kernel in changed:
        name = kernel.id
        old = _Version(old_kernels[name], base, old_files[name], old_types)
        new = _Version(kernel, head, new_files[name], new_types)
        if why := _why_no_link(old, new):
            notes.append(f"no link is made for {name}: {why}")
        else:
            found.append(_link(old, new, selected))
    return found, notes


def _why_no_link(old: _Version, new: _Version) -> str | None:
    """Return the reason that a kernel may behave differently though its code is equal, or None."""
    if _dependencies(old.kernel, old.revision, "declaration") != _dependencies(new.kernel, new.revision, "declaration"):
        return "its declaration changed"
    if _build_settings(old.kernel) != _build_settings(new.kernel):
        return "its sources or options changed"
    files = [*old.files.values(), *new.files.values()]
    if None in files:
        return "a macro or an option hides some of its headers, so a receipt cannot pin them"
    if others := _changes_beyond_code(old.kernel, new.kernel, files):
        name = relative_name(others[0], new.revision.tree.declared.root)
        return f"{name} changed, and is more than a compiler's input"
    if any(old.parameter_types.get(key) != new.parameter_types.get(key) for key in _job_keys(new.kernel)):
        return "the types of its parameters changed, so its launcher passes other bytes"
    return None


def _link(old: _Version, new: _Version, selected: set[ImageKey]) -> Json:
    rebuilt = {new.revision.tree.jobs[key].backend for key in _job_keys(new.kernel) if key in selected}
    unchanged = [backend for backend, files in new.files.items() if files == old.files[backend]]
    return {
        "kernel": new.kernel.id,
        "base": _dependencies(old.kernel, old.revision),
        "head": _dependencies(new.kernel, new.revision),
        "untouched": [backend for backend in unchanged if backend not in rebuilt],
        "equal": list(_equal(new.kernel, old.revision, new.revision, selected)),
    }


def _job_keys(kernel: DescribedKernel) -> list[ImageKey]:
    return [key for source in kernel.sources for key in source.jobs.values()]


def _dependencies(kernel: DescribedKernel, revision: Revision, wanted: str = "source") -> dict[str, str]:
    """Return the hashes of a kernel's files of one kind, by their names in the project."""
    root = revision.tree.declared.root
    inside = {path: pin for path, pin in sorted(kernel.pins.items()) if Path(path).is_relative_to(root)}
    return {relative_name(Path(path), root): pin.digest for path, pin in inside.items() if pin.kind == wanted}


def _changes_beyond_code(
    old: DescribedKernel, new: DescribedKernel, backends: list[dict[Path, str] | None]
) -> list[Path]:
    """List the changed files that equal code says nothing of: those in `covers`, and those no compiler reads."""
    compiled = {str(path) for files in backends for path in files or ()} - {*old.covers, *new.covers}
    changed = (path for path in old.pins | new.pins if old.pins.get(path) != new.pins.get(path))
    return sorted(Path(path) for path in changed if path not in compiled)


def _build_settings(kernel: DescribedKernel) -> list[object]:
    return [(source.backend, source.path, source.options, source.base, source.jobs) for source in kernel.sources]


def _backend_files(revision: Revision) -> dict[str, _FilesByBackend]:
    """Return the files that each backend's compiler reads, by kernel."""
    found: dict[str, _FilesByBackend] = {}
    with revision.tree.mounted():
        for kernel in revision.tree.declared.kernels:
            by_backend = found.setdefault(kernel.id, {})
            for source in kernel.sources:
                paths = files_read(source.to_source())
                so_far = by_backend.get(source.backend, {})
                if paths is None or so_far is None:
                    by_backend[source.backend] = None
                else:
                    by_backend[source.backend] = so_far | revision.tree.hashes(paths)
    return found


def _parameter_types(revision: Revision, selected: set[ImageKey], builder: Builder) -> dict[ImageKey, object]:
    """Return the parameter types of the launched CUDA functions, by image.

    A launcher's numbers take these types, and an `extern "C"` function's image has only their sizes.
    """

    def probe(job: SourceJob) -> object:
        source, cache = job.source, builder.folder(revision.tree, job, revision.files(job))
        names = job.names_in(source)
        # A mangled symbol gives None, and has its types in its name.
        return {name: cuda.parameters(source, job.target, cache, name, names) for name in names}

    sources = (job for job in revision.tree.declared.jobs if isinstance(job, SourceJob))
    jobs = [job for job in sources if job.path.suffix in CUDA_SUFFIXES]
    with revision.tree.mounted():
        # Types differ by chip only where the source asks for the chip.
        distinct = {
            (job.image, job.launched, job.chip if "__CUDA_ARCH" in job.source.code else ""): job
            for job in jobs
            if (job.image, job.chip) in selected
        }
        probed = builder.in_parallel(
            probe, list(distinct.values()), f"reading parameters' types in {revision.tree.label}"
        )
    return {(job.image, job.chip): types for job, types in probed.items()}


def _equal(kernel: DescribedKernel, base: Revision, head: Revision, selected: set[ImageKey]) -> Iterator[Json]:
    """Yield a record for each chip on which all of a kernel's images were built, by one compiler."""
    for chip, _, backend in kernel.targets:
        sources = [source for source in kernel.sources if source.backend == backend]
        keys = [key for source in sources if (key := source.jobs.get(chip) or source.jobs.get(""))]
        if len(keys) < len(sources) or not selected.intersection(keys):
            continue
        images: dict[str, Json] = {}
        compilers = set()
        for key in keys:
            job = head.tree.jobs[key]
            assert isinstance(job, SourceJob)
            old, new = base.built[base.tree.jobs[key]], head.built[job]
            compilers |= {old.compiler, new.compiler} - {""}
            for name in old.images.keys() & new.images:
                # A kernel's own sources come before those of what it replaces.
                images.setdefault(
                    f"{job.path.name} {name}".strip(), {"base": old.images[name], "head": new.images[name]}
                )
        if len(compilers) <= 1:
            own = {"compiler": "".join(compilers), "options": kernel.options[backend]}
            yield {"backend": backend, "chip": chip, **own, "images": dict(sorted(images.items()))}


def with_siblings(selected: set[ImageKey], head: Revision) -> set[ImageKey]:
    """Add to the selected jobs those of the same kernel and backend.

    A link needs the digests of all of a kernel's images for a chip, also of those that the change leaves alone.
    """
    found = set(selected)
    for kernel in head.tree.declared.kernels:
        for backend in {source.backend for source in kernel.sources}:
            own = {key for source in kernel.sources if source.backend == backend for key in source.jobs.values()}
            if own & selected:
                found |= own
    return found
