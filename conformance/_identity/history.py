"""Compare two sides of which one or both are git revisions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernelgate._identity.build.building import Builder
from kernelgate._identity.build.trees import RevisionTree, Workspace
from kernelgate._identity.code.keys import ImageKey
from kernelgate._identity.comparison import Side, compare
from kernelgate._identity.links import links, with_siblings
from kernelgate._identity.revisions import Revision, affected_jobs
from kernelgate._identity.running import Run
from kernelgate._identity.source_controls import source_control
from kernelgate._identity.unbuilt import not_compared, with_unknown_headers
from kernelgate._project.settings import find_project
from kernelgate._provenance.stamp import relative_name

_LABELS = ("BASE", "HEAD")


def compare_revisions(
    given: Sequence[Side | tuple[str, str]],
    workspace: Workspace,
    builder: Builder,
    everything: bool,
) -> Run:
    """Build the revisions and compare the sides. A revision is given as its name and its commit.

    Of two revisions, only the images that the change affects are built, unless `everything` is set.
    """
    both = [
        each if isinstance(each, Side) else Revision(each[0], RevisionTree(label, each[1], workspace), builder)
        for label, each in zip(_LABELS, given, strict=True)
    ]
    revisions = [each for each in both if isinstance(each, Revision)]
    _prepare_trees(revisions, workspace)
    oldest, newest = revisions[0], revisions[-1]
    is_pair = len(revisions) == 2
    if is_pair and not everything:
        selected = with_siblings(affected_jobs(oldest, newest, workspace.mount), newest)
    else:
        selected = {key for each in revisions for key in each.tree.jobs}

    def sides() -> list[Side]:
        return [each.side(selected) if isinstance(each, Revision) else each for each in both]

    for each in revisions:
        each.build(selected)
    differing = {(each.image, each.chip) for each in compare(*sides()) if each.differing and not each.fault}
    for each in revisions:
        each.build_again(differing)
    base, head = sides()
    run = Run(base, head, compare(base, head), problems=[problem for each in revisions for problem in each.problems])
    run.compilers = sorted({built.compiler for each in revisions for built in each.built.values()} - {""})
    _add_notes(run, revisions, selected, workspace)
    if is_pair:
        _report_unbuilt(run, oldest, newest, workspace)
    if head.kind == "revision":
        _add_sources(run, newest, selected, workspace.mount)
    if not selected and not run.problems:
        run.problems.append(("nothing-selected", _why_nothing(newest)))
    elif selected:
        run.controls = [source_control(edit, newest, selected, builder) for edit in newest.tree.settings.controls]
    if is_pair and not run.problems and all(each.is_equal for each in run.comparisons):
        run.links, notes = links(oldest, newest, selected, builder)
        run.notes += notes
    return run


def _prepare_trees(revisions: list[Revision], workspace: Workspace) -> None:
    """Plan each revision's jobs. A tree without settings takes the later tree's, or the working tree's."""
    if not revisions[-1].tree.project.settings.keys() >= {"identity", "chips"}:
        present = find_project(Path.cwd())
        root = workspace.mount / present.root.relative_to(workspace.repository.top)
        revisions[-1].tree.borrow(replace(present, root=root))
    revisions[0].tree.borrow(revisions[-1].tree.project)
    for each in revisions:
        each.prepare()


def _add_notes(run: Run, revisions: list[Revision], selected: set[ImageKey], workspace: Workspace) -> None:
    """Say what each tree lacks or takes from elsewhere, and how many images were not built."""
    for revision in revisions:
        tree = revision.tree
        if tree.borrowed:
            run.notes.append(
                f"{tree.label} has no tool.kernelgate.{' or '.join(tree.borrowed)}, and takes a later tree's"
            )
        run.notes += [
            f"{tree.label} lacks the submodule {name}, which is not fetched" for name in tree.missing_submodules
        ]
        run.problems += _foreign_modules(revision, workspace)
    unaffected = {image for image, _ in revisions[-1].tree.jobs} - {image for image, _ in selected}
    if unaffected:
        run.notes.append(f"the change does not reach {len(unaffected)} more images")


def _report_unbuilt(run: Run, base: Revision, head: Revision, workspace: Workspace) -> None:
    """Report each changed file of a declared kernel that no build covers."""
    for name, lacks_source in not_compared(base, head).items():
        # Whoever names the chips has chosen to leave the rest out.
        if workspace.chips and not lacks_source:
            run.notes.append(f"{name} changed, and is not compared for the chips that were left out")
        else:
            why = "its kernel has no source=" if lacks_source else "it has a use that is built for no target chip"
            run.problems.append(("module-skipped", f"{name} changed, and is not compared, since {why}"))
    for name in with_unknown_headers(base, head):
        text = f"{name} may have changed, since a macro names one of its headers, and it is built for no target chip"
        if workspace.chips:
            run.notes.append(text)
        else:
            run.problems.append(("module-skipped", f"{text}; write the header's name out"))


def _add_sources(run: Run, head: Revision, selected: set[ImageKey], mount: Path) -> None:
    """Record the project's files that HEAD's images were built from, for the receipt."""
    tree = head.tree
    root = tree.declared.root if tree.declared.kernels else tree.project.root
    for image, chip in sorted(selected & tree.jobs.keys()):
        # Only tracked files, since a generated one may not be there when the receipt is verified.
        sources = {
            relative_name(path, root): digest
            for path, digest in head.files(tree.jobs[image, chip]).items()
            if path.is_relative_to(root) and path.relative_to(mount).as_posix() in tree.files
        }
        run.sources |= sources
        run.files[image] = sorted({*run.files.get(image, ()), *sources})


def _foreign_modules(revision: Revision, workspace: Workspace) -> Iterator[tuple[str, str]]:
    """Yield a problem for each module that a revision imported from the working tree, where it differs.

    An editable install leads imports there, and its options need not be the revision's.
    """
    top = workspace.repository.top
    with revision.tree.mounted():
        for path in revision.tree.declared.modules:
            name = path.relative_to(top).as_posix() if path.is_relative_to(top) else ""
            if name in revision.tree.files and path.read_bytes() != (workspace.mount / name).read_bytes():
                label = revision.tree.label
                yield "collection-error", f"{label} imports {name} from the working tree, where it differs"


def _why_nothing(head: Revision) -> str:
    if head.tree.jobs:
        return "the change reaches no image, so nothing was compared; --all builds every image"
    if head.tree.declared.kernels:
        return 'no kernel has a source for a target chip; set `[tool.kernelgate] chips = ["sm_80"]`, or give --chip'
    return "there are no kernel declarations, and no images in `[tool.kernelgate.identity]`"
