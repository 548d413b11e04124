"""Watch the collection, so that a receipt can tell what each file declares beside what the run selected."""

import contextlib
import fnmatch
import functools
import gc
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from kernelgate._catalog import REGISTRY
from kernelgate._collector import collector_paused
from kernelgate._plugin import options

if TYPE_CHECKING:
    from kernelgate._provenance.observed import Observer
    from kernelgate._provenance.reads import Reads
    from kernelgate._provenance.records import Tree
    from kernelgate.receipts._progress import Progress

#: When the run began. What is written later, by a conftest.py too, is the run's own.
STARTED = pytest.StashKey[float]()
_READS: "pytest.StashKey[Reads]" = pytest.StashKey()
_OBSERVER: "pytest.StashKey[Observer]" = pytest.StashKey()


def reads_of(config: pytest.Config) -> "Reads":
    """Return a run's recorder of file accesses. The first call adds an audit hook, which cannot be removed."""
    if _READS not in config.stash:
        from kernelgate._project.git import top_of
        from kernelgate._provenance.reads import Reads

        config.stash[_READS] = Reads(top_of(config.rootpath.resolve()))
    return config.stash[_READS]


def has_reads(config: pytest.Config) -> bool:
    return _READS in config.stash


def observer_of(config: pytest.Config) -> "Observer":
    """Return the observer of the checks in pytest's own process. A second would miss what the first has taken."""
    if _OBSERVER not in config.stash:
        from kernelgate._provenance.observed import Observer

        config.stash[_OBSERVER] = Observer(reads_of(config), config.stash.get(STARTED, time.time()))
    return config.stash[_OBSERVER]


def mentions_kernelgate(path: Path) -> bool:
    try:
        return path.suffix == ".py" and b"kernelgate" in path.read_bytes()
    except OSError:
        return False


def uses_kernelgate(path: Path, config: pytest.Config) -> bool:
    """Tell whether a file, or a module of the project that it imports, mentions kernelgate. Nothing is run."""
    if mentions_kernelgate(path):
        return True
    from kernelgate._project.git import top_of
    from kernelgate._provenance.imports import Imports

    return any(map(mentions_kernelgate, Imports(top_of(config.rootpath.resolve()), {}).transitive([path.resolve()])))


def is_contract_file(path: Path) -> bool:
    """Tell whether a file has the name by which we find declarations that pytest would not."""
    return fnmatch.fnmatch(path.name, "contract_*.py")


def cause_of(report: pytest.CollectReport | pytest.TestReport) -> str:
    """Return why a file or a test was skipped, or the last line of its error."""
    # xdist sends a tuple as a list.
    if isinstance(report.longrepr, tuple | list):
        return str(report.longrepr[2])
    return report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ").strip()


@contextlib.contextmanager
def _importing_torch_quickly(path: Path) -> Iterator[None]:
    """Keep the cycle collector from PyTorch, if a file of declarations is the first to import that.

    It would visit those objects for a second in all, during the import and as pytest ends.
    """
    is_first = is_contract_file(path) and "torch" not in sys.modules
    with collector_paused() if is_first else contextlib.nullcontext():
        yield
        if is_first and "torch" in sys.modules:
            gc.freeze()


class CollectionWatcher:
    """Records the modules that pytest collects, the files that they read, and those that it could not collect."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_collecting = False
        self._modules: list[pytest.Module] = []
        self._reads: Reads | None = None
        #: The reports of the collectors that failed or were skipped.
        self.uncollected: list[pytest.CollectReport] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        # Our worker collects later, outside this hook, and records nothing.
        self._is_collecting = True
        try:
            return (yield)
        finally:
            self._is_collecting = False

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if not self._is_collecting or not isinstance(collector, pytest.Module):
            return (yield)
        self._modules.append(collector)
        is_foreign = not mentions_kernelgate(collector.path)
        # An audit hook cannot be removed, so a run gets none until it shows that it is ours.
        if is_foreign and self._reads is None and not options.any_given(self._config):
            return (yield)
        reads = self._reads = reads_of(self._config)
        reads.collected.add(collector.path.resolve())
        step = contextlib.nullcontext() if is_foreign else self._progress.step(f"reading {collector.nodeid}")
        with step, reads.listening(is_foreign=is_foreign), _importing_torch_quickly(collector.path):
            return (yield)

    @functools.cached_property
    def _progress(self) -> "Progress":
        from kernelgate._plugin.progress import display_of
        from kernelgate.receipts._progress import Progress

        return Progress(display_of(self._config))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.uncollected.append(report)

    def is_ours(self, report: pytest.CollectReport) -> bool:
        """Tell whether a report is about a file that may declare kernels, or a folder of such files."""
        path = self._config.rootpath / report.fspath
        return any(map(mentions_kernelgate, path.rglob("*.py") if path.is_dir() else [path]))

    @functools.cached_property
    def files(self) -> set[Path]:
        """The collected modules' files. Ask only after the collection."""
        return {node.path.resolve() for node in self._modules}

    @functools.cached_property
    def tree(self) -> "Tree | None":
        """The receipt's fields about the project, if any file declares kernels. Ask only after the collection."""
        # A module that failed, or that --lf passed over, was never imported.
        modules = {
            node.nodeid: module
            for node in self._modules
            if (module := getattr(node, "_obj", None)) is not None
            and (REGISTRY in vars(module) or (self._reads and is_contract_file(node.path)))
        }
        if not modules:
            return None
        from kernelgate._provenance.declarations import describe_tree

        reads, loaded = (self._reads.paths, self._reads.loaded) if self._reads else ({}, {})
        return describe_tree(self._config.rootpath.resolve(), modules, reads, loaded)
